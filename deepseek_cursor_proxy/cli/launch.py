"""How a proxy is started: the one value that `start`, `setup`, autostart and a running proxy's file share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import NAME, SettingsError, command, config_command, program
from ..settings import slips, sources
from ..settings.routes import offer_of
from ..settings.schema import Settings, declaration_of
from ..system.invocation import PROGRAM_VARIABLE
from ..system.processes import path_folders
from ..usage.costs import Prices
from .arguments import spelled

# Variables that are no settings, but that the proxy or its helpers read.
_PATH_VARIABLES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CURSOR_SDK_BRIDGE_BIN")
_OTHER_VARIABLES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "NODE_USE_ENV_PROXY", "SSL_CERT_DIR"),
    *("XDG_CONFIG_HOME", "NGROK_AUTHTOKEN", "CURSOR_BACKEND_URL"),
)
_TUNNEL_FLAGS = {"tunnel", "ngrok"}


def own_folder() -> Path:
    return Path.home() / f".{NAME}"


def default_log() -> Path:
    """Of a proxy that runs without a terminal."""
    return own_folder() / "proxy.log"


def checked(settings: Settings) -> Settings:
    """It raises for whatever slip a start would find in them, so that no proxy is stopped in vain."""
    offer_of(settings)
    Prices(settings.prices_path)
    return settings


class Launch(NamedTuple):
    """All that a proxy gets from whoever starts it. It holds no secret, so it can be saved."""

    flags: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}
    withheld: Mapping[str, str] = {}  # The secrets that it got too, each with the flag or variable that gave it.
    folder: str = "."  # Where it reads .env. It is "" if no such file gave it anything.
    log_file: str = ""  # It is "" for one that writes to its terminal.

    @property
    def log_path(self) -> Path:
        """Where it logs when it runs in the background."""
        return Path(self.log_file or default_log())

    def settings(self, environment: Mapping[str, str], text: str | None = None, is_quiet: bool = True) -> Settings:
        """`environment` gives the secrets, and `text` stands for the config file's. No file is created."""
        environment = {**environment, **self.variables}
        if text is None:
            text = sources.read_text(sources.config_path(self.flags, environment))
        folder = Path(self.folder) if self.folder else None
        return sources.load(self.flags, environment, text, is_quiet=is_quiet, folder=folder)

    def arguments(self) -> list[str]:
        return [*spelled(self.flags), f"--log-file={self.log_path}"]

    def with_flags(self, flags: Mapping[str, str]) -> "Launch":
        """These win over its own. Two flags name the tunnel, and either replaces both."""
        replaced = _TUNNEL_FLAGS if _TUNNEL_FLAGS & flags.keys() else set()
        kept = {name: text for name, text in self.flags.items() if name not in replaced}
        return self._replace(flags={**kept, **flags})

    def without(self, where: str) -> "Launch":
        """Without this flag or variable, so that the config file decides its setting."""
        return self._replace(
            flags={name: text for name, text in self.flags.items() if sources.flag_of(name) != where},
            variables={name: text for name, text in self.variables.items() if name != where},
        )

    def renewed(self, flags: Mapping[str, str]) -> "Launch":
        """As this process would repeat it: its variables and these flags win.

        It raises if a secret would be lost, since a proxy without its access_token would let strangers in.
        """
        environment = {**self.variables, **{name: text for name, text in os.environ.items() if text}}
        environment["PATH"] = os.pathsep.join((os.environ.get("PATH", ""), self.variables.get("PATH", "")))
        wanted = self.with_flags(flags)._replace(variables={})
        settings = wanted.settings(environment)
        launch = wanted.frozen(settings, environment)
        for key, where in self.withheld.items():
            if key not in settings.origins and key not in environment:
                how = f"Save it with {config_command(key)}" if declaration_of(key) else "Set it in this terminal"
                raise SettingsError(
                    f"The running proxy has a secret from {where}, so a new one would lack its {key}. Nothing was"
                    f" changed. {how}, and try again. To do without it, run {command('stop')} first."
                )
        return launch

    def frozen(self, settings: Settings, environment: Mapping[str, str]) -> "Launch":
        """What gave these settings, in a form that gives them again in another folder and another environment."""
        variables, withheld = _other_variables(environment)
        flags, values = dict(self.flags), settings.by_key()
        for key, entry in settings.origins.items():
            if entry.source in ("file", "default"):
                continue
            if slips.checked_declaration(key, entry.where).is_secret:
                withheld[key] = entry.where
                flags.pop(key, None)
            elif entry.source == "variable":
                is_path = isinstance(values.get(key), Path)
                variables[entry.where] = str(values[key]) if is_path else environment[entry.where]
            elif entry.source == "flag" and isinstance(values.get(key), Path):
                flags[key] = str(values[key])
        if sources.named_config(flags, environment):
            flags["config"] = str(settings.config_path)
        reads_dotenv = any(entry.source == "dotenv" for entry in settings.origins.values())
        folder = os.path.abspath(self.folder) if reads_dotenv else ""
        return Launch({name: text for name, text in flags.items() if text}, variables, withheld, folder, self.log_file)


def _other_variables(environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that are no settings: those to save, and those that hold a secret."""
    saved = {"PATH": os.pathsep.join(path_folders(environment)), PROGRAM_VARIABLE: program()}
    withheld = {}
    for name, value in environment.items():
        if name.upper() not in (*_OTHER_VARIABLES, *_PATH_VARIABLES) or not value:
            continue
        if name == "NGROK_AUTHTOKEN" or (name.upper().endswith("_PROXY") and "@" in value):
            withheld[name] = name
        elif name in _PATH_VARIABLES and (name != "CURSOR_SDK_BRIDGE_BIN" or os.path.dirname(value)):
            saved[name] = os.path.abspath(os.path.expanduser(value))  # The bridge's bare name is sought on PATH.
        else:
            saved[name] = value
    return saved, withheld
