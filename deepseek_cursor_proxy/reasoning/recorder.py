"""Stores the reply to one request, under the keys by which the ladder will seek it."""

from ..chat.dialects import custom
from ..chat.reply import Reply
from ..chat.request import Call, Message
from . import fingerprints, missing
from .fingerprints import Position, Turn
from .store import Record, ReplyStore, storable


def record_of(turn: Turn, model_settings: str, at_place: bool = True, interrupted: bool = False) -> Record:
    keys = fingerprints.portable_keys(turn)
    if at_place:
        keys.append(fingerprints.place_key(turn.position))
    return Record(storable(turn.message, interrupted), keys, fingerprints.exact_key(turn, model_settings))


class Recorder:
    def __init__(
        self,
        store: ReplyStore,
        in_progress: dict[Reply, "Recorder"],
        position: Position,
        model_settings: str,
        custom_tools: frozenset[str],
    ) -> None:
        self.position = position
        self._store = store
        self._in_progress = in_progress
        self._model_settings = model_settings
        self._custom_tools = custom_tools

    def begin(self, reply: Reply) -> None:
        self._in_progress[reply] = self

    def save(self, reply: Reply) -> None:
        """Store the reply as far as it has come. Only the first call does anything."""
        if reply not in self._in_progress:
            return
        try:
            if reply.envelope is not None:
                turn = Turn(-1, self.turn(reply), self.position)
                self._store.save([record_of(turn, self._model_settings, interrupted=reply.finish in ("", "length"))])
        finally:
            del self._in_progress[reply]

    def turn(self, reply: Reply) -> Message:
        turn = reply.turn()
        turn.reasoning = missing.without_placeholders(turn.reasoning or "")
        turn.calls = [self._as_it_will_return(call) for call in turn.calls]
        return turn

    def _as_it_will_return(self, call: Call) -> Call:
        if call.name in self._custom_tools and not custom.is_wrapped(call.arguments):
            return call._replace(arguments=custom.wrap(custom.unwrap(call.arguments)))
        return call
