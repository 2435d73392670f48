"""Remembers the host that each held API key is for, and the name of each provider that was ever added.

The settings alone cannot say so: an address changes by an edit, a flag or a variable, and the key stays where it was.
The record is a file beside the store, to which lines are only added. It holds hashes of the keys.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import SetupError
from ..models.routes import Route
from ..system.files import beside, write_private
from ..system.jsontext import utf8
from .schema import Settings


class Hosts:
    """The record as it is now. Each line is `key HASH HOST`, `added NAME CONFIG` or `forgotten NAME CONFIG`."""

    def __init__(self, settings: Settings) -> None:
        self.added: set[str] = set()
        self._config = _config_hash(settings)  # Several config files may share a store, each with its own providers.
        self._hosts: dict[str, list[str]] = {}
        with suppress(OSError):
            for line in _file(settings).read_text(encoding="ascii", errors="replace").splitlines():
                match line.split():
                    case ["key", digest, host]:
                        self._hosts.setdefault(digest, []).append(host)
                    case ["added", name, self._config]:
                        self.added.add(name)
                    case ["forgotten", name, self._config]:
                        self.added.discard(name)

    def strayed_keys(self, route: Route) -> dict[str, str]:
        """The route's settings that hold a key of another host, each with that host."""
        known = ((setting, self._hosts.get(digest)) for setting, digest in _keys(route))
        return {setting: hosts[-1] for setting, hosts in known if hosts and route.host not in hosts}

    def news_of(self, route: Route) -> Iterator[str]:
        if route.name and route.name not in self.added:
            yield f"added {route.name} {self._config}"
        if not route.key_problem():
            yield from (f"key {digest} {route.host}" for _, digest in _keys(route) if digest not in self._hosts)


def note(settings: Settings, routes: Iterable[Route]) -> None:
    """Record routes that are in use, or whose address is about to change. A key that has a host keeps it."""
    hosts = Hosts(settings)
    _add(settings, [line for route in routes for line in hosts.news_of(route)])


def entrust(settings: Settings, route: Route, setting: str = "api_key") -> None:
    """The user has just entered this setting for this route, which is the one way in which a key gains a host."""
    if not route._replace(strayed_keys={}).key_problem():  # A key that says whose it is waits for its own address.
        _add(settings, [f"key {digest} {route.host}" for name, digest in _keys(route) if name == setting])


def forget_removed(settings: Settings, name: str) -> bool:
    """Let names with the prefix of a removed provider go to the main one again. False means that it is no such one."""
    is_removed = name in Hosts(settings).added and name not in settings.added
    _add(settings, [f"forgotten {name} {_config_hash(settings)}"] if is_removed else [])
    return is_removed


def revision(settings: Settings) -> int:
    """It changes with each entry. A key that is entered again for a new host leaves the config file as it was."""
    with suppress(OSError):
        return _file(settings).stat().st_size
    return 0


def _config_hash(settings: Settings) -> str:
    return hashlib.sha256(utf8(str(settings.config_path))).hexdigest()[:16]


def _keys(route: Route) -> Iterator[tuple[str, str]]:
    """The setting and the hash of each API key that the route holds."""
    keys = [("extra_headers", api_key) for api_key in route.header_keys]
    if route.held_key and route.held_key not in route.header_keys:
        keys.append(("api_key", route.held_key))
    return ((setting, hashlib.sha256(b"host:" + utf8(api_key)).hexdigest()) for setting, api_key in keys)


def _add(settings: Settings, lines: list[str]) -> None:
    try:
        if lines:  # The first line break ends a line that a full disk has cut.
            write_private(_file(settings), "\n".join(("", *lines, "")).encode(), "ab")
    except OSError as error:
        raise SetupError(f"Cannot note in {_file(settings)} which host each key is for: {error.strerror}.") from None


def _file(settings: Settings) -> Path:
    return beside(settings.reasoning_content_path, "hosts")
