"""`logs`: the end of the log of a proxy that runs in the background."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import SetupError, command
from ..system.files import beside
from ..system.terminal import printable, redact
from . import running
from .launch import default_log

_SHOWN_LINES = 100
_POLL_SECONDS = 0.2


def logs(flags: Mapping[str, str], follow: bool) -> int:
    run = running.find(flags)
    if run and not run.launch.log_file:
        raise SetupError(
            f"The proxy on {run.address} writes its log where it was started, and to no file of its own."
            f" {command('restart')} runs it in the background, with such a file."
        )
    path = Path(run.launch.log_file) if run else default_log()
    if not (path.exists() or follow):
        raise SetupError(f"There is no log yet. {command('start')} runs the proxy with one, in {path}.")
    print(f"The log is {path}", file=sys.stderr)
    try:
        batches = new_lines(path)
        _show(next(batches)[-_SHOWN_LINES:])
        while follow:
            time.sleep(_POLL_SECONDS)
            _show(next(batches))
    except BrokenPipeError:  # A reader such as `head` has seen enough. Python must not flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    return 0


def new_lines(path: Path) -> Iterator[list[bytes]]:
    """The whole lines that have come since the last look, also across the start of a new file.

    No file stays open in between, because on Windows the proxy could then not rename it.
    """
    position, pending = 0, b""
    while True:
        if path.exists() and path.stat().st_size < position:
            pending += _read_from(beside(path, "1"), position)
            position = 0
        content = _read_from(path, position)
        position += len(content)
        *lines, pending = (pending + content).split(b"\n")
        yield lines


def _read_from(path: Path, position: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position)
        return file.read()
    return b""


def _show(lines: list[bytes]) -> None:
    for line in lines:
        print(printable(redact(line.decode(errors="replace"), ())), flush=True)
