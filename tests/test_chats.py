"""Cost by chat, and the cause of each lost context cache."""

import gc
import time
from unittest import mock

from deepseek_cursor_proxy.chat import Message
from deepseek_cursor_proxy.cli import stats
from deepseek_cursor_proxy.settings.schema import ProviderSettings
from deepseek_cursor_proxy.store import StoreUnavailable
from deepseek_cursor_proxy.usage import caches as chats
from deepseek_cursor_proxy.usage.ledger import Ledger

from .support.accounts import AccountsTest, days_ago, usage
from .support.client import CURSOR, KEY, system, tool, user
from .support.deepseek import Say, Silence
from .support.loopback import eventually


class ChatTest(AccountsTest):
    def warm_chat(self, **options):
        """Two steps, after which the provider has read 10,300 tokens. Of those, 10,240 can hit its cache."""
        history = self.step([system(), user("PRIVATE")], 0, 10_000, **options)
        return self.step(history, 9984, 316, **options)

    def causes(self):
        return {loss["cause"]: loss["requests"] for loss in self.report()["cache_losses"]}

    def steps(self, **options):
        return [chat["steps"] for chat in self.report(**options)["chats"]]


class LostCaches(ChatTest):
    def test_a_loss_is_named_with_its_tokens_and_cost_in_the_log_on_the_page_and_in_stats(self):
        self.step(self.warm_chat(), 128, 10_500, model="deepseek-v4-pro:max")
        words = (
            "lost the cache for 10,112 tokens ($0.0910 extra): the effort changed, or thinking was switched on or off"
        )
        self.assertEqual(self.logged(r"\| (lost.*)"), [words])
        self.assertEqual(self.last()["lost_cache"], words)
        loss = {"cause": "effort", "requests": 1, "tokens": 10_112, "unpriced": 0, "cost_usd": 0.091008}
        self.assertEqual(self.report()["cache_losses"], [loss])
        self.assertEqual(self.state()["periods"]["today"]["cache_losses"], [loss])
        self.assertRegex(self.stats(), r"the effort changed.* 1 +10,112 +\$0.0910\n")

    def test_each_kind_of_change_has_its_cause(self):
        history = self.warm_chat()
        for words, messages, options in (
            ("the model or its provider changed", history, {"model": "deepseek-flash"}),
            ("user_id changed", history, {"user_id": "someone"}),
            ("thinking was switched", history, {"tool_choice": "required"}),
            ("system text changed", [system("Plan."), *history[1:]], {"tools": [tool(), tool("plan")]}),
            ("system text changed", [*history, system("Pro reads this at the top."), user()], {}),
            ("tools changed", history, {"tools": [tool(description="New.")]}),
            ("tools changed", history, {"tool_choice": "none"}),
            ("changed (number 2 of 6, a user message)", [history[0], user("Other."), *history[2:]], {}),
            (
                "changed (number 4 of 6, a tool's result)",
                [*history[:3], history[3] | {"content": ""}, *history[4:]],
                {},
            ),
            ("shortened (from 4 messages to 4)", [history[0], user("A summary."), *history[4:]], {}),
            ("the provider no longer had it", history, {}),
        ):
            with self.subTest(words, **options):
                self.step(messages, 0, 10_500, **options)
                self.assertIn(words, self.last()["lost_cache"])
        self.assertEqual(self.steps(), [13])

    def test_on_flash_a_later_system_message_stays_in_its_place(self):
        history = self.warm_chat(model="deepseek-flash")
        self.step([*history, system("A reminder."), user()], 0, 10_500, model="deepseek-flash")
        self.assertEqual(self.causes(), {"provider": 1})

    def test_the_providers_loss_after_a_long_pause_names_the_pause(self):
        now = [time.time()]
        self.start({"clock": lambda: now[0]})
        history = self.warm_chat()
        now[0] += 5 * 3600
        self.step(history, 0, 10_500)
        self.assertLogged(r"provider no longer had it \(after a pause of 5.0 hours\)")

    def test_a_cause_is_named_after_a_restart_and_stays_with_its_chat(self):
        history = self.warm_chat()
        self.start()
        history = self.step(history, 0, 10_500, model="deepseek-v4-pro:max")
        self.start()
        self.step([*history[:3], {**history[3], "content": "x"}, *history[4:]], 0, 10_600, model="deepseek-v4-pro:max")
        (chat,) = self.report()["chats"]
        self.assertEqual(
            {loss["cause"]: loss["tokens"] for loss in chat["cache_losses"]}, {"effort": 10_240, "edit": 10_496}
        )
        self.assertFigures(chat, efforts=["high", "max"], providers=["DeepSeek"])
        self.assertRegex(
            self.stats(by_chat=True), rf"{chat['chat']}.*\n.*high, max.*\n.*an earlier message.*\n.*effort"
        )

    def test_a_first_message_that_is_sent_again_with_another_effort_stays_one_chat(self):
        for number, between in enumerate((lambda: None, self.start), 1):
            self.step([user(f"Task {number}")], 0, 10_000)
            between()
            self.step([user(f"Task {number}")], 0, 10_000, model="deepseek-v4-pro:max")
            self.assertEqual((self.causes(), self.steps()), ({"effort": number}, [2] * number))

    def test_the_same_first_message_is_a_new_chat_if_anything_else_differs_or_it_is_old(self):
        now = [time.time()]
        self.start({"clock": lambda: now[0]})
        for model in ("deepseek-v4-pro", "deepseek-v4-pro", "deepseek-flash:max"):
            self.step([user()], 0, 10_000, model=model)
        now[0] += 3700
        self.step([user()], 0, 10_000, model="deepseek-v4-pro:low")
        self.assertEqual((self.causes(), self.steps()), ({}, [1, 1, 1, 1]))

    def test_a_new_api_key_is_named_as_the_cause(self):
        self.start(api_key="sk-old")
        history = self.warm_chat()
        self.start(api_key="sk-new")
        self.step(history, 0, 10_500)
        self.assertEqual(self.causes(), {"api_key": 1})

    def test_after_a_step_of_an_earlier_release_the_cause_is_unknown(self):
        history = self.warm_chat()
        self.start()
        self.sql("UPDATE chats SET last_prompt = x''")
        self.step(history, 0, 10_500, model="deepseek-v4-pro:max")
        self.assertFigures(self.report()["cache_losses"][0], cause="unknown", tokens=10_240)

    def test_a_summarised_chat_loses_no_more_tokens_than_it_still_has(self):
        history = self.warm_chat()
        self.step([history[0], user("A summary."), *history[4:]], 0, 2048)
        self.assertFigures(self.report()["cache_losses"][0], cause="summary", tokens=2048)

    def test_a_change_that_the_cache_survives_is_no_loss(self):
        self.step(self.warm_chat(), 9600, 900, tools=[tool("other")])
        self.assertEqual(self.causes(), {})

    def test_a_regenerated_answer_is_compared_with_the_step_before_it(self):
        history = self.warm_chat()
        self.step(history, 10_240, 50_000)
        self.step([*history[:4], user("Do it differently.")], 9984, 400)
        self.assertEqual((self.causes(), self.steps()), ({}, [4]))

    def test_a_provider_that_reports_no_hits_is_not_said_to_lose_them(self):
        self.say(Say(text="Done.", usage={"prompt_tokens": 10_500, "completion_tokens": 5}), *self.warm_chat())
        self.assertEqual(self.causes(), {})

    def test_an_estimate_is_never_taken_for_tokens_that_were_paid_for(self):
        history = self.warm_chat()
        history[-1]["content"] = "x" * 100_000
        self.deepseek.will(Say("A long thought.", "A long answer.", after=6, then=Silence()))
        stopped = self.recorded(self.client.begin(*history, until="g ans").stop)
        self.step([*history, stopped.turn, user()], 10_240, 30_000)
        self.assertEqual((self.causes(), self.steps()), ({}, [4]))

    def test_a_loss_without_a_price_is_given_in_tokens(self):
        self.deepseek.rules = lambda raw: None
        self.start(provider="openrouter", prices_path=None)
        self.step(self.warm_chat(), 0, 10_500)
        self.assertLogged("lost the cache for 10,240 tokens: nothing changed")
        self.assertFigures(self.report()["cache_losses"][0], tokens=10_240, cost_usd=None)


class CostByChat(ChatTest):
    def test_the_most_expensive_chat_comes_first(self):
        self.step([user()], 0, 100, model="deepseek-flash")
        self.warm_chat(headers=CURSOR)
        minute = rf"{days_ago(0)} \d\d:\d\d"
        self.assertRegex(
            self.stats(by_chat=True),
            rf"\n{self.last()['chat']}  {minute}  {minute}  Cursor +deepseek-v4-pro +2 +49.2% +0 +\$0.1151\n.*\n"
            r".* other +deepseek-flash +1 +0.0% +0 +\$0.0020\n",
        )
        self.assertEqual(self.state()["periods"]["today"]["chats"], self.report()["chats"])

    def test_a_long_list_ends_with_the_sum_of_the_rest(self):
        for tokens in (100, 200, 300):
            self.step([user()], 0, tokens)
        with mock.patch.object(stats, "_LISTED_CHATS", 1):
            self.assertIn("2 more chats cost $0.0050.", self.stats(by_chat=True))

    def test_chats_with_the_same_first_answer_are_kept_apart(self):
        turns = [self.say(Say("Same.", "Hello!", usage=usage(0, size)), user(str(size))).turn for size in (2000, 9000)]
        self.step([user("2000"), turns[0], user()], 1920, 9000)
        self.assertEqual((self.causes(), self.steps()), ({}, [2, 1]))

    def test_a_chat_goes_on_across_a_summary_and_a_restart(self):
        history = self.warm_chat()
        self.start()
        self.step([history[0], user("A summary."), *history[4:]], 0, 500)
        self.assertEqual(self.steps(), [3])

    def test_a_branch_from_a_forgotten_step_stays_in_its_chat(self):
        with mock.patch.object(chats, "_REMEMBERED_STEPS", 1):
            history = self.warm_chat()
        self.step(history[:4], 0, 10_300)
        self.assertEqual((self.causes(), self.steps()), ({}, [3]))

    def test_a_chat_from_before_the_totals_by_chat_is_counted_from_now_on(self):
        history = self.warm_chat()
        self.stop()
        self.sql("DELETE FROM chats")
        self.step(self.step(history, 0, 10_500), 10_496, 100)
        self.assertEqual((self.causes(), self.steps()), ({}, [2]))

    def test_a_period_counts_only_the_steps_within_it(self):
        history = self.warm_chat()
        self.sql("UPDATE chats SET day = ?", days_ago(1))
        self.step(history, 10_240, 100)
        self.assertEqual((self.steps(days=1), self.steps(days=2)), ([1], [3]))

    def test_no_message_stays_in_memory_after_its_request(self):
        self.step(self.step([user("KEEP-ME-NOT")], 0, 100), 0, 100)

        def is_forgotten():
            held = (item for one in gc.get_objects() if type(one) is tuple for item in one if type(item) is Message)
            return not any(message.text == "KEEP-ME-NOT" for message in held)

        eventually(is_forgotten)


class Kinds(ChatTest):
    PARENT = (system(), user("<user_info></user_info>"), user("<user_query>Fix the cart.</user_query>"))
    REMINDER = "<system_reminder>You are running as a subagent under a parent agent.</system_reminder>"
    SUBAGENT = (*PARENT[:2], user(f"{REMINDER}<user_query>Find its tests.</user_query>"))
    SUMMARY = (
        system("You are an intelligent assistant, tasked with summarizing the following conversation."),
        user("The chat. <summarization_request>Summarise it.</summarization_request>"),
    )
    headers = CURSOR

    def chats(self, *fields):
        return [tuple(chat[name] for name in fields) for chat in self.report()["chats"]]

    def test_a_sub_agent_and_a_summary_are_shown_as_such_each_with_its_cost(self):
        self.start(chat_titles=True)
        parent = self.step(self.PARENT, 0, 3000)
        self.step(self.step(self.SUBAGENT, 0, 1000), 0, 1000)
        self.say(Say(None, "So far.", usage=usage(0, 500)), *self.SUMMARY, tools=...)
        self.step(parent, 2944, 100)
        self.assertEqual(
            self.chats("kind", "title", "cost_usd"),
            [("chat", "Fix the cart.", 0.035944), ("subagent", "Find its tests.", 0.022), ("summary", None, 0.006)],
        )
        self.assertEqual(self.logged(r"chat=\w+(?: \((.*?)\))?"), ["", "sub-agent", "sub-agent", "summary", ""])
        self.assertRegex(self.stats(by_chat=True), r"0.0220\n +sub-agent; Find its tests.*\n.*0.0060\n +summary; at")

    def test_a_summary_that_quotes_the_chats_turns_is_no_step_of_it(self):
        history = self.step(self.PARENT, 0, 3000)
        self.say(Say(None, "So far.", usage=usage(0, 500)), self.SUMMARY[0], *history[1:], self.SUMMARY[1], tools=...)
        self.assertEqual(self.chats("kind", "steps"), [("chat", 1), ("summary", 1)])


class Fullness(ChatTest):
    def test_it_is_the_last_prompt_against_the_window_of_the_model_that_read_it(self):
        kimi = self.another_provider()
        self.start(api_key=KEY, added={"kimi": ProviderSettings(kimi.url, None, "sk-kimis-key")})
        history = self.step([user()], 0, 240_000)
        kimi.will(Say(text="Done.", usage=usage(0, 131_072)))
        self.chat(*history, model="kimi/kimi-k2.6")
        self.assertFigures(self.state()["periods"]["today"]["chats"][0], context_tokens=131_072, context_window=262_144)
        self.assertIn("context 50% full", self.stats(by_chat=True))

    def test_it_is_not_given_where_the_window_is_unknown(self):
        self.start(provider="vllm")
        self.step([user()], 0, 1000)
        self.assertIsNone(self.report()["chats"][0]["context_window"])
        self.assertNotIn("full", self.stats(by_chat=True))


class Titles(AccountsTest):
    OPENING = (
        system(),
        user("<user_info>\nOS Version: win32\nWorkspace Path: c:\\Users\\me\\shop\\\n</user_info>"),
        user("<attached_files>x</attached_files><user_query>\nFix   the\ncart. </user_query>"),
    )

    def titles(self):
        return [(chat["title"], chat["folder"]) for chat in self.report()["chats"]]

    def test_by_default_no_word_of_a_prompt_is_stored(self):
        self.step(self.OPENING, 0, 100)
        self.assertEqual((self.titles(), self.sql("SELECT * FROM titles")), ([(None, None)], []))

    def test_a_chat_keeps_its_first_words_and_its_folder_through_a_summary(self):
        self.start(chat_titles=True)
        history = self.step(self.OPENING, 0, 100)
        self.step([user("[Previous conversation summary]"), *history[3:]], 0, 100)
        self.assertEqual(self.titles(), [("Fix the cart.", "shop")])
        self.assertIn("shop: Fix the cart.", self.stats(by_chat=True))

    def test_a_chat_that_begins_with_cursors_summary_is_named_by_what_was_typed_after_it(self):
        self.start(chat_titles=True)
        self.step([*self.OPENING[:2], user("[Previous conversation summary]: So far."), user("Go on.")], 0, 100)
        self.assertEqual(self.titles(), [("Go on.", "shop")])

    def test_switching_them_off_hides_them_at_once_and_erases_them_from_the_files(self):
        self.start(chat_titles=True)
        self.step(self.step(self.OPENING, 0, 100), 0, 100)
        self.change(chat_titles=False)
        self.assertNotIn("the cart", str(self.state()))
        files = (self.store, self.store.with_name(f"{self.store.name}-wal"))
        eventually(lambda: not any(b"the cart" in file.read_bytes() for file in files))

    def test_switched_off_while_no_proxy_runs_they_are_not_shown_and_the_next_start_erases_them(self):
        self.start(chat_titles=True)
        self.step(self.OPENING, 0, 100)
        self.stop()
        self.config.write_text("chat_titles: false")
        self.assertNotIn("the cart", self.run_command("stats", "--chats")[1])
        self.start()
        eventually(lambda: not self.sql("SELECT * FROM titles"))

    def test_a_title_is_short_holds_no_api_key_and_stays_text(self):
        self.start(chat_titles=True)
        self.step([user(f"\x1b[2J\ud83d {KEY} " + "word " * 50)], 0, 100)
        ((title, folder),) = self.titles()
        self.assertEqual((title[:16], title[-1], len(title), folder), ("\x1b[2J\ufffd [key] word", "…", 60, None))
        self.assertNotIn("\x1b", self.stats(by_chat=True))

    def test_titles_expire_with_replies(self):
        now = [time.time()]
        self.start({"clock": lambda: now[0]}, chat_titles=True, reasoning_cache_max_age_seconds=1000)
        self.step(self.OPENING, 0, 100)
        self.assertEqual(len(self.sql("SELECT * FROM titles")), 1)
        now[0] += 1001
        eventually(lambda: not self.sql("SELECT * FROM titles"))

    def test_clearing_the_reasoning_erases_them_from_the_file(self):
        self.start(chat_titles=True)
        self.step(self.OPENING, 0, 100)
        self.stop()
        self.assertEqual(self.run_command("--clear-reasoning-cache")[0], 0)
        self.assertEqual(self.titles(), [(None, None)])
        self.assertNotIn(b"the cart", self.store.read_bytes())


class UnreadableTotals(ChatTest):
    def test_a_first_message_is_still_counted_as_a_new_chat(self):
        self.start()
        with mock.patch.object(Ledger, "_rows", side_effect=StoreUnavailable("database is locked")):
            self.chat()
            self.assertLogged(" 200 .* chat=")
        self.assertEqual(self.steps(), [1])
