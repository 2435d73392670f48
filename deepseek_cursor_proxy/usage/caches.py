"""Links each request to the one before it in its chat, and says why the context cache was lost between the two.

The request before this one is the request that produced the newest turn that the store matched. That needs no id from
the client, and holds for sub-agents and regenerated answers too. A prompt is kept as short hashes, never as text.
"""

import hashlib
import re
import secrets
from binascii import crc32
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..chat import Message
from ..outcome import Attempt
from ..reasoning.fingerprints import STEP_SIZE, Located, typed_words
from ..reasoning.ladder import Restoration
from ..reasoning.restore import stored_turn
from ..system.jsontext import utf8
from .costs import CACHE_STEP, Charge
from .ledger import Ledger, Loss, Step


class Cause(NamedTuple):
    brief: str  # It follows "$0.20 extra for".
    words: str


# Each cause of a lost cache. The names are stored, and are fields of `stats --json`.
CAUSES = {
    "model": Cause("another model", "the model or its provider changed"),
    "api_key": Cause("another API key", "the API key changed"),
    "user_id": Cause("another user id", "the request's user_id changed"),
    "effort": Cause("a change of effort", "the effort changed, or thinking was switched on or off"),
    "system": Cause("a new mode or rules", "the system text changed, as it does with Plan mode or new rules"),
    "tools": Cause("a change of tools", "the tools changed, as they do with a mode or an MCP server"),
    "context": Cause("a full context", "the context was full, so the oldest reasoning was left out"),
    "edit": Cause("an edited message", "an earlier message changed"),
    "summary": Cause("a summary", "the chat was summarised or shortened"),
    "provider": Cause("an expired cache", "nothing changed, but the provider no longer had it"),
    "unknown": Cause("a lost cache", "the cause is unknown, because an earlier release ran the step before"),
}
# The words for each kind of request that is not a user's own chat.
KINDS = {"subagent": "sub-agent", "summary": "summary", "key_check": "key check", "errand": "errand"}

_REMEMBERED_STEPS = 256  # A step takes 4 bytes for each message.
_SMALLEST_LOSS = 1000  # In tokens. Less than this costs a tenth of a cent at most.
_LONG_PAUSE = 3600  # In seconds. DeepSeek drops an unused cache after hours to days.
_ROLES = {"user": "a user message", "assistant": "a turn", "tool": "a tool's result"}
# What comes before the messages, in the order in which it counts. A prompt is a hash of each, and then of each message.
_OPENING = ("model", "api_key", "user_id", "effort", "system", "tools", "context")
_MESSAGES = slice(len(_OPENING) * STEP_SIZE, None)
_TITLE_CHARS = 60
_CURSORS_SUMMARY = "[Previous conversation summary]"
_FOLDER = r"(?im)^[ \t-]*(?:workspace path|(?:current |primary )?working directory):[ \t]*([^\n<]{1,500})"


class Chats:
    """The latest steps of all chats. For an older step, or one of another proxy, it asks the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._steps: deque[Step] = deque(maxlen=_REMEMBERED_STEPS)  # Newest first.
        self._ledger = ledger

    def place(self, attempt: Attempt, restoration: Restoration, now: float) -> tuple[Step, Step]:
        """The step before this attempt, which is empty in a new chat, and the attempt's own.

        Until `remember`, the `paid_tokens` of its own are those that should be in the cache, as far as we can know.
        """
        if not restoration.located:  # The Cursor backend matches no turns, but has sessions.
            mark = _digest(Message("session", attempt.plan.request.session_id or secrets.token_hex(8)))
            known = self._ledger.last_step(mark, mark)
            return Step(), Step(known.chat if known else secrets.token_hex(4), mark, mark)
        prompt, turn = _prompt_of(attempt, restoration.located), _digest(stored_turn(attempt.reply, attempt.plan))
        matched = [one.reply.turn for one in restoration.turns if one.reply]
        if matched and attempt.plan.request.kind != "summary":  # A summary may quote the chat, but is no step of it.
            oldest = _digest(matched[0])
            before = self._step_that_made(oldest, _digest(matched[-1]), prompt) or Step()
        else:
            oldest = turn
            before = self._sent_again(prompt, now) or Step()
        cached = before.paid_tokens if prompt.startswith(before.prompt) else 0
        return before, Step(before.chat or secrets.token_hex(4), oldest, turn, now, cached, prompt)

    def remember(self, step: Step, charges: Sequence[Charge], ended_at: float) -> Step:
        reported = (charge.tokens.prompt for charge in charges if not charge.is_estimate)
        step = step._replace(ended_at=ended_at, paid_tokens=next(reported, step.paid_tokens))
        self._steps.appendleft(step)
        return step

    def _step_that_made(self, oldest: bytes, newest: bytes, prompt: bytes) -> Step | None:
        steps = [step for step in self._steps.copy() if step.turn == newest]
        # Several chats may hold the same turn, such as "Done.". The one whose prompt this request extends is its own.
        own = (step for step in steps if prompt[_MESSAGES].startswith(step.prompt[_MESSAGES]))
        return next(own, steps[0] if steps else None) or self._ledger.last_step(oldest, newest)

    def _sent_again(self, prompt: bytes, now: float) -> Step | None:
        """A first message that comes again with nothing changed but the effort is the same chat."""
        steps = (*self._steps.copy(), *self._ledger.steps_ending_with(prompt[-STEP_SIZE:], now - _LONG_PAUSE))
        recent = (
            step for step in steps if step.ended_at > now - _LONG_PAUSE and step.prompt[_MESSAGES] == prompt[_MESSAGES]
        )
        return next((step for step in recent if _changes(step.prompt, prompt) == ["effort"]), None)


def loss_of(before: Step, step: Step, charges: Sequence[Charge], messages: Sequence[Message]) -> Loss | None:
    """The tokens that the chat had paid for, and that missed the cache all the same."""
    first = next((charge for charge in charges if charge.reports_hits), None)
    if first is None:
        return None
    shared = min(before.paid_tokens, first.tokens.prompt)
    lost = shared - shared % CACHE_STEP - first.tokens.cache_hit
    if lost < _SMALLEST_LOSS:
        return None
    cause, detail = _first_change(before, step.prompt, messages, step.ended_at)
    return Loss(lost, cause, CAUSES[cause].words + (f" ({detail})" if detail else ""))


def title_of(messages: Sequence[Message], redacted: Callable[[str], str]) -> tuple[str, str]:
    """The first words that the user typed, and the name of the project's folder if the client says it."""
    typed = (typed_words(message._replace(parts=())) for message in messages if message.role == "user")
    first = next((words for words in typed if words and _CURSORS_SUMMARY not in words), "")
    words = " ".join(redacted(first[:5000]).split())
    paths = (re.search(_FOLDER, message.text) for message in messages[:3] if message.role in ("system", "user"))
    path = redacted(next((found[1] for found in paths if found), ""))
    title = words if len(words) <= _TITLE_CHARS else f"{words[: _TITLE_CHARS - 1].rstrip()}…"
    return title, re.split(r"[/\\]", path.strip().rstrip("/\\"))[-1][:_TITLE_CHARS]


def _prompt_of(attempt: Attempt, located: Located) -> bytes:
    plan, messages = attempt.plan, attempt.plan.messages
    # Pro reads every system message at the top of the prompt. Flash reads a later one where it stands.
    others = (index for index, message in enumerate(messages) if message.role != "system")
    at_top = messages if "-pro" in plan.model.lower() else messages[: next(others, len(messages))]
    opening = {
        "model": (plan.route.url, plan.model),
        "api_key": located.reply.scope,
        "user_id": attempt.body.get("user_id"),  # Each one has a cache of its own.
        "effort": plan.thinking,
        "system": ([message.text for message in at_top if message.role == "system"], plan.request.response_format),
        "tools": () if plan.tools.choice == "none" else plan.tools.definitions,
        "context": plan.memo.cut,
    }
    return b"".join(crc32(utf8(repr(opening[cause]))).to_bytes(STEP_SIZE, "big") for cause in _OPENING) + located.steps


def _hashes(prompt: bytes) -> list[bytes]:
    return [prompt[start : start + STEP_SIZE] for start in range(0, len(prompt), STEP_SIZE)]


def _changes(before: bytes, now: bytes) -> list[str]:
    pairs = zip(_OPENING, _hashes(before[: _MESSAGES.start]), _hashes(now[: _MESSAGES.start]), strict=True)
    return [cause for cause, old, new in pairs if old != new]


def _first_change(before: Step, prompt: bytes, messages: Sequence[Message], now: float) -> tuple[str, str]:
    """A name in CAUSES, and a detail."""
    pause = now - before.ended_at
    after_pause = f"after a pause of {pause / 3600:.1f} hours" if pause >= _LONG_PAUSE else ""
    if not before.prompt:
        return "unknown", after_pause
    if changes := _changes(before.prompt, prompt):
        return changes[0], ""
    if prompt.startswith(before.prompt):
        return "provider", after_pause
    old, new = _hashes(before.prompt[_MESSAGES]), _hashes(prompt[_MESSAGES])
    if len(new) <= len(old):
        return "summary", f"from {len(old)} messages to {len(new)}"
    index = min(next(index for index, value in enumerate(old) if value != new[index]), len(messages) - 1)
    return "edit", f"number {index + 1} of {len(messages)}, {_ROLES.get(messages[index].role, 'a system message')}"


def _digest(turn: Message) -> bytes:
    """Unlike Python's own hash, this is the same in every process."""
    parts = (turn.text, turn.reasoning or "", *(part for call in turn.calls for part in call))
    return hashlib.blake2b(utf8("\0".join(parts)), digest_size=8).digest()
