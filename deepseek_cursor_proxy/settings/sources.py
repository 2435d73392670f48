"""Merges the sources of settings: flag over environment over `.env` over config file over default."""

import io
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SettingsError
from ..models import providers
from ..system.files import create_private
from . import values
from .formats import Entry, read_config, read_dotenv
from .schema import (
    CURSOR_DEFAULTS,
    DECLARATIONS,
    MISSPELLINGS,
    PROVIDER_FIELDS,
    Declaration,
    ProviderSettings,
    Settings,
    declaration_of,
    default_file,
)

log = logging.getLogger(__name__)


class Given(NamedTuple):
    """A checked value, and the entry that it came from."""

    value: Any
    entry: Entry


Layer = dict[str, Given]

CONFIG_VARIABLES = ("PROXY_CONFIG", "DEEPSEEK_CURSOR_PROXY_CONFIG_PATH")
_CURSORS_DEFAULT = Entry("", "", "the Cursor backend's default", "default")
_EXPOSE_THINKING = "CURSORPIPE_EXPOSE_THINKING"
# A .env may have come with a cloned repository, so it cannot open the proxy to the network or redirect it.
_DOTENV_SETTINGS = ("thinking_level", "model", "port", "access_token", "cursor_api_key", "session_ttl_minutes")
# Old config files spell out DeepSeek's defaults for these, which nobody means for the Cursor backend.
_SPELLED_OUT = ("port", "model")
KNOWN_PROVIDERS_KEYS = [f"{provider}.{name}" for provider in providers.NAMES for name in PROVIDER_FIELDS]
# An unknown key with one of these in it was meant to guard access or money, or to add a provider.
_MATTERS = re.compile(r"token(?!s)|key|secret|auth|password|budget|\.")


def load(
    flags: Mapping[str, str],
    environment: Mapping[str, str],
    text: str | None = None,
    inherited: Iterable[Entry] = (),
    is_quiet: bool = False,
) -> Settings:
    """Each source becomes a layer of checked values, and a later layer wins over an earlier one.

    `text` stands for the config file's. `inherited` holds the flags and variables of a running proxy.
    `is_quiet` is for a second look at a file whose warnings the user has seen.
    """
    path = config_path(flags, environment)
    if text is None:
        _create_if_missing(path)
    file = parse_entries(
        _without_foreign_keys(read_config(read_text(path) if text is None else text, str(path)), is_quiet)
    )
    typed = (Entry(name, unquoted(text), flag_of(name)) for name, text in flags.items() if name != "config")
    flagged = {
        name: given._replace(value=given.value.absolute()) if isinstance(given.value, Path) else given
        for name, given in (parse_entries(inherited) | parse_entries(typed)).items()
    }
    variables = {name: Entry(name, unquoted(text), name, "variable") for name, text in environment.items()}
    backend = {**file, **_from_variables(variables, ["backend"], False), **flagged}.get("backend")
    on_cursor = bool(backend and backend.value == "cursor")
    dotenv = _read_dotenv() if on_cursor else {}
    layers = [
        *((_implied(CURSOR_DEFAULTS, _CURSORS_DEFAULT), _for_cursor(file)) if on_cursor else (file,)),
        _from_variables(dotenv, _DOTENV_SETTINGS, on_cursor),
        _from_variables(variables, (*DECLARATIONS, *KNOWN_PROVIDERS_KEYS), on_cursor),
        flagged,
    ]
    if _exposes_thinking(dotenv | variables) and not any("thinking_level" in layer for layer in layers):
        # Variables and flags can still change the effort.
        layers.insert(-2, _implied({"thinking_level": "high"}, (dotenv | variables)[_EXPOSE_THINKING]))
    merged: Layer = {}
    for layer in layers:
        merged.update(_with_shorthands_expanded(layer))
    chosen = {"reasoning_content_path": DECLARATIONS["reasoning_content_path"].default}
    chosen |= {name: given.value for name, given in merged.items() if "." not in name}
    chosen |= {name: path.absolute().parent / value for name, value in chosen.items() if isinstance(value, Path)}
    return Settings(
        **chosen,
        added={} if on_cursor else _added_providers(merged),
        config_path=path.absolute(),
        origins={name: given.entry for name, given in merged.items()},
    )


def is_override(entry: Entry) -> bool:
    """Whether it came with the start of the proxy, so that a command elsewhere cannot read it again."""
    return entry.source in ("flag", "variable", "dotenv")


def variable_names(name: str, on_cursor: bool) -> list[str]:
    """The variables that set `name`, strongest first."""
    if "." in name:
        return [f"PROXY_{name.upper().replace('.', '_')}"]
    declaration = DECLARATIONS[name]
    if not on_cursor:
        return [f"PROXY_{name.upper()}", *declaration.variables]
    others = [variable for variable in declaration.variables if not variable.startswith("DEEPSEEK_")]
    return [f"PROXY_{name.upper()}", *others, *declaration.cursor_variables]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def unquoted(text: str) -> str:
    """Windows' cmd and Docker's --env-file hand over the quotes that a shell would have removed."""
    quoted = re.fullmatch(r"""(["'])(.*)\1""", text.strip(), re.DOTALL)
    return (quoted[2] if quoted else text).strip()


def config_path(flags: Mapping[str, str], environment: Mapping[str, str]) -> Path:
    named = flags.get("config") or next(filter(None, map(environment.get, CONFIG_VARIABLES)), None)
    try:
        path = values.path(unquoted(named or "") or "~/.deepseek-cursor-proxy/config.yaml")
    except ValueError as error:
        raise SettingsError(f"The config file's path {error}. Name a file with --config.") from None
    if named and not path.exists():
        raise SettingsError(f"The config file {path} does not exist. Create it, or check the path.")
    return path


def _create_if_missing(path: Path) -> None:
    if not path.exists():
        try:
            create_private(path, default_file().encode())
        except FileExistsError:
            pass  # Another proxy is starting too.
        except OSError as error:
            log.warning("Cannot create %s (%s), so the defaults apply.", path, error.strerror)


def read_text(path: Path) -> str:
    """A file that does not exist is empty."""
    try:
        return decoded(path.read_bytes(), path) if path.exists() else ""
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


def decoded(content: bytes, path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()  # This also turns every line end into \n.
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def parse_entries(entries: Iterable[Entry]) -> Layer:
    layer: Layer = {}
    for entry in entries:
        name, declaration = MISSPELLINGS.get(entry.name, entry.name), checked_declaration(entry.name, entry.where)
        if not entry.text:
            continue
        try:
            given = Given(declaration.parse(entry.text), entry)
        except ValueError as error:
            # An @ may follow a password in a URL, and an API key may have been pasted into the wrong line.
            is_hidden = declaration.is_secret or "@" in entry.text or entry.text.startswith("sk-")
            raise SettingsError(
                f"{entry.where}: `{name}` {error}{'' if is_hidden else f', not {entry.text[:60]!r}'}."
            ) from None
        # The right spelling may have been added to a file that still has the original's.
        if entry.name in MISSPELLINGS:
            layer.setdefault(name, given)
        elif layer.setdefault(name, given).value != given.value and name not in MISSPELLINGS.values():
            raise SettingsError(f"{entry.where}: `{name}` is already set to something else. Keep one of the lines.")
        else:
            layer[name] = given
    return layer


def checked_declaration(key: str, where: str) -> Declaration:
    if declaration := declaration_of(key):
        return declaration
    provider, dot, name = key.rpartition(".")
    if dot and name in PROVIDER_FIELDS:
        raise SettingsError(f"{where}: a provider's name must begin with a letter or a digit, and be ASCII.")
    meant = (
        provider + dot + nearest(name, PROVIDER_FIELDS)
        if dot
        else nearest(name, [*DECLARATIONS, *KNOWN_PROVIDERS_KEYS])
    )
    raise SettingsError(f"{where}: unknown setting `{key[:40]}`. Did you mean `{meant[:80]}`?")


def nearest(word: str, known: Collection[str], cutoff: float = 0) -> str:
    """It is "" if none has at least the `cutoff` of likeness."""
    from difflib import get_close_matches  # It is slow to import, and needed only for a mistake.

    return "".join(get_close_matches(word[:40], known, n=1, cutoff=cutoff))


def _without_foreign_keys(entries: Iterable[Entry], is_quiet: bool) -> Iterator[Entry]:
    """The original ignores a key that it does not know, so its users' files have some. A likely slip still counts."""
    for entry in entries:
        if declaration_of(entry.name) or _MATTERS.search(entry.name) or nearest(entry.name, DECLARATIONS, cutoff=0.75):
            yield entry
        elif not is_quiet:
            log.warning("%s: `%s` is not a setting, so it is ignored.", entry.where, entry.name[:40])


def _added_providers(merged: Layer) -> dict[str, ProviderSettings]:
    groups: dict[str, Layer] = {}
    for key, given in merged.items():
        name, dot, own_key = key.rpartition(".")
        if dot:
            groups.setdefault(name, {})[own_key] = given
    added = {name: ProviderSettings(**{key: one.value for key, one in own.items()}) for name, own in groups.items()}
    for name, setup in added.items():
        if problem := _problem_with(name, setup):
            key, words = problem
            raise SettingsError(f"{groups[name].get(key, next(iter(groups[name].values()))).entry.where}: {words}")
    return added


def _problem_with(name: str, setup: ProviderSettings) -> tuple[str, str] | None:
    """The key that is at fault, and the cause."""
    named, at_address = providers.by_name(setup.provider or name), providers.by_address(setup.base_url)
    if setup.provider and not named:
        return "provider", f"`{name}.provider` must be one of {', '.join(providers.NAMES)}."
    if not setup.base_url and not named:
        meant = nearest(name, providers.NAMES, cutoff=0.7)
        return (
            "",
            f"`{name}` is not a known provider, so it needs `{name}.base_url`.{meant and f' Did you mean `{meant}`?'}",
        )
    if named and not (setup.base_url or named.url):
        return "provider", f"{named.title} has no usual address, so it needs `{name}.base_url`."
    host = at_address if setup.base_url else named
    if host and host.url and (setup.base_url or host.url).startswith("https:"):  # It is a cloud service.
        if named and named is not host:
            return (
                "base_url",
                f"`{name}.base_url` is {host.title}'s address, so {named.title}'s API key would go there.",
            )
        if not setup.held_key:
            return "", f"`{name}` needs `{name}.api_key`. A client's own API key goes to the main provider alone."
    return None


def _implied(values: Mapping[str, Any], cause: Entry) -> Layer:
    return {name: Given(value, cause._replace(name=name, text=str(value).lower())) for name, value in values.items()}


def _from_variables(variables: Mapping[str, Entry], names: Iterable[str], on_cursor: bool) -> Layer:
    entries = []
    for name in names:
        found = [variables[variable] for variable in variable_names(name, on_cursor) if variable in variables]
        entries += [entry._replace(name=name) for entry in found if entry.text][:1]
    return parse_entries(entries)


def _exposes_thinking(variables: Mapping[str, Entry]) -> bool:
    return _EXPOSE_THINKING in variables and variables[_EXPOSE_THINKING].text.lower() in values.TRUE


def _read_dotenv() -> dict[str, Entry]:
    if not Path(".env").is_file():
        return {}
    hosts = variable_names("host", True)
    wanted = {variable for name in _DOTENV_SETTINGS for variable in variable_names(name, True)}
    variables = {
        entry.name: entry for entry in read_dotenv(read_text(Path(".env")), {*wanted, *hosts, _EXPOSE_THINKING})
    }
    for variable in variables.keys() & hosts:
        log.warning(
            "%s: %s is ignored there. Use --host or the real environment.",
            variables[variable].where,
            variable,
        )
    return variables


def _for_cursor(file: Layer) -> Layer:
    """Leave out what the file says for DeepSeek's sake. A file never opens a tunnel for this backend."""
    is_for_cursor = "backend" in file and file["backend"].value == "cursor"
    return {
        name: given
        for name, given in file.items()
        if name not in ("tunnel", "ngrok")
        and (is_for_cursor or name not in CURSOR_DEFAULTS)
        and not (name in _SPELLED_OUT and given.value == DECLARATIONS[name].default)
    }


def _with_shorthands_expanded(layer: Layer) -> Layer:
    """Expanding within each source lets the higher source win, whichever name it used."""
    layer = dict(layer)
    if ngrok := layer.pop("ngrok", None):
        layer = _implied({"tunnel": "ngrok" if ngrok.value else "none"}, ngrok.entry) | layer
    if level := layer.get("thinking_level"):
        meaning = (
            {"thinking": "disabled"}
            if level.value == "off"
            else {"thinking": "enabled", "reasoning_effort": level.value}
        )
        layer |= _implied(meaning, level.entry)
    return layer
