"""What the Cursor backend promises. It runs on the fake bridge, and in conformance on the real one."""

import json
import os
import re
import tempfile
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from deepseek_cursor_proxy.backends.bridge.run import Agent
from deepseek_cursor_proxy.server.app import Proxy
from deepseek_cursor_proxy.settings.schema import CURSOR_DEFAULTS, Settings

from .bridge import ANSWER, CURSOR_KEY, THINKING
from .client import Client, Unfinished, assistant, chat_body, system, tool, user
from .harness import QUICK, ROOT
from .loopback import eventually

PLAIN = {"model": "composer-2.5", "tools": ..., "key": "not-needed"}
REPLY = assistant("".join(ANSWER))
MANUAL = (ROOT / "docs" / "cursor-backend.md").read_text(encoding="utf-8")


class Sent(NamedTuple):
    """What a run was given."""

    prompt: bytes
    model: str
    parameters: dict
    earlier_runs: int  # How many finished runs its agent remembers.

    @property
    def marks(self):
        return [mark.decode() for mark in re.findall(rb"\[\[(\w+)\]\]", self.prompt)]


def cursor_proxy(add_cleanup, folder, variables, **settings):
    """A proxy in this process. Its `variables` stay set until the cleanup, for a bridge that is started again."""
    environment = mock.patch.dict(os.environ, variables)
    environment.start()
    add_cleanup(environment.stop)
    own = {"backend": "cursor", "cursor_api_key": CURSOR_KEY, "port": 0, "reasoning_content_path": folder / "store"}
    return Proxy(Settings(**CURSOR_DEFAULTS | own | settings), QUICK)


class SharedBridge:
    """A bridge takes long to start, so the tests of a class share one proxy. Each has a session id of its own.

    A subclass gives `bridge_variables()`, which may use `folder`, and `last_run()`, which returns a Sent.
    """

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name).resolve()
        aliases = {"deep": "claude-opus-4-6:max"}
        cls.shared = cursor_proxy(cls.addClassCleanup, cls.folder, cls.bridge_variables(), model_aliases=aliases)
        cls.addClassCleanup(cls.shared.close)

    def setUp(self):
        super().setUp()
        self.session_id = self._testMethodName
        self.session_path = f"/v1/sessions/{self.session_id}"
        # A request's log line is written after its answer, and must not reach the next test.
        clients = self.shared.server.clients
        self.addCleanup(eventually, lambda: not any(client.is_busy for client in clients.copy().values()))

    @property
    def client(self):
        server = (self.proxy or self.shared).server
        return Client(server.port, headers=self.headers, run_secret=server.stop_secret)

    def start_own(self, variables=None, **settings):
        """For a test that needs other settings, or that harms its bridge."""
        self.proxy = cursor_proxy(self.addCleanup, self.home, variables or self.bridge_variables(), **settings)
        self.addCleanup(self.stop)

    def session_agent(self):
        return (self.proxy or self.shared).service.backend.sessions.find("", self.session_id).agent

    def ask(self, *messages, **fields):
        return self.chat(*messages, **PLAIN | fields)

    def ask_in_session(self, *messages, **fields):
        return self.ask(*messages, headers={"X-Cursor-Session-ID": self.session_id}, **fields)

    def run_in_session(self, *messages, **fields):
        self.assertIsNone(self.ask_in_session(*messages, **fields).error)
        return self.last_run()

    def open_in_session(self, *messages):
        body = chat_body(list(messages), model="composer-2.5:high", tools=...)
        return self.client.open("POST", "/v1/chat/completions", body, headers={"X-Cursor-Session-ID": self.session_id})

    def hang_in_session(self, *earlier):
        return Unfinished(self.open_in_session(*earlier, user("HANG")), until=THINKING[-1])

    def parameters(self, model, **fields):
        self.assertIsNone(self.ask(model=model, **fields).error)
        return self.last_run().parameters


class CursorContract(SharedBridge):
    def test_health_names_the_bridge(self):
        self.assertEqual(self.client.get("/health").json, {"status": "ok", "bridge": "connected"})

    def test_with_thinking_off_it_is_a_plain_completion(self):
        for stream in (True, False):
            answer = self.ask(stream=stream)
            self.assertEqual((answer.text, answer.finish), ("".join(ANSWER), "stop"))
            self.assertEqual(answer.json["usage"]["total_tokens"], 120)
            self.assertNotRegex(answer.body, b"reasoning_content|cursor_metadata")
            self.assertEqual(self.last_run().parameters, {})

    def test_models_are_listed_with_their_parameters(self):
        models = {item["id"]: item["cursor_parameters"] for item in self.client.get("/v1/models").json["data"]}
        values = [{"value": "false", "display_name": "False"}, {"value": "true", "display_name": "True"}]
        self.assertEqual(models["composer-2.5"], [{"id": "fast", "display_name": "Fast", "values": values}])
        self.assertEqual(models["plain"], [])
        self.assertEqual(models["deep"], models["claude-opus-4-6"])

    def test_system_text_earlier_turns_and_images_reach_the_model(self):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5HLU1BUks="}}
        self.ask(system("[[rules]]"), user([image]), assistant("[[earlier]]"), user("[[last]]"))
        self.assertEqual(self.last_run().marks, ["rules", "earlier", "last"])
        self.assertRegex(self.last_run().prompt, b"PNG-MARK|UE5HLU1BUks=")

    def test_tools_are_refused(self):
        self.assertRefused(self.ask(tools=[tool()]), 400, "`tools`")

    def test_tools_that_may_not_be_called_are_no_obstacle(self):
        self.assertEqual(self.ask(tools=[tool()], tool_choice="none").text, "391")

    def test_both_parts_of_an_answer_with_a_thought_between_them_arrive(self):
        for stream in (True, False):
            answer = self.ask(user("PARTS"), stream=stream)
            self.assertEqual((answer.text, answer.finish), ("First part. Second part.", "stop"))

    def test_a_restarted_answer_is_one_answer_or_an_error(self):
        for word, stream in (("RESTART", True), ("RESTART", False), ("RETHINK", True)):
            answer = self.ask(user(word), stream=stream)
            self.assertEqual(("restarted its answer" in answer.error["message"], answer.is_done), (True, False))
        self.assertEqual(self.ask(user("RETHINK"), stream=False).text, "The answer is 391.")

    def test_fenced_json_comes_alone_in_json_mode_only(self):
        for stream in (True, False):
            self.assertEqual(
                self.ask(user("FENCED"), stream=stream, response_format={"type": "json_object"}).text, '{"answer": 391}'
            )
        self.assertIn("```json", self.ask(user("FENCED")).text)

    def test_a_stop_string_ends_the_answer(self):
        for ask in (self.ask, self.ask_in_session):
            for stream in (True, False):
                answer = ask(user(f"PARTS {stream}"), stream=stream, stop=["never", ". Sec"])
                self.assertEqual((answer.text, answer.finish), ("First part", "stop"))

    def test_a_usage_limit_tells_the_client_not_to_try_again(self):
        answer = self.ask(user("LIMIT"), stream=False)
        self.assertEqual((answer.status, answer.headers["x-should-retry"]), (429, "false"))

    def test_a_name_chooses_parameters_and_such_names_are_listed(self):
        self.assertEqual(self.parameters("composer-2.5:fast=false"), {"fast": "false"})
        self.assertEqual(self.last_run().model, "composer-2.5")
        for name in ("gpt-5.5:low:fast=true", "gpt-5.5:fast=true:low", "gpt-5.5:reasoning=low:fast=true"):
            self.assertEqual(self.parameters(name), {"fast": "true", "reasoning": "low"})
        self.assertEqual(self.parameters("composer-2.5:fast=false", cursor_params={"fast": "true"}), {"fast": "true"})
        self.assertRefused(self.ask(model="composer-2.5:fast=no"), 400, "lists fast: false, true")
        self.assertEqual(self.client.get("/v1/models/composer-2.5:fast=false").status, 200)

    def test_a_short_name_gets_its_effort(self):
        self.assertEqual(self.parameters("opus:high"), {"thinking": "true", "effort": "high"})

    def test_an_unknown_model_is_refused(self):
        self.assertRefused(self.ask(model="gpt-x"), 400, "Cannot use this model")

    def test_a_failed_run_is_an_error(self):
        for stream in (True, False):
            self.assertRefused(self.ask(user("FAIL"), stream=stream), 401, "the service says no")

    def test_a_stream_has_thinking_before_text(self):
        answer = self.ask(reasoning_effort="low", stream_options={"include_usage": True})
        expected = [*({"reasoning_content": text} for text in THINKING), *({"content": text} for text in ANSWER), {}]
        self.assertEqual((answer.deltas[1:], answer.json["choices"], answer.is_done), (expected, [], True))

    def test_a_whole_reply_has_thinking_as_metadata(self):
        answer = self.ask(reasoning_effort="low", stream=False)
        self.assertEqual(answer.deltas, [REPLY])
        metadata = answer.json["cursor_metadata"]
        self.assertEqual((metadata["thinking"], metadata["thinking_duration_ms"]), ("".join(THINKING), 1240))
        self.assertIsInstance(metadata["duration_ms"], int)

    def test_a_level_reaches_each_shape_of_model(self):
        self.assertEqual(self.parameters("claude-opus-4-6:low"), {"thinking": "true", "effort": "low"})
        self.assertEqual(self.parameters("claude-opus-4-6"), {"thinking": "false"})
        self.assertEqual(self.parameters("gpt-5.5", reasoning_effort="xhigh"), {"reasoning": "extra-high"})
        self.assertEqual(self.parameters("with-levels", thinking={"type": "enabled"}), {"thinking": "high"})

    def test_the_requests_in_the_manual_work(self):
        bodies = [json.loads(body) for body in re.findall(r"-d '(.*)'", MANUAL) if "messages" in body]
        choices = [json.loads(f"{{{field}}}") for field in re.findall(r'`("cursor_params": .*?)`', MANUAL)]
        self.assertTrue(bodies and choices)
        for body in (*bodies, *({"messages": [user()], **choice} for choice in choices)):
            self.assertEqual(self.client.post(body).text, "".join(ANSWER), body)

    def test_a_session_remembers_and_gets_only_the_new_message(self):
        self.assertEqual(self.run_in_session(system("[[rules]]"), user("[[one]]")).marks, ["rules", "one"])
        run = self.run_in_session(user("[[two]]"))
        self.assertEqual((run.marks, run.earlier_runs), (["two"], 1))

    def test_a_client_may_resend_the_whole_chat_in_a_session(self):
        chat = system("[[rules]]"), user("[[one]]"), assistant("[[old]]"), user("[[two]]")
        self.assertEqual(self.run_in_session(*chat).marks, ["rules", "one", "old", "two"])
        run = self.run_in_session(*chat, REPLY, user("[[three]]"))
        self.assertEqual((run.marks, run.earlier_runs), (["three"], 1))

    def test_an_edited_chat_gets_an_agent_that_never_saw_the_old_one(self):
        self.run_in_session(user("[[one]]"))
        self.run_in_session(user("[[one]]"), REPLY, user("[[two]]"))
        run = self.run_in_session(user("[[one]]"), REPLY, user("[[edited]]"))
        self.assertEqual((run.marks, run.earlier_runs), (["one", "edited"], 0))

    def test_sessions_know_nothing_of_each_other(self):
        self.run_in_session(user())
        self.session_id += "-2"
        self.assertEqual(self.run_in_session(user()).earlier_runs, 0)

    def test_a_session_can_change_its_level_and_its_model(self):
        self.assertEqual(self.run_in_session(model="gpt-5.5:low")[1:], ("gpt-5.5", {"reasoning": "low"}, 0))
        self.assertEqual(self.run_in_session(model="gpt-5.5:high")[1:], ("gpt-5.5", {"reasoning": "high"}, 1))
        self.assertEqual(self.run_in_session(model="composer-2.5")[1:], ("composer-2.5", {}, 2))

    def test_a_session_outlives_a_request_for_an_unknown_model(self):
        self.run_in_session(model="gpt-5.5")
        self.assertRefused(self.ask_in_session(model="gpt-x"), 400, "Cannot use this model")
        run = self.run_in_session(model=...)
        self.assertEqual((run.model, run.earlier_runs), ("gpt-5.5", 1))

    def test_a_session_goes_on_after_stop(self):
        self.run_in_session(user())
        self.hang_in_session().stop()
        self.assertEqual(self.run_in_session(user("Go on.")).earlier_runs, 1)

    def test_a_session_goes_on_after_a_run_that_could_not_be_cancelled(self):
        self.start_own()  # The real bridge goes on retrying such a run, which must not reach other tests.
        self.run_in_session(user())
        with mock.patch.object(Agent, "cancel"):
            self.hang_in_session().stop()
            self.assertEqual(self.run_in_session(user("Go on.")).earlier_runs, 1)

    def test_a_session_goes_on_after_a_failed_run(self):
        self.run_in_session(user())
        self.assertEqual(self.ask_in_session(user("FAIL")).status, 401)
        self.assertEqual(self.run_in_session(user("Go on.")).earlier_runs, 1)

    def test_a_created_session_has_its_model_and_parameters(self):
        created = self.client.post({"model": "gpt-5.5", "cursor_params": {"reasoning": "medium"}}, "/v1/sessions")
        self.assertEqual((created.status, list(created.json)), (201, ["id", "model", "created_at", "last_used_at"]))
        self.assertIsNotNone(datetime.fromisoformat(created.json["created_at"]).tzinfo)
        self.session_id = created.json["id"]
        run = self.run_in_session(system("[[rules]]"), user("[[one]]"), model=...)
        self.assertEqual((run.marks, run.model, run.parameters), (["rules", "one"], "gpt-5.5", {"reasoning": "medium"}))

    def test_a_deleted_session_is_forgotten(self):
        self.run_in_session(user())
        deleted = self.client.request("DELETE", self.session_path)
        self.assertEqual(deleted.json, {"deleted": True, "id": self.session_id})
        self.assertRefused(self.client.get(self.session_path), 404, "no such session")
        self.assertEqual(self.run_in_session(user()).earlier_runs, 0)
