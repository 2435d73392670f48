"""Runs the proxy until it is told to stop."""

import re
import signal
import sys
from contextlib import suppress
from queue import Empty, SimpleQueue

from .. import __version__
from ..app import Proxy
from ..limits import Limits
from ..settings.schema import Settings
from ..system.terminal import in_background, say
from ..web.server import Service


def serve(settings: Settings) -> int:
    limits = Limits()
    _allow_descriptors(limits.connections)
    signals = _catch_signals()
    with in_background():
        proxy = Proxy(settings, limits)
        try:
            say(*instructions(proxy.service, proxy.server.address))
            proxy.service.backend.look_around()
            if settings.tunnel != "none":
                proxy.open_tunnel(_announce)
            _wait_for(signals)
        finally:
            proxy.close(is_impatient=lambda: not signals.empty())
    return 0


def _wait_for(signals: SimpleQueue[int]) -> int:
    while True:
        with suppress(Empty):
            return signals.get(timeout=0.2)  # Windows delivers Ctrl-C only between two waits.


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
        if 0 <= soft < 4 * connections:
            with suppress(ValueError, OSError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE,
                    (4 * connections if hard < 0 else min(4 * connections, hard), hard),
                )


def instructions(service: Service, address: str) -> list[str]:
    """What start-up prints: where the proxy is, and what to put into Cursor."""
    local, settings, description = f"http://{address}", service.settings, service.backend.describe()
    lines = [
        f"deepseek-cursor-proxy {__version__} is listening on {local}",
        f"  Status:    {local}/status",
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
    description = service.backend.describe()
    return [
        f"  Models:    {', '.join(description.models)} ({description.model_hint})",
        f"  API key:   {service.gate.key_to_enter(description.provider, is_shown=True)}",
    ]


def _announce(url: str, has_changed: bool) -> None:
    if has_changed:
        say(f"The public URL has changed. Put the new Base URL into Cursor: {url}/v1")
    else:
        say(f"  Base URL:  {url}/v1 (put this into Cursor: Settings > Models > Override OpenAI Base URL)")
