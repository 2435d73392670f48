"""The files that the proxy writes, which only their user may read."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from .limits import MIB

MAX_LOG_FILE_BYTES = 5 * MIB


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
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def beside(store: Path, suffix: str) -> Path:
    """Small state that must outlive a damaged store has a file of its own, named after the store."""
    return store.with_name(f"{store.name}.{suffix}")


class LogFile(io.TextIOBase):
    """A file of bounded size. When it is full it becomes `NAME.1`, and a new one begins.

    It is open only during a write, because Windows cannot rename or delete an open file.
    """

    def __init__(self, path: Path, limit: int = MAX_LOG_FILE_BYTES) -> None:
        self._path = path
        self._limit = limit

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")[: self._limit]
        is_full = self._path.exists() and self._path.stat().st_size + len(data) > self._limit
        if is_full:
            with suppress(OSError):  # A viewer has it open, on Windows. It is then emptied instead.
                self._path.replace(beside(self._path, "1"))
        write_private(self._path, data, "wb" if is_full else "ab")
        return len(text)
