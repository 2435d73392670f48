"""A fake ngrok or cloudflared: `tunnel_agent KIND FOLDER PLAN ARGUMENTS...`.

PLAN is a behaviour for each start, separated by commas; the last one repeats. Starts are noted in FOLDER.
"""

import json
import os
import sys
import time
from pathlib import Path

from . import loopback

TOKEN = "2abcDEFghiJKLmnoPQRstuVWXyz_1abcDEFghiJKLmnoPQRst"


def log(message, level="info", **fields):
    print(json.dumps({"lvl": level, "msg": message, "t": "2026-01-01T00:00:00Z", **fields}), flush=True)


def fail(code, text="authentication failed"):
    log("terminating with error", "eror", err=f"{text}\r\n\r\nERR_NGROK_{code}\r\n")
    sys.exit(f"ERROR:  {text}\nERROR:  ERR_NGROK_{code}")


def ngrok(behaviour, arguments, number):
    if behaviour.isdigit():
        fail(behaviour, f"authentication failed: Your authtoken: {TOKEN}")
    target = arguments[1]
    url = arguments[arguments.index("--url") + 1] if "--url" in arguments else f"https://run{number}.ngrok-free.dev"
    if behaviour == "direct":  # A "public" URL that tests can really reach.
        url = target
    ready_at = time.monotonic() + 0.1

    def serve(handler):
        ours = [(url, target)] if time.monotonic() > ready_at else []
        entries = [("https://stranger.ngrok-free.dev", "http://localhost:1"), *ours]
        if handler.path == "/api/endpoints" and behaviour != "old":
            handler.reply(200, {"endpoints": [{"url": url, "upstream": {"url": to}} for url, to in entries]})
        elif handler.path == "/api/tunnels":
            handler.reply(200, {"tunnels": [{"public_url": url, "config": {"addr": to[7:]}} for url, to in entries]})
        else:
            handler.reply(404, {})

    log("open config file", err="<nil>")
    if behaviour == "floods":
        print("not json\n" * 20_000, flush=True)
    if behaviour == "no-api":
        log("started tunnel", addr=target, url=url)
    else:  # The URL is only in the API, so a test proves that the API was asked.
        log("can't bind default web address, trying alternatives", "warn", addr="127.0.0.1:4040")
        log("starting web service", addr=f"127.0.0.1:{loopback.Server(serve).port}")


def cloudflared(behaviour, arguments, number):
    if behaviour == "offline":
        sys.exit('failed to request quick Tunnel: Post "https://api.trycloudflare.com/tunnel": no such host')
    hostname = f"run{number}-some-words.trycloudflare.com"
    api = loopback.Server(lambda handler: handler.reply(200, {"hostname": hostname, "readyConnections": 1}))
    for line in (f"|  https://{hostname}  |", f"Starting metrics server on 127.0.0.1:{api.port}/metrics"):
        print(f"2026-01-01T00:00:00Z INF {line}", file=sys.stderr, flush=True)
    print("2026-01-01T00:00:00Z INF Registered tunnel connection connIndex=0", file=sys.stderr, flush=True)


def main(kind, folder, plan, *arguments):
    starts = Path(folder, "starts.jsonl")
    number = len(starts.read_text().splitlines()) if starts.exists() else 0
    with starts.open("a") as file:
        print(json.dumps({"pid": os.getpid(), "arguments": arguments, "variables": list(os.environ)}), file=file)
    behaviour = plan.split(",")[min(number, plan.count(","))]
    {"ngrok": ngrok, "cloudflared": cloudflared}[kind](behaviour, arguments, number)
    time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
