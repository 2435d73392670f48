"""The restore stage: gives each turn of a request its reasoning back, and stores the reply that follows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from ..chat import Call, Caller, Message, Note, Reply, ignore
from ..clients import custom_tools
from ..errors import ProxyError
from ..models.plan import Plan
from ..settings.schema import Settings
from ..store import StoreUnavailable
from . import fingerprints, format_1, ladder, missing, pieces
from .fingerprints import Located, Position
from .ladder import EXACT, Restoration, StoredReply, Turn
from .stored import Notebook, Record, ReplyStore

_NO_KEY = " "  # Owns the chats of a proxy that holds only added providers' keys. No client can present it.

Latest = Callable[[], Reply | None]  # Gives a request's reply, once one of its attempts has begun to answer.
InProgress = dict[Latest, tuple[Plan, Position]]  # The requests that are still being answered.


class Restorer:
    """Joins the ladder, which is pure, with the store."""

    def __init__(self, store: ReplyStore, settings: Settings, in_progress: InProgress) -> None:
        self._store = store
        self._strategy = settings.missing_reasoning_strategy
        # After Stop, the next request can arrive before we notice that the client has left.
        self._in_progress = in_progress
        self._holds_keys = bool(settings.held_key or settings.added)
        self._held_scope = fingerprints.scope_of(settings.held_key or _NO_KEY)

    def restore(self, plan: Plan, note: Note = ignore, tell: Note = ignore) -> Restoration:
        if not plan.route.provider.takes_reasoning:
            return Restoration(plan.messages)
        try:
            return self._restore(plan, note, tell)
        except StoreUnavailable as error:  # This is no miss: the reasoning is probably still there.
            message = f"The proxy cannot read its store ({error}), so it sent nothing. Send the message again."
            return Restoration(plan.messages, refusal=ProxyError(503, "store_unavailable", message))

    def _restore(self, plan: Plan, note: Note, tell: Note) -> Restoration:
        # 1. Find each turn's stored reply.
        messages: Sequence[Message] = plan.messages
        located, turns = self._find(plan, messages)

        # 2. Undo what the client has merged or split. Turns that have come apart are sought anew.
        is_as_made = all(turn.rung is EXACT for turn in turns)
        if not is_as_made and len(divided := pieces.separated(messages, turns, self._store.find)) > len(messages):
            messages, (located, turns) = divided, self._find(plan, divided)
        self._store.note_use([turn.reply for turn in turns if turn.reply], _to_remember(turns))
        if not is_as_made:
            turns = pieces.joined(messages, turns)

        # 3. Give the matched turns their reasoning, and decide about those that are left without any.
        turns, verdict = ladder.restored(turns), missing.Verdict()
        if bare := [turn for turn in turns if not turn.reply and not (turn.message.reasoning or "").strip()]:
            verdict = self._judge(missing.with_unknown_ids_marked(bare, plan), messages, plan, note)
            missing.tell_of_gaps(turns, verdict, plan, tell)

        # 4. Put the turns back among the other messages. A piece that was joined to its turn is left out.
        final = {turn.at: turn.message for turn in (*turns, *verdict.turns)}
        kept = [final.get(at, one) for at, one in enumerate(messages) if at in final or one.role != "assistant"]
        return Restoration(tuple(kept), turns, located, verdict.lost, verdict.refusal)

    def _judge(self, bare: Sequence[Turn], messages: Sequence[Message], plan: Plan, note: Note) -> missing.Verdict:
        lost = self._not_let_go(missing.needing_reasoning(bare, messages, plan)) if plan.thinking.enabled else []
        verdict = missing.decide(bare, lost, messages, plan, self._strategy, note)
        if verdict.is_recovered:  # The marks have fingerprints of their own, so they hide no reasoning that turns up.
            self._store.save(Record(Message("assistant"), [_marks(turn)[0] for turn in lost]))
        return verdict

    def _find(self, plan: Plan, messages: Sequence[Message]) -> tuple[Located, list[Turn]]:
        caller, model_settings = plan.request.caller, f"{plan.model}\0{plan.thinking.effort or 'off'}"
        located = fingerprints.locate(messages, self._scope(caller), model_settings)
        turns = ladder.match_exactly(messages, located, self._store.find)
        if all(turn.reply for turn in turns):
            return located, turns

        # The client has changed something, or some turns are not ours, or they were made under an earlier API key.
        scopes = self._scopes(caller)
        for earlier_scope in scopes[1:]:
            turns = _also_at(turns, fingerprints.locate(messages, earlier_scope, model_settings))
        has_old_rows = self._store.has_format_1_rows()
        rungs = format_1.all_rungs(messages, turns, model_settings) if has_old_rows else ladder.LOWER_RUNGS
        if len(scopes) > 1:  # So far the first rung has run only under the present API key.
            rungs = (ladder.EXACT, *rungs)
        lookup = partial(self._store.find, in_progress=self._unsaved(scopes))
        turns = missing.with_foreign_marked(turns, messages, plan)
        for rung in rungs:
            turns = ladder.match_on(rung, turns, lookup)
        return located, turns

    def _unsaved(self, scopes: Sequence[bytes]) -> list[Record]:
        """Call this before querying: a reply that is saved in between is then in the result, the store, or both."""
        return [
            _record(reply, plan, position)
            for latest, (plan, position) in self._in_progress.copy().items()
            if (reply := latest()) and position.scope in scopes
        ]

    def _not_let_go(self, turns: Sequence[Turn]) -> list[Turn]:
        """`[recover]` stores a mark for each turn that it lets go. Finding one renews it, under the present API key."""
        found = self._store.find([mark for turn in turns for mark in _marks(turn)])
        lost, renewed = [], {}
        for turn in turns:
            if records := [record for mark in _marks(turn) for record in found.get(mark, ())]:
                renewed[_marks(turn)[0]] = records[-1]
            else:
                lost.append(turn)
        self._store.note_use(renewed.values(), {mark: one for mark, one in renewed.items() if mark not in found})
        return lost

    @contextmanager
    def saving(self, plan: Plan, restoration: Restoration, latest: Latest) -> Iterator[Callable[[], None]]:
        """Gives a function that stores the reply as far as it has come. Only its first call does anything."""

        def save() -> None:
            if latest in self._in_progress and (reply := latest()):  # A reply with nothing in it is not stored.
                self._store.save(_record(reply, *self._in_progress[latest]))
            self._in_progress.pop(latest, None)

        if restoration.located:
            self._in_progress[latest] = (plan, restoration.located.reply)
        try:
            yield save
        finally:
            self._in_progress.pop(latest, None)

    def notebook(self, caller: Caller) -> Notebook:
        return Notebook(self._store, self._scope(caller), partial(self._scopes, caller))

    def note_held_key(self) -> None:
        """Call this now and then. The replies of this API key are then still found once it has been replaced."""
        if self._holds_keys:
            with suppress(StoreUnavailable):
                self._store.note_held(self._held_scope)

    def _scope(self, caller: Caller) -> bytes:
        return fingerprints.scope_of(caller.forwarded_key) if caller.forwarded_key else self._held_scope

    def _scopes(self, caller: Caller) -> list[bytes]:
        """A forwarded API key owns only its own replies. The proxy owns those of every key that it has held."""
        return list(dict.fromkeys((self._scope(caller), *(() if caller.forwarded_key else self._store.held_scopes()))))


def stored_turn(reply: Reply, plan: Plan) -> Message:
    """The reply as it is stored, and as the ladder later finds it."""

    def as_it_will_return(call: Call) -> Call:
        if call.name in plan.tools.custom and not custom_tools.is_wrapped(call.arguments):
            return call._replace(arguments=custom_tools.wrap(custom_tools.unwrap(call.arguments)))
        return call

    turn = reply.turn()
    reasoning = turn.reasoning or ""
    if missing.PLACEHOLDER_START in reasoning:
        reasoning = missing.without_placeholders(reasoning)
    return turn._replace(reasoning=reasoning, calls=tuple(map(as_it_will_return, turn.calls)))


def _record(reply: Reply, plan: Plan, position: Position) -> Record:
    turn = stored_turn(reply, plan)
    own = fingerprints.of_reply(position, turn)  # The first is the exact one, which only the newest reply keeps.
    return Record(turn, own, is_interrupted=reply.finish in ("", "length"), replaces=own[0])


def _also_at(turns: Sequence[Turn], located: Located) -> list[Turn]:
    """The unmatched turns are to be sought at these positions too."""
    return [
        turn if turn.reply else turn._replace(positions=(*turn.positions, located.positions[turn.at])) for turn in turns
    ]


def _marks(turn: Turn) -> list[bytes]:
    return [fingerprints.as_recovered(position, turn.message) for position in turn.positions]


def _to_remember(turns: Sequence[Turn]) -> dict[bytes, StoredReply]:
    """New fingerprints for the replies that the next change to the history, or the end of an old key, would lose."""
    return {
        fingerprint: turn.reply
        for turn in turns
        if turn.reply and turn.rung and (turn.rung.is_remembered or turn.positions[1:])
        for fingerprint in fingerprints.of_matched(turn.positions[0], turn.message, turn.reply.turn)
    }
