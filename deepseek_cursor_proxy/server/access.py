"""Who may call. It is decided from the headers alone, before any of the body is read."""

import hashlib
import hmac
import logging
import re
import secrets
from email.message import Message as Headers
from ipaddress import ip_address
from pathlib import Path

from ..chat import Caller
from ..errors import ProxyError, SetupError, config_command
from ..settings.routes import routes_of
from ..settings.schema import Settings
from ..system.files import beside, create_private
from ..system.jsontext import utf8

log = logging.getLogger(__name__)

HIDDEN_TOKEN = "the token that `deepseek-cursor-proxy status` shows"
_LOOPBACK_NAME = r"(?:localhost|127(?:\.[0-9]{1,3}){3}|\[::1\])(?::[0-9]+)?"
_FORWARDING_HEADER = re.compile(
    r"x-forwarded-|forwarded$|via$|x-real-ip$|true-client-ip$|cf-|cdn-loop$|tailscale-", re.IGNORECASE
)


def is_local(peer: str, headers: Headers) -> bool:
    """A tunnel connects from loopback too, and so does a web page in the user's browser."""
    return (
        ip_address(peer.removeprefix("::ffff:")).is_loopback
        and bool(re.fullmatch(_LOOPBACK_NAME, ",".join(headers.get_all("Host", [])).strip(), re.IGNORECASE))
        and all(re.fullmatch(f"https?://{_LOOPBACK_NAME}", origin) for origin in headers.get_all("Origin", []))
        and not any(map(_FORWARDING_HEADER.match, headers.keys()))
    )


def presented_key(headers: Headers) -> str:
    bearer = re.sub(r"(?i)^bearer(\s+|$)", "", str(headers.get("Authorization", "")).strip())
    return bearer or str(headers.get("api-key") or headers.get("x-api-key") or "").strip()


def reset(store: Path) -> None:
    for name in ("owner", "token"):
        beside(store, name).unlink(missing_ok=True)


def stored_token(store: Path) -> str:
    return _read(beside(store, "token"))


def _digest(key: str) -> str:
    return hashlib.sha256(b"access:" + utf8(key)).hexdigest()


def _is_among(key: str, digests: list[str]) -> bool:
    """Digests have one length, and every one is compared, so the time taken tells nothing."""
    presented = _digest(key).encode()
    return bool(sum(hmac.compare_digest(presented, digest.encode()) for digest in digests))


def _refusal(message: str) -> ProxyError:
    return ProxyError(403, "access_denied", message)  # Cursor hides the body of a 401.


class Gate:
    """Admits callers. Its state is in files that are read on each use, so --reset-access reaches a running proxy."""

    def __init__(self, settings: Settings, earlier: "Gate | None" = None) -> None:
        self._holds_main_key = bool(settings.held_key)
        self._holds_any_key = bool(settings.held_key or settings.added)
        self._allowed = [_digest(token) for token in settings.access_token]
        main, *added = routes_of(settings).values()
        self._foreign = [_digest(key) for route in added if (key := route.held_key) and route.host != main.host]
        self.uses_token = self._holds_any_key and not self._allowed
        self._claim_file = beside(settings.reasoning_content_path, "owner")
        self._token_file = beside(settings.reasoning_content_path, "token")
        self._unwritten_claim: str = earlier._unwritten_claim if earlier else ""

    def token(self) -> str | None:
        """What callers from outside send to use the keys that the proxy holds, unless access_token is set."""
        if not self.uses_token:
            return None
        try:
            return _read(self._token_file) or _write_once(self._token_file, f"dcp-{secrets.token_hex(20)}")
        except OSError as error:
            raise SetupError(
                f"Cannot keep a token in {self._token_file}: {error.strerror}. Set access_token."
            ) from None

    def key_to_enter(self, provider: str, is_shown: bool) -> str:
        """Words for what a client takes as its API key. The status page never shows the token itself."""
        if self._allowed:
            return (
                "one from the access_token setting"
                if self._holds_main_key
                else f"your {provider} API key, which the access_token setting must list"
            )
        if not self._holds_any_key:
            return f"your {provider} API key"
        token = self.token() if is_shown else HIDDEN_TOKEN
        if self._holds_main_key:
            return f"{token} (on this machine, any key will do)"
        return (
            f"your {provider} API key. From outside, the added providers need this instead: {token}"
            f" (to keep {provider} and your open chats with it, first run {config_command('api_key')})"
        )

    def admit(self, caller: Caller, is_model_list: bool = False) -> Caller:
        """The caller with what they may do. It raises if that is nothing."""
        key = caller.presented_key
        # The token is never forwarded, not even after the key that it stood for has been removed. Nor is the key
        # of an added provider, which people also enter in their client.
        is_token = bool(key) and _is_among(key, [_digest(_read(self._token_file))])
        is_withheld = self._holds_main_key or is_token or _is_among(key, self._foreign)
        caller = caller._replace(forwarded_key="" if is_withheld else key)
        if self._allowed:
            if not _is_among(key, self._allowed):
                advice = (
                    "Use one as the API key."
                    if self._holds_main_key
                    else "Add your DeepSeek key to it, or set api_key too."
                )
                raise _refusal(f"This proxy accepts only the keys in its access_token setting. {advice}")
        elif caller.is_local or is_token:
            pass
        elif self._holds_main_key:
            raise _refusal("From outside, the API key must be the token that `deepseek-cursor-proxy status` shows.")
        elif not (claim := self._claim()) or is_model_list:  # Watchdog scripts ask for the list, with any key.
            return caller._replace(may_spend=False, is_proven=False)
        elif _is_among(key, [claim]):
            return caller._replace(may_spend=False)  # Having answered once at the provider proves nothing more.
        else:
            raise _refusal(
                "This proxy's public URL belongs to another API key: the first one that was answered through it."
                f" To share the proxy, its owner lists everyone's keys with {config_command('access_token')}."
                " If you are the owner and have changed your key, run `deepseek-cursor-proxy --reset-access` once."
            )
        return caller

    def check_key(self, caller: Caller) -> None:
        """A chat needs an API key that can be forwarded, unless the proxy holds one."""
        if self._holds_main_key:
            return
        if not caller.presented_key:
            message = (
                "Send your DeepSeek API key, or that of the provider in use, as the bearer token (in Cursor: the OpenAI"
                " API Key field). For a server that needs no key, any text will do."
            )
            raise ProxyError(401 if caller.is_local else 403, "missing_api_key", message)
        if not re.fullmatch(r"[!-~]{1,4096}", caller.presented_key):
            message = "The API key has a space or an invisible character in it. Copy it again."
            raise ProxyError(400, "invalid_api_key", message)

    def note_answered(self, caller: Caller) -> None:
        """The first key that works from outside claims the public URL."""
        if caller.is_proven or self._claim():
            return
        try:
            _write_once(self._claim_file, _digest(caller.presented_key))
        except OSError as error:
            self._unwritten_claim = _digest(caller.presented_key)
            log.warning(
                "Cannot write %s (%s), so its key is remembered for this run only.", self._claim_file, error.strerror
            )
        log.info("From outside, only the API key just used is accepted from now on. --reset-access undoes that.")

    def _claim(self) -> str:
        return _read(self._claim_file) or self._unwritten_claim


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace").strip()
    except FileNotFoundError:
        return ""


def _write_once(path: Path, value: str) -> str:
    """Return what the file then holds: another thread or proxy may have been first."""
    try:
        create_private(path, value.encode())
    except FileExistsError:
        if not _read(path):  # A full disk left it empty.
            path.write_text(value, encoding="ascii")
    return _read(path)
