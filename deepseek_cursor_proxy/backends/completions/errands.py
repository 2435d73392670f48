"""Finds the model for an errand that Cursor sends under one of its own names, such as a summary as `gpt-4o-mini`.

An errand may hold a whole chat. So it goes where that chat went, and nowhere if that is in doubt.
"""

import math
import threading
import time

from ...chat import ChatRequest
from ...errors import ProxyError
from ...models.plan import Plan
from ...reasoning.stored import Notebook

RECENT_SECONDS = 300
_MAX_REMEMBERED = 200
_IN_DOUBT = "several providers"  # No label has a space.
_NAME = "latest chat"  # In the notebook, which knows it after a restart too.


class LatestChats:
    """The models of each owner's latest chats in Cursor."""

    def __init__(self) -> None:
        self._chats: dict[tuple[bytes, str], tuple[str, float]] = {}  # By owner and label: the route's name, and when.
        self._lock = threading.Lock()

    def record(self, plan: Plan, notebook: Notebook, has_other_providers: bool) -> None:
        with self._lock:
            before = self._latest(notebook.scope)
            self._chats.pop((notebook.scope, plan.label), None)
            self._chats[notebook.scope, plan.label] = (plan.route.name, time.time())
            if len(self._chats) > _MAX_REMEMBERED:
                del self._chats[next(iter(self._chats))]
            latest = self._latest(notebook.scope)
        if latest != before and has_other_providers and plan.request.caller.may_spend:
            notebook.write(_NAME, latest, replaces=True)

    def renew(self, owner: bytes, label: str, is_running: bool = False) -> None:
        """A chat is recent while its answer runs, however long that takes, and while its sub-agents work."""
        with self._lock:
            if chat := self._chats.get((owner, label)):
                self._chats[owner, label] = (chat[0], math.inf if is_running else time.time())

    def model_for(self, request: ChatRequest, notebook: Notebook) -> str:
        """The name of the owner's latest model, or "" if there is none."""
        with self._lock:
            if (notebook.scope, request.model.name) in self._chats:  # The user's gateway serves this very name.
                return request.model.name
            latest = self._latest(notebook.scope)
        latest = latest or notebook.read([_NAME]).get(_NAME, "")
        if latest == _IN_DOUBT and request.kind != "key_check":
            message = (
                f"Cursor has sent an errand as {request.model.name}. Chats on several providers have run lately, so"
                " the proxy cannot tell whose text it holds, and has sent nothing. Keep to one provider for five"
                " minutes, or name a model for it in model_aliases."
            )
            raise ProxyError(400, "model_not_found", message)
        return "" if latest == _IN_DOUBT else latest

    def _latest(self, owner: bytes) -> str:
        own = {label: chat for (scope, label), chat in self._chats.items() if scope == owner}
        recent = [label for label, (_, at) in own.items() if time.time() - at < RECENT_SECONDS]
        if len({own[label][0] for label in recent}) > 1:
            return _IN_DOUBT
        return next(reversed(recent or list(own)), "")
