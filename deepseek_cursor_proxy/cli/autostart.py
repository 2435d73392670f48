"""`autostart on`, `autostart off` and `autostart`: start the proxy at login.

A login has another PATH, other variables and another current folder than the user's terminal. So `on` writes a small
start script that holds what the proxy needs, and the system's entry only runs that script.
"""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import SettingsError, SetupError
from ..server.tunnels.supervisor import PROGRAMS, explain_missing
from ..settings import sources, values
from ..settings.schema import DECLARATIONS, MISSPELLINGS, Settings
from ..system import processes, services
from ..system.cancellation import wait_until
from ..system.files import write_private
from ..system.terminal import say
from .running import log_file, own_folder

_SCRIPT_NAME = "autostart.py"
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

# Variables that are no settings, but that the proxy or its helpers read.
_OTHER_VARIABLES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "NODE_USE_ENV_PROXY"),
    *("XDG_CONFIG_HOME", "NGROK_AUTHTOKEN", "CURSORPIPE_EXPOSE_THINKING", "CURSOR_BACKEND_URL"),
)
_PATH_VARIABLES = (*sources.CONFIG_VARIABLES, "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
_GUARDED_FOLDERS = ("Desktop", "Documents", "Downloads")


class Autostart:
    """The three actions. Tests pass in another system's `service`, and a shorter wait for the first start."""

    def __init__(self, service: services.LoginService | None = None, start_wait: float = 15) -> None:
        self._folder = own_folder()
        self._script = self._folder / _SCRIPT_NAME
        self._log = log_file()
        self._service = service or services.for_this_system(self._folder / "autostart.pid", self._log)
        self._start_wait = start_wait

    def run(self, action: str | None, flags: Mapping[str, str]) -> int:
        try:
            if action == "on":
                self._turn_on(flags)
            elif action == "off":
                self._turn_off()
            else:
                self._show()
        except OSError as error:
            raise SetupError(f"autostart cannot go on: {error}.") from None
        return 0

    def is_on(self) -> bool:
        return self._service.is_on()

    def _turn_on(self, flags: Mapping[str, str]) -> None:
        settings = sources.load(flags, os.environ)
        variables, secret_variables = _variables(os.environ)
        flags = _lasting_flags(flags, settings)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._check_settings_at_login(settings, flags, variables)
        script = _SCRIPT.format(
            variables="\n".join(f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()),
            import_root=str(processes.IMPORT_ROOT),
            arguments=_arguments(flags),
        )
        write_private(self._script, script.encode(), "wb")
        self._keep_own_entry()
        old_log = self._read_log()
        self._service.turn_on([_python(), str(self._script)])
        say("Autostart is on: the proxy starts now, and whenever you log in.", *self._places())
        for name in secret_variables:
            say(f"{name} holds a secret, so it was not saved. docs/running-all-day.md says how to set it at login.")
        if settings.tunnel in PROGRAMS and not processes.find_program(settings.tunnel):
            say(f"{explain_missing(settings.tunnel)} Then run `autostart on` again.")
        for path in (
            processes.IMPORT_ROOT,
            Path(sys.executable),
            settings.config_path,
            settings.reasoning_content_path,
        ):
            if sys.platform == "darwin" and any(path.is_relative_to(Path.home() / name) for name in _GUARDED_FOLDERS):
                say(f"macOS may not let a program that starts at login read {path}. If so, move it out of that folder.")
        self._report_start(old_log)

    def _turn_off(self) -> None:
        was_on = self._service.is_on()
        self._keep_own_entry()
        self._service.turn_off()
        self._script.unlink(missing_ok=True)
        say(f"Autostart is off. Removed {self._service.location}" if was_on else "Autostart was already off.")

    def _show(self) -> None:
        if not self._service.is_on():
            say("Autostart is off. `autostart on` starts the proxy whenever you log in.")
        elif self._service.is_running():
            say("Autostart is on, and its proxy is running.", *self._places())
        else:
            say("Autostart is on, but its proxy is not running.", *self._places())
            say("The log may say why. If you have moved the proxy or Python, run `autostart on` again.")

    def _places(self) -> list[str]:
        return [f"  Entry:   {self._service.location}", f"  Script:  {self._script}", f"  Log:     {self._log}"]

    def _check_settings_at_login(self, now: Settings, flags: Mapping[str, str], variables: Mapping[str, str]) -> None:
        """A proxy that silently lost its access_token at login would be open to more callers than the user thinks."""
        current_folder = os.getcwd()
        os.chdir(self._folder)  # As the script does. That decides which .env is read.
        try:
            at_login = sources.load(flags, variables)
        finally:
            os.chdir(current_folder)
        if lost := [key for key, value in now.by_key().items() if value != at_login.by_key().get(key)]:
            raise SettingsError(
                f"autostart saves no secrets and does not read ./.env, so the proxy would start without your"
                f" {', '.join(lost)}. Put that into the config file, and run `autostart on` again."
            )

    def _keep_own_entry(self) -> None:
        """An entry that the user wrote has the same name, and may hold settings that exist nowhere else."""
        file = self._service.file
        if file and file.exists() and _SCRIPT_NAME.encode() not in (content := file.read_bytes()):
            copy = self._folder / f"{file.name}.old"
            write_private(copy, content, "wb")
            say(f"Your own {file.name} is kept as {copy}")

    def _report_start(self, old_log: str) -> None:
        def result() -> re.Match[str] | None:
            return re.search(r"(?m)listening on (http://[^/\s]+)|^error: (.*)", self._read_log().removeprefix(old_log))

        wait_until(result, self._start_wait)
        found = result()
        if not found:
            say("The proxy has not started yet. Run `autostart` in a moment to check.")
        elif found[1]:
            say(f"  Status:  {found[1]}/status (it shows the Base URL for Cursor)")
        else:
            say(f"The proxy could not start now. {found[2]} Then run `autostart on` again.")

    def _read_log(self) -> str:
        with suppress(FileNotFoundError):
            return self._log.read_text(encoding="utf-8", errors="replace")
        return ""


def _variables(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables to save, and the names of those that are left out because they hold a secret."""
    names = {*_OTHER_VARIABLES, *_PATH_VARIABLES, "SSL_CERT_DIR", "CURSOR_SDK_BRIDGE_BIN"}
    for name in (*DECLARATIONS, *sources.KNOWN_PROVIDERS_KEYS):
        if not sources.checked_declaration(name, "").is_secret:
            names.update(sources.variable_names(name, False), sources.variable_names(name, True))
    saved, secret = {"PATH": os.pathsep.join(processes.path_folders())}, []
    for name, value in environment.items():
        if name.upper() not in names or not value:
            continue
        if name == "NGROK_AUTHTOKEN" or (name.upper().endswith("_PROXY") and "@" in value):
            secret.append(name)
        elif name in _PATH_VARIABLES or (name == "CURSOR_SDK_BRIDGE_BIN" and os.path.dirname(value)):
            saved[name] = os.path.abspath(os.path.expanduser(value))
        else:
            saved[name] = value
    return saved, secret


def _lasting_flags(flags: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Without secrets, and with paths that do not depend on the current folder."""
    lasting = {}
    for name, text in flags.items():
        if text and (name == "config" or isinstance(getattr(settings, name, None), Path)):
            lasting[name] = str(values.path(text).absolute())
        elif name not in DECLARATIONS or not DECLARATIONS[name].is_secret:
            lasting[name] = text
    return lasting


def start_in_background(flags: Mapping[str, str], settings: Settings) -> "subprocess.Popen[bytes]":
    """Start the proxy as a login would, but only this once."""
    code = f"import sys; sys.path.insert(0, {str(processes.IMPORT_ROOT)!r}); import deepseek_cursor_proxy.__main__"
    own_folder().mkdir(mode=0o700, exist_ok=True)
    return processes.start_detached(
        [sys.executable, "-c", code, *_arguments(_lasting_flags(flags, settings))], own_folder()
    )


def _arguments(flags: Mapping[str, str]) -> list[str]:
    return [*(_argument(name, text) for name, text in flags.items()), f"--log-file={log_file()}"]


def _argument(name: str, text: str) -> str:
    declaration = DECLARATIONS.get(MISSPELLINGS.get(name, name))
    if declaration and isinstance(declaration.default, bool) and text != "cursor":
        return sources.flag_of(name if values.boolean(text) else f"no_{name}")
    return f"{sources.flag_of(name)}={text}"


def _python() -> str:
    """On Windows, pythonw is the Python that opens no window."""
    return processes.program_at(os.path.join(os.path.dirname(sys.executable), "pythonw.exe")) or sys.executable
