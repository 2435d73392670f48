"""The command line: commands, their help, and mistakes."""

import io
import re
import unittest
from contextlib import redirect_stdout

from deepseek_cursor_proxy.cli import arguments
from deepseek_cursor_proxy.cli.arguments import Arguments
from deepseek_cursor_proxy.cli.serve import instructions
from deepseek_cursor_proxy.errors import SettingsError
from deepseek_cursor_proxy.settings.schema import DECLARATIONS, ProviderSettings
from deepseek_cursor_proxy.settings.sources import flag_of

from .support.commands import CommandTest, Screen
from .support.harness import ProxyTest

COMMANDS = ("setup", "status", "start", "stop", "restart", "logs", "config", "doctor", "stats", "autostart")


def parse(line):
    return arguments.parse(line.split())


def printed_by(line):
    with redirect_stdout(io.StringIO()) as output, unittest.TestCase().assertRaises(SystemExit):
        parse(line)
    return output.getvalue()


class Parsing(unittest.TestCase):
    def test_flags_may_stand_before_or_after_the_command(self):
        expected = Arguments("stats", [], {"days": 3, "json": True}, {"port": "1", "verbose": "False"})
        for line in (
            "stats --days 3 --json --port 1 --no-verbose",
            "--days=3 --json --port 1 --no-verbose stats",
            "--json --port 2 --verbose stats --port=1 --days 3 --no-verbose",
            "--days 3 --json --port 1 --no-verbose -- stats",
        ):
            self.assertEqual(parse(line), expected, line)

    def test_every_command_takes_the_flag_of_every_setting_as_it_is_spelled_for_a_new_proxy(self):
        for switch in ("True", "False"):
            flags = {
                name: switch if isinstance(declaration.default, bool) else "-x y"
                for name, declaration in DECLARATIONS.items()
                if declaration.has_flag
            }
            for command in ("", *COMMANDS):
                self.assertEqual(arguments.parse([*command.split(), *arguments.spelled(flags)]).flags, flags)

    def test_a_value_may_be_the_name_of_a_command(self):
        self.assertEqual(parse("--trace-dir stats"), Arguments("", [], {}, {"trace_dir": "stats"}))

    def test_the_misspelt_flag_of_the_original_proxy_works(self):
        self.assertEqual(parse("--no-collasible-reasoning").flags, {"collasible_reasoning": "False"})

    def test_a_commands_words_keep_their_order_among_flags(self):
        for line, words in (
            ("autostart", []),
            ("autostart --port 1 on", ["on"]),
            ("config set --port 1 port -5", ["set", "port", "-5"]),
        ):
            self.assertEqual(parse(line).words, words)

    def test_each_mistake_is_named(self):
        for line, words in (
            ("--modle x", "Unknown flag --modle. Did you mean --model?"),
            ("stats --dayz=3", "Did you mean --days?"),
            ("-port 1", "Did you mean --port?"),
            ("stats --reset-access", "Run `deepseek-cursor-proxy --reset-access`"),
            ("doctor --days 3", "--days belongs to another command. Run `deepseek-cursor-proxy stats --days`"),
            ("docter", "Did you mean `doctor`?"),
            ("sk-" + "a" * 32, "Unknown command `[key]`. `deepseek-cursor-proxy --help` lists them"),
            ("autostart maybe", "See `deepseek-cursor-proxy autostart --help`"),
            ("stop now", "`stop` does not take `now`"),
            ("stats --days x", "must be a whole number"),
            ("--port", "expected one argument"),
            ("doctor --api-key sk-1", "set PROXY_API_KEY"),
            ("--kimi.api-key sk-1", "have no flags"),
            ("--display-reasoning false", "--no-display-reasoning turns it off"),
            ("--display-reasoning cursor", "A switch takes no value"),
            ("--display-reasoning=false", "--no-display-reasoning turns it off"),
        ):
            with self.subTest(line):
                with self.assertRaises(SettingsError) as raised:
                    parse(line)
                self.assertIn(words, str(raised.exception))


class Help(unittest.TestCase):
    def test_each_command_has_a_short_help_of_its_own(self):
        for command, own, foreign in (
            ("stats", "--chats", "--url"),
            ("doctor", "--url", "--days"),
            ("logs", "-f, --follow", "--json"),
            ("autostart", "on | off", "--reset-access"),
        ):
            text = printed_by(f"{command} --help")
            self.assertIn(own, text)
            self.assertNotIn(foreign, text)
            self.assertLess(text.count("\n"), 30, text)

    def test_the_main_help_has_commands_then_common_settings_then_the_rest(self):
        text = printed_by("-h")
        self.assertEqual(tuple(re.findall(r"(?m)^  ([a-z]+)  ", text)), COMMANDS)
        self.assertRegex(text, r"(?s)autostart.*common settings:.*--tunnel.*other settings:.*--cors")

    def test_the_main_help_lists_a_setting_only_if_it_has_a_flag(self):
        words = printed_by("--help").replace(",", " ").split()
        for name, declaration in DECLARATIONS.items():
            self.assertEqual(flag_of(name) in words, declaration.has_flag, name)

    def test_version_works_after_a_command_too(self):
        self.assertEqual(printed_by("stats --version"), printed_by("--version"))


class LogFile(CommandTest):
    def test_a_failure_to_start_is_written_to_the_log_file(self):
        self.assertEqual(self.run_command("--log-file", "my.log", "--port", "x"), (2, ""))
        self.assertIn("error: --port", (self.home / "my.log").read_text())

    def test_a_log_file_that_cannot_be_written_is_an_error(self):
        status, output = self.do("--log-file", self.home)
        self.assertEqual(status, 2)
        self.assertIn("Cannot write the log file", output)


class StartUp(ProxyTest):
    def printed(self, **settings):
        self.start(**settings)
        with redirect_stdout(Screen()):
            return "\n".join(instructions(self.proxy.service, "127.0.0.1:1"))

    def test_it_speaks_of_the_provider_in_use(self):
        text = self.printed(base_url="https://openrouter.ai/api/v1")
        self.assertRegex(text, r"(?s)deepseek/deepseek-v4-pro.*your OpenRouter API key.*OpenRouter at https://openr")
        self.assertNotIn("DeepSeek", text)

    def test_an_unknown_provider_is_named_by_its_address(self):
        self.assertIn("Provider:  https://gateway.example\n", self.printed(base_url="https://gateway.example"))

    def test_a_terminal_is_told_which_api_key_cursor_needs_and_the_link_to_the_page(self):
        for settings, words in (
            ({}, "your DeepSeek API key\n"),
            ({"access_token": ("a",)}, "which the access_token setting must list"),
            ({"access_token": ("a",), "api_key": "b"}, "one from the access_token setting"),
            ({"api_key": "b"}, "API key:   dcp-"),
            ({"added": {"kimi": ProviderSettings(api_key="b", base_url=self.deepseek.url)}}, "dcp-"),
        ):
            text = self.printed(provider="deepseek", **settings)
            self.assertIn(words, text)
            self.assertIn(self.proxy.service.gate.page_link("127.0.0.1:1"), text)
