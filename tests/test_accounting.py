"""The log, the totals, prices, `stats`, the status page's data and traces."""

import calendar
import json
import os
import sqlite3
import time
import unittest
from contextlib import closing
from unittest import mock

from deepseek_cursor_proxy.clients.profiles import UNKNOWN
from deepseek_cursor_proxy.errors import ProxyError, SettingsError, SetupError
from deepseek_cursor_proxy.settings.schema import ProviderSettings
from deepseek_cursor_proxy.usage import ledger
from deepseek_cursor_proxy.usage.costs import Charge, Prices, Tokens, read_usage

from .support.accounts import AccountsTest, add_day, days_ago, usage
from .support.client import CURSOR, KEY, OUTSIDE, assistant, result, system, user
from .support.deepseek import Gate, Say, Silence, call, cut, refuse
from .support.harness import SAMPLES
from .support.loopback import eventually
from .support.stages import CALLER, ROUTE

MILLIONS = Tokens(cache_hit=1_000_000, cache_miss=2_000_000, output=3_000_000)
PEAK = calendar.timegm((2026, 12, 21, 9, 59, 0))  # A Monday.
HELD_KEY = "9f8e7d6c.held-key-of-another-form"


class Log(AccountsTest):
    def test_a_request_is_one_line_of_figures_without_its_text(self):
        item = call()
        turn = self.say(Say("12345", calls=[item]), user("PRIVATE")).turn
        self.sent(user("PRIVATE"), turn, result(item), user())
        figures = r"rounds=2 reasoning=1/5 restored=1 missing=0 cache=256/44 output=41 cost=\$0\.004796 chat=\w{8}"
        self.assertLogged(rf"\ndeepseek-v4-pro 200 \d+\.\d\ds {figures}$")
        self.assertEqual(self.log.count("\n"), 1)
        self.assertNotIn("PRIVATE", self.log)

    def test_the_clients_api_key_is_removed_from_an_error(self):
        self.deepseek.will(refuse(400, "Bad key 1234.of-another-form"))
        self.chat(key="1234.of-another-form")
        self.assertLogged(r" 400 .*Bad key \[key\]")

    def test_a_held_key_of_any_form_is_shown_nowhere(self):
        self.start(api_key=HELD_KEY, verbose=True, trace_dir=self.home / "traces")
        self.deepseek.will(refuse(400, f"Bad key {HELD_KEY}"))
        answer = self.chat(user(f"My key is {HELD_KEY}."))
        self.assertLogged("reply: null")
        (trace,) = (self.home / "traces").iterdir()
        for shown in (answer.error["message"], self.log, json.dumps(self.state()), trace.read_text(encoding="utf-8")):
            self.assertIn("Bad key [key]", shown)
            self.assertNotIn(HELD_KEY, shown)

    def test_a_clients_stand_in_for_a_key_is_an_ordinary_word(self):
        self.chat(key="deepseek")
        self.assertLogged("^deepseek-v4-pro 200")

    def test_a_clients_text_cannot_forge_a_line(self):
        proxy = self.launch()
        proxy.chat(model="gpt\n12:00:00 forged\x1b[2J\ud83d")
        proxy.wait_for(r"gpt\\n12:00:00 forged\\x1b\[2J")

    def test_a_huge_error_is_cut_short_in_the_log_and_on_the_page(self):
        self.start()
        error = ProxyError(400, "invalid_request", f"The start. {'x' * 500_000} The end.")
        self.proxy.service.accountant.record_refusal("POST /v1/chat/completions", CALLER, UNKNOWN, True, error)
        for shown in (self.log, self.last()["remarks"]):
            self.assertRegex(shown, "The start.*characters left out.*The end")
            self.assertLess(len(shown), 6000)

    def test_verbose_logs_the_body_of_a_request_that_was_not_sent(self):
        self.start(verbose=True)
        self.chat("not a message")
        self.assertLogged("request: .*not a message.*\n  reply: null")

    def test_retries_are_named_once_with_a_count(self):
        self.start({"first_backoff": 0.0001, "retry_budget": 20})
        self.deepseek.will(*[refuse(429)] * 5)
        self.sent(user())
        self.assertEqual(self.logged("retried after.*"), ["retried after 429 (5 times)"])

    def test_a_final_429_says_what_to_do(self):
        self.deepseek.will(refuse(429, "Too many requests", {"Retry-After": "60"}))
        self.chat()
        self.assertLogged(" 429 .*Wait a minute")
        self.assertIn("Wait a minute", self.last()["remarks"])


class Traces(AccountsTest):
    def traced(self, *messages, **options):
        folder = self.home / "traces"
        self.start(trace_dir=folder)
        self.chat(*messages, **options)
        (path,) = folder.iterdir()
        return json.loads(path.read_text(encoding="utf-8"))

    def test_a_trace_has_both_requests_and_the_reply_but_no_api_key(self):
        item = call()
        turn = self.say(Say("R1", calls=[item]), user()).turn
        trace = self.traced(system(f"Key: {KEY}"), user(), turn, result(item))
        self.assertEqual(trace["request"]["messages"][:3], [system("Key: [key]"), user(), turn])
        self.assertEqual(trace["upstream_request"]["messages"][2]["reasoning_content"], "R1")
        self.assertEqual((trace["status"], trace["reply"]["content"]), (200, "Done."))

    def test_a_stand_in_for_a_key_leaves_the_text_as_it_was_and_the_json_valid(self):
        said = user("Close ticket 1234567, and 123456 too.")
        trace = self.traced(said, key="123456", max_tokens=123456)
        for request in (trace["request"], trace["upstream_request"]):
            self.assertEqual((request["messages"], request["max_tokens"]), ([said], 123456))

    def test_a_short_key_is_removed_without_breaking_an_escape(self):
        trace = self.traced(user("It is n-1234.\n-1234"), key="n-1234")
        self.assertEqual(trace["request"]["messages"], [user("It is [key].\n-1234")])

    def test_a_stand_in_that_the_provider_quotes_is_removed_from_its_error(self):
        self.deepseek.will(refuse(400, "Bad key 123456"))
        self.assertIn("Bad key [key]", self.traced(key="123456")["remarks"][-1])

    def test_the_turns_of_a_repaired_history_are_given_by_their_place_upstream(self):
        history = self.step([user()], 0, 10)[:-1]  # The proxy adds a result for this call, and a system message.
        history += [user("Go on."), assistant("Unknown.")]
        trace = self.traced(*history, user(), response_format={"type": "json_object"})
        sent = trace["upstream_request"]["messages"]
        first, second = trace["turns"]
        self.assertEqual([first["upstream_message"], second["upstream_message"]], [2, 5])
        self.assertEqual([sent[2]["tool_calls"][0]["id"]], first["call_ids"])
        self.assertEqual((sent[5]["content"], second["rung"]), ("Unknown.", None))
        self.assertIsNotNone(first["rung"])

    def test_the_turns_of_a_refused_request_are_given_by_their_calls(self):
        item = call()
        trace = self.traced(user(), assistant("", item), result(item))
        self.assertEqual(trace["turns"], [{"upstream_message": None, "call_ids": [item["id"]], "rung": None}])

    def test_a_request_that_is_not_understood_is_traced_as_it_came(self):
        trace = self.traced("not a message")
        self.assertFigures(trace, status=400, turns=[], upstream_request=None, reply=None)

    def test_a_trace_that_cannot_be_written_costs_only_a_warning(self):
        self.start(trace_dir=self.home / "traces")
        (self.home / "traces").rmdir()
        (self.home / "traces").touch()
        self.sent(user())
        self.assertLogged("Cannot write this request's trace")

    def test_a_folder_that_cannot_be_made_ends_the_start(self):
        (self.home / "file").touch()
        with self.assertRaisesRegex(SetupError, "Check --trace-dir"):
            self.start(trace_dir=self.home / "file")


class Totals(AccountsTest):
    def test_totals_by_day_and_by_chat_agree_with_the_providers_usage(self):
        first = self.step([user("One.")], 0, 1000)
        second = self.step([user("Two.")], 0, 5000, stream=False)
        self.step(first, 896, 304)
        self.step(second, 4992, 108, model="deepseek-flash")
        report = self.report()
        expected = {"cache_hit_tokens": 5888, "cache_miss_tokens": 6412, "output_tokens": 40, "cost_usd": 0.074008}
        self.assertFigures(report["total"], requests=4, failed=0, estimated=0, **expected)
        for rows in (report["days"], report["chats"]):
            self.assertEqual(len(rows), 2)
            self.assertEqual({name: round(sum(row[name] for row in rows), 9) for name in expected}, expected)

    def test_refused_failed_and_stopped_requests_are_counted_as_what_they_are(self):
        self.start(access_token=(KEY,))
        for _ in range(3):
            self.assertEqual(self.chat(key="another").status, 403)
        self.deepseek.will(refuse(400), Say(after=2, then=Silence()))
        self.chat()
        self.recorded(self.client.begin(user(), until="I sho").stop)
        self.recorded(lambda: self.client.get("/no-chat"))
        self.assertFigures(self.report()["total"], requests=5, failed=4, refused=3, stopped=1)
        endings = [request["ending"] for request in self.state()["recent"]]
        self.assertEqual(endings, ["refused", "stopped", "failed", "refused", "refused", "refused"])
        self.assertIn("refused 3 requests and sent nothing", self.stats())

    def test_a_stopped_answer_is_estimated_from_the_step_before_and_marked(self):
        history = self.step([user()], 0, 12_800)
        history[-1]["content"] = "x" * 10_000
        self.deepseek.will(Say("y" * 1000, piece=1000, after=2, then=Silence()))
        self.recorded(self.client.begin(*history, until="y" * 1000).stop)
        self.assertLogged(r" 499 .* cache=12800/30\d\d output=300 cost=\$0\.07\d+ \(estimated\)")
        total = self.report()["total"]
        self.assertFigures(total, failed=0, stopped=1, estimated=1)
        self.assertAlmostEqual(total["estimated_cost_usd"], total["cost_usd"] - 0.129)
        self.assertRegex(self.stats(), r"Total .* ~\$0.2019\n(?s:.*)1 request ended without usage")

    def test_a_cut_first_answer_is_estimated_as_all_new_text(self):
        self.deepseek.will(Say(None, "思" * 100, piece=100, after=2, then=cut))
        self.chat(user("x" * 10_000), tools=...)
        self.assertFigures(self.last(), ending="failed", is_estimate=True, tokens=[0, 3001, 60])

    def test_a_request_stopped_before_any_answer_pays_for_its_prompt(self):
        silence = Silence()
        self.deepseek.will(silence)
        body = {"messages": [user("x" * 10_000)]}
        connection = self.client.open("POST", "/v1/chat/completions", body)
        silence.began.wait(20)
        self.recorded(connection.close)
        self.assertFigures(self.last(), ending="stopped", is_estimate=True, tokens=[0, 3001, 0])

    def test_thinking_that_the_proxy_ends_as_a_loop_is_estimated(self):
        self.deepseek.will(Say("Wait, again. " * 2000, piece=2000))
        self.assertIn("repeating", self.chat(user("x" * 10_000), tools=...).error["message"])
        self.assertFigures(self.last(), is_estimate=True, tokens=[0, 3001, 4800])

    def test_both_attempts_of_a_repair_count_even_without_usage(self):
        self.deepseek.will(Say("y" * 100, usage=None), Say("", "z" * 100, usage=None))
        self.sent(user("x" * 10_000), tools=...)
        self.assertFigures(self.last(), ending="answered", is_estimate=True, tokens=[0, 6002, 60])

    def test_an_estimate_leaves_out_what_an_earlier_attempt_has_reported(self):
        self.deepseek.will(Say("y" * 1000, piece=1000, usage=usage(0, 3001, 300)), Say("", "z" * 100, usage=None))
        self.sent(user("x" * 10_000), tools=...)
        self.assertFigures(self.last(), is_estimate=True, tokens=[0, 6002, 330])

    def test_a_refusal_by_the_provider_costs_nothing(self):
        self.deepseek.will(refuse(400))
        self.chat()
        self.assertFigures(self.report()["total"], failed=1, refused=0, estimated=0, cache_miss_tokens=0, cost_usd=0)

    def test_made_up_model_names_share_one_row(self):
        for number in range(3):
            self.chat(model=f"deepseek-made-up-{number}")
        self.assertEqual(self.sql("SELECT model, requests FROM usage"), [(ledger.UNANSWERED, 3)])

    def test_each_table_is_bounded_and_loses_its_oldest_days(self):
        self.step(self.step([user()], 0, 5000), 0, 5100)
        self.stop()
        tables = ("usage", "chats", "cache_losses")
        numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ledger.MAX_ROWS + 9})"
        for table in tables:
            others = ", ".join(column[1] for column in self.sql(f"PRAGMA table_info({table})")[1:])
            self.sql(f"{numbers} INSERT INTO {table} SELECT date('2000-01-01', i || ' days'), {others} FROM n, {table}")
        self.start()
        self.stop()
        for table in tables:
            kept = self.sql(f"SELECT count(*), min(day), max(day) FROM {table}")
            self.assertEqual(kept, [(ledger.MAX_ROWS, "2000-01-12", days_ago(0))])


class Costs(AccountsTest):
    def test_the_providers_own_figure_comes_before_any_price(self):
        self.say(Say(text="Done.", usage=usage(0, 100) | {"cost": 0.125}), user())
        self.assertFigures(self.report()["total"], cost_usd=0.125, unpriced=0)

    def test_deepseeks_prices_are_not_charged_to_another_provider(self):
        self.start(provider="openrouter", prices_path=None)
        self.sent(user())
        self.assertFigures(self.report()["days"][0], model="deepseek-v4-pro", cost_usd=None, unpriced=1)
        self.assertRegex(self.stats(), r"deepseek-v4-pro .* -\n(?s:.*)without a price")
        self.assertFigures(self.state(), provider="OpenRouter", api_key="your OpenRouter API key")
        self.assertNotIn("cost=", self.log)

    def test_the_users_prices_apply_to_another_provider(self):
        self.start(provider="dashscope")
        self.sent(user())
        self.assertFigures(self.report()["total"], cost_usd=0.004796, unpriced=0)

    def test_a_bad_price_file_is_refused_with_its_fault(self):
        path = self.home / "prices.json"
        for text, words in (
            ("{", "line 1"),
            ("[]", "must be JSON objects"),
            ('{"modles": {}}', "modles"),
            ('{"peak_hours_utc": [24]}', "from 0 to 23"),
            ('{"models": {"m": {"peak": 1}}}', "`m` needs"),
            ('{"models": {"m": {"peak": {"cache_hit": 1, "cache_miss": "1", "output": 1}}}}', "`m` needs"),
        ):
            path.write_text(text)
            with self.subTest(text), self.assertRaisesRegex(SettingsError, words):
                Prices(path)


class Providers(AccountsTest):
    def setUp(self):
        super().setUp()
        self.kimi = self.another_provider()

    def start(self, limits=None, **settings):
        added = {"kimi": ProviderSettings(self.kimi.url, None, HELD_KEY)}
        return super().start(limits, **{"added": added, "api_key": KEY, "provider": "deepseek"} | settings)

    def costs(self, rows):
        return sorted((row["provider"], row["model"], row["cost_usd"]) for row in rows)

    def test_each_attempt_counts_at_its_own_provider_and_the_log_names_who_answered(self):
        self.start({"retry_budget": 0}, fallback_model="kimi/kimi-k3")
        self.deepseek.will(Say("y" * 100, piece=100, after=2, then=cut))
        self.kimi.will(Say(text="Done.", usage=usage(0, 5000) | {"cost": 0.5}))
        self.assertIsNone(self.chat(user("x" * 10_000), tools=...).error)
        report = self.report()
        (chat,) = report["chats"]
        expected = [("DeepSeek", "deepseek-v4-pro", 0.03301), ("Kimi", "kimi/kimi-k3", 0.5)]
        self.assertEqual([self.costs(report["days"]), self.costs(chat["costs"])], [expected] * 2)
        self.assertEqual((chat["steps"], [row["failed"] for row in report["days"]]), (1, [1, 0]))
        self.assertLogged(r"^kimi/kimi-k3 200 .* cost=\$0.533010 .*\(fallback\)")
        self.assertFigures(self.last(), subject="kimi/kimi-k3", role="fallback")
        self.assertIn("$0.5000 for kimi/kimi-k3, ~$0.0330 for deepseek-v4-pro", self.stats(by_chat=True))

    def test_what_was_spent_at_a_provider_stays_its_own_after_it_is_removed(self):
        self.kimi.will(Say(text="Done.", usage=usage(0, 5000) | {"cost": 1.21}))
        self.chat(model="kimi/kimi-k3")
        self.change(added={})
        self.assertEqual(self.costs(self.state()["usage"]), [("Kimi", "kimi/kimi-k3", 1.21)])

    def test_one_name_at_two_main_providers_on_one_day_has_two_rows(self):
        for provider, tokens in (("deepseek", 100), ("dashscope", 200), ("deepseek", 400)):
            self.start(provider=provider)
            self.step([user()], 0, tokens)
        expected = [("DashScope", "deepseek-v4-pro at DashScope", 0.003), ("DeepSeek", "deepseek-v4-pro", 0.007)]
        self.assertEqual(self.costs(self.report()["days"]), expected)


class Figures(unittest.TestCase):
    def test_peak_hours_cost_the_peak_price(self):
        self.assertAlmostEqual(Prices().cost(ROUTE, "deepseek-v4-pro", MILLIONS, PEAK), 0.044 + 2 * 1.32 + 3 * 3.96)

    def test_other_hours_and_weekends_cost_the_off_peak_price(self):
        for off_peak in (PEAK + 60, PEAK - 24 * 3600):
            self.assertAlmostEqual(
                Prices().cost(ROUTE, "deepseek-flash", MILLIONS, off_peak), 0.003 + 2 * 0.15 + 3 * 0.6
            )

    @unittest.skipUnless(hasattr(time, "tzset"), "Windows cannot change the time zone of one process")
    def test_peak_hours_are_the_same_in_every_time_zone(self):
        self.addCleanup(time.tzset)
        with mock.patch.dict(os.environ, TZ="CST-8"):
            time.tzset()
            self.assertAlmostEqual(Prices().cost(ROUTE, "deepseek-flash", MILLIONS, PEAK), 0.006 + 2 * 0.3 + 3 * 1.2)

    def test_an_older_name_costs_what_flash_does(self):
        costs = {
            Prices().cost(ROUTE, name, MILLIONS, PEAK)
            for name in ("deepseek-flash", "deepseek-v4-flash", "deepseek-chat")
        }
        self.assertEqual(len(costs), 1)

    def test_cached_tokens_are_read_in_each_providers_form(self):
        for form in (
            {"prompt_cache_hit_tokens": 200, "prompt_cache_miss_tokens": 100},
            {"prompt_tokens_details": {"cached_tokens": 200}},
            {"prompt_cache_hit_tokens": None, "prompt_tokens_details": {"cached_tokens": 200}},
            {"cached_tokens": 200},
        ):
            attempt = read_usage({"prompt_tokens": 300, "completion_tokens": 7, **form})
            self.assertEqual(attempt, Charge(Tokens(200, 100, 7), reports_hits=True), form)

    def test_figures_that_cannot_be_true_count_as_none(self):
        for odd in (-1, "5", True, None, [], 10**30):
            attempt = read_usage({"prompt_tokens": odd, "completion_tokens": odd, "cost": odd})
            self.assertEqual(attempt, Charge(Tokens()), odd)


class Stats(AccountsTest):
    def load(self, sample):
        self.store.parent.mkdir()
        with closing(sqlite3.connect(self.store)) as connection:
            connection.executescript((SAMPLES / sample).read_text(encoding="utf-8"))

    def test_the_table_has_a_row_for_each_day_and_model(self):
        self.step([user()], 3000, 300)
        self.assertRegex(
            self.stats(),
            rf"\n{days_ago(0)} +DeepSeek +deepseek-v4-pro +1 +0 +0 +3,000 +300 +10 +0 +0 +90.9% +\$0.0070\n",
        )

    def test_days_on_the_command_line_leaves_older_days_out(self):
        self.start()
        for age, cost in enumerate((1, 2, 4)):
            add_day(self, days_ago(age), cost)
        self.assertEqual(json.loads(self.run_command("stats", "--json", "--days", "2")[1])["total"]["cost_usd"], 3)
        self.assertEqual([self.report(days=days)["total"]["cost_usd"] for days in (0, 1, 3, 10**12)], [7, 1, 7, 7])

    def test_without_a_store_it_says_so_and_makes_none(self):
        for days, period in ((0, "yet"), (1, "today"), (7, "in the last 7 days")):
            self.assertEqual(self.stats(days=days), f"No requests have been recorded {period}.\n")
        self.assertFalse(self.store.parent.exists())

    def test_a_store_that_cannot_be_read_is_an_error(self):
        self.start()
        self.sql("DROP TABLE usage")
        with self.assertRaisesRegex(SetupError, "Cannot read the store"):
            self.stats()

    def test_format_1_is_read_and_stays_as_it_is(self):
        self.load("store-format-1.sql")
        before = self.store.read_bytes()
        report = self.report()
        self.assertFigures(report["total"], requests=5, cache_hit_tokens=1280, stopped=0, cost_usd=0.00057926)
        self.assertFigures(report, chats=[], cache_losses=[])
        self.assertIn("No chats have been recorded", self.stats(by_chat=True))
        self.assertEqual(self.store.read_bytes(), before)

    def test_the_migration_from_format_1_keeps_every_row(self):
        self.load("store-format-1.sql")
        queries = ("SELECT id, used_at, interrupted, reasoning_chars, turn FROM replies", "SELECT * FROM reply_keys")
        before = self.report(), *map(self.sql, queries)
        self.start(reasoning_cache_max_age_seconds=0)
        self.assertEqual((self.report(), *map(self.sql, queries)), before)
        self.step([user()], 0, 100)
        self.assertEqual(len(self.report()["chats"]), 1)

    def test_format_2_still_opens(self):
        self.load("store-format-2.sql")
        self.start(reasoning_cache_max_age_seconds=0)
        report = self.report()
        self.assertFigures(report["total"], requests=4, refused=1, stopped=1, estimated=1)
        self.assertFigures(report["chats"][0], client="Cursor", steps=3, lost_tokens=4992)
        self.assertFigures(report["cache_losses"][0], cause="effort", tokens=4992)

    def test_json_keeps_the_fields_of_the_first_release(self):
        self.sent(user())
        report = json.loads(self.stats(as_json=True))
        fields = "requests failed cache_hit_tokens cache_miss_tokens output_tokens cache_hit_rate restored missing"
        fields = {*fields.split(), "cost_usd", "unpriced"}
        self.assertLessEqual({"days", "total", "prices_as_of"}, report.keys())
        self.assertLessEqual(fields, report["total"].keys())
        self.assertLessEqual({"day", "model", *fields}, report["days"][0].keys())


class StatusData(AccountsTest):
    def test_the_first_address_leads_to_the_page_and_is_no_request(self):
        self.assertEqual(self.client.get("/").headers["Location"], "/status")
        self.assertIn(b"<title>", self.client.get("/status").body)
        self.assertEqual(self.state()["recent"], [])

    def test_a_first_run_has_the_three_things_that_cursor_needs(self):
        self.start(provider="deepseek")
        self.assertFigures(
            self.state(),
            base_url=f"http://127.0.0.1:{self.client.port}/v1",
            models=["deepseek-v4-pro", "deepseek-flash"],
            api_key="your DeepSeek API key",
        )

    def test_it_says_which_api_key_to_enter_without_showing_one(self):
        for settings, words in (
            ({"access_token": (KEY,)}, "which the access_token setting must list"),
            ({"access_token": (KEY,), "api_key": HELD_KEY}, "one from the access_token setting"),
            ({"access_token": (KEY,), "provider": "vllm"}, "one from the access_token setting"),
            ({"api_key": HELD_KEY}, "the token that"),
            ({"provider": "vllm"}, "the token that"),
            ({"added": {"kimi": ProviderSettings(self.deepseek.url, None, HELD_KEY)}}, "shows (for Kimi), or your"),
        ):
            self.start(**{"provider": "deepseek"} | settings)
            self.assertIn(words, self.state()["api_key"])
            self.assertNotRegex(json.dumps(self.state()), f"{KEY}|{HELD_KEY}|dcp-")

    def test_an_added_provider_comes_first_because_the_user_may_have_no_other_key(self):
        added = {"kimi": ProviderSettings(self.deepseek.url, None, HELD_KEY)}
        either = r"\(for Kimi\), or your DeepSeek API key \(for DeepSeek\)"
        self.start(provider="deepseek", added=added)
        self.assertRegex(self.state()["api_key"], f"^the token that .* {either}.*config set api_key.* open chats go on")
        self.start(provider="deepseek", added=added, access_token=(KEY,))
        self.assertRegex(self.state()["api_key"], f"^one from the access_token setting {either}, which .* must list$")

    def test_the_local_address_is_not_offered_while_the_tunnel_starts(self):
        self.start(tunnel="ngrok")
        state = self.state()
        self.assertEqual(
            (state["base_url"], state["tunnel"]["kind"], state["tunnel"]["state"]), ("", "ngrok", "starting")
        )

    def test_a_running_answer_is_listed_until_it_ends(self):
        gate = Gate()
        self.deepseek.will(Say(text="Done.", after=2, then=gate))
        stream = self.client.begin(user("PRIVATE"), until="I sho")
        (running,) = self.state()["running"]
        self.assertFigures(running, subject="deepseek-v4-pro", characters=5)
        gate.set()
        stream.finish()
        state = eventually(lambda: (state := self.state())["recent"] and state)
        self.assertEqual(state["running"], [])
        self.assertNotRegex(json.dumps(state), f"PRIVATE|{KEY}")

    def test_it_tells_whether_cursor_has_reached_the_proxy(self):
        self.start(provider="deepseek")
        self.sent(user())
        self.assertIsNone(self.state()["last_from_cursor"])
        self.deepseek.has_money = False
        self.chat(headers=CURSOR | OUTSIDE)
        self.assertFigures(self.state()["last_from_cursor"], status=402, ending="failed", is_local=False)
        self.assertRegex(self.last()["remarks"], "Insufficient Balance.*Top up")

    def test_an_unreadable_store_is_named_and_the_rest_is_still_shown(self):
        self.sent(user())
        self.sql("DROP TABLE usage")
        state = self.state()
        self.assertIn("no such table", state["store_problem"])
        self.assertEqual([request["status"] for request in state["recent"]], [200])
