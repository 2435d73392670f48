"""The one loop of attempts: how many are billed, that each is counted, and the repairs that ask again."""

import unittest
from unittest import mock

from deepseek_cursor_proxy.backends.completions import connection
from deepseek_cursor_proxy.chat import Caller, Profile
from deepseek_cursor_proxy.outcome import Outcome

from .support.accounts import AccountsTest, usage
from .support.client import assistant, result, system, user
from .support.deepseek import Say, Silence, call, overflow, raw_stream, refuse, simple_rules
from .support.harness import ProxyTest
from .support.pictures import image

EMPTY, THINKING_ONLY = Say("", ""), Say("Hm.", "")
DONE = "I changed a.py, and all of its tests pass now, too."


def half_a_body(then):
    def send(handler, request):
        handler.begin(200, {"Content-Type": "application/json", "Content-Length": 999}, b'{"choices":')
        then(handler)

    return send


class Billing(AccountsTest):
    def test_at_most_three_attempts_are_billed_and_each_is_counted(self):
        self.deepseek.will(EMPTY, THINKING_ONLY, EMPTY, EMPTY)
        self.assertIn("empty answer", self.chat().error["message"])
        self.assertEqual((len(self.deepseek.requests), self.report()["total"]["output_tokens"]), (3, 3 * 41))

    def test_a_third_reason_buys_no_fourth_attempt(self):
        item = call()
        turn = self.say(Say(calls=[item]), user()).turn
        self.deepseek.will(EMPTY, THINKING_ONLY, Say("Hm.", "", finish="length"), Say("", DONE))
        self.assertEqual(self.chat(user(), turn, result(item), max_tokens=9).finish, "length")
        self.assertEqual(len(self.deepseek.requests), 1 + 3)

    def test_a_whole_reply_that_is_cut_is_asked_for_twice_and_both_are_estimated(self):
        self.start(daily_budget_usd=0.015)
        self.deepseek.otherwise = half_a_body(lambda handler: handler.cut())
        self.assertEqual(self.chat(user("x" * 3000), tools=..., stream=False).status, 502)
        self.assertEqual(len(self.deepseek.requests), 2)
        self.assertFigures(self.report()["total"], estimated=1, cache_miss_tokens=2 * 901)
        self.assertRefused(self.chat(), 402, "daily budget")

    def test_a_whole_reply_that_times_out_after_its_200_is_estimated(self):
        self.start(request_timeout=0.2)
        self.deepseek.will(half_a_body(Silence()))
        self.assertEqual(self.chat(user("x" * 3000), tools=..., stream=False).status, 504)
        self.assertFigures(self.report()["total"], estimated=1, cache_miss_tokens=901)

    def test_an_error_under_a_200_is_a_refusal_and_is_free(self):
        queued = raw_stream(b'data: {"error":{"message":"Queued for too long."}}\n\n')
        self.deepseek.will(queued, queued, queued, Say("", "Done.", usage=usage(0, 100)))
        self.assertEqual(self.chat().text, "Done.")
        self.assertFigures(self.report()["total"], estimated=0, cache_miss_tokens=100)

    def test_a_repair_does_not_start_the_deadline_again(self):
        self.start({"retry_budget": 0.5})
        busy = refuse(503, headers={"Retry-After": "0.3"})
        self.deepseek.will(busy, THINKING_ONLY, busy)
        self.assertIsNotNone(self.chat().error)
        self.assertLessEqual(len(self.deepseek.requests), 3)

    def test_a_note_is_in_the_log_once_however_many_attempts_are_made(self):
        self.deepseek.will(refuse(503), refuse(503))
        self.chat(user([image()]))
        self.assertEqual(self.last()["remarks"].count("became a note"), 1)
        self.assertNotRegex(self.last()["remarks"], r"cannot see \(\d times")
        self.assertIn("retried after 503 (2 times)", self.last()["remarks"])

    def test_the_users_own_key_behind_openrouter_counts_with_the_fee(self):
        for is_byok, cost in ((True, 7.75), (False, 0.25)):
            figures = {"cost": 0.25, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 7.5}}
            self.say(Say("", "Done.", usage=usage(0, 1) | figures), user())
            self.assertEqual(self.last()["cost_usd"], cost)

    def test_a_chat_is_uploaded_as_compact_utf_8(self):
        self.deepseek.rules = lambda raw: None if '"content":"思考"'.encode() in raw else "Escaped."
        self.sent(user("思考"))


class Notices(unittest.TestCase):
    def test_one_that_has_been_shown_is_not_told_again_by_a_later_attempt(self):
        outcome = Outcome("", Caller(), Profile("other"), 0)
        outcome.tell("One.")
        outcome.notices.clear()
        outcome.tell("One.")
        outcome.tell("Two.")
        self.assertEqual(outcome.notices, ["Two."])


class OutputLimit(ProxyTest):
    TOO_LARGE = refuse(400, "max_tokens is too large: 384000. This model supports at most 131072 completion tokens.")

    def limits(self):
        return [request.get("max_tokens") for request in self.deepseek.requests]

    def test_a_named_limit_is_kept_for_that_model_alone_and_raises_no_smaller_one(self):
        self.deepseek.will(OutputLimit.TOO_LARGE)
        for fields in ({"max_tokens": 384_000}, {"max_tokens": 384_000}, {"max_tokens": 100}, {}):
            self.sent(**fields)
        self.sent(max_tokens=384_000, model="deepseek-flash")
        self.assertEqual(self.limits(), [384_000, 131_072, 131_072, 100, None, 384_000])
        self.assertLogged("sent again with max_tokens 131072")

    def test_it_is_tried_again_after_an_hour(self):
        with mock.patch.object(connection, "LESSON_LIFETIME", -1):
            self.deepseek.will(OutputLimit.TOO_LARGE)
            for _ in range(2):
                self.sent(max_tokens=384_000)
        self.assertEqual(self.limits(), [384_000, 131_072, 384_000])

    def test_it_is_passed_on_if_it_is_not_about_our_limit_or_repairs_are_off(self):
        for settings, limit in (
            ({}, 131_072),
            ({"repair_replies": False}, 384_000),
            ({"extra_body": {"max_tokens": 384_000}}, 1),
        ):
            self.start(**settings)
            self.deepseek.will(OutputLimit.TOO_LARGE)
            self.assertRefused(self.chat(max_tokens=limit), 400, "too large")

    def test_a_provider_that_would_stop_early_gets_a_generous_limit_unless_the_client_has_one(self):
        self.deepseek.rules = lambda raw: None
        for provider in ("together", "fireworks", "volcengine"):
            self.start(provider=provider)
            self.assertEqual((self.sent()["max_tokens"], self.sent(max_tokens=50)["max_tokens"]), (65_536, 50))


class FullContext(AccountsTest):
    """The fake's context holds 6,000 tokens, of four bytes each."""

    def setUp(self):
        super().setUp()
        self.refusals, self.history = 0, [system()]
        self.deepseek.rules = self.rules

    def rules(self, raw):
        if (tokens := len(raw) // 4) <= 6000:
            return simple_rules(raw)
        self.refusals += 1
        return (
            f"This model's maximum context length is 6000 tokens. However, you requested {tokens + 1} tokens ({tokens}"
            " in the messages, 1 in the completion). Please reduce the length of the messages or completion."
        )

    def round(self, size=2000, **options):
        self.history.append(user(f"Task {len(self.history)}."))
        reasoning = f"{len(self.history)} " + " ".join(map(str, range(size)))[:size]
        answer = self.say(Say(reasoning, DONE, piece=5000, usage=usage(0, 5000)), *self.history, **options)
        self.history.append(assistant(DONE))
        return answer

    def fill(self):
        while not self.refusals:
            self.round()
        return [bool(reasoning) for reasoning in self.deepseek.reasonings]

    def test_the_oldest_reasoning_is_left_out_and_the_next_steps_keep_the_same_cut(self):
        kept = self.fill()
        self.assertEqual((kept, kept[0], kept[-1]), (sorted(kept), False, True))
        self.assertEqual(len(self.deepseek.messages), len(self.history) - 1)
        self.assertIn("the context was full, so the oldest reasoning was left out", self.last()["lost_cache"])
        for between in (lambda: None, self.start, lambda: None):
            between()
            before = self.deepseek.messages
            self.round(size=500)
            self.assertEqual(self.deepseek.messages[: len(before)], before)
            self.assertNotIn("context was full", self.last()["lost_cache"])
        self.assertEqual(self.refusals, 1)

    def test_another_model_gets_all_the_reasoning_and_so_does_a_summarised_chat(self):
        self.fill()
        self.deepseek.rules = simple_rules
        self.assertTrue(all(self.restored(*self.history, user(), model="deepseek-flash")))
        self.assertEqual([bool(one) for one in self.restored(system(), *self.history[-4:], user())], [True, True])

    def test_the_current_round_and_what_the_client_sent_are_never_touched(self):
        item, long = call(), " ".join(map(str, range(6000)))
        turn = self.say(Say(long, calls=[item], piece=50_000), user()).turn
        self.assertRefused(self.chat(user(), turn, result(item)), 400, "/summarize")
        self.assertRefused(self.chat(user(), assistant("So.", reasoning_content=long), user()), 400, "/summarize")
        self.assertEqual(self.refusals, 2)

    def test_where_the_prompt_fits_only_max_tokens_is_lowered(self):
        for words in (
            "'max_tokens' is too large: 32000. This model's maximum context length is 32768 tokens and your request has"
            " 4176 input tokens (32000 > 32768 - 4176).",
            "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 32768. Given: 4176 `inputs` tokens",
        ):
            self.deepseek.will(refuse(400, words))
            self.assertEqual(self.sent(*self.history, user(), max_tokens=32_000)["max_tokens"], 28_592)

    def test_with_ample_room_all_reasoning_stays_and_with_little_the_oldest_goes_so_that_the_answer_is_whole(self):
        self.round()
        for prompt, max_tokens, is_kept in ((1_000_000, 48_576, True), (1_046_076, 64_000, False)):
            self.deepseek.will(overflow(prompt, 64_000))
            self.assertEqual(self.sent(*self.history, user(), max_tokens=64_000)["max_tokens"], max_tokens)
            self.assertEqual(all(self.deepseek.reasonings), is_kept)

    def test_a_cut_on_reasoning_that_recurs_is_found_again(self):
        for _ in range(8):
            self.history += [user(f"Task {len(self.history)}.")]
            self.history += [self.say(Say("Done.", DONE), *self.history).turn]
        self.deepseek.will(refuse(400, "Prompt too long"))
        self.round()
        cut = self.deepseek.reasonings
        self.round()
        self.assertEqual((cut.count(""), self.deepseek.reasonings[:8]), (8, cut))

    def test_a_cut_is_kept_only_for_the_model_that_needed_it(self):
        self.fill()
        self.deepseek.rules = simple_rules
        self.round(model="deepseek-flash")
        self.assertTrue(all(self.deepseek.reasonings))
        self.deepseek.will(refuse(400, "Prompt too long"))
        self.round(model="deepseek-flash")
        flashs = self.deepseek.reasonings.count("")
        self.round()
        self.assertNotIn(self.deepseek.reasonings.count(""), (0, flashs))

    def test_the_error_stands_if_the_reasoning_is_too_little_to_help(self):
        self.round()
        self.assertRefused(self.chat(*self.history, user("x" * 40_000)), 400, "/summarize")
        self.assertEqual(self.refusals, 1)

    def test_a_refusal_without_figures_cuts_more_each_time_until_it_fits(self):
        for _ in range(6):
            self.round()
        self.deepseek.will(*[refuse(400, "Prompt too long")] * 2)
        self.round()
        left_out = [
            [turn.get("reasoning_content") for turn in one["messages"]].count("") for one in self.deepseek.requests[-3:]
        ]
        self.assertEqual(left_out, [0, 2, 3])

    def test_with_repairs_off_the_error_stands(self):
        self.round(size=30_000)
        self.start(repair_replies=False)
        self.assertRefused(self.chat(*self.history, user()), 400, "/summarize")


class Questions(ProxyTest):
    def test_an_answer_that_ends_in_a_colon_reaches_the_user_and_nothing_more_is_asked(self):
        item = call()
        history = [user(), self.say(Say("R1", calls=[item]), user()).turn, result(item)]
        for number, text in enumerate(("I will delete data/. Please confirm (yes/no):", "Next I will edit:"), 2):
            answer = self.say(Say("R2", text), *history)
            self.assertEqual((answer.text, answer.finish, len(self.deepseek.requests)), (text, "stop", number))


class DemandedCalls(ProxyTest):
    def test_only_the_first_call_is_passed_on_and_stored_if_the_client_takes_one_at_a_time(self):
        for stream in (True, False):
            first, second = call(), call()
            answer = self.say(Say("R", calls=[first, second]), user(), parallel_tool_calls=False, stream=stream)
            self.assertEqual(([one["id"] for one in answer.calls], answer.finish), ([first["id"]], "tool_calls"))
            self.assertEqual(self.restored(user(), assistant("", first), result(first)), ["R"])

    def test_all_calls_are_passed_on_otherwise(self):
        for fields in ({}, {"parallel_tool_calls": True}):
            self.assertEqual(len(self.say(Say(calls=[call(), call()]), user(), **fields).calls), 2)

    def test_an_answer_without_the_demanded_call_is_an_error_and_is_counted(self):
        self.deepseek.rules = lambda raw: None
        for choice in ("required", {"type": "function", "function": {"name": "read"}}):
            self.assertRefused(self.chat(model="glm-5.3", tool_choice=choice, stream=False), 502, "made no tool call")
            answer = self.chat(model="glm-5.3", tool_choice=choice)
            self.assertEqual((answer.finish, answer.is_done), (None, False))
        self.assertEqual(len(self.deepseek.requests), 4)
        self.assertLogged(" 502 .* output=41 ")

    def test_a_call_an_open_choice_and_the_token_limit_are_no_such_error(self):
        self.say(Say(None, calls=[call()]), user(), tool_choice="required")
        self.say(Say(None, "No call."), user(), tool_choice="auto")
        self.say(Say(None, "I will", finish="length"), user(), tool_choice="required")


class AnswerLoop(ProxyTest):
    def test_an_answer_that_only_repeats_itself_is_ended_and_not_sent_back(self):
        self.deepseek.will(Say("Hm.", "So. " + "again " * 35_000, piece=700))
        answer = self.chat(user())
        self.assertIn("answer kept repeating", answer.error["message"])
        self.assertLess(len(answer.text), 70_000)
        self.assertLess(len(self.sent(user(), answer.turn, user())["messages"][1]["content"]), 20)
        self.assertLogged("left out the repeats at the end of the answer of 1 turn")

    def test_a_long_table_of_zeros_is_left_alone(self):
        table = "0,0,0,0\n" * 7500
        answer = self.say(Say("", table, piece=700), user())
        self.assertEqual(self.sent(user(), answer.turn, user())["messages"][1]["content"], table)

    def test_a_prefix_and_a_users_text_are_never_shortened(self):
        long = "again " * 12_000
        sent = self.sent(user(long), assistant(long, prefix=True))
        self.assertEqual([message["content"] for message in sent["messages"]], [long, long])
