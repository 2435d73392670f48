"""Custom tools, such as Cursor's ApplyPatch, which take free text.

DeepSeek sees a function with one string parameter. The client sees the bare text in `arguments`.
"""

import json
import re

from ..system.jsontext import JsonObject, parse_object, to_text

PARAMETER = "input"

_OPENING = rf'\s*\{{\s*"{PARAMETER}"\s*:\s*"'
# As much of a JSON string as can be decoded now. The first half of an emoji waits for what follows it.
_DECODABLE = (
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u.{4})))*"
)
_ESCAPES = r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+'


def schema(description: str) -> JsonObject:
    return {
        "type": "object",
        "properties": {PARAMETER: {"type": "string", "description": description}},
        "required": [PARAMETER],
    }


def wrap(text: str) -> str:
    return to_text({PARAMETER: text})


def is_wrapped(arguments: str) -> bool:
    value = parse_object(arguments)
    return len(value) == 1 and isinstance(value.get(PARAMETER), str)


def unwrap(arguments: str) -> str:
    unwrapper = Unwrapper()
    return unwrapper.feed(arguments) + unwrapper.finish()


class Unwrapper:
    """Turns `{"input": "..."}` into the bare text while it streams, wherever the pieces are cut."""

    def __init__(self) -> None:
        self._pending = ""
        self._is_in_text = False

    def feed(self, piece: str) -> str:
        self._pending += piece
        if not self._is_in_text:
            opening = re.match(_OPENING, self._pending)
            if not opening:
                return ""
            self._is_in_text, self._pending = True, self._pending[opening.end() :]
        ready = re.match(_DECODABLE, self._pending)
        assert ready  # It also matches nothing.
        self._pending = self._pending[ready.end() :]
        return str(json.loads(f'"{ready[0]}"', strict=False))

    def finish(self) -> str:
        """The rest of the text, where the model did not keep to the schema or to JSON."""
        pending, self._pending = self._pending, ""
        if self._is_in_text:
            if parse_object(f'{{"{PARAMETER}":"{pending}') and pending.startswith('"'):
                return ""
            # A bare quote or an unknown escape is part of the text.
            return re.sub(_ESCAPES, lambda run: json.loads(f'"{run[0]}"'), re.sub(r'"\s*\}?\s*\Z', "", pending))
        value = parse_object(pending)
        text = next(iter(value.values())) if len(value) == 1 else value.get(PARAMETER)
        return text if isinstance(text, str) else pending
