"""The bridge's wire protocol: Connect with JSON over HTTP/1.1."""

import struct
from collections.abc import Iterable, Iterator

from ...errors import UpstreamError
from ...system.jsontext import JsonObject, as_text, encode, member, parse_object
from ...system.limits import MAX_REPLY_SIZE

_HEAD = struct.Struct(">BI")  # Flags and length.
_LAST_FRAME = 0x02
# For each of Connect's codes: the status, the cause as backends/completions/refusals.py names it, and advice.
_FAILURES = {
    "unauthenticated": (401, "key", " -- Check CURSOR_API_KEY."),
    "invalid_argument": (400, "", ""),
    "permission_denied": (403, "", ""),
    "resource_exhausted": (429, "quota", " -- Wait, or choose a cheaper model, such as composer-2.5:fast=false."),
}


def frame(message: JsonObject) -> bytes:
    payload = encode(message)
    return _HEAD.pack(0, len(payload)) + payload


def read_frames(blocks: Iterable[bytes]) -> Iterator[JsonObject]:
    pending = bytearray()
    for block in blocks:
        pending += block
        while len(pending) >= _HEAD.size:
            flags, size = _HEAD.unpack_from(pending)
            if size > MAX_REPLY_SIZE:
                raise UpstreamError("The Cursor bridge sent a message of more than 32 MiB.")
            if len(pending) < _HEAD.size + size:
                break
            message = parse_object(pending[_HEAD.size : _HEAD.size + size].decode(errors="replace"))
            del pending[: _HEAD.size + size]
            if not flags & _LAST_FRAME:
                yield message
            elif error := member(message, "error"):  # A stream has HTTP status 200 even when it fails.
                raise failure(as_text(error.get("code")), as_text(error.get("message")))
            else:
                return


def failure(code: str, message: str) -> UpstreamError:
    status, cause, advice = _FAILURES.get(code, (502, "down", ""))
    error = UpstreamError(f"Cursor: {message[:2000] or code or 'no details'}{advice}", status=status)
    error.cause = cause
    return error
