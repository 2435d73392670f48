"""The files that the proxy writes, which only their user may read."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

T = TypeVar("T")

_LOCK_SECONDS = 30
_RETRIES = 50 if os.name == "nt" else 0


def write_private(path: Path, content: bytes, mode: Literal["xb", "ab", "wb"]) -> None:
    """Write to a file, creating it and its folder if they are missing."""
    if not path.parent.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def create_private(path: Path, content: bytes) -> None:
    """Create a file and its folder. An existing file is left alone and raises FileExistsError."""
    write_private(path, content, "xb")


def replace_private(path: Path, content: bytes) -> None:
    """Replace a file whole, or else not at all. A link stays a link."""
    path = path.resolve()
    draft = beside(path, f"{os.urandom(4).hex()}.new")
    try:
        create_private(draft, content)
        patiently(lambda: draft.replace(path))
    finally:
        with suppress(OSError):
            draft.unlink()


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file at the moment that another process reads it, and the other way round."""
    for _ in range(_RETRIES):
        with suppress(PermissionError):
            return action()
        time.sleep(0.02)
    return action()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One writer at a time reads and replaces this file. SQLite's lock works on every system, and dies with us."""
    lock = beside(path.resolve(), "lock")
    with suppress(FileExistsError):
        create_private(lock, b"")
    try:
        with closing(sqlite3.connect(lock, timeout=_LOCK_SECONDS)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield
    except sqlite3.Error as error:
        raise OSError(0, f"{lock.name} cannot be locked ({error})") from None


def beside(store: Path, suffix: str) -> Path:
    """Small state that must outlive a damaged store has a file of its own, named after the store."""
    return store.with_name(f"{store.name}.{suffix}")
