"""The Cursor backend, on a fake bridge."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from unittest import mock

from deepseek_cursor_proxy.backends.bridge import backend, sessions
from deepseek_cursor_proxy.cli.serve import instructions
from deepseek_cursor_proxy.errors import SetupError

from .support.bridge import CURSOR_KEY
from .support.client import CURSOR, OUTSIDE, Answer, system, user
from .support.cursor_contract import PLAIN, REPLY, CursorContract, Sent
from .support.harness import ROOT, ProxyTest, install_script, is_running, posix_only
from .support.loopback import eventually


class OnAFakeBridge(CursorContract, ProxyTest):
    @classmethod
    def bridge_variables(cls, version="new"):
        launcher = install_script(cls.folder / version, "bridge", "tests.support.bridge", cls.folder, version)
        return {"CURSOR_SDK_BRIDGE_BIN": str(launcher)}

    def calls(self, method=None):
        notes = map(json.loads, (self.folder / "bridge.jsonl").read_text().split("\n")[:-1])
        return [note for note in notes if method in (None, note["method"])]

    def last_run(self):
        run = self.calls("Send")[-1]
        parameters = {item["id"]: item["value"] for item in run["model"]["params"]}
        return Sent(json.dumps(run["message"]).encode(), run["model"]["id"], parameters, run["earlier_runs"])

    def last_methods(self):
        return [note["method"] for note in self.calls()[-3:]]

    def is_deleted(self, agent):
        return agent.id in [call["agentId"] for call in self.calls("DeleteAgent")]

    def wait_in_session(self, *messages):
        """Send a request to a busy session, and return its connection once it is waiting."""
        connection = self.open_in_session(*messages)
        self.addCleanup(connection.close)
        eventually(lambda: self.count_session_requests() == 2)
        return connection

    def count_session_requests(self):
        return len((self.proxy or self.shared).service.backend.sessions._requests)

    def answer_on(self, connection):
        with closing(connection.getresponse()) as response:
            return Answer(response, response.read())

    def kill_bridge(self):
        agent = self.session_agent()
        os.kill(self.calls("start")[-1]["pid"], signal.SIGTERM)
        eventually(lambda: agent.is_lost)

    def test_the_agent_is_confined(self):
        variables = {"AWS_SECRET": "x", "HTTPS_PROXY": "http://127.0.0.1:1", "CURSOR_API_KEY": CURSOR_KEY}
        self.start_own(self.bridge_variables() | variables)
        self.run_in_session(user())
        start, options = self.calls("start")[-1], self.calls("CreateAgent")[-1]["options"]
        self.assertEqual(options["tools"], {"names": []})
        self.assertEqual(options["local"], {"cwd": [start["workspace"]], "settingSources": ["SETTING_SOURCE_PROJECT"]})
        self.assertEqual(start["hooks"]["hooks"], {"preToolUse": [{"command": "exit 2", "failClosed": True}]})
        self.assertEqual(variables.keys() & start["variables"].keys(), {"HTTPS_PROXY"})
        self.assertEqual(start["variables"]["NODE_USE_ENV_PROXY"], "1")
        self.assertLogged("HTTP/2 connections go direct")
        self.assertEqual(Path(start["variables"]["HOME"]).parent, Path(start["workspace"]).parent)

    def test_a_tool_call_ends_the_run(self):
        self.assertIn("tried to use a tool", self.ask(user("TOOLS")).error["message"])
        self.assertEqual(self.last_methods(), ["CancelRun", "CloseAgent", "DeleteAgent"])

    def test_a_caller_from_outside_needs_the_token_for_chats_and_sessions(self):
        self.assertEqual(self.ask(headers=OUTSIDE).status, 403)
        self.assertEqual(self.client.get("/v1/sessions", headers=OUTSIDE).status, 403)
        self.assertLogged("GET /v1/sessions 403")

    def test_an_agent_is_deleted_after_its_run(self):
        self.ask()
        self.assertEqual(self.last_methods(), ["Send", "CloseAgent", "DeleteAgent"])

    def test_stop_cancels_the_run_and_deletes_its_agent(self):
        self.client.begin(user("HANG"), until="plus 51", reasoning_effort="high", **PLAIN).stop()
        eventually(lambda: self.last_methods() == ["CancelRun", "CloseAgent", "DeleteAgent"])

    def test_a_stop_string_cancels_the_run(self):
        self.assertEqual(self.ask(stop="9").text, "3")
        self.assertEqual(self.last_methods(), ["CancelRun", "CloseAgent", "DeleteAgent"])

    def test_a_session_is_a_chat_in_the_accounts_and_deepseeks_prices_do_not_apply(self):
        self.start_own()
        for session_id in ("one", "two", "one"):
            self.ask(headers={"X-Cursor-Session-ID": session_id})
        eventually(lambda: len(self.client.state()["recent"]) == 3)
        chats = self.client.state()["periods"]["today"]["chats"]
        self.assertEqual([(chat["steps"], chat["unpriced"]) for chat in chats], [(2, 2), (1, 1)])

    def test_each_key_of_access_token_has_its_own_sessions(self):
        self.start_own(access_token=("first-key", "second-key"))
        in_session = {"headers": {"X-Cursor-Session-ID": "chat"}, "model": "composer-2.5", "tools": ...}
        self.client.chat(user(), key="first-key", **in_session)
        listed = [len(self.client.get("/v1/sessions", key=key).json["data"]) for key in ("first-key", "second-key")]
        self.assertEqual(listed, [1, 0])
        for method in ("GET", "DELETE"):
            self.assertEqual(self.client.request(method, "/v1/sessions/chat", key="second-key").status, 404)
        self.client.chat(user("More."), key="second-key", **in_session)
        self.assertEqual(self.last_run().earlier_runs, 0)

    def test_new_settings_keep_the_bridge_and_its_sessions(self):
        self.start_own()
        self.run_in_session(user())
        self.proxy.apply(self.proxy.service.settings._replace(thinking_level="high"))
        self.assertEqual((self.ask_in_session(user("More.")).reasoning != "", self.last_run().earlier_runs), (True, 1))

    def test_start_up_warns_of_the_terms_only_where_the_backend_can_be_reached_from_outside(self):
        self.start_own()
        service = self.proxy.service
        for settings, is_warned in (({}, False), ({"tunnel": "ngrok"}, True), ({"host": "0.0.0.0"}, True)):
            with mock.patch.object(service, "settings", service.settings._replace(**settings)):
                lines = instructions(service, "127.0.0.1:1")
            self.assertEqual("Cursor's terms forbid" in lines[-1], is_warned)
        self.assertIn("Cursor's models cannot serve them", self.client.post({}, "/v1/messages").error["message"])

    def test_a_request_that_meets_a_dying_bridge_is_told_that_it_restarts(self):
        self.start_own()
        running = self.hang_in_session()
        self.kill_bridge()
        self.assertIn("bridge has stopped, and is restarting", running.finish().error["message"])

    def test_each_loss_of_a_session_is_reported(self):
        self.start_own()
        self.run_in_session(user())
        for _ in range(2):
            self.kill_bridge()
            self.assertRefused(self.ask_in_session(user(), REPLY, user("More.")), 410, "was lost")
            self.run_in_session(user(), REPLY, user("More."))

    def test_an_empty_answer_is_an_error(self):
        self.assertRefused(self.ask(user("EMPTY")), 502, "empty answer")

    def test_a_run_without_a_result_never_looks_whole(self):
        answer = self.ask(user("UNFINISHED"))
        self.assertEqual((answer.text, answer.is_done), ("391", False))
        self.assertIn("without a result", answer.error["message"])

    def test_usage_is_left_out_when_the_bridge_gives_none(self):
        self.assertEqual(self.ask(user("UNMETERED"), stream=False).json.keys() & {"usage", "choices"}, {"choices"})

    def test_a_suffix_wins_over_the_requests_fields(self):
        self.assertEqual(self.parameters("gpt-5.5:low", reasoning_effort="high"), {"reasoning": "low"})
        self.assertEqual(self.parameters("gpt-5.5:nothink", reasoning_effort="high"), {"reasoning": "none"})

    def test_an_alias_brings_its_suffix(self):
        self.assertEqual(self.parameters("deep"), {"thinking": "true", "effort": "max"})

    def test_the_settings_give_the_model_the_level_and_the_mirror(self):
        self.start_own(model="gpt-5.5:low", thinking_level="high", display_reasoning=True)
        self.assertEqual(self.parameters(...), {"reasoning": "low"})
        self.assertEqual(self.parameters("gpt-5.5"), {"reasoning": "high"})
        self.headers = CURSOR
        mirrored = self.ask_in_session(user())
        self.assertRegex(mirrored.text, "(?s)^<think>.*plus 51.*391$")
        self.assertEqual(self.run_in_session(user(), mirrored.turn, user("Go on.")).earlier_runs, 1)

    def test_the_suffix_plain_holds_in_the_model_setting_and_in_a_session(self):
        self.start_own(model="gpt-5.5:low:plain", display_reasoning=True)
        self.assertEqual(self.ask(model=...).text, "391")
        self.ask_in_session(user(), model="composer-2.5:plain")
        answer = self.ask_in_session(user("Go on."), model=..., reasoning_effort="high")
        self.assertEqual((answer.text, "plus 51" in answer.reasoning), ("391", True))

    def test_the_log_says_when_a_model_has_no_parameter_for_the_level(self):
        self.ask(reasoning_effort="high")
        self.assertLogged("composer-2.5 lists no parameter for thinking")

    def test_without_a_new_catalogue_an_old_one_serves_and_with_none_the_chat_fails(self):
        self.start_own()
        offline = self.folder / "offline"
        self.addCleanup(offline.unlink)
        offline.touch()
        self.assertRefused(self.ask(), 502, "Network request failed")
        offline.unlink()
        with mock.patch.object(backend, "_CATALOGUE_SECONDS", -1):
            self.ask()
        offline.touch()
        self.assertEqual(self.parameters("gpt-5.5:low"), {"reasoning": "low"})

    def test_the_session_id_and_the_request_id_are_echoed(self):
        headers = {"X-Cursor-Session-ID": "my chat/1", "X-Request-ID": "r-1"}
        for stream in (True, False):
            answer = self.ask(headers=headers, stream=stream)
            self.assertEqual({name: answer.headers[name] for name in headers}, headers)
        self.assertEqual(answer.json["cursor_metadata"], {"session_id": "my chat/1"})
        self.assertEqual(self.client.get("/v1/sessions/my%20chat%2F1").json["id"], "my chat/1")

    def test_a_request_without_an_id_gets_one_of_its_own(self):
        first, second = (self.client.get("/v1/sessions").headers["X-Request-ID"] for _ in range(2))
        self.assertRegex(first, "^[0-9a-f]{32}$")
        self.assertNotEqual(first, second)

    def test_a_session_id_that_cannot_be_echoed_is_refused(self):
        for session_id in ("x" * 201, "caf\xe9"):
            self.assertRefused(self.ask(headers={"X-Cursor-Session-ID": session_id}), 400, "200 ASCII characters")

    def test_a_session_is_listed_with_its_model(self):
        self.run_in_session(model="gpt-5.5:low")
        session = self.client.get(self.session_path).json
        self.assertEqual((session["id"], session["model"]), (self.session_id, "gpt-5.5"))
        listed = self.client.get("/v1/sessions").json
        self.assertEqual((listed["object"], listed["data"][-1]), ("list", session))

    def test_each_use_renews_a_session(self):
        self.run_in_session(user())
        later = time.time() + 60
        with mock.patch.object(sessions, "time", mock.Mock(time=lambda: later)):
            self.run_in_session(user("Go on."))
        last_used_at = datetime.fromisoformat(self.client.get(self.session_path).json["last_used_at"])
        self.assertAlmostEqual(last_used_at.timestamp(), later, places=3)

    def test_a_session_can_be_created_without_a_body(self):
        self.assertEqual(self.client.post(None, "/v1/sessions").json["model"], "composer-2.5")

    def test_a_session_that_cannot_work_is_not_created(self):
        before = self.client.get("/v1/sessions").json
        for body, words in (
            ({"model": "gpt-x"}, "Cannot use this model"),
            ({"model": 5}, "`model`"),
            ({"cursor_params": {"fast": "very"}}, "lists fast: false, true"),
            (b"{", "not valid JSON"),
        ):
            self.assertRefused(self.client.post(body, "/v1/sessions"), 400, words)
        self.assertRefused(self.ask_in_session(model="gpt-x"), 400, "Cannot use this model")
        self.assertEqual(self.client.get("/v1/sessions").json, before)

    def test_a_session_keeps_its_parameters_until_a_request_gives_others(self):
        kept = {"reasoning": "medium", "fast": "false"}
        self.run_in_session(model="gpt-5.5", cursor_params=kept)
        self.assertEqual(self.run_in_session(model="gpt-5.5").parameters, kept)
        self.assertEqual(self.run_in_session(model=..., reasoning_effort="low").parameters, kept | {"reasoning": "low"})
        self.assertEqual(self.run_in_session(model="plain").parameters, {})

    def test_the_agent_of_an_edited_chat_is_deleted(self):
        self.run_in_session(user())
        self.run_in_session(user(), REPLY, user("Two."))
        agent = self.session_agent()
        self.run_in_session(user(), REPLY, user("Edited."))
        self.assertTrue(self.is_deleted(agent))

    def test_a_request_waits_until_its_session_is_free(self):
        running = self.hang_in_session()
        active_runs = self.calls("Send")[-1]["active_runs"]
        waiting = self.wait_in_session(user("Next."))
        running.stop()
        self.assertEqual(self.answer_on(waiting).text, "391")
        self.assertEqual(self.calls("Send")[-1]["active_runs"], active_runs)

    def test_stop_ends_the_wait_for_a_session(self):
        running = self.hang_in_session()
        self.wait_in_session(user("Never sent.")).close()
        eventually(lambda: self.count_session_requests() == 1)
        running.stop()
        eventually(lambda: self.count_session_requests() == 0)
        self.assertIn(b"HANG", self.last_run().prompt)

    def test_deleting_a_session_ends_its_requests_and_deletes_its_agent(self):
        running, agent = self.hang_in_session(), self.session_agent()
        waiting = self.wait_in_session(user())
        self.assertEqual(self.client.request("DELETE", self.session_path).status, 200)
        self.assertTrue(self.is_deleted(agent))
        self.assertEqual(running.finish().error["code"], "session_deleted")
        self.assertRefused(self.answer_on(waiting), 410, "was deleted")

    def test_at_the_bound_only_a_new_session_is_refused(self):
        self.run_in_session(user())
        with mock.patch.object(sessions, "MAX_SESSIONS", len(self.client.get("/v1/sessions").json["data"])):
            self.assertRefused(self.client.post({}, "/v1/sessions"), 429, "DELETE /v1/sessions/ID")
            self.assertEqual(self.ask(headers={"X-Cursor-Session-ID": "one-too-many"}).status, 429)
            self.assertEqual(self.run_in_session(user("Go on.")).earlier_runs, 1)
            self.client.request("DELETE", self.session_path)
            self.assertEqual(self.client.post({}, "/v1/sessions").status, 201)

    def test_a_session_expires_when_it_is_idle_and_then_gets_all_the_messages(self):
        self.start_own(session_ttl_minutes=1e-6)
        running, agent = self.hang_in_session(), self.session_agent()
        self.assertEqual(self.client.get(self.session_path).status, 200)
        running.stop()
        eventually(lambda: self.is_deleted(agent))
        run = self.run_in_session(system("[[rules]]"), user("[[one]]"), REPLY, user("[[two]]"))
        self.assertEqual((run.marks, run.earlier_runs), (["rules", "one", "two"], 0))
        self.assertLogged(r"session: a new agent got 4 of 4 message")

    def test_a_session_that_is_lost_with_the_bridge_is_an_error_until_the_whole_chat_comes_again(self):
        self.start_own()
        self.run_in_session(user("[[one]]"))
        self.kill_bridge()
        whole = user("[[one]]"), REPLY, user("[[two]]")
        for messages in (whole, whole[2:], whole[1:], whole[:1]):
            self.assertRefused(self.ask_in_session(*messages), 410, "Send the whole chat again")
        self.assertEqual(self.run_in_session(*whole).marks, ["one", "two"])

    def test_stopping_the_proxy_ends_a_sessions_requests_and_removes_its_chat(self):
        self.start_own()
        running, agent = self.hang_in_session(), self.session_agent()
        waiting = self.wait_in_session(user())
        self.stop(is_impatient=lambda: True)
        self.assertEqual(running.finish().error["code"], "shutting_down")
        self.assertEqual(self.answer_on(waiting).status, 503)
        self.assertFalse(agent.bridge.workspace.parent.exists())

    def test_a_dead_bridge_is_reported_and_restarted(self):
        variables = self.bridge_variables("removable")
        self.start_own(variables)
        self.session_id = self.client.post({}, "/v1/sessions").json["id"]
        os.remove(variables["CURSOR_SDK_BRIDGE_BIN"])  # It stays dead until its launcher is back.
        self.kill_bridge()
        self.assertEqual((self.client.get("/health").status, self.ask().status), (503, 503))
        self.bridge_variables("removable")
        eventually(lambda: self.client.get("/health").status == 200)
        self.assertEqual(self.ask_in_session().text, "391")  # The session had no chat to lose.

    @posix_only
    def test_the_bridge_ends_with_a_proxy_that_is_killed(self):
        self.launch("--backend", "cursor", CURSOR_API_KEY=CURSOR_KEY, **self.bridge_variables()).kill()
        start = self.calls("start")[-1]
        eventually(lambda: not is_running(start["pid"]) and not Path(start["workspace"]).exists())

    def test_what_is_missing_or_unsafe_is_explained(self):
        for variables, settings, words in (
            (self.bridge_variables(), {"cursor_api_key": None}, "CURSOR_API_KEY"),
            ({"CURSOR_SDK_BRIDGE_BIN": "nowhere"}, {}, "not a program"),
            (self.bridge_variables("old"), {}, "pip install -U cursor-sdk"),
        ):
            with self.assertRaisesRegex(SetupError, words):
                self.start_own(variables, **settings)

    def test_doctor_checks_the_bridge_and_the_key(self):
        arguments, variables = ("doctor", "--backend", "cursor", "--port", "0"), self.bridge_variables()
        self.assertEqual(self.run_command(*arguments, **variables, CURSOR_API_KEY=CURSOR_KEY)[0], 0)
        status, output = self.run_command(*arguments, **variables, CURSOR_API_KEY="key_wrong")
        self.assertEqual(status, 1)
        self.assertRegex(output, r"ok +Bridge.*\nFAIL +API key.*Invalid User API Key")

    def test_doctor_reads_the_model_through_its_alias_and_suffix(self):
        arguments = ("--backend", "cursor", "--port", "0", "--model", "big:low", "--model-aliases", "big=gpt-5.5")
        _, output = self.run_command("doctor", *arguments, **self.bridge_variables(), CURSOR_API_KEY=CURSOR_KEY)
        self.assertRegex(output, r"ok +Model +gpt-5.5 is offered")


class OnTheChatBackend(ProxyTest):
    def test_there_are_no_sessions(self):
        self.assertRefused(self.client.get("/v1/sessions"), 404, "Only the Cursor backend")
        answer = self.chat(headers={"X-Cursor-Session-ID": "a"}, stream=False)
        self.assertEqual((answer.headers["X-Cursor-Session-ID"], "cursor_metadata" in answer.json), (None, False))

    def test_web_pages_may_read_both_ids(self):
        exposed = self.start(cors=True).get("/v1/models").headers["Access-Control-Expose-Headers"]
        self.assertEqual(exposed, "X-Request-ID, X-Cursor-Session-ID")

    def test_no_module_of_the_cursor_backend_is_loaded(self):
        script = "import sys, deepseek_cursor_proxy.cli.serve; print(*sys.modules)"
        modules = subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
        self.assertIn("server.handler", modules)
        self.assertNotIn("backends.bridge", modules)
