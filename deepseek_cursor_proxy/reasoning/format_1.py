"""Finds and reads the replies that release 1.0.0 stored, and finds the turns imported from the original proxy.

Those rows keep the fingerprints that they were given, since the chats from which they were made are not stored.
None of these fingerprints may change. `restore` uses them only while the store has such rows.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from ..chat import Call, Message
from ..clients.mirror import comparable_text
from ..system.jsontext import utf8
from . import fingerprints, ladder
from .fingerprints import SIZE, Position
from .ladder import Rung, Turn

_NO_OWNER = b""  # The scope of imported turns, whose rows do not say which API key made them.
_RANDOM_ID = r"(?s)(?!.*:[0-9]{1,3}\Z)(?:.*[A-Za-z0-9]{20}|(?!.*[_.-][0-9]{1,3}\Z).{16})"
_read_json = json.JSONDecoder(
    parse_int=lambda number: float(number) or 0.0, parse_float=lambda number: float(number) or 0.0
).decode
_write_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


class _Before(NamedTuple):
    place: bytes
    previous_turn: Message | None
    user_message: Message | None


def all_rungs(messages: Sequence[Message], turns: Sequence[Turn], model_settings: str) -> tuple[Rung, ...]:
    """The lower rungs with these among them.

    An old reply lacks the new fingerprints, and a new reply the old ones. So their look-alikes dispute each other.
    """
    scopes = {position.scope for turn in turns for position in turn.positions}
    located = {scope: _locate(messages, scope) for scope in scopes}
    before = {position: located[position.scope][turn.at] for turn in turns for position in turn.positions}

    def exact(position: Position, turn: Message) -> list[bytes]:
        return [_hash(before[position].place, f"exact\0{model_settings}\0{_ids(turn)}\0{_signature(turn)}")]

    def by_id(position: Position, turn: Message) -> list[bytes]:
        return _by_random_id(position.scope, turn) + of_imported(turn)

    def by_words(position: Position, turn: Message) -> list[bytes]:
        _, previous, asked = before[position]
        words = "user\0" + ((asked.typed_text or "\0".join(image.url for image in asked.images)) if asked else "")
        if turn.calls:
            return [_by_call(position.scope, call, words) for call in turn.calls if not re.match(_RANDOM_ID, call.id)]
        earlier = f"turn\0{_ids(previous)}\0{_signature(previous)}" if previous else ""
        if previous and any(re.match(_RANDOM_ID, call.id) for call in previous.calls):
            words = ""
        return [_hash(position.scope, f"answer\0{_signature(turn)}{earlier}{words}")]

    def by_place(position: Position, turn: Message) -> list[bytes]:
        return [before[position].place[:SIZE]]

    def newer(position: Position, turn: Message) -> list[bytes]:
        return [fingerprints.by_words(position.thread), fingerprints.by_words(position.round)]

    return (
        ladder.ID,
        Rung("exact", exact, is_certain=True, is_remembered=True),
        Rung("id", by_id, is_certain=True, is_remembered=True, rivals=(newer,)),
        *(rung._replace(rivals=(*rung.rivals, by_words)) for rung in (ladder.THREAD, ladder.ROUND)),
        ladder.PLACE,
        ladder.EARLIER_PLACE,
        Rung("round", by_words, is_remembered=True, rivals=(newer,)),
        Rung("place", by_place, ladder.begins, is_remembered=True, rivals=(ladder.PLACE.seek,)),
    )


def decoded(row: bytes) -> Message:
    item = json.loads(row.decode())
    calls = tuple([Call(call["id"], **call["function"]) for call in item.get("tool_calls", ())])
    return Message("assistant", item["content"], calls, reasoning=item["reasoning_content"])


def of_imported(turn: Message) -> list[bytes]:
    return _by_random_id(_NO_OWNER, turn)


def _locate(messages: Sequence[Message], scope: bytes) -> dict[int, _Before]:
    before = {}
    place, previous, asked = b"", None, None
    unhashed: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "assistant":
            place = sha256((place or scope) + utf8("".join(unhashed))).digest()
            before[index] = _Before(place, previous, asked)
            signature = _signature(message)
            previous, unhashed = message, [f"assistant{len(signature)}:", signature]
        else:
            text = message.text.strip()
            unhashed += (f"{message.role}{len(text)}:", text)
            unhashed += (f"image{len(image.url)}:{image.url}" for image in message.images)
            asked = message if message.role == "user" else asked
    return before


def _by_random_id(scope: bytes, turn: Message) -> list[bytes]:
    return [_by_call(scope, call) for call in turn.calls if re.match(_RANDOM_ID, call.id)]


def _by_call(scope: bytes, call: Call, words: str = "") -> bytes:
    return _hash(scope, f"call\0{call.id}\0{_call_signature(call)}{words}")


def _ids(turn: Message) -> str:
    return "\0".join([call.id for call in turn.calls])


def _signature(turn: Message) -> str:
    text = comparable_text(turn.text)
    return f"{len(text)}:{text}" + "".join(map(_call_signature, turn.calls))


def _call_signature(call: Call) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(value := _read_json(call.arguments.strip() or "{}"), dict):
            return f"{call.name}\0{_write_json(value)}\0"
    return f"{call.name}\0{_write_json({'input': call.arguments})}\0"


def _hash(base: bytes, text: str) -> bytes:
    return sha256(base + utf8(text)).digest()[:SIZE]
