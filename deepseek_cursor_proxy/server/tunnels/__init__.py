"""Tunnels. Cursor's servers make the call and refuse private addresses, so the proxy needs a public URL.

A new kind of tunnel is one file here whose PROGRAM is a TunnelProgram, and its name in TUNNELS in settings/schema.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

MAX_PROBLEM_CHARS = 400


class Target(NamedTuple):
    """The proxy that a tunnel leads to."""

    address: str
    port: int
    store: Path


class Report(NamedTuple):
    """What the log of a tunnel program has said so far."""

    api: str = ""  # The `host:port` of its local API.
    url: str = ""
    is_connected: bool | None = None  # None until the log says one or the other.
    problem: str = ""
    needs_restart: bool = False  # Waiting is useless, but a new start may work.
    is_fatal: bool = False  # A new start is useless too, until the user has done something.
    link: str = ""  # Where the user must switch something on. The tunnel waits for as long as they take.
    is_used_up: bool | None = None  # Whether the month's allowance is spent. None until the log says.


class TunnelProgram(ABC):
    """The command line and the log of one tunnel program, and what else there is to ask it."""

    name: str
    how_to_install: str
    trade_off: str  # For `setup`: what speaks for it and against it.
    install_commands: Mapping[str, str]  # By `sys.platform`.

    @abstractmethod
    def arguments(self, target: Target, fixed_url: str | None, failed_starts: int) -> list[str]:
        """`failed_starts` counts the earlier starts that never led to a working URL."""

    @abstractmethod
    def read_line(self, line: str, report: Report) -> Report:
        """The report after one more line of the log."""

    def public_url(self, api: str, port: int) -> str:
        """Ask the local API that the log has named which working URL leads to `port`. "" means none, or not yet."""
        return ""

    def is_used_up(self, url: str) -> bool | None:
        """Ask the service whether this month's allowance is spent. None means that it has not said."""
        return None
