"""A provider's refusals in its own words, each with a way to go on."""

import re
from contextlib import suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from math import ceil

from ...errors import UpstreamError, config_command
from ...models.routes import Route
from ...system.jsontext import JsonObject, as_text, member, parse_object

# A client sends the whole chat with every message, so a refusal of something in it would otherwise return for ever.
_GO_BACK = "It is sent again with every message, so go back and edit a message from before it, or start a new chat."
_TOO_LONG = "Run /summarize or start a new chat. Restored reasoning counts towards the limit too."
_TOO_LARGE = f"The chat is too large, most likely because of earlier images. {_GO_BACK}"
_FULL_CONTEXT = (
    r"maximum (context|prompt) length|maximum allowed input length|prompt (is )?too long|prompt exceeds max length"
    r"|exceeds the (available )?context (window|size)|context.(window|length).exceed|input token count.*exceeds"
    r"|longer than the model.s context length|exceeded model token limit|range of input length should be"
    r"|`inputs` tokens \+ `max_new_tokens`"
)
# These name the context's size, and then the prompt's without `max_tokens`.
_CONTEXT_AND_PROMPT = (
    r"length is (\d+) tokens.*?\((\d+) in the messages",  # DeepSeek
    r"length is (\d+) tokens.{0,40} request has (\d+) input tokens",  # vLLM
    r"must be <= (\d+)\. Given: (\d+) `inputs` tokens",  # Together
)

# Each row has a pattern for "STATUS message", a cause, and advice. The first row that fits is used.
_ADVICE = (
    (_FULL_CONTEXT, "context", _TOO_LONG),
    (
        r"supported api model names|model.{0,80} not (exist|found|support\w*$)"
        r"|(unknown|invalid|not a valid) model|^410",
        "model",
        "Correct the model's name in your client (Cursor: Settings > Models), or in the `model` setting.",
    ),
    (
        r"content exists risk|data_inspection_failed|inappropriate content",
        "",
        f"{{title}}'s content filter refused something in this chat, often a file that a tool read. {_GO_BACK}",
    ),
    (r"^413|decoded body exceeds", "", _TOO_LARGE),
    (r"^4(00|04|22).*\b(image|file_id)", "", f"{{title}} cannot use an image in this chat. {_GO_BACK}"),
    ("^400.*does not support thinking", "", "Add :nothink to the model's name, or choose a model that thinks."),
    (
        "^404.*no (allowed )?(endpoints|providers)",
        "model",
        "No host behind {title} serves this model with these tools, parameters and privacy settings. Choose another"
        " model, or allow more hosts in your account there.",
    ),
    (
        "^403.*only available for coding agents",
        "key",
        "Kimi's coding plan admits only the clients on its list, and the proxy does not pose as one of them. Use a key"
        " of Kimi's paid API, at https://api.moonshot.ai/v1.",
    ),
    ("^401", "key", "Check the {title} API key. If the proxy holds it, replace it with {set_key}.{keys_page}"),
    (
        r"^402|insufficient.(balance|quota|credit)|^429 code 1113|^400 code arrearage",
        "money",
        "Top up the {title} account{top_up_page}.",
    ),
    ("^429.*(insufficient|top up)", "", "Top up the {title} account{top_up_page}."),  # A low balance lowers a limit.
    (
        r"^4(03|29).*((hourly|session|daily|weekly|monthly|\d.hour) (usage )?(limit|quota)|usage limit)",
        "quota",
        "Your {title} plan is used up for now, and no retry helps. Wait until it renews, or upgrade it.",
    ),
    ("^404", "address", "Check the proxy's {base_url} setting."),
    ("^429 code 1305|^5", "down", "The fault is at {title}. Send the message again in a few minutes."),
    ("^429", "", "{title} limits how much you may ask at once. Wait a minute, or run fewer agents at the same time."),
)
OUTAGES = ("down", "money", "quota")  # Another provider could take the chat over.
_LASTING = ("context", "model", "money", "quota")  # Some providers send these with a status that invites a retry.

# How providers name a limit. A pattern without a group means none at all.
_LIMITS = {
    "max_tokens": (
        r"supports at most (\d+) completion tokens",  # OpenAI, OpenCode, MiMo
        r"range of max_tokens (?:is|should be) \[\d+, ?(\d+)\]",  # DeepSeek, DashScope
        r"max_tokens.{0,40} must be between \d+ and (\d+)",  # Novita
        r"max_(?:completion_|new_)?tokens.{0,80}(?:<=|less than or equal to) ?`?(\d+)",  # Volcengine, Groq
        r"max_tokens: \d+ > (\d+)",  # Anthropic
    ),
    "images": (
        r"at most (\d+) image",  # vLLM
        r"images.{0,40} maximum of (\d+)",  # OpenCode, Copilot
        r"too many images.{0,30}max (?:allowed )?is (\d+)",  # Azure, new-api
        r"image count \d+ exceeds limit (\d+)",  # SGLang
        r"\d+ images > (\d+)",  # Anthropic
        r"only supports text input",
        r"no endpoints found that support image input",  # OpenRouter
        r"is not a multimodal model",  # vLLM, NVIDIA
        r"does not support image(?: input)?(?! ?\w)|image input is not supported",  # DeepSeek, Ollama, llama.cpp
        r"unknown variant `image_url`",  # DeepSeek's older models, behind a gateway
    ),
}
# Finish reasons that mean failure: the status for each, and what to do.
BROKEN_FINISHES = {
    **dict.fromkeys(
        ("insufficient_system_resource", "aborted", "abort", "error", "network_error"), (503, "Send the message again.")
    ),
    "sensitive": (400, f"Its content filter objects to something in this chat. {_GO_BACK}"),
    "model_context_window_exceeded": (400, _TOO_LONG),
}
_MINIMAX_STATUSES = {1002: 429, 1004: 401, 1008: 402, 2013: 400}


def refusal(status: int, body: bytes, route: Route, retry_after: str | None = None) -> UpstreamError:
    text = body.decode(errors="replace")
    if status < 400:
        message = f"{route.title}'s address answered with HTTP {status}. Check {route.setting('base_url')}."
        return UpstreamError(message, transient=False)
    error = _failure(status, parse_object(text.strip().removeprefix("data:")), _plain_text(text), route)
    if retry_after and (wait := _seconds_until(retry_after)) > 0:
        error.retry_after = wait
        error.headers["Retry-After"] = str(ceil(wait))
    return error


def failure_in_reply(event: JsonObject, route: Route) -> UpstreamError | None:
    """An error under a 200. DeepSeek sends one when a request has queued for too long, and MiniMax sends most so."""
    if event.get("error"):
        code = member(event, "error").get("code")
        return _failure(code if type(code) is int and 400 <= code < 600 else 502, event, "", route)
    if code := member(event, "base_resp").get("status_code"):
        return _failure(_MINIMAX_STATUSES.get(code, 502), {"message": event["base_resp"].get("status_msg")}, "", route)
    return None


def broken_finish(finish: str, usage: JsonObject | None, route: Route) -> UpstreamError:
    status, advice = BROKEN_FINISHES[finish]
    message = f"{route.title} broke off its answer ({finish}). {advice}"
    error = UpstreamError(message, status=status, transient=status >= 500, usage=usage)
    error.is_refusal, error.cause = True, "context" if advice is _TOO_LONG else error.cause
    return error


def named_limit(kind: str, message: str) -> int | None:
    """The most `max_tokens` or `images` that a refusal allows, if it says."""
    found = next(filter(None, (re.search(pattern, message, re.IGNORECASE) for pattern in _LIMITS[kind])), None)
    return found and int(found[1][:12] if found.groups() else 0)


def context_sizes(message: str) -> tuple[int, int]:
    """The tokens that the context holds, and those of the prompt, or zeros if the refusal does not say."""
    for pattern in _CONTEXT_AND_PROMPT:
        if found := re.search(pattern, message):
            return int(found[1][:12]), int(found[2][:12])
    numbers = [int(number.replace(",", "")) for number in re.findall(r"\b\d[\d,]{3,12}\b", message)]
    return (min(numbers), max(numbers)) if len(numbers) == 2 else (0, 0)


def _failure(status: int, body: JsonObject, fallback: str, route: Route) -> UpstreamError:
    details = member(body, "error") or {"message": body.get("error") or body.get("detail"), **body}
    message = as_text(details.get("message"))[:2000]
    message = message or f"{route.title} answered HTTP {status}: {fallback or 'no details'}"
    # OpenRouter keeps the real cause in `metadata`, and some others write it as a sentence into `param`.
    param, code = as_text(details.get("param")), as_text(details.get("code"))
    if inner := as_text(member(details, "metadata").get("raw")) or (param if " " in param else ""):
        message += f": {inner[:2000]}"
    sought = f"{status} code {code} {message}" if code.isalnum() else f"{status} {message}"
    _, cause, advice = next((row for row in _ADVICE if re.search(row[0], sought, re.IGNORECASE)), ("", "", ""))
    provider = route.provider
    advice = advice.format(
        title=route.title,
        set_key=config_command(route.setting("api_key")),
        base_url=route.setting("base_url"),
        keys_page=provider.keys_page and f" Make one at {provider.keys_page}.",
        top_up_page=provider.top_up_page and f" at {provider.top_up_page}",
    )
    transient = (status in (408, 429) or status >= 500) and cause not in _LASTING
    error = UpstreamError(f"{message} -- {advice}" if advice else message, status=status, transient=transient)
    error.is_refusal, error.cause = True, cause
    error.fields = {name: details[name] for name in ("type", "code", "param") if isinstance(details.get(name), str)}
    return error


def _plain_text(page: str) -> str:
    """A gateway in front of a provider answers in HTML."""
    text = re.sub(r"<(style|script)\b.*?</\1>|<[^<>]*>", " ", page[:20_000], flags=re.DOTALL | re.IGNORECASE)
    return " ".join(text.split())[:300]


def _seconds_until(retry_after: str) -> float:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(ValueError, TypeError, OverflowError):
        return (parsedate_to_datetime(retry_after) - datetime.now(timezone.utc)).total_seconds()
    return 0
