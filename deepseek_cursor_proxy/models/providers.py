"""The table of providers: where each is, how it spells thinking, and what it needs. Adding one is one row."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from ..system.jsontext import JsonObject
from .families import EFFORT, HEX_ID, Efforts, Family

_ON: JsonObject = {"thinking": {"type": "enabled"}, "reasoning_effort": EFFORT}
_OFF: JsonObject = {"thinking": {"type": "disabled"}}
_ONLY_EFFORT: JsonObject = {"reasoning_effort": EFFORT}
_EFFORT_NONE: JsonObject = {"reasoning_effort": "none"}
# For a server that hands the switch to the model's chat template, where it has one of two names.
_TEMPLATE_ON = _ONLY_EFFORT | {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
_TEMPLATE_OFF = _EFFORT_NONE | {"chat_template_kwargs": {"thinking": False, "enable_thinking": False}}
_ENABLE_ON, _ENABLE_OFF = {"enable_thinking": True, **_ONLY_EFFORT}, {"enable_thinking": False}
_NO_LOW = ("high", "high", "max")
_GENEROUS = 65_536  # In tokens. It is enough for long thinking, and leaves most of any context to the chat.


class Provider(NamedTuple):
    """One host's form of the Chat Completions protocol."""

    name: str  # As the settings spell it.
    title: str  # As messages spell it.
    url: str = ""  # Its usual address. A server that users run themselves has none.
    hosts: tuple[str, ...] = ()  # How its hosts end.
    thinking_on: JsonObject = {}
    thinking_off: JsonObject = {}
    relays: str | None = None  # A pattern for the families that get their maker's own switch instead of those two.
    # Its own words for the efforts, or None if it takes none, by a pattern for the model's name.
    efforts: Mapping[str, Efforts | None] = {}
    has_templates: bool = False  # It hands `chat_template_kwargs` to the model's chat template.
    takes_reasoning: bool = True
    reasoning_field: str = "reasoning_content"  # The field in which it takes reasoning back.
    session_header: str = ""  # It wants one stable id for each chat in this header.
    opt_ins: Mapping[str, JsonObject] = {}  # By a family's name: the fields that make the most of an ongoing chat here.
    for_streamed_calls: JsonObject = {}  # Without these it is silent until a call is whole, and may then hang up.
    needs_json_arguments: bool = False  # It refuses a chat in which a past call's arguments are not a JSON object.
    max_tokens: int = 0  # Sent if the client sends none, because this provider would stop after a few thousand.
    call_ids: str = HEX_ID  # A pattern for the call ids that it may make, beside the family's.
    own_names: str = ""  # For a maker that serves only its own models: a pattern for their names.
    models: tuple[str, ...] = ()  # The names to offer, where they are known. The first is the default.
    plan_url: str | None = None  # A pattern for the addresses of its subscriptions, where its prices do not apply.
    plan_models: tuple[str, ...] = ()  # The names there, if they differ.
    plan_keys: tuple[str, ...] = ()  # How a subscription's API keys begin, where the address does not tell.
    addresses: Mapping[str, str] = {}  # Its other addresses, by whom they are for. A key works at only one.
    codes: Mapping[str, str] = {}  # The cause behind each of its error codes. refusals.py has the table of causes.
    reports_cost: bool = False  # Its usage says what a request has cost.
    keys_page: str = ""
    top_up_page: str = ""
    other_protocols: str = ""  # How Codex and Claude Code reach it directly.
    is_own: bool = False  # Users run it themselves, and it may check no key.
    has_known_ids: bool = False  # A recording or its code shows the form of its call ids, so any other is not its own.
    checks_keys: bool = False  # It lists its models only for a key that works.
    reports_balance: bool = False
    has_files: bool = False  # It knows DeepSeek's ids of uploaded images.
    hosted_tools: tuple[str, ...] = ()  # The types of the tools that it runs itself.
    has_deepseeks_names: bool = False  # DeepSeek's old names mean today's Flash here, and not an older model.
    takes_any_field: bool = False  # It ignores a field that it does not know.


DEEPSEEK = Provider(
    "deepseek",
    "DeepSeek",
    "https://api.deepseek.com",
    (".deepseek.com",),
    relays="",
    call_ids="",
    own_names="deepseek",
    models=("deepseek-v4-pro", "deepseek-flash"),
    keys_page="https://platform.deepseek.com/api_keys",
    top_up_page="https://platform.deepseek.com/top_up",
    other_protocols='For Codex, add a model provider with base_url = "https://api.deepseek.com" and wire_api ='
    ' "responses". For Claude Code, set ANTHROPIC_BASE_URL=https://api.deepseek.com/anthropic.',
    has_known_ids=True,
    checks_keys=True,
    reports_balance=True,
    has_files=True,
    hosted_tools=("deepseek_web_search", "deepseek_read_url"),
    has_deepseeks_names=True,
    takes_any_field=True,
)
# An unknown address is most likely a gateway in front of DeepSeek.
UNKNOWN = DEEPSEEK._replace(url="", hosts=(), call_ids=HEX_ID, own_names="", has_known_ids=False)
CURSOR = Provider("cursor", "Cursor", takes_reasoning=False)  # The Cursor backend's. No setting names it.

PROVIDERS = (
    DEEPSEEK,
    Provider(
        "openrouter",
        "OpenRouter",
        "https://openrouter.ai/api/v1",
        (".openrouter.ai",),
        {"reasoning": {"effort": EFFORT}},
        {"reasoning": {"enabled": False}},
        efforts={r"deepseek-v4-(pro|flash)(:|$)|gemini-4-(hydrogen|neon)": ("low", "high", "xhigh")},
        reasoning_field="reasoning",
        session_header="x-session-id",  # It keeps a chat at one host, and so at one context cache.
        opt_ins={"Claude": {"cache_control": {"type": "ephemeral"}}},
        models=("deepseek/deepseek-v4-pro", "deepseek/deepseek-v4.1-flash"),
        codes={"in_flight_budget_exhausted": "rate"},
        reports_cost=True,
    ),
    Provider(
        "opencode",
        "OpenCode",
        "https://opencode.ai/zen/v1",
        (".opencode.ai",),
        _ONLY_EFFORT,
        _OFF,
        relays="Kimi|MiniMax|Qwen",  # The hosts of its GLM refuse `thinking`.
        session_header="x-opencode-session",
        models=("deepseek-v4-pro", "deepseek-v4.1-flash"),
        plan_url="/go/",
        addresses={"OpenCode Go": "https://opencode.ai/zen/go/v1"},
        codes={"GoUsageLimitError": "quota", "FreeUsageLimitError": "quota"},
    ),
    Provider(
        "siliconflow",
        "SiliconFlow",
        "https://api.siliconflow.com/v1",
        (".siliconflow.cn", ".siliconflow.com"),
        _ENABLE_ON,
        _ENABLE_OFF,
        efforts={"v4-flash": _NO_LOW, "": None},
        models=("deepseek-ai/DeepSeek-V4-Pro",),
        addresses={"China": "https://api.siliconflow.cn/v1"},
    ),
    Provider(
        "volcengine",
        "Volcengine Ark",
        "https://ark.cn-beijing.volces.com/api/v3",
        (".volces.com",),
        _ON,
        _OFF,
        max_tokens=_GENEROUS,
        plan_url="/coding/",
        addresses={"the coding plan": "https://ark.cn-beijing.volces.com/api/coding/v3"},
        codes={
            "AccountOverdueError": "money",
            "AccountQuotaExceeded": "quota",
            "ModelNotOpen": "model",
            "SensitiveContentDetected": "filter",
            "ServerOverloaded": "down",
        },
    ),
    Provider(
        "dashscope",
        "DashScope",
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        (".dashscope.aliyuncs.com", ".maas.aliyuncs.com", ".qwencloudapi.com", ".qianwenaiapi.com"),
        _ENABLE_ON,
        _ENABLE_OFF,
        relays="Qwen",
        opt_ins={"GLM": {"clear_thinking": False}},
        needs_json_arguments=True,
        models=("deepseek-v4-pro", "deepseek-v4.1-flash", "qwen3.8-max", "qwen3.8-flash"),
        plan_url="//(coding|token-plan)",
        addresses={
            "outside China": "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
            "the token plan": "https://token-plan.maas.qwencloudapi.com/compatible-mode/v1",
            "the coding plan": "https://coding-intl.dashscope.aliyuncs.com/v1",
        },
        codes={"Arrearage": "money", "data_inspection_failed": "filter"},
    ),
    Provider(
        "fireworks",
        "Fireworks",
        "https://api.fireworks.ai/inference/v1",
        (".fireworks.ai",),
        _ONLY_EFFORT,  # It refuses `thinking` beside an effort.
        _OFF,
        max_tokens=_GENEROUS,
        models=("accounts/fireworks/models/deepseek-v4p1-flash",),
    ),
    Provider(
        "together",
        "Together",
        "https://api.together.ai/v1",
        (".together.ai", ".together.xyz"),
        {"reasoning": {"enabled": True}, **_ONLY_EFFORT},
        {"reasoning": {"enabled": False}},
        max_tokens=_GENEROUS,
        models=("deepseek-ai/DeepSeek-V4.1-Flash",),
    ),
    Provider(
        "nvidia",
        "NVIDIA NIM",
        "https://integrate.api.nvidia.com/v1",
        (".nvidia.com",),
        _TEMPLATE_ON,  # Flash obeys the effort, and Pro only the template's switch.
        _TEMPLATE_OFF,
        efforts={"": _NO_LOW},
        has_templates=True,
        models=("deepseek-ai/deepseek-v4.1-flash",),
    ),
    Provider(
        "kimi",
        "Kimi",
        "https://api.moonshot.ai/v1",
        (".moonshot.ai", ".moonshot.cn", ".kimi.com", ".kimi.ai"),
        relays="",
        call_ids="",
        own_names=r"kimi|moonshot|^k\d",
        models=("kimi-k3", "kimi-k3.1-pro", "kimi-k2.7-code"),
        plan_url="/coding",
        plan_models=("k3", "k3.1-pro", "kimi-for-coding"),
        addresses={
            "China": "https://api.moonshot.cn/v1",
            "the coding plan": "https://api.kimi.ai/coding/v1",
            "the coding plan in China": "https://api.kimi.com/coding/v1",
        },
        codes={"exceeded_current_quota_error": "money", "engine_overloaded_error": "down"},
    ),
    Provider(
        "glm",
        "Z.ai",
        "https://api.z.ai/api/paas/v4",
        (".z.ai", ".bigmodel.cn"),
        relays="",
        for_streamed_calls={"tool_stream": True},
        own_names="glm",
        models=("glm-5.4", "glm-5.3", "glm-5.3-flash"),
        plan_url="/coding/",
        addresses={
            "China": "https://open.bigmodel.cn/api/paas/v4",
            "the coding plan": "https://api.z.ai/api/coding/paas/v4",
            "the coding plan in China": "https://open.bigmodel.cn/api/coding/paas/v4",
        },
        codes={
            "1113": "money",
            "1261": "context",
            "1301": "filter",
            "1305": "down",
            "1315": "key",
            **dict.fromkeys(("1211", "1311"), "model"),
            **dict.fromkeys(map(str, (1304, 1308, 1309, 1310, 1313, 1314, *range(1316, 1322))), "quota"),
        },
    ),
    Provider(
        "mimo",
        "Xiaomi MiMo",
        "https://api.xiaomimimo.com/v1",
        (".xiaomimimo.com",),
        relays="",
        own_names="mimo",
        models=("mimo-v2.6-pro", "mimo-v2.6-flash"),
        plan_url="//token-plan",
        addresses={
            "the token plan in China": "https://token-plan-cn.xiaomimimo.com/v1",
            "the token plan in Singapore": "https://token-plan-sgp.xiaomimimo.com/v1",
            "the token plan in Europe": "https://token-plan-ams.xiaomimimo.com/v1",
        },
    ),
    Provider(
        "minimax",
        "MiniMax",
        "https://api.minimax.io/v1",
        (".minimax.io", ".minimax.cn", ".minimaxi.com"),
        relays="",
        needs_json_arguments=True,
        own_names="minimax",
        models=("MiniMax-M3", "MiniMax-M3.1-Flash", "MiniMax-M4"),
        plan_keys=("sk-cp-",),
        addresses={"China": "https://api.minimax.cn/v1"},
        codes={
            **dict.fromkeys(("1002", "1039", "1041", "2045"), "rate"),
            **dict.fromkeys(("1004", "2049"), "key"),
            **dict.fromkeys(("1026", "1027"), "filter"),
            "1008": "money",
            "1042": "request",
            "2056": "quota",
            "2061": "model",
        },
    ),
    Provider(
        "ollama",
        "Ollama",
        "https://ollama.com/v1",
        (".ollama.com", ":11434"),
        _ONLY_EFFORT,
        _EFFORT_NONE,
        efforts={"^qwen": ("low", "high", "max")},  # It has no `xhigh`.
        reasoning_field="reasoning",  # It drops `reasoning_content` without an error.
        needs_json_arguments=True,
        plan_url=r"ollama\.com",
        is_own=True,
        call_ids=HEX_ID + "|call_[a-z0-9]{8}",
    ),
    Provider(
        "vllm",
        "vLLM",
        thinking_on=_TEMPLATE_ON,
        thinking_off=_TEMPLATE_OFF,
        has_templates=True,
        reasoning_field="reasoning",
        is_own=True,
        call_ids=HEX_ID + "|chatcmpl-tool-[0-9a-f]+",
    ),
    Provider("sglang", "SGLang", thinking_on=_ON, thinking_off=_OFF, has_templates=True, is_own=True),
    Provider(
        "llamacpp",
        "llama.cpp",
        thinking_on=_TEMPLATE_ON,
        thinking_off=_TEMPLATE_OFF,
        has_templates=True,
        needs_json_arguments=True,
        is_own=True,
        call_ids=HEX_ID + "|[A-Za-z0-9]{20,}",
    ),
)
NAMES = tuple(provider.name for provider in PROVIDERS)
# How the API keys begin that people have in Cursor's field for other reasons, and whose they are.
KEY_PREFIXES = {"sk-proj-": "OpenAI", "sk-ant-": "Anthropic", "sk-or-": "OpenRouter"}


def by_name(name: str) -> Provider | None:
    plain = re.sub(r"[._-]", "", name.lower())
    return next((provider for provider in PROVIDERS if provider.name == plain), None)


def by_address(url: str) -> Provider | None:
    host = urlsplit(url).netloc.lower().removesuffix(":443")
    host = re.sub(r"dashscope[\w-]+", "dashscope", host)  # It adds a region to that name.
    return next((provider for provider in PROVIDERS if f".{host}".endswith(provider.hosts)), None)


def own_call_ids(provider: Provider, family: Family) -> str:
    """A pattern for the ids that this model may have made here."""
    return "|".join(filter(None, (family.call_ids, provider.call_ids)))
