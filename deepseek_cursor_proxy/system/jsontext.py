"""JSON and UTF-8 as DeepSeek's parser wants them: no NaN, no infinity and no half of an emoji."""

import codecs
import json
import math
from collections.abc import Mapping
from typing import Any

JsonObject = dict[str, Any]


def _replace_halves(error: UnicodeError) -> tuple[bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "\ufffd".encode() * (error.end - error.start), error.end


codecs.register_error("replace_halves", _replace_halves)


def utf8(text: str) -> bytes:
    """Encode text. Half an emoji, left where a tool's output was cut short, becomes U+FFFD."""
    return text.encode("utf-8", "replace_halves")


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:20]} is not a finite number")
    return number


_decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)

to_text = _encoder.encode
# ASCII escapes let the two halves of a cut emoji reach a client, which joins them.
to_ascii = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def parse(text: str) -> Any:
    """Parse JSON. Every kind of bad input is a ValueError."""
    try:
        return _decoder.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_object(text: str) -> JsonObject:
    """The JSON object in `text`, or an empty one if `text` is anything else."""
    try:
        value = parse(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def member(source: JsonObject, name: str) -> JsonObject:
    """An object inside another program's JSON, or an empty one."""
    value = source.get(name)
    return value if isinstance(value, dict) else {}


def members(source: JsonObject, name: str) -> list[JsonObject]:
    """The objects in an array inside another program's JSON."""
    values = source.get(name)
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def merged(base: JsonObject, added: Mapping[str, Any]) -> JsonObject:
    """`added` wins, but where both have an object under one name, the fields of both are kept."""
    return base | {
        name: merged(base[name], value) if isinstance(base.get(name), dict) and isinstance(value, dict) else value
        for name, value in added.items()
    }


def as_text(value: object) -> str:
    """Text from a value of any type. In a history, refusing an odd one would end the chat for good."""
    if isinstance(value, str):
        return value
    return "" if value is None else to_text(value)


def encode(value: object) -> bytes:
    """As UTF-8. ASCII escapes would make a Chinese chat 39% larger, and it is uploaded with every step."""
    return utf8(to_text(value))


def is_deeper_than(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True
