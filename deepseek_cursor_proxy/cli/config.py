"""`config`, `config set` and `config unset`: show the settings, and change one line of the config file."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..errors import SettingsError, SetupError, command, config_command
from ..models.routes import Route
from ..settings import formats, hosts, slips, sources
from ..settings.formats import Entry
from ..settings.routes import routes_of
from ..settings.schema import (
    DECLARATIONS,
    MISSPELLINGS,
    NEED_RESTART,
    PROVIDER_FIELDS,
    ProviderSettings,
    Settings,
    declaration_of,
    default_file,
)
from ..system.files import locked, replace_private
from ..system.terminal import ask_secret, has_keyboard, printable, say
from . import running
from .launch import Launch, checked
from .running import Running

Changes = Mapping[str, str | None]  # None unsets a key.


def config(words: list[str], flags: Mapping[str, str]) -> int:
    run = running.find(flags)
    launch = running.launch_of(run, flags)
    match words:
        case []:
            _show(launch)
        case ["set", key, *given] if len(given) < 2:
            draft, key = Draft(launch), _known(key)
            draft.set(key, _value_for(key, given))
            _apply(draft, run, key, "Set")
        case ["unset", name]:
            _unset(Draft(launch), run, name)
        case _:
            raise SettingsError(
                "Use `config`, `config set KEY VALUE` or `config unset KEY`. Put quotes around a value with spaces."
            )
    return 0


class Draft:
    """Changes of the config file that are not saved yet. They are checked against the file as it was at first."""

    def __init__(self, launch: Launch) -> None:
        self.path = sources.config_path(launch.flags, os.environ)
        self.changes: Changes = {}  # It is replaced whole, so a caller can keep it, and put it back after a trial.
        self._launch = launch
        self._first = self._read()
        self.earlier = None if self.problem() else self.settings()  # It is None if the file is wrong already.
        self._before_save: str | None = None
        self._saved: str | None = None

    @property
    def text(self) -> str:
        return _changed(self._first, self.changes)

    def set(self, key: str, value: str | None) -> None:
        """A line that says the same under another name goes."""
        others = [wrong for wrong, right in MISSPELLINGS.items() if right == key]
        if value is not None and key in ("tunnel", "ngrok"):
            others = ["tunnel", "ngrok"]
        elif key == "max_request_body_bytes":  # Only that line shows that nobody has asked for these, so they go too.
            others = sources.unasked_limits(self._texts_by_key(self._first))
        self.changes = {**self.changes, **dict.fromkeys(others), key: value}

    def settings(self) -> Settings:
        """They are checked as a start would check them."""
        return checked(self._launch.settings(os.environ, self.text))

    def problem(self) -> str:
        try:
            self.settings()
        except SettingsError as error:
            return str(error)
        return ""

    def winner_over(self, key: str) -> str:
        """Says which flag, variable or other line keeps this key's line from applying, if one does."""
        entry = self.settings().origins.get("tunnel" if key == "ngrok" else key)
        entry = _secrets_of(self._launch).get(key, entry)
        if entry and entry.source in ("flag", "variable"):
            return f"{entry.where} still wins over the file."
        lines = formats.read_config(self.text, str(self.path))
        own = [line.where for line in lines if line.name == key]
        return f"{entry.where} still wins over it." if entry and own and entry.where not in own else ""

    def withheld_keys(self) -> Iterator[str]:
        """Says which keys are for another host than their provider now has."""
        routes = routes_of(self.settings())
        yield from filter(None, (route.key_problem() for route in routes.values()))
        # This terminal may lack a variable in which the running proxy has a key.
        unseen = {key: one.where for key, one in _secrets_of(self._launch).items() if one.where not in os.environ}
        for old in self._routes_left():
            for key in (old.setting("api_key"), old.setting("extra_headers")):
                if key in unseen and old.name in routes:
                    yield (
                        f"A key in {unseen[key]} is for {old.host}, so the proxy does not send it to the new host."
                        f" Change that variable, or let the same key move with {config_command(key)}."
                    )

    def save(self) -> None:
        """Another command or an editor may have changed the file meanwhile, and those changes stay."""
        if not self.problem():  # The hosts come first, because a running proxy may read the file at once.
            settings = self.settings()
            hosts.note(self.earlier or settings, self._routes_left())
            for key, value in self.changes.items():
                _entrust(settings, key, value)
        with self._writing():
            self._before_save = self._read()
            text = _changed(self._before_save, self.changes)
            replace_private(self.path, text.encode())
            self._saved = text

    def undo(self) -> None:
        """Take back what `save` changed, and nothing that someone else has changed since."""
        if self._saved is None:
            return
        with self._writing():
            text = self._read()
            if text != self._saved:
                before, saved, now = (self._texts_by_key(one) for one in (self._before_save, self._saved, text))
                text = _changed(text, {key: before.get(key) for key in self.changes if now.get(key) == saved.get(key)})
                replace_private(self.path, text.encode())
            elif self._before_save is None:
                self.path.unlink()
            else:
                replace_private(self.path, self._before_save.encode())

    def _routes_left(self) -> list[Route]:
        """The earlier routes that are gone now, or have another host."""
        earlier = routes_of(self.earlier) if self.earlier else {}
        now = {name: route.host for name, route in routes_of(self.settings()).items()}
        return [route for name, route in earlier.items() if route.host and now.get(name) != route.host]

    def _read(self) -> str | None:
        return sources.read_text(self.path) if os.path.exists(self.path) else None

    def _texts_by_key(self, text: str | None) -> dict[str, str]:
        return {entry.name: entry.text for entry in formats.read_config(text or "", str(self.path)) if entry.text}

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with locked(self.path):
                yield
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}. It is unchanged.") from None


def _changed(text: str | None, changes: Changes) -> str:
    """A file that does not exist yet begins as the default file."""
    text = default_file() if text is None else text
    for key, value in changes.items():
        text = formats.with_line(text, key, value)
    return text


def _entrust(settings: Settings, key: str, value: str | None) -> None:
    """Only what was typed gains the host. A variable that wins over the file may hold another host's key."""
    name, _, field = key.rpartition(".")
    route = routes_of(settings).get(name)
    if value and route and route.host and field in ("api_key", "extra_headers"):
        typed = ProviderSettings(**{field: DECLARATIONS[field].parse(value)})
        hosts.entrust(settings, route._replace(held_key=typed.held_key or "", extra_headers=typed.extra_headers), field)


def _secrets_of(launch: Launch) -> dict[str, Entry]:
    """The secret settings in its flags and variables. They have no text, because nothing saves them."""
    withheld = launch.withheld.items()
    return {key: Entry(key, "", where) for key, where in withheld if declaration_of(key) and ".env" not in where}


def _show(launch: Launch) -> None:
    settings = launch.settings(os.environ, is_quiet=False)
    values, secrets = settings.by_key(), _secrets_of(launch)
    rows = []
    for key, entry in {**settings.origins, **secrets}.items():
        declaration = slips.checked_declaration(key, entry.where)
        if key in secrets or key not in DECLARATIONS or values[key] != declaration.default:
            where = entry.where.removeprefix(f"{settings.config_path}, ")
            rows.append((f"{key}: {'(hidden)' if declaration.is_secret else entry.text}", where))
    width = min(max((len(setting) for setting, _ in rows), default=0), 50)
    say(f"Config file: {settings.config_path}", *(f"  {setting:<{width}}  # {where}" for setting, where in rows))
    if not rows:
        say(f"Every setting has its default. {config_command('KEY', 'VALUE')} changes one, and --help lists them.")


def _unset(draft: Draft, run: Running | None, name: str) -> None:
    """The name is a key, even a misspelt one, or else a provider's, which stands for all of its keys."""
    earlier, before = draft.earlier, draft.text
    key, provider = formats.key_of(name), name.lower()
    for one in (key, *(f"{provider}.{field}" for field in PROVIDER_FIELDS)):
        draft.set(one, None)
    if draft.text != before:
        _apply(draft, run, key if declaration_of(key) else provider, "Unset")
    elif earlier and provider in earlier.added:
        say(f"{provider} is set by a variable, and not in {draft.path}. {command('config')} names it.")
    elif earlier and hosts.forget_removed(earlier, provider):
        say(f"{provider} is forgotten. A model's name that begins with {provider}/ may now go to the main provider.")
    else:
        say(f"{_known(name)} is not set in {draft.path}.")


def _apply(draft: Draft, run: Running | None, key: str, verb: str) -> None:
    """Check and save a change, and say what follows from it."""
    problem = draft.problem()
    if problem and draft.earlier:  # A file that is wrong already must be mendable one line at a time.
        raise SettingsError(f"Nothing was changed, because the file would then be wrong. {problem}")
    draft.save()
    say(f"{verb} {key} in {draft.path}.")
    if problem:
        say(f"The file does not apply yet. {problem}")
        return
    say(*draft.withheld_keys())
    if winner := draft.winner_over(key):
        say(winner)
    elif run and (key in (*NEED_RESTART, "ngrok") or run.backend != draft.settings().backend):
        say(f"It applies after a restart: run {command('restart')}.")
    elif run:
        say("The running proxy applies it within two seconds.")


def _known(typed: str) -> str:
    key = formats.key_of(typed)
    slips.checked_declaration(key, "config")
    return MISSPELLINGS.get(key, key)


def _value_for(key: str, given: list[str]) -> str:
    declaration = declaration_of(key)
    if declaration and declaration.is_secret:
        if given:
            raise SettingsError(
                f"A secret on the command line shows in process lists. Run {config_command(key)} alone: it asks."
            )
        given = [ask_secret(f"{key} (hidden): ") if has_keyboard() else sys.stdin.readline().removeprefix("\ufeff")]
    if not (value := sources.unquoted("".join(given))):
        raise SettingsError(f"`{key}` needs a value. `config unset {key}` gives it its default.")
    if printable(value) != value:
        raise SettingsError(f"`{key}` cannot hold a line break or an invisible character. Type or copy it again.")
    parsed = sources.parse_entries([Entry(key, value, "config set")])[key].value
    if key in sources.STORE_LIMITS:
        return f"{parsed:_}"  # The underscores tell it from the same number as the original wrote it, unasked.
    # In the file, a relative path would start from the file's folder, and not from the one where the user typed it.
    return str(parsed.absolute()) if isinstance(parsed, Path) else value
