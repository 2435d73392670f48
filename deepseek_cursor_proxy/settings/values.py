"""Turns a setting's text into its value. A ValueError finishes the sentence "<name> ...", without the value."""

import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from ..models import providers
from ..system.jsontext import JsonObject, parse

T = TypeVar("T")

TRUE = ("true", "yes", "on", "y", "1")
FALSE = ("false", "no", "off", "n", "0")
_NOTHING = ("none", "null", "nil", "disabled", *FALSE)
_SWITCH_WORDS = (*_NOTHING, "enabled", *TRUE)
# How shells and templates refer to a variable. A password may have a $ or a % in it, so a bare name must stand alone.
_VARIABLE = r".*\$(\{.*\}|\(.*\)|env:).*|\$([A-Z_][A-Z0-9_]*|[a-z_]+)|%\w+%|\{.*\}|<.*>|os\.environ/\w+"


def optional(read: Callable[[str], T], nothing: T | None = None) -> Callable[[str], T | None]:
    """For a setting that can be switched off, and whose value would otherwise be the very word that says so."""
    return lambda text: nothing if text.lower() in _NOTHING else read(text)


def boolean(text: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise ValueError("must be true or false")
    return text.lower() in TRUE


def boolean_or_cursor(text: str) -> bool:
    """`setup` once wrote the word `cursor` into config files, for what is now the only way to be on."""
    return text.lower() == "cursor" or boolean(text)


def choice(*names: str, aliases: dict[str, str] | None = None) -> Callable[[str], str]:
    known = {**{name: name for name in names}, **(aliases or {})}

    def read(text: str) -> str:
        if text.lower() not in known:
            raise ValueError(f"must be {', '.join(names[:-1])} or {names[-1]}")
        return known[text.lower()]

    return read


def whole_number(lowest: int, highest: int = 2**53) -> Callable[[str], int]:
    def read(text: str) -> int:
        try:
            number = int(text.removesuffix(".0"))
        except ValueError:
            raise ValueError("must be a whole number, in digits only") from None
        if not lowest <= number <= highest:
            raise ValueError(
                f"must be from {lowest} to {highest}" if number > highest else f"must be at least {lowest}"
            )
        return number

    return read


def _number(text: str, lowest: float, expected: str) -> float:
    with suppress(ValueError):
        if lowest <= float(text) <= 10**7:
            return float(text)
    raise ValueError(f"must be {expected}")


def seconds(text: str) -> float:
    return _number(text, 1e-6, "a number of seconds above 0, such as 300")


def minutes(text: str) -> float:
    return _number(text, 1e-6, "a number of minutes above 0, such as 30")


def dollars(text: str) -> float:
    return _number(text.removeprefix("$"), 0, "an amount such as 5 or 2.50, with a point and no comma")


def word(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("has a space, a non-ASCII character or an invisible character in it; type or copy it again")
    if re.fullmatch(_VARIABLE, text):
        raise ValueError("must be the value itself, since a variable or a placeholder is not filled in here")
    return text


def secret(text: str) -> str:
    if text.lower() in _SWITCH_WORDS:
        raise ValueError("must be a secret, and not a word for on or off; to have none, unset it")
    return word(text)


def secrets(text: str) -> tuple[str, ...]:
    found = tuple(secret(part.strip()) for part in text.split(",") if part.strip())
    if not found:
        raise ValueError("must hold at least one token")
    return found


def json_object(text: str) -> JsonObject:
    try:
        value = parse(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError('must be a JSON object with double quotes, such as {"name": "value"}')
    return value


def _pairs(text: str, separators: str) -> dict[str, str]:
    """Names with their values, from `a=1, b=2` or from a JSON object."""
    if text.startswith("{"):
        pairs = [[name, value] for name, value in json_object(text).items()]
    else:
        pairs = [re.split(f"[{separators}]", part, maxsplit=1) for part in text.split(",") if part.strip()]
    if not all(len(pair) == 2 and all(isinstance(side, str) and side.strip() for side in pair) for pair in pairs):
        raise ValueError("must be name=value, with a comma between two of them")
    return {name.strip(): value.strip() for name, value in pairs}


def aliases(text: str) -> dict[str, str]:
    return {name.lower(): word(model) for name, model in _pairs(text, "=").items()}


def headers(text: str) -> dict[str, str]:
    found = _pairs(text, "=:")
    for name, value in found.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]+", value):
            raise ValueError("has a character that a header cannot hold; type or copy it again")
        if not value.startswith(("{", "<")):  # JSON and links are ordinary in a header.
            word(value.rpartition(" ")[2])  # It refuses the variable in "Bearer $KEY".
        if name.lower() in ("content-length", "transfer-encoding", "accept-encoding"):
            raise ValueError(f"cannot set {name}, which the proxy sets itself")
    return found


def host(text: str) -> str:
    if not re.fullmatch(
        r"([\w-]{1,63}\.)*[\w-]{1,63}|\[?[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*\]?", text, re.ASCII
    ):
        raise ValueError("must be an address such as 127.0.0.1, without a scheme or a port")
    return text.strip("[]")


def url(text: str) -> str:
    problem = ValueError("must start with https:// or http://, and have a host but no password or query")
    try:
        parts = urlsplit(word(text))
        is_usable = parts.scheme in ("http", "https") and host(parts.hostname or "") and parts.port != 0
    except ValueError:
        raise problem from None
    if not is_usable or parts.username or parts.query or parts.fragment:
        raise problem
    return text.rstrip("/")


def api_url(text: str) -> str:
    parts = urlsplit(url(word(text)))
    if parts.scheme == "http" and (cloud := providers.by_address(f"https://{parts.hostname}")):
        raise ValueError(f"must start with https:// for {cloud.title}, or the API key would travel unencrypted")
    return url(text).removesuffix("/chat/completions")


def public_url(text: str) -> str:
    """People paste the bare name from ngrok's dashboard, or the Base URL from Cursor."""
    return url(text if "://" in text else f"https://{text}").removesuffix("/v1")


def path(text: str) -> Path:
    # Spaces of every width are allowed, such as U+3000 in a Chinese path.
    if not all(character.isprintable() or unicodedata.category(character) == "Zs" for character in text):
        raise ValueError("has a control character in it; on Windows, put the path in single quotes")
    if text.lower() in (*_SWITCH_WORDS, ":memory:"):
        raise ValueError("must be a path; if this is one, put ./ before it")
    for part in (Path(text), *Path(text).parents):
        if re.search(r"\$[A-Za-z_{(]|%[A-Za-z_]\w*%", part.name) and not (part.is_absolute() and os.path.exists(part)):
            raise ValueError("must be a path without variables, in which ~ may stand for the home folder")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("starts with the home folder of an unknown user") from None
