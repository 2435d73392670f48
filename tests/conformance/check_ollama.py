"""A real Ollama with a tiny model. Ollama ignores fields that it does not know, so only its prompt proves anything."""

import asyncio
import json
import re
import subprocess
import tempfile
from pathlib import Path

import agents
import openai

from ..support.client import KEY, user
from ..support.loopback import eventually
from . import programs
from .validator import ConformanceTest, generate

MODEL = "tiny:135m"  # Ollama's names end in a tag, which the proxy must not take for an effort.
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def question_about(city):
    return user(f"What is the weather in {city}?")


class Ollama:
    """A server on a free port. At this debug level, its log holds each prompt that it gives to the model."""

    def __init__(self, home):
        self._log = Path(home, "log")
        self._environment = programs.environment(
            home, OLLAMA_HOST="127.0.0.1:0", OLLAMA_MODELS=str(programs.FOLDER / "ollama"), OLLAMA_NO_CLOUD="1"
        )
        with self._log.open("wb") as log:
            environment = self._environment | {"OLLAMA_DEBUG": "2"}
            self._process = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)

    def wait_until_listening(self):
        eventually(lambda: self._logged(r"Listening on (\S+)"), 60)
        self._environment["OLLAMA_HOST"] = address = self._logged(r"Listening on (\S+)")[0]
        self.url = f"http://{address}/v1"

    def create_model(self):
        if "smollm2" not in self._run("list"):  # Converting the weights takes 10 s, so the result is kept.
            self._run("create", "smollm2", folder=programs.FOLDER / "model")
        self._run("create", MODEL, folder=Path(programs.__file__).parent)

    @property
    def last_prompt(self):
        return json.loads(self._logged(r'msg="completion request" prompt=(".*")')[-1])

    def close(self):
        self._process.terminate()
        self._process.wait(30)

    def _logged(self, pattern):
        return re.findall(pattern, self._log.read_text(encoding="utf-8", errors="replace"))

    def _run(self, *arguments, folder=None):
        command = ["ollama", *arguments]
        done = subprocess.run(command, cwd=folder, env=self._environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout


class RealOllama(ConformanceTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        home = tempfile.TemporaryDirectory()
        cls.addClassCleanup(home.cleanup)
        cls.ollama = Ollama(home.name)
        cls.addClassCleanup(cls.ollama.close)
        cls.ollama.wait_until_listening()
        cls.ollama.create_model()

    def proxy_url(self):
        running = self.launch("--provider", "ollama", "--base-url", self.ollama.url)
        return f"http://127.0.0.1:{running.port}/v1"

    def ask(self, url, *messages, model=MODEL, stream=False, **options):
        request = {"model": model, "messages": messages, "tools": [TOOL], **options}
        with openai.OpenAI(base_url=url, api_key="ollama", max_retries=0) as client:
            if not stream:
                return client.chat.completions.create(**request).choices[0].message
            with client.chat.completions.stream(**request) as events:
                return events.get_final_completion().choices[0].message

    def answer_the_call(self, url, question, turn, **kept):
        """Send the tool's result, and of the turn only its call and the `kept` fields."""
        [call] = turn.tool_calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        sent = {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}], **kept}
        self.ask(url, question, sent, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}, max_tokens=2)
        self.assertIn("Sunny.", self.ollama.last_prompt)

    def assertReasoningIsRestored(self, stream):
        url, question = self.proxy_url(), question_about("Oslo")
        turn = self.ask(url, question, stream=stream)
        self.assertIn("Oslo", turn.reasoning_content)
        self.answer_the_call(url, question, turn)
        self.assertIn(f"<think>{turn.reasoning_content}</think><tool_call>", self.ollama.last_prompt)

    def test_without_the_proxy_ollama_drops_reasoning_content(self):
        question = question_about("Oslo")
        turn = self.ask(self.ollama.url, question)
        self.assertIn("Oslo", turn.reasoning)
        self.answer_the_call(self.ollama.url, question, turn, reasoning_content=turn.reasoning)
        self.assertNotIn(turn.reasoning, self.ollama.last_prompt)

    def test_the_reasoning_of_a_whole_reply_is_restored_to_the_prompt(self):
        self.assertReasoningIsRestored(stream=False)

    def test_the_reasoning_of_a_streamed_reply_is_restored_to_the_prompt(self):
        self.assertReasoningIsRestored(stream=True)

    def test_ollama_accepts_each_effort_and_thinks_unless_told_not_to(self):
        url = self.proxy_url()
        cities = {"low": "Bern", "high": "Oslo", "max": "Cairo", "nothink": "Tokyo"}
        for effort, city in cities.items():
            with self.subTest(effort):
                self.ask(url, question_about(city), model=f"{MODEL}:{effort}", max_tokens=2)
                opening = "" if effort == "nothink" else "<think>"
                self.assertRegex(self.ollama.last_prompt, rf"{city}\?\S+\n\S+assistant\n{opening}$")

    def test_an_agent_starts_a_task_at_deepseek_and_resumes_it_here_with_deepseeks_reasoning(self):
        reasoning = "Oslo is far north, so I had better ask."
        invoke = '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>'
        markup = (
            f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n{invoke}\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
        )
        self.deepseek.will(lambda handler, request: generate(handler, request, f"{reasoning}</think>\n\n{markup}"))
        self.config.parent.mkdir()
        settings = ("home.provider: ollama", f"home.base_url: {self.ollama.url}", f"api_key: {KEY}")
        self.config.write_text("\n".join((*settings, "model_aliases: my-model=deepseek-v4-pro\n")))
        url = f"http://127.0.0.1:{self.launch().port}/v1"

        @agents.function_tool
        def weather(city: str) -> str:
            return "Sunny."

        async def step(name, items):
            async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
                model = agents.OpenAIChatCompletionsModel(name, client)
                agent = agents.Agent("traveller", model=model, tools=[weather], tool_use_behavior="stop_on_first_tool")
                return (await agents.Runner.run(agent, items)).to_input_list()

        agents.set_tracing_disabled(True)
        # Under a name with `deepseek` in it, this SDK would keep the reasoning by itself.
        items = asyncio.run(step("my-model", [question_about("Oslo")]))
        asyncio.run(step(f"home/{MODEL}", [item for item in items if item.get("type") != "reasoning"]))
        self.assertEqual(len(self.deepseek.requests), 1)
        self.assertRegex(self.ollama.last_prompt, rf"(?s)<think>{reasoning}</think><tool_call>.*Oslo.*Sunny\.")
