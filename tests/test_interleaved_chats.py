"""A seeded property: however alike the chats are and whatever the client edits, no turn gets another's reasoning."""

import json
import random

from .support.client import assistant, result, system, user
from .support.deepseek import Say, call
from .support.harness import ProxyTest


class Chat:
    def __init__(self, number, rng):
        self.rng = rng
        self.key = f"sk-key-{number % 2}"
        self.has_counted_ids = number % 3 == 0
        self.messages = [system(), user(f"Context {number}"), user(rng.choice(["Fix it.", "Test it."]))]
        self.truths = []
        self.fields = {}

    def next_reply(self, reasoning):
        rng = self.rng
        calls = [
            call("read", json.dumps({"path": rng.choice("ab"), "n": 1.0}), self.has_counted_ids and f"call_{index}")
            for index in range(rng.choice([0, 1, 1, 2]))
        ]
        return Say(reasoning, rng.choice(["", "Looking."] if calls else ["Done.", "Done. More?"]), calls, piece=50)

    def take(self, answer, reasoning):
        self.messages += [answer.turn, *map(result, answer.calls)] if answer.calls else [answer.turn, user("Go on.")]
        self.truths.append(reasoning)

    def edit(self):
        rng = self.rng
        turns = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        index = rng.choice(turns)
        turn, edit = (
            self.messages[index],
            rng.choice(["mode", "effort", "mirror", "compact", "ids", "prune", "summary"]),
        )
        calls = turn.get("tool_calls", [])
        if edit == "mode":
            self.messages[0] = system(rng.choice(["Agent.", "Plan."]))
        elif edit == "effort":
            self.fields = {"reasoning_effort": rng.choice(["low", "max"])}
        elif edit == "mirror":
            self.messages[index] = assistant(turn["content"].rpartition("</think>")[2], *calls)
        elif edit == "summary":
            self.messages[1:index] = [user(f"Summary {rng.random()}")]
            del self.truths[: turns.index(index)]
        for offset, item in enumerate(calls, index + 1):
            if edit == "compact":
                item["function"]["arguments"] = item["function"]["arguments"].replace(" ", "").replace(".0", "")
            elif edit == "ids":
                item["id"] = self.messages[offset]["tool_call_id"] = f"toolu_{rng.getrandbits(96):024x}"
            elif edit == "prune":
                self.messages[offset]["content"] = "[pruned]"


class InterleavedChats(ProxyTest):
    def test_no_turn_gets_the_reasoning_of_another(self):
        self.start(missing_reasoning_strategy="recover")
        rng = random.Random(2)
        chats = [Chat(number, rng) for number in range(30)]
        right = total = 0
        for step in range(300):
            chat = rng.choice(chats)
            if chat.truths and rng.random() < 0.4:
                chat.edit()
            answer = self.say(chat.next_reply(f"thought {step}"), *chat.messages, key=chat.key, **chat.fields)
            for truth, got in zip(chat.truths, self.deepseek.reasonings, strict=True):
                self.assertIn(got, (truth, ""), f"step {step}")
                right, total = right + (got == truth), total + 1
            chat.take(answer, f"thought {step}")
        self.assertGreater(right / total, 0.7)  # Never restoring anything would also never be wrong.
