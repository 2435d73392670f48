"""Entry point of `python -m` and of the zipapp. Any Python must be able to parse this file."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("deepseek-cursor-proxy needs Python 3.10 or newer.")

from deepseek_cursor_proxy.cli import main

sys.exit(main())
