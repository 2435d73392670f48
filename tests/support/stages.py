"""The pipeline's first stages without HTTP, for tests that send nothing."""

import json
from types import SimpleNamespace

from deepseek_cursor_proxy.backends.completions.backend import ChatBackend
from deepseek_cursor_proxy.backends.completions.body import body_of
from deepseek_cursor_proxy.chat import Caller, ignore
from deepseek_cursor_proxy.clients.request import parse_request
from deepseek_cursor_proxy.settings.routes import routes_of
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings
from deepseek_cursor_proxy.system.limits import Limits

from .client import KEY, user

CALLER = Caller(KEY, KEY)
NOTEBOOK = SimpleNamespace(scope=b"", read=lambda names: {}, write=lambda *text, **how: None)
NOWHERE = "http://127.0.0.1:1/v1"
ROUTE = routes_of(Settings())[""]


def adding(*names, **settings):
    setups = {name: ProviderSettings("" if name != "work" else "http://gpu-box/v1", None, "sk-x") for name in names}
    return Settings(added=setups, **settings)


def planned(body, settings=None, caller=CALLER, note=ignore):
    settings = settings or Settings()
    body = json.dumps({"messages": [user()], **body}).encode() if isinstance(body, dict) else body
    backend = ChatBackend(settings, Limits())
    for connection in backend.connections.values():
        connection.listed = lambda caller, sought: ()  # These tests have no server to ask.
    return backend.choose(parse_request(body, settings, caller, note=note), NOTEBOOK, note)


def built(body, settings=None):
    """What the provider would get for a chat without images."""
    return body_of(planned(body, settings))
