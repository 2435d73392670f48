"""llama.cpp's real server, with Qwen's real templates and a tiny model: its own streams, counts and errors."""

import re
import subprocess
import tempfile
from pathlib import Path

from ..support.client import KEY, Client, assistant, result, system, tool, user
from ..support.deepseek import Say, call
from ..support.loopback import eventually
from ..support.pictures import image
from . import programs, tiny_model
from .validator import ConformanceTest

PROGRAM = programs.FOLDER / "llama" / "bin" / "llama-server"
MODEL = "Qwen3.6-tiny"
CONTEXT = 8192  # In tokens. Outside its script, the model has one for each byte.
TOOLS = [tool("get_code", {"type": "object", "properties": {"sum": {"type": "integer"}}})]


class LlamaServer(Client):
    def __init__(self, folder, template):
        model, source, self._log = Path(folder, "model.gguf"), Path(folder, "template.jinja"), Path(folder, "log")
        tiny_model.write(model)
        source.write_text(template, encoding="utf-8")
        command = [PROGRAM, "--model", model, "--alias", MODEL, "--chat-template-file", source, "--api-key", KEY]
        # Several threads wait for each other, which is very slow on a busy machine.
        options = ["--port", "0", "--ctx-size", str(CONTEXT), "--parallel", "1", "--threads", "1"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command + options, env=programs.environment(folder), stdout=log, stderr=log
            )

    def wait_until_listening(self):
        def log():
            return self._log.read_text(encoding="utf-8", errors="replace")

        pattern = r"server is listening on http://127\.0\.0\.1:(\d+)"
        eventually(lambda: re.search(pattern, log()) or self._process.poll() is not None, 60)
        assert self._process.poll() is None, log()
        super().__init__(int(re.search(pattern, log())[1]))
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def close(self):
        self._process.kill()
        self._process.wait()


class RealLlamaServer(ConformanceTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.llama = cls.serve(programs.template("trl/qwen3_6"))

    @classmethod
    def serve(cls, source):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        server = LlamaServer(folder.name, source)
        cls.addClassCleanup(server.close)
        server.wait_until_listening()
        return server

    def setUp(self):
        super().setUp()
        self.running = None

    def ask(self, *messages, **fields):
        self.running = self.running or self.launch("--provider", "llamacpp", "--base-url", self.llama.url)
        return self.running.chat(*messages, **{"model": MODEL, "tools": TOOLS} | fields)

    def answered(self, *messages, **fields):
        answer = self.ask(*messages, **fields)
        self.assertIsNone(answer.error)
        return answer

    def doctor(self, server, provider="llamacpp"):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_text(f"provider: {provider}\nmodel: another\napi_key: {KEY}\ntunnel: none\nport: 0\n")
        return self.run_command("doctor", "--model", MODEL, PROXY_BASE_URL=server.url)

    def test_its_reasoning_and_its_call_arrive_streamed_or_whole(self):
        for stream in (True, False):
            with self.subTest(stream=stream):
                answer = self.answered(user(), stream=stream)
                self.assertEqual((answer.reasoning.strip(), answer.finish), (tiny_model.THOUGHT, "tool_calls"))
                self.assertEqual(
                    [one["function"] for one in answer.calls], [{"name": "get_code", "arguments": '{"sum":81}'}]
                )

    def test_thinking_off_is_off(self):
        answer = self.answered(user(), model=f"{MODEL}:nothink")
        self.assertEqual((answer.reasoning, answer.finish), ("", "tool_calls"))

    def test_its_counts_show_the_reasoning_of_an_earlier_round_and_a_hit_of_its_cache(self):
        first = self.answered(user())
        chat = (user(), first.turn, result(first.calls[0]), user("Go on."))
        usage = self.answered(*chat).json["usage"]
        self.assertGreater(usage["prompt_tokens_details"]["cached_tokens"], first.json["usage"]["prompt_tokens"])
        bare = (user(), assistant("", *first.calls), *chat[2:])
        keeping = {"chat_template_kwargs": {"preserve_thinking": True}}
        direct = self.llama.post({"messages": bare, "tools": TOOLS, **keeping}).json["usage"]
        self.assertEqual(usage["prompt_tokens"] - direct["prompt_tokens"], tiny_model.THOUGHT_TOKENS)

    def test_a_schema_for_the_answer_is_accepted_beside_a_system_prompt(self):
        response_format = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}
        self.answered(system(), user(), response_format=response_format, tools=..., max_tokens=20)

    def test_a_call_that_stop_cut_short_is_refused_directly_and_accepted_through_the_proxy(self):
        broken = call("get_code", '{"sum": ')
        chat = (user(), assistant("", broken, reasoning_content="Hm."), result(broken), user("Go on."))
        self.assertIsNotNone(self.llama.post({"messages": chat, "tools": TOOLS}).error)
        self.answered(*chat)

    def test_its_refusal_of_an_image_does_not_end_the_chat(self):
        question = user([{"type": "text", "text": "Look."}, image()])
        self.assertIn("image", self.llama.post({"messages": [question]}).error["message"])
        self.assertEqual(self.answered(question).finish, "tool_calls")

    def test_a_full_context_is_named_at_once_with_what_to_do(self):
        self.assertRefused(self.ask(user("x" * CONTEXT)), 400, "new chat")

    def test_old_reasoning_that_overfills_the_context_is_left_out(self):
        self.config.parent.mkdir()
        self.config.write_text(f"home.provider: llamacpp\nhome.base_url: {self.llama.url}\nhome.api_key: {KEY}\n")
        self.running = self.launch("--access-token", "for-the-client")
        self.deepseek.will(Say(" ".join(map(str, range(CONTEXT // 4))), "It is fixed.", piece=CONTEXT))
        first = self.answered(user(), model="deepseek-v4-pro", key="for-the-client")
        second = self.answered(user(), first.turn, user("Go on."), model=f"home/{MODEL}", key="for-the-client")
        self.assertEqual(second.finish, "tool_calls")
        self.running.wait_for("the reasoning of the oldest .* is left out")

    def test_the_list_of_models_has_the_context_that_the_server_was_started_with(self):
        self.answered(user())
        eventually(lambda: self.running.get("/v1/models").json["data"][0].get("context_length") == CONTEXT)

    def test_a_wrong_key_is_named_with_what_to_do(self):
        self.assertRefused(self.ask(user(), key="sk-wrong-key"), 401, "API key")

    def test_doctor_passes_a_template_that_keeps_reasoning(self):
        status, output = self.doctor(self.llama)
        self.assertRegex(output, r"ok +Reasoning .*\nok +Next round .*\nok +Cache ")
        self.assertEqual(status, 0, output)

    def test_doctor_warns_of_a_template_that_drops_the_reasoning_of_earlier_rounds(self):
        status, output = self.doctor(self.serve(programs.template("trl/qwen3_5_think")))
        self.assertRegex(output, r"ok +Reasoning .*\nwarn +Next round ")
        self.assertEqual(status, 0, output)

    def test_doctor_fails_a_template_that_drops_all_reasoning(self):
        # Only the turn that is being written keeps it, because the server learns from that how the model thinks.
        source = programs.template("trl/qwen3_6").replace(
            "if message.reasoning_content is", "if loop.last and message.reasoning_content is"
        )
        status, output = self.doctor(self.serve(source))
        self.assertRegex(output, r"FAIL +Reasoning .* \(([\d,]+) prompt tokens with it, \1 without\)")
        self.assertEqual(status, 1, output)

    def test_doctor_fails_a_server_that_was_taken_for_another_and_so_ignores_the_field(self):
        status, output = self.doctor(self.llama, provider="vllm")
        self.assertRegex(output, r"FAIL +Reasoning .*check `provider`")
        self.assertEqual(status, 1, output)
