"""Names that are no setting: which one was meant, and whether the proxy may start without it."""

import re
from collections.abc import Collection, Container, Iterable

from ..errors import SettingsError
from .formats import Entry
from .schema import DECLARATIONS, KNOWN_PROVIDERS_KEYS, PROVIDER_FIELDS, Declaration, declaration_of

# Without one of these a stranger gets in, a chat goes elsewhere, or money is spent. Each has its likely other names.
_GUARDS = {
    "access_token": r"(?<!max_)token|access_?key",
    "api_key": r"api_?key",
    "base_url": r"base_?ur[il]|api_?(base|url)|(^|_)endpoint$",
    "daily_budget_usd": r"budget",
    "tunnel": r"(tunn?el|ng(ro|or)k)(_enabled|_disabled)?$",
}
_GUARDING_NAME = r"token(?!s)|key|secret|auth|passw|budget|tunnel|ngrok|\.|(^|_)(url|base|endpoint|host|domain)$"
_ADDRESS = r"://|^localhost\b|^[\w.-]*[a-z][\w.-]*:\d{2,5}(/|$)|^\d+(\.\d+){3}\b|^[\w.-]+\.(com|net|org|io|ai|cn)\b"
_SECRET = r"\bsk-|(?=[A-Za-z]*\d)[A-Za-z0-9]{20}"


def checked_declaration(key: str, where: str) -> Declaration:
    if declaration := declaration_of(key):
        return declaration
    provider, dot, name = key.rpartition(".")
    if dot and name in PROVIDER_FIELDS:
        raise SettingsError(f"{where}: a provider's name must begin with a letter or a digit, and be ASCII.")
    known = PROVIDER_FIELDS if dot else [*DECLARATIONS, *KNOWN_PROVIDERS_KEYS]
    guards = (guard for guard, pattern in _GUARDS.items() if guard in known and re.search(pattern, name))
    meant = provider + dot + (nearest(name, known, cutoff=0.8) or next(guards, "") or nearest(name, known))
    raise SettingsError(f"{where}: unknown setting `{key[:40]}`. Did you mean `{meant[:80]}`?")


def is_harmless(entry: Entry) -> bool:
    """Whether a line of the config file is to be ignored. The original ignores unknown keys, so users have some."""
    if declaration_of(entry.name) or re.search(_GUARDING_NAME, entry.name):
        return False
    holds_tokens = (
        "tokens" in entry.name and re.search("[A-Za-z]{2}", entry.text) and entry.text not in ("true", "false")
    )
    is_address_or_secret = holds_tokens or re.search(f"{_ADDRESS}|{_SECRET}", entry.text)
    return not is_address_or_secret and not nearest(entry.name, DECLARATIONS, cutoff=0.75)


def check_variables(unknown: Iterable[Entry], chosen: Container[str]) -> None:
    """Other programs' variables begin with PROXY_ too, so only one that seems to stand for a missing guard counts."""
    for entry in unknown:
        prefix, _, name = entry.name.lower().partition("_")
        # A client's script may keep the proxy's own token, which begins with dcp-, under such a name.
        if prefix not in ("proxy", "cursorpipe") or not entry.text or entry.text.startswith("dcp-"):
            continue
        guards = (guard for guard, pattern in _GUARDS.items() if re.search(pattern, name))
        meant = next(guards, "") or nearest(name, _GUARDS, cutoff=0.8)
        if meant and meant not in chosen:
            place = f"{entry.where}: " if entry.source == "dotenv" else ""
            raise SettingsError(
                f"{place}unknown variable {entry.name[:60]}. Did you mean PROXY_{meant.upper()}?"
                " If it is another program's, start the proxy without it."
            )


def nearest(word: str, known: Collection[str], cutoff: float = 0) -> str:
    """It is "" if none has at least the `cutoff` of likeness."""
    from difflib import get_close_matches  # It is slow to import, and needed only for a mistake.

    return "".join(get_close_matches(word[:40], known, n=1, cutoff=cutoff))
