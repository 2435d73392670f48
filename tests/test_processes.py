"""Helper programs: where they are found, what is read from them, and that they end with the proxy."""

import ctypes
import io
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from contextlib import closing
from pathlib import Path
from unittest import mock

from deepseek_cursor_proxy.backends.bridge import process as bridge
from deepseek_cursor_proxy.backends.bridge.process import find_launcher
from deepseek_cursor_proxy.errors import SetupError, UpstreamError
from deepseek_cursor_proxy.system import processes

from .support.harness import ROOT, install_script, posix_only
from .support.loopback import eventually

windows_only = unittest.skipUnless(os.name == "nt", "needs Windows")

# Starts a child that holds the output pipe and a connection to the test, which closes only when that child ends.
WITH_A_CHILD = """
import subprocess, sys
child = "import socket, sys; sock = socket.create_connection(('127.0.0.1', int(sys.argv[1]))); sock.recv(1)"
subprocess.Popen([sys.executable, "-S", "-c", child, sys.argv[1]], stdout=sys.stdout).wait()
"""
PROXY = """
import os, pathlib, sys
from deepseek_cursor_proxy.system.processes import Helper
Helper(sys.argv[2:], os.environ, print, temporary_folder=pathlib.Path(sys.argv[1])).has_ended.wait()
"""


def python(code, *arguments):
    return [sys.executable, "-S", "-c", code, *map(str, arguments)]


class InAFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name).resolve()


class Finding(InAFolder):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)
        path = os.pathsep.join(("", ".", "relative", str(self.folder / "bin")))
        self.patch(mock.patch.dict(os.environ, PATH=path, CURSOR_SDK_BRIDGE_BIN=""))
        self.patch(mock.patch.object(processes, "_OWN_FOLDER", self.folder / "own"))
        self.patch(mock.patch("importlib.util.find_spec", return_value=None))  # No cursor-sdk is installed.

    def patch(self, patcher):
        patcher.start()
        self.addCleanup(patcher.stop)

    def install(self, folder, name="ngrok"):
        return str(install_script(self.folder / folder, name, "this"))

    def test_the_current_folder_is_not_searched_even_if_path_names_it(self):
        self.install(".")
        self.install("relative")
        self.assertIsNone(processes.find_program("ngrok"))

    def test_a_program_in_the_current_folder_is_explained(self):
        ignored = self.install(".")
        message = processes.explain_missing("ngrok", "Install it.")
        self.assertIn(f"{ignored} is not used", message)
        self.assertIn(str(self.folder / "own"), message)

    def test_a_program_beside_the_proxy_is_found_but_path_wins(self):
        for folder in ("own", "bin"):
            self.assertEqual(self.install(folder), processes.find_program("ngrok"))

    def test_a_file_that_cannot_be_run_is_passed_over(self):
        (self.folder / "bin").mkdir()
        (self.folder / "bin" / "ngrok").write_text("no permission to run it, and no extension")
        self.assertIsNone(processes.find_program("ngrok"))

    def test_a_bridge_in_the_current_folder_is_refused(self):
        self.install(".", "cursor-sdk-bridge")
        for named, words in (("", "never taken from the current folder"), ("cursor-sdk-bridge", "not a program")):
            os.environ["CURSOR_SDK_BRIDGE_BIN"] = named
            with self.subTest(named), self.assertRaisesRegex(SetupError, words):
                find_launcher()

    def test_a_bridge_is_found_on_path(self):
        self.assertEqual(self.install("bin", "cursor-sdk-bridge"), find_launcher())

    def test_a_bridge_that_the_user_names_by_its_path_may_be_anywhere(self):
        os.environ["CURSOR_SDK_BRIDGE_BIN"] = os.path.join(".", "mine")
        self.assertEqual(self.install(".", "mine"), find_launcher())


class Reading(InAFolder):
    def output_of(self, command):
        lines = []
        with closing(processes.Helper(command, os.environ, lines.append)) as helper:
            self.assertTrue(helper.has_ended.wait(30))
        return [line.strip() for line in lines]

    def test_a_huge_line_is_cut_and_the_next_is_whole(self):
        limit = processes.MAX_LINE_CHARS
        for length in (limit, limit + 1, 100 * limit):
            lines = list(processes.bounded_lines(io.StringIO("x" * length + "\nnext\nlast")))
            self.assertEqual(lines, ["x" * limit, "next\n", "last"])

    def test_output_and_errors_are_read_to_the_end_even_if_they_are_not_utf_8(self):
        code = r"import os; os.write(1, b'out\xff\n'); os.write(2, b'error\n')"
        self.assertEqual(self.output_of(python(code)), ["out\ufffd", "error"])

    def test_a_helper_runs_in_its_own_folder(self):
        code = "import os, sys; print(os.path.samefile('.', os.path.dirname(sys.argv[1])))"
        self.assertEqual(self.output_of(python(code, sys.executable)), ["True"])

    def test_a_program_that_cannot_start_raises(self):
        with self.assertRaises(OSError):
            processes.Helper([str(self.folder / "absent")], os.environ, print)

    @windows_only
    def test_a_helper_has_no_window(self):
        code = "import ctypes; print(ctypes.windll.kernel32.GetConsoleWindow())"
        with mock.patch("subprocess.Popen", wraps=subprocess.Popen) as popen:
            self.assertEqual(self.output_of(python(code)), ["0"])
        # Wine without a display never opens a window, so there only the flag shows it.
        self.assertTrue(popen.call_args.kwargs["creationflags"] & subprocess.CREATE_NO_WINDOW)

    @windows_only
    def test_a_cmd_launcher_gets_its_arguments_as_text(self):
        launcher = self.folder / "show.cmd"
        launcher.write_text("@echo %1\n@echo %2\n")
        self.assertEqual(self.output_of([str(launcher), "Tom&Jerry", "a b"]), ['"Tom&Jerry"', '"a b"'])


class Ending(InAFolder):
    def setUp(self):
        super().setUp()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(self.listener.close)
        self.listener.settimeout(30)
        self.command = python(WITH_A_CHILD, self.listener.getsockname()[1])

    def child(self):
        connection, _ = self.listener.accept()
        self.addCleanup(connection.close)
        connection.settimeout(10)
        return connection

    def assertEnds(self, child):
        try:
            self.assertEqual(child.recv(1), b"")
        except ConnectionResetError:
            self.assertEqual(os.name, "nt", "only Windows resets the connection of a killed process")

    def test_closing_a_helper_ends_its_children(self):
        with closing(processes.Helper(self.command, os.environ, print)) as helper:
            child = self.child()
        self.assertTrue(helper.has_ended.is_set())
        self.assertEnds(child)

    def test_the_children_of_a_helper_that_dies_end_too(self):
        helper = processes.Helper(self.command, os.environ, print)
        self.addCleanup(helper.close)
        child = self.child()
        helper._process.kill()
        self.assertTrue(helper.has_ended.wait(10))
        self.assertEnds(child)

    def test_killing_the_proxy_ends_its_helpers(self):
        temporary = self.folder / "temporary files"
        temporary.mkdir()
        with subprocess.Popen(python(PROXY, temporary, *self.command), cwd=ROOT) as proxy:
            try:
                child = self.child()
            finally:
                proxy.kill()
        self.assertEnds(child)
        if os.name != "nt":
            eventually(lambda: not temporary.exists())

    @posix_only
    def test_a_helper_is_asked_to_stop_and_killed_if_it_does_not(self):
        lines = []
        script = "trap 'echo asked' TERM; echo ready; while :; do sleep 60 & wait; done"
        helper = processes.Helper(["/bin/sh", "-c", script], os.environ, lines.append)
        eventually(lambda: lines)
        helper.close(patience=0.2)
        self.assertTrue(helper.has_ended.is_set())
        self.assertIn("asked\n", lines)


class TheBridge(InAFolder):
    def supervise(self):
        launcher = install_script(self.folder, "bridge", "tests.support.bridge", self.folder, "new")
        with mock.patch.dict(os.environ, CURSOR_SDK_BRIDGE_BIN=str(launcher)):
            supervisor = bridge.Supervisor()
        self.addCleanup(supervisor.close)
        return supervisor

    def test_a_bridge_that_hangs_is_stopped_and_its_folder_deleted(self):
        answers = iter([True])  # It answers one check, and then no more.
        with (
            mock.patch.object(bridge, "_CHECK_SECONDS", 0.01),
            mock.patch.object(bridge.Bridge, "is_responsive", lambda self: next(answers, False)),
        ):
            first = self.supervise()._bridge
            self.assertTrue(first.has_ended.wait(30))
        eventually(lambda: not first.workspace.exists())

    def test_a_bridge_that_cannot_start_again_is_reported_with_its_last_words(self):
        supervisor = self.supervise()
        install_script(self.folder, "bridge", "no_such_module")
        supervisor.bridge().close()
        with self.assertLogs(bridge.log), self.assertRaisesRegex(UpstreamError, "did not become ready.*no_such_module"):
            supervisor.bridge()


@unittest.skipUnless(os.name == "nt", "needs Windows")
class JobObject(unittest.TestCase):
    def test_its_structure_has_the_size_that_windows_declares(self):
        self.assertEqual(ctypes.sizeof(processes._JobLimits), {4: 112, 8: 144}[ctypes.sizeof(ctypes.c_void_p)])
