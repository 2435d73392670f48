"""The tools in the forms and under the names that a model accepts, and the choice among them that it can obey."""

import hashlib
import re
from collections.abc import Container, Iterator, Mapping

from ...chat import Call, Delta, Message, Note, Tool
from ...clients import custom_tools
from ...errors import UpstreamError
from ...models.families import Family
from ...models.plan import Plan, Toolset
from ...outcome import Outcome
from ...system.jsontext import JsonObject, as_text, utf8
from .schemas import can_be_strict, gemini_flavoured, moonshot_flavoured, valid_parameters

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_FLAVOURS = {"moonshot": moonshot_flavoured, "gemini": gemini_flavoured}


def with_tools(plan: Plan, note: Note) -> Plan:
    request = plan.request
    taken = {tool.name for tool in request.tools}
    names = {tool.name: legal_name(tool.name, taken) for tool in request.tools}
    # The store and the plan's messages keep those names, so that a turn is found whichever model made it.
    sent_names = {tool.name: legal_name(tool.name, taken, bool(plan.family.schemas)) for tool in request.tools}
    custom = frozenset(names[tool.name] for tool in request.tools if tool.is_custom)
    choice, allowed = _possible_choice(plan, note)
    functions = {tool.name: _function(tool, sent_names[tool.name], plan.family) for tool in request.tools}
    if not plan.family.takes_json_schema and any(tool.strict for tool in request.tools):
        # DeepSeek refuses `strict` in JSON mode, and on only some of the tools. So one tool decides for all.
        schemas = (function.get("parameters", {}) for function in functions.values())
        is_on_all = all(tool.strict for tool in request.tools)
        if is_on_all and not request.response_format and all(map(can_be_strict, schemas)):
            functions = {name: function | {"strict": True} for name, function in functions.items()}
        else:
            note("left out `strict`, which is sent only on all tools, for simple schemas, outside JSON mode")
    definitions = [{"type": "function", "function": functions[name]} for name in functions if name in allowed]
    own = plan.route.provider.hosted_tools
    definitions += [tool for tool in request.server_tools if tool.get("type") in own]
    if left_out := [as_text(tool.get("type"))[:64] for tool in request.server_tools if tool.get("type") not in own]:
        note(f"left out tools that only their maker can run: {', '.join(left_out[:10])}")
    named = choice == "named" and {"type": "function", "function": {"name": sent_names[request.forced_tool]}}
    offered = () if choice == "none" else [request.forced_tool] if request.forced_tool else allowed
    tools = Toolset(
        tuple(definitions),
        (named or choice) if definitions else None,
        frozenset(names[name] for name in offered),
        {upstream: name for name, upstream in names.items()},
        custom,
        {names[name]: sent for name, sent in sent_names.items() if sent != names[name]},
    )
    messages = tuple([_as_made(message, names, custom) if message.calls else message for message in plan.messages])
    return plan._replace(messages=messages, tools=tools)


def _possible_choice(plan: Plan, note: Note) -> tuple[str | None, frozenset[str]]:
    """The choice, and the tools to offer. A model that refuses a choice gets only what that allows."""
    request, family = plan.request, plan.family
    choice = request.tool_choice
    if choice is None or choice in family.tool_choices or (family.obeys_without_thinking and not plan.thinking.enabled):
        return choice, request.allowed_tools
    if choice == "none":
        return None, frozenset()
    allowed = frozenset([request.forced_tool]) if request.forced_tool else request.allowed_tools
    if "required" in family.tool_choices:
        return "required", allowed
    note(f"{plan.label} cannot be forced to call a tool, so it is only offered one")
    return "auto", allowed


def under_usual_names(deltas: Iterator[Delta], plan: Plan, outcome: Outcome) -> Iterator[Delta]:
    """Takes back the names that only this family needs."""
    usual = {sent: name for name, sent in plan.tools.renamed.items()}

    def renamed(delta: Delta) -> Delta:
        return delta._replace(calls=tuple(one._replace(name=usual.get(one.name, one.name)) for one in delta.calls))

    return map(renamed, deltas) if usual else deltas


def only_first_call(deltas: Iterator[Delta], plan: Plan, outcome: Outcome) -> Iterator[Delta]:
    """Several providers ignore `parallel_tool_calls: false`. The model makes the other calls again if it needs them."""

    def without_later_calls(delta: Delta) -> Delta:
        first = tuple(piece for piece in delta.calls if piece.position == 0)
        if first != delta.calls:
            outcome.note("passed on only the first call, because the client has set `parallel_tool_calls: false`")
        return delta._replace(calls=first)

    return map(without_later_calls, deltas) if plan.parameters.get("parallel_tool_calls") is False else deltas


def require_call(deltas: Iterator[Delta], plan: Plan, outcome: Outcome) -> Iterator[Delta]:
    """A client that has demanded a call would take an answer without one for a whole one."""

    def checked(delta: Delta) -> Delta:
        if delta.finish == "stop":
            message = f"{plan.label} made no tool call, although `tool_choice` demands one. Ask for the call in the"
            message += " prompt too, use `auto`, or choose a model that can be forced."
            raise UpstreamError(message, transient=False, usage=delta.usage)
        return delta

    return map(checked, deltas) if plan.request.tool_choice in ("required", "named") else deltas


def legal_name(name: str, taken: Container[str] = (), needs_letter: bool = False) -> str:
    """The name depends on no other tool, so it stays the same when a mode switch changes the list."""
    prefix = "t" if needs_letter and not re.match("[a-zA-Z]", name) else ""  # Kimi and Gemini refuse `21st_magic`.
    if _LEGAL_NAME.fullmatch(name) and not prefix:
        return name
    legal = f"{re.sub(r'[^a-zA-Z0-9_-]', '_', prefix + name)[:55]}_{hashlib.sha256(utf8(name)).hexdigest()[:8]}"
    while legal in taken:
        legal += "_"
    return legal


def _function(tool: Tool, name: str, family: Family) -> JsonObject:
    function: JsonObject = {"name": name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.schema is not None:
        schema = valid_parameters(tool.schema)
        function["parameters"] = _FLAVOURS[family.schemas](schema) if family.schemas else schema
    return function | {"strict": True} if tool.strict and family.takes_json_schema else function


def _as_made(turn: Message, names: Mapping[str, str], custom: frozenset[str]) -> Message:
    """A past turn with its calls as the model made them, before we rewrote them for the client."""
    calls = []
    for id, name, arguments in turn.calls:
        name = names.get(name) or legal_name(name)
        is_bare = name in custom and not custom_tools.is_wrapped(arguments)
        calls.append(Call(id, name, custom_tools.wrap(arguments) if is_bare else arguments))
    return turn if tuple(calls) == turn.calls else turn._replace(calls=tuple(calls))
