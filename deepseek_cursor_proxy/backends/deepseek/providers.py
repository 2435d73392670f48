"""Who serves DeepSeek's models, and under which names, and how each provider differs. Adding a provider is one row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ...errors import SettingsError
from ...messages import Thinking
from ...settings.schema import Settings
from ...system.jsontext import JsonObject

# Flash is the model that sees images. Every provider spells its name in another way.
FLASH = re.compile(r"deepseek.*flash", re.IGNORECASE)
# DeepSeek itself still takes these names for Flash.
ALIASES = {"deepseek-v4-flash": "deepseek-flash", "deepseek-v4-flash-vision-exp": "deepseek-flash"}
# It refuses these. Each means Flash, and the first means it without thinking.
RETIRED_NAMES = {
    "deepseek-chat": Thinking(enabled=False),
    "deepseek-reasoner": Thinking(),
    "deepseek-v4.1-flash": Thinking(),
}
SUCCESSOR = "deepseek-flash"
CURRENT_NAMES = ALIASES | dict.fromkeys(RETIRED_NAMES, SUCCESSOR)

EFFORT = object()  # Marks the place of the effort in a provider's fields.

_DEEPSEEK_ON: JsonObject = {"thinking": {"type": "enabled"}, "reasoning_effort": EFFORT}
_DEEPSEEK_OFF: JsonObject = {"thinking": {"type": "disabled"}}
_ONLY_EFFORT: JsonObject = {"reasoning_effort": EFFORT}
_EFFORT_NONE: JsonObject = {"reasoning_effort": "none"}
# A server of one's own may call a model anything. But Cursor checks a key and writes summaries under names like these.
_ANY_NAME = r"^(?!gpt-\d|o\d\b|claude-|gemini-|grok-|composer-)"
_NO_LOW = ("high", "high", "max")


def _template(thinks: bool) -> JsonObject:
    """For a server that hands the switch to the model's chat template, where it has one of two names."""
    return {"chat_template_kwargs": {"thinking": thinks, "enable_thinking": thinks}}


@dataclass(frozen=True)
class Provider:
    """One host's form of DeepSeek's protocol. It is chosen once, at start."""

    name: str  # As the `provider` setting spells it.
    title: str  # As messages spell it.
    address: str  # A pattern for the end of its host and port. It is "" for a server that users run anywhere.
    thinking_on: JsonObject
    thinking_off: JsonObject
    # Its words for low, high and max, by a pattern for the model's name. A model that fits none gets no effort.
    efforts: Mapping[str, tuple[str, str, str]] = field(default_factory=lambda: {"": ("low", "high", "max")})
    reasoning_field: str = "reasoning_content"  # The field in which it takes reasoning back.
    session_header: str = ""  # It wants one stable id for each chat in this header.
    needs_json_arguments: bool = False  # It refuses a chat in which a past call's arguments are not a JSON object.
    call_ids: str = ""  # A pattern for the call ids that it makes, where they differ from DeepSeek's.
    own_names: str = r"deepseek|/|^ep-"  # A pattern for the names that it gets. The `model` setting serves the others.
    models: tuple[str, ...] = ()  # Its names for DeepSeek's models, where they are known. The first is the default.

    @property
    def is_deepseek(self) -> bool:
        """True also for an unknown address, which gets DeepSeek's form, names and prices."""
        return self.name == "deepseek"


DEEPSEEK = Provider(
    "deepseek",
    "DeepSeek",
    r"deepseek\.com",
    _DEEPSEEK_ON,
    _DEEPSEEK_OFF,
    own_names="deepseek",
    models=("deepseek-v4-pro", "deepseek-flash"),
)
PROVIDERS = (
    DEEPSEEK,
    Provider(
        "openrouter",
        "OpenRouter",
        r"openrouter\.ai",
        {"reasoning": {"effort": EFFORT}},
        {"reasoning": {"enabled": False}},
        efforts={r"deepseek-v4-(pro|flash)(:|$)": ("low", "high", "xhigh"), "": ("low", "high", "max")},
        reasoning_field="reasoning",
        models=("deepseek/deepseek-v4-pro", "deepseek/deepseek-v4.1-flash"),
    ),
    Provider(
        "opencode",
        "OpenCode",
        r"opencode\.ai",
        _ONLY_EFFORT,
        _DEEPSEEK_OFF,
        session_header="x-opencode-session",
        models=("deepseek-v4-pro", "deepseek-v4.1-flash"),
    ),
    Provider(
        "siliconflow",
        "SiliconFlow",
        r"siliconflow\.(cn|com)",
        {"enable_thinking": True, **_ONLY_EFFORT},
        {"enable_thinking": False},
        efforts={"v4-flash": _NO_LOW},
        models=("deepseek-ai/DeepSeek-V4-Pro",),
    ),
    Provider("volcengine", "Volcengine Ark", r"volces\.com", _DEEPSEEK_ON, _DEEPSEEK_OFF),
    Provider(
        "dashscope",
        "DashScope",
        r"(dashscope[\w-]*|maas)\.aliyuncs\.com",
        {"enable_thinking": True, **_ONLY_EFFORT},
        {"enable_thinking": False},
        models=("deepseek-v4-pro", "deepseek-v4.1-flash"),
    ),
    Provider(
        "fireworks",
        "Fireworks",
        r"fireworks\.ai",
        _ONLY_EFFORT,  # It refuses `thinking` beside an effort.
        _DEEPSEEK_OFF,
        models=("accounts/fireworks/models/deepseek-v4p1-flash",),
    ),
    Provider(
        "together",
        "Together",
        r"together\.(ai|xyz)",
        {"reasoning": {"enabled": True}, **_ONLY_EFFORT},
        {"reasoning": {"enabled": False}},
        models=("deepseek-ai/DeepSeek-V4.1-Flash",),
    ),
    Provider(
        "nvidia",
        "NVIDIA NIM",
        r"nvidia\.com",
        _ONLY_EFFORT | _template(True),  # Flash obeys the effort, and Pro only the template's switch.
        _EFFORT_NONE | _template(False),
        efforts={"": _NO_LOW},
        models=("deepseek-ai/deepseek-v4-pro",),
    ),
    Provider(
        "ollama",
        "Ollama",
        r"ollama\.com|[^.]*:11434",
        _ONLY_EFFORT,
        _EFFORT_NONE,
        reasoning_field="reasoning",  # It drops `reasoning_content` without an error.
        needs_json_arguments=True,
        own_names=_ANY_NAME,
        call_ids="call_[a-z0-9]{8}",
    ),
    Provider(
        "vllm",
        "vLLM",
        "",
        _ONLY_EFFORT | _template(True),
        _EFFORT_NONE | _template(False),
        reasoning_field="reasoning",
        own_names=_ANY_NAME,
        call_ids="chatcmpl-tool-[0-9a-f]+",
    ),
    Provider("sglang", "SGLang", "", _DEEPSEEK_ON, _DEEPSEEK_OFF, own_names=_ANY_NAME),
    Provider(
        "llamacpp",
        "llama.cpp",
        "",
        _ONLY_EFFORT | _template(True),
        _EFFORT_NONE | _template(False),
        own_names=_ANY_NAME,
        call_ids="[A-Za-z0-9]{20,}",
    ),
)


def provider_for(settings: Settings) -> Provider:
    return known_provider(settings) or DEEPSEEK


def known_provider(settings: Settings) -> Provider | None:
    """The provider that the settings name, or else the one whose address `base_url` is."""
    host = urlsplit(settings.base_url).netloc.lower().removesuffix(":443")
    by_address = next((row for row in PROVIDERS if row.address and re.search(rf"(^|\.)({row.address})$", host)), None)
    if not settings.provider:
        return by_address
    by_name = {provider.name: provider for provider in PROVIDERS}
    named = by_name.get(re.sub(r"[._-]", "", settings.provider.lower()))
    if not named:
        raise SettingsError(f"`provider` must be one of {', '.join(by_name)}, not {settings.provider[:60]!r}.")
    if by_address is DEEPSEEK and named is not DEEPSEEK:  # That provider's API key would be sent to DeepSeek.
        raise SettingsError(
            f"`provider` is {named.name}, but `base_url` is still DeepSeek's. Set it to {named.title}'s address."
        )
    return named


def thinking_fields(provider: Provider, model: str, effort: str | None) -> JsonObject:
    """The fields that switch thinking on with one of DeepSeek's efforts, or off if there is none."""
    if effort is None:
        return provider.thinking_off
    scales = [words for pattern, words in provider.efforts.items() if re.search(pattern, model, re.IGNORECASE)]
    return _filled(provider.thinking_on, scales[0][("low", "high", "max").index(effort)] if scales else "")


def _filled(fields: JsonObject, effort: str) -> JsonObject:
    return {
        name: effort if value is EFFORT else _filled(value, effort) if isinstance(value, dict) else value
        for name, value in fields.items()
        if effort or value is not EFFORT
    }
