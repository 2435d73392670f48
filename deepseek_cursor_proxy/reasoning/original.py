"""The table that yxlao/deepseek-cursor-proxy left in the same file. Only clearing the store changes it."""

import sqlite3

from ..chat import Message
from ..clients.dialects import objects, read_call
from ..errors import BadRequest
from ..store import Database
from ..system.jsontext import as_text, parse_object
from .format_1 import of_imported
from .stored import Record

_TABLE = "reasoning_cache"


def import_once(database: Database) -> int:
    """Copy its tool-call turns, and return how many."""
    if database.run(_has_needless_range):
        database.write(lambda connection: connection.execute("UPDATE imports SET last_reply = 0"))
    return database.write(_import) if database.run(_is_waiting) else 0


def clear(database: Database) -> None:
    if database.run(_has_table):
        database.write(lambda connection: connection.execute(f"DELETE FROM {_TABLE}"))


def _has_table(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (_TABLE,)).fetchall())


def _has_needless_range(connection: sqlite3.Connection) -> bool:
    """The migration cannot tell which replies an earlier release imported. If the table is empty, there are none."""
    query = f"SELECT 1 FROM imports WHERE first_reply = 0 AND last_reply AND NOT EXISTS (SELECT 1 FROM {_TABLE})"
    return _has_table(connection) and bool(connection.execute(query).fetchall())


def _is_waiting(connection: sqlite3.Connection) -> bool:
    return (
        _has_table(connection)
        and not connection.execute("SELECT 1 FROM imports WHERE source = ?", (_TABLE,)).fetchall()
    )


def _import(connection: sqlite3.Connection) -> int:
    if not _is_waiting(connection):
        return 0
    # It stored each turn many times, some of them while the calls were still streaming.
    fullest: dict[tuple[str, str | None], Message] = {}
    for reasoning, message_json in connection.execute(f"SELECT reasoning, message_json FROM {_TABLE}"):
        turn = _read_row(str(reasoning), str(message_json))
        if turn and of_imported(turn):
            identity = (turn.calls[0].id, turn.reasoning)
            fullest[identity] = max(fullest.get(identity, turn), turn, key=_fullness)
    for turn in fullest.values():
        Record(turn, of_imported(turn))(connection)
    (last,) = connection.execute("SELECT ifnull(max(id), 0) FROM replies").fetchone()
    connection.execute("INSERT INTO imports VALUES (?, ?, ?)", (_TABLE, last - len(fullest) + 1, last))
    return len(fullest)


def _read_row(reasoning: str, message_json: str) -> Message | None:
    item = parse_object(message_json)
    try:
        calls = tuple(read_call(call) for call in objects(item, "tool_calls"))
    except BadRequest:
        return None
    return Message("assistant", as_text(item.get("content")), calls, reasoning=reasoning)


def _fullness(turn: Message) -> tuple[int, int]:
    return len(turn.calls), len(turn.text) + sum(len(call.arguments) for call in turn.calls)
