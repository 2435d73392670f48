"""What this run of the proxy has seen, for the status page: above all, which failures are not over yet."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import ProxyError, UpstreamError
from ..models.routes import Route
from ..outcome import Outcome
from ..system.files import replace_private
from ..system.jsontext import JsonObject, as_text, parse_object
from ..system.terminal import redact, shortened
from .caches import Chats
from .ledger import Ledger

_MAX_MESSAGE_CHARS = 800
_PROVIDERS_CAUSES = ("key", "money", "quota", "address", "model", "down", "rate")  # Any chat there would meet these.
_ACCESS_CODES = ("access_denied", "missing_api_key", "invalid_api_key")
# Stop is no failure. The others have notices of their own, which stand for exactly as long as they are true.
_UNNOTED_CODES = ("client_left", "daily_budget", "store_unavailable", "shutting_down")


class Party(NamedTuple):
    """Whose failure it is. Each party has only its latest."""

    kind: str  # "provider", "callers" or "chats".
    name: str = ""  # A provider's is that of its route. The callers are "local" or "outside".


class Failure(NamedTuple):
    cause: str  # server/status/notices.py has the words for each.
    message: str
    at: float
    origin: str  # That of the caller who met it.
    route: Route | None = None  # It is set for a provider's, and so is the model's label.
    label: str = ""


class Arrival(NamedTuple):
    at: float = 0
    origin: str = ""  # The scheme and host by which the request came from outside.


class Activity:
    """The accountant fills it in. It outlives a change of the settings, which the accountant does not."""

    def __init__(self, ledger: Ledger, arrival_file: Path) -> None:
        self.chats = Chats(ledger)
        self.running: dict[Outcome, None] = {}  # A set that keeps its order.
        self.recent: deque[JsonObject] = deque(maxlen=50)  # Newest first.
        self.last_from_cursor: JsonObject | None = None
        self.failures: dict[Party, Failure] = {}
        self.tunnel_state: Callable[[], JsonObject] = dict  # The state is empty until a tunnel is started.
        self.settings_problem = ""  # Why the config file, as it is now, does not apply.
        self.arrival = self._saved_arrival = _read_arrival(arrival_file)  # Cursor's last.
        self._arrival_file = arrival_file

    def save_arrival(self) -> None:
        """So that after a restart the proxy knows whether Cursor has its present address."""
        arrival = self.arrival
        if arrival != self._saved_arrival:
            with suppress(OSError):
                replace_private(self._arrival_file, json.dumps(arrival._asdict()).encode())
                self._saved_arrival = arrival

    def note_ending(self, outcome: Outcome, secrets: Sequence[str], now: float) -> None:
        """A failure is over once a request that began after it has got further."""
        origin, callers = outcome.caller.origin, Party("callers", "local" if outcome.caller.is_local else "outside")
        if outcome.plan:
            self._end(callers, outcome)
        if not outcome.error:
            self._end(Party("chats"), outcome)

        # The last attempt at each provider counts, so one that has failed is named although its fallback answered.
        for name, attempt in {one.plan.route.name: one for one in (*outcome.asides, *outcome.attempts)}.items():
            failure, plan = attempt.failure, attempt.plan
            if failure and failure.cause in _PROVIDERS_CAUSES:
                noted = Failure(failure.cause, _shown(failure, secrets), now, origin, plan.route, plan.label)
                self.failures[Party("provider", name)] = noted
            elif attempt.reply.has_started:
                self._end(Party("provider", name), outcome)

        if outcome.error and (cause := _cause_of(outcome.error, outcome)):
            party = callers if cause in ("path", "access") else Party("chats")
            self.failures[party] = Failure(cause, _shown(outcome.error, secrets), now, origin)

    def forget_refusals(self) -> None:
        """What the proxy refused under the earlier settings may work under the new ones."""
        for party, failure in self.failures.copy().items():
            if failure.cause in ("access", "refused"):
                self.failures.pop(party, None)

    def _end(self, party: Party, outcome: Outcome) -> None:
        if (failure := self.failures.get(party)) and failure.at <= outcome.started_at:
            self.failures.pop(party, None)


def _shown(error: ProxyError, secrets: Sequence[str]) -> str:
    return shortened(redact(error.message, secrets), _MAX_MESSAGE_CHARS)


def _cause_of(error: ProxyError, outcome: Outcome) -> str:
    """The cause of a failure that is not a provider's. It is "" if the failure needs no notice."""
    if error.code == "not_found" and outcome.path.rstrip("/").endswith(("/completions", "/models")):
        return "path"  # Any other path is more likely a scanner's.
    if not outcome.is_chat or error.code in _UNNOTED_CODES:
        return ""
    if isinstance(error, UpstreamError) and error.cause in ("context", "filter"):
        return error.cause
    if isinstance(error, UpstreamError) and error.cause in _PROVIDERS_CAUSES and outcome.attempts:
        return ""
    if error.code in _ACCESS_CODES:
        return "access"
    return "reasoning" if error.status == 409 and outcome.ending == "refused" else outcome.ending


def _read_arrival(path: Path) -> Arrival:
    with suppress(OSError, TypeError, ValueError, KeyError):
        saved = parse_object(path.read_text(encoding="utf-8"))
        return Arrival(float(saved["at"]), as_text(saved["origin"]))
    return Arrival()
