"""Which messages of a request are new to a session's agent.

One client sends only its new message, another resends the whole chat, and a third resends the last few turns.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from ...chat import Message
from ...clients.mirror import comparable_text
from ...system.jsontext import encode

_UNFINISHED = b""  # Stands for the reply of a run that was stopped or failed. It matches no message.


class Seen(NamedTuple):
    """Fingerprints of what an agent has been sent and has answered. The text itself is not kept."""

    chat: tuple[bytes, ...] = ()  # Every message but the system messages, in order.
    instructions: frozenset[bytes] = frozenset()  # The system messages of the last request that had any.
    has_answered: bool = False

    def is_resent_in(self, messages: Sequence[Message]) -> bool:
        """Whether the messages are the chat from its start, so that an agent which gets them lacks nothing."""
        chat = _without_system(messages)
        # A first message that comes again by itself, such as "Next", is a new message once there was an answer.
        is_history = not self.has_answered or any(message.role == "assistant" for message in chat)
        return not self.chat or (is_history and _fingerprints(chat[:1]) == self.chat[:1])

    def unseen(self, messages: Sequence[Message]) -> list[Message] | None:
        """What the agent must be sent. None means that the client has changed the chat, which an agent cannot undo."""
        chat = _without_system(messages)
        fingerprints = _fingerprints(chat)
        if self.is_resent_in(messages):
            known = len(self.chat)
            if fingerprints[:known] != self.chat or len(chat) == known:
                return None
        else:
            turns = (index for index, message in enumerate(chat) if message.role == "assistant")
            known = max((index + 1 for index in turns if fingerprints[index] in self.chat), default=0)
        unseen = []
        for message in messages:
            if message.role != "system":
                known -= 1
            if _fingerprint(message) not in self.instructions if message.role == "system" else known < 0:
                unseen.append(message)
        return unseen or list(messages)

    def after(self, messages: Sequence[Message], sent: Sequence[Message], answer: str | None) -> "Seen":
        """After a run that was `sent` some of a request's messages. It has no `answer` if it did not finish."""
        chat = (*self.chat, *_fingerprints(_without_system(sent)))
        if answer is None:  # Only Cursor's service knows how much of such a run the agent keeps.
            return Seen((*chat, _UNFINISHED), self.instructions, self.has_answered)
        instructions = frozenset(_fingerprint(message) for message in messages if message.role == "system")
        return Seen((*chat, _fingerprint(Message("assistant", answer))), instructions or self.instructions, True)


def _without_system(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.role != "system"]


def _fingerprints(messages: Sequence[Message]) -> tuple[bytes, ...]:
    return tuple(map(_fingerprint, messages))


def _fingerprint(message: Message) -> bytes:
    # A streamed answer and the bridge's final text of it can differ in white space.
    text = "".join(comparable_text(message.text).split()) if message.role == "assistant" else message.text
    return hashlib.sha256(encode((message.role, text, message.calls, message.images))).digest()
