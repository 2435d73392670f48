"""Model names: what a name that a client sends means, where it goes, and which names the proxy offers.

A name means that model. One that nobody serves is refused, because any stand-in would be a choice made for the user.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ..chat import Caller, ModelName, Thinking
from ..errors import BadRequest, ProxyError, command, config_command
from . import providers
from .families import FAMILIES, Family, family_of
from .routes import Route, Routes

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
_DECORATED = rf"(?i)({_KNOWN})((?:-(?:thinking|fast|low|medium|high|xhigh|max))*)"
_CURSORS_OWN = r"(?i)gpt-\d|o\d\b|claude-|gemini-|grok-|composer-|cursor-|(auto|default|fast)$"

# Gives the names in a provider's own list, or none if that is not known. The second argument is the name in question.
Listed = Callable[[Route, str], Collection[str]]


class Offer(NamedTuple):
    """All that decides where a name goes."""

    routes: Routes
    model: str = ""  # The `model` setting, unless it is left to the main provider's row.
    aliases: Mapping[str, str] = {}
    passes_any_name: bool = False
    removed: frozenset[str] = frozenset()  # The prefixes of providers that are no longer set up.


class Choice(NamedTuple):
    """The model that serves a request, under the name that its provider knows."""

    route: Route
    model: ModelName


class ModelParameter(NamedTuple):
    id: str
    display_name: str
    values: dict[str, str]  # Each value, and its display name.


class ModelInfo(NamedTuple):
    """One entry of /v1/models. A limit is 0, and an ability is None, where it is not known."""

    id: str
    maker: str
    parameters: tuple[ModelParameter, ...] | None = None
    window: int = 0
    max_output: int = 0
    uses_tools: bool | None = None
    thinks: bool | None = None
    takes_images: bool | None = None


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


def _not_asked(route: Route, name: str) -> Collection[str]:
    return ()


def choose(model: ModelName, offer: Offer, listed: Listed = _not_asked, caller: Caller | None = None) -> Choice:
    """Where a name goes, once its alias is resolved. The first rule that fits decides."""
    main = offer.routes[""]
    prefix, slash, rest = model.name.partition("/")
    prefix = prefix.lower() if slash else ""
    if route := _with_prefix(prefix, offer.routes):
        if not (name := rest.strip() or next(iter(route.models), "")):
            raise BadRequest("model", f"needs a model's name after {prefix}/.")
        return _as_spelled(route, model._replace(name=name))
    if model.name in main.models:
        return Choice(main, model)
    if prefix in offer.removed:
        raise _unserved(model.name, offer, listed, caller)
    if maker := _added_maker(model.name, offer.routes):
        # A private chat must not leave for the cloud just because the user's own server is slow to list its models.
        own = listed(main, model.name) if not main.provider.own_names else ()
        is_mains = is_among(model.name, own) or (main.is_own_server and not own)
        return _as_spelled(main if is_mains else maker, model)
    if offer.passes_any_name or _may_have(main, model, listed):
        return _as_spelled(main, model)
    raise _unserved(model.name, offer, listed, caller)


def named(setting: str, offer: Offer, listed: Listed = _not_asked) -> Choice:
    """The model that a setting names. Like an alias, it is meant as it stands, even if Cursor has such a name too."""
    return choose(read_model_name(setting, offer.aliases)._replace(is_alias=True), offer, listed)


def default_name(offer: Offer, caller: Caller = Caller()) -> str:
    """The model for a request without a name. Someone who has only an added provider's key gets that one's."""
    usable = (route for route in offer.routes.values() if route.models and not route.refusal_for(caller))
    route = next(usable, offer.routes[""])
    return offer.model or route.label(route.models[0])


def offered(offer: Offer, listed: Listed = _not_asked) -> list[str]:
    """The names that a user can enter in a client. The first is the default."""
    models = (route.label(name) for route in offer.routes.values() for name in route.models or listed(route, ""))
    return list(dict.fromkeys((default_name(offer), *models, *offer.aliases)))


def shown_to(caller: Caller, offer: Offer) -> Offer:
    """A stranger is not told the names on a user's own server, which the settings may hold too."""
    if caller.may_spend or caller.is_local or not any(route.is_own_server for route in offer.routes.values()):
        return offer
    return offer._replace(model="" if offer.routes[""].models else offer.model, aliases={})


def is_cursors_own(model: ModelName) -> bool:
    return not model.is_alias and re.match(_CURSORS_OWN, model.name) is not None


def names_a_model(setting: str | None) -> bool:
    return (setting or "none").lower() not in ("none", "off", "false")


def describer_of(route: Route, vision_model: str | None) -> str:
    """The name of the model that describes the images of this route's chats, or "" if there is none."""
    name = vision_model or (route.label(FLASH) if route.provider is providers.DEEPSEEK else "")
    return name if names_a_model(name) else ""


def current_name(model: str, route: Route) -> str:
    """At DeepSeek, several old names mean today's Flash. At other providers they mean older models."""
    return FLASH if model.lower() in OLD_NAMES and route.provider.has_deepseeks_names else model


def can_see(model: str, family: Family, route: Route) -> bool:
    return family.can_see(re.sub("(?i)v4-flash", "flash", model) if route.provider.has_deepseeks_names else model)


def _with_prefix(prefix: str, routes: Routes) -> Route | None:
    """A maker as the main provider answers to its own prefix too. At a gateway, that is part of a model's name."""
    if not prefix or prefix in routes:
        return routes[prefix] if prefix else None
    provider = routes[""].provider
    is_maker = provider.url and any(family.maker == provider.name for family in FAMILIES)
    return routes[""] if is_maker and prefix == provider.name else None


def _added_maker(name: str, routes: Routes) -> Route | None:
    """The one added provider that makes the model."""
    maker = family_of(name).maker
    makers = [route for route in routes.values() if route.provider.url and route.provider.name == maker]
    return makers[0] if len(makers) == 1 and makers[0].name and "/" not in name else None


def _may_have(main: Route, model: ModelName, listed: Listed) -> bool:
    """A maker gets its own names. Any other provider gets all but Cursor's, and refuses for itself."""
    if pattern := main.provider.own_names:
        return "/" not in model.name and re.search(pattern, model.name, re.IGNORECASE) is not None
    return not is_cursors_own(model) or is_among(model.name, listed(main, model.name))


def is_among(name: str, listed: Collection[str]) -> bool:
    """A tag such as Ollama's `:latest` does not count."""
    return name.lower().partition(":")[0] in {one.lower().partition(":")[0] for one in listed}


def _as_spelled(route: Route, model: ModelName) -> Choice:
    """Only DeepSeek's names lose Cursor's decorations, because elsewhere a tag or `-fast` may be part of the name."""
    if not route.provider.has_deepseeks_names:  # Some providers refuse a name in another case.
        spelled = next((own for own in route.models if own.lower() == model.name.lower()), model.name)
        return Choice(route, model._replace(name=spelled))
    base = model.name.rpartition(":")[0]
    if re.fullmatch(_DECORATED, base):
        raise BadRequest(
            "model", f"ends in an unknown suffix. Use {base}:low, :high, :max or :nothink, and :plain if you wish."
        )
    if decorated := re.fullmatch(_DECORATED, model.name):
        efforts = filter(None, map(Thinking.from_word, decorated[2].lower().split("-")))
        model = model._replace(name=decorated[1].lower(), thinking=model.thinking.over(next(efforts, Thinking())))
    return Choice(route, model)


def _unserved(name: str, offer: Offer, listed: Listed, caller: Caller | None) -> ProxyError:
    """A setting's name has no caller, so no route is left out of the names that work."""
    others = [one for one in offered(offer, listed) if one != name]
    refusing = (route for route in offer.routes.values() if caller and route.refusal_for(caller))
    closed = {route.label(one) for route in refusing for one in route.models}
    working = [one for one in others if one not in closed] or others
    message = f"The proxy has no model named {name}, so it sent nothing. These names work: {', '.join(working)}."
    prefix = name.partition("/")[0].lower()
    if "/" in name and prefix in offer.removed:
        message += f" The provider {prefix} has been removed. Add it again, or free its prefix for the main provider"
        message += f" with {command(f'config unset {prefix}')}."
    elif re.match(_CURSORS_OWN, name):
        message += " For Cursor's own models, switch your API key off with Cmd/Ctrl+Shift+0."
    message += f" To give this name to one of them, run {alias_command(name, offer)}."
    return ProxyError(400, "model_not_found", message, fields={"param": "model"})


def alias_command(name: str, offer: Offer) -> str:
    """It replaces all aliases, so it names the present ones too. A stranger's name must not become shell code."""
    safe_name = name if re.fullmatch(r"[\w./:-]+", name, re.ASCII) else "NAME"
    aliases = ",".join(f"{alias}={model}" for alias, model in {**offer.aliases, safe_name: "MODEL"}.items())
    return config_command("model_aliases", aliases)
