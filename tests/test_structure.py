"""Imports point one way, the core does no I/O, and only the standard library is used."""

import ast
import sys
import unittest

from .support.harness import ROOT

PACKAGE = ROOT / "deepseek_cursor_proxy"
# A part may import only from itself and from the parts before it.
ORDER = (
    "__init__ errors limits system families providers settings routes messages names clients reasoning backends"
    " usage pipeline tunnels web app commands cli __main__"
)
PURE = (
    *("messages", "families", "providers", "names"),
    "clients/",
    *(f"backends/chat/{name}" for name in ("tools", "schemas", "request", "stream", "refusals")),
    *(f"backends/chat/{name}" for name in ("repairs", "markup", "images", "context")),
    *(f"backends/cursor/{name}" for name in ("answer", "levels", "seen", "prompt", "rpc")),
    *(f"reasoning/{name}" for name in ("fingerprints", "ladder", "pieces", "missing", "format_1")),
)
DOES_IO = {"socket", "ssl", "http", "sqlite3", "subprocess", "threading", "pathlib", "logging"}


def imports(path):
    """The first name of each module that a file imports, and whether it is one of ours."""
    folder = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split(".")[0], False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0], False
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = (*folder[: len(folder) + 1 - node.level], *(node.module or alias.name).split("."))[0]
                yield name.replace("__version__", "__init__"), True


class Structure(unittest.TestCase):
    def test_imports_point_one_way_and_the_pure_modules_do_no_io(self):
        rank = ORDER.split().index
        for path in PACKAGE.rglob("*.py"):
            module = path.relative_to(PACKAGE).with_suffix("").as_posix()
            for name, is_ours in imports(path):
                with self.subTest(module=module, imports=name):
                    if is_ours:
                        self.assertLessEqual(rank(name), rank(module.split("/")[0]))
                    else:
                        self.assertIn(name, {*sys.stdlib_module_names, PACKAGE.name})
                    self.assertFalse(module.startswith(PURE) and name in DOES_IO)


if __name__ == "__main__":  # `make coverage` holds these files to 100%.
    print(",".join(f"{PACKAGE.name}/{start}*" for start in PURE))
