"""A model that only repeats itself: its reply is ended, and the repeats are kept from it afterwards."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ....chat import Delta
from ....errors import UpstreamError, counted
from ....models.plan import Plan
from ....outcome import Outcome

# Reasoning is a loop if its last N characters are one passage, repeated exactly at least eight times. Even the shorter
# run is thousands of tokens without a single difference, which no table, test log or hard problem gives.
_THINKING_LOOPS = (16_000, 64_000)
_ANSWER_LOOPS = (64_000,)  # A user may ask for a table of zeros.
_LOOP_REPEATS = 8
_LOOP_CHECK_INTERVAL = 2000


def stop_at_loop(deltas: Iterator[Delta], plan: Plan, outcome: Outcome) -> Iterator[Delta]:
    return until_a_loop(deltas) if plan.family.is_repaired else deltas


def until_a_loop(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Pass deltas on, but end the reply with an error once its reasoning or its answer only repeats itself."""
    reasoning, answer, unchecked = list[str](), list[str](), 0
    for delta in deltas:
        yield delta
        reasoning.append(delta.reasoning)
        answer.append(delta.text)
        unchecked += len(delta.reasoning) + len(delta.text)
        if unchecked >= _LOOP_CHECK_INTERVAL and not delta.finish:
            unchecked = 0
            for what, pieces, lengths in (("thinking", reasoning, _THINKING_LOOPS), ("answer", answer, _ANSWER_LOOPS)):
                pieces[:] = ["".join(pieces)[-max(lengths) :]]
                if (delta.reasoning if what == "thinking" else delta.text) and _loop_period(pieces[0], lengths):
                    message = (
                        f"The model's {what} kept repeating one passage, so the proxy stopped it. Send the message"
                        " again, in other words or with a lower effort. The repeats will not be sent back to the model."
                    )
                    raise UpstreamError(message, transient=False)


def drop_repeats(plan: Plan, outcome: Outcome) -> Plan:
    """A model that read the repeats of an earlier loop would continue them."""
    if not plan.family.is_repaired:
        return plan
    messages, counts, shortest = list(plan.messages), Counter[str](), min(_THINKING_LOOPS)
    for at, turn in enumerate(messages):
        if turn.role == "assistant" and len(turn.text) + len(turn.reasoning or "") >= shortest:
            reasoning = turn.reasoning and without_loop(turn.reasoning)
            text = turn.text if turn.is_prefix else without_loop(turn.text, _ANSWER_LOOPS)
            if (reasoning, text) != (turn.reasoning, turn.text):
                messages[at] = turn.with_less_reasoning(reasoning)._replace(text=text)
                counts["answer" if text != turn.text else "reasoning"] += 1
    for what, count in sorted(counts.items()):
        outcome.note(f"left out the repeats at the end of the {what} of {counted(count, 'turn')}")
    return plan._replace(messages=tuple(messages)) if counts else plan


def without_loop(text: str, lengths: Sequence[int] = _THINKING_LOOPS) -> str:
    """A text that ends in a loop, with its passage only once."""
    period = _loop_period(text, lengths)
    if not period:
        return text
    start = len(text) - period
    while start >= period and text.startswith(text[start : start + period], start - period):
        start -= period
    while start and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return text[: start + period]


def _loop_period(text: str, lengths: Sequence[int]) -> int:
    """The length of the passage that the end of the text repeats, or 0 if it is no loop."""
    for length in lengths:
        if len(text) >= length:
            end = text[-length:]
            period = end.find(end[: length - length // _LOOP_REPEATS], 1)
            if period > 0 and end[period:] == end[:-period]:
                return period
    return 0
