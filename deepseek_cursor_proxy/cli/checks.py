"""What `doctor` asks each provider. A check returns what it found, or raises with what to do."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Protocol

from ..backends.completions import enquiries
from ..errors import CheckFailed, UpstreamError
from ..models import names
from ..models.routes import Route
from ..settings import values
from ..settings.routes import offer_of
from ..settings.schema import Settings


class Doctor(Protocol):
    def check(self, name: str, check: Callable[[], str]) -> bool: ...

    def api_key(self, title: str) -> str: ...

    def access(self) -> str: ...

    def tool_loop(self, model: str) -> str: ...


def examine(settings: Settings, doctor: Doctor) -> None:
    if settings.backend == "cursor":
        return _examine_bridge(settings, doctor)
    offer = offer_of(settings)
    chosen, model = names.named(names.default_name(offer), offer)
    for route in offer.routes.values():
        _examine_route(route, model.name if route is chosen else "", settings, doctor)


def _examine_bridge(settings: Settings, doctor: Doctor) -> None:
    from ..backends.bridge.backend import CursorBackend
    from ..backends.bridge.process import Bridge, find_launcher

    def bridge() -> str:
        Bridge(find_launcher()).close()
        return "it starts, and obeys the empty list of tools"

    def key() -> str:
        backends.append(stack.enter_context(closing(CursorBackend(settings))))
        return f"Cursor accepts it, and lists {sum(':' not in model.id for model in backends[0].models())} models"

    backends: list[CursorBackend] = []
    with ExitStack() as stack:
        if doctor.check("Bridge", bridge) and doctor.check("API key", key):
            doctor.check("Model", lambda: f"{backends[0].check_default_model()} is offered")


def _examine_route(route: Route, model: str, settings: Settings, doctor: Doctor) -> None:
    """Only the route of the `model` setting gets a tool loop, because that costs money."""
    api_key = route.held_key

    def key() -> str:
        nonlocal api_key
        api_key = api_key if route.name else doctor.api_key(route.title)
        return check_key(route, api_key) if api_key else "it needs none"

    if not doctor.check(route.name or route.title, partial(_reach, route)) or not doctor.check("API key", key):
        return
    has_access = bool(route.name) or doctor.check("Access", doctor.access)
    has_balance = (bool(route.name) and not route.provider.reports_balance) or doctor.check(
        "Balance", lambda: check_balance(route, api_key)
    )
    if model and doctor.check("Model", lambda: _model(route, api_key, model)) and has_access and has_balance:
        doctor.check("Tool loop", lambda: doctor.tool_loop(settings.model))


def _reach(route: Route) -> str:
    try:
        enquiries.served_models(route, "")
    except UpstreamError as error:
        if error.status not in (401, 403):  # We have sent no key.
            raise
    return f"{route.url} answers"


def check_key(route: Route, api_key: str) -> str:
    try:
        values.word(api_key)
    except ValueError as error:
        raise CheckFailed(f"The key {error}.") from None
    enquiries.served_models(route, api_key)
    # Several providers list their models for anyone, so there only a chat proves the key.
    return f"{route.title} accepts it" if route.provider.checks_keys else f"{route.title} does not refuse it"


def check_balance(route: Route, api_key: str) -> str:
    balance = enquiries.balance(route, api_key) if route.provider.reports_balance else None
    if balance and not balance.is_usable:
        raise CheckFailed(f"The balance is too low ({balance}). Top up at {route.provider.top_up_page or route.title}.")
    return str(balance or "this provider does not report one")


def _model(route: Route, api_key: str, name: str) -> str:
    offered = enquiries.served_models(route, api_key)
    spellings = (name, names.current_name(name, route), f"{name}:latest", name.partition(":")[0])
    if not offered or (name.startswith("ep-") and name not in offered):  # An endpoint id is in no list.
        return f"{route.title} does not list {name}, so only a chat can show that it works"
    if not (found := next((spelling for spelling in spellings if spelling in offered), None)):
        deepseeks_first = sorted(offered, key=lambda id: "deepseek" not in id.lower())
        raise CheckFailed(f"There is no model named {name}. Use one of: {', '.join(deepseeks_first[:20])}.")
    return f"{found} is offered"
