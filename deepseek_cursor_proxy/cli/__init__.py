"""The command line. Commands are imported when they run, so that the proxy starts quickly."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .. import __version__
from ..errors import SettingsError, SetupError, config_command
from ..settings import sources, values
from ..settings.formats import key_of
from ..settings.schema import DECLARATIONS, MISSPELLINGS, Settings, declaration_of, default_text
from ..system import terminal

log = logging.getLogger(__name__)

_PROGRAM = "deepseek-cursor-proxy"
_COMMON_SETTINGS = (
    "config",
    "model",
    "reasoning_effort",
    "display_reasoning",
    "daily_budget_usd",
    "tunnel",
    "port",
    "backend",
    "verbose",
)


class _Command(NamedTuple):
    """A subcommand. It takes the flag of every setting, but its help lists only those in `settings`."""

    usage: str
    help: str
    settings: tuple[str, ...]


_COMMANDS = {
    "setup": _Command("[settings]", "Set everything up, step by step. Run it again to change something.", ("config",)),
    "status": _Command("[--json]", "Show whether the proxy runs, what to enter in Cursor, and any problem.", ("port",)),
    "stop": _Command("", "Stop the running proxy, after its running answers.", ("port",)),
    "config": _Command(
        "[set KEY [VALUE] | unset KEY]", "Show the settings, or change one. A secret's value is asked for.", ("config",)
    ),
    "doctor": _Command(
        "[--url URL] [settings]",
        "Check each step from Cursor to the model.",
        ("config", "port", "model", "backend"),
    ),
    "stats": _Command(
        "[--days N] [--chats] [--json] [settings]",
        "Show usage and estimated cost.",
        ("config", "reasoning_content_path"),
    ),
    "autostart": _Command(
        "[on | off] [settings]",
        "Start the proxy whenever you log in. `on` saves the settings that you give it.",
        ("config", "port", "tunnel"),
    ),
}


def _days(text: str) -> int:
    try:
        return values.whole_number(1, 10_000)(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# The options that are no settings: the commands that each belongs to ("" is the proxy itself), and how it is parsed.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "clear_reasoning_cache": ("", {"action": "store_true", "help": "Forget all stored reasoning, and exit."}),
    "reset_access": ("", {"action": "store_true", "help": "Forget who may use the public URL, and exit."}),
    "log_file": ("", {"type": values.path, "metavar": "FILE", "help": "Write all output to a file of bounded size."}),
    "url": ("doctor", {"help": "Check this Base URL, exactly as entered in Cursor."}),
    "days": ("stats", {"type": _days, "metavar": "N", "help": "Only the last N days."}),
    "chats": ("stats", {"action": "store_true", "help": "List the most expensive recent chats."}),
    "json": ("stats status", {"action": "store_true", "help": "Print JSON."}),
}


def main(arguments: Sequence[str] | None = None) -> int:
    terminal.set_up()
    try:
        return _run(parse(sys.argv[1:] if arguments is None else arguments))
    except SetupError as error:
        print(f"error: {terminal.printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """The `command`, and only those options and settings that were given. They may stand before or after it."""
    arguments = [argument for argument in arguments if argument != "--"]
    _refuse_unknown_flags(arguments)
    arguments, display = _without_display_value(arguments)
    given = vars(_parser(arguments).parse_args(arguments)) | display
    for name, (owner, _) in _OPTIONS.items():
        if name not in given or _belongs(owner, given["command"]):
            continue
        flag = sources.flag_of(name)
        if not owner:
            raise SettingsError(f"{flag} does not work with `{given['command']}`. Use it without a command.")
        log.warning("%s is ignored: it belongs to the command `%s`.", flag, owner.split()[0])
    for name, declaration in DECLARATIONS.items():
        if name in given and not declaration.has_flag:
            raise SettingsError(
                f"A key in a flag shows in process lists. Run {config_command(name)}, or set PROXY_{name.upper()}."
            )
    return given


def _without_display_value(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """argparse lets a switch take no value, and --display-reasoning is the one switch that may have one."""
    for at, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        value = value if equals else "".join(arguments[at + 1 : at + 2])
        if flag == "--display-reasoning" and (equals or value in ("true", "false", "cursor")):
            return [*arguments[:at], *arguments[at + (1 if equals else 2) :]], {"display_reasoning": value}
    return list(arguments), {}


def _run(given: dict[str, Any]) -> int:
    flags = {name: str(given[name]) for name in (*DECLARATIONS, *MISSPELLINGS, "config") if name in given}

    def load(text: str | None = None) -> Settings:
        return sources.load(flags, os.environ, text)

    if "log_file" in given:
        _log_to(given["log_file"])
    match given["command"]:
        case "setup":
            from .setup import setup

            return setup(flags)
        case "status" | "stop" as command:
            from . import control

            return control.status(flags, "json" in given) if command == "status" else control.stop(flags)
        case "config":
            from .config import config

            return config(given["words"], flags)
        case "doctor":
            from .doctor import doctor

            return doctor(flags, given.get("url"))
        case "stats":
            from .stats import stats

            return stats(load(), days=given.get("days", 0), as_json="json" in given, by_chat="chats" in given)
        case "autostart":
            from .autostart import Autostart

            return Autostart().run(given["action"], flags)
    if "clear_reasoning_cache" in given or "reset_access" in given:
        from . import control

        settings = load()
        if "clear_reasoning_cache" in given:
            control.clear_reasoning(settings)
        if "reset_access" in given:
            control.reset_access(settings)
        control.warn_of_another_store(flags, settings)
        return 0
    from .serve import serve

    return serve(load)


def _belongs(owners: str, command: str | None) -> bool:
    return command in owners.split() if owners else command is None


def _log_to(path: Path) -> None:
    try:
        terminal.LogFile(path).write("")  # Later failures to write are silent, so that they stop no chat.
    except OSError as error:
        raise SettingsError(f"Cannot write the log file {path}: {error.strerror}.") from None
    terminal.set_up(path.absolute())


def _refuse_unknown_flags(arguments: Sequence[str]) -> None:
    """argparse would take the value after a misspelt flag for a command, and complain about that instead."""
    switches = [*MISSPELLINGS, *(name for name, item in DECLARATIONS.items() if isinstance(item.default, bool))]
    names = ("help", "version", "config", *_OPTIONS, *DECLARATIONS, *MISSPELLINGS, *(f"no_{n}" for n in switches))
    known = list(map(sources.flag_of, names))
    for argument in arguments:
        flag = argument.partition("=")[0]
        is_flag = flag.startswith("-") and flag.lstrip("-")[:1].isalpha() and " " not in flag
        if is_flag and declaration_of(key := key_of(flag.lstrip("-"))) and "." in key:
            raise SettingsError(f"An added provider's settings have no flags. Run {config_command(key)}.")
        if is_flag and flag not in (*known, "-h"):
            raise SettingsError(f"Unknown flag {flag[:40]}. Did you mean {sources.nearest(flag, known)}?")


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, like every other error."""

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. See `{self.prog} --help`.")


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    # Without defaults, a command's parser cannot overwrite a flag that stood before the command.
    common: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}
    parser = _Parser(
        prog=_PROGRAM,
        usage="%(prog)s [COMMAND] [settings]",
        description="Use DeepSeek's thinking models in Cursor. Without a command it runs the proxy. Begin with setup.",
        epilog="Each setting is also a key in the config file (some_name) and a variable (PROXY_SOME_NAME).",
        **common,
    )
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", prog=_PROGRAM)
    _add_options(parser, None)
    _add_settings(parser.add_argument_group("common settings"), _COMMON_SETTINGS)
    other_settings = [name for name in (*DECLARATIONS, *MISSPELLINGS) if name not in _COMMON_SETTINGS]
    _add_settings(parser.add_argument_group("other settings"), other_settings)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            usage=f"%(prog)s {command.usage}",
            help=command.help,
            description=command.help,
            epilog=f"`{_PROGRAM} --help` lists all settings.",
            **common,
        )
        if name not in arguments:
            continue  # Adding every flag to every command would slow each start.
        if name == "autostart":
            help = "Leave it out to see whether autostart is on."
            subparser.add_argument("action", nargs="?", choices=("on", "off"), default=None, help=help)
        if name == "config":
            subparser.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)
        _add_options(subparser, name)
        _add_settings(subparser.add_argument_group("settings"), command.settings)
        hidden = [other for other in ("config", *DECLARATIONS, *MISSPELLINGS) if other not in command.settings]
        _add_settings(subparser, hidden, is_hidden=True)
    return parser


def _add_options(parser: argparse.ArgumentParser, command: str | None) -> None:
    help = argparse.SUPPRESS if command else "Show the version, and exit."
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}", help=help)
    for name, (owner, how) in _OPTIONS.items():
        options = how if _belongs(owner, command) else how | {"help": argparse.SUPPRESS}
        parser.add_argument(sources.flag_of(name), **options)


def _add_settings(group: argparse._ActionsContainer, names: Sequence[str], is_hidden: bool = False) -> None:
    for name in names:
        flag, declaration = sources.flag_of(name), DECLARATIONS.get(MISSPELLINGS.get(name, name))
        help = argparse.SUPPRESS if is_hidden else _help_of(name)
        if declaration and isinstance(declaration.default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help)
        else:
            group.add_argument(flag, metavar="VALUE" if declaration else "FILE", help=help)


def _help_of(name: str) -> str:
    if name == "config":
        return "The config file. (default: ~/.deepseek-cursor-proxy/config.yaml)"
    if name in MISSPELLINGS or not DECLARATIONS[name].has_flag:
        return argparse.SUPPRESS
    default = f" (default: {default_text(name)})" if default_text(name) else ""
    return (DECLARATIONS[name].help + default).replace("%", "%%")
