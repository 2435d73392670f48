"""Tailscale Funnel: a free account, a name that stays, and TLS that ends on this machine."""

import re
from collections.abc import Mapping

from . import MAX_PROBLEM_CHARS, Report, Target, TunnelProgram

_ADMIN = "https://login.tailscale.com/admin"

# Words of the error, whether a restart is useless, and the remedy. At login, Tailscale may start after us.
_ERRORS = (
    ("HTTPS must be enabled", True, f"Funnel needs HTTPS certificates. Enable them at {_ADMIN}/dns."),
    (
        '"funnel" node attribute not set',
        True,
        f"Your tailnet does not let this machine use Funnel. Give it the `funnel` attribute at {_ADMIN}/acls.",
    ),
    ("shields-up is enabled", True, "Tailscale blocks incoming connections. Run `tailscale set --shields-up=false`."),
    ("Use 'sudo tailscale", True, "Only root may use Tailscale here. Run `sudo tailscale set --operator=$USER` once."),
    (
        "listener already exists",
        False,
        "Tailscale already serves something on port 443. `tailscale funnel status` shows what. Stop that program,"
        " or run `tailscale funnel reset`, which ends all that this machine serves through Tailscale.",
    ),
    (
        "failed to connect to local tailscale",
        False,
        "Tailscale is not running. Open its app, or on Linux run `sudo systemctl start tailscaled`.",
    ),
    ("Tailscale is stopped", False, "Tailscale is switched off. Run `tailscale up`."),
    ("Logged out", False, "Tailscale is logged out. Run `tailscale up`."),
)


class Tailscale(TunnelProgram):
    """The tunnel program `tailscale`."""

    name = "tailscale"
    how_to_install = (
        "Install it from https://tailscale.com/download, and log in. On macOS, also install its command from the"
        " app's settings."
    )
    trade_off = (
        "needs a free account, keeps its address, has no known monthly limit, and no relay can read your code;"
        " but it can be slow, or say that it is on while it is not"
    )
    install_commands: Mapping[str, str] = {
        "darwin": "brew install --cask tailscale-app",
        "win32": "winget install Tailscale.Tailscale",
        "linux": "curl -fsSL https://tailscale.com/install.sh | sh",
    }

    def arguments(self, target: Target, fixed_url: str | None, failed_starts: int) -> list[str]:
        # Without --bg the funnel ends with its process, so it never leads to whatever takes our port next.
        return ["funnel", f"http://{target.address}"]

    def read_line(self, line: str, report: Report) -> Report:
        line = line.strip()
        for words, is_fatal, remedy in _ERRORS:
            if words.lower() in line.lower():
                return Report(problem=remedy, is_fatal=is_fatal)
        if link := re.search(r"https://\S+/f/funnel\S*", line):
            return Report(link=link[0], problem=f"Switch Tailscale Funnel on at {link[0]} and the proxy goes on.")
        if line == "Success.":
            return Report()
        if line == "Available on the internet:":  # The URL follows. Under any other heading it is not public.
            return Report(is_connected=True)
        if report.is_connected and not report.url and line.startswith("https://"):
            return report._replace(url=line.split()[0].rstrip("/"))
        is_explained = report.link or any(report.problem == remedy for _, _, remedy in _ERRORS)
        if line and not report.is_connected and not is_explained:
            return report._replace(problem=line[:MAX_PROBLEM_CHARS])
        return report


PROGRAM = Tailscale()
