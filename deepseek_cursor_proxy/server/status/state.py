"""The status page: three static files, and the JSON that they show."""

import json
import pkgutil
from contextlib import suppress

from ... import __version__
from ...errors import SetupError
from ...store import StoreUnavailable
from ...system.jsontext import JsonObject
from ...usage.budget import WARNING_SHARE
from ...usage.caches import CAUSES
from ...usage.ledger import MAX_ROWS, Ledger
from ..connection import JSON
from ..listener import Server
from ..service import Service
from . import notices

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_FILES = {
    "status": ("status.html", "text/html"),
    "status.css": ("status.css", "text/css"),
    "status.js": ("status.js", "text/javascript"),
}
_CHART_DAYS = 14
_LISTED_CHATS = 8


def resource(name: str, server: Server, service: Service, local_url: str) -> tuple[bytes, str]:
    """A body and its content type. `chats.json` is the state with every chat in it."""
    if name in _FILES:
        file_name, content_type = _FILES[name]
        return pkgutil.get_data(__package__, f"page/{file_name}") or b"", f"{content_type}; charset=utf-8"
    state = _state(server, service, local_url, MAX_ROWS if name == "chats.json" else _LISTED_CHATS)
    return json.dumps(state | notices.verdict(state, service)).encode(), JSON


def _state(server: Server, service: Service, local_url: str, listed_chats: int) -> JsonObject:
    settings, accountant, tunnel = service.settings, service.accountant, server.tunnel_state()
    if tunnel["state"] == "off" and settings.tunnel != "none":  # The server listens before the tunnel is started.
        tunnel = tunnel | {"kind": settings.tunnel, "state": "starting"}
    url = local_url if tunnel["state"] == "off" else tunnel["url"]  # Cursor cannot use the local one.
    service.look_around()
    with suppress(SetupError):
        service.gate.token()  # After --reset-access this makes the new one, which `status` then reads from its file.
    description, activity, totals = service.describe(), accountant.activity, _totals(accountant.ledger, listed_chats)
    balances = map(notices.balance_of, service.connections.values())
    return {
        "version": __version__,
        **{name: getattr(description, name) for name in ("provider", "models", "model_hint", "is_for_cursor")},
        "backend": settings.backend,
        "reloads_config": settings.reload_config,
        "is_stopping": server.is_stopping,
        "settings_problem": server.settings_problem,
        "health": service.health(),
        "tunnel": tunnel,
        "base_url": url and f"{url}/v1",
        "local_url": f"{local_url}/v1",
        "api_key": service.gate.key_to_enter(description.provider, is_shown=False),
        "uses_token": service.gate.uses_token,
        "holds_main_key": bool(settings.held_key),
        "cursor_arrived_at": activity.arrival.at,
        "last_from_cursor": activity.last_from_cursor,
        "today": accountant.ledger.today(),
        "chart_days": _CHART_DAYS,
        "prices_as_of": accountant.prices.as_of,
        "budget": {"limit_usd": settings.daily_budget_usd, "warning_share": WARNING_SHARE},
        "balances": list(filter(None, balances)),
        "has_titles": settings.chat_titles,
        "causes": CAUSES,
        "running": accountant.running(),
        "recent": list(activity.recent.copy()),
        **totals,
    }


def _totals(ledger: Ledger, listed_chats: int) -> JsonObject:
    """What comes from the store. The rest of the page is true without it."""
    try:
        return {
            "usage": ledger.by_day(_CHART_DAYS)["days"],
            "spent_today_usd": ledger.spent_today(),
            "periods": {
                period: {
                    "chats": ledger.by_chat(days, listed_chats),
                    "chat_count": ledger.count_chats(days),
                    "cache_losses": ledger.by_cause(days),
                }
                for period, days in (("today", 1), ("all", _CHART_DAYS))
            },
            "unwritten": ledger.count_unwritten(),
            "store_problem": "",
        }
    except StoreUnavailable as error:
        return {"store_problem": str(error)}
