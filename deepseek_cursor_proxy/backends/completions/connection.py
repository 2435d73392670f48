"""What lives long for one route: its sockets, and what it has told us. It outlives a change of the settings."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from ...chat import Caller, Deltas, Note
from ...errors import ProxyError, UpstreamError
from ...models.families import Family
from ...models.names import is_among
from ...models.plan import Lesson, Plan
from ...models.providers import DEEPSEEK
from ...models.routes import Route
from ...outcome import Attempt
from ...reasoning.fingerprints import typed_words
from ...system.cancellation import Cancellation
from ...system.connections import Pool
from ...system.jsontext import encode
from . import enquiries
from .enquiries import Balance
from .refusals import named_limit, refusal
from .stream import StreamReader

_CHAT_PATH = "/chat/completions"
# These are in seconds.
LESSON_LIFETIME = 3600  # A gateway's limit may be that of whichever host was up.
MODELS_PAUSE = 30  # Between two questions.
BALANCE_PAUSE = 300
_AFTER_FINISH = 5  # Only the usage and [DONE] are still to come.


class Diversion(NamedTuple):
    """A route's chats are going to its fallback."""

    model: str  # The fallback's label.
    since: float
    failed_at: float  # When the route itself last failed.
    used_at: float


class Connection:
    """Each value is replaced whole, so any thread may read it."""

    def __init__(self, route: Route, timeout: float) -> None:
        self.route = route
        self.pool = Pool(route.url, timeout)
        self.has_answered = False
        self.refuses_retired_names = route.provider is DEEPSEEK
        self.models: dict[str, int] = {}  # Each name that it has listed since the start, with its window or 0.
        self.balance: Balance | None = None
        self.balance_refusal: UpstreamError | None = None  # Why the last question got no balance.
        self.diversions: dict[bytes, Diversion] = {}  # By owner, because one's empty account is not another's.
        self._lessons: dict[str, tuple[Lesson, float]] = {}  # By model, each with the time at which it expires.
        self._finishing: frozenset[str] = frozenset()  # The models whose text is cut if it has no finish reason.
        self._asked_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def exchange(self, attempt: Attempt, cancellation: Cancellation, note: Note) -> Deltas:
        """One HTTP request, and its answer as deltas."""
        plan, route, reader = attempt.plan, attempt.plan.route, None
        # The user's first typed words stay the same while a client edits the context around them.
        typed = (typed_words(message) for message in plan.messages if message.role == "user")
        opening = next(filter(None, typed), "") if route.provider.session_header else ""
        headers = route.headers(route.api_key_for(plan.request.caller), opening)
        try:
            with self.pool.request("POST", _CHAT_PATH, headers, encode(attempt.body), cancellation) as exchange:
                response = exchange.response
                if response.status != 200:
                    raise refusal(response.status, exchange.body(), route, response.getheader("Retry-After"))
                attempt.is_accepted = True
                is_whole = not plan.request.stream or "json" in (response.getheader("Content-Type") or "")
                reader = StreamReader(route, plan.family, is_whole, note, plan.model in self._finishing)
                for delta in reader.read(exchange.blocks()):
                    yield delta
                    if reader.finish:
                        exchange.expect_end_within(_AFTER_FINISH)
        except ProxyError as error:
            is_full = isinstance(error, UpstreamError) and error.cause == "context"
            if is_full and (window := named_limit("window", error.message)):  # This is true even if nothing mends it.
                self._learn(plan.model, self.lesson(plan.model)._replace(window=window))
            if not (reader and reader.finish):  # After its finish, an answer is whole.
                if reader and error.__cause__:  # The network's failures name only an address.
                    error.message = f"{route.title} did not finish {plan.model}'s answer. {error}"
                raise
        assert reader
        if reader.finishes_text:
            self._finishing |= {plan.model}
        yield from reader.ending()

    def lesson(self, model: str) -> Lesson:
        lesson, expires_at = self._lessons.get(model, (Lesson(), 0))
        return lesson if time.time() < expires_at else Lesson()

    def _learn(self, model: str, lesson: Lesson) -> None:
        if lesson != self.lesson(model):  # Using a lesson does not renew it.
            self._lessons[model] = (lesson, time.time() + LESSON_LIFETIME)

    def record_answer(self, plan: Plan, tell: Note) -> None:
        """The model has begun to answer, so the provider has accepted whatever was mended."""
        self.has_answered = True
        if plan.lesson != Lesson():
            self._learn(plan.model, plan.lesson._replace(window=self.lesson(plan.model).window))
        if plan.model != plan.request.model.name:
            self.refuses_retired_names = True
        if plan.is_fallback and plan.other:
            tell(f"{plan.label} answers in place of {plan.other.label}, which has failed.")

    def follow_up(self, attempt: Attempt) -> None:
        """A request's last attempt here is over. Ask in the background for whatever it has put out of date."""
        caller, is_empty = attempt.plan.request.caller, bool(attempt.failure and attempt.failure.cause == "money")
        if is_empty or attempt.reply.has_started:
            is_contradicted = self.balance is not None and self.balance.is_usable == is_empty
            self.ask_for_balance(caller, is_urgent=is_contradicted or bool(self.balance_refusal))
        if self.route.provider.is_own:  # Its list may say how large its context is.
            self.ask_for_models(caller)

    def window(self, model: str, family: Family) -> int:
        """In tokens, or 0. A server of one's own has whatever context it was started with."""
        usual = 0 if self.route.is_own_server and self.route.provider.is_own else family.window
        return self.lesson(model).window or self.models.get(model) or usual

    def listed(self, caller: Caller, sought: str = "") -> Collection[str]:
        """The names that it lists, or none if that is not known."""
        if self.route.refusal_for(caller):
            return ()
        # An own server may have been restarted with the sought model. Its chat must not leave because of an old list.
        may_be_outdated = self.route.is_own_server and sought and not is_among(sought, self.models)
        if not self.models or may_be_outdated:
            return self.models if self._read_models(self.route.api_key_for(caller)) else ()
        self.ask_for_models(caller)
        return self.models

    def ask_for_models(self, caller: Caller = Caller()) -> None:
        self._in_background("models", MODELS_PAUSE, self._read_models, caller)

    def ask_for_balance(self, caller: Caller = Caller(), is_urgent: bool = False) -> None:
        """It is urgent when a chat has shown that the last reading is out of date."""
        if self.route.provider is DEEPSEEK:  # A gateway's balance may be in other units, or someone else's.
            self._in_background("balance", 0 if is_urgent else BALANCE_PAUSE, self._read_balance, caller)

    def _in_background(self, question: str, pause: float, read: Callable[[str], object], caller: Caller) -> None:
        """A forwarded API key is kept only until the answer has come."""
        with self._lock:
            if time.time() - self._asked_at.get(question, 0) < pause or self.route.refusal_for(caller):
                return
            self._asked_at[question] = time.time()
        threading.Thread(target=read, args=(self.route.api_key_for(caller),), daemon=True).start()

    def _read_models(self, api_key: str) -> bool:
        self._asked_at["models"] = time.time()
        with suppress(UpstreamError):
            self.models = self.models | enquiries.served_models(self.route, api_key, timeout=5)
            return True
        return False

    def _read_balance(self, api_key: str) -> None:
        try:
            self.balance, self.balance_refusal = enquiries.balance(self.route, api_key) or self.balance, None
        except UpstreamError as error:  # The last balance stands, with the time at which it was read.
            self.balance_refusal = error.with_traceback(None)
