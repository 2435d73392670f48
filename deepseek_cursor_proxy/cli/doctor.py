"""Checks each step from Cursor to the model. It changes none of the user's data, and its output is safe to publish."""

import logging
import os
import platform
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import __version__
from ..chat import Caller
from ..errors import NAME, CheckFailed, CheckSkipped, ProxyError, SetupError, command, config_command, counted
from ..models import names, providers
from ..models.names import Offer
from ..models.routes import Route
from ..reasoning.stored import ReplyStore
from ..server.access import Gate
from ..server.listener import cannot_listen
from ..server.tunnels.supervisor import explain_missing
from ..settings.routes import offer_of
from ..settings.schema import Settings
from ..store import Database, StoreUnavailable
from ..system import processes
from ..system.jsontext import JsonObject, member
from ..system.terminal import ask_secret, redact, say
from . import checks, control, running
from .launch import checked
from .proof import Finding, prove
from .running import Running

_FAULTS = (SetupError, ProxyError, StoreUnavailable, OSError)
_OTHER_MODELS = {"fallback_model": "Fallback", "subagent_model": "Sub-agents"}  # Each setting's check.


def doctor(flags: Mapping[str, str], url: str | None) -> int:
    say(f"{NAME} {__version__}, Python {platform.python_version()}, {platform.system()}")
    secrets: list[str] = []
    findings = []
    for finding in _findings(flags, url, secrets):
        say(f"{finding.result:<5} {finding.name:<11} {publishable(finding.text, secrets)}")
        findings.append(finding)
    results = [finding.result for finding in findings]
    summary = f"{counted(results.count('FAIL'), 'check')} failed." if "FAIL" in results else "No check failed."
    if "warn" in results:
        summary += f" See {counted(results.count('warn'), 'warning')} above."
    if skipped := dict.fromkeys(finding.name for finding in findings if finding.result == "skip"):
        summary += f" Not checked: {', '.join(skipped)}."
    say(summary)
    return 1 if "FAIL" in results else 0


def _findings(flags: Mapping[str, str], url: str | None, secrets: list[str]) -> Iterator[Finding]:
    """It adds each API key to `secrets` before a finding can quote it."""
    try:
        run = running.find(flags)
        settings = checked(running.launch_of(run, flags).settings(os.environ, is_quiet=False))
    except _FAULTS as error:
        yield Finding("Settings", "FAIL", str(error))
        return
    secrets += settings.secrets
    offer, state = offer_of(settings), run.state() if run else {}
    model = settings.model if "model" in flags else names.default_name(offer)
    facts = f"backend {settings.backend}, model {model}, port {settings.port}, tunnel {settings.tunnel}"
    yield Finding("Settings", "ok", facts)
    yield _found("Store", _store, settings.reasoning_content_path)
    yield _found("Proxy", _proxy, settings, run)
    for notice in control.notices(state):  # The running proxy has decided these.
        yield Finding("Notice", "FAIL" if notice["tone"] == "bad" else "warn", f"{notice['title']}. {notice['advice']}")
    yield _found("Tunnel", _tunnel, settings, member(state, "tunnel"))
    yield _found("Public URL", _public_url, url, member(state, "tunnel").get("url") or settings.ngrok_url, run)
    if settings.backend == "cursor":
        yield from _until_failure(_of_the_bridge(settings))
        return
    for route in offer.routes.values():
        yield from _until_failure(_of_a_route(route, offer, model, settings, run, secrets))
    for route in offer.routes.values():
        yield from _of_other_models(route, offer, settings)


def _found(name: str, check: Callable[..., str], *arguments: Any) -> Finding:
    try:
        return Finding(name, "ok", check(*arguments))
    except CheckSkipped as reason:
        return Finding(name, "skip", str(reason))
    except _FAULTS as error:
        return Finding(name, "FAIL", str(error))


def _until_failure(findings: Iterable[Finding]) -> Iterator[Finding]:
    """The checks after a failed one are never run."""
    for finding in findings:
        yield finding
        if finding.result == "FAIL":
            return


def _store(path: Path) -> str:
    with closing(Database(path, lock_wait=5, read_only=True)) as database:
        count = ReplyStore(database, 0, 0).count()
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    # SQLite creates files beside the store, so the folder must be writable too.
    if not (folder.is_dir() and all(os.access(place, os.W_OK) for place in (folder, path) if place.exists())):
        raise CheckFailed(f"The proxy cannot write {path}. Choose another file with --reasoning-content-path.")
    if not path.exists():
        return f"the proxy will create {path}"
    return f"{path} is writable, and holds the reasoning of {counted(count, 'turn')}"


def _proxy(settings: Settings, run: Running | None) -> str:
    if run:
        return f"running on {run.address}"
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise cannot_listen(settings, error) from None
    raise CheckSkipped(f"not running, and port {settings.port} is free. {command('start')} starts it")


def _tunnel(settings: Settings, state: JsonObject) -> str:
    kind = state.get("kind", settings.tunnel)
    if kind == "none":
        raise CheckSkipped("none is set. Cursor as the client needs one, unless you run your own")
    if state.get("url"):
        return f"{kind} is open"
    if state:
        raise CheckSkipped(f"{kind} is not open, as the notice above says")
    if not processes.find_program(kind):
        raise CheckFailed(explain_missing(kind))
    return f"{kind} is installed; start the proxy to check that it connects"


def _public_url(typed: str | None, tunnels: str | None, run: Running | None) -> str:
    if typed:
        return checks.public_url(typed, run.run_id if run else "", is_for_cursor=True)
    if not (tunnels and run):
        raise CheckSkipped("there is none yet. Run doctor while the proxy's tunnel is open, or pass --url")
    return checks.public_url(tunnels, run.run_id, is_for_cursor=False)


def _of_the_bridge(settings: Settings) -> Iterator[Finding]:
    from ..backends.bridge.backend import CursorBackend
    from ..backends.bridge.process import Bridge, find_launcher

    name = "Bridge"
    try:
        Bridge(find_launcher()).close()
        yield Finding(name, "ok", "it starts, and obeys the empty list of tools")
        name = "API key"
        with closing(CursorBackend(settings)) as backend:
            count = sum(":" not in model.id for model in backend.models())
            yield Finding(name, "ok", f"Cursor accepts it, and lists {counted(count, 'model')}")
            yield _found("Model", lambda: f"{backend.check_default_model()} is offered")
    except _FAULTS as error:
        yield Finding(name, "FAIL", str(error))


def _of_a_route(
    route: Route, offer: Offer, model: str, settings: Settings, run: Running | None, secrets: list[str]
) -> Iterator[Finding]:
    """Only the route of this model gets a tool loop, because that costs money."""
    chosen = names.named(model, offer)
    needs_clients_key = route.needs_clients_key
    if needs_clients_key and route != chosen.route:
        text = f"the proxy holds no key for it. To check it with yours, add --model {next(iter(route.models), 'NAME')}"
        yield Finding(route.title, "skip", text)
        return
    yield _found(route.name or route.title, checks.reach, route)
    api_key = _clients_key(route) if needs_clients_key else route.held_key
    secrets.append(api_key)
    if needs_clients_key and not api_key:
        text = f"enter your {route.title} API key, or set PROXY_API_KEY, to check it, the model and a real tool loop"
        yield Finding("API key", "skip", text)
        return
    yield _found("API key", checks.key, route, api_key)
    if route.provider.reports_balance:
        yield _found("Balance", checks.balance, route, api_key)
    if route == chosen.route:
        yield _found("Access", _access, settings, run, api_key if needs_clients_key else "")
        yield _found("Model", checks.model, route, api_key, chosen.model.name)
        logging.getLogger("deepseek_cursor_proxy").setLevel(logging.ERROR)  # The proof's own proxies would log.
        yield from prove(settings, api_key if needs_clients_key else "", model)


def _clients_key(route: Route) -> str:
    """DEEPSEEK_API_KEY goes to DeepSeek's own host alone, whatever the `provider` setting says."""
    is_deepseeks = providers.by_address(route.url) is providers.DEEPSEEK
    from_variable = os.environ.get("DEEPSEEK_API_KEY", "").strip() if is_deepseeks else ""
    return from_variable or ask_secret(f"{route.title} API key (hidden, not stored; Enter skips the live checks): ")


def _access(settings: Settings, run: Running | None, clients_key: str) -> str:
    for key in ("api_key", "access_token"):
        if run and key in run.launch.withheld and key not in settings.origins:
            raise CheckSkipped(
                f"{run.launch.withheld[key]} of the running proxy decides that, and doctor cannot read it"
            )
    if run and not clients_key and not run.state().get("uses_token", True) and not settings.access_token:
        return "the running proxy holds no API key, so Cursor needs the key itself"
    if clients_key:
        Gate(settings).admit(Caller(clients_key, is_local=False))
        return "this key may use the public URL"
    needed = "a key of access_token" if settings.access_token else f"the token that {command('status')} shows"
    return f"Cursor needs {needed}"


def _of_other_models(route: Route, offer: Offer, settings: Settings) -> Iterator[Finding]:
    for setting, name in _OTHER_MODELS.items():
        if model := getattr(route, setting):
            yield _found(name, _other_model, route, names.named(model, offer), settings)


def _other_model(route: Route, other: names.Choice, settings: Settings) -> str:
    """One caller must be allowed both routes, and the token is no key for a main provider whose key is not held."""
    target = other.route
    keyless = next((one for one in (route, target) if one.needs_clients_key), None)
    if keyless and route != target and not settings.access_token:
        raise CheckFailed(
            f"No client can use both {route.title} and {target.title}, because the proxy holds no API key for"
            f" {keyless.title}. Give it one with {config_command('api_key')}."
        )
    if target.refusal_for(Caller()):
        raise CheckSkipped(f"the proxy has no key that it may send to {target.title}")
    return f"{checks.model(target, target.held_key, other.model.name)}, for the chats at {route.title}"


def publishable(text: str, secrets: list[str]) -> str:
    """Without API keys, the user's name in a path, or a tunnel's name, which lets strangers find the proxy."""
    text = re.sub(r"\*{4}\S{1,8}", "[key]", redact(text, secrets))
    text = re.sub(r"\b([\w-]{2})[\w.-]*(\.(?:ngrok[\w-]*\.(?!com\b)\w+|trycloudflare\.com|ts\.net))", r"\1***\2", text)
    home = os.path.expanduser("~")
    return text.replace(home, "~") if Path(home).name else text
