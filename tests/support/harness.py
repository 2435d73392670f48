"""Runs the proxy for a test: in this process with short waits, or as the real command."""

import ctypes
import json
import locale
import logging
import os
import re
import shlex
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import unittest
from contextlib import closing
from pathlib import Path

from deepseek_cursor_proxy.server.app import Proxy
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.system.limits import Limits

from .client import KEY, Client
from .deepseek import FakeDeepSeek
from .loopback import eventually

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests" / "samples"
COMMAND = (sys.executable, "-m", "deepseek_cursor_proxy")
QUICK = Limits(watch_interval=0.005, first_backoff=0.005, retry_budget=0.3, store_lock=0.02, tidy_interval=0.02)

COVERAGE_VARIABLES = ("COVERAGE_PROCESS_START", "COVERAGE_FILE")  # `make coverage` sets them.
IS_WINDOWS = os.name == "nt"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
# Windows writes redirected output in its code page. PYTHONUTF8 would hide that, and users do not set it.
OUTPUT_ENCODING = locale.getpreferredencoding(False) if IS_WINDOWS else "utf-8"

posix_only = unittest.skipIf(IS_WINDOWS, "Windows has no POSIX signals, modes or services, nor deletes open files")


def clean_environment(home, **variables):
    """Nothing of the developer's: no settings, no proxy, and no real ngrok on PATH."""
    needed = ("SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "LD_LIBRARY_PATH", *COVERAGE_VARIABLES)
    kept = {name: value for name, value in os.environ.items() if name.upper() in needed}
    folders = {"HOME": str(home), "USERPROFILE": str(home), "PATH": str(Path(home, "bin"))}
    # Any proxy variable makes Python ignore the proxy settings of Windows and macOS.
    return {**kept, **folders, "PYTHONPATH": str(ROOT), "NO_PROXY": "nowhere.invalid", **variables}


def install_script(folder, name, module, *arguments):
    """Make `python -m module arguments` available as the program `name`."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-S", "-m", module, *map(str, arguments)]
    if IS_WINDOWS:
        path = folder / f"{name}.cmd"
        path.write_text(f"@set PYTHONPATH={ROOT}\n@{subprocess.list2cmdline(command)} %*\n", encoding="oem")
    else:
        path = folder / name
        path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.join(command)} "$@"\n')
        path.chmod(0o755)
    return path


def is_running(pid):
    if IS_WINDOWS:
        kernel, synchronize, still_waiting = ctypes.windll.kernel32, 0x100000, 0x102
        handle = kernel.OpenProcess(synchronize, False, pid)
        state = kernel.WaitForSingleObject(handle, 0)
        kernel.CloseHandle(handle)
        return state == still_waiting
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Running(Client):
    """The proxy as a process."""

    def __init__(self, command, home, environment):
        self.process = subprocess.Popen(
            command,
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding=OUTPUT_ENCODING,
        )
        self.lines = []
        self._reader = threading.Thread(target=lambda: self.lines.extend(iter(self.process.stdout.readline, "")))
        self._reader.start()
        self._folder = Path(environment.get("HOME", home), ".deepseek-cursor-proxy")
        super().__init__(int(self.wait_for(r"listening on http://\S+:(\d+)")[1]))

    def state(self):
        self.run_secret = self._about()["stop_secret"]
        return super().state()

    @property
    def token(self):
        return Path(f"{self._about()['store']}.token").read_text(encoding="ascii")

    def _about(self):
        file = self._folder / "running" / f"{self.port}.json"
        eventually(file.exists)
        return json.loads(file.read_text(encoding="utf-8"))

    @property
    def output(self):
        return "".join(self.lines)

    def wait_for(self, pattern, seconds=60):
        def found():
            is_alive = self._reader.is_alive()
            return re.search(pattern, self.output) or not is_alive

        try:
            eventually(found, seconds)
        finally:
            match = re.search(pattern, self.output)
            if not match:
                self.stop()
            assert match, f"{pattern!r} is not in:\n{self.output}"
        return match

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()

    def wait(self):
        self._reader.join(40)
        status = self.process.wait(5)
        self.process.stdout.close()
        return status


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(self.format(record))


class ProxyTest(unittest.TestCase):
    """Gives each test an empty home and a fake DeepSeek. `self.client` starts a proxy when first used."""

    maxDiff = None
    headers = None  # Of every request. A test of what only Cursor gets sets them to CURSOR.
    command = (sys.executable, "-S", *COMMAND[1:])  # No installed package can help it, and it starts sooner.
    if COVERAGE_VARIABLES[0] in os.environ:
        command = COMMAND

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.home = Path(folder.name).resolve()
        self.store = self.home / ".deepseek-cursor-proxy" / "reasoning_content.sqlite3"
        self.config = self.store.with_name("config.yaml")
        self.deepseek = self.make_deepseek()
        self.addCleanup(self.deepseek.close)
        self._log = _Lines()
        logger = logging.getLogger("deepseek_cursor_proxy")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log)
        self.addCleanup(logger.removeHandler, self._log)
        self.addCleanup(lambda: self.assertNotIn("Traceback", self.log))
        self.proxy = None
        self.addCleanup(self.stop)

    def another_provider(self):
        fake = FakeDeepSeek(rules=lambda raw: None)
        self.addCleanup(fake.close)
        return fake

    def make_deepseek(self):
        return FakeDeepSeek()

    def start(self, limits=None, **settings):
        self.stop()
        defaults = {"port": 0, "base_url": self.deepseek.url, "reasoning_content_path": self.store, "tunnel": "none"}
        self.proxy = Proxy(Settings(**defaults | settings), QUICK._replace(**limits or {}))
        return self.client

    def stop(self, is_impatient=lambda: False):
        proxy, self.proxy = self.proxy, None
        if proxy:
            proxy.close(is_impatient)

    @property
    def client(self):
        """It sends the token if the proxy holds the main provider's key."""
        if not self.proxy:
            return self.start()
        server, service = self.proxy.server, self.proxy.service
        key = (service.settings.held_key and service.gate.token()) or KEY
        return Client(server.port, key, self.headers, server.stop_secret)

    def chat(self, *messages, **options):
        return self.client.chat(*messages, **options)

    def say(self, reply, *messages, **options):
        """Have DeepSeek give this reply to these messages."""
        self.deepseek.will(reply)
        answer = self.chat(*messages, **options)
        self.assertIsNone(answer.error)
        return answer

    def sent(self, *messages, **options):
        """The request that DeepSeek got, and accepted, for these messages."""
        self.assertIsNone(self.chat(*messages, **options).error)
        return self.deepseek.requests[-1]

    def restored(self, *messages, **options):
        self.sent(*messages, **options)
        return self.deepseek.reasonings

    def connect(self, data=b""):
        sock = socket.create_connection(("127.0.0.1", self.client.port), timeout=10)
        self.addCleanup(sock.close)
        sock.sendall(data)
        return sock

    def until_closed(self, sock):
        return b"".join(iter(lambda: sock.recv(65536), b""))

    def assertRefused(self, answer, status, words):
        self.assertEqual(answer.status, status, answer.body)
        self.assertIn(words, answer.error["message"])

    def assertMiss(self, *messages, **options):
        before = len(self.deepseek.requests)
        self.assertRefused(self.chat(*messages, **options), 409, "reasoning_content")
        self.assertEqual(len(self.deepseek.requests), before)

    @property
    def log(self):
        return "\n".join(self._log.lines)

    def assertLogged(self, pattern):
        try:
            eventually(lambda: re.search(pattern, self.log))
        except AssertionError:
            self.fail(f"{pattern!r} is not in:\n{self.log}")

    def sql(self, statement, *parameters):
        with closing(sqlite3.connect(self.store, isolation_level=None)) as connection:
            return connection.execute(statement, parameters).fetchall()

    def environment(self, **variables):
        return clean_environment(self.home, **{"PROXY_BASE_URL": self.deepseek.url, **variables})

    def launch(self, *flags, **variables):
        defaults = {"PROXY_PORT": "0", "PROXY_NGROK": "false"}
        running = Running([*self.command, *flags], self.home, self.environment(**defaults | variables))
        self.addCleanup(lambda: self.assertNotIn("Traceback", running.output))
        self.addCleanup(running.stop)
        return running

    def run_command(self, *arguments, typed="", **variables):
        """The exit status and the output of a command that ends by itself."""
        done = subprocess.run(
            [*self.command, *arguments],
            cwd=self.home,
            env=self.environment(**variables),
            **({"input": typed} if typed else {"stdin": subprocess.DEVNULL}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding=OUTPUT_ENCODING,
            timeout=60,
        )
        self.assertNotIn("Traceback", done.stdout)
        return done.returncode, done.stdout
