"""Finds the model for an errand that Cursor sends under one of its own names, such as a summary as `gpt-4o-mini`.

An errand may hold a whole chat. So it goes where that chat went, and nowhere if that is in doubt.
"""

import threading
import time

from ...chat import ChatRequest
from ...errors import ProxyError
from ...models.plan import Plan
from ...reasoning.stored import Notebook

RECENT_SECONDS = 300
_MAX_REMEMBERED = 200
_NAME = "latest chat"  # In the notebook, which knows it after a restart too.


class LatestChats:
    """The models of each owner's latest chats in Cursor."""

    def __init__(self) -> None:
        self._chats: dict[tuple[bytes, str], tuple[str, float]] = {}  # By owner and label: the route's name, and when.
        self._lock = threading.Lock()

    def record(self, plan: Plan, notebook: Notebook, has_other_providers: bool) -> None:
        with self._lock:
            latest = next((label for owner, label in reversed(self._chats) if owner == notebook.scope), "")
            self._chats.pop((notebook.scope, plan.label), None)
            self._chats[notebook.scope, plan.label] = (plan.route.name, time.time())
            if len(self._chats) > _MAX_REMEMBERED:
                del self._chats[next(iter(self._chats))]
        if latest != plan.label and has_other_providers and plan.request.caller.may_spend:
            notebook.write(_NAME, plan.label, replaces=True)

    def model_for(self, request: ChatRequest, notebook: Notebook) -> str:
        """The name of the owner's latest model, or "" if there is none."""
        with self._lock:
            own = {label: chat for (owner, label), chat in self._chats.items() if owner == notebook.scope}
        if request.model.name in own:  # The user's gateway serves this very name.
            return request.model.name
        recent_routes = {route for route, at in own.values() if time.time() - at < RECENT_SECONDS}
        if len(recent_routes) > 1 and request.kind != "key_check":
            message = (
                f"Cursor has sent an errand as {request.model.name}. Chats on several providers have run in the last"
                " minutes, so the proxy cannot tell whose text it holds, and has sent nothing. Try again in five"
                " minutes, or name its model in model_aliases."
            )
            raise ProxyError(400, "model_not_found", message)
        return next(reversed(own), "") or notebook.read([_NAME]).get(_NAME, "")
