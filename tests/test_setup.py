"""`setup`, driven on a pseudo-terminal as a user drives it."""

import os
import re
import signal
import subprocess
import sys
import threading
import unittest
from contextlib import suppress
from unittest import mock

from .support import makers
from .support.client import CURSOR, KEY, OUTSIDE, Client, result, user
from .support.commands import CommandTest
from .support.deepseek import FakeDeepSeek, Say, call
from .support.harness import install_script, posix_only
from .support.loopback import eventually, free_port
from .support.tunnel_agent import FUNNEL_LINK, TOKEN
from .support.tunnel_edge import Edge

# The terminal must be the child's own, or the developer's would be asked for the key.
ON_ITS_TERMINAL = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
    " signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, command, home, environment):
        self._master, slave = os.openpty()
        command = [sys.executable, "-S", "-c", ON_ITS_TERMINAL, *command]
        self.process = subprocess.Popen(
            command, cwd=home, env=environment, stdin=slave, stdout=slave, stderr=slave, start_new_session=True
        )
        os.close(slave)
        self._received, self._position = bytearray(), 0
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while block := os.read(self._master, 4096):
                self._received += block

    @property
    def screen(self):
        return self._received.decode(errors="replace").replace("\r", "")

    def expect(self, pattern):
        with suppress(AssertionError):
            eventually(lambda: re.search(pattern, self.screen[self._position :]) or not self._reader.is_alive())
        found = re.search(pattern, self.screen[self._position :])
        assert found, f"{pattern!r} is not in:\n{self.screen}"
        self._position += found.end()
        return found

    def answer(self, question, text=""):
        self.expect(f"{question}.*[:.] $")
        os.write(self._master, text.encode() if text == "\x03" else f"{text}\n".encode())

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)

    def close(self):
        with suppress(subprocess.TimeoutExpired):
            self.interrupt()  # A process that is killed saves no record of its coverage.
        self.process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self._master)


@posix_only
class Setup(CommandTest):
    def setup(self, *flags, **variables):
        """The "browser" notes the address that it is given."""
        browser = self.home / "bin" / "browser"
        browser.parent.mkdir(exist_ok=True)
        browser.write_text('#!/bin/sh\necho "$1" > ~/opened\n')
        browser.chmod(0o755)
        self.addCleanup(self.do, "stop")
        environment = self.environment(
            **{"PROXY_PORT": "0", "PROXY_PROVIDER": "deepseek", "BROWSER": str(browser), **variables}
        )
        terminal = Terminal([*self.command, "setup", *flags], self.home, environment)
        self.addCleanup(terminal.close)
        self.addCleanup(lambda: self.assertNotRegex(terminal.screen, f"Traceback|{KEY}|{TOKEN}"))
        return terminal

    def install(self, kind="ngrok", plan="direct"):
        install_script(self.home / "bin", kind, "tests.support.tunnel_agent", kind, self.home, plan)

    def another_provider(self):
        other = FakeDeepSeek(rules=makers.rules)
        other.models = ("kimi-k3",)
        self.addCleanup(other.close)
        return other

    def up_to_the_tunnel(self, key=KEY, **variables):
        terminal = self.setup(**variables)
        terminal.answer("API key", key)
        terminal.answer("another provider")
        terminal.answer("sub-agents")
        return terminal

    def last_questions(self, terminal, at_login="n"):
        terminal.answer("Name chats")
        terminal.answer("every login", at_login)

    def settings(self):
        return [line for line in self.config.read_text().splitlines() if line and not line.startswith("#")]

    def test_from_an_empty_home_to_a_restored_tool_loop_and_then_again(self):
        self.install()
        terminal = self.up_to_the_tunnel()
        terminal.answer(r"Which one\? \[ngrok")
        terminal.answer("Authtoken", f"ngrok config add-authtoken {TOKEN}")
        self.last_questions(terminal, at_login="")  # No service manager is on this PATH.
        values = terminal.expect(r"(?s)reaches this proxy.*model: +(\S+).*Key: +(\S+).*URL: +\S+:(\d+)/v1.*Waiting")
        self.assertIn("Balance: 7.50 USD", terminal.screen)
        self.assertEqual(self.settings(), [f"api_key: {KEY}"])
        self.assertEqual(
            (self.config.stat().st_mode & 0o777, TOKEN in (self.home / "ngrok.yml").read_text()), (0o600, True)
        )

        cursor, item = Client(int(values[3])), call()
        as_cursor = {"model": values[1], "key": values[2], "headers": CURSOR | OUTSIDE}
        cursor.chat(**as_cursor | {"key": "sk-a-slip"})
        terminal.expect("Cursor's request has arrived, but failed: .*token")
        self.deepseek.will(Say("R1", calls=[item]))
        turn = cursor.chat(user(), **as_cursor).turn
        terminal.expect("Cursor's first request has arrived")
        self.assertEqual(
            (terminal.process.wait(60), (self.home / "opened").read_text()),
            (0, self.report()["status_url"] + "\n"),
        )

        other = self.another_provider()
        again = self.setup()
        again.answer(r"\[keep the present one")
        again.answer("another provider", "y")
        again.answer("Which one", "ki")
        again.answer("Its address", other.url)
        again.answer("Kimi API key", "sk-kimi")
        again.answer("another provider")
        again.answer("(?s)cheaper models of DeepSeek fall back.*The fallback, such as kimi/kimi-k3", "nobody/nothing")
        again.answer("(?s)does not work.*The fallback", "kimi/kimi-k3")
        again.answer("sub-agents, such as the cheaper deepseek-flash", "yes")
        again.answer("(?s)Type the model's name.*sub-agents", "deepseek-flash")
        again.answer(r"Which one\? \[ngrok")
        again.answer("Name chats", "y")
        again.answer(r"every login\? \[no")
        again.expect(rf"(?s){values[2]}.*:{cursor.port}/v1.*kimi/kimi-k3.*Waiting")
        self.assertEqual((again.interrupt(), len(self.settings())), (0, 6))
        self.assertLessEqual({"fallback_model: kimi/kimi-k3", "subagent_model: deepseek-flash"}, set(self.settings()))
        self.assertEqual(
            (cursor.chat(user(), turn, result(item), **as_cursor).status, self.deepseek.reasonings), (200, ["R1"])
        )

    def check_a_tool_loop_through(self, edge, terminal):
        model, key, url = terminal.expect(
            r"(?s)custom model: +(\S+).*Key: +(\S+)\n.*URL: +(https\S+).*Waiting"
        ).groups()
        cursor, item = edge.client(url), call()
        self.deepseek.will(Say("R1", calls=[item]))
        turn = cursor.chat(user(), model=model, key=key, headers=CURSOR).turn
        self.assertIsNone(cursor.chat(user(), turn, result(item), model=model, key=key, headers=CURSOR).error)
        self.assertEqual((self.deepseek.reasonings, terminal.process.wait(60)), (["R1"], 0))

    def test_it_leads_to_a_restored_tool_loop_through_each_tunnel(self):
        edge = Edge(self)
        (self.home / "ngrok.yml").write_text("authtoken: mine")
        for kind in ("ngrok", "cloudflared", "tailscale"):
            with self.subTest(kind):
                self.install(kind, "ok")
                terminal = self.up_to_the_tunnel(**edge.variables)
                terminal.answer("Which one", kind)
                self.last_questions(terminal)
                terminal.expect("reaches this proxy")
                self.check_a_tool_loop_through(edge, terminal)

    def test_it_waits_until_funnel_is_switched_on_and_a_request_inside_the_tailnet_proves_nothing(self):
        edge = Edge(self)
        edge.is_inside_tailnet = True
        self.install("tailscale", "link-waits")
        terminal = self.up_to_the_tunnel(**edge.variables)
        terminal.answer(r"(?s)tailscale \(installed\)[^\n]*can be slow.*Which one\? \[tailscale")
        self.last_questions(terminal)
        terminal.expect(re.escape(FUNNEL_LINK))
        (self.home / "funnel-on").touch()
        terminal.expect("does not prove the public path")
        edge.is_inside_tailnet = False
        self.check_a_tool_loop_through(edge, terminal)
        self.assertEqual((terminal.screen.count(FUNNEL_LINK), "reaches this proxy" in terminal.screen), (1, False))

    def test_someone_with_only_kimis_key_is_given_kimis_model_and_the_token(self):
        kimi = self.another_provider()
        terminal = self.setup()
        terminal.answer("API key")
        terminal.answer("another provider", "y")
        terminal.answer("Which one", "kimi")
        terminal.answer(r"(?s)For China, its address is https://api.moonshot.cn.*Its address", kimi.url)
        terminal.answer("Kimi API key", "sk-kimi")
        terminal.answer("another provider")
        terminal.answer("sub-agents")
        terminal.answer("Which one", "none")
        self.last_questions(terminal)
        model, key, rest = terminal.expect(r"(?s)Model: +(\S+).*API key: +(\S+)\n(.*)Waiting").groups()
        self.assertEqual(
            (self.found().chat(model=model, key=key, headers=OUTSIDE).status, model), (200, "kimi/kimi-k3")
        )
        self.assertEqual(kimi.headers[-1]["Authorization"], "Bearer sk-kimi")
        self.assertNotRegex(rest, "deepseek-(v4|flash)")
        self.assertRegex(self.do("status")[1], rf"API key: .*{key}.*\n +Models: +kimi/kimi-k3")

    def test_another_companys_key_is_refused_with_whose_it_is_and_sent_nowhere(self):
        terminal = self.setup()
        for prefix, issuer in (("sk-proj-", "OpenAI"), ("sk-ant-", "Anthropic"), ("sk-or-", "OpenRouter")):
            terminal.answer("API key", f"{prefix}mine")
            terminal.expect(f"This API key is {issuer}'s, so the proxy does not send it to DeepSeek.\n")
        self.assertEqual(self.deepseek.accepted, 0)

    def test_a_key_follows_a_new_address_only_if_it_is_typed_again(self):
        old, new = self.another_provider(), self.another_provider()
        self.write_config(f"api_key: {KEY}\nkimi.base_url: {old.url}\nkimi.api_key: sk-kimi\ntunnel: none")
        terminal = self.setup()
        terminal.answer("API key")
        for key in ("", "sk-kimi"):
            self.assertEqual(new.accepted, 0)
            terminal.answer("another provider", "y")
            terminal.answer("Which one", "kimi")
            terminal.answer("Its address", new.url)
            terminal.answer(r"Kimi API key \(hidden\) \[none", key)
        for question in ("another provider", "sub-agents", "Which one"):
            terminal.answer(question)
        self.last_questions(terminal)
        token = terminal.expect(r"API key: +(dcp-\w+)")[1]
        self.assertIsNone(self.found().chat(model="kimi/kimi-k3", key=token).error)
        self.assertEqual(new.headers[-1]["Authorization"], "Bearer sk-kimi")

    @unittest.skipUnless(sys.platform == "linux", "the real command chooses systemd only on Linux")
    def test_autostart_is_turned_on_survives_a_cancelled_run_and_is_turned_off(self):
        install_script(self.home / "bin", "systemctl", "tests.support.login_service")
        self.install("cloudflared", plan="silent")
        for tunnel, at_login, state in (
            ("none", "y", "is on, and its proxy is running"),
            ("cloudflared", "n", "is on, and its proxy is running"),
            ("none", "n", "is off"),
        ):
            terminal = self.up_to_the_tunnel()
            terminal.answer("Which one", tunnel)
            self.last_questions(terminal, at_login)
            terminal.expect("Waiting for the first" if tunnel == "none" else "runs in the background")
            terminal.interrupt()
            self.assertIn(state, self.do("autostart")[1])
            self.assertEqual(self.found().chat(key=KEY).status, 200)

    @unittest.skipUnless(sys.platform == "linux", "the real command chooses systemd only on Linux")
    def test_a_key_is_checked_and_used_at_the_address_that_autostart_has_saved(self):
        install_script(self.home / "bin", "systemctl", "tests.support.login_service")
        overruled = self.another_provider()
        self.write_config(f"base_url: {overruled.url}")
        self.assertEqual(self.run_command("autostart", "on", PROXY_PORT="0", PROXY_TUNNEL="none")[0], 0)
        self.do("stop")
        terminal = self.up_to_the_tunnel(PROXY_BASE_URL="")
        terminal.answer("Which one", "none")
        self.last_questions(terminal, "y")
        terminal.expect("Waiting for the first")
        self.assertEqual((overruled.accepted, self.found().chat(key=KEY).status), (0, 200))

    def test_a_wrong_key_is_asked_for_again_and_a_local_client_needs_no_tunnel(self):
        self.deepseek.has_money = False
        terminal = self.setup()
        for key, words in (
            ("sk-wrong-key", "Authentication Fails"),
            ("sk-with a space", "has a space"),
            (KEY, "too low"),
        ):
            terminal.answer("API key", key)
            terminal.expect(words)
        terminal.answer("another provider", "y")
        terminal.answer("Which one", "vllm")
        terminal.answer("Its address")
        terminal.answer("(?s)vllm was not added.*another provider")
        terminal.answer("sub-agents")
        terminal.answer("Which one", "n")
        terminal.answer("(?s)Answer with one of.*Which one", "none")
        self.last_questions(terminal)
        terminal.expect(r"(?s)Enter these in your client.*Base URL: +http://127.0.0.1:\d+/v1.*Waiting")
        self.assertEqual(self.settings(), ["tunnel: none", f"api_key: {KEY}"])

    def test_without_a_tunnel_program_it_says_how_to_install_one_and_looks_again(self):
        terminal = self.up_to_the_tunnel(key="")
        terminal.answer(r"Which one\? \[ngrok")
        terminal.expect(r"To install ngrok.* (brew|snap) install ngrok")
        self.install("cloudflared")
        terminal.answer("look again")
        terminal.expect(r"(?s)cloudflared \(installed\).*Which one\? \[cloudflared")

    def test_a_tunnel_that_fails_is_explained_and_the_answers_are_kept(self):
        self.install(plan="107")
        (self.home / "ngrok.yml").write_text("authtoken: revoked")
        terminal = self.up_to_the_tunnel()
        terminal.answer("Which one")
        self.last_questions(terminal)
        terminal.expect("The public URL does not work. ngrok's authtoken is wrong.*Your answers are saved")
        self.assertEqual((terminal.process.wait(60), len(self.settings())), (1, 1))

    def test_an_allowance_that_is_used_up_is_named_without_a_long_wait(self):
        edge = Edge(self)
        edge.ngrok_error = "ERR_NGROK_725"
        self.install(plan="ok")
        terminal = self.up_to_the_tunnel(NGROK_AUTHTOKEN="mine", **edge.variables)
        terminal.answer("Which one")
        self.last_questions(terminal)
        terminal.expect("The public URL does not work.*allowance is used up")
        self.assertEqual(terminal.process.wait(60), 1)

    def test_an_authtoken_that_ngrok_does_not_take_changes_nothing(self):
        self.install()
        terminal = self.up_to_the_tunnel()
        terminal.answer("Which one")
        terminal.answer("Authtoken", "?")
        terminal.answer("Authtoken", TOKEN)
        (self.home / "bin" / "ngrok").write_text("#!/bin/sh\necho No.; exit 1")
        self.last_questions(terminal)
        terminal.expect("ngrok did not take the authtoken, so nothing was changed: No.")
        self.assertEqual((terminal.process.wait(60), self.config.exists()), (1, False))

    def test_ctrl_c_at_a_question_leaves_nothing_behind(self):
        self.install()
        terminal = self.up_to_the_tunnel()
        terminal.answer("Which one")
        terminal.answer("Authtoken", TOKEN)
        terminal.answer("Name chats", "\x03")
        terminal.expect("nothing was changed")
        self.assertEqual((terminal.process.wait(60), [path.name for path in self.home.iterdir()]), (130, ["bin"]))

    def test_ctrl_c_while_the_tunnel_opens_undoes_the_file_and_the_start(self):
        self.install(plan="silent")
        (self.home / "ngrok.yml").write_text("authtoken: mine")
        self.config.parent.mkdir()
        self.config.write_text("cors: true # Mine.")
        terminal = self.up_to_the_tunnel()
        terminal.answer("Which one")
        self.last_questions(terminal)
        eventually((self.home / "starts.jsonl").exists)
        self.assertEqual((terminal.interrupt(), self.config.read_text()), (130, "cors: true # Mine."))
        eventually(lambda: not list(self.home.glob("**/running/*")))

    def test_ctrl_c_in_a_second_run_brings_the_proxy_back_with_its_variables(self):
        self.install("cloudflared", plan="silent")
        self.launch(PROXY_DAILY_BUDGET_USD="2").wait_for("Base URL")
        terminal = self.up_to_the_tunnel()
        terminal.answer("Which one", "cloudflared")
        self.last_questions(terminal)
        eventually((self.home / "starts.jsonl").exists)
        self.assertEqual(terminal.interrupt(), 130)
        eventually(lambda: re.search(r"(?s)URL: +http://127.*2.00 of the budget", self.do("status")[1]))

    def test_it_refuses_to_begin_if_a_new_proxy_would_lack_the_running_ones_access_token(self):
        self.launch(PROXY_ACCESS_TOKEN="mine").wait_for("Base URL")
        self.setup().expect("lack its access_token. Nothing was changed.*config set access_token")
        self.write_config("access_token: mine")
        self.setup().expect("1. Providers")

    def test_a_key_that_cannot_be_checked_is_kept_only_on_request_and_an_empty_account_is_named(self):
        self.deepseek.has_money = False
        terminal = self.setup()
        terminal.answer("API key", KEY)
        terminal.expect("The balance is too low")
        terminal.answer("another provider", "perhaps")
        terminal.expect("Answer with one of: yes, no")
        for address, verdict in (("", "vllm was not added"), (f"http://127.0.0.1:{free_port()}/v1", "Cannot reach")):
            terminal.answer("another provider", "y")
            terminal.answer("Which one", "vllm")
            terminal.answer("Its address", address)
            if address:
                terminal.answer("API key", "sk-work")
            terminal.expect(verdict)
        terminal.answer("without the check", "y")
        terminal.answer("another provider")
        terminal.answer("The fallback")
        terminal.answer("sub-agents")
        terminal.answer("Which one", "none")
        self.last_questions(terminal)
        terminal.expect("Waiting")
        self.assertIn("vllm.api_key: sk-work", self.settings())

    def test_after_stop_enter_keeps_the_port_and_the_no_to_starting_at_login(self):
        port = free_port()
        for flags, key, tunnel, default in ((("--port", str(port)), KEY, "none", "yes"), ((), "", "", "no")):
            terminal = self.setup(*flags, PROXY_PORT="")
            terminal.answer("API key", key)
            terminal.answer("another provider")
            terminal.answer("sub-agents")
            terminal.answer("Which one", tunnel)
            terminal.answer("Name chats")
            terminal.answer(rf"every login\? \[{default}", "n")
            terminal.expect(f"(?s):{port}/v1.*Waiting")
            self.do("stop")

    def test_the_chosen_tunnel_replaces_the_running_proxys_flag_and_this_terminals_variable(self):
        self.install("cloudflared")
        for flags, variables in ((["--tunnel", "cloudflared"], {}), ([], {"PROXY_TUNNEL": "cloudflared"})):
            self.write_config("")
            self.launch(*flags, PROXY_NGROK="", **variables).wait_for("Base URL: +http")
            terminal = self.up_to_the_tunnel(**variables)
            terminal.answer(r"Which one\? \[cloudflared", "none")
            self.last_questions(terminal)
            terminal.expect(r"Base URL: +http://127")
            self.assertEqual("Remove PROXY_TUNNEL" in terminal.screen, bool(variables))
            self.do("stop")

    def test_it_says_when_a_variable_would_win_over_the_typed_key(self):
        terminal = self.setup(PROXY_API_KEY="sk-stale")
        terminal.answer("API key", KEY)
        terminal.expect("PROXY_API_KEY still wins over the file")


class WithoutATerminal(CommandTest):
    def test_it_is_not_for_the_cursor_backend(self):
        self.assertIn("docs/cursor-backend.md", self.do("setup", "--backend", "cursor", stdin=mock.Mock())[1])

    def test_it_asks_nothing_and_names_the_commands(self):
        status, output = self.do("setup")
        self.assertEqual((status, output.count("config set"), self.config.exists()), (1, 2, False))
