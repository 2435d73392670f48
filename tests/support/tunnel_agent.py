"""A fake ngrok, cloudflared or tailscale: `tunnel_agent KIND FOLDER PLAN ARGUMENTS...`.

PLAN is a behaviour for each start, separated by commas; the last one repeats. Starts are noted in FOLDER.
While a file `FOLDER/cut-N` exists, the program of start N, counted from 0, has lost its connection.
A tunnel that opens is noted in `FOLDER/hosts/`, where the fake edge in tunnel_edge.py finds it.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from . import loopback

TOKEN = "2abcDEFghiJKLmnoPQRstuVWXyz_1abcDEFghiJKLmnoPQRst"
QUIC_ERROR = 'ERR Failed to dial a quic connection error="failed to dial to edge with quic: timeout" connIndex=0'

FUNNEL_HOST = "laptop.tail1234.ts.net"
FUNNEL_LINK = "https://login.tailscale.com/f/funnel?node=nABC123"
FUNNEL_ERRORS = {
    "no-https": "Funnel not available; HTTPS must be enabled.",
    "no-attribute": 'Funnel not available; "funnel" node attribute not set.',
    "port-taken": "listener already exists for port 443",
    "no-daemon": "failed to connect to local tailscaled",
    "shields-up": "Unable to turn on Funnel while shields-up is enabled",
    "no-operator": "Use 'sudo tailscale funnel http://127.0.0.1:9000'.",
}


def publish(folder, host, target):
    (folder / "hosts").mkdir(exist_ok=True)
    (folder / "hosts" / host).write_text(target)


def log(message, level="info", **fields):
    print(json.dumps({"lvl": level, "msg": message, "t": "2026-01-01T00:00:00Z", **fields}), flush=True)


def fail(code, text="authentication failed"):
    log("terminating with error", "eror", err=f"{text}\r\n\r\nERR_NGROK_{code}\r\n")
    sys.exit(f"ERROR:  {text}\nERROR:  ERR_NGROK_{code}")


def ngrok(behaviour, arguments, number, cut):
    """A number is the code of an error, which lasts until a file `FOLDER/mended` exists."""
    if behaviour.isdigit() and not cut.with_name("mended").exists():
        fail(behaviour, f"authentication failed: Your authtoken: {TOKEN}")
    target = arguments[1]
    url = arguments[arguments.index("--url") + 1] if "--url" in arguments else f"https://run{number}.ngrok-free.dev"
    if behaviour == "direct":  # A "public" URL that tests can really reach.
        url = target
    else:
        publish(cut.parent, url.removeprefix("https://"), target)
    ready_at = time.monotonic() + 0.03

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
    if behaviour == "leaves-child":  # The child keeps the output pipe open.
        subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"], stdout=sys.stdout)
    if behaviour == "silent":
        return
    if behaviour in ("no-api", "leaves-child") or behaviour.isdigit():
        log("started tunnel", addr=target, url=url)
    else:  # The URL is only in the API, so a test proves that the API was asked.
        log("can't bind default web address, trying alternatives", "warn", addr="127.0.0.1:4040")
        log("starting web service", addr=f"127.0.0.1:{loopback.Server(serve).port}")
    loopback.eventually(cut.exists, 60)
    log("failed to reconnect session", "eror", obj="tunnels.session", err="no such host")
    loopback.eventually(lambda: not cut.exists(), 60)
    log("client session established", obj="tunnels.session")


def cloudflared(behaviour, arguments, number, cut):
    if behaviour == "offline":
        sys.exit('failed to request quick Tunnel: Post "https://api.trycloudflare.com/tunnel": no such host')
    hostname = f"run{number}-some-words.trycloudflare.com"
    is_blocked = behaviour == "no-udp" and "http2" not in arguments
    publish(cut.parent, hostname, arguments[-1])

    def serve(handler):
        if handler.path == "/quicktunnel":
            handler.reply(200, {"hostname": hostname})
        elif is_blocked or cut.exists():
            handler.reply(503, {"readyConnections": 0})
        else:
            handler.reply(200, {"readyConnections": 1})

    for line in (
        f"INF |  https://{hostname}  |",
        f"INF Starting metrics server on 127.0.0.1:{loopback.Server(serve).port}/metrics",
        QUIC_ERROR if is_blocked else "INF Registered tunnel connection connIndex=0",
    ):
        print(f"2026-01-01T00:00:00Z {line}", file=sys.stderr, flush=True)


def tailscale(behaviour, arguments, number, cut):
    """With "link-waits" or "link-exits", Funnel is off until a file `FOLDER/funnel-on` exists."""
    command, target = arguments
    assert command == "funnel"
    if behaviour in FUNNEL_ERRORS:
        sys.exit(FUNNEL_ERRORS[behaviour])
    is_switched_on = cut.with_name("funnel-on").exists
    if behaviour.startswith("link-") and not is_switched_on():
        print(FUNNEL_LINK, flush=True)
        if behaviour == "link-exits":
            sys.exit(0)
        loopback.eventually(is_switched_on, 60)
        print("Success.", flush=True)
    publish(cut.parent, FUNNEL_HOST, target)
    print(f"Available on the internet:\nhttps://{FUNNEL_HOST}/", flush=True)


def ngrok_config(path, action, token=""):
    if action == "add-authtoken":
        path.write_text(f'version: "3"\nagent:\n    authtoken: {token}\n')
    elif not path.exists():
        sys.exit(f"ERROR:  stat {path}: no such file or directory")
    print(
        f"Valid configuration file at {path}" if action == "check" else f"Authtoken saved to configuration file: {path}"
    )


def main(kind, folder, plan, *arguments):
    if arguments[0] == "config":
        return ngrok_config(Path(folder, "ngrok.yml"), *arguments[1:])
    starts = Path(folder, "starts.jsonl")
    number = len(starts.read_text().splitlines()) if starts.exists() else 0
    with starts.open("a") as file:
        print(json.dumps({"pid": os.getpid(), "arguments": arguments, "variables": list(os.environ)}), file=file)
    behaviour = plan.split(",")[min(number, plan.count(","))]
    program = {"ngrok": ngrok, "cloudflared": cloudflared, "tailscale": tailscale}[kind]
    program(behaviour, arguments, number, Path(folder, f"cut-{number}"))
    time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
