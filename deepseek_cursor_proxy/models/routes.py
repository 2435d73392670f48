"""A route is one provider as the user has set it up, with its connections and what it has taught us."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from ..errors import ProxyError, SettingsError, config_command
from ..settings.schema import ProviderSettings, Settings
from ..system.connections import Pool
from ..system.jsontext import utf8
from . import providers
from .providers import Provider


class Caller(NamedTuple):
    """Whoever sent a request, as web/access.py has judged them."""

    presented_key: str = ""  # What the client sent as its API key.
    forwarded_key: str = ""  # The same, if it is to be sent to the main provider. It then owns the chat's reasoning.
    is_local: bool = True
    may_spend: bool = True  # They may use the API keys that the proxy holds, and so the added providers.
    is_proven: bool = True  # False for one from outside whose API key has yet to work.
    origin: str = ""  # The scheme and host by which they came from outside.


class Lesson(NamedTuple):
    """What refusals have said about one model. It is remembered once a mended request has been accepted."""

    max_tokens: int | None = None
    max_images: int | None = None
    empty_reasoning: str = ""  # It becomes a space if "" is refused.


class Balance(NamedTuple):
    """What is left in an account."""

    amounts: tuple[tuple[float, str], ...]  # Each with its currency.
    is_usable: bool
    read_at: float

    def __str__(self) -> str:
        return ", ".join(f"{amount:,.2f} {currency}" for amount, currency in self.amounts)


@dataclass
class Learned:
    """The part of a route that changes. Each value is replaced whole, so any thread may read it."""

    lessons: dict[str, Lesson] = field(default_factory=dict)  # By model.
    refuses_retired_names: bool = False
    served_models: tuple[str, ...] = ()
    balance: Balance | None = None
    asked_at: dict[str, float] = field(default_factory=dict)  # When each question was last put to the provider.


@dataclass(frozen=True)
class Route:
    """Two routes are equal if they are set up alike."""

    name: str  # The prefix of its models' names. The main provider has none.
    provider: Provider
    setup: ProviderSettings
    timeout: float = 300
    learned: Learned = field(default_factory=Learned, compare=False, repr=False)

    @cached_property
    def pool(self) -> Pool:
        # The server's watcher ends a stalled request, with a better message. The socket's timeout only backs it up.
        return Pool(self.url, self.timeout + 5)

    @property
    def url(self) -> str:
        return self.setup.base_url or self.provider.url

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc.lower()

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
    def refuses_retired_names(self) -> bool:
        """An unknown address may still serve the names that DeepSeek has retired, so it has to refuse one first."""
        return self.provider is providers.DEEPSEEK or self.learned.refuses_retired_names

    def label(self, model: str) -> str:
        """The model's name as a client enters it, and as the accounts show it."""
        return f"{self.name}/{model}" if self.name else model

    def setting(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name

    def refusal_for(self, caller: Caller) -> ProxyError | None:
        """Why this caller cannot use this route, if they cannot."""
        if (self.name or self.setup.held_key) and not caller.may_spend:
            return ProxyError(
                403,
                "access_denied",
                f"From outside, {self.title} needs the proxy's token or a key in access_token. Let the proxy hold your"
                f" main API key with {config_command('api_key')}, and in its place enter the token that"
                f" `deepseek-cursor-proxy status` shows. Or list your key with {config_command('access_token')}.",
            )
        if not (self.name or self.setup.held_key or caller.forwarded_key):
            return ProxyError(
                403,
                "missing_api_key",
                f"You sent the proxy's token or another provider's key, but it holds no API key for {self.title}."
                f" Give it one with {config_command('api_key')}, send that key, or choose another provider's model.",
            )
        return None

    def api_key_for(self, caller: Caller) -> str:
        """A client's API key goes to the main provider alone, and a held one to its own provider alone."""
        if refusal := self.refusal_for(caller):
            raise refusal
        return self.setup.held_key or ("" if self.name else caller.forwarded_key)

    def headers(self, api_key: str, chat_opening: str = "") -> dict[str, str]:
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {api_key}"} if api_key else {})}
        if name := self.provider.session_header:
            headers[name] = hashlib.sha256(utf8(f"session\0{api_key}\0{chat_opening}")).hexdigest()[:32]
        replaced = {name.lower() for name in self.setup.extra_headers}
        kept = {name: value for name, value in headers.items() if name.lower() not in replaced}
        return kept | dict(self.setup.extra_headers)


Routes = Mapping[str, Route]  # By name, with the main provider first.


def routes_of(settings: Settings, earlier: Routes | None = None) -> Routes:
    """An `earlier` route that is still set up alike is kept, with its connections and lessons."""
    routes = {"": Route("", _main_provider(settings), settings.main, settings.request_timeout)}
    for name, setup in settings.added.items():
        # At an unknown address it gets DeepSeek's form, but nothing else that is DeepSeek's.
        other = replace(providers.UNKNOWN, title=name, models=(), keys_page="", top_up_page="")
        known = providers.by_name(setup.provider or name) or providers.by_address(setup.base_url)
        routes[name] = Route(name, known or other, setup, settings.request_timeout)
    return {name: earlier[name] if earlier and earlier.get(name) == route else route for name, route in routes.items()}


def _main_provider(settings: Settings) -> Provider:
    if settings.backend == "cursor":
        return providers.CURSOR
    at_address = providers.by_address(settings.base_url)
    if not settings.provider:
        return at_address or providers.UNKNOWN
    named = providers.by_name(settings.provider)
    if not named:
        raise SettingsError(f"`provider` must be one of {', '.join(providers.NAMES)}, not {settings.provider[:60]!r}.")
    if at_address is providers.DEEPSEEK and named is not at_address:  # That provider's API key would go to DeepSeek.
        raise SettingsError(
            f"`provider` is {named.name}, but `base_url` is still DeepSeek's. Set it to {named.title}'s address"
            f"{named.url and ', such as '}{named.url}."
        )
    return named
