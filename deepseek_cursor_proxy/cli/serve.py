"""Runs the proxy until it is told to stop, and applies changes of the config file meanwhile."""

import gc
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from .. import __version__
from ..errors import NAME, SettingsError, SetupError, command
from ..server.app import Proxy
from ..server.service import Service
from ..settings import hosts, sources
from ..settings.schema import NEED_RESTART, Settings
from ..system.limits import Limits
from ..system.terminal import deferred_output, has_screen, say

log = logging.getLogger(__name__)


def serve(flags: Mapping[str, str], log_file: str) -> int:
    try:
        _serve(flags, log_file)
    except Exception as error:
        if log_file:  # Nobody reads our output, but `start` may be waiting.
            from .running import note_failure

            note_failure(error)
        raise
    finally:
        gc.enable()
    return 0


def _serve(flags: Mapping[str, str], log_file: str) -> None:
    load = partial(sources.load, flags, os.environ)
    settings, limits = load(None), Limits()
    watcher = ConfigWatcher(settings, load)
    _allow_descriptors(limits.connections)
    signals = _catch_signals()
    with deferred_output():
        proxy = Proxy(settings, limits)
        from .launch import Launch  # These are imported once we are listening, to start sooner.
        from .running import findable

        gc.freeze()  # What exists now lives as long as we do, so no collection need look at it again.
        gc.enable()
        launch = Launch(flags, log_file=log_file).frozen(settings, os.environ)
        with findable(proxy.server, launch):  # Its file goes last, so `stop` returns when all is over.
            try:
                say(*instructions(proxy.service, proxy.server.address))
                proxy.service.look_around()
                if settings.tunnel != "none":
                    proxy.open_tunnel(_announce)
                while not (proxy.server.is_asked_to_stop or _has_come(signals)):
                    watcher.check(proxy)
            finally:
                proxy.close(is_impatient=lambda: not signals.empty())


class ConfigWatcher:
    """Applies a saved change of the config file. A file that is wrong, empty or missing changes nothing."""

    def __init__(self, settings: Settings, load: Callable[[str | None], Settings]) -> None:
        """`load` gives the settings with this text for the config file's."""
        self._path = settings.config_path
        self._load = load
        self._seen = self._handled = self._content()
        self._hosts = hosts.revision(settings)

    def check(self, proxy: Proxy) -> None:
        """An editor may save in several writes, so a content counts once two checks in a row have seen it."""
        self._check_hosts(proxy)
        seen, self._seen = self._seen, self._content()
        if seen == self._seen and seen != self._handled:
            self._handled, was_wrong = seen, proxy.activity.settings_problem
            try:
                problem = self._apply(proxy, seen)
            except SetupError as error:
                problem = f"{error} The earlier settings still apply."
            proxy.activity.settings_problem = problem
            if problem:
                log.warning("%s", problem)
            elif was_wrong:
                log.info("The config file applies again.")

    def _check_hosts(self, proxy: Proxy) -> None:
        """Entering the same key again lets it go to a new host, and leaves the config file as it was."""
        revision = hosts.revision(proxy.service.settings)
        if revision != self._hosts:
            self._hosts = revision
            with suppress(SetupError):
                proxy.apply(proxy.service.settings)
                proxy.service.look_around()

    def _apply(self, proxy: Proxy, content: bytes | str) -> str:
        """Returns what still waits for a restart."""
        if isinstance(content, str):
            raise SettingsError(f"Cannot read {self._path}: {content}.")
        text = sources.decoded(content, self._path)
        if not text.removeprefix("\ufeff").strip():
            raise SettingsError(f"{self._path} is empty.")
        service, wanted = proxy.service, self._load(text)
        old, new = service.settings.by_key(), wanted.by_key()
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        waiting = [key for key in changed if key in NEED_RESTART]
        applying = [key for key in changed if key not in NEED_RESTART]
        if applying and "backend" not in waiting:  # The other settings depend on the backend.
            entered = _what_to_enter(service)
            proxy.apply(wanted._replace(**{key: old[key] for key in waiting}))
            log.info("The config file has changed, and these apply now: %s.", ", ".join(applying))
            say(*(line for line in _what_to_enter(proxy.service) if line not in entered))
            proxy.service.look_around()
        return f"The change of {', '.join(waiting)} needs a restart: run {command('restart')}." if waiting else ""

    def _content(self) -> bytes | str:
        """The file's bytes, or why there are none."""
        try:
            return self._path.read_bytes()
        except OSError as error:
            return error.strerror or "it is not there"


def _has_come(signals: SimpleQueue[int]) -> bool:
    with suppress(Empty):
        return bool(signals.get(timeout=0.2))  # Windows delivers Ctrl-C only between two waits.
    return False


def _catch_signals() -> SimpleQueue[int]:
    signals: SimpleQueue[int] = SimpleQueue()
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup ignores it.
            signal.signal(number, lambda received, frame: signals.put(received))
    return signals


def _allow_descriptors(connections: int) -> None:
    """macOS allows 256 by default, and each answer needs two."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 4 * connections if hard < 0 else min(4 * connections, hard)  # A negative limit is none.
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def instructions(service: Service, address: str) -> list[str]:
    """What start-up prints: where the proxy is, and what to put into Cursor."""
    local, settings, description = f"http://{address}", service.settings, service.describe()
    page = service.gate.page_link(address) if has_screen() else f"{command('status')} shows the page's link"
    lines = [
        f"{NAME} {__version__} is listening on {local}",
        f"  Status:    {page}",
        *_what_to_enter(service),
        *(f"  {label + ':':<10} {text}" for label, text in description.facts),
    ]
    if settings.daily_budget_usd:
        lines.append(f"  Budget:    ${settings.daily_budget_usd:g} a day")
    if settings.trace_dir:
        lines.append(f"  Traces:    {settings.trace_dir} (they hold your prompts)")
    if settings.tunnel != "none":
        lines.append(f"  Local URL: {local}/v1 (starting {settings.tunnel} for the Base URL that Cursor needs)")
    else:
        hint = " (no tunnel: Cursor itself needs a public URL)" if description.is_for_cursor else ""
        lines.append(f"  Base URL:  {local}/v1{hint}")
    is_public = settings.tunnel != "none" or not re.fullmatch(r"localhost|127\.[\d.]+|::1", settings.host)
    return [*lines, description.public_warning] if is_public and description.public_warning else lines


def _what_to_enter(service: Service) -> list[str]:
    description = service.describe()
    return [
        f"  Models:    {', '.join(description.models)} ({description.model_hint})",
        f"  API key:   {service.gate.key_to_enter(description.provider, is_shown=has_screen())}",
    ]


def _announce(url: str, has_changed: bool) -> None:
    if has_changed:
        say(f"The public URL has changed. Put the new Base URL into Cursor: {url}/v1")
    else:
        say(f"  Base URL:  {url}/v1 (put this into Cursor: Settings > Models > API Keys > Override OpenAI Base URL)")
