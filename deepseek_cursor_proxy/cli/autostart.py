"""`autostart on`, `autostart off` and `autostart`: start the proxy at login.

A login has another PATH, other variables and another current folder than the user's terminal. So `on` writes a small
start script that holds the launch, and the system's entry only runs that script.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import SettingsError, SetupError, command, program
from ..server.tunnels.supervisor import PROGRAMS, explain_missing
from ..settings.schema import Settings, declaration_of
from ..system import processes, services
from ..system.files import write_private
from ..system.invocation import IMPORT_ROOT, PROGRAM_VARIABLE
from ..system.terminal import say
from . import running
from .arguments import parse
from .launch import Launch, checked, default_log, own_folder
from .running import AUTOSTART_SCRIPT, Running

_SCRIPT = """\
# Starts deepseek-cursor-proxy at login. `autostart on` writes this file, and `autostart off` removes it.
import os
import runpy
import sys

os.chdir(os.path.dirname(os.path.abspath(__file__)))
if sys.platform == "win32":  # `autostart` finds this process by a file that it keeps open.
    if os.path.exists("autostart.pid"):
        os.remove("autostart.pid")  # This fails if the script is already running.
    pid_file = open("autostart.pid", "x")
    print(os.getpid(), file=pid_file, flush=True)

{variables}
sys.path.insert(0, {import_root!r})
sys.argv[1:] = {arguments!r}
try:
    runpy.run_module("deepseek_cursor_proxy", run_name="__main__")
except (ImportError, OSError) as error:
    with open("proxy.log", "a", encoding="utf-8") as log:
        print("error: Cannot load the proxy from", sys.path[0], "-", error, file=log)
    sys.exit(0 if sys.platform == "darwin" else 2)  # With this status, the system does not try again.
"""
_GUARDED_FOLDERS = ("Desktop", "Documents", "Downloads")


class Autostart:
    """The script and the system's entry that runs it."""

    def __init__(self) -> None:
        self._script = own_folder() / AUTOSTART_SCRIPT
        self._service = services.for_this_system(own_folder() / "autostart.pid", default_log())
        # On Windows, pythonw is the Python that opens no window.
        pythonw = processes.program_at(os.path.join(os.path.dirname(sys.executable), "pythonw.exe"))
        self._command = [pythonw or sys.executable, str(self._script)]

    def run(self, action: str, flags: Mapping[str, str]) -> int:
        if action == "on":
            self._switch_on(flags)
        elif action == "off":
            was_on = self._service.is_on()
            self.turn_off()
            say(f"Autostart is off. Removed {self._service.location}" if was_on else "Autostart was already off.")
        elif not self._service.is_on():
            say(f"Autostart is off. {command('autostart on')} starts the proxy whenever you log in.")
        elif self._service.is_running():
            say("Autostart is on, and its proxy is running.", *self._places())
        else:
            say("Autostart is on, but its proxy is not running.", *self._places())
            say(f"{command('start')} starts it, and {command('logs')} may say why it ended.")
        return 0

    def is_on(self) -> bool:
        return self._service.is_on()

    def saved(self) -> Launch | None:
        """The launch in the script, if autostart is on."""
        with suppress(OSError, ValueError, SyntaxError, SettingsError):
            script = self._script.read_text(encoding="utf-8")
            pairs = re.findall(r"(?m)^os\.environ\[(.*?)\] = (.*)", script)
            variables = {ast.literal_eval(name): ast.literal_eval(value) for name, value in pairs}
            arguments = ast.literal_eval("".join(re.findall(r"(?m)^sys\.argv\[1:\] = (.*)", script)))
            if self._service.is_on():
                return Launch(parse(arguments).flags, variables, folder=str(own_folder()))
        return None

    def runs(self, run: Running) -> bool:
        return run.is_automatic and self._service.is_running()

    def would_give(self, saved: Launch, flags: Mapping[str, str]) -> bool:
        """Whether these flags and this terminal's variables ask for nothing but what a login gives."""
        try:
            at_login = saved.settings({})
        except SettingsError:
            if not flags:  # Without autostart's flags, the proxy might start on a config file that guards nothing.
                raise
            return False
        wanted = saved.renewed(flags).settings(os.environ)
        return wanted == at_login and wanted.config_path == at_login.config_path

    def check(self, launch: Launch, wanted: Settings) -> None:
        """A proxy that silently lost its access_token at login would be open to more callers than the user thinks."""
        at_login = launch._replace(folder=str(own_folder())).settings({}).by_key()
        if lost := [key for key, value in wanted.by_key().items() if value != at_login.get(key)]:
            raise SettingsError(
                f"autostart saves no secrets and does not read ./.env, so the proxy would start without your"
                f" {', '.join(lost)}. Put that into the config file, and run {command('autostart on')} again."
            )

    def turn_on(self, launch: Launch) -> None:
        """Write the script and the entry. This starts and stops nothing."""
        folders = [*processes.path_folders(), *processes.path_folders(launch.variables)]
        variables = {**launch.variables, "PATH": os.pathsep.join(dict.fromkeys(folders)), PROGRAM_VARIABLE: program()}
        script = _SCRIPT.format(
            variables="\n".join(f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()),
            import_root=str(IMPORT_ROOT),
            arguments=launch._replace(log_file="").arguments(),
        )
        with _os_errors_explained():
            self._keep_own_entry()
            self._service.turn_on(self._command)
            write_private(self._script, script.encode(), "wb")

    def start(self, old: Running | None) -> Running:
        """Run the script as a login would, in place of the old proxy."""
        with _os_errors_explained():
            return running.started_by(lambda: self._service.start(self._command), old, default_log())

    def turn_off(self) -> None:
        with _os_errors_explained():
            self._keep_own_entry()
            self._service.turn_off()
            self._script.unlink(missing_ok=True)

    def caveats(self, launch: Launch, settings: Settings) -> Iterator[str]:
        """What may keep the proxy from working at login."""
        for name in launch.withheld:
            if not declaration_of(name):
                yield f"{name} holds a secret, so it was not saved. Set it in the environment of your login."
        if settings.tunnel in PROGRAMS and not processes.find_program(settings.tunnel):
            yield f"{explain_missing(settings.tunnel)} Then run {command('restart')}."
        guarded = [Path.home() / name for name in _GUARDED_FOLDERS] if sys.platform == "darwin" else []
        for path in (IMPORT_ROOT, Path(sys.executable), settings.config_path, settings.reasoning_content_path):
            if any(map(path.is_relative_to, guarded)):
                yield f"macOS may not let a program that starts at login read {path}. If so, move it elsewhere."

    def _switch_on(self, flags: Mapping[str, str]) -> None:
        settings = checked(Launch(flags).settings(os.environ, is_quiet=False))
        launch = Launch(flags).frozen(settings, os.environ)
        self.check(launch, settings)
        self.turn_on(launch)
        say("Autostart is on: the proxy starts whenever you log in.", *self._places(), *self.caveats(launch, settings))
        old = running.find(flags)
        if old and not self.runs(old) and (old.launch.withheld or old.launch.settings(os.environ) != settings):
            say(
                f"The proxy on {old.address} goes on with its own settings."
                f" To use autostart's now, run {command('stop')} and {command('start')}."
            )
            return
        run = self.start(old)
        say(f"It is running now, on {run.address}. {command('status')} shows what to enter in Cursor.")

    def _places(self) -> list[str]:
        return [f"  Entry:   {self._service.location}", f"  Script:  {self._script}", f"  Log:     {default_log()}"]

    def _keep_own_entry(self) -> None:
        """An entry that the user wrote has the same name, and may hold settings that exist nowhere else."""
        file = self._service.file
        if file and file.exists() and AUTOSTART_SCRIPT.encode() not in (content := file.read_bytes()):
            copy = own_folder() / f"{file.name}.old"
            write_private(copy, content, "wb")
            say(f"Your own {file.name} is kept as {copy}")


@contextmanager
def _os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"autostart cannot go on: {error}.") from None
