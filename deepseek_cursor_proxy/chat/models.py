"""DeepSeek's model names, and what a client means by the name that it sent."""

import re
from typing import NamedTuple

from ..errors import BadRequest
from .request import Thinking
from .thinking import from_effort

MODELS = ("deepseek-v4-pro", "deepseek-flash")
ALIASES = {"deepseek-v4-flash": "deepseek-flash", "deepseek-v4-flash-vision-exp": "deepseek-flash"}

# Cursor decorates names: deepseek-v4-pro-high, deepseek-flash-thinking[1m].
_KNOWN = "|".join(sorted((*MODELS, *ALIASES), key=len, reverse=True))
_DECORATED = re.compile(rf"({_KNOWN})((?:-(?:thinking|fast|low|medium|high|xhigh|max))*)", re.IGNORECASE)


class ModelChoice(NamedTuple):
    name: str  # For upstream.
    thinking: Thinking  # What the name itself says.
    is_fallback: bool


def choose_model(asked: str, fallback: str, passthrough: bool) -> ModelChoice:
    name, thinking = _split(asked)
    if name and (passthrough or "deepseek" in name.lower()):
        return ModelChoice(name, thinking, False)
    fallback, fallback_thinking = _split(fallback)
    return ModelChoice(fallback, fallback_thinking if thinking.enabled is None else thinking, True)


def _split(asked: str) -> tuple[str, Thinking]:
    name = re.sub(r"\[\d+[kmKM]\]", "", asked)
    base, colon, suffix = name.rpartition(":")
    effort = re.sub(r"(-thinking|-fast)+$", "", suffix.strip().lower())
    thinking = from_effort(effort) if colon else None
    if thinking:
        name = base.strip()
    elif colon and _DECORATED.fullmatch(base):  # Elsewhere a colon may be another host's tag.
        raise BadRequest("model", f"ends in an unknown effort. Use {base}:low, :high, :max or :nothink.")
    if decorated := _DECORATED.fullmatch(name):
        name = decorated[1].lower()
        efforts = filter(None, map(from_effort, decorated[2].lower().split("-")))
        thinking = thinking or next(efforts, None)
    return name, thinking or Thinking()


def sees_images(model: str) -> bool:
    return ALIASES.get(model, model) == "deepseek-flash"
