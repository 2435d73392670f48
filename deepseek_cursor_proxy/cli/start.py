"""`start` and `restart`: run the proxy in the background, as autostart's service where that is on."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from ..errors import SetupError, command, config_command
from ..settings.schema import declaration_of
from ..system import processes
from ..system.cancellation import wait_until
from ..system.invocation import IMPORT_ROOT, PROGRAM_VARIABLE
from ..system.jsontext import member
from ..system.terminal import has_screen, say
from . import control, running
from .arguments import spelled
from .autostart import Autostart
from .launch import Launch, checked, own_folder
from .running import Running

_TUNNEL_SECONDS = 5  # Most tunnels are open by then, so that the Base URL can be shown.


def start(flags: Mapping[str, str], log_file: str) -> int:
    if run := running.find(flags):
        say(f"The proxy was already running, so nothing was changed. {command('restart')} starts it anew.")
    else:
        run = _start_in_place_of(None, flags, log_file)
    control.show(run, with_secrets=has_screen())
    return 0


def restart(flags: Mapping[str, str], log_file: str) -> int:
    run = running.find(flags)
    if not run and (other := running.find({})):
        raise SetupError(
            f"--port, --config and --backend say which proxy to restart, and the one on {other.address} has other"
            f" values. To move it, run {config_command('port', 'PORT')} and {command('restart')}."
            f" {command('start')} with your flags runs a second one."
        )
    control.show(_start_in_place_of(run, flags, log_file), with_secrets=has_screen())
    return 0


def _start_in_place_of(old: Running | None, flags: Mapping[str, str], log_file: str) -> Running:
    """All that can be checked is checked while the old proxy still runs."""
    autostart = Autostart()
    saved = autostart.saved() if not old or autostart.runs(old) else None
    if saved and not log_file and autostart.would_give(saved, flags):
        checked(saved.settings({}))
        autostart.turn_on(saved)  # The proxy or Python may have moved since the script was written.
        run = autostart.start(old)
    else:
        launch = (old.launch if old else Launch()).renewed(flags)
        launch = launch._replace(log_file=log_file or launch.log_file)
        checked(launch.settings(os.environ, is_quiet=False))
        run = in_background(launch, old)
        if saved:
            say("These settings are not autostart's, so they last only until this proxy stops.")
    if old:
        _say_what_is_kept(old.launch, run.launch)
    say(f"The proxy runs in the background until {command('stop')}, and {command('logs')} shows its log.")
    wait_until(lambda: member(run.state(), "tunnel").get("state") != "starting", _TUNNEL_SECONDS)
    return run


def in_background(launch: Launch, old: Running | None) -> Running:
    """Start a proxy that outlives this terminal, in place of the old one. It inherits our secret variables."""
    # The empty entry of sys.path is the current folder, from which nothing may be imported.
    path = f"[{str(IMPORT_ROOT)!r}, *filter(None, sys.path)]"
    code = f"import sys; sys.path[:] = {path}; import deepseek_cursor_proxy.__main__"
    folder = Path(launch.folder) if launch.folder else own_folder()
    with ExitStack() as undo:

        def begin() -> None:
            command_line = [sys.executable, "-c", code, *launch.arguments()]
            process = processes.start_detached(command_line, folder, {**os.environ, **launch.variables})
            undo.callback(process.wait)
            undo.callback(process.terminate)

        try:
            own_folder().mkdir(mode=0o700, exist_ok=True)
            run = running.started_by(begin, old, launch.log_path)
        except OSError as error:
            raise SetupError(f"Cannot start the proxy in the background: {error}. Run {command()} itself.") from None
        undo.pop_all()
    return run


def _say_what_is_kept(old: Launch, new: Launch) -> None:
    variables = [name for name in new.variables if name not in ("PATH", PROGRAM_VARIABLE) and name not in os.environ]
    if kept := [*spelled(new.flags), *variables]:
        say(f"It has these flags and variables: {' '.join(kept)}")
    for key, where in old.withheld.items():
        if key not in new.withheld and declaration_of(key):
            say(f"Its {key} now comes from the config file, and no longer from {where}.")
