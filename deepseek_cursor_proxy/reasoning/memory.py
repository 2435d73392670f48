"""Restores a request's reasoning before it goes upstream."""

from ..chat.reply import Reply
from ..chat.request import ChatRequest
from . import fingerprints, ladder, missing, pieces
from .fingerprints import Turn
from .ladder import Match, StoredReply
from .recorder import Recorder, record_of
from .store import ReplyStore, storable
from .tally import Tally


class Memory:
    def __init__(self, store: ReplyStore, strategy: str) -> None:
        self._store = store
        self._strategy = strategy
        # After Stop, the next request can arrive before we have noticed that the client left.
        self._in_progress: dict[Reply, Recorder] = {}

    def restore(self, request: ChatRequest, key: str, model_settings: str, thinks: bool, tally: Tally) -> Recorder:
        """Rewrite `request.messages`, and return what will record the reply."""
        messages = request.messages
        scope = fingerprints.scope_of(key)
        turns, next_position = fingerprints.locate(messages, scope)
        matches = ladder.climb(turns, model_settings, self._lookup)
        if pieces.separate([turn for turn in turns if turn.index not in matches], messages, self._lookup):
            turns, next_position = fingerprints.locate(messages, scope)
            matches = ladder.climb(turns, model_settings, self._lookup)
        self._store.note_use(matches.values())
        gone = pieces.rejoin(turns, matches, messages)
        turns = [turn for turn in turns if turn.index not in gone]
        unknown = _apply(turns, matches, tally)
        if unknown and thinks:
            self._fill(unknown, request, model_settings, tally)
        if gone:
            messages[:] = [message for index, message in enumerate(messages) if index not in gone]
        return Recorder(self._store, self._in_progress, next_position, model_settings, request.toolbox.custom)

    def _lookup(self, keys: list[bytes]) -> dict[bytes, list[StoredReply]]:
        in_progress = self._in_progress.copy()  # First, so that one being saved is seen here or there.
        found = self._store.find(keys)
        wanted = set(keys) if in_progress else set()
        for reply, recorder in in_progress.items():
            key = fingerprints.place_key(recorder.position)
            if key in wanted and reply.envelope is not None:
                found.setdefault(key, []).append(storable(recorder.turn(reply), interrupted=True))
        return found

    def _fill(self, unknown: list[Turn], request: ChatRequest, model_settings: str, tally: Tally) -> None:
        # Without tools the model reads only the reasoning that follows the last user message.
        users = (index for index, message in enumerate(request.messages) if message.role == "user")
        read_from = -1 if request.tools and request.tool_choice != "none" else max(users, default=-1)
        needed = [turn for turn in unknown if turn.index > read_from and missing.needs_reasoning(turn.message)]
        tally.missing = len(needed)
        for turn in unknown:
            turn.message.reasoning = ""
        if needed and missing.asks_to_recover(request.messages):
            self._store.save([record_of(turn, model_settings, at_place=False) for turn in needed])
            request.notes.append(f"{missing.RECOVER_COMMAND}: {len(needed)} turn(s) go on without reasoning")
        elif needed and self._strategy == "recover":
            request.notes.append(f"recovered: {len(needed)} turn(s) went up without reasoning")
        elif needed and self._strategy == "placeholder":
            for turn, placeholder in zip(needed, missing.placeholders(needed), strict=True):
                turn.message.reasoning = placeholder
                tally.reasoning_chars += len(placeholder)
            request.notes.append(f"{len(needed)} turn(s) went up with a placeholder for reasoning")
        elif needed:
            raise missing.refusal(needed)
        tally.reasoning_fields += len(unknown)


def _apply(turns: list[Turn], matches: dict[int, Match], tally: Tally) -> list[Turn]:
    """Put the matches in place, and return the turns that still have no reasoning."""
    unknown = []
    for turn in turns:
        message, match = turn.message, matches.get(turn.index)
        tally.rungs[turn.index] = match.rung if match else None
        if message.reasoning is not None:
            tally.reasoning_chars += len(message.reasoning)
        elif match:
            tally.restored += 1
            tally.reasoning_chars += match.reply.reasoning_chars
        else:
            unknown.append(turn)
        if match:
            ladder.restore(message, match)
    tally.reasoning_fields = len(turns) - len(unknown)
    return unknown
