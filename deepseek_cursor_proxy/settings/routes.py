"""Turns the settings into the routes and the model names that the proxy offers."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from ..errors import ProxyError, SettingsError
from ..models import names, providers
from ..models.names import Offer
from ..models.providers import Provider
from ..models.routes import Route, Routes
from .hosts import Hosts
from .schema import DECLARATIONS, ProviderSettings, Settings


def routes_of(settings: Settings) -> Routes:
    if settings.backend == "cursor":
        return {"": Route("", providers.CURSOR, held_key=settings.held_key or "")}
    routes = [_route("", _main_provider(settings), settings.main)]
    for name, setup in settings.added.items():
        # At an unknown address it gets DeepSeek's form, but nothing else that is DeepSeek's.
        other = providers.UNKNOWN._replace(title=name, models=(), keys_page="", top_up_page="")
        known = providers.by_name(setup.provider or name) or providers.by_address(setup.base_url)
        routes.append(_route(name, known or other, setup))
    hosts = Hosts(settings)
    return {route.name: route._replace(strayed_keys=hosts.strayed_keys(route)) for route in routes}


def offer_of(settings: Settings) -> Offer:
    """A slip in a setting that names a model shows here, and not in the middle of a chat."""
    routes = routes_of(settings)
    is_model_set = settings.model != DECLARATIONS["model"].default or not routes[""].models
    offer = Offer(
        routes,
        settings.model if is_model_set else "",
        settings.model_aliases,
        settings.allow_model_passthrough,
        frozenset(Hosts(settings).added - routes.keys()),
    )
    if settings.backend != "cursor":  # There only Cursor's service knows the names.
        _check(offer, "model", offer.model)
        _check(offer, "vision_model", settings.vision_model if names.names_a_model(settings.vision_model) else "")
        for route in routes.values():
            _check(offer, route.setting("subagent_model"), route.subagent_model)
            _check(offer, route.setting("fallback_model"), route.fallback_model, instead_of=route)
    return offer


def _check(offer: Offer, setting: str, name: str | None, instead_of: Route | None = None) -> None:
    if not name:
        return
    try:
        route, model = names.named(name, offer)
    except ProxyError as error:
        raise SettingsError(f"`{setting}` does not work. {error.message}") from None
    # A gateway takes any name, so a slip in another provider's prefix would end up here.
    if route is instead_of and model.name not in route.models:
        raise SettingsError(
            f"`{setting}` would be answered by {route.title} itself. Name a model at another provider, with that"
            " provider's prefix, as in openrouter/deepseek/deepseek-v4-pro."
        )


def _route(name: str, provider: Provider, setup: ProviderSettings) -> Route:
    url = setup.base_url or provider.url
    hostname = urlsplit(url).hostname or ""
    if provider.is_own:
        is_own_server = hostname != urlsplit(provider.url).hostname  # Ollama also has a cloud.
    else:
        is_own_server = not provider.url and _is_private(hostname)
    return Route(
        name,
        provider,
        url,
        setup.held_key or "",
        setup.extra_headers,
        setup.extra_body,
        setup.fallback_model or "",
        setup.subagent_model or "",
        is_own_server,
    )


def _is_private(hostname: str) -> bool:
    try:
        return not ip_address(hostname).is_global
    except ValueError:
        return bool(re.search(r"^[^.]*$|\.(localhost|local|lan|internal|home\.arpa|ts\.net)$", hostname))


def _main_provider(settings: Settings) -> Provider:
    at_address = providers.by_address(settings.base_url)
    if not settings.provider:
        return at_address or providers.UNKNOWN
    named = providers.by_name(settings.provider)
    if not named:
        raise SettingsError(f"`provider` must be one of {', '.join(providers.NAMES)}, not {settings.provider[:60]!r}.")
    if at_address is providers.DEEPSEEK and named is not at_address:  # That provider's API key would go to DeepSeek.
        raise SettingsError(
            f"`provider` is {named.name}, but `base_url` is still DeepSeek's. Set it to {named.title}'s address"
            f"{named.url and ', such as '}{named.url}."
        )
    return named
