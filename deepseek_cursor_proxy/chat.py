"""The values that the stages of `pipeline` hand to each other. Only a Reply and its Attempts ever change.

The mirror, which several of them mention, is a copy of the reasoning at the start of the answer's text, in a <think> or
<details> block. It is for clients that show only that text.

Types of which a request makes hundreds are named tuples, which are quicker to build than frozen dataclasses.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import StringIO
from itertools import groupby
from typing import NamedTuple

from .errors import UpstreamError
from .models.families import EFFORTS, UNKNOWN, Family
from .models.routes import Caller, Lesson, Route
from .system.jsontext import JsonObject, as_text, to_text
from .system.limits import MAX_REPLY_SIZE

PART_SEPARATOR = "\n\n"  # DeepSeek itself joins the text parts of a message with this.


class Call(NamedTuple):
    """One tool call. `arguments` is the text that the model wrote, which need not be valid JSON."""

    id: str
    name: str
    arguments: str

    def as_json(self) -> JsonObject:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Image(NamedTuple):
    """A picture in a message. Its URL is a link, or holds the picture itself."""

    url: str = ""
    detail: str | None = None
    file_id: str = ""  # An image that was uploaded to DeepSeek has this instead of a URL.


class Memo(NamedTuple):
    """What is stored with a reply beside its texts, and comes back with its turn."""

    details: str = ""  # Its `reasoning_details`, as JSON.
    maker: str = ""  # The family and the provider that may get those back.
    images: tuple[tuple[str, str], ...] = ()  # The name and the description of each image just before it.
    cut: str = ""  # Names the model, and the last turn whose reasoning was left out because the context was full.


NO_MEMO = Memo()


class Message(NamedTuple):
    """One message of a chat. An assistant's message is called a turn."""

    role: str
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # On a tool's result: the call that it answers.
    reasoning: str | None = None  # None means that none is known. "" means that the model did not think.
    parts: tuple[str | Image, ...] = ()  # The content in order. It is set only when there is an image.
    name: str = ""
    is_prefix: bool = False  # The model is asked to continue this turn.
    server_tool_calls: object = None  # What DeepSeek's own tools did in this turn. It is passed back unread.
    is_restored: bool = False  # Its reasoning came from the store, and not from the client.
    memo: Memo = NO_MEMO

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def typed_text(self) -> str:
        """What the user typed, without the context that Cursor wraps around it and later edits."""
        # Attached files come first and may quote the tag, so the query is the last one.
        wrapped, closer, _ = self.text.rpartition("</user_query>")
        _, opener, query = wrapped.rpartition("<user_query>")
        return (query if opener and closer else self.text).strip()


class Tool(NamedTuple):
    """A tool that the client offers, under the client's own name for it."""

    name: str
    description: str | None
    schema: object
    strict: bool = False
    is_custom: bool = False  # It takes free text instead of JSON.


class Thinking(NamedTuple):
    """What one source says about thinking. None means that it has no opinion."""

    enabled: bool | None = None
    effort: str | None = None  # One of the words in EFFORTS.

    @classmethod
    def from_word(cls, word: str) -> "Thinking | None":
        if word in ("none", "off", "nothink"):
            return cls(enabled=False)
        return cls(True, word) if word in EFFORTS else None

    def over(self, weaker: "Thinking") -> "Thinking":
        """This opinion, with whatever it leaves open taken from a weaker one."""
        if not (enabled := weaker.enabled if self.enabled is None else self.enabled):
            return Thinking(enabled)
        return Thinking(True, self.effort or weaker.effort)


class ModelName(NamedTuple):
    """A model's name after its alias is resolved, and what its suffixes said."""

    name: str
    thinking: Thinking = Thinking()
    is_plain: bool = False  # The suffix `:plain` turns the mirror off.
    is_alias: bool = False

    def served_by(self, model: "ModelName") -> "ModelName":
        """Another model in place of this name. The suffixes of both count, and this name's come first."""
        return model._replace(thinking=self.thinking.over(model.thinking), is_plain=self.is_plain or model.is_plain)


class DroppedParameter(NamedTuple):
    """A parameter that a client adds by itself, and that the provider should not get."""

    name: str
    value: object = None  # Only this value is dropped, or any if it is None.
    model: str = ""  # It is dropped only if the model's name has this word in it.


@dataclass(frozen=True)
class Profile:
    """What one kind of client needs. The table is in clients/profiles.py."""

    name: str
    user_agent: str = ""  # A pattern for the start of its User-Agent header.
    prompt_tags: tuple[str, ...] = ()  # It is also known by user messages that hold all of these.
    gets_mirror: bool = True
    reads_usage_chunk: bool = False  # It reads usage from a last chunk without choices, even if it asked for none.
    needs_both_texts: bool = False  # It fails on a delta that lacks `content` or `reasoning_content`.
    breaks_on_tags: bool = False  # A tag such as </think> in `reasoning_content` can end its stream.
    hides_errors: bool = False  # It replaces the text of a 429 or a 5xx with one of its own.
    dropped_parameters: tuple[DroppedParameter, ...] = ()


@dataclass(frozen=True)
class ChatRequest:
    """What a client asked for. No code past clients/ knows which dialect it spoke."""

    caller: Caller
    profile: Profile
    model: ModelName
    messages: tuple[Message, ...]
    asked_model: str = ""  # As the client typed it. The reply echoes it.
    tools: tuple[Tool, ...] = ()
    allowed_tools: frozenset[str] = frozenset()  # The names of those that the model may call this time.
    server_tools: tuple[JsonObject, ...] = ()  # Definitions of tools that only their maker's servers can run.
    tool_choice: str | None = None  # "auto", "none", "required", or "named" for the one in `forced_tool`.
    forced_tool: str = ""
    thinking: Thinking = Thinking()  # What the body's fields say. The model's name may say something too.
    response_format: JsonObject | None = None  # It is set if the client wants JSON.
    cursor_params: Mapping[str, str] = field(default_factory=dict)
    parameters: JsonObject = field(default_factory=dict)  # All other fields, checked.
    session_id: str = ""
    notes: tuple[str, ...] = ()  # What was changed on the way in, for the log.

    # How the client wants the reply.
    stream: bool = False
    mirror: str = ""  # "think", "details", or "" for none.
    wants_usage: bool = False
    wants_metadata: bool = False  # A whole reply carries its reasoning in `cursor_metadata`.
    is_legacy: bool = False  # The client sent `functions`, so it reads `function_call`.

    def with_model(self, model: ModelName) -> "ChatRequest":
        return replace(self, model=model, mirror="" if model.is_plain else self.mirror)


@dataclass(frozen=True)
class Toolset:
    """The tools in the form that the provider gets, and under the names that it accepts."""

    definitions: tuple[JsonObject, ...] = ()
    choice: str | JsonObject | None = None
    offered: frozenset[str] = frozenset()  # The names of those that the model may call.
    client_names: Mapping[str, str] = field(default_factory=dict)  # Each tool's name at the client, by its name here.
    custom: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    """How a request will be served. Each later stage that changes something returns a new one."""

    request: ChatRequest
    route: Route
    model: str
    thinking: Thinking  # `enabled` is decided by now.
    messages: tuple[Message, ...]
    parameters: JsonObject
    family: Family = UNKNOWN
    tools: Toolset = Toolset()
    lesson: Lesson = Lesson()
    cut: int | None = None  # Up to this message the restored reasoning is left out. None keeps the chat's last cut.
    thinks_by_default: bool = False  # It thinks because of the settings, and not because the client asked.
    is_stand_in: bool = False  # The client asked for a model that no provider has.
    notes: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.route.label(self.model)

    @property
    def may_be_empty(self) -> bool:
        """A stop sequence may rightly end an answer before it begins, and a prefix may already be complete."""
        return "stop" in self.parameters or self.messages[-1].is_prefix

    def texts(self) -> Iterator[str]:
        """All that the model reads."""
        yield to_text(self.tools.definitions)
        for message in self.messages:
            yield from (message.text, message.reasoning or "", *(call.arguments for call in message.calls))


def last_user_message(messages: Sequence[Message]) -> int:
    """Its index, or -1. The current round begins there."""
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), -1)


@dataclass(eq=False)
class Attempt:
    """One time that a model was asked. It is filled in while it runs, so that one cut short is still counted."""

    plan: Plan
    body: JsonObject  # What the backend was sent.
    is_aside: bool = False  # It only described an image for the request.
    is_billed: bool = False
    usage: JsonObject | None = None
    size: int = 0  # How many characters the model wrote.


class CallPiece(NamedTuple):
    """A piece of a streamed call. Calls count from 0. Each has its id on its first piece, and its name once."""

    position: int
    id: str
    name: str
    arguments: str


class Delta(NamedTuple):
    """One step of a reply. Every backend sends these, whether its own answer is streamed or whole."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[CallPiece, ...] = ()
    finish: str = ""
    usage: JsonObject | None = None
    envelope: JsonObject | None = None  # Holds the backend's `id`, `created` and `system_fingerprint`.
    logprobs: object = None
    extras: JsonObject | None = None  # Fields that are passed on unread, such as `refusal` and `annotations`.
    thinking_ms: int = 0  # Where the backend has measured it.
    note: str = ""  # Names a retry or a repair, for the log.
    details: tuple[JsonObject, ...] = ()  # Pieces of `reasoning_details`, which the client never sees.
    memo: Memo | None = None  # Its fields that are not empty become those of the reply's memo.
    attempt: Attempt | None = None  # An attempt begins, and the deltas that follow are its own.

    @property
    def has_output(self) -> bool:
        return bool(self.reasoning or self.text or self.calls or self.finish or self.extras or self.details)

    def with_note(self, note: str) -> "Delta":
        return self._replace(note="; ".join(filter(None, (self.note, note))))


class Reply:
    """A turn while it is being received. One thread adds to it; other threads may read it."""

    def __init__(self) -> None:
        self.has_started = False  # The model has sent some output.
        self.envelope: JsonObject = {}
        self.finish = ""
        self.usage: JsonObject | None = None
        self.attempts: list[Attempt] = []
        self.details: list[JsonObject] = []
        self.memo = NO_MEMO
        self.logprobs: object = None
        self.extras: JsonObject = {}
        self.notes: list[str] = []
        self.started_at = time.monotonic()
        self.thinking_ms = 0
        self.size = 0  # In characters.
        self._reasoning = StringIO()
        self._text = StringIO()
        self._calls: list[list[CallPiece]] = []

    def add(self, delta: Delta) -> None:
        if not self.has_started and delta.has_output:
            self.has_started, self.envelope = True, delta.envelope or {}
        size = self._reasoning.write(delta.reasoning) + self._text.write(delta.text)
        for piece in delta.calls:
            if piece.position == len(self._calls):
                self._calls.append([piece])
            else:
                self._calls[piece.position].append(piece)
            size += len(piece.id) + len(piece.name) + len(piece.arguments) + 1
        if delta.attempt:
            self.attempts.append(delta.attempt)
        if self.attempts:
            self.attempts[-1].size += size
            self.attempts[-1].usage = delta.usage or self.attempts[-1].usage
        if delta.extras:
            self._add_extras(delta.extras)
        if delta.details:
            self.details += delta.details
            size += len(to_text(delta.details))
        self.size += size
        if self.size > MAX_REPLY_SIZE:
            raise UpstreamError("The reply grew past 32 MiB, so the proxy stopped it.", transient=False)
        if delta.note:
            self.notes.append(delta.note)
        if delta.memo:
            self.memo = Memo._make(new or old for new, old in zip(delta.memo, self.memo, strict=True))
        self.finish = delta.finish or self.finish
        self.usage = delta.usage or self.usage
        self.logprobs = delta.logprobs or self.logprobs
        self.thinking_ms += delta.thinking_ms

    @property
    def last_attempt(self) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if not attempt.is_aside), None)

    def _add_extras(self, extras: JsonObject) -> None:
        """Each value is a text or a list, which continues the one before it."""
        for name, value in extras.items():
            earlier = self.extras.get(name, value[:0])
            self.extras[name] = earlier + value if type(earlier) is type(value) else value
            self.size += len(str(value))

    def turn(self) -> Message:
        """The reply as far as it has come."""
        calls = tuple(
            Call(pieces[0].id, "".join(p.name for p in pieces), _fused("".join(p.arguments for p in pieces)))
            for pieces in self._calls
        )
        text, reasoning = _fused(self._text.getvalue()), _fused(self._reasoning.getvalue())
        memo = self.memo._replace(details=to_text(_joined(self.details[:]))) if self.details else self.memo
        return Message("assistant", text, calls, reasoning=reasoning, memo=memo)


def _joined(details: list[JsonObject]) -> list[JsonObject]:
    """As in OpenRouter's SDK, neighbouring texts become one item, and so do summaries. Other items stay whole."""
    items = []
    for kind, run in groupby(details, key=lambda item: item.get("type")):
        pieces = list(run)
        if kind in ("reasoning.text", "reasoning.summary"):
            name = str(kind).removeprefix("reasoning.")
            late = {key: piece[key] for piece in reversed(pieces) for key in ("signature", "format") if piece.get(key)}
            pieces = [pieces[0] | late | {name: _fused("".join(as_text(piece.get(name)) for piece in pieces))}]
        items += pieces
    return items


def _fused(text: str) -> str:
    """The trip through UTF-16 fuses an emoji that was cut between two deltas."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class ModelParameter(NamedTuple):
    id: str
    display_name: str
    values: dict[str, str]  # Each value, and its display name.


class ModelInfo(NamedTuple):
    """One entry of /v1/models."""

    id: str
    owner: str
    parameters: tuple[ModelParameter, ...] | None = None
