"""All that is built from the settings. A change of them swaps this one reference, which a request reads once."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..backends.completions import listing
from ..backends.completions.backend import ChatBackend
from ..backends.completions.connection import Connection
from ..models import providers
from ..pipeline import Pipeline
from ..reasoning.restore import Restorer
from ..settings.schema import DECLARATIONS, Settings
from ..system.jsontext import JsonObject
from ..system.limits import Limits
from ..usage.accountant import Accountant
from .access import Gate

if TYPE_CHECKING:  # It is imported only when it is in use, so that the proxy starts sooner.
    from ..backends.bridge.backend import CursorBackend


class Description(NamedTuple):
    """What start-up, the status page and the commands say about the backend."""

    provider: str  # The main provider's title.
    models: list[str]  # The names to enter. The first is the default.
    model_hint: str
    is_for_cursor: bool  # Its client is usually Cursor, which needs a public URL.
    facts: tuple[tuple[str, str], ...] = ()  # More lines for start-up, each with its label.
    public_warning: str = ""  # What to say when it can be reached from outside.
    other_protocols: str = ""  # What to tell a client that calls /v1/responses or /v1/messages.


class Service(Pipeline):
    """The pipeline with its backend, and what the rest of the server asks of that backend beside chats."""

    def __init__(
        self,
        settings: Settings,
        limits: Limits,
        restorer: Restorer,
        accountant: Accountant,
        gate: Gate,
        earlier: "Service | None",
    ) -> None:
        self.gate = gate
        self.bridge: CursorBackend | None = None
        self.completions: ChatBackend | None = None
        if settings.backend == "cursor":
            from ..backends.bridge import backend as bridge

            self.bridge = bridge.CursorBackend(settings, earlier.bridge if earlier else None)
            super().__init__(settings, self.bridge, restorer, accountant)
        else:
            self.completions = ChatBackend(settings, limits, earlier.completions if earlier else None)
            super().__init__(settings, self.completions, restorer, accountant)

    @property
    def connections(self) -> Mapping[str, Connection]:
        """By the name of their route. The Cursor backend has none."""
        return self.completions.connections if self.completions else {}

    def health(self) -> JsonObject:
        """Has `status`, which is "ok" when requests can be served."""
        return self.bridge.health() if self.bridge else {"status": "ok"}

    def look_around(self) -> None:
        listing.look_around(self.connections)

    def describe(self) -> Description:
        if not self.completions:
            return Description(
                "Cursor",
                [self.settings.model],
                f"or any that /v1/models lists; thinking: {self.settings.thinking_level or 'off'}",
                is_for_cursor=False,
                public_warning="This backend can be reached from outside. Cursor's terms forbid giving others access"
                " under your account, so keep the API key to yourself.",
                other_protocols="Cursor's models cannot serve them through this proxy.",
            )
        main, *added = self.completions.offer.routes.values()
        facts = []
        if main.url != DECLARATIONS["base_url"].default:
            where = main.url if main.provider is providers.UNKNOWN else f"{main.title} at {main.url}"
            facts.append(("Provider", where))
        facts += [("Provider", f"{route.provider.title} at {route.url}, as {route.label('MODEL')}") for route in added]
        return Description(
            main.title,
            listing.offered(self.completions.offer, self.connections),
            "add :low, :high, :max or :nothink for effort, and :plain for no <think> block",
            is_for_cursor=True,
            facts=tuple(facts),
            other_protocols=main.provider.other_protocols
            or f"Point them at {main.title} itself, if it serves their protocol.",
        )
