"""Talks to the proxy as clients do."""

import json
from http.client import HTTPConnection

KEY = "sk-test-0123456789abcdefghijklmn"
OUTSIDE = {"Host": "demo.ngrok-free.dev", "X-Forwarded-For": "203.0.113.7", "X-Forwarded-Proto": "https"}
HEAD = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n".encode()
CURSOR = {"User-Agent": "Cursor/1.0"}


def tool(name="read", parameters=None, **fields):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}} if parameters is None else parameters
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def system(text="You are a coding agent."):
    return {"role": "system", "content": text}


def user(content="Fix the bug."):
    return {"role": "user", "content": content}


def assistant(content="", *calls, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def result(call, content="ok"):
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


def chat_body(messages, **fields):
    """`...` leaves a default field out."""
    body = {"model": "deepseek-v4-pro", "stream": True, "tools": [tool()], "messages": messages, **fields}
    return {name: value for name, value in body.items() if value is not ...}


class Answer:
    """A response, with a stream's deltas joined as a client joins them."""

    def __init__(self, response, body):
        self.status, self.headers, self.body = response.status, response.headers, body
        self.is_stream = response.getheader("Content-Type") == "text/event-stream"
        self.is_done = body.endswith(b"data: [DONE]\n\n")
        if self.is_stream:
            self.events = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
        else:
            self.events = [json.loads(body)] if body.lstrip().startswith(b"{") else [{}]
        self.json = self.events[-1] if self.events else {}
        self.error = self.json.get("error")
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        self.deltas = [choice.get("delta", choice.get("message")) for choice in choices]
        self.finish = choices[-1]["finish_reason"] if choices else None
        self.text = "".join(delta.get("content", "") for delta in self.deltas)
        self.reasoning = "".join(delta.get("reasoning_content", "") for delta in self.deltas)
        self.calls = []
        for piece in (piece for delta in self.deltas for piece in delta.get("tool_calls", ())):
            if "id" in piece:
                self.calls.append({"id": piece["id"], "type": piece["type"], "function": dict(piece["function"])})
            else:
                self.calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]

    @property
    def turn(self):
        """What Cursor sends back: everything but the reasoning."""
        return assistant(self.text, *self.calls)


class Client:
    """It sends its own `key` and `headers`, unless a request names others. `run_secret` opens the status data."""

    def __init__(self, port, key=KEY, headers=None, run_secret=None):
        self.port, self.key, self.headers, self.run_secret = port, key, headers or {}, run_secret

    def open(self, method, path, body=None, key=..., headers=None):
        key = self.key if key is ... else key
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            connection.request(
                method,
                path,
                body,
                {**({"Authorization": f"Bearer {key}"} if key else {}), **self.headers, **(headers or {})},
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def request(self, *args, **options):
        connection = self.open(*args, **options)
        try:
            response = connection.getresponse()
            return Answer(response, response.read())
        finally:
            connection.close()

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def state(self):
        return self.get("/status.json", key=self.run_secret).json

    def post(self, body, path="/v1/chat/completions", **options):
        return self.request("POST", path, body, **options)

    def chat(self, *messages, key=..., headers=None, **fields):
        return self.post(chat_body(list(messages) or [user()], **fields), key=key, headers=headers)

    def begin(self, *messages, until, key=..., headers=None, **fields):
        """Start a stream, and read until some text has arrived."""
        return Unfinished(
            self.open("POST", "/v1/chat/completions", chat_body(list(messages), **fields), key, headers), until
        )


class Unfinished:
    def __init__(self, connection, until):
        self.connection = connection
        self.response = connection.getresponse()
        self.received = b""
        while until.encode() not in self.received:
            block = self.response.read1()
            assert block, f"the stream ended without {until!r}: {self.received!r}"
            self.received += block

    def stop(self):
        """Hang up, as Stop does, and return what had arrived."""
        self.response.close()
        self.connection.close()
        return Answer(self.response, self.received.rpartition(b"\n\n")[0])

    def finish(self):
        try:
            return Answer(self.response, self.received + self.response.read())
        finally:
            self.connection.close()
