"""HTTP for one connection: paths, access, reading the body, and writing responses. Chats go to `pipeline`."""

import hmac
import json
import re
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import unquote

from ..chat import Caller, Profile
from ..clients import profiles
from ..clients.replies import error_json, model_json
from ..errors import NAME, ClientLeft, ProxyError, command, program
from ..pipeline import Incoming, as_proxy_error
from ..system.cancellation import Cancellation
from ..system.jsontext import utf8
from ..system.terminal import redact
from . import access
from .connection import JSON, HeadReader, declared_length, has_body, read_body, response_head
from .listener import Server
from .status import state as status

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, POST, DELETE, OPTIONS",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, *",  # The star does not cover Authorization.
    "Access-Control-Expose-Headers": "X-Request-ID, X-Cursor-Session-ID",
}
_ECHOED_ID = re.compile(r"[ -~]{1,200}")
_OTHER_PROTOCOLS = (
    "This proxy serves only /v1/chat/completions, so in an SDK choose its Chat Completions model. Codex and Claude"
    " Code keep their reasoning, and need no proxy."
)


class Endpoint(NamedTuple):
    name: str
    methods: tuple[str, ...] = ("GET",)
    argument: str = ""  # A model's name, a session's id, or a file of the status page.


def find_endpoint(path: str) -> Endpoint:
    """Reads an address as people type it: with or without /v1, and with extra slashes."""
    steps = [unquote(step) for step in path.split("/") if step]
    match steps[1:] if steps[:1] == ["v1"] else steps:
        case ["chat", "completions"]:
            return Endpoint("chat", ("POST",))
        case ["openai", "deployments", *name_steps, "chat", "completions"] if name_steps:
            return Endpoint("chat", ("POST",), "/".join(name_steps))
        case ["models", *name_steps]:
            return Endpoint("models", argument="/".join(name_steps))
        case ["sessions"]:
            return Endpoint("sessions", ("GET", "POST"))
        case ["sessions", session_id]:
            return Endpoint("sessions", ("GET", "DELETE"), session_id)
        case ["healthz" | "health" as name]:
            return Endpoint(name)
        case ["status" | "status.json" | "status.css" | "status.js" | "chats.json" as name]:
            return Endpoint("status", argument=name)
        case ["stop"]:
            return Endpoint("stop", ("POST",))
        case [] if not steps:
            return Endpoint("home", ())
        case ["responses" | "messages", *_]:
            return Endpoint("other protocol", ())
    return Endpoint("unknown", ())


def _without_folders(message: str) -> str:
    """The command by which the user runs us may hold their home folder, which is no business of a stranger."""
    bare = re.sub(r"""("[^"]*|'[^']*|\S*)[/\\]|["']""", "", program())
    return message.replace(program(), bare)


class Handler(BaseHTTPRequestHandler):
    """Serves the requests of one connection, one after another. It is also the pipeline's Responder."""

    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self) -> None:
        super().setup()
        self.rfile.close()  # Reading goes through `client`, where it can be ended.
        self.client = self.server.clients[self.request]

    def finish(self) -> None:
        self.client.reader.close()  # This frees its buffer now, and not at the next garbage collection.
        super().finish()

    def handle_one_request(self) -> None:
        self.command, self.close_connection, self.service = "", True, self.server.service
        self._has_unread_body = self._wants_continue = self._is_answered = False
        self._common_headers: dict[str, str] = {}
        self._caller = Caller()
        if self.client.wait_for_request():
            self.rfile = HeadReader(self.client.reader)
            try:
                super().handle_one_request()
            except ProxyError as error:
                self._refuse_head(error)

    def handle_expect_100(self) -> bool:
        self._wants_continue = True  # It is granted only after the key and the size have been checked.
        return True

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """For what http.server refuses by itself, which it would answer in HTML."""
        message = f"The proxy cannot read this request: {self.responses[code][0]}."
        self._refuse_head(ProxyError(code, "malformed_http", message))

    def _refuse_head(self, error: ProxyError) -> None:
        self._has_unread_body = True
        self.send_failure(error, profiles.UNKNOWN)
        self.client.linger()

    def log_message(self, format: str, *args: object) -> None:
        """The accountant writes the log."""

    def serve(self) -> None:
        self.service = self.server.service
        self._has_unread_body = has_body(self.headers)
        self._common_headers = dict(_CORS_HEADERS if self.service.settings.cors else {})
        # The query is dropped before anything is logged, because some clients put their key there.
        path = re.sub(r"^https?://[^/]*", "", self.path.partition("?")[0])
        endpoint, self._label = find_endpoint(path), f"{self.command} {path[:200]}"
        self._is_forwarded = access.is_forwarded(self.headers, self.request_version)
        self._uncounted_requests = 1
        is_local = not self._is_forwarded and access.is_loopback(self.client_address[0], self.headers)
        origin = "" if is_local else self._own_url()
        self._caller = Caller(access.presented_key(self.headers), is_local=is_local, origin=origin)
        try:
            self._dispatch(endpoint)
        except Exception as exception:
            error, profile = as_proxy_error(exception), profiles.identify(self._header("User-Agent"))
            self.send_failure(error, profile)
            if path != "/favicon.ico":
                is_chat = endpoint.name == "chat"
                self.service.accountant.record_refusal(self._label, self._caller, profile, is_chat, error)
        finally:
            self.client.is_busy = self.client.is_unproven = False
        if self._has_unread_body:
            self.client.linger()
        self._count_traffic()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = serve

    def _dispatch(self, endpoint: Endpoint) -> None:
        service, method = self.service, "GET" if self.command == "HEAD" else self.command
        if method == "OPTIONS":
            return self._send(204, b"", JSON, {"Allow": "GET, POST, OPTIONS"})
        if endpoint.name == "home" and method == "GET" and not self._is_forwarded:
            return self._send(302, b"", JSON, {"Location": "/status"})
        if not endpoint.methods:
            here = f"The Base URL is {self._own_url()}/v1 and chats go to /v1/chat/completions."
            is_other = endpoint.name == "other protocol"
            advice = f"{_OTHER_PROTOCOLS} {service.describe().other_protocols}" if is_other else here
            raise ProxyError(404, "not_found", f"Nothing is served at {self._label}. {advice}")
        if method not in endpoint.methods:
            allowed = ", ".join(endpoint.methods)
            raise ProxyError(405, "method_not_allowed", f"Use {allowed} here.", headers={"Allow": allowed})
        if endpoint.name == "healthz":
            alive = {"ok": True, "status": "ok", "service": NAME, "run_id": self.server.run_id}
            return self._send_json(200, alive | {"through_funnel": "Tailscale-Funnel-Request" in self.headers})
        if endpoint.name == "health":
            health = service.health()
            return self._send_json(200 if health["status"] == "ok" else 503, health)
        if endpoint.name == "status":
            return self._serve_status(endpoint.argument)
        if endpoint.name == "stop":
            return self._serve_stop()
        request_id = self._header("X-Request-ID")
        self._common_headers["X-Request-ID"] = request_id if _ECHOED_ID.fullmatch(request_id) else secrets.token_hex(16)
        self._caller = service.gate.admit(self._caller, endpoint.name == "models", "Origin" in self.headers)
        if endpoint.name == "models":
            return self._serve_models(endpoint.argument)
        if endpoint.name == "sessions":
            return self._serve_sessions(method, endpoint.argument)
        self._serve_chat(endpoint.argument)

    def _count_traffic(self) -> None:
        """Add what has passed since the last call to the tunnel's meter."""
        size, tunnel = self.client.take_traffic(), self.service.settings.tunnel
        if self._is_forwarded and tunnel != "none":
            self.service.accountant.ledger.add_traffic(tunnel, size, self._uncounted_requests)
        self._uncounted_requests = 0

    def _serve_status(self, name: str) -> None:
        self._common_headers = status.HEADERS  # These replace the CORS headers, which the page must never get.
        if self._is_forwarded:
            raise ProxyError(403, "access_denied", "The status page does not open through a tunnel or a reverse proxy.")
        if name in status.FILES:
            return self._send(200, *status.file(name))
        if self._has_run_secret() or self.service.gate.opens_page(self._caller.presented_key):
            return self._send_json(200, status.state(self.server, self.service, self._own_url(), name == "chats.json"))
        # An open page asks every second, so this refusal is not recorded.
        message = f"Open the link that {command('status')} prints. From then on, this address works in that browser."
        self.send_failure(ProxyError(403, "access_denied", message), profiles.UNKNOWN)

    def _serve_sessions(self, method: str, session_id: str) -> None:
        if not self.service.bridge:
            raise ProxyError(404, "not_found", "Only the Cursor backend has sessions. Send the whole chat each time.")
        self._send_json(*self.service.bridge.serve_sessions(self._caller, method, session_id, self._read_body))

    def _has_run_secret(self) -> bool:
        """Our commands read it from a private file."""
        return hmac.compare_digest(utf8(self._caller.presented_key), self.server.stop_secret.encode())

    def _serve_stop(self) -> None:
        if not self._has_run_secret():
            raise ProxyError(403, "access_denied", f"Only {command('stop')} on its machine stops the proxy.")
        self._send_json(200, {"ok": True})
        self.server.is_asked_to_stop = True

    def _serve_models(self, name: str) -> None:
        models = {model.id: model_json(model) for model in self.service.backend.models(self._caller)}
        if name and name not in models:
            raise ProxyError(404, "model_not_found", f"The proxy lists no such model. It has: {', '.join(models)}.")
        self._send_json(200, models[name] if name else {"object": "list", "data": list(models.values())})

    def _serve_chat(self, deployment: str) -> None:
        service = self.service
        self.client.is_busy = True
        if self.server.is_stopping:
            raise ProxyError(503, "shutting_down", f"The proxy is shutting down. Run {command('start')}, then resend.")
        session_id = self._header("X-Cursor-Session-ID") if service.bridge else ""
        if session_id:
            if not _ECHOED_ID.fullmatch(session_id):
                raise ProxyError(400, "invalid_session_id", "X-Cursor-Session-ID must be at most 200 ASCII characters.")
            self._common_headers["X-Cursor-Session-ID"] = session_id
        service.gate.check_key(self._caller)
        user_agent = self._header("User-Agent")
        service.answer(Incoming(self._label, user_agent, self._caller, deployment, session_id, self._read_body), self)

    def _read_body(self) -> bytes:
        limit = self.service.settings.max_request_body_bytes
        length = declared_length(self.headers, limit)
        with self.client.reading_body():
            if not self._caller.is_proven:
                self.server.admit_unproven(self.client)
            if self._wants_continue:
                self.client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = read_body(self.client.reader, length, limit)
        self._has_unread_body = False
        self._count_traffic()  # The answer may take minutes, and the proxy may be killed meanwhile.
        return body

    def answering(self, stream: bool) -> AbstractContextManager[Cancellation]:
        if stream:
            is_chunked = self.request_version != "HTTP/1.0"
            self.close_connection |= not is_chunked
            chunking = {"Transfer-Encoding": "chunked"} if is_chunked else {}
            self.client.offer_stream(self._head(200, _STREAM_HEADERS | chunking), is_chunked)
        return self.client.cancellable(self.service.settings.request_timeout)

    def has_begun(self) -> bool:
        return self.client.has_begun_stream

    def send_events(self, events: str, is_answered: bool = False) -> None:
        if is_answered and not self._is_answered:
            self._note_answered()
        self.client.send_events(events.encode())

    def send_ending(self, ending: str) -> None:
        if not self._is_answered:
            self._note_answered()
        if not self.client.end_stream(ending.encode()):
            self._send(200, ending.encode(), JSON)

    def send_failure(self, error: ProxyError, profile: Profile) -> None:
        if not isinstance(error, ClientLeft):
            code, details = error_json(error, profile)
            if not self._caller.is_proven or (error.status == 403 and not self._caller.is_local):
                details["error"]["message"] = _without_folders(details["error"]["message"])
            for name, value in details["error"].items():
                if isinstance(value, str):
                    details["error"][name] = redact(value, self.service.settings.secrets)
            body = json.dumps(details).encode()
            with suppress(ClientLeft):
                # No [DONE] follows an error event, because that would mark the answer as whole.
                if not self.client.end_stream(b"data: %b\n\n" % body, only_if_begun=True):
                    self._send(code, body, JSON, error.headers)
                return
        self.close_connection = True

    def _note_answered(self) -> None:
        self._is_answered, self.client.is_unproven = True, False
        self.service.gate.note_answered(self._caller)

    def _send_json(self, code: int, value: object) -> None:
        self._send(code, json.dumps(value).encode(), JSON)

    def _send(self, code: int, body: bytes, content_type: str, headers: Mapping[str, str] | None = None) -> None:
        head = self._head(code, {"Content-Type": content_type, "Content-Length": str(len(body)), **(headers or {})})
        self.client.send(head if self.command == "HEAD" else head + body)

    def _head(self, code: int, headers: Mapping[str, str]) -> bytes:
        # An unread body would be taken for the next request.
        self.close_connection |= self._has_unread_body or self.server.is_stopping or bool(self.client.interruption)
        connection = {"Connection": "close" if self.close_connection else "keep-alive"}
        return response_head(code, {**headers, **self._common_headers, **connection})

    def _header(self, name: str) -> str:
        return str(self.headers.get(name, "")).strip()

    def _own_url(self) -> str:
        """The address at which this caller reached us."""
        host = self._header("Host")
        is_tls = self._header("X-Forwarded-Proto").endswith("https")
        if not re.fullmatch(r"[][:A-Za-z0-9.-]{1,260}", host):
            host = self.server.address
        return f"{'https' if is_tls else 'http'}://{host}"
