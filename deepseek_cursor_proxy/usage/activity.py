"""What this run of the proxy has seen: running and recent requests, failures that last, and Cursor's last arrival.

It outlives a change of the settings. web/notices.py makes the status page's notices from it.
"""

import json
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import UpstreamError
from ..models.routes import Route
from ..outcome import Outcome
from ..system.files import replace_private
from ..system.jsontext import JsonObject, as_text, parse_object
from .caches import Chats
from .ledger import Ledger

_ARRIVAL_PRECISION = 60  # In seconds. The file is not written more often, unless the address changes.


class Failure(NamedTuple):
    """One that will return until the user acts."""

    cause: str  # One of a provider's, or "path" or "access" where the proxy itself refused.
    message: str
    at: float
    route: Route | None


class Arrival(NamedTuple):
    at: float = 0
    origin: str = ""  # The scheme and host by which the request came from outside.


class Activity:
    def __init__(self, ledger: Ledger, arrival_file: Path) -> None:
        self.chats = Chats(ledger)
        self.running: dict[Outcome, None] = {}  # A set that keeps its order.
        self.recent: deque[JsonObject] = deque(maxlen=50)  # Newest first.
        self.last_from_cursor: JsonObject | None = None
        self.failures: dict[object, Failure] = {}  # By the route's name, or by whether the refused caller was local.
        self.arrival = self._written_arrival = _read_arrival(arrival_file)
        self._arrival_file = arrival_file

    def note_arrival(self, arrival: Arrival) -> None:
        """It is kept in a file, so that after a restart the proxy knows whether Cursor has its present address."""
        self.arrival, written = arrival, self._written_arrival
        if arrival.origin != written.origin or arrival.at - written.at > _ARRIVAL_PRECISION:
            self._written_arrival = arrival
            with suppress(OSError):
                replace_private(self._arrival_file, json.dumps(arrival._asdict()).encode())

    def note_ending(self, outcome: Outcome, message: str, now: float) -> None:
        """A failure is over once a request that began after it has got further."""
        error, route, side = outcome.error, outcome.plan.route if outcome.plan else None, outcome.caller.is_local
        is_served = bool(outcome.answering)
        for key in ((side, route.name) if is_served else (side,)) if route else ():
            if (failure := self.failures.get(key)) and failure.at <= outcome.started_at:
                self.failures.pop(key, None)
        if isinstance(error, UpstreamError) and route and error.cause not in ("", "context"):
            self.failures[route.name] = Failure(error.cause, message, now, route)
        elif error and error.code == "not_found" and outcome.path.rstrip("/").endswith(("/completions", "/models")):
            self.failures[side] = Failure("path", message, now, None)  # Any other path is more likely a scanner's.
        elif error and outcome.is_chat and error.code in ("access_denied", "missing_api_key", "invalid_api_key"):
            self.failures[side] = Failure("access", message, now, None)


def _read_arrival(path: Path) -> Arrival:
    with suppress(OSError, TypeError, ValueError, KeyError):
        saved = parse_object(path.read_text(encoding="utf-8"))
        return Arrival(float(saved["at"]), as_text(saved["origin"]))
    return Arrival()
