"""The one loop of attempts: how many are billed, that each is counted, and the repairs that ask again."""

import json
import unittest

from deepseek_cursor_proxy.backends.completions.refusals import context_sizes, named_limit, refusal

from .support.accounts import AccountsTest, usage
from .support.client import assistant, result, system, user
from .support.deepseek import Say, Silence, call, raw_stream, refuse, simple_rules
from .support.harness import ProxyTest
from .support.stages import ROUTE

EMPTY, THINKING_ONLY = Say("", ""), Say("Hm.", "")
DONE = "I changed a.py, and all of its tests pass now, too."
STALL = "Next I will change the parser:"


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
        self.deepseek.will(EMPTY, THINKING_ONLY, Say("So.", STALL))
        self.assertEqual(self.chat(user(), turn, result(item)).finish, "stop")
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

    def test_the_users_own_key_behind_openrouter_counts_with_the_fee(self):
        for is_byok, cost in ((True, 7.75), (False, 0.25)):
            figures = {"cost": 0.25, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 7.5}}
            self.say(Say("", "Done.", usage=usage(0, 1) | figures), user())
            self.assertEqual(self.last()["cost_usd"], cost)

    def test_a_chat_is_uploaded_as_compact_utf_8(self):
        self.deepseek.rules = lambda raw: None if '"content":"思考"'.encode() in raw else "Escaped."
        self.sent(user("思考"))


class Wordings(unittest.TestCase):
    def test_each_wording_of_a_limit_is_read(self):
        for kind, words, limit in (
            (
                "max_tokens",
                "max_tokens is too large: 384000. This model supports at most 131072 completion tokens.",
                131072,
            ),
            ("max_tokens", "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
            ("max_tokens", "InvalidParameter: Range of max_tokens should be [1, 16384]", 16384),
            ("max_tokens", "max_tokens (current value: 4096) must be between 0 and 4000", 4000),
            ("max_tokens", "`max_tokens` is not valid: integer above maximum value, expected a value <= 32768", 32768),
            ("max_tokens", "`max_tokens` must be less than or equal to `8000`", 8000),
            ("max_tokens", "max_tokens: 200000 > 64000, which is the maximum allowed", 64000),
            ("max_tokens", "max_tokens must be at least 16", None),
            ("images", "At most 4 image(s) may be provided in one prompt.", 4),
            ("images", "request contains 52 images, exceeding the maximum of 50 allowed per request", 50),
            ("images", "Too many images in request. Max is 10.", 10),
            ("images", "too many images in the message, max allowed is 16", 16),
            ("images", "Image count 5 exceeds limit 4 per request.", 4),
            ("images", "Too much media: 0 document pages + 107 images > 100", 100),
            ("images", "Model only supports text input; received unsupported content type", 0),
            ("images", "No endpoints found that support image input", 0),
            ("images", "/models/qwen is not a multimodal model", 0),
            ("images", "this model does not support image input (ref: 1)", 0),
            ("images", "This model does not support image -- advice", 0),
            ("images", "image input is not supported - hint: provide the mmproj", 0),
            ("images", "unknown variant `image_url`, expected `text`", 0),
            ("images", "This model does not support image URLs", None),
            ("images", "The image is larger than 5 MB", None),
        ):
            with self.subTest(words):
                self.assertEqual(named_limit(kind, words), limit)

    def test_each_refusal_gets_its_true_cause_and_is_retried_only_if_that_may_pass(self):
        contexts = (
            "This endpoint's maximum context length is 163840 tokens.",
            "This model's maximum prompt length is 131072",
            "Input length 9 exceeds the maximum allowed input length of 8 tokens.",
            "prompt is too long: 213462 tokens > 200000 maximum",
            "Prompt exceeds max length",
            "Your input exceeds the context window of this model",
            "the request exceeds the available context size, try increasing it",
            "invalid params, context window exceeds limit",
            "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
            "The input (9 tokens) is longer than the model's context length (8 tokens).",
            "Your request exceeded model token limit: 262144",
            "Range of input length should be [1, 98304]",
        )
        for status, words, code, cause, advice, is_transient in (
            *((500, words, None, "context", "/summarize", False) for words in contexts),
            (
                429,
                "you have reached your weekly usage limit, upgrade for higher limits",
                None,
                "quota",
                "renews",
                False,
            ),
            (429, "Monthly limit reached", None, "quota", "no retry helps", False),
            (429, "余额不足或无可用资源包", "1113", "money", "Top up", False),
            (
                400,
                "Access denied, please make sure your account is in good standing.",
                "Arrearage",
                "money",
                "Top up",
                False,
            ),
            (429, "Your account is suspended due to insufficient balance", None, "money", "top_up", False),
            (429, "Your concurrency limit is 39. Please top up your balance.", None, "", "Top up", True),
            (429, "Rate limit exceeded", None, "", "Wait a minute", True),
            (429, "The service may be temporarily overloaded", "1305", "down", "few minutes", True),
            (503, "Service is too busy.", None, "down", "few minutes", True),
            (404, "No endpoints found that support tool use.", None, "model", "allow more hosts", False),
            (404, "Not found", None, "address", "base_url", False),
            (410, "It has reached its end of life.", None, "model", "Correct the model's name", False),
            (400, "decoded body exceeds 50331648 bytes", None, "", "too large", False),
            (403, "Kimi For Coding is currently only available for Coding Agents", None, "key", "does not pose", False),
            (401, "Wrong key", None, "key", "config set api_key", False),
        ):
            with self.subTest(words):
                error = refusal(status, json.dumps({"error": {"message": words, "code": code}}).encode(), ROUTE)
                self.assertEqual((error.cause, error.transient), (cause, is_transient))
                self.assertIn(advice, error.message.partition(" -- ")[2])

    def test_the_sizes_in_a_full_contexts_refusal_are_read_where_they_are_certain(self):
        for words, sizes in (
            (
                "length is 1048576 tokens. You requested 1500000 (1100000 in the messages, 400000 in the",
                (1048576, 1100000),
            ),
            ("prompt is too long: 213,462 tokens > 200,000 maximum", (200_000, 213_462)),
            ("length is 163840 tokens. You requested about 200000 tokens (190000 of text input)", (0, 0)),
            ("Prompt too long", (0, 0)),
        ):
            self.assertEqual(context_sizes(words), sizes)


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
        return f"The maximum context length is 6000 tokens. You requested {tokens + 1} ({tokens} in the messages"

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

    def test_the_request_to_go_on_never_costs_the_current_round_its_reasoning(self):
        item, long = call(), " ".join(map(str, range(1000)))
        turn = self.say(Say(long, calls=[item], piece=50_000), user()).turn
        self.deepseek.will(Say("Hm.", "Next I will edit:"), refuse(400, "Prompt too long"))
        self.assertEqual(self.chat(user(), turn, result(item)).finish, "stop")
        self.assertEqual((len(self.deepseek.requests), self.deepseek.reasonings[0]), (3, long))

    def test_where_the_prompt_fits_only_max_tokens_is_lowered(self):
        self.round()
        for words in (
            "'max_tokens' is too large: 32000. This model's maximum context length is 32768 tokens and your request has"
            " 4176 input tokens (32000 > 32768 - 4176).",
            "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 32768. Given: 4176 `inputs` tokens",
        ):
            self.deepseek.will(refuse(400, words))
            self.assertEqual(self.sent(*self.history, user(), max_tokens=32_000)["max_tokens"], 28_592)
            self.assertTrue(all(self.deepseek.reasonings))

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


class Stall(ProxyTest):
    def setUp(self):
        super().setUp()
        item = call()
        self.history = [user(), self.say(Say("R1", calls=[item]), user()).turn, result(item)]
        self.deepseek.requests.clear()

    def test_the_model_is_asked_once_to_go_on_and_the_reply_is_one_turn(self):
        for stream, colon in ((True, ":"), (False, "\uff1a\n")):
            item, text = call(), STALL[:-1] + colon
            self.deepseek.will(Say("R2", text), Say("R3", "Here.", [item]))
            answer = self.chat(*self.history, stream=stream, model="deepseek-v4-pro:plain")
            self.assertEqual((answer.text, answer.calls, answer.finish), (f"{text}\n\nHere.", [item], "tool_calls"))
            first, second = (request["messages"] for request in self.deepseek.requests[-2:])
            self.assertEqual(second[:-1], [*first, assistant(text, reasoning_content="R2")])
            self.assertEqual(self.restored(*self.history, answer.turn, result(item)), ["R1", "R2R3"])
            self.assertEqual(self.deepseek.messages[: len(first)], first)
        self.assertLogged("output=82 .*asked the model to go on")

    def test_a_second_stall_an_empty_answer_or_a_failure_ends_the_reply_as_it_stands(self):
        for second, rest in ((Say("", "And:"), "\n\nAnd:"), (EMPTY, ""), (THINKING_ONLY, ""), (refuse(402), "")):
            self.deepseek.will(Say("", STALL), second)
            answer = self.chat(*self.history)
            self.assertEqual((answer.text, answer.finish, answer.is_done), (STALL + rest, "stop", True))
        self.assertEqual(len(self.deepseek.requests), 8)

    def test_every_other_ending_is_left_alone(self):
        cases = (
            (Say("", "Done. The parser is fixed."), self.history, {}),
            (Say("", "**Next:**"), self.history, {}),
            (Say("", "```python\nif x:"), self.history, {}),
            (Say("", STALL, [call()]), self.history, {}),
            (Say("", STALL, finish="length"), self.history, {}),
            (Say("", STALL), [user()], {}),
            (Say("", STALL), self.history, {"tools": ...}),
            (Say("", STALL), self.history, {"tool_choice": "none"}),
            (Say("", STALL), self.history, {"stop": ["\n"]}),
            (Say("", STALL), self.history, {"response_format": {"type": "json_object"}}),
        )
        for number, (reply, history, fields) in enumerate(cases, 1):
            self.assertEqual(self.say(reply, *history, **fields).text, reply.text)
            self.assertEqual(len(self.deepseek.requests), number)
        self.start(repair_replies=False)
        self.assertEqual(self.say(Say("", STALL), *self.history).text, STALL)


class AnswerLoop(ProxyTest):
    def test_an_answer_that_only_repeats_itself_is_ended_and_not_sent_back(self):
        self.deepseek.will(Say("Hm.", "So. " + "again " * 35_000, piece=700))
        answer = self.chat(user())
        self.assertIn("answer kept repeating", answer.error["message"])
        self.assertLess(len(answer.text), 70_000)
        self.assertLess(len(self.sent(user(), answer.turn, user())["messages"][1]["content"]), 20)
        self.assertLogged("without the repeats at the end of their answer")

    def test_a_long_table_of_zeros_is_left_alone(self):
        table = "0,0,0,0\n" * 7500
        answer = self.say(Say("", table, piece=700), user())
        self.assertEqual(self.sent(user(), answer.turn, user())["messages"][1]["content"], table)

    def test_a_prefix_and_a_users_text_are_never_shortened(self):
        long = "again " * 12_000
        sent = self.sent(user(long), assistant(long, prefix=True))
        self.assertEqual([message["content"] for message in sent["messages"]], [long, long])
