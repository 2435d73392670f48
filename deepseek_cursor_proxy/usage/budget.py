"""The `daily_budget_usd` setting. The store knows what was spent, so it holds across restarts and between proxies."""

import logging
from contextlib import suppress

from ..errors import ProxyError, config_command
from ..store import StoreUnavailable
from .costs import dollars
from .ledger import Entry, Ledger

log = logging.getLogger(__name__)

WARNING_SHARE = 0.8


class Budget:
    """Refuses new requests once today's cost has reached the limit. It never touches a running answer."""

    def __init__(self, limit_usd: float, ledger: Ledger) -> None:
        self._limit = limit_usd
        self._ledger = ledger
        self._warned_on = ""
        self._unpriced_models: set[str] = set()

    def check(self) -> None:
        try:
            spent = self._ledger.spent_today()
        except StoreUnavailable as error:
            message = f"The proxy cannot check daily_budget_usd, because it cannot read its store: {error}."
            raise ProxyError(503, "store_unavailable", f"{message} Nothing was sent. Try again.") from None
        if spent >= self._limit:
            raise ProxyError(
                402,
                "daily_budget",
                f"The proxy's daily budget is used up: today has cost {dollars(spent)}, and daily_budget_usd is"
                f" {dollars(self._limit)}. Nothing was sent. To go on, raise it (0 is no limit) with"
                f" {config_command('daily_budget_usd', 'AMOUNT')}, or wait until midnight on the proxy's machine."
                " The status page shows where the money went.",
            )

    def warn_after(self, entry: Entry) -> None:
        """Log each warning once: for a model without a price, and for a day that nears the limit."""
        if entry.is_unpriced and entry.model not in self._unpriced_models:
            self._unpriced_models.add(entry.model)
            log.warning(
                "daily_budget_usd does not count this request, because %s has no price. Add one with prices_path.",
                entry.model,
            )
        with suppress(StoreUnavailable):  # The next request's check reports it.
            if (
                self._warned_on != self._ledger.today()
                and (spent := self._ledger.spent_today()) >= WARNING_SHARE * self._limit
            ):
                self._warned_on = self._ledger.today()
                log.warning(
                    "Today has cost %s, which is %d%% of daily_budget_usd (%s). From 100%% on, requests are refused.",
                    *(dollars(spent), 100 * spent / self._limit, dollars(self._limit)),
                )
