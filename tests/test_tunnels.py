"""Tunnels, with fake tunnel programs."""

import json
import os
import signal
import unittest
from functools import reduce
from pathlib import Path
from unittest import mock

from deepseek_cursor_proxy.server.tunnels import Report, supervisor
from deepseek_cursor_proxy.server.tunnels.cloudflared import Cloudflared
from deepseek_cursor_proxy.server.tunnels.ngrok import Ngrok
from deepseek_cursor_proxy.server.tunnels.supervisor import PROGRAMS, Target, Tunnel, Waits

from .support.client import KEY
from .support.harness import ProxyTest, install_script, is_running
from .support.loopback import eventually
from .support.tunnel_agent import QUIC_ERROR, TOKEN

QUICK = Waits(tick=0.005, check=0.01, first_backoff=0.005)


class TunnelTest(ProxyTest):
    def install(self, kind, plan):
        return install_script(self.home / "bin", kind, "tests.support.tunnel_agent", kind, self.home, plan)

    def starts(self):
        return [json.loads(line) for line in (self.home / "starts.jsonl").read_text().splitlines()]


class WithTheProxy(TunnelTest):
    def test_the_url_is_printed_and_shown_and_so_is_a_changed_one(self):
        self.install("ngrok", "old,no-api")
        proxy = self.launch("--ngrok")
        proxy.wait_for(r"Base URL: +https://run0\.ngrok-free\.dev/v1")
        os.kill(self.starts()[0]["pid"], signal.SIGTERM)
        proxy.wait_for(r"has changed.* https://run1\.ngrok-free\.dev/v1")
        self.assertEqual(proxy.get("/status.json").json["base_url"], "https://run1.ngrok-free.dev/v1")

    def test_the_program_gets_no_secret_and_ends_when_the_proxy_is_killed(self):
        self.install("ngrok", "ok")
        names = ("PROXY_API_KEY", "PROXY_KIMI_API_KEY", "PROXY_ACCESS_TOKEN", "CURSORPIPE_BEARER_TOKEN")
        secrets = dict.fromkeys(names, KEY) | {"PROXY_EXTRA_HEADERS": "a=b", "PROXY_KIMI_EXTRA_HEADERS": "a=b"}
        proxy = self.launch("--ngrok", "--ngrok-url", "mine.ngrok.app", **secrets)
        proxy.wait_for(r"Base URL: +https://mine\.ngrok\.app/v1")
        (start,) = self.starts()
        self.assertEqual(start["arguments"][:2], ["http", f"http://127.0.0.1:{proxy.port}"])
        self.assertEqual(secrets.keys() & start["variables"], set())
        proxy.kill()
        eventually(lambda: not is_running(start["pid"]))

    def test_without_the_program_the_proxy_serves_locally(self):
        proxy = self.launch(PROXY_NGROK="")
        proxy.wait_for("ngrok is not installed.*ngrok.com/download")
        self.assertEqual(proxy.get("/status.json").json["tunnel"]["state"], "failed")
        self.assertEqual(proxy.chat().finish, "stop")


class Supervising(TunnelTest):
    def open(self, kind, plan=None, **waits):
        if plan:
            self.install(kind, plan)
        environment = mock.patch.dict(os.environ, self.environment(), clear=True)
        environment.start()
        self.addCleanup(environment.stop)
        self.announced = []
        target = Target(f"127.0.0.1:{self.deepseek.port}", self.deepseek.port, self.store)
        self.tunnel = Tunnel(kind, None, target, lambda *news: self.announced.append(news), QUICK._replace(**waits))
        self.addCleanup(self.tunnel.close)

    def state_when(self, **words):
        """Wait for a state whose fields contain these words."""

        def matching():
            state = self.tunnel.state
            return all(word in state[name] for name, word in words.items()) and state

        return eventually(matching, 60)

    def assertAnnounced(self, *expected):
        eventually(lambda: len(self.announced) >= len(expected), 60)
        self.assertEqual(self.announced, list(expected))

    def test_ngrok_opens_without_its_inspector_however_much_it_logs(self):
        self.open("ngrok", "floods")
        expected = {
            "kind": "ngrok",
            "state": "open",
            "url": "https://run0.ngrok-free.dev",
            "problem": "",
            "since": mock.ANY,
        }
        self.assertEqual(self.state_when(state="open"), expected)
        self.assertIn("--inspect=false", self.starts()[0]["arguments"])

    def test_closing_the_tunnel_stops_its_program(self):
        self.open("ngrok", "no-api")
        self.state_when(state="open")
        self.tunnel.close()
        with mock.patch.dict(os.environ, PATH=os.defpath):  # is_running needs `ps`.
            eventually(lambda: not is_running(self.starts()[0]["pid"]))
        self.assertEqual(self.log, "")

    def test_a_bad_token_is_explained_once_and_never_shown(self):
        self.open("ngrok", "105")
        self.assertIn("ngrok config add-authtoken", self.state_when(state="failed")["problem"])
        self.tunnel.close()
        self.assertEqual((len(self.starts()), self.log.count("ERR_NGROK_105")), (1, 1))
        self.assertNotIn(TOKEN, self.log)

    def test_a_file_that_is_no_program_is_explained(self):
        path = self.home / "bin" / ("ngrok.exe" if os.name == "nt" else "ngrok")
        path.parent.mkdir()
        path.touch(0o755)
        self.open("ngrok")
        self.assertIn(f"Cannot run {path}", self.state_when(state="failed")["problem"])

    def test_a_program_that_exits_while_its_child_holds_the_pipe_is_restarted(self):
        self.open("ngrok", "leaves-child,ok")
        self.state_when(state="open")
        os.kill(self.starts()[0]["pid"], signal.SIGTERM)
        self.assertAnnounced(("https://run0.ngrok-free.dev", False), ("https://run1.ngrok-free.dev", True))
        self.assertIn("ngrok has stopped", self.log)

    def test_a_problem_that_repeats_is_logged_once(self):
        self.open("cloudflared", "offline,offline,ok")
        self.assertAnnounced(("https://run2-some-words.trycloudflare.com", False))
        self.assertEqual(self.log.count("failed to request quick Tunnel"), 1)

    def test_a_slow_start_gets_a_warning(self):
        self.open("ngrok", "silent", slow_start=0)
        self.assertEqual(self.state_when(problem="has no URL yet")["state"], "starting")

    def test_a_program_that_never_gives_a_url_is_restarted(self):
        self.open("ngrok", "silent", start=0.02, first_backoff=60)
        self.assertEqual(self.state_when(problem="cannot connect")["state"], "restarting")

    def test_a_program_that_has_worked_is_started_again_after_its_file_was_away(self):
        path = self.install("ngrok", "ok")
        self.open("ngrok")
        self.state_when(state="open")
        away = path.rename(self.home / "away")
        os.kill(self.starts()[0]["pid"], signal.SIGTERM)
        self.state_when(state="restarting", problem="keeps looking")
        away.rename(path)
        self.state_when(state="open", url="run1")

    def test_if_only_the_other_program_is_installed_it_is_offered(self):
        self.install("cloudflared", "ok")
        self.open("ngrok")
        self.assertRegex(self.state_when(state="failed")["problem"], "`--tunnel cloudflared`, or run .* setup")

    def test_the_pause_before_a_restart_doubles_up_to_its_limit(self):
        pauses = []

        def wait(seconds):
            pauses.append(seconds)
            return len(pauses) == 7

        with mock.patch.object(Tunnel, "_run_program"), mock.patch.object(supervisor, "threading") as threading:
            threading.Event().wait = wait
            self.open("ngrok", first_backoff=4, max_backoff=30)
            self.tunnel._supervise()
        self.assertEqual(pauses, [0, 4, 8, 16, 30, 30, 30])

    def test_a_problem_that_returns_after_the_tunnel_has_worked_is_logged_again(self):
        self.open("cloudflared", "ok")
        for _ in range(2):
            self.state_when(state="open")
            (self.home / "cut-0").touch()
            self.state_when(state="restarting")
            (self.home / "cut-0").unlink()
        eventually(lambda: self.log.count("has lost its connection") == 2)

    def test_a_revoked_quick_tunnel_is_restarted_and_its_new_url_announced(self):
        self.open("cloudflared", "ok", reconnect=0.02)
        self.state_when(state="open")
        (self.home / "cut-0").touch()
        self.assertAnnounced(*((f"https://run{n}-some-words.trycloudflare.com", bool(n)) for n in (0, 1)))
        self.assertIn("has lost its connection", self.log)
        self.assertNotIn("http2", self.starts()[1]["arguments"])

    def test_a_short_loss_of_the_connection_is_shown_and_keeps_the_url(self):
        for number, kind in enumerate(PROGRAMS):
            with self.subTest(kind):
                self.open(kind, "ok")
                before, cut = self.state_when(state="open"), self.home / f"cut-{number}"
                cut.touch()
                self.assertEqual(self.state_when(state="restarting", problem="lost its connection")["url"], "")
                cut.unlink()
                self.assertEqual(self.state_when(state="open"), before)
                self.tunnel.close()
                self.assertEqual((self.announced, len(self.starts())), ([(before["url"], False)], number + 1))

    def test_where_udp_is_blocked_the_next_try_uses_http2(self):
        self.open("cloudflared", "no-udp")
        self.assertAnnounced(("https://run1-some-words.trycloudflare.com", False))
        first, second = (" ".join(start["arguments"]) for start in self.starts())
        self.assertNotIn("--protocol", first)
        self.assertIn("--protocol http2", second)

    def test_cloudflared_gets_an_empty_config_in_place_of_the_users(self):
        arguments = Cloudflared().arguments(Target("127.0.0.1:1", 1, self.store), None, 0)
        self.assertEqual(Path(arguments[arguments.index("--config") + 1]).read_text(), "{}\n")


class Logs(unittest.TestCase):
    def report(self, program, *lines):
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        return reduce(lambda report, line: program.read_line(line, report), texts, Report())

    def test_an_unknown_ngrok_error_is_shown_without_the_token(self):
        report = self.report(Ngrok(), {"lvl": "eror", "msg": "failed", "err": "Your authtoken: abc\r\nERR_NGROK_1"})
        self.assertEqual(report.problem, "failed: Your authtoken: [redacted] ERR_NGROK_1")

    def test_the_token_from_the_environment_is_never_shown(self):
        with mock.patch.dict(os.environ, NGROK_AUTHTOKEN="odd-shape"):
            self.assertEqual(self.report(Ngrok(), "ERROR: odd-shape is bad").problem, "ERROR: [redacted] is bad")

    def test_a_fatal_ngrok_error_is_not_hidden_by_later_ones(self):
        report = self.report(Ngrok(), "ERR_NGROK_4018", "ERR_NGROK_334", {"lvl": "crit", "msg": "command failed"})
        self.assertTrue(report.is_fatal)
        self.assertIn("ERR_NGROK_4018", report.problem)

    def test_a_long_error_is_cut_short(self):
        for program, line in ((Ngrok(), "ERROR: " + "x" * 9000), (Cloudflared(), "ERR " + "x" * 9000)):
            self.assertEqual(len(self.report(program, line).problem), 400)

    def test_the_address_of_cloudflares_service_is_not_our_url(self):
        self.assertEqual(self.report(Cloudflared(), "INF Calling https://api.trycloudflare.com/tunnel"), Report())

    def test_a_quic_error_asks_for_a_restart_only_before_the_first_connection(self):
        self.assertTrue(self.report(Cloudflared(), QUIC_ERROR, "ERR another").needs_restart)
        self.assertFalse(self.report(Cloudflared(), "INF Registered tunnel connection", QUIC_ERROR).needs_restart)
