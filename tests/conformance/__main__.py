"""Runs the checks with loopback as their only network, so that no real client or bridge can call home.

Arguments go to unittest, such as `-k bridge`.
"""

import os
import socket
import struct
import subprocess
import sys
import unittest

NEW_NETWORK = ("unshare", "--map-root-user", "--net")


def can_isolate():
    return sys.platform == "linux" and subprocess.run([*NEW_NETWORK, "true"], capture_output=True).returncode == 0


def raise_loopback():
    import fcntl

    set_flags, up = 0x8914, 1
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up))


if sys.argv[1:2] == ["--inside"]:
    del sys.argv[1]
    raise_loopback()
elif can_isolate():
    os.execvp(NEW_NETWORK[0], [*NEW_NETWORK, sys.executable, "-m", __package__, "--inside", *sys.argv[1:]])

for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
discover = ["discover", "--verbose", "-t", ".", "-s", "tests/conformance", "-p", "check_*.py"]
unittest.main(module=None, argv=["conformance", *discover, *sys.argv[1:]])
