"""The proxy's own verdict on its state, and the balance. The page, `status` and `doctor` only show these."""

import sqlite3
import time
from contextlib import closing
from unittest import mock

from deepseek_cursor_proxy.backends.completions import connection
from deepseek_cursor_proxy.settings.schema import ProviderSettings
from deepseek_cursor_proxy.usage.ledger import Tally

from .support.accounts import AccountsTest, add_day, days_ago
from .support.client import CURSOR, KEY, OUTSIDE, assistant, result, user
from .support.deepseek import FakeDeepSeek, Gate, Say, Silence, call, refuse
from .support.loopback import eventually


class NoticesTest(AccountsTest):
    def start(self, limits=None, **settings):
        return super().start(limits, **{"provider": "deepseek"} | settings)

    def words(self):
        return self.state()["state"]["words"]

    def titles(self):
        return [notice["title"] for notice in self.state()["notices"]]


class BaseUrl(NoticesTest):
    def open_at(self, name):
        self.start()
        self.set_tunnel(url=f"https://{name}.example")
        time.sleep(0.02)  # Windows' clock moves in steps.

    def arrive_by(self, name, **headers):
        self.chat(headers=OUTSIDE | CURSOR | {"Host": f"{name}.example"} | headers)
        time.sleep(0.02)

    def test_a_new_address_is_a_notice_across_restarts_until_cursor_arrives_by_it(self):
        self.open_at("one")
        self.assertEqual(self.words(), "Waiting for the first request")
        self.arrive_by("one")
        self.open_at("one")
        self.assertEqual(self.words(), "Ready")
        for _ in range(2):
            self.open_at("two")
            self.assertEqual(self.words(), "The Base URL has changed")
        self.assertIn("until you enter https://two.example/v1", self.state()["notices"][0]["advice"])
        self.arrive_by("two", **{"User-Agent": "curl"})
        self.assertEqual(self.words(), "The Base URL has changed")
        self.arrive_by("two")
        self.assertEqual(self.words(), "Ready")

    def test_cursor_at_the_new_address_with_a_wrong_key_has_only_the_keys_problem(self):
        for number, agent in enumerate(("Cursor/1.0", "Go-http-client/2.0")):
            self.open_at(f"old{number}")
            self.arrive_by(f"old{number}")
            self.open_at("new")
            self.arrive_by("elsewhere", Authorization="Bearer wrong", **{"User-Agent": "curl"})
            self.assertIn("The Base URL has changed", self.titles())
            self.arrive_by("new", Authorization="Bearer wrong", **{"User-Agent": agent})
            self.assertEqual(self.titles(), ["A client's API key was refused"])

    def test_cursor_that_comes_through_the_users_own_tunnel_is_no_problem(self):
        self.open_at("one")
        self.arrive_by("mine")
        self.assertEqual(self.words(), "Ready")

    def test_cursors_arrival_is_written_down_while_the_proxy_runs(self):
        self.start({"tidy_interval": 0.01})
        self.arrive_by("one")
        note = self.store.with_name(f"{self.store.name}.cursor-0")
        eventually(note.exists)
        self.assertIn("one.example", note.read_text(encoding="utf-8"))

    def test_a_damaged_note_of_the_last_arrival_is_ignored(self):
        self.start()
        self.store.with_name(f"{self.store.name}.cursor-0").write_text('{"at": "x"}')
        self.open_at("one")
        self.assertEqual(self.titles(), [])


class Failures(NoticesTest):
    def test_each_failure_that_lasts_is_a_notice_until_a_later_request_is_served(self):
        self.start({"retry_budget": 0}, provider=None)
        for failure, title, links in (
            (refuse(401), "DeepSeek refuses the API key", ["https://platform.deepseek.com/api_keys"]),
            (
                refuse(402, "See https://evil.example"),
                "The DeepSeek account is empty",
                ["https://platform.deepseek.com/top_up"],
            ),
            (refuse(404), "Nothing is served at DeepSeek's address", []),
            (refuse(429, "weekly limit"), "The DeepSeek plan is used up", []),
            (refuse(400, "unknown model"), "DeepSeek does not serve that model", []),
            (refuse(503), "DeepSeek is failing", []),
        ):
            self.deepseek.will(failure)
            self.chat()
            self.assertEqual([(one["title"], one["links"]) for one in self.state()["notices"]], [(title, links)])
            self.chat()
            self.assertEqual(self.words(), "Ready")

    def test_a_failure_of_one_chat_is_a_notice_with_its_advice_until_a_later_request_is_answered(self):
        self.start({"retry_budget": 0})
        lost = call()
        for failure, messages, title, advice in (
            (None, (user(), assistant("", lost), result(lost)), "A chat's reasoning is missing", "[recover]"),
            (None, ("not a message",), "The proxy refused a request", "`messages"),
            (refuse(400, "Content Exists Risk"), (), "A content filter refused a chat", "Content Exists Risk"),
            (refuse(400, "Prompt too long"), (), "A chat is too long for its model", "new chat"),
            (refuse(429, "Too many requests"), (), "DeepSeek has had too many requests", "Wait a minute"),
            (refuse(400, "Odd."), (), "A request failed", "Odd."),
        ):
            with self.subTest(title):
                self.deepseek.will(*filter(None, [failure]))
                self.chat(*messages)
                self.assertEqual((self.titles(), self.words()), ([title], title))
                self.assertIn(advice, self.state()["notices"][0]["advice"])
                self.chat()
                self.assertEqual((self.titles(), self.words()), ([], "Ready"))

    def test_stop_is_no_failure(self):
        self.deepseek.will(Say(after=2, then=Silence()))
        self.recorded(self.client.begin(user(), until="I sho").stop)
        self.assertEqual(self.words(), "Ready")

    def test_a_change_of_the_settings_ends_a_refusal_that_it_may_have_mended_but_no_other_failure(self):
        self.chat(model="gpt-5")
        self.assertEqual(self.titles(), ["The proxy refused a request"])
        self.deepseek.will(refuse(404))
        self.chat()
        self.change(model_aliases={"gpt-5": "deepseek-flash"})
        self.assertEqual(self.titles(), ["Nothing is served at DeepSeek's address"])

    def test_a_wait_for_the_provider_is_named_while_it_lasts(self):
        self.chat()
        self.deepseek.will(refuse(503, "Busy.", {"Retry-After": "60"}))
        stream = self.client.begin(user(), until="Waiting for", headers=CURSOR)
        self.assertEqual(self.words(), "Waiting for DeepSeek")
        self.recorded(stream.stop)
        self.assertEqual(self.words(), "DeepSeek is failing")

    def test_a_held_key_for_another_host_is_one_notice_before_any_chat(self):
        self.start(api_key="sk-or-v1-0123456789")
        self.assertEqual(self.titles(), ["The API key is not for DeepSeek"])
        self.chat()
        self.assertEqual(self.titles(), ["The API key is not for DeepSeek"])

    def test_an_answer_that_was_already_running_does_not_end_it(self):
        self.deepseek.will(Say("R1", "Done.", after=2, then=(gate := Gate())), refuse(402))
        running = self.client.begin(user(), until="R1")
        time.sleep(0.02)
        self.chat()
        self.assertEqual(self.words(), "The DeepSeek account is empty")
        gate.set()
        self.recorded(running.finish)
        self.assertEqual(self.words(), "The DeepSeek account is empty")

    def test_another_providers_answer_does_not_end_it_but_a_new_key_does(self):
        work = FakeDeepSeek()
        self.addCleanup(work.close)
        self.start(api_key="sk-wrong-key", added={"work": ProviderSettings(work.url, None, KEY)})
        for model in ("deepseek-flash", "work/deepseek-flash"):
            self.chat(model=model)
        self.assertEqual(self.titles(), ["DeepSeek refuses the API key"])
        self.change(api_key="sk-new-key")
        self.assertEqual(self.titles(), [])

    def test_a_mistyped_base_url_is_named_but_a_scanners_path_is_not(self):
        self.recorded(lambda: self.client.get("/wp-admin", headers=OUTSIDE))
        self.assertEqual(self.titles(), [])
        self.recorded(lambda: self.client.post({}, "/v1/v1/chat/completions", headers=OUTSIDE))
        self.chat()
        self.assertEqual(self.words(), "A client has the wrong Base URL")
        self.chat(headers=OUTSIDE)
        self.assertEqual(self.words(), "Ready")

    def test_a_refused_key_is_named_for_an_hour(self):
        now = [time.time()]
        self.start({"clock": lambda: now[0]}, api_key=KEY)
        self.chat(key="x", headers=OUTSIDE)
        self.assertEqual(self.titles(), ["A client's API key was refused"])
        now[0] += 3601
        self.assertEqual(self.titles(), [])


class OfTheProxy(NoticesTest):
    def test_a_store_that_refuses_writes_is_a_notice_until_it_takes_them(self):
        self.start()
        with closing(sqlite3.connect(self.store, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            self.chat()
            eventually(lambda: self.titles() == ["The store cannot be written"])
        self.chat()
        eventually(lambda: not self.titles())

    def test_a_stop_a_dead_backend_and_a_failed_tunnel_are_notices(self):
        self.start()
        with mock.patch.object(self.proxy.server, "is_stopping", True):
            self.assertEqual(self.titles(), ["The proxy is stopping"])
        with mock.patch.object(self.proxy.service, "health", return_value={"status": "down"}):
            self.assertEqual(self.titles(), ["Cursor's bridge is down"])
        self.set_tunnel(state="down", problem="ngrok has ended.")
        self.assertEqual(self.titles(), ["No public URL"])

    def test_a_write_that_is_only_on_its_way_is_no_notice(self):
        self.start()
        with mock.patch.object(self.proxy.database, "write_kept"):
            self.proxy.service.accountant.ledger.add(Tally(time.time(), "Cursor", "answered"))
            self.assertEqual((len(self.proxy.database.kept()), self.titles()), (1, []))

    def test_the_budget_is_a_notice_from_80_percent(self):
        self.start(daily_budget_usd=10)
        for model, cost, titles in (
            ("a", 7.9, []),
            ("b", 0.1, ["80% of the daily budget is used"]),
            ("c", 2, ["The daily budget is used up"]),
        ):
            add_day(self, days_ago(0), cost, model)
            self.assertEqual(self.titles(), titles)

    def test_nothing_is_left_of_the_budgets_refusal_once_it_is_raised(self):
        self.start(daily_budget_usd=1)
        add_day(self, days_ago(0), 1)
        self.chat(headers=CURSOR)
        self.assertEqual(self.titles(), ["The daily budget is used up"])
        self.change(daily_budget_usd=5)
        self.assertEqual((self.titles(), self.words()), ([], "Ready"))


class Balances(NoticesTest):
    def balance(self):
        return eventually(lambda: self.state()["balances"])[0]

    def test_it_is_asked_for_once_in_a_while_and_only_where_the_provider_is_known_to_be_deepseek(self):
        self.start(api_key=KEY, provider=None)
        self.chat()
        self.assertEqual((self.state()["balances"], self.deepseek.balance_questions), ([], 0))
        self.start(api_key=KEY)
        self.chat()
        self.assertEqual(
            (self.balance()["amount"], self.balance()["provider"], self.deepseek.balance_questions),
            ("7.50 USD", "DeepSeek", 1),
        )

    def test_a_forwarded_key_is_used_after_its_request_and_is_not_kept(self):
        self.chat(key="sk-wrong-key")
        self.assertEqual(self.state()["balances"], [])
        self.chat()
        self.balance()
        with mock.patch.object(connection, "BALANCE_PAUSE", 0), mock.patch.object(connection, "threading") as threading:
            self.state()
        threading.Thread.assert_not_called()

    def test_a_wrong_held_key_is_one_notice_before_any_chat_and_until_it_is_replaced(self):
        self.start(api_key="sk-wrong-key")
        eventually(lambda: self.words() == "DeepSeek refuses the API key")
        self.assertNotIn("sk-wrong-key", str(self.state()))
        self.chat()
        self.assertEqual(self.titles(), ["DeepSeek refuses the API key"])
        self.change(api_key=KEY)
        self.assertEqual(self.titles(), [])

    def test_a_balance_that_cannot_be_read_for_another_reason_is_no_notice(self):
        self.deepseek.serve = lambda handler: handler.reply(500, b"")
        self.start(api_key=KEY)
        self.state()
        eventually(lambda: self.proxy.service.connections[""].balance_refusal)
        self.assertEqual((self.state()["balances"], self.titles(), self.log), ([], [], ""))

    def test_it_is_read_again_at_once_after_a_402_and_after_a_good_chat_that_follows(self):
        self.start(api_key=KEY)
        self.assertTrue(self.balance()["is_usable"])
        self.deepseek.has_money = False
        self.chat()
        eventually(lambda: not self.balance()["is_usable"])
        self.assertEqual(self.titles(), ["The DeepSeek account is empty"])
        self.deepseek.has_money = True
        self.chat()
        eventually(lambda: self.balance()["is_usable"])
        self.assertEqual(self.titles(), [])

    def test_a_later_top_up_ends_the_notice_without_a_chat_but_a_reading_of_the_same_minute_does_not(self):
        self.start(api_key=KEY)
        self.balance()
        self.deepseek.will(refuse(402))
        self.chat()
        eventually(lambda: self.deepseek.balance_questions == 2)
        self.assertEqual(self.titles(), ["The DeepSeek account is empty"])
        later = mock.Mock(time=lambda: time.time() + 301)
        with mock.patch.object(connection, "time", later), mock.patch.object(connection.enquiries, "time", later):
            eventually(lambda: not self.titles())


class Fallbacks(NoticesTest):
    def setUp(self):
        super().setUp()
        self.other, self.now = self.another_provider(), [0]
        self.start(
            {"retry_budget": 0, "clock": lambda: time.time() + self.now[0]},
            added={"work": ProviderSettings(self.other.url, None, "sk-works-key")},
            api_key=KEY,
            fallback_model="work/deepseek-flash",
        )
        self.deepseek.will(refuse(503, "Overloaded."))
        self.assertIsNone(self.chat().error)

    def test_one_notice_says_who_answers_and_why_until_the_first_provider_answers_again(self):
        (fallback,), (notice,) = self.state()["fallbacks"], self.state()["notices"]
        self.assertFigures(fallback, provider="DeepSeek", model="work/deepseek-flash")
        self.assertFigures(notice, tone="warn", title="work/deepseek-flash answers in place of DeepSeek")
        self.assertIn("Overloaded.", notice["advice"])
        with mock.patch("deepseek_cursor_proxy.backends.completions.fallback.STAY_SECONDS", 0):
            self.chat()
        self.assertEqual((self.state()["fallbacks"], self.words()), ([], "Ready"))

    def test_a_fallback_that_has_failed_too_is_not_said_to_answer(self):
        self.deepseek.otherwise = self.other.otherwise = refuse(503)
        self.chat()
        self.assertEqual(self.state()["fallbacks"], [])
        self.assertEqual(sorted(self.titles()), ["DeepSeek is failing", "work is failing"])

    def test_without_the_setting_only_the_failure_is_left(self):
        self.change(fallback_model=None)
        self.assertEqual(self.titles(), ["DeepSeek is failing"])

    def test_an_hour_after_its_last_answer_it_is_no_longer_in_use(self):
        self.now[0] = 3601
        self.assertEqual((self.state()["fallbacks"], self.titles()), ([], []))
