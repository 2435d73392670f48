"""A backend speaks one upstream protocol: Chat Completions, or that of Cursor's SDK bridge.

Nothing outside this folder asks which one is in use. What differs between them is said through these two protocols.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

from ..chat import ChatRequest, Delta, ModelInfo, Plan
from ..models.routes import Routes
from ..reasoning.stored import Notebook
from ..settings.schema import Settings
from ..system.cancellation import Cancellation
from ..system.jsontext import JsonObject, as_text, to_text
from ..system.limits import Limits

Deltas = Generator[Delta, None, None]


class Description(NamedTuple):
    """What start-up, the status page and the commands say about a backend."""

    provider: str  # The main provider's title.
    models: list[str]  # The names to enter. The first is the default.
    model_hint: str
    is_for_cursor: bool  # Its client is usually Cursor, which needs a public URL.
    facts: tuple[tuple[str, str], ...] = ()  # More lines for start-up, each with its label.
    public_warning: str = ""  # What to say when it can be reached from outside.
    other_protocols: str = ""  # What to tell a client that calls /v1/responses or /v1/messages.
    has_sessions: bool = False


class Doctor(Protocol):
    """What `doctor` lends to a backend's checks."""

    def check(self, name: str, check: Callable[[], str]) -> bool:
        """Run a check and print what it returns or raises. The result says whether it passed."""

    def api_key(self, title: str) -> str:
        """The main provider's API key: the held one, or else the user's."""

    def access(self) -> str: ...

    def tool_loop(self, model: str) -> str: ...


class Backend(Protocol):
    """Built from the settings. When those change, `with_settings` gives a new one, and running requests keep theirs."""

    routes: Routes

    def __init__(self, settings: Settings, limits: Limits) -> None: ...

    def choose(self, request: ChatRequest) -> Plan: ...

    def send(self, plan: Plan, notebook: Notebook, cancellation: Cancellation) -> Deltas:
        """Yield the reply, which has exactly one finish reason, or raise a ProxyError. Each delta is progress."""

    def models(self) -> list[ModelInfo]: ...

    def serve_sessions(self, method: str, session_id: str, read_body: Callable[[], bytes]) -> tuple[int, JsonObject]:
        """The status and the body of the answer under /v1/sessions. `session_id` is "" for the list itself."""

    def describe(self) -> Description: ...

    def health(self) -> JsonObject:
        """Has `status`, which is "ok" when requests can be served."""

    def look_around(self) -> None:
        """Ask the providers, in the background, for whatever `describe` and the routes show of them."""

    def with_settings(self, settings: Settings) -> "Backend": ...

    def close(self) -> None: ...

    @staticmethod
    def examine(settings: Settings, doctor: Doctor) -> None: ...


def backend_class(settings: Settings) -> type[Backend]:
    """Only the one in use is imported, so that the proxy starts sooner."""
    if settings.backend == "cursor":
        from .bridge.backend import CursorBackend

        return CursorBackend
    from .completions.backend import ChatBackend

    return ChatBackend


def format_instruction(request: ChatRequest) -> str:
    """Tells a model that has no `json_schema` what JSON to write. It is "" if none is wanted, or the chat says so."""
    if not request.response_format:
        return ""
    if (details := request.response_format.get("json_schema")) is not None:
        lines = ("Reply with one JSON object that follows this JSON Schema.", as_text(details.get("description")))
        return "\n".join((*filter(None, lines), to_text(details.get("schema", {}))))
    # DeepSeek insists on the word. Later messages are not searched, or one could change the prompt's start.
    for message in request.messages:
        if message.role != "assistant" and "json" in message.text.lower():
            return ""
        if message.role != "system":
            break
    return "Reply with one JSON object."
