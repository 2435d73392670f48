"""The DeepSeek backend: chooses the model and its thinking, and sends the request until there is an answer."""

import re

from ...clients.request import read_model_name
from ...errors import BadRequest, SettingsError
from ...limits import Limits
from ...messages import (
    EFFORTS,
    ChatRequest,
    Message,
    ModelInfo,
    ModelName,
    ModelParameter,
    Plan,
    Thinking,
    UpstreamRequest,
)
from ...settings.schema import DECLARATIONS, Settings
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject
from .. import Deltas
from .providers import ALIASES, DEEPSEEK, Provider, known_provider, provider_for
from .repairs import repaired, without_retired_name
from .request import build_request, with_tools
from .transport import Transport

# Cursor decorates names, as in deepseek-v4-pro-high and deepseek-flash-thinking.
_KNOWN = "|".join(sorted((*DEEPSEEK.models, *ALIASES), key=len, reverse=True))
_DECORATED = re.compile(rf"({_KNOWN})((?:-(?:thinking|fast|low|medium|high|xhigh|max))*)", re.IGNORECASE)
_THINKING_PARAMETER = ModelParameter("thinking", "Thinking", {"low": "Low", "high": "High", "max": "Max"})


class DeepSeekBackend:
    """Serves DeepSeek's models from one provider."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self._settings = settings
        self._provider = provider_for(settings)
        self._transport = Transport(settings, self._provider, limits)
        self._default_model = default_model(settings)
        effort = EFFORTS.get(settings.reasoning_effort)
        self._default_thinking = Thinking(settings.thinking == "enabled" and effort is not None, effort or "high")
        # When a mended request is accepted, the backend remembers what it took, and does that from then on.
        self._empty_reasoning = ""  # It becomes a space if the provider refuses "" as reasoning.
        # An unknown address may still serve the names that DeepSeek has retired, so it has to refuse one first.
        self._refuses_retired_names = known_provider(settings) is DEEPSEEK

    def choose(self, request: ChatRequest) -> Plan:
        model, notes = self._choose_model(request)
        asked = model.thinking.over(_from_cursor_params(request)).over(request.thinking)
        thinking = asked.over(self._default_thinking)
        if thinking.enabled and request.tool_choice == "required":
            notes.append("thinking is off for this request, because DeepSeek refuses it with a forced tool_choice")
            thinking = Thinking(enabled=False)
        plan = Plan(
            request.with_model(model),
            model.name,
            thinking._replace(effort=EFFORTS.get(thinking.effort or "")),
            request.messages,
            request.parameters,
            needs_reasoning=True,
            call_ids=self._provider.call_ids,
            thinks_by_default=asked.enabled is None,
            thinking_as_metadata=bool(thinking.enabled and (self._settings.thinking_level or request.cursor_params)),
            empty_reasoning=self._empty_reasoning,
            notes=tuple(notes),
        )
        if self._refuses_retired_names:
            plan = without_retired_name(plan)
        return with_tools(plan, self._provider)

    def build(self, plan: Plan, messages: tuple[Message, ...]) -> UpstreamRequest:
        return build_request(plan, messages, self._provider, self._settings)

    def send(self, upstream: UpstreamRequest, api_key: str, cancellation: Cancellation) -> Deltas:
        """The transport retries what may pass by itself, such as a 503. `repaired` mends what would not."""

        def send_again(plan: Plan) -> Deltas:
            yield from self._transport.send(self.build(plan, upstream.messages), api_key, cancellation)
            self._empty_reasoning = self._empty_reasoning or plan.empty_reasoning
            self._refuses_retired_names |= plan.model != upstream.plan.model

        first = self._transport.send(upstream, api_key, cancellation)
        return repaired(first, upstream.plan, send_again if self._settings.repair_replies else None)

    def models(self) -> list[ModelInfo]:
        settings, names = self._settings, model_names(self._settings)
        if not self._provider.models and (served := self._transport.served_models()):
            names = list(dict.fromkeys((*served, *settings.model_aliases)))  # Only the server knows what it has.
        parameters = (_THINKING_PARAMETER,) if settings.thinking_level else None
        return [ModelInfo(name, self._provider.name, parameters) for name in names]

    def health(self) -> JsonObject:
        return {"status": "ok"}

    def close(self) -> None:
        self._transport.close()

    def _choose_model(self, request: ChatRequest) -> tuple[ModelName, list[str]]:
        """The model that serves the request, and notes for the log."""
        asked, default = _undecorated(request.model, self._provider), self._default_model
        if not asked.name:
            return asked.served_by(default), []
        is_served = re.search(self._provider.own_names, asked.name, re.IGNORECASE)
        if is_served or asked.is_alias or self._settings.allow_model_passthrough:
            return asked, []
        note = f"{request.asked_model} is not one of {self._provider.title}'s models, so it means {default.name}"
        return asked.served_by(default), [note]


def default_model(settings: Settings) -> ModelName:
    """The model for a request that names none of the provider's."""
    try:
        return _undecorated(read_model_name(model_names(settings)[0], settings.model_aliases), provider_for(settings))
    except BadRequest as error:
        raise SettingsError(error.message) from None


def model_names(settings: Settings) -> list[str]:
    """The names that a user can enter in a client. The first is the default."""
    offered = provider_for(settings).models
    chosen = () if offered and settings.model == DECLARATIONS["model"].default else (settings.model,)
    return list(dict.fromkeys((*chosen, *offered, *settings.model_aliases)))


def _undecorated(model: ModelName, provider: Provider) -> ModelName:
    """Another provider's names pass as they are, because there a tag or `-fast` may be part of the name."""
    if not provider.is_deepseek:
        return model
    base = model.name.rpartition(":")[0]
    if _DECORATED.fullmatch(base):
        raise BadRequest(
            "model", f"ends in an unknown suffix. Use {base}:low, :high, :max or :nothink, and :plain if you wish."
        )
    if decorated := _DECORATED.fullmatch(model.name):
        efforts = filter(None, map(Thinking.from_word, decorated[2].lower().split("-")))
        return model._replace(name=decorated[1].lower(), thinking=model.thinking.over(next(efforts, Thinking())))
    return model


def _from_cursor_params(request: ChatRequest) -> Thinking:
    if not request.cursor_params:
        return Thinking()
    opinion = Thinking.from_word(request.cursor_params.get("thinking", ""))
    if opinion is None or len(request.cursor_params) > 1:
        raise BadRequest("cursor_params", "may hold only `thinking` for this model: off, low, high or max.")
    return opinion
