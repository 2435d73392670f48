"""The chat that every contender relays."""

import json
import random

from ..support.client import assistant, chat_body, result, system, user
from ..support.deepseek import Say, call

SYSTEM_CHARS, REASONING_CHARS, RESULT_CHARS = 12_000, 1500, 4000
MIRROR = "<details>\n<summary>Thinking</summary>\n\n{}\n</details>\n\n"
_WORDS = (
    "the",
    "file",
    "returns",
    "value",
    "config",
    "def",
    "self.store",
    '"name":',
    "if",
    "(x)",
    "=",
    "\n   ",
    "test",
)


def prose(seed, length):
    """Like source code, it has line breaks and quotes that JSON must escape."""
    return f"{seed} {' '.join(random.Random(seed).choices(_WORDS, k=length // 3))}"[: length - 1] + "."


def chinese(seed, length):
    return f"{seed} {''.join(random.Random(seed).choices('这个文件返回配置的值、所以要先读测试。', k=length))}"[:length]


class Chat:
    def __init__(self, rounds, think=prose, keeps_mirror=False):
        self.replies, self._rounds = [], []
        for number in range(rounds):
            item = call(arguments=json.dumps({"path": f"src/module_{number}.py"}))
            self.replies.append(Say(think(f"thought {number}", REASONING_CHARS), calls=[item], piece=REASONING_CHARS))
            output = prose(f"result {'-' if number % 4 else '→'} {number}", RESULT_CHARS)  # Not all is ASCII.
            turn = assistant(MIRROR.format(self.replies[-1].reasoning) if keeps_mirror else "", item)
            self._rounds.append(json.dumps([turn, result(item, output)], ensure_ascii=False)[1:-1].encode())

    def body(self, rounds, mode="agent"):
        """The request after that many rounds, without reasoning, as Cursor sends it."""
        opening = json.dumps({"messages": [system(prose(mode, SYSTEM_CHARS)), user()]})[:-2].encode()
        fields = json.dumps(chat_body(...))[1:].encode()
        return b",".join((opening, *self._rounds[:rounds])) + b"]," + fields

    def with_reasoning(self, body):
        """What a client that keeps its reasoning would send instead."""
        request = json.loads(body)
        turns = (message for message in request["messages"] if message["role"] == "assistant")
        for turn, reply in zip(turns, self.replies, strict=False):
            turn["reasoning_content"] = reply.reasoning
        return json.dumps(request).encode()

    def count_restored(self, upstream_body):
        turns = [message for message in json.loads(upstream_body)["messages"] if message["role"] == "assistant"]
        pairs = zip(turns, self.replies, strict=False)
        return sum(turn.get("reasoning_content") == reply.reasoning for turn, reply in pairs)
