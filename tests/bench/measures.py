"""Each measure runs the contenders in turns, so that a change in the machine's speed reaches them all."""

import asyncio
import os
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from deepseek_cursor_proxy.chat import Message, ignore
from deepseek_cursor_proxy.reasoning import fingerprints
from deepseek_cursor_proxy.reasoning.restore import Restorer
from deepseek_cursor_proxy.reasoning.stored import Record, ReplyStore
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.store import Database

from ..support.deepseek import Say
from ..support.stages import planned
from .contenders import PEERS, Contender
from .upstream import Upstream
from .workload import REASONING_CHARS, Chat, chinese, prose

SHORT_REPLY = Say("That was the last file.", "Done.")
REQUESTS = 201  # With a few dozen, a change in the machine's speed can reach one median and miss the other.
PEER_ROUNDS = 200  # A peer would need hours to reach 2,000.
PEER_TURNS = 3  # A peer needs seconds where the others need milliseconds, so it needs no more to be told apart.
STREAM_ROUNDS = 5  # With more, the requests themselves would be most of the memory.
RESTORERS = ("proxy", "deepseek-bridge")


class Row(NamedTuple):
    label: str
    unit: str
    values: dict  # By contender.
    limit: float | None = None
    baseline: str | None = "floor"  # The limit is a multiple of this value, or stands by itself.


def in_turns(repeats, trials, slow=()):
    """The median of each trial's results. A slow one joins the first few turns."""
    results = {name: [] for name in trials}
    for repeat in range(repeats):
        for name in sorted(trials, reverse=repeat % 2 == 1):
            if name not in slow or repeat < PEER_TURNS:
                results[name].append(trials[name]())
    return {name: median(values) for name, values in results.items()}


class Bench:
    def __init__(self, names, peers, longest):
        self.names, self.peers, self.longest = names, peers, longest
        self.upstream, self.chat = Upstream(), Chat(longest)

    @contextmanager
    def running(self, *names, **variables):
        with ExitStack() as stack:
            contenders = (Contender(name, self.upstream, self.peers, **variables) for name in names)
            yield [stack.enter_context(closing(contender)) for contender in contenders]

    def play(self, contender, rounds, chat=None):
        """Fill a contender's store by playing these rounds of the chat through it."""
        chat = chat or self.chat
        for number in rounds if contender.name in RESTORERS else ():
            self.upstream.will(chat.replies[number])
            body = chat.body(number)
            contender.ask(chat.with_reasoning(body) if contender.name in PEERS else body)  # That halves a peer's time.

    def skip_to(self, proxy, played, rounds):
        """Write these rounds into the proxy's store. To play them would take time in the square of their number."""
        plan = planned(self.chat.body(rounds))
        with closing(Database(proxy.store, 5)) as database:
            located = Restorer(ReplyStore(database, 0, 0), Settings(), {}).restore(plan, ignore, ignore).located
            records = []
            for (index, position), reply in list(zip(located.positions.items(), self.chat.replies, strict=True))[
                played:
            ]:
                turn = plan.messages[index]._replace(reasoning=reply.reasoning)
                records.append(Record(turn, fingerprints.of_reply(position, turn)))
            database.write(lambda connection: [record(connection) for record in records])

    def time_request(self, contenders, rounds, mode="agent", chat=None):
        chat = chat or self.chat
        body = chat.body(rounds, mode)
        self.upstream.will(SHORT_REPLY)

        def restored_by(contender):
            contender.ask(body)
            return chat.count_restored(self.upstream.last_body)

        for name, contender in contenders.items():
            if contender.name in RESTORERS and (count := restored_by(contender)) != rounds:
                assert contender.name != "proxy", f"only {count} of {rounds} turns were restored"
                print(f"{name} restored {count} of {rounds} turns in {mode} mode.")
        trials = {name: lambda one=one: 1000 * one.ask(body) for name, one in contenders.items()}
        return in_turns(REQUESTS if rounds <= 200 else REQUESTS // 4, trials, slow=PEERS)

    def requests(self):
        with self.running(*self.names) as running:
            played = 0
            for rounds in sorted({20, 200, self.longest}):
                contenders = {one.name: one for one in running if rounds <= PEER_ROUNDS or one.name in self.names[:2]}
                if rounds > PEER_ROUNDS:
                    self.skip_to(contenders["proxy"], played, rounds)
                else:
                    for contender in contenders.values():
                        self.play(contender, range(played, rounds))
                played = rounds
                yield Row(f"Whole request, {rounds:,} rounds", "ms", self.time_request(contenders, rounds), 2.5)
                if rounds == 200:
                    yield Row("After a mode switch, 200 rounds", "ms", self.time_request(contenders, 200, "plan"), 3)

    def mirror(self):
        """Cursor keeps a mirror in <details>, so each turn comes back with it."""
        chat = Chat(200, keeps_mirror=True)
        with self.running("floor", "proxy", PROXY_COLLAPSIBLE_REASONING="true") as (floor, proxy):
            self.play(proxy, range(200), chat)
            times = self.time_request({"floor": floor, "proxy": proxy}, 200, chat=chat)
            proxy.ask(chat.body(200))
            assert b"<details>" not in self.upstream.last_body, "the mirror has reached the model"
        yield Row("Whole request with the mirror sent back, 200 rounds", "ms", times, 2.5)

    def upload(self):
        """The floor is given the reasoning that the proxy must find, so both send the same chat."""
        chat = Chat(100, chinese)
        body, sizes = chat.body(100), {}
        with self.running("floor", "proxy") as (floor, proxy):
            self.play(proxy, range(100), chat)
            self.upstream.will(SHORT_REPLY)
            for contender, request in ((floor, chat.with_reasoning(body)), (proxy, body)):
                contender.ask(request)
                assert chat.count_restored(self.upstream.last_body) == 100
                sizes[contender.name] = len(self.upstream.last_body) / 1000
        yield Row("Uploaded for a Chinese chat, 100 rounds", "kB", sizes, 1.02)

    def store(self):
        with self.running("proxy", "proxy") as (empty, full):
            full.stop()
            reply = Message("assistant", reasoning=prose("other", REASONING_CHARS))
            with closing(Database(full.store, 5)) as database:
                records = [Record(reply, [os.urandom(16) for _ in range(4)]) for _ in range(100_000)]
                database.write(lambda connection: [record(connection) for record in records])
            full.start()
            for contender in (empty, full):
                self.play(contender, range(200))
            empty.stop()
            size = sum(path.stat().st_size for path in empty.store.parent.glob(empty.store.name + "*"))
            sizes = {"proxy": size / 1000, "its reasoning": 200 * REASONING_CHARS / 1000}
            yield Row("Store after 200 rounds", "kB", sizes, 2, "its reasoning")
            empty.start()
            times = self.time_request({"proxy": full, "an empty store": empty}, 200)
            yield Row("With 100,000 replies stored, 200 rounds", "ms", times, 1.1, "an empty store")

    def chunks(self):
        def cpu_per_chunk(contender):
            count = 2000
            # A model is slower than any contender, so each chunk has a read of its own. Each has five characters.
            self.upstream.will(Say(prose("long", count * 4), prose("answer", count)), partial(asyncio.sleep, 0.002))
            before = contender.usage.cpu_seconds()
            contender.ask(self.chat.body(0))
            return (contender.usage.cpu_seconds() - before) / count * 1e6

        with self.running(*self.names) as running:
            self._check_that_nothing_is_held_back(running[1])
            trials = {one.name: partial(cpu_per_chunk, one) for one in running}
            yield Row("CPU a chunk", "µs", in_turns(7, trials, slow=PEERS), 1.25)

    def _check_that_nothing_is_held_back(self, proxy):
        """The upstream sends each chunk only when the one before it has reached the client."""
        arrived, waits = threading.Semaphore(1), []  # The first event is empty, and may stay behind.

        async def wait_for_the_client():
            waits.append(arrived.acquire(timeout=2))

        def on_block(block):
            blocks.append(block)
            arrived.release()

        blocks = []
        self.upstream.will(Say("ab</think>" * 20, "c" * 20, piece=2), wait_for_the_client)
        proxy.ask(self.chat.body(0), on_block)
        assert b"<think>" in b"".join(blocks), "the mirror is off"
        assert all(waits[:-1]), "a chunk was held back"

    def streams(self):
        body, few, many = self.chat.body(STREAM_ROUNDS), defaultdict(list), defaultdict(list)

        with self.running(*self.names) as running:
            for contender in running:
                self.play(contender, range(STREAM_ROUNDS))
            self.upstream.will(Say(prose("thought", 800), prose("answer", 200)), partial(asyncio.sleep, 0.025))
            for size, repeats, seconds in ((20, 10, few), (200, 5, many)):
                for repeat in range(repeats):
                    for contender in running if repeat == 0 else running[:2]:  # The peers meet each crowd once.
                        seconds[contender.name] += self.upstream.crowd(contender.port, body, size)
            peaks = {one.name: one.usage.megabytes(peak=True) for one in running}
        # A contender that lost a stream has no p99 to compare.
        p99 = {
            name: 1000 * sorted(times)[len(times) * 99 // 100 - 1] for name, times in few.items() if None not in times
        }
        failures = {name: 100 * times.count(None) / len(times) for name, times in many.items()}
        yield Row("20 streams at once, p99", "ms", p99, 1.25)
        yield Row("200 streams at once, failed", "%", failures, 0, None)
        yield Row("200 streams at once, peak memory", "MB", peaks, 80, None)

    def start(self):
        def restart(contender):
            contender.stop()
            return 1000 * contender.start()

        with self.running(*self.names, "zipapp") as running:
            times = in_turns(41, {one.name: partial(restart, one) for one in running}, slow=PEERS)
            time.sleep(1)
            idle = {one.name: one.usage.megabytes() for one in running}
        yield Row("Start to listening", "ms", times, 2)
        yield Row(
            "The zipapp's start", "ms", {"proxy": times["zipapp"], "a checkout": times["proxy"]}, 1.3, "a checkout"
        )
        yield Row("Idle memory", "MB", idle, 35, None)
