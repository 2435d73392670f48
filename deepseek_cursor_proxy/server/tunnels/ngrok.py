"""ngrok: its command line, log, local API and error codes."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...errors import UpstreamError
from ...system import processes
from ...system.connections import Fetched, ask_locally, fetch
from ...system.jsontext import as_text, member, members, parse_object
from . import MAX_PROBLEM_CHARS, Report, Target, TunnelProgram

AUTHTOKEN_PAGE = "https://dashboard.ngrok.com/get-started/your-authtoken"
_ADD_TOKEN = f"Copy it from {AUTHTOKEN_PAGE}, and run `ngrok config add-authtoken TOKEN`."
_FREE_DOMAINS = (".ngrok-free.dev", ".ngrok-free.app")
_USED_UP = (725, 727)  # The month's bytes, and its requests.

# Codes, whether a restart is useless, and the remedy. The wording of ngrok's own messages changes.
_ERRORS = (
    ((4018,), True, f"ngrok needs the authtoken of a free account. {_ADD_TOKEN}"),
    (
        (105, 106, 107),
        True,
        f"ngrok's authtoken is wrong or revoked. {_ADD_TOKEN} Check NGROK_AUTHTOKEN too.",
    ),
    ((120, 121), True, "This ngrok is too old. Run `ngrok update`."),
    (
        (313, 314, 319, 320),
        True,
        "Your ngrok account cannot use that name. Remove ngrok_url, or give your own domain.",
    ),
    ((15013,), True, "Your ngrok account has no domain yet. Get one at https://dashboard.ngrok.com/domains."),
    (
        (9009,),
        True,
        "ngrok's free plan does not work through an HTTP proxy. Unset http_proxy, or use --tunnel cloudflared.",
    ),
    ((9040,), True, "ngrok refuses this network's address. Use --tunnel cloudflared."),
    (
        (108, 18021),
        False,
        "Your account runs too many copies of ngrok. Stop one at https://dashboard.ngrok.com/agents.",
    ),
    (
        (334,),
        False,
        "Another copy of ngrok already serves this URL. Stop it, here or at https://dashboard.ngrok.com/agents.",
    ),
    (
        _USED_UP,
        False,
        "This month's ngrok allowance is used up. Wait, upgrade the plan, or use --tunnel tailscale or cloudflared.",
    ),
    ((702, 734), False, "ngrok's limit for one minute is reached. Wait a minute."),
    ((3200,), False, "No running ngrok serves this URL. Start the proxy, and use the Base URL that it prints."),
    (
        (8012, 3004),
        False,
        "ngrok gets no answer from the port that it forwards to. Check that the proxy listens there.",
    ),
    (
        (6024,),
        False,
        "ngrok showed its warning page for browsers. Send the header ngrok-skip-browser-warning: 1.",
    ),
)


def _code_in(text: str) -> int | None:
    found = re.search(r"ERR_NGROK_(\d{1,6})", text)
    return int(found[1]) if found else None


def explain(text: str) -> tuple[str, bool] | None:
    """The remedy for the ERR_NGROK_ code in `text`, and whether the fault is fatal."""
    code = _code_in(text)
    for codes, is_fatal, remedy in _ERRORS:
        if code in codes:
            return f"{remedy} (ERR_NGROK_{code})", is_fatal
    return None


def ask_health(origin: str) -> tuple[Fetched, str]:
    """What a public URL answers at /healthz, and the number of ngrok's error if ngrok answers in its place."""
    answer = fetch(f"{origin}/healthz", {"ngrok-skip-browser-warning": "1"}, timeout=20)
    return answer, answer.response.getheader("ngrok-error-code", "").removeprefix("ERR_NGROK_")


def _redacted(text: str) -> str:
    """One short line without the authtoken, which some of ngrok's errors repeat."""
    text = re.sub(r"(?i)(authtoken:?\s*[:=]\s*)\S+|\b[0-9A-Za-z]{20,}_[0-9A-Za-z]{15,}\b", r"\1[redacted]", text)
    token = os.environ.get("NGROK_AUTHTOKEN")
    return " ".join((text.replace(token, "[redacted]") if token else text).split())[:MAX_PROBLEM_CHARS]


def has_authtoken() -> bool:
    """`ngrok config check` prints the path of ngrok's config file."""
    with suppress(OSError):
        path = re.search(r"(?m) at (.+?)\s*$", processes.run("ngrok", "config", "check").stdout)
        if path and re.search(rb"(?m)^\s*authtoken:[ \t]*[\"']?\w", Path(path[1]).read_bytes()):
            return True
    return bool(os.environ.get("NGROK_AUTHTOKEN"))


def add_authtoken(token: str) -> str:
    """Returns ngrok's complaint, if it has one."""
    done = processes.run("ngrok", "config", "add-authtoken", token)
    return _redacted((done.stdout + done.stderr).replace(token, "[redacted]")) or "it failed" if done.returncode else ""


class Ngrok(TunnelProgram):
    """The tunnel program `ngrok`."""

    name = "ngrok"
    how_to_install = "Install it from https://ngrok.com/download, or use --tunnel cloudflared, which needs no account."
    trade_off = "needs a free account, and its address stays the same; the free plan carries 1 GB a month"
    install_commands: Mapping[str, str] = {
        "darwin": "brew install ngrok",
        "win32": "winget install ngrok -s msstore",
        "linux": "sudo snap install ngrok",
    }

    def arguments(self, target: Target, fixed_url: str | None, failed_starts: int) -> list[str]:
        logging = ["--log", "stdout", "--log-format", "json", "--log-level", "info"]
        url = ["--url", fixed_url] if fixed_url else []
        # The inspector would hand every request, with its API key, to any local program.
        return ["http", f"http://{target.address}", *logging, "--inspect=false", *url]

    def read_line(self, line: str, report: Report) -> Report:
        entry = parse_object(line)
        message = as_text(entry.get("msg"))
        if message == "starting web service":  # Not always on 4040: another copy of ngrok may hold that port.
            return report._replace(api=as_text(entry.get("addr")).replace("0.0.0.0", "127.0.0.1"))
        if message == "started tunnel":
            return report._replace(url=as_text(entry.get("url")), is_connected=True, problem="", is_used_up=False)
        if message in ("client session established", "tunnel session started"):
            return report._replace(is_connected=True, problem="")
        if message == "failed to reconnect session":  # Without a network it stays alive, and keeps trying.
            report = report._replace(is_connected=False)
        if _code_in(line) in _USED_UP:
            report = report._replace(is_used_up=True)
        if report.is_fatal:
            return report
        if explained := explain(line):
            return report._replace(problem=explained[0], is_fatal=explained[1])
        if entry.get("lvl") in ("eror", "err", "error", "crit"):
            return report._replace(problem=_redacted(f"{message}: {as_text(entry.get('err'))}"))
        if line.startswith("ERROR:") and not report.problem:
            return report._replace(problem=_redacted(line))
        return report

    def public_url(self, api: str, port: int) -> str:
        urls = []
        for path in ("/api/endpoints", "/api/tunnels"):  # The first is newer.
            listing = ask_locally(api, path)
            for entry in members(listing, "endpoints") or members(listing, "tunnels"):
                target = as_text(member(entry, "upstream").get("url") or member(entry, "config").get("addr"))
                url = as_text(entry.get("url") or entry.get("public_url"))
                if url and target.rstrip("/").rpartition(":")[2] == str(port):
                    urls.append(url)
            if urls:
                return max(urls, key=lambda url: url.startswith("https:"))
        return ""

    def is_used_up(self, url: str) -> bool | None:
        """ngrok tells the caller, and need not tell its own program. So only a request to our URL finds out."""
        if not url.endswith(_FREE_DOMAINS):  # A paid plan has no such limit, and may bill the request.
            return None
        try:
            _, code = ask_health(url)
        except UpstreamError:
            return None
        if code in map(str, _USED_UP):
            return True
        return None if code else False


PROGRAM = Ngrok()
