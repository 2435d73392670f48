"""Real TLS and a real CONNECT proxy, on loopback."""

import base64
import shutil
import socket
import ssl
import subprocess
import threading
import unittest
from contextlib import suppress

from .support import loopback
from .support.client import user
from .support.deepseek import FakeDeepSeek
from .support.harness import ProxyTest


def pump(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@unittest.skipUnless(shutil.which("openssl"), "needs openssl to make a certificate")
class Tls(ProxyTest):
    def make_deepseek(self):
        self.certificate, key = str(self.home / "cert.pem"), str(self.home / "key.pem")
        request = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
        subprocess.run(
            [*request.split(), *names, "-out", self.certificate, "-keyout", key], check=True, capture_output=True
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, key)
        return FakeDeepSeek(tls=context)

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
        self.assertRefused(self.launch().chat(), 502, "SSL_CERT_FILE")

    def test_a_refusal_that_comes_before_the_body_has_gone(self):
        def refuse_unread(handler):
            handler.reply(413, {"error": {"message": "Too large."}})
            handler.close_connection = True

        self.deepseek.serve = refuse_unread
        answer = self.launch(SSL_CERT_FILE=self.certificate).chat(user("x" * 8_000_000))
        self.assertRefused(answer, 413, "Too large.")

    def test_through_a_proxy_on_one_connection(self):
        proxy = self.launch(SSL_CERT_FILE=self.certificate, HTTPS_PROXY=f"http://me:p%40ss@{self.company_proxy()}")
        self.assertEqual([proxy.chat(stream=stream).finish for stream in (True, False)], ["stop", "stop"])
        self.assertEqual(self.connects, [f"localhost:{self.deepseek.port}"])

    def test_a_proxy_that_wants_a_login_unless_no_proxy_bypasses_it(self):
        variables = {"SSL_CERT_FILE": self.certificate, "HTTPS_PROXY": self.company_proxy()}
        self.assertRefused(self.launch(**variables).chat(), 502, "wants a login")
        self.assertEqual(self.launch(**variables, NO_PROXY="localhost").chat().finish, "stop")
