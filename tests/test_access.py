"""Who may call."""

import json
import unittest
from email import message_from_string
from unittest import mock

from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.server import access

from .support.client import HEAD, KEY, OUTSIDE, Unfinished, chat_body, user
from .support.deepseek import Gate, Say
from .support.harness import ProxyTest
from .support.loopback import eventually

OTHER = "sk-a-strangers-key"


class Local(unittest.TestCase):
    def test_only_a_peer_on_loopback_is_local_whatever_its_headers_say(self):
        headers = message_from_string("Host: localhost:9000\n\n")
        for peer in ("127.0.0.1", "127.8.0.2", "::1", "::ffff:127.0.0.1"):
            self.assertTrue(access.is_local(peer, headers), peer)
        for peer in ("192.0.2.7", "::ffff:192.0.2.7", "2001:db8::1"):
            self.assertFalse(access.is_local(peer, headers), peer)

    def test_a_web_page_is_local_only_if_its_whole_name_is_a_loopback_name(self):
        def is_local(origin):
            return access.is_local("127.0.0.1", message_from_string(f"Host: localhost\nOrigin: {origin}\n\n"))

        origins = ("http://localhost:3000", "http://localhost.example.com", "https://127.0.0.1.example.com")
        self.assertEqual([is_local(origin) for origin in origins], [True, False, False])


class Access(ProxyTest):
    def status(self, key, headers=OUTSIDE):
        return self.chat(key=key, headers=headers).status

    def test_only_a_key_that_deepseek_answers_from_outside_claims_the_public_url(self):
        self.assertEqual(self.status("sk-wrong-key"), 401)
        self.assertEqual(self.status(OTHER, headers={}), 200)
        self.assertEqual(self.client.get("/v1/models", key=OTHER, headers=OUTSIDE).status, 200)
        self.assertEqual([self.status(KEY), self.status(OTHER)], [200, 403])

    def test_the_owner_is_remembered_after_a_restart(self):
        self.status(KEY)
        self.start()
        self.assertRefused(self.chat(key=OTHER, headers=OUTSIDE), 403, "--reset-access")
        self.assertLogged("403 .*--reset-access")
        self.assertEqual([self.status(KEY), self.status(None), self.status(OTHER, headers={})], [200, 403, 200])

    def test_reset_access_reaches_a_running_proxy(self):
        self.status(KEY)
        self.assertEqual(self.run_command("--reset-access")[0], 0)
        self.assertEqual([self.status(OTHER), self.status(KEY)], [200, 403])

    def test_an_owner_that_cannot_be_written_holds_for_this_run(self):
        with mock.patch.object(access, "create_private", side_effect=OSError(28, "No space left")):
            self.assertEqual([self.status(KEY), self.status(OTHER)], [200, 403])
        self.assertLogged("for this run only")

    def test_an_owner_file_that_a_full_disk_left_empty_is_written_again(self):
        self.start()
        self.store.with_name(f"{self.store.name}.owner").touch()
        self.assertEqual([self.status(KEY), self.status(OTHER)], [200, 403])

    def test_a_token_that_cannot_be_kept_stops_the_start(self):
        self.store.with_name(f"{self.store.name}.token").mkdir(parents=True)
        with self.assertRaisesRegex(SetupError, "Set access_token"):
            self.start(api_key=KEY)

    def test_a_watchdog_gets_the_models_with_any_key_or_none(self):
        self.status(KEY)
        for path in ("/v1/models", "/v1/models/deepseek-flash"):
            statuses = [self.client.get(path, key=key, headers=OUTSIDE).status for key in (None, KEY, OTHER)]
            self.assertEqual(statuses, [200, 200, 200])

    def test_the_models_need_a_key_if_the_proxy_holds_one_or_has_a_token(self):
        for settings in ({"api_key": KEY}, {"access_token": ("one",)}):
            self.assertEqual(self.start(**settings).get("/v1/models", key=None, headers=OUTSIDE).status, 403)

    def test_without_its_token_file_a_held_key_is_spent_for_nobody_outside(self):
        self.start(api_key=KEY)
        access.reset(self.store)
        self.assertEqual([self.status(key) for key in (None, "", KEY)], [403, 403, 403])

    def test_with_access_token_no_key_claims_the_url(self):
        self.start(access_token=(KEY,))
        self.assertEqual(self.status(KEY), 200)
        self.start()
        self.assertEqual(self.status(OTHER), 200)

    def test_a_teammate_is_told_of_access_token_first(self):
        self.status(KEY)
        self.assertRegex(self.chat(key=OTHER, headers=OUTSIDE).error["message"], "set access_token.*--reset-access")

    def test_an_unproven_caller_gives_up_its_place_once_its_answer_begins(self):
        self.start({"unproven_requests": 1})
        self.deepseek.will(Say("Thinking.", "Done.", after=2, then=(gate := Gate())))
        first = Unfinished(
            self.client.open("POST", "/v1/chat/completions", chat_body([user()]), headers=OUTSIDE), "Think"
        )
        access.reset(self.store)
        self.assertEqual(self.status(OTHER), 200)
        gate.set()
        self.assertTrue(first.finish().is_done)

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
            *({name: "x"} for name in ("Via", "X-Real-IP", "True-Client-IP", "CDN-Loop")),
        ):
            self.assertEqual([self.status(key, headers) for key in (None, KEY)], [403, 403], headers)
            self.assertEqual(self.client.get("/status.json", headers=headers).status, 403)
        token = self.proxy.service.gate.token()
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


class Unproven(ProxyTest):
    """Callers from outside, before any API key owns the public URL."""

    def begin_upload(self, length=9_999_999):
        lines = b"X-Forwarded-For: 203.0.113.7\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % length
        sock = self.connect(HEAD + lines)
        self.assertRegex(sock.recv(25), rb"\AHTTP/1.1 100")
        return sock

    def test_stalled_uploads_keep_out_neither_a_local_chat_nor_the_users_first_from_outside(self):
        self.start({"connections": 6, "unproven_requests": 2})
        for _ in range(12):
            self.begin_upload()
        self.assertEqual([self.chat().status, self.chat(headers=OUTSIDE).status], [200, 200])

    def test_the_longest_upload_makes_way_and_is_told_why(self):
        self.start({"unproven_requests": 2})
        body = json.dumps(chat_body([user()])).encode()
        first, second, _ = (self.begin_upload(len(body)) for _ in range(3))
        self.assertRegex(self.until_closed(first), rb"(?s)\AHTTP/1.1 503 .*have not worked yet")
        second.sendall(body)
        self.assertRegex(second.recv(100), rb"\AHTTP/1.1 200")

    def test_a_request_that_waits_for_deepseek_keeps_its_place(self):
        self.start({"unproven_requests": 1})
        gate = Gate()
        self.deepseek.will(Say("Hm.", "Done.", after=0, then=gate))
        waiting = self.client.open("POST", "/v1/chat/completions", chat_body([user()]), headers=OUTSIDE)
        eventually(lambda: self.deepseek.requests)
        self.assertRefused(self.chat(key=OTHER, headers=OUTSIDE), 503, "have not worked yet")
        gate.set()
        self.assertTrue(Unfinished(waiting, "").finish().is_done)

    def test_the_owner_needs_no_place(self):
        self.start({"unproven_requests": 1})
        self.chat(headers=OUTSIDE)
        body = json.dumps(chat_body([user()])).encode()
        for sock in [self.begin_upload(len(body)) for _ in range(3)]:
            sock.sendall(body)
            self.assertRegex(sock.recv(100), rb"\AHTTP/1.1 200")
