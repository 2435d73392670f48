"""Wires the parts into a running proxy, and takes them apart in the opposite order."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from ..reasoning import original
from ..reasoning.restore import InProgress, Restorer
from ..reasoning.stored import ReplyStore
from ..settings import hosts
from ..settings.routes import offer_of
from ..settings.schema import Settings
from ..store import Database, StoreUnavailable
from ..system.files import beside
from ..system.limits import Limits
from ..usage.accountant import Accountant
from ..usage.activity import Activity
from ..usage.ledger import Ledger
from .access import Gate
from .handler import Handler
from .listener import Server
from .service import Service
from .tunnels import Target

log = logging.getLogger(__name__)


class Proxy:
    """Listening and serving once it is built. It holds what lives long; the rest is in its `service`."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        with ExitStack() as parts:
            store = settings.reasoning_content_path
            self.database = parts.enter_context(closing(Database(store, limits.store_lock)))
            _import_original(self.database)
            self._ledger = Ledger(self.database, limits.clock)
            self.activity = Activity(self._ledger, beside(store, f"cursor-{settings.port}"))
            self._in_progress: InProgress = {}
            self._limits = limits
            self._earlier: list[tuple[Settings, float]] = []  # Each with the time until which its bounds still hold.
            self.service = self._service(settings, None)
            parts.callback(lambda: self.service.backend.close())
            self.server = Server(self.service, Handler, limits)
            self._parts = parts.pop_all()
        self._stopping = threading.Event()
        self._tidier = threading.Thread(target=self._tidy_regularly, daemon=True)
        self._tidier.start()
        self.server.start()

    def apply(self, settings: Settings) -> None:
        """Serve new requests with these settings, or raise a SetupError and change nothing."""
        earlier, wait = self.service.settings, self._limits.lowered_limit
        service = self._service(settings, self.service)
        self._earlier.append((earlier, self._limits.clock() + wait))
        self.service = self.server.service = service
        self.activity.forget_refusals()
        if _loosest_bounds([earlier, settings]) != _loosest_bounds([settings]):
            log.info("The store's lower limit erases nothing for %d minutes, or until a restart.", wait / 60)

    def open_tunnel(self, announce: Callable[[str, bool], None]) -> None:
        from .tunnels.supervisor import Tunnel  # Imported once we are listening, to start sooner.

        settings, server = self.service.settings, self.server
        target = Target(server.address, server.port, settings.reasoning_content_path)
        tunnel = self._parts.enter_context(closing(Tunnel(settings.tunnel, settings.ngrok_url, target, announce)))
        self.activity.tunnel_state = lambda: tunnel.state

    def close(self, is_impatient: Callable[[], bool] = lambda: False) -> None:
        with self._parts:
            self.server.stop(is_impatient)
            self._stopping.set()
            self._tidier.join()
            self._tidy()

    def _service(self, settings: Settings, earlier: Service | None) -> Service:
        """The backend comes last, because only it has something to undo if another part refuses the settings."""
        accountant = Accountant(settings, self._ledger, self.activity)
        gate = Gate(settings, earlier.gate if earlier else None)
        gate.token()
        hosts.note(settings, offer_of(settings).routes.values())
        restorer = Restorer(ReplyStore(self.database, *_loosest_bounds([settings])), settings, self._in_progress)
        restorer.note_held_key()
        return Service(settings, self._limits, restorer, accountant, gate, earlier)

    def _tidy_regularly(self) -> None:
        self._tidy()
        while not self._stopping.wait(self._limits.tidy_interval):
            self._tidy()

    def _tidy(self) -> None:
        self.activity.save_arrival()
        service, now = self.service, self._limits.clock()
        max_age, max_rows = _loosest_bounds([service.settings, *(one for one, until in self._earlier if now < until)])
        with suppress(StoreUnavailable):  # Requests report it, and the next round tries again.
            ReplyStore(self.database, max_age, max_rows).tidy()
            self._ledger.tidy(max_age)
            if not service.settings.chat_titles:
                self._ledger.clear_titles()
            service.restorer.note_held_key()


def _loosest_bounds(all_settings: list[Settings]) -> tuple[int, int]:
    """The greatest age and number of replies that any of these settings allows. 0 is no bound."""
    ages = [settings.reasoning_cache_max_age_seconds for settings in all_settings]
    rows = [settings.reasoning_cache_max_rows for settings in all_settings]
    return max(ages) if all(ages) else 0, max(rows) if all(rows) else 0


def _import_original(database: Database) -> None:
    try:
        if count := original.import_once(database):
            log.info("Imported %d tool-call turns from the original proxy's cache.", count)
    except StoreUnavailable as error:
        log.warning("Cannot import the original proxy's cache: %s. The next start tries again.", error)
