"""What a request cost: the tokens of each attempt, reported or estimated, and their prices.

Prices are in USD for a million tokens. They come from the dated table in prices.json, under the user's own.
"""

import json
import pkgutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.deepseek.providers import CURRENT_NAMES
from ..errors import ClientLeft, SettingsError, UpstreamError
from ..messages import Message, UpstreamRequest
from ..system.jsontext import JsonObject, member, parse, to_text, utf8
from .outcome import Outcome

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


class Attempt(NamedTuple):
    """What the backend used when it was asked once."""

    tokens: Tokens
    is_estimate: bool = False
    reports_hits: bool = False  # Some providers never say what was cached, which is not the same as nothing.
    billed_usd: float | None = None  # The provider's own figure.


def attempts_of(outcome: Outcome, cached_prompt: int) -> list[Attempt]:
    """`cached_prompt` is the length of an earlier prompt that this one extends, or 0. Only estimates use it."""
    reply, upstream = outcome.reply, outcome.upstream
    if reply is None or upstream is None:
        return []
    attempts = [read_usage(usage) if usage else _estimated(upstream, cached_prompt) for usage in reply.discarded_usages]
    last = read_usage((outcome.error.usage if isinstance(outcome.error, UpstreamError) else None) or reply.usage or {})
    if any(last.tokens) or last.billed_usd is not None:
        attempts.append(last)
    elif reply.size > reply.discarded_size or _left_while_waiting(outcome):
        # The reply also holds what earlier attempts wrote, and their usage has counted that.
        output = _estimate_messages([reply.turn()]) - total(attempts).output
        attempts.append(_estimated(upstream, cached_prompt, max(output, 0)))
    return attempts


def _left_while_waiting(outcome: Outcome) -> bool:
    """The backend had the prompt by then, so it has probably billed that."""
    return isinstance(outcome.error, ClientLeft) and not outcome.error.was_between_attempts


def total(attempts: Iterable[Attempt]) -> Tokens:
    return Tokens(*map(sum, zip(*(attempt.tokens for attempt in attempts), strict=True)))


def read_usage(usage: JsonObject) -> Attempt:
    places = (
        usage.get("prompt_cache_hit_tokens"),  # DeepSeek
        member(usage, "prompt_tokens_details").get("cached_tokens"),  # OpenAI's form, which most providers use
        usage.get("cached_tokens"),  # Moonshot
    )
    hits = [_count(value) for value in places if type(value) is int]
    hit = max(hits, default=0)
    miss = _count(usage.get("prompt_cache_miss_tokens")) or _count(_count(usage.get("prompt_tokens")) - hit)
    cost = usage.get("cost")  # OpenRouter
    billed = float(cost) if isinstance(cost, int | float) and not isinstance(cost, bool) and 0 <= cost < 1e6 else None
    return Attempt(Tokens(hit, miss, _count(usage.get("completion_tokens"))), False, bool(hits), billed)


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < 2**40 else 0


def _estimated(upstream: UpstreamRequest, cached_prompt: int, output: float = 0) -> Attempt:
    messages = upstream.messages
    if cached_prompt:  # What is new since that prompt is the turn that answered it, and all that follows.
        last_turn = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        prompt = cached_prompt + _estimate_messages(messages[last_turn:])
    else:
        prompt = _estimate_messages(messages) + _estimate_text(to_text(upstream.plan.tools))
    hit = cached_prompt - cached_prompt % CACHE_STEP
    return Attempt(Tokens(hit, round(prompt) - hit, round(output)), is_estimate=True)


def _estimate_messages(messages: Iterable[Message]) -> float:
    return sum(
        _estimate_text(text)
        for message in messages
        for text in (message.text, message.reasoning or "", *(call.name + call.arguments for call in message.calls))
    )


def _estimate_text(text: str) -> float:
    # The mean of characters and bytes is 1 for an English letter, and 2 for a Chinese character.
    return _TOKENS_A_CHARACTER * (len(text) + len(utf8(text))) / 2


def dollars(amount: float) -> str:
    """With more digits for a small amount, which would otherwise read as nothing."""
    return f"${amount:,.2f}" if amount == 0 or amount >= 0.1 else f"${amount:.4f}"


class Prices:
    """The user's own price file, over DeepSeek's prices. Those apply only where DeepSeek is the provider."""

    def __init__(self, override: Path | None = None, with_built_in: bool = True) -> None:
        table: JsonObject = parse((pkgutil.get_data(__package__, "prices.json") or b"").decode())
        if not with_built_in:
            table["models"] = {}
        if override:
            own = _read(override, table)
            table |= {"as_of": override.name} | own | {"models": table["models"] | own.get("models", {})}
        self._table = table
        self.as_of = str(table["as_of"])
        self.is_empty = not table["models"]

    def has(self, model: str) -> bool:
        return self._rates(model) is not None

    def cost(self, model: str, tokens: Tokens, at: float) -> float | None:
        """None for a model that the table does not have, because a guess could be far off."""
        rates = self._rates(model)
        if rates is None:
            return None
        utc = time.gmtime(at)
        is_peak = utc.tm_hour in self._table["peak_hours_utc"] and utc.tm_wday + 1 in self._table["peak_weekdays"]
        rate = rates["peak" if is_peak or "off_peak" not in rates else "off_peak"]
        return float(sum(rate[kind] * count for kind, count in zip(Tokens._fields, tokens, strict=True)) / 1e6)

    def _rates(self, model: str) -> JsonObject | None:
        models: dict[str, JsonObject] = self._table["models"]
        return models.get(model) or models.get(CURRENT_NAMES.get(model, model))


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
        has_periods = isinstance(rates, dict) and rates.keys() - {"off_peak"} == {"peak"}
        if not has_periods or not all(map(_is_rate, rates.values())):
            kinds = ", ".join(Tokens._fields)
            raise ValueError(f"`{model}` needs `peak`, and may have `off_peak`, each with {kinds} as plain numbers")


def _is_rate(rate: Any) -> bool:
    return isinstance(rate, dict) and all(
        type(rate.get(kind)) in (int, float) and 0 <= rate[kind] < 1e9 for kind in Tokens._fields
    )
