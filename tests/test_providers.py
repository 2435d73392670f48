"""Other hosts of DeepSeek's models."""

import json
import unittest

from deepseek_cursor_proxy.backends.completions.enquiries import listed_models
from deepseek_cursor_proxy.backends.completions.refusals import refusal
from deepseek_cursor_proxy.errors import ProxyError, SettingsError
from deepseek_cursor_proxy.models.names import offered
from deepseek_cursor_proxy.models.providers import PROVIDERS, by_address
from deepseek_cursor_proxy.settings.routes import offer_of, routes_of
from deepseek_cursor_proxy.settings.schema import Settings

from .support import stages
from .support.client import OUTSIDE, assistant, result, system, user
from .support.deepseek import Say, call, refuse
from .support.harness import ProxyTest
from .support.loopback import free_port
from .support.pictures import image

PAIR = {"thinking": {"type": "enabled"}, "reasoning_effort": "low"}
DISABLED = {"thinking": {"type": "disabled"}}
EFFORT, NO_EFFORT = {"reasoning_effort": "low"}, {"reasoning_effort": "none"}
ON, OFF = ({"chat_template_kwargs": {"thinking": on, "enable_thinking": on}} for on in (True, False))
GLM = {"thinking": {"type": "enabled", "clear_thinking": False}, **EFFORT}
# For each provider: an address, and the fields for the effort `low` and for no thinking.
EXPECTED = {
    "deepseek": ("https://api.deepseek.com/beta", PAIR, DISABLED),
    "openrouter": ("https://openrouter.ai/api/v1", {"reasoning": {"effort": "low"}}, {"reasoning": {"enabled": False}}),
    "opencode": ("https://opencode.ai/zen/go/v1", EFFORT, DISABLED),
    "siliconflow": ("https://api.siliconflow.cn/v1", {"enable_thinking": True}, {"enable_thinking": False}),
    "volcengine": ("https://ark.cn-beijing.volces.com/api/v3", PAIR, DISABLED),
    "dashscope": (
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        {"enable_thinking": True, **EFFORT},
        {"enable_thinking": False},
    ),
    "fireworks": ("https://api.fireworks.ai:443/inference/v1", EFFORT, DISABLED),
    "together": (
        "https://api.together.ai/v1",
        {"reasoning": {"enabled": True}, **EFFORT},
        {"reasoning": {"enabled": False}},
    ),
    "nvidia": ("https://integrate.api.nvidia.com/v1", {"reasoning_effort": "high", **ON}, NO_EFFORT | OFF),
    "kimi": ("https://api.moonshot.cn/v1", EFFORT, EFFORT),
    "glm": ("https://open.bigmodel.cn/api/coding/paas/v4", GLM, GLM),
    "mimo": ("https://token-plan-sgp.xiaomimimo.com/v1", {"thinking": {"type": "enabled"}}, DISABLED),
    "minimax": ("https://api.minimaxi.com/v1", {"thinking": {"type": "adaptive"}, "reasoning_split": True}, DISABLED),
    "ollama": ("http://127.0.0.1:11434/v1", EFFORT, NO_EFFORT),
    "vllm": (None, EFFORT | ON, NO_EFFORT | OFF),
    "sglang": (None, PAIR, DISABLED),
    "llamacpp": (None, EFFORT | ON, NO_EFFORT | OFF),
}


def provider_for(settings):
    return routes_of(settings)[""].provider


def model_names(settings):
    return offered(offer_of(settings))


def at(provider, **settings):
    return Settings(provider=provider, base_url="http://127.0.0.1:1", **settings)


def built(provider, settings=None, **fields):
    """The body for this provider. Nothing is sent."""
    body = stages.built(fields, at(provider, **settings or {}))
    return {name: value for name, value in body.items() if name != "max_tokens"}


class Table(unittest.TestCase):
    def test_each_provider_gets_its_own_switch_and_no_other(self):
        self.assertEqual(list(EXPECTED), [provider.name for provider in PROVIDERS])
        for name, (_, on, off) in EXPECTED.items():
            for suffix, expected in (("low", on), ("nothink", off)):
                body = built(name, model=f":{suffix}")
                self.assertEqual(body, {"model": body["model"], "stream": False, "messages": [user()], **expected})

    def test_a_provider_is_known_by_its_address(self):
        for name, (address, _, _) in EXPECTED.items():
            if address:
                self.assertEqual(provider_for(Settings(base_url=address)).name, name)

    def test_each_of_its_other_addresses_is_known_and_a_plan_is_told_from_the_paid_api(self):
        for provider in PROVIDERS:
            for whose, address in provider.addresses.items():
                route = routes_of(Settings(base_url=address))[""]
                is_plan = "plan" in whose or whose == "OpenCode Go"
                self.assertEqual((route.provider.name, route.is_subscription), (provider.name, is_plan), address)

    def test_an_unknown_or_a_look_alike_address_gets_deepseeks_form(self):
        for address in ("http://127.0.0.1:8000/v1", "https://notopenrouter.ai", "https://openrouter.ai.example.com"):
            self.assertEqual(provider_for(Settings(base_url=address)).name, "deepseek")

    def test_a_host_is_known_by_whole_names_at_its_end(self):
        for host, name in {
            "z.ai": "glm",
            "cn-hongkong.dashscope.aliyuncs.com": "dashscope",
            "dashscope-us.aliyuncs.com": "dashscope",
            "[::1]:11434": "ollama",
            "xyz.ai": None,
            "api.deepseek.com.example": None,
            "api.deepseek.com:8443": None,
            "pai-eas.aliyuncs.com": None,
        }.items():
            provider = by_address(f"https://{host}/v1")
            self.assertEqual(provider and provider.name, name, host)

    def test_the_setting_wins_over_the_address_however_it_is_spelt(self):
        self.assertEqual(
            provider_for(Settings(provider="Llama.cpp", base_url="http://127.0.0.1:11434")).name, "llamacpp"
        )

    def test_an_unknown_name_in_the_setting_lists_the_known_ones(self):
        with self.assertRaisesRegex(SettingsError, "openrouter.*llamacpp, not 'olama'"):
            provider_for(Settings(provider="olama"))

    def test_another_providers_key_is_never_sent_to_deepseeks_address(self):
        with self.assertRaisesRegex(SettingsError, "Set it to OpenRouter's address"):
            provider_for(Settings(provider="openrouter"))

    def test_an_effort_is_one_that_the_provider_has_for_that_model(self):
        self.assertEqual(built("openrouter", model="deepseek/deepseek-v4-pro:max")["reasoning"], {"effort": "xhigh"})
        self.assertEqual(built("openrouter", model="deepseek/deepseek-v4.1-flash:max")["reasoning"], {"effort": "max"})
        self.assertEqual(built("siliconflow", model="deepseek-ai/DeepSeek-V4-Flash:low")["reasoning_effort"], "high")

    def test_a_clients_switch_is_read_and_not_passed_on(self):
        body = built("fireworks", enable_thinking=False)
        self.assertEqual((body["thinking"], "enable_thinking" in body), ({"type": "disabled"}, False))

    def test_a_providers_names_pass_as_they_are(self):
        for name in ("deepseek-v4-pro:cloud", "DeepSeek-V4-Flash", "ep-20260101-abc", "gpt-oss:20b", "deepseek-chat"):
            self.assertEqual([built("ollama", model=name + suffix)["model"] for suffix in ("", ":max")], [name] * 2)

    def test_a_gateway_gets_any_name_but_cursors_own(self):
        names = ["glm-5.3", "moonshotai/kimi-k3", "ep-2026", "DeepSeek-V4"]
        self.assertEqual([built("volcengine", {"model": "mine"}, model=name)["model"] for name in names], names)
        with self.assertRaisesRegex(ProxyError, "no model named gpt-4o"):
            built("openrouter", model="gpt-4o")

    def test_a_misspelt_suffix_in_the_model_setting_is_refused_at_start(self):
        with self.assertRaisesRegex(SettingsError, "`model` ends in an unknown suffix"):
            built("deepseek", {"model": "deepseek-flash:hihg"})

    def test_a_clients_switch_in_the_chat_template_is_obeyed(self):
        self.assertEqual(built("vllm", chat_template_kwargs={"enable_thinking": False})["reasoning_effort"], "none")

    def test_a_list_of_models_may_be_a_bare_array(self):
        for body in (b'[{"id": "a"}]', b'{"data": [{"id": "a"}]}'):
            self.assertEqual(list(listed_models(body)), ["a"])
        self.assertEqual(list(listed_models(b"<html>")), [])

    def test_the_names_to_enter_are_the_providers_own(self):
        self.assertEqual(model_names(at("nvidia")), ["deepseek-ai/deepseek-v4.1-flash"])

    def test_every_spelling_of_flash_sees_images(self):
        for name in (
            *("deepseek/deepseek-v4.1-flash", "~deepseek/deepseek-flash-latest", "deepseek-ai/DeepSeek-V4.1-Flash"),
            *("accounts/fireworks/models/deepseek-v4p1-flash", "deepseek-v4-flash:0731:cloud"),
        ):
            self.assertEqual(built("together", model=name, messages=[user([image()])])["messages"], [user([image()])])

    def test_ollama_gets_every_past_call_as_a_json_object(self):
        calls = [call(arguments=text) for text in ('{"a": 1}', "", '{"a": "cu')]
        sent = built("ollama", messages=[assistant("", *calls)])["messages"][0]["tool_calls"]
        self.assertEqual(
            [json.loads(item["function"]["arguments"]) for item in sent], [{"a": 1}, {}, {"input": '{"a": "cu'}]
        )

    def test_extra_body_wins_and_is_merged_into_objects(self):
        extra = {"reasoning_effort": "medium", "chat_template_kwargs": {"x": 1}, "messages": []}
        body = built("vllm", {"extra_body": extra})
        self.assertEqual((body["reasoning_effort"], body["messages"]), ("medium", [user()]))
        self.assertEqual(body["chat_template_kwargs"], ON["chat_template_kwargs"] | {"x": 1})


class Errors(unittest.TestCase):
    def error(self, status, body):
        return refusal(status, json.dumps(body).encode(), routes_of(at("openrouter"))[""])

    def test_the_real_cause_is_taken_from_where_the_provider_hides_it(self):
        for details in ({"metadata": {"raw": "No such tool."}}, {"param": "No such tool."}):
            self.assertEqual(
                self.error(400, {"error": {"message": "Failed", **details}}).message, "Failed: No such tool."
            )

    def test_advice_names_the_provider_and_not_deepseek(self):
        for status in (401, 402, 429):
            self.assertRegex(
                self.error(status, {"detail": "No."}).message, r"(?i)^No\. -- (?!.*deepseek[^-]).*OpenRouter"
            )

    def test_an_empty_account_is_not_retried_even_under_a_429(self):
        error = self.error(429, {"error": {"code": "1113", "message": "Insufficient balance"}})
        self.assertEqual(
            (error.transient, error.message), (False, "Insufficient balance -- Top up the OpenRouter account.")
        )

    def test_a_redirect_points_at_base_url(self):
        self.assertIn("Check base_url", self.error(301, {}).message)


class ThroughTheProxy(ProxyTest):
    def setUp(self):
        super().setUp()
        self.deepseek.rules = lambda raw: None

    def test_reasoning_goes_back_in_the_field_that_the_provider_reads(self):
        self.start(provider="ollama")
        item = call()
        turn = self.say(Say("R1", calls=[item]), user()).turn
        self.assertEqual(self.sent(user(), turn, result(item))["messages"][1], assistant("", item, reasoning="R1"))

    def test_a_provider_with_sessions_gets_one_id_for_each_chat(self):
        for provider, header in (("opencode", "x-opencode-session"), ("openrouter", "x-session-id")):
            self.start(provider=provider)
            self.chat(system(), user("<user_info>Monday"), user("A"))
            self.chat(system("Plan."), user("<user_info>Tuesday"), user("A"), assistant("Done."), user("More"))
            self.chat(system(), user("<user_info>Monday"), user("B"))
            first, later, other = (headers[header] for headers in self.deepseek.headers[-3:])
            self.assertEqual((first == later, first == other), (True, False))

    def test_extra_headers_are_sent_and_never_shown(self):
        self.start(extra_headers={"X-Org": "secret-org", "authorization": "Basic c2VjcmV0"}, verbose=True)
        self.deepseek.will(refuse(400, "Bad secret-org, c2VjcmV0", code="secret-org"))
        answer = self.chat()
        headers = self.deepseek.headers[-1]
        self.assertEqual((headers["X-Org"], headers.get_all("Authorization")), ("secret-org", ["Basic c2VjcmV0"]))
        self.assertLogged("reply: ")
        self.assertNotRegex(self.log + answer.body.decode(), "secret-org|c2VjcmV0")

    def test_a_key_in_extra_headers_is_not_spent_for_a_stranger(self):
        self.start(extra_headers={"Authorization": "Bearer real-key"})
        self.assertEqual(self.chat(key="junk", headers=OUTSIDE).status, 403)
        self.assertEqual(self.chat(key=self.proxy.service.gate.token(), headers=OUTSIDE).status, 200)

    def test_a_plain_word_in_extra_headers_is_no_secret(self):
        self.start(extra_headers={"X-Title": "deepseek"}).chat()
        self.assertLogged("deepseek-v4-pro 200")

    def test_the_models_of_a_server_of_ones_own_are_those_that_it_lists(self):
        listed = self.start(provider="vllm", api_key="any").get("/v1/models").json["data"]
        self.assertEqual(
            [(item["id"], item["owned_by"]) for item in listed],
            [("deepseek-flash", "vllm"), ("deepseek-v4-pro", "vllm")],
        )

    def test_the_model_setting_is_listed_while_that_server_is_down(self):
        client = self.start(provider="vllm", model="mine", base_url=f"http://127.0.0.1:{free_port()}")
        self.assertEqual([item["id"] for item in client.get("/v1/models").json["data"]], ["mine"])
