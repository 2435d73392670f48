"""Keeps an agent going when the model or its API slips. Each repair is named in the log.

A reply is changed only where the model's intent is certain, and a request only where it would be refused for ever.
Calls that leak as text are in markup.py, a full context is in context.py, and irregular streams are in stream.py.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....chat import Attempt, Delta, Message, Plan, Thinking
from ....errors import UpstreamError
from ....models import names
from ..refusals import context_sizes, named_limit

# Reasoning is a loop if its last N characters are one passage, repeated exactly at least eight times. Even the shorter
# run is thousands of tokens without a single difference, which no table, test log or hard problem gives.
_THINKING_LOOPS = (16_000, 64_000)
_ANSWER_LOOPS = (64_000,)  # A user may ask for a table of zeros.
_LOOP_REPEATS = 8
_LOOP_CHECK_INTERVAL = 2000
_SMALLEST_USEFUL_ROOM = 2000  # With fewer tokens, the model would be cut off while it thinks.
_GO_ON = "Go on, and take the step that you have just announced. If none is needed, finish your answer."
_REMARKS = {
    "length": "the answer was cut off at the token limit",
    "content_filter": "the provider's content filter cut the answer off",
}


class Retry(NamedTuple):
    """How to ask again, and what the log says about it."""

    note: str
    plan: Plan
    wait: float = 0


def remark(finish: str, has_answer: bool) -> str:
    if finish not in ("stop", "tool_calls"):
        return _REMARKS.get(
            finish, f"the answer may be cut off, because it ended with the unknown reason {finish[:40]}"
        )
    return "" if has_answer else "the model gave no answer"


def after_no_answer(plan: Plan, finish: str) -> Retry | None:
    """How to ask again when a turn has reasoning, but nothing that a client can use."""
    if finish == "stop" and not plan.may_be_empty:
        return Retry("asked again, because the model thought but gave no answer", plan)
    may_stop_thinking = plan.thinking.enabled and plan.thinks_by_default and plan.family.thinking_off is not None
    if finish == "length" and "max_tokens" in plan.request.parameters and may_stop_thinking:
        note = "asked again without thinking, because thinking had used up max_tokens"
        return Retry(note, replace(plan, thinking=Thinking(enabled=False)))
    return None


def after_stall(plan: Plan, turn: Message, finish: str) -> Retry | None:
    """An answer that ends in a colon has announced a step and not taken it. The new prompt extends the old."""
    is_at_work = plan.messages[-1].role == "tool" and plan.tools.offered  # Only an agent is asked to go on.
    if finish != "stop" or not is_at_work or plan.may_be_empty or plan.request.response_format:
        return None
    if not turn.text.rstrip().endswith((":", "\uff1a")) or turn.text.count("```") % 2:
        return None
    messages = (
        *plan.messages,
        turn if plan.thinking.enabled else turn._replace(reasoning=None),
        Message("user", _GO_ON),
    )
    return Retry("asked the model to go on, because it announced a step and stopped", replace(plan, messages=messages))


def as_next_paragraph(deltas: Iterator[Delta]) -> Iterator[Delta]:
    """The deltas of a model that was asked to go on, set apart from what it had said before."""
    separator = "\n\n"
    for delta in deltas:
        if separator and delta.text:
            delta, separator = delta._replace(text=separator + delta.text), ""
        yield delta


def after_refusal(plan: Plan, refused: Attempt, error: UpstreamError) -> Retry | None:
    """How to mend a request whose refusal would return with every later message. Each repair asks for less."""
    lesson, sent_tokens = plan.lesson, refused.body.get("max_tokens")
    if "max_tokens" not in plan.route.setup.extra_body:  # That would win over any limit of ours.
        context, prompt = context_sizes(error.message) if error.cause == "context" else (0, 0)
        room = context - prompt
        if _SMALLEST_USEFUL_ROOM <= room < (sent_tokens or room + 1):
            note = f"sent again with max_tokens {room}, which is the room left in the context"
            return Retry(note, replace(plan, parameters=plan.parameters | {"max_tokens": room}))
        if not context and (limit := named_limit("max_tokens", error.message)) and limit < (sent_tokens or 0):
            note = f"sent again with max_tokens {limit}, which is the most that {plan.label} allows"
            return Retry(note, replace(plan, lesson=lesson._replace(max_tokens=limit)))
    limit = named_limit("images", error.message)
    if limit is not None and limit < sum(len(message.images) for message in refused.plan.messages):
        note = f"sent again, because {plan.label} takes {f'at most {limit} image(s)' if limit else 'no images'}"
        return Retry(note, replace(plan, lesson=lesson._replace(max_images=limit)))
    if (
        re.search("must be passed back|reasoning_content is missing|is missing reasoning_content", error.message)
        and not lesson.empty_reasoning
    ):
        note = 'sent again with a space for empty reasoning, because "" was refused'
        return Retry(note, replace(plan, lesson=lesson._replace(empty_reasoning=" ")))
    if "supported API model names" in error.message and plan.model.lower() in names.RETIRED_NAMES:
        return Retry(f"sent again to {names.FLASH}, because {plan.model} was refused", without_retired_name(plan))
    return None


def without_retired_name(plan: Plan) -> Plan:
    """What a retired name says about thinking wins over the settings, but not over what the client has asked for."""
    implied = names.RETIRED_NAMES.get(plan.model.lower())
    if implied is None:
        return plan
    thinking = implied.over(plan.thinking) if plan.thinks_by_default else plan.thinking
    note = f"DeepSeek has retired the name {plan.model}, so it means {names.FLASH}"
    lesson = plan.route.learned.lessons.get(names.FLASH, plan.lesson)
    return replace(plan, model=names.FLASH, thinking=thinking, lesson=lesson, notes=(*plan.notes, note))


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


def without_loops(plan: Plan) -> Plan:
    """A model that read the repeats of an earlier loop would continue them."""
    messages, notes = list(plan.messages), []
    for at, turn in enumerate(messages if plan.family.is_repaired else ()):
        if turn.role == "assistant" and len(turn.text) + len(turn.reasoning or "") >= min(_THINKING_LOOPS):
            reasoning = turn.reasoning and without_loop(turn.reasoning)
            text = turn.text if turn.is_prefix else without_loop(turn.text, _ANSWER_LOOPS)
            if (reasoning, text) != (turn.reasoning, turn.text):
                messages[at] = with_less_reasoning(turn, reasoning)._replace(text=text)
                notes.append("answer" if text != turn.text else "reasoning")
    changes = (
        f"{notes.count(what)} turn(s) were sent without the repeats at the end of their {what}"
        for what in sorted(set(notes))
    )
    return replace(plan, messages=tuple(messages), notes=(*plan.notes, *changes)) if notes else plan


def with_less_reasoning(turn: Message, reasoning: str | None) -> Message:
    """Its `reasoning_details` go, because they hold all of the reasoning again."""
    return turn._replace(reasoning=reasoning, memo=turn.memo._replace(details=""))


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
