"""Prints usage and cost by day or by chat, and what lost caches have cost. It never changes the store."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime

from ..errors import SetupError, counted
from ..settings.schema import Settings
from ..store import Database, StoreUnavailable
from ..system.jsontext import JsonObject
from ..system.terminal import printable, say, say_json
from ..usage.caches import CAUSES, KINDS
from ..usage.costs import Prices, dollars
from ..usage.ledger import Ledger

_LISTED_CHATS = 20
_DAY_COUNTS = {
    "Requests": "requests",
    "Failed": "failed",
    "Stopped": "stopped",
    "Cache hit": "cache_hit_tokens",
    "Cache miss": "cache_miss_tokens",
    "Output": "output_tokens",
    "Restored": "restored",
    "Missing": "missing",
}


def stats(settings: Settings, days: int = 0, as_json: bool = False, by_chat: bool = False) -> int:
    """`days` is how many days to count, with today as the last, or 0 for all."""
    as_of = Prices(settings.prices_path).as_of
    with closing(Database(settings.reasoning_content_path, lock_wait=10, read_only=True)) as database:
        ledger = Ledger(database)
        try:
            report = ledger.by_day(days)
            report |= {"cache_losses": ledger.by_cause(days), "prices_as_of": as_of}
            if by_chat:
                # Titles that the user has switched off are erased when the proxy next runs.
                has_titles = settings.chat_titles or "chat_titles" not in settings.origins
                report["chats"] = ledger.by_chat(days, has_titles=has_titles)
        except StoreUnavailable as error:
            raise SetupError(f"Cannot read the store {database.path}: {error}.") from None
    chats = report.get("chats", [])
    if as_json:
        parts = [part for chat in chats for part in (*chat["costs"], *chat["cache_losses"])]
        for row in (*report["days"], *report["cache_losses"], *chats, *parts):
            row["cost_usd"] = row["cost_usd"] if _has_price(row) else None
        say_json(report)
    elif not report["days"]:
        period = "yet" if not days else "today" if days == 1 else f"in the last {days} days"
        say(f"No requests have been recorded {period}.")
    else:
        table = _chat_table(chats) if by_chat else _day_table(report)
        say(*table, *_loss_table(report["cache_losses"]), "", *_notes(report, settings))
    return 0


def _day_table(report: JsonObject) -> list[str]:
    rows = []
    for row in (*report["days"], {"day": "Total", "provider": "", "model": "", **report["total"]}):
        counts = [f"{row[name]:,}" for name in _DAY_COUNTS.values()]
        rows.append([row["day"], row["provider"], row["model"], *counts, _hit_rate(row), _cost(row)])
    return _table(["Day", "Provider", "Model", *_DAY_COUNTS, "Hit rate", "Cost"], rows, text_columns=3)


def _chat_table(chats: list[JsonObject]) -> list[str]:
    if not chats:
        return ["No chats have been recorded. Without --chats, `stats` shows the totals by day."]
    rows = [
        [
            *(chat["chat"], _minute(chat["started_at"]), _minute(chat["last_at"]), chat["client"], chat["model"]),
            *(f"{chat['steps']:,}", _hit_rate(chat), f"{chat['lost_tokens']:,}", _cost(chat)),
        ]
        for chat in chats[:_LISTED_CHATS]
    ]
    heads = ["Chat", "First step", "Last step", "Client", "Model", "Steps", "Hit rate", "Lost tokens", "Cost"]
    head, *figures = _table(heads, rows, text_columns=5)
    lines = [head]
    for line, chat in zip(figures, chats, strict=False):
        lines += [line, *(f"    {detail}" for detail in _details(chat) if detail)]
    if rest := chats[_LISTED_CHATS:]:
        cost = sum(chat["cost_usd"] for chat in rest)
        lines.append(f"{counted(len(rest), 'more chat')} cost ${cost:.4f}. --json lists them all.")
    return lines


def _details(chat: JsonObject) -> Iterator[str]:
    """The lines below a chat's figures."""
    facts = [
        KINDS.get(chat["kind"]),
        ": ".join(filter(None, (chat["folder"], chat["title"]))),
        chat["providers"] and f"at {', '.join(chat['providers'])}",
        chat["efforts"] and f"effort {', '.join(chat['efforts'])}",
    ]
    if chat["context_tokens"] and chat["context_window"]:
        facts.append(f"context {chat['context_tokens'] / chat['context_window']:.0%} full")
    yield "; ".join(filter(None, facts))
    if len(chat["costs"]) > 1:
        yield ", ".join(f"{_cost(part)} for {part['model']}" for part in chat["costs"])
    for loss in chat["cache_losses"]:
        price = f", {_cost(loss)}" if _has_price(loss) else ""
        yield f"lost the cache{price}: {CAUSES[loss['cause']].words}"


def _loss_table(losses: list[JsonObject]) -> list[str]:
    rows = [
        [CAUSES[loss["cause"]].words, f"{loss['requests']:,}", f"{loss['tokens']:,}", _cost(loss)] for loss in losses
    ]
    heads = ["Why the context cache was lost", "Requests", "Tokens", "Extra cost"]
    return ["", *_table(heads, rows, text_columns=1)] if rows else []


def _notes(report: JsonObject, settings: Settings) -> list[str]:
    total = report["total"]
    notes = [
        "Costs are in USD: the provider's own figure, or else an estimate from the prices of the day"
        f" (current prices: {report['prices_as_of']})."
    ]
    if total["estimated"]:
        notes.append(
            f"~ {counted(total['estimated'], 'request')} ended without usage, as a stopped answer does."
            f" Those tokens are estimated, and add ${total['estimated_cost_usd']:.4f}."
        )
    if total["refused"]:
        notes.append(
            f"The proxy itself refused {counted(total['refused'], 'request')} and sent nothing. That counts as failed."
        )
    if total["unpriced"]:
        notes.append(f"{counted(total['unpriced'], 'request')} used a model without a price; prices_path can add one.")
    if settings.daily_budget_usd:
        today = datetime.now().date().isoformat()
        spent = sum(row["cost_usd"] for row in report["days"] if row["day"] == today)
        notes.append(f"Today has cost {dollars(spent)} of a daily budget of {dollars(settings.daily_budget_usd)}.")
    return notes


def _has_price(row: JsonObject) -> bool:
    return bool(row["cost_usd"] or not row["unpriced"])


def _cost(row: JsonObject) -> str:
    return f"{'~' if row.get('estimated') else ''}${row['cost_usd']:.4f}" if _has_price(row) else "-"


def _hit_rate(row: JsonObject) -> str:
    return "-" if row["cache_hit_rate"] is None else f"{row['cache_hit_rate']:.1%}"


def _minute(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The first columns hold text, and are aligned left. The rest hold figures."""
    cells = [list(map(printable, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if index < text_columns else '>'}{widths[index]}}" for index, cell in enumerate(row))
        for row in cells
    ]
