"""Addresses as people type them."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_GET_ROUTES = {"models": "models", "healthz": "alive", "health": "health"}
STATUS_FILES = ("status", "status.json", "status.css", "status.js")


class Route(NamedTuple):
    name: str
    method: str
    argument: str = ""  # The model in an Azure-style address, or a file of the status page.


def path_of(target: str) -> str:
    """The request's path. The query goes first, since some clients put their key there."""
    return re.sub(r"^https?://[^/]*", "", target.partition("?")[0])


def find(path: str) -> Route | None:
    steps = [step for step in path.split("/") if step]
    match steps[1:] if steps[:1] == ["v1"] else steps:
        case ["chat", "completions"]:
            return Route("chat", "POST")
        case ["openai", "deployments", model, "chat", "completions"]:
            return Route("chat", "POST", unquote(model))
        case [name] if name in _GET_ROUTES:
            return Route(_GET_ROUTES[name], "GET")
        case [name] if name in STATUS_FILES:
            return Route("status", "GET", name)
    return None
