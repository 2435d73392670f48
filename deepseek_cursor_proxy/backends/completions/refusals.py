"""A provider's refusals in its own words, each with its cause and a way to go on.

The cause comes from the provider's code, where its row has that code, and otherwise from the status and the words.
"""

import re
from contextlib import suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from math import ceil
from typing import NamedTuple

from ...errors import UpstreamError, config_command
from ...models.routes import Route
from ...system.jsontext import JsonObject, as_text, member, parse_object


class _Cause(NamedTuple):
    status: int  # For an error under a 200, and for a lasting one that poses as a server error.
    may_pass: bool
    advice: str


# A client sends the whole chat with every message, so a refusal of something in it would otherwise return for ever.
_GO_BACK = "It is sent again with every message, so go back and edit a message from before it, or start a new chat."
_TOP_UP = "Top up the {title} account{top_up_page}."
_FULL_CONTEXT_CODE = "context_length_exceeded"  # OpenAI's. Clients that summarise by themselves look for it.
_CAUSES = {
    "context": _Cause(
        400,
        False,
        f"The context is full ({_FULL_CONTEXT_CODE}). Run /summarize or start a new chat. Restored reasoning counts"
        " towards the limit too.",
    ),
    "model": _Cause(
        400,
        False,
        "Correct the model's name in your client (Cursor: Settings > Models), or in the `model` setting. If the name is"
        " right, your account there cannot use this model.",
    ),
    "key": _Cause(
        401,
        False,
        "Check the {title} API key. If the proxy holds it, replace it with {set_key}.{keys_page}{other_addresses}",
    ),
    "money": _Cause(402, False, _TOP_UP + "{other_addresses}"),
    "quota": _Cause(
        429,
        False,
        "Your {title} plan is used up, expired or on hold, and no retry helps. Wait until it renews, or upgrade it.",
    ),
    "address": _Cause(404, False, "Check the proxy's {base_url} setting."),
    "filter": _Cause(
        400,
        False,
        "{title}'s content filter refused something in this chat, often a file that a tool read. " + _GO_BACK,
    ),
    "request": _Cause(400, False, "{title} cannot take something in this chat. " + _GO_BACK),
    "rate": _Cause(
        429, True, "{title} limits how much you may ask at once. Wait a minute, or run fewer agents at the same time."
    ),
    "down": _Cause(502, True, "The fault is at {title}. Send the message again in a few minutes."),
}
_COMMON_CODES = {_FULL_CONTEXT_CODE: "context", "content_filter": "filter"}  # OpenAI's.
# An error under a 200 may name no status. Its `code` does not tell, because DeepSeek's is the same for most errors.
_STATUS_OF_TYPE = {"invalid_request_error": 400, "authentication_error": 401}

# Each row has a pattern for "STATUS message" and a cause, and may have advice of its own. The first that fits is used.
_WORDINGS = (
    (
        r"maximum (context|prompt) length|maximum allowed input length|prompt (is )?too long|prompt exceeds max length"
        r"|exceeds the (available )?context (window|size)|context.(window|length|size).(has been )?exceed"
        r"|input token count.*exceeds|longer than the model.s context length|exceeded model token limit"
        r"|range of input length should be|`inputs` tokens \+ `max_new_tokens`|input token length too long"
        r"|max_tokens exceeds the model specification|exceed max message tokens",
        "context",
        "",
    ),
    (
        r"supported api model names|model.{0,80} not (exist|found|support\w*$)|not found the model"
        r"|(unknown|invalid|not a valid) model|^410",
        "model",
        "",
    ),
    (r"content exists risk|data_inspection_failed|inappropriate content|considered high risk", "filter", ""),
    (
        r"^413|decoded body exceeds|total message size \d+ exceeds",
        "request",
        "The chat is too large, most likely because of earlier images. " + _GO_BACK,
    ),
    (
        r"^400.*(moonshot flavored json schema|function_declarations\[|invalid schema for function)",
        "request",
        "{title} cannot use a tool's schema, most likely an MCP server's. Switch that tool off in your client.",
    ),
    (r"^4(00|04|22).*\b(image|file_id)", "request", "{title} cannot use an image in this chat. " + _GO_BACK),
    (r"^400.*does not support thinking", "request", "Add :nothink to the model's name, or choose a model that thinks."),
    (
        r"^404.*no (allowed )?(endpoints|providers)",
        "model",
        "No host behind {title} serves this model with these tools, parameters and privacy settings. Choose another"
        " model, or allow more hosts in your account there.",
    ),
    (
        r"^403.*only available for coding agents",
        "key",
        "Kimi's coding plan admits only the clients on its list, and the proxy does not pose as one of them. Use a key"
        " of Kimi's paid API, at https://api.moonshot.ai/v1.",
    ),
    (r"^401", "key", ""),
    (r"^402|insufficient.(balance|quota|credit)|余额不足|account is in good standing", "money", ""),
    (r"^429.*(insufficient|top up)", "rate", _TOP_UP),  # A low balance lowers a limit.
    (
        r"^4(03|29).*((hourly|session|daily|weekly|monthly|\d.hour) (usage )?(limit|quota)|usage limit"
        r"|(hour|week|month) allocated quota|TPD rate limit)",
        "quota",
        "",
    ),
    (r"^404", "address", ""),
    (r"^5|^429.*overloaded|unable to start processing your request", "down", ""),
    (r"^429", "rate", ""),
)

# How providers name a limit or a size. A pattern without a group means none at all.
_LIMITS = {
    "max_tokens": (
        r"supports at most (\d+) completion tokens",  # OpenAI, OpenCode, MiMo
        r"range of max_tokens (?:is|should be) \[\d+, ?(\d+)\]",  # DeepSeek, DashScope
        r"max_tokens.{0,40} must be between \d+ and (\d+)",  # Novita
        r"max_(?:completion_|new_)?tokens.{0,120}(?:<=|less than or equal to) ?`?(\d+)",  # Volcengine, Groq
        r"max[_ ]tokens(?:: \d+)? > (\d+)",  # Anthropic, MiniMax
        r"cannot be greater than max_model_len=(?:\w+=)?(\d+)",  # vLLM
        r"max_tokens.{0,40}限制数值范围\[\d+, ?(\d+)\]",  # Z.ai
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
    "window": (
        r"(?:context|maximum prompt|maximum allowed input) (?:length|size) (?:is |of |\()(\d+)\b",
        r"must be <= (\d+)\. Given",  # Together
        r"token limit: (\d+)",  # Kimi
        r"input length should be \[1, ?(\d+)\]",  # DashScope
        r"tokens > (\d+) maximum",  # Anthropic
        r"tokens allowed \((\d+)\)",  # Google
    ),
    "prompt": (  # Without `max_tokens`. A newer vLLM says "at least", which only repeats the other figures.
        r"(\d+) (?:in the messages|tokens from the input|`inputs` tokens)",  # DeepSeek, SGLang, Together
        r"(?:has|contains) (\d+) (?:input )?tokens",  # vLLM, xAI
        r"(?:request|input|token count) \((\d+)",  # llama.cpp, Together, Google
        r"(?:requested:|too long:|^input length) (\d+)",  # Kimi, Anthropic, Poolside
    ),
}
# Finish reasons that mean failure, each with its cause.
BROKEN_FINISHES = {
    **dict.fromkeys(("insufficient_system_resource", "aborted", "abort", "error", "network_error"), "down"),
    "sensitive": "filter",
    "model_context_window_exceeded": "context",
}
_INVALID_PARAMETERS = 2013  # MiniMax's code for any bad request. Only its words say more.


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
        status, kind = (as_text(member(event, "error").get(name)) for name in ("code", "type"))
        is_named = re.fullmatch("[45][0-9][0-9]", status)
        return _failure(int(status) if is_named else _STATUS_OF_TYPE.get(kind, 502), event, "", route)
    if code := member(event, "base_resp").get("status_code"):
        cause = route.provider.codes.get(as_text(code), "request" if code == _INVALID_PARAMETERS else "down")
        return _failure(_CAUSES[cause].status, {"base_resp": event["base_resp"]}, "", route)
    return None


def broken_finish(finish: str, usage: JsonObject | None, route: Route) -> UpstreamError:
    cause = BROKEN_FINISHES[finish]
    status, advice = (503, "Send the message again.") if cause == "down" else (400, "")
    return _explained(f"{route.title} broke off its answer ({finish}).", status, cause, advice, route, usage)


def check_room(usage: JsonObject | None, max_tokens: int | None, route: Route) -> None:
    """For a reply that ends with `length` before any output. That is how MiMo and Ollama report a full context.

    But a small `max_tokens` ends so too, and so does a model that has used it up on thinking which it does not show.
    """
    if (usage or {}).get("completion_tokens", 0) in (0, 1) and (max_tokens is None or max_tokens >= 1024):
        raise _explained(f"{route.title} had no room left for an answer.", 400, "context", "", route, usage)


def named_limit(kind: str, message: str) -> int | None:
    """The figure that a refusal gives for one of the kinds in _LIMITS, if it gives one."""
    message = re.sub(r"(?<=\d)(?<!\[\d),(?=\d{3}\b)", "", message)  # 128,000 is one figure, but [1,512] is two.
    for pattern in _LIMITS[kind]:
        if found := re.search(pattern, message, re.IGNORECASE):
            return int(found[1][:12]) if found.groups() else 0
    return None


def context_sizes(message: str) -> tuple[int, int]:
    """The tokens that the context holds, and those of the prompt, or zeros if the refusal does not say both."""
    window, prompt = named_limit("window", message), named_limit("prompt", message)
    openrouters = r"requested about (\d{1,12}) tokens \((?:.*?(\d{1,12}) in the output)?"
    if found := re.search(openrouters, message):
        prompt = int(found[1]) - int(found[2] or 0)
    return (window, prompt) if window and prompt else (0, 0)


def _failure(status: int, body: JsonObject, plain_text: str, route: Route) -> UpstreamError:
    minimaxs = member(body, "base_resp")
    details = member(body, "error") or {"message": body.get("error") or body.get("detail"), **body}
    message = as_text(details.get("message") or minimaxs.get("status_msg"))[:2000]
    message = message or f"{route.title} answered HTTP {status}: {plain_text or 'no details'}"
    # OpenRouter keeps the real cause in `metadata`, and some others write it as a sentence into `param`.
    metadata, param = member(details, "metadata"), as_text(details.get("param"))
    if inner := as_text(metadata.get("raw")) or (param if " " in param else ""):
        message += f": {inner[:2000]}"

    codes = [details.get("code"), details.get("type"), metadata.get("reason"), minimaxs.get("status_code")]
    codes += re.findall(r"\((\d{4})\)$", message)  # With any status but 200, MiniMax ends its words with the code.
    known = {**_COMMON_CODES, **route.provider.codes}
    cause, advice = next((known[code] for code in map(as_text, codes) if code in known), ""), ""
    if not cause:
        fitting = (row[1:] for row in _WORDINGS if re.search(row[0], f"{status} {message}", re.IGNORECASE))
        cause, advice = next(fitting, ("", ""))

    error = _explained(message, status, cause, advice, route)
    own = {name: details[name] for name in ("type", "code", "param") if isinstance(details.get(name), str)}
    error.fields = own | error.fields
    return error


def _explained(
    words: str, status: int, cause: str, advice: str, route: Route, usage: JsonObject | None = None
) -> UpstreamError:
    usual_status, may_pass, usual_advice = _CAUSES.get(cause, _Cause(status, status == 408, ""))
    provider = route.provider
    advice = (advice or usual_advice).format(
        title=route.title,
        set_key=config_command(route.setting("api_key")),
        base_url=route.setting("base_url"),
        keys_page=provider.keys_page and f" Make one at {provider.keys_page}.",
        top_up_page=provider.top_up_page and f" at {provider.top_up_page}",
        other_addresses=_other_addresses(route),
    )
    if cause == "rate" or (status >= 500 and not may_pass):  # A client decides by the status whether to try again.
        status = usual_status
    error = UpstreamError(f"{words} -- {advice}" if advice else words, status=status, transient=may_pass, usage=usage)
    error.is_refusal, error.cause = True, cause
    error.fields = {"code": _FULL_CONTEXT_CODE} if cause == "context" else {}
    return error


def _other_addresses(route: Route) -> str:
    """At the address of another region or plan, a good key looks wrong, or its account empty."""
    if not route.provider.addresses:
        return ""
    addresses = {"the usual one": route.provider.url, **route.provider.addresses}
    others = ", ".join(f"{url} ({whose})" for whose, url in addresses.items() if url != route.url)
    return f" A key works at only one of its addresses, so check `{route.setting('base_url')}` too: {others}."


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
