"""The real programs that `install.sh` installs. The files beside this one pin their versions."""

import os

from ...support.harness import ROOT

FOLDER = ROOT / ".venv-programs"
PATH = os.pathsep.join([str(FOLDER / "npm" / "node_modules" / ".bin"), str(FOLDER / "conda" / "bin"), os.defpath])


def environment(home, **variables):
    """An environment with those programs in it, and nothing of the developer's."""
    assert (FOLDER / "installed-model.sha256").exists(), "Run tests/conformance/install.sh first."
    return {"HOME": str(home), "TMPDIR": str(home), "PATH": PATH, **variables}


def template(name):
    """The text of a chat template, by its package and its name there, such as `trl/qwen3_8`."""
    package, _, stem = name.partition("/")
    return (FOLDER / "pypi" / f"{package}-templates" / f"{stem}.jinja").read_text(encoding="utf-8")
