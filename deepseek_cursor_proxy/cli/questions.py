"""The questions of `setup`. Their answers go into a draft of the config file, and nothing is written here."""

import re
import sys
from collections.abc import Sequence

from ..chat import Caller
from ..errors import CheckFailed, SetupError, UpstreamError
from ..models import names, providers
from ..models.routes import Route
from ..server.tunnels import ngrok
from ..server.tunnels.supervisor import PROGRAMS
from ..settings import sources
from ..settings.routes import offer_of, routes_of
from ..system import processes
from ..system.terminal import ask_secret, redact, say
from . import checks
from .config import Draft

_NONE = "none"


def ask_for_providers(draft: Draft) -> None:
    earlier = draft.settings().added.keys()
    _ask_for_key(draft, "")
    while yes("Add another provider, such as OpenRouter, Kimi or Ollama?", False):
        _add_provider(draft)
    offer = offer_of(draft.settings())
    usual = names.named(names.default_name(offer), offer).route
    usable = [route for route in offer.routes.values() if not route.refusal_for(Caller())]
    if draft.settings().added.keys() - earlier and usual in usable and len(usable) > 1:
        say(
            f"   While {usual.title} is down or its account is empty, another provider can take over its chats.",
            f"   The cheaper models of {usual.title} fall back to that same model too, which may cost more.",
        )
        examples = [route.label(next(iter(route.models), "MODEL")) for route in usable if route != usual]
        _ask_for_model(draft, usual, "fallback_model", f"The fallback, such as {' or '.join(examples)}")
    cheaper = [usual.label(model) for model in usual.models if "flash" in model.lower()]
    example = f", such as the cheaper {cheaper[0]}" if cheaper else ""
    _ask_for_model(draft, usual, "subagent_model", f"Another model for Cursor's sub-agents{example}")


def _ask_for_key(draft: Draft, name: str) -> None:
    """A provider that is being added may be incomplete until it has its key."""
    route = None if draft.problem() else routes_of(draft.settings()).get(name)
    route = route or Route(name, providers.by_name(name) or providers.UNKNOWN)
    key, title, held_key = route.setting("api_key"), route.title, route.held_key
    if route.provider.keys_page and not held_key:
        say(f"   Make one at {route.provider.keys_page}")
    if not (name or held_key):
        say(f"   Leave it empty to use only another provider, or to type your {title} key into Cursor.")
    question = f"   {title} API key (hidden) [{'keep the present one' if held_key else _NONE}]: "
    while api_key := sources.unquoted(ask_secret(question)):
        earlier = draft.changes
        draft.set(key, api_key)
        if _accepts(draft, name, api_key):
            if winner := draft.winner_over(key):
                say(f"   {winner} Remove it, or the proxy will not use this key.")
            return
        draft.changes = earlier
    if held_key and not name:
        try:
            _try_key(route, held_key)
        except (SetupError, UpstreamError) as error:
            say(f"   {redact(str(error), [held_key])}")


def _accepts(draft: Draft, name: str, api_key: str) -> bool:
    """The user has typed this key for this host, so it does not matter where the key was used before."""
    try:
        route = routes_of(draft.settings())[name]
        strayed_keys = {setting: host for setting, host in route.strayed_keys.items() if setting != "api_key"}
        if problem := route._replace(held_key=api_key, strayed_keys={}).key_problem():
            raise CheckFailed(f"{problem.partition('. ')[0]}.")  # Its advice is for someone who is not in `setup`.
        _try_key(route._replace(held_key=api_key, strayed_keys=strayed_keys), api_key)
    except (SetupError, UpstreamError) as error:
        say(f"   {redact(_without_place(str(error)).partition(' -- ')[0], [api_key])}")
        is_unreachable = isinstance(error, UpstreamError) and error.status >= 500
        return is_unreachable and yes("Keep this key without the check?", False)
    return True


def _try_key(route: Route, api_key: str) -> None:
    say(f"   {checks.key(route, api_key)}.")
    try:
        if route.provider.reports_balance:
            say(f"   Balance: {checks.balance(route, api_key)}")
    except CheckFailed as error:
        say(f"   {error}")
    except UpstreamError:
        pass  # The key works, and that was the question.


def _add_provider(draft: Draft) -> None:
    say(f"   These are known: {', '.join(providers.NAMES)}.")
    name, earlier = choice("Which one?", providers.NAMES, "openrouter"), draft.changes
    row, present = providers.by_name(name) or providers.UNKNOWN, routes_of(draft.settings()).get(name)
    addresses = {"this machine": "http://127.0.0.1:11434/v1"} if name == "ollama" else row.addresses
    say(*(f"   For {purpose}, its address is {url}" for purpose, url in addresses.items()))
    usual = present.url if present else row.url
    address = input(f"   Its address [{usual or _NONE}]: ").strip() or usual
    if address != usual:
        draft.set(f"{name}.base_url", address)
    if present and present.held_key and present.host != present._replace(url=address).host:
        draft.set(f"{name}.api_key", None)  # That key is for the earlier host.
    if address:
        _ask_for_key(draft, name)
    if (problem := draft.problem()) or name not in draft.settings().added:
        say(f"   {name} was not {'changed' if present else 'added'}. {_without_place(problem)}")
        draft.changes = earlier


def _ask_for_model(draft: Draft, route: Route, setting: str, question: str) -> None:
    present = getattr(route, setting) or _NONE
    while (answer := input(f"   {question} [{present}]: ").strip() or present) != present:
        earlier = draft.changes
        draft.set(route.setting(setting), None if answer.lower() in (_NONE, "no", "n") else answer)
        problem = "Type the model's name." if answer.lower() in ("y", "yes") else draft.problem()
        if not problem:
            return
        say(f"   {_without_place(problem)}")
        draft.changes = earlier


def ask_for_tunnel(present: str) -> str:
    while True:
        found = [name for name in PROGRAMS if processes.find_program(name)]
        for name, program in PROGRAMS.items():
            say(f"   {name} ({'installed' if name in found else 'not installed'}) {program.trade_off}.")
        say("   none is for a client on this machine, which needs no tunnel.")
        default = present if present in (*found, _NONE) or not found else found[0]
        kind = choice("Which one?", (*PROGRAMS, _NONE), default)
        if kind in (*found, _NONE):
            return kind
        program = PROGRAMS[kind]
        say(
            f"   To install {kind}, in another terminal: {program.install_commands.get(sys.platform, '')}",
            f"   {program.how_to_install}",
        )
        input("   Press Enter to look again. ")
        processes.renew_path()


def ask_for_authtoken() -> str:
    say(f"   ngrok needs the authtoken of a free account: {ngrok.AUTHTOKEN_PAGE}")
    while True:
        token = ask_secret("   Authtoken (hidden): ").rpartition(" ")[2]  # People copy the whole command from there.
        if re.fullmatch(r"\w[\w-]*", token, re.ASCII):
            return token


def yes(question: str, default: bool) -> bool:
    return choice(question, ("yes", "no"), "yes" if default else "no") == "yes"


def choice(question: str, options: Sequence[str], default: str) -> str:
    """An answer may be the start of an option."""
    while True:
        answer = input(f"   {question} [{default}]: ").strip().lower() or default
        fitting = [answer] if answer in options else [option for option in options if option.startswith(answer)]
        if len(fitting) == 1:
            return fitting[0]
        say(f"   Answer with one of: {', '.join(options)}.")


def _without_place(problem: str) -> str:
    """The line that it names is in the draft, which the user cannot see."""
    return re.sub(r"^.*?, line \d+: ", "", problem)
