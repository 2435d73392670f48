"""Questions to a proxy from the outside, as Cursor would ask them. Each returns what it found, or raises."""

import ipaddress
from urllib.parse import urlsplit

from ..errors import CheckFailed
from ..server.tunnels import ngrok
from ..settings import values
from ..system.connections import fetch
from ..system.jsontext import JsonObject, member, members, parse_object

_TOOL = {
    "type": "function",
    "function": {
        "name": "get_code",
        "description": "Returns the code.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def _is_private(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return host == "localhost"


def public_url(typed: str, run_id: str, is_for_cursor: bool) -> str:
    try:
        url = urlsplit(values.url(typed.strip()))
    except ValueError as error:
        raise CheckFailed(f"The Base URL {error}.") from None
    origin = f"{url.scheme}://{url.netloc}"
    if url.path.strip("/") not in ("", "v1"):
        raise CheckFailed(f"The Base URL has the wrong path. Use {origin}/v1")
    if is_for_cursor and _is_private(url.hostname or ""):
        raise CheckFailed(
            "Cursor's servers refuse a private address. Use the tunnel's Base URL, which the proxy prints."
        )
    response, body = fetch(f"{origin}/healthz", {"ngrok-skip-browser-warning": "1"}, timeout=20)
    if code := response.getheader("ngrok-error-code"):
        code = code if code.startswith("ERR_") else f"ERR_NGROK_{code}"
        raise CheckFailed(
            (ngrok.explain(code) or (f"ngrok answers with {code}; see https://ngrok.com/docs/errors.",))[0]
        )
    answered = parse_object(body.decode(errors="replace")).get("run_id")
    if not run_id or answered != run_id:
        what = "another proxy" if answered else f"something else (HTTP {response.status})"
        raise CheckFailed(f"{origin} leads to {what}. Start this proxy, and use the Base URL that it prints.")
    return f"{origin}/v1 reaches this proxy"


def tool_loop(proxy_url: str, key: str, model: str) -> str:
    """Two tiny requests. The second drops the reasoning of the first, as Cursor does."""
    messages: list[JsonObject] = [{"role": "user", "content": "Call get_code, then tell me the code."}]
    request = {
        "model": model,
        "messages": messages,
        "tools": [_TOOL],
        "reasoning_effort": "low",
        "max_tokens": 4000,
    }
    turn = member(members(_chat(proxy_url, key, request), "choices")[0], "message")
    calls = members(turn, "tool_calls")
    if not calls:
        raise CheckFailed("The model answered without calling the tool, so nothing was tested. Run doctor again.")
    messages.append({"role": "assistant", "content": turn.get("content"), "tool_calls": calls})
    messages += ({"role": "tool", "tool_call_id": call.get("id"), "content": "4172"} for call in calls)
    _chat(proxy_url, key, request)
    return "the model accepted a tool result after the client had dropped the reasoning"


def _chat(proxy_url: str, key: str, request: JsonObject) -> JsonObject:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    response, body = fetch(f"{proxy_url}/v1/chat/completions", headers, request, timeout=120)
    answer = parse_object(body.decode(errors="replace"))
    if response.status != 200:  # The proxy has already added what to do.
        raise CheckFailed(member(answer, "error").get("message") or f"The proxy answered HTTP {response.status}.")
    return answer
