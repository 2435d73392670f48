"""The `daily_budget_usd` setting."""

import sqlite3
import time
from contextlib import closing

from .support.accounts import AccountsTest, add_day, days_ago, usage
from .support.client import CURSOR, Client, user
from .support.deepseek import Gate, Say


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

    def test_the_log_says_once_that_a_model_without_a_price_is_not_counted(self):
        self.start(daily_budget_usd=1, provider="dashscope", prices_path=None)
        self.spend(100)
        self.spend(100)
        self.stop()
        self.assertEqual(len(self.logged("does not count this request, because deepseek-v4-pro has no price")), 1)

    def test_nothing_is_sent_while_the_store_cannot_tell_what_was_spent(self):
        self.start(daily_budget_usd=1)
        self.sql("DROP TABLE usage")
        self.assertRefused(self.chat(), 503, "cannot check daily_budget_usd")
        self.assertEqual(self.deepseek.requests, [])
