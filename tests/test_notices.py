"""The proxy's own verdict on its state, and the balance. The page, `status` and `doctor` only show these."""

import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from unittest import mock

from deepseek_cursor_proxy.backends.completions import enquiries
from deepseek_cursor_proxy.backends.completions.enquiries import Balance
from deepseek_cursor_proxy.settings.schema import ProviderSettings
from deepseek_cursor_proxy.usage.ledger import Entry

from .support.accounts import AccountsTest, add_day, days_ago
from .support.client import CURSOR, KEY, OUTSIDE, user
from .support.deepseek import FakeDeepSeek, Gate, Say, refuse
from .support.loopback import eventually


class NoticesTest(AccountsTest):
    def words(self):
        return self.state()["state"]["words"]

    def titles(self):
        return [notice["title"] for notice in self.state()["notices"]]


class BaseUrl(NoticesTest):
    def open_at(self, name):
        self.start()
        state = {
            "kind": "ngrok",
            "state": "open",
            "url": f"https://{name}.example",
            "problem": "",
            "since": time.time(),
        }
        self.proxy.server.tunnel_state = lambda: state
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

    def test_cursor_that_comes_through_the_users_own_tunnel_is_no_problem(self):
        self.open_at("one")
        self.arrive_by("mine")
        self.assertEqual(self.words(), "Ready")

    def test_a_damaged_note_of_the_last_arrival_is_ignored(self):
        self.start()
        self.store.with_name(f"{self.store.name}.cursor-0").write_text('{"at": "x"}')
        self.open_at("one")
        self.assertEqual(self.titles(), [])


class Failures(NoticesTest):
    def test_each_failure_that_lasts_is_a_notice_until_a_later_request_is_served(self):
        self.start({"retry_budget": 0})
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

    def test_a_failure_of_one_chat_is_no_notice(self):
        self.deepseek.will(refuse(400, "Prompt too long"))
        self.chat()
        self.assertEqual((self.titles(), self.words()), ([], "The last request failed (400)"))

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
        self.proxy.apply(replace(self.proxy.service.settings, api_key=KEY))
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
        self.chat(headers=OUTSIDE)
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

    def test_a_write_that_is_only_on_its_way_is_no_notice(self):
        self.start()
        with mock.patch.object(self.proxy.database, "write_kept"):
            self.proxy.service.accountant.ledger.add(Entry(time.time(), "deepseek-flash", "Cursor", "answered"))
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

    def test_a_model_without_a_price_is_a_notice_only_today_and_only_with_a_budget(self):
        self.start(daily_budget_usd=10)
        add_day(self, days_ago(1), 0, "mine", unpriced=1)
        self.assertEqual(self.titles(), [])
        add_day(self, days_ago(0), 0, "mine", unpriced=1)
        self.assertEqual(self.titles(), ["The budget does not count all requests"])
        self.start()
        self.assertEqual(self.titles(), [])


class Balances(NoticesTest):
    def balance(self):
        return eventually(lambda: self.state()["balances"])[0]

    def test_it_is_asked_for_once_in_a_while_and_only_where_the_provider_is_known_to_be_deepseek(self):
        self.start(api_key=KEY)
        self.chat()
        self.assertEqual((self.state()["balances"], self.deepseek.balance_questions), ([], 0))
        self.start(api_key=KEY, provider="deepseek")
        self.chat()
        self.assertEqual(
            (self.balance()["amount"], self.balance()["provider"], self.deepseek.balance_questions),
            ("7.50 USD", "DeepSeek", 1),
        )

    def test_a_forwarded_key_is_used_after_its_request_and_is_not_kept(self):
        self.start(provider="deepseek")
        self.chat(key="sk-wrong-key")
        self.assertEqual(self.state()["balances"], [])
        self.chat()
        self.balance()
        with mock.patch.object(enquiries, "_BALANCE_PAUSE", 0), mock.patch.object(enquiries, "threading") as threading:
            self.state()
        threading.Thread.assert_not_called()

    def test_a_balance_that_cannot_be_read_is_no_error(self):
        self.start(api_key="sk-wrong-key", provider="deepseek")
        self.state()
        eventually(lambda: self.deepseek.accepted)
        self.assertEqual((self.state()["balances"], self.titles(), self.log), ([], [], ""))

    def test_it_warns_three_days_before_the_end_at_the_pace_of_the_last_week(self):
        self.start(added={"kimi": ProviderSettings(api_key="sk-x")})
        for age, cost, model in (
            (3, 3, "deepseek-flash"),
            (1, 5, "deepseek-v4-pro"),
            (7, 99, "deepseek-flash"),
            (1, 99, "kimi/kimi-k3"),
        ):
            add_day(self, days_ago(age), cost, model)
        for amount, currency, days, words in (
            (6.0, "USD", 3, None),
            (27.2, "CNY", 2, "about 2 day"),
            (1, "USD", 0.5, "less than a day"),
        ):
            self.proxy.service.backend.routes[""].learned.balance = Balance(((amount, currency),), True, 0)
            self.assertAlmostEqual(self.balance()["days_left"], days)
            self.assertEqual([words in notice["advice"] for notice in self.state()["notices"]], [True] * bool(words))

    def test_an_empty_account_is_one_notice_which_the_next_answer_ends(self):
        self.deepseek.has_money = False
        self.start(provider="deepseek")
        self.chat()
        self.balance()
        self.assertEqual(self.titles(), ["The DeepSeek account is empty"])
        self.deepseek.has_money = True
        self.chat()
        self.assertEqual(self.titles(), [])
