"""The network as users have it: real TLS and a real CONNECT proxy on loopback, and the system's proxy settings."""

import base64
import os
import shutil
import socket
import ssl
import tempfile
import threading
import unittest
import urllib.request
from contextlib import suppress
from pathlib import Path
from unittest import mock

from deepseek_cursor_proxy.errors import UpstreamError
from deepseek_cursor_proxy.system import network

from .support import loopback
from .support.certificates import make_certificate
from .support.client import user
from .support.deepseek import FakeDeepSeek, Gate, Say, Silence
from .support.harness import ProxyTest


def pump(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class NetworkSettings(unittest.TestCase):
    """Hides this machine's proxy settings. A test fills in `os.environ`, `system_proxies` and `system_bypass`."""

    def setUp(self):
        super().setUp()
        self.system_proxies, self.system_bypass = {}, []
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.patch(mock.patch.dict(os.environ, kept, clear=True))
        self.patch(mock.patch.multiple(urllib.request, getproxies=self._proxies, proxy_bypass=self._bypasses))

    def patch(self, patch):
        patch.start()
        self.addCleanup(patch.stop)

    def _proxies(self):
        return urllib.request.getproxies_environment() or self.system_proxies

    def _bypasses(self, host):
        """What Python does on macOS, with its own matcher."""
        if urllib.request.getproxies_environment():
            return urllib.request.proxy_bypass_environment(host)
        settings = {"exclude_simple": False, "exceptions": self.system_bypass}
        return urllib.request._proxy_bypass_macosx_sysconf(host, settings)


class ChoosingAProxy(NetworkSettings):
    def find(self):
        return network.find_proxy("api.deepseek.com", 443)

    def refusal(self):
        with self.assertRaises(UpstreamError) as caught:
            self.find()
        self.assertFalse(caught.exception.transient)
        return caught.exception.message

    def test_the_variable_wins_over_the_system(self):
        self.system_proxies = {"https": "http://127.0.0.1:7890"}
        self.assertEqual(str(self.find()), "the proxy 127.0.0.1:7890 from the system's settings")
        os.environ["HTTPS_PROXY"] = "proxy.example:3128"
        self.assertEqual(str(self.find()), "the proxy proxy.example:3128 from HTTPS_PROXY")

    def test_a_name_in_the_bypass_list_of_macos_matches(self):
        self.system_proxies, self.system_bypass = {"https": "http://127.0.0.1:7890"}, ["*.deepseek.com"]
        self.assertIsNone(self.find())

    def test_no_proxy_matches_with_or_without_a_port(self):
        for entry in ("deepseek.com", "api.deepseek.com:443", "*"):
            os.environ.update(HTTPS_PROXY="http://127.0.0.1:7890", NO_PROXY=entry)
            self.assertIsNone(self.find(), entry)

    def test_a_system_with_only_socks_is_named_with_its_address(self):
        self.system_proxies = {"https": "socks4://127.0.0.1:7891"}
        self.assertIn("127.0.0.1:7891 from the system's settings: socks4 is not supported", self.refusal())

    def test_a_password_for_an_https_proxy_is_refused(self):
        os.environ["HTTPS_PROXY"] = "https://me:hunter2@proxy.example:3128"
        self.assertIn("password would travel in clear text", self.refusal())
        self.assertNotIn("hunter2", self.refusal())

    def test_an_https_proxy_without_a_password_is_used(self):
        os.environ["HTTPS_PROXY"] = "https://127.0.0.1:7890"
        self.assertEqual(self.find().port, 7890)

    def test_a_malformed_address_is_refused_without_being_quoted(self):
        for address in ("http://me:4242/x@proxy:1", "http://me:pw4242#@proxy", "http://:4242", "a b:4242", "a..b:4242"):
            os.environ["HTTPS_PROXY"] = address
            self.assertIn("HTTPS_PROXY must look like http://host:port", self.refusal())
            self.assertNotIn("4242", self.refusal())


@unittest.skipUnless(shutil.which("openssl"), "needs openssl to make a certificate")
class Tls(NetworkSettings, ProxyTest):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        certificate, key = make_certificate(Path(folder.name), "localhost", addresses=["127.0.0.1"])
        cls.certificate = str(certificate)
        cls.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        cls.context.load_cert_chain(cls.certificate, key)

    def setUp(self):
        super().setUp()
        os.environ["SSL_CERT_FILE"] = self.certificate
        network.tls_context.cache_clear()
        self.addCleanup(network.tls_context.cache_clear)

    def make_deepseek(self):
        return FakeDeepSeek(tls=self.context)

    def company_proxy(self):
        self.connects = []

        def serve(handler):
            handler.close_connection = True
            if handler.headers["Proxy-Authorization"] != f"Basic {base64.b64encode(b'me:p@ss').decode()}":
                return handler.reply(407, b"")
            self.connects.append(handler.path)
            with socket.create_connection(("127.0.0.1", self.deepseek.port)) as upstream:
                handler.begin(200, {})
                threading.Thread(target=pump, args=(upstream, handler.connection), daemon=True).start()
                return pump(handler.connection, upstream)

        server = loopback.Server(serve)
        self.addCleanup(server.close)
        return f"127.0.0.1:{server.port}"

    def test_an_unknown_certificate_says_how_to_trust_it(self):
        os.environ["SSL_CERT_FILE"] = os.devnull
        self.assertRefused(self.chat(), 502, "SSL_CERT_FILE")

    def test_a_python_without_certificates_uses_those_of_macos(self):
        self.patch(mock.patch.object(ssl, "create_default_context", lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)))
        self.patch(mock.patch.multiple(network, sys=mock.Mock(platform="darwin"), MACOS_CERTIFICATES=self.certificate))
        self.assertEqual(self.chat().finish, "stop")

    def test_a_refusal_that_comes_before_the_body_has_gone(self):
        def refuse_unread(handler):
            handler.reply(413, {"error": {"message": "Too large."}})
            handler.close_connection = True

        self.deepseek.serve = refuse_unread
        self.assertRefused(self.chat(user("x" * 8_000_000)), 413, "Too large.")

    def test_a_stream_goes_on_after_a_silence(self):
        gate = Gate()
        self.start({"heartbeat": 0.02})
        self.deepseek.will(Say("", "Late.", after=0, then=gate))
        stream = self.client.begin(user(), until=": keep-alive\n\n: keep-alive")
        gate.set()
        self.assertEqual(stream.finish().text, "Late.")

    def test_stop_closes_a_silent_connection(self):
        silence = Silence()
        self.deepseek.will(Say("Hm.", "Never.", after=2, then=silence))
        self.client.begin(user(), until="Hm.").stop()
        self.assertTrue(silence.hung_up.wait(20))

    def test_two_chats_share_one_connection_through_a_proxy(self):
        os.environ["HTTPS_PROXY"] = f"http://me:p%40ss@{self.company_proxy()}"
        self.assertEqual([self.chat(stream=stream).error for stream in (True, False)], [None, None])
        self.assertEqual(self.connects, [self.deepseek.url.removeprefix("https://")])

    def test_a_proxy_that_wants_a_login_says_so(self):
        os.environ["HTTPS_PROXY"] = self.company_proxy()
        self.assertRefused(self.chat(), 502, "wants a login")

    def test_a_system_proxy_that_is_down_is_named_with_its_address(self):
        address = f"127.0.0.1:{loopback.free_port()}"
        self.system_proxies = {"https": f"http://{address}"}
        self.start({"retry_budget": 0})
        answer = self.chat()
        self.assertRefused(answer, 502, f"through the proxy {address} from the system's settings")
        self.assertNotIn("HTTPS_PROXY", answer.error["message"])
