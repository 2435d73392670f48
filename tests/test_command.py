"""The real command: starting, failing to start, being killed and being stopped."""

import os
import re
import runpy
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import unittest
from contextlib import suppress
from pathlib import Path
from unittest import mock

from deepseek_cursor_proxy import __version__
from deepseek_cursor_proxy.errors import NAME
from deepseek_cursor_proxy.server import access
from deepseek_cursor_proxy.settings import values
from deepseek_cursor_proxy.system import invocation

from .support.client import CURSOR, KEY, OUTSIDE, Client, assistant, result, user
from .support.deepseek import Gate, Say, Silence, call
from .support.harness import IS_WINDOWS, ROOT, ProxyTest, posix_only
from .support.loopback import eventually, free_port

# Windows can send Ctrl-C only to a whole console. So this program raises it in itself when a file appears.
WITH_CTRL_C = """
import os, runpy, signal, threading, time
def watch():
    for count in (0, 1):
        while not os.path.exists(f"ctrl-c-{count}"):
            time.sleep(0.02)
        signal.raise_signal(signal.SIGINT)
threading.Thread(target=watch, daemon=True).start()
runpy.run_module("deepseek_cursor_proxy", run_name="__main__")
"""


class Installation(unittest.TestCase):
    def test_too_old_a_python_is_told_how_to_get_a_newer_one(self):
        with mock.patch.multiple(sys, version_info=(3, 9, 6), version="3.9.6 (default)"):  # noqa: SIM117
            with self.assertRaisesRegex(SystemExit, r"(?s)3.10 or newer, and this is 3.9.6.*python.org/downloads"):
                runpy.run_module("deepseek_cursor_proxy")

    def test_a_path_may_have_a_wide_space(self):
        for name in ("我的\u3000文件", "my\u00a0files"):
            self.assertEqual(values.path(name).name, name)

    def test_a_path_with_a_tab_from_a_backslash_is_refused(self):
        with self.assertRaisesRegex(ValueError, "single quotes"):
            values.path("C:\traces")


@posix_only
class AsTyped(ProxyTest):
    def typed(self, script, root=ROOT, python="/opt/python3.12", in_venv=False, on_path=(), **variables):
        """`on_path` has pairs of a name on PATH and the file that it links to."""
        folder = Path(tempfile.mkdtemp(dir=self.home))
        for name, target in on_path:
            (folder / name).symlink_to(target)
        facts = {"argv": [str(script)], "orig_argv": [str(python)], "executable": str(python)}
        with (
            mock.patch.dict(os.environ, self.environment(PATH=str(folder), **variables), clear=True),
            mock.patch.multiple(sys, prefix="venv" if in_venv else "base", base_prefix="base", **facts),
            mock.patch.object(invocation, "IMPORT_ROOT", root),
        ):
            return invocation.as_typed()

    def program(self, name):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o755)
        return path

    def test_the_script_is_named_by_its_path_only_if_its_name_does_not_lead_to_it(self):
        script, other = self.program(f"venv/{NAME}"), self.program("other")
        self.assertEqual(self.typed(script, on_path=[(NAME, script)], in_venv=True), NAME)
        self.assertEqual(self.typed(script, on_path=[(NAME, other)]), f"~/venv/{NAME}")
        self.assertEqual(self.typed(f".venv/bin/{NAME}"), f".venv/bin/{NAME}")

    def test_python_has_its_short_name_only_if_that_has_the_same_packages(self):
        python = self.program("it's mine/python3.12")
        for options, expected in (
            ({"on_path": [("python3.12", python), ("python3", python)]}, "python3.12"),
            ({"on_path": [("python3", python)]}, "python3"),
            ({"on_path": [("python3", python)], "in_venv": True}, """~/'it'"'"'s mine/python3.12'"""),
        ):
            self.assertEqual(
                self.typed("__main__.py", python=python, **options), f"{expected} -m deepseek_cursor_proxy"
            )

    def test_the_zipapp_is_named_as_it_was_typed_or_else_by_its_place(self):
        archive = self.program("my.pyz")
        typed = os.path.relpath(archive)
        self.assertEqual(self.typed(typed, root=archive), f"/opt/python3.12 {typed}")
        self.assertEqual(self.typed("autostart.py", root=archive), "/opt/python3.12 ~/my.pyz")

    def test_a_proxy_in_the_background_names_the_command_as_its_starter_did(self):
        script = self.home / "bin" / NAME
        script.parent.mkdir()
        script.write_text(f"#!{sys.executable}\nfrom deepseek_cursor_proxy.cli import main\nraise SystemExit(main())")
        script.chmod(0o755)
        self.command = (NAME,)
        self.addCleanup(self.run_command, "stop")
        output = self.run_command("start", "--port", "0", "--no-ngrok")[1]
        self.assertIn(f"`{NAME} stop`", output)
        refusal = Client(int(re.search(r":(\d+)/v1", output)[1])).chat(model="gpt-5").error["message"]
        self.assertIn(f"`{NAME} config set model_aliases", refusal)


class Starting(ProxyTest):
    def test_the_first_run_says_what_to_put_into_cursor(self):
        proxy = self.launch("--provider", "deepseek")
        proxy.wait_for(rf"(?s)Status.*deepseek-v4-pro, deepseek-flash.*DeepSeek API key.*:{proxy.port}/v1")
        self.assertIn("# port: 9000", self.store.with_name("config.yaml").read_text(encoding="utf-8"))

    @posix_only
    def test_its_files_are_private(self):
        self.launch("--trace-dir", str(self.store.parent / "traces")).chat(headers=OUTSIDE)
        paths = [self.store.parent, *self.store.parent.rglob("*")]
        self.assertGreaterEqual(len(paths), 7)
        self.assertEqual([path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077], [])

    def test_neither_a_held_key_nor_the_token_reaches_output_that_is_no_terminal(self):
        proxy = self.launch("--verbose", PROXY_API_KEY=KEY)
        proxy.wait_for(r"API key: +the token that .* status` shows")
        token = access.stored_token(self.store)
        self.assertIsNone(proxy.chat(user(f"I have {KEY} and {token}"), key=token, headers=OUTSIDE).error)
        proxy.wait_for(r"(?s)request: .*I have \[key\] and \[key\].*reply: .*Done")
        self.assertNotRegex(proxy.output, f"{KEY}|{token}")

    def test_help_and_version(self):
        self.assertEqual(self.run_command("--version"), (0, f"deepseek-cursor-proxy {__version__}\n"))
        self.assertIn("--no-display-reasoning", self.run_command("--help")[1])

    def test_each_failure_is_one_message(self):
        (self.home / "file").write_text("prot: 1")
        for arguments, status, words in (
            (["--port", str(self.deepseek.port)], 1, f"Port {self.deepseek.port} is already in use"),
            (["--port", "x"], 2, "--port: `port` must be a whole number"),
            (["--config", "file"], 2, "line 1: unknown setting `prot`. Did you mean `port`?"),
            (["--config", "absent.yaml"], 2, "does not exist"),
            (["--reasoning-content-path", "file/store"], 1, "--reasoning-content-path"),
            (["--api-key", KEY], 2, "PROXY_API_KEY"),
        ):
            got, output = self.run_command(*arguments)
            self.assertEqual((got, output.count("\n")), (status, 1), output)
            self.assertIn(words, output)

    def test_a_home_that_cannot_be_written_is_only_a_warning(self):
        self.store.parent.write_text("")
        proxy = self.launch("--reasoning-content-path", "store.db", "--collasible-reasoning")
        self.assertIn("Cannot create", proxy.output)
        self.assertTrue(proxy.chat(headers=CURSOR).text.startswith("<details>"))


class Stopping(ProxyTest):
    if IS_WINDOWS:
        command = (sys.executable, "-S", "-c", WITH_CTRL_C)

    def interrupt(self, process, posix_signal=signal.SIGINT):
        if IS_WINDOWS:
            (self.home / f"ctrl-c-{len(list(self.home.glob('ctrl-c-*')))}").touch()
        else:
            process.send_signal(posix_signal)

    def spawn(self, command, **options):
        """Start a proxy whose output the test handles itself."""
        process = subprocess.Popen([*command, "--no-ngrok"], cwd=self.home, env=self.environment(), **options)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def test_kill_9_right_after_the_finish_chunk_and_a_shared_store(self):
        first, item = self.launch(), call()
        self.start()
        self.deepseek.will(Say("R1", calls=[item], after=-1, then=Silence()))
        stream = first.begin(user(), until='"finish_reason":"tool_calls"')
        first.kill()
        stream.stop()
        self.assertEqual(self.restored(user(), assistant("", item), result(item)), ["R1"])

    def test_running_answers_finish_unless_the_signal_comes_twice(self):
        proxy, gate = self.launch(), Gate()
        self.deepseek.will(Say("Hm.", "Done.", after=2, then=gate), Say("Hm.", "Never.", after=2, then=Silence()))
        finishing, hanging = (proxy.begin(user(), until="Hm.") for _ in range(2))
        self.interrupt(proxy.process)
        proxy.wait_for("Waiting for 2 running answer")
        with self.assertRaises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", proxy.port))
        gate.set()
        self.assertTrue(finishing.finish().is_done)
        self.interrupt(proxy.process)
        self.assertIn("stopped before the answer ended", hanging.finish().error["message"])
        self.assertEqual(proxy.wait(), 0)

    def test_a_full_pipe_holds_up_neither_chats_nor_the_stop(self):
        command = [*self.command, "--port", "0", "--verbose"]
        process = self.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        port = next(found for line in process.stdout if (found := re.search(rb"listening on \S+:(\d+)", line)))[1]
        for _ in range(20):
            self.assertEqual(Client(int(port)).chat(user("x" * 20_000)).finish, "stop")
        self.interrupt(process, signal.SIGTERM)
        self.assertEqual(process.wait(30), 0)

    def test_it_serves_and_stops_without_any_output_as_under_pythonw(self):
        client = Client(free_port())
        if IS_WINDOWS:
            command = [Path(sys.executable).with_name("pythonw.exe"), *self.command[1:]]
        else:
            command = ["/bin/sh", "-c", 'exec "$@" >&- 2>&-', "sh", *self.command]
        no_console = getattr(subprocess, "DETACHED_PROCESS", 0)  # Wine would hand our own output down otherwise.
        process = self.spawn([*command, "--port", str(client.port)], creationflags=no_console)

        def chat():
            with suppress(ConnectionRefusedError):
                return client.chat()

        self.assertEqual(eventually(chat, 40).finish, "stop")
        self.interrupt(process)
        self.assertEqual(process.wait(30), 0)


class Zipapp(ProxyTest):
    def test_it_runs_isolated_and_keeps_its_exit_status(self):
        archive = str(self.home / "proxy.pyz")
        subprocess.run([sys.executable, ROOT / ".ci" / "build_zipapp.py", archive], check=True)
        self.command = (sys.executable, "-I", "-S", archive)
        self.assertEqual(self.run_command("--port", "x")[0], 2)
        proxy = self.launch()
        self.assertEqual(proxy.chat().finish, "stop")
        proxy.wait_for(r"cost=\$0\.000")
        self.assertIn(b"<title>", proxy.get("/status").body)
