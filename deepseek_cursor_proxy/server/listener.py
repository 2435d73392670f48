"""The listening socket, the bounds on connections, the watcher thread, and an orderly stop."""

import errno
import logging
import os
import secrets
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..clients import profiles
from ..clients.replies import error_json
from ..errors import NAME, ProxyError, SetupError, command, counted
from ..settings.schema import Settings
from ..system.cancellation import wait_until
from ..system.connections import ask_locally
from ..system.jsontext import encode
from ..system.limits import Limits
from ..system.network import local_address
from .connection import JSON, ClientConnection, response_head
from .service import Service

log = logging.getLogger(__name__)

_WINDOWS_ACCESS_DENIED = 10013
_LAST_WAIT_SECONDS = 3  # For an interrupted request to notice it, store its reply and tell its client.


class Server(ThreadingHTTPServer):
    """Gives each connection a thread, and has one more thread that watches over all of them."""

    request_queue_size = 1024  # The default of 5 drops a burst of parallel agents.
    allow_reuse_address = os.name != "nt"  # On Windows it would let two programs share the port.

    def __init__(self, service: Service, handler: type[BaseHTTPRequestHandler], limits: Limits) -> None:
        host, port = service.settings.host, service.settings.port
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.service = service
        self.limits = limits
        self.run_id = secrets.token_hex(8)  # Lets a command see that an address leads to this very process.
        self.stop_secret = secrets.token_hex(16)  # `stop` reads it from a file that only this user can read.
        self.is_asked_to_stop = self.is_stopping = False
        self.clients: dict[socket.socket, ClientConnection] = {}
        self._refused: list[tuple[socket.socket, float]] = []
        self._has_stopped = threading.Event()
        self._unproven_lock = threading.Lock()
        try:
            super().__init__((host, port), handler)
        except OSError as error:
            raise cannot_listen(service.settings, error) from None
        self.port: int = self.server_address[1]
        self.address = local_address(host, self.port)

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's own asks DNS for our name, which can take seconds.

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(self.limits.watch_interval,), daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self, is_impatient: Callable[[], bool]) -> None:
        """Stop accepting, let running answers finish for a while, and end the others with an error."""
        self.is_stopping = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # On Linux this spares the next line its wait for a poll.
        self.shutdown()
        self.server_close()
        if running := self._count_busy():
            log.info("Waiting for %s. Press Ctrl-C again to stop at once.", counted(running, "running answer"))
        wait_until(lambda: not self._count_busy() or is_impatient(), self.limits.shutdown_grace)
        for client in self.clients.copy().values():
            client.interrupt(ProxyError(503, "shutting_down", "The proxy was stopped before the answer ended."))
        wait_until(lambda: not self._count_busy(), _LAST_WAIT_SECONDS)
        for client in self.clients.copy().values():
            client.hang_up()
        # Any request is accounted for after its answer, even one that was refused, and that needs the store open.
        wait_until(lambda: not self.clients, _LAST_WAIT_SECONDS)
        self._has_stopped.set()

    def admit_unproven(self, newcomer: ClientConnection) -> None:
        """Callers whose API key is unproven share a few places. The longest upload makes way for a new one.

        Otherwise a few stalled uploads could keep out the user's own first request, which is unproven too.
        """
        message = "Too many requests are arriving with API keys that have not worked yet. Try again in a moment."
        crowded = ProxyError(503, "too_many_connections", message, headers={"Retry-After": "1"})
        with self._unproven_lock:
            others = [client for client in self.clients.copy().values() if client.is_unproven]
            if len(others) >= self.limits.unproven_requests:
                uploading = [client for client in others if client.is_reading]
                if not uploading:
                    raise crowded
                longest = min(uploading, key=lambda client: client.waiting_since)
                longest.is_busy = longest.is_unproven = False
                longest.interrupt(crowded)
            newcomer.is_unproven = True

    def process_request(self, request: Any, client_address: Any) -> None:
        if len(self.clients) >= self.limits.connections and not self._drop_longest_idle():
            return self._refuse(request)
        self.clients[request] = ClientConnection(request, self.limits)
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        while self._refused and (len(self._refused) > 64 or self._refused[0][1] < time.monotonic()):
            self._refused.pop(0)[0].close()

    def server_close(self) -> None:
        super().server_close()
        while self._refused:
            self._refused.pop()[0].close()

    def shutdown_request(self, request: Any) -> None:
        self.clients.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # That is a client which went away between requests.
            log.exception("A bug in the proxy. Please report it with these lines:")

    def _drop_longest_idle(self) -> bool:
        """Connections that send nothing must not keep out one that has a request."""
        idle = [client for client in self.clients.copy().values() if not (client.is_busy or client.is_hung_up)]
        if idle:
            min(idle, key=lambda client: client.waiting_since).hang_up()
        return bool(idle)

    def _refuse(self, sock: socket.socket) -> None:
        """Answer without a thread. The socket stays open for a moment, or the client would see only a reset."""
        message = f"The proxy is already serving {self.limits.connections} requests. Try again in a moment."
        log.warning("%s", message)
        status, details = error_json(ProxyError(503, "too_many_connections", message), profiles.UNKNOWN)
        body = encode(details)
        headers = {
            "Content-Type": JSON,
            "Content-Length": str(len(body)),
            "Connection": "close",
            "Retry-After": "1",
        }
        with suppress(OSError):
            sock.sendall(response_head(status, headers) + body)
            sock.shutdown(socket.SHUT_WR)
        self._refused.append((sock, time.monotonic() + 1))

    def _watch(self) -> None:
        while not self._has_stopped.wait(self.limits.watch_interval):
            now = time.monotonic()
            for client in self.clients.copy().values():
                client.watch(now)

    def _count_busy(self) -> int:
        return sum(client.is_busy for client in self.clients.copy().values())


def cannot_listen(settings: Settings, error: OSError) -> SetupError:
    if error.errno == errno.EADDRINUSE:
        address = local_address(settings.host, settings.port)
        if ask_locally(address, "/healthz").get("service") == NAME:
            return SetupError(
                f"The proxy is already running, at http://{address}/status. {command('status')} shows what"
                f" to enter in Cursor, and {command('stop')} stops it, as does Ctrl-C in its terminal."
                " A second one needs another --port."
            )
        return SetupError(
            f"Port {settings.port} is already in use. Stop the program that has it, or choose another with --port."
        )
    if getattr(error, "winerror", None) == _WINDOWS_ACCESS_DENIED:
        return SetupError(
            f"Windows has reserved port {settings.port}, often for Hyper-V, WSL or Docker. Choose another with --port."
            " `netsh interface ipv4 show excludedportrange protocol=tcp` lists the reserved ones."
        )
    return SetupError(
        f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}. Check --host and --port."
    )
