"""Every setting, once. Flags, variables, the default file and docs/settings.md all derive from here."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ..chat import EFFORTS
from ..models import providers
from ..system.limits import MIB
from . import values
from .formats import Entry

T = TypeVar("T")


class Declaration(NamedTuple):
    """What is known about one setting, beside its name."""

    default: Any
    parse: Callable[[str], Any]
    help: str
    variables: tuple[str, ...]  # Beside PROXY_<NAME>, which wins.
    cursor_variables: tuple[str, ...]  # Read on the Cursor backend only.
    is_secret: bool
    has_flag: bool


def setting(
    default: T,
    parse: Callable[[str], T],
    help: str,
    *variables: str,
    on_cursor: tuple[str, ...] = (),
    secret: bool = False,
    flag: bool = True,
) -> T:
    """It stands in the class for a value of the default's type, which each instance then has under the same name."""
    return cast(T, Declaration(default, parse, help, variables, on_cursor, secret, flag))


TUNNELS = ("ngrok", "cloudflared", "tailscale")  # Each is a file in server/tunnels/.
_SWITCH = {**dict.fromkeys(values.TRUE, "enabled"), **dict.fromkeys(values.FALSE, "disabled")}
_KEY_HEADERS = ("authorization", "api-key", "x-api-key")
_NO_TUNNEL = dict.fromkeys(values.FALSE, "none")


class ProviderSettings(NamedTuple):
    """The settings that each provider has. An added provider's stand behind its name, as in `kimi.api_key`."""

    base_url: str = ""
    provider: str | None = None
    api_key: str | None = None
    extra_headers: Mapping[str, str] = {}
    extra_body: Mapping[str, Any] = {}
    fallback_model: str | None = None
    subagent_model: str | None = None

    def __repr__(self) -> str:
        return f"ProviderSettings({self.base_url!r})"  # Other fields hold secrets.

    @property
    def held_key(self) -> str | None:
        """A key in a header is spent for any caller too, so it needs the same protection."""
        in_headers = (value for name, value in self.extra_headers.items() if name.lower() in _KEY_HEADERS)
        return self.api_key or next(in_headers, "").rpartition(" ")[2] or None

    @property
    def secrets(self) -> list[str | None]:
        # A provider may quote the token of a header such as "Bearer TOKEN" by itself. A plain word is no secret.
        words = (word for value in self.extra_headers.values() for word in (value, value.rpartition(" ")[2]))
        return [self.api_key, *(word for word in words if not word.isalpha() or len(word) >= 16)]


PROVIDER_FIELDS = ProviderSettings._fields
KNOWN_PROVIDERS_KEYS = [f"{provider}.{name}" for provider in providers.NAMES for name in PROVIDER_FIELDS]


class Settings:
    """What the user has chosen, from all sources. It never changes: `_replace` makes a changed copy."""

    backend: str = setting(
        "deepseek", values.choice("deepseek", "cursor"), "Whose models to serve: deepseek or cursor."
    )
    base_url: str = setting("https://api.deepseek.com", values.api_url, "The provider's address.", "DEEPSEEK_BASE_URL")
    provider: str | None = setting(
        None,
        values.optional(values.word),
        "Who serves the models at that address, if the address does not say: vllm, for example.",
    )
    model: str = setting(
        "deepseek-v4-pro",
        values.word,
        "The model for a request that names none.",
        "DEEPSEEK_MODEL",
        on_cursor=("CURSORPIPE_MODEL",),
    )
    model_aliases: Mapping[str, str] = setting(
        {}, values.aliases, "Other names for models, such as fast=deepseek-flash:nothink, separated by commas."
    )
    allow_model_passthrough: bool = setting(
        False,
        values.boolean,
        "Send a model name that no provider is known to serve to the main provider, instead of refusing it.",
        "DEEPSEEK_ALLOW_MODEL_PASSTHROUGH",
    )
    thinking: str = setting(
        "enabled",
        values.choice("enabled", "disabled", aliases=_SWITCH),
        "Thinking for a request that does not say: enabled or disabled.",
        "DEEPSEEK_THINKING",
    )
    reasoning_effort: str = setting(
        "high",
        values.choice("none", "low", "high", "max", aliases={**EFFORTS, "off": "none"}),
        "Effort for a request that does not say: none, low, high or max.",
        "DEEPSEEK_REASONING_EFFORT",
    )
    thinking_level: str | None = setting(
        None,
        values.choice("off", "low", "high", aliases={"false": "off", "none": "off"}),
        "off, low or high. Sets `thinking` and the effort, and moves a whole reply's thinking to `cursor_metadata`.",
        "CURSORPIPE_THINKING_LEVEL",
    )
    display_reasoning: bool = setting(
        True,
        values.boolean_or_cursor,
        "Show thinking at the start of a streamed answer in Cursor.",
        "CURSOR_DISPLAY_REASONING",
    )
    collapsible_reasoning: bool = setting(
        False, values.boolean, "Show thinking in a `<details>` block instead of a `<think>` block."
    )
    missing_reasoning_strategy: str = setting(
        "reject",
        values.choice("reject", "recover", "placeholder"),
        "For a tool-call turn whose reasoning is not in the store: reject, recover or placeholder.",
        "MISSING_REASONING_STRATEGY",
    )
    fallback_model: str | None = setting(
        None,
        values.optional(values.word),
        "The model that takes over the main provider's chats while that is down or out of money.",
    )
    subagent_model: str | None = setting(
        None, values.optional(values.word), "The model for the sub-agents of the main provider's chats."
    )
    vision_model: str | None = setting(
        None,
        values.optional(values.word, "none"),
        "The model that describes images for one that cannot see, or none. At DeepSeek it is deepseek-flash.",
    )
    repair_replies: bool = setting(
        True, values.boolean, "Repair a faulty reply or a refused request, and ask again where that helps."
    )
    daily_budget_usd: float = setting(
        0.0, values.dollars, "Refuse new requests once today's cost has reached this many dollars; 0 is no limit."
    )
    chat_titles: bool = setting(
        False, values.boolean, "Name each chat in the accounts by its first words and its folder, which stores those."
    )
    host: str = setting("127.0.0.1", values.host, "The address to listen on.", on_cursor=("CURSORPIPE_HOST",))
    port: int = setting(
        9000,
        values.whole_number(0, 65535),
        "The port to listen on; 0 takes a free one.",
        on_cursor=("CURSORPIPE_PORT",),
    )
    tunnel: str = setting(
        "ngrok",
        values.choice(*TUNNELS, "none", aliases=_NO_TUNNEL),
        f"What opens the public URL: {', '.join(TUNNELS)} or none.",
    )
    ngrok: bool = setting(True, values.boolean, "The short form of `tunnel`: true is ngrok, and false is none.")
    ngrok_url: str | None = setting(
        None, values.optional(values.public_url), "A fixed public name that your ngrok account owns."
    )
    access_token: tuple[str, ...] = setting(
        (),
        values.secrets,
        "The only API keys that clients may send, separated by commas.",
        on_cursor=("CURSORPIPE_BEARER_TOKEN",),
        secret=True,
    )
    api_key: str | None = setting(
        None,
        values.optional(values.secret),
        "The provider's API key for the proxy to hold, so that it never passes through Cursor or the tunnel.",
        secret=True,
        flag=False,
    )
    cursor_api_key: str | None = setting(
        None,
        values.optional(values.secret),
        "The key for the Cursor backend.",
        on_cursor=("CURSOR_API_KEY", "CURSORPIPE_API_KEY"),
        secret=True,
        flag=False,
    )
    session_ttl_minutes: float = setting(
        30.0,
        values.minutes,
        "On the Cursor backend, end a session this long after its last use.",
        on_cursor=("CURSORPIPE_SESSION_TTL_MINUTES",),
    )
    extra_headers: Mapping[str, str] = setting(
        {},
        values.headers,
        "Headers for the provider, as Name=value separated by commas, or as a JSON object.",
        secret=True,
        flag=False,
    )
    extra_body: Mapping[str, Any] = setting(
        {}, values.json_object, "Fields to add to each request to the provider, as a JSON object."
    )
    cors: bool = setting(False, values.boolean, "Let web pages of any origin call the API.")
    request_timeout: float = setting(300.0, values.seconds, "Seconds without progress after which an answer fails.")
    max_request_body_bytes: int = setting(
        48 * MIB, values.whole_number(1), "The largest request. The default is DeepSeek's own limit."
    )
    reasoning_content_path: Path = setting(
        Path("~/.deepseek-cursor-proxy/reasoning_content.sqlite3"), values.path, "The store.", "REASONING_CONTENT_PATH"
    )
    reasoning_cache_max_age_seconds: int = setting(
        0,
        values.whole_number(0),
        "Forget a reply this long after its last use; 0 is never.",
        "REASONING_CACHE_MAX_AGE_SECONDS",
    )
    reasoning_cache_max_rows: int = setting(
        100_000,
        values.whole_number(0),
        "Keep at most this many replies; 0 is any number.",
        "REASONING_CACHE_MAX_ROWS",
    )
    prices_path: Path | None = setting(
        None, values.optional(values.path), "A JSON file of prices that override the built-in ones."
    )
    verbose: bool = setting(False, values.boolean, "Also log request and reply bodies. Keys are never logged.")
    trace_dir: Path | None = setting(
        None, values.optional(values.path), "Write one JSON file for each request to this folder."
    )

    added: Mapping[str, ProviderSettings] = {}  # The other providers, by their names.
    config_path = Path("config.yaml")
    origins: Mapping[str, Entry] = {}  # Where each value that is not a default came from, by its key.

    def __init__(self, **chosen: Any) -> None:
        if unknown := chosen.keys() - {*DECLARATIONS, "added", "config_path", "origins"}:
            raise TypeError(f"No such settings: {sorted(unknown)}")
        vars(self).update({name: item.default for name, item in DECLARATIONS.items()} | chosen)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Running requests share the settings, so use _replace.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.by_key() == other.by_key()

    def _replace(self, **changes: Any) -> "Settings":
        return Settings(**vars(self) | changes)

    def by_key(self) -> dict[str, Any]:
        """Every value under its key in the config file."""
        found = {name: getattr(self, name) for name in DECLARATIONS}
        for name, setup in self.added.items():
            found |= {f"{name}.{key}": value for key, value in setup._asdict().items() if value}
        return found

    @property
    def main(self) -> ProviderSettings:
        if self.backend == "cursor":
            return ProviderSettings(api_key=self.cursor_api_key)
        return ProviderSettings(**{name: getattr(self, name) for name in PROVIDER_FIELDS})

    @property
    def held_key(self) -> str | None:
        """The API key that the proxy itself sends to the main provider. Without one it forwards the client's."""
        return self.main.held_key

    @property
    def secrets(self) -> tuple[str, ...]:
        of_providers = (secret for setup in (self.main, *self.added.values()) for secret in setup.secrets)
        return tuple(filter(None, (self.api_key, self.cursor_api_key, *self.access_token, *of_providers)))


DECLARATIONS = {name: item for name, item in vars(Settings).items() if isinstance(item, Declaration)}
MISSPELLINGS = {"collasible_reasoning": "collapsible_reasoning"}  # The original wrote this in users' files.
CURSOR_DEFAULTS = {"port": 8080, "model": "composer-2.5", "display_reasoning": False, "tunnel": "none"}
NEED_RESTART = ("backend", "host", "port", "tunnel", "ngrok_url", "reasoning_content_path")


def declaration_of(key: str) -> Declaration | None:
    """`kimi.api_key` has that of `api_key`."""
    provider, dot, name = key.rpartition(".")
    is_usable = not dot or (name in PROVIDER_FIELDS and re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", provider))
    return DECLARATIONS.get(MISSPELLINGS.get(name, name)) if is_usable else None


def default_text(name: str) -> str:
    default = DECLARATIONS[name].default
    if isinstance(default, bool):
        return str(default).lower()
    if isinstance(default, Path):
        return default.as_posix()
    return str(default).removesuffix(".0") if default else ""


def default_file() -> str:
    """Every line is a comment, so that a later release's better defaults reach this file's user."""
    entries = (f"# {item.help}\n# {name}: {default_text(name)}".rstrip() for name, item in DECLARATIONS.items())
    header = "# deepseek-cursor-proxy. To change a setting, remove the # before its name and save this file."
    added = (
        "# More providers, whose models are then NAME/MODEL.\n# openrouter.api_key:\n# work.base_url:\n# work.provider:"
    )
    return "\n\n".join((header, *entries, added)) + "\n"
