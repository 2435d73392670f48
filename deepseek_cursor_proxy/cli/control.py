"""Commands that reach a proxy while it runs: `status`, `stop`, --clear-reasoning-cache and --reset-access."""

import glob
import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from .. import __version__
from ..errors import NAME, SetupError, command, counted
from ..reasoning import original
from ..reasoning.stored import ReplyStore
from ..server import access
from ..settings import sources
from ..settings.schema import Settings
from ..store import Database, StoreUnavailable
from ..system.jsontext import JsonObject, member, members
from ..system.terminal import say, say_json
from ..usage.costs import dollars
from ..usage.ledger import Ledger
from . import running
from .running import Running

LOCK_WAIT = 10  # In seconds. A running proxy holds the lock only for a moment.


def status(flags: Mapping[str, str], as_json: bool) -> int:
    run = running.find(flags)
    if as_json:
        say_json(_report(run, run.state()) if run else {"running": False})
    elif run:
        show(run, with_secrets=True)
    else:
        say(f"The proxy is not running. {command('start')} starts it, and {command('setup')} sets it up.")
    return 0 if run else 1


def show(run: Running, with_secrets: bool) -> None:
    """The token and the page's link are secrets."""
    state = run.state()
    report = _report(run, state)
    problem = report["problem"]
    facts = [
        ("Status", report["status_url"] if with_secrets else f"{command('status')} shows the page's link"),
        ("Base URL", report["base_url"] or "there is none now"),
        ("API key", key_to_enter(run, state) if with_secrets else report["api_key"]),
        ("Models", ", ".join(report["models"])),
        *(("Fallback", _fallback(one)) for one in report["fallbacks"]),
        ("Today", _spending(report["cost_today_usd"], report["budget_left_usd"])),
        ("Balance", "; ".join(f"{one['amount']} at {one['provider']}" for one in report["balances"])),
        ("Tunnel", _traffic(report["tunnel_bytes_this_month"], report["tunnel_requests_this_month"])),
        ("Problem", problem and f"{problem['title']}. {problem['advice']}"),
    ]
    say(f"{NAME} {report['version']} is running" + (f": {report['state']}" if report["state"] else ""))
    say(*(f"  {label + ':':<10} {text}" for label, text in facts if text))


def _report(run: Running, state: JsonObject) -> JsonObject:
    """What `status --json` prints."""
    found = [{"title": notice["title"], "advice": notice["advice"]} for notice in notices(state)]
    spent, limit = state.get("spent_today_usd"), member(state, "budget").get("limit_usd")
    return {
        "running": True,
        "version": state.get("version"),
        "state": member(state, "state").get("words", ""),
        "status_url": page_link(run, state),
        "base_url": state.get("base_url") or None,
        "token": token(run, state) or None,
        "api_key": state.get("api_key"),
        "models": state.get("models", []),
        "fallbacks": members(state, "fallbacks"),
        "cost_today_usd": spent,
        "budget_left_usd": round(max(limit - spent, 0), 10) if limit and spent is not None else None,
        "balances": [{"provider": one["provider"], "amount": one["amount"]} for one in members(state, "balances")],
        "tunnel_bytes_this_month": member(state, "tunnel_month").get("bytes", 0),
        "tunnel_requests_this_month": member(state, "tunnel_month").get("requests", 0),
        "problem": found[0] if found else None,
    }


def notices(state: JsonObject) -> list[JsonObject]:
    """Those of the proxy, after one that it cannot know of: an upgrade replaces the files, but not the process."""
    found = members(state, "notices")
    if (version := state.get("version", __version__)) == __version__:
        return found
    advice = f"It is {version}, and this command is {__version__}. {command('restart')} replaces it."
    return [{"tone": "bad", "kind": "", "title": "Another release is running", "advice": advice}, *found]


def page_link(run: Running, state: JsonObject) -> str:
    return state.get("page_link") or f"http://{run.address}/status"


def key_to_enter(run: Running, state: JsonObject) -> str:
    """The state's own words leave the token out."""
    words: str = state.get("api_key", "")
    if "hidden_token" not in state:  # It is of an earlier release.
        return token(run, state) or words
    return words.replace(state["hidden_token"], token(run, state) or state["hidden_token"])


def token(run: Running, state: JsonObject) -> str:
    return access.stored_token(Path(run.store)) if state.get("uses_token") else ""


def _fallback(fallback: JsonObject) -> str:
    since = time.strftime("%H:%M", time.localtime(fallback["since"]))
    return f"{fallback['model']} has answered in place of {fallback['provider']} since {since}"


def _spending(cost: float | None, left: float | None) -> str:
    if cost is None:
        return ""
    return dollars(cost) if left is None else f"{dollars(cost)}, and {dollars(left)} of the budget is left"


def _traffic(size: int, requests: int) -> str:
    if not requests:
        return ""
    return f"{size / 1e6:,.1f} MB in {counted(requests, 'request')} this month, by our count"


def stop(flags: Mapping[str, str]) -> int:
    if run := running.find(flags):
        run.stop()
        say(f"The proxy on {run.address} has stopped. {command('start')} runs it again.")
    else:
        say("The proxy is not running.")
    return 0


def erase(flags: Mapping[str, str], clears_reasoning: bool, resets_access: bool) -> int:
    """It acts only on the store that the user's settings name, and never on one that was merely found."""
    settings = sources.load(flags, os.environ)
    if clears_reasoning:
        clear_reasoning(settings)
    if resets_access:
        _reset_access(settings)
    mention_other_store(flags, settings)
    return 0


def mention_other_store(flags: Mapping[str, str], settings: Settings) -> None:
    with suppress(SetupError):
        if (run := running.find(flags)) and Path(run.store) != settings.reasoning_content_path:
            say(f"The running proxy has another store. To reach it, add --reasoning-content-path {run.store}")


def clear_reasoning(settings: Settings) -> None:
    with closing(Database(settings.reasoning_content_path, LOCK_WAIT)) as database:
        replies = ReplyStore(database, max_age=0, max_rows=0)
        try:
            count = replies.count()
            original.clear(database)
            Ledger(database).clear_titles()
            replies.clear()
        except StoreUnavailable as error:
            raise SetupError(
                f"Cannot clear the store {database.path}: {error}. Run {command('stop')}, and try again."
            ) from None
    say(f"Cleared the reasoning of {counted(count, 'turn')} from {database.path}.")
    for copy in database.path.parent.glob(f"{glob.escape(database.path.name)}.damaged-*"):
        say(f"{copy} is a damaged copy, and may still hold reasoning. Delete it if you do not need it.")


def _reset_access(settings: Settings) -> None:
    """The running proxy may hold a key that this terminal does not, so both kinds of access are named."""
    try:
        access.reset(settings.reasoning_content_path)
    except OSError as error:
        raise SetupError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    say(f"Access is reset. An old token or link to the status page no longer works; {command('status')} shows the new.")
    if settings.access_token:
        say("The access_token setting is unchanged, and still decides who may call.")
    elif not settings.held_key:
        say("If the proxy holds no API key, the next one that is answered through the public URL will claim it.")
