"""The whole life of one chat request. Start reading here; docs/how-it-works.md has a map of the rest."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Protocol

from .backends import Backend, Deltas
from .chat import Profile, Reply
from .clients import profiles
from .clients.replies import Writer, writer_for
from .clients.request import parse_request
from .errors import ProxyError, as_proxy_error
from .models.routes import Caller
from .reasoning.restore import Restorer
from .settings.schema import Settings
from .system.cancellation import Cancellation
from .usage.accountant import Accountant


@dataclass(frozen=True)
class Incoming:
    """A chat request that the web layer has admitted. Its body has not been read yet."""

    path: str  # With its method, for the log.
    user_agent: str
    caller: Caller
    deployment: str  # The model's name in an Azure-style address, or "".
    session_id: str
    read_body: Callable[[], bytes]


class Responder(Protocol):
    """The way back to the client. web/handler.py implements it with HTTP."""

    def answering(self, stream: bool) -> AbstractContextManager[Cancellation]:
        """Inside this block a stream gets heartbeats, and Stop or a stalled backend cancels the request."""

    def send_events(self, events: str) -> None: ...

    def send_ending(self, ending: str) -> None:
        """Send the last events of a stream, or the whole of a reply that is not streamed."""

    def send_failure(self, error: ProxyError, profile: Profile) -> None:
        """Send an error: with its own HTTP status, or as a last event if the stream has already begun."""


@dataclass(frozen=True)
class Pipeline:
    """The stages of a request. Each returns a new value, and `outcome` only collects those for the accounts."""

    settings: Settings
    backend: Backend
    restorer: Restorer
    accountant: Accountant

    def answer(self, incoming: Incoming, client: Responder) -> None:
        outcome = self.accountant.begin(incoming.path, incoming.caller, profiles.identify(incoming.user_agent))
        try:
            # 1. Parse: any dialect becomes one checked request, with a history that a model accepts.
            body = incoming.read_body()
            outcome.body = body if self.accountant.keeps_bodies else b""
            request = parse_request(
                body, self.settings, incoming.caller, incoming.user_agent, incoming.deployment, incoming.session_id
            )
            del body  # It holds the whole chat once more, and the answer may take minutes.
            self.accountant.note_client(outcome, request.profile)

            # 2. Choose the provider, the model, its thinking and the form of its tools.
            outcome.plan = plan = self.backend.choose(request)
            self.accountant.check_budget()

            # 3. Restore the reasoning that the client has dropped. If some is really lost, nothing is sent.
            outcome.restoration = restoration = self.restorer.restore(plan)
            if restoration.refusal:
                raise restoration.refusal

            # 4. Send the request. The backend may have images described, which it keeps in the notebook, and may ask
            #    again after a fault: see backends/chat/attempts.py.
            # 5. Relay the reply: store it, and rewrite it for this client.
            plan = replace(plan, messages=restoration.messages)
            outcome.reply = reply = Reply()
            writer, saving = writer_for(plan), self.restorer.saving(plan, restoration, reply)
            with client.answering(request.stream) as cancellation, saving as save:
                deltas = self.backend.send(plan, self.restorer.notebook(incoming.caller), cancellation)
                with closing(relay(deltas, reply, writer, save, cancellation)) as rewritten:
                    for events in rewritten:
                        client.send_events(events)
            client.send_ending(writer.end(reply))
        except Exception as error:
            outcome.error = as_proxy_error(error)
            client.send_failure(outcome.error, outcome.profile)
        finally:
            # 6. Account: the log line, the totals, the status page and the trace.
            self.accountant.record(outcome)


def relay(
    deltas: Deltas, reply: Reply, writer: Writer, save: Callable[[], None], cancellation: Cancellation
) -> Generator[str, None, None]:
    """Add each delta to the reply, and yield it as the client reads it. Closing this hangs up on the backend."""
    try:
        with closing(deltas):
            for delta in deltas:
                cancellation.note_progress()
                reply.add(delta)
                if delta.finish:
                    save()  # The client may send its next request as soon as it sees the finish.
                if events := writer.write(delta):
                    yield events
    except ProxyError:
        if events := writer.break_off():
            yield events
        raise
    finally:
        save()  # If Stop was pressed or the backend broke off, the reply is stored as far as it came.
