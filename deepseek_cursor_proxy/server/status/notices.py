"""Decides the proxy's state, and what the user must do about it. The page, `status` and `doctor` only show this."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...backends.completions.connection import Connection
from ...errors import config_command
from ...models.providers import PROVIDERS
from ...settings.routes import routes_of
from ...system.jsontext import JsonObject
from ...usage.budget import WARNING_SHARE
from ...usage.costs import dollars
from ..service import Service

_KNOWN_PAGES = {page for provider in PROVIDERS for page in (provider.keys_page, provider.top_up_page)}
_HOUR, _UNTIL_OVER = 3600, float("inf")
# For each cause of a failure: its title, and how long it is shown if no later request shows that it is over.
_FAILURES = {
    "key": ("{} refuses the API key", _UNTIL_OVER),
    "money": ("The {} account is empty", _UNTIL_OVER),
    "address": ("Nothing is served at {}'s address", _UNTIL_OVER),
    "quota": ("The {} plan is used up", 24 * _HOUR),
    "model": ("{} does not serve that model", _HOUR),
    "down": ("{} is failing", _HOUR),
    "path": ("A client has the wrong Base URL", _HOUR),
    "access": ("A client's API key was refused", _HOUR),
}


class Notice(NamedTuple):
    tone: str  # "bad" or "warn".
    title: str
    advice: str
    kind: str = ""  # It is set where a reader treats this notice specially.


def verdict(state: JsonObject, service: Service) -> JsonObject:
    """The notices, worst first, and the few words that sum the state up."""
    found = [*_of_the_proxy(state), *_of_the_tunnel(state, service), *_of_failures(service), *_of_money(state)]
    found.sort(key=lambda notice: notice.tone != "bad")
    tone, words = found[0][:2] if found else _activity(state)
    notices = [notice._asdict() | {"links": _links(notice)} for notice in found]
    return {"notices": notices, "state": {"tone": tone, "words": words}}


def balance_of(connection: Connection) -> JsonObject | None:
    """What is left at this provider."""
    if not (balance := connection.balance):
        return None
    return {
        "provider": connection.route.title,
        "amount": str(balance),
        "is_usable": balance.is_usable,
        "read_at": balance.read_at,
        "top_up_page": connection.route.provider.top_up_page,
    }


def _of_the_proxy(state: JsonObject) -> Iterator[Notice]:
    if state["is_stopping"]:
        yield Notice("bad", "The proxy is stopping", "It takes no new requests.")
    if state["health"]["status"] != "ok":
        yield Notice("bad", "Cursor's bridge is down", "The proxy keeps trying to start it. Its log has the cause.")
    if state["store_problem"]:
        advice = f"The cause: {state['store_problem']}. Until it can, chats may fail and no totals are shown."
        yield Notice("bad", "The store cannot be read", advice)
    if state.get("unwritten"):
        advice = f"The totals leave out {state['unwritten']:,} request(s) until it can. The proxy's log has the cause."
        yield Notice("warn", "The store cannot be written", advice)
    if state["settings_problem"]:
        yield Notice("warn", "A change of the settings does not apply", state["settings_problem"])


def _of_the_tunnel(state: JsonObject, service: Service) -> Iterator[Notice]:
    tunnel, arrival = state["tunnel"], service.accountant.activity.arrival
    if tunnel["problem"]:
        yield Notice("bad", "No public URL", tunnel["problem"], "tunnel")
    elif tunnel["state"] == "starting":
        yield Notice("warn", "The tunnel is starting", "The Base URL appears when it is open.", "tunnel")
    # An arrival by another address since this one opened has come through a tunnel of the user's own.
    elif (
        tunnel["url"]
        and arrival.origin
        and _host(arrival.origin) != _host(tunnel["url"])
        and arrival.at < tunnel["since"]
    ):
        advice = f"Cursor last came by {arrival.origin}, and cannot reach the proxy until you enter {state['base_url']}"
        yield Notice("bad", "The Base URL has changed", advice, "new_url")


def _of_failures(service: Service) -> Iterator[Notice]:
    now, routes = service.accountant.ledger.clock(), routes_of(service.settings)
    for cause, message, at, route in reversed(service.accountant.activity.failures.copy().values()):
        title, lifetime = _FAILURES[cause]
        connection = service.connections.get(route.name) if route else None
        balance = connection.balance if connection and cause == "money" else None
        # A balance that is empty says the same better, and one that was read much later may say that it is over.
        is_superseded = balance and (not balance.is_usable or balance.read_at > at + 60)
        if now - at < lifetime and not is_superseded and (not route or routes.get(route.name) == route):
            yield Notice("bad" if route else "warn", title.format(route and route.title), message, "failure")


def _of_money(state: JsonObject) -> Iterator[Notice]:
    limit, spent = state["budget"]["limit_usd"], state.get("spent_today_usd", 0)
    today = f"Today has cost {dollars(spent)} of {dollars(limit)}."
    if limit and spent >= limit:
        advice = (
            f"New requests are refused until midnight. To go on, run {config_command('daily_budget_usd', 'AMOUNT')}."
        )
        yield Notice("bad", "The daily budget is used up", f"{today} {advice}", "budget")
    elif limit and spent >= WARNING_SHARE * limit:
        yield Notice(
            "warn",
            f"{int(100 * spent / limit)}% of the daily budget is used",
            f"{today} From 100% on, new requests are refused.",
        )
    unpriced = [row["model"] for row in state.get("usage", ()) if row["day"] == state["today"] and row["unpriced"]]
    if limit and unpriced:
        advice = f"There is no price for {', '.join(unpriced)}. Add one with prices_path."
        yield Notice("warn", "The budget does not count all requests", advice, "failure")
    for balance in state["balances"]:
        if not balance["is_usable"]:
            advice = f"{balance['amount']} is left. Top up at {balance['top_up_page']}."
            yield Notice("bad", _FAILURES["money"][0].format(balance["provider"]), advice)


def _activity(state: JsonObject) -> tuple[str, str]:
    # The budget's refusal is left out, because its notice stands for exactly as long as it is true.
    last = next((one for one in state["recent"] if one["is_chat"] and one["code"] != "daily_budget"), None)
    if count := len(state["running"]):
        return "busy", f"{count} answer{'s' * (count > 1)} in progress"
    if last and last["ending"] in ("failed", "refused"):
        return "warn", f"The last request failed ({last['status']})"
    return ("good", "Ready") if last or state.get("usage") else ("busy", "Waiting for the first request")


def _links(notice: Notice) -> list[str]:
    """The addresses that the page may make links of. A stranger may have written a part of a failure's text."""
    found = re.findall(r"https://[\w./-]*[\w/]", notice.advice, re.ASCII) if notice.kind != "new_url" else []
    return [url for url in found if notice.kind != "failure" or url in _KNOWN_PAGES]


def _host(url: str) -> str:
    return url.partition("://")[2].lower().removesuffix(":443")
