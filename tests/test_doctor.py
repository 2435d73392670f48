"""`doctor`: what it says of each set-up mistake, and that it leaves the user's data alone."""

import io
import logging
import os
import subprocess
from contextlib import redirect_stdout
from unittest import mock

from deepseek_cursor_proxy.cli.doctor import doctor, publishable

from .support import loopback, makers
from .support.client import KEY, OUTSIDE, user
from .support.deepseek import FakeDeepSeek, Say, call
from .support.harness import ProxyTest, install_script


class DoctorTest(ProxyTest):
    def doctor(self, url=None, key=KEY, stdin=None, **flags):
        flags = {name: str(value) for name, value in {"port": 0, "tunnel": "none", **flags}.items()}
        for part in ("usage", "web"):
            self.addCleanup(logging.getLogger(f"deepseek_cursor_proxy.{part}").setLevel, logging.NOTSET)
        with (
            mock.patch.dict(os.environ, self.environment(DEEPSEEK_API_KEY=key), clear=True),
            mock.patch("sys.stdin", stdin),
            redirect_stdout(io.StringIO()) as printed,
        ):
            status = doctor(flags, url)
        output = printed.getvalue()
        for private in filter(None, (key[-4:], str(self.home))):
            self.assertNotIn(private, output)
        self.assertEqual(status, int("FAIL" in output), output)
        return output

    def will_call_the_tool(self):
        self.deepseek.will(Say("R1", calls=[call("get_code", "{}")]))

    def install_ngrok(self, plan):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, plan)

    def port_with_tunnel(self, **state):
        port = self.client.port
        self.proxy.server.tunnel_state = lambda: {"kind": "ngrok", "url": "", "problem": "", "since": 0, **state}
        return port


class Findings(DoctorTest):
    def test_a_budget_that_is_spent_fails_even_without_a_key(self):
        self.chat()
        self.stop()
        self.assertRegex(self.doctor(key="", daily_budget_usd=5), r"ok +Budget +today has cost \$0\.000\d+ of \$5")
        self.assertRegex(self.doctor(key="", daily_budget_usd="0.00001"), r"FAIL +Budget .*used up")

    def test_everything_works(self):
        self.install_ngrok("direct")
        proxy = self.launch("--ngrok")
        proxy.wait_for("Base URL: ")
        self.will_call_the_tool()
        output = self.doctor(port=proxy.port)
        self.assertEqual([line.split()[0] for line in output.splitlines()[1:-1]], ["ok"] * 11, output)
        self.assertIn("7.50 USD", output)
        self.assertEqual(self.deepseek.reasonings, ["R1"])
        self.assertEqual(proxy.chat(key="sk-the-key-in-cursor", headers=OUTSIDE).status, 200)

    def test_a_proxy_that_does_not_run_is_not_called_ok(self):
        self.assertRegex(self.doctor(key=""), r"skip +Proxy +not running")

    def test_it_finds_the_proxy_and_its_settings_without_its_flags(self):
        proxy = self.launch("--model", "deepseek-flash")
        proxy.wait_for("Base URL")
        self.assertRegex(
            self.doctor(key=""), rf"(?s)model deepseek-flash.*ok +Proxy +running on 127.0.0.1:{proxy.port}"
        )

    def test_an_earlier_release_that_autostart_runs_is_found_and_called_older(self):
        answers = {
            "/healthz": {"service": "deepseek-cursor-proxy", "run_id": "1"},
            "/status.json": {"version": "1.0.9"},
        }
        old = loopback.Server(lambda handler: handler.reply(200, answers[handler.path]))
        self.addCleanup(old.close)
        self.store.parent.mkdir()
        self.store.with_name("proxy.log").write_text(f"deepseek-cursor-proxy 1.0.9 is listening on {old.url}\n")
        self.assertRegex(self.doctor(key=""), r"FAIL +Proxy +The running proxy is release 1.0.9, which is older")
        self.assertRegex(self.run_command("stop")[1], "of an earlier release .* Press Ctrl-C")

    def test_it_shows_the_running_proxys_notices(self):
        self.deepseek.has_money = False
        self.chat()
        self.assertLogged(" 402 ")
        self.assertRegex(self.doctor(key="", port=self.client.port), "FAIL +Notice +The DeepSeek account is empty")

    def test_it_checks_each_added_provider_with_its_own_key_and_runs_the_loop_on_the_named_model(self):
        other = FakeDeepSeek(rules=makers.rules)
        self.addCleanup(other.close)
        other.models = ("kimi-k3",)
        other.will(Say("R1", calls=[call("get_code", "{}", "get_code_0")]))
        self.store.parent.mkdir()
        lines = (
            f"{name}.base_url: {other.url}\n{name}.api_key: sk-{key}-key\n"
            for name, key in (("kimi", "good"), ("glm", "wrong"))
        )
        self.store.with_name("config.yaml").write_text("".join(lines))
        output = self.doctor(key="", model="kimi/kimi-k3")
        self.assertRegex(
            output, r"ok +kimi .*\nok +API key .*\nok +Model .*\nok +Tool loop .*\nok +glm .*\nFAIL +API key"
        )
        self.assertEqual((other.reasonings, other.headers[0]["Authorization"]), (["R1"], "Bearer sk-good-key"))

    def test_a_port_that_another_program_has(self):
        self.assertRegex(self.doctor(key="", port=self.deepseek.port), r"FAIL +Proxy .*already in use")

    def test_a_bad_setting(self):
        self.assertRegex(self.doctor(thinking="maybe"), r"FAIL +Settings .*enabled or disabled")

    def test_a_missing_tunnel_program(self):
        self.assertRegex(self.doctor(key="", tunnel="ngrok"), r"FAIL +Tunnel .*ngrok.com/download")

    def test_an_installed_tunnel_program(self):
        self.install_ngrok("ok")
        self.assertRegex(self.doctor(key="", tunnel="ngrok"), r"ok +Tunnel +ngrok is installed")

    def test_a_tunnel_that_is_starting(self):
        self.assertRegex(self.doctor(key="", port=self.port_with_tunnel(state="starting")), r"skip +Tunnel .*starting")

    def test_a_tunnel_that_has_failed(self):
        output = self.doctor(key="", port=self.port_with_tunnel(state="failed", problem="Add a token."))
        self.assertRegex(output, r"FAIL +Tunnel +Add a token")
        self.assertIn("Not checked: Public URL, API key.", output)

    def test_a_wrong_base_url(self):
        port = self.client.port
        for url, words in (
            (f"http://localhost:{port}/v1", "refuse a private address"),
            (f"http://localhost:{port}/v1/chat/completions", f"Use http://localhost:{port}/v1\n"),
        ):
            self.assertIn(words, self.doctor(url, port=port, key=""))

    def test_a_public_url_that_leads_elsewhere(self):
        offline = loopback.Server(lambda handler: handler.reply(404, b"", {"ngrok-error-code": "ERR_NGROK_3200"}))
        another = loopback.Server(lambda handler: handler.reply(200, {"run_id": "another"}))
        for server, words in ((offline, "No running ngrok serves this URL"), (another, "leads to another proxy")):
            self.addCleanup(server.close)
            self.assertIn(words, self.doctor(ngrok_url=server.url, port=self.client.port, key=""))

    def test_a_wrong_key(self):
        self.assertRegex(self.doctor(key="sk-wrong-key"), r"FAIL +API key.*Check the DeepSeek")

    def test_a_key_that_does_not_own_the_public_url(self):
        self.chat(key="sk-the-old-key", headers=OUTSIDE)
        self.assertRegex(self.doctor(), r"FAIL +Access .*--reset-access")

    def test_a_key_that_the_proxy_holds(self):
        self.will_call_the_tool()
        self.assertRegex(self.doctor(key="", api_key=KEY, access_token="mine"), r"(?s)holds the key.*ok +Tool loop")

    def test_a_key_that_the_proxy_holds_in_a_header(self):
        self.will_call_the_tool()
        output = self.doctor(key="", extra_headers=f"Authorization=Bearer {KEY}")
        self.assertRegex(output, r"(?s)holds the key.*ok +Tool loop")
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
        with mock.patch("getpass.getpass", return_value=f" {KEY} "):
            output = self.doctor(key="", stdin=mock.Mock())
        self.assertRegex(output, r"ok +Tool loop")
        self.assertNotIn(KEY, output)

    def test_the_end_of_input_skips_the_live_checks(self):
        with mock.patch("getpass.getpass", side_effect=EOFError):
            self.assertRegex(self.doctor(key="", stdin=mock.Mock()), r"skip +API key +set DEEPSEEK_API_KEY")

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
        self.assertRegex(output, r"(?s)ok +Store .*holds 2 replies.*ok +Tool loop")
        self.assertEqual(self.store.read_bytes(), before)
        self.assertFalse((self.home / "traces").exists())

    def test_the_store_of_a_running_proxy_gets_no_reply_from_the_tool_loop(self):
        self.will_call_the_tool()
        self.assertRegex(self.doctor(port=self.client.port), r"ok +Tool loop")
        self.assertIn("holds 0 replies", self.doctor(key=""))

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
    def test_in_a_terminal_deepseeks_variable_is_not_sent_to_another_provider(self):
        with mock.patch("deepseek_cursor_proxy.cli.doctor.has_keyboard", return_value=True):
            self.assertIn("enter your OpenRouter API key", self.doctor(provider="openrouter"))
            self.will_call_the_tool()
            self.assertIn("DeepSeek accepts it", self.doctor())

    def test_it_does_not_judge_access_by_settings_that_it_cannot_read(self):
        proxy = self.launch(PROXY_API_KEY="sk-held")
        proxy.wait_for("Base URL")
        self.will_call_the_tool()
        self.assertIn("PROXY_API_KEY of the running proxy decides that", self.doctor(port=proxy.port))
