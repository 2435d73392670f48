"""`setup`: from nothing to a running proxy, and the three values for Cursor.

All questions come first, and nothing is written before the last one. Ctrl-C after that undoes what was done.
"""

import os
import re
import sys
import time
import webbrowser
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from ..errors import CheckFailed, SettingsError, SetupError, UpstreamError, config_command
from ..models import providers
from ..server.tunnels import ngrok
from ..server.tunnels.supervisor import PROGRAMS
from ..settings import sources
from ..settings.routes import routes_of
from ..settings.schema import DECLARATIONS, NEED_RESTART, Settings
from ..system import processes
from ..system.cancellation import wait_until
from ..system.jsontext import member, members
from ..system.terminal import ask_secret, has_keyboard, redact, say
from . import checks, control, probes, running
from .autostart import Autostart, start_in_background
from .config import Draft
from .running import Running

_START_SECONDS = 20
_TUNNEL_SECONDS = 60  # A new name can take half a minute to become known.
_SETTLE_SECONDS = 1  # A running proxy has applied a saved file by then.


def setup(flags: Mapping[str, str]) -> int:
    if not has_keyboard():
        say(
            "`setup` asks questions, so it needs a terminal. Nothing was changed. These commands do the same:",
            f"  {config_command('api_key')}, with the key on standard input",
            f"  {config_command('tunnel', 'ngrok')}, or cloudflared, or none",
            f"  {config_command('display_reasoning', 'cursor')}",
            "  `deepseek-cursor-proxy autostart on`",
            "  `deepseek-cursor-proxy status`, which shows what to enter in Cursor",
        )
        return 1
    run = running.find(flags)
    try:
        with ExitStack() as undo:
            run = _Setup(flags, run).ask_and_start(undo)
            undo.pop_all()
    except (KeyboardInterrupt, EOFError):
        say("", "Setup was cancelled, and nothing was changed.")
        return 130
    _finish(run)
    return 0


class _Setup:
    def __init__(self, flags: Mapping[str, str], run: Running | None) -> None:
        self._run = run
        # A proxy that has to be started again keeps its flags, and the variables that this terminal lacks.
        overrides = [one for one in (run.overrides if run else ()) if one.where not in os.environ]
        kept = {one.name: one.text for one in overrides if one.text and one.name in DECLARATIONS}
        self._flags = self._old_flags = {**kept, **running.with_config_of(flags, run)}
        _refuse_to_lose([one.name for one in overrides if one.name not in kept], self._flags)
        self._has_stopped_it = False
        self._draft = Draft(self._flags, run)
        if "port" in flags:  # Whoever needs another port needs it at the next start too.
            self._draft.set("port", flags["port"])
        self._authtoken = ""

    def ask_and_start(self, undo: ExitStack) -> Running:
        draft, autostart = self._draft, Autostart()
        before, was_automatic = draft.settings(), autostart.is_on()
        if routes_of(before)[""].provider is providers.CURSOR:
            raise SettingsError(
                "`setup` is for using the proxy in Cursor. docs/cursor-backend.md sets up that backend."
            )
        say(
            "Enter accepts the answer in brackets, and Ctrl-C leaves everything as it was.",
            "",
            f"1. API keys. They are kept in {draft.path}, which only you can read,",
            "   so that they never pass through Cursor or the tunnel.",
        )
        self._ask_for_key("")
        self._add_providers()
        say("", "2. A tunnel. Cursor's servers make the call, so the proxy needs a public address.")
        self._choose_tunnel()
        if "display_reasoning" not in before.origins:
            draft.set("display_reasoning", "cursor")
        say("", "3. Running it.")
        wants_titles = _yes(
            "Name chats on the cost page by their first words? That stores those words.", before.chat_titles
        )
        if wants_titles != before.chat_titles:
            draft.set("chat_titles", str(wants_titles).lower())
        is_new = not (self._run or "display_reasoning" in before.origins)  # Every run of setup leaves that line.
        is_automatic = _yes("Start the proxy at every login?", was_automatic or is_new)

        undo.callback(self._bring_back, autostart if was_automatic else None)
        undo.callback(draft.undo)
        draft.save()
        if self._authtoken and (complaint := ngrok.add_authtoken(self._authtoken)):
            raise CheckFailed(f"ngrok did not take the authtoken, so nothing was changed: {complaint}")
        if was_automatic and not is_automatic:
            self._has_stopped_it = True
            autostart.run("off", {})
        try:
            run = self._started(before, autostart if is_automatic else None, was_automatic, undo)
            _prove(run)
        except SetupError as error:  # The answers are worth keeping, so that the next run needs only Enter.
            undo.pop_all()
            raise SetupError(f"{error} Your answers are saved. Run `deepseek-cursor-proxy setup` again then.") from None
        return run

    def _ask_for_key(self, name: str) -> None:
        """A provider that is being added may be incomplete until it has its key."""
        route = None if self._draft.problem() else routes_of(self._draft.settings()).get(name)
        row = route.provider if route else providers.by_name(name) or providers.UNKNOWN
        key, has_key = f"{name}.api_key".lstrip("."), bool(route and route.held_key)
        default = "keep the present one" if has_key else "none" if name else "none: Cursor then sends it"
        if row.keys_page and not has_key:
            say(f"   Make one at {row.keys_page}")
        while api_key := sources.unquoted(
            ask_secret(f"   {route.title if route else row.title} API key (hidden) [{default}]: ")
        ):
            earlier = self._draft.text
            self._draft.set(key, api_key)
            if self._works(name, api_key):
                if not self._draft.problem() and (winner := self._draft.winner_over(key)):
                    say(f"   {winner} Remove it, or the proxy will not use this key.")
                return
            self._draft.text = earlier
        if route and route.held_key and not name:
            self._works(name, route.held_key, may_ask=False)

    def _works(self, name: str, api_key: str, may_ask: bool = True) -> bool:
        try:
            route = routes_of(self._draft.settings())[name]
            say(f"   {checks.check_key(route, api_key)}.")
        except (SetupError, UpstreamError) as error:
            say(f"   {redact(str(error).partition(' -- ')[0], [api_key])}")
            is_unreachable = isinstance(error, UpstreamError) and error.status >= 500
            return may_ask and is_unreachable and _yes("Keep this key without the check?", False)
        with suppress(UpstreamError):
            try:
                if route.provider.reports_balance:
                    say(f"   Balance: {checks.check_balance(route, api_key)}")
            except CheckFailed as error:
                say(f"   {error}")
        return True

    def _add_providers(self) -> None:
        while _yes("Add another provider, such as OpenRouter, Kimi or Ollama?", False):
            say(f"   These are known: {', '.join(providers.NAMES)}.")
            name, earlier = _choice("Which one?", providers.NAMES, "openrouter"), self._draft.text
            row, present = providers.by_name(name), self._draft.settings().added.get(name)
            usual = (present and present.base_url) or (row.url if row else "")
            hint = " (on this machine: http://127.0.0.1:11434/v1)" if name == "ollama" else ""
            address = input(f"   Its address{hint} [{usual or 'none'}]: ").strip() or usual
            if address and not (row and address == row.url and not present):
                self._draft.set(f"{name}.base_url", address)
            if address:
                self._ask_for_key(name)
            if (problem := self._draft.problem()) or name not in self._draft.settings().added:
                say(f"   {name} was not added. {re.sub(r'^.*?, line [0-9]+: ', '', problem)}")
                self._draft.text = earlier

    def _choose_tunnel(self) -> None:
        settings = self._draft.settings()
        while True:
            found = [name for name in PROGRAMS if processes.find_program(name)]
            for name, program in PROGRAMS.items():
                say(f"   {name} ({'installed' if name in found else 'not installed'}) {program.trade_off}.")
            say("   none is for a client on this machine, which needs no tunnel.")
            default = settings.tunnel if settings.tunnel in (*found, "none") or not found else found[0]
            kind = _choice("Which one?", (*PROGRAMS, "none"), default)
            if kind in (*found, "none"):
                break
            program = PROGRAMS[kind]
            say(
                f"   To install {kind}, in another terminal: {program.install_commands.get(sys.platform, '')}",
                f"   {program.how_to_install}",
            )
            input("   Press Enter to look again. ")
            processes.renew_path()
        if kind != settings.tunnel:
            self._draft.set("tunnel", kind)
            self._flags = {name: text for name, text in self._flags.items() if name not in ("tunnel", "ngrok")}
        if kind == "ngrok" and not ngrok.has_authtoken():
            say(f"   ngrok needs the authtoken of a free account: {ngrok.AUTHTOKEN_PAGE}")
            while not re.fullmatch(r"\w[\w-]*", self._authtoken, re.ASCII):
                # People copy the whole command that ngrok's page shows.
                self._authtoken = ask_secret("   Authtoken (hidden): ").rpartition(" ")[2]

    def _started(self, before: Settings, autostart: Autostart | None, was_automatic: bool, undo: ExitStack) -> Running:
        run, settings = self._run, running.settings_of(self._flags, None, is_quiet=True)
        if run and run.is_alive():
            state = run.state()
            has_changed = any(getattr(before, key) != getattr(settings, key) for key in NEED_RESTART)
            is_stuck = member(state, "tunnel").get("state") == "failed" or not run.would_reload(settings)
            if not (has_changed or is_stuck or running.version_problem(state) or (autostart and not was_automatic)):
                time.sleep(_SETTLE_SECONDS)
                return run
            self._has_stopped_it = True
            if run.file or not autostart:  # `autostart on` replaces an earlier release that it started.
                run.stop()
        try:
            if autostart:
                if not was_automatic:
                    undo.callback(autostart.run, "off", {})
                autostart.run("on", self._flags)
        except SetupError as error:
            say(f"   {error}", "   It starts now all the same.")
            autostart = None
        if not autostart:
            process = start_in_background(self._flags, settings)
            undo.callback(process.wait)  # The earlier proxy needs its port back.
            undo.callback(process.terminate)
            say(f"   It runs in the background until `deepseek-cursor-proxy stop`. Its log is {running.log_file()}")
        wait_until(lambda: (found := running.find(self._flags)) and found.file, _START_SECONDS)
        if not (started := running.find(self._flags)) or not started.file:
            log = running.log_file()
            errors = re.findall(r"(?m)^error: (.*)", log.read_text("utf-8", "replace") if log.exists() else "")
            raise CheckFailed(f"The proxy has not started. {errors[-1] if errors else f'{log} may say why.'}")
        return started

    def _bring_back(self, autostart: Autostart | None) -> None:
        """Start the proxy that was running before, with the config file as it was."""
        if self._has_stopped_it and autostart:
            autostart.run("on", self._old_flags)
        elif self._has_stopped_it:
            start_in_background(self._old_flags, running.settings_of(self._old_flags, None, is_quiet=True))
            say("", "The proxy that was running is started again, in the background.")


def _refuse_to_lose(inherited: Sequence[str], flags: Mapping[str, str]) -> None:
    """Secrets cannot be handed to a new proxy. One that silently lacked its access_token would let strangers in."""
    public = {
        name: text for name, text in flags.items() if name not in DECLARATIONS or not DECLARATIONS[name].is_secret
    }
    available = running.settings_of(public, None, is_quiet=True).origins
    for name in (*inherited, *(flags.keys() - public.keys())):
        if name not in available:
            raise SettingsError(
                f"`setup` may have to start the proxy anew, which would then lack its {name}. Nothing was changed."
                f" Put it into the config file with {config_command(name)}, and run `setup` again."
            )


def _prove(run: Running) -> None:
    """A real request goes out to the public URL, and must come back to this very process."""
    deadline, problem = time.monotonic() + _TUNNEL_SECONDS, ""
    while (tunnel := member(run.state(), "tunnel")).get("state") != "off":
        problem = tunnel.get("problem") or problem
        if tunnel.get("url"):
            try:
                say(f"   {probes.public_url(tunnel['url'], run.run_id, is_for_cursor=False)}.")
                return
            except (CheckFailed, UpstreamError) as error:
                problem = str(error)
        if tunnel.get("state", "failed") == "failed" or time.monotonic() > deadline:
            raise CheckFailed(f"The public URL does not work. {problem or 'The tunnel has given none yet.'}")
        time.sleep(2 if tunnel.get("url") else 0.1)


def _finish(run: Running) -> None:
    began, state = time.time(), run.state()
    report, is_local = control.report_of(run, state), state["tunnel"]["state"] == "off"
    labels = (
        ("Model", "API key", "Base URL")
        if is_local
        else ("Add a custom model", "OpenAI API Key", "Override OpenAI Base URL")
    )
    values = (" or ".join(report["models"][:2]), control.key_to_enter(report, state), report["base_url"])
    where = (
        "Enter these in your client:"
        if is_local
        else "In Cursor, open Settings > Models, and then its API Keys section. Switch both fields on."
    )
    say("", f"4. {where}", *(f"   {label + ':':<26}{value}" for label, value in zip(labels, values, strict=True)))
    if others := report["models"][2:]:
        say(f"   Other models: {', '.join(others)}")
    with suppress(KeyboardInterrupt):
        say(
            "",
            f"The status page is {report['status_url']}",
            "Waiting for the first request. Ctrl-C ends the wait, and the proxy goes on.",
        )
        # Without a screen, Python would start a text browser in this terminal.
        if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            webbrowser.open(report["status_url"])
        _wait_for_a_chat(run, began)


def _wait_for_a_chat(run: Running, since: float) -> None:
    while state := run.state():
        for request in reversed(members(state, "recent")):
            if request["started_at"] > since and (request["is_chat"] or request["client"] == "Cursor"):
                since, client = request["started_at"], "Cursor's" if request["client"] == "Cursor" else "The"
                if request["ending"] in ("answered", "stopped"):
                    say(f"{client} first request has arrived, and {request['subject']} answered it. You are set up.")
                    return
                say(f"{client} request has arrived, but failed: {request['remarks']}")
        time.sleep(0.2)
    say("The proxy has stopped.")


def _yes(question: str, default: bool) -> bool:
    return _choice(question, ("yes", "no"), "yes" if default else "no") == "yes"


def _choice(question: str, options: Sequence[str], default: str) -> str:
    """An answer may be the start of an option."""
    while True:
        answer = input(f"   {question} [{default}]: ").strip().lower() or default
        fitting = [answer] if answer in options else [option for option in options if option.startswith(answer)]
        if len(fitting) == 1:
            return fitting[0]
        say(f"   Answer with one of: {', '.join(options)}.")
