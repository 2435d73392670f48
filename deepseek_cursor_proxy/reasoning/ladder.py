"""The ladder: which stored reply each turn of a request is, and what the turn then gets from it.

Each rung is one look-up for all the turns that are still unmatched. When in doubt, a turn stays unmatched.
"""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from ..chat import Call, Memo, Message
from ..clients import custom_tools
from ..clients.mirror import comparable_text, without_mirror
from ..errors import ProxyError
from ..system.jsontext import parse_object
from . import fingerprints
from .fingerprints import Located, Position, meaning

SHORTEST_DISTINCT_ANSWER = 50  # In characters. Shorter answers, such as "All tests pass.", recur in many chats.

_RANDOM_END = 16  # In characters.
_NO_ARGUMENTS: tuple[object, ...] = ({}, {custom_tools.PARAMETER: ""})
_STRING_OR_SPACE = r'(?s)("(?:[^"\\]+|\\.?)*"?)|\s+'


class StoredReply(NamedTuple):
    """A reply as the store returns it."""

    turn: Message
    is_interrupted: bool = False  # Stop, a broken stream or the token limit ended it.
    id: int | None = None  # It is None until the reply has been written.
    used_at: int = 0

    @property
    def payload(self) -> tuple[str | None, Memo]:
        """What a turn would get from it. Replies that differ in this dispute each other."""
        return self.turn.reasoning, self.turn.memo


# Gives the replies under each fingerprint, oldest first. An empty list means that some are there but cannot be read.
Lookup = Callable[[list[bytes]], Mapping[bytes, Sequence[StoredReply]]]
Seek = Callable[[Position, Message], list[bytes]]  # Gives the fingerprints to look under.


class Rung(NamedTuple):
    """One way to find a turn's reply."""

    name: str
    seek: Seek
    # Whether a reply under them could be this turn. None means that the fingerprint itself includes the turn.
    fits: Callable[[Message, StoredReply], bool] | None = None
    is_certain: bool = False  # Only the turn's own reply can be there, so no other turn competes for it.
    is_remembered: bool = False  # A reply that is found here is then also stored under the turn's fingerprints.
    rivals: tuple[Seek, ...] = ()  # Where else the turn's own reply may be. Those there can dispute, but never win.


class Turn(NamedTuple):
    """One turn of a request, and what the ladder has found for it so far."""

    at: int  # Its index among the request's messages.
    message: Message
    positions: tuple[Position, ...]  # Under the owner's scope, and then under any that it had before.
    reply: StoredReply | None = None
    rung: Rung | None = None
    is_foreign: bool = False  # Its ids say that another model made it, so it may only repeat a discarded reply.
    dispute: frozenset[object] = frozenset()  # The payloads that fit it. A lower rung may choose among these.


class Restoration(NamedTuple):
    """A request's messages with their reasoning, and what the accounts want to know about that."""

    messages: tuple[Message, ...]
    turns: Sequence[Turn] = ()
    located: Located | None = None  # It is None if the provider takes no reasoning.
    missing: int = 0  # Turns with calls whose reasoning is lost.
    refusal: ProxyError | None = None  # It is set if the request must not be sent.


def begins(turn: Message, reply: StoredReply) -> bool:
    """Whether the turn is the whole reply, or as much of it as reached the client before Stop. Ids do not count."""
    stored = reply.turn
    return (
        len(turn.calls) <= len(stored.calls)
        and comparable_text(stored.text).startswith(comparable_text(turn.text))
        and all(map(_call_begins, turn.calls, stored.calls))
    )


def begins_with_same_ids(turn: Message, reply: StoredReply) -> bool:
    pairs = zip(turn.calls, reply.turn.calls, strict=False)
    return all(call.id == own.id for call, own in pairs) and begins(turn, reply)


def _by_round(position: Position, turn: Message) -> list[bytes]:
    is_distinct = turn.calls or len(comparable_text(turn.text)) >= SHORTEST_DISTINCT_ANSWER
    return [fingerprints.by_words(position.round)] if is_distinct else []


def _if_one_round(position: Position, turn: Message) -> list[bytes]:
    """A chat of one round may be all that a summary has left of a longer one."""
    return [fingerprints.by_words(position.round)] if position.tails == (position.thread,) else []


# The whole history and the turn are as they were.
EXACT = Rung("exact", lambda position, turn: [fingerprints.exact(position, turn)], is_certain=True)
# A random call id survives any other change.
ID = Rung("id", fingerprints.by_id, is_certain=True)
# The typed words and the earlier turns survive a new system prompt and pruned tool results.
THREAD = Rung(
    "thread",
    lambda position, _: [fingerprints.by_words(position.thread)],
    begins_with_same_ids,
    rivals=(_if_one_round,),
)
# What follows the last user message survives a summary of all that came before it.
ROUND = Rung("round", _by_round, begins_with_same_ids)
# The history without its call ids survives a client that rewrites those.
PLACE = Rung("place", lambda position, _: [fingerprints.by_place(position)], begins, is_remembered=True)
# A turn with rewritten ids that was once found by its place is found again after the history has changed.
EARLIER_PLACE = Rung("place", lambda position, turn: [fingerprints.as_sent(position, turn)])
LOWER_RUNGS: tuple[Rung, ...] = (ID, THREAD, ROUND, PLACE, EARLIER_PLACE)


def match_exactly(messages: Sequence[Message], located: Located, lookup: Lookup) -> list[Turn]:
    """The first rung. Chats with identical histories cannot be told apart, so here the newest reply wins."""
    found, turns = lookup(list(located.exact.values())), []
    for at, position in located.positions.items():
        replies = found.get(located.exact[at])
        turns.append(Turn(at, messages[at], (position,), replies[-1] if replies else None, EXACT if replies else None))
    return turns


def match_on(rung: Rung, turns: list[Turn], lookup: Lookup) -> list[Turn]:
    """The turns, with what one of the lower rungs finds for those that are still unmatched."""
    sought = [(turn, _under([rung.seek], turn), _under(rung.rivals, turn)) for turn in turns if not turn.reply]
    if not (found := lookup([fingerprint for _, own, rivals in sought if own for fingerprint in (*own, *rivals)])):
        return turns
    # A reply that another turn of this chat already has is not this turn's.
    taken = set() if rung.is_certain else {turn.reply.id for turn in turns if turn.reply} - {None}
    changed, claims = {}, {}
    for turn, own, rivals in sought:
        if not (candidates := _fitting(turn, rung.fits, own, found, taken)):
            continue
        payloads = {
            reply.payload for reply in (*candidates, *_fitting(turn, begins_with_same_ids, rivals, found, taken))
        }
        if len(payloads) > 1:
            changed[turn.at] = turn._replace(dispute=frozenset(payloads))
        elif all(found.get(rival, True) for rival in rivals) and _is_evidence(turn, rung, candidates[-1]):
            claims[turn.at] = (turn, candidates)
    for turn, reply in _settled(list(claims.values()), rung):
        changed[turn.at] = Turn(turn.at, turn.message, turn.positions, reply, rung)
    return [changed.get(turn.at, turn) for turn in turns]


def _under(seeks: Sequence[Seek], turn: Turn) -> list[bytes]:
    return [
        fingerprint for seek in seeks for position in turn.positions for fingerprint in seek(position, turn.message)
    ]


def _fitting(
    turn: Turn,
    fits: Callable[[Message, StoredReply], bool] | None,
    wanted: list[bytes],
    found: Mapping[bytes, Sequence[StoredReply]],
    taken: Container[int | None],
) -> list[StoredReply]:
    return [
        reply
        for fingerprint in wanted
        for reply in found.get(fingerprint, ())
        if reply.id not in taken
        and (not turn.dispute or reply.payload in turn.dispute)
        and (fits is None or fits(turn.message, reply))
    ]


def _settled(claims: list[tuple[Turn, list[StoredReply]]], rung: Rung) -> list[tuple[Turn, StoredReply]]:
    """Without random ids, two turns of one chat can look alike. They get a reply only if the store has one for each."""
    if rung.is_certain:
        return [(turn, candidates[-1]) for turn, candidates in claims]
    groups: dict[Message, tuple[list[Turn], dict[StoredReply, None]]] = {}
    for turn, candidates in claims:
        claimants, copies = groups.setdefault(candidates[-1].turn, ([], {}))
        claimants.append(turn)
        copies.update(dict.fromkeys(reply for reply in candidates if reply.turn == candidates[-1].turn))
    enough = ((claimants, list(copies)) for claimants, copies in groups.values() if len(copies) >= len(claimants))
    return [pair for claimants, copies in enough for pair in zip(claimants, copies[-len(claimants) :], strict=True)]


def _is_evidence(turn: Turn, rung: Rung, reply: StoredReply) -> bool:
    sent, stored = turn.message, reply.turn
    if rung.is_certain:
        return True
    if turn.is_foreign:  # A gateway may have given our reply its ids, but then it has kept their random ends.
        ends = [call.id[-_RANDOM_END:] for call in stored.calls]
        return all(call.id[-_RANDOM_END:] in ends for call in sent.calls)
    # The typed words say nothing of the image beside them, and an empty turn says nothing at all.
    if turn.positions[0].follows_image and rung is not PLACE and not (sent.calls or comparable_text(sent.text)):
        return False
    # An empty turn, or a bare tool name under another id, is the beginning of too many finished replies.
    return (
        rung.fits is None
        or reply.is_interrupted
        or bool(comparable_text(sent.text))
        or not (comparable_text(stored.text) or stored.calls)
        or any(
            call.id == own.id or meaning(call.arguments) not in _NO_ARGUMENTS or _same(call, own)
            for call, own in zip(sent.calls, stored.calls, strict=False)
        )
    )


def _same(call: Call, stored: Call) -> bool:
    return call.arguments == stored.arguments or meaning(call.arguments) == meaning(stored.arguments)


def _call_begins(call: Call, stored: Call) -> bool:
    if call.name != stored.name:
        return False
    if _same(call, stored):
        return True
    sent, whole = call.arguments, stored.arguments
    if custom_tools.is_wrapped(whole):  # Both sides close the JSON around a custom tool's text, however short it is.
        sent = custom_tools.unwrap(sent) if custom_tools.is_wrapped(sent) else sent
        if custom_tools.unwrap(whole).startswith(sent):
            return True
    # A client may remove the spaces between JSON's tokens, and close the strings and brackets that Stop left open.
    sent, whole = (re.sub(_STRING_OR_SPACE, r"\1", arguments) for arguments in (sent, whole))
    return sent == "{}" or whole.startswith(sent if parse_object(whole) else sent.rstrip('"]}'))


def restored(turns: list[Turn]) -> list[Turn]:
    """Each matched turn with its reasoning. Where the client's wording means the same, the stored wording is used.

    The provider's context cache holds the stored wording.
    """
    originals: dict[str, set[str | None]] = {}
    for turn in turns:
        if turn.reply and turn.message.reasoning:
            originals.setdefault(turn.message.reasoning, set()).add(turn.reply.turn.reasoning)
    fillers = {own for own, stored in originals.items() if len(stored) > 1}  # Such as "tool call" on every turn.
    return [
        Turn(turn.at, _restored(turn.message, turn.reply.turn, fillers), *turn[2:]) if turn.reply else turn
        for turn in turns
    ]


def _restored(sent: Message, stored: Message, fillers: Container[str]) -> Message:
    reasoning = sent.reasoning
    if not reasoning or reasoning in fillers or _is_copy(reasoning, stored):
        reasoning = stored.reasoning
    text, calls = sent.text, sent.calls
    # The model continues a prefix from its last character, so that stays exactly as the client wrote it.
    if text != stored.text and not sent.is_prefix:
        if comparable_text(text) == comparable_text(stored.text):
            text = stored.text
        elif without_mirror(stored.text) == stored.text:  # The model wrote no such block, so this one is ours.
            text = without_mirror(text)
    if calls != stored.calls:
        calls = _in_stored_wording(calls, stored.calls)
    is_restored = not sent.reasoning or sent.reasoning != reasoning
    return sent._replace(reasoning=reasoning, text=text, calls=calls, is_restored=is_restored, memo=stored.memo)


def _is_copy(own: str, stored: Message) -> bool:
    """Whether a client's reasoning is blank, or is what we sent it. That may begin with an earlier attempt's."""
    if own == stored.reasoning:
        return True
    own, original = without_spaces(own), without_spaces(stored.reasoning or "")
    return own in ("", original) or (stored.memo.follows_other_reasoning and own.endswith(original))


def without_spaces(text: str) -> str:
    """The zero-width space is the one with which we break tags for the client."""
    return "".join(text.replace("\u200b", "").split())


def _in_stored_wording(calls: Sequence[Call], stored_calls: Sequence[Call]) -> tuple[Call, ...]:
    by_id = {stored.id: stored for stored in stored_calls}
    worded = []
    for number, call in enumerate(calls):
        stored = by_id.get(call.id) or (stored_calls[number] if number < len(stored_calls) else call)
        worded.append(Call(call.id, call.name, stored.arguments) if _same(call, stored) else call)
    return tuple(worded)
