"""How the time and memory of a request grow at ten times its usual size, when the exact rung finds nothing.

The stages before the network run in this process, on a real store.
"""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from deepseek_cursor_proxy.backends.completions.backend import ChatBackend
from deepseek_cursor_proxy.backends.completions.body import body_of
from deepseek_cursor_proxy.chat import Call, Message, ignore
from deepseek_cursor_proxy.clients.request import parse_request
from deepseek_cursor_proxy.reasoning import fingerprints
from deepseek_cursor_proxy.reasoning.restore import Restorer
from deepseek_cursor_proxy.reasoning.stored import MAX_CANDIDATES, Record, ReplyStore
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.store import Database
from deepseek_cursor_proxy.system.limits import Limits

from ..support.client import KEY, assistant, chat_body, result, system, tool, user
from ..support.deepseek import call
from ..support.stages import CALLER, NOTEBOOK
from .measures import Row, in_turns
from .workload import REASONING_CHARS, RESULT_CHARS, SYSTEM_CHARS, prose

LIMIT = 12
USUAL = "the usual size"
# A label, the parameter of Case that grows, its usual value, and the other parameters.
DIMENSIONS = (
    ("rounds", "rounds", 200, {}),
    ("rounds with ids like call_0", "rounds", 200, {"has_random_ids": False}),
    ("parallel calls of 4 kB", "calls", 30, {"rounds": 1, "argument_chars": 4000}),
    ("tools", "tools", 50, {"rounds": 1}),
    ("look-alike replies", "look_alikes", 3, {"has_random_ids": False}),
    ("look-alike replies", "look_alikes", 100, {"has_random_ids": False}),
    ("characters in the last user message", "user_chars", 100_000, {"has_random_ids": False}),
)


class Case:
    """A chat whose replies are in a store of its own, and its next request after a mode switch."""

    def __init__(
        self, stack, rounds=20, calls=1, argument_chars=20, tools=1, look_alikes=0, user_chars=100, has_random_ids=True
    ):
        self.settings = Settings()
        self.backend = stack.enter_context(closing(ChatBackend(self.settings, Limits())))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        database = stack.enter_context(closing(Database(Path(folder, "store"), 5)))
        self.restorer = Restorer(ReplyStore(database, 0, 0), self.settings, {})
        self.tools = [tool(f"tool_{number}", description=prose(number, 500)) for number in range(tools)]
        self.rounds, self.chat = rounds, [user(prose("task", user_chars))]
        for step in range(rounds):
            arguments = [json.dumps({"path": prose(f"{step} {n}", argument_chars)}) for n in range(calls)]
            items = [call("tool_0", text, not has_random_ids and f"call_{n}") for n, text in enumerate(arguments)]
            self.chat += [assistant("", *items), *(result(item, prose(step, RESULT_CHARS)) for item in items)]
        records = list(self._records(look_alikes))
        database.write(lambda connection: [record(connection) for record in records])
        self.body = self._body("plan").replace(b'\\"path\\": ', b'\\"path\\":')  # Cursor compacts the arguments.

    def _body(self, mode):
        return json.dumps(chat_body([system(prose(mode, SYSTEM_CHARS)), *self.chat], tools=self.tools)).encode()

    def _records(self, look_alikes):
        messages = parse_request(self._body("agent"), self.settings, CALLER).messages
        for index, position in fingerprints.locate(messages, fingerprints.scope_of(KEY), "").positions.items():
            turn = messages[index]._replace(reasoning=prose(index, REASONING_CHARS))
            yield Record(turn, fingerprints.of_reply(position, turn))
            # Other chats made other calls here. Too many make the turn a miss, so only the first turn has that many.
            for number in range(look_alikes if index == 2 or look_alikes < MAX_CANDIDATES else 0):
                other = Message("assistant", "", (Call("call_0", "tool_0", f'{{"n": {number}}}'),), "", turn.reasoning)
                yield Record(other, fingerprints.of_reply(position, other))

    def run(self):
        plan = self.backend.choose(parse_request(self.body, self.settings, CALLER), NOTEBOOK, ignore)
        restoration = self.restorer.restore(plan, ignore, ignore)
        assert len([turn for turn in restoration.turns if turn.rung and turn.rung.name != "exact"]) >= self.rounds - 1
        body_of(plan._replace(messages=restoration.messages))

    def milliseconds(self):
        started = time.process_time()
        self.run()
        return 1000 * (time.process_time() - started)

    def megabytes(self):
        tracemalloc.start()
        try:
            self.run()
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()


def rows() -> Iterator[Row]:
    for label, parameter, usual, others in DIMENSIONS:
        with ExitStack() as stack:
            sizes = {USUAL: usual, "proxy": 10 * usual}
            cases = {name: Case(stack, **others, **{parameter: size}) for name, size in sizes.items()}
            label = f"{usual:,} to {10 * usual:,} {label}"
            times = in_turns(21, {name: case.milliseconds for name, case in cases.items()})
            yield Row(f"{label}, time", "ms", times, LIMIT, USUAL)
            yield Row(f"{label}, memory", "MB", {name: case.megabytes() for name, case in cases.items()}, LIMIT, USUAL)
