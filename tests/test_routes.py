"""Several providers behind one Base URL: names, API keys, whose reasoning it is, and the settings that add one."""

import itertools
import unittest

from deepseek_cursor_proxy.errors import SettingsError
from deepseek_cursor_proxy.models.providers import PROVIDERS
from deepseek_cursor_proxy.settings import sources
from deepseek_cursor_proxy.settings.routes import routes_of
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings

from .support import loopback
from .support.accounts import AccountsTest, usage
from .support.client import KEY, OUTSIDE, Client, assistant, result, system, user
from .support.deepseek import FakeDeepSeek, Say, Silence, call, refuse
from .support.harness import ProxyTest
from .support.loopback import eventually
from .support.stages import adding, built, planned

HELD, WORKS_KEY = "sk-held-for-the-main-provider", "work-key-0123456789"


class Tables(unittest.TestCase):
    def test_a_prefix_alone_is_refused_where_no_model_is_known(self):
        with self.assertRaisesRegex(Exception, "needs a model's name after work/"):
            planned({"model": "work/"}, adding("work"))
        with self.assertRaisesRegex(SettingsError, "after work/"):
            planned({}, adding("work", model="work/"))

    def test_every_provider_takes_reasoning_back_in_its_own_field(self):
        chat = [user(), assistant("So.", reasoning_content="R", server_tool_calls=[{}]), user()]
        for provider in PROVIDERS:
            with self.subTest(provider.name):
                turn = built({"messages": chat}, Settings(provider=provider.name, base_url="http://x"))["messages"][1]
                field = "reasoning" if provider.name in ("openrouter", "ollama", "vllm") else "reasoning_content"
                own = {"server_tool_calls": [{}]} if provider.name == "deepseek" else {}
                self.assertEqual(turn, assistant("So.", **{field: "R"}, **own))

    def test_each_providers_usual_address_and_its_plans_are_known(self):
        plans = (
            ("dashscope", "https://token-plan.maas.qwencloudapi.com/compatible-mode/v1"),
            ("dashscope", "https://token-plan.maas.qianwenaiapi.com/compatible-mode/v1"),
            ("dashscope", "https://coding-intl.dashscope.aliyuncs.com/v1"),
            ("kimi", "https://api.kimi.com/coding/v1"),
            ("glm", "https://api.z.ai/api/coding/paas/v4"),
            ("ollama", "https://ollama.com/v1"),
            ("mimo", "https://token-plan-cn.xiaomimimo.com/v1"),
        )
        for name, url in (*((row.name, row.url) for row in PROVIDERS if row.url), *plans):
            route = planned({}, Settings(base_url=url)).route
            self.assertEqual((route.provider.name, route.is_subscription), (name, (name, url) in plans), url)
        self.assertEqual(planned({}, Settings(base_url=plans[3][1])).model, "k3")

    def test_the_session_header_differs_between_api_keys_and_between_chats(self):
        route = planned({}, Settings(base_url="https://opencode.ai/zen/v1")).route
        ids = {route.headers(key, words)["x-opencode-session"] for key in "ab" for words in "xy"}
        self.assertEqual(len(ids), 4)


class Adding(ProxyTest):
    def load(self, text, **variables):
        (self.home / "config.yaml").write_text(text, encoding="utf-8")
        settings = sources.load({"config": str(self.home / "config.yaml")}, variables)
        routes_of(settings)
        return settings

    def test_the_file_and_variables_add_providers_whose_secrets_stay_hidden(self):
        text = "OpenRouter.API-Key: sk-or-1\nmy-box.base_url: http://gpu-box:8000/v1/\nmy-box.provider: vllm\n"
        text += 'my-box.extra_headers: X-Key=header-secret-1\nmy-box.extra_body: {"a": 1}\nglm.api_key:\n'
        settings = self.load(text, PROXY_KIMI_API_KEY="sk-kimi-1", PROXY_OPENROUTER_API_KEY="sk-or-2")
        box = ProviderSettings("http://gpu-box:8000/v1", "vllm", None, {"X-Key": "header-secret-1"}, {"a": 1})
        expected = {
            "openrouter": ProviderSettings(api_key="sk-or-2"),
            "my-box": box,
            "kimi": ProviderSettings(api_key="sk-kimi-1"),
        }
        self.assertEqual(settings.added, expected)
        self.assertEqual(set(settings.secrets), {"sk-or-2", "sk-kimi-1", "header-secret-1"})
        self.assertNotRegex(repr(settings), "sk-|header-secret")

    def test_a_slip_stops_the_start_with_its_line_and_cause(self):
        for text, words in (
            ("openrouter.apikey: sk-secret", "Did you mean `openrouter.api_key`"),
            ("openrouter_api_key: sk-secret", "Did you mean `openrouter.api_key`"),
            ("openruter.api_key: sk-secret", "needs `openruter.base_url`. Did you mean `openrouter`"),
            ("work.api_key: sk-secret", r"needs `work.base_url`\.$"),
            (".api_key: sk-secret", "name must begin with a letter"),
            ("work.provider: vlm\nwork.base_url: http://x", "`work.provider` must be one of"),
            ("vllm.api_key: sk-secret", "vLLM has no usual address"),
            ("kimi.base_url: https://api.moonshot.cn/v1", "needs `kimi.api_key`"),
            ("kimi.base_url: https://api.deepseek.com\nkimi.api_key: sk-secret", "Kimi's API key would go there"),
            ("kimi.base_url: sk-secret", "must start with https"),
            ("kimi.api_key: sk-secret 2", "has a space"),
        ):
            with self.subTest(text), self.assertRaisesRegex(SettingsError, f"line 2: .*{words}") as caught:
                self.load(f"port: 1\n{text}")
            self.assertNotIn("secret", str(caught.exception))

    def test_a_server_of_ones_own_needs_no_key(self):
        self.assertEqual(list(self.load("ollama.base_url: http://localhost:11434/v1").added), ["ollama"])


class TwoProviders(AccountsTest):
    def setUp(self):
        super().setUp()
        self.work = FakeDeepSeek(rules=lambda raw: None)
        self.addCleanup(self.work.close)

    def start(self, limits=None, **settings):
        work = ProviderSettings(self.work.url, "vllm", WORKS_KEY, {"X-Team": "a"}, {"top_k": 1})
        defaults = {"added": {"work": work}, "provider": "deepseek", "access_token": (KEY,)}
        return super().start(limits, **defaults | settings)

    def test_a_chat_that_moves_keeps_its_exact_reasoning(self):
        first, second = call(), call(id="chatcmpl-tool-0123456789abcdef")
        history = [user(), self.say(Say("R1", calls=[first]), user()).turn, result(first), user("More.")]
        self.work.will(Say("R2", calls=[second]))
        history += [self.chat(*history, model="work/dsv41").turn, result(second), user("Back.")]
        self.assertEqual((self.work.messages[1]["reasoning"], self.work.requests[0]["model"]), ("R1", "dsv41"))
        self.assertEqual(self.restored(*history), ["R1", "R2"])
        self.assertEqual((self.work.requests[0]["top_k"], self.work.headers[0]["X-Team"]), (1, "a"))
        self.assertFalse("top_k" in self.deepseek.requests[-1] or "X-Team" in self.deepseek.headers[-1])

    def test_no_api_key_reaches_another_provider(self):
        """Each case gives what the main provider and the added one are sent, or None where the caller is refused."""
        for settings, key, is_local, expected in (
            ({}, KEY, True, (KEY, None)),
            ({}, KEY, False, (KEY, None)),
            ({}, "token", False, (None, WORKS_KEY)),
            ({}, "token", True, (None, WORKS_KEY)),
            ({"access_token": (KEY,)}, KEY, False, (KEY, WORKS_KEY)),
            ({"access_token": (KEY,)}, "sk-other", True, (None, None)),
            ({"api_key": HELD}, KEY, True, (None, None)),
            ({"api_key": HELD}, HELD, True, (HELD, WORKS_KEY)),
            ({"api_key": HELD}, KEY, False, (None, None)),
            ({"api_key": HELD}, "token", False, (HELD, WORKS_KEY)),
            ({"api_key": HELD, "access_token": ("word",)}, "word", False, (HELD, WORKS_KEY)),
        ):
            with self.subTest(settings=settings, key=key, is_local=is_local):
                self.start(**{"access_token": ()} | settings)
                key, got = self.proxy.service.gate.token() if key == "token" else key, []
                for model, fake in (("deepseek-flash", self.deepseek), ("work/dsv41", self.work)):
                    fake.headers.clear()
                    status = self.chat(model=model, key=key, headers=None if is_local else OUTSIDE).status
                    got += [headers["Authorization"][7:] for headers in fake.headers] or [None]
                    self.assertEqual(status, 200 if got[-1] else 403)
                self.assertEqual(tuple(got), expected)

    def test_an_added_providers_key_is_not_forwarded_unless_both_have_one_host(self):
        self.start(access_token=())
        self.assertRefused(self.chat(key=WORKS_KEY), 403, "another provider's key")
        self.assertEqual(self.deepseek.requests, [])
        self.start(base_url=self.work.url, access_token=())
        self.assertIsNone(self.chat(key=WORKS_KEY).error)

    def test_at_kimi_a_turn_with_qwens_ids_is_another_models(self):
        self.start(added={"kimi": ProviderSettings(self.work.url, None, WORKS_KEY)})
        item = call(id="call_" + "a1" * 12)
        self.assertIsNone(self.chat(user(), assistant("", item), result(item), user(), model="kimi-k3").error)

    def test_the_refusal_says_how_to_reach_an_added_provider_from_outside(self):
        self.start(access_token=())
        message = self.chat(model="work/dsv41", headers=OUTSIDE).error["message"]
        self.assertRegex(message, "config set api_key.*token.*config set access_token")

    def test_a_server_without_a_key_is_sent_none(self):
        self.work.bad_keys = set()
        self.start(added={"work": ProviderSettings(self.work.url)})
        self.assertEqual(self.chat(model="work/dsv41").status, 200)
        self.assertNotIn("Authorization", self.work.headers[0])

    def test_each_provider_has_its_own_advice_rows_and_prices_and_the_budget_covers_all(self):
        self.start(added={"kimi": ProviderSettings(self.work.url, None, WORKS_KEY)}, daily_budget_usd=3)
        self.work.will(refuse(401, f"Wrong key {WORKS_KEY}"), Say("", "Done.", usage=usage(0, 1_000_000, 0)))
        self.assertRegex(
            self.chat(model="kimi-k3").error["message"], r"key \[key\] -- Check the Kimi .* set kimi.api_key`"
        )
        self.chat(model="kimi-k3")
        self.assertFigures(self.report()["days"][0], model="kimi/kimi-k3", cost_usd=3)
        self.assertLogged("kimi/kimi-k3 200")
        self.assertRefused(self.chat(), 402, "daily budget")

    def test_a_subscription_and_a_look_alike_model_get_no_makers_prices(self):
        self.start(
            added={
                "kimi": ProviderSettings(f"{self.work.url}/coding", None, "sk-x"),
                "work": ProviderSettings(self.work.url, None, "sk-x"),
            }
        )
        for model in ("kimi/kimi-k3", "work/deepseek-v4-pro"):
            self.chat(model=model)
            self.assertIsNone(self.last()["cost_usd"], model)

    def test_what_one_provider_refuses_teaches_nothing_about_another(self):
        self.work.will(refuse(400, "This model supports at most 100 completion tokens."))
        self.chat(model="work/deepseek-v4-pro", max_tokens=999)
        self.assertEqual((self.work.requests[-1]["max_tokens"], self.sent(max_tokens=999)["max_tokens"]), (100, 999))

    def test_the_names_are_offered_once_the_server_has_listed_them(self):
        def names():
            return [(model["id"], model["owned_by"]) for model in self.client.get("/v1/models").json["data"]]

        eventually(lambda: ("work/deepseek-flash", "vllm") in names())
        self.assertEqual(self.state()["models"], [name for name, _ in names()])
        self.assertEqual(self.client.get("/v1/models/work/deepseek-flash").status, 200)

    def test_a_provider_that_never_answers_delays_nothing_else(self):
        dead = loopback.Server(silence := Silence())
        self.addCleanup(dead.close)
        self.start(added={"work": ProviderSettings(dead.url, "vllm")})
        self.assertEqual(self.client.get("/v1/models").status, 200)
        silence.began.wait(20)
        self.sent(user())
        self.assertFalse(silence.hung_up.is_set())  # The question to it has not even timed out yet.

    def test_an_azure_deployment_may_name_an_added_providers_model(self):
        self.client.post({"messages": [user()]}, "/openai/deployments/work/dsv41/chat/completions")
        self.assertEqual(self.work.requests[0]["model"], "dsv41")


class Owners(ProxyTest):
    def chat_under(self, key=..., **settings):
        """A tool turn and a plain answer, and the request that follows them."""
        self.start(**settings)
        item = call()
        history = [system(), user(f"Task {next(self.numbers)}.")]
        history += [self.say(Say("R1", calls=[item]), *history, key=key).turn, result(item)]
        return [*history, self.say(Say("R2", "Done."), *history, key=key).turn, user("More.")]

    numbers = itertools.count()

    def test_replacing_the_held_key_or_the_provider_ends_no_chat(self):
        history = self.chat_under(api_key="sk-first")
        self.start(api_key="sk-second")
        self.start(api_key="sk-third", provider="sglang")
        self.assertEqual(self.restored(system("Plan."), *history[1:]), ["R1", "R2"])

    def test_a_chat_in_use_outlasts_the_memory_of_its_old_key(self):
        history = self.chat_under(api_key="sk-first")
        self.start(api_key="sk-second")
        self.sent(*history)
        self.sql("DELETE FROM held_keys")
        self.assertEqual(self.restored(*history), ["R1", "R2"])

    def test_a_forwarded_keys_chat_goes_on_once_the_key_is_held_and_then_replaced(self):
        history = self.chat_under()
        self.start(api_key=KEY)
        self.start(api_key="sk-second")
        self.assertEqual(self.restored(*history), ["R1", "R2"])

    def test_a_held_keys_chat_goes_on_once_the_key_is_forwarded(self):
        self.start(api_key="sk-first")
        history = self.chat_under(api_key=KEY)
        self.start()
        self.assertEqual(self.restored(*history), ["R1", "R2"])

    def test_two_proxies_with_different_keys_keep_their_chats_in_one_store(self):
        histories = [self.chat_under(key) for key in ("sk-first", "sk-second")]
        self.start(api_key="sk-first")
        other, self.proxy = self.proxy, None
        self.addCleanup(other.close)
        for client, history in zip(
            (Client(other.server.port, "sk-first"), self.start(api_key="sk-second")), histories, strict=True
        ):
            self.assertEqual((client.chat(*history).status, self.deepseek.reasonings), (200, ["R1", "R2"]))

    def test_forwarded_keys_share_nothing_with_each_other_or_with_the_proxy(self):
        forwarded, held = self.chat_under(), self.chat_under(api_key="sk-held")
        self.assertMiss(*forwarded)
        self.start()
        self.assertMiss(*forwarded, key="sk-other")
        self.assertMiss(*held)

    def test_a_turn_that_was_let_go_stays_so_under_a_new_key(self):
        item = call()
        lost = [user(), assistant("", item), result(item)]
        self.start(api_key="sk-first")
        self.sent(*lost, user("[recover]"))
        self.start(api_key="sk-second")
        self.sent(*lost, user("More."))

    def test_a_key_that_was_last_held_before_all_replies_expired_is_not_tried(self):
        history = self.chat_under(api_key="sk-first")
        self.start(api_key="sk-second", reasoning_cache_max_age_seconds=3600)
        self.sql("UPDATE held_keys SET held_at = 1")
        self.assertMiss(*history)


class OtherProtocols(ProxyTest):
    def test_their_advice_fits_the_provider(self):
        message = self.start(provider="opencode").post({}, "/v1/messages").error["message"]
        self.assertEqual(("OpenCode" in message, "deepseek.com" in message), (True, False))
