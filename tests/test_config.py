"""`config`, `config set` and `config unset`."""

import io
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from deepseek_cursor_proxy.cli.config import Draft
from deepseek_cursor_proxy.cli.launch import Launch
from deepseek_cursor_proxy.settings import formats, sources
from deepseek_cursor_proxy.settings.routes import offer_of
from deepseek_cursor_proxy.system import files

from .support.client import KEY
from .support.commands import CommandTest
from .support.deepseek import FakeDeepSeek
from .support.harness import IS_WINDOWS, SAMPLES
from .support.loopback import eventually


class ConfigTest(CommandTest):
    def do(self, *arguments, typed="", **variables):
        """The address and the tunnel are left to the config file."""
        variables = {"PROXY_BASE_URL": "", "PROXY_NGROK": "", **variables}
        return super().do(*arguments, stdin=io.StringIO(typed), **variables)

    def write(self, text):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_bytes(text.encode())

    def settings(self):
        return sources.load({"config": str(self.config), "reasoning_content_path": str(self.store)}, {})


class Config(ConfigTest):
    def test_it_says_when_every_setting_has_its_default(self):
        self.assertIn("Every setting has its default", self.succeed("config", PROXY_PORT=""))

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

    def test_a_slip_in_a_models_name_is_refused_at_once(self):
        self.write(before := "glm.api_key: sk-glm\n")
        for key in ("model", "vision_model", "fallback_model", "subagent_model", "glm.fallback_model"):
            status, output = self.do("config", "set", key, "gml/glm-5.4")
            self.assertEqual((status, f"`{key}` does not work" in output, "glm/glm-5.4" in output), (2, True, True))
        self.assertEqual(self.config.read_text(), before)
        self.assertEqual(self.do("config", "set", "fallback_model", "glm/glm-5.4")[0], 0)
        output = self.do("config", "unset", "glm")[1]
        self.assertRegex(output, "Nothing was changed.*config unset fallback_model")
        self.assertNotIn("unset glm", output)

    def test_a_removed_providers_prefix_is_refused_until_it_is_unset_once_more(self):
        self.write("my-box.base_url: http://one/v1\n")
        self.assertIn("Unset my-box in", self.do("config", "unset", "My-Box")[1])
        self.assertEqual(offer_of(self.settings()).removed, {"my-box"})
        self.assertIn("my-box is forgotten", self.do("config", "unset", "my-box")[1])
        self.assertEqual(offer_of(self.settings()).removed, set())
        self.assertIn("unknown setting", self.do("config", "unset", "my-box")[1])

    def test_a_provider_that_is_set_up_wrongly_can_be_removed(self):
        self.write("work.provider: vllm\n")
        self.assertEqual((self.do("config", "unset", "work")[0], self.settings().added), (0, {}))

    def test_a_provider_in_a_variable_is_not_called_removed(self):
        self.assertIn("set by a variable", self.do("config", "unset", "kimi", PROXY_KIMI_API_KEY=KEY)[1])

    def test_unsetting_a_providers_name_removes_all_its_lines_and_no_other(self):
        self.write("my-box.base_url: http://one/v1\nmy-box.provider: vllm\nkimi.api_key: sk-kimi\n")
        self.assertEqual(self.do("config", "unset", "my-box")[0], 0)
        self.assertEqual(self.config.read_text(), "# my-box.base_url:\n# my-box.provider:\nkimi.api_key: sk-kimi\n")

    def test_a_line_that_wins_over_the_new_one_is_named(self):
        self.write("thinking_level: low\ntunnel: ngrok\n")
        self.assertIn("line 1 still wins", self.do("config", "set", "reasoning_effort", "max")[1])
        self.assertIn("PROXY_CORS still wins", self.do("config", "set", "cors", "false", PROXY_CORS="1")[1])
        self.assertNotIn("wins", self.do("config", "set", "tunnel", "none")[1])

    def test_a_failed_write_loses_nothing(self):
        self.write("port: 1\n")
        with mock.patch("pathlib.Path.replace", side_effect=OSError(28, "No space left on device")):
            self.assertIn("No space left on device. It is unchanged", self.do("config", "set", "port", "2")[1])
        self.assertEqual(([*self.config.parent.glob("*.new")], self.config.read_text()), ([], "port: 1\n"))

    def test_a_file_with_two_slips_is_mended_one_line_at_a_time(self):
        self.write("port: x\nacess_token: y\n")
        self.assertIn("does not apply yet", self.do("config", "set", "port", "1")[1])
        self.assertNotIn("does not apply", self.do("config", "unset", "acess_token")[1])
        self.assertIn("is not set", self.do("config", "unset", "cors")[1])

    def test_a_relative_path_starts_where_it_was_typed(self):
        self.do("config", "set", "trace_dir", "traces")
        self.assertEqual(str(sources.load({"config": str(self.config)}, {}).trace_dir), str(self.home / "traces"))

    def test_none_switches_traces_off(self):
        self.write("trace_dir: traces\n")
        self.assertEqual((self.do("config", "set", "trace_dir", "none")[0], self.settings().trace_dir), (0, None))

    def test_a_file_with_cr_line_ends_keeps_its_other_lines(self):
        self.write(f"port: 1\rapi_key: {KEY}\rdaily_budget_usd: 5\r")
        self.do("config", "set", "port", "9200")
        self.assertEqual(self.config.read_bytes().decode(), f"port: 9200\rapi_key: {KEY}\rdaily_budget_usd: 5\r")

    def test_a_line_that_says_the_same_under_another_name_goes(self):
        self.write("\ufeffngrok: false\ntunnel: ngrok\ncollasible_reasoning: true\n")
        self.do("config", "set", "tunnel", "ngrok")
        self.do("config", "unset", "collapsible_reasoning")
        self.assertEqual(self.config.read_bytes().decode(), "\ufeff# ngrok:\ntunnel: ngrok\n# collasible_reasoning:\n")
        self.do("config", "set", "ngrok", "false")
        self.do("config", "unset", "tunnel")
        self.assertEqual(self.settings().tunnel, "none")

    def test_the_age_limit_that_the_original_wrote_applies_once_it_is_asked_for(self):
        self.write((SAMPLES / "config-2026-05.yaml").read_text())
        self.do("config", "set", "reasoning_cache_max_age_seconds", "2592000")
        self.assertEqual(self.settings().reasoning_cache_max_age_seconds, 2592000)


class AnotherHost(ConfigTest):
    """The proxy holds a key for one host, and the address comes to be another's."""

    def setUp(self):
        super().setUp()
        self.other = FakeDeepSeek()
        self.addCleanup(self.other.close)

    def launch(self, *flags, **variables):
        return super().launch(*flags, **{"PROXY_BASE_URL": "", **variables})

    def set_up(self, prefix="", lines=""):
        self.write(f"access_token: mine\n{prefix}base_url: {self.deepseek.url}\n{prefix}provider: deepseek\n{lines}")

    def assertWithheld(self, proxy, setting, model="deepseek-flash"):
        self.assertRefused(proxy.chat(key="mine", model=model), 403, f"config set {setting}")
        self.assertEqual(self.other.accepted, 0)

    def test_the_key_follows_no_edit_flag_or_variable(self):
        self.set_up()
        self.do("config", "set", "api_key", typed=KEY)
        self.assertWithheld(self.launch("--base-url", self.other.url), "api_key")
        self.assertWithheld(self.launch(DEEPSEEK_BASE_URL=self.other.url), "api_key")
        self.assertEqual(self.launch().chat(key="mine").status, 200)
        self.write(self.config.read_text().replace(self.deepseek.url, self.other.url))
        self.assertWithheld(self.launch(), "api_key")

    def test_a_key_that_was_typed_into_the_file_does_not_follow_an_edit_while_the_proxy_runs(self):
        self.set_up(lines=f"api_key: {KEY}\n")
        proxy = self.launch()
        self.write(self.config.read_text().replace(self.deepseek.url, self.other.url))
        proxy.wait_for("apply now: base_url")
        self.assertWithheld(proxy, "api_key")

    def test_a_new_address_says_at_once_which_key_is_withheld_wherever_that_is(self):
        for setting, line, variables in (
            ("api_key", f"work.api_key: {KEY}", {}),
            ("api_key", "", {"PROXY_WORK_API_KEY": KEY + "2"}),
            ("extra_headers", f"work.extra_headers: Authorization=Bearer {KEY}3", {}),
            ("extra_headers", f"work.api_key: sk-new\nwork.extra_headers: X-Auth-Token={KEY}4", {}),
        ):
            self.set_up("work.", line)
            output = self.do("config", "set", "work.base_url", self.other.url, **variables)[1]
            self.assertIn("does not send it to", output)
            if "sk-new" in line:
                output = self.do("config", "set", "work.api_key", typed="sk-newer")[1]
            self.assertIn(f"config set work.{setting}", output)
            self.assertWithheld(proxy := self.launch(**variables), f"work.{setting}", "work/deepseek-flash")
            proxy.stop()

    def test_a_key_in_a_variable_that_only_the_running_proxy_has_is_named_too(self):
        self.set_up()
        proxy = self.launch(PROXY_API_KEY=KEY)
        proxy.wait_for("Base URL")
        output = self.do("config", "set", "base_url", self.other.url)[1]
        self.assertRegex(output, "PROXY_API_KEY is for .* does not send it .*config set api_key")
        proxy.wait_for("apply now: base_url")
        self.assertWithheld(proxy, "api_key")

    def test_another_path_and_a_header_without_a_key_change_nothing(self):
        self.set_up(lines=f"api_key: {KEY}\n")
        self.assertNotIn("does not send", self.do("config", "set", "base_url", self.deepseek.url + "/v2")[1])
        self.set_up(lines="extra_headers: X-Team=a\n")
        self.assertNotIn("does not send", self.do("config", "set", "base_url", self.other.url)[1])

    def test_entering_the_same_key_again_lets_it_move_in_a_running_proxy(self):
        self.set_up(lines=f"api_key: {KEY}\n")
        self.do("config", "set", "base_url", self.other.url)
        self.assertWithheld(proxy := self.launch(), "api_key")
        self.assertNotIn("does not send", self.do("config", "set", "api_key", typed=KEY)[1])
        eventually(lambda: proxy.chat(key="mine").status == 200)
        self.assertEqual(self.other.headers[-1]["Authorization"], f"Bearer {KEY}")

    def test_a_key_in_a_variable_moves_only_when_that_very_key_is_entered(self):
        self.set_up()
        self.do("config", "set", "base_url", self.other.url, PROXY_API_KEY=KEY)
        output = self.do("config", "set", "api_key", typed="sk-new", PROXY_API_KEY=KEY)[1]
        self.assertRegex(output, "does not send.*\nPROXY_API_KEY still wins")
        self.assertWithheld(self.launch(PROXY_API_KEY=KEY), "api_key")
        self.do("config", "set", "api_key", typed=KEY, PROXY_API_KEY=KEY)
        self.assertEqual(self.launch(PROXY_API_KEY=KEY).chat(key="mine").status, 200)

    def test_the_address_stays_if_the_keys_host_cannot_be_recorded(self):
        self.set_up(lines=f"api_key: {KEY}\n")
        files.beside(self.store, "hosts").mkdir()
        self.assertIn("which host each key is for", self.do("config", "set", "base_url", self.other.url)[1])
        self.assertEqual(self.settings().base_url, self.deepseek.url)

    def test_a_header_moves_when_it_is_entered_again(self):
        self.set_up(lines=f"extra_headers: Api-Key={KEY}\n")
        self.assertIn("does not send", self.do("config", "set", "base_url", self.other.url)[1])
        self.assertNotIn("does not send", self.do("config", "set", "extra_headers", typed=f"Api-Key={KEY}")[1])

    def test_a_key_that_says_whose_it_is_waits_for_its_own_address(self):
        output = self.do("config", "set", "api_key", typed="sk-or-v1-abc")[1]
        self.assertRegex(output, "is OpenRouter's, so the proxy does not send it to DeepSeek.*base_url")
        self.assertNotIn("does not send", self.do("config", "set", "base_url", "https://openrouter.ai/api/v1")[1])


class OriginalsLimits(ConfigTest):
    def test_a_command_brings_into_force_only_the_limit_that_it_sets(self):
        for line, expected in (
            ("unset reasoning_cache_max_age_seconds", (0, 100_000)),
            ("unset reasoning_cache_max_rows", (0, 100_000)),
            ("set reasoning_cache_max_age_seconds 604800", (604800, 100_000)),
            ("set reasoning_cache_max_age_seconds 2592000", (2592000, 100_000)),
            ("set reasoning_cache_max_rows 10000", (0, 10_000)),
            ("set max_request_body_bytes 50000000", (0, 100_000)),
            ("unset max_request_body_bytes", (0, 100_000)),
        ):
            self.write((SAMPLES / "config-2026-04.yaml").read_text())
            self.succeed("config", *line.split())
            settings = self.settings()
            found = settings.reasoning_cache_max_age_seconds, settings.reasoning_cache_max_rows
            self.assertEqual(found, expected, line)


class TwoWriters(ConfigTest):
    def draft(self, **changes):
        draft = Draft(Launch({"config": str(self.config), "reasoning_content_path": str(self.store)}))
        for key, value in changes.items():
            draft.set(key, value)
        return draft

    def test_a_change_stays_that_was_saved_while_a_draft_waited(self):
        self.write("port: 1\n")
        draft = self.draft(api_key=KEY)
        self.do("config", "set", "daily_budget_usd", "5")
        draft.save()
        self.assertEqual(self.config.read_text(), f"port: 1\ndaily_budget_usd: 5\napi_key: {KEY}\n")

    def test_eight_commands_at_once_lose_nothing(self):
        wanted = {f"box{number}.base_url": f"http://127.0.0.1:1/{number}" for number in range(8)}
        with ThreadPoolExecutor(8) as pool:
            done = list(pool.map(lambda pair: self.run_command("config", "set", *pair, PROXY_PORT="0"), wanted.items()))
        self.assertEqual([status for status, _ in done], [0] * 8, done)
        self.assertLessEqual(wanted.items(), self.settings().by_key().items())

    def test_a_writer_that_cannot_get_the_lock_says_so_and_changes_nothing(self):
        self.write("port: 1\n")
        with files.locked(self.config), mock.patch.object(files, "_LOCK_SECONDS", 0):
            self.assertRegex(self.do("config", "set", "port", "2")[1], "cannot be locked.*It is unchanged")
        self.assertEqual(self.config.read_text(), "port: 1\n")

    def test_a_file_that_windows_holds_for_a_moment_is_tried_again(self):
        action = mock.Mock(side_effect=[PermissionError, "done", *[PermissionError] * 3])
        with mock.patch.object(files, "_RETRIES", 2):
            self.assertEqual(files.patiently(action), "done")
            self.assertRaises(PermissionError, files.patiently, action)

    def test_undoing_gives_back_the_very_file_or_none(self):
        self.write(before := "# Mine.\r\nPORT : 1\r\n")
        draft = self.draft(port="2", cors="true")
        draft.undo()
        draft.save()
        draft.undo()
        self.assertEqual(self.config.read_bytes().decode(), before)
        self.config.unlink()
        draft.save()
        draft.undo()
        self.assertFalse(self.config.exists())

    def test_undoing_keeps_what_another_writer_has_changed_since(self):
        self.write("port: 1\n")
        draft = self.draft(port="2", cors="true", host="localhost")
        draft.save()
        self.do("config", "set", "host", "::1")
        self.do("config", "set", "verbose", "true")
        draft.undo()
        self.assertEqual(self.config.read_text(), "port: 1\n# cors:\nhost: '::1'\nverbose: true\n")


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
            ("port: 1\r", "port: 1\rmodel: x\r"),
            ("model: a\rport: 1\n", "model: x\nport: 1\n"),
        ):
            self.assertEqual(formats.with_line(before, "model", "x"), after)

    def test_every_value_is_read_back_as_it_was_given(self):
        for value in ("a #b", "it's", "null", "~/x", "C:\\new", '{"a": "#"}', "[::1]", '"', "*", "思考", "a: b"):
            (entry,) = formats.read_config(formats.with_line("", "model", value), "file")
            self.assertEqual(entry.text, value)
