"""A fake for each family. It refuses only what a recording, its maker's documents or its maker's code show."""

import json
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
    for tool in request.get("tools", ()):
        if problem := walle(tool["function"].get("parameters", {"type": "object"})):
            return problem
    return None


def walle(schema):
    """What Kimi says to a tool's schema.

    These are the rules of github.com/MoonshotAI/walle in spring 2026, at the level `lite`, without its limits on size
    and recursion. Later versions refuse less.
    """
    if schema.get("type") != "object":
        return 'tools.function.parameters.type is required and must be "object"'
    parts = [("root", schema), *((f"$defs.{name}", part) for name, part in schema.get("$defs", {}).items())]
    for path, part in parts:
        if problem := next(_problems_with(part, schema), None):
            details = f"<At path '{path}': {problem}>"
            return f"tools.function.parameters is not a valid moonshot flavored json schema, details: {details}"
        inner = [(f"properties.{name}", one) for name, one in part.get("properties", {}).items()]
        inner += [(f"anyOf.{number}", one) for number, one in enumerate(part.get("anyOf", ()))]
        inner += [(key, part[key]) for key in ("items", "additionalProperties") if isinstance(part.get(key), dict)]
        parts += [(f"{path}.{step}".removeprefix("root."), one) for step, one in inner]
    return None


TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


def _problems_with(part, root):
    if not isinstance(part, dict):
        yield "schema must be an object"
    kinds = [part["type"]] if isinstance(part.get("type"), str) else part.get("type", [])
    own = part.keys() - {"description", "title", "anyOf", "$ref"}
    if kinds and "anyOf" in part:
        yield "when using anyOf, type should be defined in anyOf items instead of the parent schema"
    if kinds and "$ref" in part:
        yield "when using $ref, type should be defined in the referenced schema instead of the parent schema"
    if len(kinds) > 1 and "enum" not in part:
        yield from (f"keyword {key} is not allowed in combination with multiple types" for key in own - {"type"})
    if not isinstance(part.get("items", {}), dict):
        yield "items must be an object"
    for name in part.get("required", ()):
        if name not in part.get("properties", ()):
            yield f"required property '{name}' is not defined in properties"
    for option in part.get("anyOf", ()):
        if isinstance(option, dict) and own & option.keys():
            yield f"conflicting keywords found in anyOf with parent: {', '.join(own & option.keys())}"
    if any(isinstance(part.get(key), dict) and "$ref" in part[key] for key in ("propertyNames", "contains", "not")):
        yield "$ref is not allowed in this schema."
    if "enum" in part:
        yield from _problems_with_enum(part["enum"], kinds)
    if "$ref" in part:
        yield from _problems_with_reference(part, own, root)


def _problems_with_enum(values, kinds):
    if not values:
        yield "enum array cannot be empty"
    if len(values) > 1000:
        yield "enum array cannot have more than 1000 items"
    if not kinds:
        yield "type is not defined"
    if len(kinds) > 1 and (len(kinds) > 2 or "null" not in kinds or {"object", "array"} & set(kinds)):
        yield (
            "when type is array and enum is specified, currently only 2 types are supported, one must be null, and the"
            " other can be string/integer/number/boolean"
        )
    for value in values:
        if not any(type(value) in TYPES[kind] for kind in kinds):
            yield f"enum value ({value}) does not match any type in [{' '.join(kinds)}]"


def _problems_with_reference(part, own, root):
    reference = part["$ref"]
    if reference != "#" and not reference.startswith("#/$defs/"):
        yield "references must start with #/$defs/"
    target = root if reference == "#" else root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
    if not isinstance(target, dict):
        yield f"invalid $ref path: {reference}"
    if shared := (part.keys() - {"$ref"}) & target.keys():
        yield f"conflicting keywords found after $ref expansion: {', '.join(shared)}"
    for option in target.get("anyOf", ()):
        if isinstance(option, dict) and own & option.keys():
            yield f"conflicting keywords found in anyOf after ref expansion: {', '.join(own & option.keys())}"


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
