"""A request's trace: what the client sent, what the backend got, and what it replied."""

import json
import secrets
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from ..outcome import Outcome
from ..system.files import create_private
from ..system.jsontext import JsonObject, parse_object, utf8
from ..system.terminal import redact


def reply_json(outcome: Outcome) -> JsonObject | None:
    if not outcome.answering:
        return None
    reply = outcome.answering.reply
    turn = reply.turn()
    return {
        "reasoning_content": turn.reasoning,
        "content": turn.text,
        "tool_calls": [call.as_json() for call in turn.calls],
        "finish_reason": reply.finish or None,
        "usage": reply.usage,
    }


def write_trace(outcome: Outcome, folder: Path, seconds: float, api_keys: Iterable[str]) -> None:
    started = datetime.fromtimestamp(outcome.started_at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    body, sent = outcome.body.decode(errors="replace"), outcome.sent.body if outcome.sent else {}
    # A repair may move messages, so each turn is given by its index in what the backend got, and by its calls.
    indexes = (index for index, item in enumerate(sent.get("messages", ())) if item["role"] == "assistant")
    turns = [
        {
            "upstream_message": next(indexes, None),
            "call_ids": [call.id for call in turn.message.calls],
            "rung": turn.rung.name if turn.rung else None,
        }
        for turn in (outcome.restoration.turns if outcome.restoration else ())
    ]
    trace = {
        "started_at": started,
        "seconds": round(seconds, 3),
        "route": outcome.path,
        "status": outcome.status,
        "remarks": outcome.remarks(),
        "turns": turns,
        "request": parse_object(body) or body,
        "upstream_request": sent or None,
        "reply": reply_json(outcome),
    }
    text = redact(json.dumps(trace, ensure_ascii=False, indent=1), api_keys)
    create_private(folder / f"{started.replace(':', '')}-{secrets.token_hex(3)}.json", utf8(text))
