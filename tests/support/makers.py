"""A fake for each family. It refuses only what a recording, its maker's documents or its maker's code show."""

import json
import re
import secrets
from dataclasses import dataclass

from .deepseek import PASS_BACK, Say, call, event, simple_rules


def kimi(request):
    model, choice, switch = request["model"], request.get("tool_choice", "auto"), request.get("thinking", {})
    thinks = switch.get("type") != "disabled"
    if request.get("temperature", 1) != 1:
        return "invalid temperature: only 1 is allowed for this model"
    if "k2.7" in model and not thinks:
        return "invalid thinking: only type=enabled is allowed for this model"
    if "k2" in model and thinks and choice == "required":
        return "tool_choice 'required' is incompatible with thinking enabled"
    for index, turn in enumerate(request["messages"]):
        if turn["role"] == "assistant" and turn.get("tool_calls") and turn.get("content") == "":
            return "text content is empty"
        if turn["role"] == "assistant" and switch.get("keep") == "all" and "reasoning_content" not in turn:
            return f"assistant message at index {index} is missing reasoning_content"
    if re.search(r'"\$ref": "(?!#/\$defs/|#")', json.dumps(request.get("tools"))):
        return "tools.function.parameters is not a valid moonshot flavored json schema"
    return None


def mimo(request):
    turns = [turn for turn in request["messages"] if turn.get("tool_calls")]
    thinks = request.get("thinking", {}).get("type") != "disabled"
    return PASS_BACK if thinks and not all("reasoning_content" in turn for turn in turns) else None


def qwen(request):
    if request.get("enable_thinking") and request.get("tool_choice", "auto") not in ("auto", "none"):
        return "The tool_choice parameter does not support being set to required or object in thinking mode"
    return None


def rules(raw):
    request = json.loads(raw)
    if request["model"].startswith("deepseek"):
        return simple_rules(raw)
    return next((rule(request) for rule in (kimi, mimo, qwen) if request["model"].startswith(rule.__name__)), None)


def call_by(family, number=0):
    """A call with an id in this family's form."""
    tail = secrets.token_hex(9)
    ids = {
        "Kimi": f"read_{number}",
        "Claude": f"toolu_01Ab{tail}cd",
        "GPT": f"call_aB{tail}cD12",
        "Gemini": f"tool_read_aB{tail}",
    }
    return call(id=ids.get(family, None if family in ("DeepSeek", "unknown") else f"call_{secrets.token_hex(12)}"))


def details_by(family, reasoning):
    """The pieces of `reasoning_details` that carry this reasoning, and the items that they make together."""
    start, rest = reasoning[:2], reasoning[2:]
    if family == "GPT":
        summary = {"type": "reasoning.summary", "format": "openai-responses-v1", "index": 0}
        sealed = {
            "type": "reasoning.encrypted",
            "format": "openai-responses-v1",
            "id": "rs_1",
            "data": f"sealed {reasoning}",
        }
        return [summary | {"summary": start}, summary | {"summary": rest}, sealed], [
            summary | {"summary": reasoning},
            sealed,
        ]
    formats = {"Claude": "anthropic-claude-v1", "Gemini": "google-gemini-v1", "MiniMax": "MiniMax-response-v1"}
    if family not in formats:
        return [], []
    text = {"type": "reasoning.text", "format": formats[family], "index": 0}
    signed = {} if family == "MiniMax" else {"signature": f"signed {reasoning}"}
    return [text | {"text": start}, text | {"text": rest}, *([text | signed] if signed else [])], [
        text | signed | {"text": reasoning}
    ]


@dataclass
class Thinks(Say):
    """A reply whose reasoning comes as this family sends it."""

    family: str = ""

    def whole(self):
        whole = super().whole()
        whole["choices"][0]["message"]["reasoning_details"] = details_by(self.family, self.reasoning)[1]
        return whole

    def events(self):
        pieces = details_by(self.family, self.reasoning)[0]
        field = "reasoning_content" if self.family == "MiniMax" else "reasoning"
        thoughts = [event({field: one.get("text") or one.get("summary"), "reasoning_details": [one]}) for one in pieces]
        return [*thoughts, *Say(None, self.text, self.calls, usage=self.usage).events()] if pieces else super().events()
