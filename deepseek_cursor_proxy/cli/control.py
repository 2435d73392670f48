"""Commands that reach a proxy while it runs: `status`, `stop`, --clear-reasoning-cache and --reset-access."""

import glob
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from ..errors import SetupError
from ..reasoning import original
from ..reasoning.stored import ReplyStore
from ..server import access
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
    state = run.state() if run else {}
    report: JsonObject = report_of(run, state) if run else {"running": False}
    if as_json:
        say_json(report)
    elif not run:
        say("The proxy is not running. Start it with `deepseek-cursor-proxy`, or with `deepseek-cursor-proxy setup`.")
    else:
        cost, left, problem = report["cost_today_usd"], report["budget_left_usd"], report["problem"]
        facts = {
            "Status": report["status_url"],
            "Base URL": report["base_url"] or "there is none now",
            "API key": key_to_enter(report, state),
            "Models": ", ".join(report["models"]),
            "Today": ""
            if cost is None
            else dollars(cost) + ("" if left is None else f", and {dollars(left)} of the budget is left"),
            "Balance": "; ".join(f"{one['amount']} at {one['provider']}" for one in report["balances"]),
            "Problem": problem and f"{problem['title']}. {problem['advice']}",
        }
        say(f"deepseek-cursor-proxy {report['version']} is running{report['state'] and ': '}{report['state']}")
        say(*(f"  {label + ':':<10} {text}" for label, text in facts.items() if text))
    return 0 if run else 1


def report_of(run: Running, state: JsonObject) -> JsonObject:
    """What `status --json` prints. An earlier release's state lacks some of it."""
    problems = [{"title": one["title"], "advice": one["advice"]} for one in members(state, "notices")]
    if advice := running.version_problem(state):
        problems.insert(0, {"title": "Another release is running", "advice": advice})
    spent, limit = state.get("spent_today_usd"), member(state, "budget").get("limit_usd")
    return {
        "running": True,
        "version": state.get("version"),
        "state": member(state, "state").get("words", ""),
        "status_url": f"http://{run.address}/status",
        "base_url": state.get("base_url") or None,
        "token": (access.stored_token(Path(run.store)) or None) if run.store and state.get("uses_token") else None,
        "api_key": state.get("api_key"),
        "models": state.get("models", []),
        "cost_today_usd": spent,
        "budget_left_usd": round(max(limit - spent, 0), 10) if limit and spent is not None else None,
        "balances": [{name: one[name] for name in ("provider", "amount")} for one in members(state, "balances")],
        "problem": problems[0] if problems else None,
    }


def key_to_enter(report: JsonObject, state: JsonObject) -> str:
    """The token alone if it serves every provider. The state's own words leave the token out."""
    token, words = report["token"] or "", report["api_key"] or ""
    return (
        token
        if token and state.get("holds_main_key")
        else words.replace(access.HIDDEN_TOKEN, token or access.HIDDEN_TOKEN)
    )


def stop(flags: Mapping[str, str]) -> int:
    if not (run := running.find(flags)):
        say("The proxy is not running.")
        return 0
    if answers := len(run.state().get("running", ())):
        say(f"Waiting for {answers} running answer(s).")
    run.stop()
    say(f"The proxy on {run.address} has stopped.")
    return 0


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
                f"Cannot clear the store {database.path}: {error}. Stop the proxy and try again."
            ) from None
    say(f"Cleared the reasoning of {count} replies from {database.path}.")
    for copy in database.path.parent.glob(f"{glob.escape(database.path.name)}.damaged-*"):
        say(f"{copy} is a damaged copy, and may still hold reasoning. Delete it if you do not need it.")


def reset_access(settings: Settings) -> None:
    try:
        access.reset(settings.reasoning_content_path)
    except OSError as error:
        raise SetupError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    if settings.access_token:
        say("Access is reset, but the access_token setting still decides who may call.")
    elif settings.held_key:
        say("The old token no longer works. `deepseek-cursor-proxy status` shows the new one.")
    else:
        say("Access is reset. The next API key that DeepSeek answers through the public URL will own it.")


def warn_of_another_store(flags: Mapping[str, str], settings: Settings) -> None:
    """Erasing acts only on the store that the user's settings name, and never on one that was merely found."""
    with suppress(SetupError):
        if (run := running.find(flags)) and run.store and Path(run.store) != settings.reasoning_content_path:
            say(f"The running proxy has another store. To reach it, add --reasoning-content-path {run.store}")
