"""One run of the bridge process, and the supervisor that replaces it when it dies."""

import importlib.util
import logging
import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ...errors import SetupError, UpstreamError
from ...system import processes
from ...system.cancellation import Cancellation, wait_until
from ...system.connections import Exchange, Pool, fetch
from ...system.jsontext import JsonObject, as_text, encode, parse_object
from . import confinement, rpc

log = logging.getLogger(__name__)

_NAME = "cursor-sdk-bridge"
_READY = f"{_NAME} ready "
_START_SECONDS = 30
_CHECK_SECONDS = 60  # How often the supervisor checks that the bridge still answers.
_SILENCE_SECONDS = 60  # A live bridge sends a keep-alive every 15 s.


def find_launcher() -> str:
    if named := os.environ.get("CURSOR_SDK_BRIDGE_BIN"):
        path = os.path.expanduser(named)
        if found := processes.program_at(path) if os.path.dirname(path) else processes.find_program(path):
            return found
        raise SetupError(f"CURSOR_SDK_BRIDGE_BIN names {named}, which is not a program. Correct it, or unset it.")
    package = importlib.util.find_spec("cursor_sdk")  # This imports nothing.
    bundled = [
        os.path.join(folder, "_vendor", "bridge", "bin")
        for folder in (package and package.submodule_search_locations) or ()
    ]
    if found := processes.find_program(_NAME, first=bundled):
        return found
    advice = (
        "Run `pip install cursor-sdk` for this Python (with pipx: `pipx inject deepseek-cursor-proxy cursor-sdk`),"
        " or set CURSOR_SDK_BRIDGE_BIN."
    )
    missing = processes.explain_missing(_NAME, advice)
    raise SetupError(f"The Cursor backend needs Cursor's bridge. {missing}")


class Bridge:
    """One bridge process in a private folder of its own. It is ready for calls once it is built."""

    def __init__(self, launcher: str) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="deepseek-cursor-proxy-")).resolve()
        self.workspace = confinement.make_workspace(self._root)
        self._cleanup = ExitStack()
        self._cleanup.callback(shutil.rmtree, self._root, ignore_errors=True)
        try:
            self._start(launcher)
            self._check_that_tools_are_honoured()
        except (OSError, UpstreamError) as error:
            self.close()
            raise SetupError(f"Cannot start the Cursor bridge {launcher}: {error}") from None
        except BaseException:
            self.close()
            raise

    def call(self, method: str, message: JsonObject, cancellation: Cancellation | None = None) -> JsonObject:
        with self._post(method, encode(message), "application/json", cancellation or Cancellation()) as exchange:
            reply = parse_object(exchange.body().decode(errors="replace"))
            status = exchange.response.status
        if status != 200:
            raise rpc.failure(as_text(reply.get("code")), as_text(reply.get("message")) or f"HTTP {status}")
        return reply

    def stream(self, method: str, message: JsonObject, cancellation: Cancellation) -> AbstractContextManager[Exchange]:
        return self._post(method, rpc.frame(message), "application/connect+json", cancellation)

    def is_responsive(self) -> bool:
        with suppress(UpstreamError):
            url = f"{self._url}/sdk.v1.SdkBridgeControlService/Ping"
            return fetch(url, self._headers("application/json"), {}, timeout=3).response.status == 200
        return False

    def close(self) -> None:
        self._cleanup.close()

    def _headers(self, content_type: str) -> dict[str, str]:
        return {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": content_type,
            "Connect-Protocol-Version": "1",
        }

    @contextmanager
    def _post(self, method: str, body: bytes, content_type: str, cancellation: Cancellation) -> Iterator[Exchange]:
        try:
            with self._pool.request(
                "POST", f"/sdk.v1.{method}", self._headers(content_type), body, cancellation
            ) as exchange:
                yield exchange
        except UpstreamError as error:
            if not error.__cause__:
                raise
            # The connection was to this machine, so it is not the network that has failed.
            message = "The Cursor bridge has stopped, and is restarting. Send the message again in a moment."
            raise UpstreamError(message, status=503, transient=False) from None

    def _start(self, launcher: str) -> None:
        announced: list[JsonObject] = []
        last_lines: deque[str] = deque(maxlen=3)

        def read_line(line: str) -> None:
            if line.startswith(_READY):  # Old builds put the token in this line, so it is never shown.
                announced[:] = [parse_object(line.removeprefix(_READY))]
            else:
                last_lines.append(line.strip()[:300])

        helper = processes.Helper(
            [launcher, "--workspace", str(self.workspace)],
            confinement.environment(self._root),
            read_line,
            folder=self.workspace,
            temporary_folder=self._root,
        )
        self._cleanup.callback(helper.close)
        self.has_ended = helper.has_ended
        wait_until(lambda: announced or self.has_ended.is_set(), _START_SECONDS)
        ready = announced[0] if announced else {}
        self._url = as_text(ready.get("url"))
        if not self._url:
            raise UpstreamError(f"it did not become ready. {' '.join(last_lines.copy())}")
        self._token = (
            as_text(ready.get("authToken")) or Path(as_text(ready.get("authTokenFile"))).read_text("ascii").strip()
        )
        self._pool = Pool(self._url, _SILENCE_SECONDS)
        self._cleanup.callback(self._pool.close)

    def _check_that_tools_are_honoured(self) -> None:
        """A bridge that reads the list refuses a made-up name, offline and without a key."""
        options = confinement.agent_options(self.workspace, "", {"id": "composer-2.5"})
        try:
            self.call("SdkAgentService/CreateAgent", {"options": options | {"tools": {"names": ["no_such_tool"]}}})
        except UpstreamError as error:
            if "Unknown tool name" in error.message:
                return
        raise UpstreamError(
            "it ignores the list of tools, so its agent could run commands here. Run `pip install -U cursor-sdk`."
        )


class Supervisor:
    """Keeps one bridge running."""

    def __init__(self) -> None:
        self._launcher = find_launcher()
        if confinement.has_network_proxy():
            log.warning(
                "Cursor's bridge uses HTTPS_PROXY only for its HTTP/1.1 calls. Its HTTP/2 connections go direct, so"
                " they fail where the network allows only the proxy."
            )
        self._bridge = Bridge(self._launcher)
        self._lock = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._watch, daemon=True).start()

    def bridge(self) -> Bridge:
        """The running bridge, which is started here if the last one has died."""
        with self._lock:
            if self._bridge.has_ended.is_set() and not self._is_closed:
                log.warning("The Cursor bridge has stopped. Starting it again.")
                self._bridge.close()
                try:
                    self._bridge = Bridge(self._launcher)
                except SetupError as error:
                    raise UpstreamError(str(error), status=503) from None
            return self._bridge

    def is_healthy(self) -> bool:
        return not self._bridge.has_ended.is_set() and self._bridge.is_responsive()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._bridge.close()

    def _watch(self) -> None:
        backoff = 0.5
        while not self._is_closed:
            bridge = self._bridge
            if not bridge.has_ended.wait(_CHECK_SECONDS):
                backoff = 0.5
                if any(bridge.is_responsive() for _ in range(3)):
                    continue
                bridge.close()  # It hangs.
            time.sleep(backoff)
            backoff = min(backoff * 2, 60)
            with suppress(UpstreamError):  # The next request reports why.
                self.bridge()
