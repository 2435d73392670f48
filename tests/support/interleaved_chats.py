"""Plays many look-alike chats at once through the pipeline's stages and a real store, and checks every restored turn.

There are few distinct texts, so only the ladder keeps the chats apart. Each reply's reasoning is its serial number.
"""

import json
import random
import string
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from deepseek_cursor_proxy.backends.completions.backend import ChatBackend
from deepseek_cursor_proxy.chat import Call, Caller, CallPiece, Delta, Reply
from deepseek_cursor_proxy.clients.request import parse_request
from deepseek_cursor_proxy.reasoning.fingerprints import with_random_part
from deepseek_cursor_proxy.reasoning.restore import Restorer
from deepseek_cursor_proxy.reasoning.stored import ReplyStore
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.store import Database
from deepseek_cursor_proxy.system.limits import Limits

from .client import chat_body, tool

LIVE_CHATS = 16
API_KEYS = ("sk-first-user", "sk-second-user")
MODES = ("You are an agent.", "You only plan.")
PROMPTS = ("Fix the bug.", "Run the tests.", "Go on.", "Why?", "Add a test.", "Try again.")
REMARKS = ("", "", "Looking.", "Still running.")
ANSWERS = (
    "Done.",
    "Done. More?",
    "Still running.",
    "All tests pass.",
    "I changed a.py, and all of its tests pass now, too.",
)
OTHER_MODELS_ANSWERS = ("Finished!", "That is fixed.")
RESULTS = ("ok", "1 failed", "x = 1")
TOOLS = [tool("read"), tool("edit")]
# What may happen before a request, and how often: at any step, and when it is the user's turn.
AT_ANY_STEP = {"prune": 0.03, "summarise": 0.015, "edit_arguments": 0.02, "change_context": 0.01}
AT_USERS_TURN = {
    "switch_mode": 0.08,
    "switch_effort": 0.05,
    "regenerate": 0.08,
    "branch": 0.04,
    "edit_message": 0.04,
    "use_another_model": 0.04,
    "summarise_into_the_prompt": 0.02,
}
STOPS = 0.06
IDS = ("random", "counted", "Kimi's")


class Item(NamedTuple):
    """One message as the client holds it."""

    role: str
    text: str
    calls: tuple = ()
    call_id: str = ""
    serial: str = ""  # Of a turn: the reasoning of the reply that it came from, or "" if another model wrote it.

    def as_json(self):
        if self.role == "tool":
            return {"role": "tool", "content": self.text, "tool_call_id": self.call_id}
        return {"role": self.role, "content": self.text, "tool_calls": [call.as_json() for call in self.calls]}


@dataclass
class Chat:
    api_key: str
    items: list
    steps_left: int
    effort: str = "high"
    is_users_turn: bool = False
    unnoticed_stop: ExitStack = field(default_factory=ExitStack)  # Closing it lets the proxy see that the client left.


class Player:
    """`counts` has the figures of a run, and `faults` describes each wrong restore and each lost message."""

    def __init__(self, store_path, seed, ids):
        self.counts, self.faults = Counter(), []
        self._rng, self._ids, self._model = (
            random.Random(seed),
            ids,
            "kimi-k3" if ids == "Kimi's" else "deepseek-v4-pro",
        )
        self._settings = Settings(reasoning_content_path=store_path, allow_model_passthrough=True)
        if ids == "counted":  # DeepSeek's own service never gives such ids, so there they would be another model's.
            self._settings = self._settings._replace(base_url="https://gateway.example/v1")
        self._replies = {}  # By serial.
        self._histories = {}  # By serial: a hash of each history with which that turn was made or sent.
        self._judged = set()

    def play(self, turns):
        with (
            closing(Database(self._settings.reasoning_content_path, 5)) as database,
            closing(ChatBackend(self._settings, Limits())) as self._backend,
        ):
            database.run(lambda connection: connection.execute("PRAGMA synchronous = OFF"))
            self._restorer = Restorer(ReplyStore(database, 0, 0), self._settings, {})
            self._chats = [self._new_chat() for _ in range(LIVE_CHATS)]
            while self.counts["turns"] < turns:
                number = self._rng.randrange(LIVE_CHATS)
                if not self._chats[number].steps_left:
                    self._replace_chat(number, self._new_chat())
                self._step(self._chats[number])
            for chat in self._chats:
                chat.unnoticed_stop.close()
        return self

    def _new_chat(self):
        opening = [Item("system", self._rng.choice(MODES)), self._context(), self._prompt()]
        return Chat(self._rng.choice(API_KEYS), opening, self._rng.randint(5, 50))

    def _replace_chat(self, number, chat):
        self._chats[number].unnoticed_stop.close()
        self._chats[number] = chat

    def _context(self):
        return Item("user", f"<user_info>Day {self._rng.randrange(20)}</user_info>")

    def _prompt(self, words=None):
        return Item("user", f"<user_query>{words or self._rng.choice(PROMPTS)}</user_query>")

    def _step(self, chat):
        chat.steps_left -= 1
        if chat.is_users_turn:
            chat.items.append(self._prompt())
        for event, chance in (AT_ANY_STEP | AT_USERS_TURN if chat.is_users_turn else AT_ANY_STEP).items():
            if self._rng.random() < chance and self._indexes(chat, "assistant"):
                self.counts[event] += 1
                getattr(self, f"_{event}")(chat)
        restoration = self._send(chat)
        if restoration.refusal:
            self.counts["409"] += 1
            chat.items.append(self._prompt("[recover]"))
            restoration = self._send(chat)
            assert not restoration.refusal, restoration.refusal
        chat.unnoticed_stop.close()
        self._reply(chat, restoration, self._check(chat, restoration))

    def _send(self, chat):
        body = chat_body([item.as_json() for item in chat.items], tools=TOOLS, reasoning_effort=chat.effort)
        body["model"], caller = self._model, Caller(chat.api_key, chat.api_key)
        self._plan = self._backend.choose(
            parse_request(json.dumps(body).encode(), self._settings, caller), self._restorer.notebook(caller)
        )
        return self._restorer.restore(self._plan)

    def _check(self, chat, restoration):
        """Judge each turn of the request, and return a hash of the whole history."""
        sent, history = restoration.messages, hash(chat.api_key)
        if [(m.role, m.text, [c.id for c in m.calls]) for m in sent] != [
            (item.role, item.text, [c.id for c in item.calls]) for item in chat.items
        ]:
            self._note("lost message", chat, f"{len(chat.items)} messages became {sent}")
            return history
        for item, message in zip(chat.items, sent, strict=True):
            if item.serial:
                self._histories[item.serial].add(history)
            if item.role == "assistant" and (message.reasoning or "") != item.serial:
                self._judge(chat, item, message.reasoning)
            history = hash((history, item[:4]))
        self.counts.update(turn.rung.name for turn in restoration.turns if turn.rung)
        return history

    def _judge(self, chat, item, got):
        if not got:
            verdict = "lost call" if item.calls else "lost answer"
        else:
            verdict = "identical" if self._cannot_be_told_apart(item, got) else "wrong"
        if (verdict, item) not in self._judged:  # A turn returns with every later request, but counts once.
            self._judged.add((verdict, item))
            self._note(verdict, chat, f"{item} got the reasoning {got}")

    def _cannot_be_told_apart(self, item, serial):
        """Whether the chat of the other reply had the same history, and could have kept this very turn of it."""
        text, calls = self._replies[serial]
        return (
            bool(item.serial)
            and not self._histories[item.serial].isdisjoint(self._histories[serial])
            and text.startswith(item.text)
            and [call[:2] for call in item.calls] == [call[:2] for call in calls[: len(item.calls)]]
            and all(
                whole.arguments.replace(" ", "").startswith(call.arguments.replace(" ", "").rstrip('"}'))
                for call, whole in zip(item.calls, calls, strict=False)
            )
        )

    def _note(self, verdict, chat, details):
        self.counts[verdict] += 1
        if verdict in ("wrong", "lost message"):
            self.faults.append(f"{verdict}: {details} in {chat.items}")

    def _reply(self, chat, restoration, history):
        rng = self._rng
        self.counts["turns"] += 1
        serial = f"#{self.counts['turns']}"
        calls = tuple(self._call(self._id(number)) for number in range(rng.choice((0, 0, 1, 1, 1, 2))))
        text = rng.choice(REMARKS if calls else ANSWERS)
        self._replies[serial], self._histories[serial] = (text, calls), {history}
        deltas = [Delta(reasoning=serial), *(Delta(text=piece) for piece in _pieces(text))]
        for number, (id, name, arguments) in enumerate(calls):
            deltas.append(Delta(calls=(CallPiece(number, id, name, ""),)))
            deltas += [Delta(calls=(CallPiece(number, "", "", piece),)) for piece in _pieces(arguments)]
        deltas.append(Delta(finish="tool_calls" if calls else "stop"))
        is_stopped = rng.random() < STOPS
        shown = rng.randrange(1, len(deltas)) if is_stopped else len(deltas)
        reply = _received(deltas[: shown + rng.randint(0, 4)])
        chat.unnoticed_stop.callback(
            chat.unnoticed_stop.enter_context(
                self._restorer.saving(self._plan, restoration, lambda: reply if reply.has_started else None)
            )
        )
        if reply.finish or rng.random() < 0.7:
            chat.unnoticed_stop.close()
        kept = _received(deltas[:shown]).turn()
        calls = tuple(call._replace(arguments=self._as_the_client_keeps(call.arguments)) for call in kept.calls)
        chat.items.append(Item("assistant", kept.text, calls, serial=serial))
        chat.items += [Item("tool", "stopped" if is_stopped else rng.choice(RESULTS), call_id=c.id) for c in calls]
        chat.is_users_turn = is_stopped or not calls
        self.counts["stop"] += is_stopped

    def _id(self, number):
        if self._ids == "Kimi's":  # As the client gets them.
            return with_random_part(f"read_{number}")
        return f"call_0{number}_{self._random_text(24)}" if self._ids == "random" else f"call_{number}"

    def _random_text(self, length):
        return "".join(self._rng.choices(string.ascii_letters + string.digits, k=length))

    def _call(self, id):
        return Call(id, self._rng.choice(("read", "edit")), json.dumps({"path": self._rng.choice("abc") + ".py"}))

    def _as_the_client_keeps(self, arguments):
        compact = arguments.replace(" ", "")
        if arguments.endswith("}"):
            return compact
        closed = compact + '"}' if compact.count('"') == 3 else compact
        return self._rng.choice((arguments, "{}", closed))

    def _indexes(self, chat, role):
        return [index for index, item in enumerate(chat.items) if item.role == role]

    def _prune(self, chat):
        for index in self._indexes(chat, "tool")[:-1]:
            chat.items[index] = chat.items[index]._replace(text="[pruned]")

    def _summarise(self, chat):
        """A model writes the summary, so no two are the same. The tail may begin in the middle of a round."""
        start = self._rng.choice([index for index, item in enumerate(chat.items) if index > 2 and item.role != "tool"])
        chat.items[2:start] = [Item("user", f"[Previous conversation summary] {self._random_text(8)}")]

    def _summarise_into_the_prompt(self, chat):
        """What is left of the chat then begins as other chats do."""
        start = self._rng.choice(self._indexes(chat, "user")[1:])
        chat.items[1] = Item("user", f"<user_info>So far: {self._random_text(8)}</user_info>")
        del chat.items[2:start]

    def _edit_arguments(self, chat):
        index = self._rng.choice(self._indexes(chat, "assistant"))
        calls = [call._replace(arguments=call.arguments[:-1] + ',"limit":200}') for call in chat.items[index].calls]
        chat.items[index] = chat.items[index]._replace(calls=tuple(calls))

    def _change_context(self, chat):
        chat.items[1] = self._context()

    def _switch_mode(self, chat):
        chat.items[0] = Item("system", MODES[chat.items[0].text == MODES[0]])

    def _switch_effort(self, chat):
        chat.effort = self._rng.choice(("low", "high", "max"))

    def _regenerate(self, chat):
        del chat.items[self._indexes(chat, "assistant")[-1] :]

    def _branch(self, chat):
        """A copy of the chat goes on in the place of another, while this one goes back to an earlier turn."""
        number = self._rng.choice([number for number, other in enumerate(self._chats) if other is not chat])
        copy = replace(chat, items=chat.items[:], is_users_turn=False, unnoticed_stop=ExitStack())
        self._replace_chat(number, copy)
        # The model changes only together with a user's message, so no branch starts inside another model's round.
        turns = self._indexes(chat, "assistant")
        starts = [index for index in turns if chat.items[index].serial or chat.items[index - 1].role == "user"]
        del chat.items[self._rng.choice(starts or [len(chat.items)]) :]

    def _edit_message(self, chat):
        chat.items[self._rng.choice(self._indexes(chat, "user")[1:]) :] = [self._prompt()]

    def _use_another_model(self, chat):
        call = self._call(self._rng.choice(("toolu_01", "call_aZ")) + self._random_text(22))
        chat.items += [
            Item("assistant", self._rng.choice(REMARKS), (call,)),
            Item("tool", self._rng.choice(RESULTS), call_id=call.id),
            Item("assistant", self._rng.choice(OTHER_MODELS_ANSWERS)),
            self._prompt(),
        ]


def _pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def _received(deltas):
    reply = Reply()
    for delta in deltas:
        reply.add(delta)
    return reply


def broken_limits(player, ids):
    """What a run did that the ladder promises not to do."""
    has_random_ids = ids != "counted"
    counts, turns = player.counts, player.counts["turns"]
    is_over = {
        "lost message": counts["lost message"] > 0,
        "wrong": counts["wrong"] > 0 if has_random_ids else counts["wrong"] >= turns / 10_000,
        "409": counts["409"] > 0 if has_random_ids else counts["409"] >= turns / 20,
        "lost call": counts["lost call"] > 0 and has_random_ids,
    }
    never = [event for event in (*AT_ANY_STEP, *AT_USERS_TURN, "stop") if not counts[event]]
    problems = [f"{name}: {counts[name]} in {turns} turns" for name, over in is_over.items() if over]
    return problems + (player.faults[:3] if problems else []) + [f"no {event} happened" for event in never]
