"""The Cursor backend: chooses a model and its parameters, and has a new agent or a session's agent answer."""

import copy
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, timezone

from ...chat import Attempt, ChatRequest, Delta, ModelInfo, ModelName, ModelParameter, Plan, Thinking
from ...clients.dialects import optional
from ...clients.request import read_cursor_params, read_json_body
from ...errors import BadRequest, ProxyError, SetupError, UpstreamError
from ...models.names import read_model_name, split_parameters
from ...models.routes import Routes, routes_of
from ...reasoning.stored import Notebook
from ...settings.schema import Settings
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject, as_text, members
from ...system.limits import Limits
from .. import Deltas, Description, Doctor, format_instruction
from . import levels
from .process import Bridge, Supervisor, find_launcher
from .prompt import bridge_message
from .run import Agent, Run
from .sessions import Session, Sessions

_CATALOGUE_SECONDS = 300


class CursorBackend:
    """Serves Cursor's own models through one bridge."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self._take(settings)
        self._supervisor = Supervisor()
        self._catalogue: dict[str, ModelInfo] = {}
        self._long_names: dict[str, str] = {}
        self.sessions = Sessions(settings.session_ttl_minutes * 60)

    def _take(self, settings: Settings) -> None:
        if not settings.cursor_api_key:
            raise SetupError(
                "The Cursor backend needs a key. Make one at https://cursor.com/dashboard, and set CURSOR_API_KEY in"
                " the environment or in ./.env."
            )
        self.routes: Routes = routes_of(settings)
        self._settings = settings
        self._api_key = settings.cursor_api_key
        self._default_model = read_model_name(settings.model, settings.model_aliases)
        self._catalogue_expires = 0.0

    def choose(self, request: ChatRequest) -> Plan:
        if (request.tools or request.server_tools) and request.tool_choice != "none":
            raise BadRequest("tools", "cannot be used with Cursor's models here. Leave them out, or use DeepSeek's.")
        session = self.sessions.find(request.session_id) if request.session_id else None
        request = _continuing(session, request) if session else request
        model = _named(request.model, self._default_model)
        parameters, thinking, notes = self._select(model, request.cursor_params, request.thinking)
        request = replace(request.with_model(model), wants_metadata=True)
        return Plan(request, self.routes[""], _bare(model), thinking, request.messages, parameters, notes=notes)

    def send(self, plan: Plan, notebook: Notebook, cancellation: Cancellation) -> Deltas:
        model = _model_json(plan.model, plan.parameters)
        message = bridge_message(plan.messages, format_instruction(plan.request))
        attempt = Attempt(plan, {"model": model, "message": message})
        yield Delta(attempt=attempt)
        if plan.request.session_id:
            yield from self._send_in_session(attempt, cancellation)
            return
        agent = self._new_agent(model)
        try:
            yield from Run(agent, attempt).ask(message, {}, cancellation)
        finally:
            agent.delete()

    def serve_sessions(self, method: str, session_id: str, read_body: Callable[[], bytes]) -> tuple[int, JsonObject]:
        """In the form that cursorpipe's clients read."""
        if method == "POST":
            body = read_json_body(read_body() or b"{}")
            model = read_model_name((optional(body, "model", str) or "").strip(), self._settings.model_aliases)
            return 201, _session_json(self._create_session(model, read_cursor_params(body)))
        if not session_id:
            return 200, {"object": "list", "data": [_session_json(session) for session in self.sessions.all()]}
        session = self.sessions.find(session_id)
        if session is None:
            message = "There is no such session. It may have expired; GET /v1/sessions lists the open ones."
            raise ProxyError(404, "session_not_found", message)
        if method == "DELETE":
            self.sessions.delete(session)
            return 200, {"deleted": True, "id": session.id}
        return 200, _session_json(session)

    def _create_session(self, asked: ModelName, cursor_params: Mapping[str, str]) -> Session:
        """Its agent is created at once, so that a wrong model or API key is refused here."""
        model = _named(asked, self._default_model)
        parameters = self._select(model, cursor_params, Thinking()).parameters
        with self.sessions.using(Session(str(uuid.uuid4()), model, cursor_params), Cancellation()) as session:
            session.agent = self._new_agent(_model_json(_bare(model), parameters))
        return session

    def models(self) -> list[ModelInfo]:
        self._fetch_catalogue()
        aliases = self._settings.model_aliases
        named = [self._listed(_bare(read_model_name(alias, aliases)))._replace(id=alias) for alias in aliases]
        variants = [
            model._replace(id=f"{model.id}:{parameter.id}={value}")
            for model in self._catalogue.values()
            for parameter in model.parameters or ()
            if parameter.id not in levels.THINKING_PARAMETERS  # Those have the shorter suffixes, such as `:high`.
            for value in parameter.values
        ]
        return [*self._catalogue.values(), *named, *variants]

    def describe(self) -> Description:
        return Description(
            "Cursor",
            [self._settings.model],
            f"or any that /v1/models lists; thinking: {self._settings.thinking_level or 'off'}",
            is_for_cursor=False,
            public_warning="This backend can be reached from outside. Cursor's terms forbid giving others access"
            " under your account, so keep the API key to yourself.",
            other_protocols="Cursor's models cannot serve them through this proxy.",
            has_sessions=True,
        )

    def look_around(self) -> None:
        """There is nothing to ask ahead: the catalogue is read when a request needs it."""

    def with_settings(self, settings: Settings) -> "CursorBackend":
        """The bridge and the sessions go on."""
        successor = copy.copy(self)
        successor._take(settings)
        self.sessions.ttl_seconds = settings.session_ttl_minutes * 60
        return successor

    @staticmethod
    def examine(settings: Settings, doctor: Doctor) -> None:
        def bridge() -> str:
            Bridge(find_launcher()).close()
            return "it starts, and obeys the empty list of tools"

        def key() -> str:
            backends.append(stack.enter_context(closing(CursorBackend(settings, Limits()))))
            backends[0]._fetch_catalogue()
            return f"Cursor accepts it, and lists {len(backends[0]._catalogue)} models"

        def model() -> str:
            backends[0]._select(backends[0]._default_model, {}, Thinking())
            return f"{backends[0]._default_model.name} is offered"

        backends: list[CursorBackend] = []
        with ExitStack() as stack:
            if doctor.check("Bridge", bridge) and doctor.check("API key", key):
                doctor.check("Model", model)

    def health(self) -> JsonObject:
        if self._supervisor.is_healthy():
            return {"status": "ok", "bridge": "connected"}
        return {"status": "degraded", "bridge": "unavailable"}

    def close(self) -> None:
        self.sessions.close()
        self._supervisor.close()

    def _send_in_session(self, attempt: Attempt, cancellation: Cancellation) -> Deltas:
        request, model = attempt.plan.request, attempt.body["model"]
        new = Session(request.session_id, request.model, request.cursor_params)
        with self.sessions.using(new, cancellation) as session:
            agent, unseen = session.prepare(request.messages, lambda: self._new_agent(model))
            age = "its" if session.seen.chat else "a new"
            yield Delta(note=f"session: {age} agent got {len(unseen)} of {len(request.messages)} message(s)")
            run = Run(agent, attempt)
            # Without `force`, an earlier run that could not be cancelled would block the agent for good.
            options = {"model": model, "local": {"force": True}}
            try:
                yield from run.ask(bridge_message(unseen, format_instruction(request)), options, cancellation)
            finally:
                session.seen = session.seen.after(request.messages, unseen, run.answer)
                if run.answer is not None:
                    session.model, session.cursor_params = request.model, request.cursor_params

    def _new_agent(self, model: JsonObject) -> Agent:
        return Agent.create(self._supervisor.bridge(), self._api_key, model)

    def _select(self, model: ModelName, cursor_params: Mapping[str, str], from_fields: Thinking) -> levels.Selection:
        model, in_name = split_parameters(model)
        asked, level = model.thinking.over(from_fields), self._settings.thinking_level
        return levels.select(self._resolved(model.name), cursor_params, asked, level, in_name)

    def _resolved(self, name: str) -> ModelInfo:
        """The bridge also takes short names, such as `opus`. Only a new agent says which model is behind one."""
        if self._listed(name).parameters is None and name not in self._long_names:
            agent = self._new_agent({"id": name})
            agent.delete()
            self._long_names[name] = agent.model
        return self._listed(self._long_names.get(name) or name)

    def _listed(self, name: str) -> ModelInfo:
        if time.monotonic() > self._catalogue_expires:
            try:
                self._fetch_catalogue()
            except UpstreamError:
                if not self._catalogue:  # An older catalogue is good enough for a chat.
                    raise
        return self._catalogue.get(name) or ModelInfo(name, "cursor")

    def _fetch_catalogue(self) -> None:
        reply = self._supervisor.bridge().call("SdkCursorService/ListModels", {"options": {"apiKey": self._api_key}})
        self._catalogue = {model.id: model for model in map(_model_info, members(reply, "items"))}
        self._long_names = {}
        self._catalogue_expires = time.monotonic() + _CATALOGUE_SECONDS


def _bare(model: ModelName) -> str:
    return split_parameters(model)[0].name


def _named(model: ModelName, default: ModelName) -> ModelName:
    return model if model.name else model.served_by(default)


def _continuing(session: Session, request: ChatRequest) -> ChatRequest:
    """A session keeps its model and `cursor_params`, but a level that this request gives replaces the kept one."""
    kept_model, kept_params = session.model, session.cursor_params
    if request.model.thinking.over(request.thinking).enabled is not None:
        kept_model = kept_model._replace(thinking=Thinking())
        kept_params = {name: value for name, value in kept_params.items() if name not in levels.THINKING_PARAMETERS}
    model = _named(request.model, kept_model)
    is_same_model = model.name == kept_model.name  # Another model lists other parameters.
    return replace(request, model=model, cursor_params=request.cursor_params or (kept_params if is_same_model else {}))


def _model_json(name: str, parameters: Mapping[str, str]) -> JsonObject:
    return {"id": name, "params": [{"id": id, "value": value} for id, value in parameters.items()]}


def _session_json(session: Session) -> JsonObject:
    return {
        "id": session.id,
        "model": session.model.name,
        "created_at": datetime.fromtimestamp(session.created_at, timezone.utc).isoformat(),
        "last_used_at": datetime.fromtimestamp(session.last_used_at, timezone.utc).isoformat(),
    }


def _model_info(item: JsonObject) -> ModelInfo:
    parameters = [
        ModelParameter(
            as_text(parameter.get("id")),
            as_text(parameter.get("displayName") or parameter.get("id")),
            {
                as_text(value.get("value")): as_text(value.get("displayName") or value.get("value"))
                for value in members(parameter, "values")
            },
        )
        for parameter in members(item, "parameters")
    ]
    return ModelInfo(as_text(item.get("id")), "cursor", tuple(parameters))
