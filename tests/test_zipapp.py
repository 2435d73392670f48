"""The zipapp's bytecode. tests/test_command.py serves a chat from the zipapp."""

import subprocess
import sys
import tempfile
import unittest
import zipfile
from pathlib import Path

from deepseek_cursor_proxy import __version__

from .support.harness import ROOT

ASK = "import sys; sys.path.insert(0, sys.argv[1]); from deepseek_cursor_proxy import errors; "


class Bytecode(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.archive = Path(folder.name, "proxy.pyz")
        subprocess.run([sys.executable, "-S", ROOT / ".ci" / "build_zipapp.py", cls.archive], check=True)
        with zipfile.ZipFile(cls.archive) as archive:
            cls.files = {name: archive.read(name) for name in archive.namelist()}

    def output_of(self, *arguments):
        command = [sys.executable, "-I", "-S", *arguments]
        done = subprocess.run(command, cwd=self.archive.parent, stdin=subprocess.DEVNULL, capture_output=True)
        return (done.stdout + done.stderr).decode(errors="replace").strip()

    def test_every_module_has_bytecode_and_the_building_python_uses_it(self):
        modules = {f"{name}c" for name in self.files if name.endswith(".py") and name != "__main__.py"}
        self.assertEqual({name for name in self.files if name.endswith(".pyc")}, modules)
        self.assertRegex(self.output_of("-c", ASK + "print(errors.__file__)", self.archive), r"errors\.pyc$")

    def test_another_version_of_python_takes_the_source(self):
        foreign = self.archive.with_name("foreign.pyz")
        with zipfile.ZipFile(foreign, "w") as archive:
            for name, data in self.files.items():
                archive.writestr(name, b"\x01\x0c" + data[2:] if name.endswith(".pyc") else data)
        self.assertIn(__version__, self.output_of(foreign, "--version"))

    def test_a_logged_traceback_shows_the_source_and_no_path_of_the_builder(self):
        failing = "import traceback\ntry: errors.ProxyError.__str__(None)\nexcept Exception: traceback.print_exc()"
        output = self.output_of("-c", ASK + failing, self.archive)
        self.assertRegex(output, r'File "deepseek_cursor_proxy/errors.py", line \d+, in __str__\s+return self\.')
