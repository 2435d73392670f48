"""The table of families and the prices, beside two public catalogues: pi's, and LiteLLM's for prices.

Both are third parties, and can be wrong. So each difference is either mended, or listed here with its reason.
"""

import json
import math
import re

from deepseek_cursor_proxy.models.families import family_of

from ..support.client import user
from ..support.deepseek import FakeDeepSeek
from ..support.harness import ROOT
from ..support.pictures import image
from . import programs
from .validator import ConformanceTest

# The file in pi's catalogue, and our name for that provider.
PROVIDERS = {
    "deepseek": "deepseek",
    "moonshotai": "kimi",
    "kimi-coding": "kimi",
    "zai": "glm",
    "xiaomi": "mimo",
    "minimax": "minimax",
    "qwen-token-plan": "dashscope",
    "openrouter": "openrouter",
}
# OpenRouter has hundreds of models, from many hosts. These are the current Claude, GPT, Gemini and DeepSeek.
AT_OPENROUTER = r"(anthropic/claude-\w+-[5-9]|openai/gpt-[6-9]|google/gemini-[3-9]|deepseek/deepseek-v4)[^:]*"
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
# The prefix of a row of our prices, and of the same row in LiteLLM's.
PRICE_LISTS = {
    "": "deepseek",
    "kimi": "moonshot",
    "glm": "zai",
    "mimo": "xiaomi_mimo",
    "minimax": "minimax",
    "dashscope": "dashscope",
    "dashscope.aliyuncs.com": "qwen_ai_platform",
}

# For each kind of fact: a pattern for `provider/model`, and why the proxy differs from the catalogue there.
_DRAWS = {"openrouter/google/gemini-3-pro-image": "It draws pictures, and is no model for an agent."}
REASONS = {
    "efforts": {
        r".*/deepseek-v4-(pro|flash)": "DeepSeek's own renderer gives `low` a prompt of its own.",
        r"dashscope/glm-5\.1": "Its template has no efforts, and Z.ai's SDK has them only from 5.2.",
        **_DRAWS,
    },
    "off": {
        r"dashscope/glm-5\.2": "Its template can stop thinking. A host that refuses gets the lowest effort instead.",
        r"minimax/DeepSeek-Flash": "DeepSeek's own can stop thinking. A host that refuses gets the lowest effort.",
        r"openrouter/openai/gpt-6\.1-terra-pro": "Terra can stop thinking. A refusal is met with the lowest effort.",
        r"dashscope/kimi-(k2\.7-code|k3\.1-pro)": "The same catalogue says that they cannot, at Kimi itself.",
        r"minimax/MiniMax-M2\.7.*": "MiniMax says that M2 always thinks, and its template has no switch.",
        r"openrouter/google/gemini-3(\.1)?-flash-.*": "Later versions cannot, and all take the lowest effort.",
    },
    "window": _DRAWS,
    "max_output": {
        r"dashscope/kimi-k2\.7-code": "The table has the maker's limit. A host's refusal teaches its lower one.",
        r"openrouter/deepseek/deepseek-v4(\.1-flash.*|-flash-vision-exp)": "The table has DeepSeek's own limit.",
        r"dashscope/qwen4-max": "LiteLLM, and the same catalogue at OpenRouter, list 131,072.",
        r"openrouter/google/gemini-4-.*": "That is 90% of the window. At Google the catalogue lists at most 65,536.",
        **_DRAWS,
    },
}


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def catalogue():
    """Each thinking model in pi's catalogue, with our name for its provider."""
    for file, provider in PROVIDERS.items():
        for models in read(programs.FOLDER / "catalogue" / f"{file}.json").values():
            for model in models.values():
                is_wanted = provider != "openrouter" or re.fullmatch(AT_OPENROUTER, model["id"])
                if is_wanted and model.get("reasoning") and model["type"] == "chat":
                    yield provider, model


def effort_in(request):
    return request.get("reasoning_effort") or request.get("reasoning", {}).get("effort")


def is_switched_off(request):
    switches = (request.get("enable_thinking"), request.get("reasoning", {}).get("enabled"))
    return False in switches or request.get("thinking") == {"type": "disabled"} or effort_in(request) == "none"


def rounded_to(listed, ours, tolerance):
    """The listed number if ours is as good as that, and otherwise ours."""
    return listed if math.isclose(ours, listed, rel_tol=tolerance) else ours


def our_prices():
    return read(ROOT / "deepseek_cursor_proxy" / "usage" / "prices.json")["models"]


def listed_prices():
    """By the names of our rows: the catalogues' dollars for a million tokens that are cached, new and written."""
    fields = ("cache_read_input_token_cost", "input_cost_per_token", "output_cost_per_token")
    litellm = read(programs.FOLDER / "pypi" / "prices.json")
    for name in our_prices():
        prefix, _, model = name.rpartition("/")
        if row := litellm.get(f"{PRICE_LISTS[prefix]}/{model}"):
            yield name, [round(row[field] * 1e6, 6) for field in fields]
    for provider, model in catalogue():
        # A plan has no prices of its own, and OpenRouter reports each request's cost.
        if provider != "openrouter" and model["provider"] not in ("kimi-coding", "qwen-token-plan"):
            name = f"{provider}/{model['id']}".removeprefix("deepseek/")
            yield name, [model["cost"][field] for field in ("cacheRead", "input", "output")]


class Catalogues(ConformanceTest):
    def make_deepseek(self):
        return FakeDeepSeek(rules=lambda raw: None)

    def each_model(self):
        """Starts a proxy for each provider in turn. It gives each model's full name, and its row in the catalogue."""
        serving = None
        for provider, model in catalogue():
            if provider != serving:
                serving = provider
                self.start(provider=provider, allow_model_passthrough=True, vision_model="none")
            yield f"{provider}/{model['id']}", model

    def assertExplained(self, kind, facts):
        """`facts` has a name, our value and the catalogue's. No reason may outlive its difference, either."""
        self.assertGreater(len(facts), 20)
        reasons = REASONS.get(kind, {})
        differences = {name: f"{ours}, but {theirs} is listed" for name, ours, theirs in facts if ours != theirs}
        explained = {pattern: [name for name in differences if re.fullmatch(pattern, name)] for pattern in reasons}
        self.assertEqual([pattern for pattern, names in explained.items() if not names], [])
        unexplained = differences.keys() - {name for names in explained.values() for name in names}
        if unexplained:
            self.fail("".join(f"\n{name}: {differences[name]}" for name in sorted(unexplained)))

    def test_a_model_that_can_see_gets_the_image_and_no_other_does(self):
        facts = []
        for name, model in self.each_model():
            request = self.sent(user([{"type": "text", "text": "Look."}, image()]), model=model["id"])
            facts.append((name, "image_url" in json.dumps(request), "image" in model["input"]))
        self.assertExplained("vision", facts)

    def test_each_effort_is_one_that_the_model_has_and_max_is_its_highest(self):
        facts = []
        for name, model in self.each_model():
            levels = [word for level in LEVELS if (word := model.get("thinkingLevelMap", {}).get(level))]
            if len(levels) < 2:
                levels = [None]
            sent = [effort_in(self.sent(user(), model=f"{model['id']}:{word}")) for word in ("low", "high", "max")]
            low = "low" if "low" in levels else levels[0]
            high = "high" if "high" in levels else levels[len(levels) // 2]
            facts.append((name, sent, [low, high, levels[-1]]))
        self.assertExplained("efforts", facts)

    def test_thinking_is_switched_off_only_where_it_can_be(self):
        facts = []
        for name, model in self.each_model():
            can_stop = model.get("thinkingLevelMap", {}).get("off", "by default") is not None
            facts.append((name, is_switched_off(self.sent(user(), model=f"{model['id']}:nothink")), can_stop))
        self.assertExplained("off", facts)

    def test_each_window_and_each_longest_answer_is_as_listed(self):
        for column, field in (("window", "contextWindow"), ("max_output", "maxTokens")):
            facts = []
            for provider, model in catalogue():
                ours = getattr(family_of(model["id"]), column)
                # Some hosts say 1,000,000 where others say 1,048,576.
                facts.append((f"{provider}/{model['id']}", rounded_to(model[field], ours, 0.05), model[field]))
            with self.subTest(column):
                self.assertExplained(column, facts)

    def test_each_price_is_as_listed_and_each_listed_model_of_a_maker_has_one(self):
        ours = {
            name: [row["peak"][kind] for kind in ("cache_hit", "cache_miss", "output")]
            for name, row in our_prices().items()
        }
        facts = [
            (name, name in ours and list(map(rounded_to, listed, ours[name], [0.01] * 3)), listed)
            for name, listed in listed_prices()
        ]
        unlisted = ours.keys() - {name for name, _, _ in facts}
        self.assertExplained("prices", facts + [(name, ours[name], None) for name in unlisted])
