"""What the proxy asks a provider beside chats: its models, and the account's balance."""

import re
import time
from typing import NamedTuple

from ...models.routes import Route
from ...system.connections import fetch
from ...system.jsontext import JsonObject, as_text, member, members, parse_object
from .refusals import refusal


class Balance(NamedTuple):
    """What is left in an account."""

    amounts: tuple[tuple[float, str], ...]  # Each with its currency.
    is_usable: bool
    read_at: float

    def __str__(self) -> str:
        return ", ".join(f"{amount:,.2f} {currency}" for amount, currency in self.amounts)


def served_models(route: Route, api_key: str, timeout: float = 20) -> dict[str, int]:
    """The provider's own list, which is empty if it has none."""
    return listed_models(_get(route, f"{route.url}/models", api_key, timeout))


def listed_models(body: bytes) -> dict[str, int]:
    """Each name in an answer to /models, with its window or 0. Together sends a bare array."""
    listing = parse_object(f'{{"data":{body.decode(errors="replace")}}}')
    items = members(listing, "data") or members(member(listing, "data"), "data")
    return {as_text(item.get("id")): _window(item) for item in items}


def _window(item: JsonObject) -> int:
    """vLLM and SGLang use the first field, gateways the second, and llama.cpp the third."""
    sizes = (item.get("max_model_len"), item.get("context_length"), member(item, "meta").get("n_ctx"))
    return next((size for size in sizes if type(size) is int and size > 0), 0)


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
