"""Finds and runs helper programs, such as a tunnel program or the Cursor bridge.

A helper is never taken from the current folder, opens no window, and ends with the proxy however the proxy ends.
It does not see the terminal's Ctrl-C, so running answers can still finish through it.
"""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from .invocation import IMPORT_ROOT

MAX_LINE_CHARS = 16_384

_OWN_FOLDER = IMPORT_ROOT if IMPORT_ROOT.is_dir() else IMPORT_ROOT.parent

_EXTENSIONS = (".exe", ".com", ".cmd", ".bat") if sys.platform == "win32" else ("",)


def path_folders(environment: Mapping[str, str] | None = None) -> list[str]:
    """The folders on PATH. An entry such as `.` is left out, because it depends on the current folder."""
    entries = (entry.strip('"') for entry in os.get_exec_path(environment))
    return list(dict.fromkeys(filter(os.path.isabs, entries)))


def renew_path() -> None:
    """An installer on Windows adds its folder to PATH in the registry, which only new terminals read."""
    if sys.platform == "win32":
        import winreg

        system = r"SYSTEM\CurrentControlSet\Control\Session Manager\Environment"
        for root, name in ((winreg.HKEY_CURRENT_USER, "Environment"), (winreg.HKEY_LOCAL_MACHINE, system)):
            with suppress(OSError), winreg.OpenKey(root, name) as key:
                os.environ["PATH"] += os.pathsep + winreg.ExpandEnvironmentStrings(winreg.QueryValueEx(key, "Path")[0])


def find_program(name: str, first: Iterable[str] = ()) -> str | None:
    """Look in the folders `first`, then on PATH, then beside the proxy's own zipapp or in its checkout.

    `shutil.which` cannot be used: on Windows it always tries the current folder first.
    """
    found = (program_at(os.path.join(folder, name)) for folder in (*first, *path_folders(), str(_OWN_FOLDER)))
    return next(filter(None, found), None)


def program_at(path: str) -> str | None:
    """The absolute path of the program, if there is one. On Windows its extension may be left out."""
    candidates = [path] if path.lower().endswith(_EXTENSIONS) else [path + extension for extension in _EXTENSIONS]
    return next(
        (os.path.abspath(file) for file in candidates if os.path.isfile(file) and os.access(file, os.X_OK)), None
    )


def explain_missing(name: str, how_to_install: str) -> str:
    """What to tell the user when `find_program` has found nothing."""
    if ignored := program_at(name):
        return (
            f"{ignored} is not used, because programs are never taken from the current folder."
            f" If you trust it, move it to a folder on PATH, or to {_OWN_FOLDER}."
        )
    return f"{name} is not installed, or not on PATH. {how_to_install}"


def run(name: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a short command to its end. A program that is missing has the status 127, as in a shell."""
    program = find_program(name)
    if not program:
        return subprocess.CompletedProcess(name, 127, "", f"{name} is not on PATH")
    return subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )


def start_detached(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start a program that outlives this one and its terminal."""
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(command, cwd=folder, env=environment, creationflags=flags, **quiet)
    else:
        return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **quiet)


class Helper:
    """A running program, together with every process that it starts.

    A thread hands each line of its output to `read_line`. When the program itself ends, the processes that it
    leaves behind are killed, and then `has_ended` is set.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        read_line: Callable[[str], None],
        *,
        folder: Path | None = None,
        temporary_folder: Path | None = None,
    ) -> None:
        """It runs in `folder`, or else in its own. On POSIX, `temporary_folder` is deleted when it ends."""
        self.has_ended = threading.Event()
        self._group = _ProcessGroup(temporary_folder)
        try:
            self._process = self._group.start(
                command,
                env=environment,
                # A .cmd launcher looks for the programs that it runs in its current folder, so that is never ours.
                cwd=folder or os.path.dirname(command[0]),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except BaseException:
            self._group.kill()
            raise
        self._reader = threading.Thread(target=self._read, args=(read_line,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._wait, daemon=True).start()

    def close(self, patience: float = 3) -> None:
        """Ask it to stop, and kill it if it has not after `patience` seconds."""
        if self._process.returncode is None:
            self._group.ask_to_stop(self._process)
        if not self.has_ended.wait(patience):
            self._process.kill()
            self.has_ended.wait()

    def _read(self, read_line: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in bounded_lines(output):
                read_line(line)

    def _wait(self) -> None:
        self._process.wait()
        self._group.kill()
        self._reader.join(1)  # Its last lines say why it ended. A process that left the group may hold the pipe.
        self.has_ended.set()


def bounded_lines(stream: IO[str]) -> Iterator[str]:
    """Each line, cut to MAX_LINE_CHARS. The rest of a longer line is read and dropped."""
    is_new_line = True
    while piece := stream.readline(MAX_LINE_CHARS):
        if is_new_line:
            yield piece
        is_new_line = piece.endswith("\n")


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _CREATE_SUSPENDED = 0x4
    _PROCESS_ALL_ACCESS = 0x1F0FFF
    _EXTENDED_LIMIT_INFORMATION = 9
    _KILL_ON_JOB_CLOSE = 0x2000

    class _BasicLimits(ctypes.Structure):
        """JOBOBJECT_BASIC_LIMIT_INFORMATION. Its size differs between 32 and 64 bits, so every field is declared."""

        _fields_ = (
            ("time_limits", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("working_set_sizes", ctypes.c_size_t * 2),
            ("active_process_limit", wintypes.DWORD),
            ("affinity", ctypes.c_size_t),
            ("priority_class", wintypes.DWORD),
            ("scheduling_class", wintypes.DWORD),
        )

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

        _fields_ = (
            ("basic", _BasicLimits),
            ("io_counters", ctypes.c_uint64 * 6),
            ("memory_limits", ctypes.c_size_t * 4),
        )

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE

    def _checked(result: int | None) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    def _command_line(command: Sequence[str]) -> str:
        """cmd.exe reads the command line of a .cmd launcher, and would obey the `&` in a folder's name."""
        return " ".join(
            f'"{part}"' if re.search(r"[&^()|<>]", part) and '"' not in part else subprocess.list2cmdline([part])
            for part in command
        )

    class _ProcessGroup:
        """A job object. Windows kills its processes when its handle closes, which the proxy's end also causes."""

        def __init__(self, temporary_folder: Path | None) -> None:
            self._job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))

        def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[str]:
            limits = _JobLimits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE))
            address, size = ctypes.byref(limits), ctypes.sizeof(limits)
            _checked(_kernel.SetInformationJobObject(self._job, _EXTENDED_LIMIT_INFORMATION, address, size))
            # It begins suspended, so that it cannot start a child before it is in the job.
            flags = subprocess.CREATE_NO_WINDOW | _CREATE_SUSPENDED
            process = subprocess.Popen(_command_line(command), creationflags=flags, **options)
            handle = wintypes.HANDLE(_kernel.OpenProcess(_PROCESS_ALL_ACCESS, False, process.pid))
            try:
                _checked(_kernel.AssignProcessToJobObject(self._job, handle))
                ctypes.WinDLL("ntdll").NtResumeProcess(handle)
            except OSError:
                process.kill()
                raise
            finally:
                _kernel.CloseHandle(handle)
            return process

        def ask_to_stop(self, process: subprocess.Popen[str]) -> None:
            process.kill()  # Windows has no gentler way for a program without a window.

        def kill(self) -> None:
            _kernel.CloseHandle(self._job)

else:
    _WATCHDOG = """
        read group; read end_of_input
        test -n "$group" && kill -s KILL -- "-$group"
        test -n "$FOLDER" && command -p rm -rf -- "$FOLDER"
    """

    class _ProcessGroup:
        """A process group, and a shell that kills it when its input closes, which the proxy's end also causes."""

        def __init__(self, temporary_folder: Path | None) -> None:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG],
                # As an argument, the folder's name would make `pkill -f deepseek-cursor-proxy` kill this shell too.
                env={"FOLDER": str(temporary_folder or "")},
                cwd="/",
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

        def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[str]:
            process = subprocess.Popen(command, start_new_session=True, **options)
            assert self._watchdog.stdin
            self._watchdog.stdin.write(b"%d\n" % process.pid)
            return process

        def ask_to_stop(self, process: subprocess.Popen[str]) -> None:
            with suppress(OSError):  # It has just ended. macOS reports that as a PermissionError.
                os.killpg(process.pid, signal.SIGTERM)

        def kill(self) -> None:
            self._watchdog.communicate()
