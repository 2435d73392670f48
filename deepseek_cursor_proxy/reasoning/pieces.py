"""Gives back the turns that a client has merged into one message, or split into several.

Only the stored replies can show where a turn began and ended, so clients/history.py cannot do this.
"""

from collections.abc import Sequence
from itertools import pairwise

from ..chat import Message
from ..clients.history import join_turns
from ..clients.mirror import comparable_text
from . import fingerprints
from .ladder import EXACT, Lookup, StoredReply, Turn, begins_with_same_ids, without_spaces


def separated(messages: Sequence[Message], turns: Sequence[Turn], lookup: Lookup) -> Sequence[Message]:
    """The messages, with each unmatched turn divided if its calls came from several stored replies."""
    suspects = [turn for turn in turns if not turn.reply and len(turn.message.calls) > 1 and not turn.message.reasoning]
    sought = {turn.at: [fingerprints.by_id(position, turn.message) for position in turn.positions] for turn in suspects}
    found = lookup([fingerprint for scopes in sought.values() for wanted in scopes for fingerprint in wanted])
    divided = list(messages)
    for at in sorted(sought, reverse=True):  # From the end, so that the earlier indexes stay valid.
        by_call = [
            {reply.turn for one in wanted for reply in found.get(one, ())} for wanted in zip(*sought[at], strict=True)
        ]
        sources = [replies.pop() for replies in by_call if len(replies) == 1]
        if len(sources) == len(messages[at].calls):
            end = at + 1 + len(sources)
            divided[at:end] = _divided(messages[at], messages[at + 1 : end], sources)
    return divided


def _divided(merged: Message, results: Sequence[Message], sources: Sequence[Message]) -> list[Message]:
    """The call, the result and the source at one index belong together."""
    numbers: dict[str, list[int]] = {}  # By the id of each source's first call.
    for number, source in enumerate(sources):
        numbers.setdefault(source.calls[0].id, []).append(number)
    texts = [sources[own[0]].text for own in numbers.values()]
    if _squeezed(merged.text) != "".join(map(_squeezed, texts)):  # The client has edited it, so it stays whole.
        texts = [merged.text] + [""] * (len(texts) - 1)
    messages = []
    for own, text in zip(numbers.values(), texts, strict=True):
        messages.append(merged._replace(text=text, calls=tuple(merged.calls[number] for number in own)))
        messages += [results[number] for number in own]
    return messages


def joined(messages: Sequence[Message], turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with the later pieces of each split turn moved into its first piece."""
    result = list(turns[:1])
    for before, turn in pairwise(turns):
        head = result[-1]
        found = head if head.reply else turn
        if found.reply and found.rung is not EXACT and (not turn.reply or turn.reply.turn == found.reply.turn):
            between = {message.role for message in messages[before.at + 1 : turn.at]}
            # After a tool's result, a message without calls is the model's next turn, even if it repeats the text.
            is_adjacent = not between or (between == {"tool"} and turn.message.calls)
            if is_adjacent and (whole := _as_one(head.message, turn.message, found.reply)):
                result[-1] = head._replace(message=whole, reply=found.reply, rung=found.rung)
                continue
        result.append(turn)
    return result


def _as_one(first: Message, second: Message, reply: StoredReply) -> Message | None:
    """Both pieces as one turn, if together they are the reply or a beginning of it."""
    whole, stored = join_turns(first, second), reply.turn
    # Some clients repeat the text beside each call. Anywhere else, a repeated text was said twice.
    text = _squeezed(whole.text if first.calls and second.calls else first.text + second.text)
    if second.is_prefix or not (second.text or second.calls) or not _squeezed(stored.text).startswith(text):
        return None
    # Random ids prove that the calls belong to the reply, even if the client has edited their arguments.
    random_ids = {call.id for call in stored.calls if fingerprints.is_random(call.id)}
    ids = [call.id for call in whole.calls]
    is_proven = random_ids.issuperset(ids) and len(set(ids)) == len(ids)
    if not (is_proven or begins_with_same_ids(whole._replace(text=""), reply)):
        return None
    return whole._replace(text=stored.text) if text == _squeezed(stored.text) else whole


def _squeezed(text: str) -> str:
    return without_spaces(comparable_text(text))
