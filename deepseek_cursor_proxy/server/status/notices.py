"""Decides the proxy's state, and what the user must do about it. The page, `status` and `doctor` only show this."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import command, config_command, counted
from ...models.providers import PROVIDERS
from ...models.routes import Route
from ...settings.routes import routes_of
from ...system.jsontext import JsonObject
from ...system.terminal import redact
from ...usage.activity import Failure, Party
from ...usage.budget import WARNING_SHARE
from ...usage.costs import dollars
from ..service import Service

HOUR = 3600
_UNTIL_OVER = float("inf")
_FREE_DOMAINS = (".ngrok-free.dev", ".ngrok-free.app")
_FREE_BYTES, _FREE_REQUESTS = 10**9, 20_000  # What ngrok's free plan carries in a month.
_KNOWN_PAGES = {page for provider in PROVIDERS for page in (provider.keys_page, provider.top_up_page)}
# For each cause of a failure: its title, and how long it is shown if no later request shows that it is over.
_FAILURES = {
    # A provider's.
    "key": ("{} refuses the API key", _UNTIL_OVER),
    "money": ("The {} account is empty", _UNTIL_OVER),
    "address": ("Nothing is served at {}'s address", _UNTIL_OVER),
    "quota": ("The {} plan is used up", 24 * HOUR),
    "model": ("{} does not serve that model", HOUR),
    "down": ("{} is failing", HOUR),
    "rate": ("{} has had too many requests", HOUR / 6),
    # A caller's.
    "path": ("A client has the wrong Base URL", HOUR),
    "access": ("A client's API key was refused", HOUR),
    # One chat's.
    "reasoning": ("A chat's reasoning is missing", HOUR),
    "context": ("A chat is too long for its model", HOUR),
    "filter": ("A content filter refused a chat", HOUR),
    "refused": ("The proxy refused a request", HOUR),
    "failed": ("A request failed", HOUR),
}


class Notice(NamedTuple):
    tone: str  # "bad" or "warn".
    title: str
    advice: str
    kind: str = ""  # It is set where a reader treats this notice specially.


def verdict(state: JsonObject, service: Service) -> JsonObject:
    """The notices, worst first, and the few words that sum the state up."""
    found = [
        *_of_the_proxy(state),
        *_of_the_tunnel(state, service),
        *_of_the_allowance(state),
        *_of_held_keys(service),
        *_of_failures(state, service),
        *_of_money(state),
    ]
    found.sort(key=lambda notice: notice.tone != "bad")
    notices: list[JsonObject] = []
    for notice in found:
        # One cause may be known in two ways, such as from the balance and from a chat.
        if not any(notice.title == shown["title"] or notice.advice == shown["advice"] for shown in notices):
            notices.append(notice._asdict() | {"links": _links(notice)})
    tone, words = found[0][:2] if found else _when_all_is_well(state)
    return {"notices": notices, "state": {"tone": tone, "words": words}}


def allowance_used(tunnel: JsonObject, month: JsonObject | None) -> float:
    """The share of ngrok's free month, by the limit that is nearer. It is 0 for any other tunnel."""
    if not (month and _host(tunnel["url"]).endswith(_FREE_DOMAINS)):
        return 0
    return float(max(month["bytes"] / _FREE_BYTES, month["requests"] / _FREE_REQUESTS))


def _of_the_proxy(state: JsonObject) -> Iterator[Notice]:
    if state["is_stopping"]:
        yield Notice("bad", "The proxy is stopping", "It takes no new requests.")
    if state["health"]["status"] != "ok":
        yield Notice("bad", "Cursor's bridge is down", "The proxy keeps trying to start it. Its log has the cause.")
    if state["store_problem"]:
        advice = f"The cause: {state['store_problem']}. Until it can, chats may fail and no totals are shown."
        yield Notice("bad", "The store cannot be read", advice)
    if state.get("unwritten"):
        advice = f"The totals leave out {counted(state['unwritten'], 'request')} until it can. The log has the cause."
        yield Notice("warn", "The store cannot be written", advice)
    if state["settings_problem"]:
        yield Notice("warn", "A change of the settings does not apply", state["settings_problem"])


def _of_the_tunnel(state: JsonObject, service: Service) -> Iterator[Notice]:
    tunnel = state["tunnel"]
    if tunnel["is_used_up"]:
        yield Notice("bad", "ngrok's allowance for this month is used up", _ways_out(), "tunnel")
    elif tunnel["link"]:
        yield Notice("warn", "The tunnel waits for you", tunnel["problem"], "tunnel")
    elif tunnel["problem"]:
        yield Notice("bad", "No public URL", tunnel["problem"], "tunnel")
    elif tunnel["state"] == "starting":
        yield Notice("warn", "The tunnel is starting", "The Base URL appears when it is open.", "tunnel")
    elif tunnel["url"] and (old := _outdated_origin(tunnel, service)):
        advice = f"Cursor last came by {old}, and cannot reach the proxy until you enter {state['base_url']}"
        yield Notice("bad", "The Base URL has changed", advice, "new_url")


def _outdated_origin(tunnel: JsonObject, service: Service) -> str:
    """The address by which Cursor last came, if that no longer leads here."""
    activity, host = service.accountant.activity, _host(tunnel["url"])
    refused = activity.failures.get(Party("callers", "outside"))
    if refused and _host(refused.origin) == host:
        return ""  # Cursor may be known only by its prompt, which is not read if its API key is refused.
    # An arrival by another address since this one opened has come through a tunnel of the user's own.
    is_outdated = _host(activity.arrival.origin) != host and activity.arrival.at < tunnel["since"]
    return activity.arrival.origin if is_outdated else ""


def _of_the_allowance(state: JsonObject) -> Iterator[Notice]:
    used, month = state["allowance_used"], state["tunnel_month"]
    if used >= WARNING_SHARE and not state["tunnel"]["is_used_up"]:
        advice = (
            f"It has carried {month['bytes'] / 1e6:,.0f} of {_FREE_BYTES / 1e6:,.0f} MB, in {month['requests']:,} of"
            f" {_FREE_REQUESTS:,} requests. That is the proxy's own count, and ngrok's month may begin on another day."
        )
        yield Notice("warn", f"{int(100 * used)}% of ngrok's free month is used", f"{advice} {_ways_out()}")


def _ways_out() -> str:
    return (
        f"For a tunnel with no known limit, run {config_command('tunnel', 'tailscale')} and {command('restart')}."
        " Or use cloudflared, run the proxy on a server of your own, or pay ngrok."
    )


def _of_held_keys(service: Service) -> Iterator[Notice]:
    """What is known to be wrong with them before any chat has tried."""
    for connection in service.connections.values():
        route, refusal = connection.route, connection.balance_refusal
        if problem := route.key_problem():
            yield Notice("bad", f"The API key is not for {route.title}", problem, "failure")
        elif route.held_key and refusal and refusal.cause == "key":
            advice = redact(refusal.message, service.settings.secrets)
            yield Notice("bad", _FAILURES["key"][0].format(route.title), advice, "failure")


def _of_failures(state: JsonObject, service: Service) -> Iterator[Notice]:
    failures = [one for one in service.accountant.activity.failures.copy().values() if _stands(one, service)]
    reasons = {fallback["provider"]: "" for fallback in state["fallbacks"]}
    for failure in sorted(failures, key=lambda failure: failure.at, reverse=True):
        provider = failure.route.title if failure.route else ""
        if provider in reasons:
            reasons[provider] = f" Its last error was: {failure.message}"
        else:
            title = _FAILURES[failure.cause][0].format(provider)
            yield Notice("bad" if provider else "warn", title, failure.message, "failure")
    for fallback in state["fallbacks"]:
        provider = fallback["provider"]
        advice = f"After a few minutes, your next message tries {provider} again.{reasons[provider]}"
        yield Notice("warn", f"{fallback['model']} answers in place of {provider}", advice, "failure")


def _stands(failure: Failure, service: Service) -> bool:
    if service.accountant.ledger.clock() - failure.at >= _FAILURES[failure.cause][1]:
        return False
    if not failure.route:
        return True
    route = routes_of(service.settings).get(failure.route.name)
    if not route or _account(route) != _account(failure.route):
        return False
    connection = service.connections.get(route.name)
    if failure.cause == "money" and connection and (balance := connection.balance):
        # A balance that is empty says the same better, and one that was read much later shows a top-up.
        return balance.is_usable and balance.read_at < failure.at + 60
    return True


def _account(route: Route) -> object:
    return route.url, route.held_key, route.extra_headers


def _of_money(state: JsonObject) -> Iterator[Notice]:
    limit, spent = state["budget"]["limit_usd"], state.get("spent_today_usd", 0)
    today = f"Today has cost {dollars(spent)} of {dollars(limit)}."
    if limit and spent >= limit:
        raising = config_command("daily_budget_usd", "AMOUNT")
        advice = f"{today} New requests are refused until midnight. To go on, run {raising}."
        yield Notice("bad", "The daily budget is used up", advice, "budget")
    elif limit and spent >= WARNING_SHARE * limit:
        advice = f"{today} From 100% on, new requests are refused."
        yield Notice("warn", f"{int(100 * spent / limit)}% of the daily budget is used", advice)
    for balance in state["balances"]:
        if not balance["is_usable"]:
            advice = f"{balance['amount']} is left. Top up at {balance['top_up_page']}."
            yield Notice("bad", _FAILURES["money"][0].format(balance["provider"]), advice)


def _when_all_is_well(state: JsonObject) -> tuple[str, str]:
    if waiting := [request["waits_for"] for request in state["running"] if request["waits_for"]]:
        return "warn", f"Waiting for {waiting[0]}"
    if state["running"]:
        return "busy", f"{counted(len(state['running']), 'answer')} in progress"
    has_had_chats = state.get("usage") or any(request["is_chat"] for request in state["recent"])
    return ("good", "Ready") if has_had_chats else ("busy", "Waiting for the first request")


def _links(notice: Notice) -> list[str]:
    """The addresses that the page may make links of. A stranger may have written a part of a failure's text."""
    found = re.findall(r"https://[\w./?=&%-]*[\w/]", notice.advice, re.ASCII) if notice.kind != "new_url" else []
    return [url for url in found if notice.kind != "failure" or url in _KNOWN_PAGES]


def _host(url: str) -> str:
    return url.partition("://")[2].lower().removesuffix(":443")
