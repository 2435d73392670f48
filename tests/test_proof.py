"""What `doctor` concludes from a provider's counts. conformance/check_llama_server.py has a real server count."""

import json

from deepseek_cursor_proxy.cli.proof import prove
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings

from .support.client import KEY
from .support.deepseek import FakeDeepSeek, Say, call, cut, refuse
from .support.harness import ProxyTest

THOUGHT = "The three shelves hold 57, 7 and 17 boxes, so I ask for the code of 81."
AFTERTHOUGHT = "The tool has given me the code, and I am to reply with that alone."


def all_turns(messages):
    return messages


def this_round(messages):
    return messages[max(at for at, message in enumerate(messages) if message["role"] == "user") :]


def no_turn(messages):
    return []


def model(reads=all_turns, cached=512, thought=THOUGHT):
    """A prompt has 1,000 tokens, and one more for each word of the reasoning that this model reads."""

    def answer(handler, request):
        messages = request["messages"]
        words = sum(len(message.get("reasoning_content", "").split()) for message in reads(messages))
        usage = {"prompt_tokens": 1000 + words, "completion_tokens": 20}
        if cached is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if len(messages) == 2:
            return Say(thought, "", [call("get_code", '{"sum": 81}')], usage=usage)(handler, request)
        return Say(AFTERTHOUGHT, "4172", usage=usage)(handler, request)

    return answer


class Proof(ProxyTest):
    def prove(self, otherwise=None, name="deepseek-v4-pro", key=KEY, **settings):
        self.deepseek.otherwise = otherwise or model()
        settings = Settings(**{"base_url": self.deepseek.url, "reasoning_content_path": self.store} | settings)
        self.findings = list(prove(settings, key, name))
        return [f"{finding.result} {finding.name}" for finding in self.findings]

    def assertFound(self, name, words):
        self.assertIn(words, [finding.text for finding in self.findings if finding.name == name][-1])

    def other_provider(self):
        other = FakeDeepSeek()
        other.otherwise = model()
        self.addCleanup(other.close)
        return other

    def test_a_model_that_reads_all_of_its_reasoning_passes_with_the_providers_counts(self):
        self.assertEqual(self.prove(), ["ok Tool loop", "ok Reasoning", "ok Next round", "ok Cache"])
        self.assertFound("Reasoning", "1,017 prompt tokens with it, 1,000 without")
        self.assertFound("Next round", "1,032 prompt tokens with it, 1,000 without")
        self.assertFound("Cache", "512 of 1,017")

    def test_it_sends_five_small_streams_whose_pairs_differ_in_the_reasoning_alone(self):
        self.prove()
        requests = self.deepseek.requests
        self.assertEqual([request["stream"] for request in requests], [True] * 5)
        self.assertLess(max(len(json.dumps(request)) for request in requests), 6000)
        turns = [[turn for turn in request["messages"] if turn["role"] == "assistant"] for request in requests]
        reasonings = [[turn.pop("reasoning_content") for turn in some] for some in turns]
        self.assertEqual(reasonings, [[], [THOUGHT], [THOUGHT, AFTERTHOUGHT], [""], ["", ""]])
        self.assertEqual(requests[1:3], requests[3:5])

    def test_reasoning_that_is_ignored_within_the_round_fails(self):
        self.assertEqual(self.prove(model(no_turn)), ["ok Tool loop", "FAIL Reasoning", "ok Cache"])
        self.assertFound("Reasoning", "ignores it after a tool's result (1,000 prompt tokens with it, 1,000 without)")

    def test_a_few_tokens_for_the_marks_around_the_reasoning_are_not_taken_for_the_reasoning(self):
        def marks(messages):
            return [{"reasoning_content": "<think> </think>"} for one in messages if one.get("reasoning_content")]

        self.assertIn("FAIL Reasoning", self.prove(model(marks)))

    def test_reasoning_that_only_earlier_rounds_lose_warns(self):
        self.assertEqual(self.prove(model(this_round))[1:3], ["ok Reasoning", "warn Next round"])
        self.assertFound("Next round", "loses it after your next message")

    def test_a_model_that_hardly_thinks_proves_nothing(self):
        for thought in (None, "Add them.", " " * 40):
            with self.subTest(thought):
                self.assertEqual(self.prove(model(thought=thought)), ["ok Tool loop", "skip Reasoning", "ok Cache"])
                self.assertFound("Reasoning", "nothing was proved: the model showed little or no thinking")

    def test_a_provider_without_counts_proves_nothing(self):
        self.deepseek.will(model())
        self.assertEqual(self.prove(Say(usage=None, text="4172")), ["ok Tool loop", "skip Reasoning", "skip Cache"])
        self.assertFound("Reasoning", "nothing was proved: the provider does not count")

    def test_a_count_that_is_missing_only_without_the_reasoning_is_no_proof(self):
        self.deepseek.will(*[model()] * 3)
        self.assertIn("skip Reasoning", self.prove(Say(usage=None, text="4172")))

    def test_a_cache_that_is_not_hit_warns_and_one_that_is_not_reported_proves_nothing(self):
        self.assertEqual(self.prove(model(cached=0))[-1], "warn Cache")
        self.assertEqual(self.prove(model(cached=None))[-1], "skip Cache")

    def test_a_cache_that_takes_a_moment_to_fill_passes(self):
        self.deepseek.will(model(cached=0), model(cached=0))
        self.assertEqual(self.prove()[-1], "ok Cache")

    def test_a_provider_that_refuses_the_chat_only_without_the_reasoning_passes(self):
        self.deepseek.will(*[model()] * 3)
        self.assertEqual(self.prove(refuse(400))[1:3], ["ok Reasoning", "ok Next round"])
        self.assertFound("Reasoning", "refuses the chat without")

    def test_any_other_failure_without_the_reasoning_proves_nothing(self):
        self.deepseek.will(*[model()] * 3)
        self.assertEqual(self.prove(refuse(402, "Insufficient Balance"))[1], "skip Reasoning")
        self.assertFound("Reasoning", "Insufficient Balance")

    def test_a_model_that_calls_no_tool_fails(self):
        self.assertEqual(self.prove(Say(THOUGHT, "It is 81.")), ["FAIL Tool loop"])
        self.assertFound("Tool loop", "did not call the tool")

    def test_a_refusal_fails_with_the_providers_words(self):
        self.deepseek.will(model(), refuse(400, "The tool's result is odd."))
        self.assertEqual(self.prove(), ["FAIL Tool loop"])
        self.assertFound("Tool loop", "The tool's result is odd.")

    def test_a_stream_that_breaks_off_fails(self):
        self.deepseek.will(model(), Say("Hm.", "The code is 4172.", after=4, then=cut))
        self.assertEqual(self.prove(), ["FAIL Tool loop"])

    def test_it_writes_nothing_of_the_users_whatever_their_settings(self):
        settings = {"trace_dir": self.home / "traces", "port": self.deepseek.port, "access_token": ("a-password",)}
        self.assertIn("ok Next round", self.prove(key="", api_key=KEY, **settings))
        self.assertEqual(list(self.home.iterdir()), [])

    def test_an_added_provider_gets_its_own_key_and_the_main_one_gets_nothing(self):
        other = self.other_provider()
        added = {"work": ProviderSettings(base_url=other.url, api_key="sk-the-key-for-work")}
        self.assertIn("ok Next round", self.prove(name="work/deepseek-v4-pro", added=added))
        self.assertEqual({headers["Authorization"] for headers in other.headers}, {"Bearer sk-the-key-for-work"})
        self.assertEqual(self.deepseek.requests, [])

    def test_a_held_key_does_not_follow_the_address_to_another_host(self):
        other = self.other_provider()
        self.start(api_key=KEY)
        self.stop()
        self.assertEqual(self.prove(key="", api_key=KEY, base_url=other.url), ["FAIL Tool loop"])
        self.assertFound("Tool loop", f"is for 127.0.0.1:{self.deepseek.port}")
        self.assertEqual(other.accepted, 0)

    def test_the_proxys_own_token_is_not_sent_to_the_provider(self):
        self.start(api_key=KEY)
        token = self.proxy.service.gate.token()
        self.stop()
        self.prove(key=token)
        self.assertNotIn(token, str([dict(headers) for headers in self.deepseek.headers]))

    def test_no_fallback_answers_in_the_models_place(self):
        other, empty = self.other_provider(), refuse(402, "Insufficient Balance")
        added = {"work": ProviderSettings(base_url=other.url, api_key="sk-work", fallback_model="deepseek-flash")}
        settings = {"added": added, "api_key": KEY, "fallback_model": "work/deepseek-flash"}
        self.assertEqual(self.prove(empty, **settings), ["FAIL Tool loop"])
        self.assertEqual(other.requests, [])
        other.otherwise = empty
        self.assertEqual(self.prove(name="work/deepseek-v4-pro", **settings), ["FAIL Tool loop"])
