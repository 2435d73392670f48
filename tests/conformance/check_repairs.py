"""Repairs, judged by DeepSeek's own renderer, validator and image decoder."""

import json
import random
import unittest
from itertools import pairwise

import deepseek_recipe as recipe
import openai

from ..support.client import KEY, assistant, result, tool, user
from ..support.deepseek import MODELS, Say, call
from ..support.leaks import every_split, relayed
from ..support.pictures import PICTURES, PNG, image
from .validator import ConformanceTest, generate, prompt_of

TEXTS = ("", " a ", "\nline\n", 'q"\\', "<b>&amp;</b>", "思考 🙂", "```", "null", "12", "<｜User", "a > b")


def json_value(rng, depth=0):
    scalars = (None, True, False, 0, -7, 10**18, 1.5, 1e-7, *TEXTS)
    kind = rng.choice(("scalar", "scalar", "array", "object")) if depth < 2 else "scalar"
    if kind == "scalar":
        return rng.choice(scalars)
    values = [json_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return values if kind == "array" else {f"{rng.choice(TEXTS)}{number}": value for number, value in enumerate(values)}


def seeded_calls(seed):
    rng = random.Random(seed)
    return [
        (
            rng.choice(("read", "run-it_2")),
            {name: json_value(rng) for name in rng.sample(("a", "路径", "b c", "n"), rng.randint(0, 4))},
        )
        for _ in range(rng.randint(1, 3))
    ]


def markup_of(calls, model):
    """The block that this model writes for these calls."""
    made = [call(name, json.dumps(arguments), f"call_{n}") for n, (name, arguments) in enumerate(calls)]
    messages = [user(), assistant("SAID", *made, reasoning_content=""), *map(result, made)]
    return (
        prompt_of({"model": model, "messages": messages}).partition("SAID\n\n")[2].partition("<｜end▁of▁sentence｜>")[0]
    )


class LeakedMarkup(unittest.TestCase):
    OFFERED = ("read", "run-it_2")

    def cases(self, count):
        for seed in range(count):
            for model in MODELS:
                yield (calls := seeded_calls(seed)), markup_of(calls, model)

    def test_leaked_calls_come_back_as_the_same_calls_at_every_split(self):
        for calls, markup in self.cases(40):
            for reasoning, text in (("Hm.", f"So.\n\n{markup}"), (f"Hm.\n\n{markup}", "")):
                for deltas in every_split(reasoning, text):
                    turn = relayed(deltas, self.OFFERED).turn()
                    got = [(made.name, json.loads(made.arguments)) for made in turn.calls]
                    self.assertEqual(json.dumps(got), json.dumps(calls), markup)
                    self.assertEqual(turn.reasoning + turn.text, (reasoning + text).replace(markup, ""))

    def test_quoted_cut_and_unknown_calls_come_back_as_the_same_text_at_every_split(self):
        for calls, markup in self.cases(15):
            unknown = markup.replace(f'name="{calls[-1][0]}"', 'name="other"')
            for text in (f"```\n{markup}", f"```\n{markup}\n```", f"{markup} Like so.", markup[:-3], unknown):
                for deltas in every_split("", text):
                    self.assertEqual(relayed(deltas, self.OFFERED).turn()[1:3], (text, ()))


class Prompts(ConformanceTest):
    def test_after_each_repair_the_prompts_still_extend_one_another(self):
        for model in MODELS:
            leak = markup_of([("read", {"path": "a.py"})], model)
            chat, prompts = [user()], []
            for replies in (
                [Say("One.", f"Reading.\n\n{leak}")],
                [Say(f"Two.{leak}", "")],
                [Say("Three.", ""), Say("Again.", "Done.")],
                [Say("Round and round. " * 3000, piece=1000)],
                [Say("Last.", "Done.")],
            ):
                self.deepseek.will(*replies)
                answer = self.chat(*chat, model=model)
                prompts.append(prompt_of(self.deepseek.requests[-1]))
                chat += [answer.turn, *(map(result, answer.calls) if answer.calls else [user("Go on.")])]
            for earlier, later in pairwise(prompts):
                self.assertEqual(later[: len(earlier)], earlier)
            for reasoning in ("One.", "Two.", "Again.", "Round and round. "):
                self.assertIn(f"<think>{reasoning}</think>", prompts[-1])
            self.assertEqual(prompts[-1].count(leak), 2)

    def test_an_answer_that_ends_in_a_colon_reaches_the_user_and_the_next_prompt_extends_its_own(self):
        question = "I will delete data/. Please confirm (yes/no):"
        for model in MODELS:
            first = self.say(Say("One.", calls=[call()]), user(), model=model)
            chat, before = [user(), first.turn, result(first.calls[0])], len(self.deepseek.requests)
            answer = self.say(Say("Two.", question), *chat, model=model)
            self.assertEqual((answer.text, answer.calls, len(self.deepseek.requests)), (question, [], before + 1))
            asked = prompt_of(self.deepseek.requests[-1])
            later = prompt_of(self.sent(*chat, answer.turn, user("no"), model=model))
            self.assertTrue(later.startswith(f"{asked}Two.</think>{question}"), later)

    def test_pro_reads_a_screenshot_that_is_described_once_and_each_prompt_extends_the_last(self):
        def model(handler, request):
            number = len(self.deepseek.requests)
            if request["model"] == "deepseek-flash":
                return generate(handler, request, f"KeyError in line {number}")
            markup = markup_of([("read", {"path": f"{number}.py"})], request["model"])
            return generate(handler, request, f"Step {number}.</think>\n\n{markup}")

        self.deepseek.otherwise = model
        url = f"http://127.0.0.1:{self.launch('--provider', 'deepseek').port}/v1"
        chat = [user([{"type": "text", "text": "Why does this fail?"}, image(PNG)])]
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            for _ in range(11):
                with client.chat.completions.stream(model="deepseek-v4-pro", messages=chat, tools=[tool()]) as events:
                    turn = events.get_final_completion().choices[0].message
                chat.append(turn.model_dump(exclude={"reasoning_content"}, exclude_none=True))
                chat.append({"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "ok"})
        self.assertEqual(
            [sent["model"] for sent in self.deepseek.requests], ["deepseek-flash", *["deepseek-v4-pro"] * 11]
        )
        prompts = [prompt_of(request) for request in self.deepseek.requests[1:]]
        self.assertIn("KeyError in line 1\n", prompts[0])
        for earlier, later in pairwise(prompts):
            self.assertEqual(later[: len(earlier)], earlier)

    def test_schemas_with_old_or_foreign_definitions_are_accepted_and_keep_their_references(self):
        for keyword, name in (("$def", "A"), ("$defs", "用户"), ("$defs", "a b")):
            definition = {"type": "object", "properties": {"n": {"type": "string", "required": True}}, "required": True}
            schema = {"properties": {"a": {"$ref": f"#/{keyword}/{name}"}}, keyword: {name: definition}}
            for strict in (True, False):
                sent = self.sent(tools=[tool("f", schema, strict=strict)])
                self.assertIn("$ref", sent["tools"][0]["function"]["parameters"]["properties"]["a"])


class Pictures(unittest.TestCase):
    def resolve(self, data):
        resolver = recipe.ImageResolver(recipe.ReqwestImageFetcher(), recipe.OpenCvImagePreprocessor())
        return resolver.resolve([recipe.BytesImageSource(data)], recipe.ImageQuota())

    def test_deepseek_reads_the_pictures_that_we_send_and_not_those_that_become_notes(self):
        for data in PICTURES.values():
            self.assertEqual(len(self.resolve(data).images), 1)
        for data in (PNG[:-20], b"<svg/>"):
            with self.assertRaises(recipe.ImageError):
                self.resolve(data)
