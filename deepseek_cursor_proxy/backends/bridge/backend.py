"""The Cursor backend: chooses a model and its parameters, and has a new agent or a session's agent answer."""

import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import datetime, timezone

from ...chat import Caller, ChatRequest, Deltas, ModelName, Note, Thinking, ignore
from ...clients.dialects import optional
from ...clients.request import read_cursor_params, read_json_body
from ...errors import BadRequest, ProxyError, SetupError, UpstreamError, counted
from ...models.names import ModelInfo, ModelParameter, read_model_name, split_parameters
from ...models.plan import Plan
from ...outcome import Attempt, Outcome
from ...reasoning.stored import Notebook
from ...settings.routes import routes_of
from ...settings.schema import Settings
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject, as_text, members
from . import levels
from .process import Supervisor
from .prompt import bridge_message
from .run import Agent, Run
from .sessions import Session, Sessions

_CATALOGUE_SECONDS = 300


class CursorBackend:
    """Serves Cursor's own models through one bridge."""

    def __init__(self, settings: Settings, earlier: "CursorBackend | None" = None) -> None:
        """It takes over the bridge and the sessions of the `earlier` one."""
        if not settings.cursor_api_key:
            raise SetupError(
                "The Cursor backend needs a key. Make one at https://cursor.com/dashboard, and set CURSOR_API_KEY in"
                " the environment or in ./.env."
            )
        self._settings = settings
        self._route = routes_of(settings)[""]  # The accounts name its provider.
        self._api_key = settings.cursor_api_key
        self._default_model = read_model_name(settings.model, settings.model_aliases)
        self._catalogue: dict[str, ModelInfo] = earlier._catalogue if earlier else {}
        self._catalogue_expires = 0.0
        self._long_names: dict[str, str] = {}
        self._supervisor: Supervisor = earlier._supervisor if earlier else Supervisor()
        self.sessions: Sessions = earlier.sessions if earlier else Sessions(settings.session_ttl_minutes * 60)
        self.sessions.ttl_seconds = settings.session_ttl_minutes * 60

    def choose(self, request: ChatRequest, notebook: Notebook, note: Note = ignore) -> Plan:
        if (request.tools or request.server_tools) and request.tool_choice != "none":
            raise BadRequest("tools", "cannot be used with Cursor's models here. Leave them out, or use DeepSeek's.")
        session = self.sessions.find(self._owner(request.caller), request.session_id) if request.session_id else None
        request = _continuing(session, request) if session else request
        model = _named(request.model, self._default_model)
        parameters, thinking, shortfall = self._select(model, request.cursor_params, request.thinking)
        if shortfall:
            note(shortfall)
        request = request.with_model(model)._replace(wants_metadata=True)
        return Plan(request, self._route, _bare(model), _bare(model), thinking, request.messages, parameters)

    def send(self, plan: Plan, notebook: Notebook, outcome: Outcome, cancellation: Cancellation) -> Deltas:
        message = bridge_message(plan.messages, plan.request.format_instruction())
        attempt = outcome.begin(plan, plan, {"model": _model_json(plan.model, plan.parameters), "message": message})
        send = self._send_in_session if plan.request.session_id else self._send_alone
        with closing(send(attempt, outcome.note, cancellation)) as deltas:
            for delta in deltas:
                attempt.reply.add(delta)
                yield delta

    def serve_sessions(
        self, caller: Caller, method: str, session_id: str, read_body: Callable[[], bytes]
    ) -> tuple[int, JsonObject]:
        """The status and the body of an answer under /v1/sessions, in the form that cursorpipe's clients read."""
        owner = self._owner(caller)
        if method == "POST":
            body = read_json_body(read_body() or b"{}")
            model = read_model_name((optional(body, "model", str) or "").strip(), self._settings.model_aliases)
            return 201, _session_json(self._create_session(owner, model, read_cursor_params(body)))
        if not session_id:
            return 200, {"object": "list", "data": [_session_json(session) for session in self.sessions.all(owner)]}
        session = self.sessions.find(owner, session_id)
        if session is None:
            message = "There is no such session. It may have expired; GET /v1/sessions lists the open ones."
            raise ProxyError(404, "session_not_found", message)
        if method == "DELETE":
            self.sessions.delete(session)
            return 200, {"deleted": True, "id": session.id}
        return 200, _session_json(session)

    def _owner(self, caller: Caller) -> str:
        """Each key of `access_token` has its own sessions. Without that setting, all who may call are one user."""
        return caller.presented_key if self._settings.access_token else ""

    def _create_session(self, owner: str, asked: ModelName, cursor_params: Mapping[str, str]) -> Session:
        """Its agent is created at once, so that a wrong model or API key is refused here."""
        model = _named(asked, self._default_model)
        parameters = self._select(model, cursor_params, Thinking()).parameters
        with self.sessions.using(Session(owner, str(uuid.uuid4()), model, cursor_params), Cancellation()) as session:
            session.agent = self._new_agent(_model_json(_bare(model), parameters))
        return session

    def models(self, caller: Caller = Caller()) -> list[ModelInfo]:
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

    def check_default_model(self) -> str:
        """For `doctor`. It returns the model's name, or raises."""
        self._select(self._default_model, {}, Thinking())
        return self._default_model.name

    def health(self) -> JsonObject:
        if self._supervisor.is_healthy():
            return {"status": "ok", "bridge": "connected"}
        return {"status": "degraded", "bridge": "unavailable"}

    def close(self) -> None:
        self.sessions.close()
        self._supervisor.close()

    def _send_alone(self, attempt: Attempt, note: Note, cancellation: Cancellation) -> Deltas:
        agent = self._new_agent(attempt.body["model"])
        try:
            yield from Run(agent, attempt).ask(attempt.body["message"], {}, cancellation)
        finally:
            agent.delete()

    def _send_in_session(self, attempt: Attempt, note: Note, cancellation: Cancellation) -> Deltas:
        request, model = attempt.plan.request, attempt.body["model"]
        new = Session(self._owner(request.caller), request.session_id, request.model, request.cursor_params)
        with self.sessions.using(new, cancellation) as session:
            agent, unseen = session.prepare(request.messages, lambda: self._new_agent(model))
            age = "its" if session.seen.chat else "a new"
            note(f"session: {age} agent got {len(unseen)} of {counted(len(request.messages), 'message')}")
            run = Run(agent, attempt)
            # Without `force`, an earlier run that could not be cancelled would block the agent for good.
            options = {"model": model, "local": {"force": True}}
            try:
                yield from run.ask(bridge_message(unseen, request.format_instruction()), options, cancellation)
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
    return request._replace(model=model, cursor_params=request.cursor_params or (kept_params if is_same_model else {}))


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
    return ModelInfo(as_text(item.get("id")), "cursor", tuple(parameters), uses_tools=False)
