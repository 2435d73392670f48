"""Every failure that a user can meet. A message says what happened and what to do next."""

from collections.abc import Mapping

NAME = "deepseek-cursor-proxy"
_program = NAME


class SetupError(Exception):
    """Ends a command with one message on the terminal."""

    exit_status = 1


class SettingsError(SetupError):
    exit_status = 2


class CheckFailed(SetupError):
    """A check of `doctor` or `setup` failed. The message names the cause and what to do."""


class CheckSkipped(Exception):
    """A check cannot run yet. The message says what it needs."""


class ProxyError(Exception):
    """Ends one request. clients/replies.py renders it as OpenAI-shaped JSON."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        fields: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status = status
        self.code = code
        self.message = message
        self.fields = dict(fields or {})  # Further members of the JSON `error` object.
        self.headers = dict(headers or {})

    def __str__(self) -> str:
        return self.message


class BadRequest(ProxyError):
    """A field of the request is malformed, or asks for what cannot be done."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(400, "invalid_request", f"`{field}` {problem}", fields={"param": field})
        self.field = field
        self.problem = problem

    def inside(self, parent: str) -> "BadRequest":
        return BadRequest(f"{parent}.{self.field}", self.problem)


class UpstreamError(ProxyError):
    """The backend failed. `transient` says whether the same request might succeed in a moment."""

    def __init__(
        self, message: str, *, status: int = 502, transient: bool = True, usage: dict[str, object] | None = None
    ) -> None:
        super().__init__(status, "upstream_error", message)
        self.transient = transient
        self.retry_after = 0.0
        self.usage = usage  # A failed answer may be billed too.
        self.is_refusal = False  # The provider said no, so it bills nothing.
        self.cause = "down" if transient and status >= 500 else ""  # One of those in backends/completions/refusals.py.


class ClientLeft(ProxyError):
    """The user pressed Stop, or the tunnel broke. 499 is nginx's number for it, and is only logged."""

    def __init__(self) -> None:
        super().__init__(499, "client_left", "The client left before the answer ended.")


def set_program(typed: str) -> None:
    """The command line says once how this user runs us, which may be with Python and the zipapp."""
    global _program
    _program = typed


def program() -> str:
    return _program


def command(words: str = "") -> str:
    """How a message names one of our commands."""
    return f"`{f'{_program} {words}'.strip()}`"


def config_command(key: str, value: str = "") -> str:
    """How a message tells the user to change a setting. A secret has no value here, because the command asks for it."""
    return command(f"config set {key} {value}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
