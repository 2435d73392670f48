"""The table of families. Every row runs the same task, and has its cells written out here."""

import itertools
import json
import unittest
from typing import NamedTuple

from deepseek_cursor_proxy.backends.completions.body import body_of
from deepseek_cursor_proxy.errors import BadRequest
from deepseek_cursor_proxy.models.families import FAMILIES, family_of
from deepseek_cursor_proxy.models.providers import PROVIDERS
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings
from deepseek_cursor_proxy.usage.costs import Prices

from .support import makers
from .support.client import CURSOR, KEY, assistant, result, system, tool, user
from .support.deepseek import FakeDeepSeek, Say, Silence, call, event, raw_stream
from .support.harness import ProxyTest
from .support.leaks import BLOCK
from .support.makers import Thinks, call_by, details_by
from .support.pictures import image
from .support.stages import built, planned


class Row(NamedTuple):
    model: str
    on: dict  # The fields for `:max`.
    off: dict  # For `:nothink`.
    forced: tuple  # For one named tool of two: the choice that is sent, the number of tools, and whether it thinks.
    sees: bool


def switch(kind, **more):
    return {"thinking": {"type": kind, **more}}


def effort(word):
    return {"reasoning_effort": word}


def openrouter(word):
    return {"reasoning": {"effort": word}}


def template(**fields):
    return {"chat_template_kwargs": fields}


CLAUDE, GEMINI, GPT = (
    f"openrouter/{name}" for name in ("anthropic/claude-opus-5.5", "google/gemini-3.8-flash", "openai/gpt-6.2-sol")
)
CACHED, KEEPS = {"cache_control": {"type": "ephemeral"}}, {"preserve_thinking": True, "clear_thinking": False}
OFF, SPLIT, NOT_ENABLED = switch("disabled"), {"reasoning_split": True}, {"reasoning": {"enabled": False}}
GLM, QWEN = switch("enabled", clear_thinking=False), {"enable_thinking": True, "preserve_thinking": True}
WITHOUT_THINKING, ASKED, OBEYS = ("named", 2, False), ("auto", 1, True), ("named", 2, True)
ROWS = (
    Row("deepseek/deepseek-v4-pro", switch("enabled") | effort("max"), OFF, WITHOUT_THINKING, False),
    Row("kimi/kimi-k3", effort("max"), effort("low"), ("required", 1, True), True),
    Row("kimi/kimi-k2.6", switch("enabled", keep="all"), OFF, WITHOUT_THINKING, True),
    Row("kimi/kimi-k2.7-code", switch("enabled"), switch("enabled"), ASKED, True),
    Row("glm/glm-5.3", GLM | effort("max"), GLM | effort("low"), ASKED, False),
    Row("glm/glm-5.2", GLM | effort("max"), OFF, ASKED, False),
    Row("glm/glm-4.7", GLM, OFF, ASKED, False),
    Row("mimo/mimo-v2.6-pro", switch("enabled"), OFF, ASKED, True),
    Row("minimax/MiniMax-M3", switch("adaptive") | SPLIT, OFF, ASKED, True),
    Row("minimax/MiniMax-M4", SPLIT | effort("max"), SPLIT | effort("low"), ASKED, True),
    Row("minimax/MiniMax-M2.7", SPLIT, SPLIT, ASKED, False),
    Row("dashscope/qwen4-max", QWEN | effort("xhigh"), {"enable_thinking": False}, WITHOUT_THINKING, True),
    Row("dashscope/qwen3.8-max", QWEN | effort("xhigh"), {"enable_thinking": False}, WITHOUT_THINKING, True),
    Row("dashscope/qwen3.7-max", QWEN, {"enable_thinking": False}, WITHOUT_THINKING, False),
    Row(CLAUDE, openrouter("max") | CACHED, openrouter("low") | CACHED, ASKED, True),
    Row("openrouter/anthropic/claude-opus-5", openrouter("max") | CACHED, NOT_ENABLED | CACHED, OBEYS, True),
    Row(GEMINI, openrouter("high"), openrouter("low"), OBEYS, True),
    Row(GPT, openrouter("max"), openrouter("low"), OBEYS, True),
    Row("openrouter/openai/gpt-6-luna", openrouter("max"), NOT_ENABLED, OBEYS, True),
    Row("openrouter/openai/gpt-5.5", openrouter("xhigh"), NOT_ENABLED, OBEYS, True),
    Row("sglang/house-model", switch("enabled") | effort("max") | template(**KEEPS), OFF, WITHOUT_THINKING, False),
)
SIGNED = ("Claude", "Gemini", "GPT")


def everyone(url):
    return {row.name: ProviderSettings(f"{url}/{row.name}", None, f"sk-{row.name}") for row in PROVIDERS}


SETTINGS = Settings(added=everyone("http://127.0.0.1:1"))


def family_name(model):
    return family_of(model.partition("/")[2]).name


def body_for(model, **fields):
    return built({"model": model, **fields}, SETTINGS)


def switches(model):
    return {name: value for name, value in body_for(model).items() if name not in ("model", "messages", "stream")}


class Cells(unittest.TestCase):
    def test_there_is_one_example_for_each_row(self):
        patterns = [family_of(row.model.partition("/")[2]).pattern for row in ROWS]
        self.assertEqual(patterns, [family.pattern for family in FAMILIES])

    def test_each_row_switches_thinking_and_forces_a_tool_as_it_can(self):
        choice = {"type": "function", "function": {"name": "edit"}}
        for row in ROWS:
            with self.subTest(row.model):
                self.assertEqual((switches(f"{row.model}:max"), switches(f"{row.model}:nothink")), (row.on, row.off))
                plan = planned({"model": row.model, "tools": [tool(), tool("edit")], "tool_choice": choice}, SETTINGS)
                sent = "named" if plan.tools.choice == choice else plan.tools.choice
                self.assertEqual((sent, len(plan.tools.definitions), plan.thinking.enabled), row.forced)
                self.assertEqual(plan.tools.offered, {"edit"})

    def test_other_spellings_find_their_row(self):
        for name, example in (
            ("k3-256k", "kimi-k3"),
            ("kimi-for-coding", "kimi-k3"),
            ("moonshotai/Kimi-K3.1-Pro", "kimi-k3"),
            ("~moonshotai/kimi-pro-latest", "kimi-k3"),
            ("accounts/fireworks/models/kimi-k2p6", "kimi-k2.6"),
            ("kimi-for-coding-highspeed", "kimi-k2.7-code"),
            ("z-ai/glm-5.4", "glm-5.3"),
            ("~z-ai/glm-flash-latest", "glm-5.3"),
            ("glm-5.1", "glm-4.7"),
            ("MiniMax-M3.1-Flash", "MiniMax-M4"),
            ("deepseek-r1-distill-qwen-32b", "deepseek-flash"),
            ("anthropic/claude-fable-5.1", "anthropic/claude-opus-5.5"),
            ("~anthropic/claude-sonnet-latest", "anthropic/claude-opus-5.5"),
            ("anthropic/claude-haiku-5.5", "anthropic/claude-opus-5"),
            ("openai/gpt-6-astra", "openai/gpt-6.2-sol"),
            ("openai/gpt-6-sol", "openai/gpt-6-luna"),
            ("openai/o5", "openai/gpt-5.5"),
            *((name, "mine") for name in ("openai/gpt-oss-120b", "gpt-4o", "claude-sonnet-5.5", "ep-2026", "llama4")),
        ):
            self.assertEqual(family_of(name).pattern, family_of(example).pattern, name)

    def test_the_models_that_see_are_told_from_their_blind_relatives(self):
        seeing = (
            *("deepseek-flash", "glm-5.4", "glm-5.3-flash", "glm-4.6v", "~z-ai/glm-latest", "MiniMax-M4"),
            *("qwen3.5:27b", "qwen3.6-plus", "qwen3.7-max-2026-06-08", "qwen3.8-flash", "qwen4-max", "qwen3-vl-plus"),
        )
        blind = ("glm-5.2", "mimo-v2.5-pro", "deepseek-v4-flash", "qwen3.7-max", "qwen3.8-2.4t-a95b", "qwen-7b")
        for name in (*seeing, *blind):
            self.assertEqual(family_of(name).can_see(name), name in seeing, name)

    def test_each_version_has_its_own_sizes_and_one_that_is_not_listed_has_none(self):
        for name, sizes in {
            "deepseek-flash": (1_048_576, 393_216),
            "kimi-for-coding-highspeed": (262_144, 32_768),
            "kimi-for-coding": (1_048_576, 32_768),
            "k3-256k": (262_144, 262_144),
            "k3.1-pro": (1_048_576, 1_048_576),
            "glm-5.2": (1_000_000, 131_072),
            "glm-5.1": (202_752, 131_072),
            "mimo-v2.6-pro": (1_048_576, 131_072),
            "MiniMax-M2.7": (204_800, 131_072),
            "MiniMax-M3.1-Flash": (1_000_000, 524_288),
            "MiniMax-M4": (1_000_000, 262_144),
            "qwen3.7-plus": (1_000_000, 65_536),
            "qwen3.7-max": (1_000_000, 131_072),
            "qwen/qwen3.6-27b": (262_144, 0),
            "anthropic/claude-haiku-4.5": (200_000, 64_000),
            "anthropic/claude-opus-5.5": (1_000_000, 128_000),
            "google/gemini-3.8-flash": (1_048_576, 65_536),
            "openai/gpt-6.2-sol": (1_050_000, 128_000),
            "openai/gpt-5.4-mini": (400_000, 128_000),
            **dict.fromkeys(("deepseek/deepseek-v3.2", "glm-4.6v", "openai/gpt-4o", "local-model"), (0, 0)),
        }.items():
            self.assertEqual((family_of(name).window, family_of(name).max_output), sizes, name)

    def test_a_familys_rules_apply_at_any_provider(self):
        on, off = ({"thinking": value, "enable_thinking": value} for value in (True, False))
        for model, expected in (
            ("openrouter/moonshotai/kimi-k2.6", {"reasoning": {"enabled": True}}),
            ("openrouter/moonshotai/kimi-k3:nothink", openrouter("low")),
            ("openrouter/google/gemini-4-neon:max", openrouter("xhigh")),
            ("opencode/kimi-k2.6", switch("enabled", keep="all")),
            ("opencode/glm-5.3", effort("high")),
            ("opencode/mimo-v2.6-pro", {}),
            ("vllm/GLM-4.7", template(**on, clear_thinking=False)),
            ("vllm/Kimi-K2.6", template(**on, preserve_thinking=True)),
            ("llamacpp/Kimi-K3:low", effort("low") | template(**on, thinking_effort="low")),
            ("llamacpp/MiniMax-M3:nothink", effort("none") | template(**off, thinking_mode="disabled")),
            ("ollama/qwen3.8:27b:max", effort("max")),
            ("glm/glm-5.2:low", GLM | effort("high")),
            ("dashscope/qwen3.8-max:high", QWEN | effort("medium")),
            ("dashscope/deepseek-v4-pro", {"enable_thinking": True} | effort("high")),
            ("dashscope/glm-5.3", {"enable_thinking": True, "clear_thinking": False} | effort("high")),
        ):
            self.assertEqual(switches(model), expected, model)
        self.assertNotIn("temperature", body_for("openrouter/moonshotai/kimi-k3", temperature=0))

    def test_parameters_are_changed_only_for_the_family_that_needs_it(self):
        asked = {
            "temperature": 0,
            "top_p": 0,
            "presence_penalty": 1,
            "frequency_penalty": 1,
            "n": 1,
            "max_tokens": 500_000,
        }
        deepseeks = asked | {"top_p": 1e-6, "max_tokens": 393_216}
        changed = {"Kimi": {"max_tokens": 500_000}, "GLM": asked | {"temperature": 0.01, "top_p": 0.01}}
        for row in ROWS:
            expected = (changed | {"DeepSeek": deepseeks, "unknown": deepseeks}).get(family_name(row.model), asked)
            self.assertEqual(
                {name: one for name, one in body_for(row.model, **asked).items() if name in asked}, expected
            )

    def test_the_limit_on_stop_strings_is_each_familys_own(self):
        with self.assertRaisesRegex(BadRequest, "at most 16 "):
            body_for("deepseek-flash", stop=list("abcdefghijklmnopq"))
        self.assertEqual(len(body_for(GPT, stop=list("abcdefghijklmnopq"))["stop"]), 17)

    def test_a_model_without_none_is_offered_no_tools_instead(self):
        for model, is_sent in (("glm/glm-5.3", False), ("kimi/kimi-k3", True)):
            body = body_for(model, tools=[tool()], tool_choice="none")
            self.assertEqual(("tools" in body, "tool_choice" in body), (is_sent, is_sent))

    def test_schemas_and_strict_pass_unchanged_only_where_they_are_understood(self):
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object"}}}
        for model, expected in ((GPT, (wanted, True)), ("glm/glm-5.3", ({"type": "json_object"}, None))):
            body = body_for(model, response_format=wanted, tools=[tool(strict=True), tool("edit")])
            self.assertEqual((body["response_format"], body["tools"][0]["function"].get("strict")), expected)

    def test_kimi_and_gemini_get_the_schemas_and_the_names_that_they_take(self):
        schema = {"type": "object", "properties": {"a": {"type": "array"}, "b": {"enum": ["x"]}}}
        for model, changed, name in (
            ("kimi/kimi-k3", {"b": {"type": "string", "enum": ["x"]}}, "t21st_magic_[0-9a-f]{8}"),
            (GEMINI, {"a": {"type": "array", "items": {"type": "string"}}}, "t21st_magic_[0-9a-f]{8}"),
            (GPT, {}, "21st_magic"),
        ):
            odd, plain = (
                one["function"] for one in body_for(model, tools=[tool("21st_magic", schema), tool()])["tools"]
            )
            self.assertEqual((odd["parameters"]["properties"], plain["name"]), (schema["properties"] | changed, "read"))
            self.assertRegex(odd["name"], f"^{name}$")

    def test_a_template_that_takes_one_system_message_gets_all_their_words(self):
        chat = [system("A"), system("B"), user(), system("C"), user()]
        for model in ("vllm/Qwen3.6", "openrouter/minimax/minimax-m3"):
            self.assertEqual(body_for(model, messages=chat)["messages"], [system("A\n\nB"), user(), user("C"), user()])
            self.assertEqual(body_for(model, messages=[user()])["messages"], [user()])
        for model in ("dashscope/qwen3.8-max", "vllm/GLM-4.7"):
            self.assertEqual(body_for(model, messages=chat)["messages"], chat)

    def test_claude_is_cached_at_openrouter_alone_and_extra_body_can_keep_it_longer(self):
        marked = [{"type": "text", "text": "Hi.", **CACHED}]
        body = body_for(CLAUDE, messages=[system(marked), user(marked), user(marked)])
        self.assertEqual((body["cache_control"], json.dumps(body).count("cache_control")), (CACHED["cache_control"], 1))
        longer = {"type": "ephemeral", "ttl": "1h"}
        added = {"openrouter": SETTINGS.added["openrouter"]._replace(extra_body={"cache_control": longer})}
        self.assertEqual(built({"model": CLAUDE}, Settings(added=added))["cache_control"], longer)
        self.assertNotIn("cache_control", body_for(CLAUDE.replace("openrouter", "together")))
        plan = planned({"model": CLAUDE}, SETTINGS)
        self.assertNotIn("cache_control", body_of(plan._replace(request=plan.request._replace(kind="summary"))))

    def test_zai_is_asked_to_stream_calls_whenever_there_can_be_any(self):
        for model, fields, expected in (
            ("glm/glm-5.3", {"stream": True, "tools": [tool()]}, True),
            ("glm/glm-5.3", {"stream": True, "tools": [tool()], "tool_stream": False}, False),
            ("glm/glm-5.3", {"stream": True}, None),
            ("glm/glm-5.3", {"tools": [tool()]}, None),
            ("opencode/glm-5.3", {"stream": True, "tools": [tool()]}, None),
        ):
            self.assertIs(body_for(model, **fields).get("tool_stream"), expected)

    def test_an_empty_text_is_left_out_only_where_it_is_refused(self):
        item = call()
        chat = [user(), assistant(" ", item), result(item), assistant(""), user(), assistant("", prefix=True)]
        for row in ROWS:
            turns = [
                turn.get("content")
                for turn in body_for(row.model, messages=chat)["messages"]
                if turn["role"] == "assistant"
            ]
            self.assertEqual(
                turns, [None, ""] if family_name(row.model) in ("Kimi", *SIGNED) else [" ", "", ""], row.model
            )

    def test_deepseeks_own_role_and_an_odd_call_id_reach_no_model_that_refuses_them(self):
        item = call(id="functions.read:1")
        chat = [user(), assistant("", item), result(item), {"role": "latest_reminder", "content": "Now."}]
        _, turn, answered, reminder = body_for(CLAUDE, messages=chat)["messages"]
        self.assertRegex(answered["tool_call_id"], "^call_[0-9a-f]{24}$")
        self.assertEqual((turn["tool_calls"][0]["id"], reminder["role"]), (answered["tool_call_id"], "user"))
        self.assertEqual(body_for(ROWS[0].model, messages=chat)["messages"], chat)

    def test_every_model_that_a_maker_offers_has_a_price(self):
        for provider in PROVIDERS:
            route = planned({}, Settings(provider=provider.name, base_url="http://x")).route
            for model in (name for name in provider.models if family_of(name).maker == provider.name):
                self.assertTrue(Prices().has(route, model), model)


class Chats(ProxyTest):
    TOOLS = (
        tool(
            parameters={"properties": {"path": {"$ref": "#/definitions/p"}}, "definitions": {"p": {"type": "string"}}}
        ),
    )

    def make_deepseek(self):
        return FakeDeepSeek(rules=makers.rules)

    def start(self, limits=None, **settings):
        return super().start(
            limits, **{"added": everyone(self.deepseek.url), "vision_model": "none", "access_token": (KEY,)} | settings
        )

    def turn(self, model, history, reasoning, has_call=True, **fields):
        """The history after one more turn, as Cursor asks for it and keeps it."""
        family = family_name(model)
        reply = Thinks(reasoning, "" if has_call else "Done.", [call_by(family)] * has_call, family=family)
        answer = self.say(reply, *history, model=model, temperature=0, tools=list(self.TOOLS), headers=CURSOR, **fields)
        self.assertEqual(answer.reasoning, reasoning)
        return [*history, answer.turn, *map(result, answer.calls)]

    def sent_back(self):
        """For each turn that the provider got: its reasoning as text, and its details."""
        turns = (turn for turn in self.deepseek.messages if turn["role"] == "assistant")
        return [
            (turn.get("reasoning_content", turn.get("reasoning")), turn.get("reasoning_details", [])) for turn in turns
        ]

    def test_every_row_gets_its_exact_reasoning_through_a_mode_switch_a_restart_and_a_summary(self):
        for row, stream in zip(ROWS, itertools.cycle((True, True, False))):
            with self.subTest(row.model):
                family, thoughts = family_name(row.model), [f"R{number} of {row.model}" for number in range(5)]
                exact = [(None if family in SIGNED else one, details_by(family, one)[1]) for one in thoughts]
                history = self.turn(row.model, [system(), user(row.model)], thoughts[0], stream=stream)
                history = self.turn(row.model, history, thoughts[1], has_call=False)
                history = self.turn(row.model, [system("Plan."), *history[1:], user("More.")], thoughts[2])
                self.assertEqual(self.sent_back(), exact[:2])
                self.start()
                history = self.turn(row.model, history, thoughts[3])
                self.assertEqual(self.sent_back(), exact[:3])
                self.turn(row.model, [system(), user("[Previous conversation summary]"), *history[-4:]], thoughts[4])
                self.assertEqual(self.sent_back(), exact[2:4])
                self.assertNotIn("<think>", json.dumps(self.deepseek.messages))

    def test_one_chat_passes_through_every_row_and_details_return_only_to_their_maker(self):
        history, families = [], []
        for row in (*ROWS, *ROWS):
            family = family_name(row.model)
            history = self.turn(row.model, [*history, user("Go on.")], f"R{len(families)}")
            expected = [
                (
                    None if family in SIGNED else f"R{number}",
                    details_by(family, f"R{number}")[1] if maker == family else [],
                )
                for number, maker in enumerate(families)
            ]
            self.assertEqual(self.sent_back(), expected, row.model)
            families.append(family)

    def test_details_do_not_go_to_the_same_family_at_another_provider(self):
        history = self.turn(CLAUDE, [user()], "Mine")
        self.turn(CLAUDE.replace("openrouter", "together"), history, "Other")
        self.assertEqual(self.sent_back(), [(None, [])])

    def test_a_turn_of_another_family_that_the_store_lacks_never_causes_a_409(self):
        makers_with_ids = ("DeepSeek", "Kimi", *SIGNED)
        for model, maker in itertools.product(
            (ROWS[0].model, "kimi/kimi-k3", "mimo/mimo-v2.6-pro", GEMINI), makers_with_ids
        ):
            if maker != family_name(model):
                item = call_by(maker)
                self.turn(model, [user(), assistant("", item), result(item), user("More.")], "R1")
        item = call_by("Qwen")
        self.turn(ROWS[0].model, [user(), assistant("", item), result(item), user("More.")], "R1")

    def test_its_own_lost_turn_stops_only_a_model_that_would_refuse_it(self):
        for row in ROWS:
            family = family_name(row.model)
            item, insists = call_by(family), family in ("DeepSeek", "unknown", "Kimi", "MiMo")
            lost = [user(), assistant("", item), result(item)]
            statuses = [self.chat(*lost, *rest, model=row.model).status for rest in ([], [user("More.")])]
            self.assertEqual(
                statuses, [409, 409] if insists else [409, 200] if family == "Gemini" else [200, 200], row.model
            )

    def test_the_client_gets_kimis_ids_with_a_random_part_and_kimi_gets_its_own_back(self):
        history = self.turn("kimi/kimi-k3", self.turn("kimi/kimi-k3", [user()], "R1"), "R2")
        ids = [message["tool_call_id"] for message in history[2::2]]
        self.assertEqual(([id[:8] for id in ids], len(set(ids))), (["read_0__"] * 2, 2))
        for model, expected in (("kimi/kimi-k3", ["read_0"] * 2), (ROWS[0].model, ids)):
            self.turn(model, history, "R3")
            self.assertEqual([message["tool_call_id"] for message in self.deepseek.messages[2::2]], expected)
            self.assertEqual([turn["tool_calls"][0]["id"] for turn in self.deepseek.messages[1::2]], expected)
        self.assertRegex(self.deepseek.headers[0]["User-Agent"], "^deepseek-cursor-proxy/")

    def test_ids_that_are_random_or_another_familys_pass_unchanged(self):
        for model, item in (("kimi/kimi-k3", call()), ("glm/glm-5.3", call(id="read_0"))):
            self.assertEqual(self.say(Say(calls=[item]), user(), model=model).calls, [item])

    def test_a_text_that_stop_left_unsigned_is_not_sent(self):
        self.deepseek.will(Thinks("Half a thought", family="Claude", after=2, then=Silence()))
        self.client.begin(user(), until="thought", model=CLAUDE).stop()
        self.assertLogged(" 499 ")
        self.deepseek.will(
            raw_stream(*Thinks("Unsigned", "So.", family="Claude").events()[:2], *Say(None, "So.").events())
        )
        self.sent(user("Two."), self.chat(user("Two."), model=CLAUDE).turn, user(), model=CLAUDE)
        self.assertEqual(self.sent_back(), [(None, [])])

    def test_two_signed_blocks_of_one_turn_return_as_two(self):
        blocks = [details_by("Claude", text)[1][0] | {"index": index} for index, text in enumerate(("One", "Two"))]
        events = [event({"reasoning_details": [block]}) for block in blocks]
        self.deepseek.will(raw_stream(*events, *Say(None, "So.").events()))
        self.sent(user(), self.chat(user(), model=CLAUDE).turn, user(), model=CLAUDE)
        self.assertEqual(self.sent_back(), [(None, blocks)])

    def test_details_without_a_plain_copy_are_shown_all_the_same(self):
        events = [one.replace(b'"reasoning":', b'"other":') for one in Thinks("Shown", "So.", family="GPT").events()]
        self.deepseek.will(raw_stream(*events))
        self.assertEqual(self.chat(model=GPT).reasoning, "Shown")

    def test_deepseeks_repairs_and_cursors_defaults_stay_away_from_claude(self):
        for reply in (Say("Hm.", BLOCK), Say("Hm.", ""), Say("again " * 4000, "So.", piece=3000)):
            answer = self.say(reply, user(), model=f"{CLAUDE}:plain", headers=CURSOR, user="me", max_tokens=4096)
            self.assertEqual((answer.text, answer.calls), (reply.text, []))
        self.assertEqual(len(self.deepseek.requests), 3)
        self.assertEqual(self.deepseek.requests[-1].keys() & {"user", "max_tokens"}, set())
        self.assertEqual(self.say(Say("Hm.", BLOCK), user(), model="kimi/kimi-k3").calls, [])

    def test_images_go_to_the_rows_that_see_and_a_tools_image_follows_its_results(self):
        item = call_by("Claude")
        chat = [user([image()]), assistant("", item, reasoning_content="R"), result(item, [image()])]
        for row in ROWS:
            messages = self.sent(*chat, model=row.model)["messages"]
            roles = [message["role"] for message in messages if "data:image" in json.dumps(message)]
            self.assertEqual(roles, ["user", "user"] if row.sees else [], row.model)
        self.assertEqual(self.sent(*chat, model="deepseek-flash")["messages"][2]["content"], [image()])

    def test_minimaxs_error_under_a_200_is_an_error_with_advice(self):
        body = {"base_resp": {"status_code": 2056, "status_msg": "Token Plan usage limit reached"}}
        self.deepseek.will(lambda handler, _: handler.reply(200, body))
        self.assertRefused(self.chat(model="minimax/MiniMax-M3"), 429, "no retry helps")
        self.deepseek.will(
            lambda handler, _: handler.reply(200, Say("", "Fine.").whole() | {"base_resp": {"status_code": 0}})
        )
        self.assertEqual(self.chat(model="minimax/MiniMax-M3").text, "Fine.")

    def test_each_maker_works_as_the_main_provider(self):
        for provider, model in (
            ("kimi", "kimi-k2.6"),
            ("glm", "glm-4.7"),
            ("mimo", "mimo-v2.6-flash"),
            ("minimax", "MiniMax-M4"),
            ("dashscope", "qwen4-max"),
        ):
            self.start(provider=provider, added={})
            self.assertEqual(self.sent(model=model, temperature=0)["model"], model)
