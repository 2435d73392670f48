"""One client's connection, shared by its handler thread and the server's watcher thread.

While the handler waits for a backend, the watcher sends the heartbeats and notices that the user has pressed Stop.
Requests are read strictly here, because http.server accepts malformed headers, decodes no chunks and enforces no size.
"""

import re
import selectors
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.message import Message as Headers
from http.client import responses
from io import BufferedIOBase
from typing import Any

from ..errors import ClientLeft, ProxyError, config_command
from ..system.cancellation import Cancellation, CheckedSocket, is_ready
from ..system.limits import MAX_HEADER_BYTES, Limits

_HEARTBEAT = b": keep-alive\n\n"  # Every client ignores a comment. Some fail on an event that they do not know.
_LINGER_SECONDS = 2
_MAX_FRAMING_LINE = 1024
_MAX_TRAILERS = 32
_HEADER_OR_END = re.compile(rb"(?:[!-9;-~]+:[^\r\n\0]*)?\r?\n")
JSON = "application/json"


def response_head(status: int, headers: Mapping[str, str]) -> bytes:
    """The handler checks every value that comes from a client, so none can hold a line break."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"HTTP/1.1 {status} {responses.get(status, 'Error')}\r\n{lines}\r\n".encode()


class _CountedSocket(CheckedSocket):
    size = 0  # How many bytes it has read.

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        self.size += size
        return size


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
        self._input = _CountedSocket(sock, self._check_reading, limits.watch_interval, limits.stalled_client)
        self._output = CheckedSocket(sock, self._check_open, limits.watch_interval, limits.stalled_client)
        self.reader = self._input.makefile()
        self._deadline: float | None = None
        self._cancellation: Cancellation | None = None
        self._lock = threading.Lock()  # For writing.
        self._has_stream = False
        self._unsent_head = b""
        self._is_chunked = True
        self._written_at = 0.0
        self._sent_size = self._taken_size = 0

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
        self._sent_size += len(data)

    def take_traffic(self) -> int:
        """How many bytes have been read and written since the last call."""
        before, self._taken_size = self._taken_size, self._input.size + self._sent_size
        return self._taken_size - before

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


class HeadReader(BufferedIOBase):
    """Gives http.server the lines of one request's head.

    Its parser silently ignores every header after a malformed one. That could hide a tunnel's X-Forwarded-For, and
    the request would count as local.
    """

    def __init__(self, source: BufferedIOBase) -> None:
        self._source = source
        self._has_request_line = False
        self._room = MAX_HEADER_BYTES

    def readline(self, size: int | None = -1) -> bytes:
        line = self._source.readline(size)
        if self._has_request_line:
            self._room -= len(line)
            if self._room < 0:
                raise ProxyError(431, "malformed_http", f"The request's headers are over {MAX_HEADER_BYTES} bytes.")
            if not _HEADER_OR_END.fullmatch(line):
                raise ProxyError(400, "malformed_http", "A header of the request is not one line of `Name: value`.")
        self._has_request_line = True
        return line


def _malformed(problem: str) -> ProxyError:
    return ProxyError(400, "malformed_http", f"The request's body is malformed: {problem}.")


def _too_large(limit: int) -> ProxyError:
    return ProxyError(
        413,
        "request_too_large",
        f"The chat is larger than {limit} bytes, most likely because of earlier images, which are sent again with every"
        " message. Go back and edit a message from before them, or start a new chat. With a model that gets no images,"
        " such as deepseek-v4-pro, raising max_request_body_bytes works too.",
    )


def has_body(headers: Headers) -> bool:
    return "Transfer-Encoding" in headers or any(length != "0" for length in headers.get_all("Content-Length", []))


def declared_length(headers: Headers, limit: int) -> int | None:
    """The body's size, or None if it comes in chunks."""
    if str(headers.get("Content-Encoding", "identity")).strip().lower() != "identity":
        raise ProxyError(415, "compressed_body", "Send the request without compression (Content-Encoding).")
    lengths = {str(length).strip() for length in headers.get_all("Content-Length", [])}
    if encodings := headers.get_all("Transfer-Encoding"):
        if [str(encoding).strip().lower() for encoding in encodings] != ["chunked"] or lengths:
            raise _malformed("Transfer-Encoding must be `chunked`, and come without Content-Length")
        return None
    length = lengths.pop() if lengths else "0"
    if lengths or not re.fullmatch(r"[0-9]{1,30}", length):  # int() alone accepts -1, +5 and 1_0.
        raise _malformed("Content-Length must be one whole number")
    if int(length) > limit:
        raise _too_large(limit)
    return int(length)


def read_body(source: BufferedIOBase, length: int | None, limit: int) -> bytes:
    return _read_chunks(source, limit) if length is None else _read_exactly(source, length)


def _read_exactly(source: BufferedIOBase, length: int) -> bytes:
    data = source.read(length)
    if len(data) < length:
        raise _malformed("it ended early")
    return data


def _read_chunks(source: BufferedIOBase, limit: int) -> bytes:
    body = bytearray()
    while True:
        head = re.fullmatch(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n", source.readline(_MAX_FRAMING_LINE))
        if not head:
            raise _malformed("a chunk does not start with its size")
        if (size := int(head[1], 16)) == 0:
            break
        if len(body) + size > limit:
            raise _too_large(limit)
        body += _read_exactly(source, size)
        if source.readline(2) not in (b"\r\n", b"\n"):
            raise _malformed("a chunk is longer than its size")
    for _ in range(_MAX_TRAILERS):
        if source.readline(_MAX_FRAMING_LINE) in (b"\r\n", b"\n"):
            return bytes(body)
    raise _malformed("the last chunk is not followed by an empty line")
