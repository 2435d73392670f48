"""Outgoing HTTP: reading a body, reusing a connection, and cancelling."""

import errno
import socket
import ssl
import threading
import unittest
from http.client import HTTPResponse
from unittest import mock

from deepseek_cursor_proxy.errors import ClientLeft, UpstreamError
from deepseek_cursor_proxy.system.cancellation import Cancellation, CheckedSocket
from deepseek_cursor_proxy.system.connections import Pool

from .support import loopback
from .support.deepseek import Silence

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
FINE = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfine"


def sends(data, then=lambda handler: None):
    def act(handler):
        handler.wfile.write(data)
        then(handler)

    return act


class PoolTest(unittest.TestCase):
    def setUp(self):
        self.script, self.bodies = [], []
        self.server = loopback.Server(self.serve)
        self.addCleanup(self.server.close)
        self.use_pool(timeout=20)
        self.cancellation = Cancellation(0.005)

    def use_pool(self, timeout):
        self.pool = Pool(self.server.url, timeout)
        self.addCleanup(self.pool.close)

    def serve(self, handler):
        self.bodies.append(handler.body())
        (self.script.pop(0) if self.script else sends(FINE))(handler)

    def request(self, *script, body=b"chat"):
        self.script += script
        return self.pool.request("POST", "/", {}, body, self.cancellation)

    def post(self, *script, **options):
        with self.request(*script, **options) as exchange:
            return b"".join(exchange.blocks())


class Bodies(PoolTest):
    def test_chunks_with_an_extension_and_a_trailer(self):
        self.assertEqual(
            self.post(sends(CHUNKED + b"2;a=b\r\nab\r\nA\r\n0123456789\r\n0\r\nX: y\r\n\r\n")), b"ab0123456789"
        )
        self.assertEqual((self.post(), self.server.accepted), (b"fine", 1))

    def test_a_large_body_travels_whole_in_both_directions(self):
        data = bytes(range(256)) * 40_000
        self.assertEqual(self.post(sends(CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)), body=data), data)
        self.assertEqual(self.bodies, [data])

    def test_a_cut_at_any_place_is_never_taken_for_the_end(self):
        chunks = b"2\r\nab\r\n"
        for sent in (*(CHUNKED + chunks[:place] for place in range(len(chunks) + 1)), FINE[:-1]):
            with self.subTest(sent), self.assertRaisesRegex(UpstreamError, "broke"):
                self.post(sends(sent, loopback.Handler.cut))

    def test_a_response_whose_head_never_came_is_closed(self):
        self.use_pool(timeout=0.05)
        with mock.patch.object(HTTPResponse, "close", autospec=True, side_effect=HTTPResponse.close) as close:
            with self.assertRaisesRegex(UpstreamError, "gave no answer") as caught:
                self.post(Silence())
            self.assertTrue(close.called, caught.exception)

    def test_a_chunk_with_a_wrong_size_is_an_error(self):
        for chunk in (b"1\r\nab\r\n", b"-1\r\n\r\n", b"zz\r\nab\r\n"):
            with self.subTest(chunk), self.assertRaisesRegex(UpstreamError, "broke"):
                self.post(sends(CHUNKED + chunk + b"0\r\n\r\n", loopback.Handler.cut))

    def test_interim_responses_are_skipped(self):
        interim = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n"
        with self.request(sends(interim + FINE)) as exchange:
            self.assertEqual((exchange.response.status, exchange.body()), (200, b"fine"))

    def test_a_short_body_is_read_only_up_to_its_limit(self):
        with self.request(sends(CHUNKED + b"1\r\na\r\n" * 9)) as exchange:
            self.assertEqual(exchange.body(limit=2), b"aa")


class Reuse(PoolTest):
    def test_a_post_is_sent_again_if_the_peer_had_closed_the_connection(self):
        self.post()
        self.assertEqual(self.post(loopback.Handler.cut), b"fine")

    def test_a_post_on_a_new_connection_is_not_sent_again(self):
        with self.assertRaisesRegex(UpstreamError, "gave no answer"):
            self.post(loopback.Handler.cut)
        self.assertEqual(len(self.bodies), 1)

    def test_a_post_is_not_sent_again_after_a_timeout(self):
        self.use_pool(timeout=0.2)
        self.post()
        with self.assertRaisesRegex(UpstreamError, "timed out") as caught:
            self.post(Silence())
        self.assertEqual((caught.exception.transient, self.server.accepted), (False, 1))

    def test_a_timeout_in_the_body_is_final_too(self):
        with self.request(sends(CHUNKED, Silence())) as exchange, self.assertRaises(UpstreamError) as caught:
            exchange.expect_end_within(0.01)
            list(exchange.blocks())
        self.assertFalse(caught.exception.transient)

    def test_a_reader_that_stops_at_the_last_data_leaves_the_connection_usable(self):
        with self.request(sends(CHUNKED + b"2\r\nab\r\n1\r\n\n\r\n0\r\n\r\n")) as exchange:
            self.assertEqual(next(exchange.blocks()), b"ab")
        self.assertEqual((self.post(), self.server.accepted), (b"fine", 1))

    def test_a_connection_is_not_reused_with_data_unread_or_after_a_break(self):
        with self.request(sends(CHUNKED + b"2\r\nab\r\n0\r\n\r\n")):
            pass
        with self.request(sends(CHUNKED + b"zz\r\n")) as exchange:
            exchange.body()
        with self.request(sends(CHUNKED + b"zz\r\n")):
            pass
        self.assertEqual((self.post(), self.server.accepted), (b"fine", 4))


class Cancelling(PoolTest):
    def cancel(self, handler=None):
        self.cancellation.cancel(ClientLeft())

    def test_while_the_peer_is_silent_before_or_after_its_head(self):
        for sent in (b"", CHUNKED):
            self.cancellation, silence = Cancellation(0.005), Silence()
            with self.subTest(sent), self.assertRaises(ClientLeft):
                self.post(sends(sent, lambda handler, silence=silence: (self.cancel(), silence(handler))))
            self.assertTrue(silence.hung_up.wait(20))

    def test_while_the_peer_does_not_read_the_request(self):
        ended = threading.Event()
        self.addCleanup(ended.set)
        self.server.serve = lambda handler: (self.cancel(), ended.wait(30), handler.cut())
        with self.assertRaises(ClientLeft):
            self.post(body=bytes(30_000_000))

    def test_tls_that_wants_to_wait_is_not_taken_for_a_failure(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            sock = mock.Mock(fileno=ours.fileno)
            sock.send.side_effect = [ssl.SSLWantReadError, ssl.SSLWantWriteError, 2]
            CheckedSocket(sock, self.cancellation.check, 0.005, 20).sendall(b"hi")
        self.assertEqual(sock.send.call_count, 3)

    def test_the_systems_own_timeout_is_not_taken_for_a_short_wait(self):
        sock = mock.Mock(**{"recv_into.side_effect": [TimeoutError(errno.ETIMEDOUT, "Connection timed out"), 0]})
        with self.assertRaises(TimeoutError):
            CheckedSocket(sock, self.cancellation.check, 0.005, 20).read(1)
