"""Takes each finished Outcome to the log, the totals, the trace folder and the status page's record of this run."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..chat import Caller, Profile
from ..clients.profiles import CURSOR
from ..errors import ProxyError, SetupError, UpstreamError
from ..models.plan import Plan
from ..models.routes import Route
from ..outcome import Attempt, Outcome
from ..settings.schema import Settings
from ..system.files import replace_private
from ..system.jsontext import JsonObject, as_text, parse_object, to_text, utf8
from ..system.terminal import UNCUT, printable, redact, shortened
from .budget import Budget, check_price
from .caches import KINDS, Chats, loss_of, title_of
from .costs import Prices, Tokens, charge_of, dollars, total
from .ledger import Ledger, Tally
from .traces import reply_json, write_trace

log = logging.getLogger(__name__)

_MAX_SUBJECT_CHARS = 250
_MAX_REMARK_CHARS = 5000
_MAX_NOTICE_CHARS = 800
_ARRIVAL_PRECISION = 60  # In seconds. Its file is not written more often, unless the address changes.
_PROVIDERS_CAUSES = ("key", "money", "quota", "address", "model", "down", "rate")  # Any chat there would meet these.
_ACCESS_CODES = ("access_denied", "missing_api_key", "invalid_api_key")
# Stop is no failure. The others have notices of their own, which stand for exactly as long as they are true.
_UNNOTED_CODES = ("client_left", "daily_budget", "store_unavailable", "shutting_down")


class Party(NamedTuple):
    """Whose failure it is. Each party has only its latest."""

    kind: str  # "provider", "callers" or "chats".
    name: str = ""  # A provider's is that of its route. The callers are "local" or "outside".


class Failure(NamedTuple):
    cause: str  # server/status/notices.py has the words for each.
    message: str
    at: float
    origin: str  # That of the caller who met it.
    route: Route | None = None  # It is set for a provider's, and so is the model's label.
    label: str = ""


class Arrival(NamedTuple):
    at: float = 0
    origin: str = ""  # The scheme and host by which the request came from outside.


class Activity:
    """What this run of the proxy has seen, for the status page. It outlives a change of the settings."""

    def __init__(self, ledger: Ledger, arrival_file: Path) -> None:
        self.chats = Chats(ledger)
        self.running: dict[Outcome, None] = {}  # A set that keeps its order.
        self.recent: deque[JsonObject] = deque(maxlen=50)  # Newest first.
        self.last_from_cursor: JsonObject | None = None
        self.failures: dict[Party, Failure] = {}
        self.tunnel_state: Callable[[], JsonObject] = dict  # The state is empty until a tunnel is started.
        self.settings_problem = ""  # Why the config file, as it is now, does not apply.
        self.arrival = self._written_arrival = _read_arrival(arrival_file)  # Cursor's last.
        self._arrival_file = arrival_file

    def note_arrival(self, arrival: Arrival) -> None:
        """It is kept in a file, so that after a restart the proxy knows whether Cursor has its present address."""
        self.arrival, written = arrival, self._written_arrival
        if arrival.origin != written.origin or arrival.at - written.at > _ARRIVAL_PRECISION:
            self._written_arrival = arrival
            with suppress(OSError):
                replace_private(self._arrival_file, json.dumps(arrival._asdict()).encode())

    def note_ending(self, outcome: Outcome, shown: Callable[[str], str], now: float) -> None:
        """A failure is over once a request that began after it has got further."""
        origin, callers = outcome.caller.origin, Party("callers", "local" if outcome.caller.is_local else "outside")
        if outcome.plan:
            self._end(callers, outcome)
        if not outcome.error:
            self._end(Party("chats"), outcome)

        # The last attempt at each provider counts, so one that has failed is named although its fallback answered.
        for name, attempt in {one.plan.route.name: one for one in (*outcome.asides, *outcome.attempts)}.items():
            failure, plan = attempt.failure, attempt.plan
            if failure and failure.cause in _PROVIDERS_CAUSES:
                noted = Failure(failure.cause, shown(failure.message), now, origin, plan.route, plan.label)
                self.failures[Party("provider", name)] = noted
            elif attempt.reply.has_started:
                self._end(Party("provider", name), outcome)

        if outcome.error and (cause := _cause_of(outcome.error, outcome)):
            party = callers if cause in ("path", "access") else Party("chats")
            self.failures[party] = Failure(cause, shown(outcome.error.message), now, origin)

    def forget_refusals(self) -> None:
        """What the proxy refused under the earlier settings may work under the new ones."""
        for party, failure in self.failures.copy().items():
            if failure.cause in ("access", "refused"):
                self.failures.pop(party, None)

    def _end(self, party: Party, outcome: Outcome) -> None:
        if (failure := self.failures.get(party)) and failure.at <= outcome.started_at:
            self.failures.pop(party, None)


class Accountant:
    """Knows of every chat request from `begin` to `record`, and of every other request that was refused."""

    def __init__(self, settings: Settings, ledger: Ledger, activity: Activity) -> None:
        self.ledger = ledger
        self.activity = activity
        self.prices = Prices(settings.prices_path)
        self.keeps_bodies = settings.verbose or bool(settings.trace_dir)
        self._settings = settings
        self._secrets = settings.secrets
        self._budget = Budget(settings.daily_budget_usd, ledger) if settings.daily_budget_usd else None
        if settings.trace_dir:
            try:
                settings.trace_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise SetupError(f"Cannot create {settings.trace_dir}: {error.strerror}. Check --trace-dir.") from None

    def begin(self, path: str, caller: Caller, profile: Profile) -> Outcome:
        outcome = Outcome(path, caller, profile, self.ledger.clock())
        outcome.check_budget = self.check_budget
        self.activity.running[outcome] = None
        return outcome

    def note_client(self, outcome: Outcome, profile: Profile) -> None:
        """Some clients can be told only by their prompt, so this follows the reading of the body."""
        outcome.profile = profile
        if profile == CURSOR:
            self.activity.note_arrival(Arrival(outcome.started_at, outcome.caller.origin))

    def check_budget(self, plan: Plan) -> None:
        if self._budget:
            check_price(plan, self.prices)
            self._budget.check()

    def running(self) -> list[JsonObject]:
        """The answers in progress, newest first."""
        return [self._heading(outcome) | _progress(outcome) for outcome in reversed(self.activity.running.copy())]

    def record_refusal(self, path: str, caller: Caller, profile: Profile, is_chat: bool, error: ProxyError) -> None:
        """For a request that the server refused before it reached the pipeline."""
        outcome = Outcome(path, caller, profile, self.ledger.clock(), is_chat)
        outcome.error = error
        self.note_client(outcome, profile)  # Even with a wrong API key or path, Cursor has found the address.
        self.record(outcome)

    def record(self, outcome: Outcome) -> None:
        seconds, activity = time.monotonic() - outcome.started_monotonic, self.activity
        tallies = self._tallies(outcome)
        for tally in tallies if outcome.is_chat else ():
            self.ledger.add(tally)

        remarks = self._shown("; ".join(outcome.remarks()), outcome, _MAX_REMARK_CHARS)
        row = self._heading(outcome) | _figures(outcome, tallies) | {"seconds": seconds, "remarks": remarks}
        activity.note_ending(outcome, lambda text: self._shown(text, outcome, _MAX_NOTICE_CHARS), self.ledger.clock())
        activity.running.pop(outcome, None)
        activity.recent.appendleft(row)
        if outcome.profile == CURSOR:
            activity.last_from_cursor = row

        self._write_trace(outcome, seconds)
        log.log(logging.WARNING if outcome.ending in ("failed", "refused") else logging.INFO, "%s", _line(outcome, row))
        self._log_bodies(outcome)
        if self._budget:
            self._budget.warn_if_near()

    def _tallies(self, outcome: Outcome) -> list[Tally]:
        """The request's own, at the model that answered, and then one for each attempt that it paid for at another."""
        last, plan, at = outcome.answering or outcome.sent, _plan_of(outcome), outcome.started_at
        blank = Tally(at, outcome.profile.name, outcome.ending, kind=plan.request.kind if plan else "chat")
        own = blank._replace(restored=outcome.restored, missing=outcome.missing)
        # Any caller can make a name up, so one gets a row only if it is priced or the backend has served it.
        if plan and (self.prices.has(plan.route, plan.model) or outcome.answering or (last and last.usage)):
            own = self._named(own, plan, outcome)
        if not (plan and outcome.restoration and (last or outcome.asides)):
            return [own]

        chats, charges, others = self.activity.chats, [], []
        before, step = chats.place(last or Attempt(plan, plan, {}), outcome.restoration, at)
        for attempt in outcome.attempts:
            is_own = attempt.plan.label == plan.label
            cached = step.paid_tokens if is_own else chats.place(attempt, outcome.restoration, at)[1].paid_tokens
            charge = charge_of(attempt, cached, self.prices, at)
            if charge and is_own:
                charges.append(charge)
            elif charge:
                failed = blank._replace(ending="failed", charges=[charge], chat=step.chat)
                others.append(self._named(failed, attempt.plan, outcome))
        for attempt in outcome.asides:
            if charge := charge_of(attempt, 0, self.prices, at):
                described = blank._replace(ending="answered", charges=[charge], chat=step.chat)
                others.append(self._named(described, attempt.plan, outcome))
        if not charges:
            return [own, *others]

        if loss := loss_of(before, step, charges, outcome.restoration.messages):
            loss = loss._replace(usd=self._extra_cost(plan, charges[0].tokens.prompt, loss.tokens, at))
        own = own._replace(
            charges=charges,
            chat=step.chat,
            effort=plan.thinking.effort or ("on" if plan.thinking.enabled else "off"),
            context_window=plan.window,
            step=chats.remember(step, charges, self.ledger.clock()),
            loss=loss,
            title=self._title(plan, outcome) if self._settings.chat_titles and own.kind != "summary" else None,
        )
        return [own, *others]

    def _extra_cost(self, plan: Plan, prompt: int, lost: int, at: float) -> float | None:
        """What lost tokens cost as misses, less what they would have as hits. The rate may depend on the prompt."""
        missed, hit = (
            self.prices.cost(plan.route, plan.model, Tokens(prompt - misses, misses), at, plan.request.caller)
            for misses in (lost, 0)
        )
        return None if missed is None or hit is None else missed - hit

    def _named(self, tally: Tally, plan: Plan, outcome: Outcome) -> Tally:
        model = printable(self._shown(plan.label, outcome, _MAX_SUBJECT_CHARS))
        return tally._replace(model=model, provider=plan.route.title)

    def _title(self, plan: Plan, outcome: Outcome) -> tuple[str, str]:
        return title_of(plan.messages, lambda text: utf8(redact(text, self._secrets_of(outcome))).decode())

    def _heading(self, outcome: Outcome) -> JsonObject:
        plan = _plan_of(outcome)
        roles = (KINDS.get(plan.request.kind), plan.is_fallback and "fallback") if plan else ()
        return {
            "started_at": outcome.started_at,
            "client": outcome.profile.name,
            "is_local": outcome.caller.is_local,
            "is_chat": outcome.is_chat,
            "subject": self._shown(plan.label if plan else outcome.path, outcome, _MAX_SUBJECT_CHARS),
            "role": ", ".join(role for role in roles if role),
        }

    def _shown(self, text: str, outcome: Outcome, limit: int) -> str:
        return shortened(redact(text, self._secrets_of(outcome)), limit)

    def _secrets_of(self, outcome: Outcome) -> tuple[str, ...]:
        # To a server that checks no API key, a client sends any word, such as "ollama", and that is no secret.
        key = outcome.caller.presented_key
        return self._secrets if key.isalpha() and len(key) < 16 else (key, *self._secrets)

    def _write_trace(self, outcome: Outcome, seconds: float) -> None:
        if self._settings.trace_dir and outcome.body:
            try:
                write_trace(outcome, self._settings.trace_dir, seconds, self._secrets_of(outcome))
            except (OSError, RecursionError) as error:
                log.warning("Cannot write this request's trace: %s.", error)

    def _log_bodies(self, outcome: Outcome) -> None:
        if self._settings.verbose and outcome.body:
            secrets = self._secrets_of(outcome)
            log.info("  request: %s", redact(outcome.body.decode(errors="replace"), secrets), extra=UNCUT)
            if outcome.sent:
                log.info("  upstream request: %s", redact(to_text(outcome.sent.body), secrets), extra=UNCUT)
            log.info("  reply: %s", redact(to_text(reply_json(outcome)), secrets), extra=UNCUT)


def _plan_of(outcome: Outcome) -> Plan | None:
    """That of the model which answered, or else which was asked last, or else which the user chose."""
    last = outcome.answering or outcome.sent
    return last.plan if last else outcome.plan


def _cause_of(error: ProxyError, outcome: Outcome) -> str:
    """The cause of a failure that is not a provider's. It is "" if the failure needs no notice."""
    if error.code == "not_found" and outcome.path.rstrip("/").endswith(("/completions", "/models")):
        return "path"  # Any other path is more likely a scanner's.
    if not outcome.is_chat or error.code in _UNNOTED_CODES:
        return ""
    if isinstance(error, UpstreamError) and error.cause in ("context", "filter"):
        return error.cause
    if isinstance(error, UpstreamError) and error.cause in _PROVIDERS_CAUSES and outcome.attempts:
        return ""
    if error.code in _ACCESS_CODES:
        return "access"
    return "reasoning" if error.status == 409 and outcome.ending == "refused" else outcome.ending


def _read_arrival(path: Path) -> Arrival:
    with suppress(OSError, TypeError, ValueError, KeyError):
        saved = parse_object(path.read_text(encoding="utf-8"))
        return Arrival(float(saved["at"]), as_text(saved["origin"]))
    return Arrival()


def _progress(outcome: Outcome) -> JsonObject:
    attempts = outcome.attempts[:]
    failed = [attempt for attempt in attempts[-2:] if attempt.failure and attempt.failure.transient]
    is_waiting = failed and (attempts[-1].failure or not attempts[-1].reply.has_started)
    return {
        "characters": sum(attempt.reply.size for attempt in attempts),
        "waits_for": attempts[-1].plan.route.title if is_waiting else "",
    }


def _figures(outcome: Outcome, tallies: list[Tally]) -> JsonObject:
    """What the log and the status page show of a finished request. Its cost is all that it paid for, at any model."""
    own, cost = tallies[0], sum(tally.cost_usd for tally in tallies)
    lost_cache = ""
    if own.loss:
        price = "" if own.loss.usd is None else f" ({dollars(own.loss.usd)} extra)"
        lost_cache = f"lost the cache for {own.loss.tokens:,} tokens{price}: {own.loss.words}"
    return {
        "status": outcome.status,
        "ending": own.ending,
        "chat": tallies[-1].chat or None,
        "tokens": total(own.charges),
        "is_estimate": any(charge.is_estimate for tally in tallies for charge in tally.charges),
        "restored": own.restored,
        "missing": own.missing,
        "cost_usd": None if own.is_unpriced and not cost else cost,
        "lost_cache": lost_cache,
    }


def _line(outcome: Outcome, row: JsonObject) -> str:
    line = f"{row['subject']} {outcome.status} {row['seconds']:.2f}s"
    if plan := _plan_of(outcome):
        rounds = [message.role for message in plan.request.messages].count("user")
        sent = plan.messages if outcome.sent and plan.route.provider.takes_reasoning else ()
        lengths = [len(message.reasoning) for message in sent if message.reasoning is not None]
        line += f" rounds={rounds} reasoning={len(lengths)}/{sum(lengths)}"
        line += f" restored={row['restored']} missing={row['missing']}"
    if row["chat"]:
        hits, misses, output = row["tokens"]
        line += f" cache={hits}/{misses} output={output}"
        line += "" if row["cost_usd"] is None else f" cost=${row['cost_usd']:.6f}"
        line += f"{' (estimated)' if row['is_estimate'] else ''} chat={row['chat']}"
    if row["role"]:
        line += f" ({row['role']})"
    notes = "; ".join(filter(None, (row["lost_cache"], row["remarks"])))
    return f"{line} | {notes}" if notes else line
