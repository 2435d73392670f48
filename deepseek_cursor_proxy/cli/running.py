"""Lets a command find the proxy that is running, and its settings, without the flags that it was started with.

Each proxy keeps a small private file while it runs. A file counts only if its address answers with the same run id.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import environ
from pathlib import Path
from typing import NamedTuple

from .. import __version__
from ..errors import CheckFailed, SettingsError, UpstreamError
from ..server.listener import Server
from ..settings import sources
from ..settings.formats import Entry
from ..settings.schema import Settings, declaration_of
from ..system.cancellation import wait_until
from ..system.connections import ask_locally, fetch
from ..system.files import beside, replace_private
from ..system.jsontext import JsonObject, parse_object
from ..system.network import local_address

_STOP_SECONDS = 40  # Longer than the time that the proxy gives to running answers and to its tunnel.


class Running(NamedTuple):
    """A proxy on this machine. One of an earlier release keeps no file, so only its first two fields are known."""

    address: str
    run_id: str
    stop_secret: str = ""
    backend: str = ""
    config: str = ""
    store: str = ""
    overrides: tuple[Entry, ...] = ()  # Its flags and variables. A secret has no text.
    file: Path | None = None

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.stop_secret}"}

    def state(self) -> JsonObject:
        """What its status page shows."""
        return ask_locally(self.address, "/status.json", 10, self._headers)

    def is_alive(self) -> bool:
        return _run_id_at(self.address) == self.run_id

    def would_reload(self, settings: Settings) -> bool:
        """Whether a config file with these settings applies to it at all."""
        return bool(self.state().get("reloads_config")) and settings.backend == self.backend

    def stop(self) -> None:
        """Ask it to stop as on Ctrl-C, and wait until it has. No process is ever signalled."""
        if not self.file:
            raise CheckFailed(
                f"The proxy on {self.address} is of an earlier release or of another user, so it cannot be stopped from"
                " here. Press Ctrl-C in its terminal, or run `deepseek-cursor-proxy autostart off`."
            )
        with suppress(UpstreamError):
            fetch(f"http://{self.address}/stop", self._headers, {}, timeout=10)
        file = self.file
        if not wait_until(lambda: not (found := _read(file)) or found.run_id != self.run_id, _STOP_SECONDS):
            raise CheckFailed(f"The proxy on {self.address} has not stopped yet. Its log may say why.")


def own_folder() -> Path:
    return Path.home() / ".deepseek-cursor-proxy"


def log_file() -> Path:
    """Of a proxy that runs without a terminal."""
    return own_folder() / "proxy.log"


@contextmanager
def findable(server: Server) -> Iterator[None]:
    """Inside the block, commands find this proxy. Where the home folder is read-only, its file is beside the store."""
    settings = server.service.settings
    store, overrides = settings.reasoning_content_path, list(_overrides(settings))
    run = Running(
        server.address, server.run_id, server.stop_secret, settings.backend, str(settings.config_path), str(store)
    )
    content, written = json.dumps(run._asdict() | {"overrides": overrides}).encode(), None
    with suppress(OSError, RuntimeError):  # The second is for a user without a home folder.
        replace_private(file := own_folder() / "running" / f"{server.port}.json", content)
        written = file
    with suppress(OSError):
        if not written:
            replace_private(file := beside(store, "running"), content)
            written = file
    try:
        yield
    finally:
        # The next proxy may have taken the port, and so the file's name, while this one finished its answers.
        if written and (found := _read(written)) and found.run_id == server.run_id:
            with suppress(OSError):
                written.unlink()


def find(flags: Mapping[str, str]) -> Running | None:
    """The proxy that the flags name, or else the only one, or else the one on the port in the settings."""
    files, addresses = list[Path](), list[str]()
    with suppress(SettingsError):  # A slip in the config file must not hide a proxy that runs.
        settings = settings_of(flags, None, is_quiet=True)
        files.append(beside(settings.reasoning_content_path, "running"))
        addresses += [local_address(settings.host, settings.port)] if settings.port else []
    with suppress(OSError, RuntimeError):
        files += sorted(own_folder().glob("running/*.json"))
        addresses += re.findall(r"listening on http://(\S+)", log_file().read_text("utf-8", "replace"))[-1:]
    found = [run for run in map(_read, files) if run and run.is_alive()]
    if not (fitting := [run for run in found if _fits(run, flags)]):
        unknown = (address for address in addresses if address not in (run.address for run in found))
        older = (Running(address, _run_id_at(address)) for address in unknown)
        return next((run for run in older if run.run_id and _fits(run, flags)), None)
    chosen = fitting if len(fitting) == 1 else [run for run in fitting if run.address in addresses[:1]]
    if len(chosen) != 1:
        raise CheckFailed(
            f"Several proxies are running, on {', '.join(run.address for run in fitting)}. Name one with --port."
        )
    return chosen[0]


def settings_of(
    flags: Mapping[str, str], run: Running | None, text: str | None = None, is_quiet: bool = False
) -> Settings:
    """The settings of that proxy, under these flags. It creates no file. `text` stands for the config file's."""
    flags = with_config_of(flags, run)
    text = sources.read_text(sources.config_path(flags, environ)) if text is None else text
    return sources.load(flags, environ, text, run.overrides if run else (), is_quiet)


def with_config_of(flags: Mapping[str, str], run: Running | None) -> Mapping[str, str]:
    is_inherited = run and run.config and Path(run.config).exists() and not _names_a_config(flags)
    return {**flags, "config": run.config} if run and is_inherited else flags


def _names_a_config(flags: Mapping[str, str]) -> bool:
    return bool(flags.get("config") or any(map(environ.get, sources.CONFIG_VARIABLES)))


def version_problem(state: JsonObject) -> str:
    """An upgrade replaces the files, but not the process."""
    version = str(state.get("version") or "1.0.0")
    if version == __version__:
        return ""
    numbers = [[int(part) for part in re.findall(r"\d+", one)] for one in (version, __version__)]
    age = "older" if numbers[0] < numbers[1] else "newer"
    return f"The running proxy is release {version}, which is {age} than this one, {__version__}. Restart it."


def _overrides(settings: Settings) -> Iterator[Entry]:
    for key, entry in settings.origins.items():
        if sources.is_override(entry):
            value, declaration = settings.by_key().get(key), declaration_of(key)
            text = str(value) if isinstance(value, Path) else entry.text
            yield Entry(key, "" if declaration and declaration.is_secret else text, entry.where)


def _fits(run: Running, flags: Mapping[str, str]) -> bool:
    port, backend = (flags.get(name, "").strip().lower() for name in ("port", "backend"))
    config = sources.config_path(flags, environ).resolve() if run.config and _names_a_config(flags) else None
    return (
        port in ("", "0", run.address.rpartition(":")[2])
        and (not run.backend or backend in ("", run.backend))
        and (not config or config == Path(run.config).resolve())
    )


def _run_id_at(address: str) -> str:
    health = ask_locally(address, "/healthz")
    return str(health.get("run_id")) if health.get("service") == "deepseek-cursor-proxy" else ""


def _read(file: Path) -> Running | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = parse_object(file.read_text(encoding="utf-8"))
        texts = [str(saved[name]) for name in ("address", "run_id", "stop_secret", "backend", "config", "store")]
        return Running._make((*texts, tuple(Entry(*entry) for entry in saved["overrides"]), file))
    return None
