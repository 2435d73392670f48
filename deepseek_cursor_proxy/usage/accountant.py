"""Takes each finished Outcome to the log, the totals, the status page's list and the trace folder."""

import logging
import time
from dataclasses import replace

from ..chat import Caller, Profile
from ..clients.profiles import CURSOR
from ..errors import ProxyError, SetupError
from ..models.plan import Plan
from ..outcome import Attempt, Outcome
from ..settings.schema import Settings
from ..system.jsontext import JsonObject, to_text, utf8
from ..system.terminal import UNCUT, printable, redact, shortened
from .activity import Activity, Arrival
from .budget import Budget
from .caches import loss_of, title_of
from .costs import charge_of, dollars, total
from .ledger import UNANSWERED, Entry, Ledger
from .prices import Prices, Tokens
from .traces import reply_json, write_trace

log = logging.getLogger(__name__)

_MAX_SUBJECT_CHARS = 250
_MAX_REMARK_CHARS = 5000
_MAX_NOTICE_CHARS = 800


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
            self._budget.check()

    def running(self) -> list[JsonObject]:
        """The answers in progress, newest first."""
        return [
            self._heading(outcome) | {"characters": sum(attempt.reply.size for attempt in outcome.attempts)}
            for outcome in reversed(self.activity.running.copy())
        ]

    def record_refusal(self, path: str, caller: Caller, profile: Profile, is_chat: bool, error: ProxyError) -> None:
        """For a request that the web layer refused before it reached the pipeline."""
        outcome = Outcome(path, caller, profile, self.ledger.clock(), is_chat)
        outcome.error = error
        self.record(outcome)

    def record(self, outcome: Outcome) -> None:
        seconds, activity = time.monotonic() - outcome.started_monotonic, self.activity
        entries = self._entries(outcome)
        for entry in entries if outcome.is_chat else ():
            self.ledger.add(entry)
        remarks = self._shown("; ".join(outcome.remarks()), outcome, _MAX_REMARK_CHARS)
        summary: JsonObject = (
            self._heading(outcome) | _summary(outcome, entries) | {"seconds": seconds, "remarks": remarks}
        )
        activity.note_ending(outcome, self._shown(str(outcome.error), outcome, _MAX_NOTICE_CHARS), self.ledger.clock())
        activity.running.pop(outcome, None)
        activity.recent.appendleft(summary)
        if outcome.profile == CURSOR:
            activity.last_from_cursor = summary
        self._write_trace(outcome, seconds)
        notes = "; ".join(filter(None, (summary["lost_cache"], remarks)))
        level = logging.WARNING if outcome.ending in ("failed", "refused") else logging.INFO
        log.log(level, "%s %s%s", summary["subject"], _figures(outcome, summary), notes and f" | {notes}")
        self._log_bodies(outcome)
        for entry in entries:
            if self._budget:
                self._budget.warn_after(entry)

    def _entries(self, outcome: Outcome) -> list[Entry]:
        """The request's own, and then one for each description of an image that it paid for."""
        last, at = outcome.answering or outcome.sent, outcome.started_at
        plan = last.plan if last else outcome.plan
        entry = Entry(
            at, UNANSWERED, outcome.profile.name, outcome.ending, restored=outcome.restored, missing=outcome.missing
        )
        # Any caller can make a name up, so one gets a row only if it is priced or the backend has served it.
        if plan and (self.prices.has(plan.route, plan.model) or outcome.answering or (last and last.usage)):
            entry = replace(entry, model=self._name(plan, outcome), provider=plan.route.title)
        if not (plan and outcome.restoration and (last or outcome.asides)):
            return [entry]
        link = self.activity.chats.link(last or Attempt(plan, plan, {}), outcome.restoration, at)
        charges = list(filter(None, (charge_of(one, link.cached_prompt, self.prices, at) for one in outcome.attempts)))
        asides = []
        for attempt in outcome.asides:
            if charge := charge_of(attempt, 0, self.prices, at):
                name, provider = self._name(attempt.plan, outcome), attempt.plan.route.title
                asides.append(Entry(at, name, entry.client, "answered", [charge], provider, chat=link.chat))
        if charges:
            if loss := loss_of(link, charges):
                # A loss costs what its tokens cost as misses, less what they would have cost as hits.
                loss = loss._replace(
                    usd=self.prices.cost(plan.route, plan.model, Tokens(-loss.tokens, loss.tokens), at)
                )
            step = self.activity.chats.remember(link, charges, self.ledger.clock())
            effort = plan.thinking.effort or ("on" if plan.thinking.enabled else "off")
            title = self._title(plan, outcome) if self._settings.chat_titles else None
            entry = replace(entry, charges=charges, effort=effort, chat=link.chat, step=step, loss=loss, title=title)
        return [entry, *asides]

    def _name(self, plan: Plan, outcome: Outcome) -> str:
        return printable(self._shown(plan.label, outcome, _MAX_SUBJECT_CHARS))

    def _title(self, plan: Plan, outcome: Outcome) -> tuple[str, str]:
        return title_of(plan.messages, lambda text: utf8(redact(text, self._secrets_of(outcome))).decode())

    def _heading(self, outcome: Outcome) -> JsonObject:
        return {
            "started_at": outcome.started_at,
            "client": outcome.profile.name,
            "is_local": outcome.caller.is_local,
            "is_chat": outcome.is_chat,
            "subject": self._shown(outcome.plan.label if outcome.plan else outcome.path, outcome, _MAX_SUBJECT_CHARS),
        }

    def _shown(self, text: str, outcome: Outcome, limit: int) -> str:
        return shortened(redact(text, self._secrets_of(outcome)), limit)

    def _secrets_of(self, outcome: Outcome) -> tuple[str, ...]:
        # Where the proxy holds the API key, a client sends any word, such as "deepseek", and that is no secret.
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


def _summary(outcome: Outcome, entries: list[Entry]) -> JsonObject:
    """What the log and the status page show of a finished request. Its cost includes the descriptions of images."""
    entry, cost = entries[0], sum(one.cost_usd for one in entries)
    lost_cache = ""
    if entry.loss:
        price = "" if entry.loss.usd is None else f" ({dollars(entry.loss.usd)} extra)"
        lost_cache = f"lost the cache for {entry.loss.tokens:,} tokens{price}: {entry.loss.words}"
    return {
        "status": outcome.status,
        "code": outcome.error.code if outcome.error else None,
        "ending": entry.ending,
        "chat": entries[-1].chat or None,
        "tokens": total(entry.charges),
        "is_estimate": any(charge.is_estimate for one in entries for charge in one.charges),
        "restored": entry.restored,
        "missing": entry.missing,
        "cost_usd": None if entry.is_unpriced and not cost else cost,
        "lost_cache": lost_cache,
    }


def _figures(outcome: Outcome, summary: JsonObject) -> str:
    figures = f"{outcome.status} {summary['seconds']:.2f}s"
    if outcome.plan:
        rounds = [message.role for message in outcome.plan.messages].count("user")
        sent = outcome.sent.plan.messages if outcome.sent and outcome.plan.route.provider.takes_reasoning else ()
        lengths = [len(message.reasoning) for message in sent if message.reasoning is not None]
        figures += f" rounds={rounds} reasoning={len(lengths)}/{sum(lengths)}"
        figures += f" restored={summary['restored']} missing={summary['missing']}"
    if summary["chat"]:
        hits, misses, output = summary["tokens"]
        figures += f" cache={hits}/{misses} output={output}"
        figures += "" if summary["cost_usd"] is None else f" cost=${summary['cost_usd']:.6f}"
        figures += f"{' (estimated)' if summary['is_estimate'] else ''} chat={summary['chat']}"
    return figures
