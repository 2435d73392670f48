"""What the proxy sends to OpenRouter, held to the types of OpenRouter's own SDK. They know no model's rules."""

import json
import random

from openrouter.components import ChatRequest, ChatStreamChunk
from openrouter.types import UnrecognizedStr
from pydantic import BaseModel, ValidationError

from ..support import messy
from ..support.client import CURSOR, assistant, result, system, tool, user
from ..support.deepseek import FakeDeepSeek, Say, call, raw_stream
from ..support.pictures import image
from .validator import ConformanceTest

CLAUDE, GPT, GEMINI = "anthropic/claude-opus-5.5", "openai/gpt-6.2-sol", "google/gemini-3.8-flash"
MODELS = (
    *(CLAUDE, GPT, GEMINI, "deepseek/deepseek-v4-pro", "deepseek/deepseek-v4.1-flash", "moonshotai/kimi-k3"),
    *("z-ai/glm-5.4", "xiaomi/mimo-v2.6-pro", "minimax/minimax-m3", "qwen/qwen3.8-max"),
)
DETAILS = {
    CLAUDE: {"type": "reasoning.text", "format": "anthropic-claude-v1", "text": "I should look.", "signature": "c2ln"},
    GPT: {"type": "reasoning.encrypted", "format": "openai-responses-v1", "id": "rs_1", "data": "c2VhbGVk"},
    GEMINI: {"type": "reasoning.encrypted", "format": "google-gemini-v1", "id": "tool_1", "data": "c2VhbGVk"},
}


def unknown_parts(sent, parsed, path=""):
    """The SDK drops a field that it does not know, and keeps a word that it does not know under a type of its own."""
    if isinstance(parsed, BaseModel):
        fields = {field.alias or name: name for name, field in type(parsed).model_fields.items()}
        for name, value in sent.items():
            if name in fields:
                yield from unknown_parts(value, parsed.__dict__[fields[name]], f"{path}.{name}")
            else:
                yield f"{path}.{name}"
    elif isinstance(parsed, list):
        for value, item in zip(sent, parsed, strict=True):
            yield from unknown_parts(value, item, f"{path}[]")
    elif isinstance(parsed, UnrecognizedStr):
        yield f"{path}={sent}"


def problem_with(value, kind):
    try:
        unknown = list(unknown_parts(value, kind.model_validate(value, strict=True)))
    except ValidationError as error:
        return str(error)
    return f"The SDK does not know {', '.join(unknown)}." if unknown else None


def obey(handler, request):
    """A call satisfies a forced `tool_choice` too."""
    calls = [call(offered["function"]["name"]) for offered in request.get("tools", ())[:1]]
    Say(text="Here it is.", calls=calls)(handler, request)


class OpenRouter(ConformanceTest):
    def make_deepseek(self):
        return FakeDeepSeek(lambda raw: problem_with(json.loads(raw), ChatRequest))

    def setUp(self):
        super().setUp()
        self.deepseek.otherwise = obey
        # A repair would hide a refusal.
        self.start(provider="openrouter", repair_replies=False, missing_reasoning_strategy="recover")

    def stream(self, *deltas, finish):
        envelope = {"id": "gen-1", "object": "chat.completion.chunk", "created": 1798216456, "model": "any"}
        chunks = [envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append(envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        self.assertEqual([problem_with(chunk, ChatStreamChunk) for chunk in chunks], [None] * len(chunks))
        return raw_stream(*(f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks), b"data: [DONE]\n\n")

    def test_the_types_refuse_the_fields_and_words_of_other_providers(self):
        wrong = (
            {"thinking": {"type": "enabled"}},
            {"reasoning": {"effort": "ultra"}},
            {"max_tokens": "100"},
            {"messages": [assistant("Done.", reasoning_content="Hm.")]},
            {"messages": [assistant("Done.", reasoning_details=[{"type": "reasoning.new"}])]},
        )
        self.assertIsNone(problem_with({"messages": [user()]}, ChatRequest))
        for fields in wrong:
            with self.subTest(fields):
                self.assertIsNotNone(problem_with({"messages": [user()]} | fields, ChatRequest))

    def test_each_family_at_each_effort_fits(self):
        for model in MODELS:
            for suffix in ("", ":low", ":high", ":max", ":nothink"):
                with self.subTest(model + suffix):
                    self.assertIn("reasoning", self.sent(system(), user(), model=model + suffix, headers=CURSOR))

    def test_forced_tools_schemas_and_screenshots_fit(self):
        look, screenshot = call(), [{"type": "text", "text": "The page:"}, image()]
        chat = (user(screenshot), assistant("", look, reasoning_content="Hm."), result(look, screenshot))
        options = (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "function", "function": {"name": "read"}}, "tools": [tool(strict=True)]},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}},
            {"temperature": 0, "top_p": 1, "stop": ["END"], "max_completion_tokens": 9000, "stream": False},
        )
        for model in MODELS:
            for fields in options:
                with self.subTest(model, **fields):
                    self.sent(*chat, model=model, **fields)

    def test_messy_histories_in_all_of_cursors_dialects_fit(self):
        for seed in range(150):
            body = messy.Conversation(random.Random(seed)).body() | {"model": MODELS[seed % len(MODELS)]}
            body.pop("store", None)  # This is the client's own field, which the proxy passes on.
            with self.subTest(seed=seed, model=body["model"]):
                self.assertIsNone(self.client.post(body).error)

    def test_signed_and_encrypted_reasoning_returns_as_it_came(self):
        for model, item in DETAILS.items():
            with self.subTest(model):
                deltas = ({"reasoning_details": [item | {"index": 0}]}, {"tool_calls": [call() | {"index": 0}]})
                answer = self.say(self.stream(*deltas, finish="tool_calls"), user(), model=model)
                request = self.sent(user(), answer.turn, result(answer.calls[0]), model=model)
                self.assertEqual(request["messages"][1]["reasoning_details"], [item | {"index": 0}])

    def test_claude_is_asked_to_cache_in_the_field_that_the_sdk_has_for_it(self):
        request = ChatRequest.model_validate(self.sent(system(), user(), model=CLAUDE))
        self.assertEqual(getattr(request.cache_control, "type", None), "ephemeral")
