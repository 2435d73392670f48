"""`make soak`: many chats at once, through a proxy that is killed again and again and an upstream that misbehaves.

Then look-alike chats are played for 100,000 turns with each kind of call id, and every restored turn is checked.
It reads /proc, so it runs on Linux.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPException
from itertools import count
from pathlib import Path

from .support.client import Client, assistant, chat_body, result, system, user
from .support.deepseek import FakeDeepSeek, Say, Silence, call, cut, end_early, refuse
from .support.harness import COMMAND, Running, clean_environment
from .support.interleaved_chats import IDS, Player, broken_limits
from .support.loopback import free_port
from .support.procfs import Usage

TURNS_A_CHAT = 12
STALL_SECONDS = 4  # The proxy's request_timeout.
POOL_SIZE = 16
ALLOWED_GROWTH = {"threads": 0, "descriptors": 0, "megabytes": 8}  # SQLite's page cache may still be filling.
EXPECTED = ("finished", "restored", "cut", "stall", "503", "hang-up", "kill -9", "failed clearly")


class Soak:
    """Every reply has a serial number, in its text and its reasoning, by which both ends can check it."""

    def __init__(self, home, seed):
        self.counts, self.faults = Counter(), []
        self._counting = threading.Lock()
        self._home, self._rng = home, random.Random(seed)
        self._serials, self._replies = count(), {}
        self._chats = count()
        self._client = Client(free_port())
        self.deepseek = FakeDeepSeek()
        self.deepseek.otherwise = self._model
        self.proxy = self._launch()

    def _launch(self):
        flags = ["--port", self._client.port, "--base-url", self.deepseek.url, "--request-timeout", STALL_SECONDS]
        return Running([*COMMAND, "--no-ngrok", *map(str, flags)], self._home, clean_environment(self._home))

    def _note(self, what, times=1):
        with self._counting:
            self.counts[what] += times

    def _model(self, handler, request):
        self.deepseek.requests.clear()
        for turn in request["messages"]:
            if turn["role"] == "assistant":
                self._note("restored")
                if turn["reasoning_content"] != self._replies[turn["content"].split()[0]].reasoning:
                    self.faults.append(f"wrong restore: {turn}")
        name, rng = f"#{next(self._serials)}", self._rng
        calls = [call("read", json.dumps({"path": name}), rng.choice(("call_0", None)))] * (rng.random() < 0.8)
        self._replies[name] = reply = Say(f"Thought {name}. " * 20, f"{name} and so on, to the end.", calls, piece=40)
        (fault,) = rng.choices(("", "cut", "stall", "503"), (88, 6, 1, 5))
        self._note(fault)
        if fault == "503":
            return refuse(503, "Service is too busy.")(handler, request)
        if fault and not request["stream"]:
            handler.begin(200, {"Content-Length": 999}, json.dumps(reply.whole()).encode()[:200])
            return cut(handler) if fault == "cut" else Silence()(handler)
        if fault:
            reply.after = rng.randrange(len(reply.events()) - 2)
            reply.then = rng.choice((cut, end_early)) if fault == "cut" else Silence()
        return reply(handler, request)

    def _play_chats(self, until):
        while time.monotonic() < until:
            number = next(self._chats)
            rng, messages = random.Random(number), [system(), user(f"Task {number}.")]
            while len(messages) < 2 * TURNS_A_CHAT and time.monotonic() < until:
                if rng.random() < 0.1:
                    messages[0] = system(f"Mode {len(messages)}.")
                try:
                    messages += self._step(messages, rng, key=f"sk-soak-key-{number % 3}")
                except (OSError, HTTPException):  # The proxy was killed.
                    time.sleep(0.2)

    def _step(self, messages, rng, key):
        """The messages that one request adds to its chat."""
        if rng.random() < 0.05:
            connection = self._client.open("POST", "/v1/chat/completions", chat_body(messages), key)
            time.sleep(rng.random() / 5)
            connection.close()
            self._note("hang-up")
            return []
        answer = self._client.chat(*messages, key=key, stream=rng.random() < 0.8)
        if answer.status == 409:
            self.faults.append(f"a finished reply was lost: {messages}")
            del messages[2:]
            return []
        if answer.error:
            self._note("failed clearly")
            if answer.finish or answer.is_done:
                self.faults.append(f"a failed answer was marked as finished: {answer.body}")
            return []
        text = answer.text.rpartition("</think>\n\n")[2]
        reply = self._replies.get(text.partition(" ")[0], Say())
        if (answer.reasoning, text, answer.calls) != (reply.reasoning, reply.text, reply.calls) or not answer.finish:
            self.faults.append(f"a broken answer passed as whole: {answer.body}")
            return []
        self._note("finished")
        return [assistant(answer.text, *answer.calls), result(answer.calls[0]) if answer.calls else user("Go on.")]

    def run(self, chats, seconds, kills=0):
        until = time.monotonic() + seconds
        threads = [threading.Thread(target=self._play_chats, args=(until,)) for _ in range(chats)]
        for thread in threads:
            thread.start()
        for _ in range(kills):
            time.sleep(seconds / (kills + 1))
            self.proxy.kill()
            self.check_log()
            self._note("kill -9")
            self.proxy = self._launch()
        for thread in threads:
            thread.join()

    def check_log(self):
        self.faults += re.findall(r".*(?:Traceback|\bstore\b).*", self.proxy.output)

    def resources_at_rest(self):
        time.sleep(2)
        usage = Usage(self.proxy.process.pid)
        # The pool keeps a varying number of idle connections, so it has a bound of its own.
        pooled = usage.connections_to(self.deepseek.port)
        if pooled > POOL_SIZE:
            self.faults.append(f"{pooled} upstream connections stay open")
        return {
            "threads": usage.threads(),
            "descriptors": usage.descriptors() - pooled,
            "pooled": pooled,
            "megabytes": round(usage.megabytes()),
        }


def faults_under_load(options):
    with tempfile.TemporaryDirectory() as home:
        soak = Soak(Path(home), options.seed)
        try:
            soak.run(options.chats, options.seconds / 2, kills=int(options.seconds / 15))
            samples = []
            for _ in range(3):
                soak.run(options.chats, options.seconds / 6)
                samples.append(soak.resources_at_rest())
                print("At rest:", samples[-1], flush=True)
        finally:
            status = soak.proxy.stop()
    soak.check_log()
    print(", ".join(f"{name}: {soak.counts[name]:,}" for name in EXPECTED), flush=True)
    soak.faults += [f"no {name} happened" for name in EXPECTED if not soak.counts[name]]
    soak.faults += [
        f"{name} grew" for name, most in ALLOWED_GROWTH.items() if samples[2][name] - samples[1][name] > most
    ]
    return soak.faults + [f"the proxy exited with {status}"] * (status != 0)


def faults_in_matching(options, ids):
    with tempfile.TemporaryDirectory() as folder:
        player = Player(Path(folder, "store"), options.seed, ids).play(options.turns)
    names = ("turns", "wrong", "identical", "409", "lost call", "lost answer", "lost message")
    figures = ", ".join(f"{name}: {player.counts[name]:,}" for name in names)
    print(f"With {ids} ids:", figures, flush=True)
    return broken_limits(player, ids)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--chats", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=120, help="half with kills, half to watch for growth; 0 skips")
    parser.add_argument("--turns", type=int, default=100_000, help="of the look-alike chats; 0 skips them")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults = faults_under_load(options) if options.seconds else []
    if options.turns:
        with ProcessPoolExecutor(2) as pool:
            for found in pool.map(faults_in_matching, [options] * len(IDS), IDS):
                faults += found
    print("\n".join(fault[:1500] for fault in faults[:10]) or "No fault.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
