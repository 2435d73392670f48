"""Works out what each finished request has cost, and gives that to the totals, the log and the status page."""

import logging
import time

from ..chat import Caller, Profile
from ..clients.profiles import CURSOR
from ..errors import ProxyError, SetupError
from ..models.plan import Plan
from ..outcome import Attempt, Outcome
from ..settings.schema import Settings
from ..system.jsontext import JsonObject, utf8
from ..system.terminal import printable, redact, shortened
from . import traces
from .activity import Activity, Arrival
from .budget import Budget
from .caches import KINDS, loss_of, title_of
from .costs import Prices, Tokens, charge_of, dollars, total
from .ledger import Ledger, Tally

log = logging.getLogger(__name__)

_MAX_SUBJECT_CHARS = 250
_MAX_REMARK_CHARS = 5000


class Accountant:
    """Knows of every chat request from `begin` to `record`, and of every other request that was refused."""

    def __init__(self, settings: Settings, ledger: Ledger, activity: Activity) -> None:
        self.ledger = ledger
        self.activity = activity
        self.prices = Prices(settings.prices_path)
        self.keeps_bodies = settings.verbose or bool(settings.trace_dir)
        self._settings = settings
        self._secrets = settings.secrets
        self._budget = Budget(settings.daily_budget_usd, ledger, self.prices) if settings.daily_budget_usd else None
        if settings.trace_dir:
            try:
                settings.trace_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise SetupError(f"Cannot create {settings.trace_dir}: {error.strerror}. Check --trace-dir.") from None

    def begin(self, path: str, caller: Caller, profile: Profile) -> Outcome:
        outcome = Outcome(path, caller, profile, self.ledger.clock())
        if self._budget:
            outcome.check_budget = self._budget.check
        self.activity.running[outcome] = None
        return outcome

    def note_client(self, outcome: Outcome, profile: Profile) -> None:
        """Some clients can be told only by their prompt, so this follows the reading of the body."""
        outcome.profile = profile
        if profile == CURSOR:
            self.activity.arrival = Arrival(outcome.started_at, outcome.caller.origin)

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
        seconds, secrets = time.monotonic() - outcome.started_monotonic, self._secrets_of(outcome)
        tallies = self._tallies(outcome)
        if outcome.is_chat:
            for tally in tallies:
                self.ledger.add(tally)

        remarks = self._shown("; ".join(outcome.remarks()), outcome, _MAX_REMARK_CHARS)
        row = self._heading(outcome) | _figures(outcome, tallies) | {"seconds": seconds, "remarks": remarks}
        activity = self.activity
        # Most requests neither meet a failure nor have one to end.
        if activity.failures or outcome.error or any(one.error for one in (*outcome.asides, *outcome.attempts)):
            activity.note_ending(outcome, secrets, self.ledger.clock())
        activity.running.pop(outcome, None)
        activity.recent.appendleft(row)
        if outcome.profile == CURSOR:
            activity.last_from_cursor = row

        if outcome.body and self._settings.trace_dir:
            traces.write(outcome, self._settings.trace_dir, seconds, secrets)
        log.log(logging.WARNING if outcome.ending in ("failed", "refused") else logging.INFO, "%s", _line(outcome, row))
        if outcome.body and self._settings.verbose:
            traces.log_bodies(outcome, secrets)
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


def _plan_of(outcome: Outcome) -> Plan | None:
    """That of the model which answered, or else which was asked last, or else which the user chose."""
    last = outcome.answering or outcome.sent
    return last.plan if last else outcome.plan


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
