"""Model names: what a name that a client sends means, where it goes, and which names the proxy offers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..chat import ModelName, Thinking
from ..errors import BadRequest, SettingsError
from ..settings.schema import DECLARATIONS, Settings
from . import providers
from .families import Family, family_of
from .routes import Caller, Route, Routes

FLASH = "deepseek-flash"
_ALIASES = ("deepseek-v4-flash", "deepseek-v4-flash-vision-exp")  # DeepSeek itself still takes these for Flash.
# It refuses these. Each means Flash, and the first means it without thinking.
RETIRED_NAMES = {
    "deepseek-chat": Thinking(enabled=False),
    "deepseek-reasoner": Thinking(),
    "deepseek-v4.1-flash": Thinking(),
}
OLD_NAMES = (*_ALIASES, *RETIRED_NAMES)
# Cursor decorates names, as in deepseek-v4-pro-high and deepseek-flash-thinking.
_KNOWN = "|".join(sorted((*providers.DEEPSEEK.models, *_ALIASES), key=len, reverse=True))
_DECORATED = re.compile(rf"({_KNOWN})((?:-(?:thinking|fast|low|medium|high|xhigh|max))*)", re.IGNORECASE)


class Choice(NamedTuple):
    """The model that serves a request, under the name that its provider knows."""

    route: Route
    model: ModelName
    is_stand_in: bool = False  # The client asked for a model that no provider has.


def read_model_name(asked: str, aliases: Mapping[str, str]) -> ModelName:
    """Take our suffixes off a name such as `deepseek-v4-pro:max:plain`. Any other tag belongs to the name."""
    name, thinking, is_plain = re.sub(r"\[\d+[kmKM]\]", "", asked), Thinking(), False  # Cursor may add [1m].
    while ":" in name and name.lower() not in aliases:
        base, _, suffix = name.rpartition(":")
        word = re.sub(r"(-thinking|-fast)+$", "", suffix.strip().lower())  # Cursor may add these too.
        if word == "plain":
            is_plain = True
        elif thinking.enabled is None and (opinion := Thinking.from_word(word)):
            thinking = opinion
        else:
            break
        name = base.strip()
    model = ModelName(name, thinking, is_plain)
    if name.lower() not in aliases:
        return model
    return model.served_by(read_model_name(aliases[name.lower()], {}))._replace(is_alias=True)


def split_parameters(model: ModelName) -> tuple[ModelName, dict[str, str]]:
    """On the Cursor backend, suffixes may also set the model's parameters, as in `composer-2.5:fast=false`."""
    parameters = dict(re.findall(r":([^:=]+)=([^:]*)", model.name))
    return model.served_by(read_model_name(re.sub(r":[^:=]+=[^:]*", "", model.name), {})), parameters


def choose(asked: ModelName, caller: Caller, routes: Routes, settings: Settings) -> Choice:
    route, model = _routed(asked, routes)
    is_served = route.name or model.is_alias or settings.allow_model_passthrough or _is_own(model.name, route)
    if model.name and is_served:
        return Choice(route, model)
    route, default, _ = default_choice(routes, settings)
    if route.refusal_for(caller) and settings.model == DECLARATIONS["model"].default:
        # Someone who has only an added provider's key must still get Cursor's key check and summaries answered.
        route = next((other for other in routes.values() if other.models and not other.refusal_for(caller)), route)
        default = ModelName(route.models[0]) if route.name else default
    return Choice(route, model.served_by(default), is_stand_in=bool(model.name))


def default_choice(routes: Routes, settings: Settings) -> Choice:
    """The model for a request that names none of the providers'."""
    try:
        return Choice(*_routed(read_model_name(offered(routes, settings)[0], settings.model_aliases), routes))
    except BadRequest as error:
        raise SettingsError(error.message) from None


def offered(routes: Routes, settings: Settings) -> list[str]:
    """The names that a user can enter in a client. The first is the default."""
    chosen = () if routes[""].models and settings.model == DECLARATIONS["model"].default else (settings.model,)
    listed = (route.label(name) for route in routes.values() for name in route.models or route.learned.served_models)
    return list(dict.fromkeys((*chosen, *listed, *settings.model_aliases)))


def route_of(name: str, routes: Routes) -> Route:
    """The route that an offered name begins with."""
    return routes.get(name.partition("/")[0] if "/" in name else "", routes[""])


def current_name(model: str, route: Route) -> str:
    """At DeepSeek, several old names mean today's Flash. At other providers they mean older models."""
    return FLASH if model.lower() in OLD_NAMES and route.provider.has_deepseeks_form else model


def can_see(model: str, family: Family, route: Route) -> bool:
    return family.can_see(re.sub("(?i)v4-flash", "flash", model) if route.provider.has_deepseeks_form else model)


def _routed(model: ModelName, routes: Routes) -> tuple[Route, ModelName]:
    prefix, slash, rest = model.name.partition("/")
    if not (prefix and slash and prefix.lower() in routes):
        route = _route_without_prefix(model.name, routes)
        return route, _as_spelled(model, route)
    route = routes[prefix.lower()]
    if not (name := rest.strip() or next(iter(route.models), "")):
        raise BadRequest("model", f"needs a model's name after {prefix}/.")
    return route, _as_spelled(model._replace(name=name), route)


def _route_without_prefix(name: str, routes: Routes) -> Route:
    """The one added provider that makes the model, unless the main provider may have a model of that name too."""
    main, maker = routes[""], family_of(name).maker
    makers = [route for route in routes.values() if route.name and route.provider.url and route.provider.name == maker]
    if len(makers) != 1 or "/" in name or name in main.models:
        return main
    return makers[0] if name in makers[0].models or not _is_own(name, main) else main


def _is_own(name: str, route: Route) -> bool:
    return re.search(route.provider.own_names, name, re.IGNORECASE) is not None


def _as_spelled(model: ModelName, route: Route) -> ModelName:
    """Only DeepSeek's names lose Cursor's decorations, because elsewhere a tag or `-fast` may be part of the name."""
    if not route.provider.has_deepseeks_form:  # Some providers refuse a name in another case.
        return model._replace(name=next((own for own in route.models if own.lower() == model.name.lower()), model.name))
    base = model.name.rpartition(":")[0]
    if _DECORATED.fullmatch(base):
        raise BadRequest(
            "model", f"ends in an unknown suffix. Use {base}:low, :high, :max or :nothink, and :plain if you wish."
        )
    if decorated := _DECORATED.fullmatch(model.name):
        efforts = filter(None, map(Thinking.from_word, decorated[2].lower().split("-")))
        return model._replace(name=decorated[1].lower(), thinking=model.thinking.over(next(efforts, Thinking())))
    return model
