"""Gives back the one turn that a client split into several: text apart from calls, or one call at a time.

Only a stored reply can show that two messages were one, so this repair comes after the ladder.
"""

from collections import Counter
from itertools import pairwise

from ..chat.history import join_turns
from ..chat.mirror import comparable_text
from ..chat.request import Message
from .fingerprints import Turn, call_signature
from .ladder import Match, StoredReply


def rejoin(turns: list[Turn], matches: dict[int, Match], messages: list[Message]) -> set[int]:
    """Fold later pieces into the first, and return the indexes of the messages that are gone."""
    gone: set[int] = set()
    head = None
    for before, turn in pairwise(turns):
        if before.index not in gone:
            head = before
        assert head
        first, second = matches.get(head.index), matches.get(turn.index)
        if first and second and first.reply.encoded != second.reply.encoded:
            continue
        match = first or second
        between = messages[before.index + 1 : turn.index]
        if not match or match.rung == 1 or any(message.role != "tool" for message in between):
            continue
        if joined := _joined(head.message, turn.message, match.reply):
            head.message = messages[head.index] = joined
            matches[head.index] = match
            matches.pop(turn.index, None)
            gone.add(turn.index)
    return gone


def _joined(first: Message, second: Message, reply: StoredReply) -> Message | None:
    joined, stored = join_turns(first, second), reply.turn
    if len({call.id for call in joined.calls}) < len(joined.calls):
        return None
    if Counter(map(call_signature, joined.calls)) - Counter(map(call_signature, stored.calls)):
        return None
    text, stored_text = _squeezed(joined.text), _squeezed(stored.text)
    if text == stored_text:
        joined.text = stored.text
    return joined if stored_text.startswith(text) else None


def _squeezed(text: str) -> str:
    return "".join(comparable_text(text).split())
