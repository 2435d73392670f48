"""The body that the provider gets. The same chat always gives the same one, so that the context cache keeps hitting."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from ...chat import Call, Image, Message
from ...clients import custom_tools
from ...models.families import EFFORT, Family
from ...models.plan import Plan
from ...models.providers import Provider
from ...reasoning.fingerprints import without_random_part
from ...system.jsontext import JsonObject, merged, parse, parse_object, utf8

_SIGNED_FORMATS = (None, "anthropic-claude-v1", "google-gemini-v1")  # A text of these is refused without its signature.
_IMAGE_FOLLOWS = "[The image is in the next message.]"


def body_of(plan: Plan) -> JsonObject:
    request, provider, family = plan.request, plan.route.provider, plan.family
    body: JsonObject = {"model": plan.model, **plan.parameters, "stream": request.stream}
    if not provider.takes_any_field:
        body.pop("enable_thinking", None)  # We have read it, and some providers refuse a field that they do not know.
    body = merged(body, thinking_fields(provider, family, plan.model, plan.thinking.effort))
    max_tokens, has_schemas = plan.parameters.get("max_tokens") or provider.max_tokens, family.schemas == "openai"
    response_format = request.response_format and (request.response_format if has_schemas else {"type": "json_object"})
    optional = {
        "max_tokens": min(max_tokens, plan.lesson.max_tokens or max_tokens),
        "stream_options": request.stream and {"include_usage": True},  # Other providers send usage only if asked.
        "response_format": not plan.messages[-1].is_prefix and response_format,
        "tool_choice": plan.tools.choice,
        "tools": list(plan.tools.definitions),
    }
    body.update((name, value) for name, value in optional.items() if value)
    messages = plan.messages if family.sees_in_results else tuple(_with_images_after_results(plan.messages))
    items = [item for message in messages if (item := _message_json(message, plan))]
    if instruction := request.format_instruction():
        opening = next((index for index, item in enumerate(items) if item["role"] != "system"), len(items))
        items.insert(opening, {"role": "system", "content": instruction})
    return merged(body, plan.route.extra_body) | {"messages": items}


def maker_of_details(plan: Plan) -> str:
    """Signed or encrypted reasoning returns only to the provider and the family that made it."""
    return f"{plan.family.name} at {plan.route.url.removesuffix('/v1')}"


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
        calls = map(_with_json_arguments, message.calls) if provider.needs_json_arguments else message.calls
        item["tool_calls"] = [Call(_call_id(id, plan), name, arguments).as_json() for id, name, arguments in calls]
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


def _with_json_arguments(call: Call) -> Call:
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


def thinking_fields(provider: Provider, family: Family, model: str, effort: str | None) -> JsonObject:
    """The fields that switch thinking on with one of our three efforts, or off if there is none."""
    is_relayed = provider.relays is not None and re.match(provider.relays, family.name)
    switches = family if is_relayed else provider
    if effort is None:
        return switches.thinking_off or {}
    scales = (words for pattern, words in provider.efforts.items() if re.search(pattern, model, re.IGNORECASE))
    words = family.efforts and next(scales, family.efforts)
    fields = _filled(switches.thinking_on, words[("low", "high", "max").index(effort)] if words else "")
    keeps_reasoning = provider.has_templates and family.template_fields
    return merged(fields, {"chat_template_kwargs": family.template_fields}) if keeps_reasoning else fields


def _filled(fields: JsonObject, effort: str) -> JsonObject:
    """An object that held only the effort says `enabled` if there is none."""
    filled: JsonObject = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            filled[name] = _filled(value, effort) or {"enabled": True}
        elif value is not EFFORT:
            filled[name] = value
        elif effort:
            filled[name] = effort
    return filled
