"""Routes, framing and limits."""

import json
from http.client import HTTPConnection

from .support.client import HEAD, KEY, OUTSIDE, chat_body, user
from .support.deepseek import Gate, Say
from .support.harness import ProxyTest
from .support.loopback import eventually

BODY = json.dumps(chat_body([user()], stream=False)).encode()


class Routes(ProxyTest):
    def test_addresses_as_people_type_them(self):
        for path in ("/chat/completions", "//v1//chat/completions/", "/v1/chat/completions?api-version=1"):
            self.assertEqual(self.client.post(BODY, path).text, "Done.", path)
        for prefix in ("", "/v1"):
            names = [item["id"] for item in self.client.get(f"{prefix}/models").json["data"]]
            self.assertEqual(names, ["deepseek-v4-pro", "deepseek-flash"])
            self.assertTrue(self.client.get(f"{prefix}/healthz").json["ok"])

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
        self.assertRefused(self.client.get("/v1/chat/completions"), 405, "POST")
        self.assertEqual(self.client.request("BREW", "/").error["code"], "malformed_http")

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
        body = json.dumps(chat_body([user()])).encode()
        sock = self.connect(HEAD.replace(b"1.1", b"1.0") + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.assertRegex(self.until_closed(sock), rb"(?s)\r\n\r\ndata: {.*data: \[DONE\]\n\n\Z")

    def test_bad_framing(self):
        for rest, status in (
            (b"Content-Length: -1\r\n\r\n", 400),
            (b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
            (b"Transfer-Encoding: chunked\r\nContent-Length: 2\r\n\r\n", 400),
            (b"Transfer-Encoding: chunked\r\n\r\n0x10\r\n", 400),
            (b"Content-Encoding: gzip\r\nContent-Length: 1\r\n\r\nx", 415),
        ):
            self.assertRegex(self.until_closed(self.connect(HEAD + rest)), rb'(?s)\AHTTP/1.1 %d .*{"error"' % status)


class Limits(ProxyTest):
    def test_a_large_body_is_refused_before_it_is_read(self):
        self.start(max_request_body_bytes=1000)
        for rest in (
            b"Content-Length: 1001\r\nExpect: 100-continue\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\nffff\r\n",
        ):
            self.assertRegex(self.until_closed(self.connect(HEAD + rest)), rb"\AHTTP/1.1 413")
        self.assertRefused(self.client.post(b" " * 20_000_000), 413, "max_request_body_bytes")

    def test_continue_is_granted_to_a_good_request(self):
        sock = self.connect(HEAD + b"Content-Length: %d\r\nExpect: 100-continue\r\n\r\n" % len(BODY))
        self.assertEqual(sock.recv(100), b"HTTP/1.1 100 Continue\r\n\r\n")
        sock.sendall(BODY)
        self.assertRegex(sock.recv(100), rb"\AHTTP/1.1 200")

    def test_idle_and_slow_clients_are_dropped(self):
        self.start({"idle": 0.3, "request_head": 0.05, "request_body": 0.05})
        idle, slow_head, slow_body = (self.connect(data) for data in (b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{"))
        self.assertEqual(self.until_closed(idle), b"")
        for sock in (slow_head, slow_body):
            self.assertRegex(self.until_closed(sock), rb"\AHTTP/1.1 408")

    def test_a_client_that_stops_reading_is_dropped(self):
        self.start({"stalled_client": 0.1})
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
