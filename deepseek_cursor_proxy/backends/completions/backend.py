"""The Chat Completions backend: chooses the route, the model and its thinking, and has the request answered."""

from collections.abc import Callable

from ...chat import ChatRequest, ModelInfo, ModelParameter, Plan, Thinking
from ...errors import BadRequest, ProxyError, UpstreamError
from ...models import names
from ...models.families import EFFORTS, Family, family_of
from ...models.providers import UNKNOWN
from ...models.routes import Lesson, Routes, routes_of
from ...reasoning.stored import Notebook
from ...settings.schema import DECLARATIONS, Settings
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject
from ...system.limits import Limits
from .. import Deltas, Description, Doctor
from . import enquiries
from .attempts import Attempts
from .refusals import OUTAGES
from .repairs.refused import without_retired_name
from .tools import with_tools
from .vision import Describer

_THINKING_PARAMETER = ModelParameter("thinking", "Thinking", {"low": "Low", "high": "High", "max": "Max"})


class ChatBackend:
    """Serves the models of the main provider and of those that the user has added."""

    def __init__(self, settings: Settings, limits: Limits, earlier: Routes | None = None) -> None:
        self.routes = routes_of(settings, earlier)
        self._settings = settings
        self._limits = limits
        effort = EFFORTS.get(settings.reasoning_effort)
        self._default_thinking = Thinking(settings.thinking == "enabled" and effort is not None, effort or "high")
        names.default_choice(self.routes, settings)  # A slip in the `model` setting shows now, and not in a chat.

    def choose(self, request: ChatRequest) -> Plan:
        route, model, is_stand_in = names.choose(request.model, request.caller, self.routes, self._settings)
        route.api_key_for(request.caller)  # This refuses a caller who may not use the route.
        family, label = family_of(model.name), route.label(model.name)
        asked = model.thinking.over(_from_cursor_params(request)).over(request.thinking)
        thinking, notes = _possible_thinking(asked.over(self._default_thinking), request, family, label)
        if is_stand_in:
            notes.insert(
                0, f"{request.asked_model} is not one of {self.routes[''].title}'s models, so it means {label}"
            )
        plan = Plan(
            request.with_model(model),
            route,
            model.name,
            thinking,
            request.messages,
            _possible_parameters(request.parameters, family),
            family,
            lesson=route.learned.lessons.get(model.name, Lesson()),
            thinks_by_default=asked.enabled is None,
            is_stand_in=is_stand_in,
            notes=tuple(notes),
        )
        return with_tools(without_retired_name(plan) if route.refuses_retired_names else plan)

    def send(self, plan: Plan, notebook: Notebook, cancellation: Cancellation) -> Deltas:
        describer = Describer(self.choose, self._attempts, self._settings, notebook, cancellation)
        attempts, api_key = self._attempts(cancellation), plan.route.api_key_for(plan.request.caller)
        try:
            yield from attempts.answer(plan, describer.with_images_fitted)
        except UpstreamError as error:
            if error.cause in OUTAGES and (other := self._other_model(plan)):
                error.message += f" To go on with this chat now, choose {other} in your client."
            if error.cause == "money":
                enquiries.ask_for_balance(plan.route, api_key)
            raise
        finally:
            if attempts.has_output:
                describer.keep_texts()
        if (balance := plan.route.learned.balance) and not balance.is_usable:  # It has been topped up since.
            plan.route.learned.balance = None
        enquiries.ask_for_balance(plan.route, api_key)

    def models(self) -> list[ModelInfo]:
        main, settings = self.routes[""], self._settings
        # With added providers the list never waits, because one slow server must not hide the others' models.
        for route in self.routes.values():
            enquiries.ask_for_models(route, wait=len(self.routes) == 1)
        offered = names.offered(self.routes, settings)
        if served := main.learned.served_models:  # Only the server knows what it has.
            others = (name for name in offered if name != settings.model or name in settings.model_aliases)
            offered = list(dict.fromkeys((*served, *others)))
        parameters = (_THINKING_PARAMETER,) if settings.thinking_level else None
        return [ModelInfo(name, names.route_of(name, self.routes).provider.name, parameters) for name in offered]

    def serve_sessions(self, method: str, session_id: str, read_body: Callable[[], bytes]) -> tuple[int, JsonObject]:
        raise ProxyError(404, "not_found", "Only the Cursor backend has sessions. Send the whole chat each time.")

    def describe(self) -> Description:
        main, *added = self.routes.values()
        facts = []
        if main.url != DECLARATIONS["base_url"].default:
            facts.append(("Provider", f"{main.title} at {main.url}" if main.provider is not UNKNOWN else main.url))
        facts += [("Provider", f"{route.provider.title} at {route.url}, as {route.label('MODEL')}") for route in added]
        return Description(
            main.title,
            names.offered(self.routes, self._settings),
            "add :low, :high, :max or :nothink for effort, and :plain for no <think> block",
            is_for_cursor=True,
            facts=tuple(facts),
            other_protocols=main.provider.other_protocols
            or f"Point them at {main.title} itself, if it serves their protocol.",
        )

    def health(self) -> JsonObject:
        return {"status": "ok"}

    def look_around(self) -> None:
        for route in self.routes.values():
            enquiries.ask_for_balance(route, route.setup.held_key or "")
            if route.name:
                enquiries.ask_for_models(route, wait=False)

    def with_settings(self, settings: Settings) -> "ChatBackend":
        successor = ChatBackend(settings, self._limits, self.routes)
        for name, route in self.routes.items():
            if successor.routes.get(name) is not route:
                route.pool.close()
        return successor

    def close(self) -> None:
        for route in self.routes.values():
            route.pool.close()

    @staticmethod
    def examine(settings: Settings, doctor: Doctor) -> None:
        from .checks import examine

        examine(settings, doctor)

    def _attempts(self, cancellation: Cancellation) -> Attempts:
        return Attempts(self._settings.repair_replies, self._limits, cancellation)

    def _other_model(self, plan: Plan) -> str:
        """One at another provider that this caller may use, and of the same family if there is one."""
        caller = plan.request.caller
        others = [
            (family_of(model).name != plan.family.name, route.label(model))
            for route in self.routes.values()
            if route is not plan.route and not route.refusal_for(caller)
            for model in route.models or route.learned.served_models
        ]
        return min(others, key=lambda other: other[0], default=(True, ""))[1]


def _possible_thinking(
    wanted: Thinking, request: ChatRequest, family: Family, label: str
) -> tuple[Thinking, list[str]]:
    """The thinking that this model can do for this request, and notes for the log."""
    is_forced = request.tool_choice in ("required", "named") and request.tool_choice not in family.tool_choices
    if wanted.enabled and is_forced and family.obeys_without_thinking:
        note = f"thinking is off for this request, because {label} refuses it with a forced tool_choice"
        return Thinking(enabled=False), [note]
    if not wanted.enabled and family.thinking_off is None:
        return Thinking(True, "low"), [f"{label} cannot stop thinking, so it thinks as little as it can"]
    return wanted._replace(effort=EFFORTS.get(wanted.effort or "")), []


def _possible_parameters(parameters: JsonObject, family: Family) -> JsonObject:
    stop = parameters.get("stop")
    if family.max_stops and isinstance(stop, list) and len(stop) > family.max_stops:
        raise BadRequest("stop", f"may hold at most {family.max_stops} string(s) for this model.")
    kept = {name: value for name, value in parameters.items() if name not in family.fixed}
    return kept | {name: min(max(kept[name], low), high) for name, (low, high) in family.ranges.items() if name in kept}


def _from_cursor_params(request: ChatRequest) -> Thinking:
    if not request.cursor_params:
        return Thinking()
    opinion = Thinking.from_word(request.cursor_params.get("thinking", ""))
    if opinion is None or len(request.cursor_params) > 1:
        raise BadRequest("cursor_params", "may hold only `thinking` for this model: off, low, high or max.")
    return opinion
