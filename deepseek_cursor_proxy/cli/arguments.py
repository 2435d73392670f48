"""Reads the command line, and writes its help."""

import argparse
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from .. import __version__
from ..errors import NAME, SettingsError, command, config_command, program
from ..settings import slips, sources, values
from ..settings.formats import key_of
from ..settings.schema import DECLARATIONS, MISSPELLINGS, declaration_of, default_text
from ..system.terminal import redact

log = logging.getLogger(__name__)


class _Command(NamedTuple):
    """It takes the flag of every setting, but its help lists only those in `settings`."""

    help: str
    options: tuple[str, ...] = ()
    settings: tuple[str, ...] = ("port",)
    words: str = ""  # What may follow it, as the help shows that.


_COMMANDS = {
    "": _Command(
        "Use DeepSeek's thinking models in Cursor. Begin with setup.\nWithout a command, the proxy runs here.",
        ("version", "clear_reasoning_cache", "reset_access", "log_file"),
        ("config", "model", "reasoning_effort", "daily_budget_usd", "tunnel", "port", "backend", "verbose"),
        "[COMMAND]",
    ),
    "setup": _Command("Set everything up, step by step. Run it again to change something.", (), ("config", "port")),
    "status": _Command("Show whether the proxy runs, what to enter in Cursor, and any problem.", ("json",)),
    "start": _Command("Run the proxy in the background, unless it is running.", ("log_file",), ("config", "port")),
    "stop": _Command("Stop the running proxy, after its running answers."),
    "restart": _Command("Stop the proxy, and run it in the background with the same flags.", ("log_file",)),
    "logs": _Command("Show the end of the log of a proxy that runs in the background.", ("follow",)),
    "config": _Command(
        "Show the settings, or change one. A secret's value is asked for.",
        settings=("config",),
        words="[set KEY [VALUE] | unset KEY]",
    ),
    "doctor": _Command("Check each step from Cursor to the model.", ("url",), ("config", "port", "model", "backend")),
    "stats": _Command(
        "Show usage and estimated cost.", ("days", "chats", "json"), ("config", "reasoning_content_path")
    ),
    "autostart": _Command(
        "Start the proxy whenever you log in. `on` saves the settings that you give it.",
        settings=("config", "port", "tunnel"),
        words="[on | off]",
    ),
}


def _days(text: str) -> int:
    try:
        return values.whole_number(1, 10_000)(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# The options that are no settings, and how each is parsed.
_OPTIONS: dict[str, dict[str, Any]] = {
    "help": {"action": "store_true", "help": "Show this help, and exit."},
    "version": {"action": "version", "version": f"{NAME} {__version__}", "help": "Show the version, and exit."},
    "clear_reasoning_cache": {"action": "store_true", "help": "Forget all stored reasoning, and exit."},
    "reset_access": {"action": "store_true", "help": "Replace the token, free the public URL, and exit."},
    "log_file": {"type": values.path, "metavar": "FILE", "help": "Write all output to a file of bounded size."},
    "follow": {"action": "store_true", "help": "Go on showing new lines, until Ctrl-C."},
    "url": {"help": "Check this Base URL, exactly as entered in Cursor."},
    "days": {"type": _days, "metavar": "N", "help": "Only the last N days."},
    "chats": {"action": "store_true", "help": "List the most expensive recent chats."},
    "json": {"action": "store_true", "help": "Print JSON."},
}
_SHORT_FLAGS = {"help": ["-h"], "follow": ["-f"]}
_SETTINGS = ("config", *DECLARATIONS, *MISSPELLINGS)


class Arguments(NamedTuple):
    """Only what was given. Options and flags may stand before or after the command."""

    command: str  # "" runs the proxy.
    words: list[str]
    options: dict[str, Any]
    flags: dict[str, str]  # The settings, by name.


def parse(arguments: Sequence[str]) -> Arguments:
    parser = _Parser(allow_abbrev=False, add_help=False, argument_default=argparse.SUPPRESS)
    line = " ".join(arguments)  # Adding the flags that it does not mention would only slow each start.
    _add_flags(parser, (*_OPTIONS, *(name for name in _SETTINGS if name.replace("_", "-") in line)))
    namespace, rest = parser.parse_known_args(list(_without_retired_flags(arguments)))
    given = vars(namespace)
    for word in rest:
        _refuse_if_flag(word)
    name, *words = rest or [""]
    if name not in _COMMANDS:
        raise SettingsError(_explain_unknown_command(name))
    if given.pop("help", False):
        print(_help_of(name), end="")
        raise SystemExit(0)
    if words and name != "config" and not (name == "autostart" and words in (["on"], ["off"])):
        raise SettingsError(f"`{name}` does not take `{' '.join(words)[:40]}`. See {command(f'{name} --help')}.")
    flags = {key: str(given.pop(key)) for key in _SETTINGS if key in given}
    for key in flags:
        if key in DECLARATIONS and not DECLARATIONS[key].has_flag:
            raise SettingsError(
                f"A key in a flag shows in process lists. Run {config_command(key)}, or set PROXY_{key.upper()}."
            )
    if option := next((one for one in given if one not in _COMMANDS[name].options), None):
        owner = next(other for other in _COMMANDS if option in _COMMANDS[other].options)
        flag = sources.flag_of(option)
        raise SettingsError(f"{flag} belongs to another command. Run {command(f'{owner} {flag}'.strip())}.")
    return Arguments(name, words, given, flags)


def spelled(flags: Mapping[str, str]) -> list[str]:
    """The arguments that `parse` reads as these flags."""
    arguments = []
    for name, text in flags.items():
        if _is_switch(name):
            is_on = slips.checked_declaration(name, "").parse(text)
            arguments.append(sources.flag_of(name if is_on else f"no_{name}"))
        else:
            arguments.append(f"{sources.flag_of(name)}={text}")
    return arguments


def _without_retired_flags(arguments: Sequence[str]) -> Iterator[str]:
    """An autostart script of release 1.2.0 may hold these, and nobody would see an error at login."""
    for argument in arguments:
        if argument in ("--reload-config", "--no-reload-config"):
            log.warning("%s is ignored: a saved change of the config file always applies.", argument)
        elif argument == "--display-reasoning=cursor":
            yield "--display-reasoning"
        elif argument != "--":
            yield argument


def _refuse_if_flag(word: str) -> None:
    flag = word.partition("=")[0]
    if not (flag.startswith("-") and flag.lstrip("-")[:1].isalpha() and " " not in flag):
        return  # It may be a value for `config set`.
    key = key_of(flag.lstrip("-"))
    if "." in key and declaration_of(key):
        raise SettingsError(f"An added provider's settings have no flags. Run {config_command(key)}.")
    names = (*_OPTIONS, *_SETTINGS, *(f"no_{name}" for name in DECLARATIONS if _is_switch(name)))
    meant = slips.nearest(flag, [sources.flag_of(name) for name in names])
    raise SettingsError(f"Unknown flag {flag[:40]}. Did you mean {meant}?")


_SWITCH_ADVICE = "A switch takes no value: --display-reasoning turns one on, and --no-display-reasoning turns it off."


def _explain_unknown_command(word: str) -> str:
    if word.lower() in (*values.TRUE, *values.FALSE, "cursor"):
        return f"`{word}` is no command. {_SWITCH_ADVICE}"
    meant = slips.nearest(word, _COMMANDS, cutoff=0.6)
    advice = f"Did you mean `{meant}`?" if meant else f"{command('--help')} lists them."
    return f"Unknown command `{redact(word, ())[:40]}`. {advice}"


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, like every other error."""

    def error(self, message: str) -> NoReturn:
        advice = _SWITCH_ADVICE if "ignored explicit argument" in message else f"See {command('--help')}."
        raise SettingsError(f"{message}. {advice}")


def _help_of(name: str) -> str:
    shown = _COMMANDS[name]
    parser = argparse.ArgumentParser(
        usage=" ".join(filter(None, (program().replace("%", "%%"), name, shown.words, "[options] [settings]"))),
        description=shown.help,
        epilog=f"{command('--help')} lists all settings.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    _add_flags(parser, ("help", *shown.options))
    _add_flags(parser.add_argument_group("settings" if name else "common settings"), shown.settings)
    if not name:
        commands = "".join(f"\n  {other:<11}{one.help}" for other, one in _COMMANDS.items() if other)
        parser.description = f"{shown.help}\n\ncommands:{commands}"
        parser.epilog = "Each setting is also a key in the config file (some_name) and a variable (PROXY_SOME_NAME)."
        others = [key for key, item in DECLARATIONS.items() if item.has_flag and key not in shown.settings]
        _add_flags(parser.add_argument_group("other settings"), others)
    return parser.format_help()


def _add_flags(group: argparse._ActionsContainer, names: Collection[str]) -> None:
    for name in names:
        flag = sources.flag_of(name)
        if name in _OPTIONS:
            group.add_argument(*_SHORT_FLAGS.get(name, ()), flag, **_OPTIONS[name])
        elif name == "config":
            group.add_argument(flag, metavar="FILE", help=f"The config file. (default: ~/.{NAME}/config.yaml)")
        elif _is_switch(name):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=_help_of_setting(name))
        else:
            group.add_argument(flag, metavar="VALUE", help=_help_of_setting(name))


def _is_switch(name: str) -> bool:
    declaration = declaration_of(name)
    return bool(declaration and isinstance(declaration.default, bool))


def _help_of_setting(name: str) -> str:
    name = MISSPELLINGS.get(name, name)
    default = f" (default: {default_text(name)})" if default_text(name) else ""
    return (DECLARATIONS[name].help + default).replace("%", "%%")
