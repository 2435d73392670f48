"""The Chat Completions backend: chooses the route, the model and its thinking, and has the request answered."""

from ...chat import EFFORTS, Caller, ChatRequest, Deltas, Memo, ModelName, Note, Thinking, ignore
from ...errors import BadRequest, ProxyError, UpstreamError, config_command, counted
from ...models import names
from ...models.families import Family, family_of
from ...models.names import Choice, ModelInfo
from ...models.plan import Plan
from ...models.routes import Routes
from ...outcome import Outcome
from ...reasoning.stored import Notebook
from ...settings.routes import offer_of
from ...settings.schema import Settings
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject
from ...system.limits import Limits
from . import fallback, listing
from .attempts import Sending, answer
from .body import maker_of_details
from .connection import Connection
from .errands import LatestChats
from .repairs.refused import without_retired_name
from .tools import with_tools


class ChatBackend:
    """Serves the models of the main provider and of those that the user has added."""

    def __init__(self, settings: Settings, limits: Limits, earlier: "ChatBackend | None" = None) -> None:
        """It takes over from the `earlier` one, whose running requests go on."""
        self.offer = offer_of(settings)
        self._settings = settings
        self._limits = limits
        self._latest_chats: LatestChats = earlier._latest_chats if earlier else LatestChats()
        effort = EFFORTS.get(settings.reasoning_effort)
        self._default_thinking = Thinking(settings.thinking == "enabled" and effort is not None, effort or "high")
        # The server's watcher ends a stalled request, with a better message. The socket's timeout only backs it up.
        self.connections: dict[str, Connection] = _connections(self.offer.routes, settings.request_timeout + 5, earlier)

    def choose(self, request: ChatRequest, notebook: Notebook, note: Note = ignore) -> Plan:
        caller, asked, offer, listed = request.caller, request.model, self.offer, self._listed_for(request.caller)
        # Cursor's errands may come under its own names. They may hold a whole chat, so they follow that chat.
        is_errand = request.kind != "chat" and names.is_cursors_own(asked)
        if is_errand or not asked.name:
            latest = self._latest_chats.model_for(request, notebook, offer) if is_errand else ""
            route, model = names.named(latest or names.default_name(offer, caller), offer, listed)
            model = asked.served_by(model)
        else:
            route, model = names.choose(asked, names.shown_to(caller, offer), listed, caller)
        if request.kind == "subagent":
            self._latest_chats.renew(notebook.scope, route.label(model.name))  # Its parent is still at work.
        if request.kind == "subagent" and route.subagent_model:
            route, model = _instead_of(model, names.named(route.subagent_model, offer, listed))
        route.api_key_for(caller)  # This refuses a caller who may not use the route.
        plan = self._plan(request, Choice(route, model), note)
        if request.kind == "chat" and request.profile.runs_errands:
            self._latest_chats.record(plan, notebook, has_other_providers=len(offer.routes) > 1)
        return plan

    def send(self, plan: Plan, notebook: Notebook, outcome: Outcome, cancellation: Cancellation) -> Deltas:
        settings, connection = self._settings, self.connections[plan.route.name]
        sending = Sending(
            outcome, cancellation, self.connections, self._limits, settings.request_timeout, settings.repair_replies
        )
        _tell_if_nearly_full(plan, outcome.tell)
        first = _with_marks(plan)
        if plan.route.fallback_model and (substitute := self._fallback_for(plan, outcome)):
            first = fallback.first_of(first, substitute, connection.diversions.get(notebook.scope))
        chat = plan.label if plan.request.kind == "chat" and plan.request.profile.runs_errands else ""
        describer = None
        if any(message.parts for message in plan.messages):
            from .vision import Describer  # Most chats have no image, and the proxy starts sooner without it.

            describer = Describer(self._describer_for, notebook, sending)
        try:
            self._latest_chats.renew(notebook.scope, chat, is_running=True)
            yield from answer(first, sending, [describer.fit_images] if describer else [])
        except UpstreamError as error:
            raise fallback.explained(error, outcome) from error.__cause__
        finally:
            self._latest_chats.renew(notebook.scope, chat)
            if describer and outcome.answering:
                describer.keep_notes()
            if plan.route.fallback_model:
                fallback.record_who_answered(outcome, connection.diversions, notebook.scope)
            for name, attempt in {attempt.plan.route.name: attempt for attempt in outcome.attempts}.items():
                self.connections[name].follow_up(attempt)

    def models(self, caller: Caller = Caller()) -> list[ModelInfo]:
        return listing.models(self.offer, self.connections, self._settings, caller)

    def close(self) -> None:
        for connection in self.connections.values():
            connection.pool.close()

    def _plan(self, request: ChatRequest, choice: Choice, note: Note) -> Plan:
        route, model = choice
        family, label, connection = family_of(model.name), route.label(model.name), self.connections[route.name]
        asked = model.thinking.over(_from_cursor_params(request)).over(request.thinking)
        if request.kind == "summary":  # Cursor discards one that is slow.
            asked = Thinking(enabled=False)
        plan = Plan(
            request.with_model(model),
            route,
            model.name,
            label,
            _possible_thinking(asked.over(self._default_thinking), request, family, label, note),
            request.messages,
            _possible_parameters(request.parameters, family),
            family,
            thinks_by_default=asked.enabled is None,
        )
        if connection.refuses_retired_names and model.name.lower() in names.RETIRED_NAMES:
            note(f"DeepSeek has retired the name {model.name}, so it means {names.FLASH}")
            plan = without_retired_name(plan)
        plan = plan._replace(lesson=connection.lesson(plan.model), window=connection.window(plan.model, family))
        if family.has_details:
            plan = plan._replace(memo=Memo(maker=maker_of_details(plan)))
        return with_tools(plan, note)

    def _listed_for(self, caller: Caller) -> names.Listed:
        return lambda route, sought: self.connections[route.name].listed(caller, sought)

    def _fallback_for(self, plan: Plan, outcome: Outcome) -> Plan | None:
        """The same chat, with its restored reasoning, as the fallback's host takes it."""
        choice = _instead_of(plan.request.model, names.named(plan.route.fallback_model, self.offer))
        if choice.route.label(choice.model.name) == plan.label:
            return None
        try:
            choice.route.api_key_for(plan.request.caller)
            substitute = self._plan(plan.request, choice, ignore)
            outcome.check_budget(substitute)
        except ProxyError as error:
            outcome.note(f"fallback_model cannot be used: {error.message}")
            return None
        return _with_marks(fallback.with_chat_of(plan, substitute))

    def _describer_for(self, plan: Plan) -> Plan | str:
        """The plan for describing an image, which still lacks its message, or else what the log says of having none."""
        setting = self._settings.vision_model
        if not (name := names.describer_of(plan.route, setting)):
            return "" if setting else f"to have images described, run {config_command('vision_model', 'MODEL')}"
        caller, profile = plan.request.caller, plan.request.profile
        choice = names.named(name, self.offer, self._listed_for(caller))
        route, model = _instead_of(ModelName("", Thinking(enabled=False)), choice)
        if refusal := route.refusal_for(caller):
            return f"vision_model cannot be used: {refusal.message}"
        # The user knows better than our table, except that Pro takes an image without seeing it or saying so.
        if family_of(model.name).maker == "deepseek" and "-pro" in model.name.lower():
            return f"vision_model cannot be used: {route.label(model.name)} cannot see"
        request = ChatRequest(caller, profile, model, (), kind="description", stream=True)
        return self._plan(request, Choice(route, model), ignore)


def _connections(routes: Routes, timeout: float, earlier: ChatBackend | None) -> dict[str, Connection]:
    """A connection is kept, with all that it knows, as long as it leads to the same account."""
    kept = dict(earlier.connections) if earlier else {}
    connections = {}
    for name, route in routes.items():
        old = kept[name].route if name in kept else None
        is_same = old and (old.provider, old.url, old.held_key) == (route.provider, route.url, route.held_key)
        connections[name] = kept.pop(name) if is_same else Connection(route, timeout)
        connections[name].route, connections[name].pool.timeout = route, timeout
    for connection in kept.values():
        connection.pool.close()
    return connections


def _instead_of(model: ModelName, choice: Choice) -> Choice:
    """The model that a setting names, with the effort of the one that it replaces unless it has its own."""
    return choice._replace(model=choice.model._replace(thinking=choice.model.thinking.over(model.thinking)))


def _with_marks(plan: Plan) -> Plan:
    marks = (mark.partition(" ") for turn in plan.messages if turn.memo.marks for mark in turn.memo.marks)
    return plan._replace(marks=frozenset(word for word, _, label in marks if label == plan.label))


def _tell_if_nearly_full(plan: Plan, tell: Note) -> None:
    """The count comes when the thinking block is closed, so the step after the first such one says it."""
    were_full = (turn.memo.nearly_full == plan.window for turn in reversed(plan.messages) if turn.role == "assistant")
    if plan.window and next(were_full, False) and not any(were_full):
        tell(f"This chat has nearly filled the {plan.window:,} tokens that {plan.label} can read. Run /summarize soon.")


def _possible_thinking(wanted: Thinking, request: ChatRequest, family: Family, label: str, note: Note) -> Thinking:
    """The thinking that this model can do for this request."""
    is_forced = request.tool_choice in ("required", "named") and request.tool_choice not in family.tool_choices
    if wanted.enabled and is_forced and family.obeys_without_thinking:
        note(f"thinking is off for this request, because {label} refuses it with a forced tool_choice")
        return Thinking(enabled=False)
    if not wanted.enabled and family.thinking_off is None:
        note(f"{label} cannot stop thinking, so it thinks as little as it can")
        return Thinking(True, "low")
    return wanted._replace(effort=EFFORTS.get(wanted.effort or ""))


def _possible_parameters(parameters: JsonObject, family: Family) -> JsonObject:
    stop = parameters.get("stop")
    if family.max_stops and isinstance(stop, list) and len(stop) > family.max_stops:
        raise BadRequest("stop", f"may hold at most {counted(family.max_stops, 'string')} for this model.")
    kept = {name: value for name, value in parameters.items() if name not in family.fixed}
    return kept | {name: min(max(kept[name], low), high) for name, (low, high) in family.ranges.items() if name in kept}


def _from_cursor_params(request: ChatRequest) -> Thinking:
    if not request.cursor_params:
        return Thinking()
    opinion = Thinking.from_word(request.cursor_params.get("thinking", ""))
    if opinion is None or len(request.cursor_params) > 1:
        raise BadRequest("cursor_params", "may hold only `thinking` for this model: off, low, high or max.")
    return opinion
