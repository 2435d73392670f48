"""The table of families: what one maker's models can do, and what they refuse. Adding a family is one row.

The model's name chooses the row, at any provider. docs/tested.md says what each row rests on.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..system.jsontext import JsonObject

EFFORT = object()  # Marks the place of the effort in a switch.
Efforts = tuple[str, str, str]  # The words for low, high and max.

DEEPSEEKS_ID = r"call_[0-9]{2}_[A-Za-z0-9]{24}"
HEX_ID = r"call_[0-9a-f]{24}"  # Many servers make this form.
_COUNTED_ID = r"functions\.[\w-]+:\d+|(?!call_)[\w-]+_\d{1,4}"  # A tool's name and a number.


class Family(NamedTuple):
    """The defaults are the least that a model can be sent. Patterns are sought in the model's name, in any case."""

    name: str
    pattern: str
    maker: str = ""  # The provider that makes it.
    call_ids: str = ""  # A pattern for the call ids that it makes.
    counts_ids: bool = False  # Its ids recur in every chat, so the client gets them with a random part.
    sees: str | None = None  # A pattern for those of its models that see images.
    window: int = 0  # In tokens, like the next. They come from _SIZES, and are 0 where it has no row.
    max_output: int = 0
    sees_in_results: bool = False  # Otherwise a tool's image follows the results, in a user message.

    # Thinking. The two switches are the maker's own spelling, which some providers pass on.
    thinking_on: JsonObject = {}
    thinking_off: JsonObject | None = None  # None means that it always thinks.
    efforts: Efforts | None = None
    # What its chat template needs beside the usual switch, above all to keep earlier reasoning.
    template_on: JsonObject = {}
    template_off: JsonObject = {}
    # Without the reasoning of which turns it refuses a chat: of all, of those since the user's message, or of none.
    insists_on: Literal["chat", "round", ""] = ""
    has_details: bool = False  # Its reasoning comes in `reasoning_details` too, which must return whole.
    reads_text_reasoning: bool = True

    # What it takes.
    tool_choices: tuple[str, ...] = ("auto",)  # While it thinks. "named" stands for a choice of one tool.
    obeys_without_thinking: bool = False  # It takes any other choice if thinking is off.
    fixed: tuple[str, ...] = ()  # Parameters that it refuses to have set.
    ranges: Mapping[str, tuple[float, float]] = {}  # A value outside is moved to the edge.
    max_stops: int | None = None
    schemas: Literal["", "moonshot", "gemini"] = ""  # It takes only this subset of JSON Schema.
    takes_json_schema: bool = False  # Otherwise it gets `strict` and JSON mode as DeepSeek has them.
    refuses_empty_text: bool = False
    checks_ids: bool = False  # It refuses a call id that has a dot or a line break, or is long.
    has_one_system_message: bool = False  # Its chat template refuses or drops any but the first.
    has_reminders: bool = False  # It knows the role `latest_reminder`.

    # What goes wrong with it.
    is_repaired: bool = True  # A reply without an answer, or with a loop, is mended.
    leaks_markup: bool = False

    def can_see(self, model: str) -> bool:
        return self.sees is not None and re.search(self.sees, model, re.IGNORECASE) is not None


_THREE = ("low", "high", "max")
_DISABLED = {"thinking": {"type": "disabled"}}

DEEPSEEK = Family(
    "DeepSeek",
    "deepseek",
    "deepseek",
    DEEPSEEKS_ID,
    sees="(?<!v4-)flash|vision",  # Of today's models, only V4.1 Flash does.
    sees_in_results=True,
    thinking_on={"thinking": {"type": "enabled"}, "reasoning_effort": EFFORT},
    thinking_off=_DISABLED,
    efforts=_THREE,
    insists_on="chat",
    tool_choices=("auto", "none"),
    obeys_without_thinking=True,
    ranges={"max_tokens": (1, 393_216), "top_p": (1e-6, 1)},  # Its range of top_p is open at 0.
    max_stops=16,
    has_reminders=True,
    leaks_markup=True,
)
# A server of one's own, or an endpoint id, may hide a DeepSeek model under any name.
UNKNOWN = DEEPSEEK._replace(
    name="unknown",
    pattern="",
    maker="",
    call_ids=f"{DEEPSEEKS_ID}|{_COUNTED_ID}",
    sees=None,
    template_on={"preserve_thinking": True, "clear_thinking": False},  # It may be Qwen or GLM. Others ignore these.
)

_KIMI = Family(
    "Kimi",
    "kimi",
    "kimi",
    _COUNTED_ID,
    counts_ids=True,
    sees="",
    thinking_on={"thinking": {"type": "enabled"}},
    insists_on="chat",
    tool_choices=("auto", "none"),
    fixed=("temperature", "top_p", "frequency_penalty", "presence_penalty", "n"),
    schemas="moonshot",
    refuses_empty_text=True,
)
_GLM = Family(
    "GLM",
    "glm",
    "glm",
    sees=r"5[.p][4-9]|5[.p]3-flash|glm-[6-9]|latest|\dv\b",
    thinking_on={"thinking": {"type": "enabled", "clear_thinking": False}, "reasoning_effort": EFFORT},
    thinking_off=_DISABLED,
    template_on={"clear_thinking": False},
    ranges=dict.fromkeys(("temperature", "top_p"), (0.01, 0.99)),
)
# Without the split, its reasoning would be a <think> block in the answer, where the mirror is.
_MINIMAX = Family(
    "MiniMax",
    "minimax",
    "minimax",
    sees="m[3-9]",
    thinking_on={"reasoning_split": True},
    has_details=True,
    has_one_system_message=True,
)
_QWEN = Family(
    "Qwen",
    "qwen",
    "dashscope",
    HEX_ID,
    sees=r"qwen-?(3[.p][5-7](?!-max)|3[.p]7-max-2026-(0[6-9]|1)|3[.p][89](?!-2[.p]4t)|[4-9]\b)|vl\b",
    thinking_on={"enable_thinking": True, "preserve_thinking": True, "reasoning_effort": EFFORT},
    thinking_off={"enable_thinking": False},
    template_on={"preserve_thinking": True},
    tool_choices=("auto", "none"),
    obeys_without_thinking=True,
    has_one_system_message=True,
)
# These go by OpenRouter's names alone. Elsewhere a name such as `gpt-4o` is often an alias for a DeepSeek model.
_GPT = Family(
    "GPT",
    r"openai/(gpt-(?!oss)|o\d)",
    call_ids=r"call_(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9]{24}",
    sees="",
    thinking_on={"reasoning_effort": EFFORT},
    thinking_off={"reasoning_effort": "none"},
    efforts=("low", "high", "xhigh"),
    has_details=True,
    reads_text_reasoning=False,
    tool_choices=("auto", "none", "required", "named"),
    takes_json_schema=True,
    checks_ids=True,
    refuses_empty_text=True,
    is_repaired=False,
)
_CLAUDE = _GPT._replace(
    name="Claude", pattern="anthropic/claude", call_ids=r"(srv)?toolu_([a-z]+_)?[A-Za-z0-9]{20,}", efforts=_THREE
)

# The first row that fits is used.
FAMILIES = (
    DEEPSEEK,
    _KIMI._replace(
        pattern=r"kimi-k[3-9]|^k[3-9]\b|kimi-for-coding$|/kimi(-pro)?-latest",
        thinking_on={"reasoning_effort": EFFORT},
        template_on={"thinking_effort": EFFORT},
        efforts=_THREE,
        tool_choices=("auto", "none", "required"),
    ),
    _KIMI._replace(
        pattern="kimi-k2[.p][56]",
        thinking_on={"thinking": {"type": "enabled", "keep": "all"}},
        thinking_off=_DISABLED,
        template_on={"preserve_thinking": True},
        obeys_without_thinking=True,
    ),
    _KIMI,
    _GLM._replace(pattern=r"glm-(5[.p][3-9]|[6-9]|(\w+-)?latest)", thinking_off=None, efforts=_THREE),
    _GLM._replace(pattern="glm-5[.p]2", efforts=("high", "high", "max")),
    _GLM,
    Family(
        "MiMo",
        "mimo",
        "mimo",
        HEX_ID,
        sees=r"v2[.p][6-9]|v[3-9]",
        thinking_on={"thinking": {"type": "enabled"}},
        thinking_off=_DISABLED,
        insists_on="chat",
    ),
    _MINIMAX._replace(
        pattern=r"minimax-m3(?![.p]\d)",
        thinking_on={"thinking": {"type": "adaptive"}, "reasoning_split": True},
        thinking_off=_DISABLED,
        template_on={"thinking_mode": "adaptive"},
        template_off={"thinking_mode": "disabled"},
    ),
    _MINIMAX._replace(
        pattern="minimax-m[3-9]", thinking_on={"reasoning_split": True, "reasoning_effort": EFFORT}, efforts=_THREE
    ),
    _MINIMAX,
    _QWEN._replace(pattern="qwen-?[4-9]", efforts=("low", "high", "xhigh")),
    _QWEN._replace(pattern="qwen-?3[.p]8", efforts=("low", "medium", "xhigh")),
    _QWEN,
    _CLAUDE._replace(
        pattern=r"anthropic/claude-(fable|mythos|(opus|sonnet)-(5\.[5-9]|[6-9]|latest))",
        thinking_off=None,
        tool_choices=("auto", "none"),
    ),
    _CLAUDE,
    _GPT._replace(
        name="Gemini",
        pattern="google/gemini",
        call_ids=r"tool_[\w-]+_[A-Za-z0-9]{20}",
        thinking_off=None,
        efforts=("low", "high", "high"),
        insists_on="round",
        schemas="gemini",
    ),
    _GPT._replace(pattern=r"openai/gpt-6((\.\d)?-astra|\.\d-sol)", thinking_off=None, efforts=_THREE),
    _GPT._replace(pattern=r"openai/gpt-(5\.[6-9]|[6-9])", efforts=_THREE),
    _GPT,
    UNKNOWN,
)

# A pattern for a version, its window and its longest answer, as its maker serves it. The first row that fits is used.
_SIZES = (
    (r"deepseek-(v[4-9]|flash|pro)", 1_048_576, 393_216),
    (r"kimi-for-coding-highspeed", 262_144, 32_768),
    (r"kimi-for-coding", 1_048_576, 32_768),
    (r"kimi-k2[.p][5-9]|k3-256k", 262_144, 262_144),
    (r"kimi-k[3-9]|^k[3-9]\b", 1_048_576, 1_048_576),
    (r"glm-(5[.p][2-9]|[6-9])", 1_000_000, 131_072),
    (r"glm-(4[.p][67](?!v)|5)", 202_752, 131_072),
    (r"mimo-v(2[.p][5-9]|[3-9])", 1_048_576, 131_072),
    (r"minimax-m2", 204_800, 131_072),
    (r"minimax-m3", 1_000_000, 524_288),
    (r"minimax-m[4-9]", 1_000_000, 262_144),
    (r"qwen3[.p][5-7]-(plus|flash)", 1_000_000, 65_536),
    (r"qwen(3[.p][7-9]|[4-9])-(max|flash|omni)", 1_000_000, 131_072),
    (r"qwen-?3[.p][5-8]-\d+b", 262_144, 0),
    (r"anthropic/claude-(haiku|opus)-4\.5", 200_000, 64_000),
    (r"anthropic/claude-\w+-(4\.[6-9]|[5-9]|latest)", 1_000_000, 128_000),
    (r"google/gemini-(?!.*(image|banana))", 1_048_576, 65_536),
    (r"openai/gpt-(5\.[4-9]|[6-9])(?!.*(mini|nano|cyber))", 1_050_000, 128_000),
    (r"openai/gpt-5(?!.*chat)", 400_000, 128_000),
)


def family_of(model: str) -> Family:
    family = next(family for family in FAMILIES if re.search(family.pattern, model, re.IGNORECASE))
    for pattern, window, max_output in _SIZES:
        if re.search(pattern, model, re.IGNORECASE):
            return family._replace(window=window, max_output=max_output)
    return family
