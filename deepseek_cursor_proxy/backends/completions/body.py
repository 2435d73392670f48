"""The body that the provider gets. The same chat always gives the same one, so that the context cache keeps hitting."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ...chat import Call, Image, Message, Thinking
from ...clients import custom_tools
from ...models.families import EFFORT
from ...models.plan import Plan
from ...outcome import Outcome
from ...reasoning.fingerprints import without_random_part
from ...system.jsontext import JsonObject, merged, parse, parse_object, utf8
from .tools import with_tools

# The marks of a chat in which the provider has refused the signed reasoning so far, or a past call's cut arguments.
UNSIGNED, WHOLE_CALLS = "unsigned", "whole-calls"
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")  # Providers' words for an effort.

_SIGNED_FORMATS = (None, "anthropic-claude-v1", "google-gemini-v1")  # A text of these is refused without its signature.
_IMAGE_FOLLOWS = "[The image is in the next message.]"


def body_of(plan: Plan) -> JsonObject:
    request, provider, family = plan.request, plan.route.provider, plan.family
    body: JsonObject = {"model": plan.model, **plan.parameters, "stream": request.stream}
    if not provider.takes_any_field:
        body.pop("enable_thinking", None)  # We have read it, and some providers refuse a field that they do not know.
    body = merged(body, thinking_fields(plan))
    if request.kind in ("chat", "subagent"):  # To write Claude's cache costs extra, so it pays only if a step follows.
        body = provider.opt_ins.get(family.name, {}) | body
    if request.stream and plan.tools.definitions:
        body = provider.for_streamed_calls | body
    max_tokens, has_schemas = plan.parameters.get("max_tokens") or provider.max_tokens, family.takes_json_schema
    response_format = request.response_format and (request.response_format if has_schemas else {"type": "json_object"})
    optional = {
        "max_tokens": min(max_tokens, plan.lesson.max_tokens or max_tokens),
        "stream_options": request.stream and {"include_usage": True},  # Other providers send usage only if asked.
        "response_format": not plan.messages[-1].is_prefix and response_format,
        "tool_choice": plan.tools.choice,
        "tools": list(plan.tools.definitions),
    }
    body.update((name, value) for name, value in optional.items() if value)
    items = [item for message in _arranged_messages(plan) if (item := _message_json(message, plan))]
    return merged(body, plan.route.extra_body) | {"messages": items}


def maker_of_details(plan: Plan) -> str:
    """Signed or encrypted reasoning returns only to the provider and the family that made it."""
    return f"{plan.family.name} at {plan.route.url.removesuffix('/v1')}"


def _arranged_messages(plan: Plan) -> Iterable[Message]:
    family, instruction = plan.family, plan.request.format_instruction()
    messages = _without_refused_details(plan) if UNSIGNED in plan.marks else plan.messages
    needs_one = family.has_one_system_message and family.maker != plan.route.provider.name  # Its own API takes more.
    if instruction or needs_one:
        messages = _with_system_prompt(messages, instruction, needs_one)
    return messages if family.sees_in_results else _with_images_after_results(messages)


def _without_refused_details(plan: Plan) -> tuple[Message, ...]:
    """The reply that followed the refusal has the mark. Its signature is good again, and so are all later ones."""
    memos = [*(message.memo for message in plan.messages), plan.memo]
    first_good = max(at for at, memo in enumerate(memos) if f"{UNSIGNED} {plan.label}" in memo.marks)
    refused = (message.with_less_reasoning(message.reasoning) for message in plan.messages[:first_good])
    return (*refused, *plan.messages[first_good:])


def _with_system_prompt(messages: tuple[Message, ...], instruction: str, needs_one: bool) -> tuple[Message, ...]:
    """Some templates refuse or drop any system message but the first. So our instruction never gets one of its own."""
    end = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    start = 0 if needs_one else max(end - 1, 0)
    joined = [*messages[start:end], *([Message("system", instruction)] if instruction else ())]
    rest = [one._replace(role="user") if needs_one and one.role == "system" else one for one in messages[end:]]
    if len(joined) > 1:
        parts = tuple(part for one in joined for part in one.parts or [one.text])
        text = "\n\n".join(one.text for one in joined)
        joined = [joined[0]._replace(text=text, parts=parts if any(one.parts for one in joined) else ())]
    return (*messages[:start], *joined, *rest)


def _message_json(message: Message, plan: Plan) -> JsonObject | None:
    content = [_part_json(part) for part in message.parts] if message.parts else message.text
    if message.role == "tool":
        return {"role": "tool", "content": content, "tool_call_id": _call_id(message.call_id, plan)}
    is_unknown_role = message.role == "latest_reminder" and not plan.family.has_reminders
    item: JsonObject = {"role": "user" if is_unknown_role else message.role, "content": content}
    if message.name:
        item["name"] = message.name
    if message.role != "assistant":
        return item
    provider, family = plan.route.provider, plan.family
    if family.refuses_empty_text and not message.text.strip() and not message.is_prefix:
        if not message.calls:
            return None  # Stop came before the answer began, so the turn says nothing.
        del item["content"]
    if message.reasoning is not None and family.reads_text_reasoning:
        item[provider.reasoning_field] = message.reasoning or plan.lesson.empty_reasoning
    if family.has_details and (details := _own_details(message, plan)):
        item["reasoning_details"] = details
    if message.calls:
        needs_json = provider.needs_json_arguments or WHOLE_CALLS in plan.marks
        calls = map(with_json_arguments, message.calls) if needs_json else message.calls
        item["tool_calls"] = [
            Call(_call_id(id, plan), plan.tools.renamed.get(name, name), arguments).as_json()
            for id, name, arguments in calls
        ]
    if message.server_tool_calls and provider.hosted_tools:
        item["server_tool_calls"] = message.server_tool_calls
    if message.is_prefix:
        item["prefix"] = True
    return item


def _own_details(turn: Message, plan: Plan) -> list[JsonObject]:
    details = parse(turn.memo.details) if turn.memo.details and turn.memo.maker == maker_of_details(plan) else []
    # The signature comes last, so Stop can leave a text without one.
    return [
        item
        for item in details
        if item.get("type") != "reasoning.text" or item.get("signature") or item.get("format") not in _SIGNED_FORMATS
    ]


def _call_id(id: str, plan: Plan) -> str:
    if plan.family.counts_ids:
        return without_random_part(id)
    if not plan.family.checks_ids or re.fullmatch(rf"[A-Za-z0-9_-]{{1,64}}|{plan.family.call_ids}", id):
        return id
    return f"call_{hashlib.sha256(utf8(id)).hexdigest()[:24]}"


def _with_images_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Few providers take an image in a tool's result, and all want a turn's results together."""
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        images: list[Image] = []
        for message in run:
            if is_result and message.parts:
                images += message.images
                message = message._replace(text=f"{message.text}\n\n{_IMAGE_FOLLOWS}".lstrip(), parts=())
            yield message
        if images:
            yield Message("user", parts=("[The images of the results above:]", *images))


def with_json_arguments(call: Call) -> Call:
    if parse_object(call.arguments):
        return call
    is_empty = "".join(call.arguments.split()) in ("", "{}")
    return call._replace(arguments="{}" if is_empty else custom_tools.wrap(call.arguments))


def _part_json(part: str | Image) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.file_id:
        return {"type": "file", "file_id": part.file_id}
    detail = {"detail": part.detail} if part.detail in ("low", "high", "auto") else {}
    return {"type": "image_url", "image_url": {"url": part.url, **detail}}


def think_as_learned(plan: Plan, outcome: Outcome) -> Plan:
    """Give a model the nearest thinking that it has not refused. That may cost more, so the user is told."""
    lesson, changes = plan.lesson, []
    if lesson.always_thinks and not plan.thinking.enabled:
        changes.append("cannot stop thinking, so it thinks as little as it can")
        plan = plan._replace(thinking=Thinking(True, "low")).with_reasoning_on_each_turn()
        plan = with_tools(plan, outcome.note)  # A model that thinks may refuse the choice of tools.
    if lesson.efforts is not None and _usual_effort(plan) != effort_of(plan):
        changes.append(f"refuses the effort {_usual_effort(plan)}, so it gets {effort_of(plan) or 'its own default'}")
    for name, enabled in sorted(lesson.refused_fields):
        if enabled == plan.thinking.enabled:
            changes.append(f"refuses the switch `{name}`, so that is left out")
    for change in changes:
        outcome.note(f"{plan.label} {change}")
        if outcome.attempts or plan.messages[-1].role == "user":  # Once a round is enough.
            outcome.tell(f"{plan.label} {change}.")
    return plan


def thinking_fields(plan: Plan) -> JsonObject:
    """The fields that switch thinking on with its effort, or off."""
    provider, family, enabled = plan.route.provider, plan.family, plan.thinking.effort is not None
    is_relayed = provider.relays is not None and re.match(provider.relays, family.name)
    switches = family if is_relayed else provider
    fields = switches.thinking_on if enabled else switches.thinking_off or {}
    template = family.template_on if enabled else family.template_off
    if provider.has_templates and template:
        fields = merged(fields, {"chat_template_kwargs": template})
    fields = {name: value for name, value in fields.items() if (name, enabled) not in plan.lesson.refused_fields}
    return _filled(fields, effort_of(plan))


def effort_of(plan: Plan) -> str:
    """The word that the provider gets, or "" for none. Of two that are equally near, the lower one costs less."""
    usual, taken = _usual_effort(plan), plan.lesson.efforts
    if taken is None or not usual:
        return usual
    return min(taken, key=lambda word: abs(LEVELS.index(word) - LEVELS.index(usual)), default="")


def _usual_effort(plan: Plan) -> str:
    own = plan.route.provider.efforts
    scales = (words for pattern, words in own.items() if re.search(pattern, plan.model, re.IGNORECASE))
    words = plan.family.efforts and next(scales, plan.family.efforts)
    return words[("low", "high", "max").index(plan.thinking.effort)] if words and plan.thinking.effort else ""


def _filled(fields: JsonObject, effort: str) -> JsonObject:
    """A `reasoning` that held only the effort says `enabled` if there is none."""
    filled: JsonObject = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            filled[name] = _filled(value, effort) or ({"enabled": True} if name == "reasoning" else {})
        elif value is not EFFORT:
            filled[name] = value
        elif effort:
            filled[name] = effort
    return filled
