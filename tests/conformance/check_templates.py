"""What the proxy sends, rendered by the makers' own chat templates. The result is all that a model reads."""

import json
from itertools import pairwise
from typing import NamedTuple

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..support.client import assistant, result, system, user
from ..support.deepseek import FakeDeepSeek, Say, call
from . import programs
from .validator import ConformanceTest


class Model(NamedTuple):
    """The facts are the template's. The name is all that the proxy knows."""

    name: str
    template: str
    efforts: int  # How many the template tells apart.
    ending_when_off: str = ""  # How a prompt ends that leaves no room to think. Empty if the model always thinks.
    keeps_earlier_rounds: bool = True


MODELS = (
    Model("DeepSeek-V4.1-Flash", "trl/deepseekv4_1_flash", 3, "</think>"),
    Model("DeepSeek-V4.1-Flash-1017", "trl/deepseekv4_1_flash_1017", 3, "</think>"),
    Model("DeepSeek-V4-Flash-0731", "llama.cpp/deepseek-ai-DeepSeek-V4-Flash-0731", 3, "</think>"),
    Model("Kimi-K3", "llama.cpp/Kimi-K3", 3),
    Model("GLM-4.7", "trl/glm4_7", 1, "</think>"),
    Model("GLM-5.1", "trl/glm5_1", 1, "</think>"),
    Model("GLM-5.2", "trl/glm5_2", 2, "</think>"),
    Model("GLM-5.3", "trl/glm5_3", 3),
    Model("GLM-5.3-Flash", "trl/glm5_3_flash", 3),
    Model("MiniMax-M2", "llama.cpp/MiniMax-M2", 1, keeps_earlier_rounds=False),
    Model("MiniMax-M3", "llama.cpp/MiniMax-M3", 1, "</mm:think>"),
    Model("Qwen3.5-27B", "trl/qwen3_5_think", 1, "</think>", keeps_earlier_rounds=False),
    Model("Qwen3.6-27B", "trl/qwen3_6", 1, "</think>"),
    Model("Qwen3.8-27B", "trl/qwen3_8", 3, "</think>"),
)


def _raise(message):
    raise TemplateError(message)


def _to_json(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


# These are the options and the helpers with which Hugging Face renders a template.
JINJA = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
JINJA.globals["raise_exception"] = _raise
JINJA.filters["tojson"] = _to_json


def render(template, request):
    """llama.cpp's server hands a template these fields, and parses the calls' arguments. It translates nothing."""
    messages = json.loads(json.dumps(request["messages"]))
    for function in (item["function"] for message in messages for item in message.get("tool_calls", ())):
        function["arguments"] = json.loads(function["arguments"])
    fields = dict(request.get("chat_template_kwargs", {}))
    if request.get("reasoning_effort", "none") != "none":
        fields["reasoning_effort"] = request["reasoning_effort"]
    return template.render(messages=messages, tools=request.get("tools"), add_generation_prompt=True, **fields)


class Templates(ConformanceTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.templates = {model.template: JINJA.from_string(programs.template(model.template)) for model in MODELS}

    def make_deepseek(self):
        return FakeDeepSeek(rules=lambda raw: None)

    def setUp(self):
        super().setUp()
        self.running = self.launch("--provider", "llamacpp")

    def ask(self, model, *messages, suffix="", **fields):
        """The answer, and the prompt that the model has read for it."""
        answer = self.running.chat(*messages, model=model.name + suffix, **fields)
        self.assertIsNone(answer.error)
        return answer, render(self.templates[model.template], self.deepseek.requests[-1])

    def converse(self, model):
        """The prompts of two rounds of two steps each, from a client that drops all reasoning."""
        chat, prompts = [system(), user(f"Fix the bug, {model.template}.")], []
        replies = (
            Say("Thought one.", "", [call(id="call_" + "1" * 24)]),
            Say("Thought two.", "It is fixed."),
            Say("Thought three.", "I will look.", [call(id="call_" + "3" * 24)]),
            Say("Thought four.", "They pass."),
        )
        for reply in replies:
            self.deepseek.will(reply)
            answer, prompt = self.ask(model, *chat)
            chat += [answer.turn, *(map(result, answer.calls) if answer.calls else [user("Now run the tests.")])]
            prompts.append(prompt)
        return prompts

    def test_the_model_reads_its_reasoning_also_from_before_the_last_user_message(self):
        for model in MODELS:
            with self.subTest(model.name):
                prompts = self.converse(model)
                self.assertEqual(prompts[1].count("Thought one."), 1)
                earlier = int(model.keeps_earlier_rounds)
                counts = [prompts[3].count(f"Thought {number}.") for number in ("one", "two", "three")]
                self.assertEqual(counts, [earlier, earlier, 1])

    def test_a_model_under_an_unknown_name_reads_the_reasoning_of_earlier_rounds_too(self):
        # Qwen 3.8 first refuses the effort, which has a check of its own.
        for model in (model for model in MODELS if model.keeps_earlier_rounds and model.name != "Qwen3.8-27B"):
            with self.subTest(model.name):
                self.assertIn("Thought one.", self.converse(model._replace(name="local-model"))[3])

    def test_each_prompt_extends_the_last(self):
        for model in MODELS:
            with self.subTest(model.name):
                steps = list(pairwise(self.converse(model)))
                for earlier, later in steps if model.keeps_earlier_rounds else steps[::2]:
                    self.assertEqual(later[: len(earlier)], earlier)

    def test_thinking_off_is_off_or_else_the_least_effort(self):
        for model in MODELS:
            with self.subTest(model.name):
                off, low = (self.ask(model, user(), suffix=suffix)[1].rstrip() for suffix in (":nothink", ":low"))
                if model.ending_when_off:
                    self.assertTrue(off.endswith(model.ending_when_off), off[-60:])
                    self.assertFalse(low.endswith(model.ending_when_off), low[-60:])
                else:
                    self.assertEqual(off, low)

    def test_each_effort_that_the_template_knows_gives_another_prompt(self):
        for model in MODELS:
            with self.subTest(model.name):
                prompts = {self.ask(model, user(), suffix=suffix)[1] for suffix in (":low", ":high", ":max")}
                self.assertEqual(len(prompts), model.efforts)

    def test_a_schema_for_the_answer_reaches_the_model_beside_the_system_prompt(self):
        schema = {"name": "verdict", "schema": {"type": "object", "properties": {"is_mended": {"type": "boolean"}}}}
        response_format = {"type": "json_schema", "json_schema": schema}
        for model in MODELS:
            with self.subTest(model.name):
                _, prompt = self.ask(model, system("Be brief."), user(), response_format=response_format, tools=...)
                self.assertRegex(prompt, r"(?s)Be brief\..*is_mended")

    def test_every_system_message_reaches_the_model(self):
        chat = (system("Be brief."), system("Use tabs."), user(), assistant("Done."), system("Plan only."), user("Go."))
        for model in MODELS:
            with self.subTest(model.name):
                self.assertRegex(self.ask(model, *chat)[1], r"(?s)Be brief\..*Use tabs\..*Plan only\.")

    def test_a_call_that_stop_cut_short_does_not_end_the_chat(self):
        broken = call(arguments='{"path": "not')
        chat = (user(), assistant("", broken, reasoning_content="Hm."), result(broken), user("Go on."))
        for model in MODELS:
            with self.subTest(model.name):
                self.assertIn("Go on.", self.ask(model, *chat)[1])

    def test_a_model_under_an_unknown_name_answers_although_its_template_refuses_our_effort(self):
        def refusal(raw):
            try:
                render(self.templates["trl/qwen3_8"], json.loads(raw))
            except TemplateError as error:
                return str(error)

        self.deepseek.rules = refusal
        self.assertIsNone(self.running.chat(user(), model="local-model").error)
        self.assertIn("Unexpected reasoning effort high", refusal(json.dumps(self.deepseek.requests[0])))
