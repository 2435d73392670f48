"""The list of models that clients are offered, and what is known of each."""

from collections.abc import Mapping

from ...chat import Caller
from ...errors import ProxyError
from ...models import names
from ...models.families import family_of
from ...models.names import ModelInfo, ModelParameter, Offer
from ...settings.schema import Settings
from .connection import Connection

Connections = Mapping[str, Connection]

_THINKING_PARAMETER = ModelParameter("thinking", "Thinking", {"low": "Low", "high": "High", "max": "Max"})


def models(offer: Offer, connections: Connections, settings: Settings, caller: Caller) -> list[ModelInfo]:
    main, offer = connections[""], names.shown_to(caller, offer)
    # With added providers the list never waits, because one slow server must not hide the others' models.
    if len(connections) == 1 and not main.route.models:
        main.listed(caller)
    look_around(connections)
    found = offered(offer, connections if caller.may_spend or caller.is_local else {})
    if main.models and not main.route.models:  # Only the server knows what it has.
        others = (name for name in found if name != offer.model or name in offer.aliases)
        found = list(dict.fromkeys((*main.models, *others)))
    return [_model_info(name, offer, connections, settings) for name in found]


def offered(offer: Offer, connections: Connections) -> list[str]:
    return names.offered(offer, lambda route, _: connections[route.name].models if route.name in connections else ())


def look_around(connections: Connections) -> None:
    """Ask the providers, in the background, for what this list and the status page show of them."""
    for connection in connections.values():
        connection.ask_for_balance()
        if not connection.route.models:
            connection.ask_for_models()


def _model_info(name: str, offer: Offer, connections: Connections, settings: Settings) -> ModelInfo:
    parameters = (_THINKING_PARAMETER,) if settings.thinking_level else None
    try:
        route, model = names.named(name, offer)
    except ProxyError:  # It is an alias whose provider is gone.
        return ModelInfo(name, offer.routes[""].provider.name, parameters)
    family = family_of(model.name)
    window = connections[route.name].window(model.name, family)
    info = ModelInfo(name, route.provider.name, parameters, window, uses_tools=True)
    if not family.pattern:  # Nothing else is known of a model that fits no family.
        return info
    return info._replace(
        max_output=min(family.max_output, window or family.max_output),
        thinks=True,
        takes_images=names.can_see(model.name, family, route) or bool(names.describer_of(route, settings.vision_model)),
    )
