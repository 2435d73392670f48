"""What the proxy asks a provider beside chats: its models, and the account's balance. No request waits for these."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ...errors import UpstreamError
from ...models.providers import DEEPSEEK
from ...models.routes import Balance, Route
from ...system.connections import fetch
from ...system.jsontext import as_text, member, members, parse_object
from .refusals import refusal

_MODELS_PAUSE = 30  # In seconds, between two questions.
_BALANCE_PAUSE = 300
_lock = threading.Lock()


def ask_for_models(route: Route, wait: bool) -> None:
    """Only a provider whose models the table does not know is asked."""

    def ask() -> None:
        with suppress(UpstreamError):
            route.learned.served_models = tuple(served_models(route, route.setup.held_key or "", timeout=5))

    if not route.models and wait:
        ask()
    elif not route.models:
        _now_and_then(route, "models", _MODELS_PAUSE, ask)


def ask_for_balance(route: Route, api_key: str) -> None:
    """A forwarded API key is kept only until the answer has come."""

    def ask() -> None:
        with suppress(UpstreamError):  # The last balance stands, with the time at which it was read.
            route.learned.balance = balance(route, api_key) or route.learned.balance

    if route.provider is DEEPSEEK and api_key:
        _now_and_then(route, "balance", _BALANCE_PAUSE, ask)


def served_models(route: Route, api_key: str, timeout: float = 20) -> list[str]:
    """The names in the provider's own list, or none if it has no list."""
    return listed_models(_get(route, f"{route.url}/models", api_key, timeout))


def listed_models(body: bytes) -> list[str]:
    """The names in an answer to /models. Together sends a bare array."""
    listing = parse_object(f'{{"data":{body.decode(errors="replace")}}}')
    return [as_text(item.get("id")) for item in members(listing, "data") or members(member(listing, "data"), "data")]


def balance(route: Route, api_key: str) -> Balance | None:
    root = route.url.removesuffix("/v1").removesuffix("/beta")
    account = parse_object(_get(route, f"{root}/user/balance", api_key, timeout=20).decode(errors="replace"))
    amounts = [
        (as_text(one.get("total_balance")), as_text(one.get("currency"))) for one in members(account, "balance_infos")
    ]
    usable = tuple((float(amount), unit[:8]) for amount, unit in amounts if re.fullmatch(r"-?\d{1,12}(\.\d+)?", amount))
    return Balance(usable, account.get("is_available") is not False, time.time()) if usable else None


def _get(route: Route, url: str, api_key: str, timeout: float) -> bytes:
    """What the provider answers, or nothing if it does not have this path."""
    response, body = fetch(url, route.headers(api_key), timeout=timeout)
    if response.status not in (200, 404):
        raise refusal(response.status, body, route)
    return body if response.status == 200 else b""


def _now_and_then(route: Route, question: str, pause: float, ask: Callable[[], None]) -> None:
    with _lock:
        if time.time() - route.learned.asked_at.get(question, 0) < pause:
            return
        route.learned.asked_at[question] = time.time()
    threading.Thread(target=ask, daemon=True).start()
