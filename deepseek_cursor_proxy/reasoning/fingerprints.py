"""The short hashes under which a reply is stored and later sought. Each includes the *scope*, a hash of
the API key that owns the reply.

They are part of the store's format: after a change here, stored replies would no longer be found.
"""

import json
import re
import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from ..chat import Call, Message
from ..clients import custom_tools
from ..clients.mirror import comparable_text
from ..models.families import DEEPSEEKS_ID
from ..system.jsontext import is_deeper_than, utf8
from ..system.limits import MAX_JSON_DEPTH

SIZE = 16  # In bytes.
STEP_SIZE = 4  # Of each hash in `Located.steps`.
_TAILS = 3

# An id is random if it is too long to be made twice.
_RANDOM_ID = re.compile(
    rf"{DEEPSEEKS_ID}"
    r"|[0-9a-f]{16}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"  # vLLM's, or a UUID.
    # Before a counter, as in `functions.searchS3BucketObjects:1`, a long run may be just the tool's name.
    r"|[A-Za-z0-9]{20}(?!.*[:_.-][0-9]{1,3}\Z)"
)
# Clients add these blocks to a user's message, and later change or remove them.
_CONTEXT_BLOCK = re.compile(r"<(system[-_]reminder|environment_details)>.*?(?:</\1>|\Z)", re.DOTALL)
_CURSORS_SUMMARY = "[Previous conversation summary]"

# Numbers are read by value, because JavaScript returns 1.0 as 1. The tuple keeps 1 apart from `true`.
_read_json = json.JSONDecoder(
    parse_int=lambda number: (float(number) or 0.0,), parse_float=lambda number: (float(number) or 0.0,)
).raw_decode
_write_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Position(NamedTuple):
    """What comes before a turn in its chat, seen in several ways. docs/how-it-works.md says what each one survives."""

    scope: bytes  # The API key.
    history: bytes  # Every earlier message with its call ids, and the model and effort.
    place: bytes  # Every earlier message, without call ids.
    thread: bytes  # The typed words and the turns since the last turn with a random id, or else since the start.
    round: bytes  # The same, but since the last user message if that is later.
    tails: tuple[bytes, ...]  # What its thread would be if the chat began at each of the last few user messages.
    follows_image: bool = False  # There is one between the turn before and this one.


class Located(NamedTuple):
    """Where the turns of a request stand, by their index among its messages, and where its reply will stand."""

    positions: dict[int, Position]
    exact: dict[int, bytes]  # Each turn's fingerprint on the first rung, which the same pass yields.
    reply: Position
    steps: bytes  # A short hash of the chat up to each message. With it the accounts find where a chat has changed.


def scope_of(api_key: str) -> bytes:
    return sha256(b"scope:" + utf8(api_key)).digest()


def locate(messages: Sequence[Message], scope: bytes, model_settings: str) -> Located:
    """Hash the chat in one pass. Reasoning and the mirror are left out."""
    positions, exacts, steps = {}, {}, []
    everything = sha256(scope + b"place")
    place = everything.digest()
    tails: tuple[bytes, ...] = ()
    has_image = False
    earlier_turns, thread, round = scope + utf8(model_settings), scope + b"thread", scope + b"round"
    for index, message in enumerate(messages):
        if message.role == "assistant":
            positions[index] = position = Position(scope, earlier_turns + place, place, thread, round, tails, has_image)
            has_image = False
            text = comparable_text(message.text)
            identity, random_id = _identity(text, message.calls)
            exacts[index] = earlier_turns = _hash(b"exact", position.history, identity)
            if random_id:  # No other chat has this id, so nothing before it is needed to tell chats apart.
                thread = round = scope + utf8(random_id)
                tails = ()
            else:
                thread, round = _hash(b"turn", thread, identity), _hash(b"turn", round, identity)
                tails = tuple([_hash(b"turn", tail, identity) for tail in tails])
            for call in message.calls:
                text += f"\0{call.name}\0{call.arguments}"
        else:
            text = message.text.strip()
            if message.role == "user" and (words := utf8(typed_words(message))):
                thread, round = _hash(b"words", thread, words), _hash(b"round", scope, words)
                tails = tuple([_hash(b"words", tail, words) for tail in (*tails[1 - _TAILS :], scope + b"thread")])
            if message.parts:
                text, has_image = text + _images(message), True
        everything.update(utf8(f"{message.role}{len(text)}:{text}"))
        place = everything.digest()
        steps.append(place[:STEP_SIZE])
    reply = Position(scope, earlier_turns + place, place, thread, round, tails)
    return Located(positions, exacts, reply, b"".join(steps))


def exact(position: Position, turn: Message) -> bytes:
    return _hash(b"exact", position.history, _identity(comparable_text(turn.text), turn.calls)[0])


def by_id(position: Position, turn: Message) -> list[bytes]:
    return [_hash(b"id", position.scope, utf8(f"{id}\0{name}")) for id, name, _ in turn.calls if is_random(id)]


def by_words(thread_or_round: bytes) -> bytes:
    return _hash(b"after", thread_or_round)


def by_place(position: Position) -> bytes:
    return position.place[:SIZE]


def as_sent(position: Position, turn: Message) -> bytes:
    """This turn, with the ids that the client has given it, in this thread."""
    return _hash(b"as sent", position.thread, _identity(comparable_text(turn.text), turn.calls)[0])


def as_recovered(position: Position, turn: Message) -> bytes:
    """Marks a turn that the user has let go on without its reasoning."""
    return _hash(b"recovered", (by_id(position, turn) or [as_sent(position, turn)])[0])


def of_note(scope: bytes, name: str) -> bytes:
    return _hash(b"note", scope, utf8(name))


def of_reply(position: Position, turn: Message) -> list[bytes]:
    """Every fingerprint by which a reply may later be sought, the exact one first.

    A turn's own reply is then among its candidates on every rung. A look-alike can dispute it, but never replace it.
    """
    # A summary may leave only the chat's last rounds. `round` stands for the very last, so that tail is left out.
    threads = (position.thread, position.round, *position.tails[:-1])
    in_context = (*map(by_words, threads), by_place(position))
    return list(dict.fromkeys((exact(position, turn), *by_id(position, turn), *in_context)))


def of_matched(position: Position, turn: Message, stored: Message) -> list[bytes]:
    """The fingerprints that a stored reply gains once it has been found for this turn."""
    has_other_ids = not {call.id for call in turn.calls} <= {call.id for call in stored.calls}
    return of_reply(position, turn) + ([as_sent(position, turn)] if has_other_ids else [])


def is_random(call_id: str) -> bool:
    return _RANDOM_ID.search(call_id[-200:]) is not None


def with_random_part(call_id: str) -> str:
    """A random id survives every edit of a chat, and a counted one such as `read_0` does not."""
    return call_id if is_random(call_id) else f"{call_id}__{secrets.token_hex(8)}"


def without_random_part(call_id: str) -> str:
    return re.sub(r"__[0-9a-f]{16}\Z", "", call_id) if "__" in call_id else call_id


def typed_words(message: Message) -> str:
    """What the user typed in a message, without the context that the client has added. It is "" if all is context."""
    words = message.typed_text
    if words.startswith("<user_info>") and _CURSORS_SUMMARY not in words:  # Cursor opens each chat with this.
        return ""
    # Cursor may re-encode or drop an earlier image, so images count only where there are no words.
    return _CONTEXT_BLOCK.sub("", words).strip() or _images(message)


def meaning(arguments: str) -> object:
    """A call's arguments as a value that is equal however a client has spaced, ordered or escaped them."""
    text = arguments.strip() or "{}"
    try:
        value, end = _read_json(text)
    except (ValueError, RecursionError):
        value, end = None, 0
    # Python cannot compare values that are nested very deeply, and only a long text can hold one.
    if end == len(text) and isinstance(value, dict) and (end < 500 or not is_deeper_than(value, MAX_JSON_DEPTH)):
        return value
    # Anything else is taken for a custom tool's bare text, which comes back so once that tool is no longer offered.
    return {custom_tools.PARAMETER: arguments}


def _identity(text: str, calls: Sequence[Call]) -> tuple[bytes, str]:
    """What a turn says and does, and its first random id. Such an id stands for its arguments, which stay unparsed."""
    identity, random_id = f"{len(text)}:{text}", ""
    for id, name, arguments in calls:
        identity += f"\0{id}\0{name}\0"
        if is_random(id):
            random_id = random_id or id
        else:
            identity += _write_json(meaning(arguments))
    return utf8(identity), random_id


def _images(message: Message) -> str:
    return "".join(f"\0image{image.url}{image.file_id}" for image in message.images)


def _hash(kind: bytes, base: bytes, addition: bytes = b"") -> bytes:
    return sha256(kind + base + addition).digest()[:SIZE]
