"""The one loop that makes every attempt at a request, and the budget that says whether another is allowed.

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
from .repairs.retry import Retry

MAX_BILLED = 3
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
    outcome, budget = sending.outcome, Budget(sending)
    while True:
        # 1. Prepare the request, and send it.
        prepared = plan
        for prepare in (*for_images, *_in_use(BEFORE, sending)):
            prepared = prepare(prepared, outcome)
        attempt = outcome.begin(plan, prepared, body_of(prepared))
        yield from _output_of(attempt, sending)
        if attempt.reply.has_answer and not attempt.error:
            return

        # 2. It has failed, or has given no answer. Take the first repair that fits and that the budget allows.
        proposals = filter(None, (repair(attempt, outcome) for repair in _in_use(AFTER, sending)))
        retry = next(filter(None, map(budget.granted, proposals)), None)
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


class Budget:
    """Every rule about whether the latest attempt may be followed by another."""

    def __init__(self, sending: Sending) -> None:
        self._sending = sending
        self._mended = 0
        self._paid_for: set[str] = set()  # The reasons for which a billed attempt has been repeated.
        self._failing_since = 0.0
        self._pause = sending.limits.first_backoff
        self._has_told_of_wait = False

    def granted(self, retry: Retry) -> Retry | None:
        """The retry with its wait, or None if it is not allowed."""
        attempts = self._sending.outcome.attempts
        latest = attempts[-1]
        # Another attempt can continue the thinking that the client has seen, but it cannot take an answer back.
        if latest.reply.has_answer or (latest.error and latest.reply.has_text):
            return None
        if sum(attempt.is_billed for attempt in attempts) >= MAX_BILLED:
            return None
        # A whole prompt is paid for each time, and what a model has done twice it will do again. A network may not.
        if latest.is_billed and retry.reason in self._paid_for and retry.reason not in ("break", "switch"):
            return None
        if retry.reason == "refusal" and self._mended >= MAX_MENDED:
            return None
        granted = self._with_wait(retry, attempts) if retry.reason in ("fault", "break", "switch") else retry
        if granted:
            self._mended += retry.reason == "refusal"
            self._paid_for |= {retry.reason} if latest.is_billed else set()
        return granted

    def _with_wait(self, retry: Retry, attempts: Sequence[Attempt]) -> Retry | None:
        """There is one deadline. It starts with the first fault, and again once a model has been heard thinking."""
        latest, route, now = attempts[-1], retry.plan.route, time.monotonic()
        if latest.reply.has_started or not self._failing_since:
            self._failing_since = now if latest.reply.has_started else latest.began_at
        there = [attempt for attempt in attempts if attempt.plan.is_fallback == retry.plan.is_fallback]
        if not there:
            return retry  # A provider that has not been tried needs no pause.
        # The random part keeps parallel agents from all returning at the same moment.
        retry_after = there[-1].failure.retry_after if there[-1].failure else 0
        wait = max(there[-1].ended_at + retry_after - now, self._pause * random.uniform(0.75, 1))

        # Only Cursor's user can read why nothing comes. Other clients retry by themselves, and need the true status.
        # A provider that has never answered is more likely set up wrongly than down.
        request, short = retry.plan.request, self._sending.limits.retry_budget
        is_patient = request.stream and request.mirror and self._sending.connections[route.name].has_answered
        if retry.plan.spare and len(there) == len(attempts):
            patience = short  # Then the other model takes over.
        else:
            patience = max(self._sending.timeout if is_patient else 0, 2 * short if retry.plan.spare else short)
        if now + wait > self._failing_since + patience or wait >= self._sending.timeout:
            return None

        self._pause = min(2 * self._pause, short)
        if is_patient and not (retry.notice or self._has_told_of_wait):
            self._has_told_of_wait = True
            retry = retry._replace(notice=f"Waiting for {route.title}, which {retry.trouble}. Stop ends the wait.")
        return retry._replace(wait=wait)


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
                    connection.note_answer(plan, outcome.tell)
                if delta.finish and not reply.has_answer:
                    delta = delta._replace(finish="", usage=None)
                yield delta
    except ProxyError as error:
        attempt.error, attempt.ended_at = _without_frames(error), time.monotonic()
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
        reply.memo = reply.memo._replace(is_nearly_full=True)


def _ending(attempt: Attempt) -> Delta:
    if attempt.error:
        raise attempt.error
    return Delta(finish=attempt.reply.finish, usage=attempt.reply.usage, envelope=attempt.reply.envelope)


def _without_frames(error: ProxyError) -> ProxyError:
    """A traceback would keep the bytes of its request in memory, once for each attempt."""
    if error.__cause__:
        error.__cause__.with_traceback(None)
    return error.with_traceback(None)
