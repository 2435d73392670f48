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
from ..errors import ProxyError, SetupError, command, config_command
from ..settings.routes import routes_of
from ..settings.schema import Settings
from ..system.files import beside, create_private
from ..system.jsontext import utf8

log = logging.getLogger(__name__)

# Each is kept in a file beside the store. The claim's file keeps the name under which users already have it.
_CLAIM, _TOKEN, _PAGE_SECRET = "owner", "token", "page"
_LOOPBACK_NAME = r"(?:localhost|127(?:\.[0-9]{1,3}){3}|\[::1\])(?::[0-9]+)?"
_FORWARDING_HEADER = re.compile(
    r"x-forwarded-|forwarded$|via$|x-real-ip$|true-client-ip$|cf-|cdn-loop$|tailscale-", re.IGNORECASE
)


def is_forwarded(headers: Headers, http_version: str) -> bool:
    """Whether a tunnel or a reverse proxy passed the request on. Unless told otherwise, nginx adds no header that
    says so, but it speaks HTTP/1.0, which clients no longer do.
    """
    return http_version == "HTTP/1.0" or any(map(_FORWARDING_HEADER.match, headers.keys()))


def is_loopback(peer: str, headers: Headers) -> bool:
    """The peer's address is not enough, because any site can have the user's browser connect from loopback."""
    return (
        ip_address(peer.removeprefix("::ffff:")).is_loopback
        and bool(re.fullmatch(_LOOPBACK_NAME, ",".join(headers.get_all("Host", [])).strip(), re.IGNORECASE))
        and all(re.fullmatch(f"https?://{_LOOPBACK_NAME}", origin) for origin in headers.get_all("Origin", []))
    )


def presented_key(headers: Headers) -> str:
    bearer = re.sub(r"(?i)^bearer(\s+|$)", "", str(headers.get("Authorization", "")).strip())
    return bearer or str(headers.get("api-key") or headers.get("x-api-key") or "").strip()


def reset(store: Path) -> None:
    for name in (_CLAIM, _TOKEN, _PAGE_SECRET):
        beside(store, name).unlink(missing_ok=True)


def stored_token(store: Path) -> str:
    return _read(beside(store, _TOKEN))


def hidden_token() -> str:
    """The words that stand for the token wherever it must not be written."""
    return f"the token that {command('status')} shows"


def _digest(key: str) -> str:
    return hashlib.sha256(b"access:" + utf8(key)).hexdigest()


def _is_among(key: str, digests: list[str]) -> bool:
    """Digests have one length, and every one is compared, so the time taken tells nothing."""
    presented = _digest(key).encode()
    return bool(sum(hmac.compare_digest(presented, digest.encode()) for digest in digests))


def _refusal(message: str) -> ProxyError:
    return ProxyError(403, "access_denied", message)  # Cursor hides the body of a 401.


class Gate:
    """Says who a caller is, and turns away those who could use no route. `Route.api_key_for` decides the rest.

    Its state is in files that are read on each use, so --reset-access reaches a running proxy.
    """

    def __init__(self, settings: Settings, earlier: "Gate | None" = None) -> None:
        main, *added = routes_of(settings).values()
        self._files = {name: beside(settings.reasoning_content_path, name) for name in (_CLAIM, _TOKEN, _PAGE_SECRET)}
        self._holds_main_key = bool(settings.held_key)
        self._main_key = [_digest(settings.held_key)] if settings.held_key else []
        self._added_keys = [_digest(key) for one in added if (key := one.held_key) and one.host != main.host]
        self._added_titles = ", ".join(route.title for route in added)
        self._allowed = [_digest(token) for token in settings.access_token]
        self._is_own_server = main.is_own_server
        self._holds_header_key = bool(main.header_keys)  # It may be all that a gateway asks for.
        self._needs_clients_key = main.needs_clients_key
        self._trusts_local_programs = settings.backend == "cursor"  # cursorpipe's clients send no key.
        self._unwritten: dict[str, str] = earlier._unwritten if earlier else {}
        self.uses_token = bool(added or not self._needs_clients_key) and not self._allowed

    def token(self) -> str | None:
        """What callers send to use the keys that the proxy holds, or an own server, unless access_token is set."""
        if not self.uses_token:
            return None
        file = self._files[_TOKEN]
        try:
            return _read(file) or _write_once(file, f"dcp-{secrets.token_hex(20)}")
        except OSError as error:
            raise SetupError(f"Cannot keep a token in {file}: {error.strerror}. Set access_token.") from None

    def page_link(self, address: str) -> str:
        """Opens the status page, and nothing else. A browser sends what follows the # to no server."""
        secret = self._kept(_PAGE_SECRET) or self._keep(_PAGE_SECRET, secrets.token_hex(16))
        return f"http://{address}/status#{secret}"

    def opens_page(self, key: str) -> bool:
        return bool(key) and _is_among(key, [_digest(self._kept(_PAGE_SECRET))])

    def key_to_enter(self, provider: str, is_shown: bool) -> str:
        """Words for what a client takes as its API key. Only a terminal is shown the token itself."""
        proof = "one from the access_token setting"
        if self.uses_token:
            proof = str(self.token()) if is_shown else hidden_token()
            if self._trusts_local_programs:
                proof += " (a program on this machine needs none)"
        if not self._needs_clients_key:
            return proof
        clients_key = f"your {provider} API key"
        listed = ", which the access_token setting must list" if self._allowed else ""
        if not self._added_titles:
            return clients_key + listed
        # An added provider comes first, because its key may be the only one that the user has.
        either = f"{proof} (for {self._added_titles}), or {clients_key} (for {provider}){listed}"
        if self._allowed:
            return either
        advice = f"If you also use {provider}, run {config_command('api_key')}"
        return f"{either}. {advice}: the token then serves all, and your open chats go on"

    def admit(self, caller: Caller, is_model_list: bool = False, is_web_page: bool = False) -> Caller:
        """The caller with what they may do. It raises if that is nothing."""
        key = caller.presented_key
        # The token is never forwarded, not even after the key that it stood for has been removed. Nor is the key
        # of an added provider, which people also enter in their client.
        is_token = bool(key) and _is_among(key, [_digest(self._kept(_TOKEN))])
        is_withheld = self._holds_main_key or is_token or _is_among(key, self._added_keys)
        caller = caller._replace(forwarded_key="" if is_withheld else key)
        if self._allowed:
            if not _is_among(key, self._allowed):
                problem = "This proxy accepts only the keys in its access_token setting."
                if self._needs_clients_key:
                    raise _refusal(f"{problem} Add your API key to it, or set api_key too.")
                raise _refusal(f"{problem} Use one as the API key.")
            return caller
        if is_token or (self._trusts_local_programs and caller.is_local and not is_web_page):
            return caller
        if self._is_own_server and not caller.is_local:
            # Not even the held key will do, because for such a server it is often a word that anyone can guess.
            message = f"From outside, your own server needs {hidden_token()} as the API key."
            if not self._holds_main_key:
                message += " If the server checks a key, or you have open chats, first let the proxy hold your present"
                message += f" key with {config_command('api_key')}."
            raise _refusal(message)
        if _is_among(key, self._main_key):
            return caller
        if self._holds_main_key:
            raise _refusal(f"This proxy holds an API key, so a client must send {hidden_token()} as its API key.")
        if self._holds_header_key:
            raise _refusal(
                f"This proxy holds a key in extra_headers, so a client must send {hidden_token()} as its API key. If"
                f" the provider needs your own key too, first let the proxy hold that with {config_command('api_key')}."
            )
        return self._admit_with_clients_key(caller._replace(may_spend=False), is_model_list)

    def _admit_with_clients_key(self, caller: Caller, is_model_list: bool) -> Caller:
        if caller.is_local:
            return caller
        claim = self._kept(_CLAIM)
        if not claim or is_model_list:  # Watchdog scripts ask for the list, with any key.
            return caller._replace(is_proven=False)
        if _is_among(caller.presented_key, [claim]):
            return caller
        raise _refusal(
            "Another API key has claimed this proxy's public URL: the first one that was answered through it."
            f" To share the proxy, list everyone's keys with {config_command('access_token')}."
            f" If the proxy is yours and you have changed your key, run {command('--reset-access')} once."
        )

    def check_key(self, caller: Caller) -> None:
        """A chat needs an API key that can be forwarded, unless the proxy holds one."""
        if self._holds_main_key:
            return
        if not caller.presented_key:
            message = (
                "Send your DeepSeek API key, or that of the provider in use, as the bearer token (in Cursor: the OpenAI"
                " API Key field). For a server that needs no key, any text will do."
            )
            if self._added_titles and self.uses_token:
                message = f"An added provider needs {hidden_token()} as the API key. {message}"
            raise ProxyError(401 if caller.is_local else 403, "missing_api_key", message)
        if not re.fullmatch(r"[!-~]{1,4096}", caller.presented_key):
            message = "The API key has a space or an invisible character in it. Copy it again."
            raise ProxyError(400, "invalid_api_key", message)

    def note_answered(self, caller: Caller) -> None:
        """The first key that works from outside claims the public URL."""
        if not (caller.is_proven or self._kept(_CLAIM)):
            self._keep(_CLAIM, _digest(caller.presented_key))
            undoing = command("--reset-access")
            log.info("From outside, only the API key just used is accepted from now on. %s undoes that.", undoing)

    def _kept(self, name: str) -> str:
        return _read(self._files[name]) or self._unwritten.get(name, "")

    def _keep(self, name: str, value: str) -> str:
        file = self._files[name]
        try:
            return _write_once(file, value)
        except OSError as error:
            log.warning("Cannot write %s (%s), so it is remembered for this run only.", file, error.strerror)
            return self._unwritten.setdefault(name, value)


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
