"""A saved change of the config file, while the proxy runs."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

from deepseek_cursor_proxy.cli.serve import ConfigWatcher
from deepseek_cursor_proxy.server import access
from deepseek_cursor_proxy.settings import sources

from .support.client import KEY, OUTSIDE, result, user
from .support.deepseek import FakeDeepSeek, Gate, Say, call
from .support.harness import ProxyTest, install_script
from .support.loopback import eventually


class Watched(ProxyTest):
    def watch(self, text="# Empty so far.", **flags):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_text(text)
        flags = {"config": str(self.config), "port": "0", "tunnel": "none", "base_url": self.deepseek.url, **flags}
        flags["reasoning_content_path"] = str(self.store)

        def load(text):
            return sources.load({name: value for name, value in flags.items() if value}, {}, text)

        self.start(**vars(load(None)))
        self.watcher = ConfigWatcher(self.proxy.service.settings, load)

    def save(self, text):
        self.config.write_bytes(text if isinstance(text, bytes) else text.encode())
        self.check()

    def check(self):
        with redirect_stdout(io.StringIO()):
            for _ in range(2):
                self.watcher.check(self.proxy)

    def notices(self):
        return [notice["advice"] for notice in self.client.state()["notices"]]

    def test_a_change_applies_is_named_and_leaves_a_running_answer_and_its_chat_alone(self):
        self.watch("api_key: sk-first")
        self.deepseek.will(Say("R1", calls=[item := call()], after=2, then=(gate := Gate())))
        running = self.client.begin(user(), until="R1")
        self.save("api_key: sk-second\nreasoning_effort: low")
        self.assertLogged("these apply now: reasoning_effort, api_key.$")
        gate.set()
        self.assertEqual(self.restored(user(), running.finish().turn, result(item)), ["R1"])
        sent = self.deepseek.requests[-1]["reasoning_effort"], self.deepseek.headers[-1]["Authorization"]
        self.assertEqual(sent, ("low", "Bearer sk-second"))
        self.assertNotIn("sk-second", self.log)

    def test_a_flag_still_wins(self):
        self.watch(reasoning_effort="max")
        self.save("reasoning_effort: low")
        self.assertEqual((self.sent()["reasoning_effort"], "apply now" in self.log), ("max", False))

    def test_a_file_that_is_wrong_empty_or_missing_changes_nothing_and_the_page_says_why(self):
        self.watch(f"access_token: {KEY}")
        for content, words in (
            ("acess_token: x", "Did you mean `access_token`"),
            ("provider: olama", "must be one of"),
            ("prices_path: absent.json", "Cannot use the prices"),
            ("port: 1".encode("utf-16"), "not UTF-8"),
            (" \r\n", "is empty"),
            (None, "Cannot read"),
        ):
            self.save(content) if content else (self.config.unlink(), self.check())
            self.assertEqual([self.chat(key=key).status for key in (KEY, "sk-other")], [200, 403], content)
            self.assertRegex(self.notices()[0], f"{words}.* The earlier settings still apply")
            self.assertLogged(words)
        self.save(f"access_token: {KEY}")
        self.assertNotIn("settings", str(self.notices()))
        self.assertLogged("applies again")

    def test_a_file_that_is_caught_half_written_never_applies(self):
        self.watch(f"cors: true\naccess_token: {KEY}")
        self.config.write_text("cors: true\n")
        self.watcher.check(self.proxy)
        self.assertEqual(self.chat(key="sk-other").status, 403)

    def test_what_needs_a_restart_says_so_and_the_rest_applies(self):
        self.watch(port="", tunnel="", text="port: 0\ntunnel: none")
        self.save("port: 1\ntunnel: none\nreasoning_effort: low")
        self.assertEqual((self.sent()["reasoning_effort"], self.proxy.service.settings.port), ("low", 0))
        self.assertIn("The change of port needs a restart", self.notices()[0])
        self.save("port: 0\ntunnel: none\nreasoning_effort: max\nbackend: cursor")
        self.assertEqual(self.sent()["reasoning_effort"], "low")

    def test_the_token_is_never_forwarded_once_the_held_key_is_gone(self):
        self.watch(f"api_key: {KEY}", provider="deepseek")
        token = self.proxy.service.gate.token()
        self.save("# api_key:")
        self.assertRefused(self.chat(key=token, headers=OUTSIDE), 403, "holds no API key")
        self.assertEqual(self.deepseek.requests, [])

    def test_a_line_that_once_switched_this_off_is_ignored(self):
        self.watch("reload_config: false")
        self.assertLogged("`reload_config` is not a setting")
        self.save("reload_config: false\nreasoning_effort: low")
        self.assertEqual(self.sent()["reasoning_effort"], "low")

    def test_a_route_that_is_set_up_as_before_keeps_its_connection(self):
        self.watch()
        self.sent()
        self.assertLogged(" 200 ")
        self.save("reasoning_effort: low")
        self.sent()
        self.assertEqual(self.deepseek.accepted, 1)

    def test_a_hundred_changes_under_load_fail_no_request_and_leave_nothing_behind(self):
        work, done = FakeDeepSeek(), threading.Event()
        self.addCleanup(work.close)
        text = f"work.base_url: {work.url}\nwork.provider: deepseek\nwork.api_key: sk-{{0}}\napi_key: sk-{{0}}\n"
        self.watch(text.format(0))
        threads = threading.active_count()

        def load(model):
            answers = []
            while not done.is_set():
                answers.append(self.chat(model=model).is_done)
            return answers

        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(load, model) for model in ("deepseek-flash", "work/deepseek-flash") * 2]
            for number in range(1, 101):
                self.save(text.format(number))
            done.set()
        self.assertEqual({answer for run in runs for answer in run.result()}, {True})
        self.assertEqual(self.log.count("apply now"), 100)
        self.save(text.format("last"))
        eventually(lambda: not self.deepseek.connections and not work.connections)
        eventually(lambda: threading.active_count() <= threads)


class AsAProcess(ProxyTest):
    def test_config_set_reaches_the_running_proxy_and_the_tunnel_goes_on(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "ok")
        (self.home / "mine.yaml").write_text("# Mine.\n")
        proxy = self.launch("--ngrok", "--config", "mine.yaml")
        proxy.wait_for("Base URL: ")
        self.assertIn("applies it within two seconds", self.run_command("config", "set", "api_key", typed=KEY)[1])
        proxy.wait_for("apply now: api_key")
        token = access.stored_token(self.store)
        self.assertEqual(proxy.chat(key=token, headers=OUTSIDE).status, 200)
        self.assertEqual(len((self.home / "starts.jsonl").read_text().splitlines()), 1)
