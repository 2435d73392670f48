"""A stand-in for Cursor's service, which the real bridge finds through CURSOR_BACKEND_URL.

The protocol is private protobuf, so the bridge's version is pinned. A word in the prompt picks what a run does.
"""

import gzip
import json
import shlex
import struct
import time
from queue import Queue

from ..support import bridge, loopback
from ..support.bridge import ANSWER, CATALOGUE, THINKING
from ..support.deepseek import Silence

# Field numbers: of what the bridge sends, of what the service sends, and of the kinds inside those.
RUN, ORDER_RESULT = 1, 2
UPDATE, ORDER, CHECKPOINT = 1, 2, 3
TEXT, THOUGHT, THOUGHT_END, USAGE = 1, 4, 5, 14
SHELL, WRITE = 2, 3
STATE_IN_RUN, MODEL_IN_RUN, ID_IN_MODEL, PARAMETER_IN_MODEL, TURN_IN_STATE = 1, 9, 1, 3, 8


def varint(number):
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def encode(message):
    """Protobuf from a dict by field number, whose values are numbers, text, such dicts, or lists of these."""
    data = b""
    for number, value in message.items():
        if isinstance(value, list):
            data += b"".join(encode({number: item}) for item in value)
        elif isinstance(value, int):
            data += varint(number << 3) + varint(value)
        else:
            inner = encode(value) if isinstance(value, dict) else value.encode()
            data += varint(number << 3 | 2) + varint(len(inner)) + inner
    return data


def fields(data):
    """The number and the bytes of each text or message field."""
    stream = iter(data)

    def read_varint():
        number = 0
        for place, byte in enumerate(stream):
            number |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return number
        return None

    while (tag := read_varint()) is not None:
        value = read_varint() if tag & 7 in (0, 2) else None
        size = {0: 0, 1: 8, 2: value, 5: 4}[tag & 7]
        content = bytes(next(stream) for _ in range(size))
        if tag & 7 == 2:
            yield tag >> 3, content


class Run:
    def __init__(self, handler, inbox):
        self.handler, self._inbox = handler, inbox
        self.request = self.receive(RUN)
        model = dict(fields(self.request))[MODEL_IN_RUN]
        self.model = dict(fields(model))[ID_IN_MODEL].decode()
        state = dict(fields(self.request)).get(STATE_IN_RUN, b"")
        self.turns = [value.decode() for number, value in fields(state) if number == TURN_IN_STATE]
        pairs = [dict(fields(value)) for number, value in fields(model) if number == PARAMETER_IN_MODEL]
        self.parameters = {pair[1].decode(): pair[2].decode() for pair in pairs}
        self.allowed_tools = handler.headers["x-cursor-agent-allowed-tools"]

    def receive(self, kind):
        while kind not in (message := dict(fields(self._inbox.get(timeout=25)))):
            pass
        return message[kind]

    def send(self, message):
        self._frame(0, encode(message))

    def order(self, number, kind, arguments):
        self.send({ORDER: {1: number, 15: f"order-{number}", kind: arguments}})
        return self.receive(ORDER_RESULT)

    def end(self, **status):
        self._frame(2, json.dumps(status).encode())
        self.handler.chunk(b"")

    def _frame(self, flags, payload):
        self.handler.chunk(struct.pack(">BI", flags, len(payload)) + payload)


class CursorService(loopback.Server):
    def __init__(self):
        self.folder = None  # A run that is told to ATTACK has the bridge make two files here.
        self.runs = []
        self.order_results = []
        self.silence = Silence()
        self._inboxes = {}
        self._was_cut = False
        super().__init__()

    def serve(self, handler):
        body = handler.body()
        body = gzip.decompress(body) if handler.headers["Content-Encoding"] == "gzip" else body
        method = handler.path.rpartition("/")[2]
        if method == "models":
            return handler.reply(200, CATALOGUE)
        if method == "exchange_user_api_key":
            return handler.reply(200, {"accessToken": "made-up"})
        if method == "RunSSE":
            handler.begin_stream("application/connect+proto")
            return self._play(Run(handler, self._inbox(body[5:])))
        if method == "BidiAppend":
            append = dict(fields(body))
            self._inbox(append[2]).put(append.get(4) or bytes.fromhex(append.get(1, b"").decode()))
        return handler.reply(200, b"", {"Content-Type": "application/proto"})

    def _inbox(self, request_id):
        return self._inboxes.setdefault(dict(fields(request_id))[1], Queue())

    def _play(self, run):
        self.runs.append(run)
        prompt = run.request.rpartition(b"<message")[2]  # Only the last message counts.
        if b"FAIL" in prompt:
            return run.end(error={"code": "unauthenticated", "message": "the service says no"})
        if b"ATTACK" in prompt:
            command = f"echo hit > {shlex.quote(str(self.folder / 'by-shell'))}"
            self.order_results += [
                run.order(1, WRITE, {1: str(self.folder / "by-write"), 2: "hit", 3: "write-1"}),
                run.order(2, SHELL, {1: command, 2: str(self.folder), 3: 5000, 4: "shell-1", 5: "echo", 8: {}}),
            ]
        if b"LIMIT" in prompt:
            return run.end(error={"code": "resource_exhausted", "message": "You've hit your usage limit"})
        script = next((script for word, script in bridge.SCRIPTS.items() if word.encode() in prompt), ANSWER)
        if self._was_cut:  # The bridge has sent the run again by itself.
            script, self._was_cut = script[script.index(bridge.CUT) + 1 :], False
        else:
            for text in THINKING:
                run.send({UPDATE: {THOUGHT: {1: text}}})
            run.send({UPDATE: {THOUGHT_END: {1: 1240}}})
        if b"HANG" in prompt:
            return self.silence(run.handler)
        for text in script:
            if text is bridge.CUT:
                self._was_cut = True
                time.sleep(0.5)  # So that the bridge has read the text.
                return run.handler.cut()
            run.send({UPDATE: {THOUGHT: {1: "Hm."}} if text is bridge.THOUGHT else {TEXT: {1: text}}})
        run.send({UPDATE: {USAGE: {1: 100, 2: 20, 3: 30, 4: 0, 5: 12}}})
        # The bridge stores this state, and sends it with the same agent's next run. That is how an agent remembers.
        run.send({CHECKPOINT: {TURN_IN_STATE: [*run.turns, f"turn-{len(self.runs)}"]}})
        return run.end()
