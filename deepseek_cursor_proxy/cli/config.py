"""`config`, `config set` and `config unset`: show the settings, and change one line of the config file."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..errors import SettingsError, SetupError, config_command
from ..settings import formats, sources
from ..settings.formats import Entry
from ..settings.routes import offer_of, routes_of
from ..settings.schema import (
    DECLARATIONS,
    MISSPELLINGS,
    NEED_RESTART,
    PROVIDER_FIELDS,
    Settings,
    declaration_of,
    default_file,
)
from ..system.files import locked, replace_private
from ..system.terminal import ask_secret, has_keyboard, printable, say
from ..usage.prices import Prices
from . import running
from .running import Running

Changes = Mapping[str, str | None]  # None unsets a key.


def config(words: list[str], flags: Mapping[str, str]) -> int:
    run = running.find(flags)
    match words:
        case []:
            _show(flags, run)
        case ["set", key, *value] if len(value) < 2:
            key = _known(key)
            _change(flags, run, key, _value_for(key, value))
        case ["unset", key]:
            _change(
                flags, run, key.lower() if key.lower() in Draft(flags, run).providers() else formats.key_of(key), None
            )
        case _:
            raise SettingsError(
                "Use `config`, `config set KEY VALUE` or `config unset KEY`. Put quotes around a value with spaces."
            )
    return 0


class Draft:
    """Changes of the config file that are not saved yet. They are checked against the file as it was at first."""

    def __init__(self, flags: Mapping[str, str], run: Running | None) -> None:
        self.path = sources.config_path(running.with_config_of(flags, run), os.environ)
        self.changes: Changes = {}  # It is replaced whole, so a caller can keep it, and put it back after a trial.
        self._flags, self._run = flags, run
        self._first = self._read()
        self._before_save: str | None = None
        self._saved: str | None = None
        self._trials: dict[str, Changes] = {}

    @property
    def text(self) -> str:
        text = _changed(self._first, self.changes)
        self._trials[text] = self.changes
        return text

    @text.setter
    def text(self, earlier: str) -> None:
        self.changes = self._trials[earlier]

    def set(self, key: str, value: str | None) -> None:
        """A line that says the same under another name goes."""
        others = [wrong for wrong, right in MISSPELLINGS.items() if right == key]
        if value is not None and key in ("tunnel", "ngrok"):
            others = ["tunnel", "ngrok"]
        self.changes = {**self.changes, **dict.fromkeys(others), key: value}

    def settings(self) -> Settings:
        """They are checked as a start would check them."""
        settings = running.settings_of(self._flags, self._run, self.text, is_quiet=True)
        offer_of(settings)
        Prices(settings.prices_path)
        return settings

    def problem(self) -> str:
        try:
            self.settings()
        except SettingsError as error:
            return str(error)
        return ""

    def providers(self) -> list[str]:
        return [] if self.problem() else list(self.settings().added)

    def winner_over(self, key: str) -> str:
        """Says which flag, variable or other line keeps this key's line from applying, if one does."""
        origins = self.settings().origins
        inherited = self._run.overrides if self._run else ()
        entry = origins.get("tunnel" if key == "ngrok" else key)
        entry = next((one for one in inherited if one.name == key and one.source != "dotenv"), entry)
        if entry and entry.source in ("flag", "variable"):
            return f"{entry.where} still wins over the file."
        lines = formats.read_config(self.text, str(self.path))
        own = [line.where for line in lines if line.name == key]
        return f"{entry.where} still wins over it." if entry and own and entry.where not in own else ""

    def save(self) -> None:
        """Another command or an editor may have changed the file meanwhile, and those changes stay."""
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

    def _read(self) -> str | None:
        """A byte order mark is kept, like the line ends."""
        return sources.read_text(self.path, "utf-8") if os.path.exists(self.path) else None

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


def _show(flags: Mapping[str, str], run: Running | None) -> None:
    settings = running.settings_of(flags, run)
    values, secrets = settings.by_key(), {one.name: one for one in (run.overrides if run else ()) if not one.text}
    rows = []
    for key, entry in {**settings.origins, **secrets}.items():
        declaration = sources.checked_declaration(key, entry.where)
        if key in secrets or key not in DECLARATIONS or values[key] != declaration.default:
            where = entry.where.removeprefix(f"{settings.config_path}, ")
            rows.append((f"{key}: {'(hidden)' if declaration.is_secret else entry.text}", where))
    width = min(max((len(setting) for setting, _ in rows), default=0), 50)
    say(f"Config file: {settings.config_path}", *(f"  {setting:<{width}}  # {where}" for setting, where in rows))
    if not rows:
        say(f"Every setting has its default. {config_command('KEY', 'VALUE')} changes one, and --help lists them.")


def _change(flags: Mapping[str, str], run: Running | None, key: str, value: str | None) -> None:
    draft = Draft(flags, run)
    before, was_wrong = draft.text, bool(draft.problem())
    earlier = None if was_wrong else draft.settings()
    is_provider = value is None and key in draft.providers()
    for name in [f"{key}.{field}" for field in PROVIDER_FIELDS] if is_provider else [key]:
        draft.set(name, value)
    if value is None and draft.text == before:
        say(f"{_known(key)} is not set in {draft.path}.")
        return
    # A file with two slips must be mendable one line at a time.
    if (problem := draft.problem()) and not was_wrong:
        raise SettingsError(f"Nothing was changed, because the file would then be wrong. {problem}")
    for moved in _moved_keys(earlier, draft.settings()) if earlier and not problem else ():
        say(f"The address changes, so {moved} would go to another host. Give its value for the new one.")
        draft.set(moved, _value_for(moved, []))
    draft.save()
    say(f"{'Unset' if value is None else 'Set'} {key} in {draft.path}.")
    if problem:
        say(f"The file does not apply yet. {problem}")
        return
    if winner := draft.winner_over(key):
        say(winner)
    elif run and (key in (*NEED_RESTART, "ngrok") or not run.would_reload(draft.settings())):
        say("It applies after a restart: run `deepseek-cursor-proxy stop`, and start the proxy again.")
    elif run:
        say("The running proxy applies it within two seconds.")


def _moved_keys(old: Settings, new: Settings) -> list[str]:
    """The API keys in the file whose provider has another host now. They must change in the same save."""
    before = routes_of(old)
    moved = (route for name, route in routes_of(new).items() if name in before and before[name].host != route.host)
    keys = (
        route.setting("api_key" if new.by_key().get(route.setting("api_key")) else "extra_headers")
        for route in moved
        if route.held_key
    )
    entries = map(new.origins.get, keys)
    return [entry.name for entry in entries if entry and not sources.is_override(entry)]


def _known(typed: str) -> str:
    key = formats.key_of(typed)
    sources.checked_declaration(key, "config")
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
    checked = sources.parse_entries([Entry(key, value, "config set")])[key].value
    if key == sources.AGE:
        return f"{checked:_}"  # The underscores tell it from the same number as the original wrote it, unasked.
    # In the file, a relative path would start from the file's folder, and not from the one where the user typed it.
    return str(checked.absolute()) if isinstance(checked, Path) else value
