"""The one fake DeepSeek. Queue what it will do; it refuses what the real one refuses, and keeps what it got."""

import json
import random
import string
import threading
from collections import deque
from dataclasses import dataclass, field

from . import loopback

PASS_BACK = "The `reasoning_content` in the thinking mode must be passed back to the API."
MODELS = ("deepseek-flash", "deepseek-v4-pro")
USAGE = {
    "prompt_tokens": 300,
    "completion_tokens": 41,
    "total_tokens": 341,
    "prompt_tokens_details": {"cached_tokens": 256},
    "prompt_cache_hit_tokens": 256,
    "prompt_cache_miss_tokens": 44,
}
_ids = random.Random(0)


def call(name="read", arguments='{"path": "a.py"}', id=None):
    id = id or "call_00_" + "".join(_ids.choices(string.ascii_letters + string.digits, k=24))
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def error(message, **fields):
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, **fields}}


def event(delta, finish=None, **extra):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    envelope = {"id": "7c1e0a52", "object": "chat.completion.chunk", "created": 1798216456, "model": "deepseek-flash"}
    chunk = {**envelope, "system_fingerprint": "fp_fake", "choices": [choice], **extra}
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


@dataclass
class Say:
    """A reply. With `after`, only that many events are sent, and `then` takes over."""

    reasoning: str | None = "I should look."
    text: str = ""
    calls: list = field(default_factory=list)
    piece: int = 5
    finish: str | None = None
    usage: dict = field(default_factory=lambda: USAGE)
    after: int | None = None
    then: object = None

    def __call__(self, handler, request):
        if not request.get("stream"):
            return handler.reply(200, b"\n\n" + json.dumps(self.whole()).encode())
        handler.begin_stream()
        events = self.events()
        for data in events[: self.after]:
            handler.chunk(data)
        if self.after is not None and not self.then(handler):
            return None
        for data in events[self.after :] if self.after is not None else ():
            handler.chunk(data)
        return handler.chunk(b"")

    def _finish(self):
        return self.finish or ("tool_calls" if self.calls else "stop")

    def whole(self):
        message = {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning}
        if self.calls:
            message["tool_calls"] = [{"index": index, **item} for index, item in enumerate(self.calls)]
        choice = {"index": 0, "message": message, "finish_reason": self._finish()}
        return {"id": "7c1e0a52", "object": "chat.completion", "choices": [choice], "usage": self.usage}

    def events(self):
        def pieces(text):
            return [text[start : start + self.piece] for start in range(0, len(text), self.piece)]

        opening = {"content": ""} if self.reasoning is None else {"content": None, "reasoning_content": ""}
        deltas = [{"role": "assistant", **opening}]
        deltas += [{"content": None, "reasoning_content": piece} for piece in pieces(self.reasoning or "")]
        deltas += [{"content": piece, "reasoning_content": None} for piece in pieces(self.text)]
        for index, item in enumerate(self.calls):
            function = item["function"]
            deltas.append({"tool_calls": [{"index": index, **item, "function": {**function, "arguments": ""}}]})
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
                for piece in pieces(function["arguments"])
            ]
        last = event({"content": "", "reasoning_content": None}, self._finish(), usage=self.usage)
        return [*map(event, deltas), last, b"data: [DONE]\n\n"]


def cut(handler):
    handler.cut()


def end_early(handler):
    handler.chunk(b"")


class Silence:
    """Sends nothing more until the proxy hangs up."""

    def __init__(self):
        self.began = threading.Event()
        self.hung_up = threading.Event()

    def __call__(self, handler, request=None):
        self.began.set()
        try:
            handler.connection.recv(1)
        finally:
            handler.close_connection = True
            self.hung_up.set()


class Gate(threading.Event):
    """Holds the rest of a reply back until it is set."""

    def __call__(self, handler):
        return self.wait(20)


def refuse(status, message="No.", headers=None, **fields):
    body = message if isinstance(message, bytes) else error(message, **fields)
    return lambda handler, request: handler.reply(status, body, headers)


def overflow(messages, completion):
    return refuse(
        400,
        f"This model's maximum context length is 1048576 tokens. However, you requested {messages + completion} tokens"
        f" ({messages} in the messages, {completion} in the completion). Please reduce the length of the messages"
        " or completion.",
    )


def raw_stream(*blocks):
    def send(handler, request):
        handler.begin_stream()
        for block in (*blocks, b""):
            handler.chunk(block)

    return send


def simple_rules(raw):
    """The rules that matter most, and the pass-back rule in its strictest reported form."""
    request = json.loads(raw)
    if request["model"] not in (*MODELS, "deepseek-v4-flash"):
        return f"The supported API model names are {', '.join(MODELS)}, but you passed {request['model']}."
    thinks = request.get("thinking", {}).get("type") != "disabled"
    if thinks and request.get("tool_choice", "auto") not in ("auto", "none"):
        return "Thinking mode does not support this tool_choice"
    waiting = []
    for message in request["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'"
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            break
        waiting = [item["id"] for item in message.get("tool_calls", ())]
        if thinks and message["role"] == "assistant" and message.get("reasoning_content") is None:
            return PASS_BACK
    return "insufficient tool messages following tool_calls message" if waiting else None


class FakeDeepSeek(loopback.Server):
    def __init__(self, rules=simple_rules, tls=None):
        self.rules = rules
        self.script = deque()
        self.otherwise = Say("Nothing to do.", "Done.")
        self.requests = []
        self.headers = []
        self.bad_keys = {"", "sk-wrong-key"}
        self.has_money = True
        self.models = MODELS
        self.balance, self.balance_questions = "7.50", 0
        super().__init__(tls=tls)

    def will(self, *actions):
        self.script.extend(actions)

    @property
    def messages(self):
        return self.requests[-1]["messages"]

    @property
    def reasonings(self):
        return [message.get("reasoning_content") for message in self.messages if message["role"] == "assistant"]

    def serve(self, handler):
        raw = handler.body()
        key = handler.headers.get("Authorization", "").removeprefix("Bearer ")
        if key in self.bad_keys:
            return handler.reply(401, error(f"Authentication Fails, Your api key: ****{key[-4:]} is invalid"))
        if handler.path.endswith("/models"):
            return handler.reply(200, {"data": [{"id": name} for name in self.models]})
        if handler.path == "/user/balance":
            self.balance_questions += 1
            amount = {"currency": "USD", "total_balance": self.balance if self.has_money else "0.00"}
            return handler.reply(200, {"is_available": self.has_money, "balance_infos": [amount]})
        if handler.command == "GET":
            return handler.reply(404, error("Not Found"))
        request = json.loads(raw)
        self.requests.append(request)
        self.headers.append(handler.headers)
        if not self.has_money:
            return handler.reply(402, error("Insufficient Balance"))
        if problem := self.rules(raw):
            return handler.reply(400, error(problem))
        return (self.script.popleft() if self.script else self.otherwise)(handler, request)
