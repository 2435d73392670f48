"""`doctor`: what it says of each set-up mistake, and that it leaves the user's data alone."""

import os
import subprocess
from unittest import mock

from deepseek_cursor_proxy.backends.completions import enquiries
from deepseek_cursor_proxy.cli.doctor import publishable
from deepseek_cursor_proxy.cli.proof import Finding
from deepseek_cursor_proxy.errors import UpstreamError
from deepseek_cursor_proxy.settings.sources import flag_of

from .support import loopback, makers
from .support.client import KEY, OUTSIDE, user
from .support.commands import CommandTest
from .support.deepseek import FakeDeepSeek, Say, call, refuse
from .support.harness import install_script
from .support.tunnel_edge import Edge
from .test_proof import model


class DoctorTest(CommandTest):
    def environment(self, **variables):
        return super().environment(**{"PROXY_PROVIDER": "deepseek", **variables})

    def doctor(self, key=KEY, variables=None, **flags):
        """`key` is typed when it asks for one."""
        arguments = [f"{flag_of(name)}={value}" for name, value in flags.items()]
        with mock.patch("getpass.getpass", return_value=f" {key} ") as self.asking:
            status, output = self.do("doctor", *arguments, stdin=mock.Mock(), **variables or {})
        for private in filter(None, (key[-4:], str(self.home))):
            self.assertNotIn(private, output)
        self.assertEqual(status, int("FAIL" in output), output)
        return output

    def through(self, edge):
        """It needs a process of its own, because each reads SSL_CERT_FILE only once."""
        return self.run_command("doctor", **edge.variables)[1]

    def another_provider(self, *models):
        other = FakeDeepSeek(rules=makers.rules)
        self.addCleanup(other.close)
        other.models = models
        return other

    def will_call_the_tool(self):
        self.deepseek.will(Say("R1", calls=[call("get_code", "{}")]))

    def install(self, kind, plan="ok"):
        install_script(self.home / "bin", kind, "tests.support.tunnel_agent", kind, self.home, plan)

    def with_tunnel(self, kind, plan="ok", until="Base URL: +http"):
        self.install(kind, plan)
        proxy = self.launch("--tunnel", kind)
        proxy.wait_for(until)
        return proxy


class Findings(DoctorTest):
    def test_everything_works(self):
        proxy = self.with_tunnel("ngrok", "direct")
        self.deepseek.otherwise = model()
        output = self.doctor()
        self.assertEqual([line.split()[0] for line in output.splitlines()[1:-1]], ["ok"] * 14, output)
        self.assertRegex(output, r"(?s)7.50 USD.*Reasoning +the model reads it.*\nNo check failed.\n\Z")
        self.assertEqual(proxy.chat(key="sk-the-key-in-cursor", headers=OUTSIDE).status, 200)

    def test_a_warning_is_counted_and_fails_nothing(self):
        warning = Finding("Next round", "warn", f"it loses it, {KEY}")
        with mock.patch("deepseek_cursor_proxy.cli.doctor.prove", return_value=[warning]):
            self.assertRegex(self.doctor(), r"warn +Next round +it loses it.*\nNo check failed. See 1 warning above")

    def test_a_proxy_that_does_not_run_is_not_called_ok(self):
        self.assertRegex(self.doctor(key=""), r"skip +Proxy +not running")

    def test_it_finds_the_proxy_and_its_settings_without_its_flags(self):
        proxy = self.launch("--model", "deepseek-flash")
        proxy.wait_for("Base URL")
        self.assertRegex(
            self.doctor(key=""), rf"(?s)model deepseek-flash.*ok +Proxy +running on 127.0.0.1:{proxy.port}"
        )

    def test_it_shows_the_running_proxys_notices_each_once(self):
        client = self.findable(daily_budget_usd=0.00001)
        client.chat()
        self.assertLogged("cost=")
        output = self.doctor(key="")
        self.assertRegex(output, "FAIL +Notice +The daily budget is used up")
        self.assertIn("1 check failed", output)

    def test_someone_with_only_kimis_key_gets_kimis_loop_and_is_asked_for_nothing(self):
        kimi = self.another_provider("kimi-k3")
        kimi.will(Say("R1", calls=[call("get_code", "{}", "get_code_0")]))
        self.write_config(f"kimi.base_url: {kimi.url}\nkimi.api_key: sk-good-key")
        output = self.doctor()
        self.assertRegex(output, r"(?s)model kimi/kimi-k3.*ok +Access +Cursor needs the token.*ok +Tool loop +kimi/")
        self.assertEqual((kimi.headers[0]["Authorization"], self.asking.called), ("Bearer sk-good-key", False))
        self.assertEqual(self.deepseek.accepted, 0)

    def test_each_added_provider_is_checked_with_its_own_key_and_only_the_named_model_gets_a_loop(self):
        other = self.another_provider("kimi-k3")
        self.write_config(
            f"kimi.base_url: {other.url}\nkimi.api_key: sk-good-key\n"
            f"glm.base_url: {other.url}\nglm.api_key: sk-wrong-key"
        )
        self.will_call_the_tool()
        output = self.doctor(model="deepseek-v4-pro")
        self.assertRegex(
            output, r"(?s)ok +Tool loop.*ok +kimi [^\n]*\nok +API key [^\n]*\nok +glm [^\n]*\nFAIL +API key"
        )
        self.assertEqual(other.requests, [])

    def test_a_fallback_and_a_model_for_sub_agents_must_be_offered_and_within_one_clients_reach(self):
        kimi = self.another_provider("kimi-k3")
        added = f"kimi.base_url: {kimi.url}\nkimi.api_key: sk-good-key\n"
        for lines, expected in (
            (f"api_key: {KEY}\nfallback_model: kimi/kimi-k3", "ok +Fallback +kimi/kimi-k3 is offered"),
            (f"api_key: {KEY}\nfallback_model: kimi/kimi-k9", "FAIL +Fallback +Kimi has no model named kimi-k9"),
            (f"api_key: {KEY}\nsubagent_model: deepseek-flash:low", "ok +Sub-agents +deepseek-flash is offered"),
            ("fallback_model: kimi/kimi-k3", "FAIL +Fallback +No client can use both.*config set api_key"),
            ("kimi.fallback_model: deepseek-flash", "FAIL +Fallback +No client can use both"),
            ("access_token: mine\nfallback_model: kimi/kimi-k3", "ok +Fallback"),
            ("subagent_model: deepseek-flash", "skip +Sub-agents +the proxy has no key"),
        ):
            self.write_config(added + lines)
            with self.subTest(lines), mock.patch("deepseek_cursor_proxy.cli.doctor.prove", return_value=[]):
                self.assertRegex(self.doctor(key=""), expected)

    def test_a_port_that_another_program_has(self):
        self.assertRegex(self.doctor(key="", port=self.deepseek.port), r"FAIL +Proxy .*already in use")

    def test_a_bad_setting(self):
        self.assertRegex(self.doctor(thinking="maybe"), r"FAIL +Settings .*enabled or disabled")

    def test_a_missing_tunnel_program(self):
        self.assertRegex(self.doctor(key="", tunnel="ngrok"), r"FAIL +Tunnel .*ngrok.com/download")

    def test_an_installed_tunnel_program(self):
        self.install("ngrok")
        self.assertRegex(self.doctor(key="", tunnel="ngrok"), r"ok +Tunnel +ngrok is installed")

    def test_a_tunnel_that_is_starting(self):
        self.with_tunnel("ngrok", "silent", until="Local URL")
        self.assertRegex(self.doctor(key=""), r"warn +Notice +The tunnel is starting.*\nskip +Tunnel")

    def test_a_tunnel_that_has_failed(self):
        self.with_tunnel("ngrok", "4018", until="No public URL")
        output = self.doctor(key="")
        self.assertRegex(output, r"FAIL +Notice +No public URL. ngrok needs the authtoken")
        self.assertIn("1 check failed. Not checked: Tunnel, Public URL, API key.", output)

    def test_a_funnel_is_proved_only_by_a_request_that_came_through_it(self):
        edge = Edge(self)
        self.with_tunnel("tailscale")
        self.assertRegex(self.through(edge), r"ok +Public URL .*ts.net/v1 reaches")
        edge.is_inside_tailnet = True
        self.assertRegex(self.through(edge), r"skip +Public URL .*does not prove")

    def test_it_sees_that_ngroks_allowance_is_used_up(self):
        edge = Edge(self)
        self.install("ngrok")
        self.launch("--tunnel", "ngrok", **edge.variables).wait_for("Base URL: +http")
        for code, words in (("ERR_NGROK_725", "allowance is used up"), ("727", "used up"), ("1", "with ERR_NGROK_1;")):
            edge.ngrok_error = code
            self.assertRegex(self.through(edge), f"FAIL +Public URL .*{words}")

    def test_a_wrong_base_url(self):
        port = self.findable().port
        for url, words in (
            ("my tunnel", "The Base URL "),
            (f"http://localhost:{port}/v1", "refuse a private address"),
            (f"http://127.0.0.1:{port}/v1", "refuse a private address"),
            (f"http://localhost:{port}/v1/chat/completions", f"Use http://localhost:{port}/v1\n"),
        ):
            self.assertIn(words, self.doctor(url=url, key=""))

    def test_a_public_url_that_leads_elsewhere(self):
        self.findable()
        for answer, words in (
            ((404, b"", {"ngrok-error-code": "ERR_NGROK_3200"}), "No running ngrok serves this URL"),
            ((200, {"run_id": "another"}), "leads to another proxy"),
            ((404, b""), "leads to something else (HTTP 404)"),
        ):
            server = loopback.Server(lambda handler, answer=answer: handler.reply(*answer))
            self.addCleanup(server.close)
            self.assertIn(words, self.doctor(ngrok_url=server.url, key=""))

    def test_a_provider_that_cannot_be_reached_is_asked_nothing_more(self):
        output = self.doctor(base_url=f"http://127.0.0.1:{loopback.free_port()}")
        self.assertRegex(output, r"FAIL +DeepSeek +Cannot reach.*\n1 check failed")

    def test_a_typed_key_with_a_space(self):
        self.assertRegex(self.doctor(key="sk-two 1234x"), r"FAIL +API key +The key has a space")

    def test_an_own_server_needs_no_key_and_may_list_no_models(self):
        server = loopback.Server(lambda handler: handler.reply(200, {"data": []}))
        self.addCleanup(server.close)
        with mock.patch("deepseek_cursor_proxy.cli.doctor.prove", return_value=[]):
            output = self.doctor(provider="vllm", base_url=server.url, model="mine")
        self.assertRegex(output, r"API key +it needs none\n.*needs the token.*\nok +Model +vLLM does not list mine")
        self.assertFalse(self.asking.called)

    def test_a_wrong_key(self):
        self.assertRegex(self.doctor(key="sk-wrong-key"), r"FAIL +API key.*Check the DeepSeek")

    def test_a_key_that_does_not_own_the_public_url(self):
        self.findable(provider="deepseek").chat(key="sk-the-old-key", headers=OUTSIDE)
        self.assertRegex(self.doctor(), r"FAIL +Access .*--reset-access")

    def test_a_key_that_only_doctor_holds_does_not_make_cursor_need_a_token(self):
        self.launch().wait_for("Base URL")
        self.will_call_the_tool()
        self.assertRegex(self.doctor(variables={"PROXY_API_KEY": KEY}), "ok +Access .*Cursor needs the key itself")

    def test_a_failed_loop_does_not_advise_a_fallback(self):
        self.deepseek.will(refuse(402, "Insufficient Balance"))
        output = self.doctor()
        self.assertRegex(output, "FAIL +Tool loop .*Insufficient Balance")
        self.assertNotIn("fallback_model", output)

    def test_a_key_that_the_proxy_holds(self):
        self.will_call_the_tool()
        self.assertRegex(
            self.doctor(variables={"PROXY_API_KEY": KEY}, access_token="mine"),
            r"(?s)a key of access_token.*ok +Tool loop",
        )

    def test_a_key_that_the_proxy_holds_in_a_header(self):
        self.will_call_the_tool()
        output = self.doctor(variables={"PROXY_EXTRA_HEADERS": f"Authorization=Bearer {KEY}"})
        self.assertRegex(output, r"(?s)needs the token.*ok +Tool loop")
        self.assertNotIn(KEY, output)

    def test_no_balance(self):
        self.deepseek.has_money = False
        self.assertRegex(self.doctor(), r"FAIL +Balance .*Top up")

    def test_a_retired_name_is_checked_as_the_model_that_serves_it(self):
        self.will_call_the_tool()
        self.assertRegex(self.doctor(model="deepseek-reasoner"), r"ok +Model +deepseek-flash is offered")

    def test_a_wrong_model(self):
        self.assertRegex(self.doctor(model="deepseek-v4.1"), r"FAIL +Model .*Use one of: deepseek-flash")

    def test_it_speaks_of_the_provider_in_use(self):
        output = self.doctor(key="", provider="openrouter")
        self.assertRegex(output, r"ok +OpenRouter .*\nskip +API key .*your OpenRouter API key")
        self.assertNotIn("DeepSeek", output)

    def test_a_tunnels_name_is_hidden(self):
        text = "https://my-name.ngrok-free.dev and https://dashboard.ngrok.com"
        self.assertEqual(publishable(text, []), "https://my***.ngrok-free.dev and https://dashboard.ngrok.com")


class AskingForTheKey(DoctorTest):
    def test_at_a_terminal_it_asks(self):
        self.will_call_the_tool()
        self.assertRegex(self.doctor(), r"ok +Tool loop")
        self.assertEqual(self.deepseek.headers[0]["Authorization"], f"Bearer {KEY}")

    def test_the_end_of_input_skips_the_live_checks(self):
        with mock.patch("getpass.getpass", side_effect=EOFError):
            self.assertRegex(self.do("doctor", stdin=mock.Mock())[1], r"skip +API key +enter your DeepSeek API key")

    def test_with_input_from_the_null_device_it_does_not_wait(self):
        command = [*self.command, "doctor", "--port", "0", "--no-ngrok"]
        with open(os.devnull) as null:
            done = subprocess.run(command, env=self.environment(), stdin=null, capture_output=True, timeout=30)
        self.assertRegex(done.stdout, rb"skip +API key")
        self.assertEqual(done.returncode, 0)


class TheUsersData(DoctorTest):
    def test_a_store_is_neither_pruned_nor_added_to(self):
        for text in ("one", "two"):
            self.say(Say(f"About {text}.", calls=[call()]), user(text))
        self.stop()
        before = self.store.read_bytes()
        self.will_call_the_tool()
        output = self.doctor(reasoning_cache_max_rows=1, trace_dir=self.home / "traces")
        self.assertRegex(output, r"(?s)ok +Store .*of 2 turns.*ok +Tool loop")
        self.assertEqual(self.store.read_bytes(), before)
        self.assertFalse((self.home / "traces").exists())

    def test_the_store_of_a_running_proxy_gets_no_reply_from_the_tool_loop(self):
        self.will_call_the_tool()
        self.findable()
        self.assertRegex(self.doctor(), r"ok +Tool loop")
        self.assertIn("of 0 turns", self.doctor(key=""))

    def test_a_missing_store_is_not_created(self):
        self.will_call_the_tool()
        self.assertRegex(self.doctor(), r"(?s)ok +Store +the proxy will create.*ok +Tool loop")
        self.assertFalse(self.store.exists())

    def test_a_file_that_is_no_store_stays_as_it_is(self):
        notes = self.home / "notes.txt"
        notes.write_text("My notes.\n" * 100)
        self.assertRegex(self.doctor(key="", reasoning_content_path=notes), r"FAIL +Store .*notes\.txt")
        self.assertEqual([path.read_text() for path in self.home.glob("notes*")], ["My notes.\n" * 100])

    def test_a_store_that_cannot_be_created(self):
        (self.home / "file").touch()
        self.assertRegex(self.doctor(key="", reasoning_content_path=self.home / "file" / "store"), r"FAIL +Store ")

    def test_a_store_that_may_not_be_written(self):
        with mock.patch("os.access", return_value=False):  # File modes do not hold root back.
            self.assertRegex(self.doctor(key=""), r"FAIL +Store +The proxy cannot write")

    def test_an_old_sqlite_is_a_failure(self):
        with mock.patch.multiple("sqlite3", sqlite_version="3.22.0", sqlite_version_info=(3, 22, 0)):
            self.assertRegex(self.doctor(key=""), r"FAIL +Store .*3\.24")


class Secrets(DoctorTest):
    def test_deepseeks_variable_goes_to_deepseeks_own_host_alone(self):
        for provider, base_url, is_sent in (
            ("", "https://api.deepseek.com", True),
            ("", "https://openrouter.ai/api/v1", False),
            ("", "https://gateway.example/v1", False),
            ("deepseek", "https://gateway.example/v1", False),
        ):
            variables = {"PROXY_PROVIDER": provider, "PROXY_BASE_URL": base_url, "DEEPSEEK_API_KEY": KEY}
            refusal = UpstreamError("No.", status=401)
            with self.subTest(variables), mock.patch.object(enquiries, "served_models", side_effect=refusal) as asked:
                self.do("doctor", **variables)
                self.assertEqual([one.args[1] for one in asked.call_args_list], ["", KEY] if is_sent else [""])

    def test_a_key_that_is_for_another_host_is_sent_nowhere(self):
        self.write_config(f"extra_headers: Authorization=Bearer {KEY}")
        self.running().stop()
        seen = []
        other = loopback.Server(lambda handler: (seen.append(str(handler.headers)), handler.reply(200, {"data": []})))
        self.addCleanup(other.close)
        self.assertRegex(self.doctor(base_url=other.url), "FAIL +API key +The key in extra_headers is for")
        self.write_config("")
        self.assertRegex(self.doctor(key="sk-ant-mine", base_url=other.url), "FAIL +API key .* is Anthropic's")
        self.assertNotIn("Bearer", "".join(seen))

    def test_it_does_not_judge_access_by_settings_that_it_cannot_read(self):
        proxy = self.launch(PROXY_API_KEY="sk-held")
        proxy.wait_for("Base URL")
        self.will_call_the_tool()
        self.assertIn("PROXY_API_KEY of the running proxy decides that", self.doctor())
