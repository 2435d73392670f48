"""`make soak`, in three parts. It reads /proc, so it runs on Linux.

1. Many chats at once, through a proxy that is killed again and again and a provider that misbehaves.
2. Twenty agents work through an outage, once with a fallback and once without.
3. Look-alike chats are played for 100,000 turns with each kind of call id, and every restored turn is checked.
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.client import HTTPException
from itertools import count
from pathlib import Path

from .support.client import CURSOR, KEY, Client, Unfinished, assistant, chat_body, result, system, user
from .support.deepseek import FakeDeepSeek, Say, Silence, call, cut, end_early, refuse
from .support.harness import COMMAND, Running, clean_environment
from .support.interleaved_chats import IDS, Player, broken_limits
from .support.loopback import free_port
from .support.procfs import Usage

PATH = "/v1/chat/completions"
TURNS_A_CHAT = 12
POOL_SIZE = 16


class Soak:
    """Every reply has a serial number, in its text and its reasoning, by which both ends can check it."""

    EXPECTED = ()  # A run in which one of these never happened has not tested what it should.

    def __init__(self, home, seed):
        self.counts, self.faults = Counter(), []
        self._counting = threading.Lock()
        self._home, self._rng = home, random.Random(seed)
        self._serials, self._replies = count(), {}
        self._chats = count()
        self._client = Client(free_port())
        self._providers = []

    def _provider(self, model):
        def checking(handler, request):
            provider.requests.clear()
            provider.headers.clear()
            for turn in request["messages"]:
                if turn["role"] == "assistant":
                    self._note("restored")
                    reply = self._replies.get(turn["content"].partition(" ")[0], Say())
                    if (turn["reasoning_content"], turn["content"]) != (reply.reasoning, reply.text):
                        self.faults.append(f"wrong restore: {turn}")
            model(handler, request)

        provider = FakeDeepSeek()
        provider.otherwise = checking
        self._providers.append(provider)
        return provider

    def _launch(self, *flags):
        flags = ["--no-ngrok", "--port", self._client.port, "--base-url", self._providers[0].url, *flags]
        self.proxy = Running([*COMMAND, *map(str, flags)], self._home, clean_environment(self._home))

    def _note(self, what, times=1):
        with self._counting:
            self.counts[what] += times

    def _new_reply(self, call_id=None):
        name = f"#{next(self._serials)}"
        calls = [call("read", json.dumps({"path": name}), call_id)] * (self._rng.random() < 0.8)
        self._replies[name] = Say(f"Thought {name}. " * 20, f"{name} and so on, to the end.", calls, piece=40)
        return self._replies[name]

    def _play_chats(self, until):
        while time.monotonic() < until:
            number = next(self._chats)
            rng, messages = random.Random(number), [system(), user(f"Task {number}.")]
            while len(messages) < 2 * TURNS_A_CHAT and time.monotonic() < until:
                if rng.random() < 0.1:
                    messages[0] = system(f"Mode {len(messages)}.")
                messages += self._step(messages, rng, number)

    def _added_by(self, answer, messages):
        """Judge an answer, and return the messages that it adds to its chat."""
        if answer.status == 409:
            self.faults.append(f"a finished reply was lost: {messages}")
            del messages[2:]
            return []
        text = re.sub(r"(?s)\A<think>.*?(</think>\n\n|\Z)", "", answer.text)
        names = set(re.findall(r"#\d+(?=[ \"\\])", text + json.dumps(answer.calls)))
        if len(answer.calls) > 1 or len(names) > 1:
            self.faults.append(f"a call or a text was delivered twice: {answer.body}")
        if answer.error:
            self._note("failed clearly")
            if answer.finish or answer.is_done:
                self.faults.append(f"a failed answer was marked as finished: {answer.body}")
            return []
        reply = self._replies.get(text.partition(" ")[0], Say())
        is_whole = (text, answer.calls) == (reply.text, reply.calls) and answer.reasoning.endswith(reply.reasoning)
        if not (is_whole and answer.finish):
            self.faults.append(f"a broken answer passed as whole: {answer.body}")
            return []
        self._note("finished")
        self._note("finished after a break", answer.reasoning != reply.reasoning)
        return [assistant(answer.text, *answer.calls), result(answer.calls[0]) if answer.calls else user("Go on.")]

    def _start_chats(self, chats, seconds):
        until = time.monotonic() + seconds
        pool = ThreadPoolExecutor(chats)
        running = [pool.submit(self._play_chats, until) for _ in range(chats)]
        pool.shutdown(wait=False)
        return running

    def _check_log(self):
        self.faults += re.findall(r".*(?:Traceback|\bstore\b).*", self.proxy.output)

    def _resources_at_rest(self):
        time.sleep(2)
        usage = Usage(self.proxy.process.pid)
        # A pool keeps a varying number of idle connections, so it has a bound of its own.
        pools = [usage.connections_to(provider.port) for provider in self._providers]
        if max(pools) > POOL_SIZE:
            self.faults.append(f"{max(pools)} upstream connections stay open")
        return {
            "threads": usage.threads(),
            "descriptors": usage.descriptors() - sum(pools),
            "pooled": sum(pools),
            "megabytes": round(usage.megabytes()),
        }

    def _end(self):
        if status := self.proxy.stop():
            self.faults.append(f"the proxy exited with {status}")
        self._check_log()

    def _report(self, title):
        print(f"{title}:", ", ".join(f"{name}: {self.counts[name]:,}" for name in self.EXPECTED), flush=True)
        return self.faults + [f"{title}: no {name} happened" for name in self.EXPECTED if not self.counts[name]]


class Load(Soak):
    """Half of the chats are Cursor's."""

    EXPECTED = ("finished", "restored", "cut", "stall", "503", "hang-up", "kill -9", "failed clearly")
    STALL_SECONDS = 4  # The proxy's request_timeout.
    ALLOWED_GROWTH = (("threads", 0), ("descriptors", 0), ("megabytes", 8))  # SQLite's page cache may still be filling.

    def _model(self, handler, request):
        rng = self._rng
        reply = self._new_reply(rng.choice(("call_0", None)))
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

    def _step(self, messages, rng, chat):
        caller = {"key": f"sk-soak-key-{chat % 3}", "headers": CURSOR if chat % 2 else None}
        try:
            if rng.random() >= 0.05:
                return self._added_by(self._client.chat(*messages, stream=rng.random() < 0.8, **caller), messages)
            connection = self._client.open("POST", PATH, chat_body(messages), **caller)
            time.sleep(rng.random() / 5)
            connection.close()
            self._note("hang-up")
        except (OSError, HTTPException):  # The proxy was killed.
            time.sleep(0.2)
        return []

    def _period(self, chats, seconds, kills=0):
        running = self._start_chats(chats, seconds)
        for _ in range(kills):
            time.sleep(seconds / (kills + 1))
            self.proxy.kill()
            self._check_log()
            self._note("kill -9")
            self._launch("--request-timeout", self.STALL_SECONDS)
        for chat in running:
            chat.result()

    def run(self, chats, seconds):
        self._provider(self._model)
        self._launch("--request-timeout", self.STALL_SECONDS)
        try:
            self._period(chats, seconds / 2, kills=int(seconds / 15))
            samples = []
            for _ in range(3):
                self._period(chats, seconds / 6)
                samples.append(self._resources_at_rest())
                print("At rest:", samples[-1], flush=True)
        finally:
            self._end()
        self.faults += [
            f"{name} grew" for name, most in self.ALLOWED_GROWTH if samples[2][name] - samples[1][name] > most
        ]
        return self._report("Under load")


class Outage(Soak):
    """The main provider works, is down for longer than any client's own retries last, and works again.

    At all times, some answers break while the model thinks and some later. The waits are the proxy's real ones.
    """

    EXPECTED = ("finished", "restored", "finished after a break", "failed clearly", "long wait", "Stop", "billed")
    AGENTS = 20
    UP_SECONDS, DOWN_SECONDS = 5, 25
    # Each attempt that reports its usage reports this much output. All estimates together stay far below it.
    TOKENS = 10_000_000
    TOKENS_A_CHARACTER = 0.3  # DeepSeek's own figure, from which the others are estimated.

    def _model(self, handler, request, may_break=True):
        """Returns whether the answer broke."""
        rng, reply = self._rng, self._new_reply()
        reply.usage = reply.usage | {"completion_tokens": self.TOKENS}
        (fault,) = rng.choices(("", "cut", "aborted"), (80, 15, 5)) if may_break else ("",)
        if fault == "cut":
            all_but_the_finish = len(reply.events()) - 2
            reply.after = min(rng.randrange(2, all_but_the_finish + 3), all_but_the_finish)
            reply.then = rng.choice((cut, end_early))
        elif fault == "aborted":
            reply.text, reply.calls, reply.finish = "", [], "insufficient_system_resource"
        self._note("billed")
        if fault == "cut":
            self._note(
                "estimated tokens", round(self.TOKENS_A_CHARACTER * characters_in(reply.events()[: reply.after]))
            )
        else:
            self._note("reported tokens", self.TOKENS)
        reply(handler, request)
        return bool(fault)

    def _main_model(self, handler, request):
        now = time.monotonic()
        if now < self._down_at:
            # After two breaks in one request, all chats would be at the fallback before the outage begins.
            step = json.dumps(request["messages"])
            if self._model(handler, request, may_break=step not in self._broken_steps):
                self._broken_steps.add(step)
        elif now > self._up_at:
            self._model(handler, request)
        elif self._rng.random() < 0.3:
            cut(handler)
        else:
            refuse(self._rng.choice((429, 500, 503)), "Service is too busy.")(handler, request)

    def _step(self, messages, rng, chat):
        time.sleep(rng.random() / 2)
        began = time.monotonic()
        connection = self._client.open("POST", PATH, chat_body(messages), headers=CURSOR)
        connection.sock.settimeout(3 * self.DOWN_SECONDS)
        if self._down_at < began < self._down_at + 1 and rng.random() < 0.4:
            Unfinished(connection, until="Waiting for").stop()
            self._note("Stop")
            return []
        answer = Unfinished(connection, until="").finish()
        if answer.error and "Thought" not in answer.reasoning:
            self.faults.append(f"the outage ended an agent's run: {answer.body}")
        if time.monotonic() - began > 10:
            self._note("long wait")
            self._note("takeover", time.monotonic() < self._up_at)
        return self._added_by(answer, messages)

    def _check_accounts(self):
        printed = subprocess.check_output([*COMMAND, "stats", "--json"], env=clean_environment(self._home))
        counted = json.loads(printed)["total"]["output_tokens"]
        billed = self.counts["reported tokens"] + self.counts["estimated tokens"]
        if abs(counted - billed) > 6:  # That allows for rounding. The shortest broken answer has 12 tokens.
            self.faults.append(f"{billed:,} tokens of output were billed, but {counted:,} were counted")

    def run(self, has_fallback):
        self._provider(self._main_model)
        settings = [f"api_key: {KEY}"]
        if has_fallback:
            self.EXPECTED += ("takeover",)
            url = self._provider(self._model).url
            settings += ["second.provider: deepseek", f"second.base_url: {url}", "second.api_key: sk-soak-second-key"]
            settings.append("fallback_model: second/deepseek-v4-pro")
        config = self._home / ".deepseek-cursor-proxy" / "config.yaml"
        config.parent.mkdir()
        config.write_text("\n".join(settings))
        self._launch()
        try:
            self._down_at, self._up_at, self._broken_steps = math.inf, math.inf, set()
            for agent in self._start_chats(self.AGENTS, 1):
                agent.result()
            before = self._resources_at_rest()
            self._down_at = time.monotonic() + self.UP_SECONDS
            self._up_at = self._down_at + self.DOWN_SECONDS
            for agent in self._start_chats(self.AGENTS, 2 * self.UP_SECONDS + self.DOWN_SECONDS):
                agent.result()
            after = self._resources_at_rest()
        finally:
            self._end()
        self._check_accounts()
        if not has_fallback and self.counts["long wait"] < self.AGENTS:
            self.faults.append(f"only {self.counts['long wait']} agents waited")
        for name in ("threads", "descriptors"):
            if after[name] > before[name]:
                self.faults.append(f"the outage left {name} behind: {before[name]} became {after[name]}")
        return self._report(f"An outage {'with' if has_fallback else 'without'} a fallback")


def characters_in(events):
    deltas = [json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"] for event in events]
    texts = [delta.get(field) or "" for delta in deltas for field in ("reasoning_content", "content")]
    for delta in deltas:
        for piece in delta.get("tool_calls", ()):
            texts += piece["function"].values()
    return len("".join(texts))


def faults_of(part, seed, *arguments):
    with tempfile.TemporaryDirectory() as home:
        return part(Path(home), seed).run(*arguments)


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
    parser.add_argument("--no-outages", action="store_true", help="skip the outages, which take a minute")
    parser.add_argument("--turns", type=int, default=100_000, help="of the look-alike chats; 0 skips them")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults = faults_of(Load, options.seed, options.chats, options.seconds) if options.seconds else []
    # The outages mostly wait, so they run beside the look-alike chats. With a process for each, no core stands idle.
    with ProcessPoolExecutor(len(IDS) + 2) as pool:
        jobs = [pool.submit(faults_in_matching, options, ids) for ids in IDS if options.turns]
        if not options.no_outages:
            jobs += [pool.submit(faults_of, Outage, options.seed, has_fallback) for has_fallback in (True, False)]
        for job in jobs:
            faults += job.result()
    print("\n".join(fault[:1500] for fault in faults[:10]) or "No fault.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
