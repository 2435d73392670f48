"""The pipeline's first stages without HTTP, for tests that send nothing."""

import json

from deepseek_cursor_proxy.backends.completions.backend import ChatBackend
from deepseek_cursor_proxy.backends.completions.body import body_of
from deepseek_cursor_proxy.clients.request import parse_request
from deepseek_cursor_proxy.models.routes import Caller, routes_of
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.system.limits import Limits

from .client import KEY, user

CALLER = Caller(KEY, KEY)
ROUTE = routes_of(Settings())[""]


def planned(body, settings=None, caller=CALLER):
    settings = settings or Settings()
    body = json.dumps({"messages": [user()], **body}).encode() if isinstance(body, dict) else body
    return ChatBackend(settings, Limits()).choose(parse_request(body, settings, caller))


def built(body, settings=None):
    """What the provider would get for a chat without images."""
    return body_of(planned(body, settings))
