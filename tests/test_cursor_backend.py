"""The Cursor backend, on a fake bridge."""

import json
import os
import signal
from pathlib import Path

from .support.bridge import CURSOR_KEY
from .support.client import OUTSIDE, user
from .support.cursor_contract import PLAIN, CursorContract
from .support.harness import ProxyTest, install_script, is_running, posix_only
from .support.loopback import eventually


class OnAFakeBridge(CursorContract, ProxyTest):
    def bridge_variables(self, version="new"):
        launcher = install_script(self.home / "sdk", "bridge", "tests.support.bridge", self.home, version)
        return {"CURSOR_SDK_BRIDGE_BIN": str(launcher)}

    def calls(self, method=None):
        notes = map(json.loads, (self.home / "bridge.jsonl").read_text().splitlines())
        return [note for note in notes if method in (None, note["method"])]

    def last_run(self):
        parameters = self.calls("CreateAgent")[-1]["options"]["model"]["params"]
        return json.dumps(self.calls("Send")[-1]).encode(), {item["id"]: item["value"] for item in parameters}

    def last_methods(self):
        return [note["method"] for note in self.calls()[-3:]]

    def test_the_agent_is_confined(self):
        proxy = self.cursor(AWS_SECRET="x", HTTPS_PROXY="http://127.0.0.1:1", CURSOR_BACKEND_URL="http://127.0.0.1:1")
        self.assertEqual(proxy.chat(**PLAIN, headers=OUTSIDE).status, 403)
        self.assertIn("tried to use a tool", proxy.chat(user("TOOLS"), **PLAIN).error["message"])
        self.assertEqual(self.last_methods(), ["CancelRun", "CloseAgent", "DeleteAgent"])
        (start,), options = self.calls("start"), self.calls("CreateAgent")[-1]["options"]
        self.assertEqual(options["tools"], {"names": []})
        self.assertEqual(options["local"], {"cwd": [start["workspace"]], "settingSources": ["SETTING_SOURCE_PROJECT"]})
        self.assertEqual(start["hooks"]["hooks"], {"preToolUse": [{"command": "exit 2", "failClosed": True}]})
        watched = {"AWS_SECRET", "CURSOR_API_KEY", "HTTPS_PROXY", "CURSOR_BACKEND_URL"}
        self.assertEqual(watched & start["variables"].keys(), {"HTTPS_PROXY", "CURSOR_BACKEND_URL"})
        self.assertEqual(Path(start["variables"]["HOME"]).parent, Path(start["workspace"]).parent)

    def test_runs_are_cancelled_and_removed_and_a_garbled_one_is_an_error(self):
        proxy = self.cursor("--thinking-level", "high")
        proxy.begin(user("HANG"), until="plus 51", **PLAIN).stop()
        eventually(lambda: self.last_methods() == ["CancelRun", "CloseAgent", "DeleteAgent"])
        self.assertIn("restarted its answer", proxy.chat(user("RESTART"), **PLAIN).error["message"])
        self.assertEqual(proxy.chat(user("RESTART"), **PLAIN, stream=False).text, "391")
        self.assertEqual(self.last_methods(), ["Send", "CloseAgent", "DeleteAgent"])

    @posix_only
    def test_a_dead_bridge_is_restarted_and_stops_when_we_do_even_by_kill_9(self):
        proxy = self.cursor()
        os.kill(self.calls("start")[0]["pid"], signal.SIGKILL)
        eventually(lambda: proxy.get("/health").status == 503)
        eventually(lambda: proxy.get("/health").status == 200)
        self.assertEqual(proxy.chat(**PLAIN).text, "391")
        self.assertEqual(proxy.stop(), 0)
        self.cursor().kill()
        for start in self.calls("start"):
            eventually(lambda start=start: not is_running(start["pid"]) and not Path(start["workspace"]).exists())

    def test_what_is_missing_or_unsafe_is_explained(self):
        key = {"CURSOR_API_KEY": CURSOR_KEY}
        for variables, words in (
            ({}, "CURSOR_API_KEY"),
            ({**key, "CURSOR_SDK_BRIDGE_BIN": "nowhere"}, "not a program"),
            ({**key, **self.bridge_variables("old")}, "pip install -U cursor-sdk"),
        ):
            status, output = self.run_command("--backend", "cursor", **variables)
            self.assertEqual(status, 1)
            self.assertIn(words, output)

    def test_doctor(self):
        arguments, variables = ("doctor", "--backend", "cursor", "--port", "0"), self.bridge_variables()
        self.assertEqual(self.run_command(*arguments, **variables, CURSOR_API_KEY=CURSOR_KEY)[0], 0)
        status, output = self.run_command(*arguments, **variables, CURSOR_API_KEY="key_wrong")
        self.assertEqual(status, 1)
        self.assertRegex(output, r"ok +Bridge.*\nFAIL +API key.*Invalid User API Key")
