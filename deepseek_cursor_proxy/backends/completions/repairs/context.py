"""Keeps a chat going whose context is full of the reasoning that we restored, by leaving the oldest of it out.

The client does not count that reasoning, so the provider can refuse before the client summarises. Each reply remembers
the *cut*, which is the last turn that lost its reasoning. So later steps make the same one, and keep the context cache.
"""

from binascii import crc32
from collections import Counter
from collections.abc import Iterator

from ....chat import last_user_message
from ....errors import counted
from ....models.plan import Plan
from ....outcome import Attempt, Outcome
from ....system.jsontext import utf8
from ..refusals import context_sizes
from .retry import Retry

_HEADROOM = 0.2  # The share of the prompt to free beyond what is needed, so that one cut lasts for many steps.
_AMPLE_ROOM = 32_000  # In tokens. With less, a whole answer is worth more than old reasoning.
_LAST_ROOM = 2000  # With fewer tokens, the model would be cut off while it thinks.


def use_ample_room(attempt: Attempt, outcome: Outcome) -> Retry | None:
    return _with_room_left(attempt, _AMPLE_ROOM)


def use_last_room(attempt: Attempt, outcome: Outcome) -> Retry | None:
    return _with_room_left(attempt, _LAST_ROOM)


def _with_room_left(attempt: Attempt, least: int) -> Retry | None:
    """The chat itself fits, but not together with the room that `max_tokens` asks for."""
    error, plan = attempt.failure, attempt.base_plan
    if not error or error.cause != "context" or "max_tokens" in plan.route.extra_body:  # That wins over ours.
        return None
    context, prompt = context_sizes(error.message)
    room = context - prompt
    if not least <= room < attempt.body.get("max_tokens", room + 1):
        return None
    note = f"sent again with max_tokens {room}, which is the room left in the context"
    return Retry(note, plan._replace(parameters=plan.parameters | {"max_tokens": room}))


def cut_oldest(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error, plan = attempt.failure, attempt.base_plan
    if not error or error.cause != "context":
        return None
    already = _cut_of(plan)
    older = plan.messages[: max(last_user_message(plan.messages), 0)]
    removable = [
        (at, len(utf8(turn.reasoning)))
        for at, turn in enumerate(older)
        if at > already and turn.is_restored and turn.reasoning
    ]
    # Tokens are taken to be in step with bytes. If that frees too few, the next refusal cuts more.
    size = sum(len(utf8(text)) for text in attempt.plan.texts())
    limit, needed = context_sizes(error.message)
    excess = size * (1 - limit / needed) if 0 < limit < needed else 0
    if not removable or sum(length for _, length in removable) < excess / 2:
        return None
    wanted = excess + _HEADROOM * size
    cut = next((at for at, length in removable if (wanted := wanted - length) <= 0), removable[-1][0])
    return Retry("sent again with less of the oldest reasoning, because the context was full", plan._replace(cut=cut))


def keep_cut(plan: Plan, outcome: Outcome) -> Plan:
    """The plan without the restored reasoning up to its cut, and with the cut's name for the reply to remember."""
    cut = _cut_of(plan)
    if cut < 0:
        return plan
    messages, count = list(plan.messages), 0
    for at, turn in enumerate(messages[: cut + 1]):
        if turn.is_restored and turn.reasoning:
            messages[at], count = turn.with_less_reasoning(""), count + 1
    outcome.note(f"the reasoning of the oldest {counted(count, 'turn')} is left out, so that the chat fits the context")
    name = next(name for at, name in _names(plan) if at == cut)
    return plan._replace(messages=tuple(messages), memo=plan.memo._replace(cut=name))


def _cut_of(plan: Plan) -> int:
    """Its index, or -1. A summary that has removed that turn has removed the cut too, and each model has its own."""
    if plan.cut is not None:
        return plan.cut
    cuts = (turn.memo.cut for turn in reversed(plan.messages) if turn.memo.cut)
    wanted = next((cut for cut in cuts if cut.rpartition(" ")[0] == plan.label), "")
    return next((at for at, name in _names(plan) if name == wanted), -1) if wanted else -1


def _names(plan: Plan) -> Iterator[tuple[int, str]]:
    """The index and the name of each restored turn. Reasoning such as "Done." recurs, so a name says which time."""
    seen = Counter[int]()
    for at, turn in enumerate(plan.messages):
        if turn.is_restored:
            checksum = crc32(utf8("\0".join((turn.reasoning or "", *(call.id for call in turn.calls)))))
            seen[checksum] += 1
            yield at, f"{plan.label} {checksum:08x}" + (f"#{seen[checksum]}" if seen[checksum] > 1 else "")
