"""Prices, in USD for a million tokens. They come from the dated table in prices.json, under the user's own."""

import json
import pkgutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..chat import Caller
from ..errors import SettingsError
from ..models import names, providers
from ..models.routes import Route
from ..system.jsontext import JsonObject, parse


class Tokens(NamedTuple):
    """The three kinds of token, each of which has its own price."""

    cache_hit: int = 0
    cache_miss: int = 0
    output: int = 0

    @property
    def prompt(self) -> int:
        return self.cache_hit + self.cache_miss


def is_subscription(route: Route, caller: Caller) -> bool:
    """MiniMax's plan has the address of its paid API, so only the API key tells, and that may be the client's."""
    return route.is_subscription or (route.held_key or caller.forwarded_key).startswith(route.provider.plan_keys)


class Prices:
    """The user's own price file, over the built-in prices. Those apply only at that provider's own paid API."""

    def __init__(self, override: Path | None = None) -> None:
        built_in: JsonObject = parse((pkgutil.get_data(__package__, "prices.json") or b"").decode())
        own: JsonObject = {"as_of": override.name} | _read(override, built_in) if override else {}
        self._table = built_in | own
        self._built_in: dict[str, JsonObject] = {name.lower(): rates for name, rates in built_in["models"].items()}
        self._own: dict[str, JsonObject] = {name.lower(): rates for name, rates in own.get("models", {}).items()}
        self.as_of = str(self._table["as_of"])

    def has(self, route: Route, model: str) -> bool:
        return self._rates(route, model, Caller()) is not None

    def cost(self, route: Route, model: str, tokens: Tokens, at: float, caller: Caller = Caller()) -> float | None:  # noqa: B008
        """None for a model that the table does not have, because a guess could be far off."""
        rates = self._rates(route, model, caller)
        if rates is None:
            return None
        utc = time.gmtime(at)
        is_peak = utc.tm_hour in self._table["peak_hours_utc"] and utc.tm_wday + 1 in self._table["peak_weekdays"]
        rate = rates["peak" if is_peak or "off_peak" not in rates else "off_peak"]
        if "long_prompt" in rates and tokens.prompt > rates["long_prompt"]["above"]:
            rate = rates["long_prompt"]
        return float(sum(rate[kind] * count for kind, count in zip(Tokens._fields, tokens, strict=True)) / 1e6)

    def _rates(self, route: Route, model: str, caller: Caller) -> JsonObject | None:
        model = model.lower()
        newest = names.FLASH if model in names.OLD_NAMES else model
        if own := self._own.get(route.label(model).lower()) or self._own.get(route.label(newest).lower()):
            return own
        if route.provider in (providers.DEEPSEEK, providers.UNKNOWN):
            return self._built_in.get(newest)
        if is_subscription(route, caller):
            return None
        # A row for a host has the prices of that region.
        return self._built_in.get(f"{route.host}/{model}") or self._built_in.get(f"{route.provider.name}/{model}")


def _read(path: Path, built_in: JsonObject) -> JsonObject:
    try:
        table: JsonObject = parse(path.read_text(encoding="utf-8-sig"))
        _check(table, built_in)
    except (OSError, ValueError) as error:
        is_malformed = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
        reason = f"it is not valid JSON in UTF-8 ({error})" if is_malformed else getattr(error, "strerror", error)
        raise SettingsError(f"Cannot use the prices in {path}: {reason}. docs/costs.md shows the format.") from None
    return table


def _check(table: Any, built_in: JsonObject) -> None:
    if not isinstance(table, dict) or not isinstance(table.get("models", {}), dict):
        raise ValueError("the file and its `models` must be JSON objects")
    for name in table.keys() - built_in.keys():
        raise ValueError(f"unknown key `{name}`; the keys are {', '.join(built_in)}")
    for name, allowed in (("peak_hours_utc", range(24)), ("peak_weekdays", range(1, 8))):
        if not isinstance(table.get(name, []), list) or not all(item in allowed for item in table.get(name, [])):
            raise ValueError(f"`{name}` must list numbers from {allowed[0]} to {allowed[-1]}")
    for model, rates in table.get("models", {}).items():
        has_periods = isinstance(rates, dict) and rates.keys() - {"off_peak", "long_prompt"} == {"peak"}
        if not has_periods or not all(map(_is_rate, rates.values())):
            kinds = ", ".join(Tokens._fields)
            raise ValueError(f"`{model}` needs `peak`, and may have `off_peak`, each with {kinds} as plain numbers")
        if "long_prompt" in rates and type(rates["long_prompt"].get("above")) is not int:
            raise ValueError(f"the `long_prompt` of `{model}` needs `above`, a number of tokens")


def _is_rate(rate: Any) -> bool:
    return isinstance(rate, dict) and all(
        type(rate.get(kind)) in (int, float) and 0 <= rate[kind] < 1e9 for kind in Tokens._fields
    )
