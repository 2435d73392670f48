"""What a request cost: the tokens of each attempt, reported or estimated, and their prices."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..chat import Message
from ..models.plan import Plan
from ..outcome import Attempt
from ..system.jsontext import JsonObject, member, to_text, utf8
from .prices import Prices, Tokens

CACHE_STEP = 128  # DeepSeek's context cache hits in whole steps of this many tokens.
_TOKENS_A_CHARACTER = 0.3  # This suits English and code. A Chinese character takes about twice as much.


class Charge(NamedTuple):
    """What one attempt used and cost."""

    tokens: Tokens
    is_estimate: bool = False
    reports_hits: bool = False  # Some providers never say what was cached, which is not the same as nothing.
    usd: float | None = None  # None means that the model has no price.


def charge_of(attempt: Attempt, cached_prompt: int, prices: Prices, at: float) -> Charge | None:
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
