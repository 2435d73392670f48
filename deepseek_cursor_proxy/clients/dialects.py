"""Reads messages and tools in the five dialects that clients send to the chat endpoint.

Cursor picks one by the model's name: plain chat, OpenAI's Responses items and custom tools for GPT names, and
Anthropic's blocks for Claude names. Old programs send OpenAI's legacy `functions`. Dialects come mixed, so each item
is recognised by its own structure. An odd value in a history becomes text, since refusing it would end that chat.
"""

from itertools import groupby
from typing import Any, TypeVar

from ..chat import PART_SEPARATOR, Call, Image, Message, Tool
from ..errors import BadRequest
from ..system.jsontext import JsonObject, as_text, members, to_text
from . import custom_tools

T = TypeVar("T")

_KINDS: dict[type, str] = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
    "latest_reminder": "latest_reminder",  # This role is DeepSeek's own.
}
_IMAGE_TYPES = ("image_url", "input_image", "image")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_ATTACHMENT_TYPES = ("file", "input_file", "document", "input_audio", "audio", "video_url")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
# These refer to state on OpenAI's servers. Cursor sends them, but it sends the whole history as well.
_SERVER_STATE = ("store", "include", "previous_response_id", "truncation", "prompt_cache_retention")
_CHAT_NAMES = {"max_output_tokens": "max_tokens", "stop_sequences": "stop", "function_call": "tool_choice"}


def optional(source: JsonObject, field: str, kind: type[T]) -> T | None:
    """A field of the client's JSON. A wrong type is a 400 that names the field, and null counts as absent."""
    value = source.get(field)
    if value is None or isinstance(value, kind):
        return value
    raise BadRequest(field, f"must be {_KINDS[kind]}.")


def objects(source: JsonObject, field: str) -> list[JsonObject]:
    items: list[Any] = optional(source, field, list) or []
    for item in items:
        if not isinstance(item, dict):
            raise BadRequest(f"{field}[{items.index(item)}]", "must be an object.")
    return items


def with_chat_names(original: JsonObject) -> JsonObject:
    """A copy of the body in which every parameter has its Chat Completions name."""
    unused = ("cache_control", "anthropic_version", *(_SERVER_STATE if original.get("input") is not None else ()))
    body = {name: value for name, value in original.items() if value is not None and name not in unused}
    for name, chat_name in _CHAT_NAMES.items():
        if name in body:
            body.setdefault(chat_name, body.pop(name))
    if isinstance(body.get("reasoning"), dict | bool):
        reasoning = body.pop("reasoning")
        reasoning = reasoning if isinstance(reasoning, dict) else {"enabled": reasoning}
        body.setdefault("reasoning_effort", reasoning.get("effort") or None)
        body.setdefault("thinking", reasoning.get("enabled"))
    if isinstance(body.get("text"), dict) and (wanted := optional(body.pop("text"), "format", dict)):
        body.setdefault("response_format", {"type": wanted.get("type"), "json_schema": wanted})
    if isinstance(body.get("output_config"), dict):
        config = body.pop("output_config")
        body["reasoning_effort"] = body.get("reasoning_effort") or config.get("effort") or None
        if isinstance(config.get("format"), dict):
            body.setdefault("response_format", {"type": "json_schema", "json_schema": config["format"]})
    if functions := objects(body, "functions"):
        body["tools"] = objects(body, "tools") + functions
    body.pop("functions", None)
    return body


def read_messages(body: JsonObject) -> list[Message]:
    field = "input" if "input" in body and not body.get("messages") else "messages"
    is_bare_prompt = field == "input" and isinstance(body[field], str)
    items = [{"role": "user", "content": body[field]}] if is_bare_prompt else objects(body, field)
    messages: list[Message] = []
    for index, item in enumerate(items):
        try:
            if "role" not in item and item.get("type") not in (None, "message"):
                # This dialect splits a turn into several items, so an item may continue the last message.
                messages[-1:] = _with_responses_item(messages[-1:], item)
            elif isinstance(item.get("content"), list) and any(map(_is_anthropic_block, item["content"])):
                messages += _read_anthropic_message(item)
            else:
                messages.append(_read_message(item))
        except BadRequest as error:
            raise error.inside(f"{field}[{index}]") from None
    if not messages:
        raise BadRequest(field, "must be an array with at least one message.")
    system = [{"role": "system", "content": body[name]} for name in ("instructions", "system") if body.get(name)]
    return [*map(_read_message, system), *messages]


def _read_message(item: JsonObject) -> Message:
    role = _read_role(item)
    text, parts = _read_content(item.get("content"), drops_repeats=role == "assistant")
    name = as_text(item["name"]) if item.get("name") else ""
    if role != "assistant":
        return Message(role, text, (), as_text(item.get("tool_call_id")) if role == "tool" else "", None, parts, name)
    calls = objects(item, "tool_calls") or ([{"function": item["function_call"]}] if item.get("function_call") else ())
    reasoning = item.get("reasoning_content")
    if not reasoning and isinstance(item.get("reasoning"), str):  # OpenRouter, Ollama and vLLM use this name.
        reasoning = item["reasoning"]
    return Message(
        role,
        text or as_text(item.get("refusal")),
        tuple([read_call(call) for call in calls if call]),
        "",
        reasoning if isinstance(reasoning, str) else None,
        parts,
        name,
        item.get("prefix") is True,
        item.get("server_tool_calls"),
    )


def _read_role(item: JsonObject) -> str:
    role = as_text(item.get("role")).strip().lower()
    if role in _ROLES:
        return _ROLES[role]
    # OpenAI's stream helper joins every role that a server sent, which gives none or "assistantassistant...".
    has_calls = item.get("tool_calls") or item.get("function_call")
    if role.startswith("assistant") or (not role and (has_calls or item.get("role", "") is None)):
        return "assistant"
    raise BadRequest("role", "must be system, developer, user, assistant or tool.")


def read_call(item: JsonObject) -> Call:
    if item.get("type") == "custom" and "function" not in item:
        return _read_custom_call(item)
    function = item.get("function")
    source = function if isinstance(function, dict) else item
    return Call(as_text(item.get("id")), as_text(source.get("name")), as_text(source.get("arguments")))


def _read_custom_call(item: JsonObject) -> Call:
    source = optional(item, "custom", dict) or item
    return Call(as_text(item.get("id")), as_text(source.get("name")), custom_tools.wrap(as_text(source.get("input"))))


def _with_responses_item(last: list[Message], item: JsonObject) -> list[Message]:
    """What takes the place of the last message, if there is one, once this item has been read."""
    kind, call_id = item["type"], as_text(item.get("call_id") or item.get("id"))
    if kind in ("function_call", "custom_tool_call"):
        call = (read_call if kind == "function_call" else _read_custom_call)({**item, "id": call_id})
        if last and last[0].role == "assistant":
            return [last[0]._replace(calls=(*last[0].calls, call))]
        return [*last, Message("assistant", calls=(call,))]
    if kind in ("function_call_output", "custom_tool_call_output"):
        return [*last, _read_message({"role": "tool", "tool_call_id": call_id, "content": item.get("output")})]
    if kind == "reasoning":
        # A summary or an encrypted copy is not what the model thought, so only `content` counts.
        reasoning = "".join(as_text(part.get("text")) for part in members(item, "content"))
        return [*last, Message("assistant", reasoning=reasoning)] if reasoning.strip() else last
    if kind == "item_reference":  # That is only an id on OpenAI's servers.
        return last
    return [*last, _read_message({"role": "user", "content": item})]


def _is_anthropic_block(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _ANTHROPIC_BLOCKS


def _read_anthropic_message(item: JsonObject) -> list[Message]:
    """Results come first, because DeepSeek wants them right after their calls, ahead of what the user adds."""
    blocks = [part for part in item["content"] if _is_anthropic_block(part)]
    rest = [part for part in item["content"] if not _is_anthropic_block(part)]
    results = [_read_anthropic_result(block) for block in blocks if block["type"] == "tool_result"]
    calls = [
        {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input", {})}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    if results and not rest and not calls:
        return results
    thinking = "".join(as_text(block.get("thinking")) for block in blocks)
    plain = {"reasoning_content": thinking or None, **item, "content": rest}
    if calls:
        return [
            _read_message(plain | {"role": "assistant", "tool_calls": calls + objects(item, "tool_calls")}),
            *results,
        ]
    return [*results, _read_message(plain)]


def _read_anthropic_result(block: JsonObject) -> Message:
    content = block.get("content")
    if block.get("is_error") is True:
        content = ["[The tool reported an error.]", *(content if isinstance(content, list) else [content])]
    return _read_message({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})


def _read_content(content: Any, drops_repeats: bool = False) -> tuple[str, tuple[str | Image, ...]]:
    """The text of a message, and all its parts in order if one of them is an image."""
    if isinstance(content, str):
        return content, ()
    parts = [part for part in map(_read_part, content if isinstance(content, list) else [content]) if part]
    if drops_repeats:  # Cursor now and then sends a turn's text block twice.
        parts = [part for part, _ in groupby(parts)]
    texts = [part for part in parts if isinstance(part, str)]
    return PART_SEPARATOR.join(texts), tuple(parts) if len(texts) < len(parts) else ()


def _read_part(part: Any) -> str | Image:
    if not isinstance(part, dict):
        return as_text(part)
    kind = part.get("type")
    if kind in _IMAGE_TYPES:
        return _read_image(part)
    if kind in _ATTACHMENT_TYPES:
        return _read_attachment(part)
    if kind in _TEXT_TYPES:
        return as_text(part.get("text", part.get("refusal")))
    if isinstance(part.get("text"), str) and part.keys() <= {"type", "text", "cache_control"}:
        return as_text(part["text"])
    return to_text(part)  # We do not know this kind of part, but the model can still read it as JSON.


def _read_image(part: JsonObject) -> Image:
    source = part.get("image_url") or part.get("source") or part.get("image") or part
    if not isinstance(source, dict):
        source = {"url": source, "detail": part.get("detail")}
    if "data" in source:
        media_type = as_text(source.get("media_type") or source.get("mimeType"))
        return Image(f"data:{media_type};base64,{as_text(source['data'])}")
    return _uploaded_image(source) or Image(as_text(source.get("url")), as_text(source.get("detail")) or None)


def _uploaded_image(source: JsonObject) -> Image | None:
    """A file at DeepSeek is known by its id, or by a part in DeepSeek's own form. It cannot read another maker's."""
    file_id = as_text(source.get("file_id"))
    is_deepseeks = file_id.startswith("file-api-") or source == {"type": "file", "file_id": file_id}
    return Image(file_id=file_id) if file_id and is_deepseeks else None


def _read_attachment(part: JsonObject) -> str | Image:
    inner = part.get("file") or part.get("source")
    source = inner if isinstance(inner, dict) else part
    name = as_text(source.get("filename") or part.get("title"))
    if source.get("type") in ("text", "content"):
        text, _ = _read_content(source.get("data") or source.get("content"))
        return PART_SEPARATOR.join(filter(None, (name, as_text(part.get("context")), text)))
    data = as_text(source.get("file_data"))
    if data.startswith("data:image/"):
        return Image(data)
    note = f"[An attachment was left out, because this model cannot read it: {name or part['type']}]"
    return _uploaded_image(source) or note


def read_tools(item: JsonObject) -> list[Tool]:
    """The tools that one entry of `tools` defines. There are none if only its maker's servers can run it."""
    if item.get("type") == "namespace":
        return [tool for inner in objects(item, "tools") for tool in read_tools(inner)]
    if "input_schema" in item:
        return [_read_function({**item, "parameters": item["input_schema"]})]
    if item.get("type") == "custom":
        return [_read_custom_tool(item)]
    return [_read_function(item)] if item.get("type") in (None, "function") else []


def _read_function(item: JsonObject) -> Tool:
    source = optional(item, "function", dict) or item  # Only plain chat nests the definition.
    name = _tool_name(source, "name" if source is item else "function.name")
    description = as_text(source.get("description")) or None
    return Tool(name, description, source.get("parameters"), strict=source.get("strict") is True)


def _read_custom_tool(item: JsonObject) -> Tool:
    source = optional(item, "custom", dict) or item
    name, help = _tool_name(source, "name"), "The tool's whole input, as plain text."
    text_format = optional(source, "format", dict) or {}
    grammar = optional(text_format, "grammar", dict) or text_format
    if grammar.get("definition"):
        help += f" It must follow this {as_text(grammar.get('syntax'))} grammar:\n{as_text(grammar['definition'])}"
    return Tool(name, as_text(source.get("description")) or None, custom_tools.schema(help), is_custom=True)


def _tool_name(source: JsonObject, field: str) -> str:
    if name := optional(source, "name", str):
        return name
    raise BadRequest(field, "is missing: every tool needs a name.")
