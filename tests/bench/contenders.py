"""Each contender as a process with a home of its own."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from deepseek_cursor_proxy.system.cancellation import is_ready

from ..support.client import CURSOR, KEY
from ..support.harness import COMMAND, ROOT, clean_environment
from ..support.loopback import free_port
from ..support.procfs import Usage

PEERS = {"deepseek-bridge": "deepseek-bridge==0.5.4", "litellm": "litellm[proxy]==1.108.22"}


def install_peers(folder):
    for name, requirement in PEERS.items():
        if not (folder / name / "bin" / name).exists():
            subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
            subprocess.run([folder / name / "bin" / "pip", "install", "--quiet", requirement], check=True)


def command_of(name, port, upstream, home, peers):
    if name == "floor":
        return [sys.executable, Path(__file__).with_name("floor.py"), port, upstream.port]
    flags = ["--port", port, "--base-url", upstream.url, "--no-ngrok"]
    if name == "proxy":
        return [*COMMAND, *flags]
    if name == "zipapp":
        archive = home / "proxy.pyz"
        if not archive.exists():
            subprocess.run([sys.executable, ROOT / ".ci" / "build_zipapp.py", archive], check=True)
        return [sys.executable, archive, *flags]
    program = [peers / name / "bin" / name, "--host", "127.0.0.1", "--port", port]
    if name == "deepseek-bridge":
        return [*program, "--headless", "--tunnel", "none", "--base-url", upstream.url]
    route = {"model": "deepseek/deepseek-v4-pro", "api_base": upstream.url, "api_key": KEY}
    (home / "litellm.yaml").write_text(
        json.dumps({"model_list": [{"model_name": "deepseek-v4-pro", "litellm_params": route}]})
    )
    return [*program, "--config", home / "litellm.yaml", "--telemetry", "False"]


class Contender:
    def __init__(self, name, upstream, peers=None, **variables):
        self.name, self._upstream, self._peers = name, upstream, peers
        self._variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY, **variables}
        self._folder = tempfile.TemporaryDirectory()
        self.home = Path(self._folder.name)
        self.store = self.home / ".deepseek-cursor-proxy" / "reasoning_content.sqlite3"
        self.start()

    def start(self):
        """Returns the seconds until it listens."""
        self.port = free_port()
        command = list(map(str, command_of(self.name, self.port, self._upstream, self.home, self._peers)))
        environment = clean_environment(self.home, **self._variables)
        with (self.home / "log").open("a") as log:
            began = time.perf_counter()
            self._process = subprocess.Popen(command, cwd=self.home, env=environment, stdout=log, stderr=log)
        self.usage = Usage(self._process.pid)
        self._connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        while self._process.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self.port)):
                return time.perf_counter() - began
            time.sleep(0.001)
        raise SystemExit(f"{self.name} did not start:\n{(self.home / 'log').read_text()}")

    def stop(self):
        self._connection.close()
        self._process.terminate()
        self._process.wait()

    def close(self):
        self.stop()
        self._folder.cleanup()

    def ask(self, body, on_block=None):
        """The seconds from the first byte sent to the last received. It asks as Cursor, which gets the mirror."""
        connection = self._connection
        if connection.sock and is_ready(connection.sock):  # It closed the connection while the others ran.
            connection.close()
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", **CURSOR}
        began, tail = time.perf_counter(), b""
        connection.request("POST", "/v1/chat/completions", body, headers)
        with closing(connection.getresponse()) as response:
            while block := response.read1():
                tail = (tail + block)[-300:]
                if on_block:
                    on_block(block)
        assert tail.endswith(b"data: [DONE]\n\n"), f"{self.name} answered {response.status}: {tail}"
        return time.perf_counter() - began
