"""An API key goes only to the host that it is for."""

import unittest

from deepseek_cursor_proxy.chat import Caller
from deepseek_cursor_proxy.errors import ProxyError, SetupError
from deepseek_cursor_proxy.settings import hosts
from deepseek_cursor_proxy.settings.routes import routes_of
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings

from .support.client import CURSOR, KEY
from .support.harness import ProxyTest

HELD = "sk-held-for-the-first-host"


class Prefixes(unittest.TestCase):
    def test_a_key_that_says_whose_it_is_goes_to_no_other_known_provider(self):
        for api_key, issuer in (("sk-proj-1", "OpenAI"), ("sk-ant-1", "Anthropic"), ("sk-or-1", "OpenRouter")):
            for settings in (Settings(), Settings(api_key=api_key), Settings(provider="vllm", base_url="http://box")):
                with self.assertRaisesRegex(ProxyError, f"This API key is {issuer}'s"):
                    routes_of(settings)[""].api_key_for(Caller(api_key, api_key))

    def test_it_goes_to_its_issuer_and_to_an_unknown_address_that_may_lead_there(self):
        for url, api_key in (("https://openrouter.ai/api/v1", "sk-or-1"), ("https://gateway.example/v1", "sk-proj-1")):
            self.assertEqual(routes_of(Settings(base_url=url))[""].api_key_for(Caller(api_key, api_key)), api_key)

    def test_a_host_is_a_name_and_a_port(self):
        urls = ("https://A.example/v1", "https://a.example:443/beta", "http://a.example", "https://a.example:8443")
        found = [routes_of(Settings(base_url=url))[""].host for url in urls]
        self.assertEqual(found, ["a.example", "a.example", "a.example:80", "a.example:8443"])

    def test_only_a_server_that_users_run_themselves_is_an_own_server(self):
        own = ("http://localhost:1", "http://10.0.0.5", "http://box", "http://box.lan", "http://localhost:11434")
        for url in (*own, "https://gateway.example", "https://ollama.com/v1", "https://api.deepseek.com"):
            self.assertEqual(routes_of(Settings(base_url=url))[""].is_own_server, url in own, url)
        self.assertTrue(routes_of(Settings(base_url="https://gateway.example", provider="vllm"))[""].is_own_server)


class Secrets(unittest.TestCase):
    def test_a_route_that_is_printed_shows_its_address_and_no_key(self):
        route = routes_of(Settings(api_key=HELD))[""]
        self.assertEqual((route.held_key, repr(route)), (HELD, "Route('' at https://api.deepseek.com)"))


class Moves(ProxyTest):
    def setUp(self):
        super().setUp()
        self.other = self.another_provider()
        self.other.serve = self.count_and_serve(self.other.serve)
        self.contacts = 0

    def count_and_serve(self, serve):
        def counting(handler):
            self.contacts += 1
            serve(handler)

        return counting

    def test_a_foreign_key_in_cursors_field_or_in_the_settings_is_sent_nowhere(self):
        self.start(provider="deepseek", base_url=self.other.url)
        self.assertRefused(self.chat(key="sk-proj-abc", headers=CURSOR), 403, "is OpenAI's")
        self.start(provider="deepseek", base_url=self.other.url, api_key="sk-or-abc")
        self.client.state()
        self.assertRefused(self.chat(), 403, "set base_url to the address")
        self.assertEqual(self.contacts, 0)

    def test_a_key_that_waited_for_its_address_works_there(self):
        self.start(provider="deepseek", api_key="sk-or-abc")
        self.start(provider="openrouter", base_url=self.other.url, api_key="sk-or-abc")
        self.assertEqual(self.chat().status, 200)

    def test_a_held_key_does_not_follow_its_address_until_it_is_entered_again(self):
        self.start(api_key=HELD)
        self.start(api_key=HELD, base_url=self.other.url, provider="deepseek")
        self.client.state()
        self.assertRefused(self.chat(), 403, f"is for 127.0.0.1:{self.deepseek.port}")
        self.assertRefused(self.chat(), 403, "config set api_key")
        self.assertEqual(self.contacts, 0)
        settings = self.proxy.service.settings
        hosts.entrust(settings, routes_of(settings)[""])
        self.proxy.apply(settings)
        self.assertEqual(self.chat().status, 200)

    def test_a_new_key_for_the_new_host_and_the_old_key_at_the_old_host_work(self):
        for api_key, fake in ((HELD, self.deepseek), ("sk-new", self.other), (HELD, self.deepseek)):
            self.start(api_key=api_key, base_url=fake.url)
            self.assertEqual((self.chat().status, fake.headers[-1]["Authorization"]), (200, f"Bearer {api_key}"))

    def test_a_key_in_a_header_stays_behind_although_a_new_api_key_is_entered(self):
        old = ProviderSettings(self.deepseek.url, None, HELD, {"X-Gateway-Key": HELD, "X-Team": "a1"})
        self.start(added={"kimi": old}, access_token=(KEY,))
        moved = old._replace(base_url=self.other.url, api_key="sk-new")
        self.start(added={"kimi": moved}, access_token=(KEY,))
        hosts.entrust(self.proxy.service.settings, routes_of(self.proxy.service.settings)["kimi"])
        self.start(added={"kimi": moved}, access_token=(KEY,))
        self.assertRefused(self.chat(model="kimi/kimi-k3"), 403, "config set kimi.extra_headers")
        self.assertEqual(self.contacts, 0)
        self.start(added={"kimi": moved._replace(extra_headers={"X-Team": "a1"})}, access_token=(KEY,))
        self.assertEqual(self.chat(model="kimi/kimi-k3").status, 200)

    def test_the_record_holds_no_key_and_a_start_that_cannot_write_it_says_so(self):
        self.start(api_key=HELD)
        record = self.store.with_name(f"{self.store.name}.hosts")
        self.assertNotIn(HELD, record.read_text())
        record.unlink()
        record.mkdir()
        with self.assertRaisesRegex(SetupError, "which host each key is for"):
            self.start(api_key=HELD)
