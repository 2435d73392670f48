"""`status`, `stop` and `config`, which find the running proxy by themselves."""

import io
import json
import os
import re
import unittest
from contextlib import redirect_stdout
from unittest import mock

from deepseek_cursor_proxy import __version__, cli
from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.settings import formats, sources

from .support import loopback
from .support.client import KEY, OUTSIDE, user
from .support.deepseek import Say
from .support.harness import IS_WINDOWS, ProxyTest
from .support.loopback import eventually


class CommandTest(ProxyTest):
    def do(self, *arguments, typed="", **variables):
        """Run a command in this process, and return its status and what it printed."""
        with (
            mock.patch.dict(os.environ, self.environment(PROXY_BASE_URL="", PROXY_PORT="0", **variables), clear=True),
            mock.patch("sys.stdin", io.StringIO(typed)),
            redirect_stdout(io.StringIO()) as output,
        ):
            try:
                return cli._run(cli.parse(arguments)), output.getvalue()
            except SetupError as error:
                return error.exit_status, str(error)

    def running(self, *flags, **variables):
        proxy = self.launch(*flags, **variables)
        proxy.wait_for("Base URL")
        return proxy


class StatusAndStop(CommandTest):
    def test_without_a_proxy(self):
        self.assertEqual(self.do("status", "--json"), (1, '{\n  "running": false\n}\n'))
        self.assertEqual([self.do(command)[0] for command in ("status", "stop")], [1, 0])
        self.assertFalse(self.store.parent.exists())

    def test_status_shows_what_to_enter_the_cost_and_the_worst_problem(self):
        flags = ("--daily-budget-usd", "5", "--provider", "deepseek", "--reasoning-content-path", "elsewhere")
        proxy = self.running(*flags, PROXY_API_KEY=KEY)
        report = eventually(lambda: (one := json.loads(self.do("status", "--json")[1]))["balances"] and one)
        expected = {
            "version": __version__,
            "base_url": f"http://127.0.0.1:{proxy.port}/v1",
            "budget_left_usd": 5,
            "problem": None,
        }
        self.assertEqual(report, report | expected)
        self.assertEqual(proxy.chat(key=report["token"], headers=OUTSIDE).status, 200)
        self.deepseek.bad_keys.add(KEY)
        proxy.chat()
        proxy.wait_for(" 401 ")
        status, output = self.do("status")
        self.assertRegex(
            output,
            rf"(?s)is running: DeepSeek refuses.*{report['token']}.*Today: +\$0.000.*7.50 USD at DeepSeek.*Problem",
        )
        self.assertEqual((status, KEY in output, KEY in "".join(map(str, self.run_files()))), (0, False, False))

    def run_files(self):
        return [file.read_text() for file in self.home.glob("**/running/*")]

    def test_stop_lets_a_running_answer_finish(self):
        proxy = self.running()
        self.deepseek.will(Say("R1", "Done.", after=2, then=lambda handler: proxy.wait_for("Waiting for 1")))
        answer = proxy.begin(user(), until="R1")
        self.assertRegex(self.do("stop")[1], "Waiting for 1 running.*\n.* has stopped")
        self.assertEqual((answer.finish().is_done, proxy.wait(), self.run_files()), (True, 0, []))

    def test_only_the_secret_stops_it(self):
        self.start()
        for key, headers in ((None, None), (self.proxy.server.run_id, None), ("é", None), (KEY, OUTSIDE)):
            self.assertEqual(self.client.post({}, "/stop", key=key, headers=headers).status, 403)
        self.assertFalse(self.proxy.server.is_asked_to_stop)

    def test_a_proxy_whose_host_is_no_loopback_name_is_reached_with_its_secret(self):
        self.start()
        secret = self.proxy.server.stop_secret
        for path, method in (("/status.json", "GET"), ("/stop", "POST")):
            answer = self.client.request(method, path, key=secret, headers={"Host": "192.0.2.7:9000"})
            self.assertEqual(answer.status, 200)
        self.assertEqual(self.client.get("/status.json", headers={"Host": "192.0.2.7:9000"}).status, 403)

    def test_a_config_file_in_a_variable_names_its_own_proxy_and_no_other(self):
        self.running()
        before, other = self.config.read_text(), self.home / "other.yaml"
        other.write_text("")
        self.do("config", "set", "cors", "true", PROXY_CONFIG=str(other))
        self.assertEqual((self.config.read_text(), other.read_text()), (before, "cors: true\n"))
        self.assertIn("not running", self.do("stop", PROXY_CONFIG=str(other))[1])
        self.assertIn("has stopped", self.do("stop", PROXY_CONFIG=str(self.config))[1])

    def test_config_set_promises_two_seconds_only_where_that_is_true(self):
        self.running()
        self.assertIn("within two seconds", self.do("config", "set", "cors", "true")[1])
        self.do("config", "set", "backend", "cursor")
        self.assertIn("after a restart", self.do("config", "set", "access_token", typed="a")[1])
        self.do("stop")
        self.config.write_text("reload_config: false")
        self.running()
        self.assertIn("after a restart", self.do("config", "set", "reload_config", "true")[1])

    def test_the_token_is_shown_alone_only_if_it_serves_the_main_provider_and_is_new_after_a_reset(self):
        self.running(PROXY_KIMI_API_KEY="sk-kimi")
        first = re.search(r"API key: +your DeepSeek API key.*instead: (dcp-\w+)", self.do("status")[1])[1]
        self.do("stop")
        self.running(PROXY_API_KEY=KEY)
        self.do("--reset-access")
        self.assertNotEqual(re.search(r"API key: +(dcp-\w+)\n", self.do("status")[1])[1], first)

    def test_erasing_says_when_the_running_proxy_has_another_store(self):
        self.assertNotIn("another store", self.do("--reset-access")[1])
        self.running("--reasoning-content-path", "other.sqlite3")
        self.assertRegex(self.do("--reset-access")[1], "another store.*other.sqlite3")

    def test_a_file_whose_address_has_another_program_now_is_not_trusted(self):
        self.running().kill()
        asked = []
        other = loopback.Server(lambda handler: (asked.append(handler.path), handler.reply(200, {"run_id": "x"})))
        self.addCleanup(other.close)
        (file,) = self.home.glob("**/running/*")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"address": f"127.0.0.1:{other.port}"}))
        file.with_name("1.json").write_text("{")
        self.assertEqual((self.do("stop"), asked), ((0, "The proxy is not running.\n"), ["/healthz"]))

    def test_of_two_proxies_only_the_one_that_is_named_is_stopped(self):
        (self.home / "other.yaml").write_text("#")
        first, second = self.running(), self.running("--config", "other.yaml")
        self.assertIn("Name one with --port", self.do("stop")[1])
        self.assertIn("not running", self.do("stop", "--backend", "cursor")[1])
        self.assertIn(f":{second.port}/", self.do("status", "--config", str(self.home / "other.yaml"))[1])
        self.do("stop", "--port", str(first.port))
        self.assertEqual((first.wait(), second.chat().status), (0, 200))

    def test_with_a_home_that_cannot_be_written_the_store_leads_to_it(self):
        self.store.parent.write_text("")
        proxy = self.running("--reasoning-content-path", "store")
        self.do("stop", "--reasoning-content-path", str(self.home / "store"))
        self.assertEqual(proxy.wait(), 0)

    def test_a_second_start_says_that_the_proxy_is_running_and_where(self):
        port = self.client.port
        with self.assertRaisesRegex(SetupError, f"already running, at http://127.0.0.1:{port}/status"):
            other, self.proxy = self.proxy, None
            self.addCleanup(other.close)
            self.start(port=port)

    def test_config_shows_the_running_proxys_flags_and_variables_and_says_that_they_win(self):
        self.running("--model", "deepseek-flash", PROXY_API_KEY=KEY)
        self.assertRegex(
            self.do("config")[1],
            r"(?s)(?=.*model: deepseek-flash +# --model)(?=.*api_key: \(hidden\) +# PROXY_API_KEY)",
        )
        self.assertIn("--model still wins", self.do("config", "set", "model", "x")[1])
        self.assertIn("after a restart", self.do("config", "set", "host", "localhost")[1])


class Config(CommandTest):
    def write(self, text):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_bytes(text.encode())

    def test_it_lists_what_is_not_a_default_with_its_source_and_hides_secrets(self):
        self.write(f"cors: false\nngrok: no\nkimi.api_key: {KEY}\nextra_headers: A=b\n")
        lines = self.do("config", PROXY_VERBOSE="yes")[1].splitlines()
        expected = [
            "kimi.api_key: (hidden) # line 3",
            "extra_headers: (hidden) # line 4",
            "tunnel: none # line 2",
            "port: 0 # PROXY_PORT",
            "verbose: yes # PROXY_VERBOSE",
        ]
        self.assertEqual(
            (lines[0], sorted(" ".join(line.split()) for line in lines[1:])),
            (f"Config file: {self.config}", sorted(expected)),
        )

    def test_the_first_change_makes_the_file_with_its_comments(self):
        self.assertEqual(self.do("config", "set", "Daily-Budget-USD", "$5")[0], 0)
        self.assertIn("# daily_budget_usd:\ndaily_budget_usd: $5\n", self.config.read_text())

    def test_a_secret_comes_from_standard_input_and_makes_the_file_private(self):
        self.write("# Mine.\n")
        self.assertEqual(self.do("config", "set", "kimi.api_key", typed=f'\ufeff"{KEY}"\r\n')[0], 0)
        self.assertEqual(self.config.read_text(), f"# Mine.\nkimi.api_key: {KEY}\n")
        self.assertTrue(IS_WINDOWS or self.config.stat().st_mode & 0o777 == 0o600)
        self.do("config", "unset", "kimi.api_key")
        self.assertEqual(self.config.read_text(), "# Mine.\n# kimi.api_key:\n")

    def test_a_mistake_is_explained_and_changes_nothing(self):
        self.write("port: 1 # Mine.\n")
        for arguments, words in (
            (("set", "prot", "2"), "Did you mean `port`"),
            (("unset", "prot"), "Did you mean `port`"),
            (("set", "port", "x"), "must be a whole number"),
            (("set", "port"), "needs a value"),
            (("set", "api_key"), "needs a value"),
            (("set", "api_key", KEY), "shows in process lists"),
            (("set", "extra_body", '{"a":\n1}'), "line break"),
            (("set", "model", "a", "b"), "Put quotes around"),
            (("set", "work.provider", "vllm"), "needs `work.base_url`"),
            (("set", "provider", "kimi"), "such as https://api.moonshot.ai/v1"),
            (("set", "model", "deepseek-flash:lo"), "unknown suffix"),
            (("--kimi.api-key", KEY), "have no flags"),
        ):
            status, output = self.do("config", *arguments)
            self.assertEqual((status, words in output, KEY in output), (2, True, False), output)
        self.assertEqual(self.config.read_text(), "port: 1 # Mine.\n")

    def test_a_held_key_never_follows_its_provider_to_another_host(self):
        self.write(before := "api_key: sk-deepseeks\n")
        self.assertEqual(self.do("config", "set", "base_url", "https://openrouter.ai/api/v1")[0], 2)
        self.assertEqual(self.config.read_text(), before)
        self.do("config", "set", "base_url", "https://openrouter.ai/api/v1", typed="sk-or\n")
        self.assertEqual(self.do("config", "set", "base_url", "https://openrouter.ai/api/v2")[0], 0)
        self.assertEqual(self.config.read_text(), "api_key: sk-or\nbase_url: https://openrouter.ai/api/v2\n")

    def test_a_key_in_a_header_does_not_follow_either_but_other_headers_do(self):
        for header, status in (("Authorization=Bearer sk-work", 2), ("X-Team=a", 0)):
            self.write(f"work.base_url: http://one/v1\nwork.extra_headers: {header}\n")
            self.assertEqual(self.do("config", "set", "work.base_url", "http://two/v1")[0], status)

    def test_unsetting_a_providers_name_removes_all_its_lines_and_no_other(self):
        self.write("my-box.base_url: http://one/v1\nmy-box.provider: vllm\nkimi.api_key: sk-kimi\n")
        self.assertEqual(self.do("config", "unset", "my-box")[0], 0)
        self.assertEqual(self.config.read_text(), "# my-box.base_url:\n# my-box.provider:\nkimi.api_key: sk-kimi\n")

    def test_a_line_that_wins_over_the_new_one_is_named(self):
        self.write("thinking_level: low\ntunnel: ngrok\n")
        self.assertIn("line 1 still wins", self.do("config", "set", "reasoning_effort", "max")[1])
        self.assertIn("line 2 still wins", self.do("config", "set", "ngrok", "false")[1])
        self.assertNotIn("wins", self.do("config", "set", "tunnel", "none")[1])

    def test_a_failed_write_loses_nothing(self):
        self.write("port: 1\n")
        with mock.patch("pathlib.Path.replace", side_effect=OSError(28, "No space left on device")):
            self.assertIn("No space left on device. It is unchanged", self.do("config", "set", "port", "2")[1])
        self.assertEqual(([*self.config.parent.iterdir()], self.config.read_text()), ([self.config], "port: 1\n"))

    def test_a_file_with_two_slips_is_mended_one_line_at_a_time(self):
        self.write("port: x\nacess_token: y\n")
        self.assertIn("does not apply yet", self.do("config", "set", "port", "1")[1])
        self.assertNotIn("does not apply", self.do("config", "unset", "acess_token")[1])
        self.assertIn("is not set", self.do("config", "unset", "cors")[1])

    def test_a_relative_path_starts_where_it_was_typed(self):
        self.do("config", "set", "trace_dir", "traces")
        self.assertEqual(str(sources.load({"config": str(self.config)}, {}).trace_dir), os.path.abspath("traces"))

    def test_a_key_that_the_original_ignores_is_a_warning_unless_it_looks_like_a_slip(self):
        self.write("cache_reasoning: true\nstream: true\nenable_prompt_caching: true\nmax_tokens: 5\n")
        self.assertEqual((self.do("config")[0], self.log.count("is not a setting, so it is ignored")), (0, 4))
        for key in ("acess_token", "verbos", "token", "openai_key", "secret", "auth", "password", "budget", "a.b"):
            self.write(f"{key}: 1")
            self.assertEqual(self.do("config")[0], 2, key)

    def test_the_mirror_for_cursor_alone_has_a_flag_too(self):
        for arguments in (["--display-reasoning=cursor"], ["--display-reasoning", "cursor", "doctor"]):
            self.assertEqual(cli.parse(arguments)["display_reasoning"], "cursor")
        for arguments in (["--display-reasoning=false"], ["doctor", "--display-reasoning", "false"]):
            self.assertEqual(cli.parse(arguments)["display_reasoning"], "false")
        self.assertIs(cli.parse(["--display-reasoning", "--backend", "cursor"])["display_reasoning"], True)


class OneLine(unittest.TestCase):
    def test_only_that_line_changes(self):
        for before, after in (
            ("", "model: x\n"),
            ("port: 1", "port: 1\nmodel: x\n"),
            ("\ufeffmodel: a\r\nport: 1\r\n", "\ufeffmodel: x\r\nport: 1\r\n"),
            ("# model: a\nport: 1\n", "# model: a\nmodel: x\nport: 1\n"),
            ("  'Model' : a   # Why.\n", "  model: x   # Why.\n"),
            ('model: "a # b" # Why.\n', "model: x # Why.\n"),
            ("model: # Why.\n", "model: x # Why.\n"),
            ("model: a\nmodel_aliases: a=b\nmodel: a\n", "model: x\nmodel_aliases: a=b\n# model:\n"),
            ("modle: a\n", "model: x\n"),
        ):
            self.assertEqual(formats.with_line(before, ("model", "modle"), "x"), after)

    def test_every_value_is_read_back_as_it_was_given(self):
        for value in ("a #b", "it's", "null", "~/x", "C:\\new", '{"a": "#"}', "[::1]", '"', "*", "思考", "a: b"):
            (entry,) = formats.read_config(formats.with_line("", ("model",), value), "file")
            self.assertEqual(entry.text, value)
