"""A model's name means that model, and a name that nobody serves is refused before anything is sent."""

import unittest

from deepseek_cursor_proxy.chat import Caller
from deepseek_cursor_proxy.errors import ProxyError, SettingsError
from deepseek_cursor_proxy.models.names import current_name
from deepseek_cursor_proxy.models.providers import by_name
from deepseek_cursor_proxy.models.routes import Route
from deepseek_cursor_proxy.settings.routes import offer_of
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings

from .support.client import CURSOR, KEY, OUTSIDE, user
from .support.harness import ProxyTest
from .support.loopback import eventually
from .support.stages import NOWHERE, adding, planned

AT_OPENROUTER = {"base_url": "https://openrouter.ai/api/v1"}
AT_KIMI = {"base_url": "https://api.moonshot.ai/v1"}


class Rules(unittest.TestCase):
    def test_a_name_goes_where_the_first_rule_that_fits_says(self):
        for settings, asked, expected in (
            (adding("work", model_aliases={"fast": "work/dsv41:low"}), "fast", ("work", "dsv41")),
            (
                adding("openrouter"),
                "openrouter/deepseek/deepseek-v4-pro:max",
                ("openrouter", "deepseek/deepseek-v4-pro"),
            ),
            (adding("work"), "Work/dsv41:plain", ("work", "dsv41")),
            (adding("kimi"), "kimi/", ("kimi", "kimi-k3")),
            (adding("mimo"), "mimo/MiMo-V2.6-Pro", ("mimo", "mimo-v2.6-pro")),
            (adding(), "deepseek/deepseek-v4-pro", ("", "deepseek-v4-pro")),
            (adding(**AT_KIMI), "kimi/kimi-k3", ("", "kimi-k3")),
            (adding(**AT_OPENROUTER), "openrouter/auto", ("", "openrouter/auto")),
            (adding("deepseek"), "deepseek-v4-pro", ("", "deepseek-v4-pro")),
            (adding("kimi"), "kimi-k3:low", ("kimi", "kimi-k3")),
            (adding("kimi"), "kimi-k9", ("kimi", "kimi-k9")),
            (adding("dashscope"), "qwen3.8-max", ("dashscope", "qwen3.8-max")),
            (adding("deepseek", **AT_OPENROUTER), "deepseek-flash", ("deepseek", "deepseek-flash")),
            (adding("dashscope", provider="ollama", base_url=NOWHERE), "qwen3:8b", ("", "qwen3:8b")),
            (adding(), "deepseek-v5", ("", "deepseek-v5")),
            (adding("kimi", **AT_OPENROUTER), "deepseek/deepseek-v4-pro", ("", "deepseek/deepseek-v4-pro")),
            (adding(base_url="https://opencode.ai/zen/v1"), "glm-5.3", ("", "glm-5.3")),
            (adding(base_url="https://gateway.example/v1"), "any/name", ("", "any/name")),
            (adding(**AT_OPENROUTER, model_aliases={"big": "gpt-5"}), "big", ("", "gpt-5")),
            (adding(allow_model_passthrough=True), "gpt-5", ("", "gpt-5")),
            (adding("work", model="work/dsv41"), "", ("work", "dsv41")),
        ):
            with self.subTest(asked, added=list(settings.added)):
                plan = planned({"model": asked}, settings)
                self.assertEqual((plan.route.name, plan.model), expected)

    def test_a_name_that_nobody_serves_is_refused(self):
        for settings, asked in (
            *((adding(), name) for name in ("glm/glm-5.4", "work/private-qwen", "gpt-5", "kimi-k3", "deepsek-flash")),
            (adding(), "work/deepseek-v4-pro"),
            (adding("kimi", "Kimi_"), "kimi-k3"),
            (adding("openrouter"), "kimi-k3"),
            (adding("kimi"), "moonshotai/kimi-k3"),
            (adding(**AT_KIMI), "deepseek-v4-pro"),
            (adding(model_aliases={"fast": "kimi/kimi-k3"}), "fast"),
            *(
                (adding(**AT_OPENROUTER), name)
                for name in ("gpt-5", "o3", "claude-x", "gemini-3", "composer-2", "auto")
            ),
        ):
            with self.subTest(asked), self.assertRaisesRegex(ProxyError, "has no model named"):
                planned({"model": asked}, settings)

    def test_a_slip_in_a_setting_that_names_a_model_is_refused_at_once(self):
        for name in ("model", "vision_model", "fallback_model", "subagent_model"):
            with self.subTest(name), self.assertRaisesRegex(SettingsError, f"`{name}` does not work.*kimi/kimi-k3"):
                offer_of(adding("kimi", **{name: "kimmi/kimi-k3"}))
        with self.assertRaisesRegex(SettingsError, "`kimi.fallback_model` does not work"):
            offer_of(Settings(added={"kimi": ProviderSettings(api_key="sk-x", fallback_model="deepsek-flash")}))
        with self.assertRaisesRegex(SettingsError, "would be answered by OpenRouter itself"):
            offer_of(adding("kimi", fallback_model="moonshotai/kimi-k3", **AT_OPENROUTER))
        with self.assertRaisesRegex(SettingsError, "Did you mean `work/`"):
            offer_of(adding("work", subagent_model="wrok/qwen", **AT_OPENROUTER))
        offer_of(adding("deepseek", subagent_model="deepseek-ai/DeepSeek-V4-Pro", base_url="https://gateway.example"))
        offer_of(adding(fallback_model="deepseek-flash", vision_model="none"))


class Refusal(ProxyTest):
    def test_it_lists_the_names_that_work_and_the_command_for_an_alias_and_nothing_is_sent(self):
        self.start(provider="deepseek", model_aliases={"quick": "deepseek-flash"})
        answer = self.chat(model="kimi-k3", headers=CURSOR)
        self.assertRefused(answer, 400, "These names work: deepseek-v4-pro, deepseek-flash, quick.")
        self.assertRefused(answer, 400, "config set model_aliases quick=deepseek-flash,kimi-k3=MODEL")
        self.assertEqual((self.deepseek.requests, "Shift+0" in answer.error["message"]), ([], False))

    def test_it_leaves_out_the_names_that_this_caller_cannot_use(self):
        deepseeks, kimis = "deepseek-v4-pro, deepseek-flash", ", ".join(f"kimi/{one}" for one in by_name("kimi").models)
        for settings, caller, expected in (
            (adding("kimi"), Caller("the token"), kimis),
            (adding("kimi"), Caller(KEY, KEY, may_spend=False), deepseeks),
            (adding("kimi", api_key=KEY), Caller("the token"), f"{deepseeks}, {kimis}"),
            (adding(), Caller("the token"), deepseeks),  # With none left, the next refusal says what is missing.
        ):
            with self.subTest(expected), self.assertRaises(ProxyError) as raised:
                planned({"model": "nope"}, settings, caller)
            self.assertIn(f"These names work: {expected}. ", raised.exception.message)

    def test_for_one_of_cursors_own_names_it_gives_the_shortcut(self):
        self.assertRefused(self.chat(model="composer-2.5", headers=CURSOR), 400, "Cmd/Ctrl+Shift+0")

    def test_a_name_never_becomes_shell_code_in_the_command(self):
        self.start(provider="deepseek")
        self.assertRefused(self.chat(model="x; rm -rf ~"), 400, "model_aliases NAME=MODEL")

    def test_the_prefix_of_a_removed_provider_is_refused_even_where_the_main_one_takes_any_name(self):
        self.start(added={"work": ProviderSettings(self.another_provider().url)})
        self.start(allow_model_passthrough=True)
        self.assertRefused(self.chat(model="work/private-qwen"), 400, "config unset work")
        self.assertEqual(self.deepseek.requests, [])


class OwnServer(ProxyTest):
    def setUp(self):
        super().setUp()
        self.cloud = self.another_provider()
        self.deepseek.rules = lambda raw: None

    def start(self, limits=None, **settings):
        added = {"deepseek": ProviderSettings(self.cloud.url, None, "sk-cloud")}
        return super().start(limits, **{"provider": "vllm", "added": added, "access_token": (KEY,)} | settings)

    def test_a_bare_name_stays_on_the_server_that_lists_it_or_may_have_it(self):
        for listed in (["deepseek-v4-pro"], ["DeepSeek-V4-Pro:latest"], []):
            self.deepseek.models = listed
            self.start()
            self.sent(user())
        self.assertEqual(self.cloud.requests, [])

    def test_a_bare_name_that_it_does_not_list_goes_to_its_maker(self):
        self.deepseek.models = ["private-qwen"]
        self.assertEqual((self.chat().status, len(self.cloud.requests), self.deepseek.requests), (200, 1, []))

    def test_the_list_is_read_again_before_a_name_leaves_the_server_and_silence_keeps_it_there(self):
        self.deepseek.models = ["private-qwen"]
        self.chat(model="private-qwen")
        self.client.get("/v1/models")
        self.deepseek.models = ["deepseek-v4-pro"]
        self.sent(user())
        self.deepseek.serve = lambda handler: handler.reply(503, {})
        self.assertEqual((self.chat(model="deepseek-flash").status, self.cloud.requests), (503, []))

    def test_one_of_cursors_names_is_served_only_if_the_server_lists_it(self):
        self.deepseek.models = ["gpt-4o"]
        self.assertEqual([self.chat(model=name).status for name in ("gpt-4o", "gpt-5")], [200, 400])

    def test_a_stranger_is_not_told_its_names(self):
        self.cloud.models = ["private-qwen"]
        added = {"work": ProviderSettings(self.cloud.url, "vllm", "sk-work")}
        self.start(provider="deepseek", added=added, access_token=(), model_aliases={"mine": "work/private-qwen"})
        eventually(lambda: b"work/private-qwen" in self.client.get("/v1/models").body)
        for answer in (self.client.get("/v1/models", headers=OUTSIDE), self.chat(model="nope", headers=OUTSIDE)):
            self.assertRegex(answer.body, b"deepseek-flash")
            self.assertNotRegex(answer.body, b"private-qwen|mine")


class Listing(ProxyTest):
    def row(self, name):
        return self.client.get(f"/v1/models/{name}").json

    def test_a_row_says_what_is_known_of_its_model(self):
        self.start(provider="deepseek")
        row = self.row("deepseek-v4-pro")
        self.assertEqual((row["api_types"], row["context_length"]), (["chat_completions"], 1_048_576))
        abilities = dict.fromkeys(
            (f"supports_{what}" for what in ("tool_use", "streaming", "reasoning", "vision")), True
        )
        limits = {"context_length": 1_048_576, "max_output_tokens": 393_216, "output_modalities": ["text"]}
        self.assertEqual(row["capabilities"], limits | abilities)

    def test_a_model_takes_images_only_if_it_sees_or_has_them_described(self):
        self.start(provider="deepseek", vision_model="none")
        sees = [self.row(name)["capabilities"]["supports_vision"] for name in ("deepseek-v4-pro", "deepseek-flash")]
        self.assertEqual(sees, [False, True])

    def test_an_own_servers_window_is_the_one_that_it_lists_and_nothing_else_is_claimed(self):
        listing = [{"id": "dsv41", "max_model_len": 65_536}, {"id": "deepseek-v4-pro"}]
        self.deepseek.serve = lambda handler: handler.reply(200, {"data": listing})
        self.start(provider="vllm")
        self.assertEqual(self.row("dsv41")["context_length"], 65_536)
        self.assertNotIn("supports_reasoning", self.row("dsv41")["capabilities"])
        self.assertNotIn("context_length", self.row("deepseek-v4-pro"))

    def test_an_alias_whose_provider_is_gone_does_not_hide_the_list(self):
        self.start(provider="deepseek", model_aliases={"old": "kimi/kimi-k3"})
        self.assertNotIn("context_length", self.row("old"))


class OldNames(unittest.TestCase):
    def test_they_mean_todays_flash_only_at_deepseek(self):
        for provider, expected in (("deepseek", "deepseek-flash"), ("ollama", "deepseek-v4-flash")):
            route = Route("", by_name(provider))
            self.assertEqual(current_name("deepseek-v4-flash", route), expected)
            self.assertEqual(current_name("deepseek-v4-pro", route), "deepseek-v4-pro")
