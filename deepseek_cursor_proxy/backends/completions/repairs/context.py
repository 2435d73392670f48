"""Keeps a chat going whose context is full of the reasoning that we restored, by leaving the oldest of it out.

The client does not count that reasoning, so the provider can refuse before the client summarises. Each reply remembers
the *cut*, which is the last turn that lost its reasoning. So later steps make the same one, and keep the context cache.
"""

from binascii import crc32
from dataclasses import replace

from ....chat import Memo, Message, Plan, last_user_message
from ....errors import UpstreamError
from ....system.jsontext import utf8
from ..refusals import context_sizes
from .refused import Retry, with_less_reasoning

_HEADROOM = 0.2  # The share of the prompt to free beyond what is needed, so that one cut lasts for many steps.


def after_overflow(plan: Plan, error: UpstreamError) -> Retry | None:
    if error.cause != "context":
        return None
    already = _cut_of(plan)
    older = plan.messages[: max(last_user_message(plan.messages), 0)]
    spare = [
        (at, len(utf8(turn.reasoning)))
        for at, turn in enumerate(older)
        if at > already and turn.is_restored and turn.reasoning
    ]
    # Tokens are taken to be in step with bytes. If that frees too few, the next refusal cuts more.
    size = sum(len(utf8(text)) for text in with_cut(plan)[0].texts())
    limit, needed = context_sizes(error.message)
    excess = size * (1 - limit / needed) if 0 < limit < needed else 0
    if not spare or sum(length for _, length in spare) < excess / 2:
        return None
    wanted = excess + _HEADROOM * size
    cut = next((at for at, length in spare if (wanted := wanted - length) <= 0), spare[-1][0])
    return Retry("sent again with less of the oldest reasoning, because the context was full", replace(plan, cut=cut))


def with_cut(plan: Plan) -> tuple[Plan, Memo | None]:
    """The plan without the restored reasoning up to its cut, and what the reply must remember of that."""
    if (cut := _cut_of(plan)) < 0:
        return plan, None
    messages, count = list(plan.messages), 0
    for at, turn in enumerate(messages[: cut + 1]):
        if turn.is_restored and turn.reasoning:
            messages[at], count = with_less_reasoning(turn, ""), count + 1
    notes = (*plan.notes, f"the reasoning of the {count} oldest turn(s) is left out, so that the chat fits the context")
    return replace(plan, messages=tuple(messages), notes=notes), Memo(cut=_name_of(plan.messages[cut], plan))


def _cut_of(plan: Plan) -> int:
    """Its index, or -1. A summary that has removed that turn has removed the cut too, and each model has its own."""
    if plan.cut is not None:
        return plan.cut
    cuts = (turn.memo.cut for turn in reversed(plan.messages) if turn.memo.cut)
    if not (name := next((cut for cut in cuts if cut.rpartition(" ")[0] == plan.label), "")):
        return -1
    return next((at for at, turn in enumerate(plan.messages) if turn.is_restored and _name_of(turn, plan) == name), -1)


def _name_of(cut: Message, plan: Plan) -> str:
    checksum = crc32(utf8("\0".join((cut.reasoning or "", *(call.id for call in cut.calls)))))
    return f"{plan.label} {checksum:08x}"
