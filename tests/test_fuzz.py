"""Seeded fuzzing of the parsers that we wrote. Each input works, or ends in one of our own clear errors.

FUZZ_CASES and FUZZ_SEED make the run longer or different.
"""

import io
import json
import os
import random
import re
import unittest
from itertools import chain

from deepseek_cursor_proxy.backends.bridge import rpc
from deepseek_cursor_proxy.backends.completions.stream import StreamReader
from deepseek_cursor_proxy.chat import Delta, Reply
from deepseek_cursor_proxy.clients.replies import StreamWriter, WholeWriter
from deepseek_cursor_proxy.errors import ProxyError, SettingsError
from deepseek_cursor_proxy.server import connection as framing
from deepseek_cursor_proxy.settings import formats, sources
from deepseek_cursor_proxy.system.jsontext import encode

from .support import messy
from .support.deepseek import Say, call
from .support.harness import SAMPLES
from .support.leaks import BLOCK, FLASH_BLOCK, relayed
from .support.stages import ROUTE, built, planned

CASES = int(os.environ.get("FUZZ_CASES", "400"))
SEED = int(os.environ.get("FUZZ_SEED", "1"))
SPLINTERS = (
    *(bytes([byte]) for byte in b"\"'\\#:{}[],\n\r\x00\xff -=~"),
    b"\\ud83d",
    b"9" * 5000,
    b"null",
    b"[" * 3000,
)


def mangled(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        data[start : start + rng.choice((0, 0, 1, 9, 999))] = rng.choice((b"", rng.randbytes(1), *SPLINTERS))
    return bytes(data)


class Fuzz(unittest.TestCase):
    def fuzz(self, make, parse):
        rng, accepted = random.Random(SEED), 0
        for _ in range(CASES):
            data = make(rng)
            try:
                parse(data)
                accepted += 1
            except (ProxyError, SettingsError) as error:
                self.assertGreater(len(str(error)), 15)
            except Exception as error:
                raise AssertionError(f"{error!r} for {data[:3000]!r}") from error
        self.assertTrue(0 < accepted < CASES, "the inputs must include both good and bad ones")

    def test_config_files(self):
        sample = (SAMPLES / "config-2026-05.yaml").read_bytes() + b"trace_dir: '~/a'\nngrok_url: \"a.b\" # c\n"
        self.fuzz(
            lambda rng: mangled(sample, rng).decode(errors="replace"),
            lambda text: sources.parse_entries(formats.read_config(text, "config")),
        )

    def test_dotenv_files(self):
        sample = b"export A=\"a b\" # c\nB='x'\nC=1\n"
        self.fuzz(
            lambda rng: mangled(sample, rng).decode(errors="replace"),
            lambda text: list(formats.read_dotenv(text, "ABC")),
        )

    def test_chunked_bodies(self):
        sample = b"5;x=y\r\nhello\r\nA\r\n0123456789\r\n0\r\nTrailer: 1\r\n\r\n"
        self.fuzz(lambda rng: mangled(sample, rng), lambda data: framing.read_body(io.BytesIO(data), None, 100))

    def test_bridge_frames(self):
        sample = rpc.frame({"a": 1}) + b'\x02\x00\x00\x00\x0c{"error":{}}'
        self.fuzz(lambda rng: mangled(sample, rng), lambda data: list(rpc.read_frames([data])))

    def test_upstream_replies(self):
        say = Say("Hm.", "So.", [call(), call("patch", '{"input": "a\\n\\ud83d\\ude42"}')])
        body = b'{"input": "x", "stream": true, "tools": [{"type": "custom", "name": "patch"}]}'
        plan = planned(body)

        def make(rng):
            if rng.random() < 0.5:
                return mangled(b"".join(say.events()), rng)
            chunks = messy.with_wrong_types([json.loads(event[6:]) for event in say.events()[:-1]], rng)
            return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()

        def relay(data):
            reply, reader, writer, shown = (
                Reply(),
                StreamReader(ROUTE, plan.family, is_whole=False),
                StreamWriter(plan),
                "",
            )
            for delta in chain(reader.read([data]), reader.ending()):
                reply.add(delta)
                shown += writer.write(delta, plan)
            for line in shown.split("\n\n")[:-1]:
                json.loads(line.removeprefix("data: "))
            json.loads(WholeWriter(plan).end(reply))

        self.fuzz(make, relay)

    def test_encoding_replaces_exactly_the_lone_halves_of_emojis(self):
        rng = random.Random(SEED)
        for _ in range(CASES):
            text = "".join(rng.choices(("\\", "ud83d", "\ud83d.", "\ude42", "🙂", "한", "a"), k=4))
            self.assertEqual(json.loads(encode(text)), re.sub("[\ud800-\udfff]", "\ufffd", text))

    def test_leaked_markup(self):
        rng, calls = random.Random(SEED), 0
        for _ in range(CASES):
            text = mangled(f"So.{rng.choice((BLOCK, FLASH_BLOCK))}".encode(), rng).decode(errors="replace")
            size = rng.randint(1, 30)
            pieces = [Delta(text=text[at : at + size]) for at in range(0, len(text), size)]
            whole, split = (relayed([*deltas, Delta(finish="stop")]).turn() for deltas in ([Delta(text=text)], pieces))
            self.assertEqual(
                (whole.text, [c[1:] for c in whole.calls]), (split.text, [c[1:] for c in split.calls]), text
            )
            self.assertTrue(text.startswith(whole.text) if whole.calls else whole.text == text, text)
            calls += sum(isinstance(json.loads(made.arguments), dict) for made in whole.calls)
        self.assertTrue(0 < calls < CASES, "the inputs must include both good and bad ones")

    def test_requests(self):
        def make(rng):
            body = messy.Conversation(rng).body()
            if rng.random() < 0.2:
                return mangled(json.dumps(body).encode(), rng)
            return json.dumps(messy.with_wrong_types(body, rng)).encode()

        def prepare(data):
            json.loads(encode(built(data)))

        self.fuzz(make, prepare)
