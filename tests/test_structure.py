"""Imports point one way, the core does no I/O, only the standard library is used, and a chat's path is short."""

import ast
import sys
import threading
import unittest
from pathlib import Path

from .support.client import CURSOR, result, system, user
from .support.deepseek import Say, call
from .support.harness import ROOT, ProxyTest
from .support.loopback import eventually

PACKAGE = ROOT / "deepseek_cursor_proxy"
# A part may import only from itself and from the parts before it.
ORDER = (
    "__init__ errors system store chat models settings clients reasoning outcome backends usage pipeline server cli"
    " __main__"
)
PURE = (
    *("errors", "chat", "outcome", "models/", "clients/", "backends/completions/repairs/"),
    *(f"backends/completions/{name}" for name in ("tools", "schemas", "body", "stream", "refusals")),
    *(f"backends/bridge/{name}" for name in ("answer", "levels", "seen", "prompt", "rpc")),
    *(f"reasoning/{name}" for name in ("fingerprints", "ladder", "pieces", "missing", "format_1")),
)
DOES_IO = {"socket", "ssl", "http", "sqlite3", "subprocess", "threading", "logging"}
MAX_FILES_ON_A_CHATS_PATH = 40


def name_of(path):
    return path.relative_to(PACKAGE).with_suffix("").as_posix()


def imports(path):
    """The files of ours that a file imports, and the first name of each other module."""
    ours, others = set(), set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            others |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            others.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom):
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = (source / alias.name, source)
                files = (file for place in places for file in (place.with_suffix(".py"), place / "__init__.py"))
                ours.add(next(file for file in files if file.exists()))
    return ours, others


class Imports(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.imports = {path: imports(path) for path in PACKAGE.rglob("*.py")}

    def test_they_point_one_way_and_only_into_the_standard_library(self):
        def rank(path):
            return ORDER.split().index(name_of(path).split("/")[0])

        for path, (ours, others) in self.imports.items():
            with self.subTest(name_of(path)):
                self.assertEqual([name_of(other) for other in ours if rank(other) > rank(path)], [])
                self.assertEqual(others - {*sys.stdlib_module_names, PACKAGE.name}, set())

    def test_nothing_beneath_a_pure_module_does_io(self):
        for start in (path for path in self.imports if name_of(path).startswith(PURE)):
            beneath = [start]
            for path in beneath:
                ours, others = self.imports[path]
                beneath += ours.difference(beneath)
                self.assertEqual(others & DOES_IO, set(), f"{name_of(start)} has {name_of(path)} beneath it")


class OneRequest(ProxyTest):
    def test_a_streamed_step_of_an_agent_runs_in_few_files(self):
        files = set()
        threading.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename) if event == "call" else None)
        self.addCleanup(threading.setprofile, None)
        self.start({"tidy_interval": 600}, provider="deepseek")
        history = [system(), user()]
        for step in (1, 2):
            files.clear()
            answer = self.say(Say(calls=[item := call()]), *history, headers=CURSOR)
            history += [answer.turn, result(item)]
            self.assertLogged(f"(?s)( 200 .*){{{step}}}")
            eventually(lambda: self.proxy.service.connections[""].balance and not self.proxy.server.clients)
        ours = sorted(name_of(Path(file)) for file in files if Path(file).is_relative_to(PACKAGE))
        self.assertIn("backends/completions/attempts", ours)
        self.assertLessEqual(len(ours), MAX_FILES_ON_A_CHATS_PATH, ours)


if __name__ == "__main__":  # `make coverage` holds these files to 100%.
    print(",".join(f"{PACKAGE.name}/{start}*" for start in PURE))
