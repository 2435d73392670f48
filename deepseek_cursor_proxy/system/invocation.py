"""Finds out how this user runs the proxy, so that messages can name commands that work for them."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from ..errors import NAME

# Where the package is imported from: a checkout, a site-packages folder, or the zipapp's file.
IMPORT_ROOT = Path(os.path.abspath(__file__)).parents[2]
PROGRAM_VARIABLE = "DEEPSEEK_CURSOR_PROXY_COMMAND"  # A proxy in the background has the answer from its starter.


def as_typed() -> str:
    """The installed script, Python with the zipapp, or Python with -m."""
    if inherited := os.environ.get(PROGRAM_VARIABLE):
        return inherited
    script = sys.argv[0]
    if IMPORT_ROOT.is_file():
        is_as_typed = Path(os.path.abspath(script)) == IMPORT_ROOT
        return f"{_python()} {_for_a_shell(script if is_as_typed else str(IMPORT_ROOT))}"
    if Path(script).stem == NAME:
        found = shutil.which(NAME)
        is_on_path = found and Path(found).resolve().parent == Path(script).resolve().parent  # Windows adds .exe.
        return NAME if is_on_path else _for_a_shell(script)
    return f"{_python()} -m deepseek_cursor_proxy"


def _python() -> str:
    path = re.sub(r"pythonw\.exe$", "python.exe", sys.executable)  # pythonw would show nothing.
    for name in (os.path.basename(sys.orig_argv[0]).removesuffix(".exe"), "python3", "python"):
        if name != "pythonw" and _is_found_by(name, path):
            return name
    return _for_a_shell(path)


def _is_found_by(name: str, path: str) -> bool:
    if not (found := shutil.which(name)):
        return False
    if sys.prefix != sys.base_prefix:  # A virtual environment's Python links to one that lacks its packages.
        return Path(found).absolute().parent == Path(path).absolute().parent
    return os.path.realpath(found) == os.path.realpath(path)


def _for_a_shell(path: str) -> str:
    """The home folder is left out where a shell allows it, because strangers can read some messages."""
    if sys.platform == "win32":
        return f'"{path}"' if re.search(r"[ &()^;,']", path) else path
    home = os.path.expanduser("~/")
    return f"~/{shlex.quote(path.removeprefix(home))}" if path.startswith(home) else shlex.quote(path)
