"""The `daily_budget_usd` setting."""

import json
import re
import sqlite3
import time
from contextlib import closing

from deepseek_cursor_proxy.errors import ProxyError
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings
from deepseek_cursor_proxy.usage.budget import check_price
from deepseek_cursor_proxy.usage.costs import Prices

from .support.accounts import AccountsTest, add_day, days_ago, usage
from .support.bridge import CURSOR_KEY
from .support.client import CURSOR, KEY, Client, user
from .support.deepseek import Gate, Say, refuse
from .support.harness import install_script
from .support.stages import planned


class DailyBudget(AccountsTest):
    def spend(self, cents, **options):
        self.say(Say(text="Done.", usage=usage(0, 1000 * cents, 0)), user(), **options)

    def assertOverBudget(self):
        before = len(self.deepseek.requests)
        self.assertRefused(self.chat(), 402, "daily budget is used up")
        self.assertEqual(len(self.deepseek.requests), before)

    def test_there_is_no_limit_by_default(self):
        self.spend(100_000)
        self.sent(user())
        self.assertNotIn("budget", self.log)

    def test_the_log_warns_once_from_80_percent(self):
        self.start(daily_budget_usd=1)
        for cents in (79, 1, 5):
            self.spend(cents)
        self.stop()
        self.assertEqual(self.logged("Today has cost .*?%"), ["Today has cost $0.80, which is 80%"])

    def test_past_it_a_request_is_refused_with_what_was_spent_and_how_to_go_on(self):
        self.start(daily_budget_usd=1)
        self.spend(125)
        self.assertOverBudget()
        self.assertRegex(
            self.chat().error["message"], r"cost \$1.25, .* is \$1.00.* config set daily_budget_usd .* midnight"
        )
        self.assertFigures(self.report()["total"], requests=3, refused=2, cost_usd=1.25)
        self.assertIn("Today has cost $1.25 of a daily budget of $1.00.", self.stats({"daily_budget_usd": 1}))

    def test_cursor_gets_the_refusal_in_a_form_that_it_shows(self):
        self.start(daily_budget_usd=1)
        self.spend(100)
        self.assertRefused(self.chat(headers=CURSOR), 400, "daily budget is used up")
        known_by_its_prompt = user("<user_info></user_info><user_query>Go.</user_query>")
        self.assertRefused(self.chat(known_by_its_prompt), 400, "daily budget is used up")

    def test_midnight_ends_the_refusals_and_the_next_day_is_warned_of_again(self):
        now = [time.time()]
        self.start({"clock": lambda: now[0]}, daily_budget_usd=1)
        self.spend(100)
        self.assertOverBudget()
        now[0] += 24 * 3600
        self.assertEqual((self.state()["notices"], self.state()["state"]["words"]), ([], "Ready"))
        self.spend(85)
        self.stop()
        self.assertEqual(self.logged("which is (.*?%)"), ["100%", "85%"])

    def test_what_yesterday_left_waiting_for_the_store_does_not_count(self):
        now = [time.time()]
        self.start({"clock": lambda: now[0]}, daily_budget_usd=1)
        with closing(sqlite3.connect(self.store, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            self.spend(100)
            self.assertOverBudget()
            now[0] += 24 * 3600
            self.sent(user())

    def test_it_holds_across_a_restart_until_it_is_raised(self):
        self.spend(100)
        self.start(daily_budget_usd=1)
        self.assertOverBudget()
        self.start(daily_budget_usd=2)
        self.sent(user())

    def test_it_counts_what_another_proxy_has_spent(self):
        self.start(daily_budget_usd=1)
        other, self.proxy = self.proxy, None
        self.addCleanup(other.close)
        self.spend(100)
        self.assertRefused(Client(other.server.port).chat(), 402, "daily budget is used up")

    def test_yesterday_does_not_count(self):
        self.start(daily_budget_usd=1)
        add_day(self, days_ago(1), 50)
        self.sent(user())

    def test_it_counts_what_a_locked_store_has_not_taken_yet(self):
        self.start(daily_budget_usd=1)
        with closing(sqlite3.connect(self.store, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            self.spend(100)
            self.assertOverBudget()
            self.assertFigures(self.state(), spent_today_usd=1, unwritten=2)
        self.stop()
        self.assertFigures(self.report()["total"], requests=2, cost_usd=1)

    def test_a_running_answer_is_never_cut(self):
        self.start(daily_budget_usd=1)
        gate = Gate()
        self.deepseek.will(Say(text="The end.", after=2, then=gate))
        stream = self.client.begin(user(), until="I sho")
        self.spend(100)
        self.assertOverBudget()
        gate.set()
        answer = stream.finish()
        self.assertTrue(answer.is_done and answer.text.endswith("The end."))

    def test_nothing_is_sent_while_the_store_cannot_tell_what_was_spent(self):
        self.start(daily_budget_usd=1)
        self.sql("DROP TABLE usage")
        self.assertRefused(self.chat(), 503, "cannot check daily_budget_usd")
        self.assertEqual(self.deepseek.requests, [])


class WithoutAPrice(AccountsTest):
    def start(self, limits=None, **settings):
        self.paid = self.another_provider()
        added = {"paid": ProviderSettings(self.paid.url, "dashscope", "sk-paid-key")}
        return super().start(limits, **{"daily_budget_usd": 1, "api_key": KEY, "added": added} | settings)

    def test_a_paid_model_is_refused_and_the_refusals_own_example_mends_that(self):
        refusal = self.chat(model="paid/next")
        self.assertRefused(refusal, 402, "config set prices_path FILE")
        self.assertEqual((self.paid.requests, len(self.state()["notices"])), ([], 1))
        (file := self.home / "mine.json").write_text(re.search("`({.*})`", refusal.error["message"])[1])
        self.change(prices_path=file)
        self.assertEqual(self.state()["notices"], [])
        self.assertIsNone(self.chat(model="paid/next").error)
        self.assertGreater(self.state()["spent_today_usd"], 0)

    def test_without_a_budget_it_is_answered(self):
        self.start(daily_budget_usd=0)
        self.assertIsNone(self.chat(model="paid/next").error)

    def test_it_is_not_used_as_the_fallback(self):
        self.start(fallback_model="paid/next")
        self.assertIsNone(self.chat().error)
        self.deepseek.will(refuse(402))
        self.assertEqual((self.chat().status, self.paid.requests), (402, []))
        self.assertLogged("cannot count paid/next")

    def test_it_describes_no_image(self):
        self.start(vision_model="paid/next")
        answer = self.chat(user([{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]))
        self.assertIn("cannot count paid/next", json.dumps(answer.json))
        self.assertEqual(self.paid.requests, [])

    def test_subscriptions_own_servers_and_providers_that_report_their_cost_are_exempt(self):
        def check(name, url):
            settings = Settings(reasoning_content_path=self.store, added={name: ProviderSettings(url, None, "key")})
            check_price(planned({"model": f"{name}/next"}, settings), Prices())

        check("glm", "https://api.z.ai/api/coding/paas/v4")
        check("work", "http://127.0.0.1:8000/v1")
        check("openrouter", "")
        for name, url in (("glm", "https://api.z.ai/api/paas/v4"), ("work", "https://gateway.example.com/v1")):
            with self.assertRaisesRegex(ProxyError, "has no price"):
                check(name, url)

    def test_the_cursor_backend_is_exempt(self):
        bridge = install_script(self.home / "sdk", "bridge", "tests.support.bridge", self.home, "new")
        variables = {"CURSOR_API_KEY": CURSOR_KEY, "CURSOR_SDK_BRIDGE_BIN": str(bridge)}
        proxy = self.launch("--backend", "cursor", "--daily-budget-usd", "1", **variables)
        self.assertIsNone(proxy.chat(model="composer-2.5", tools=...).error)
