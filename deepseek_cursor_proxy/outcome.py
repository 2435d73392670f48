"""Everything that is known about one request: the one home of its notes and its attempts."""

import time
from collections import Counter
from collections.abc import Callable

from .chat import Caller, Profile, Reply
from .errors import ClientLeft, ProxyError, UpstreamError
from .models.plan import Plan
from .reasoning.ladder import Restoration
from .system.jsontext import JsonObject

_ODD_FINISHES = {
    "length": "the answer was cut off at the token limit",
    "content_filter": "the provider's content filter cut the answer off",
}


class Attempt:
    """One time that a model was asked. Its backend fills it in as it runs, so one that is cut short still counts."""

    def __init__(self, base_plan: Plan, plan: Plan, body: JsonObject) -> None:
        self.base_plan = base_plan  # A Retry starts from this.
        self.plan = plan  # As it was sent, after the BEFORE repairs.
        self.body = body  # Only the latest attempt keeps it, because it holds the whole chat.
        self.reply = Reply(plan.memo)
        self.error: ProxyError | None = None
        self.is_accepted = False  # The provider has answered 200.
        self.began_at = self.ended_at = time.monotonic()

    @property
    def failure(self) -> UpstreamError | None:
        """Its error, if that is the provider's. Stop, a stall and a shutdown are not, and nothing follows them."""
        return self.error if isinstance(self.error, UpstreamError) else None

    @property
    def usage(self) -> JsonObject | None:
        return self.reply.usage or (self.failure.usage if self.failure else None)

    @property
    def is_billed(self) -> bool:
        """A provider bills what it has accepted and not then refused, and probably also what we hang up on."""
        if self.usage or self.reply.has_started or isinstance(self.error, ClientLeft):
            return True
        return self.is_accepted and not (self.failure and self.failure.is_refusal)


class Outcome:
    """What each stage of one request has returned or remarked, as far as the request has come."""

    def __init__(self, path: str, caller: Caller, profile: Profile, started_at: float, is_chat: bool = True) -> None:
        self.path = path  # With its method, and without a query.
        self.caller = caller
        self.profile = profile
        self.started_at = started_at
        self.is_chat = is_chat  # It was sent to the chat endpoint, even if it was then refused.
        self.started_monotonic = time.monotonic()
        self.body = b""  # It is kept only for `verbose` and traces.
        self.plan: Plan | None = None  # For the model that the user chose.
        self.restoration: Restoration | None = None
        self.attempts: list[Attempt] = []
        self.asides: list[Attempt] = []  # Those that only described an image.
        self.error: ProxyError | None = None
        self.notes: Counter[str] = Counter()  # For the log.
        self.notices: list[str] = []  # For the mirror, which takes them out when it shows them.
        self.check_budget: Callable[[Plan], None] = lambda plan: None  # It raises if this plan may not be paid for.
        self._told: set[str] = set()

    def note(self, sentence: str) -> None:
        """Say this in the log, once."""
        self.notes.setdefault(sentence, 1)

    def tell(self, sentence: str) -> None:
        """Say this in the thinking block, once. It goes out with the next delta, and only to a client with a mirror."""
        if sentence not in self._told:
            self._told.add(sentence)
            self.notices.append(sentence)

    def begin(self, base_plan: Plan, plan: Plan, body: JsonObject) -> Attempt:
        if any(earlier.reply.has_started for earlier in self.attempts):
            plan = plan._replace(memo=plan.memo._replace(follows_other_reasoning=True))
        if self.attempts:
            self.attempts[-1].body = {}
        self.attempts.append(Attempt(base_plan, plan, body))
        return self.attempts[-1]

    @property
    def sent(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def answering(self) -> Attempt | None:
        """The last attempt that gave any output. Its reply is the turn that is stored."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.reply.has_started), None)

    def reply(self) -> Reply | None:
        return self.answering.reply if self.answering else None

    @property
    def status(self) -> int:
        return self.error.status if self.error else 200

    @property
    def ending(self) -> str:
        """One of "answered", "stopped" (by the client), "refused" (by the proxy, with nothing sent) and "failed"."""
        if self.error is None:
            return "answered"
        if isinstance(self.error, ClientLeft):
            return "stopped"
        return "refused" if not self.attempts and self.status < 500 else "failed"

    @property
    def restored(self) -> int:
        return sum([turn.message.is_restored for turn in self.restoration.turns]) if self.restoration else 0

    @property
    def missing(self) -> int:
        return self.restoration.missing if self.restoration else 0

    def remarks(self) -> list[str]:
        """The notes, and then the error or whatever was odd about the ending."""
        notes = [note if count == 1 else f"{note} ({count} times)" for note, count in self.notes.items()]
        if self.error or not self.sent:
            return [*notes, self.error.message] if self.error else notes
        reply = self.sent.reply
        if reply.finish not in ("stop", "tool_calls"):
            unknown = f"the answer may be cut off, because it ended with the unknown reason {reply.finish[:40]}"
            return [*notes, _ODD_FINISHES.get(reply.finish, unknown)]
        return notes if reply.has_answer else [*notes, "the model gave no answer"]
