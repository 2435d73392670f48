"""The values of a chat: what a client asks for, and what a model says. Only a Reply ever changes.

The mirror, which several of them mention, is a copy of the reasoning at the start of the answer's text, in a <think> or
<details> block. It is for Cursor, which shows only that text.
"""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from io import StringIO
from itertools import groupby
from typing import Literal, NamedTuple

from .errors import UpstreamError
from .system.jsontext import JsonObject, as_text, to_text
from .system.limits import MAX_REPLY_SIZE

PART_SEPARATOR = "\n\n"  # DeepSeek itself joins the text parts of a message with this.

# Every word for an effort that a client may use, weakest first, and which of our three efforts it means.
EFFORTS = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "high",
    "max": "max",
    "ultra": "max",
}

# What a request is for. clients/profiles.py tells Cursor's apart, and a description of an image is our own.
Kind = Literal["chat", "subagent", "summary", "key_check", "errand", "description"]
Note = Callable[[str], None]  # Takes a sentence about a request. Outcome has the two that count: `note` and `tell`.


def ignore(sentence: str) -> None:
    """The Note for work whose remarks nobody will read."""


class Caller(NamedTuple):
    """Whoever sent a request, as server/access.py has judged them."""

    presented_key: str = ""  # What the client sent as its API key.
    forwarded_key: str = ""  # The same, if it is to be sent to the main provider. It then owns the chat's reasoning.
    is_local: bool = True
    may_spend: bool = True  # They may use the API keys that the proxy holds, and so the added providers.
    is_proven: bool = True  # False for one from outside whose API key has yet to work.
    origin: str = ""  # The scheme and host by which they came from outside.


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
    cut: str = ""  # Names the model, and the last turn whose reasoning was left out because the context was full.
    marks: tuple[str, ...] = ()  # What a refusal has taught us about this chat alone: a word, and the model's label.
    nearly_full: int = 0  # The size of the model's window, if its prompt took most of that.
    in_place_of: str = ""  # The label of the user's own choice, if a fallback made it.
    follows_other_reasoning: bool = False  # The client was first sent the reasoning of an attempt that gave no answer.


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

    def with_less_reasoning(self, reasoning: str | None) -> "Message":
        """Its `reasoning_details` go, because they hold all of the reasoning again."""
        return self._replace(reasoning=reasoning, memo=self.memo._replace(details=""))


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


class Profile(NamedTuple):
    """What one kind of client needs. The table is in clients/profiles.py."""

    name: str
    user_agent: str = ""  # A pattern for the start of its User-Agent header.
    prompt_tags: tuple[str, ...] = ()  # It is also known by user messages that hold all of these.
    gets_mirror: bool = False
    runs_errands: bool = False  # It also sends summaries and sub-agents, and returns call ids unchanged.
    reads_usage_chunk: bool = False  # It reads usage from a last chunk without choices, even if it asked for none.
    needs_both_texts: bool = False  # It fails on a delta that lacks `content` or `reasoning_content`.
    breaks_on_tags: bool = False  # A tag such as </think> in `reasoning_content` can end its stream.
    hides_errors: bool = False  # It replaces the text of a 429 or a 5xx with one of its own.
    dropped_parameters: tuple[DroppedParameter, ...] = ()


class ChatRequest(NamedTuple):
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
    cursor_params: Mapping[str, str] = {}
    parameters: JsonObject = {}  # All other fields, checked.
    session_id: str = ""
    kind: Kind = "chat"

    # How the client wants the reply.
    stream: bool = False
    mirror: str = ""  # "think", "details", or "" for none.
    wants_usage: bool = False
    wants_metadata: bool = False  # A whole reply carries its reasoning in `cursor_metadata`.
    is_legacy: bool = False  # The client sent `functions`, so it reads `function_call`.

    def with_model(self, model: ModelName) -> "ChatRequest":
        return self._replace(model=model, mirror="" if model.is_plain else self.mirror)

    def format_instruction(self) -> str:
        """Tells a model without `json_schema` what JSON to write. It is "" if none is wanted, or the chat says so."""
        if not self.response_format:
            return ""
        if (details := self.response_format.get("json_schema")) is not None:
            lines = ("Reply with one JSON object that follows this JSON Schema.", as_text(details.get("description")))
            return "\n".join((*filter(None, lines), to_text(details.get("schema", {}))))
        # DeepSeek insists on the word. Later messages are not searched, or one could change the prompt's start.
        for message in self.messages:
            if message.role != "assistant" and "json" in message.text.lower():
                return ""
            if message.role != "system":
                break
        return "Reply with one JSON object."


def last_user_message(messages: Sequence[Message]) -> int:
    """Its index, or -1. The current round begins there."""
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), -1)


class CallPiece(NamedTuple):
    """A piece of a streamed call. Calls count from 0. Each has its id on its first piece, and its name once."""

    position: int
    id: str
    name: str
    arguments: str


class Delta(NamedTuple):
    """One step of what a model says. Every backend sends these, whether its own answer is streamed or whole."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[CallPiece, ...] = ()
    finish: str = ""
    usage: JsonObject | None = None
    envelope: JsonObject | None = None  # Holds the backend's `id`, `created` and `system_fingerprint`.
    logprobs: object = None
    extras: JsonObject | None = None  # Fields that are passed on unread, such as `refusal` and `annotations`.
    thinking_ms: int = 0  # Where the backend has measured it.
    details: tuple[JsonObject, ...] = ()  # Pieces of `reasoning_details`, which the client never sees.

    @property
    def has_output(self) -> bool:
        return bool(self.reasoning or self.text or self.calls or self.finish or self.extras or self.details)


Deltas = Generator[Delta, None, None]


class Reply:
    """A turn while it is being received. One thread adds to it; other threads may read it."""

    def __init__(self, memo: Memo = NO_MEMO) -> None:
        self.memo = memo
        self.has_started = False  # The model has sent some output.
        self.has_text = False  # White space counts here, but it is no answer.
        self.has_answer = False  # It has something that a client can use: words, a call or a refusal.
        self.envelope: JsonObject = {}
        self.finish = ""
        self.usage: JsonObject | None = None
        self.details: list[JsonObject] = []
        self.logprobs: object = None
        self.extras: JsonObject = {}
        self.started_at = time.monotonic()
        self.thinking_ms = 0
        self.size = 0  # In characters.
        self._reasoning = StringIO()
        self._text = StringIO()
        self._calls: list[list[CallPiece]] = []

    def add(self, delta: Delta) -> None:
        if not self.has_started and delta.has_output:
            self.has_started, self.envelope = True, delta.envelope or {}
        if delta.text:
            self.has_text = True
        if not self.has_answer:
            self.has_answer = bool(delta.text.strip() or delta.calls or delta.extras)
        self.size += self._reasoning.write(delta.reasoning) + self._text.write(delta.text)
        for piece in delta.calls:
            if piece.position == len(self._calls):
                self._calls.append([piece])
            else:
                self._calls[piece.position].append(piece)
            self.size += len(piece.id) + len(piece.name) + len(piece.arguments) + 1
        if delta.extras:
            self._add_extras(delta.extras)
        if delta.details:
            self.details += delta.details
            self.size += len(to_text(delta.details))
        if self.size > MAX_REPLY_SIZE:
            raise UpstreamError("The reply grew past 32 MiB, so the proxy stopped it.", transient=False)
        self.finish = delta.finish or self.finish
        self.usage = delta.usage or self.usage
        self.logprobs = delta.logprobs or self.logprobs
        self.thinking_ms += delta.thinking_ms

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
    """The pieces of one text become one item, and so do those of a summary. Other items stay whole."""
    items = []
    for (kind, _), run in groupby(details, key=lambda item: (item.get("type"), item.get("index") or 0)):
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
