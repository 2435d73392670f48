"""Each system's way to run a command at login, as the user and without admin rights."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ..errors import NAME, SetupError
from .cancellation import wait_until
from .processes import run

_RESTART_SECONDS = 10
_STOP_SECONDS = 30  # Longer than the time that the proxy gives to running answers.


class LoginService(Protocol):
    """The entry that starts the proxy at login."""

    location: str  # Where the entry is, in words for the user.

    @property
    def file(self) -> Path | None:
        """The entry's file, on systems where it has one."""

    def turn_on(self, command: Sequence[str]) -> None:
        """Write the entry. This starts and stops nothing."""

    def start(self, command: Sequence[str]) -> None:
        """Run the entry's command now, in place of an earlier one."""

    def turn_off(self) -> None:
        """Stop the command and remove the entry."""

    def is_on(self) -> bool: ...

    def is_running(self) -> bool: ...


class Systemd:
    """A systemd user unit."""

    _UNIT = f"{NAME}.service"

    def __init__(self) -> None:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.file = config / "systemd" / "user" / self._UNIT
        self.location = str(self.file)

    def turn_on(self, command: Sequence[str]) -> None:
        if not self._succeeds("daemon-reload"):
            raise SetupError(
                "autostart needs systemd, but `systemctl --user` does not work here, as in most containers and after"
                " `su`. Run it in a normal login session, or add the proxy to your desktop's startup programs."
            )
        _write(self.file, unit_text(command).encode(errors="surrogateescape"))
        _require("systemctl", "--user", "daemon-reload")
        _require("systemctl", "--user", "enable", self._UNIT)

    def start(self, command: Sequence[str]) -> None:
        _require("systemctl", "--user", "restart", self._UNIT)

    def turn_off(self) -> None:
        if self.file.exists():
            if self.is_on() or self.is_running():
                _require("systemctl", "--user", "disable", "--now", self._UNIT)
            self.file.unlink()
            self._succeeds("daemon-reload")

    def is_on(self) -> bool:
        return self.file.exists() and self._succeeds("is-enabled", self._UNIT)

    def is_running(self) -> bool:
        return self._succeeds("is-active", self._UNIT)

    def _succeeds(self, *arguments: str) -> bool:
        return run("systemctl", "--user", *arguments).returncode == 0


def unit_text(command: Sequence[str]) -> str:
    if re.search(r"""['"\\]""", command[0]):  # systemd refuses these in a program's path, but not in an argument.
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    # systemd expands % in every word, and $ in every word but the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%"})
    command_line = " ".join(f'"{word.translate(escapes)}"' for word in words)
    return f"""\
[Unit]
Description=DeepSeek proxy for Cursor

[Service]
ExecStart={command_line}
Restart=on-failure
RestartSec={_RESTART_SECONDS}
# Status 2 means a wrong setting, which a restart does not correct.
RestartPreventExitStatus=2
# Signal the proxy alone, so that answers can finish through the tunnel.
KillMode=mixed
TimeoutStopSec={_STOP_SECONDS}

[Install]
WantedBy=default.target
"""


class Launchd:
    """A launchd agent, on macOS."""

    def __init__(self, user_id: int, log: Path) -> None:
        self._log = log
        self.file = Path.home() / "Library" / "LaunchAgents" / f"{NAME}.plist"
        self._domain = f"gui/{user_id}"
        self._job = f"{self._domain}/{NAME}"
        self.location = str(self.file)

    def turn_on(self, command: Sequence[str]) -> None:
        import plistlib

        job = {
            "Label": NAME,
            "ProgramArguments": list(command),
            "RunAtLoad": True,
            "StandardErrorPath": str(self._log),  # For a Python that cannot even run the script.
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": _RESTART_SECONDS,
            "ExitTimeOut": _STOP_SECONDS,
            "ProcessType": "Interactive",  # Otherwise launchd limits its CPU and disk use.
        }
        _write(self.file, plistlib.dumps(job))
        _require("launchctl", "enable", self._job)

    def start(self, command: Sequence[str]) -> None:
        self._unload()  # launchd reads the file only when it loads the job.
        _require("launchctl", "bootstrap", self._domain, str(self.file))

    def turn_off(self) -> None:
        self._unload()
        self.file.unlink(missing_ok=True)

    def is_on(self) -> bool:
        return self.file.exists()

    def is_running(self) -> bool:
        return bool(re.search(r"\bpid = \d", run("launchctl", "print", self._job).stdout))

    def _unload(self) -> None:
        run("launchctl", "bootout", self._job)  # This fails if it was not loaded, which is as good.
        wait_until(lambda: not self.is_running(), _STOP_SECONDS)


if sys.platform == "win32":
    import winreg

    class RunKey:
        """A value in the user's Run key of the Windows registry.

        Windows starts such a command and then forgets it. So the command itself writes its process id to `pid_file`
        and keeps that open. An open file cannot be deleted, so an id in a file that cannot be deleted is current.
        """

        def __init__(self, pid_file: Path, parent: str = r"Software\Microsoft\Windows\CurrentVersion") -> None:
            self._pid_file = pid_file
            self._key = rf"{parent}\Run"
            self._switches = rf"{parent}\Explorer\StartupApproved\Run"  # Task Manager's "Startup apps" writes here.
            self.file: Path | None = None
            self.location = rf"the registry value HKEY_CURRENT_USER\{self._key}\{NAME}"

        def turn_on(self, command: Sequence[str]) -> None:
            command_line = subprocess.list2cmdline(command)
            if len(command_line) > 260:
                raise SetupError(f"Windows runs at most 260 characters at login. Use shorter paths: {command_line}")
            self._delete(self._switches)
            with winreg.CreateKey(winreg.HKEY_CURRENT_USER, self._key) as key:
                winreg.SetValueEx(key, NAME, 0, winreg.REG_SZ, command_line)

        def start(self, command: Sequence[str]) -> None:
            self._stop()
            os.startfile(command[0], arguments=subprocess.list2cmdline(command[1:]))

        def turn_off(self) -> None:
            self._delete(self._key)
            self._delete(self._switches)
            self._stop()

        def is_on(self) -> bool:
            switch = self._value(self._switches)
            is_disabled = isinstance(switch, bytes) and switch[0] % 2 == 1
            return self._value(self._key) is not None and not is_disabled

        def is_running(self) -> bool:
            try:
                self._pid_file.unlink(missing_ok=True)
            except PermissionError:
                return True
            return False

        def _stop(self) -> None:
            if self.is_running():
                with suppress(OSError):  # It may be ending by itself.
                    os.kill(int(self._pid_file.read_text(encoding="ascii")), signal.SIGTERM)  # This ends it at once.
                wait_until(lambda: not self.is_running(), _STOP_SECONDS)

        def _delete(self, key_name: str) -> None:
            with (
                suppress(FileNotFoundError),
                winreg.OpenKey(winreg.HKEY_CURRENT_USER, key_name, access=winreg.KEY_SET_VALUE) as key,
            ):
                winreg.DeleteValue(key, NAME)

        def _value(self, key_name: str) -> object:
            with suppress(FileNotFoundError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, key_name) as key:
                return winreg.QueryValueEx(key, NAME)[0]
            return None


def for_this_system(pid_file: Path, log: Path) -> LoginService:
    if sys.platform == "win32":
        return RunKey(pid_file)
    else:
        return Launchd(os.getuid(), log) if sys.platform == "darwin" else Systemd()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o644)  # launchd refuses a file that the user's group may write.


def _require(*command: str) -> None:
    done = run(*command)
    if done.returncode:
        raise SetupError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")
