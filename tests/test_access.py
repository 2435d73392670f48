"""Who may call."""

from .support.client import HEAD, KEY, OUTSIDE
from .support.harness import ProxyTest

OTHER = "sk-a-strangers-key"


class Access(ProxyTest):
    def status(self, key, headers=OUTSIDE):
        return self.chat(key=key, headers=headers).status

    def test_the_first_key_that_deepseek_answers_owns_the_public_url(self):
        self.assertEqual(self.status("sk-wrong-key"), 401)
        self.assertEqual(self.status(OTHER, headers={}), 200)
        self.assertEqual(self.client.get("/v1/models", key=OTHER, headers=OUTSIDE).status, 200)
        self.assertEqual(self.status(KEY), 200)
        self.start()
        self.assertRefused(self.chat(key=OTHER, headers=OUTSIDE), 403, "--reset-access")
        self.assertLogged("403 .*--reset-access")
        self.assertEqual([self.status(KEY), self.status(None), self.status(OTHER, headers={})], [200, 403, 200])
        self.assertEqual(self.client.get("/v1/models", key=OTHER, headers=OUTSIDE).status, 403)
        self.assertEqual(self.run_command("--reset-access")[0], 0)
        self.assertEqual([self.status(OTHER), self.status(KEY)], [200, 403])

    def test_a_strangers_body_is_not_awaited(self):
        self.status(OTHER)
        sock = self.connect(HEAD + b"X-Forwarded-For: 203.0.113.7\r\nContent-Length: 9999999\r\n\r\n")
        self.assertRegex(self.until_closed(sock), rb"\AHTTP/1.1 403")

    def test_a_held_key_is_spent_only_locally_or_with_the_token(self):
        self.start(api_key=KEY)
        for headers in (
            {"Host": "demo.ngrok-free.dev"},
            {"Host": "localhost.example.com"},
            {"Host": "127.0.0.1.example.com"},
            {"Origin": "https://example.com"},
            {"Origin": "null"},
            *({name: "x"} for name in ("X-Forwarded-Host", "Forwarded", "Cf-Ray", "Tailscale-Funnel-Request")),
        ):
            self.assertEqual([self.status(key, headers) for key in (None, KEY)], [403, 403], headers)
            self.assertEqual(self.client.get("/status.json", headers=headers).status, 403)
        token = self.proxy.token
        self.start(api_key=KEY)
        self.assertEqual([self.status(token), self.status(None, {}), self.status("any", {})], [200] * 3)
        self.assertEqual({headers["Authorization"] for headers in self.deepseek.headers}, {f"Bearer {KEY}"})

    def test_access_tokens_bind_local_callers_too(self):
        for held, upstream in ((None, "two"), (KEY, KEY)):
            self.start(access_token=("one", "two"), api_key=held)
            for headers in ({}, OUTSIDE):
                statuses = [self.status(key, headers) for key in (None, "on", "é", "one", "two")]
                self.assertEqual(statuses, [403, 403, 403, 200, 200])
            self.assertEqual(self.deepseek.headers[-1]["Authorization"], f"Bearer {upstream}")
            self.assertEqual(self.client.get("/healthz", key=None, headers=OUTSIDE).status, 200)
            self.assertEqual(self.client.request("OPTIONS", "/v1/models", key=None, headers=OUTSIDE).status, 204)
            self.assertEqual(self.client.get("/status", key=None).status, 200)

    def test_a_missing_or_mangled_key(self):
        self.assertRefused(self.chat(key=None), 401, "DeepSeek API key")
        self.assertRefused(self.chat(headers={"Authorization": f"Bearer {KEY}\u200b".encode()}), 400, "invisible")
        self.assertEqual(self.deepseek.requests, [])

    def test_cors_only_when_asked_for_and_never_for_the_status_page(self):
        for cors, expected in ((False, None), (True, "*")):
            client = self.start(cors=cors)
            for answer in (client.request("OPTIONS", "/v1/chat/completions"), client.chat(), client.chat(n=2)):
                self.assertEqual(answer.headers["Access-Control-Allow-Origin"], expected)
            self.assertIsNone(client.get("/status.json").headers["Access-Control-Allow-Origin"])
