"""A small fake of the Cursor SDK bridge: `bridge FOLDER VERSION --workspace DIR`.

A word in the prompt picks what a run does. Every call is noted in FOLDER.
"""

import itertools
import json
import os
import struct
import sys
import threading
import time
from pathlib import Path

from . import loopback

CURSOR_KEY = "key_made_up_for_tests"
THINKING = ("17 x 20 = 340, ", "plus 51.")
ANSWER = ("39", "1")
THOUGHT, CUT = object(), object()
# What Cursor's service sends after the first thought, by a word in the prompt. After a CUT it begins again.
SCRIPTS = {
    "PARTS": ("First part. ", THOUGHT, "Second part."),
    "RESTART": ("The answer is 3", CUT, "The answer is 3", "91."),
    "RETHINK": ("The answer is 3", CUT, THOUGHT, "The answer is 3", "91."),
    "FENCED": ("```json\n", '{"answer": 391}', "\n```"),
}


def _parameter(id, *values):
    return {"id": id, "displayName": id.title(), "values": [{"value": v, "displayName": v.title()} for v in values]}


def _model(id, *parameters):
    return {"id": id, "displayName": id.title(), **({"parameters": list(parameters)} if parameters else {})}


_SWITCH, _FAST = _parameter("thinking", "false", "true"), _parameter("fast", "false", "true")
_CONTEXT = _parameter("context", "200k", "1m")
CATALOGUE = {
    "items": [
        # The shapes in Cursor's live catalogue.
        _model("composer-2.5", _FAST),
        _model("claude-opus-4-6", _SWITCH, _CONTEXT, _parameter("effort", "low", "medium", "high", "max"))
        | {"aliases": ["opus"]},
        _model("claude-sonnet-5-5", _SWITCH, _parameter("reasoning_effort", "low", "medium", "high")),
        _model("claude-haiku-4-5", _SWITCH),
        _model("gpt-5.5", _parameter("reasoning", "none", "low", "medium", "high", "extra-high"), _FAST),
        _model("grok-4.6", _parameter("effort", "low", "high", "xhigh")),
        _model("plain"),
        # The shape in cursorpipe's manual.
        _model("with-levels", _parameter("thinking", "low", "high")),
    ]
}


class Bridge:
    def __init__(self, folder, version):
        self.folder, self.version = Path(folder), version
        self.lock = threading.Lock()
        self.numbers = itertools.count(1)
        self.agents = {}
        self.cancellations = {}  # For each run that is active, the event that ends it.

    def note(self, method, message):
        with self.lock, (self.folder / "bridge.jsonl").open("a") as file:
            print(json.dumps({"method": method, **message}), file=file)

    def serve(self, handler):
        method, body = handler.path.rpartition("/")[2], handler.body()
        if handler.headers["Authorization"] != "Bearer secret":
            return handler.reply(401, {"code": "unauthenticated", "message": "Unauthorized"})
        message = json.loads(body[5:] if method == "Send" else body)
        if method == "Send":
            return self.send(handler, message)
        self.note(method, message)
        return handler.reply(*self.answer(method, message, message.get("options", {})))

    def answer(self, method, message, options):
        if method == "CreateAgent" and options["tools"]["names"]:
            if self.version == "old":
                return 200, {"agentId": "unconfined"}
            return 400, {"code": "invalid_argument", "message": "Unknown tool name(s) in `tools`"}
        if options.get("apiKey", CURSOR_KEY) != CURSOR_KEY:
            return 401, {"code": "unauthenticated", "message": "Invalid User API Key"}
        if method == "ListModels":
            if (self.folder / "offline").exists():
                return 500, {"code": "internal", "message": "Network request failed"}
            return 200, {
                "items": [{key: item[key] for key in item.keys() - {"aliases"}} for item in CATALOGUE["items"]]
            }
        if method == "CreateAgent":
            if problem := _unknown_model(options["model"]):
                return 400, problem
            agent_id = f"agent-{os.getpid()}-{next(self.numbers)}"
            self.agents[agent_id] = {"model": options["model"], "earlier_runs": 0, "run": None}
            return 200, {"agentId": agent_id, "model": {"id": _long_name(options["model"])}}
        if method == "CancelRun" and (cancelled := self.cancellations.pop(message["runId"], None)):
            cancelled.set()
        if method == "DeleteAgent":
            del self.agents[message["agentId"]]
        return 200, {}

    def send(self, handler, message):
        stream = Stream(handler, f"run-{next(self.numbers)}")
        if not (agent := self.agents.get(message["agentId"])):
            return stream.close(error={"code": "not_found", "message": f"Unknown agent: {message['agentId']}"})
        options = message.get("options", {})
        if agent["run"] in self.cancellations and not options.get("local", {}).get("force"):
            return stream.close(error={"code": "internal", "message": "Agent already has active run"})
        model = options.get("model", agent["model"])
        if problem := _unknown_model(model):
            return stream.close(error=problem)
        agent.update(model=model, run=stream.run_id)
        self.cancellations[stream.run_id] = cancelled = threading.Event()
        self.note("Send", {**message, **agent, "active_runs": len(self.cancellations)})
        status, result = play(stream, message["message"]["text"], cancelled)
        agent["earlier_runs"] += status == "FINISHED"
        self.cancellations.pop(stream.run_id, None)
        if "UNFINISHED" in message["message"]["text"]:
            return stream.close()
        stream.frame({"result": {"runId": stream.run_id, "status": f"RUN_LIFECYCLE_STATUS_{status}", "result": result}})
        stream.frame({"done": {}})
        return stream.close()


def _long_name(model):
    return next(
        (item["id"] for item in CATALOGUE["items"] if model["id"] in (item["id"], *item.get("aliases", ()))), None
    )


def _unknown_model(model):
    return (
        None if _long_name(model) else {"code": "invalid_argument", "message": f"Cannot use this model: {model['id']}."}
    )


class Stream:
    def __init__(self, handler, run_id):
        self.handler, self.run_id = handler, run_id
        handler.begin_stream("application/connect+json")

    def frame(self, message, flags=0):
        payload = json.dumps(message).encode()
        self.handler.chunk(struct.pack(">BI", flags, len(payload)) + payload)

    def say(self, kind, **fields):
        self.frame({"sdkMessage": {"type": kind, "message": {"type": kind, "run_id": self.run_id, **fields}}})

    def close(self, **status):
        self.frame(status, 2)
        self.handler.chunk(b"")


def play(stream, prompt, cancelled):
    """Send a run's events, and return its status and its result. Only the prompt's last message counts."""
    prompt = prompt.rpartition("<message")[2]
    stream.say("status", status="RUNNING")
    stream.frame({})
    if "FAIL" in prompt:
        stream.say("status", status="ERROR", message="[unauthenticated] the service says no")
        return "ERROR", {}
    if "LIMIT" in prompt:
        stream.say("status", status="ERROR", message="[resource_exhausted] You've hit your usage limit")
        return "ERROR", {}
    if "TOOLS" in prompt:
        stream.say("tool_call", call_id="t1", name="shell", status="running")
    for text in THINKING:
        stream.say("thinking", text=text)
    stream.say("thinking", text="", thinking_duration_ms=1240)
    if "HANG" in prompt or "TOOLS" in prompt:
        cancelled.wait(30)
        return "CANCELLED", {}
    if "EMPTY" in prompt:
        return "FINISHED", {}
    block = ""  # The result is the text since the last thought, and a cut leaves no mark in it.
    for text in next((script for word, script in SCRIPTS.items() if word in prompt), ANSWER):
        if text is THOUGHT:
            block = ""
            stream.say("thinking", text="Hm.")
        elif text is not CUT:
            block += text
            stream.say("assistant", message={"content": [{"type": "text", "text": text}]})
    if "UNMETERED" not in prompt:
        usage = {"inputTokens": 100, "outputTokens": 20, "cacheReadTokens": 30, "reasoningTokens": 12}
        stream.say("usage", usage=usage)
    return "FINISHED", {"result": block, "durationMs": "324"}


def main(folder, version, _, workspace):
    bridge = Bridge(folder, version)
    hooks = json.loads(Path(workspace, ".cursor", "hooks.json").read_text())
    bridge.note("start", {"pid": os.getpid(), "variables": dict(os.environ), "workspace": workspace, "hooks": hooks})
    token = Path(os.environ["TMPDIR"], "token")
    token.write_text("secret\n")
    ready = {"url": loopback.Server(bridge.serve).url, "authTokenFile": str(token), "pid": os.getpid()}
    print(f"a line before\ncursor-sdk-bridge ready {json.dumps(ready)}", file=sys.stderr, flush=True)
    time.sleep(900)  # The tests of a class share one bridge, and a busy machine takes minutes for them.


if __name__ == "__main__":
    main(*sys.argv[1:])
