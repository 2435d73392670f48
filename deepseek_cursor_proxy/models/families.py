"""The table of families: what one maker's models can do, and what they refuse. Adding a family is one row.

The model's name chooses the row, at any provider. docs/models.md says what each row rests on.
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
    window: int = 0  # In tokens, like the next. Each is 0 where it is not known.
    max_output: int = 0
    sees_in_results: bool = False  # Otherwise a tool's image follows the results, in a user message.

    # Thinking. The two switches are the maker's own spelling, which some providers pass on.
    thinking_on: JsonObject = {}
    thinking_off: JsonObject | None = None  # None means that it always thinks.
    efforts: Efforts | None = None
    template_fields: JsonObject = {}  # They make its chat template keep earlier reasoning.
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
    # "plain" is valid JSON Schema, with `strict` and JSON mode as DeepSeek has them. "openai" is all left as it is.
    schemas: Literal["plain", "moonshot", "openai"] = "plain"
    refuses_empty_text: bool = False
    checks_ids: bool = False  # It refuses a call id that has a dot or a line break, or is long.
    has_reminders: bool = False  # It knows the role `latest_reminder`.

    # What goes wrong with it.
    is_repaired: bool = True  # A reply without an answer, with a loop or with a stall is mended.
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
UNKNOWN = DEEPSEEK._replace(name="unknown", pattern="", maker="", call_ids=f"{DEEPSEEKS_ID}|{_COUNTED_ID}", sees=None)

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
    sees=r"5[.p][4-9]|5[.p]3-flash|\dv\b",
    thinking_on={"thinking": {"type": "enabled", "clear_thinking": False}, "reasoning_effort": EFFORT},
    thinking_off=_DISABLED,
    template_fields={"clear_thinking": False},
    ranges=dict.fromkeys(("temperature", "top_p"), (0.01, 0.99)),
)
# Without the split, its reasoning would be a <think> block in the answer, where the mirror is.
_MINIMAX = Family(
    "MiniMax", "minimax", "minimax", sees="m[3-9]", thinking_on={"reasoning_split": True}, has_details=True
)
_QWEN = Family(
    "Qwen",
    "qwen",
    "dashscope",
    HEX_ID,
    sees=r"qwen-?(3[.p][89]|[4-9])|vl\b",
    thinking_on={"enable_thinking": True, "preserve_thinking": True, "reasoning_effort": EFFORT},
    thinking_off={"enable_thinking": False},
    template_fields={"preserve_thinking": True},
    tool_choices=("auto", "none"),
    obeys_without_thinking=True,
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
    schemas="openai",
    checks_ids=True,
    refuses_empty_text=True,
    is_repaired=False,
)

# The first row that fits is used.
FAMILIES = (
    DEEPSEEK,
    _KIMI._replace(
        pattern=r"kimi-k[3-9]|^k[3-9]\b",
        thinking_on={"reasoning_effort": EFFORT},
        efforts=_THREE,
        tool_choices=("auto", "none", "required"),
    ),
    _KIMI._replace(
        pattern="kimi-k2[.p][56]",
        thinking_on={"thinking": {"type": "enabled", "keep": "all"}},
        thinking_off=_DISABLED,
        obeys_without_thinking=True,
    ),
    _KIMI,
    _GLM._replace(pattern=r"glm-(5[.p][3-9]|[6-9])", thinking_off=None, efforts=_THREE),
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
    ),
    _MINIMAX,
    _QWEN._replace(pattern="qwen-?[4-9]", efforts=("low", "high", "xhigh")),
    _QWEN._replace(pattern="qwen-?3[.p]8", efforts=("low", "medium", "xhigh")),
    _QWEN,
    _GPT._replace(name="Claude", pattern="anthropic/claude", call_ids=r"(srv)?toolu_([a-z]+_)?[A-Za-z0-9]{20,}"),
    _GPT._replace(
        name="Gemini",
        pattern="google/gemini",
        call_ids=r"tool_[\w-]+_[A-Za-z0-9]{20}",
        thinking_off=None,
        efforts=("low", "high", "high"),
        insists_on="round",
    ),
    _GPT,
    UNKNOWN,
)


def family_of(model: str) -> Family:
    return next(family for family in FAMILIES if re.search(family.pattern, model, re.IGNORECASE))
