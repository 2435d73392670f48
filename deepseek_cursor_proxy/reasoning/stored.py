"""The replies in the store, and the fingerprints under which they are found."""

import logging
import sqlite3
import time
from binascii import crc32
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ..chat import NO_MEMO, Call, Memo, Message
from ..store import Database, StoreUnavailable
from ..system.jsontext import encode, parse, utf8
from . import format_1
from .fingerprints import of_note
from .ladder import StoredReply

log = logging.getLogger(__name__)

DAY = 24 * 3600
MAX_CANDIDATES = 32  # A fingerprint with more replies than this tells too little, and would take long to check.
MAX_HELD_KEYS = 8  # A chat with an unmatched turn is hashed once for each.
_BATCH = 500  # Older builds of SQLite allow 999 parameters in a statement.
_SEPARATOR = b"\xff"  # UTF-8 never has this byte. A row begins with it, while a row of format 1 is JSON.


class Record:
    """A reply to be written. Calling it with a connection writes it, so the database can keep it for later."""

    def __init__(
        self, turn: Message, fingerprints: Sequence[bytes], is_interrupted: bool = False, replaces: bytes = b""
    ) -> None:
        self.turn = turn
        self.fingerprints = fingerprints
        self.is_interrupted = is_interrupted
        self.replaces = replaces  # A fingerprint that passes from an earlier reply to this one.

    def __call__(self, connection: sqlite3.Connection) -> None:
        id = connection.execute(
            "INSERT INTO replies (used_at, interrupted, reasoning_chars, turn, memo) VALUES (?, ?, ?, ?, ?)",
            (
                int(time.time()),
                self.is_interrupted,
                len(self.turn.reasoning or ""),
                _encoded(self.turn),
                None if self.turn.memo == NO_MEMO else encode(self.turn.memo._asdict()),
            ),
        ).lastrowid
        connection.execute("DELETE FROM reply_keys WHERE key = ?", (self.replaces,))
        connection.executemany("INSERT OR IGNORE INTO reply_keys VALUES (?, ?)", [(f, id) for f in self.fingerprints])


class ReplyStore:
    """Saves, finds and prunes replies. A failed read raises StoreUnavailable; a failed write is made later."""

    def __init__(self, database: Database, max_age: int, max_rows: int) -> None:
        self._database = database
        self._max_age = max_age
        self._max_rows = max_rows
        self._refresh_after = min(DAY, max_age // 10) if max_age else DAY
        self._reported: set[int] = set()  # The damaged rows that the log has named.

    def save(self, record: Record) -> None:
        self._database.write_or_keep(record)

    def find(self, fingerprints: list[bytes], in_progress: Sequence[Record] = ()) -> dict[bytes, list[StoredReply]]:
        """The replies under each fingerprint, oldest first.

        The list is empty if there are too many or a damaged one, because any of them may be the right one.
        """
        if not fingerprints:
            return {}
        # Copy before querying: a reply that is written in between is then in the copy, the result, or both.
        unwritten = [*(work for work in self._database.kept() if isinstance(work, Record)), *in_progress]
        ids: dict[bytes, list[int]] = {}
        for fingerprint, id in self._select(_IDS, list(dict.fromkeys(fingerprints))):
            ids.setdefault(fingerprint, []).append(id)
        replies = self._read(sorted({id for own in ids.values() if len(own) <= MAX_CANDIDATES for id in own}))
        found: dict[bytes, list[StoredReply]] = {}
        for fingerprint, own in ids.items():
            is_readable = len(own) <= MAX_CANDIDATES and all(map(replies.__contains__, own))
            found[fingerprint] = [replies[id] for id in own] if is_readable else []
        wanted = {fingerprint for fingerprint in fingerprints if found.get(fingerprint, True)} if unwritten else set()
        for record in unwritten:
            for fingerprint in wanted.intersection(record.fingerprints):
                found.setdefault(fingerprint, []).append(StoredReply(record.turn, record.is_interrupted))
        return found

    def has_format_1_rows(self) -> bool:
        """Ids only grow, so if any row of release 1.0.0 is left, the first row is one."""
        first_row_is_json = "SELECT substr(turn, 1, 1) != ? FROM replies ORDER BY id LIMIT 1"
        imported = "SELECT 1 FROM imports, replies WHERE id BETWEEN first_reply AND last_reply"
        query = f"SELECT EXISTS ({imported}) OR ({first_row_is_json})"
        return bool(self._database.run(lambda connection: connection.execute(query, (_SEPARATOR,)).fetchone()[0]))

    def note_held(self, scope: bytes) -> None:
        """Record that the proxy holds this scope's API key now. It seldom has to write."""
        now = int(time.time())
        is_fresh = "SELECT 1 FROM held_keys WHERE scope = ? AND held_at >= ?"
        if not self._database.run(lambda c: c.execute(is_fresh, (scope, now - self._refresh_after)).fetchall()):
            self._database.write(lambda c: c.execute("REPLACE INTO held_keys VALUES (?, ?)", (scope, now)))

    def held_scopes(self) -> list[bytes]:
        """Those of the API keys that were held lately enough to have replies left, newest first."""
        since = time.time() - self._max_age - 2 * self._refresh_after if self._max_age else 0
        query = f"SELECT scope FROM held_keys WHERE held_at > ? ORDER BY held_at DESC, rowid DESC LIMIT {MAX_HELD_KEYS}"
        return [scope for (scope,) in self._database.run(lambda c: c.execute(query, (since,)).fetchall())]

    def note_use(self, replies: Iterable[StoredReply], new_fingerprints: Mapping[bytes, StoredReply]) -> None:
        """Keep the replies of a live chat from being pruned, and add fingerprints to some. It seldom has to write."""
        now = int(time.time())
        stale = now - self._refresh_after
        uses = [(now, reply.id) for reply in replies if reply.used_at < stale and reply.id]
        added = [(fingerprint, reply.id) for fingerprint, reply in new_fingerprints.items()]

        def write(connection: sqlite3.Connection) -> None:
            connection.executemany("UPDATE replies SET used_at = ? WHERE id = ?", uses)
            connection.executemany("INSERT OR IGNORE INTO reply_keys SELECT ?, id FROM replies WHERE id = ?", added)

        if uses or added:
            with suppress(StoreUnavailable):  # The chat's next request tries again.
                self._database.write(write, wait=0)

    def tidy(self) -> None:
        """Prune in small steps, so that requests get the store in between. That may make room for waiting writes."""
        try:
            while expired := self._database.run(self._expired):
                # On a full disk the write-ahead log cannot grow, so it is emptied first and its space is used again.
                self._database.run(lambda connection: connection.executescript("PRAGMA wal_checkpoint"))
                self._database.write(lambda c: c.executemany("DELETE FROM replies WHERE id = ?", expired))
                self._database.run(lambda connection: connection.executescript("PRAGMA incremental_vacuum"))
        finally:
            self._database.write_kept()

    def count(self) -> int:
        return self._database.run(_count)

    def clear(self) -> None:
        self._database.write(lambda connection: connection.execute("DELETE FROM replies"))
        # Deleted text stays readable in free pages and in the write-ahead log until both are rewritten.
        self._database.run(lambda connection: connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"))

    def _read(self, ids: list[int]) -> dict[int, StoredReply]:
        """The replies with these ids, but for those that are damaged."""
        replies = {}
        for id, used_at, is_interrupted, encoded, memo in self._select(_REPLIES, ids):
            try:
                turn = _decoded(encoded)._replace(memo=_memo_of(memo)) if memo else _decoded(encoded)
                replies[id] = StoredReply(turn, is_interrupted, id, int(used_at))
            except (ValueError, LookupError, TypeError, AttributeError):
                if id not in self._reported:
                    self._reported.add(id)
                    log.warning("Reply %d in the store is damaged, so the reasoning of that turn is lost.", id)
        return replies

    def _select(self, query: str, values: Sequence[object]) -> list[Any]:
        batches = (values[start : start + _BATCH] for start in range(0, len(values), _BATCH))
        return [row for batch in batches for row in self._database.run(partial(_rows, query, batch))]

    def _expired(self, connection: sqlite3.Connection) -> list[tuple[int]]:
        least_used = "SELECT id FROM replies WHERE used_at < ? ORDER BY used_at, id LIMIT ?"
        now = int(time.time())
        if self._max_age and (rows := connection.execute(least_used, (now - self._max_age, _BATCH)).fetchall()):
            return rows
        excess = _count(connection) - self._max_rows if self._max_rows else 0
        return connection.execute(least_used, (2**62, min(excess, _BATCH))).fetchall() if excess > 0 else []


class Notebook(NamedTuple):
    """Texts under names, such as descriptions of images. They have the same owner and expiry as replies."""

    store: ReplyStore
    scope: bytes
    all_scopes: Callable[[], Sequence[bytes]]

    def read(self, names: Sequence[str]) -> dict[str, str]:
        """The oldest text under each name that has one. A store that cannot be read has none."""
        with suppress(StoreUnavailable):
            wanted = {of_note(scope, name): name for scope in reversed(self.all_scopes()) for name in names}
            found = self.store.find(list(wanted))
            notes = {name: found[one][0] for one, name in wanted.items() if found.get(one)}  # The present owner's win.
            own = {of_note(self.scope, name): note for name, note in notes.items()}
            self.store.note_use(notes.values(), {one: note for one, note in own.items() if one not in found})
            return {name: note.turn.text for name, note in notes.items()}
        return {}

    def write(self, name: str, text: str, replaces: bool = False) -> None:
        fingerprint = of_note(self.scope, name)
        self.store.save(Record(Message("assistant", text), [fingerprint], replaces=fingerprint if replaces else b""))


_IDS = "SELECT key, reply FROM reply_keys WHERE key IN ({}) ORDER BY key, reply"
_REPLIES = "SELECT id, used_at, interrupted, CAST(turn AS BLOB), memo FROM replies WHERE id IN ({})"


def _rows(query: str, values: Sequence[object], connection: sqlite3.Connection) -> list[Any]:
    return connection.execute(query.format(",".join("?" * len(values))), values).fetchall()


def _encoded(turn: Message) -> bytes:
    """A checksum and the turn's texts. Every request reads all its turns, and JSON would take five times as long."""
    texts = _SEPARATOR.join(map(utf8, (turn.reasoning or "", turn.text, *chain.from_iterable(turn.calls))))
    return _SEPARATOR + crc32(texts).to_bytes(4, "big") + texts


def _memo_of(column: bytes) -> Memo:
    """Format 3 also kept descriptions here. Each is in the notebook too, under its image's bytes."""
    fields = parse(column.decode())
    fields.pop("images", None)
    return Memo(**fields | {"marks": tuple(fields.get("marks", ()))})


def _decoded(row: bytes) -> Message:
    if not row.startswith(_SEPARATOR):
        return format_1.decoded(row)
    texts = row[5:]
    if crc32(texts).to_bytes(4, "big") != row[1:5]:
        raise ValueError("wrong checksum")
    reasoning, text, *calls = map(bytes.decode, texts.split(_SEPARATOR))
    return Message("assistant", text, tuple(map(Call, calls[::3], calls[1::3], calls[2::3])), "", reasoning)


def _count(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT count(*) FROM replies").fetchone()[0])
