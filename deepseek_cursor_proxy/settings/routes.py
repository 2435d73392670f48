"""Turns the settings into the routes and the model names that the proxy offers."""

import re
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from ..errors import ProxyError, SettingsError, command
from ..models import names, providers
from ..models.names import Offer
from ..models.providers import Provider
from ..models.routes import Route, Routes
from ..system.terminal import redact
from .formats import Entry
from .hosts import Hosts
from .schema import DECLARATIONS, PROVIDER_FIELDS, ProviderSettings, Settings
from .slips import nearest


def routes_of(settings: Settings) -> Routes:
    if settings.backend == "cursor":
        return {"": Route("", providers.CURSOR, held_key=settings.held_key or "")}
    hosts, setups = Hosts(settings), {"": settings.main, **settings.added}
    routes = (_route(name, _provider(name, setup, settings.origins), setup) for name, setup in setups.items())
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
        problem = error.message
        if error.code == "model_not_found":  # That message's advice is for a client's name, and not for a setting.
            working = ", ".join(one for one in names.offered(offer) if one != name)
            problem = f"No provider serves {name}. Name one of {working}, or run {command(f'config unset {setting}')}."
        raise SettingsError(f"`{setting}` does not work. {problem}") from None
    # A gateway takes any name, so a slip in another provider's prefix would end up there.
    prefix, slash, _ = model.name.lower().partition("/")
    others = [added for added in offer.routes if added and not prefix.startswith((f"{added}-", f"{added}ai"))]
    if slash and not route.name and model.name not in route.models and (meant := nearest(prefix, others, cutoff=0.75)):
        raise SettingsError(
            f"`{setting}` would go to {route.title}, as there is no `{prefix}`. Did you mean `{meant}/`?"
        )
    if route is instead_of and model.name not in route.models:
        raise SettingsError(
            f"`{setting}` would be answered by {route.title} itself. Name a model at another provider that is set up,"
            " with that provider's prefix: NAME/MODEL."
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


def _provider(name: str, setup: ProviderSettings, origins: Mapping[str, Entry]) -> Provider:
    """A slip is refused with the line or variable that it is in. The main provider's name is empty."""
    prefix = f"{name}." if name else ""
    named, at_address = providers.by_name(setup.provider or name), providers.by_address(setup.base_url)
    if problem := _problem_with(prefix, setup, named, at_address):
        keys = (prefix + key for key in ("provider", *PROVIDER_FIELDS))
        raise SettingsError(next((f"{origins[key].where}: " for key in keys if key in origins), "") + problem)
    # At an unknown address an added one gets DeepSeek's form, but nothing else that is DeepSeek's.
    other = providers.UNKNOWN._replace(title=name, models=(), keys_page="", top_up_page="")
    return named or at_address or (other if name else providers.UNKNOWN)


def _problem_with(prefix: str, setup: ProviderSettings, named: Provider | None, at_address: Provider | None) -> str:
    name, address = prefix.removesuffix("."), f"`{prefix}base_url`"
    if setup.provider and not named:
        typed = redact(setup.provider, ())[:60]
        return f"`{prefix}provider` must be one of {', '.join(providers.NAMES)}, not {typed!r}."
    if name and not setup.base_url and not named:
        meant = nearest(name, providers.NAMES, cutoff=0.7)
        return f"`{name}` is not a known provider, so it needs {address}.{meant and f' Did you mean `{meant}`?'}"
    if named and not (setup.base_url or named.url):
        return f"{named.title} has no usual address, so it needs {address}."
    cloud = at_address if setup.base_url else named
    if not cloud or setup.base_url.startswith("http:"):  # Only Ollama's port is known without https.
        return ""
    # The main provider may be given another's form on purpose, but not while its address is still the default.
    if named and named is not cloud and (name or cloud is providers.DEEPSEEK):
        return (
            f"{address} is {cloud.title}'s address, so {named.title}'s API key would go there."
            f" Set it to {named.title}'s address{named.url and ', such as '}{named.url}."
        )
    if name and not setup.held_key:
        return f"`{name}` needs `{name}.api_key`. A client's own API key goes to the main provider alone."
    return ""
