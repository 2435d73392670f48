"""Builds the zipapp with the standard library alone.

Python cannot keep bytecode for an archive, and would compile all of the source at every start. So bytecode lies beside
each module. Only the building Python's minor version can use it, and any other takes the source.
"""

import py_compile
import sys
import tempfile
import zipfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "deepseek_cursor_proxy"
SUFFIXES = (".py", ".html", ".css", ".js", ".json")
UNIX = 3


def bytecode(source: Path, name: str) -> bytes:
    """It is not checked against the source, since nobody edits an archive. Tracebacks call the file `name`."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "module.pyc")
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(str(source), str(compiled), name, doraise=True, optimize=0, invalidation_mode=mode)
        return compiled.read_bytes()


def contents() -> dict[str, bytes]:
    # The __main__.py that `zipapp -m` writes drops the exit status.
    files = {"__main__.py": (PACKAGE / "__main__.py").read_bytes()}
    for path in PACKAGE.rglob("*"):
        name = path.relative_to(PACKAGE.parent).as_posix()
        if path.suffix in SUFFIXES:
            files[name] = path.read_bytes()
        if path.suffix == ".py":
            files[f"{name}c"] = bytecode(path, name)
    return files


def build(target: Path) -> None:
    files = contents()
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in sorted(files.items()):
                entry = zipfile.ZipInfo(name)
                entry.create_system = UNIX  # By default it records the system that builds it.
                archive.writestr(entry, data)  # Uncompressed: no need for zlib.
    target.chmod(0o755)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
