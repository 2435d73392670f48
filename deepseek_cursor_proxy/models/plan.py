"""A plan says how one request will be served. A stage or a repair that changes something returns a new one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..chat import NO_MEMO, ChatRequest, Memo, Message, Thinking
from ..system.jsontext import JsonObject, to_text
from .families import UNKNOWN, Family
from .routes import Route


class Lesson(NamedTuple):
    """What refusals have said about one model. It is remembered for a while once a mended request has been accepted."""

    max_tokens: int | None = None
    max_images: int | None = None
    empty_reasoning: str = ""  # It becomes a space if "" is refused.
    window: int = 0
    always_thinks: bool = False
    efforts: tuple[str, ...] | None = None  # The only words for an effort that it takes.
    # The fields of our switch that it refuses, each with whether thinking was on.
    refused_fields: frozenset[tuple[str, bool]] = frozenset()


class Toolset(NamedTuple):
    """The tools in the form that the provider gets, and under the names that it accepts."""

    definitions: tuple[JsonObject, ...] = ()
    choice: str | JsonObject | None = None
    offered: frozenset[str] = frozenset()  # The names of those that the model may call.
    client_names: Mapping[str, str] = {}  # Each tool's name at the client, by its name here.
    custom: frozenset[str] = frozenset()
    renamed: Mapping[str, str] = {}  # The names that this family alone gets in another form.


class Plan(NamedTuple):
    request: ChatRequest
    route: Route
    model: str
    label: str  # The model's name with its route's prefix, as a client enters it and as the accounts show it.
    thinking: Thinking  # `enabled` is decided by now.
    messages: tuple[Message, ...]
    parameters: JsonObject
    family: Family = UNKNOWN
    tools: Toolset = Toolset()
    window: int = 0  # The size of the model's context in tokens, if that is known.
    lesson: Lesson = Lesson()
    marks: frozenset[str] = frozenset()  # What refusals have taught us about this model in this chat alone.
    memo: Memo = NO_MEMO  # What the reply must remember for the chat's next step.
    cut: int | None = None  # Up to this message the restored reasoning is left out. None keeps the chat's last cut.
    thinks_by_default: bool = False  # It thinks because of the settings, and not because the client asked.
    is_fallback: bool = False  # Its model is the `fallback_model` of the one that the user chose.
    other: "Plan | None" = None  # The other of those two, for the same request.

    @property
    def may_be_empty(self) -> bool:
        """A stop sequence may rightly end an answer before it begins, and a prefix may already be complete."""
        return "stop" in self.parameters or self.messages[-1].is_prefix

    def marked(self, word: str) -> "Plan":
        """The plan with one more mark. The reply's memo carries it to the chat's later steps."""
        memo = self.memo._replace(marks=(*self.memo.marks, f"{word} {self.label}"))
        return self._replace(marks=self.marks | {word}, memo=memo)

    def with_reasoning_on_each_turn(self) -> "Plan":
        """For a chat that was restored for a model that does not think. One that does wants at least "" on each."""
        messages = (
            one._replace(reasoning=one.reasoning or "") if one.role == "assistant" else one for one in self.messages
        )
        return self._replace(messages=tuple(messages))

    def texts(self) -> Iterator[str]:
        """All that the model reads."""
        yield to_text(self.tools.definitions)
        for message in self.messages:
            yield from (message.text, message.reasoning or "", *(call.arguments for call in message.calls))
