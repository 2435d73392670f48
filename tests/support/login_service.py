"""A stand-in for `systemctl --user` and `launchctl`: `login_service ARGUMENTS...`.

It runs the command in our entry as a login does, in another folder and without the terminal's variables. That process
holds a lock on ~/service for as long as it lives. Calls are noted in ~/calls.
"""

import fcntl
import os
import plistlib
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path


def command_in(entry):
    if entry.suffix == ".plist":
        return plistlib.loads(entry.read_bytes())["ProgramArguments"]
    line = re.search(r"(?m)^ExecStart=(.*)", entry.read_text(encoding="utf-8"))[1]
    return [word.replace("%%", "%").replace("$$", "$") for word in shlex.split(line)]


def is_running(lock):
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def stop(lock):
    if is_running(lock):
        os.kill(int(Path(lock.name).read_text()), signal.SIGTERM)
        fcntl.flock(lock, fcntl.LOCK_EX)


def start(lock, entry):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    environment = {"HOME": os.environ["HOME"]}
    process = subprocess.Popen(
        command_in(entry), cwd="/", env=environment, pass_fds=[lock.fileno()], start_new_session=True, **quiet
    )
    Path(lock.name).write_text(str(process.pid))


def main(*arguments):
    """Returns whether it succeeded."""
    home = Path.home()
    with (home / "calls").open("a", encoding="utf-8") as calls:
        print(*arguments, file=calls)
    action, *rest = arguments[1:] if arguments[0] == "--user" else arguments
    with (home / "service").open("a") as lock:
        was_running = is_running(lock)
        if action in ("restart", "disable", "bootout"):
            stop(lock)
        if action == "restart":
            start(lock, home / ".config" / "systemd" / "user" / rest[0])
        elif action == "bootstrap" and not was_running:
            start(lock, Path(rest[1]))
        elif action == "enable":
            (home / "enabled").touch()
        elif action == "disable":
            (home / "enabled").unlink()
        elif action == "print" and was_running:
            print("pid = 123")
    results = {"bootstrap": not was_running, "is-enabled": (home / "enabled").exists()}
    return was_running if action in ("is-active", "print", "bootout") else results.get(action, True)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
