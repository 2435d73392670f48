"""A session is an agent that is kept between requests, under an id that the client chooses or asks for."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...chat import Message, ModelName
from ...errors import ProxyError
from ...system.cancellation import Cancellation
from .run import Agent
from .seen import Seen

MAX_SESSIONS = 200
_SWEEP_SECONDS = 60


class Session:
    """One chat with one agent. Only the thread that holds `lock` changes it."""

    def __init__(self, owner: str, id: str, model: ModelName, cursor_params: Mapping[str, str]) -> None:
        self.id = id
        self.address = (owner, id)  # Two owners may choose the same id.
        self.model = model  # This and `cursor_params` serve a request that names none of its own.
        self.cursor_params = cursor_params
        self.agent: Agent | None = None
        self.seen = Seen()
        self.is_loss_reported = False
        # These use the wall clock, because the monotonic one stands still while a laptop sleeps.
        self.created_at = self.last_used_at = time.time()
        self.lock = threading.Lock()

    def prepare(self, messages: Sequence[Message], new_agent: Callable[[], Agent]) -> tuple[Agent, Sequence[Message]]:
        """The agent that answers these messages, and those of them that it must be sent."""
        if self.agent and not self.agent.is_lost:
            if unseen := self.seen.unseen(messages):
                return self.agent, unseen
        elif self.seen.chat and not (self.is_loss_reported and self.seen.is_resent_in(messages)):
            self.is_loss_reported = True
            # Clients repeat a request after a 409 or a 5xx without telling their user, but not after a 410.
            raise ProxyError(
                410,
                "session_lost",
                "This session's chat was lost when the Cursor bridge stopped. Send the whole chat again, or start"
                " afresh: use another X-Cursor-Session-ID, or delete this session.",
            )
        agent = new_agent()  # If this fails, the session keeps the agent that it has.
        self.delete_agent()
        self.agent, self.seen, self.is_loss_reported = agent, Seen(), False
        return agent, messages

    def delete_agent(self) -> None:
        if self.agent:
            self.agent.delete()


class Sessions:
    """The open sessions. It lets one request at a time use each, and ends those that nobody has used for a while."""

    def __init__(self, ttl_seconds: float) -> None:
        self.ttl_seconds = ttl_seconds
        self._sessions: dict[tuple[str, str], Session] = {}
        self._requests: dict[Cancellation, Session] = {}  # Those that use a session or wait for one.
        self._lock = threading.Lock()  # For the two tables. It is never held during a call to the bridge.
        self._is_closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, daemon=True)
        self._sweeper.start()

    def all(self, owner: str) -> list[Session]:
        self._end_expired()
        with self._lock:
            return [session for address, session in self._sessions.items() if address[0] == owner]

    def find(self, owner: str, session_id: str) -> Session | None:
        self._end_expired()
        return self._sessions.get((owner, session_id))

    @contextmanager
    def using(self, new: Session, cancellation: Cancellation) -> Iterator[Session]:
        """Hold the session with the id of `new`, which is `new` itself if there is none. Stop ends the wait for it."""
        self._end_expired()
        with self._lock:
            if new.address not in self._sessions and len(self._sessions) >= MAX_SESSIONS:
                # Ending an old session to make room would make some other chat forget everything.
                raise ProxyError(
                    429,
                    "too_many_sessions",
                    f"The proxy already has {MAX_SESSIONS} sessions. End one with DELETE /v1/sessions/ID, lower"
                    " session_ttl_minutes, or send the whole chat without X-Cursor-Session-ID.",
                )
            self._requests[cancellation] = session = self._sessions.setdefault(new.address, new)
        try:
            while not session.lock.acquire(timeout=cancellation.interval):
                cancellation.check()
                cancellation.note_progress()  # The run ahead of this one has a time limit of its own.
            try:
                cancellation.check()
                yield session
            finally:
                session.last_used_at = time.time()
                session.lock.release()
        finally:
            with self._lock:
                del self._requests[cancellation]
                is_empty = not session.agent and session not in self._requests.values()
                if is_empty and self._sessions.get(session.address) is session:  # Its first request was refused.
                    del self._sessions[session.address]

    def delete(self, session: Session) -> None:
        """End a session, and with it the requests that use it or wait for it."""
        with self._lock:
            if self._sessions.get(session.address) is session:
                del self._sessions[session.address]
            requests = [request for request, used in self._requests.items() if used is session]
        for request in requests:
            request.cancel(ProxyError(410, "session_deleted", "The session was deleted before this answer ended."))
        with session.lock:
            session.delete_agent()

    def close(self) -> None:
        """The agents need no deleting here: they are kept in the bridge's folder, which is removed with the bridge."""
        self._is_closed.set()
        self._sweeper.join(1)  # It may be calling the bridge, but a bridge that hangs must not delay the exit.

    def _sweep(self) -> None:
        while not self._is_closed.wait(min(max(self.ttl_seconds, 0.05), _SWEEP_SECONDS)):
            self._end_expired()

    def _end_expired(self) -> None:
        with self._lock:
            oldest, in_use = time.time() - self.ttl_seconds, set(self._requests.values())
            expired = [item for item in self._sessions.values() if item.last_used_at < oldest and item not in in_use]
            for session in expired:
                del self._sessions[session.address]
        for session in expired:
            session.delete_agent()
