"""Whatever a client sends, DeepSeek's validator accepts what goes up."""

import os
import random

from deepseek_cursor_proxy.clients.history import NO_RESULT

from ..support import messy
from ..support.client import chat_body, tool, user
from ..support.deepseek import Say, call
from .validator import ConformanceTest, prompt_of

CASES = int(os.environ.get("HISTORY_CASES", 2000))


def obey(handler, request):
    """An answer without a call is an error where `tool_choice` demands one."""
    calls = [call(offered["function"]["name"]) for offered in request.get("tools", ())[:1]]
    Say(text="Done.", calls=calls)(handler, request)


class Histories(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.deepseek.otherwise = obey
        aliases = {"gpt-5.4": "deepseek-v4-pro", "claude-x": "deepseek-v4-pro"}
        self.start(provider="deepseek", missing_reasoning_strategy="recover", model_aliases=aliases)

    def prompt(self, body, seed):
        answer = self.client.post(body)
        self.assertIsNone(answer.error, f"seed {seed}: {body}")
        return prompt_of(self.deepseek.requests.pop())

    def test_messy_histories_are_accepted_whole_and_keep_their_prefix(self):
        late_results = 0
        for seed in range(CASES):
            chat = messy.Conversation(random.Random(seed))
            # What follows is the opening of the reply, which a forced tool choice writes for the model.
            earlier = self.prompt(chat.body(), seed).rpartition("<｜Assistant｜>")[0]
            chat.add_turn()
            later = self.prompt(chat.body(), seed)
            self.assertEqual([mark for mark in chat.marks if mark not in later], [], f"seed {seed}")
            shared = os.path.commonprefix((earlier, later))  # noqa: RUF071
            if NO_RESULT in earlier[len(shared) - 1 :][: len(NO_RESULT) + 1]:
                late_results += 1  # The client's change: a call that had no result now has one.
            else:
                self.assertEqual(earlier[len(shared) :], "", f"seed {seed}: it became {later[len(shared) :]!r}")
        print(f"{CASES} histories, {late_results} with a late result ... ", end="", flush=True)
        self.assertLess(late_results, CASES / 20)

    def test_a_request_with_wrong_types_is_refused_here_or_accepted_there(self):
        accepted = 0
        for seed in range(CASES):
            rng = random.Random(seed)
            body = messy.with_wrong_types(messy.Conversation(rng).body(), rng)
            self.deepseek.requests.clear()
            answer = self.client.post(body)
            accepted += answer.error is None
            if answer.error:
                self.assertEqual((answer.status, len(self.deepseek.requests)), (400, 0), f"seed {seed}: {answer.error}")
        self.assertGreater(accepted, CASES / 2)

    def test_damaged_schemas_are_made_valid(self):
        for seed in range(CASES):
            rng = random.Random(seed)
            schema = messy.with_wrong_types(rng.choice([schema for schema in messy.SCHEMAS if schema]), rng)
            tools = [tool("damaged", schema, strict=rng.random() < 0.5)]
            self.assertIn("damaged", self.prompt(chat_body([user()], tools=tools), seed))
