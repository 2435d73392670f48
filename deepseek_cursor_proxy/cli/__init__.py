"""The command line. Commands are imported when they run, so that the proxy starts quickly."""

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import SettingsError, SetupError, set_program
from ..settings import sources
from ..system import terminal
from ..system.invocation import as_typed
from .arguments import Arguments, parse


def main(arguments: Sequence[str] | None = None) -> int:
    terminal.set_up()
    if arguments is None:
        arguments = sys.argv[1:]
        set_program(as_typed())
    try:
        return _run(parse(arguments))
    except SetupError as error:
        print(f"error: {terminal.printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130


def _run(given: Arguments) -> int:
    flags, options = given.flags, given.options
    log_file = str(options["log_file"].absolute()) if "log_file" in options else ""
    if given.command in ("setup", "start", "restart") and "access_token" in flags:
        os.environ["PROXY_ACCESS_TOKEN"] = flags.pop("access_token")  # The new proxy inherits it, unseen by `ps`.
    match given.command:
        case "setup":
            from .setup import setup

            return setup(flags)
        case "start" | "restart":
            from .start import restart, start

            return start(flags, log_file) if given.command == "start" else restart(flags, log_file)
        case "status" | "stop":
            from .control import status, stop

            return status(flags, "json" in options) if given.command == "status" else stop(flags)
        case "logs":
            from .logs import logs

            return logs(flags, "follow" in options)
        case "config":
            from .config import config

            return config(given.words, flags)
        case "doctor":
            from .doctor import doctor

            return doctor(flags, options.get("url"))
        case "stats":
            from .control import mention_other_store
            from .stats import stats

            settings = sources.load(flags, os.environ)
            if "json" not in options:
                mention_other_store(flags, settings)
            return stats(settings, days=options.get("days", 0), as_json="json" in options, by_chat="chats" in options)
        case "autostart":
            from .autostart import Autostart

            return Autostart().run("".join(given.words), flags)
    if log_file:
        _log_to(Path(log_file))
    if "clear_reasoning_cache" in options or "reset_access" in options:
        from .control import erase

        return erase(flags, "clear_reasoning_cache" in options, "reset_access" in options)
    gc.disable()  # Imports make no garbage, so looking for it only delays the start. `serve` turns it on again.
    from .serve import serve

    return serve(flags, log_file)


def _log_to(path: Path) -> None:
    try:
        terminal.LogFile(path).write("")  # Later failures to write are silent, so that they stop no chat.
    except OSError as error:
        raise SettingsError(f"Cannot write the log file {path}: {error.strerror}.") from None
    terminal.set_up(path)
