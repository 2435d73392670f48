"""The Cursor backend: chooses a model and its parameters, and has a new agent or a session's agent answer."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import replace

from ...clients.request import read_model_name
from ...errors import BadRequest, SetupError, UpstreamError
from ...messages import (
    ChatRequest,
    Delta,
    Message,
    ModelInfo,
    ModelName,
    ModelParameter,
    Plan,
    Thinking,
    UpstreamRequest,
)
from ...settings.schema import Settings
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject, as_text, members
from .. import Deltas
from . import levels
from .bridge import Supervisor
from .prompt import bridge_message
from .run import Agent, Run
from .sessions import Session, Sessions

_CATALOGUE_SECONDS = 300


class CursorBackend:
    """Serves Cursor's own models through one bridge."""

    def __init__(self, settings: Settings) -> None:
        if not settings.cursor_api_key:
            raise SetupError(
                "The Cursor backend needs a key. Make one at https://cursor.com/dashboard, and set CURSOR_API_KEY in"
                " the environment or in ./.env."
            )
        self._settings = settings
        self._api_key = settings.cursor_api_key
        self._default_model = read_model_name(settings.model, settings.model_aliases)
        self._supervisor = Supervisor()
        self._catalogue: dict[str, ModelInfo] = {}
        self._catalogue_expires = 0.0
        self.sessions = Sessions(settings.session_ttl_minutes * 60)

    def choose(self, request: ChatRequest) -> Plan:
        if request.tools or request.server_tools:
            raise BadRequest("tools", "cannot be used with Cursor's models here. Leave them out, or use DeepSeek's.")
        session = self.sessions.find(request.session_id) if request.session_id else None
        request = _continuing(session, request) if session else request
        model = _named(request.model, self._default_model)
        parameters, thinking, notes = self._select(model, request.cursor_params, request.thinking)
        return Plan(
            request.with_model(model),
            model.name,
            thinking,
            request.messages,
            parameters,
            thinking_as_metadata=bool(thinking.enabled),
            notes=notes,
        )

    def build(self, plan: Plan, messages: tuple[Message, ...]) -> UpstreamRequest:
        message = bridge_message(messages, plan.request.format_instruction)
        return UpstreamRequest(plan, messages, {"model": _model_json(plan.model, plan.parameters), "message": message})

    def send(self, upstream: UpstreamRequest, api_key: str, cancellation: Cancellation) -> Deltas:
        if upstream.plan.request.session_id:
            yield from self._send_in_session(upstream, cancellation)
            return
        agent = self._new_agent(upstream.body["model"])
        try:
            yield from Run(agent, upstream.plan).ask(upstream.body["message"], {}, cancellation)
        finally:
            agent.delete()

    def create_session(self, asked: ModelName, cursor_params: Mapping[str, str]) -> Session:
        """Its agent is created at once, so that a wrong model or API key is refused here."""
        model = _named(asked, self._default_model)
        parameters = self._select(model, cursor_params, Thinking()).parameters
        with self.sessions.using(Session(str(uuid.uuid4()), model, cursor_params), Cancellation()) as session:
            session.agent = self._new_agent(_model_json(model.name, parameters))
        return session

    def models(self) -> list[ModelInfo]:
        self._fetch_catalogue()
        aliases = self._settings.model_aliases
        named = [self._listed(read_model_name(alias, aliases).name)._replace(id=alias) for alias in aliases]
        return [*self._catalogue.values(), *named]

    def health(self) -> JsonObject:
        if self._supervisor.is_healthy():
            return {"status": "ok", "bridge": "connected"}
        return {"status": "degraded", "bridge": "unavailable"}

    def close(self) -> None:
        self.sessions.close()
        self._supervisor.close()

    def _send_in_session(self, upstream: UpstreamRequest, cancellation: Cancellation) -> Deltas:
        request, model = upstream.plan.request, upstream.body["model"]
        new = Session(request.session_id, request.model, request.cursor_params)
        with self.sessions.using(new, cancellation) as session:
            agent, unseen = session.prepare(upstream.messages, lambda: self._new_agent(model))
            age = "its" if session.seen.chat else "a new"
            yield Delta(note=f"session: {age} agent got {len(unseen)} of {len(upstream.messages)} message(s)")
            run = Run(agent, upstream.plan)
            # Without `force`, an earlier run that could not be cancelled would block the agent for good.
            options = {"model": model, "local": {"force": True}}
            try:
                yield from run.ask(bridge_message(unseen, request.format_instruction), options, cancellation)
            finally:
                session.seen = session.seen.after(upstream.messages, unseen, run.answer)
                if run.answer is not None:
                    session.model, session.cursor_params = request.model, request.cursor_params

    def _new_agent(self, model: JsonObject) -> Agent:
        return Agent.create(self._supervisor.bridge(), self._api_key, model)

    def _select(self, model: ModelName, cursor_params: Mapping[str, str], from_fields: Thinking) -> levels.Selection:
        asked = model.thinking.over(from_fields)
        return levels.select(self._listed(model.name), cursor_params, asked, self._settings.thinking_level)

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
        self._catalogue_expires = time.monotonic() + _CATALOGUE_SECONDS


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
