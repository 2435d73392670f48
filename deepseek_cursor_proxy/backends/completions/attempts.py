"""The one loop that makes every attempt at a request, and the policy that says whether another is allowed.

The repairs are the three tables in repairs/__init__.py. `Attempt.is_billed` says which attempts cost money.
"""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from ...chat import Delta, Deltas
from ...errors import ProxyError, UpstreamError
from ...models.plan import Plan
from ...outcome import Attempt, Outcome
from ...system.cancellation import Cancellation
from ...system.limits import Limits
from .body import body_of
from .connection import Connection
from .refusals import check_room
from .repairs import AFTER, ALWAYS, BEFORE, DURING, Before
from .repairs.retry import MAX_BILLED, Retry

MAX_MENDED = 5  # One request can meet a retired name, two limits and a full context.
NEARLY_FULL = 0.85  # This share of a model's window leaves a few steps in which to summarise.

Repair = TypeVar("Repair")


class Sending(NamedTuple):
    """What the attempts at one request work with."""

    outcome: Outcome
    cancellation: Cancellation
    connections: Mapping[str, Connection]  # By the name of their route.
    limits: Limits
    timeout: float  # The `request_timeout` setting.
    may_repair: bool  # The `repair_replies` setting.


def answer(plan: Plan, sending: Sending, for_images: Sequence[Before] = ()) -> Deltas:
    outcome, policy = sending.outcome, RetryPolicy(sending)
    while True:
        # 1. Prepare the request, and send it.
        prepared = plan
        for prepare in (*for_images, *_in_use(BEFORE, sending)):
            prepared = prepare(prepared, outcome)
        attempt = outcome.begin(plan, prepared, body_of(prepared))
        yield from _output_of(attempt, sending)
        if attempt.reply.has_answer and not attempt.error:
            return

        # 2. It has failed, or has given no answer. Take the first repair that fits and that the policy grants.
        proposals = filter(None, (repair(attempt, outcome) for repair in _in_use(AFTER, sending)))
        retry = next(filter(None, map(policy.granted, proposals)), None)
        if not retry:
            yield _ending(attempt)
            return

        # 3. Say so, wait if need be, and go round again.
        outcome.notes[retry.note] += 1
        if retry.notice:
            outcome.tell(retry.notice)
            yield Delta()  # The model has said nothing new, but the user should read why before the wait.
        sending.cancellation.sleep(retry.wait)
        plan = retry.plan


class RetryPolicy:
    """Every rule about whether the latest attempt at one request may be followed by another."""

    def __init__(self, sending: Sending) -> None:
        self._sending = sending
        self._attempts = sending.outcome.attempts
        self._mended = 0
        self._paid_for: set[str] = set()  # The reasons for which a billed attempt has been repeated.
        self._failing_since = 0.0
        self._pause = sending.limits.first_backoff
        self._has_told_of_wait = False

    def granted(self, retry: Retry) -> Retry | None:
        """The retry with its wait, or None if it is not allowed."""
        latest = self._attempts[-1]
        # Another attempt can continue the thinking that the client has seen, but it cannot take an answer back.
        if latest.reply.has_answer or (latest.error and latest.reply.has_text):
            return None
        if sum(attempt.is_billed for attempt in self._attempts) >= MAX_BILLED:
            return None
        # A whole prompt is paid for each time, and what a model has done twice it will do again. A network may not.
        if latest.is_billed and retry.reason in self._paid_for and retry.reason not in ("break", "switch"):
            return None
        if retry.reason == "mend" and self._mended >= MAX_MENDED:
            return None
        granted = self._with_wait(retry) if retry.reason in ("fault", "break", "switch") else retry
        if granted and retry.reason == "mend":
            self._mended += 1
        if granted and latest.is_billed:
            self._paid_for.add(retry.reason)
        return granted

    def _with_wait(self, retry: Retry) -> Retry | None:
        """There is one deadline. It starts with the first fault, and again once a model has been heard thinking."""
        latest, now = self._attempts[-1], time.monotonic()
        if latest.reply.has_started:
            self._failing_since = now
        self._failing_since = self._failing_since or latest.began_at
        at_same_model = [attempt for attempt in self._attempts if attempt.plan.is_fallback == retry.plan.is_fallback]
        if not at_same_model:
            return retry  # A model that has not been tried needs no pause.

        last = at_same_model[-1]
        allowed_at = last.ended_at + (last.failure.retry_after if last.failure else 0)
        # The random part keeps parallel agents from all returning at the same moment.
        wait = max(allowed_at - now, self._pause * random.uniform(0.75, 1))
        patience = self._patience(retry.plan, is_other_untried=at_same_model == self._attempts)
        if now + wait > self._failing_since + patience or wait >= self._sending.timeout:
            return None

        self._pause = min(2 * self._pause, self._sending.limits.retry_budget)
        if self._may_wait_long(retry.plan) and not (retry.notice or self._has_told_of_wait):
            self._has_told_of_wait = True
            notice = f"Waiting for {retry.plan.route.title}, which {retry.trouble}. Stop ends the wait."
            retry = retry._replace(notice=notice)
        return retry._replace(wait=wait)

    def _patience(self, plan: Plan, is_other_untried: bool) -> float:
        """For how many seconds the faults may go on."""
        short = self._sending.limits.retry_budget
        if plan.other and is_other_untried:
            return short  # Then `fall_back` is the first row that is granted.
        short_for_each_model = 2 * short if plan.other else short
        return max(self._sending.timeout if self._may_wait_long(plan) else 0, short_for_each_model)

    def _may_wait_long(self, plan: Plan) -> bool:
        """Only Cursor's user can read why nothing comes. Other clients retry by themselves, and need the true status.

        A provider that has never answered is more likely set up wrongly than down.
        """
        has_answered = any(self._sending.connections[one.route.name].has_answered for one in (plan, plan.other or plan))
        return bool(plan.request.stream and plan.request.mirror and has_answered)


def _in_use(table: Sequence[Repair], sending: Sending) -> list[Repair]:
    return [repair for repair in table if sending.may_repair or repair in ALWAYS]


def _output_of(attempt: Attempt, sending: Sending) -> Deltas:
    """What the model says. An error stays in the attempt, and so does a finish that follows no answer."""
    plan, reply, outcome = attempt.plan, attempt.reply, sending.outcome
    connection = sending.connections[plan.route.name]
    sending.cancellation.note_attempt()
    try:
        with closing(connection.exchange(attempt, sending.cancellation, outcome.note)) as received:
            deltas: Iterator[Delta] = received
            for repair in _in_use(DURING, sending):
                deltas = repair(deltas, plan, outcome)
            for delta in deltas:
                if delta.finish:
                    _check_ending(delta, attempt)
                is_first = not reply.has_started
                reply.add(delta)
                if is_first and reply.has_started:
                    connection.record_answer(plan, outcome.tell)
                if delta.finish and not reply.has_answer:
                    delta = delta._replace(finish="", usage=None)
                yield delta
    except ProxyError as error:
        attempt.error, attempt.ended_at = _without_frames(error), time.monotonic()
        # A stream that has been silent for all of `request_timeout` is an outage too, where a fallback can take over.
        if error.code == "upstream_timeout" and plan.other and plan.request.stream and not reply.has_answer:
            sending.cancellation.withdraw(error)
            attempt.error = UpstreamError(error.message, status=error.status)
        sending.cancellation.check()


def _check_ending(finish: Delta, attempt: Attempt) -> None:
    plan, reply = attempt.plan, attempt.reply
    is_empty = not (reply.size or finish._replace(finish="").has_output)
    if is_empty and finish.finish == "stop" and not plan.may_be_empty:
        raise UpstreamError(f"{plan.route.title} sent an empty answer. Send the message again.", usage=finish.usage)
    if is_empty and finish.finish == "length":
        check_room(finish.usage, attempt.body.get("max_tokens"), plan.route)
    prompt_tokens = (finish.usage or {}).get("prompt_tokens")
    if plan.window and type(prompt_tokens) is int and prompt_tokens >= NEARLY_FULL * plan.window:
        reply.memo = reply.memo._replace(nearly_full=plan.window)


def _ending(attempt: Attempt) -> Delta:
    if attempt.error:
        raise attempt.error
    return Delta(finish=attempt.reply.finish, usage=attempt.reply.usage, envelope=attempt.reply.envelope)


def _without_frames(error: ProxyError) -> ProxyError:
    """A traceback would keep the bytes of its request in memory, once for each attempt."""
    if error.__cause__:
        error.__cause__.with_traceback(None)
    return error.with_traceback(None)
