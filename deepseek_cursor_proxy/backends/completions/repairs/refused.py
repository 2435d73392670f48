"""Mends a request whose refusal would return with every later message, and asks again for a missing answer."""

import re

from ....chat import Thinking
from ....errors import counted
from ....models import names
from ....models.plan import Lesson, Plan
from ....outcome import Attempt, Outcome
from ....system.jsontext import to_text
from ..body import LEVELS, UNSIGNED, WHOLE_CALLS, effort_of, thinking_fields, with_json_arguments
from ..refusals import named_limit
from .retry import Retry

BLIND = "blind"  # The mark of a chat whose images the model has refused.
_KEEPS_REASONING = r'"(keep|clear_thinking|preserve_thinking|reasoning_split)"'
_ABOUT_THE_CHAT = r"signature|encrypted|reasoning.(content|details)|tool_choice"  # These speak of thinking too.
_BAD_SIGNATURE = r"(?i)(invalid|corrupted).{0,12}signature|encrypted.content|blocks.{0,60}be modified"


def lower_max_tokens(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error, plan = attempt.failure, attempt.base_plan
    if not error or error.cause == "context" or "max_tokens" in plan.route.extra_body:  # That wins over ours.
        return None
    limit = named_limit("max_tokens", error.message)
    if not limit or limit >= attempt.body.get("max_tokens", 0):
        return None
    note = f"sent again with max_tokens {limit}, which is the most that {plan.label} allows"
    return Retry(note, plan._replace(lesson=plan.lesson._replace(max_tokens=limit)))


def without_max_tokens(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """A newer vLLM does not say how much room is left. But without `max_tokens` it allows just that much."""
    error, plan = attempt.failure, attempt.base_plan
    if not error or error.cause != "context" or not re.search("output tokens and .* at least", error.message):
        return None
    window, parameters = named_limit("window", error.message), dict(plan.parameters)
    if not window or parameters.pop("max_tokens", 0) < window / 4:  # Then it is the chat that fills the context.
        return None
    return Retry("sent again without max_tokens, which left the chat no room", plan._replace(parameters=parameters))


def nearest_thinking(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """A model that is newer than our table, or that hides under another name, may refuse our switch or our effort."""
    error, plan = attempt.failure, attempt.base_plan
    if not error or error.cause not in ("", "request", "down") or re.search(_ABOUT_THE_CHAT, error.message):
        return None
    words = error.message.partition(" -- ")[0].lower()
    is_from_template = error.status == 500 and "effort" in words  # llama.cpp gives a template's refusal this status.
    lesson = _lesson_about_thinking(words, attempt) if error.status in (400, 422) or is_from_template else None
    if not lesson:
        return None
    return Retry(f"sent again, because {plan.label} refused how it was asked to think", plan._replace(lesson=lesson))


def _lesson_about_thinking(words: str, attempt: Attempt) -> Lesson | None:
    plan, lesson, effort = attempt.plan, attempt.plan.lesson, effort_of(attempt.plan)
    # What the user has set in `extra_body` is not ours to change.
    ours = {name: value for name, value in thinking_fields(plan).items() if attempt.body.get(name) == value}
    if effort and f'"{effort}"' in to_text(ours) and re.search(rf"effort|'{effort}'|does not support thinking", words):
        named = set(re.findall(r"[a-z0-9_-]+", words)) - {effort}
        taken = tuple(word for word in LEVELS if word in named)
        return lesson._replace(efforts=taken if lesson.efforts is None else ())  # A second refusal ends the guessing.

    removable = (name for name in ours if not re.search(_KEEPS_REASONING, to_text({name: ours[name]})))
    field = next((name for name in removable if re.search(rf"""(["'`]|invalid ){name}\b""", words)), "")
    if field and (plan.thinking.enabled or len(ours) > 1):  # Thinking is on by default, and off needs a switch.
        return lesson._replace(refused_fields=lesson.refused_fields | {(field, bool(plan.thinking.enabled))})
    if ours and not plan.thinking.enabled and re.search("thinking|reasoning|'none'|思考", words):
        return lesson._replace(always_thinks=True)
    return None


def without_signed_reasoning(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """Claude's signature holds only while the system prompt, the tools and all earlier messages stay as they were."""
    error, plan = attempt.failure, attempt.base_plan
    if not error or not re.search(_BAD_SIGNATURE, error.message):
        return None
    if not any("reasoning_details" in message for message in attempt.body["messages"]):
        return None
    outcome.tell(f"{plan.label} refuses its signed reasoning of earlier steps, so this chat goes on without it.")
    return Retry("sent again without the signed reasoning, which was refused", plan.marked(UNSIGNED))


def whole_calls(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """Stop can cut a call's arguments short. Each host that cannot read them has other words for it."""
    error, plan = attempt.failure, attempt.base_plan
    if not error or error.cause or error.status not in (400, 422):
        return None
    is_mended = WHOLE_CALLS in plan.marks or plan.route.provider.needs_json_arguments
    if is_mended or all(call == with_json_arguments(call) for turn in plan.messages for call in turn.calls):
        return None
    return Retry("sent again with the arguments of a cut call as JSON", plan.marked(WHOLE_CALLS))


def fewer_images(attempt: Attempt, outcome: Outcome) -> Retry | None:
    error, plan = attempt.failure, attempt.base_plan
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
    error, plan = attempt.failure, attempt.base_plan
    wordings = "must be passed back|reasoning_content is missing|is missing reasoning_content"
    if not error or plan.lesson.empty_reasoning or not re.search(wordings, error.message):
        return None
    note = 'sent again with a space for empty reasoning, because "" was refused'
    return Retry(note, plan._replace(lesson=plan.lesson._replace(empty_reasoning=" ")))


def current_name(attempt: Attempt, outcome: Outcome) -> Retry | None:
    """An unknown address may still serve the names that DeepSeek has retired, so it has to refuse one first."""
    error, plan = attempt.failure, attempt.base_plan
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
    plan, finish = attempt.base_plan, attempt.reply.finish
    if attempt.error or not plan.family.is_repaired:
        return None
    if finish == "stop" and not plan.may_be_empty:
        return Retry("asked again, because the model thought but gave no answer", plan, "no answer")
    can_stop_thinking = plan.family.thinking_off is not None and not plan.lesson.always_thinks
    may_stop_thinking = plan.thinking.enabled and plan.thinks_by_default and can_stop_thinking
    if finish == "length" and "max_tokens" in plan.request.parameters and may_stop_thinking:
        note = "asked again without thinking, because thinking had used up max_tokens"
        return Retry(note, plan._replace(thinking=Thinking(enabled=False)), "no answer")
    return None
