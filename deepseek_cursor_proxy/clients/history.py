"""Repairs a history so that every call is followed by exactly one result.

A client resends a broken history on every turn, so repairs are deterministic and lose no text.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise

from ..chat import PART_SEPARATOR, Call, Message, Note, ignore
from ..errors import counted

NO_RESULT = "[No result was recorded for this call.]"
STRAY_RESULT = "[The result of a tool call that is not in this conversation:]"


def repair(messages: Sequence[Message], note: Note = ignore) -> tuple[Message, ...]:
    # Each call holds a slot after its turn until its result takes that slot, however late it comes.
    slots: list[Message | Call] = []
    slots_by_id: dict[str, list[int]] = {}
    latest: list[tuple[str, int]] = []  # The last turn's calls: the client's id for each, and its slot.
    strays = 0
    joined = _with_pieces_joined(messages)
    for message in joined:
        if message.role == "tool":
            strays += not _place_result(message, slots, slots_by_id, latest)
            continue
        if message.is_prefix and message is not joined[-1]:  # The model can continue only the last turn.
            message = message._replace(is_prefix=False)
        slots.append(message)
        if message.calls:
            latest = _open_slots(message, slots, slots_by_id)
    unanswered = [index for index, slot in enumerate(slots) if isinstance(slot, Call)]
    if unanswered:
        note(f"{counted(len(unanswered), 'tool call')} had no result")
    if strays:
        note(f"{counted(strays, 'tool result')} had no call, and went up as text")
    repaired = [Message("tool", NO_RESULT, call_id=slot.id) if isinstance(slot, Call) else slot for slot in slots]
    return tuple(repaired)


def _open_slots(turn: Message, slots: list[Message | Call], slots_by_id: dict[str, list[int]]) -> list[tuple[str, int]]:
    """Give each of the turn's calls a slot and an id of its own."""
    turn_slot, opened = len(slots) - 1, []
    first_with_id: dict[str, Call] = {}
    kept = []
    for call in turn.calls:
        client_id = call.id
        twin = first_with_id.setdefault(client_id, call)
        if twin is call:
            slots_by_id[client_id] = []
        elif client_id and twin == call:
            continue
        if twin is not call or not client_id:
            call = call._replace(id=f"unnamed_{len(slots)}")
        slots_by_id[client_id].append(len(slots))
        opened.append((client_id, len(slots)))
        slots.append(call)
        kept.append(call)
    if tuple(kept) != turn.calls:
        slots[turn_slot] = turn._replace(calls=tuple(kept))
    return opened


def _place_result(
    result: Message,
    slots: list[Message | Call],
    slots_by_id: dict[str, list[int]],
    latest: list[tuple[str, int]],
) -> bool:
    if result.call_id and result.call_id in slots_by_id:
        candidates = slots_by_id[result.call_id]
    else:  # Where either side has no id, the tool's name and then the order decide.
        candidates = [
            index
            for client_id, index in latest
            if not (client_id and result.call_id) and result.name in ("", slots[index].name)
        ]
    for index in candidates:
        call = slots[index]
        if isinstance(call, Call):
            slots[index] = result if result.call_id == call.id else result._replace(call_id=call.id)
            return True
    parts = (STRAY_RESULT, *result.parts) if result.parts else ()
    slots.append(Message("user", STRAY_RESULT + PART_SEPARATOR + result.text, parts=parts))
    return False


def _with_pieces_joined(messages: Sequence[Message]) -> Sequence[Message]:
    """Join neighbouring assistant messages whose shape alone proves that they were one turn.

    Where only the store can tell, reasoning/pieces.py does it.
    """
    if not any(first.role == second.role == "assistant" for first, second in pairwise(messages)):
        return messages
    runs = [list(run) for _, run in groupby(messages, key=lambda message: message.role)]
    joined: list[Message] = []
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        answered = {message.call_id for message in following if message.role == "tool"}
        joined.append(run[0])
        for message in run[1:]:
            if message.role == "assistant" and _is_unfinished(joined[-1], answered):
                joined[-1] = join_turns(joined[-1], message)
            else:
                joined.append(message)
    return joined


def _is_unfinished(turn: Message, answered_later: set[str]) -> bool:
    if turn.calls:
        return any(call.id in answered_later for call in turn.calls)
    return bool((turn.reasoning or "").strip()) and not turn.text


def join_turns(first: Message, second: Message) -> Message:
    texts = dict.fromkeys(filter(None, (first.text, second.text)))  # Some clients repeat it on each piece.
    reasoning = "".join(dict.fromkeys(filter(None, (first.reasoning, second.reasoning))))
    return first._replace(
        text=PART_SEPARATOR.join(texts),
        calls=first.calls + second.calls,
        reasoning=None if first.reasoning is second.reasoning is None else reasoning,
        parts=first.parts + second.parts,
        name=first.name or second.name,
        is_prefix=second.is_prefix,
        server_tool_calls=first.server_tool_calls or second.server_tool_calls,
    )
