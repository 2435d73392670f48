"""Errors and response heads as bytes."""

import json
from collections.abc import Mapping
from http.client import responses

from ..errors import ProxyError

JSON = "application/json"
CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, POST, OPTIONS",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, *",  # The star does not cover Authorization.
}


def head(status: int, headers: Mapping[str, str]) -> bytes:
    """No header's value comes from a client or a backend, so none can hold a line break."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"HTTP/1.1 {status} {responses.get(status, 'Error')}\r\n{lines}\r\n".encode()


def error_json(error: ProxyError, is_cursor: bool = False) -> tuple[int, str]:
    status = error.status
    kind = "api_error" if status >= 500 else "invalid_request_error"
    details = {"message": error.message, "type": kind, "param": None, "code": error.code, **error.fields}
    if is_cursor and (status == 429 or status >= 500):
        # Cursor replaces these with a false rate-limit text. It does the same for some types and codes.
        message = f"{error.message} (HTTP {status})".replace("overloaded_error", "overloaded").replace(
            "rate_limit_error", "rate limit"
        )
        status, details = (
            400,
            {
                "message": message,
                "type": "invalid_request_error",
                "param": None,
                "code": "invalid_request_error",
            },
        )
    return status, json.dumps({"error": details})
