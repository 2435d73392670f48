"""Rides out a provider's outage: by waiting, or by handing the request to the fallback that the user has named.

A plan's `other` is the second of the two models. How long a wait may last is for RetryPolicy in attempts.py to say.
"""

from ....errors import UpstreamError
from ....outcome import Attempt, Outcome
from .retry import MAX_BILLED, Retry

_SPENT = ("money", "quota")  # Waiting does not help with these causes, but another provider does.


def is_outage(error: UpstreamError) -> bool:
    """A fault of the request, such as a filtered word, a full context or a wrong key, is none."""
    return error.transient or error.cause in _SPENT


def wait_out_fault(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error = attempt.failure
    if not (error and error.transient):
        return None
    note = f"retried after {'a network failure' if error.__cause__ else error.status}"
    if attempt.reply.has_started:
        return Retry(note, attempt.base_plan, "break", notice=_break_notice(attempt, outcome))
    return Retry(note, attempt.base_plan, "fault", trouble=_trouble(error))


def switch_at_once(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """Skip the wait if the fallback has been tried, if one billed attempt is left, or after a timeout."""
    has_tried_fallback = any(one.plan.is_fallback for one in outcome.attempts)
    is_last_chance = sum(one.is_billed for one in outcome.attempts) >= MAX_BILLED - 1
    others = (one for one in outcome.attempts if one.plan.is_fallback != attempt.plan.is_fallback)
    if any(one.failure and one.ended_at + one.failure.retry_after > attempt.ended_at for one in others):
        return None  # The other has asked for a pause, which this one may not need.
    is_due = has_tried_fallback or is_last_chance or (attempt.error and attempt.error.status == 504)
    return fall_back(attempt, outcome) if is_due else None


def fall_back(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """Whatever is wrong with the fallback, the user's own choice may be tried. The reverse takes an outage."""
    error, plan, other = attempt.failure, attempt.base_plan, attempt.base_plan.other
    if not (error and other and (plan.is_fallback or is_outage(error))):
        return None
    there = [one.failure for one in outcome.attempts if one.plan.is_fallback == other.is_fallback]
    if there and there[-1] and not there[-1].transient:  # Two empty accounts must not send it back and forth.
        return None
    return Retry(
        f"{plan.label} failed ({error.status}), so {other.label} was asked",
        other._replace(other=plan._replace(other=None)),
        "switch",
        notice=_break_notice(attempt, outcome) if attempt.reply.has_started else "",
        trouble=_trouble(there[-1]) if there and there[-1] else "",
    )


def _break_notice(attempt: Attempt, outcome: Outcome) -> str:
    is_again = sum(one.reply.has_started for one in outcome.attempts) > 1
    return f"{attempt.plan.route.title} broke off{' again' if is_again else ''}, so the thinking starts afresh."


def _trouble(error: UpstreamError) -> str:
    if error.__cause__:
        return "cannot be reached"
    return f"{'limits requests' if error.status == 429 else 'is failing'} (HTTP {error.status})"
