"""What the user reads, on the terminal or in a log file.

Text from clients and backends cannot forge a line, move the cursor or fill the screen. While the proxy serves, no
thread waits for its output to be read.
"""

import io
import json
import logging
import re
import sys
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TextIO, cast

from .files import beside, write_private
from .limits import MIB

MAX_LINE_CHARS = 4000
MAX_BACKLOG_CHARS = 16 * MIB  # With --verbose, one request can log several megabytes at once.
MAX_LOG_FILE_BYTES = 5 * MIB
UNCUT = {"is_uncut": True}  # The `extra` of a log line that the user has asked to see whole.


def set_up(log_file: Path | None = None) -> None:
    """Prepare the output and the log. With `log_file`, all output goes there. It may be called more than once."""
    if log_file:
        sys.stdout = sys.stderr = cast(TextIO, LogFile(log_file))
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Redirected output is not UTF-8 on Windows.
    handler = _LogHandler()
    handler.setFormatter(LineFormatter(datefmt="%Y-%m-%d %H:%M:%S" if log_file else "%H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def say(*lines: str) -> None:
    _write(sys.stdout, "".join(f"{printable(shortened(line))}\n" for line in lines))


def say_json(value: object) -> None:
    """For a program to read, so nothing is shortened. JSON's own escapes make it safe for any terminal."""
    _write(sys.stdout, json.dumps(value, indent=2) + "\n")


def has_screen() -> bool:
    """Whether the output goes to a terminal. A secret is printed only there, since a file or a pipe may keep it."""
    return bool(sys.stdout and sys.stdout.isatty())


def has_keyboard() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    # On Windows NUL claims to be a terminal too. Python reads it as a plain file, which it never does with a console.
    return not (sys.platform == "win32" and isinstance(getattr(sys.stdin.buffer, "raw", None), io.FileIO))


def ask_secret(question: str) -> str:
    """What the user types, without showing it. It is "" if there is no keyboard."""
    import getpass

    with suppress(EOFError):
        return getpass.getpass(question).strip() if has_keyboard() else ""
    return ""


def printable(text: str) -> str:
    """Escape what a terminal would obey or hide. Spaces of every width stay, such as U+3000 in a Chinese path."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def shortened(text: str, limit: int = MAX_LINE_CHARS) -> str:
    """Leave out the middle of a long text. Its end stays, because a message ends with what to do."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[limit // 2 - limit :]}"


@contextmanager
def deferred_output(last_wait: float = 1) -> Iterator[None]:
    """Inside the block, a thread of its own writes all output.

    A write can block for hours: when a pipe is full, or while text is selected in a Windows console.
    """
    backlog = Backlog()
    stdout, stderr = (cast(TextIO, _Deferred(backlog, stream)) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        backlog.close(last_wait)


class LineFormatter(logging.Formatter):
    """One line for each record, followed by its traceback if it has one."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname} " if record.levelno >= logging.WARNING else ""
        message = record.getMessage() if hasattr(record, "is_uncut") else shortened(record.getMessage())
        lines = [f"{self.formatTime(record, self.datefmt)} {level}{message}"]
        if record.exc_info:
            lines += shortened(self.formatException(record.exc_info), 4 * MAX_LINE_CHARS).split("\n")
        return "\n".join(map(printable, lines))


class LogFile(io.TextIOBase):
    """A file of bounded size. When it is full it becomes `NAME.1`, and a new one begins.

    Unlike logging's RotatingFileHandler it is open only during a write, because Windows cannot rename an open file.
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


class Backlog:
    """Output that is not written yet, and the thread that writes it. When it is full, new output is dropped.

    logging's QueueListener would not do: it bounds lines and not their size, and its end waits for a full pipe.
    """

    def __init__(self, limit: int = MAX_BACKLOG_CHARS) -> None:
        self._limit = limit
        self._texts: SimpleQueue[tuple[TextIO | None, str] | None] = SimpleQueue()
        self._added = self._taken = 0  # In characters. The writer changes only the second, so it needs no lock.
        self._is_dropping = False
        self._lock = threading.Lock()
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def add(self, stream: TextIO | None, text: str) -> None:
        with self._lock:
            was_dropping, self._is_dropping = self._is_dropping, self._added - self._taken >= self._limit
            if self._is_dropping:
                text = "" if was_dropping else "Some lines are missing here, because nothing was reading this output.\n"
            if text:
                self._added += len(text)
                self._texts.put((stream, text))

    def close(self, seconds: float) -> None:
        """Wait at most this long for the rest to be written."""
        self._texts.put(None)
        self._writer.join(seconds)

    def _write_all(self) -> None:
        for stream, text in iter(self._texts.get, None):
            self._taken += len(text)
            _write(stream, text)


class _Deferred(io.TextIOBase):
    """Stands in for a stream, and hands what is written to a backlog."""

    def __init__(self, backlog: Backlog, stream: TextIO | None) -> None:
        if stream in (sys.__stdout__, sys.__stderr__) and stream is not None:
            # Python aborts at exit if a thread is still blocked in one of its own two streams, so use a copy.
            stream = open(stream.fileno(), "w", encoding=stream.encoding, errors="backslashreplace", closefd=False)  # noqa: SIM115
        self._backlog = backlog
        self._stream = stream

    def write(self, text: str) -> int:
        self._backlog.add(self._stream, text)
        return len(text)

    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())


class _LogHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        _write(sys.stderr, f"{self.format(record)}\n")


def _write(stream: TextIO | None, text: str) -> None:
    if stream:  # Under pythonw there is none.
        with suppress(OSError):  # A closed terminal or a full disk must not stop the proxy.
            stream.write(text)
            stream.flush()


def redact(text: str, secrets: Iterable[str]) -> str:
    """Remove API keys from text that is about to be shown. A backend may quote one in an error."""
    for secret in secrets:
        if len(secret) >= 16:
            text = text.replace(secret, "[key]")
        elif len(secret) >= 6 and secret in text:  # Shorter ones are stand-ins such as "x", and are ordinary words.
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "[key]", text)
    if "dcp-" in text:  # Our own token.
        text = re.sub(r"dcp-[0-9a-f]{40}", "[key]", text)
    return re.sub(r"(?<![A-Za-z0-9])sk-[A-Za-z0-9_-]{20,}", "[key]", text) if "sk-" in text else text
