"""The real command: starting, failing to start, being killed and being stopped."""

import signal
import socket
import stat
import subprocess
import sys

from deepseek_cursor_proxy import __version__

from .support.client import KEY, OUTSIDE, assistant, result, user
from .support.deepseek import Gate, Say, Silence, call
from .support.harness import ROOT, ProxyTest, posix_only


class Starting(ProxyTest):
    def test_the_first_run_says_what_to_put_into_cursor(self):
        proxy = self.launch()
        proxy.wait_for(rf"(?s)/status.*deepseek-v4-pro, deepseek-flash.*DeepSeek API key.*:{proxy.port}/v1")
        self.assertIn("# port: 9000", self.store.with_name("config.yaml").read_text())

    @posix_only
    def test_its_files_are_private(self):
        self.launch("--trace-dir", str(self.store.parent / "traces")).chat(headers=OUTSIDE)
        paths = [self.store.parent, *self.store.parent.rglob("*")]
        self.assertGreaterEqual(len(paths), 7)
        self.assertEqual([path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077], [])

    def test_a_held_key_is_never_printed_but_its_token_is(self):
        proxy = self.launch("--verbose", PROXY_API_KEY=KEY)
        token = proxy.wait_for(r"API key: +(dcp-\w+)")[1]
        self.assertIsNone(proxy.chat(user(f"My key is {KEY}"), key=token, headers=OUTSIDE).error)
        proxy.wait_for(r"(?s)request: .*My key is \[key\].*reply: .*Done")
        self.assertNotIn(KEY, proxy.output)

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
        self.assertTrue(proxy.chat().text.startswith("<details>"))


class Stopping(ProxyTest):
    def test_kill_9_right_after_the_finish_chunk_and_a_shared_store(self):
        first, item = self.launch(), call()
        self.start()
        self.deepseek.will(Say("R1", calls=[item], after=-1, then=Silence()))
        stream = first.begin(user(), until='"finish_reason":"tool_calls"')
        first.kill()
        stream.stop()
        self.assertEqual(self.restored(user(), assistant("", item), result(item)), ["R1"])

    @posix_only
    def test_running_answers_finish_unless_the_signal_comes_twice(self):
        proxy, gate = self.launch(), Gate()
        self.deepseek.will(Say("Hm.", "Done.", after=2, then=gate), Say("Hm.", "Never.", after=2, then=Silence()))
        finishing, hanging = (proxy.begin(user(), until="Hm.") for _ in range(2))
        proxy.process.send_signal(signal.SIGINT)
        proxy.wait_for("Waiting for 2 running answer")
        with self.assertRaises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", proxy.port))
        gate.set()
        self.assertTrue(finishing.finish().is_done)
        proxy.process.send_signal(signal.SIGINT)
        self.assertIn("stopped before the answer ended", hanging.finish().error["message"])
        self.assertEqual(proxy.wait(), 0)

    def test_the_wait_is_bounded(self):
        self.start({"shutdown_grace": 0.05})
        self.deepseek.will(Say("Hm.", "Never.", after=2, then=Silence()))
        stream = self.client.begin(user(), until="Hm.")
        self.stop()
        self.assertEqual(stream.finish().error["code"], "shutting_down")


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
