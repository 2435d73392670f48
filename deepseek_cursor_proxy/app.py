"""Wires the parts into a running proxy, and takes them apart in the opposite order."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from .backends import Backend
from .backends.deepseek.backend import DeepSeekBackend
from .limits import Limits
from .pipeline import Pipeline
from .reasoning import original
from .reasoning.restore import Restorer
from .reasoning.store import ReplyStore
from .settings.schema import Settings
from .system.database import Database, StoreUnavailable
from .tunnels import Target
from .usage.accountant import Accountant
from .usage.ledger import Ledger
from .web.server import Server
from .web.service import Service

log = logging.getLogger(__name__)


class Proxy:
    """Listening and serving once it is built."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        with ExitStack() as parts:
            self.database = database = parts.enter_context(
                closing(Database(settings.reasoning_content_path, limits.store_lock))
            )
            self._replies = ReplyStore(
                database, settings.reasoning_cache_max_age_seconds, settings.reasoning_cache_max_rows
            )
            self._ledger = Ledger(database)
            _import_original(database)
            accountant = Accountant(settings, self._ledger)
            backend = parts.enter_context(closing(self._backend(settings, limits)))
            restorer = Restorer(self._replies, settings.missing_reasoning_strategy)
            self.service = Service(Pipeline(settings, backend, restorer, accountant), limits)
            self.token = self.service.gate.generated_token()
            self.server = Server(settings.host, settings.port, self.service)
            self._parts = parts.pop_all()
        self._stopping = threading.Event()
        self._tidier = threading.Thread(target=self._tidy_regularly, args=(limits.tidy_interval,), daemon=True)
        self._tidier.start()
        self.server.start()

    def open_tunnel(self, announce: Callable[[str, bool], None]) -> None:
        from .tunnels.supervisor import Tunnel  # Imported once we are listening, to start sooner.

        settings, server = self.service.settings, self.server
        target = Target(server.address, server.port, settings.reasoning_content_path)
        tunnel = self._parts.enter_context(closing(Tunnel(settings.tunnel, settings.ngrok_url, target, announce)))
        self.service.tunnel_state = lambda: tunnel.state

    def close(self, is_impatient: Callable[[], bool] = lambda: False) -> None:
        with self._parts:
            self.server.stop(is_impatient)
            self._stopping.set()
            self._tidier.join()
            self._tidy()

    def _backend(self, settings: Settings, limits: Limits) -> Backend:
        if settings.backend == "cursor":
            from .backends.cursor.backend import CursorBackend

            return CursorBackend(settings)
        return DeepSeekBackend(settings, limits)

    def _tidy_regularly(self, interval: float) -> None:
        self._tidy()
        while not self._stopping.wait(interval):
            self._tidy()

    def _tidy(self) -> None:
        with suppress(StoreUnavailable):  # Requests report it, and the next round tries again.
            self._replies.tidy()
            self._ledger.tidy()


def _import_original(database: Database) -> None:
    try:
        if count := original.import_once(database):
            log.info("Imported %d tool-call turns from the original proxy's cache.", count)
    except StoreUnavailable as error:
        log.warning("Cannot import the original proxy's cache: %s. The next start tries again.", error)
