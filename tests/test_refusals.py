"""What providers say when they refuse, and what the proxy makes of it.

Each message is whole, as the provider's page, its code or a public report has it. Only ids and figures may differ.
"""
# ruff: noqa: RUF001

import json
import unittest
from typing import NamedTuple

from deepseek_cursor_proxy.backends.completions.refusals import context_sizes, failure_in_reply, named_limit, refusal
from deepseek_cursor_proxy.models.providers import PROVIDERS, by_name

from .support.stages import ROUTE

ARKS_ID = "Request id: 0217726819022521e8917f6489049782b636a98f4bd750c7633f1"
ARKS_LIMIT = (
    "The parameter `max_tokens` specified in the request is not valid: integer above maximum value, expected a value"
    f" <= 32768, but got 65536 instead. {ARKS_ID}"
)


def route_to(name):
    provider = by_name(name)
    return ROUTE._replace(name=name, provider=provider, url=provider.url or "http://127.0.0.1:8000/v1")


class Said(NamedTuple):
    provider: str
    status: int
    message: str
    cause: str
    fields: dict = {}

    def error(self):
        body = {"error": {"message": self.message, **self.fields}}
        return refusal(self.status, json.dumps(body).encode(), route_to(self.provider))


def zai(code, message, cause, status=429):
    return Said("glm", status, message, cause, {"code": code})


def kimi(kind, status, message, cause):
    return Said("kimi", status, message, cause, {"type": kind})


REFUSALS = {
    "DeepSeek: a wrong key": Said("deepseek", 401, "Authentication Fails, Your api key: ****abcd is invalid", "key"),
    "DeepSeek: no money": Said("deepseek", 402, "Insufficient Balance", "money"),
    "DeepSeek: its filter": Said("deepseek", 400, "Content Exists Risk", "filter"),
    "DeepSeek: an unknown name": Said(
        "deepseek",
        400,
        "The supported API model names are deepseek-flash, deepseek-v4-pro, but you passed deepseek-v9.",
        "model",
    ),
    "DeepSeek: a limit that the balance has lowered": Said(
        "deepseek",
        429,
        "Your current concurrency is 40, which exceeds your concurrency limit of 39 based on your remaining balance."
        " Please top up your balance to restore your concurrency.",
        "rate",
    ),
    "DeepSeek: busy": Said(
        "deepseek",
        503,
        "Service is too busy. We advise users to temporarily switch to alternative LLM API service providers.",
        "down",
    ),
    "DeepSeek: an image": Said("deepseek", 400, "Image in assistant message is not supported", "request"),
    "DeepSeek: anything else": Said("deepseek", 400, "Invalid n value (currently only n = 1 is supported)", ""),
    "Z.ai: no money": zai("1113", "余额不足或无可用资源包，请充值后重试。", "money"),
    "Z.ai: an unknown name": zai("1211", "模型不存在，请检查模型代码。", "model", 400),
    "Z.ai: a full context": zai("1261", "Prompt exceeds max length", "context", 400),
    "Z.ai: its filter": zai(
        "1301",
        "System detected potentially unsafe or sensitive content in input or generation. Please avoid using prompts"
        " that may generate sensitive content. Thank you for your cooperation.",
        "filter",
        400,
    ),
    "Z.ai: too many at once": zai("1302", "Rate limit reached for requests", "rate"),
    "Z.ai: the day's calls": zai(
        "1304",
        "Daily call limit for this API reached. For more requests, please contact customer service to purchase",
        "quota",
    ),
    "Z.ai: overloaded": zai("1305", "该模型当前访问量过大，请您稍后再试", "down"),
    "Z.ai: five hours": zai("1308", "已达到 5 小时的使用上限。您的限额将在 2026-10-29 02:54:39 重置。", "quota"),
    "Z.ai: an expired plan": zai(
        "1309",
        "Your GLM Coding Plan package has expired and is temporarily unavailable. You can resume using it after"
        " renewing the subscription on the official website. https://z.ai/subscribe",
        "quota",
    ),
    "Z.ai: outside the plan": zai(
        "1311", "Your current subscription plan does not yet include access to glm-5.3-flash", "model"
    ),
    "Z.ai: fair use": zai(
        "1313",
        "Your account's current usage pattern does not comply with the Fair Usage Policy, and your request frequency"
        " has been limited. For details, please refer to the Subscription Service Agreement. To restore access, please"
        " submit a request.",
        "quota",
    ),
    "Z.ai: a firm's expired plan": zai("1314", "您的企业套餐已失效，请联系企业管理员。", "quota"),
    "Z.ai: another kind of key": zai(
        "1315", "该 API Key 仅限企业编程套餐场景使用，请到官网更换对应产品类型的 API Key", "key"
    ),
    "Z.ai: a spent plan, though it speaks of the balance": zai(
        "1316",
        "Usage limit reached for the past 5 hours. Insufficient balance for extra usage."
        " Resets at 2026-11-24 10:00:00.",
        "quota",
    ),
    "Z.ai behind a gateway: no money": Said(
        "siliconflow", 429, "余额不足或无可用资源包，请充值后重试。", "money", {"code": "1113"}
    ),
    "Kimi: no money": kimi(
        "exceeded_current_quota_error",
        429,
        "You exceeded your current token quota: <org-1cd6> 338950, please check your account balance",
        "money",
    ),
    "Kimi: the day's tokens": kimi(
        "rate_limit_reached_error",
        429,
        "Your account org-73b3 / proj-3086 <ak-fby7> request reached organization TPD rate limit, current: 1537190,"
        " limit: 1500000",
        "quota",
    ),
    "Kimi: overloaded": kimi(
        "engine_overloaded_error", 429, "The engine is currently overloaded, please try again later", "down"
    ),
    "Kimi: its filter": kimi(
        "content_filter", 400, "The request was rejected because it was considered high risk", "filter"
    ),
    "Kimi: a retired model": kimi(
        "resource_not_found_error", 404, "Not found the model kimi-k2.5 or Permission denied", "model"
    ),
    "Kimi: a wrong path": Said("kimi", 404, "method not found", "address"),
    "Kimi: a spent plan": Said(
        "kimi",
        403,
        "You've reached your usage limit for this billing cycle. Your quota will be refreshed in the next cycle.",
        "quota",
    ),
    "Kimi: too many at once": Said(
        "kimi", 429, "We're receiving too many requests at the moment. Please wait a moment and try again.", "rate"
    ),
    "Kimi: not a listed client": kimi(
        "access_terminated_error",
        403,
        "Kimi For Coding is currently only available for Coding Agents such as Kimi CLI, Claude Code, Roo Code, Kilo"
        " Code, etc.",
        "key",
    ),
    "Kimi: too many bytes": Said("kimi", 400, "total message size 5943865 exceeds limit 2097152", "request"),
    "Kimi: a tool's schema": Said(
        "kimi",
        400,
        "tools.function.parameters is not a valid moonshot flavored json schema, details: <At path"
        " 'properties.source': type is not defined>",
        "request",
    ),
    "MiMo: its filter": Said("mimo", 421, "The request was rejected because it was considered high risk", "filter"),
    "MiniMax: its filter, with the code in the words": Said("minimax", 422, "input new_sensitive (1026)", "filter"),
    "MiniMax: outside the plan, as a server error": Said(
        "minimax", 500, "your current token plan not support model, MiniMax-M2.7-highspeed (2061)", "model"
    ),
    "DashScope: no money": Said(
        "dashscope",
        400,
        "Access denied, please make sure your account is in good standing.",
        "money",
        {"code": "Arrearage"},
    ),
    "DashScope: its filter": Said(
        "dashscope", 400, "Input data may contain inappropriate content.", "filter", {"code": "data_inspection_failed"}
    ),
    "DashScope: a spent plan": Said(
        "dashscope", 429, "hour allocated quota exceeded.", "quota", {"code": "throttling"}
    ),
    "DashScope: the minute's tokens": Said(
        "dashscope",
        429,
        "Allocated quota exceeded, please increase your quota limit.",
        "rate",
        {"code": "insufficient_quota"},
    ),
    "Ark: no money": Said(
        "volcengine",
        403,
        f"The request failed because your account has an overdue balance. {ARKS_ID}",
        "money",
        {"code": "AccountOverdueError"},
    ),
    "Ark: a spent plan": Said(
        "volcengine",
        429,
        "You have exceeded the monthly usage quota. It will reset at 2026-09-23 23:59:59 +0800 CST. We recommend"
        " upgrading your plan for more quota, or waiting for the reset.",
        "quota",
        {"code": "AccountQuotaExceeded"},
    ),
    "Ark: a model that is not activated": Said(
        "volcengine",
        404,
        "Your account 2107813928 has not activated the model doubao-seed-2-1-pro-260628. Please activate the model"
        f" service in the Ark Console. {ARKS_ID}",
        "model",
        {"code": "ModelNotOpen"},
    ),
    "Ark: its filter": Said(
        "volcengine",
        400,
        "The request failed because the input text may contain sensitive information.",
        "filter",
        {"code": "SensitiveContentDetected"},
    ),
    "Ark: overloaded": Said(
        "volcengine",
        429,
        "The service is currently unable to handle additional requests due to server overload.",
        "down",
        {"code": "ServerOverloaded"},
    ),
    "OpenRouter: credit that running requests hold": Said(
        "openrouter",
        402,
        "This request would exceed your available credits given your current in-flight requests. Retry after in-flight"
        " requests settle, or add credits.",
        "rate",
        {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}},
    ),
    "OpenRouter: no money": Said(
        "openrouter", 402, "Insufficient credits. Add more using https://openrouter.ai/settings/credits", "money"
    ),
    "OpenRouter: no host": Said(
        "openrouter",
        404,
        "No endpoints found that support tool use. To learn more about provider routing, visit:"
        " https://openrouter.ai/docs/provider-routing",
        "model",
    ),
    "OpenRouter: Alibaba's filter": Said(
        "openrouter",
        400,
        "Provider returned error",
        "filter",
        {"metadata": {"raw": "Input text data may contain inappropriate content."}},
    ),
    "OpenRouter: a tool's schema at Google": Said(
        "openrouter",
        400,
        "Provider returned error",
        "request",
        {
            "metadata": {
                "raw": "GenerateContentRequest.tools[0].function_declarations[0].parameters.properties[status].enum[4]:"
                " cannot be empty"
            }
        },
    ),
    "OpenCode: a spent plan": Said("opencode", 429, "Go usage limit exceeded", "quota", {"type": "GoUsageLimitError"}),
    "OpenCode: spent free use": Said(
        "opencode", 429, "Rate limit exceeded. Please try again later.", "quota", {"type": "FreeUsageLimitError"}
    ),
    "Ollama: a spent plan": Said(
        "ollama",
        429,
        "you (user) have reached your weekly usage limit, upgrade for higher limits: https://ollama.com/upgrade",
        "quota",
    ),
    "NVIDIA: a retired model": Said(
        "nvidia",
        410,
        "The model 'meta/llama-3.3-70b-instruct' has reached its end of life on 2026-08-26T09:00:00Z and is no longer"
        " available.",
        "model",
    ),
}
ADVICE = {
    "DeepSeek: a wrong key": "config set deepseek.api_key",
    "DeepSeek: no money": "Top up the DeepSeek account at https://platform.deepseek.com/top_up.",
    "DeepSeek: its filter": "go back and edit a message",
    "DeepSeek: an unknown name": "Correct the model's name",
    "DeepSeek: a limit that the balance has lowered": "Top up",
    "DeepSeek: busy": "in a few minutes",
    "DeepSeek: an image": "cannot use an image",
    "Z.ai: too many at once": "Wait a minute",
    "Z.ai: five hours": "no retry helps",
    "Z.ai: no money": "glm.base_url` too: https://open.bigmodel.cn/api/paas/v4 (China), https://api.z.ai/api/coding/",
    "Kimi: a wrong path": "kimi.base_url",
    "Kimi: not a listed client": "does not pose",
    "Kimi: too many bytes": "too large",
    "Kimi: a tool's schema": "a tool's schema",
    "OpenRouter: no host": "allow more hosts",
}
# MiniMax's own form, under a 200: its code and words, and our status and cause.
UNDER_A_200 = (
    (1000, "unknown error", 502, "down"),
    (1002, "rate limit", 429, "rate"),
    (1004, "not authorized", 401, "key"),
    (1008, "insufficient balance", 402, "money"),
    (1026, "input new_sensitive", 400, "filter"),
    (1027, "output new_sensitive", 400, "filter"),
    (1039, "token limit", 429, "rate"),
    (1041, "conn limit", 429, "rate"),
    (1042, "invisible character ratio limit", 400, "request"),
    (2013, "invalid params", 400, ""),
    (2013, "invalid params, context window exceeds limit", 400, "context"),
    (2045, "rate growth limit", 429, "rate"),
    (2049, "invalid API Key", 401, "key"),
    (2056, "Token Plan usage limit reached", 429, "quota"),
    (2061, "your current token plan not support model, MiniMax-Text-01", 400, "model"),
)
# The words for a full context, with the context's size and the prompt's, where they are certain.
FULL_CONTEXTS = {
    "DeepSeek": (
        "This model's maximum context length is 1048576 tokens. However, you requested 1500000 tokens (1100000 in the"
        " messages, 400000 in the completion). Please reduce the length of the messages or completion.",
        (1_048_576, 1_100_000),
    ),
    "OpenRouter": (
        "This endpoint's maximum context length is 32768 tokens. However, you requested about 41797 tokens (337 of text"
        " input, 15246 of tool input, 26214 in the output). Please reduce the length of either one, or use the"
        " context-compression plugin to compress your prompt automatically.",
        (32_768, 15_583),
    ),
    "SGLang": (
        "Requested token count exceeds the model's maximum context length of 8192 tokens. You requested a total of 9200"
        " tokens: 4000 tokens from the input messages and 5200 tokens for the completion. Please reduce the number of"
        " tokens in the input messages or the completion to fit within the limit.",
        (8192, 4000),
    ),
    "vLLM, which stops counting": (
        "This model's maximum context length is 32768 tokens. However, you requested 8192 output tokens and your prompt"
        " contains at least 24577 input tokens, for a total of at least 32769 tokens. Please reduce the length of the"
        " input prompt or the number of requested output tokens.",
        (32_768, 0),
    ),
    "vLLM 0.19": (
        "This model's maximum context length is 32768 tokens. However, you requested 16000 output tokens and your"
        " prompt contains 20000 input tokens, for a total of 36000 tokens (20000 + 16000 = 36000 > 32768). Please"
        " reduce the length of the input prompt or the number of requested output tokens.",
        (32_768, 20_000),
    ),
    "an older vLLM": (
        "'max_tokens' or 'max_completion_tokens' is too large: 32000. This model's maximum context length is 32768"
        " tokens and your request has 4176 input tokens (32000 > 32768 - 4176).",
        (32_768, 4176),
    ),
    "Together": (
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4000 `inputs` tokens and"
        " 500 `max_new_tokens`",
        (4096, 4000),
    ),
    "Together, for the prompt alone": (
        "The input (300000 tokens) is longer than the model's context length (262144 tokens).",
        (262_144, 300_000),
    ),
    "llama.cpp": (
        "request (9214 tokens) exceeds the available context size (8192 tokens), try increasing it",
        (8192, 9214),
    ),
    "llama.cpp, while it answers": ("Context size has been exceeded.", (0, 0)),
    "Kimi": (
        "Invalid request: Your request exceeded model token limit: 262144 (requested: 558009)",
        (262_144, 558_009),
    ),
    "Kimi, in short": ("Input token length too long", (0, 0)),
    "Kimi, with the answer": ("prompt tokens + max_tokens exceeds the model specification", (0, 0)),
    "Ark": (f"Total tokens of image and text exceed max message tokens. {ARKS_ID}", (0, 0)),
    "Z.ai": ("Prompt too long", (0, 0)),
    "Z.ai in China": ("Prompt exceeds max length", (0, 0)),
    "MiniMax": ("invalid params, context window exceeds limit (2013)", (0, 0)),
    "DashScope": ("<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 98304]", (98_304, 0)),
    "Ollama, which names the excess": ("prompt too long; exceeded max context length by 5012 tokens", (0, 0)),
    "Anthropic": ("prompt is too long: 213462 tokens > 200000 maximum", (200_000, 213_462)),
    "Google": (
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        (1_048_575, 1_196_265),
    ),
    "OpenAI": (
        "Your input exceeds the context window of this model. Please adjust your input and try again.",
        (0, 0),
    ),
    "xAI": (
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        (131_072, 537_812),
    ),
    "Poolside": (
        "Input length 140000 exceeds the maximum allowed input length of 131040 tokens.",
        (131_040, 140_000),
    ),
}
LIMITS = {
    "max_tokens": {
        "OpenCode": ("max_tokens is too large: 384000. This model supports at most 131072 completion tokens.", 131_072),
        "DeepSeek": ("Invalid max_tokens value, the valid range of max_tokens is [1, 393216]", 393_216),
        "DashScope": ("<400> InternalError.Algo.InvalidParameter: Range of max_tokens should be [1, 16384]", 16_384),
        "Novita": ("max_tokens (current value: 100000000) must be between 0 and 1048576", 1_048_576),
        "Ark": (ARKS_LIMIT, 32_768),
        "Groq": (
            "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is less than the"
            " `context_window` for this model",
            8192,
        ),
        "Anthropic": (
            "max_tokens: 384000 > 64000, which is the maximum allowed number of output tokens for"
            " claude-sonnet-4-5-20250929",
            64_000,
        ),
        "vLLM": (
            "max_tokens=500001 cannot be greater than max_model_len=max_total_tokens=500000. Please request fewer"
            " output tokens. (parameter=max_tokens, value=500001)",
            500_000,
        ),
        "MiniMax": ("invalid params, model[MiniMax-M3] does not support max tokens > 524288 (2013)", 524_288),
        "Z.ai": ("max_tokens参数非法：限制数值范围[1,131072]", 131_072),
        "no limit: a full context": (FULL_CONTEXTS["Together, for the prompt alone"][0], None),
    },
    "images": {
        "vLLM": ("At most 4 image(s) may be provided in one prompt. (parameter=image)", 4),
        "OpenCode": (
            "Error from provider (Console Go): Upstream request failed: [invalid_request_error] request contains 51"
            " images, exceeding the maximum of 50 allowed per request",
            50,
        ),
        "Azure": ("Too many images in request. Max is 20.", 20),
        "new-api": ("too many images in the message, max allowed is 16", 16),
        "SGLang": ("Image count 5 exceeds limit 4 per request.", 4),
        "Anthropic": ("Too much media: 0 document pages + 102 images > 100", 100),
        "OpenCode, blind": ("Model only supports text input; received unsupported content type 'image_url'.", 0),
        "OpenRouter, blind": ("No endpoints found that support image input", 0),
        "vLLM, blind": ("qwen3-coder-next is not a multimodal model", 0),
        "DeepSeek, blind": ("This model does not support image", 0),
        "llama.cpp, blind": (
            "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
            0,
        ),
        "DeepSeek's older models": (
            "Failed to deserialize the JSON body into the target type: messages[0]: unknown variant `image_url`,"
            " expected `text` at line 1 column 143",
            0,
        ),
        "no limit: one image's place": ("Image in assistant message is not supported", None),
    },
}


class Causes(unittest.TestCase):
    def test_each_refusal_gets_its_true_cause_and_is_retried_only_if_that_may_pass(self):
        for name, said in REFUSALS.items():
            with self.subTest(name):
                error = said.error()
                self.assertEqual((error.cause, error.transient), (said.cause, said.cause in ("rate", "down")))
                self.assertTrue(error.message.startswith(said.message))

    def test_the_advice_fits_the_cause(self):
        for name, advice in ADVICE.items():
            with self.subTest(name):
                self.assertIn(advice, REFUSALS[name].error().message.partition(" -- ")[2])
        self.assertNotIn(" -- ", REFUSALS["DeepSeek: anything else"].error().message)

    def test_a_code_needs_no_words_and_counts_only_at_its_own_provider(self):
        for provider in PROVIDERS:
            for code, cause in provider.codes.items():
                with self.subTest(provider=provider.name, code=code):
                    self.assertEqual(Said(provider.name, 400, "", "", {"code": code}).error().cause, cause)
        self.assertEqual(Said("deepseek", 400, "", "", {"code": "1308"}).error().cause, "")

    def test_minimaxs_error_under_a_200_has_a_status_and_a_cause(self):
        for code, words, status, cause in UNDER_A_200:
            with self.subTest(words):
                error = failure_in_reply({"base_resp": {"status_code": code, "status_msg": words}}, route_to("minimax"))
                self.assertEqual((error.status, error.cause), (status, cause))
                self.assertEqual(error.transient, cause in ("rate", "down"))
        self.assertIsNone(failure_in_reply({"base_resp": {"status_code": 0}}, route_to("minimax")))

    def test_an_error_under_a_200_has_the_status_in_its_code_or_else_that_of_its_type(self):
        for fields, status, may_pass in (
            ({"type": "invalid_request_error"}, 400, False),
            ({"type": "authentication_error"}, 401, False),
            ({"type": "invalid_request_error", "code": 503}, 503, True),
            ({"type": "service_unavailable_error", "code": "invalid_request_error"}, 502, True),
            ({"type": ["invalid_request_error"]}, 502, True),
        ):
            with self.subTest(fields):
                error = failure_in_reply({"error": {"message": "No.", **fields}}, route_to("deepseek"))
                self.assertEqual((error.status, error.transient), (status, may_pass))

    def test_a_lasting_refusal_does_not_pose_as_a_server_error(self):
        self.assertEqual(REFUSALS["MiniMax: outside the plan, as a server error"].error().status, 400)
        self.assertEqual(REFUSALS["DeepSeek: busy"].error().status, 503)

    def test_a_refused_key_names_the_makers_other_addresses_and_not_the_one_in_use(self):
        body = b'{"error": {"message": "Invalid Authentication", "type": "invalid_authentication_error"}}'
        usual, chinese = "https://api.moonshot.ai/v1", "https://api.moonshot.cn/v1"
        for used, other in ((usual, chinese), (chinese, usual)):
            message = refusal(401, body, route_to("kimi")._replace(url=used)).message
            self.assertEqual(("kimi.base_url" in message, other in message, used in message), (True, True, False))
        self.assertNotIn("base_url", REFUSALS["DeepSeek: a wrong key"].error().message)


class Figures(unittest.TestCase):
    def test_each_full_context_has_openais_code_and_its_sizes_are_read_where_they_are_certain(self):
        for name, (words, sizes) in FULL_CONTEXTS.items():
            with self.subTest(name):
                error = Said("openrouter", 500, words, "", {"code": "its_own"}).error()
                self.assertEqual((error.status, error.cause, error.transient), (400, "context", False))
                self.assertEqual(error.fields["code"], "context_length_exceeded")
                self.assertRegex(error.message.removeprefix(words), "^ -- .*context_length_exceeded.*/summarize")
                self.assertEqual(context_sizes(error.message), sizes if all(sizes) else (0, 0))
                self.assertEqual(named_limit("window", error.message) or 0, sizes[0])

    def test_a_figure_is_never_read_in_part(self):
        for figure, window in (("1,048,576", 1_048_576), ("128k", None)):
            self.assertEqual(named_limit("window", FULL_CONTEXTS["xAI"][0].replace("131072", figure)), window)
        self.assertEqual(named_limit("max_tokens", LIMITS["max_tokens"]["Z.ai"][0].replace("131072", "512")), 512)

    def test_each_wording_of_a_limit_is_read(self):
        for kind, wordings in LIMITS.items():
            for name, (words, limit) in wordings.items():
                with self.subTest(f"{kind}: {name}"):
                    self.assertEqual(named_limit(kind, Said("openrouter", 400, words, "").error().message), limit)
