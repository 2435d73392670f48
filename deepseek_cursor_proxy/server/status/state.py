"""The status page: three static files, and the JSON that they show."""

import pkgutil
from collections.abc import Iterator
from contextlib import suppress

from ... import __version__
from ...errors import SetupError, command, config_command
from ...settings.schema import Settings
from ...store import StoreUnavailable
from ...system.jsontext import JsonObject
from ...usage.budget import WARNING_SHARE
from ...usage.caches import CAUSES, KINDS
from ...usage.ledger import MAX_ROWS, Ledger
from ..access import hidden_token
from ..listener import Server
from ..service import Service
from . import notices

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
FILES = {
    "status": ("status.html", "text/html"),
    "status.css": ("status.css", "text/css"),
    "status.js": ("status.js", "text/javascript"),
}
_NO_TUNNEL: JsonObject = {"kind": "none", "state": "off", "url": "", "problem": "", "link": "", "is_used_up": False}
_CHART_DAYS = 14
_LISTED_CHATS = 8


def file(name: str) -> tuple[bytes, str]:
    """A body and its content type."""
    file_name, content_type = FILES[name]
    return pkgutil.get_data(__package__, f"page/{file_name}") or b"", f"{content_type}; charset=utf-8"


def state(server: Server, service: Service, local_url: str, has_all_chats: bool) -> JsonObject:
    settings, accountant, gate = service.settings, service.accountant, service.gate
    activity = accountant.activity
    tunnel = _NO_TUNNEL | activity.tunnel_state()
    if tunnel["state"] == "off" and settings.tunnel != "none":  # The server listens before the tunnel is started.
        tunnel |= {"kind": settings.tunnel, "state": "starting"}
    url = local_url if tunnel["state"] == "off" else tunnel["url"]  # Cursor cannot use the local one.
    service.look_around()
    with suppress(SetupError):
        gate.token()  # After --reset-access this makes the new one, which `status` then reads from its file.
    description = service.describe()
    totals = _totals(accountant.ledger, settings, MAX_ROWS if has_all_chats else _LISTED_CHATS)
    found = {
        "version": __version__,
        **{name: getattr(description, name) for name in ("provider", "models", "model_hint", "is_for_cursor")},
        "backend": settings.backend,
        "is_stopping": server.is_stopping,
        "settings_problem": activity.settings_problem,
        "health": service.health(),
        "tunnel": tunnel,
        "allowance_used": notices.allowance_used(tunnel, totals["tunnel_month"]),
        "base_url": url and f"{url}/v1",
        "local_url": f"{local_url}/v1",
        "page_link": gate.page_link(server.address),
        "api_key": gate.key_to_enter(description.provider, is_shown=False),
        "hidden_token": hidden_token(),
        "uses_token": gate.uses_token,
        "cursor_arrived_at": activity.arrival.at,
        "last_from_cursor": activity.last_from_cursor,
        "today": accountant.ledger.today(),
        "chart_days": _CHART_DAYS,
        "prices_as_of": accountant.prices.as_of,
        "budget": {"limit_usd": settings.daily_budget_usd, "warning_share": WARNING_SHARE},
        "balances": list(_balances(service)),
        "fallbacks": list(_fallbacks(service)),
        "has_titles": settings.chat_titles,
        "causes": {name: cause._asdict() for name, cause in CAUSES.items()},
        "kinds": KINDS,
        "commands": {
            "setup": command("setup"),
            "start": command("start"),
            "titles": config_command("chat_titles", "true"),
        },
        "running": accountant.running(),
        "recent": list(activity.recent.copy()),
        **totals,
    }
    return found | notices.verdict(found, service)


def _balances(service: Service) -> Iterator[JsonObject]:
    for connection in service.connections.values():
        if balance := connection.balance:
            yield {
                "provider": connection.route.title,
                "amount": str(balance),
                "is_usable": balance.is_usable,
                "read_at": balance.read_at,
                "top_up_page": connection.route.provider.top_up_page,
            }


def _fallbacks(service: Service) -> Iterator[JsonObject]:
    """Each provider whose chats another model has answered lately, unless that one has failed since."""
    failing = {failure.label for failure in service.accountant.activity.failures.copy().values()}
    for connection in service.connections.values():
        latest = max(connection.diversions.copy().values(), key=lambda diversion: diversion.used_at, default=None)
        is_recent = latest and service.accountant.ledger.clock() - latest.used_at < notices.HOUR
        if latest and is_recent and connection.route.fallback_model and latest.model not in failing:
            yield {"provider": connection.route.title, "model": latest.model, "since": latest.since}


def _totals(ledger: Ledger, settings: Settings, listed_chats: int) -> JsonObject:
    """What comes from the store. The rest of the page is true without it."""
    try:
        return {
            "usage": ledger.by_day(_CHART_DAYS)["days"],
            "spent_today_usd": ledger.spent_today(),
            "periods": {
                period: {
                    "chats": ledger.by_chat(days, listed_chats, settings.chat_titles),
                    "chat_count": ledger.count_chats(days),
                    "cache_losses": ledger.by_cause(days),
                }
                for period, days in (("today", 1), ("all", _CHART_DAYS))
            },
            "tunnel_month": ledger.traffic(settings.tunnel),
            "unwritten": ledger.count_unwritten(),
            "store_problem": "",
        }
    except StoreUnavailable as error:
        return {"tunnel_month": None, "store_problem": str(error)}
