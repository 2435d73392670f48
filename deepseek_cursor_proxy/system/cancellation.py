"""Lets one thread end a wait that another thread is blocked in, on the client's side or on the backend's.

On Windows, nothing that another thread does to a socket wakes a thread that waits on it. So on every system a wait
on a socket is made of short ones, with a check before each.
"""

import io
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import ProxyError

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # The default one opens a descriptor.
_BUFFER_BYTES = 2048  # Each stream holds two. It fits a head or a few events, and a body is read past it.


class Cancellation:
    """Belongs to one request. It says when the backend last made progress, and why the request must end.

    A thread that waits on a socket calls `check` every `interval` seconds, and up to four times less often after a
    long silence. Any other wait uses `woken_by`.
    """

    def __init__(self, interval: float = 0.2) -> None:
        self.interval = interval
        self.attempted_at = self.progress_at = time.monotonic()
        self._reason: ProxyError | None = None
        self._wake: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def note_attempt(self) -> None:
        self.attempted_at = self.progress_at = time.monotonic()

    def note_progress(self) -> None:
        self.progress_at = time.monotonic()

    def cancel(self, reason: ProxyError) -> None:
        """End the request from another thread. The first reason stands."""
        with self._lock:
            self._reason = self._reason or reason
            if self._wake:
                self._wake()

    def withdraw(self, reason: ProxyError) -> None:
        """Let the request go on after all, if this is why it was to end."""
        self.note_progress()
        with self._lock:
            self._reason = None if self._reason is reason else self._reason

    def check(self) -> None:
        if self._reason:
            raise self._reason

    @contextmanager
    def woken_by(self, wake: Callable[[], None]) -> Iterator[None]:
        """Around a blocking call: `wake` makes that call return, and is never run after the block."""
        with self._lock:
            self.check()
            self._wake = wake
        try:
            yield
        finally:
            with self._lock:
                self._wake = None

    def sleep(self, seconds: float) -> None:
        woken = threading.Event()
        with self.woken_by(woken.set):
            woken.wait(seconds)
        self.check()


class CheckedSocket(io.RawIOBase):
    """Reads and writes a socket. `check` runs before each transfer and during each wait, and raises to end them.

    The socket must be non-blocking, or have `interval` as its timeout. The first is faster where the socket is usually
    ready, and the second where it usually is not. After `timeout` seconds of silence comes a TimeoutError.
    """

    def __init__(self, sock: socket.socket, check: Callable[[], None], interval: float, timeout: float) -> None:
        self.timeout = timeout
        self._sock = sock
        self._check = check
        self._interval = interval

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._when_ready(self._sock.recv_into, buffer, selectors.EVENT_READ)

    def sendall(self, data: bytes) -> None:
        sent = self._when_ready(self._sock.send, data, selectors.EVENT_WRITE)
        while sent < len(data):
            sent += self._when_ready(self._sock.send, memoryview(data)[sent:], selectors.EVENT_WRITE)

    def makefile(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(self, _BUFFER_BYTES)

    def _when_ready(self, transfer: Callable[[Any], int], data: Any, event: int) -> int:
        while True:
            self._check()
            try:
                return transfer(data)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                pass  # TLS raises these in place of a timeout if exactly no time is left, as on Windows' coarse clock.
            except TimeoutError as error:
                if error.errno:  # The system has given up on the peer.
                    raise
            self._wait(event)

    def _wait(self, event: int) -> None:
        began = time.monotonic()
        with _Selector() as selector:
            selector.register(self._sock, event)
            while (waited := time.monotonic() - began) < self.timeout:
                self._check()
                # The pauses grow to four intervals, so that hundreds of silent connections cost little.
                pause = min(max(waited / 4, self._interval), 4 * self._interval, self.timeout - waited)
                if selector.select(pause):
                    return
        raise TimeoutError("timed out")


def is_ready(sock: socket.socket, event: int = selectors.EVENT_READ) -> bool:
    with _Selector() as selector:
        selector.register(sock, event)
        return bool(selector.select(0))


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True
