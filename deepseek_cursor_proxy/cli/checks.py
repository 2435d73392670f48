"""The questions that `doctor` and `setup` put to a provider and to the public URL.

Each returns what it found, or raises with what to do.
"""

import ipaddress
from urllib.parse import urlsplit

from ..backends.completions import enquiries
from ..errors import CheckFailed, CheckSkipped, UpstreamError, command
from ..models import names
from ..models.routes import Route
from ..server.tunnels import ngrok
from ..settings import values


def reach(route: Route) -> str:
    try:
        enquiries.served_models(route._replace(extra_headers={}) if route.key_problem() else route, "")
    except UpstreamError as error:
        if error.status not in (401, 403):  # We have sent no key.
            raise
    return f"{route.url} answers"


def key(route: Route, api_key: str) -> str:
    """Nothing is sent if this key, or one in the route's headers, is for another host."""
    if problem := route.key_problem(api_key):
        raise CheckFailed(problem)
    if not api_key:
        return "it needs none"
    try:
        values.word(api_key)
    except ValueError as error:
        raise CheckFailed(f"The key {error}.") from None
    enquiries.served_models(route, api_key)
    # Several providers list their models for anyone, so there only a chat proves the key.
    return f"{route.title} accepts it" if route.provider.checks_keys else f"{route.title} does not refuse it"


def balance(route: Route, api_key: str) -> str:
    found = enquiries.balance(route, api_key)
    if found and not found.is_usable:
        raise CheckFailed(f"The balance is too low ({found}). Top up at {route.provider.top_up_page or route.title}.")
    return str(found or "this provider does not report one")


def model(route: Route, api_key: str, name: str) -> str:
    offered = enquiries.served_models(route, api_key)
    spellings = (name, names.current_name(name, route), f"{name}:latest", name.partition(":")[0])
    if not offered or (name.startswith("ep-") and name not in offered):  # An endpoint id is in no list.
        return f"{route.title} does not list {name}, so only a chat can show that it works"
    if not (found := next((spelling for spelling in spellings if spelling in offered), None)):
        deepseeks_first = sorted(offered, key=lambda id: "deepseek" not in id.lower())
        raise CheckFailed(f"{route.title} has no model named {name}. Use one of: {', '.join(deepseeks_first[:20])}.")
    return f"{route.label(found)} is offered"


def public_url(typed: str, run_id: str, is_for_cursor: bool) -> str:
    """A real request goes out to this URL, and must come back to the proxy with this run id."""
    try:
        url = urlsplit(values.url(typed.strip()))
    except ValueError as error:
        raise CheckFailed(f"The Base URL {error}.") from None
    origin, host = f"{url.scheme}://{url.netloc}", url.hostname or ""
    if url.path.strip("/") not in ("", "v1"):
        raise CheckFailed(f"The Base URL has the wrong path. Use {origin}/v1")
    if is_for_cursor and _is_private(host):
        raise CheckFailed(f"Cursor's servers refuse a private address. Use the one that {command('status')} shows.")
    answer, number = ngrok.ask_health(origin)
    if number:
        explained = ngrok.explain(f"ERR_NGROK_{number}")
        unknown = f"ngrok answers with ERR_NGROK_{number}; see https://ngrok.com/docs/errors."
        raise CheckFailed(explained[0] if explained else unknown)
    health = answer.json
    if not run_id or health.get("run_id") != run_id:
        what = "another proxy" if health.get("run_id") else f"something else (HTTP {answer.response.status})"
        raise CheckFailed(f"{origin} leads to {what}. Use the Base URL that {command('start')} shows.")
    if host.endswith(".ts.net") and not health.get("through_funnel"):
        raise CheckSkipped(
            f"{origin}/v1 works inside your tailnet, but that does not prove the public path. To try that, open"
            f" {origin}/healthz on a device without Tailscale, such as a phone"
        )
    return f"{origin}/v1 reaches this proxy"


def _is_private(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return host == "localhost"
