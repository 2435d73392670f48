"""Everything that is known about one request, and its trace: what the client sent, the backend got, and replied."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from .chat import Attempt, Plan, Profile, Reply
from .errors import ClientLeft, ProxyError, redact
from .models.routes import Caller
from .reasoning.restore import Restoration
from .system.files import create_private
from .system.jsontext import JsonObject, parse_object, utf8


@dataclass(eq=False)
class Outcome:
    """The value that each stage of one request returned. Only `pipeline` sets them, as far as the request comes."""

    path: str  # With its method, and without a query.
    caller: Caller
    profile: Profile
    started_at: float
    is_chat: bool = True  # It was sent to the chat route, even if it was then refused.
    started_monotonic: float = field(default_factory=time.monotonic)
    body: bytes = b""  # It is kept only for `verbose` and traces.
    plan: Plan | None = None
    restoration: Restoration | None = None
    reply: Reply | None = None
    error: ProxyError | None = None

    @property
    def sent(self) -> Attempt | None:
        return self.reply.last_attempt if self.reply else None

    @property
    def status(self) -> int:
        return self.error.status if self.error else 200

    @property
    def ending(self) -> str:
        """One of "answered", "stopped" (by the client), "refused" (by the proxy, with nothing sent) and "failed"."""
        if self.error is None:
            return "answered"
        if isinstance(self.error, ClientLeft):
            return "stopped"
        return "refused" if self.reply is None and self.status < 500 else "failed"

    @property
    def restored(self) -> int:
        return sum([turn.message.is_restored for turn in self.restoration.turns]) if self.restoration else 0

    @property
    def missing(self) -> int:
        return self.restoration.missing if self.restoration else 0

    def remarks(self) -> list[str]:
        """The notes of all stages, each of them once, and then the error."""
        stages = (self.plan and self.plan.request, self.plan, self.restoration, self.reply)
        counts = Counter(note for stage in stages if stage for note in stage.notes)
        notes = [note if count == 1 else f"{note} ({count} times)" for note, count in counts.items()]
        return [*notes, self.error.message] if self.error else notes

    def reply_json(self) -> JsonObject | None:
        if self.reply is None or not self.reply.has_started:
            return None
        turn = self.reply.turn()
        return {
            "reasoning_content": turn.reasoning,
            "content": turn.text,
            "tool_calls": [call.as_json() for call in turn.calls],
            "finish_reason": self.reply.finish or None,
            "usage": self.reply.usage,
        }

    def write_trace(self, folder: Path, seconds: float, api_keys: Iterable[str]) -> None:
        started = datetime.fromtimestamp(self.started_at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        body, sent = self.body.decode(errors="replace"), self.sent.body if self.sent else {}
        # A repair may move messages, so each turn is given by its index in what the backend got, and by its calls.
        indexes = (index for index, item in enumerate(sent.get("messages", ())) if item["role"] == "assistant")
        turns = [
            {
                "upstream_message": next(indexes, None),
                "call_ids": [call.id for call in turn.message.calls],
                "rung": turn.rung.name if turn.rung else None,
            }
            for turn in (self.restoration.turns if self.restoration else ())
        ]
        trace = {
            "started_at": started,
            "seconds": round(seconds, 3),
            "route": self.path,
            "status": self.status,
            "remarks": self.remarks(),
            "turns": turns,
            "request": parse_object(body) or body,
            "upstream_request": sent or None,
            "reply": self.reply_json(),
        }
        text = redact(json.dumps(trace, ensure_ascii=False, indent=1), api_keys)
        create_private(folder / f"{started.replace(':', '')}-{secrets.token_hex(3)}.json", utf8(text))
