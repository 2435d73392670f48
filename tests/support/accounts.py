"""What the tests of the log, the totals and the budget share."""

import io
import json
import re
import time
from contextlib import redirect_stdout
from datetime import date, timedelta

from deepseek_cursor_proxy.cli.stats import stats
from deepseek_cursor_proxy.settings.schema import Settings

from .client import result
from .deepseek import Say, call
from .harness import ProxyTest
from .loopback import eventually

# In USD a million, at every hour, so that no expected cost depends on when the test runs.
RATES = {"peak": {"cache_hit": 1, "cache_miss": 10, "output": 100}}


def usage(hit, miss, output=10):
    return {"prompt_cache_hit_tokens": hit, "prompt_cache_miss_tokens": miss, "completion_tokens": output}


def days_ago(days):
    return (date.today() - timedelta(days)).isoformat()


def add_day(test, day, cost, model="deepseek-v4-pro", unpriced=0):
    """Put a day of one request into the totals, with the columns of format 1."""
    columns = "day, model, requests, failed, cache_hit_tokens, cache_miss_tokens, output_tokens, restored, missing"
    statement = f"INSERT INTO usage ({columns}, unpriced, cost_usd) VALUES (?, ?, 1, 0, 0, 0, 0, 0, 0, ?, ?)"
    test.sql(statement, day, model, unpriced, cost)


class AccountsTest(ProxyTest):
    """A request is accounted for after its answer, so `chat` waits for that. Both of DeepSeek's models cost RATES."""

    def start(self, limits=None, **settings):
        prices = self.home / "prices.json"
        prices.write_text(json.dumps({"models": {"deepseek-v4-pro": RATES, "deepseek-flash": RATES}}))
        return super().start(limits, **{"prices_path": prices} | settings)

    def recorded(self, action):
        """What `action` returns, once the request that it ends has been accounted for."""
        self.proxy or self.start()
        pattern = r"(?m)^\S.* \d{3} \d+\.\d\ds\b"
        before = len(self.logged(pattern))
        returned = action()
        eventually(lambda: len(self.logged(pattern)) > before)
        return returned

    def logged(self, pattern):
        return re.findall(pattern, self.log)

    def chat(self, *messages, **options):
        return self.recorded(lambda: self.client.chat(*messages, **options))

    def step(self, history, hit, miss, **options):
        """The history after one more tool round, for which the provider reports these tokens."""
        answer = self.say(Say(calls=[call()], usage=usage(hit, miss)), *history, **options)
        return [*history, answer.turn, result(answer.calls[0])]

    def state(self):
        return self.client.state()

    def set_tunnel(self, **state):
        usual = {"kind": "ngrok", "state": "open", "url": "", "problem": "", "since": time.time()}
        self.proxy.activity.tunnel_state = lambda: usual | state

    def change(self, **changes):
        """As a saved config file does."""
        self.proxy.apply(self.proxy.service.settings._replace(**changes))

    def last(self):
        """What the status page shows of the latest request."""
        return self.state()["recent"][0]

    def stats(self, settings=None, **options):
        with redirect_stdout(io.StringIO()) as output:
            self.assertEqual(stats(Settings(reasoning_content_path=self.store, **settings or {}), **options), 0)
        return output.getvalue()

    def report(self, **options):
        return json.loads(self.stats(as_json=True, by_chat=True, **options))

    def assertFigures(self, row, **expected):
        self.assertEqual({name: row[name] for name in expected}, expected)
