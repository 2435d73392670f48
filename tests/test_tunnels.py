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
from deepseek_cursor_proxy.server.tunnels.tailscale import Tailscale
from deepseek_cursor_proxy.system import network

from .support.client import CURSOR, KEY, result, user
from .support.deepseek import Say, call
from .support.harness import ProxyTest, install_script, is_running
from .support.loopback import eventually
from .support.tunnel_agent import FUNNEL_ERRORS, FUNNEL_HOST, FUNNEL_LINK, QUIC_ERROR, TOKEN
from .support.tunnel_edge import Edge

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
        self.assertEqual(proxy.state()["base_url"], "https://run1.ngrok-free.dev/v1")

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

    def test_reasoning_is_restored_through_each_tunnel(self):
        edge = Edge(self)
        for kind in PROGRAMS:
            with self.subTest(kind):
                self.install(kind, "ok")
                proxy = self.launch("--tunnel", kind, "--provider", "deepseek", PROXY_NGROK="")
                client = edge.client(proxy.wait_for(r"Base URL: +(https://\S+)")[1])
                self.deepseek.will(Say(f"Thought behind {kind}.", calls=[item := call()]))
                turn = client.chat(user(kind), headers=CURSOR).turn
                self.assertEqual(client.chat(user(kind), turn, result(item), headers=CURSOR).finish, "stop")
                self.assertEqual(self.deepseek.reasonings, [f"Thought behind {kind}."])
                self.assertEqual(client.get("/status.json").status, 403)
                proxy.stop()

    def test_without_the_program_the_proxy_serves_locally(self):
        proxy = self.launch(PROXY_NGROK="")
        proxy.wait_for("ngrok is not installed.*ngrok.com/download")
        self.assertEqual(proxy.state()["tunnel"]["state"], "failed")
        self.assertEqual(proxy.chat().finish, "stop")


class SupervisorTest(TunnelTest):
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


class Supervising(SupervisorTest):
    def test_ngrok_opens_without_its_inspector_however_much_it_logs(self):
        self.open("ngrok", "floods")
        expected = {
            "kind": "ngrok",
            "state": "open",
            "url": "https://run0.ngrok-free.dev",
            "problem": "",
            "since": mock.ANY,
            "link": "",
            "is_used_up": False,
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
        self.assertRegex(self.state_when(state="failed")["problem"], "ngrok config add-authtoken.* run `.* restart`")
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
        for number, kind in enumerate(("ngrok", "cloudflared")):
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


class Funnel(SupervisorTest):
    URL = f"https://{FUNNEL_HOST}"

    def switch_on(self):
        (self.home / "funnel-on").touch()

    def test_it_runs_in_the_foreground_and_keeps_its_url_over_a_restart(self):
        self.open("tailscale", "ok")
        before = self.state_when(state="open")
        self.assertEqual(self.starts()[0]["arguments"], ["funnel", self.deepseek.url])
        os.kill(self.starts()[0]["pid"], signal.SIGTERM)
        self.assertLogged("(?s)tailscale has stopped.*open again at the same URL")
        self.assertEqual((self.tunnel.state, self.announced), (before, [(self.URL, False)]))

    def test_on_first_use_it_waits_at_the_link_for_longer_than_any_start_may_take(self):
        clock = mock.patch.object(supervisor, "time", wraps=supervisor.time).start()
        self.addCleanup(mock.patch.stopall)
        self.open("tailscale", "link-waits")
        waiting = self.state_when(link=FUNNEL_LINK)
        self.assertEqual(waiting["state"], "starting")
        self.assertIn(FUNNEL_LINK, waiting["problem"])
        clock.monotonic.return_value = supervisor.time.monotonic() + 3600
        looks = clock.monotonic.call_count
        eventually(lambda: clock.monotonic.call_count > looks + 3)
        self.assertEqual(self.tunnel.state, waiting)
        self.switch_on()
        opened = self.state_when(state="open")
        self.assertEqual((opened["url"], opened["link"], opened["problem"]), (self.URL, "", ""))
        self.assertEqual((len(self.starts()), self.log), (1, f"No public URL for Cursor: {waiting['problem']}"))

    def test_the_wait_goes_on_when_the_program_shows_the_link_and_exits(self):
        self.open("tailscale", "link-exits")
        waiting = self.state_when(link=FUNNEL_LINK)

        def has_asked_three_times():
            self.assertEqual(self.tunnel.state, waiting)
            return (self.home / "starts.jsonl").read_text().count("\n") > 3

        eventually(has_asked_three_times)
        self.switch_on()
        self.assertEqual(self.state_when(state="open")["link"], "")
        self.assertEqual(self.log, f"No public URL for Cursor: {waiting['problem']}")

    def test_each_error_gets_advice_and_is_retried_only_if_it_can_pass(self):
        rows = {
            "no-https": ("failed", "admin/dns"),
            "no-attribute": ("failed", "admin/acls"),
            "shields-up": ("failed", "tailscale set --shields-up=false"),
            "no-operator": ("failed", "sudo tailscale set --operator=$USER"),
            "port-taken": ("restarting", "tailscale funnel status"),
            "no-daemon": ("restarting", "Open its app"),
        }
        self.assertEqual(rows.keys(), FUNNEL_ERRORS.keys())
        for behaviour, (state, advice) in rows.items():
            with self.subTest(behaviour):
                self.open("tailscale", behaviour, first_backoff=60)
                self.assertEqual(self.state_when(problem=advice)["state"], state)
                self.tunnel.close()

    def test_it_opens_once_tailscale_has_started(self):
        self.open("tailscale", "no-daemon,no-daemon,ok")
        self.assertAnnounced((self.URL, False))


class Allowance(SupervisorTest):
    def environment(self):
        return super().environment(**self.variables)

    def with_edge(self):
        edge = Edge(self)
        self.variables = edge.variables
        network.tls_context.cache_clear()
        self.addCleanup(network.tls_context.cache_clear)
        return edge

    def test_ngroks_log_can_say_that_it_is_used_up_until_a_tunnel_opens(self):
        self.variables = {}
        self.open("ngrok", "725")
        self.assertTrue(self.state_when(problem="--tunnel tailscale")["is_used_up"])
        (self.home / "mended").touch()
        self.assertFalse(self.state_when(state="open")["is_used_up"])

    def test_what_ngrok_tells_callers_is_found_out_and_so_is_the_new_month(self):
        edge = self.with_edge()
        edge.ngrok_error = "ERR_NGROK_727"
        self.open("ngrok", "ok", ask_soon=0.01)
        eventually(lambda: self.tunnel.state["is_used_up"])
        self.assertEqual(self.tunnel.state["state"], "open")
        edge.ngrok_error = ""
        eventually(lambda: not self.tunnel.state["is_used_up"])

    def test_only_a_free_domain_is_asked_and_another_error_says_nothing(self):
        edge = self.with_edge()
        with mock.patch.dict(os.environ, self.environment(), clear=True):
            for code, expected in (("ERR_NGROK_725", True), ("727", True), ("ERR_NGROK_3200", None)):
                edge.ngrok_error = code
                self.assertIs(Ngrok().is_used_up("https://a.ngrok-free.dev"), expected)
            self.assertIsNone(Ngrok().is_used_up("https://mine.ngrok.app"))
            self.assertIsNone(Cloudflared().is_used_up("https://a.trycloudflare.com"))
            self.assertEqual(edge.accepted, 3)
            edge.close()
            self.assertIsNone(Ngrok().is_used_up("https://a.ngrok-free.dev"))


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

    def test_an_address_inside_the_tailnet_is_no_public_url(self):
        self.assertEqual(self.report(Tailscale(), "Available within your tailnet:", "https://a.b.ts.net/").url, "")

    def test_what_tailscale_prints_after_its_url_changes_nothing(self):
        lines = ("Available on the internet:", "", "https://a.b.ts.net/\n", "|-- proxy", "https://a.b.ts.net:8443/")
        self.assertEqual(self.report(Tailscale(), *lines), Report(url="https://a.b.ts.net", is_connected=True))

    def test_tailscales_last_words_are_shown_unless_there_is_advice(self):
        self.assertEqual(self.report(Tailscale(), "Warning: old", "odd fault", "\n").problem, "odd fault")
        for line in ("Tailscale is stopped.", "Logged out."):
            self.assertIn("`tailscale up`", self.report(Tailscale(), line, "more words").problem)
        self.assertIn(FUNNEL_LINK, self.report(Tailscale(), f"   {FUNNEL_LINK}", "more words").problem)

    def test_success_or_an_error_ends_the_wait_at_the_link(self):
        for line in ("Success.", FUNNEL_ERRORS["no-https"]):
            self.assertEqual(self.report(Tailscale(), FUNNEL_LINK, line).link, "")

    def test_the_address_of_cloudflares_service_is_not_our_url(self):
        self.assertEqual(self.report(Cloudflared(), "INF Calling https://api.trycloudflare.com/tunnel"), Report())

    def test_a_quic_error_asks_for_a_restart_only_before_the_first_connection(self):
        self.assertTrue(self.report(Cloudflared(), QUIC_ERROR, "ERR another").needs_restart)
        self.assertFalse(self.report(Cloudflared(), "INF Registered tunnel connection", QUIC_ERROR).needs_restart)
