"""A small fake of the Cursor SDK bridge: `bridge FOLDER VERSION --workspace DIR`.

A word in the prompt picks what a run does. Every call is noted in FOLDER.
"""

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


def _parameter(id, *values):
    return {"id": id, "displayName": id.title(), "values": [{"value": v, "displayName": v.title()} for v in values]}


CATALOGUE = {
    "items": [
        {"id": "composer-2.5", "displayName": "Composer 2.5", "parameters": [_parameter("thinking", "low", "high")]},
        {
            "id": "switched",
            "displayName": "Switched",
            "parameters": [_parameter("thinking", "false", "true"), _parameter("effort", "medium")],
        },
        {"id": "plain", "displayName": "Plain"},
    ]
}


class Bridge:
    def __init__(self, folder, version):
        self.notes, self.version = Path(folder, "bridge.jsonl"), version
        self.cancelled = threading.Event()

    def note(self, method, message):
        with self.notes.open("a") as file:
            print(json.dumps({"method": method, **message}), file=file)

    def serve(self, handler):
        method, body = handler.path.rpartition("/")[2], handler.body()
        if handler.headers["Authorization"] != "Bearer secret":
            return handler.reply(401, {"code": "unauthenticated", "message": "Unauthorized"})
        message = json.loads(body[5:] if method == "Send" else body)
        self.note(method, message)
        options = message.get("options", {})
        if method == "Send":
            return self.run(handler, message["message"]["text"])
        if method == "CreateAgent" and options["tools"]["names"]:
            if self.version == "old":
                return handler.reply(200, {"agentId": "unconfined"})
            return handler.reply(400, {"code": "invalid_argument", "message": "Unknown tool name(s) in `tools`"})
        if options.get("apiKey", CURSOR_KEY) != CURSOR_KEY:
            return handler.reply(401, {"code": "unauthenticated", "message": "Invalid User API Key"})
        if method == "CreateAgent" and options["model"]["id"] not in [item["id"] for item in CATALOGUE["items"]]:
            return handler.reply(400, {"code": "invalid_argument", "message": "Cannot use this model: that one."})
        if method == "CancelRun":
            self.cancelled.set()
        return handler.reply(200, {"ListModels": CATALOGUE, "CreateAgent": {"agentId": "agent-1"}}.get(method, {}))

    def run(self, handler, prompt):
        def frame(message, flags=0):
            payload = json.dumps(message).encode()
            handler.chunk(struct.pack(">BI", flags, len(payload)) + payload)

        def say(kind, **fields):
            frame({"sdkMessage": {"type": kind, "message": {"type": kind, "run_id": "run-1", **fields}}})

        def end(status, **result):
            frame({"result": {"runId": "run-1", "status": f"RUN_LIFECYCLE_STATUS_{status}", "result": result}})
            frame({"done": {}})
            frame({}, 2)
            handler.chunk(b"")

        handler.begin_stream("application/connect+json")
        say("status", status="RUNNING")
        frame({})
        if "FAIL" in prompt:
            say("status", status="ERROR", message="[unauthenticated] the service says no")
            return end("ERROR")
        if "TOOLS" in prompt:
            say("tool_call", call_id="t1", name="shell", status="running")
        for text in THINKING:
            say("thinking", text=text)
        say("thinking", text="", thinking_duration_ms=1240)
        if "HANG" in prompt or "TOOLS" in prompt:
            self.cancelled.wait(30)
            return end("CANCELLED")
        for text in ("3", *ANSWER) if "RESTART" in prompt else ANSWER:
            say("assistant", message={"content": [{"type": "text", "text": text}]})
        say("usage", usage={"inputTokens": 100, "outputTokens": 20, "cacheReadTokens": 30, "reasoningTokens": 12})
        return end("FINISHED", result="".join(ANSWER), durationMs="324")


def main(folder, version, _, workspace):
    bridge = Bridge(folder, version)
    hooks = json.loads(Path(workspace, ".cursor", "hooks.json").read_text())
    bridge.note("start", {"pid": os.getpid(), "variables": dict(os.environ), "workspace": workspace, "hooks": hooks})
    token = Path(os.environ["TMPDIR"], "token")
    token.write_text("secret\n")
    ready = {"url": loopback.Server(bridge.serve).url, "authTokenFile": str(token), "pid": os.getpid()}
    print(f"a line before\ncursor-sdk-bridge ready {json.dumps(ready)}", file=sys.stderr, flush=True)
    time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
