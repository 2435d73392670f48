"""`setup`: from nothing to a running proxy, and the three values for Cursor.

All questions come first, and nothing is written before the last one. Ctrl-C after that undoes what was done.
"""

import os
import sys
import time
import webbrowser
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from .. import __version__
from ..chat import Caller
from ..errors import CheckFailed, CheckSkipped, SettingsError, SetupError, UpstreamError, command, config_command
from ..server.tunnels import ngrok
from ..server.tunnels.supervisor import PROGRAMS
from ..settings.routes import routes_of
from ..settings.schema import NEED_RESTART
from ..system.jsontext import member, members
from ..system.terminal import has_keyboard, say
from . import checks, control, questions, running
from .autostart import Autostart
from .config import Draft
from .launch import Launch, default_log
from .running import Running
from .start import in_background

_TUNNEL_SECONDS = 60  # A new name can take half a minute to become known.
_SETTLE_SECONDS = 1  # A running proxy has applied a saved file by then.


def setup(flags: Mapping[str, str]) -> int:
    if not has_keyboard():
        say(
            "`setup` asks questions, so it needs a terminal. Nothing was changed. These commands do the same:",
            f"  {config_command('api_key')}, with the key on standard input",
            f"  {config_command('tunnel', 'KIND')}, where KIND is {', '.join(PROGRAMS)} or none",
            f"  {command('autostart on')}, or {command('start')}",
            f"  {command('status')}, which shows what to enter in Cursor",
        )
        return 1
    try:
        with ExitStack() as undo:
            run = _Setup(flags).ask_and_start(undo)
            undo.pop_all()
    except (KeyboardInterrupt, EOFError):
        say("", "Setup was cancelled, and nothing was changed.")
        return 130
    _finish(run)
    return 0


class _Setup:
    def __init__(self, flags: Mapping[str, str]) -> None:
        self._autostart = Autostart()
        self._old, self._saved = running.find(flags), self._autostart.saved()
        self._was_automatic = self._autostart.is_on()
        self._old_is_automatic = bool(self._old and self._autostart.runs(self._old))
        self._launch = (self._old.launch if self._old else self._saved or Launch()).renewed(flags)
        self._draft = Draft(self._old.launch.with_flags(self._launch.flags) if self._old else self._launch)
        self._before = self._draft.settings()
        if self._before.backend == "cursor":
            raise SettingsError(
                "`setup` is for using the proxy in Cursor. docs/cursor-backend.md sets up that backend."
            )
        if "port" in flags:  # Whoever needs another port needs it at the next start too.
            self._draft.set("port", flags["port"])

    def ask_and_start(self, undo: ExitStack) -> Running:
        draft, before = self._draft, self._before
        say(
            "Enter accepts the answer in brackets, and Ctrl-C leaves everything as it was.",
            "",
            f"1. Providers. Their API keys are kept in {draft.path}, which only you can read,",
            "   so that they never pass through Cursor or the tunnel.",
        )
        questions.ask_for_providers(draft)
        say("", "2. A tunnel. Cursor's servers make the call, so the proxy needs a public address.")
        tunnel = questions.ask_for_tunnel(before.tunnel)
        if tunnel != before.tunnel:
            draft.set("tunnel", tunnel)
            where = before.origins["tunnel"].where if "tunnel" in before.origins else ""
            self._launch = self._launch.without(where)
            if os.environ.pop(where, ""):
                say(f"   Remove {where} from this terminal, or it will win over your answer at a later start.")
        authtoken = questions.ask_for_authtoken() if tunnel == "ngrok" and not ngrok.has_authtoken() else ""
        say("", "3. Running it.")
        question = "Name chats on the cost page by their first words? That stores those words."
        if questions.yes(question, before.chat_titles) != before.chat_titles:
            draft.set("chat_titles", str(not before.chat_titles).lower())
        is_new = not default_log().exists()  # Every run of setup leaves that file.
        is_automatic = questions.yes("Start the proxy at every login?", self._was_automatic or is_new)

        undo.callback(self._put_back)
        undo.callback(draft.undo)
        draft.save()
        if authtoken and (complaint := ngrok.add_authtoken(authtoken)):
            raise CheckFailed(f"ngrok did not take the authtoken, so nothing was changed: {complaint}")
        try:
            if self._was_automatic and not is_automatic:
                self._autostart.turn_off()
            run = self._started(is_automatic and self._turned_on())
            if run is not self._old:
                undo.callback(run.stop)
            _prove(run)
        except SetupError as error:  # The answers are worth keeping, so that the next run needs only Enter.
            undo.pop_all()
            raise SetupError(f"{error} Your answers are saved. Run {command('setup')} again then.") from None
        return run

    def _turned_on(self) -> bool:
        settings = self._launch.settings(os.environ)
        try:
            self._autostart.check(self._launch, settings)
            self._autostart.turn_on(self._launch)
        except SetupError as error:
            say(f"   {error}", "   It starts now all the same.")
            return False
        say(f"   It starts whenever you log in, until {command('autostart off')}.")
        say(*(f"   {caveat}" for caveat in self._autostart.caveats(self._launch, settings)))
        return True

    def _started(self, is_automatic: bool) -> Running:
        old = self._old
        if old and is_automatic == self._old_is_automatic and self._can_go_on(old):
            time.sleep(_SETTLE_SECONDS)
            return old
        run = self._autostart.start(old) if is_automatic else in_background(self._launch, old)
        say(f"   It runs in the background until {command('stop')}, and {command('logs')} shows its log.")
        return run

    def _can_go_on(self, old: Running) -> bool:
        """A restart may change the public URL, so it is left out where the saved file applies by itself."""
        state, settings = old.state(), self._launch.settings(os.environ)
        return (
            state.get("version") == __version__
            and not state["settings_problem"]
            and state["tunnel"]["state"] != "failed"
            and old.launch.flags == self._launch.flags
            and all(getattr(self._before, key) == getattr(settings, key) for key in NEED_RESTART)
        )

    def _put_back(self) -> None:
        """Bring back autostart and the proxy as they were. The config file is as it was by now."""
        if self._saved:
            self._autostart.turn_on(self._saved)
        elif self._autostart.is_on() and not self._was_automatic:
            self._autostart.turn_off()
        if self._old and not self._old.is_alive():
            if self._old_is_automatic:
                self._autostart.start(None)
            else:
                in_background(self._old.launch.renewed({}), None)
            say("", "The proxy that was running is started again, in the background.")


def _prove(run: Running) -> None:
    deadline, problem, shown_link = time.monotonic() + _TUNNEL_SECONDS, "", ""
    while (tunnel := member(run.state(), "tunnel")).get("state") != "off":
        problem = tunnel.get("problem") or problem
        if link := tunnel.get("link"):  # The user has to switch something on there, and may take their time.
            deadline = time.monotonic() + _TUNNEL_SECONDS
            if link != shown_link:
                say(f"   {problem} Waiting for that.")
                shown_link = link
        if tunnel.get("url"):
            try:
                say(f"   {checks.public_url(tunnel['url'], run.run_id, is_for_cursor=False)}.")
                return
            except CheckSkipped as reason:
                say(f"   {reason}.")
                return
            except (CheckFailed, UpstreamError) as error:
                problem = str(error)
                if PROGRAMS[tunnel["kind"]].is_used_up(tunnel["url"]):  # No wait would help.
                    deadline = 0
        if tunnel.get("state", "failed") == "failed" or time.monotonic() > deadline:
            raise CheckFailed(f"The public URL does not work. {problem or 'The tunnel has given none yet.'}")
        time.sleep(2 if tunnel.get("url") else 0.1)


def _finish(run: Running) -> None:
    began, state = time.time(), run.state()
    if state["tunnel"]["state"] == "off":
        heading, labels = "Enter these in your client:", ("Model", "API key", "Base URL")
    else:
        heading = "In Cursor, open Settings > Models, and then its API Keys section. Switch both fields on."
        labels = ("Add a custom model", "OpenAI API Key", "Override OpenAI Base URL")
    (model, *others), api_key = state["models"], control.key_to_enter(run, state)
    main = routes_of(run.launch.settings(os.environ))[""]
    if model not in main.models and main.refusal_for(Caller()):  # Only an added provider's key is held.
        api_key = control.token(run, state) or api_key
        others = [other for other in others if other not in main.models]
    values = (model, api_key, state["base_url"])
    say("", f"4. {heading}", *(f"   {label + ':':<26}{value}" for label, value in zip(labels, values, strict=True)))
    if others:
        say(f"   Other models: {', '.join(others)}")
    link = control.page_link(run, state)
    with suppress(KeyboardInterrupt):
        say(
            "",
            f"The status page is {link}",
            "Waiting for the first request. Ctrl-C ends the wait, and the proxy goes on.",
        )
        # Without a screen, Python would start a text browser in this terminal.
        if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            webbrowser.open(link)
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
