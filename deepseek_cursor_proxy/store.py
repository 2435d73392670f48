"""The store's SQLite file: its tables in every released format, and how it survives locks, a full disk and damage."""

import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from .errors import SetupError
from .system.files import create_private
from .system.limits import MIB

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

MAX_KEPT_WRITES = 8000  # A request makes up to four: its reply, its usage, and two for the tunnel's meter.
_SHORT_WAIT = 0.1  # In seconds. It is enough for another proxy to finish a write of its own.
_OLDEST_SQLITE = (3, 24)  # This release added ON CONFLICT DO UPDATE.

# Item N takes a store from `user_version` N to N + 1. Append only. A proxy of an earlier release may still be running
# on the same file, so a migration keeps every primary key and gives each new column a default.
MIGRATIONS = (
    (
        # AUTOINCREMENT: a pruned reply's id must never come to mean another reply.
        """CREATE TABLE replies (
            id INTEGER PRIMARY KEY AUTOINCREMENT, used_at INTEGER NOT NULL, interrupted INTEGER NOT NULL,
            reasoning_chars INTEGER NOT NULL, turn BLOB NOT NULL)""",
        "CREATE INDEX replies_by_use ON replies (used_at)",
        """CREATE TABLE reply_keys (
            key BLOB NOT NULL, reply INTEGER NOT NULL REFERENCES replies ON DELETE CASCADE,
            PRIMARY KEY (key, reply)) WITHOUT ROWID""",
        "CREATE INDEX reply_keys_by_reply ON reply_keys (reply)",
        """CREATE TABLE usage (
            day TEXT NOT NULL, model TEXT NOT NULL, requests INTEGER NOT NULL, failed INTEGER NOT NULL,
            cache_hit_tokens INTEGER NOT NULL, cache_miss_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL,
            restored INTEGER NOT NULL, missing INTEGER NOT NULL, unpriced INTEGER NOT NULL, cost_usd REAL NOT NULL,
            PRIMARY KEY (day, model)) WITHOUT ROWID""",
        "CREATE TABLE imports (source TEXT PRIMARY KEY) WITHOUT ROWID",
    ),
    (
        "ALTER TABLE usage ADD COLUMN stopped INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE usage ADD COLUMN refused INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE usage ADD COLUMN estimated INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE usage ADD COLUMN estimated_cost_usd REAL NOT NULL DEFAULT 0",
        # `first_turn` and `last_turn` are hashes, by which a chat is recognised after a restart.
        """CREATE TABLE chats (
            day TEXT NOT NULL, chat TEXT NOT NULL, model TEXT NOT NULL, client TEXT NOT NULL,
            started_at REAL NOT NULL, last_at REAL NOT NULL, first_turn BLOB NOT NULL, last_turn BLOB NOT NULL,
            last_prompt_tokens INTEGER NOT NULL, steps INTEGER NOT NULL, cache_hit_tokens INTEGER NOT NULL,
            cache_miss_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, estimated INTEGER NOT NULL,
            unpriced INTEGER NOT NULL, cost_usd REAL NOT NULL, lost_tokens INTEGER NOT NULL, lost_usd REAL NOT NULL,
            PRIMARY KEY (day, chat, model)) WITHOUT ROWID""",
        """CREATE TABLE cache_losses (
            day TEXT NOT NULL, cause TEXT NOT NULL, requests INTEGER NOT NULL, tokens INTEGER NOT NULL,
            unpriced INTEGER NOT NULL, cost_usd REAL NOT NULL, PRIMARY KEY (day, cause)) WITHOUT ROWID""",
    ),
    (
        "ALTER TABLE replies ADD COLUMN memo BLOB",
        "CREATE TABLE held_keys (scope BLOB NOT NULL UNIQUE, held_at INTEGER NOT NULL)",
        # The ids of the imported replies. Earlier formats do not say, so there it may be any reply so far.
        "ALTER TABLE imports ADD COLUMN first_reply INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE imports ADD COLUMN last_reply INTEGER NOT NULL DEFAULT 0",
        "UPDATE imports SET last_reply = (SELECT ifnull(max(id), 0) FROM replies)",
        "ALTER TABLE chats ADD COLUMN provider TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE chats ADD COLUMN efforts TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE chats ADD COLUMN last_prompt BLOB NOT NULL DEFAULT x''",
        """CREATE TABLE chat_losses (
            day TEXT NOT NULL, chat TEXT NOT NULL, cause TEXT NOT NULL, requests INTEGER NOT NULL,
            tokens INTEGER NOT NULL, unpriced INTEGER NOT NULL, cost_usd REAL NOT NULL,
            PRIMARY KEY (day, chat, cause)) WITHOUT ROWID""",
        "CREATE TABLE titles (chat TEXT PRIMARY KEY, used_at REAL NOT NULL, title TEXT NOT NULL, folder TEXT NOT NULL)",
    ),
    (
        "ALTER TABLE usage ADD COLUMN provider TEXT NOT NULL DEFAULT ''",
        """UPDATE usage SET provider = ifnull((
            SELECT min(chats.provider) FROM chats WHERE chats.day = usage.day AND chats.model = usage.model
            GROUP BY chats.day HAVING min(chats.provider) = max(chats.provider)), '')""",
        "ALTER TABLE chats ADD COLUMN kind TEXT NOT NULL DEFAULT 'chat'",
        "ALTER TABLE chats ADD COLUMN context_window INTEGER NOT NULL DEFAULT 0",
        "UPDATE titles SET title = '' WHERE instr(title, '[Previous conversation summary]')",
        """CREATE TABLE traffic (
            month TEXT NOT NULL, tunnel TEXT NOT NULL, bytes INTEGER NOT NULL, requests INTEGER NOT NULL,
            PRIMARY KEY (month, tunnel)) WITHOUT ROWID""",
    ),
)


class StoreUnavailable(Exception):
    """A read or a write failed. The message is the cause, such as "database is locked"."""


class Database:
    """One connection for all threads, since a thread lives only as long as its client's connection.

    With `read_only`, the file is never created, migrated, renamed or written to. An older format is migrated in a
    copy in memory, and a store that does not exist yet reads as an empty one.
    """

    def __init__(self, path: Path, lock_wait: float, read_only: bool = False) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise SetupError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and the proxy needs 3.24 or newer."
                " Use a newer build of Python, such as one from python.org."
            )
        self.path = path
        self._lock_wait = lock_wait
        self._is_read_only = read_only
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._is_closed = False
        self._kept: deque[Work[object]] = deque(maxlen=MAX_KEPT_WRITES)
        self.is_behind = False  # The last attempt to write what is kept has failed.
        try:
            self.run(lambda connection: None, wait=max(lock_wait, 5))
        except StoreUnavailable as error:
            raise SetupError(f"Cannot use the store {path}: {_with_advice(error, path)}") from None

    def run(self, work: Work[T], wait: float | None = None) -> T:
        """Run `work` outside a transaction. While it waits for another process's lock, other threads can read."""
        deadline = time.monotonic() + (self._lock_wait if wait is None else wait)
        may_set_aside = not self._is_read_only
        while True:
            with self._lock:
                try:
                    return work(self._connected())
                except (sqlite3.Error, OSError) as error:
                    # SQLite reports damage with the bare class, and a lock or a full disk with a subclass.
                    if type(error) is sqlite3.DatabaseError and may_set_aside:
                        may_set_aside = False
                        self._set_aside(error)
                    elif "locked" not in str(error) or time.monotonic() >= deadline:
                        raise StoreUnavailable(getattr(error, "strerror", None) or str(error)) from error
            time.sleep(0.005)

    def write(self, work: Work[T], wait: float | None = None) -> T:
        """Run `work` in one transaction, or raise StoreUnavailable."""
        return self.run(lambda connection: _in_transaction(connection, work), wait)

    def write_or_keep(self, work: Work[object]) -> None:
        """Commit `work` now if the store allows it, or else later. It never raises, and never holds a request up.

        Each work is committed once, in a transaction of its own and in order. It may stay in memory for long, so it
        should refer only to the values that it writes.
        """
        with self._lock:
            if len(self._kept) == MAX_KEPT_WRITES:
                log.warning("The store still cannot be written, so the oldest waiting reply or usage record is lost.")
            self._kept.append(work)
        self.write_kept(wait=0 if self.is_behind else min(_SHORT_WAIT, self._lock_wait))

    def kept(self) -> list[Work[object]]:
        """What `write_or_keep` has not committed yet, oldest first."""
        return list(self._kept)

    def write_kept(self, wait: float = 0) -> None:
        try:
            if self._kept:
                self.run(self._commit_kept, wait)
        except StoreUnavailable as error:
            if not self.is_behind:
                log.warning("Cannot write to the store: %s. Reasoning and usage stay in memory until it can.", error)
            self.is_behind = True

    def close(self) -> None:
        self.write_kept(self._lock_wait)
        with self._lock:
            if self._kept:
                log.warning(
                    "Replies and usage records (%d) could not be written to %s, and are lost. If a chat then stops with"
                    " missing reasoning, send [recover] in it.",
                    len(self._kept),
                    self.path,
                )
            self._kept.clear()
            self._is_closed = True
            self._disconnect()

    def _commit_kept(self, connection: sqlite3.Connection) -> None:
        while self._kept:
            try:
                _in_transaction(connection, self._kept[0])
            except Exception as error:
                if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                    raise  # The file is locked, full or damaged.
                # The work itself is at fault. It would fail on every attempt, and block the writes behind it.
                log.warning("The store refused a record: %s.", error)
            self._kept.popleft()
        if self.is_behind:
            self.is_behind = False
            log.info("The store can be written again, and all that was waiting is in it.")

    def _connected(self) -> sqlite3.Connection:
        if self._is_closed:
            raise StoreUnavailable("it is closed")
        if self._is_read_only:
            self._connection = self._connection or self._open_for_reading()
            return self._connection
        if self._connection and _inode(self.path) != self._inode:
            log.warning("The store %s was deleted or replaced. The file at that path is used from now on.", self.path)
            self._disconnect()
        self._connection = self._connection or self._open_for_writing()
        return self._connection

    def _open_for_reading(self) -> sqlite3.Connection:
        connection = _connect(":memory:" if _inode(self.path) is None else self.path, _refuse_unknown)
        if _version(connection) < len(MIGRATIONS):
            with closing(connection) as older:
                connection = _connect(":memory:", older.backup)
            _migrate(connection)
        connection.execute("PRAGMA query_only = ON")
        return connection

    def _open_for_writing(self) -> sqlite3.Connection:
        if self._inode and _inode(self.path) is None:
            for suffix in ("-wal", "-shm"):  # These belong to the deleted file, and would damage a new one.
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
        with suppress(FileExistsError):
            create_private(self.path, b"")  # SQLite gives its -wal and -shm files the same mode.
        self._inode = self.path.stat().st_ino
        return _connect(self.path, self._prepare_for_writing)

    def _prepare_for_writing(self, connection: sqlite3.Connection) -> None:
        _refuse_unknown(connection)
        version = _version(connection)
        if version == 0:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # SQLite ignores this once WAL is on.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")  # A commit then survives kill -9 without an fsync.
        connection.execute("PRAGMA foreign_keys = ON")
        if version < len(MIGRATIONS):
            _in_transaction(connection, _migrate)
            return
        try:  # SQLite opens a read-only file without complaint, so try a write. A lock is no reason not to start.
            _in_transaction(connection, lambda _: connection.execute("DELETE FROM imports WHERE 0"))
        except sqlite3.OperationalError as error:
            if "readonly" in str(error):
                raise

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _set_aside(self, error: Exception) -> None:
        self._disconnect()
        copy = f"{self.path}.damaged-{time.time_ns() // 1000}"
        try:
            if _inode(self.path) != self._inode:
                return  # Another proxy has already set it aside.
            for suffix in ("-wal", "-shm", ""):
                with suppress(FileNotFoundError):
                    Path(f"{self.path}{suffix}").rename(copy + suffix)
        except OSError as failure:
            raise StoreUnavailable(f"it is damaged, and cannot be moved aside ({failure.strerror})") from error
        log.warning("The store is damaged (%s). It is kept as %s, and a new one takes its place.", error, copy)


def _with_advice(error: StoreUnavailable, path: Path) -> str:
    """SQLite calls a full disk an I/O error if it meets it while making the files beside the store."""
    import shutil  # It is slow to import, and needed only here.

    with suppress(OSError):
        if "is full" in str(error) or shutil.disk_usage(path.parent).free < MIB:
            return f"the disk is full ({error}). Free some space, and start again. Nothing in the store is lost."
    return f"{error}. Choose another file with --reasoning-content-path."


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _connect(path: Path | str, prepare: Work[object]) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        prepare(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _refuse_unknown(connection: sqlite3.Connection) -> None:
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if tables and tables.isdisjoint(("reply_keys", "reasoning_cache")):  # The second is the original proxy's.
        raise StoreUnavailable("it is the database of another program")
    if (version := _version(connection)) > len(MIGRATIONS):
        raise StoreUnavailable(
            f"it was written by a newer release, in format {version}, and this one reads up to format"
            f" {len(MIGRATIONS)}. An upgrade can read it"
        )


def _migrate(connection: sqlite3.Connection) -> None:
    # The version is read again inside the transaction, because another proxy may have migrated first.
    for statements in MIGRATIONS[_version(connection) :]:
        for statement in statements:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _in_transaction(connection: sqlite3.Connection, work: Work[T]) -> T:
    connection.execute("BEGIN IMMEDIATE")  # A read that later becomes a write would fail without waiting.
    with connection:
        return work(connection)
