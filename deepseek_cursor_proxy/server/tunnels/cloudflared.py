"""A Cloudflare quick tunnel: no account, and a new name at every start."""

import re
from collections.abc import Mapping
from contextlib import suppress

from ...system.connections import ask_locally
from ...system.files import beside, create_private
from ...system.jsontext import as_text
from . import MAX_PROBLEM_CHARS, Report, Target, TunnelProgram


class Cloudflared(TunnelProgram):
    """The tunnel program `cloudflared`."""

    name = "cloudflared"
    how_to_install = "Install it from https://github.com/cloudflare/cloudflared/releases."
    trade_off = "needs no account, but its address changes at each start, and must then be entered in Cursor again"
    install_commands: Mapping[str, str] = {
        "darwin": "brew install cloudflared",
        "win32": "winget install Cloudflare.cloudflared",
        "linux": "add the package from https://pkg.cloudflare.com",
    }

    def arguments(self, target: Target, fixed_url: str | None, failed_starts: int) -> list[str]:
        # Ingress rules in the user's own config file would win over --url, and could publish another service.
        config = beside(target.store.absolute(), "cloudflared.yml")
        with suppress(FileExistsError):
            create_private(config, b"{}\n")
        # A quick tunnel uses QUIC and never falls back by itself, but many networks block UDP.
        protocol = ["--protocol", "http2"] if failed_starts % 2 else []
        options = ["--no-autoupdate", "--metrics", "127.0.0.1:0", "--grace-period", "1s"]
        return ["tunnel", "--config", str(config), *options, *protocol, "--url", f"http://{target.address}"]

    def read_line(self, line: str, report: Report) -> Report:
        if "Registered tunnel connection" in line:  # The URL is printed before it works.
            return report._replace(is_connected=True, problem="")
        if metrics := re.search(r"Starting metrics server on (\S+:\d+)", line):
            return report._replace(api=metrics[1])
        if problem := re.search(r"\b(?:ERR|FTL) (.*)|(failed to .*)", line):
            # After a connection has worked, cloudflared gets time to reconnect, because a restart changes the URL.
            is_udp_blocked = not report.is_connected and bool(re.search(r"(?i)failed to dial .*\bquic\b", line))
            text = (problem[1] or problem[2] or "").strip()[:MAX_PROBLEM_CHARS]
            return report._replace(problem=text, needs_restart=report.needs_restart or is_udp_blocked)
        # api.trycloudflare.com is the service that it calls.
        if url := re.search(r"https://(?!api\.)[a-z0-9-]+\.trycloudflare\.com", line):
            return report._replace(url=url[0])
        return report

    def public_url(self, api: str, port: int) -> str:
        hostname = ask_locally(api, "/ready") and as_text(ask_locally(api, "/quicktunnel").get("hostname"))
        return f"https://{hostname}" if hostname else ""


PROGRAM = Cloudflared()
