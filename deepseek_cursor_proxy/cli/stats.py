"""Prints usage and cost by day or by chat, and what lost caches have cost. It never changes the store."""

import json
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime

from ..errors import SetupError
from ..settings.schema import Settings
from ..store import Database, StoreUnavailable
from ..system.jsontext import JsonObject
from ..system.terminal import printable, say
from ..usage.caches import CAUSES
from ..usage.costs import dollars
from ..usage.ledger import Ledger
from ..usage.prices import Prices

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
                report["chats"] = ledger.by_chat(days)
        except StoreUnavailable as error:
            raise SetupError(f"Cannot read the store {database.path}: {error}.") from None
    if as_json:
        for row in (*report["days"], *report["cache_losses"], *report.get("chats", ())):
            row["cost_usd"] = row["cost_usd"] if _has_price(row) else None
        say(*json.dumps(report, indent=2).split("\n"))
    elif not report["days"]:
        period = "yet" if not days else "today" if days == 1 else f"in the last {days} days"
        say(f"No requests have been recorded {period}.")
    else:
        table = _chat_table(report["chats"]) if by_chat else _day_table(report)
        say(*table, *_loss_table(report["cache_losses"]), "", *_notes(report, settings))
    return 0


def _day_table(report: JsonObject) -> list[str]:
    rows = [
        [row["day"], row["model"], *(f"{row[name]:,}" for name in _DAY_COUNTS.values()), _hit_rate(row), _cost(row)]
        for row in (*report["days"], {"day": "Total", "model": "", **report["total"]})
    ]
    return _table(["Day", "Model", *_DAY_COUNTS, "Hit rate", "Cost"], rows, text_columns=2)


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
        title = ": ".join(filter(None, (chat["folder"], chat["title"])))
        facts = {"": title, "at ": ", ".join(chat["providers"]), "effort ": ", ".join(chat["efforts"])}
        details = ["; ".join(label + text for label, text in facts.items() if text)]
        details += (f"lost the cache, {_cost(loss)}: {CAUSES[loss['cause']]}" for loss in chat["cache_losses"])
        lines += [line, *(f"    {detail}" for detail in details if detail)]
    if rest := chats[_LISTED_CHATS:]:
        cost = sum(chat["cost_usd"] for chat in rest)
        lines.append(f"The other {len(rest):,} chat(s) cost ${cost:.4f}. --json lists them all.")
    return lines


def _loss_table(losses: list[JsonObject]) -> list[str]:
    rows = [[CAUSES[loss["cause"]], f"{loss['requests']:,}", f"{loss['tokens']:,}", _cost(loss)] for loss in losses]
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
            f"~ {total['estimated']:,} request(s) ended without usage, as a stopped answer does."
            f" Their tokens are estimated, and add ${total['estimated_cost_usd']:.4f}."
        )
    if total["refused"]:
        notes.append(
            f"The proxy itself refused {total['refused']:,} request(s) and sent nothing. They count as failed."
        )
    if total["unpriced"]:
        notes.append(f"{total['unpriced']:,} request(s) used a model without a price; prices_path can add one.")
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
