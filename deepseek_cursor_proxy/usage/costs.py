"""What a request cost: the tokens of each attempt, reported or estimated, and their prices.

Prices are in USD for a million tokens. They come from the dated table in prices.json, under the user's own.
"""

import json
import pkgutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..chat import Caller, Message
from ..errors import SettingsError
from ..models import names, providers
from ..models.plan import Plan
from ..models.routes import Route
from ..outcome import Attempt
from ..system.jsontext import JsonObject, member, parse, to_text, utf8

CACHE_STEP = 128  # DeepSeek's context cache hits in whole steps of this many tokens.
_TOKENS_A_CHARACTER = 0.3  # This suits English and code. A Chinese character takes about twice as much.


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


class Charge(NamedTuple):
    """What one attempt used and cost."""

    tokens: Tokens
    is_estimate: bool = False
    reports_hits: bool = False  # Some providers never say what was cached, which is not the same as nothing.
    usd: float | None = None  # None means that the model has no price.


def charge_of(attempt: Attempt, cached_prompt: int, prices: "Prices", at: float) -> Charge | None:
    """None if the attempt was free. `cached_prompt` is the length of an earlier prompt that this one extends, or 0."""
    charge = read_usage(attempt.usage or {})
    if not any(charge.tokens) and charge.usd is None:
        if not attempt.is_billed:
            return None
        charge = _estimated(attempt.plan, cached_prompt, _estimate_messages([attempt.reply.turn()]))
    price = prices.cost(attempt.plan.route, attempt.plan.model, charge.tokens, at, attempt.plan.request.caller)
    return charge._replace(usd=price) if charge.usd is None else charge


def total(charges: Iterable[Charge]) -> Tokens:
    return Tokens(*map(sum, zip(*(charge.tokens for charge in charges), strict=True)))


def read_usage(usage: JsonObject) -> Charge:
    places = (
        usage.get("prompt_cache_hit_tokens"),  # DeepSeek
        member(usage, "prompt_tokens_details").get("cached_tokens"),  # OpenAI's form, which most providers use
        usage.get("cached_tokens"),  # Moonshot
    )
    hits = [_count(value) for value in places if type(value) is int]
    hit = max(hits, default=0)
    miss = _count(usage.get("prompt_cache_miss_tokens")) or _count(_count(usage.get("prompt_tokens")) - hit)
    billed = _amount(usage.get("cost"))  # OpenRouter
    if usage.get("is_byok") is True:  # That was only its fee, because the user's own key at the host paid the rest.
        billed = (billed or 0) + (_amount(member(usage, "cost_details").get("upstream_inference_cost")) or 0)
    return Charge(Tokens(hit, miss, _count(usage.get("completion_tokens"))), False, bool(hits), billed)


def _amount(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e6 else None


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < 2**40 else 0


def _estimated(plan: Plan, cached_prompt: int, output: float) -> Charge:
    """DeepSeek does not say what a stopped answer costs, so this assumes the whole prompt and all that was received.

    Images are not counted.
    """
    messages = plan.messages
    if cached_prompt:  # What is new since that prompt is the turn that answered it, and all that follows.
        last_turn = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        prompt = cached_prompt + _estimate_messages(messages[last_turn:])
    else:
        prompt = _estimate_messages(messages) + _estimate_text(to_text(plan.tools.definitions))
    hit = cached_prompt - cached_prompt % CACHE_STEP
    return Charge(Tokens(hit, round(prompt) - hit, round(output)), is_estimate=True)


def _estimate_messages(messages: Iterable[Message]) -> float:
    return sum(map(_estimate_text, _texts(messages)))


def _texts(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        yield from (message.text, message.reasoning or "", *(call.name + call.arguments for call in message.calls))


def _estimate_text(text: str) -> float:
    # The mean of characters and bytes is 1 for an English letter, and 2 for a Chinese character.
    return _TOKENS_A_CHARACTER * (len(text) + len(utf8(text))) / 2


def dollars(amount: float) -> str:
    """With more digits for a small amount, which would otherwise read as nothing."""
    return f"${amount:,.2f}" if amount == 0 or amount >= 0.1 else f"${amount:.4f}"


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

    def cost(self, route: Route, model: str, tokens: Tokens, at: float, caller: Caller = Caller()) -> float | None:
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
