"""`status`, `stop` and `config`, which find the running proxy by themselves."""

import io
import json
import re
from unittest import mock

from deepseek_cursor_proxy import __version__
from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.settings.schema import ProviderSettings

from .support import loopback
from .support.client import KEY, OUTSIDE, user
from .support.commands import CommandTest
from .support.deepseek import FakeDeepSeek, Say
from .support.loopback import eventually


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

    def test_status_shows_the_tunnels_month_and_who_answers_in_whose_place(self):
        spare = FakeDeepSeek()
        self.addCleanup(spare.close)
        self.findable(
            api_key=KEY,
            tunnel="ngrok",
            added={"spare": ProviderSettings(spare.url, api_key="sk-spare")},
            fallback_model="spare/deepseek-flash",
        )
        self.assertNotRegex(self.do("status")[1], "Tunnel:|Fallback:")
        self.deepseek.has_money = False
        self.assertIsNone(self.chat(user("x" * 300_000), headers=OUTSIDE).error)
        report = eventually(lambda: (one := self.report())["tunnel_bytes_this_month"] > 300_000 and one)
        self.assertEqual((report["tunnel_requests_this_month"], len(report["fallbacks"])), (1, 1))
        self.assertRegex(
            self.do("status")[1],
            r"(?s)Fallback: +spare/deepseek-flash has answered in place of DeepSeek since \d\d:\d\d\n"
            r".*Tunnel: +0.3 MB in 1 request this month",
        )

    def test_the_link_that_status_prints_opens_the_pages_data(self):
        client = self.findable()
        secret = re.search(r"Status: +http://\S+/status#(\w+)", self.do("status")[1])[1]
        self.assertEqual([client.request("GET", "/status.json", key=key).status for key in (secret, "x")], [200, 403])

    def test_json_stays_valid_with_a_long_error_in_chinese(self):
        self.findable()
        self.proxy.activity.settings_problem = error = "余额不足。请充值。" * 1000
        self.assertEqual(self.report()["problem"]["advice"], error)

    def test_a_reset_says_what_it_has_changed(self):
        for variables, words in (
            ({}, "the next one that is answered through the public URL will claim it"),
            ({"PROXY_ACCESS_TOKEN": "mine"}, "still decides who may call"),
            ({"PROXY_API_KEY": KEY}, "status` shows the new.\n"),
        ):
            self.assertIn(words, self.do("--reset-access", **variables)[1])
        self.store.with_name(f"{self.store.name}.token").mkdir()
        self.assertIn("Cannot remove", self.do("--reset-access")[1])

    def run_files(self):
        return [file.read_text() for file in self.home.glob("**/running/*")]

    def test_stop_lets_a_running_answer_finish(self):
        proxy = self.running()
        self.deepseek.will(Say("R1", "Done.", after=2, then=lambda handler: proxy.wait_for("Waiting for 1")))
        answer = proxy.begin(user(), until="R1")
        self.assertRegex(self.do("stop")[1], "Waiting for 1 running.*\n.* has stopped")
        self.assertEqual((answer.finish().is_done, proxy.wait(), self.run_files()), (True, 0, []))

    def test_a_proxy_that_does_not_stop_is_not_called_stopped(self):
        self.findable()
        with mock.patch("deepseek_cursor_proxy.cli.running._STOP_SECONDS", 0):
            status, output = self.do("stop")
        self.assertEqual((status, "has not stopped yet" in output), (1, True))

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
        self.assertIn("after a restart", self.do("config", "set", "access_token", stdin=io.StringIO("a"))[1])

    def test_the_token_is_shown_alone_only_if_it_serves_the_main_provider_and_is_new_after_a_reset(self):
        self.running(PROXY_PROVIDER="deepseek", PROXY_KIMI_API_KEY="sk-kimi", PROXY_KIMI_BASE_URL=self.deepseek.url)
        first = re.search(r"API key: +(?=.*your DeepSeek API key).*(dcp-\w+)", self.do("status")[1])[1]
        self.do("stop")
        self.running(PROXY_API_KEY=KEY)
        self.do("--reset-access")
        self.assertNotEqual(re.search(r"API key: +(dcp-\w+)\n", self.do("status")[1])[1], first)

    def test_erasing_and_stats_say_when_the_running_proxy_has_another_store(self):
        for command in ("--reset-access", "stats"):
            self.assertNotIn("another store", self.do(command)[1])
        self.running("--reasoning-content-path", "other.sqlite3")
        for command in ("--reset-access", "stats"):
            self.assertRegex(self.do(command)[1], "another store.*other.sqlite3")
        self.assertNotIn("another store", self.do("stats", "--json")[1])

    def test_clearing_the_reasoning_names_a_damaged_copy_that_may_still_hold_some(self):
        self.store.parent.mkdir()
        self.store.with_name(f"{self.store.name}.damaged-1").write_text("")
        self.assertIn(".damaged-1 is a damaged copy", self.succeed("--clear-reasoning-cache"))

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
        self.assertIn(f":{first.port}/", self.do("status", PROXY_PORT=str(first.port))[1])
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
