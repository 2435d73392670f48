"""Merges the sources of settings: flag over environment over config file over `.env` over default."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import SettingsError, command, config_command
from ..system.files import create_private, patiently
from . import slips, values
from .formats import Entry, read_config, read_dotenv
from .schema import (
    CURSOR_DEFAULTS,
    DECLARATIONS,
    KNOWN_PROVIDERS_KEYS,
    MISSPELLINGS,
    PROVIDER_FIELDS,
    ProviderSettings,
    Settings,
    default_file,
)
from .slips import checked_declaration

log = logging.getLogger(__name__)

Layer = dict[str, Entry]  # The checked entries of one source, by their keys.

_CURSORS_DEFAULT = Entry("", "", "the Cursor backend's default", "default")
_EXPOSE_THINKING = "CURSORPIPE_EXPOSE_THINKING"
# A .env may have come with a cloned repository, so it cannot open the proxy to the network or redirect it.
_DOTENV_SETTINGS = ("thinking_level", "model", "port", "access_token", "cursor_api_key", "session_ttl_minutes")
# Old config files spell out DeepSeek's defaults for these, which nobody means for the Cursor backend.
_SPELLED_OUT = ("port", "model", "thinking", "reasoning_effort")
STORE_LIMITS = _AGE, _ROWS = "reasoning_cache_max_age_seconds", "reasoning_cache_max_rows"
# The original wrote one pair of these limits or the other into every user's file, beside a limit on a request's size.
_ORIGINALS_LIMITS = ({_AGE: "604800", _ROWS: "10000"}, {_AGE: "2592000", _ROWS: "100000"})


def load(
    flags: Mapping[str, str],
    environment: Mapping[str, str],
    text: str | None = None,
    is_quiet: bool = False,
    folder: Path | None = Path(),
) -> Settings:
    """Each source becomes a layer of checked values, and a later layer wins over an earlier one.

    `text` stands for the config file's. `is_quiet` is for a second look at a file whose warnings the user has seen.
    `folder` is where `.env` lies, if anywhere.
    """
    path = config_path(flags, environment)
    if text is None:
        _create_if_missing(path)
    file = _from_file(read_text(path) if text is None else text, path, is_quiet)
    variables = {name: Entry(name, unquoted(text), name, "variable") for name, text in environment.items()}
    flagged = _from_flags(flags)
    backend = (file | _from_variables(variables, ["backend"], False) | flagged).get("backend")
    on_cursor = bool(backend and backend.value == "cursor")

    of_added = [f"{key.rpartition('.')[0]}.{name}" for key in file if "." in key for name in PROVIDER_FIELDS]
    keys = dict.fromkeys((*DECLARATIONS, *KNOWN_PROVIDERS_KEYS, *of_added))
    dotenv = _read_dotenv(folder / ".env", is_quiet) if on_cursor and folder else {}
    from_variables = _from_variables(variables, keys, on_cursor)
    layers = [file, from_variables, flagged]
    if on_cursor:
        from_dotenv = _from_variables(dotenv, _DOTENV_SETTINGS, on_cursor)
        layers = [_implied(CURSOR_DEFAULTS, _CURSORS_DEFAULT), from_dotenv, _for_cursor(file), from_variables, flagged]
    exposure = (dotenv | variables).get(_EXPOSE_THINKING)
    if exposure and exposure.text.lower() in values.TRUE and not any("thinking_level" in layer for layer in layers):
        # It ranks just below its own source, so that this and every higher one can still change the effort.
        layers.insert(1 if exposure.source == "dotenv" else -2, _implied({"thinking_level": "high"}, exposure))
    merged: Layer = {}
    for layer in layers:
        merged |= _with_shorthands_expanded(layer)
    known = {variable for key in keys for variable in variable_names(key, True)}
    slips.check_variables([entry for name, entry in (dotenv | variables).items() if name not in known], merged)

    path = path.absolute()
    chosen = {name: one.value for name, one in merged.items() if "." not in name}
    chosen |= {name: path.parent / value for name, value in chosen.items() if isinstance(value, Path)}
    chosen.setdefault("reasoning_content_path", _usual_store(path.parent))
    return Settings(
        **chosen,
        added={} if on_cursor else _added_providers(merged),
        config_path=path,
        origins=merged,
    )


def _usual_store(config_folder: Path) -> Path:
    """A config file may lie in a project, where no store belongs. But one that is there already holds open chats."""
    usual = DECLARATIONS["reasoning_content_path"].default
    at_home, beside_config = Path(os.path.expanduser(usual)), config_folder / str(usual.name)
    return at_home if at_home.is_absolute() and not os.path.exists(beside_config) else beside_config


def variable_names(name: str, on_cursor: bool) -> list[str]:
    """The variables that set `name`, strongest first."""
    if "." in name:
        return ["PROXY_" + name.upper().replace(".", "_").replace("-", "_")]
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


def named_config(flags: Mapping[str, str], environment: Mapping[str, str]) -> str | None:
    in_variable = environment.get("PROXY_CONFIG") or environment.get("DEEPSEEK_CURSOR_PROXY_CONFIG_PATH")
    return flags.get("config") or in_variable


def config_path(flags: Mapping[str, str], environment: Mapping[str, str]) -> Path:
    named = named_config(flags, environment)
    try:
        path = values.path(unquoted(named or "") or "~/.deepseek-cursor-proxy/config.yaml")
    except ValueError as error:
        raise SettingsError(f"The config file's path {error}. Name a file with --config.") from None
    if named and not os.path.exists(path):
        raise SettingsError(f"The config file {path} does not exist. Create it, or check the path.")
    return path


def _create_if_missing(path: Path) -> None:
    if not os.path.exists(path):
        try:
            create_private(path, default_file().encode())
        except FileExistsError:
            pass  # Another proxy is starting too.
        except OSError as error:
            log.warning("Cannot create %s (%s), so the defaults apply.", path, error.strerror)


def read_text(path: Path) -> str:
    """A file that does not exist is empty."""
    try:
        return decoded(patiently(path.read_bytes), path) if path.exists() else ""
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


def decoded(content: bytes, path: Path) -> str:
    """A byte order mark stays, like the line ends, so that a file is written back as it was."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in content:  # What PowerShell's >> appends is UTF-16, which passes for UTF-8 with NULs in it.
            return content.decode()
    raise SettingsError(
        f"{path} is not UTF-8 text. Save it again with the encoding UTF-8, and retype any line that PowerShell added."
    )


def parse_entries(entries: Iterable[Entry]) -> Layer:
    layer: Layer = {}
    for entry in entries:
        name, declaration = MISSPELLINGS.get(entry.name, entry.name), checked_declaration(entry.name, entry.where)
        if not entry.text:
            continue
        try:
            given = entry._replace(value=declaration.parse(entry.text))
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


def _from_file(text: str, path: Path, is_quiet: bool) -> Layer:
    entries = list(read_config(text, str(path)))
    ignored = [entry for entry in entries if slips.is_harmless(entry)]
    warnings = [f"{entry.where}: `{entry.name[:40]}` is not a setting, so it is ignored." for entry in ignored]
    layer = parse_entries(entry for entry in entries if entry not in ignored)
    for key in unasked_limits({key: given.text for key, given in layer.items()}):
        warnings.append(
            f"{layer.pop(key).where}: the original proxy wrote this limit by itself, so it erases nothing."
            f" Remove it with {command(f'config unset {key}')}, or ask for one with {config_command(key, 'NUMBER')}."
        )
    for warning in () if is_quiet else warnings:
        log.warning("%s", warning)
    return layer


def unasked_limits(texts: Mapping[str, str]) -> list[str]:
    """The keys of a config file that would erase more than our defaults, and are still as the original wrote them."""
    as_older, as_newer = ([key for key in STORE_LIMITS if texts.get(key) == one[key]] for one in _ORIGINALS_LIMITS)
    is_mixed = as_older and as_newer  # Then the user has typed one of the two, and nothing says which.
    if is_mixed or "max_request_body_bytes" not in texts:
        return []
    return [key for key in as_older + as_newer if int(texts[key]) != DECLARATIONS[key].default]


def _from_flags(flags: Mapping[str, str]) -> Layer:
    """A relative path in a flag starts from the folder in which it was typed."""
    entries = (Entry(name, unquoted(text), flag_of(name)) for name, text in flags.items() if name != "config")
    return {
        name: given._replace(value=given.value.absolute()) if isinstance(given.value, Path) else given
        for name, given in parse_entries(entries).items()
    }


def _added_providers(merged: Layer) -> dict[str, ProviderSettings]:
    groups: dict[str, dict[str, Any]] = {}
    for key, given in merged.items():
        name, dot, own_key = key.rpartition(".")
        if dot:
            groups.setdefault(name, {})[own_key] = given.value
    return {name: ProviderSettings(**own) for name, own in groups.items()}


def _implied(meaning: Mapping[str, Any], cause: Entry) -> Layer:
    return {name: cause._replace(name=name, text=str(value).lower(), value=value) for name, value in meaning.items()}


def _from_variables(variables: Mapping[str, Entry], names: Iterable[str], on_cursor: bool) -> Layer:
    entries = []
    for name in names:
        found = [variables[variable] for variable in variable_names(name, on_cursor) if variable in variables]
        entries += [entry._replace(name=name) for entry in found if entry.text][:1]
    return parse_entries(entries)


def _read_dotenv(path: Path, is_quiet: bool) -> dict[str, Entry]:
    if not os.path.isfile(path):
        return {}
    wanted = [variable for name in (*_DOTENV_SETTINGS, "host") for variable in variable_names(name, True)]
    variables = {entry.name: entry for entry in read_dotenv(read_text(path), ["CURSORPIPE_", *wanted])}
    for name in variable_names("host", True):
        if name in variables and not is_quiet:
            log.warning("%s: %s is ignored there. Use --host or the real environment.", variables[name].where, name)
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
        # The opposite is no slip: the original wrote `ngrok: true` into every file, and `setup` added a tunnel.
        if not ngrok.value and "tunnel" in layer and layer["tunnel"].value == "ngrok":
            advice = f"{config_command('tunnel', 'ngrok')}, or `none`" if ngrok.source == "file" else "one of them"
            raise SettingsError(
                f"{ngrok.where} turns ngrok off, and {layer['tunnel'].where} turns it on."
                f" They disagree, so choose {advice}."
            )
        layer = _implied({"tunnel": "ngrok" if ngrok.value else "none"}, ngrok) | layer
    if level := layer.get("thinking_level"):
        meaning = (
            {"thinking": "disabled"}
            if level.value == "off"
            else {"thinking": "enabled", "reasoning_effort": level.value}
        )
        layer |= _implied(meaning, level)
    return layer
