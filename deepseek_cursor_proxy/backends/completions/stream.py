"""Reads what a provider sends, streamed or whole, into regular Deltas. It takes an iterable of bytes, not a socket.

Regular means that calls count from 0 and have one id and one name each, and that the one finish reason carries the
usage and has its standard name. A failure that poses as a finish is raised as an error.
"""

import codecs
import secrets
from collections.abc import Iterable, Iterator
from io import IncrementalNewlineDecoder
from itertools import chain
from typing import Any

from ...chat import CallPiece, Delta, Note, ignore
from ...errors import UpstreamError
from ...models.families import Family
from ...models.routes import Route
from ...reasoning.fingerprints import with_random_part
from ...system.jsontext import JsonObject, as_text, members, parse, parse_object
from ...system.limits import MAX_LINE_BYTES, MAX_REPLY_SIZE
from .refusals import BROKEN_FINISHES, broken_finish, failure_in_reply

_FINISH_SYNONYMS = {
    **dict.fromkeys(("eos", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_use", "function_call"), "tool_calls"),
    "max_tokens": "length",
}
_PASSED_ON = frozenset(("refusal", "annotations", "server_tool_calls"))


def read_events(blocks: Iterable[bytes]) -> Iterator[Any]:
    """Yield the JSON of each server-sent event, however the network divided it, and None for `[DONE]`.

    An event of one line is passed on at once, because some providers send no empty line after it.
    """
    # A line may end in CR, LF or both, and a block may end between the two, or inside a character.
    decoder = IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    unfinished = data = ""
    for block in chain(blocks, [b"\n\n"]):  # The last event may lack its line breaks.
        text = decoder.decode(block)
        unfinished += text
        if len(unfinished) + len(data) > MAX_LINE_BYTES:
            raise UpstreamError("The provider sent an event of more than 16 MiB.", transient=False)
        if "\n" not in text:
            continue
        *lines, unfinished = unfinished.split("\n")
        for line in lines:
            if data and not line:
                yield parse(data)
                data = ""
            # A bare object is an error body under a 200. Other lines are comments, or fields that say nothing to us.
            value = line.removeprefix("data:").strip() if line.startswith(("data:", "{")) else ""
            if value == "[DONE]":
                yield None
                return
            if value and not data and (event := parse_object(value)):
                yield event
            elif value:
                data += value + "\n"


def read_whole(blocks: Iterable[bytes]) -> Iterator[Any]:
    """A reply that is not streamed, as if it were a stream of one event."""
    body = bytearray()
    for block in blocks:
        body += block
        if len(body) > MAX_REPLY_SIZE:
            raise UpstreamError("The provider sent a reply of more than 32 MiB.", transient=False)
    yield parse(body.decode("utf-8-sig"))
    yield None


class StreamReader:
    """Turns the events of one attempt into regular Deltas."""

    def __init__(
        self, route: Route, family: Family, is_whole: bool, note: Note = ignore, finishes_text: bool = False
    ) -> None:
        self.finish = ""  # As the provider sent it. It is passed on when the usage has come too.
        self.finishes_text = finishes_text  # This model has been seen to stream a finish reason after plain text.
        self._route = route
        self._family = family
        self._is_whole = is_whole
        self._usage: JsonObject | None = None
        self._is_usage_final = False  # Some providers send a running count with every chunk.
        self._envelope: JsonObject | None = None
        self._has_answer = self._has_passed_finish = False
        self._ids: list[str] = []
        self._names: list[str] = []
        self._positions: dict[int | None, int] = {}  # By the provider's index: the call that it last meant.
        self._arguments: list[list[str]] = []
        self._note = note

    def read(self, blocks: Iterable[bytes]) -> Iterator[Delta]:
        """Keep-alives and empty deltas yield nothing, so whatever is yielded is progress."""
        try:
            for event in (read_whole if self._is_whole else read_events)(blocks):
                if event is None:
                    if not self.finish and self._has_ended():
                        self.finish = "tool_calls" if self._ids else "stop"
                        self._note("added the missing finish reason")
                elif delta := self._delta(event):
                    yield delta
                if self.finish in BROKEN_FINISHES:
                    finish, self.finish = self.finish, ""
                    raise broken_finish(finish, self._usage, self._route)
        except (ValueError, AttributeError, TypeError, LookupError):
            message = "reply was cut short, or is not a chat completion. If this goes on, check base_url."
            raise UpstreamError(f"{self._route.title}'s {message}") from None

    def ending(self) -> Iterator[Delta]:
        """The finish, if it was still waiting for the usage when the stream ended."""
        if not self.finish:
            title = self._route.title
            raise UpstreamError(f"{title} ended its answer before it was finished. Send the message again.")
        if not self._has_passed_finish:
            yield self._finished(Delta(envelope=self._envelope))

    def _delta(self, event: Any) -> Delta | None:
        if ("error" in event or "base_resp" in event) and (failure := failure_in_reply(event, self._route)):
            raise failure
        choice = event["choices"][0] if event.get("choices") else {}
        content = choice.get("message" if self._is_whole else "delta") or {}
        # OpenRouter, Ollama and vLLM call it `reasoning`.
        reasoning = content.get("reasoning_content") or content.get("reasoning") or ""
        details = tuple(members(content, "reasoning_details")) if self._family.has_details else ()
        if details and not reasoning:
            reasoning = "".join(as_text(item.get("text") or item.get("summary")) for item in details)
        text = content.get("content") or ""
        usage = event.get("usage") or choice.get("usage")  # Moonshot puts it into the choice.
        finish = choice.get("finish_reason") or ""
        if not (type(reasoning) is type(text) is type(finish) is str and (not usage or type(usage) is dict)):
            raise TypeError
        calls = tuple(map(self._piece, content["tool_calls"])) if content.get("tool_calls") else ()
        extras = None if _PASSED_ON.isdisjoint(content) else _extras(content)
        if text or calls:
            self._has_answer, self._is_usage_final = True, False
        delta = Delta(
            reasoning, text, calls, envelope=event, logprobs=choice.get("logprobs"), extras=extras, details=details
        )
        if finish or usage:
            if finish == "stop" and not (self._ids or self._is_whole):
                self.finishes_text = True
            self._is_usage_final = not self._usage
            self.finish, self._usage, self._envelope = self.finish or finish, usage or self._usage, event
            if self.finish in BROKEN_FINISHES:
                return delta if delta.has_output and not self._is_whole else None
            if self._has_passed_finish:
                return delta._replace(usage=usage)
            if self.finish and (usage or self._is_whole):
                return self._finished(delta)
            if finish:
                return delta  # It may be empty, but it lets the transport shorten its wait for the usage.
        return delta if reasoning or text or calls or extras or details else None

    def _finished(self, delta: Delta) -> Delta:
        self._has_passed_finish = True
        finish = _FINISH_SYNONYMS.get(self.finish, self.finish)
        if finish in ("stop", "tool_calls"):  # A client's tool loop goes by this word, and not by the calls.
            finish = "tool_calls" if self._ids else "stop"
        if finish != self.finish:
            self._note(f"the finish reason {self.finish} became {finish}")
        return delta._replace(finish=finish, usage=self._usage)

    def _has_ended(self) -> bool:
        """Some models send no finish reason. But a gateway may send [DONE] after a cut, and even its own usage."""
        if not (self._has_answer and self._is_usage_final):
            return False
        if not self._ids:
            return self._is_whole or not self.finishes_text
        texts = ("".join(pieces).strip() for pieces in self._arguments)
        return all(parse_object(text) or "".join(text.split()) == "{}" for text in texts)

    def _piece(self, call: Any) -> CallPiece:
        function = call.get("function") or {}
        index, id, name = call.get("index"), as_text(call.get("id")), as_text(function.get("name"))
        if index is not None and type(index) is not int:
            raise TypeError
        position = self._position_of(index, id, name)
        is_new = position == len(self._ids)
        if is_new:
            self._ids.append(id or new_call_id(position))
            self._names.append("")
            self._arguments.append([])
        self._positions[index] = position
        name = "" if self._names[position] else name
        self._names[position] += name
        id = self._ids[position] if is_new else ""
        arguments = as_text(function.get("arguments"))
        self._arguments[position].append(arguments)
        return CallPiece(position, with_random_part(id) if id and self._family.counts_ids else id, name, arguments)

    def _position_of(self, index: int | None, id: str, name: str) -> int:
        """The call to which a piece belongs. That of a new one is the number of calls so far."""
        new = len(self._ids)
        last = self._positions.get(index, new - 1 if index is None else -1)
        if last < 0 or self._is_whole:
            return new
        if not self._begins_another_call(last, index, id, name):
            return last
        if id in self._ids:
            return self._ids.index(id)
        if index is not None:
            self._note("separated calls that had the same index")
        return new

    def _begins_another_call(self, position: int, index: int | None, id: str, name: str) -> bool:
        """Some providers repeat the id and the name on every piece, and some make up a new id each time."""
        if not id:
            return self._names[position] not in ("", name) and bool(name)
        return id != self._ids[position] and (bool(name) or index is None)


def _extras(content: JsonObject) -> JsonObject | None:
    usable = (name for name in _PASSED_ON if isinstance(content.get(name), str | list) and content[name])
    return {name: content[name] for name in usable} or None


def new_call_id(position: int) -> str:
    """An id in DeepSeek's form. It begins with the position, because Pro's prompt lists calls in the order of ids."""
    return f"call_{position:02}_{secrets.token_hex(12)}"
