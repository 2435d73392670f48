"""A route is one provider as the user has set it up. Here is the one rule of which API key goes to which host."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..chat import Caller
from ..errors import ProxyError, command, config_command
from ..system.jsontext import utf8
from .providers import KEY_PREFIXES, Provider


class Route(NamedTuple):
    """Two routes are equal if they are set up alike."""

    name: str  # The prefix of its models' names. The main provider has none.
    provider: Provider
    url: str = ""
    held_key: str = ""
    extra_headers: Mapping[str, str] = {}
    extra_body: Mapping[str, Any] = {}
    fallback_model: str = ""
    subagent_model: str = ""
    is_own_server: bool = False  # It may check no key, so it cannot vouch for a stranger.
    # For each of its settings that holds another host's key: that host. settings/hosts.py remembers them.
    strayed_keys: Mapping[str, str] = {}

    def __repr__(self) -> str:
        return f"Route({self.name!r} at {self.url})"  # The other fields hold secrets.

    @property
    def host(self) -> str:
        """A name and a port. The port is left out where it is the one of https."""
        parts = urlsplit(self.url.lower())
        is_plain = parts.scheme == "http" and parts.port is None
        return f"{parts.netloc}:80" if is_plain else parts.netloc.removesuffix(":443")

    @property
    def title(self) -> str:
        is_obvious = not self.name or self.name in (self.provider.title, self.provider.name)
        return self.provider.title if is_obvious else f"{self.name} ({self.provider.title})"

    @property
    def is_subscription(self) -> bool:
        return self.provider.plan_url is not None and re.search(self.provider.plan_url, self.url) is not None

    @property
    def models(self) -> tuple[str, ...]:
        """Its models' names, as far as the table knows them."""
        return (self.is_subscription and self.provider.plan_models) or self.provider.models

    @property
    def header_keys(self) -> list[str]:
        """The credentials among its extra headers, such as a gateway's."""
        headers = self.extra_headers.items()
        return [value.rpartition(" ")[2] for name, value in headers if re.search("(?i)key|auth|token|secret", name)]

    @property
    def needs_clients_key(self) -> bool:
        """Whether only a key that the client sends can open it."""
        return not (self.name or self.held_key or self.header_keys or self.is_own_server)

    def label(self, model: str) -> str:
        """The model's name as a client enters it, and as the accounts show it."""
        return f"{self.name}/{model}" if self.name else model

    def setting(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name

    def api_key_for(self, caller: Caller) -> str:
        """The API key that this caller's requests carry to this host. It raises if they may not go there.

        A client's key goes to the main provider alone, and a held one to the host that it is for. What the proxy asks
        by itself has the default `Caller()`.
        """
        if refusal := self.refusal_for(caller):
            raise refusal
        return self.held_key or ("" if self.name else caller.forwarded_key)

    def refusal_for(self, caller: Caller) -> ProxyError | None:
        if (self.name or self.held_key) and not caller.may_spend:
            return ProxyError(
                403,
                "access_denied",
                f"{self.title} needs the token that {command('status')} shows as the API key. If you also use the main"
                f" provider, first let the proxy hold its key with {config_command('api_key')}, and the token serves"
                f" both. Or list your key with {config_command('access_token')}.",
            )
        if self.needs_clients_key and not caller.forwarded_key:
            return ProxyError(
                403,
                "missing_api_key",
                f"You sent the proxy's token or another provider's key, but it holds no API key for {self.title}."
                f" Give it one with {config_command('api_key')}, send that key, or choose another provider's model.",
            )
        problem = self.key_problem("" if self.name else caller.forwarded_key)
        return ProxyError(403, "invalid_api_key", problem) if problem else None

    def key_problem(self, forwarded_key: str = "") -> str:
        """Why the held key, or else this forwarded one, is not for this host. It is "" if it may be."""
        for setting, host in self.strayed_keys.items():
            return (
                f"The key in {self.setting(setting)} is for {host}, so the proxy does not send it to {self.host}."
                f" Enter that host's key with {config_command(self.setting(setting))}, or change"
                f" {self.setting('base_url')} back."
            )
        api_key = self.held_key or forwarded_key
        issuer = next((title for prefix, title in KEY_PREFIXES.items() if api_key.startswith(prefix)), "")
        is_known = self.provider.url or self.provider.is_own  # An unknown address may be that issuer's, or lead there.
        if not issuer or issuer == self.provider.title or not is_known:
            return ""
        problem = f"This API key is {issuer}'s, so the proxy does not send it to {self.title}."
        if not self.held_key:
            return f"{problem} Enter your {self.title} API key in your client (Cursor: the OpenAI API Key field)."
        return (
            f"{problem} Enter your {self.title} key with {config_command(self.setting('api_key'))}, or set"
            f" {self.setting('base_url')} to the address that this key is for."
        )

    def headers(self, api_key: str, chat_opening: str = "") -> dict[str, str]:
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {api_key}"} if api_key else {})}
        if name := self.provider.session_header:
            headers[name] = hashlib.sha256(utf8(f"session\0{api_key}\0{chat_opening}")).hexdigest()[:32]
        replaced = {name.lower() for name in self.extra_headers}
        kept = {name: value for name, value in headers.items() if name.lower() not in replaced}
        return kept | dict(self.extra_headers)


Routes = Mapping[str, Route]  # By name, with the main provider first.
