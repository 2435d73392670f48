"""Real agents, set up as the manual says: through a proxy on its default settings, and through an outage."""

import asyncio
import json
import re
import subprocess

import openai
import pydantic_ai
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..support.client import KEY, user
from ..support.deepseek import FakeDeepSeek, Say, cut, refuse
from . import programs
from .validator import ConformanceTest, generate, prompt_of, real_rules

MODEL = "deepseek-v4-pro"
FILES = {"port.txt": "The port is 8417.", "host.txt": "The host is Zürich."}
QUESTIONS = ("Which port do we use?", "And which host?")
ANSWERS = ["It is 8417.", "It is Zürich."]
# For each question, the model thinks, reads a file, thinks again and answers. Some agents trim the spaces at the ends.
THOUGHTS = [
    'The port must be in "port.txt".\n\nI will read it 🙂. ',
    " The file names the port, so I can answer.",
    "Now the host. 東京 \\ Zürich? ",
    "That is all.",
]


class AgentTest(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.project = self.home / "project"
        self.project.mkdir()
        for name, text in FILES.items():
            (self.project / name).write_text(text, encoding="utf-8")

    def model_that_reads_files_with(self, tool, parameter):
        def model(handler, request):
            if not request.get("tools"):
                return generate(handler, request, "The agent wants a title for the chat.</think>Port and host")
            turn = [message["role"] for message in request["messages"]].count("assistant")
            question, has_read = divmod(turn, 2)
            path = self.project / list(FILES)[question]
            call = (
                f'\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="{tool}">\n'
                f'<｜DSML｜parameter name="{parameter}" string="true">{path}</｜DSML｜parameter>\n'
                "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
            )
            return generate(handler, request, f"{THOUGHTS[turn]}</think>{ANSWERS[question] if has_read else call}")

        return model

    def output_of(self, *command, **variables):
        done = subprocess.run(
            command,
            cwd=self.project,
            env=programs.environment(self.home, **variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=180,
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def run_qwen_code(self):
        variables = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": KEY, "OPENAI_MODEL": MODEL}
        command = ("qwen", "--output-format", "json")
        events = json.loads(self.output_of(*command, QUESTIONS[0], **variables))
        events += json.loads(self.output_of(*command, "--continue", QUESTIONS[1], **variables))
        parts = [part for event in events if event["type"] == "assistant" for part in event["message"]["content"]]
        thoughts = [part["thinking"] for part in parts if part["type"] == "thinking"]
        return thoughts, [part["text"] for part in parts if part["type"] == "text"]

    def run_opencode(self):
        options = {"baseURL": self.url, "apiKey": "{env:DEEPSEEK_API_KEY}"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {MODEL: {}}}
        config = {"model": f"proxy/{MODEL}", "provider": {"proxy": provider}}
        (self.project / "opencode.json").write_text(json.dumps(config))
        command = ("opencode", "run", "--thinking", "--format", "json")
        output = self.output_of(*command, QUESTIONS[0], DEEPSEEK_API_KEY=KEY)
        output += self.output_of(*command, "--continue", QUESTIONS[1], DEEPSEEK_API_KEY=KEY)
        events = [json.loads(line) for line in output.splitlines()]
        thoughts = [event["part"]["text"] for event in events if event["type"] == "reasoning"]
        return thoughts, [event["part"]["text"] for event in events if event["type"] == "text"]


class Agents(AgentTest):
    def setUp(self):
        super().setUp()
        self.url = f"http://127.0.0.1:{self.launch().port}/v1"

    def assertTaskWasDone(self, thoughts, answers):
        """The agent showed each thought once and each answer alone, and DeepSeek got its exact reasoning back."""
        self.assertEqual(answers, ANSWERS)
        self.assertEqual([thought.strip() for thought in thoughts], [thought.strip() for thought in THOUGHTS])
        chats = [request["messages"] for request in self.deepseek.requests if request.get("tools")]
        sent = [[turn["reasoning_content"] for turn in chat if turn["role"] == "assistant"] for chat in chats]
        self.assertEqual(sent, [THOUGHTS[:turn] for turn in range(len(THOUGHTS))])
        results = [message["content"] for message in chats[-1] if message["role"] == "tool"]
        for text, result in zip(FILES.values(), results, strict=True):
            self.assertIn(text, result)

    def test_qwen_code_finishes_a_task_and_resumes_it(self):
        self.deepseek.otherwise = self.model_that_reads_files_with("read_file", "file_path")
        self.assertTaskWasDone(*self.run_qwen_code())

    def test_opencode_finishes_a_task_and_resumes_it(self):
        self.deepseek.otherwise = self.model_that_reads_files_with("read", "filePath")
        self.assertTaskWasDone(*self.run_opencode())

    def run_pydantic_ai(self, stream):
        def read(path: str) -> str:
            """The text of a file."""
            return (self.project / path).read_text(encoding="utf-8")

        async def ask(question, history):
            model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=self.url, api_key=KEY))
            async with pydantic_ai.Agent(model, tools=[read]) as agent:
                if not stream:
                    return (await agent.run(question, message_history=history)).all_messages_json()
                async with agent.run_stream(question, message_history=history) as result:
                    await result.get_output()
                    return result.all_messages_json()

        self.deepseek.otherwise = self.model_that_reads_files_with("read", "path")
        history = []
        for question in QUESTIONS:
            history = ModelMessagesTypeAdapter.validate_json(asyncio.run(ask(question, history)))
        parts = [part for message in history for part in message.parts]
        self.assertTaskWasDone(
            thoughts=[part.content for part in parts if part.part_kind == "thinking"],
            answers=[part.content for part in parts if part.part_kind == "text" and part.content],
        )

    def test_pydantic_ai_finishes_a_task_and_resumes_it(self):
        self.run_pydantic_ai(stream=False)

    def test_pydantic_ai_finishes_a_streamed_task_and_resumes_it(self):
        self.run_pydantic_ai(stream=True)

    def read_both_fields_of_every_chunk(self, model):
        """Read a stream as DeepSeek's guide does, with no check that a chunk has a choice or a field."""
        self.deepseek.will(lambda handler, request: generate(handler, request, f"{THOUGHTS[0]}</think>{ANSWERS[0]}"))
        with openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0) as client:
            reasoning = text = ""
            for chunk in client.chat.completions.create(model=model, messages=[user(QUESTIONS[0])], stream=True):
                delta = chunk.choices[0].delta
                thought, piece = delta.reasoning_content, delta.content
                reasoning += thought or ""
                text += "" if thought else piece
        self.assertEqual(chunk.usage.prompt_tokens, 300)
        return reasoning, text

    def test_the_loop_of_deepseeks_guide_runs_unchanged_and_gets_the_answer_alone(self):
        for model in (MODEL, f"{MODEL}:plain"):
            self.assertEqual(self.read_both_fields_of_every_chunk(model), (THOUGHTS[0], ANSWERS[0]))


class Outage(AgentTest):
    """The first provider makes one turn, breaks in the middle of its next thought, and then stays down."""

    BROKEN_THOUGHT = "A thought that never"
    SECOND_KEY = "sk-second-0123456789abcdefghijklmn"

    def assertFinishesAtTheFallback(self, run_agent, model):
        first, second = self.deepseek, FakeDeepSeek(real_rules)
        self.addCleanup(second.close)
        second.otherwise = model

        def failing_model(handler, request):
            steps = len([sent for sent in first.requests if sent.get("tools")])
            if steps > 2:
                return refuse(503, "Service is too busy.")(handler, request)
            if steps == 2 and request.get("tools"):
                return Say(f"{self.BROKEN_THOUGHT} ends.", after=5, then=cut)(handler, request)
            return model(handler, request)

        first.otherwise = failing_model
        self.config.parent.mkdir()
        self.config.write_text(
            f"api_key: {KEY}\nfallback_model: second/{MODEL}\n"
            f"second.provider: deepseek\nsecond.base_url: {second.url}\nsecond.api_key: {self.SECOND_KEY}\n"
        )
        self.url = f"http://127.0.0.1:{self.launch().port}/v1"
        thoughts, answers = run_agent()

        self.assertEqual(answers, ANSWERS)
        # Both thoughts came in one reply, so it was the proxy that asked again, and not the agent.
        self.assertEqual(thoughts[1].strip(), (self.BROKEN_THOUGHT + THOUGHTS[1]).strip())
        prompts = [prompt_of(request) for request in second.requests if request.get("tools")]
        self.assertEqual(len(prompts), 3)
        for turns, prompt in enumerate(prompts, 1):
            self.assertEqual(re.findall(r"(?s)<｜Assistant｜><think>(.*?)</think>", prompt), THOUGHTS[:turns])
            self.assertNotIn(self.BROKEN_THOUGHT, prompt)
        for provider, key in ((first, KEY), (second, self.SECOND_KEY)):
            self.assertEqual({headers["Authorization"] for headers in provider.headers}, {f"Bearer {key}"})

    def test_qwen_code_finishes_its_task(self):
        self.assertFinishesAtTheFallback(self.run_qwen_code, self.model_that_reads_files_with("read_file", "file_path"))

    def test_opencode_finishes_its_task(self):
        self.assertFinishesAtTheFallback(self.run_opencode, self.model_that_reads_files_with("read", "filePath"))
