"""Checks each step from Cursor to the model. It changes none of the user's data, and its output is safe to publish."""

import logging
import os
import platform
import re
import socket
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from .. import __version__
from ..chat import Caller
from ..errors import CheckFailed, CheckSkipped, ProxyError, SetupError
from ..reasoning.stored import ReplyStore
from ..server.access import Gate
from ..server.app import Proxy
from ..server.listener import cannot_listen
from ..server.tunnels.supervisor import explain_missing
from ..settings.routes import routes_of
from ..settings.schema import Settings
from ..store import Database, StoreUnavailable
from ..system import processes
from ..system.jsontext import JsonObject, member, members
from ..system.limits import Limits
from ..system.terminal import ask_secret, has_keyboard, redact, say
from ..usage.budget import Budget
from ..usage.costs import dollars
from ..usage.ledger import Ledger
from ..usage.prices import Prices
from . import checks, probes, running


def doctor(flags: Mapping[str, str], url: str | None) -> int:
    say(f"deepseek-cursor-proxy {__version__}, Python {platform.python_version()}, {platform.system()}")
    for part in ("usage", "server"):  # They would log the requests and the end of doctor's own proxy.
        logging.getLogger(f"deepseek_cursor_proxy.{part}").setLevel(logging.ERROR)
    run = _Checks(url)
    run.run(flags)
    summary = f"{run.failures} of the checks failed." if run.failures else "No check failed."
    say(summary + (f" Not checked: {', '.join(run.skipped)}." if run.skipped else ""))
    return 1 if run.failures else 0


class _Checks:
    """One run of the checks. Each returns what it found, or raises; later ones use what earlier ones learned."""

    _settings: Settings

    def __init__(self, url: str | None) -> None:
        self.failures = 0
        self.skipped: list[str] = []
        self._url = url  # As the user typed it into Cursor.
        self._tunnel_url: str | None = None
        self._secrets: list[str] = []
        self._api_key = ""
        self._run: running.Running | None = None
        self._state: JsonObject = {}  # What that proxy's status page shows.

    def run(self, flags: Mapping[str, str]) -> None:
        if not self.check("Settings", lambda: self._load(flags)):
            return
        self.check("Store", self._store)
        if self._settings.daily_budget_usd:
            self.check("Budget", self._budget)
        self.check("Proxy", self._proxy)
        for notice in members(self._state, "notices"):
            if notice["kind"] not in ("tunnel", "budget"):  # Those have checks of their own.
                self.check("Notice", partial(self._notice, notice))
        self.check("Tunnel", self._tunnel)
        self.check("Public URL", self._public_url)
        checks.examine(self._settings, self)

    def check(self, name: str, check: Callable[[], str]) -> bool:
        try:
            result, finding = "ok", check()
        except CheckSkipped as reason:
            result, finding = "skip", str(reason)
            self.skipped.append(name)
        except (SetupError, ProxyError, StoreUnavailable, OSError) as error:
            result, finding = "FAIL", str(error)
            self.failures += 1
        say(f"{result:<5} {name:<11} {publishable(finding, self._secrets)}")
        return result == "ok"

    def _load(self, flags: Mapping[str, str]) -> str:
        self._run = running.find(flags)
        self._state = self._run.state() if self._run else {}
        self._settings = settings = running.settings_of(flags, self._run)
        self._secrets += settings.secrets
        routes_of(settings)
        Prices(settings.prices_path)
        return f"backend {settings.backend}, model {settings.model}, port {settings.port}, tunnel {settings.tunnel}"

    def _store(self) -> str:
        path = self._settings.reasoning_content_path
        with closing(Database(path, lock_wait=5, read_only=True)) as database:
            count = ReplyStore(database, 0, 0).count()
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        # SQLite creates files beside the store, so the folder must be writable too.
        if not (folder.is_dir() and all(os.access(place, os.W_OK) for place in (folder, path) if place.exists())):
            raise CheckFailed(f"The proxy cannot write {path}. Choose another file with --reasoning-content-path.")
        return f"{path} is writable, and holds {count} replies" if path.exists() else f"the proxy will create {path}"

    def _budget(self) -> str:
        limit = self._settings.daily_budget_usd
        with closing(Database(self._settings.reasoning_content_path, lock_wait=5, read_only=True)) as database:
            ledger = Ledger(database)
            Budget(limit, ledger).check()
            return f"today has cost {dollars(ledger.spent_today())} of {dollars(limit)}"

    def _proxy(self) -> str:
        settings = self._settings
        if self._run:
            if problem := running.version_problem(self._state):
                raise CheckFailed(problem)
            return f"running on {self._run.address}"
        try:
            family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
            socket.create_server((settings.host, settings.port), family=family).close()
        except OSError as error:
            raise cannot_listen(settings, error) from None
        raise CheckSkipped(f"not running, and port {settings.port} is free. Start it with `deepseek-cursor-proxy`")

    def _notice(self, notice: JsonObject) -> str:
        """The running proxy has decided these. Only a bad one fails."""
        text = f"{notice['title']}. {notice['advice']}"
        if notice["kind"] == "failure" and notice["tone"] == "bad":
            text += " That was an earlier request. If you have put it right, the next answer ends this notice."
        if notice["tone"] == "bad":
            raise CheckFailed(text)
        return text

    def _tunnel(self) -> str:
        state = member(self._state, "tunnel")
        kind = state.get("kind", self._settings.tunnel)
        self._tunnel_url = state.get("url") or (self._settings.ngrok_url if self._run else None)
        if kind == "none":
            raise CheckSkipped("none is set. Cursor as the client needs one, unless you run your own")
        if state.get("problem"):
            raise CheckFailed(state["problem"])
        if state.get("url"):
            return f"{kind} is open"
        if state:
            raise CheckSkipped(f"{kind} is still starting. Run doctor again in a moment")
        if not processes.find_program(kind):
            raise CheckFailed(explain_missing(kind))
        return f"{kind} is installed; start the proxy to check that it connects"

    def _public_url(self) -> str:
        url = self._url or self._tunnel_url
        if not url:
            raise CheckSkipped("there is none yet. Run doctor while the proxy's tunnel is open, or pass --url")
        return probes.public_url(url, self._run.run_id if self._run else "", is_for_cursor=url == self._url)

    def api_key(self, title: str) -> str:
        name = f"{title} API key"
        # A script may use this variable for any provider's key. In a person's terminal it is probably DeepSeek's.
        reads_variable = routes_of(self._settings)[""].provider.name == "deepseek" or not has_keyboard()
        key = (
            self._settings.held_key
            or (os.environ.get("DEEPSEEK_API_KEY", "").strip() if reads_variable else "")
            or ask_secret(f"{name} (hidden, not stored; Enter skips the live checks): ")
        )
        if not key:
            how = "set DEEPSEEK_API_KEY to" if reads_variable else "enter"
            raise CheckSkipped(f"{how} your {name}, to check it, the model and a real tool loop")
        self._api_key = key
        self._secrets.append(key)
        return key

    def access(self) -> str:
        for entry in self._run.overrides if self._run else ():
            if entry.name in ("api_key", "access_token") and entry.name not in self._settings.origins:
                raise CheckSkipped(f"{entry.where} of the running proxy decides that, and doctor cannot read it")
        if self._settings.held_key:
            return "the proxy holds the key, so Cursor needs an access_token, or the token that `status` shows"
        Gate(self._settings).admit(Caller(self._api_key, is_local=False))
        return "this key may use the public URL"

    def tool_loop(self, model: str) -> str:
        """It uses a proxy of its own on a temporary store, because any other would write to the user's."""
        with tempfile.TemporaryDirectory(prefix="deepseek-cursor-proxy-") as folder:
            store = Path(folder, "store.sqlite3")
            settings = self._settings._replace(
                host="127.0.0.1", port=0, access_token=(), reasoning_content_path=store, trace_dir=None
            )
            with closing(Proxy(settings, Limits())) as proxy:
                return probes.tool_loop(f"http://{proxy.server.address}", self._api_key or "none", model)


def publishable(text: str, secrets: list[str]) -> str:
    """Without API keys, the user's name in a path, or a tunnel's name, which lets strangers find the proxy."""
    text = re.sub(r"\*{4}\S{1,8}", "[key]", redact(text, secrets))
    text = re.sub(r"\b([\w-]{2})[\w.-]*(\.(?:ngrok[\w-]*\.(?!com\b)\w+|trycloudflare\.com|ts\.net))", r"\1***\2", text)
    home = os.path.expanduser("~")
    return text.replace(home, "~") if Path(home).name else text
