"""The doctor's questions to the outside. Each returns what it found, or raises with what to do."""

import ipaddress
from urllib.parse import urlsplit

from ..backends.deepseek.backend import default_model
from ..backends.deepseek.providers import CURRENT_NAMES, provider_for
from ..backends.deepseek.refusals import refusal
from ..backends.deepseek.transport import listed_models, request_headers
from ..settings import values
from ..settings.schema import Settings
from ..system.connections import fetch
from ..system.jsontext import JsonObject, member, members, parse_object
from ..tunnels import ngrok

_TOOL = {
    "type": "function",
    "function": {
        "name": "get_code",
        "description": "Returns the code.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Failed(Exception):
    """A check failed. The message names the cause and what to do."""


def _ask_provider(settings: Settings, url: str, path: str, key: str, allowed: tuple[int, ...] = ()) -> bytes:
    """What the provider answers, or nothing if its status is one of those allowed."""
    provider = provider_for(settings)
    response, body = fetch(url + path, request_headers(settings, provider, key), timeout=20)
    if response.status != 200 and response.status not in allowed:
        raise refusal(response.status, body, provider)
    return body if response.status == 200 else b""


def _is_private(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return host == "localhost"


def public_url(typed: str, run_id: str, is_for_cursor: bool) -> str:
    try:
        url = urlsplit(values.url(typed.strip()))
    except ValueError as error:
        raise Failed(f"The Base URL {error}.") from None
    origin = f"{url.scheme}://{url.netloc}"
    if url.path.strip("/") not in ("", "v1"):
        raise Failed(f"The Base URL has the wrong path. Use {origin}/v1")
    if is_for_cursor and _is_private(url.hostname or ""):
        raise Failed("Cursor's servers refuse a private address. Use the tunnel's Base URL, which the proxy prints.")
    response, body = fetch(f"{origin}/healthz", {"ngrok-skip-browser-warning": "1"}, timeout=20)
    if code := response.getheader("ngrok-error-code"):
        code = code if code.startswith("ERR_") else f"ERR_NGROK_{code}"
        raise Failed((ngrok.explain(code) or (f"ngrok answers with {code}; see https://ngrok.com/docs/errors.",))[0])
    answered = parse_object(body.decode(errors="replace")).get("run_id")
    if not run_id or answered != run_id:
        what = "another proxy" if answered else f"something else (HTTP {response.status})"
        raise Failed(f"{origin} leads to {what}. Start this proxy, and use the Base URL that it prints.")
    return f"{origin}/v1 reaches this proxy"


def reach_provider(settings: Settings) -> str:
    _ask_provider(settings, settings.base_url, "/models", "", allowed=(401, 403, 404))  # We have sent no key.
    return f"{settings.base_url} answers"


def key(settings: Settings, key: str) -> str:
    try:
        values.word(key)
    except ValueError as error:
        raise Failed(f"The key {error}.") from None
    provider = provider_for(settings)
    _ask_provider(settings, settings.base_url, "/models", key, allowed=(404,))
    # Several providers list their models for anyone, so there only a chat proves the key.
    return "DeepSeek accepts it" if provider.is_deepseek else f"{provider.title} does not refuse it"


def balance(settings: Settings, key: str) -> str:
    root = settings.base_url.removesuffix("/v1").removesuffix("/beta")
    body = _ask_provider(settings, root, "/user/balance", key, (404,)) if provider_for(settings).is_deepseek else b""
    if not (account := parse_object(body.decode(errors="replace"))):
        return "this provider does not report one"
    amounts = ", ".join(
        f"{item.get('total_balance')} {item.get('currency')}" for item in members(account, "balance_infos")
    )
    if account.get("is_available") is False:
        raise Failed(f"The balance is too low ({amounts}). Top up at https://platform.deepseek.com/top_up.")
    return amounts or "not reported"


def model(settings: Settings, key: str) -> str:
    name = default_model(settings).name
    offered = listed_models(_ask_provider(settings, settings.base_url, "/models", key, allowed=(404,)))
    spellings = (name, CURRENT_NAMES.get(name, name), f"{name}:latest", name.partition(":")[0])
    if not offered or (name.startswith("ep-") and name not in offered):  # An endpoint id is in no list.
        return f"{provider_for(settings).title} does not list {name}, so only a chat can show that it works"
    deepseeks_first = sorted(offered, key=lambda id: "deepseek" not in id.lower())
    return listed(next((spelling for spelling in spellings if spelling in offered), name), deepseeks_first)


def listed(name: str, offered: list[str]) -> str:
    if name not in offered:
        raise Failed(f"There is no model named {name}. Use one of: {', '.join(offered[:20])}.")
    return f"{name} is offered"


def tool_loop(proxy_url: str, key: str, model: str) -> str:
    """Two tiny requests. The second drops the reasoning of the first, as Cursor does."""
    messages: list[JsonObject] = [{"role": "user", "content": "Call get_code, then tell me the code."}]
    request = {
        "model": model,
        "messages": messages,
        "tools": [_TOOL],
        "reasoning_effort": "low",
        "max_tokens": 2000,
    }
    turn = member(members(_chat(proxy_url, key, request), "choices")[0], "message")
    calls = members(turn, "tool_calls")
    if not calls:
        raise Failed("The model answered without calling the tool, so nothing was tested. Run doctor again.")
    messages.append({"role": "assistant", "content": turn.get("content"), "tool_calls": calls})
    messages += ({"role": "tool", "tool_call_id": call.get("id"), "content": "4172"} for call in calls)
    _chat(proxy_url, key, request)
    return "the model accepted a tool result after the client had dropped the reasoning"


def _chat(proxy_url: str, key: str, request: JsonObject) -> JsonObject:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    response, body = fetch(f"{proxy_url}/v1/chat/completions", headers, request, timeout=120)
    answer = parse_object(body.decode(errors="replace"))
    if response.status != 200:  # The proxy has already added what to do.
        raise Failed(member(answer, "error").get("message") or f"The proxy answered HTTP {response.status}.")
    return answer
