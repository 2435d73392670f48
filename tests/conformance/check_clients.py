"""The main job, with real clients that drop reasoning as Cursor does."""

import asyncio
import json
import subprocess
from itertools import pairwise
from pathlib import Path

import agents
import openai
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_openai import ChatOpenAI

from ..support.client import KEY, system, user
from ..support.deepseek import PASS_BACK, Say, call, cut
from . import task
from .validator import ConformanceTest, prompt_of


def openai_sdk(url, stream, keeps_reasoning=False):
    messages, answers = [system(task.SYSTEM)], []
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:

        def ask():
            request = {"model": task.MODEL, "messages": messages, "tools": [task.TOOL]}
            if not stream:
                return client.chat.completions.create(**request).choices[0].message
            with client.chat.completions.stream(**request) as events:
                return events.get_final_completion().choices[0].message

        for question in task.QUESTIONS:
            messages.append(user(question))
            while True:
                turn = ask()
                dropped = None if keeps_reasoning else {"reasoning_content"}
                messages.append(turn.model_dump(exclude=dropped, exclude_none=True))
                for item in turn.tool_calls or ():
                    output = task.weather(**json.loads(item.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": item.id, "content": output})
                if not turn.tool_calls:
                    break
            answers.append(turn.content)
    return answers


def langchain(url, stream):
    chat = ChatOpenAI(base_url=url, api_key=KEY, model=task.MODEL, streaming=stream, max_retries=0)
    chat = chat.bind_tools([task.TOOL])
    messages, answers = [SystemMessage(task.SYSTEM)], []
    for question in task.QUESTIONS:
        messages.append(HumanMessage(question))
        while (turn := chat.invoke(messages)).tool_calls:
            messages.append(turn)
            messages += [ToolMessage(task.weather(**item["args"]), tool_call_id=item["id"]) for item in turn.tool_calls]
        messages.append(turn)
        answers.append(turn.content)
    return answers


def openai_agents(url, stream):
    @agents.function_tool
    def weather(city: str, days: float) -> str:
        """A forecast."""
        return task.weather(city, days)

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            # Under a name with `deepseek` in it, this SDK would send some of the reasoning back by itself.
            model = agents.OpenAIChatCompletionsModel("my-model", client)
            agent = agents.Agent("traveller", instructions=task.SYSTEM, model=model, tools=[weather])
            items, answers = [], []
            for question in task.QUESTIONS:
                items.append(user(question))
                if stream:
                    result = agents.Runner.run_streamed(agent, items)
                    async for _ in result.stream_events():
                        pass
                else:
                    result = await agents.Runner.run(agent, items)
                items = result.to_input_list()
                answers.append(result.final_output)
            return answers

    agents.set_tracing_disabled(True)
    return asyncio.run(run())


def vercel(url, stream, has_default=False):
    order = {"url": url, "key": KEY, "model": task.MODEL, "system": task.SYSTEM, "questions": task.QUESTIONS}
    order |= {"tool": task.TOOL["function"], "stream": stream, "has_default": has_default}
    script = Path(__file__).with_name("vercel.mjs")
    return json.loads(subprocess.check_output(["node", script, json.dumps(order)], timeout=120))


class Clients(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.deepseek.otherwise = task.model

    def proxy_url(self):
        return f"http://127.0.0.1:{self.launch(PROXY_MODEL_ALIASES=f'my-model={task.MODEL}').port}/v1"

    def prompts_of(self, client, url, stream, **options):
        self.deepseek.requests.clear()
        answers = client(url, stream, **options)
        self.assertEqual(answers, task.ANSWERS)
        self.assertEqual(self.deepseek.reasonings, [step.reasoning for step in task.STEPS[:-1]])
        return [prompt_of(request) for request in self.deepseek.requests]

    def assertSameAsAPerfectClient(self, client):
        perfect = self.prompts_of(openai_sdk, self.deepseek.url, False, keeps_reasoning=True)
        self.assertEqual(len(perfect), len(task.STEPS))
        for step in task.STEPS[:-1]:
            self.assertIn(f"<think>{step.reasoning}</think>", perfect[-1])
        url = self.proxy_url()
        for stream in (True, False):
            with self.subTest(stream=stream):
                self.assertEqual(self.prompts_of(client, url, stream), perfect)

    def assertEachPromptExtendsTheLast(self, client):
        url = self.proxy_url()
        for stream in (True, False):
            with self.subTest(stream=stream):
                for earlier, later in pairwise(self.prompts_of(client, url, stream)):
                    self.assertEqual(later[: len(earlier)], earlier)

    def test_without_the_proxy_langchain_gets_the_pass_back_error(self):
        for stream in (True, False):
            with self.assertRaises(openai.BadRequestError) as raised:
                langchain(self.deepseek.url, stream)
            self.assertIn(PASS_BACK, raised.exception.message)

    def test_langchain(self):
        self.assertSameAsAPerfectClient(langchain)

    def test_openai_sdk(self):
        self.assertSameAsAPerfectClient(openai_sdk)

    def test_openai_sdk_that_keeps_its_reasoning(self):
        self.assertSameAsAPerfectClient(lambda url, stream: openai_sdk(url, stream, keeps_reasoning=True))

    def test_vercel_ai_sdk(self):
        self.assertSameAsAPerfectClient(vercel)

    def test_vercel_ai_sdk_finishes_with_a_tool_that_has_a_default(self):
        url = self.proxy_url()
        for stream in (True, False):
            with self.subTest(stream=stream):
                self.prompts_of(vercel, url, stream, has_default=True)
                arguments = self.deepseek.messages[2]["tool_calls"][0]["function"]["arguments"]
                self.assertEqual(json.loads(arguments), {"city": "Zürich", "days": 1, "lines": 200})

    def test_vercel_ai_sdk_finishes_after_the_model_has_written_broken_json(self):
        url = self.proxy_url()
        for stream in (True, False):
            with self.subTest(stream=stream):
                broken, mended = (
                    call("weather", '{"city": Oslo, "days": 1}'),
                    call("weather", '{"city":"Oslo","days":1}'),
                )
                self.deepseek.will(Say("R1", calls=[broken]), Say("R2", calls=[mended]), Say("R3", "A"), Say("R4", "B"))
                self.assertEqual(vercel(url, stream), ["A", "B"])
                self.assertEqual(self.deepseek.reasonings, ["R1", "R2", "R3"])
                self.assertNotEqual(self.deepseek.messages[2]["tool_calls"], [broken])  # The SDK has rewritten them.

    def test_openai_agents(self):
        self.assertEachPromptExtendsTheLast(openai_agents)  # It writes a schema of its own, so its prompts differ.

    def test_no_python_client_takes_a_cut_answer_for_a_whole_one(self):
        url = self.proxy_url()
        self.deepseek.otherwise = Say("Thinking it over.", "Half an answer", after=7, then=cut)
        for client in (openai_sdk, langchain, openai_agents):
            with self.subTest(client.__name__), self.assertRaisesRegex(openai.APIError, "broke"):
                client(url, True)
