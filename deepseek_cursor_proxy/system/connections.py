"""Outgoing HTTP: requests that can be cancelled, on connections that are reused."""

import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import NamedTuple, cast
from urllib.parse import urlsplit

from .. import __version__
from ..errors import ProxyError, UpstreamError
from .cancellation import Cancellation, CheckedSocket, is_ready
from .jsontext import JsonObject, encode, parse_object
from .limits import MIB
from .network import connect, reason_of

_MAX_IDLE_CONNECTIONS = 16
_MAX_IDLE_SECONDS = 50  # Load balancers and home routers forget a quiet connection after a minute.
_MAX_BLOCK_BYTES = 65536
_CLOSED_BY_PEER = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class Exchange:
    """A response whose head has arrived. Read its body here, and not from `response`."""

    def __init__(self, response: HTTPResponse, source: CheckedSocket, host: str) -> None:
        self.response = response
        self._source = source
        self._host = host
        self._blocks = _blocks_of(response)
        self._has_failed = False

    def blocks(self) -> Iterator[bytes]:
        try:
            for block in self._blocks:  # noqa: UP028 (`yield from` would close it when the caller stops early.)
                yield block
        except ProxyError:
            self._has_failed = True
            raise
        except (OSError, HTTPException, ValueError) as error:
            self._has_failed = True
            message = f"The connection to {self._host} broke before the answer had ended. Send the message again."
            raise UpstreamError(message, transient=not isinstance(error, TimeoutError)) from error

    def body(self, limit: int = MIB) -> bytes:
        """As much of a short body as arrives."""
        body = b""
        with suppress(UpstreamError):
            for block in self.blocks():
                body += block
                if len(body) >= limit:
                    break
        return body

    def expect_end_within(self, seconds: float) -> None:
        self._source.timeout = seconds

    def is_exhausted(self) -> bool:
        """Read the end of the body, which must be gone before the connection can carry another request."""
        if self.response.will_close or self._has_failed:
            return False
        self.expect_end_within(0.25)
        try:
            return all(count < 2 and block.isspace() for count, block in enumerate(self.blocks()))
        except ProxyError:
            return False


class Pool:
    """Connections to one address. `timeout` is the longest silence that a request waits through."""

    def __init__(self, base_url: str, timeout: float) -> None:
        self._url = urlsplit(base_url)
        self.timeout = timeout
        self._defaults = {"Host": self._url.netloc, "User-Agent": f"deepseek-cursor-proxy/{__version__}"}
        self._idle: list[tuple[socket.socket, float]] = []
        self._lock = threading.Lock()
        self._is_closed = False

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        cancellation: Cancellation,
    ) -> Iterator[Exchange]:
        given = {name.lower() for name in headers}
        headers = {**{name: value for name, value in self._defaults.items() if name.lower() not in given}, **headers}
        reused = self._take_idle()
        sock = reused or connect(self._url)
        is_reusable = False
        try:
            try:
                exchange = self._send(sock, method, path, headers, body, cancellation)
            except UpstreamError as error:
                if not (reused and isinstance(error.__cause__, _CLOSED_BY_PEER)):
                    raise
                sock.close()  # The other side closed it just as we took it, so the request never ran.
                sock = connect(self._url)
                exchange = self._send(sock, method, path, headers, body, cancellation)
            del body  # It can be a whole chat, and the answer may take minutes.
            with exchange.response:
                yield exchange
                is_reusable = exchange.is_exhausted()
        finally:
            self._release(sock, is_reusable)

    def close(self) -> None:
        """Requests that are running go on, and so do later ones, but no connection is kept any more."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop()[0].close()

    def _send(
        self,
        sock: socket.socket,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        cancellation: Cancellation,
    ) -> Exchange:
        sock.settimeout(cancellation.interval)
        checked = CheckedSocket(sock, cancellation.check, cancellation.interval, self.timeout)
        writer = HTTPConnection("")  # It only checks and formats the request. The pool owns the socket.
        writer.sock = checked
        try:
            with suppress(*_CLOSED_BY_PEER):  # An early refusal may still be readable.
                writer.request(method, self._url.path + path, body, dict(headers))
            return Exchange(_read_head(checked, method), checked, self._url.netloc)
        except (OSError, HTTPException) as error:
            message = f"{self._url.netloc} gave no answer ({reason_of(error)}). Try again."
            # After a timeout the request may be running, and a second one would be billed too.
            raise UpstreamError(message, transient=not isinstance(error, TimeoutError)) from error

    def _take_idle(self) -> socket.socket | None:
        with self._lock:
            while self._idle:
                sock, since = self._idle.pop()
                # The wall clock, because the monotonic one stands still while a laptop sleeps.
                if time.time() - since < _MAX_IDLE_SECONDS and not is_ready(sock):
                    return sock
                sock.close()
        return None

    def _release(self, sock: socket.socket, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and not self._is_closed and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append((sock, time.time()))
            else:
                sock.close()


class Fetched(NamedTuple):
    response: HTTPResponse
    body: bytes

    @property
    def json(self) -> JsonObject:
        return parse_object(self.body.decode(errors="replace"))


def fetch(url: str, headers: Mapping[str, str], body: JsonObject | None = None, *, timeout: float) -> Fetched:
    """One small request on a connection of its own. It is a POST if it has a body."""
    method, data = ("GET", None) if body is None else ("POST", encode(body))
    with closing(Pool(url, timeout)) as pool, pool.request(method, "", headers, data, Cancellation()) as exchange:
        return Fetched(exchange.response, exchange.body(limit=16 * MIB))  # A gateway lists hundreds of models.


def ask_locally(address: str, path: str, timeout: float = 2, headers: Mapping[str, str] | None = None) -> JsonObject:
    """The JSON that a program on this machine serves, or nothing."""
    try:
        answer = fetch(f"http://{address}{path}", headers or {}, timeout=timeout)
    except (UpstreamError, ValueError):
        return {}
    return answer.json if answer.response.status == 200 else {}


def _read_head(source: CheckedSocket, method: str) -> HTTPResponse:
    response = HTTPResponse(cast(socket.socket, source), method=method)
    try:
        response.begin()
        while response.status < 200:  # http.client skips 100 Continue, but takes 103 Early Hints for the answer.
            response.headers = None  # type: ignore[assignment]  # Then begin() reads the next head.
            response.begin()
    except BaseException:
        response.close()  # If that is left to the garbage collector, Python 3.13 may print a traceback.
        raise
    return response


def _blocks_of(response: HTTPResponse) -> Iterator[bytes]:
    while block := response.read1(_MAX_BLOCK_BYTES):
        yield block
    if response.length:
        raise IncompleteRead(b"")
