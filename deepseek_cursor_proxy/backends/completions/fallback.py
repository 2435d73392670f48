"""What a fallback means from one step of a chat to the next. repairs/outages.py makes the switch within a request."""

import time

from ...errors import UpstreamError, config_command
from ...models.plan import Plan
from ...outcome import Outcome
from ...reasoning.fingerprints import typed_words
from .connection import Diversion
from .repairs.outages import is_outage

STAY_SECONDS = 300  # For this long after a provider has failed, its chats go straight to its fallback.
FALLBACK_ADVICE = " To have another provider's model take over in an outage"


def with_chat_of(plan: Plan, substitute: Plan) -> Plan:
    """The fallback's plan with the plan's restored messages."""
    memo = substitute.memo._replace(in_place_of=plan.label)
    substitute = substitute._replace(messages=plan.messages, is_fallback=True, memo=memo)
    starts_thinking = substitute.thinking.enabled and not plan.thinking.enabled
    return substitute.with_reasoning_on_each_turn() if starts_thinking else substitute


def first_of(plan: Plan, substitute: Plan, diversion: Diversion | None) -> Plan:
    """The one to try first, which knows the other. Each switch loses a context cache, so few are made."""
    has_just_failed = diversion and time.time() - diversion.failed_at < STAY_SECONDS
    if has_just_failed or _is_fallbacks_round(plan):
        return substitute._replace(other=plan)
    return plan._replace(other=substitute)


def _is_fallbacks_round(plan: Plan) -> bool:
    """Whether the fallback made the last turn, and the user has typed nothing since."""
    for message in reversed(plan.messages):
        if message.role == "assistant" or (message.role == "user" and typed_words(message)):
            return message.memo.in_place_of == plan.label
    return False


def record_who_answered(outcome: Outcome, diversions: dict[bytes, Diversion], owner: bytes) -> None:
    answering, known, now = outcome.answering, diversions.get(owner), time.time()
    has_failed = any(attempt.failure and not attempt.plan.is_fallback for attempt in outcome.attempts)
    if answering and answering.plan.is_fallback:
        outcome.note(f"{answering.plan.label} answered as the fallback")
        if has_failed or known:
            failed_at = known.failed_at if known and not has_failed else now
            diversions[owner] = Diversion(answering.plan.label, known.since if known else now, failed_at, now)
    elif answering and not answering.error:
        diversions.pop(owner, None)


def explained(error: UpstreamError, outcome: Outcome) -> UpstreamError:
    """The error that ends a request: that of the user's own choice, with the fallback's, or with how to name one."""
    last = {attempt.plan.is_fallback: attempt for attempt in outcome.attempts if attempt.failure}
    if len(last) == 2 and (first := last[False].failure) and not outcome.attempts[-1].reply.has_text:
        error = first
        error.message += f" Its fallback, {last[True].plan.label}, has failed too: {last[True].failure}"
    elif False in last and is_outage(error) and not (route := last[False].plan.route).fallback_model:
        advice = config_command(route.setting("fallback_model"), "MODEL")
        error.message += f"{FALLBACK_ADVICE}, run {advice}."
    return error
