"""Keeps a tunnel program running, and says what its URL is or why there is none."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from typing import NamedTuple

from ...errors import command
from ...settings.schema import TUNNELS
from ...system import processes
from ...system.jsontext import JsonObject
from . import Report, Target, TunnelProgram

log = logging.getLogger(__name__)

PROGRAMS: dict[str, TunnelProgram] = {name: import_module(f".{name}", __package__).PROGRAM for name in TUNNELS}

# A tunnel program does not get the variables whose names end like this.
_SECRET_ENDINGS = ("_API_KEY", "_ACCESS_TOKEN", "_BEARER_TOKEN", "_EXTRA_HEADERS")


def explain_missing(kind: str) -> str:
    advice = f"{PROGRAMS[kind].how_to_install} {command('setup')} helps with that."
    if other := next((name for name in PROGRAMS if name != kind and processes.find_program(name)), None):
        advice = f"{other} is: start with `--tunnel {other}`, or run {command('setup')}."
    return processes.explain_missing(kind, advice)


class Waits(NamedTuple):
    """The supervisor's times, in seconds. Tests pass shorter ones."""

    tick: float = 0.1  # How often it looks at what the program's log has said.
    check: float = 5  # How often it asks the program whether an open tunnel still works.
    slow_start: float = 15  # A start that takes longer gets a warning.
    start: float = 30  # A program that has no URL after this long is restarted.
    reconnect: float = 30  # So is one that has lost its connection for this long. A restart may change the URL.
    first_backoff: float = 0.25
    max_backoff: float = 30
    ask_soon: float = 120  # When it first asks about the month's allowance, and again until the answer is good.
    ask_rarely: float = 3600  # How often it asks after that. Each question uses one request of the allowance.


class Tunnel:
    """One public URL, kept open by a thread of its own until `close`.

    `announce` is given each new URL, and whether it replaces another.
    """

    def __init__(
        self,
        kind: str,
        fixed_url: str | None,
        target: Target,
        announce: Callable[[str, bool], None],
        waits: Waits = Waits(),  # noqa: B008
    ) -> None:
        self._state: JsonObject = {"kind": kind, "state": "starting", "url": "", "problem": "", "since": 0, "link": ""}
        self._is_used_up = False
        self._program = PROGRAMS[kind]
        self._fixed_url = fixed_url
        self._target = target
        self._announce = announce
        self._waits = waits
        self._report = Report()  # Of the running program. Only the thread that reads its log replaces it.
        self._failed_starts = 0
        self._announced_url = ""
        self._logged_problems: deque[str] = deque(maxlen=8)  # A night without a network must not fill the log.
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()
        # The answer may take long, and neither a restart nor `close` should wait for it.
        threading.Thread(target=self._ask_about_allowance, daemon=True).start()

    @property
    def state(self) -> JsonObject:
        """Any thread may read it.

        Its `state` is "starting" before the first URL, "open" while the `url` works, "restarting" after a `problem`
        that may pass, and "failed" after one that needs the user. `since` is when the URL first opened.
        While it has a `link`, it waits for the user to switch something on there.
        `is_used_up` is true when the service itself has said that the month's allowance is spent.
        """
        return self._state | {"is_used_up": self._is_used_up}

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _supervise(self) -> None:
        pause = 0.0
        while self._state["state"] != "failed" and not self._stopping.wait(pause):
            started_at = time.monotonic()
            self._run_program()
            has_lasted = time.monotonic() - started_at > self._waits.max_backoff
            pause = min(pause * 2, self._waits.max_backoff) if pause and not has_lasted else self._waits.first_backoff

    def _run_program(self) -> None:
        program = self._program
        path = processes.find_program(program.name)
        if not path:
            return self._cannot_run(explain_missing(program.name))
        environment = {name: value for name, value in os.environ.items() if not name.endswith(_SECRET_ENDINGS)}
        self._report = Report()
        try:
            arguments = program.arguments(self._target, self._fixed_url, self._failed_starts)
            helper = processes.Helper([path, *arguments], environment, self._read_line)
        except OSError as error:
            return self._cannot_run(f"Cannot run {path}: {error}. {program.how_to_install}")
        with closing(helper):
            if not self._watch(helper):
                self._failed_starts += 1
            if self._report.is_fatal:
                self._give_up(self._report.problem)
            elif self._report.link:  # It has shown the link and left. Each new start asks whether the user is done.
                self._note_link(self._report)
            elif not self._stopping.is_set():
                what = "has stopped" if helper.has_ended.is_set() else "cannot connect"
                self._note_problem("restarting", f"{what}, and will be started again.")

    def _read_line(self, line: str) -> None:
        report = self._program.read_line(line, self._report)
        if report.is_used_up != self._report.is_used_up:
            self._is_used_up = bool(report.is_used_up)
        self._report = report

    def _ask_about_allowance(self) -> None:
        pause = self._waits.ask_soon
        while not self._stopping.wait(pause):
            answer = self._program.is_used_up(self._state["url"])
            if answer is not None:
                self._is_used_up = answer
            pause = self._waits.ask_rarely if answer is False else self._waits.ask_soon

    def _watch(self, helper: processes.Helper) -> bool:
        """Keep `state` true until the program has to end. Return whether its tunnel was ever open."""
        waits, last_report = self._waits, self._report
        checked_at = worked_at = time.monotonic()
        was_open = api_knows_url = False
        while not self._stopping.wait(waits.tick):
            report, is_open, now = self._report, self._state["state"] == "open", time.monotonic()
            if helper.has_ended.is_set() or report.is_fatal or report.needs_restart:
                break
            if is_open and report == last_report and now - checked_at < waits.check:
                continue
            last_report, checked_at = report, now
            url = self._program.public_url(report.api, self._target.port) if report.api else ""
            api_knows_url = api_knows_url or bool(url)
            if not api_knows_url and report.is_connected:  # ngrok's `web_addr: false` turns its API off.
                url = report.url
            if url and report.is_connected is not False:
                self._note_url(url)
                was_open = True
            elif report.link:
                worked_at = now  # The time for a start begins when the user is done.
                self._note_link(report)
            elif is_open:
                worked_at = now  # Not the time of the last check: the machine may have slept since then.
                self._note_problem("restarting", "has lost its connection. It is restarted unless it reconnects soon.")
            elif now - worked_at > (waits.reconnect if was_open else waits.start):
                break
            elif now - worked_at > waits.slow_start and not was_open:
                self._note_problem(self._state["state"], "has no URL yet, and keeps trying.")
        return was_open

    def _note_url(self, url: str) -> None:
        if url == self._state["url"]:
            return
        since = self._state["since"] if url == self._announced_url else time.time()
        self._state = self._state | {"state": "open", "url": url, "problem": "", "since": since, "link": ""}
        self._logged_problems.clear()
        if url == self._announced_url:
            log.info("The tunnel is open again at the same URL.")
        else:
            self._announce(url, bool(self._announced_url))
        self._announced_url = url

    def _note_link(self, report: Report) -> None:
        self._note_no_url("starting", report.problem, report.link)

    def _note_problem(self, state: str, what_happened: str) -> None:
        self._note_no_url(state, f"{self._program.name} {what_happened} {self._report.problem}".strip())

    def _cannot_run(self, problem: str) -> None:
        """A program that has worked is more likely being upgraded than gone."""
        if self._announced_url:
            self._note_no_url("restarting", f"{problem} The proxy keeps looking for it.")
        else:
            self._give_up(problem)

    def _give_up(self, problem: str) -> None:
        self._note_no_url("failed", f"{problem} Then run {command('restart')}. Until then the proxy serves locally.")

    def _note_no_url(self, state: str, problem: str, link: str = "") -> None:
        self._state = self._state | {"state": state, "url": "", "problem": problem, "link": link}
        if problem not in self._logged_problems:
            self._logged_problems.append(problem)
            log.warning("No public URL for Cursor: %s", problem)
