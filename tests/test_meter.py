"""The count of what passes through the tunnel in a month, and the notices about ngrok's allowance."""

import json
import socket
import socketserver
import threading
import time
from contextlib import closing, suppress
from datetime import date
from http.client import HTTPConnection

from .support.accounts import AccountsTest
from .support.client import KEY, OUTSIDE, Client, Unfinished, chat_body, user
from .support.deepseek import Say, Silence
from .support.harness import install_script
from .support.loopback import eventually


class CountingRelay(socketserver.ThreadingTCPServer):
    """Passes bytes on in both directions, and counts them."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.sizes, self._target_port = self.server_address[1], [], target_port
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def finish_request(self, near, address):
        with socket.create_connection(("127.0.0.1", self._target_port)) as far:
            back = threading.Thread(target=self._pump, args=(far, near))
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, target):
        with suppress(OSError):
            while block := source.recv(65536):
                self.sizes.append(len(block))
                target.sendall(block)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        self.shutdown()
        self.server_close()


class Meter(AccountsTest):
    def start(self, limits=None, **settings):
        return super().start(limits, **{"tunnel": "ngrok", "provider": "deepseek"} | settings)

    def month(self):
        return self.state()["tunnel_month"]

    def relay_to(self, proxy):
        relay = CountingRelay(proxy.port)
        self.addCleanup(relay.close)
        return relay

    def test_it_equals_what_a_relay_counts_for_each_kind_of_request(self):
        relay = self.relay_to(self.client)
        client, body = Client(relay.port), json.dumps(chat_body([user("思" * 50_000)])).encode()

        def twice_on_one_connection():
            with closing(HTTPConnection("127.0.0.1", relay.port)) as connection:
                for chunks in ([body[:9], body[9:]], [body]):
                    headers = OUTSIDE | {"Authorization": f"Bearer {KEY}"}
                    connection.request("POST", "/v1/chat/completions", iter(chunks), headers)
                    connection.getresponse().read()

        for requests, send in (
            (1, lambda: client.get("/healthz", headers=OUTSIDE)),
            (2, lambda: client.post(body, headers=OUTSIDE)),
            (3, lambda: client.chat(stream=False, headers=OUTSIDE)),
            (4, lambda: client.post(body, key="sk-a-strangers-key", headers=OUTSIDE)),
            (6, twice_on_one_connection),
        ):
            send()
            eventually(lambda requests=requests: self.month() == {"bytes": sum(relay.sizes), "requests": requests})

    def test_it_survives_a_kill_in_the_middle_of_an_answer(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "plain")
        proxy = self.launch("--ngrok", "--provider", "deepseek")
        relay = self.relay_to(proxy)
        client, body = Client(relay.port), chat_body([user("x" * 200_000)])
        client.post(body, headers=OUTSIDE)
        self.deepseek.will(Say("Hm.", "Never.", after=2, then=Silence()))
        stream = Unfinished(client.open("POST", "/v1/chat/completions", body, headers=OUTSIDE), "Hm.")
        proxy.kill()
        stream.stop()
        self.assertEqual(self.month()["requests"], 2)
        self.assertAlmostEqual(self.month()["bytes"] / sum(relay.sizes), 1, delta=0.02)

    def test_local_requests_do_not_count_and_neither_does_any_without_a_tunnel(self):
        self.chat()
        self.start(tunnel="none")
        self.chat(headers=OUTSIDE)
        self.stop()
        self.assertEqual((self.sql("SELECT * FROM traffic"), self.month()), ([], {"bytes": 0, "requests": 0}))

    def test_each_month_and_each_kind_of_tunnel_has_a_count_of_its_own(self):
        self.chat(headers=OUTSIDE)
        self.start(tunnel="cloudflared")
        self.assertEqual(self.month()["requests"], 0)
        self.start({"clock": lambda: time.time() + 31 * 24 * 3600})
        self.assertEqual(self.month()["requests"], 0)
        self.start()
        self.assertEqual(self.month()["requests"], 1)


class Allowance(AccountsTest):
    def notices(self, size=0, requests=0, url="https://demo.ngrok-free.dev", **state):
        self.start(tunnel="ngrok")
        self.set_tunnel(url=url, **state)
        self.sql("REPLACE INTO traffic VALUES (?, 'ngrok', ?, ?)", date.today().isoformat()[:7], size, requests)
        return self.state()["notices"]

    def test_from_80_percent_of_either_allowance_a_notice_names_the_ways_out(self):
        self.assertEqual(self.notices(799_999_999, 15_999), [])
        for size, requests in ((800_000_000, 0), (0, 16_000)):
            (notice,) = self.notices(size, requests)
            self.assertEqual(notice["title"], "80% of ngrok's free month is used")
            self.assertRegex(notice["advice"], "own count.*another day.*set tunnel tailscale.* restart`.*server")

    def test_a_paid_domain_has_no_such_notice(self):
        self.assertEqual(self.notices(5_000_000_000, url="https://mine.ngrok.app"), [])

    def test_when_ngrok_says_that_it_is_used_up_the_notice_says_just_that(self):
        for state in ({}, {"state": "restarting", "url": "", "problem": "ERR_NGROK_725"}):
            (notice,) = self.notices(900_000_000, is_used_up=True, **state)
            self.assertEqual((notice["tone"], notice["title"]), ("bad", "ngrok's allowance for this month is used up"))
            self.assertNotIn("own count", notice["advice"])

    def test_a_tunnel_that_waits_for_the_user_gives_its_link(self):
        link = "https://login.tailscale.com/f/funnel?node=n1A2b"
        (notice,) = self.notices(url="", state="starting", link=link, problem=f"Switch Funnel on at {link}")
        self.assertEqual((notice["tone"], notice["links"]), ("warn", [link]))

    def test_healthz_says_whether_a_request_came_through_funnel(self):
        funnel = OUTSIDE | {"Tailscale-Funnel-Request": "?1"}
        answers = [self.client.get("/healthz", headers=headers).json for headers in (OUTSIDE, funnel)]
        self.assertEqual([answer["through_funnel"] for answer in answers], [False, True])
