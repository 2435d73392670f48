"""Reads a request strictly. http.server accepts malformed headers, decodes no chunks and enforces no size."""

import re
from email.message import Message as Headers
from io import BufferedIOBase

from ..errors import ProxyError
from ..system.limits import MAX_HEADER_BYTES

_MAX_FRAMING_LINE = 1024
_MAX_TRAILERS = 32
_HEADER_OR_END = re.compile(rb"(?:[!-9;-~]+:[^\r\n\0]*)?\r?\n")


class HeadReader(BufferedIOBase):
    """Gives http.server the lines of one request's head.

    Its parser silently ignores every header after a malformed one. That could hide a tunnel's X-Forwarded-For, and
    the request would count as local.
    """

    def __init__(self, source: BufferedIOBase) -> None:
        self._source = source
        self._has_request_line = False
        self._room = MAX_HEADER_BYTES

    def readline(self, size: int | None = -1) -> bytes:
        line = self._source.readline(size)
        if self._has_request_line:
            self._room -= len(line)
            if self._room < 0:
                raise ProxyError(431, "malformed_http", f"The request's headers are over {MAX_HEADER_BYTES} bytes.")
            if not _HEADER_OR_END.fullmatch(line):
                raise ProxyError(400, "malformed_http", "A header of the request is not one line of `Name: value`.")
        self._has_request_line = True
        return line


def _malformed(problem: str) -> ProxyError:
    return ProxyError(400, "malformed_http", f"The request's body is malformed: {problem}.")


def _too_large(limit: int) -> ProxyError:
    return ProxyError(
        413,
        "request_too_large",
        f"The chat is larger than {limit} bytes, most likely because of earlier images, which are sent again with every"
        " message. Go back and edit a message from before them, or start a new chat. With a model that gets no images,"
        " such as deepseek-v4-pro, raising max_request_body_bytes works too.",
    )


def has_body(headers: Headers) -> bool:
    return "Transfer-Encoding" in headers or any(length != "0" for length in headers.get_all("Content-Length", []))


def declared_length(headers: Headers, limit: int) -> int | None:
    """The body's size, or None if it comes in chunks."""
    if str(headers.get("Content-Encoding", "identity")).strip().lower() != "identity":
        raise ProxyError(415, "compressed_body", "Send the request without compression (Content-Encoding).")
    lengths = {str(length).strip() for length in headers.get_all("Content-Length", [])}
    if encodings := headers.get_all("Transfer-Encoding"):
        if [str(encoding).strip().lower() for encoding in encodings] != ["chunked"] or lengths:
            raise _malformed("Transfer-Encoding must be `chunked`, and come without Content-Length")
        return None
    length = lengths.pop() if lengths else "0"
    if lengths or not re.fullmatch(r"[0-9]{1,30}", length):  # int() alone accepts -1, +5 and 1_0.
        raise _malformed("Content-Length must be one whole number")
    if int(length) > limit:
        raise _too_large(limit)
    return int(length)


def read_body(source: BufferedIOBase, length: int | None, limit: int) -> bytes:
    return _read_chunks(source, limit) if length is None else _read_exactly(source, length)


def _read_exactly(source: BufferedIOBase, length: int) -> bytes:
    data = source.read(length)
    if len(data) < length:
        raise _malformed("it ended early")
    return data


def _read_chunks(source: BufferedIOBase, limit: int) -> bytes:
    body = bytearray()
    while True:
        head = re.fullmatch(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n", source.readline(_MAX_FRAMING_LINE))
        if not head:
            raise _malformed("a chunk does not start with its size")
        if (size := int(head[1], 16)) == 0:
            break
        if len(body) + size > limit:
            raise _too_large(limit)
        body += _read_exactly(source, size)
        if source.readline(2) not in (b"\r\n", b"\n"):
            raise _malformed("a chunk is longer than its size")
    for _ in range(_MAX_TRAILERS):
        if source.readline(_MAX_FRAMING_LINE) in (b"\r\n", b"\n"):
            return bytes(body)
    raise _malformed("the last chunk is not followed by an empty line")
