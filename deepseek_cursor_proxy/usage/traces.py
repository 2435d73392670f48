"""What the client sent, what the backend got, and what it replied: as a trace's file, or in the verbose log."""

import json
import logging
import secrets
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from ..outcome import Outcome
from ..system.files import create_private
from ..system.jsontext import JsonObject, parse_object, to_text, utf8
from ..system.terminal import UNCUT, redact

log = logging.getLogger(__name__)


def log_bodies(outcome: Outcome, api_keys: Sequence[str]) -> None:
    log.info("  request: %s", redact(outcome.body.decode(errors="replace"), api_keys), extra=UNCUT)
    if outcome.sent:
        log.info("  upstream request: %s", redact(to_text(outcome.sent.body), api_keys), extra=UNCUT)
    log.info("  reply: %s", redact(to_text(_reply_json(outcome)), api_keys), extra=UNCUT)


def _reply_json(outcome: Outcome) -> JsonObject | None:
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


def write(outcome: Outcome, folder: Path, seconds: float, api_keys: Sequence[str]) -> None:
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
        "remarks": [redact(remark, api_keys) for remark in outcome.remarks()],
        "turns": turns,
        "request": parse_object(body) or body,
        "upstream_request": sent or None,
        "reply": _reply_json(outcome),
    }
    # A client may send a stand-in such as 123456, and a chat that has this number means something else by it.
    unmistakable = [key for key in api_keys if len(key) >= 16 or not key.isalnum()]
    try:
        text = json.dumps(_redacted(trace, unmistakable), ensure_ascii=False, indent=1)
        create_private(folder / f"{started.replace(':', '')}-{secrets.token_hex(3)}.json", utf8(text))
    except (OSError, RecursionError) as error:
        log.warning("Cannot write this request's trace: %s.", error)


def _redacted(value: object, api_keys: Sequence[str]) -> object:
    """Each text is redacted by itself, so that no number or escape of the JSON around it is taken for an API key."""
    if isinstance(value, dict):
        return {redact(name, api_keys): _redacted(member, api_keys) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, api_keys) for item in value]
    return redact(value, api_keys) if isinstance(value, str) else value
