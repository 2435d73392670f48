"""Refusals that would return with every later message, and how each is mended. Every provider's message is whole."""
# ruff: noqa: RUF001

from .support.client import CURSOR, KEY, assistant, result, system, tool, user
from .support.deepseek import FakeDeepSeek, Say, call, refuse
from .support.harness import ProxyTest
from .support.makers import Thinks, call_by, details_by
from .test_families import CLAUDE, everyone
from .test_refusals import ARKS_LIMIT, FULL_CONTEXTS

MANDATORY = "Reasoning is mandatory for this endpoint and cannot be disabled."
QWENS_TEMPLATE = "Unexpected reasoning effort high. Supported types are xhigh (default), medium, and low."
UNKNOWN_FIELD = (
    "Error from provider (Console Go): Upstream request failed: [invalid_request_error] invalid request body: json:"
    ' unknown field "thinking"'
)
BOUND = (
    "messages.3.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
    ' Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)
SWITCHES = ("thinking", "reasoning", "reasoning_effort", "enable_thinking")


def effort(word):
    return {"reasoning_effort": word}


class LessonTest(ProxyTest):
    def make_deepseek(self):
        return FakeDeepSeek(rules=lambda raw: None)

    def start(self, limits=None, **settings):
        self.deepseek.requests.clear()
        return super().start(limits, **{"added": everyone(self.deepseek.url), "access_token": (KEY,)} | settings)

    def switches(self):
        return [{name: one[name] for name in SWITCHES if name in one} for one in self.deepseek.requests]


class Thinking(LessonTest):
    def test_a_refused_switch_or_effort_becomes_the_nearest_and_the_next_request_is_not_refused(self):
        enabled = {"thinking": {"type": "enabled"}}
        for name, (model, refused, nearest, told) in {
            "OpenRouter cannot stop": (
                "openrouter/qwen/qwen3.8-max:nothink",
                refuse(400, MANDATORY),
                {"reasoning": {"effort": "low"}},
                "cannot stop thinking",
            ),
            "Z.ai cannot stop, in Chinese": (
                "glm/glm-5.2:nothink",
                refuse(400, "该模型始终思考，不支持关闭思考；请使用 low、high 或 max。", code="1210"),
                {"thinking": {"type": "enabled", "clear_thinking": False}} | effort("high"),
                "cannot stop thinking",
            ),
            "DashScope cannot stop": (
                "dashscope/qwen4-max:nothink",
                refuse(
                    400,
                    "<400> InternalError.Algo.InvalidParameter: The value of the enable_thinking parameter is"
                    " restricted to True.",
                ),
                {"enable_thinking": True} | effort("low"),
                "cannot stop thinking",
            ),
            "a host without the only switch for off": (
                "opencode/glm-5.2:nothink",
                refuse(400, UNKNOWN_FIELD),
                effort("high"),
                "cannot stop thinking",
            ),
            "two efforts are equally near": (
                "vllm/local-model",
                refuse(400, QWENS_TEMPLATE),
                effort("medium"),
                "refuses the effort high, so it gets medium",
            ),
            "a template's refusal as a server error": (
                "llamacpp/local-model",
                refuse(500, f"Jinja Exception: {QWENS_TEMPLATE}"),
                effort("medium"),
                "so it gets medium",
            ),
            "the effort is only quoted": (
                "openrouter/openai/gpt-5.1:max",
                refuse(
                    400,
                    "Unsupported value: 'xhigh' is not supported with the 'gpt-5.1' model. Supported values are:"
                    " 'none', 'low', 'medium', and 'high'.",
                ),
                {"reasoning": {"effort": "high"}},
                "so it gets high",
            ),
            "no other effort is named": (
                "sglang/house-model",
                refuse(400, "cannot specify both 'thinking' and 'reasoning_effort'"),
                enabled,
                "so it gets its own default",
            ),
            "a model that cannot think": (
                "ollama/llama4",
                refuse(400, '"llama4" does not support thinking'),
                {},
                "so it gets its own default",
            ),
            "an unknown switch": (
                "volcengine/deepseek-v4-pro",
                refuse(400, UNKNOWN_FIELD),
                effort("high"),
                "refuses the switch `thinking`",
            ),
            "another word for on": (
                "minimax/DeepSeek-Flash",
                refuse(400, 'invalid params, invalid thinking.type: "enabled" (allowed: adaptive, disabled) (2013)'),
                effort("high"),
                "refuses the switch `thinking`",
            ),
        }.items():
            with self.subTest(name):
                self.start()
                self.deepseek.will(refused)
                answers = [self.chat(user(text), model=model, headers=CURSOR) for text in ("One.", "Two.")]
                self.assertEqual(self.switches()[1:], [nearest, nearest])
                for answer in answers:
                    self.assertEqual((answer.error, answer.text.count(told)), (None, 1))

    def test_it_is_said_once_a_round_and_the_model_never_reads_it(self):
        item, model = call(), "vllm/local-model"
        self.deepseek.will(refuse(400, QWENS_TEMPLATE))
        turn = self.say(Say("R1", calls=[item]), user(), model=model, headers=CURSOR).turn
        self.assertNotIn("refuses", self.chat(user(), turn, result(item), model=model, headers=CURSOR).text)
        self.assertEqual(self.deepseek.messages[1], assistant("", item, reasoning="R1"))
        self.assertLogged("refuses the effort high")

    def test_a_lesson_covers_the_models_other_efforts_and_no_other_model(self):
        self.start().chat(model="vllm/other")
        self.deepseek.will(refuse(400, QWENS_TEMPLATE))
        for model in ("local-model", "local-model:max", "local-model:low", "local-model:nothink", "other"):
            self.chat(model=f"vllm/{model}")
        words = ("medium", "xhigh", "low", "none", "high")
        self.assertEqual(self.switches()[2:], [effort(word) for word in words])

    def test_if_the_nearest_is_refused_too_no_effort_is_sent_and_then_the_refusal_stands(self):
        self.deepseek.otherwise = refuse(400, QWENS_TEMPLATE)
        self.assertRefused(self.chat(model="vllm/local-model"), 400, "Unexpected reasoning effort")
        self.deepseek.otherwise = Say("Hm.", "Done.")
        self.chat(model="vllm/local-model")
        self.assertEqual(self.switches(), [effort("high"), effort("medium"), {}, effort("high")])

    def test_thinking_stays_off_while_another_switch_can_say_so(self):
        words = (
            "[{'type': 'literal_error', 'loc': ('body', 'reasoning_effort'), 'msg': \"Input should be 'low', 'medium'"
            " or 'high'\", 'input': 'none', 'ctx': {'expected': \"'low', 'medium' or 'high'\"}}]"
        )
        self.deepseek.will(refuse(400, words))
        sent = self.sent(model="vllm/mine:nothink")
        self.assertEqual(("reasoning_effort" in sent, sent["chat_template_kwargs"]["thinking"]), (False, False))
        self.assertEqual(self.sent(model="vllm/mine")["reasoning_effort"], "high")

    def test_a_model_that_must_think_is_not_paid_again_to_answer_without_thinking(self):
        self.deepseek.will(refuse(400, MANDATORY))
        self.sent(model="openrouter/qwen/qwen3.8-max:nothink")
        answer = self.say(Say("Hm.", "", finish="length"), user(), model="openrouter/qwen/qwen3.8-max", max_tokens=50)
        self.assertEqual((answer.finish, len(self.deepseek.requests)), ("length", 3))

    def test_a_model_that_must_think_gets_the_turns_and_the_choice_that_thinking_needs(self):
        self.deepseek.will(refuse(400, "invalid thinking: only type=enabled is allowed for this model"))
        self.deepseek.otherwise = Say(calls=[call()])
        sent = self.sent(user(), assistant("Hello."), user(), model="kimi/kimi-k2.6", tool_choice="required")
        self.assertEqual((sent["tool_choice"], sent["messages"][1]["reasoning_content"]), ("auto", ""))

    def test_a_refusal_of_anything_but_our_own_switch_stands(self):
        for name, (model, refused, settings) in {
            "the switch keeps reasoning": ("glm/glm-4.7", refuse(400, UNKNOWN_FIELD), {}),
            "the effort is the user's": (
                "deepseek-v4-pro:low",
                refuse(400, QWENS_TEMPLATE),
                {"extra_body": effort("high")},
            ),
            "repairs are off": ("vllm/local-model", refuse(400, QWENS_TEMPLATE), {"repair_replies": False}),
            "it is about the choice": (
                "kimi/kimi-k2.6:nothink",
                refuse(400, "tool_choice 'required' is incompatible with thinking enabled"),
                {},
            ),
            "it is about the name": (
                "kimi/kimi-k2.6:nothink",
                refuse(404, "Not found the model kimi-k2-thinking or Permission denied"),
                {},
            ),
            "it is about something else": (
                "deepseek-v4-pro:nothink",
                refuse(400, "Invalid n value (currently only n = 1 is supported)"),
                {},
            ),
            "it is not a bad request": ("deepseek-v4-pro:nothink", refuse(403, MANDATORY), {}),
        }.items():
            with self.subTest(name):
                self.start(**settings)
                self.deepseek.will(refused)
                self.assertIsNotNone(self.chat(model=model).error)
                self.assertEqual(len(self.deepseek.requests), 1)


class SignedReasoning(LessonTest):
    def step(self, history, reasoning):
        reply = Thinks(reasoning, calls=[call_by("Claude")], family="Claude")
        self.answer = self.say(reply, *history, model=CLAUDE, headers=CURSOR)
        return [*history, self.answer.turn, result(self.answer.calls[0])]

    def signed(self):
        turns = (turn for turn in self.deepseek.messages if turn["role"] == "assistant")
        return [turn.get("reasoning_details", [{}])[0].get("text") for turn in turns]

    def refuse_it(self, words=BOUND):
        self.deepseek.will(refuse(400, "Provider returned error", metadata={"raw": words}))

    def test_what_was_refused_is_left_out_of_that_chat_alone_and_later_steps_keep_theirs(self):
        other = self.step([system(), user("Other.")], "Other")
        history = self.step([system(), user()], "R1")
        self.refuse_it()
        history = self.step([system("Plan."), *history[1:], user("More.")], "R2")
        self.assertIn("refuses its signed reasoning", self.answer.text)
        self.start()
        history = self.step(history, "R3")
        self.assertEqual((self.signed(), len(self.deepseek.requests)), ([None, "R2"], 1))
        self.step(other, "Again")
        self.assertEqual(self.deepseek.messages[2]["reasoning_details"], details_by("Claude", "Other")[1])
        self.refuse_it()
        self.step(self.step([system(), *history[1:], user("Back.")], "R4"), "R5")
        self.assertEqual(self.signed(), [None, None, None, "R4"])

    def test_each_makers_words_for_it_are_known(self):
        for words in (
            "Corrupted thought signature.",
            "The encrypted content for item rs_1 could not be verified.",
            "messages.1.content.0: `thinking` or `redacted_thinking` blocks in the latest assistant message cannot be"
            " modified. These blocks must remain as they were in the original response.",
        ):
            history = self.step([user(words)], "R1")
            self.refuse_it(words)
            self.step(history, "R2")
            self.assertEqual(self.signed(), [None])

    def test_another_refusal_costs_no_reasoning_and_one_without_any_is_not_repeated(self):
        history = self.step([user()], "R1")
        for chat, words in ((history, "Too much media: 0 document pages + 102 images > 100"), ([user()], BOUND)):
            self.start()
            self.refuse_it(words)
            self.assertRefused(self.chat(*chat, model=CLAUDE), 400, words)
            self.assertEqual(len(self.deepseek.requests), 1)


class CutArguments(LessonTest):
    WORDS = "invalid params, invalid function arguments json string, tool_call_id: call_1 (2013)"
    CUT, WHOLE = '{"path": "not', r'{"input":"{\"path\": \"not"}'

    def history(self, arguments=CUT):
        item = call(arguments=arguments)
        return [user(), assistant("", item, reasoning_content="R1"), result(item), user("Go on.")]

    def arguments(self):
        return [one["messages"][1]["tool_calls"][0]["function"]["arguments"] for one in self.deepseek.requests]

    def test_a_host_that_refuses_them_gets_json_from_then_on_in_that_chat(self):
        history = self.history()
        self.deepseek.will(refuse(400, self.WORDS))
        turn = self.say(Say("R2", "Done."), *history).turn
        self.sent(*history, turn, user("More."))
        self.sent(*self.history())
        self.assertEqual(self.arguments(), [self.CUT, self.WHOLE, self.WHOLE, self.CUT])

    def test_the_refusal_stands_where_the_arguments_cannot_be_its_cause(self):
        for model, arguments, words, sent in (
            ("minimax/MiniMax-M3", self.CUT, self.WORDS, [self.WHOLE]),
            ("deepseek-v4-pro", self.CUT, self.WORDS, [self.CUT, self.WHOLE]),
            ("deepseek-v4-pro", "{}", self.WORDS, ["{}"]),
            ("deepseek-v4-pro", self.CUT, "Content Exists Risk", [self.CUT]),
        ):
            self.start()
            self.deepseek.otherwise = refuse(400, words)
            self.assertRefused(self.chat(*self.history(arguments), model=model), 400, words)
            self.assertEqual(self.arguments(), sent)


class Room(LessonTest):
    AT_LEAST = FULL_CONTEXTS["vLLM, which stops counting"][0]

    def limits(self):
        return [request.get("max_tokens") for request in self.deepseek.requests]

    def window(self, model):
        return next(
            row.get("context_length") for row in self.client.get("/v1/models").json["data"] if row["id"] == model
        )

    def test_ark_gets_a_lower_limit_than_the_one_that_we_have_added(self):
        self.deepseek.will(refuse(400, ARKS_LIMIT, code="InvalidParameter"))
        self.sent(model="volcengine/doubao-seed-2-1-pro")
        self.assertEqual(self.limits(), [65_536, 32_768])

    def test_vllm_is_left_to_choose_the_limit_only_if_that_was_much_of_its_context(self):
        for words, limit, expected in (
            (self.AT_LEAST, 8192, [8192, None]),
            (self.AT_LEAST, 8191, [8191]),
            (FULL_CONTEXTS["vLLM 0.19"][0], 16_000, [16_000, 12_768]),
            (FULL_CONTEXTS["DashScope"][0], 65_536, [65_536]),
        ):
            self.start()
            self.deepseek.will(refuse(400, words))
            self.chat(model="vllm/mine", max_tokens=limit)
            self.assertEqual(self.limits(), expected)

    def test_a_refusal_teaches_the_window_whether_or_not_it_can_be_mended(self):
        model = "openrouter/deepseek/deepseek-v4-pro"
        for name, window, status in (("OpenRouter", 32_768, 200), ("Poolside", 131_040, 400), ("Z.ai", 1_048_576, 400)):
            self.start()
            self.deepseek.will(refuse(400, FULL_CONTEXTS[name][0]))
            self.assertEqual(self.chat(model=model, max_tokens=26_214).status, status)
            self.assertEqual(self.window(model), window)

    def test_length_before_any_output_is_a_full_context(self):
        for stream, used in ((True, 0), (False, 1)):
            self.deepseek.will(Say("", "", finish="length", usage={"prompt_tokens": 4096, "completion_tokens": used}))
            answer = self.chat(model="mimo/mimo-v2.6-pro", stream=stream)
            self.assertRefused(answer, 400, "/summarize")
            self.assertEqual(answer.error["code"], "context_length_exceeded")

    def test_but_not_if_max_tokens_or_hidden_thinking_explains_it(self):
        for used, fields in ((0, {"max_tokens": 10}), (65_536, {})):
            reply = Say("", "", finish="length", usage={"prompt_tokens": 9, "completion_tokens": used})
            self.assertEqual(self.say(reply, user(), model=CLAUDE, tools=[tool()], **fields).finish, "length")
