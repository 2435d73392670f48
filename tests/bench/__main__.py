"""Prints the table of docs/performance.md, and exits 1 if the proxy is over a limit."""

import argparse
import platform
import sys

from ..support.harness import ROOT
from . import growth
from .contenders import PEERS, install_peers
from .measures import Bench

MEASURES = ("requests", "mirror", "upload", "store", "chunks", "streams", "start", "growth")


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def show(row, names):
    """Print a row, and return whether the proxy is within its limit."""
    figure = row.values["proxy"] / row.values[row.baseline] if row.baseline else row.values["proxy"]
    cells = [f"{number(row.values[name])} {row.unit}".strip() if name in row.values else "" for name in names]
    ratio = f"{figure:.2f} × {row.baseline}" if row.baseline else ""
    limit = f"{row.limit} {'×' if row.baseline else row.unit}".strip() + ("" if figure <= row.limit else " MISSED")
    print("|", " | ".join((row.label, *cells[:2], ratio, limit, *cells[2:])), "|", flush=True)
    return figure <= row.limit


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--only", choices=MEASURES, action="append", help="run this measure; may be repeated")
    parser.add_argument("--peers", action="store_true", help=f"install and run {' and '.join(PEERS)} too")
    parser.add_argument("--short", action="store_true", help="stop at 200 rounds instead of 2,000")
    options = parser.parse_args()
    names, peers = ["floor", "proxy"], None
    if options.peers:
        names, peers = [*names, *PEERS], ROOT / ".venv-peers"
        install_peers(peers)
    bench = Bench(names, peers, 200 if options.short else 2000)
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}\n")
    print("|", " | ".join(("Measure", "Floor", "Proxy", "Ratio", "Limit", *names[2:])), "|")
    print("|---" * (3 + len(names)) + "|")
    measures = [growth.rows if name == "growth" else getattr(bench, name) for name in options.only or MEASURES]
    verdicts = [show(row, names) for measure in measures for row in measure()]
    return 0 if all(verdicts) else 1


sys.exit(main())
