"""Which price applies: by the model's name, the prompt's length, the region and the plan."""

import json
import tempfile
import unittest
from pathlib import Path

from deepseek_cursor_proxy.chat import Caller
from deepseek_cursor_proxy.errors import SettingsError
from deepseek_cursor_proxy.settings.routes import routes_of
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.usage.costs import Prices, Tokens

MILLION_OUT = Tokens(output=1_000_000)
RATE = {"cache_hit": 1, "cache_miss": 2, "output": 3}
MINIMAX = "https://api.minimax.io/v1"


def route(base_url, **settings):
    return routes_of(Settings(base_url=base_url, **settings))[""]


def own_prices(models):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prices.json"
        path.write_text(json.dumps({"models": models}), encoding="utf-8")
        return Prices(path)


class WhichPrice(unittest.TestCase):
    def test_a_name_counts_in_any_case(self):
        prices = own_prices({"DeepSeek-V4-Pro": {"peak": RATE}, "mine": {"peak": RATE}})
        for name in ("deepseek-v4-pro", "MINE"):
            self.assertEqual(prices.cost(route("https://api.deepseek.com"), name, MILLION_OUT, 0), 3)
        self.assertEqual(prices.cost(route(MINIMAX), "minimax-m3", MILLION_OUT, 0), 1.2)

    def test_a_prompt_above_the_tier_makes_the_whole_request_dearer(self):
        for cache_miss, cost in ((12_000, 0.03 + 0.0036 + 1.2), (12_001, 0.06 + 0.0072006 + 2.4)):
            tokens = Tokens(500_000, cache_miss, 1_000_000)
            self.assertAlmostEqual(Prices().cost(route(MINIMAX), "MiniMax-M3", tokens, 0), cost)

    def test_a_tier_of_ones_own_needs_its_size(self):
        prices = own_prices({"mine": {"peak": RATE, "long_prompt": RATE | {"above": 0, "cache_hit": 7}}})
        self.assertEqual(prices.cost(route(MINIMAX), "mine", Tokens(1_000_000), 0), 7)
        with self.assertRaisesRegex(SettingsError, "`long_prompt` of `mine` needs `above`"):
            own_prices({"mine": {"peak": RATE, "long_prompt": RATE}})

    def test_china_has_its_own_price_where_the_table_knows_one(self):
        for host, costs in (("dashscope.aliyuncs.com", [4.951, 6]), ("dashscope-intl.aliyuncs.com", [7.5, 6])):
            there = route(f"https://{host}/compatible-mode/v1")
            found = [Prices().cost(there, name, MILLION_OUT, 0) for name in ("qwen3.7-max", "qwen3.8-max")]
            self.assertEqual(found, costs)

    def test_minimaxs_plan_is_told_by_the_key_whoever_holds_it(self):
        for api_key, cost in (("sk-cp-0123456789", None), ("sk-api-0123456789", 1.2)):
            self.assertEqual(Prices().cost(route(MINIMAX, api_key=api_key), "MiniMax-M3", MILLION_OUT, 0), cost)
            self.assertEqual(
                Prices().cost(route(MINIMAX), "MiniMax-M3", MILLION_OUT, 0, Caller(api_key, api_key)), cost
            )
