"""Lets a command find the proxy that is running, and its settings, without the flags that it was started with.

Each proxy keeps a small private file while it runs. A file counts only if its address answers with the same run id.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import environ
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import NAME, CheckFailed, SettingsError, UpstreamError, command, counted
from ..server.listener import Server
from ..settings import sources
from ..settings.schema import DECLARATIONS, declaration_of
from ..system.cancellation import wait_until
from ..system.connections import ask_locally, fetch
from ..system.files import beside, replace_private
from ..system.jsontext import JsonObject, parse_object
from ..system.network import local_address
from ..system.terminal import LogFile, say
from .launch import Launch, default_log, own_folder

AUTOSTART_SCRIPT = "autostart.py"
_START_SECONDS = 60  # A large store may have to be migrated first.
_STOP_SECONDS = 40  # Longer than the time that the proxy gives to running answers and to its tunnel.


class Running(NamedTuple):
    """A proxy on this machine."""

    file: Path
    address: str
    run_id: str
    stop_secret: str
    backend: str
    config: str
    store: str
    launch: Launch
    is_automatic: bool  # Autostart's script runs it.

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.stop_secret}"}

    def state(self) -> JsonObject:
        """What its status page shows."""
        return ask_locally(self.address, "/status.json", 10, self._headers)

    def is_alive(self) -> bool:
        health = ask_locally(self.address, "/healthz")
        return health.get("service") == NAME and health.get("run_id") == self.run_id

    def stop(self) -> None:
        """Ask it to stop as on Ctrl-C, and wait until it has. No process is ever signalled."""
        if not self.is_alive():
            return
        if count := len(self.state().get("running", ())):
            say(f"Waiting for {counted(count, 'running answer')}.")
        stamp = _stamp(self.file)
        with suppress(UpstreamError):
            fetch(f"http://{self.address}/stop", self._headers, {}, timeout=10)
        if not wait_until(lambda: not stamp or _stamp(self.file) != stamp, _STOP_SECONDS):
            raise CheckFailed(f"The proxy on {self.address} has not stopped yet. {command('logs')} may say why.")


@contextmanager
def findable(server: Server, launch: Launch) -> Iterator[None]:
    """Inside the block, commands find this proxy. Where the home folder is read-only, its file is beside the store."""
    settings = server.service.settings
    facts = {
        "address": server.address,
        "run_id": server.run_id,
        "stop_secret": server.stop_secret,
        "backend": settings.backend,
        "config": str(settings.config_path),
        "store": str(settings.reasoning_content_path),
        "launch": launch._asdict(),
        "is_automatic": Path(sys.argv[0]).name == AUTOSTART_SCRIPT,
    }
    try:
        file = own_folder() / "running" / f"{server.port}.json"
        replace_private(file, json.dumps(facts).encode())
    except (OSError, RuntimeError):  # The second is for a user without a home folder.
        file = beside(settings.reasoning_content_path, "running")
        with suppress(OSError):
            replace_private(file, json.dumps(facts).encode())
    stamp = _stamp(file)
    try:
        yield
    finally:
        # The next proxy may have taken the port, and so the file's name, while this one finished its answers.
        if _stamp(file) == stamp:
            with suppress(OSError):
                file.unlink()


def note_failure(error: Exception) -> None:
    """Leave the reason why this proxy has ended for the command that is waiting for its start."""
    with suppress(OSError, RuntimeError):
        replace_private(_failure_file(), str(error).encode(errors="backslashreplace"))


def started_by(start: Callable[[], object], old: Running | None, log_file: Path) -> Running:
    """The proxy that this function starts in place of the old one, once it answers."""
    LogFile(log_file).write("")  # A proxy that cannot write its log ends without a word, so try that first.
    if old:
        old.stop()
    known = {file: _stamp(file) for file in _own_files()}

    def newcomers() -> list[Running]:
        return _alive(file for file in _own_files() if _stamp(file) != known.get(file))

    failure = _failure_file()
    failure.unlink(missing_ok=True)
    start()
    wait_until(lambda: newcomers() or failure.exists(), _START_SECONDS)
    if found := newcomers():
        return found[0]
    if not failure.exists():
        raise CheckFailed(f"The proxy has not started yet. {command('logs')} may say why.")
    raise CheckFailed(f"The proxy could not start. {failure.read_text(encoding='utf-8')}")


def find(flags: Mapping[str, str]) -> Running | None:
    """The proxy that the flags name, or else the only one, or else the one on the port in the settings."""
    files, usual_address = _own_files(), ""
    with suppress(SettingsError):  # A slip in the config file must not hide a proxy that runs.
        settings = Launch(flags).settings(environ)
        usual_address = local_address(settings.host, settings.port)
        files.append(beside(settings.reasoning_content_path, "running"))
    fitting = [run for run in _alive(files) if _fits(run, flags)]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    for run in fitting:
        if run.address == usual_address:
            return run
    raise CheckFailed(
        f"Several proxies are running, on {', '.join(run.address for run in fitting)}. Name one with --port."
    )


def launch_of(run: Running | None, flags: Mapping[str, str]) -> Launch:
    """That of the running proxy, if there is one, under these flags."""
    return run.launch.with_flags(flags) if run else Launch(flags)


def _fits(run: Running, flags: Mapping[str, str]) -> bool:
    port, backend = (flags.get(name, "").strip().lower() for name in ("port", "backend"))
    names_a_config = sources.named_config(flags, environ)
    return (
        port in ("", "0", run.address.rpartition(":")[2])
        and backend in ("", run.backend)
        and (not names_a_config or sources.config_path(flags, environ).resolve() == Path(run.config).resolve())
    )


def _failure_file() -> Path:
    return own_folder() / "last-failure.txt"


def _own_files() -> list[Path]:
    with suppress(OSError, RuntimeError):
        return sorted(own_folder().glob("running/*.json"))
    return []


def _alive(files: Iterable[Path]) -> list[Running]:
    """A proxy that was killed has left its file behind."""
    return [run for run in map(_read, files) if run and run.is_alive()]


def _stamp(file: Path) -> tuple[int, int] | None:
    """It changes when the file is replaced or removed. On Windows, reading the file would prevent both."""
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _read(file: Path) -> Running | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = parse_object(file.read_text(encoding="utf-8"))
        texts = [str(saved[name]) for name in ("address", "run_id", "stop_secret", "backend", "config", "store")]
        launch = Launch(**saved["launch"]) if "launch" in saved else _launch_of_release_1(saved)
        return Running._make((file, *texts, launch, saved.get("is_automatic", True)))
    return None


def _launch_of_release_1(saved: dict[str, Any]) -> Launch:
    """An upgrade leaves that proxy running, until `restart` replaces it. Its file lists its settings one by one."""
    flags, variables, withheld = {}, {}, {}
    for key, text, where in saved["overrides"]:
        if not text:
            withheld[key] = where
        elif key in DECLARATIONS:
            flags[key] = text
        elif declaration_of(key):  # An added provider's settings have no flags.
            variables[where] = text
    if Path(saved["config"]) != own_folder() / "config.yaml":
        flags["config"] = saved["config"]
    return Launch(flags, variables, withheld, log_file=str(default_log()))
