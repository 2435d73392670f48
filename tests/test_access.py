"""Who may call."""

import itertools
import json
import unittest
from email import message_from_string
from unittest import mock

from deepseek_cursor_proxy import errors
from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.server import access
from deepseek_cursor_proxy.settings.schema import ProviderSettings

from .support.bridge import CURSOR_KEY
from .support.client import HEAD, KEY, OUTSIDE, Unfinished, chat_body, result, user
from .support.deepseek import Gate, Say, call
from .support.harness import ProxyTest, install_script, posix_only
from .support.loopback import eventually

OTHER = "sk-a-strangers-key"
HELD = "sk-the-key-that-the-proxy-holds"
ADDED = "sk-the-added-providers-key"
CALLERS = {"local": {}, "outside": OUTSIDE, "browser": {"Origin": "http://localhost:3000"}}
SECRETS = ("none", "wrong", "token", "held")


class AccessTest(ProxyTest):
    """Unless a test says otherwise, the provider is a cloud that checks API keys."""

    def start(self, limits=None, **settings):
        return super().start(limits, **{"provider": "deepseek"} | settings)

    def status(self, key, headers=OUTSIDE):
        return self.chat(key=key, headers=headers).status

    def token(self):
        return self.proxy.service.gate.token()

    def page_secret(self):
        return self.client.state()["page_link"].partition("#")[2]


class Local(unittest.TestCase):
    def test_only_a_peer_on_loopback_is_local_whatever_its_headers_say(self):
        headers = message_from_string("Host: localhost:9000\n\n")
        for peer in ("127.0.0.1", "127.8.0.2", "::1", "::ffff:127.0.0.1"):
            self.assertTrue(access.is_loopback(peer, headers), peer)
        for peer in ("192.0.2.7", "::ffff:192.0.2.7", "2001:db8::1"):
            self.assertFalse(access.is_loopback(peer, headers), peer)

    def test_a_web_page_is_local_only_if_its_whole_name_is_a_loopback_name(self):
        def is_local(origin):
            return access.is_loopback("127.0.0.1", message_from_string(f"Host: localhost\nOrigin: {origin}\n\n"))

        origins = ("http://localhost:3000", "http://localhost.example.com", "https://127.0.0.1.example.com")
        self.assertEqual([is_local(origin) for origin in origins], [True, False, False])


class EveryCombination(AccessTest):
    """Each test says, for each secret, which callers are answered on a route. All others get nothing."""

    ALL = "local outside browser"

    def setUp(self):
        super().setUp()
        self.added = self.another_provider()
        self.added.bad_keys = self.deepseek.bad_keys = set()  # They answer anyone, so only the proxy refuses.

    def assertAnswered(self, request, **expected):
        token, answered = self.token() or "dcp-none-exists", {secret: [] for secret in SECRETS}
        keys = {"none": None, "wrong": "x", "token": token, "held": HELD}
        for secret, caller in itertools.product(SECRETS, CALLERS):
            before = len(self.deepseek.requests + self.added.requests)
            answer = request(key=keys[secret], headers=CALLERS[caller])
            if answer.status == 200:
                answered[secret].append(caller)
            else:
                self.assertIn(answer.status, (401, 403), (secret, caller, answer.body))
                self.assertEqual(len(self.deepseek.requests + self.added.requests), before, (secret, caller))
        self.assertEqual({secret: " ".join(callers) for secret, callers in answered.items() if callers}, expected)
        self.assertNotIn(token, str([*self.deepseek.headers, *self.added.headers]))

    def on(self, model):
        return lambda **options: self.client.chat(model=model, **options)

    def at(self, path, method="GET"):
        return lambda **options: self.client.request(method, path, **options)

    def test_with_a_held_key_every_route_needs_the_token_or_that_key(self):
        added = {
            "cloud": ProviderSettings(self.added.url, "deepseek", ADDED),
            "own": ProviderSettings(self.added.url, "vllm"),
        }
        self.start(api_key=HELD, added=added)
        for model in ("deepseek-flash", "cloud/deepseek-flash", "own/deepseek-flash"):
            with self.subTest(model):
                self.assertAnswered(self.on(model), token=self.ALL, held=self.ALL)
        self.assertAnswered(self.at("/v1/models"), token=self.ALL, held=self.ALL)
        self.assertEqual({headers["Authorization"] for headers in self.deepseek.headers}, {f"Bearer {HELD}"})
        self.assertNotIn(HELD, str(self.added.headers))

    def test_with_a_forwarded_key_an_added_provider_needs_the_token(self):
        self.start(added={"cloud": ProviderSettings(self.added.url, "deepseek", ADDED)})
        self.assertAnswered(self.on("cloud/deepseek-flash"), token=self.ALL)
        self.assertAnswered(self.at("/v1/models"), **dict.fromkeys(SECRETS, self.ALL))

    def test_from_outside_an_own_server_and_its_models_names_need_the_token(self):
        self.start(provider="vllm")
        here = "local browser"
        self.assertAnswered(self.on("deepseek-flash"), wrong=here, token=self.ALL, held=here)
        self.assertAnswered(self.at("/v1/models"), none=here, wrong=here, token=self.ALL, held=here)

    def test_the_refusal_at_an_own_server_gives_the_step_that_keeps_open_chats(self):
        self.start(provider="sglang")
        self.deepseek.will(Say("R1", calls=[item := call()]))
        history = (user(), self.chat(key=KEY).turn, result(item))
        self.assertRefused(self.chat(*history, key=KEY, headers=OUTSIDE), 403, "you have open chats, first")
        self.start(provider="sglang", api_key=KEY)
        self.assertIsNone(self.chat(*history, key=self.token(), headers=OUTSIDE).error)
        self.assertIn("R1", self.deepseek.messages[1].values())

    def test_a_gateways_key_in_a_header_needs_the_token_and_another_header_does_not(self):
        for name in ("X-Gateway-Key", "X-Auth-Token"):
            self.start(extra_headers={name: "gateway-1234"})
            self.assertAnswered(self.on("deepseek-flash"), token=self.ALL)
        self.start(extra_headers={"X-Team": "search"})
        self.assertEqual((self.token(), self.status(KEY)), (None, 200))

    def test_from_outside_an_own_servers_key_proves_nothing(self):
        self.start(provider="vllm", api_key=HELD)
        for request in (self.on("deepseek-flash"), self.at("/v1/models")):
            self.assertAnswered(request, token=self.ALL, held="local browser")

    def test_from_outside_an_added_own_servers_names_need_the_token(self):
        self.start(added={"own": ProviderSettings(self.added.url, "vllm")})

        def names(key):
            return self.client.get("/v1/models", key=key, headers=OUTSIDE).body

        eventually(lambda: b"own/" in names(self.token()))
        self.assertEqual([b"own/" in names(key) for key in (None, "x", KEY)], [False] * 3)

    def test_with_access_token_only_its_keys_count(self):
        self.start(api_key=HELD)
        token = self.token()
        self.start(api_key=HELD, access_token=("x",))
        self.assertAnswered(self.on("deepseek-flash"), wrong=self.ALL)
        self.assertEqual(self.status(token), 403)

    def test_on_the_cursor_backend_only_a_program_on_this_machine_needs_no_secret(self):
        bridge = install_script(self.home / "sdk", "bridge", "tests.support.bridge", self.home, "new")
        proxy = self.launch("--backend", "cursor", CURSOR_API_KEY=CURSOR_KEY, CURSOR_SDK_BRIDGE_BIN=str(bridge))
        self.token = lambda: access.stored_token(self.store)
        for request in (
            lambda **options: proxy.chat(model="composer-2.5", tools=..., **options),
            lambda **options: proxy.get("/v1/sessions", **options),
        ):
            self.assertAnswered(request, none="local", wrong="local", token=self.ALL, held="local")

    def test_no_api_key_reads_the_status_pages_data_or_stops_the_proxy(self):
        self.start(api_key=HELD)
        for request in (self.at("/status.json"), self.at("/chats.json"), self.at("/stop", "POST")):
            self.assertAnswered(request)


class StatusPage(AccessTest):
    def test_a_caller_without_its_secret_learns_only_how_to_get_in_and_is_not_logged(self):
        self.start(api_key=HELD)
        answer = self.client.get("/status.json", key=None)
        self.assertRefused(answer, 403, " status` prints")
        self.assertEqual((list(answer.json), self.client.state()["recent"], self.log), (["error"], [], ""))

    def test_its_secret_lasts_across_restarts_until_access_is_reset(self):
        secret = self.page_secret()
        self.start()
        self.assertEqual(
            [self.client.get(path, key=secret).status for path in ("/status.json", "/chats.json")], [200] * 2
        )
        access.reset(self.store)
        self.assertEqual([self.client.get("/status.json", key=key).status for key in (secret, None)], [403, 403])
        self.assertEqual(self.client.get("/status.json", key=self.page_secret()).status, 200)

    def test_its_secret_neither_spends_a_key_nor_stops_the_proxy_nor_shows_the_token(self):
        self.start(api_key=HELD)
        secret = self.page_secret()
        self.assertEqual([self.status(secret, {}), self.client.post({}, "/stop", key=secret).status], [403, 403])
        self.assertNotIn(self.token().encode(), self.client.get("/status.json", key=secret).body)

    def test_it_opens_by_a_network_address_but_never_through_a_tunnel(self):
        secret = self.page_secret()
        for path in ("/status", "/status.js", "/status.json"):
            self.assertEqual(self.client.get(path, key=secret, headers={"Host": "192.0.2.7:9000"}).status, 200)
            self.assertEqual(self.client.get(path, key=secret, headers=OUTSIDE).status, 403)

    def test_a_secret_that_cannot_be_written_holds_for_this_run(self):
        self.start()
        with mock.patch.object(access, "create_private", side_effect=OSError(28, "No space left")):
            self.assertEqual(self.client.get("/status.json", key=self.page_secret()).status, 200)

    @posix_only
    def test_only_the_user_can_read_its_secret(self):
        self.page_secret()
        self.assertEqual(self.store.with_name(f"{self.store.name}.page").stat().st_mode & 0o777, 0o600)


class BehindNginx(AccessTest):
    """By default it sends HTTP/1.0, our own address as the Host, and no forwarding header."""

    def passed_on(self, line, key="x"):
        body = json.dumps(chat_body([user()]))
        head = f"{line} HTTP/1.0\r\nHost: 127.0.0.1:9000\r\nConnection: close\r\nAuthorization: Bearer {key}\r\n"
        return int(self.until_closed(self.connect(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()))[9:12])

    def test_a_stranger_gets_no_answer_no_names_and_no_page(self):
        self.deepseek.bad_keys = set()
        for settings in ({"api_key": HELD}, {"provider": "vllm"}):
            self.start(**settings)
            for line in ("POST /v1/chat/completions", "GET /v1/models", "GET /status", "GET /status.json"):
                self.assertEqual(self.passed_on(line), 403, line)
            self.assertEqual(self.passed_on("POST /v1/chat/completions", self.token()), 200)


class Access(AccessTest):
    def test_only_a_key_that_deepseek_answers_from_outside_claims_the_public_url(self):
        self.assertEqual(self.status("sk-wrong-key"), 401)
        self.assertEqual(self.status(OTHER, headers={}), 200)
        self.assertEqual(self.client.get("/v1/models", key=OTHER, headers=OUTSIDE).status, 200)
        self.assertEqual([self.status(KEY), self.status(OTHER)], [200, 403])

    def test_the_claim_is_remembered_after_a_restart(self):
        self.status(KEY)
        self.start()
        self.assertRefused(self.chat(key=OTHER, headers=OUTSIDE), 403, "--reset-access")
        self.assertLogged("403 .*--reset-access")
        self.assertEqual([self.status(KEY), self.status(None), self.status(OTHER, headers={})], [200, 403, 200])

    def test_reset_access_reaches_a_running_proxy(self):
        self.status(KEY)
        self.assertEqual(self.run_command("--reset-access")[0], 0)
        self.assertEqual([self.status(OTHER), self.status(KEY)], [200, 403])

    def test_a_claim_that_cannot_be_written_holds_for_this_run(self):
        with mock.patch.object(access, "create_private", side_effect=OSError(28, "No space left")):
            self.assertEqual([self.status(KEY), self.status(OTHER)], [200, 403])
        self.assertLogged("for this run only")

    def test_a_claims_file_that_a_full_disk_left_empty_is_written_again(self):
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

    def test_without_its_token_file_a_held_key_is_spent_for_no_empty_key(self):
        self.start(api_key=KEY)
        access.reset(self.store)
        self.assertEqual([self.status(key) for key in (None, "", " ")], [403, 403, 403])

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

    def test_any_sign_of_a_tunnel_or_a_foreign_page_makes_a_caller_an_outsider(self):
        self.start(provider="vllm")
        for headers in (
            {"Host": "demo.ngrok-free.dev"},
            {"Host": "localhost.example.com"},
            {"Host": "127.0.0.1.example.com"},
            {"Origin": "https://example.com"},
            {"Origin": "null"},
            *({name: "x"} for name in ("X-Forwarded-Host", "Forwarded", "Cf-Ray", "Tailscale-Funnel-Request")),
            *({name: "x"} for name in ("Via", "X-Real-IP", "True-Client-IP", "CDN-Loop")),
        ):
            self.assertEqual(self.status(KEY, headers), 403, headers)

    def test_the_token_lasts_across_restarts(self):
        self.start(api_key=KEY)
        token = self.token()
        self.start(api_key=KEY)
        self.assertEqual(self.status(token), 200)

    def test_a_local_client_that_sent_any_key_before_is_told_what_to_send(self):
        self.start(api_key=HELD)
        self.assertRegex(self.chat(key="x").error["message"], "must send the token that `.* status` shows")

    def test_a_key_that_had_claimed_an_own_servers_url_is_told_what_to_send(self):
        self.status(KEY)
        self.start(provider="vllm")
        message = self.chat(key=KEY, headers=OUTSIDE).error["message"]
        self.assertRegex(message, "needs the token that `.* status` shows.*config set api_key")

    def test_a_stranger_is_not_told_the_folders_in_our_command_but_the_user_is(self):
        for typed in (
            "/usr/bin/python /home/me/proxy.pyz",
            "'/opt/my env/python' '/home/my name/proxy.pyz'",
            r'python "C:\Users\My Name\proxy.pyz"',
        ):
            with mock.patch.object(errors, "_program", typed):
                self.start()
                self.assertIn("`python proxy.pyz config", self.chat(model="gpt-5", headers=OUTSIDE).error["message"])
                self.start(api_key=HELD)
                self.assertRefused(self.chat(key="x", headers=OUTSIDE), 403, "`python proxy.pyz status`")
                self.assertRefused(self.chat(key="x"), 403, f"`{typed} status`")
                self.assertRefused(self.chat(model="gpt-5", headers=OUTSIDE), 400, f"`{typed} config")

    def test_an_own_server_takes_a_key_in_access_token_from_outside(self):
        self.start(provider="vllm", access_token=(KEY,))
        self.assertEqual([self.status(KEY), self.status(OTHER)], [200, 403])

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

    def test_with_an_added_provider_a_client_without_a_key_is_told_of_the_token_first(self):
        self.assertNotIn("token that", self.chat(key=None).error["message"])
        self.start(added={"cloud": ProviderSettings(self.deepseek.url, "deepseek", ADDED)})
        self.assertRegex(self.chat(key=None).error["message"], "^An added provider needs the token .*DeepSeek API key")

    def test_cors_only_when_asked_for_and_never_for_the_status_page(self):
        for cors, expected in ((False, None), (True, "*")):
            client = self.start(cors=cors)
            for answer in (client.request("OPTIONS", "/v1/chat/completions"), client.chat(), client.chat(n=2)):
                self.assertEqual(answer.headers["Access-Control-Allow-Origin"], expected)
            self.assertIsNone(client.get("/status.json", key=self.page_secret()).headers["Access-Control-Allow-Origin"])


class Unproven(AccessTest):
    """Callers from outside, before any API key has claimed the public URL."""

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

    def test_the_key_that_has_claimed_the_url_needs_no_place(self):
        self.start({"unproven_requests": 1})
        self.chat(headers=OUTSIDE)
        body = json.dumps(chat_body([user()])).encode()
        for sock in [self.begin_upload(len(body)) for _ in range(3)]:
            sock.sendall(body)
            self.assertRegex(sock.recv(100), rb"\AHTTP/1.1 200")
