"""The whole life of one chat request. Start reading here; docs/how-it-works.md has a map of the rest."""

import logging
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from typing import NamedTuple, Protocol

from .chat import Caller, ChatRequest, Deltas, Note, Profile
from .clients import profiles
from .clients.replies import StreamWriter, Writer, writer_for
from .clients.request import parse_request
from .errors import ClientLeft, ProxyError
from .models.names import ModelInfo
from .models.plan import Plan
from .outcome import Outcome
from .reasoning.restore import Restorer
from .reasoning.stored import Notebook
from .settings.schema import Settings
from .system.cancellation import Cancellation
from .system.terminal import redact
from .usage.accountant import Accountant

log = logging.getLogger(__name__)


class Incoming(NamedTuple):
    """A chat request that the server has admitted. Its body has not been read yet."""

    path: str  # With its method, for the log.
    user_agent: str
    caller: Caller
    deployment: str  # The model's name in an Azure-style address, or "".
    session_id: str
    read_body: Callable[[], bytes]


class Responder(Protocol):
    """The way back to the client. server/handler.py implements it with HTTP."""

    def answering(self, stream: bool) -> AbstractContextManager[Cancellation]:
        """Inside this block a stream gets heartbeats, and Stop or a stalled backend cancels the request."""

    def has_begun(self) -> bool:
        """Whether a stream's status has gone out, with an event or a heartbeat."""

    def send_events(self, events: str, is_answered: bool = False) -> None:
        """`is_answered` says that a model has begun to answer. A line of ours proves nothing about the caller."""

    def send_ending(self, ending: str) -> None:
        """Send the last events of a stream, or the whole of a reply that is not streamed."""

    def send_failure(self, error: ProxyError, profile: Profile) -> None:
        """Send an error: with its own HTTP status, or as a last event if the stream has already begun."""


class Backend(Protocol):
    """It speaks one upstream protocol. The notebook holds what it keeps for this caller from request to request."""

    def choose(self, request: ChatRequest, notebook: Notebook, note: Note) -> Plan: ...

    def send(self, plan: Plan, notebook: Notebook, outcome: Outcome, cancellation: Cancellation) -> Deltas:
        """Add each attempt to the outcome, and yield what the model says. That ends in one finish, or a ProxyError."""

    def models(self, caller: Caller = Caller()) -> list[ModelInfo]: ...

    def close(self) -> None: ...


class Pipeline:
    """The stages of a request. Each returns a new value, and `outcome` collects those for the accounts."""

    def __init__(self, settings: Settings, backend: Backend, restorer: Restorer, accountant: Accountant) -> None:
        self.settings = settings
        self.backend = backend
        self.restorer = restorer
        self.accountant = accountant

    def answer(self, incoming: Incoming, client: Responder) -> None:
        _, user_agent, caller, deployment, session_id, read_body = incoming
        outcome = self.accountant.begin(incoming.path, caller, profiles.identify(user_agent))
        notebook = self.restorer.notebook(caller)
        try:
            # 1. Parse: any dialect becomes one checked request, with a history that a model accepts.
            body = read_body()
            outcome.body = body if self.accountant.keeps_bodies else b""
            request = parse_request(body, self.settings, caller, user_agent, deployment, session_id, outcome.note)
            del body  # It holds the whole chat once more, and the answer may take minutes.
            self.accountant.note_client(outcome, request.profile)

            # 2. Choose the provider, the model, its thinking and the form of its tools.
            outcome.plan = plan = self.backend.choose(request, notebook, outcome.note)
            outcome.check_budget(plan)

            # 3. Restore the reasoning that the client has dropped. If some is really lost, nothing is sent.
            outcome.restoration = restoration = self.restorer.restore(plan, outcome.note, outcome.tell)
            if restoration.refusal:
                raise restoration.refusal
            plan = plan._replace(messages=restoration.messages)

            # 4. Send the request. backends/completions/attempts.py has the loop that asks again after a fault.
            # 5. Relay the reply: store it, and rewrite it for this client.
            writer = writer_for(plan)
            saving = self.restorer.saving(plan, restoration, outcome.reply)
            with client.answering(request.stream) as cancellation, saving as save:
                deltas = self.backend.send(plan, notebook, outcome, cancellation)
                try:
                    with closing(relay(deltas, outcome, writer, save, cancellation)) as rewritten:
                        for events in rewritten:
                            client.send_events(events, outcome.attempts[-1].reply.has_started)
                except ProxyError as error:
                    self._break_off(error, writer, client, caller)
                    raise
            client.send_ending(writer.end(outcome.attempts[-1].reply))
        except Exception as error:
            outcome.error = as_proxy_error(error)
            client.send_failure(outcome.error, outcome.profile)
        finally:
            # 6. Account: the log line, the totals, the status page and the trace.
            self.accountant.record(outcome)

    def _break_off(self, error: ProxyError, writer: Writer, client: Responder, caller: Caller) -> None:
        """Nobody knows how Cursor shows an error in a stream that has begun, so the mirror has its words too."""
        if isinstance(writer, StreamWriter) and client.has_begun() and not isinstance(error, ClientLeft):
            words = redact(error.message, (caller.forwarded_key, *self.settings.secrets))
            if events := writer.break_off(words):
                client.send_events(events)


def relay(
    deltas: Deltas, outcome: Outcome, writer: Writer, save: Callable[[], None], cancellation: Cancellation
) -> Generator[str, None, None]:
    """Yield each delta as the client reads it, after any line of ours. Closing this hangs up on the backend."""
    try:
        with closing(deltas):
            for delta in deltas:
                cancellation.note_progress()
                if delta.finish:
                    save()  # The client may send its next request as soon as it sees the finish.
                if events := writer.write(delta, outcome.attempts[-1].plan, outcome.notices):
                    yield events
                outcome.notices.clear()
    finally:
        save()  # If Stop was pressed or the backend broke off, the reply is stored as far as it came.


def as_proxy_error(error: Exception) -> ProxyError:
    """What to tell the client about an exception that has ended its request. Any but our own is a bug."""
    if isinstance(error, ProxyError):
        return error.with_traceback(None)  # The traceback would keep the request's text in memory.
    log.error("A bug in the proxy. Please report it with these lines:", exc_info=error)
    return ProxyError(500, "internal_error", "The proxy has a bug; its log has the details.")
