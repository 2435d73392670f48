"""The text of one run: what the bridge cannot do for a client, and the restarts that it hides.

If its connection to Cursor's service breaks, the bridge runs the turn again and sends the text again, without a mark.
So a restart can be told only by the text: a piece begins as the whole answer began.
"""

import re
from collections.abc import Sequence

from ...errors import UpstreamError
from ...system.jsontext import parse

_OPENING = 24  # In characters. This much of the answer's start must come again, or all that was sent if that is less.
_FEWEST_LETTERS = 6  # Different ones in that opening. With fewer, it may be a ruler or a row of digits.
_LONG_PASSAGE = 40
_FENCED = re.compile(r"\s*(`{3,})(?:json)?\s*(.*?)\s*\1\s*", re.DOTALL | re.IGNORECASE)


class Answer:
    """Collects the pieces. Of a stream it passes on as much as no `stop` string and no JSON fence can take back."""

    def __init__(self, stops: Sequence[str], is_json: bool, is_streamed: bool) -> None:
        self.has_stopped = False  # One of the `stop` strings has come.
        self._stops = stops
        self._is_json = is_json
        self._flows = is_streamed and not is_json
        self._pieces: list[tuple[str, bool]] = []  # Each with whether a thought came just before it.
        self._held = ""
        self._passed = 0

    def add(self, piece: str, follows_thought: bool) -> str:
        """Return what can be passed on now."""
        if self.has_stopped or not piece:
            return ""
        self._pieces.append((piece, follows_thought))
        text = self._held + piece
        self.has_stopped = any(stop in text for stop in self._stops)
        free = 0 if self.has_stopped else max(len(text) - max(map(len, self._stops), default=1) + 1, 0)
        self._held, self._passed = text[free:], self._passed + free * self._flows
        return text[:free] if self._flows else ""

    def end(self, last_block: str) -> tuple[str, str]:
        """The whole answer, and the part of it that is still to be passed on. `last_block` is the bridge's result."""
        text = "".join(piece for piece, _ in self._pieces)
        if last_block.startswith(text) and not self.has_stopped:
            text = last_block
        start, is_certain = self._last_restart(text)
        if start and (self._flows or not is_certain):
            message = "Cursor restarted its answer midway, so the text is garbled. Send the message again."
            raise UpstreamError(message, transient=False)
        text = text[start:]
        text = text[: min((text.index(stop) for stop in self._stops if stop in text), default=len(text))]
        return (text := _without_fence(text) if self._is_json else text), text[self._passed :]

    def _last_restart(self, text: str) -> tuple[int, bool]:
        """Where the answer began again, or 0, and whether a thought there makes that place certain."""
        found, at = (0, False), 0
        for piece, follows_thought in self._pieces:
            opening = text[: min(at, _OPENING)]
            if len(set(filter(str.isalpha, opening))) >= _FEWEST_LETTERS and text.startswith(opening, at):
                # An answer may repeat itself on purpose. It then does so after a space, a quote or the like.
                is_glued = text[at - 1].isalnum() or text[at - 1] in ".!?"
                is_replay = at >= _LONG_PASSAGE and text.startswith(text[:at], at) and text.count(opening) == 2
                if follows_thought or is_glued or (is_replay and text[2 * at :].strip()):
                    found = (at, follows_thought)
            at += len(piece)
        return found


def _without_fence(text: str) -> str:
    fenced = _FENCED.fullmatch(text)
    try:
        return fenced[2] if fenced and parse(fenced[2]) is not None else text
    except ValueError:
        return text
