"""Says "think this much" in whichever parameters a model lists. The bridge checks none, so only listed values go.

Claude models have a `thinking` switch, most of them with `effort` or `reasoning_effort` beside it. GPT models have
`reasoning`, which includes `none`. Composer has no such parameter, and `thinking` may also list levels itself.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ...chat import EFFORTS, Thinking
from ...errors import BadRequest
from ...models.names import ModelInfo

THINKING_PARAMETERS = ("thinking", "effort", "reasoning_effort", "reasoning")

_OFF = Thinking(enabled=False)
_CURSORS_WORDS = {"true": Thinking(enabled=True), "false": _OFF, "extra-high": Thinking(True, "xhigh")}

Listed = Mapping[str, Mapping[str, str]]  # The values of each of a model's parameters.


class Selection(NamedTuple):
    """A model's parameters for one request, whether its thinking is shown, and how they fall short, if they do."""

    parameters: dict[str, str]
    thinking: Thinking
    shortfall: str


def select(
    model: ModelInfo,
    cursor_params: Mapping[str, str],
    asked: Thinking,
    level: str | None,
    in_name: Mapping[str, str] | None = None,
) -> Selection:
    """`cursor_params` wins over parameters `in_name`, those over what was `asked`, and that over the `level`."""
    listed = {parameter.id: parameter.values for parameter in model.parameters or ()}
    given = _checked(in_name or {}, listed, model.id, "model:") | _checked(
        cursor_params, listed, model.id, "cursor_params."
    )
    chosen = {**(in_name or {}), **cursor_params}
    stated = [_meaning(chosen[name]) or Thinking(True) for name in THINKING_PARAMETERS if name in chosen]
    for opinion in reversed(stated):
        asked = opinion.over(asked)
    # As in cursorpipe, a request with any `cursor_params` is shown the thinking, even where the setting is off.
    default = Thinking(True, level) if level in EFFORTS else Thinking() if cursor_params else _OFF
    thinking = asked.over(default)
    if thinking.enabled is None:
        return Selection(given, Thinking(enabled=True), "")
    parameters, shortfall = _turn_on(thinking.effort, listed) if thinking.enabled else _turn_off(listed)
    if model.parameters is None:
        shortfall = "is not listed in /v1/models, so its thinking cannot be set"
    elif not parameters and asked.enabled is None and level is None:
        shortfall = ""  # Nobody has asked for anything, so there is nothing to report on every request.
    return Selection(parameters | given, thinking, shortfall and f"{model.id} {shortfall}")


def _meaning(value: str) -> Thinking | None:
    return _CURSORS_WORDS.get(value) or Thinking.from_word(value)


def _checked(cursor_params: Mapping[str, str], listed: Listed, model: str, field: str) -> dict[str, str]:
    """Those that can be sent as they are. `thinking` may also name any level, which is translated like the others."""
    given = {name: value for name, value in cursor_params.items() if value in listed.get(name, {})}
    for name, value in cursor_params.items():
        if name not in given and not (name == "thinking" and _meaning(value)):
            offer = "; ".join(f"{name}: {', '.join(values)}" for name, values in listed.items()) or "no parameters"
            raise BadRequest(f"{field}{name[:64]}", f"cannot be {value[:64]!r}. {model} lists {offer}.")
    return given


def _options(listed: Listed) -> dict[Thinking, dict[str, str]]:
    """Each thing that the model can be told about thinking, and the parameter that tells it."""
    return {
        meaning: {name: value}
        for name in reversed(THINKING_PARAMETERS)  # Where two parameters say the same, the first of them is kept.
        for value in listed.get(name, {})
        if (meaning := _meaning(value))
    }


def _nearest(effort: str, options: Mapping[Thinking, object]) -> str | None:
    """Of two that are equally near, this takes the one that means the same on the DeepSeek backend."""
    rank = list(EFFORTS).index
    return min(
        (option.effort for option in options if option.effort),
        key=lambda offered: (abs(rank(offered) - rank(effort)), EFFORTS[offered] != EFFORTS[effort]),
        default=None,
    )


def _turn_on(effort: str | None, listed: Listed) -> tuple[dict[str, str], str]:
    """The parameters, and how they fall short of what was asked, if they do."""
    options = _options(listed)
    switch = options.get(Thinking(enabled=True), {})
    if switch and not effort:
        return switch, ""
    nearest = _nearest(effort or "high", options)
    if not nearest:
        return switch, f"lists no parameter for {'the effort' if switch else 'thinking'}, so it decides that itself"
    shortfall = "" if effort in (nearest, None) else f"lists no effort {effort}, so it got {nearest}"
    return switch | options[Thinking(True, nearest)], shortfall


def _turn_off(listed: Listed) -> tuple[dict[str, str], str]:
    options = _options(listed)
    if _OFF in options:
        return options[_OFF], ""
    if lowest := _nearest("minimal", options):
        return options[Thinking(True, lowest)], f"cannot stop thinking, so it got its lowest effort, {lowest}"
    return {}, "lists no parameter for thinking, so any that it does is only hidden"
