"""The one loop that makes every attempt at a request: again after a fault that may pass, and again with a repair.

An attempt is followed by another only while the client has seen none of it, or where the next one continues it.
"""

import random
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from ...chat import Attempt, Delta, Memo, Plan, Reply
from ...errors import ClientLeft, ProxyError, UpstreamError
from ...reasoning.fingerprints import typed_words
from ...system.cancellation import Cancellation
from ...system.jsontext import encode
from ...system.limits import Limits
from .. import Deltas
from .body import body_of, maker_of_details
from .refusals import refusal
from .repairs import context
from .repairs import refused as repairs
from .repairs.markup import with_leaked_calls
from .repairs.refused import Retry
from .stream import StreamReader

MAX_BILLED = 3
MAX_MENDED = 5  # Refusals. One request can meet a retired name, two limits and a full context.
_AFTER_FINISH_SECONDS = 5  # Only the usage and [DONE] are still to come.

Fit = Callable[[Plan], Generator[Delta, None, Plan]]  # Gives the plan with its images in a form that the model takes.


class Attempts:
    """The attempts at one request."""

    def __init__(self, may_repair: bool, limits: Limits, cancellation: Cancellation) -> None:
        self.has_output = False  # Whether the current attempt has given any.
        self._may_repair = may_repair
        self._limits = limits
        self._cancellation = cancellation
        self._paid_for: list[str] = []  # Why each billed attempt was followed by another. No reason counts twice.
        self._mended = 0
        self._deadline = 0.0  # For passing faults. It starts with the first attempt that meets one.
        self._backoff = limits.first_backoff
        self._stall: Delta | None = None  # The finish of an answer that the current attempt is asked to continue.

    def answer(self, plan: Plan, fit: Fit | None = None) -> Deltas:
        first, noted = plan, set[str]()
        while True:
            fitted = yield from self._fitted(plan, fit)
            yield from (Delta(note=note) for note in fitted.notes if note not in first.notes and note not in noted)
            noted.update(fitted.notes)

            attempt, self.has_output = Attempt(fitted, body_of(fitted)), False
            yield Delta(attempt=attempt)
            self._cancellation.note_attempt()
            try:
                retry = yield from self._relay(attempt, plan)
            except UpstreamError as error:
                self._cancellation.check()
                retry = None if self.has_output else self._after_failure(attempt, plan, error)
                if not retry and self._stall and not self.has_output:  # The answer stands as the model ended it.
                    yield self._stall._replace(note=f"it did not go on: {error.message}")
                elif not retry:
                    raise
            finally:
                if self.has_output:  # The provider has accepted whatever was mended.
                    _remember(first, plan)
            if not retry:
                return
            yield Delta(note=retry.note)
            self._cancellation.sleep(retry.wait)
            plan = retry.plan

    def _fitted(self, plan: Plan, fit: Fit | None) -> Generator[Delta, None, Plan]:
        """The plan as the model can take it. The deltas say what the reply must remember for the next step."""
        plan = (yield from fit(plan)) if fit else plan
        if plan.family.has_details:
            yield Delta(memo=Memo(maker=maker_of_details(plan)))
        if not self._may_repair:
            return plan
        plan, memo = context.with_cut(plan)
        yield Delta(memo=memo)
        return repairs.without_loops(plan)

    def _relay(self, attempt: Attempt, plan: Plan) -> Generator[Delta, None, Retry | None]:
        """Pass one attempt's deltas on. If it is to be followed by another, hold its finish back and say how."""
        written, retry = Reply(), None
        written.memo = Memo(maker=maker_of_details(plan))
        with closing(_exchange(attempt, self._cancellation)) as deltas:
            for delta in self._repaired(deltas, attempt.plan):
                written.add(delta)
                if delta.finish:
                    attempt.usage = delta.usage
                    delta, retry = self._after_finish(attempt, plan, delta, written)
                self.has_output = self.has_output or delta.has_output
                yield delta
        return retry

    def _repaired(self, deltas: Iterator[Delta], plan: Plan) -> Iterator[Delta]:
        mends = self._may_repair and plan.family.is_repaired
        offered = plan.tools.offered if mends and plan.family.leaks_markup else ()
        deltas = with_leaked_calls(repairs.until_a_loop(deltas) if mends else deltas, offered, plan.texts())
        return repairs.as_next_paragraph(deltas) if self._stall else deltas

    def _after_finish(self, attempt: Attempt, plan: Plan, finish: Delta, written: Reply) -> tuple[Delta, Retry | None]:
        """What the client gets of an attempt's last delta, and how to ask again if the model has slipped."""
        if not written.size and finish.finish == "stop" and not (self._stall or plan.may_be_empty):
            raise UpstreamError(f"{plan.route.title} sent an empty answer. Send the message again.")
        turn, retry = written.turn(), None
        has_answer = bool(turn.text.strip() or turn.calls or written.extras or self._stall)
        if self._may_repair and plan.family.is_repaired:
            if not has_answer:
                retry = self._if_affordable(attempt, "no answer", repairs.after_no_answer(plan, finish.finish))
            elif retry := self._if_affordable(attempt, "stall", repairs.after_stall(plan, turn, finish.finish)):
                self._stall = Delta(finish="stop", envelope=finish.envelope)
        if not retry:
            return finish.with_note(repairs.remark(finish.finish, has_answer)), None
        # The next attempt continues what the client gets. A whole reply without an answer starts afresh.
        return finish._replace(finish="", usage=None) if plan.request.stream or has_answer else Delta(), retry

    def _after_failure(self, attempt: Attempt, plan: Plan, error: UpstreamError) -> Retry | None:
        attempt.is_billed = bool(attempt.usage) or (attempt.is_billed and not error.is_refusal)
        mended = repairs.after_refusal(plan, attempt, error)
        if not (mended or self._stall):  # Our own request to go on would make the current round look like an old one.
            mended = context.after_overflow(plan, error)
        if mended and self._may_repair and self._mended < MAX_MENDED:
            self._mended += 1
            return self._if_affordable(attempt, "refusal", mended)
        self._deadline = self._deadline or self._cancellation.attempted_at + self._limits.retry_budget
        # The random part keeps parallel agents from all returning at the same moment.
        wait, self._backoff = max(error.retry_after, self._backoff * random.uniform(0.75, 1)), self._backoff * 2
        if not error.transient or time.monotonic() + wait > self._deadline or wait >= plan.route.timeout:
            return None
        note = f"retried after {'a network failure' if error.__cause__ else error.status}"
        return self._if_affordable(attempt, "fault", Retry(note, plan, wait))

    def _if_affordable(self, attempt: Attempt, reason: str, retry: Retry | None) -> Retry | None:
        """A billed attempt costs a whole prompt. So each reason repeats one only once, up to MAX_BILLED in all."""
        if not retry or not attempt.is_billed:
            return retry
        if reason in self._paid_for or len(self._paid_for) + 1 == MAX_BILLED:
            return None
        self._paid_for.append(reason)
        return retry


def _remember(first: Plan, accepted: Plan) -> None:
    if accepted.lesson != first.lesson:
        first.route.learned.lessons[accepted.model] = accepted.lesson
    if accepted.model != first.model:
        first.route.learned.refuses_retired_names = True


def _exchange(attempt: Attempt, cancellation: Cancellation) -> Deltas:
    """One HTTP request. The provider bills it once it has answered 200, and probably also if we hang up before that."""
    plan, route, reader = attempt.plan, attempt.plan.route, None
    # The user's first typed words stay the same while a client edits the context around them.
    typed = (typed_words(message) for message in plan.messages if message.role == "user")
    opening = next(filter(None, typed), "") if route.provider.session_header else ""
    headers = route.headers(route.api_key_for(plan.request.caller), opening)
    try:
        with route.pool.request("POST", "/chat/completions", headers, encode(attempt.body), cancellation) as exchange:
            response = exchange.response
            if response.status != 200:
                raise refusal(response.status, exchange.body(), route, response.getheader("Retry-After"))
            attempt.is_billed = True
            is_whole = not plan.request.stream or "json" in (response.getheader("Content-Type") or "")
            reader = StreamReader(route, plan.family, is_whole)
            for delta in reader.read(exchange.blocks()):
                yield delta
                if reader.finish:
                    exchange.expect_end_within(_AFTER_FINISH_SECONDS)
    except ClientLeft:
        attempt.is_billed = True
        raise
    except ProxyError as error:
        if not (reader and reader.finish):  # After its finish, an answer is whole.
            if isinstance(error, UpstreamError):
                attempt.usage = error.usage
                if error.__cause__:  # The network's failures name only an address.
                    error.message = (
                        f"{route.title} did not finish {plan.model}'s answer. {error}" if reader else error.message
                    )
            raise
    assert reader
    yield from reader.ending()
