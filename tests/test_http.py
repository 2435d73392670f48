"""Routes, framing and limits."""

import errno
import json
import re
import select
import socket
import struct
import time
import unittest
from http.client import HTTPConnection
from unittest import mock

from deepseek_cursor_proxy.errors import ProxyError
from deepseek_cursor_proxy.reasoning import original
from deepseek_cursor_proxy.server.connection import ClientConnection
from deepseek_cursor_proxy.server.listener import cannot_listen
from deepseek_cursor_proxy.settings.schema import Settings
from deepseek_cursor_proxy.store import StoreUnavailable

from .support.client import HEAD, KEY, OUTSIDE, chat_body, user
from .support.deepseek import Gate, Say, Silence
from .support.harness import IS_WINDOWS, IS_WINE, QUICK, ProxyTest
from .support.loopback import eventually

BODY = json.dumps(chat_body([user()], stream=False)).encode()
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
GET = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


class Routes(ProxyTest):
    def test_a_chat_address_as_people_type_it(self):
        for path in ("/chat/completions", "//v1//chat/completions/", "/v1/chat/completions?api-version=1"):
            self.assertEqual(self.client.post(BODY, path).text, "Done.", path)

    def test_models_and_health_with_or_without_v1(self):
        for prefix in ("", "/v1"):
            names = [item["id"] for item in self.client.get(f"{prefix}/models").json["data"]]
            self.assertEqual(names, ["deepseek-v4-pro", "deepseek-flash"])
            self.assertTrue(self.client.get(f"{prefix}/healthz").json["ok"])

    def test_one_model_by_its_name(self):
        self.assertEqual(self.client.get("/v1/models/deepseek-flash").json["id"], "deepseek-flash")
        self.assertRefused(self.client.get("/v1/models/gpt-5"), 404, "deepseek-flash")

    def test_the_bare_address_leads_to_the_status_page_but_not_through_a_tunnel(self):
        self.assertEqual(self.client.get("/").headers["Location"], "/status")
        self.assertRefused(self.client.get("/", headers=OUTSIDE), 404, "The Base URL is")

    def test_the_routes_of_codex_and_claude_code_say_where_to_go(self):
        for path in ("/v1/responses", "/v1/messages"):
            self.assertRefused(self.client.post(BODY, path), 404, "ANTHROPIC_BASE_URL=https://api.deepseek.com")

    def test_a_host_that_is_no_name_is_not_quoted(self):
        answer = self.client.get("/nothing", headers={"Host": "<b>"})
        self.assertRefused(answer, 404, f"The Base URL is http://127.0.0.1:{self.client.port}/v1")
        self.assertRefused(self.client.get("/v1"), 404, "chats go to /v1/chat/completions")

    def test_a_browsers_request_for_an_icon_is_not_logged(self):
        self.client.get("/favicon.ico")
        self.client.get("/nothing")
        self.assertLogged("/nothing")
        self.assertNotIn("favicon", self.log)

    def test_cursors_azure_form(self):
        path = "/openai/deployments/deepseek-flash%3Alow/chat/completions?api-version=2024"
        self.assertIsNone(self.client.post(BODY, path, key=None, headers={"api-key": KEY}).error)
        sent = self.deepseek.requests[-1]
        self.assertEqual((sent["model"], sent["reasoning_effort"]), ("deepseek-flash", "low"))
        self.assertEqual(self.deepseek.headers[-1]["Authorization"], f"Bearer {KEY}")

    def test_any_other_path_names_the_base_url(self):
        answer = self.client.post(BODY, "/v1/v1/chat/completions?key=hidden", headers=OUTSIDE)
        self.assertRefused(answer, 404, "The Base URL is https://demo.ngrok-free.dev/v1 ")
        self.assertLogged("404")
        self.assertNotIn("hidden", self.log)

    def test_a_wrong_method_is_refused_in_json(self):
        self.assertRefused(self.client.get("/v1/chat/completions"), 405, "POST")
        self.assertEqual(self.client.request("BREW", "/").error["code"], "malformed_http")


class Framing(ProxyTest):
    def statuses(self, data):
        """Of every response that comes before the proxy closes the connection."""
        return list(map(int, re.findall(rb"HTTP/1.1 (\d+) ", self.until_closed(self.connect(data)))))

    def test_keep_alive_through_streams_errors_and_chunked_bodies(self):
        connection = HTTPConnection("127.0.0.1", self.client.port, timeout=10)
        self.addCleanup(connection.close)
        streamed = json.dumps(chat_body([user()])).encode()
        sockets = set()
        for body, status in ((streamed, 200), (b"{", 400), (iter([BODY[:9], BODY[9:]]), 200), (BODY, 200)):
            connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"})
            sockets.add(connection.sock)
            response = connection.getresponse()
            response.read()
            self.assertEqual(response.status, status)
        self.assertEqual(len(sockets), 1)

    def test_an_http_1_0_caller_gets_no_chunks(self):
        self.start(provider="deepseek")
        body = json.dumps(chat_body([user()])).encode()
        sock = self.connect(HEAD.replace(b"1.1", b"1.0") + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.assertRegex(self.until_closed(sock), rb"(?s)\r\n\r\ndata: {.*data: \[DONE\]\n\n\Z")

    def test_a_badly_framed_body_is_refused_in_json(self):
        for rest, status in (
            (b"Content-Length: -1\r\n\r\n", 400),
            (b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
            (b"Transfer-Encoding: chunked\r\nContent-Length: 2\r\n\r\n", 400),
            (b"Transfer-Encoding: chunked\r\n\r\n0x10\r\n", 400),
            (b"Transfer-Encoding: chunked\r\n\r\n1\r\nabc\r\n", 400),
            (b"Transfer-Encoding: chunked\r\n\r\n0\r\n" + b"A: b\r\n" * 40, 400),
            (b"Content-Encoding: gzip\r\nContent-Length: 1\r\n\r\nx", 415),
        ):
            self.assertRegex(self.until_closed(self.connect(HEAD + rest)), rb'(?s)\AHTTP/1.1 %d .*{"error"' % status)

    def test_a_request_that_ends_early_is_refused(self):
        for data in (GET, HEAD + b"Content-Length: 9\r\n\r\n{"):
            sock = self.connect(data)
            sock.shutdown(socket.SHUT_WR)
            self.assertRegex(self.until_closed(sock), rb"\AHTTP/1.1 400")

    def test_an_unread_body_closes_the_connection_and_is_never_served(self):
        body = GET + b"Connection: close\r\n\r\n"
        refused = b"POST /nothing HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        received = self.until_closed(self.connect(refused + body))
        self.assertEqual(
            re.findall(rb"HTTP/1.1 \d+|Connection: \S+", received), [b"HTTP/1.1 404", b"Connection: close"]
        )

    def test_two_requests_in_one_packet_are_both_served(self):
        self.assertEqual(self.statuses(GET + b"\r\n" + GET + b"Connection: close\r\n\r\n"), [200, 200])

    def test_a_malformed_header_cannot_hide_that_a_request_was_forwarded(self):
        self.start(api_key=KEY)
        for line in (b"no colon\r\n", b"A b: c\r\n", b"A : b\r\n", b"\xe9: b\r\n", b"A: b\r\r", b"A: b\r\n "):
            rest = b"X-Forwarded-For: 203.0.113.7\r\n\r\n"
            self.assertEqual(self.statuses(GET.replace(b"healthz", b"status.json") + line + rest), [400], line)

    def test_headers_have_one_size_limit_together(self):
        self.assertEqual(self.statuses(GET + b"A: %b\r\n" % (b"x" * 30_000) * 3), [431])


class Limits(ProxyTest):
    def test_a_large_body_is_refused_before_it_is_read(self):
        self.start(max_request_body_bytes=1000)
        for rest in (
            b"Content-Length: 1001\r\nExpect: 100-continue\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\nffff\r\n",
        ):
            self.assertRegex(self.until_closed(self.connect(HEAD + rest)), rb"\AHTTP/1.1 413")
        self.assertRefused(self.client.post(b" " * 20_000_000), 413, "max_request_body_bytes")

    def test_the_chunks_of_a_body_count_together(self):
        self.start(max_request_body_bytes=1000)
        sock = self.connect(CHUNKED + b"258\r\n%b\r\n" % (b" " * 600) * 2 + b"0\r\n\r\n")
        self.assertRegex(sock.recv(100), rb"\AHTTP/1.1 413")

    def test_a_value_of_5_mb_fills_neither_the_answer_nor_the_status_page(self):
        answer = self.chat(tools=[{"type": "x" * 5_000_000}])
        self.assertLogged(r" \d00 ")
        self.assertLess(len(answer.body) + len(json.dumps(self.client.state())), 50_000)

    def test_continue_is_granted_to_a_good_request(self):
        sock = self.connect(HEAD + b"Content-Length: %d\r\nExpect: 100-continue\r\n\r\n" % len(BODY))
        self.assertEqual(sock.recv(100), b"HTTP/1.1 100 Continue\r\n\r\n")
        sock.sendall(BODY)
        self.assertRegex(sock.recv(100), rb"\AHTTP/1.1 200")

    def test_an_idle_connection_is_closed(self):
        self.start({"idle": 0.02})
        self.assertEqual(self.until_closed(self.connect()), b"")

    def test_a_client_that_goes_silent_in_its_request_gets_a_408(self):
        self.start({"request_head": 0.05, "stalled_client": 0.1})
        for sock in [self.connect(data) for data in (b"PO", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{")]:
            self.assertRegex(self.until_closed(sock), rb"\AHTTP/1.1 408")

    def test_a_body_that_trickles_gets_a_408(self):
        self.start({"request_body": 0.05})
        sock = self.connect(HEAD + b"Content-Length: 9999\r\n\r\n")
        eventually(lambda: sock.sendall(b" ") or select.select([sock], [], [], 0)[0])
        self.assertRegex(self.until_closed(sock), rb"\AHTTP/1.1 408")

    @unittest.skipIf(IS_WINE, "Wine closes a socket in the orderly way, whatever SO_LINGER says")
    def test_a_reset_in_the_middle_of_a_body_is_a_client_that_left(self):
        sock = self.connect(HEAD + b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        sock.recv(100)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if IS_WINDOWS else "ii", 1, 0))
        sock.close()
        self.assertLogged(" 499 ")

    def test_a_client_that_stops_reading_is_dropped(self):
        self.start({"stalled_client": 0.1}, repair_replies=False)
        self.deepseek.will(Say("", "x" * 20_000_000, piece=1_000_000))
        self.addCleanup(self.client.open("POST", "/v1/chat/completions", chat_body([user()])).close)
        self.assertLogged(" 499 ")

    def test_idle_connections_make_way_but_running_answers_do_not(self):
        self.start({"connections": 2})
        idle = [self.connect(), self.connect()]
        eventually(lambda: len(self.proxy.server.clients) == 2)
        gate = Gate()
        self.deepseek.otherwise = Say("Hm.", "Done.", after=2, then=gate)
        running = []
        for sock in idle:
            running.append(self.client.begin(user(), until="Hm."))
            self.assertEqual(self.until_closed(sock), b"")
            eventually(lambda: len(self.proxy.server.clients) == 2)
        self.assertRefused(self.chat(), 503, "already serving 2")
        gate.set()
        self.assertEqual([stream.finish().finish for stream in running], ["stop", "stop"])

    def test_a_bug_outside_any_request_is_logged_and_others_are_still_served(self):
        with mock.patch.object(ClientConnection, "wait_for_request", side_effect=KeyError), self.assertLogs() as logs:
            self.addCleanup(self._log.lines.clear)
            self.assertEqual(self.until_closed(self.connect()), b"")
        self.assertIn("A bug in the proxy", logs.output[-1])
        self.assertEqual(self.chat().finish, "stop")


class Starting(ProxyTest):
    def test_a_failed_import_of_the_originals_cache_does_not_keep_the_proxy_from_serving(self):
        with mock.patch.object(original, "import_once", side_effect=StoreUnavailable("database is locked")):
            self.start()
        self.assertLogged("Cannot import .*database is locked. The next start tries again")
        self.assertEqual(self.chat().finish, "stop")


class Stopping(ProxyTest):
    def test_a_chat_on_an_open_connection_is_refused_while_the_proxy_stops(self):
        sock = self.connect(GET + b"\r\n")
        sock.recv(1000)
        self.deepseek.will(Say("Hm.", "Never.", after=2, then=Silence()))
        stream, received = self.client.begin(user(), until="Hm."), []

        def chat_then_lose_patience():
            sock.sendall(HEAD + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY))
            received.append(self.until_closed(sock))
            return True

        self.stop(chat_then_lose_patience)
        stream.finish()
        self.assertRegex(received[0], rb"(?s)\AHTTP/1.1 503 .*is shutting down")
        self.assertEqual(len(self.deepseek.requests), 1)

    def test_a_refusal_that_is_still_being_recorded_reaches_the_store(self):
        self.start(access_token=("another",))
        accountant, stopping = self.proxy.service.accountant, self.proxy.server
        record = accountant.record

        def record_late(outcome):
            eventually(lambda: all(client.is_hung_up for client in stopping.clients.copy().values()))
            time.sleep(0.2)  # Long enough for a stop that does not wait to close the store.
            record(outcome)

        with mock.patch.object(accountant, "record", record_late):
            self.assertEqual(self.chat().status, 403)
            self.stop()
        self.assertEqual(self.sql("SELECT refused FROM usage"), [(1,)])

    def test_the_wait_for_running_answers_is_bounded(self):
        self.start({"shutdown_grace": 0.05})
        self.deepseek.will(Say("Hm.", "Never.", after=2, then=Silence()))
        stream = self.client.begin(user(), until="Hm.")
        self.stop()
        self.assertEqual(stream.finish().error["code"], "shutting_down")

    def test_an_upload_is_told_why_it_was_ended(self):
        sock = self.connect(HEAD + b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        sock.recv(100)
        self.stop(lambda: True)
        self.assertRegex(self.until_closed(sock), rb"(?s)\AHTTP/1.1 503 .*shutting_down")

    def test_a_request_between_its_upload_and_its_answer_is_ended_too(self):
        client = ClientConnection(self.connect(), QUICK)
        client.interrupt(ProxyError(503, "shutting_down", "Stopped."))
        with client.cancellable(300) as cancellation, self.assertRaisesRegex(ProxyError, "Stopped"):
            cancellation.check()

    def test_an_idle_connection_is_closed(self):
        sock = self.connect()
        eventually(lambda: self.proxy.server.clients)
        self.stop()
        self.assertEqual(self.until_closed(sock), b"")


class Listening(unittest.TestCase):
    def test_a_port_that_windows_has_reserved_is_explained(self):
        error = mock.Mock(errno=errno.EACCES, winerror=10013)  # Wine reserves no ports.
        self.assertRegex(str(cannot_listen(Settings(), error)), "reserved port 9000.*--port.*excludedportrange")

    def test_any_other_failure_gives_the_systems_reason(self):
        error = OSError(errno.EACCES, "Permission denied")
        self.assertIn("port 80: Permission denied", str(cannot_listen(Settings(port=80), error)))
