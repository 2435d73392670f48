"""Mends a request whose refusal would return with every later message, and asks again for a missing answer."""

import re

from ....chat import Thinking
from ....errors import counted
from ....models import names
from ....models.plan import Plan
from ....outcome import Attempt, Outcome
from ..refusals import named_limit
from .retry import Retry

BLIND = "blind"  # The mark of a chat whose images the model has refused.


def lower_max_tokens(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error, plan = attempt.failure, attempt.asked
    if not error or error.cause == "context" or "max_tokens" in plan.route.extra_body:  # That wins over ours.
        return None
    limit = named_limit("max_tokens", error.message)
    if not limit or limit >= attempt.body.get("max_tokens", 0):
        return None
    note = f"sent again with max_tokens {limit}, which is the most that {plan.label} allows"
    return Retry(note, plan._replace(lesson=plan.lesson._replace(max_tokens=limit)))


def fewer_images(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error, plan = attempt.failure, attempt.asked
    if not error or plan.request.kind == "description":  # That is worth nothing without its image.
        return None
    limit = named_limit("images", error.message)
    if limit is None or limit >= sum(len(message.images) for message in attempt.plan.messages):
        return None
    if limit == 0:  # The cause may be one image's format, or the hosts that are up just now. So other chats still try.
        return Retry(f"sent again, because {plan.label} takes no images", plan.marked(BLIND))
    note = f"sent again, because {plan.label} takes at most {counted(limit, 'image')}"
    return Retry(note, plan._replace(lesson=plan.lesson._replace(max_images=limit)))


def space_for_empty(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error, plan = attempt.failure, attempt.asked
    wordings = "must be passed back|reasoning_content is missing|is missing reasoning_content"
    if not error or plan.lesson.empty_reasoning or not re.search(wordings, error.message):
        return None
    note = 'sent again with a space for empty reasoning, because "" was refused'
    return Retry(note, plan._replace(lesson=plan.lesson._replace(empty_reasoning=" ")))


def current_name(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """An unknown address may still serve the names that DeepSeek has retired, so it has to refuse one first."""
    error, plan = attempt.failure, attempt.asked
    if not error or plan.model.lower() not in names.RETIRED_NAMES or "supported API model names" not in error.message:
        return None
    return Retry(f"sent again to {names.FLASH}, because {plan.model} was refused", without_retired_name(plan))


def without_retired_name(plan: Plan) -> Plan:
    """What a retired name says about thinking wins over the settings, but not over what the client has asked for."""
    implied = names.RETIRED_NAMES[plan.model.lower()]
    thinking = implied.over(plan.thinking) if plan.thinks_by_default else plan.thinking
    return plan._replace(model=names.FLASH, label=plan.route.label(names.FLASH), thinking=thinking)


def ask_for_answer(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """The turn has reasoning, but nothing that a client can use."""
    plan, finish = attempt.asked, attempt.reply.finish
    if attempt.error or not plan.family.is_repaired:
        return None
    if finish == "stop" and not plan.may_be_empty:
        return Retry("asked again, because the model thought but gave no answer", plan, "no answer")
    may_stop_thinking = plan.thinking.enabled and plan.thinks_by_default and plan.family.thinking_off is not None
    if finish == "length" and "max_tokens" in plan.request.parameters and may_stop_thinking:
        note = "asked again without thinking, because thinking had used up max_tokens"
        return Retry(note, plan._replace(thinking=Thinking(enabled=False)), "no answer")
    return None
