"""Totals in the store: by day and model, by chat, by the cause of a lost cache, and the tunnel's by month.

Only figures, hashes and, if the user wants them, titles are stored.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from typing import NamedTuple, cast

from ..store import Database, StoreUnavailable, Work
from ..system.jsontext import JsonObject
from .costs import Charge, total

MAX_ROWS = 5000  # In each table.
UNANSWERED = "(unknown model)"

_TOKENS = ("cache_hit_tokens", "cache_miss_tokens", "output_tokens")
_DAY_FIGURES = (
    *("requests", "failed", *_TOKENS, "restored", "missing", "unpriced", "cost_usd"),
    *("stopped", "refused", "estimated", "estimated_cost_usd"),
)
_CHAT_FIGURES = ("steps", *_TOKENS, "estimated", "unpriced", "cost_usd", "lost_tokens", "lost_usd")
_LOSS_FIGURES = ("requests", "tokens", "unpriced", "cost_usd")
_LAST_STEP = ("first_turn", "last_turn", "last_at", "last_prompt_tokens", "last_prompt")
# Each table's primary key.
_DAILY_KEYS = {
    "usage": "day, model",
    "chats": "day, chat, model",
    "cache_losses": "day, cause",
    "chat_losses": "day, chat, cause",
}
_KEYS = _DAILY_KEYS | {"traffic": "month, tunnel", "titles": "chat"}


def _upsert(table: str, added: Sequence[str] = (), replaced: Sequence[str] = (), kept: Sequence[str] = ()) -> str:
    """A statement that makes a row, or adds to it. It takes each column's value by name."""
    columns = (*_KEYS[table].split(", "), *added, *replaced, *kept)
    changes = [f"{name} = {name} + excluded.{name}" for name in added] + [f"{name} = :{name}" for name in replaced]
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(f':{name}' for name in columns)})"
        f" ON CONFLICT ({_KEYS[table]}) DO UPDATE SET {', '.join(changes)}"
    )


_ADD_TO_DAY = _upsert("usage", _DAY_FIGURES, replaced=("provider",))
_ADD_TO_CAUSE = _upsert("cache_losses", _LOSS_FIGURES)
_ADD_TO_CHATS_CAUSE = _upsert("chat_losses", _LOSS_FIGURES)
_ADD_TO_CHAT = _upsert("chats", _CHAT_FIGURES, kept=("client", "provider", "kind", "started_at", *_LAST_STEP))
_ADD_TO_MONTH = _upsert("traffic", ("bytes", "requests"))
_OTHER_PROVIDER = "SELECT 1 FROM usage WHERE day = :day AND model = :model AND provider NOT IN ('', :provider)"
_ROW = "day = :day AND chat = :chat AND model = :model"
_NOTE_STEP = (
    f"UPDATE chats SET {', '.join(f'{name} = :{name}' for name in (*_LAST_STEP, 'context_window'))} WHERE {_ROW}"
)
_NOTE_EFFORT = (
    f"UPDATE chats SET efforts = efforts || :effort || ',' WHERE {_ROW}"
    " AND NOT instr(',' || efforts, ',' || :effort || ',')"
)
_NOTE_TITLE = _upsert("titles", replaced=("used_at",), kept=("title", "folder"))


class Step(NamedTuple):
    """What is remembered of one request of a chat."""

    chat: str = ""
    first_turn: bytes = b""  # Hashes of the chat's oldest known turn, and of this request's reply.
    turn: bytes = b""
    ended_at: float = 0
    paid_tokens: int = 0  # How much of its prompt the provider is known to have read.
    prompt: bytes = b""  # The hashes that caches.py makes. A step in a store of format 2 has none.


class Loss(NamedTuple):
    """A lost context cache."""

    tokens: int
    cause: str
    words: str
    usd: float | None = None


class Tally(NamedTuple):
    """The figures of one request at one model. Calling it with a connection adds them to the totals."""

    started_at: float
    client: str
    ending: str
    model: str = UNANSWERED
    provider: str = ""
    charges: Sequence[Charge] = ()
    chat: str = ""  # It is "" if the request used no tokens.
    kind: str = "chat"  # That of the request.

    # A request may also pay for a description, or for a failed attempt at another provider. Those have none of these.
    restored: int = 0
    missing: int = 0
    effort: str = ""
    context_window: int = 0
    step: Step | None = None
    loss: Loss | None = None
    title: tuple[str, str] | None = None  # With the project's folder.

    @property
    def day(self) -> str:
        return day_of(self.started_at)

    @property
    def cost_usd(self) -> float:
        return sum(charge.usd or 0 for charge in self.charges)

    @property
    def is_unpriced(self) -> bool:
        return any(charge.usd is None for charge in self.charges)

    def __call__(self, connection: sqlite3.Connection) -> None:
        step = self.step or Step(ended_at=self.started_at)
        loss = self.loss or Loss(0, "", "")
        values = {
            **self._asdict(),
            **dict(zip(_TOKENS, total(self.charges), strict=True)),
            **dict(zip(_LAST_STEP, step[1:], strict=True)),
            "day": self.day,
            "cost_usd": self.cost_usd,
            "requests": 1,
            "steps": bool(self.step),
            "failed": self.ending in ("failed", "refused"),
            "stopped": self.ending == "stopped",
            "refused": self.ending == "refused",
            "unpriced": self.is_unpriced,
            "estimated": any(charge.is_estimate for charge in self.charges),
            "estimated_cost_usd": sum(charge.usd or 0 for charge in self.charges if charge.is_estimate),
            "lost_tokens": loss.tokens,
            "lost_usd": loss.usd or 0.0,
        }
        if connection.execute(_OTHER_PROVIDER, values).fetchall():
            # The main provider has changed today, and the new one has a model of the same name.
            values["model"] = f"{self.model} at {self.provider}"
        connection.execute(_ADD_TO_DAY, values)
        if self.chat:
            connection.execute(_ADD_TO_CHAT, values)
        if self.step:
            connection.execute(_NOTE_STEP, values)
            connection.execute(_NOTE_EFFORT, values)
        if self.loss:
            lost = {"cause": loss.cause, "tokens": loss.tokens, "unpriced": loss.usd is None, "cost_usd": loss.usd or 0}
            connection.execute(_ADD_TO_CAUSE, values | lost)
            connection.execute(_ADD_TO_CHATS_CAUSE, values | lost)
        if self.title:
            title = {"used_at": self.started_at, "title": self.title[0], "folder": self.title[1]}
            connection.execute(_NOTE_TITLE, values | title)


def day_of(moment: float) -> str:
    return date.fromtimestamp(moment).isoformat()


class Ledger:
    """Adds to the totals and reads them."""

    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self._database = database

    def today(self) -> str:
        return day_of(self.clock())

    def add(self, tally: Tally) -> None:
        self._database.write_or_keep(cast(Work[None], tally))  # mypy takes no tuple for a callable.

    def add_traffic(self, tunnel: str, size: int, requests: int) -> None:
        values = {"month": self.today()[:7], "tunnel": tunnel, "bytes": size, "requests": requests}
        self._database.write_or_keep(partial(_execute, _ADD_TO_MONTH, values))

    def traffic(self, tunnel: str) -> JsonObject:
        """The bytes and the requests that have passed through this kind of tunnel in this calendar month."""
        query = "SELECT bytes, requests FROM traffic WHERE month = :month AND tunnel = :tunnel"
        rows = self._rows(query, month=self.today()[:7], tunnel=tunnel)
        return _named(("bytes", "requests"), rows[0] if rows else (0, 0))

    def count_unwritten(self) -> int:
        """Every tally waits for a moment, so they count only once the store has refused a write."""
        return len(self._waiting()) if self._database.is_behind else 0

    def _waiting(self) -> list[Tally]:
        return [work for work in self._database.kept() if isinstance(work, Tally)]

    def spent_today(self) -> float:
        """By every proxy that shares the store."""
        today = self.today()

        def read(connection: sqlite3.Connection) -> float:
            # The database is ours alone in here, so no tally can move from waiting to stored and count twice.
            (stored,) = connection.execute("SELECT total(cost_usd) FROM usage WHERE day = ?", (today,)).fetchone()
            return float(stored) + sum(tally.cost_usd for tally in self._waiting() if tally.day == today)

        return round(self._database.run(read), 10)

    def last_step(self, oldest_turn: bytes, newest_turn: bytes) -> Step | None:
        """The last step of the chat with one of these turns. Its tokens count only if it produced the newest."""
        query = (
            "SELECT chat, first_turn, last_turn, last_at, last_prompt_tokens * (last_turn = :newest), last_prompt"
            " FROM chats WHERE last_turn = :newest OR first_turn = :oldest"
            " ORDER BY last_turn = :newest DESC, last_at DESC LIMIT 1"
        )
        with suppress(StoreUnavailable):  # The request then counts as the start of a new chat.
            for row in self._rows(query, oldest=oldest_turn, newest=newest_turn):
                return Step(*row)
        return None

    def steps_ending_with(self, last_hash: bytes, since: float) -> list[Step]:
        query = (
            f"SELECT chat, {', '.join(_LAST_STEP)} FROM chats WHERE day >= :day AND substr(last_prompt, :start) = :end"
        )
        with suppress(StoreUnavailable):
            return [Step(*row) for row in self._rows(query, day=day_of(since), start=-len(last_hash), end=last_hash)]
        return []

    def by_day(self, days: int = 0) -> JsonObject:
        """A row for each day and model in the last `days` days, or in all of them, and their total."""
        names = ("day", "model", "provider", *_DAY_FIGURES)
        query = f"SELECT {', '.join(names)} FROM usage WHERE day >= :since ORDER BY day, model"
        rows = [_named(names, row) for row in self._rows(query, since=self._first_day(days))]
        return {"days": rows, "total": _named(_DAY_FIGURES, [sum(row[name] for row in rows) for name in _DAY_FIGURES])}

    def by_chat(self, days: int = 0, limit: int = MAX_ROWS, has_titles: bool = True) -> list[JsonObject]:
        """The most expensive chats first, each with what it used and lost in those days."""
        since = self._first_day(days)
        names = ("chat", "started_at", "last_at", "client", "kind", "efforts", *_CHAT_FIGURES)
        query = (
            "SELECT chat, min(started_at), max(last_at), min(client), max(kind), group_concat(efforts, ''),"
            f" {_sums(_CHAT_FIGURES)} FROM chats WHERE day >= :since GROUP BY chat"
            " ORDER BY sum(cost_usd) DESC, sum(cache_miss_tokens + output_tokens) DESC LIMIT :limit"
        )
        chats = {row[0]: _named(names, row) for row in self._rows(query, since=since, limit=limit)}
        titles = {chat: rest for chat, *rest in self._rows("SELECT chat, title, folder FROM titles") if has_titles}
        # Beside max(), SQLite takes the other columns from the row that has that maximum.
        query = "SELECT chat, last_prompt_tokens, context_window, max(last_at) FROM chats WHERE steps GROUP BY chat"
        contexts = {chat: (tokens, window) for chat, tokens, window, _ in self._rows(query)}
        costs = self._parts("chats", ("provider", "model"), ("estimated", "unpriced", "cost_usd"), since)
        losses = self._parts("chat_losses", ("cause",), _LOSS_FIGURES, since)
        for id, chat in chats.items():
            title, folder = titles.get(id, ("", ""))
            tokens, window = contexts.get(id, (0, 0))
            chat |= {
                "title": title or None,
                "folder": folder or None,
                "context_tokens": tokens or None,
                "context_window": window or None,
                "efforts": _distinct(chat["efforts"].split(",")),
                "model": ", ".join(_distinct(part["model"] for part in costs[id])),
                "providers": _distinct(part["provider"] for part in costs[id]),
                "costs": costs[id],
                "cache_losses": losses[id],
            }
        return list(chats.values())

    def _parts(self, table: str, key: Sequence[str], figures: Sequence[str], since: str) -> dict[str, list[JsonObject]]:
        """Each chat's sums for each value of the key, with the most expensive first."""
        grouping = ", ".join(("chat", *key))
        query = (
            f"SELECT {grouping}, {_sums(figures)} FROM {table} WHERE day >= :since GROUP BY {grouping}"
            " ORDER BY sum(cost_usd) DESC"
        )
        parts = defaultdict(list)
        for chat, *values in self._rows(query, since=since):
            parts[chat].append(_named((*key, *figures), values))
        return parts

    def count_chats(self, days: int) -> int:
        query = "SELECT count(DISTINCT chat) FROM chats WHERE day >= :since"
        return int(self._rows(query, since=self._first_day(days))[0][0])

    def by_cause(self, days: int = 0) -> list[JsonObject]:
        """The lost caches of those days, with the most expensive cause first."""
        query = (
            f"SELECT cause, {_sums(_LOSS_FIGURES)} FROM cache_losses WHERE day >= :since GROUP BY cause"
            " ORDER BY sum(cost_usd) DESC, sum(tokens) DESC"
        )
        rows = self._rows(query, since=self._first_day(days))
        return [_named(("cause", *_LOSS_FIGURES), row) for row in rows]

    def tidy(self, max_title_age: int) -> None:
        """Drop the oldest days' rows, cheapest first, from each table that has too many. Titles expire with replies."""
        stale = "FROM titles WHERE used_at < :oldest OR chat NOT IN (SELECT chat FROM chats)"
        oldest = self.clock() - max_title_age if max_title_age else 0
        if self._rows(f"SELECT 1 {stale} LIMIT 1", oldest=oldest):
            self._database.write(partial(_execute, f"DELETE {stale}", {"oldest": oldest}))
        for table, key in _DAILY_KEYS.items():
            if self._rows(f"SELECT count(*) FROM {table}")[0][0] > MAX_ROWS:
                surplus = f"SELECT {key} FROM {table} ORDER BY day DESC, cost_usd DESC LIMIT -1 OFFSET {MAX_ROWS}"
                self._database.write(partial(_execute, f"DELETE FROM {table} WHERE ({key}) IN ({surplus})", {}))

    def clear_titles(self) -> None:
        """Deleted text would stay readable in the file and in its write-ahead log, so both are overwritten."""
        if self._rows("SELECT 1 FROM titles LIMIT 1"):
            erasure = "PRAGMA secure_delete = ON; DELETE FROM titles; PRAGMA wal_checkpoint(TRUNCATE)"
            self._database.run(lambda connection: connection.executescript(erasure))

    def _first_day(self, days: int) -> str:
        """The first of the last `days` days. With 0 it comes before every day."""
        today = date.fromisoformat(self.today())
        return (today - timedelta(days - 1)).isoformat() if 0 < days <= today.toordinal() else ""

    def _rows(self, query: str, **values: object) -> list[sqlite3.Row]:
        return self._database.run(partial(_execute, query, values))


def _execute(statement: str, values: JsonObject, connection: sqlite3.Connection) -> list[sqlite3.Row]:
    return connection.execute(statement, values).fetchall()


def _distinct(words: Iterable[str]) -> list[str]:
    return [word for word in dict.fromkeys(words) if word]


def _sums(columns: Sequence[str]) -> str:
    return ", ".join(f"sum({name})" for name in columns)


def _named(names: Sequence[str], values: Sequence[float]) -> JsonObject:
    row: JsonObject = {
        name: round(value, 10) if name.endswith("_usd") else value for name, value in zip(names, values, strict=True)
    }
    if "cache_hit_tokens" in row:
        prompt = row["cache_hit_tokens"] + row["cache_miss_tokens"]
        row["cache_hit_rate"] = row["cache_hit_tokens"] / prompt if prompt else None
    return row
