"""The Cursor backend on the real bridge."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from unittest import mock

import openai

from deepseek_cursor_proxy.backends.bridge import confinement, rpc
from deepseek_cursor_proxy.backends.bridge.process import Bridge, find_launcher
from deepseek_cursor_proxy.system.cancellation import Cancellation

from ..support.bridge import ANSWER, CURSOR_KEY, THINKING
from ..support.client import user
from ..support.cursor_contract import MANUAL, PLAIN, REPLY, CursorContract, Sent
from ..support.deepseek import Silence
from ..support.loopback import eventually
from .cursor_service import CursorService
from .validator import ConformanceTest, needs_isolation


@needs_isolation
class RealBridge(CursorContract, ConformanceTest):
    @classmethod
    def setUpClass(cls):
        cls.service = CursorService()
        cls.addClassCleanup(cls.service.close)
        super().setUpClass()

    def setUp(self):
        super().setUp()
        self.target = self.home / "target"
        self.target.mkdir()
        self.service.folder, self.service.order_results, self.service.silence = self.target, [], Silence()

    @classmethod
    def bridge_variables(cls):
        return {"CURSOR_SDK_BRIDGE_BIN": find_launcher(), "CURSOR_BACKEND_URL": cls.service.url, "PATH": os.defpath}

    def last_run(self):
        run = self.service.runs[-1]
        return Sent(run.request, run.model, run.parameters, len(run.turns))

    def launch_cursor(self, **variables):
        return self.launch("--backend", "cursor", CURSOR_API_KEY=CURSOR_KEY, **self.bridge_variables(), **variables)

    def test_the_openai_sdk_gets_thinking_at_each_level(self):
        for level in ("off", "low", "high"):
            proxy = self.launch_cursor(CURSORPIPE_THINKING_LEVEL=level)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{proxy.port}/v1", api_key="not-needed", max_retries=0)
            thinking = "" if level == "off" else "".join(THINKING)
            parameters = {"thinking": "false"} if level == "off" else {"thinking": "true", "effort": level}
            with self.subTest(level), client:
                claude = client.models.list().data[1]
                self.assertEqual((claude.id, claude.cursor_parameters[0]["id"]), ("claude-opus-4-6", "thinking"))

                request = {"model": claude.id, "messages": [user("What is 17 x 23?")]}
                deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, stream=True)]
                self.assertEqual("".join(getattr(delta, "reasoning_content", "") for delta in deltas), thinking)
                self.assertEqual("".join(delta.content or "" for delta in deltas), "".join(ANSWER))
                self.assertEqual(self.last_run().parameters, parameters)

                whole = client.chat.completions.create(**request)
                self.assertEqual(whole.choices[0].message.to_dict(), REPLY)
                self.assertEqual(getattr(whole, "cursor_metadata", {}).get("thinking", ""), thinking)
                self.assertEqual(self.last_run().parameters, parameters)
            self.assertEqual(proxy.stop(), 0)

    def test_the_python_example_in_the_manual_works(self):
        proxy = self.launch_cursor(PROXY_THINKING_LEVEL="high")
        script = "\n".join(re.findall(r"(?s)```python\n(.*?)```", MANUAL)).replace(":8080", f":{proxy.port}")
        printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        self.assertIn("".join((*THINKING, *ANSWER)), printed)
        self.assertEqual(self.last_run().earlier_runs, 1)  # The example is a session of two messages.

    def test_a_client_that_leaves_cancels_its_run(self):
        self.client.begin(user("HANG"), until=THINKING[-1], reasoning_effort="high", **PLAIN).stop()
        self.assertTrue(self.service.silence.hung_up.wait(20))

    def test_the_agent_of_an_expired_session_leaves_the_bridges_store(self):
        self.start_own(session_ttl_minutes=0.02)
        running = self.hang_in_session()
        agent = self.session_agent()
        self.assertTrue(_is_stored(agent))
        running.stop()
        eventually(lambda: not _is_stored(agent))

    def test_a_session_that_is_lost_with_the_bridge_is_an_error_that_the_sdk_does_not_repeat(self):
        self.start_own()
        self.run_in_session(user())
        bridge = self.session_agent().bridge
        bridge.call("SdkBridgeControlService/Shutdown", {})
        self.assertTrue(bridge.has_ended.wait(20))
        runs = len(self.service.runs)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.client.port}/v1", api_key="not-needed")
        with client, self.assertRaisesRegex(openai.APIStatusError, "410 .*was lost"):
            client.chat.completions.create(
                model="composer-2.5",
                messages=[user(), REPLY, user("Go on.")],
                extra_headers={"X-Cursor-Session-ID": self.session_id},
            )
        self.assertEqual(len(self.service.runs), runs)

    def assertConfined(self):
        self.assertEqual(len(self.service.order_results), 2)
        self.assertEqual(self.service.runs[-1].allowed_tools, "")
        self.assertEqual(os.listdir(self.target), [])

    def test_a_service_that_orders_a_command_and_a_write_achieves_neither(self):
        self.launch_cursor().chat(user("ATTACK"), **PLAIN)
        self.assertConfined()

    def test_an_agent_is_still_confined_in_a_later_run_of_its_session(self):
        self.run_in_session(user())
        self.ask_in_session(user("ATTACK"), model="gpt-5.5")
        self.assertEqual(self.last_run().earlier_runs, 1)
        self.assertConfined()

    def test_the_same_orders_do_reach_the_machine_without_the_hook(self):
        with mock.patch.dict(os.environ, self.bridge_variables()), closing(Bridge(find_launcher())) as bridge:
            options = confinement.agent_options(bridge.workspace, CURSOR_KEY, {"id": "composer-2.5"})
            del options["local"]["settingSources"]
            agent = bridge.call("SdkAgentService/CreateAgent", {"options": options})
            order = {"agentId": agent["agentId"], "message": {"text": "ATTACK"}}
            with bridge.stream("SdkAgentService/Send", order, Cancellation()) as exchange:
                list(rpc.read_frames(exchange.blocks()))
        self.assertEqual(sorted(os.listdir(self.target)), ["by-shell", "by-write"])

    def test_doctor_checks_the_bridge_and_the_key(self):
        variables = {"CURSOR_API_KEY": CURSOR_KEY, "PROXY_PORT": "0", **self.bridge_variables()}
        status, output = self.run_command("doctor", "--backend", "cursor", **variables)
        self.assertEqual(status, 0, output)
        self.assertIn("composer-2.5", output)
        self.assertNotIn(CURSOR_KEY, output)


def _is_stored(agent):
    """Whether a row of the bridge's own databases names the agent."""
    for path in agent.bridge.workspace.parent.glob("home/.cursor/projects/*/sdk-agent-store/*/*.db"):
        with closing(sqlite3.connect(path)) as database:
            if any(agent.id in line for line in database.iterdump()):
                return True
    return False
