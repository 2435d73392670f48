"""One client's connection, shared by its handler thread and the server's watcher thread.

While the handler waits for a backend, the watcher sends the heartbeats and notices that the user has pressed Stop.
"""

import selectors
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import responses

from ..errors import ClientLeft, ProxyError, config_command
from ..system.cancellation import Cancellation, CheckedSocket, is_ready
from ..system.limits import Limits

_HEARTBEAT = b": keep-alive\n\n"  # Every client ignores a comment. Some fail on an event that they do not know.
_LINGER_SECONDS = 2
JSON = "application/json"


def response_head(status: int, headers: Mapping[str, str]) -> bytes:
    """The handler checks every value that comes from a client, so none can hold a line break."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"HTTP/1.1 {status} {responses.get(status, 'Error')}\r\n{lines}\r\n".encode()


class ClientConnection:
    """Reads from one client within deadlines, writes to it, and cancels its request when it leaves."""

    def __init__(self, sock: socket.socket, limits: Limits) -> None:
        sock.setblocking(False)
        self.is_busy = False  # Its request has been admitted and is not yet accounted for.
        self.is_unproven = False  # It comes from outside, with an API key that no backend has accepted yet.
        self.is_hung_up = False
        self.interruption: ProxyError | None = None
        self.waiting_since = time.monotonic()
        self._sock = sock
        self._limits = limits
        self._stall_seconds = 0.0
        self._input = CheckedSocket(sock, self._check_reading, limits.watch_interval, limits.stalled_client)
        self._output = CheckedSocket(sock, self._check_open, limits.watch_interval, limits.stalled_client)
        self.reader = self._input.makefile()
        self._deadline: float | None = None
        self._cancellation: Cancellation | None = None
        self._lock = threading.Lock()  # For writing.
        self._has_stream = False
        self._unsent_head = b""
        self._is_chunked = True
        self._written_at = 0.0

    # What the handler's thread calls.

    def wait_for_request(self) -> bool:
        """Whether a request has begun to arrive. Its head must then be complete within its own limit."""
        self.waiting_since = time.monotonic()
        self._deadline, self._input.timeout = None, self._limits.idle
        with suppress(ProxyError, OSError):
            if self.reader.peek(1):
                self._deadline = time.monotonic() + self._limits.request_head
                self._input.timeout = self._limits.stalled_client
                return True
        return False

    @contextmanager
    def reading_body(self) -> Iterator[None]:
        """The deadline is for the body as a whole, because a limit on silence lets a trickle go on for ever."""
        self._deadline = time.monotonic() + self._limits.request_body
        try:
            yield
        except OSError as error:
            raise (_too_slow() if isinstance(error, TimeoutError) else ClientLeft()) from None
        finally:
            self._deadline = None

    def send(self, data: bytes) -> None:
        try:
            self._output.sendall(data)
        except OSError:
            raise ClientLeft from None

    @contextmanager
    def cancellable(self, stall_seconds: float) -> Iterator[Cancellation]:
        self._stall_seconds = stall_seconds
        self._cancellation = cancellation = Cancellation(self._limits.watch_interval)
        if self.interruption:
            cancellation.cancel(self.interruption)
        try:
            yield cancellation
        finally:
            with self._lock:  # So that the watcher cannot be peeking when the next request is read.
                self._cancellation = None

    def offer_stream(self, head: bytes, is_chunked: bool) -> None:
        """The head goes out with the first event or heartbeat. Until then an error can have its own status."""
        self._has_stream, self._unsent_head, self._is_chunked = True, head, is_chunked

    @property
    def has_begun_stream(self) -> bool:
        return self._has_stream and not self._unsent_head

    def send_events(self, events: bytes) -> None:
        with self._lock:
            self._write(events)

    def end_stream(self, events: bytes, only_if_begun: bool = False) -> bool:
        """Whether the events were sent. Either way the watcher writes no more."""
        with self._lock:
            try:
                if not self._has_stream or (only_if_begun and self._unsent_head):
                    return False
                self._write(events, is_last=True)
                return True
            finally:
                self._has_stream = False

    def linger(self) -> None:
        """Discard input for a moment. Closing with a body unread resets the connection, and loses our refusal."""
        self.interruption, self._deadline = None, time.monotonic() + _LINGER_SECONDS
        with suppress(OSError, ProxyError):
            self._sock.shutdown(socket.SHUT_WR)
            while self.reader.read1(65536):
                pass

    # What other threads call. None of it blocks.

    @property
    def is_reading(self) -> bool:
        return self._deadline is not None

    def interrupt(self, error: ProxyError) -> None:
        """End its request with this error, whether that is still arriving or already being answered."""
        self.interruption = error
        if cancellation := self._cancellation:
            cancellation.cancel(error)

    def hang_up(self) -> None:
        self.is_hung_up = True
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def watch(self, now: float) -> None:
        if self._cancellation and self._lock.acquire(blocking=False):
            try:
                if self._cancellation:  # It may have ended before we had the lock.
                    self._watch_request(self._cancellation, now)
            finally:
                self._lock.release()

    def _watch_request(self, cancellation: Cancellation, now: float) -> None:
        try:
            with suppress(BlockingIOError):
                if not self._sock.recv(1, socket.MSG_PEEK):
                    raise ClientLeft
            is_due = now - max(cancellation.attempted_at, self._written_at) > self._limits.heartbeat
            if is_due and self._has_stream and is_ready(self._sock, selectors.EVENT_WRITE):
                self._write(_HEARTBEAT)
        except (ClientLeft, OSError):
            cancellation.cancel(ClientLeft())
        if now - cancellation.progress_at > self._stall_seconds:
            advice = config_command("request_timeout", "SECONDS")
            message = f"The model stalled for {self._stall_seconds:g} s. Try again, or allow more with {advice}."
            cancellation.cancel(ProxyError(504, "upstream_timeout", message))

    def _write(self, events: bytes, is_last: bool = False) -> None:
        if self._is_chunked:
            events = b"%x\r\n%b\r\n%b" % (len(events), events, b"0\r\n\r\n" if is_last else b"")
        head, self._unsent_head, self._written_at = self._unsent_head, b"", time.monotonic()
        self.send(head + events if head else events)

    def _check_open(self) -> None:
        if self.is_hung_up:
            raise ClientLeft

    def _check_reading(self) -> None:
        self._check_open()
        if self.interruption:
            raise self.interruption
        if self._deadline and time.monotonic() > self._deadline:
            raise _too_slow()


def _too_slow() -> ProxyError:
    return ProxyError(408, "request_timeout", "The request took too long to arrive. Send it again.")
