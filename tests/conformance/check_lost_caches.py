"""The cause that the proxy names for a lost cache, against where DeepSeek's own rendered prompts first differ."""

import os
import re

from ..support.accounts import AccountsTest, usage
from ..support.client import result, system, tool, user
from ..support.deepseek import FakeDeepSeek, Say, call
from .validator import ENCODINGS, prompt_of, real_rules

SYSTEM = "SYSTEM-TEXT " + "Follow the rules. " * 100
TOOLS = [tool("read"), tool("write")]
# The start of the words for each cause, and the part of the rendered prompt in which it lies.
PARTS = {
    "the effort changed": "before the system text",
    "the system text changed": "system text",
    "the tools changed": "tools",
    "an earlier message changed": "messages",
    "the chat was summarised": "messages",
}


def replaced(history, index, content):
    return [*history[:index], history[index] | {"content": content}, *history[index + 1 :]]


def with_other_ids(history):
    def renamed(message):
        if message["role"] == "tool":
            return message | {"tool_call_id": "x" + message["tool_call_id"][-8:]}
        calls = [item | {"id": "x" + item["id"][-8:]} for item in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    return list(map(renamed, history))


# Each edit takes a history, and gives the next request's messages and fields.
EDITS = {
    "a lower effort": lambda history: (history, {"reasoning_effort": "low"}),
    "a higher effort": lambda history: (history, {"reasoning_effort": "max"}),
    "thinking off": lambda history: (history, {"thinking": {"type": "disabled"}}),
    "a forced tool": lambda history: (history, {"tool_choice": "required"}),
    "new rules": lambda history: (replaced(history, 0, f"{SYSTEM}Be brief."), {}),
    "Plan mode": lambda history: (replaced(history, 0, f"{SYSTEM}Plan."), {"tools": [tool("plan"), *TOOLS]}),
    "a later system message": lambda history: ([*history, system("A reminder."), user("Go on.")], {}),
    "a system message in the middle": lambda history: ([*history[:4], system("A reminder."), *history[4:]], {}),
    "a tool added": lambda history: (history, {"tools": [*TOOLS, tool("search")]}),
    "tools reordered": lambda history: (history, {"tools": TOOLS[::-1]}),
    "a tool described anew": lambda history: (history, {"tools": [tool("read", description="New."), TOOLS[1]]}),
    "no tools allowed": lambda history: (history, {"tool_choice": "none"}),
    "the first message rewritten": lambda history: (replaced(history, 1, "Another date."), {}),
    "a result pruned": lambda history: (replaced(history, 3, "Pruned."), {}),
    "a summary": lambda history: ([history[0], user("A summary. " * 200), *history[-2:]], {}),
    "one more step": lambda history: (history, {}),
    "a new user message": lambda history: ([*history, user("Now the tests.")], {}),
    "rewritten call ids": lambda history: (with_other_ids(history), {}),
}


def shared_length(one, other):
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (These are texts, and not paths.)


def first_difference(before, after):
    """The part of the earlier prompt in which the later one leaves it, or None if it only extends it."""
    place = shared_length(before, after)
    if place == len(before):
        return None
    if place < before.index("SYSTEM-TEXT"):
        return "before the system text"
    if place < before.index("<｜User｜>"):
        # The system text runs up to the heading of the tools, or up to the user's message if there are none.
        texts = {re.split("\n\n## Tools|<｜User｜>", prompt)[0] for prompt in (before, after)}
        return "tools" if len(texts) == 1 else "system text"
    return "messages"


class LostCaches(AccountsTest):
    """The provider's cache is a model of DeepSeek's: a character of the real prompt is a token, in steps of 128."""

    def make_deepseek(self):
        return FakeDeepSeek(real_rules)

    def answer(self, handler, request):
        prompt = prompt_of(request)
        shared = max((shared_length(prompt, earlier) for earlier in self.prompts), default=0)
        hit = shared - shared % 128
        self.prompts.append(prompt)
        Say(f"Thought {len(self.deepseek.requests)}.", calls=[call()], usage=usage(hit, len(prompt) - hit))(
            handler, request
        )

    def grow(self, history, **fields):
        answer = self.say(self.answer, *history, **{"tools": TOOLS} | fields)
        return [*history, answer.turn, result(answer.calls[0], f"{len(history)} " + "A line of a file. " * 200)]

    def test_the_named_cause_is_where_the_rendered_prompts_first_differ(self):
        found = set()
        for model in ENCODINGS:
            for name, edit in EDITS.items():
                with self.subTest(name, model=model):
                    self.prompts = []
                    history = [system(SYSTEM), user(f"A chat with {model} about {name}.")]
                    for _ in range(4):
                        history = self.grow(history, model=model)
                        self.assertEqual(self.last()["lost_cache"], "")
                    messages, fields = edit(history)
                    self.grow(messages, model=model, **fields)
                    lost, part = self.last()["lost_cache"], first_difference(*self.prompts[-2:])
                    named = next((PARTS[words] for words in PARTS if words in lost), lost or None)
                    self.assertEqual(named, part)
                    found.add(part)
        self.assertEqual(found, {None, *PARTS.values()})

    def test_a_change_of_model_is_named_although_the_request_is_otherwise_the_same(self):
        self.prompts = []
        self.grow(self.grow([system(SYSTEM), user()], model="deepseek-flash"), model="deepseek-v4-pro")
        self.assertIn("the model or its provider changed", self.last()["lost_cache"])
