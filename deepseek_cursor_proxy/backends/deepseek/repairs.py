"""Keeps an agent going when the model or its API slips. Each repair is named in the log.

A reply is changed only where the model's intent is certain, and a request only where it would be refused for ever.
Calls that leak as text are in markup.py, and irregular streams in stream.py.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ...errors import UpstreamError
from ...messages import Delta, Plan, Thinking
from .. import Deltas
from .markup import with_leaked_calls
from .providers import RETIRED_NAMES, SUCCESSOR

# Reasoning is a loop if its last N characters are one passage, repeated exactly at least eight times. Even the shorter
# run is thousands of tokens without a single difference, which no table, test log or hard problem gives.
_LOOP_LENGTHS = (16_000, 64_000)
_LOOP_REPEATS = 8
_LOOP_CHECK_INTERVAL = 2000
_OVERFLOW = re.compile(r"maximum context length is (\d{1,12}) tokens.*?\((\d{1,12}) in the messages")
_SMALLEST_USEFUL_ROOM = 2000  # With fewer tokens, the model would be cut off while it thinks.
_REMARKS = {
    "length": "the answer was cut off at the token limit",
    "content_filter": "the provider's content filter cut the answer off",
}


class Retry(NamedTuple):
    """How to ask again, and what the log says about it."""

    note: str
    plan: Plan


def repaired(first: Deltas, plan: Plan, send_again: Callable[[Plan], Deltas] | None) -> Deltas:
    """The reply to a request, which is asked again at most once. Without `send_again`, it only gains remarks."""
    retry = yield from _attempt(first, plan, repairs=bool(send_again), may_retry=bool(send_again))
    if retry and send_again:
        yield from _attempt(send_again(retry.plan), retry.plan, repairs=True, may_retry=False)


def _attempt(deltas: Deltas, plan: Plan, repairs: bool, may_retry: bool) -> Generator[Delta, None, Retry | None]:
    offered = plan.offered_tools if repairs else ()
    has_output = has_answer = False
    retry = None
    try:
        with closing(deltas):
            for delta in with_leaked_calls(until_a_loop(deltas) if repairs else deltas, offered, plan.texts()):
                has_output = has_output or delta.has_output
                has_answer = has_answer or bool(delta.calls or delta.extras or delta.text.strip())
                if not delta.finish:
                    yield delta
                elif may_retry and not has_answer and (retry := after_no_answer(plan, delta.finish)):
                    # A stream has shown the thinking, so the next attempt continues it. A whole reply starts afresh.
                    shown = delta._replace(finish="", usage=None) if plan.request.stream else Delta()
                    yield shown._replace(discarded_usage=delta.usage or {}).with_note(retry.note)
                else:
                    yield delta.with_note(_remark(delta.finish, has_answer))
    except UpstreamError as error:
        retry = after_refusal(plan, error) if may_retry and not has_output else None
        if not retry:
            raise
        yield Delta(note=retry.note)
    return retry


def _remark(finish: str, has_answer: bool) -> str:
    if finish not in ("stop", "tool_calls"):
        return _REMARKS.get(
            finish, f"the answer may be cut off, because it ended with the unknown reason {finish[:40]}"
        )
    return "" if has_answer else "the model gave no answer"


def after_no_answer(plan: Plan, finish: str) -> Retry | None:
    """How to ask again when a turn has reasoning, but nothing that a client can use."""
    if finish == "stop" and not plan.may_be_empty:
        return Retry("asked again, because the model thought but gave no answer", plan)
    if finish == "length" and "max_tokens" in plan.parameters and plan.thinking.enabled and plan.thinks_by_default:
        note = "asked again without thinking, because thinking had used up max_tokens"
        return Retry(note, replace(plan, thinking=Thinking(enabled=False)))
    return None


def after_refusal(plan: Plan, error: UpstreamError) -> Retry | None:
    """How to mend a request whose refusal would return with every later message."""
    if overflow := _OVERFLOW.search(error.message):
        room = int(overflow[1]) - int(overflow[2])
        if _SMALLEST_USEFUL_ROOM <= room < plan.parameters.get("max_tokens", room + 1):
            note = f"sent again with max_tokens {room}, which is the room left in the context"
            return Retry(note, replace(plan, parameters=plan.parameters | {"max_tokens": room}))
    if re.search("must be passed back|reasoning_content is missing", error.message) and not plan.empty_reasoning:
        return Retry(
            'sent again with a space for empty reasoning, because "" was refused', replace(plan, empty_reasoning=" ")
        )
    if "supported API model names" in error.message and plan.model.lower() in RETIRED_NAMES:
        return Retry(f"sent again to {SUCCESSOR}, because {plan.model} was refused", without_retired_name(plan))
    return None


def without_retired_name(plan: Plan) -> Plan:
    """What a retired name says about thinking wins over the settings, but not over what the client has asked for."""
    implied = RETIRED_NAMES.get(plan.model.lower())
    if implied is None:
        return plan
    thinking = implied.over(plan.thinking) if plan.thinks_by_default else plan.thinking
    return replace(
        plan,
        model=SUCCESSOR,
        thinking=thinking,
        thinking_as_metadata=plan.thinking_as_metadata and bool(thinking.enabled),
        notes=(*plan.notes, f"DeepSeek has retired the name {plan.model}, so it means {SUCCESSOR}"),
    )


def until_a_loop(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Pass deltas on, but end the reply with an error once its reasoning only repeats itself."""
    recent = unchecked = ""
    for delta in deltas:
        yield delta
        unchecked += delta.reasoning
        if len(unchecked) >= _LOOP_CHECK_INTERVAL and not delta.finish:
            recent, unchecked = (recent + unchecked)[-max(_LOOP_LENGTHS) :], ""
            if _loop_period(recent):
                message = (
                    "The model's thinking kept repeating one passage, so the proxy stopped it. Send the message"
                    " again, in other words or with a lower effort. The repeats will not be sent back to the model."
                )
                raise UpstreamError(message, transient=False)


def without_loop(reasoning: str) -> str:
    """Reasoning that ends in a loop, with its passage only once. A model that read the repeats would continue them."""
    period = _loop_period(reasoning)
    if not period:
        return reasoning
    start = len(reasoning) - period
    while start >= period and reasoning.startswith(reasoning[start : start + period], start - period):
        start -= period
    while start and reasoning[start - 1] == reasoning[start - 1 + period]:
        start -= 1
    return reasoning[: start + period]


def _loop_period(text: str) -> int:
    """The length of the passage that the end of the text repeats, or 0 if it is no loop."""
    for length in _LOOP_LENGTHS:
        if len(text) >= length:
            end = text[-length:]
            period = end.find(end[: length - length // _LOOP_REPEATS], 1)
            if period > 0 and end[period:] == end[:-period]:
                return period
    return 0
