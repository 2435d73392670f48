"""Finds the model for an errand that Cursor sends under one of its own names, such as a summary as `gpt-4o-mini`.

An errand may hold a whole chat. So it goes where that chat went, and nowhere if that is in doubt.
"""

import math
import threading
import time

from ...chat import ChatRequest
from ...errors import ProxyError
from ...models.names import Offer, alias_command, shown_to
from ...models.plan import Plan
from ...reasoning.stored import Notebook

RECENT_SECONDS = 300
OWN_SERVER_SECONDS = 24 * 3600  # A chat there is private, and its user may come back to it after a long rest.
_OWN_SERVER_STEP = 3600  # The time of its latest chat is written down only this often.
_MAX_REMEMBERED = 200
_IN_DOUBT = "several providers"  # No label has a space.
_NAME = "latest chat"  # In the notebook, which knows it after a restart too.


class LatestChats:
    """The models of each owner's latest chats in Cursor."""

    def __init__(self) -> None:
        self._chats: dict[tuple[bytes, str], tuple[str, float]] = {}  # By owner and label: the route's name, and when.
        self._at_own_servers: dict[tuple[bytes, str], float] = {}  # By owner and the route's name: when.
        self._lock = threading.Lock()

    def record(self, plan: Plan, notebook: Notebook, has_other_providers: bool) -> None:
        with self._lock:
            before = self._latest(notebook.scope)
            self._chats.pop((notebook.scope, plan.label), None)
            self._chats[notebook.scope, plan.label] = (plan.route.name, time.time())
            if len(self._chats) > _MAX_REMEMBERED:
                del self._chats[next(iter(self._chats))]
            latest = self._latest(notebook.scope)
        if not plan.request.caller.may_spend:  # They can use only one provider.
            return
        if latest != before and has_other_providers:
            notebook.write(_NAME, latest, replaces=True)
        server, now = (notebook.scope, plan.route.name), time.time()
        if plan.route.is_own_server and now - self._at_own_servers.get(server, 0) > _OWN_SERVER_STEP:
            self._at_own_servers[server] = now
            if has_other_providers:
                notebook.write(f"{_NAME} at {plan.route.name}", str(now), replaces=True)

    def renew(self, owner: bytes, label: str, is_running: bool = False) -> None:
        """A chat is recent while its answer runs, however long that takes, and while its sub-agents work."""
        with self._lock:
            if chat := self._chats.get((owner, label)):
                self._chats[owner, label] = (chat[0], math.inf if is_running else time.time())

    def model_for(self, request: ChatRequest, notebook: Notebook, offer: Offer) -> str:
        """The name of the owner's latest model, or "" if there is none."""
        with self._lock:
            if (notebook.scope, request.model.name) in self._chats:  # The user's gateway serves this very name.
                return request.model.name
            latest = self._latest(notebook.scope)
        latest = latest or notebook.read([_NAME]).get(_NAME, "")
        is_in_doubt = latest == _IN_DOUBT or self._may_leave_own_server(latest, notebook, offer)
        if is_in_doubt and request.kind != "key_check":
            message = (
                f"Cursor has sent an errand as {request.model.name}. Chats on several providers have run lately, so"
                " the proxy cannot tell whose text it holds, and has sent nothing. To name the model that may read"
                f" any of them, run {alias_command(request.model.name, shown_to(request.caller, offer))}."
            )
            raise ProxyError(400, "model_not_found", message)
        return "" if is_in_doubt else latest

    def _may_leave_own_server(self, latest: str, notebook: Notebook, offer: Offer) -> bool:
        """Whether an own server has had a chat in the last day, and the latest model is somewhere else."""
        prefix, slash, _ = latest.partition("/")
        destination = prefix if slash and prefix in offer.routes else ""
        for name, route in offer.routes.items():
            if route.is_own_server and name != destination:
                stored = notebook.read([f"{_NAME} at {name}"]).values()
                used_at = max([self._at_own_servers.get((notebook.scope, name), 0), *map(float, stored)])
                if time.time() - used_at < OWN_SERVER_SECONDS + _OWN_SERVER_STEP:
                    return True
        return False

    def _latest(self, owner: bytes) -> str:
        own = {label: chat for (scope, label), chat in self._chats.items() if scope == owner}
        recent = [label for label, (_, at) in own.items() if time.time() - at < RECENT_SECONDS]
        if len({own[label][0] for label in recent}) > 1:
            return _IN_DOUBT
        return next(reversed(recent or list(own)), "")
