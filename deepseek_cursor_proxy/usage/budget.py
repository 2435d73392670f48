"""The `daily_budget_usd` setting. The store knows what was spent, so it holds across restarts and between proxies."""

import json
import logging
from contextlib import suppress

from ..errors import ProxyError, command, config_command
from ..models.plan import Plan
from ..models.providers import CURSOR
from ..store import StoreUnavailable
from .costs import Prices, dollars, is_subscription
from .ledger import Ledger

log = logging.getLogger(__name__)

WARNING_SHARE = 0.8


class Budget:
    """Refuses new requests once today's cost has reached the limit. It never touches a running answer."""

    def __init__(self, limit_usd: float, ledger: Ledger, prices: Prices) -> None:
        self._limit = limit_usd
        self._ledger = ledger
        self._prices = prices
        self._warned_on = ""

    def check(self, plan: Plan) -> None:
        check_price(plan, self._prices)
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

    def warn_if_near(self) -> None:
        """It warns once a day."""
        today = self._ledger.today()
        with suppress(StoreUnavailable):  # The next request's check reports it.
            if self._warned_on != today and (spent := self._ledger.spent_today()) >= WARNING_SHARE * self._limit:
                self._warned_on = today
                log.warning(
                    "Today has cost %s, which is %d%% of daily_budget_usd (%s). From 100%% on, requests are refused.",
                    *(dollars(spent), 100 * spent / self._limit, dollars(self._limit)),
                )


def check_price(plan: Plan, prices: Prices) -> None:
    """A budget cannot hold if a model that costs money is not counted."""
    route, label = plan.route, plan.label
    is_paid = not (is_subscription(route, plan.request.caller) or route.is_own_server or route.provider is CURSOR)
    if not is_paid or route.provider.reports_cost or prices.has(route, plan.model):
        return
    example = json.dumps({"models": {label: {"peak": {"cache_hit": 0.1, "cache_miss": 1, "output": 4}}}})
    raise ProxyError(
        402,
        "no_price",
        f"The daily budget cannot count {label}, because it has no price. Nothing was sent to it. Write its USD for a"
        f" million tokens into a file, in the form `{example}`, and run {config_command('prices_path', 'FILE')}, or"
        f" {command('restart')} if that is set already. Or end the budget: {config_command('daily_budget_usd', '0')}.",
    )
