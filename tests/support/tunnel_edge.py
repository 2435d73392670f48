"""The internet's side of the fake tunnels in tunnel_agent.py, so that their public URLs really lead to the proxy.

A command reaches it as its HTTPS proxy, with `variables` in its environment. A test reaches it with `client`.
"""

import shutil
import ssl
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from . import loopback
from .certificates import make_certificate
from .client import Client

NAMES = ("*.ngrok-free.dev", "*.trycloudflare.com", "*.tail1234.ts.net")
CALLER = "203.0.113.7"
HOP_BY_HOP = ("connection", "content-length", "transfer-encoding")


class Edge(loopback.Server):
    def __init__(self, test):
        """It serves the tunnels whose folder is that test's home, and closes with the test."""
        if not shutil.which("openssl"):
            test.skipTest("openssl makes the certificate")
        self._hosts = test.home / "hosts"
        certificate, key = make_certificate(test.home, *NAMES)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate, key)
        super().__init__()
        test.addCleanup(self.close)
        self.variables = {"HTTPS_PROXY": self.url, "SSL_CERT_FILE": str(certificate)}
        self.ngrok_error = ""  # ngrok refuses every caller with this code.
        self.is_inside_tailnet = False  # On its own machine a ts.net name leads to the proxy without Funnel.

    def client(self, url):
        return _Caller(self.port, urlsplit(url).hostname)

    def serve(self, handler):
        if handler.command == "CONNECT":
            handler.begin(200, {})
            handler.close_connection = True
            with self._tls.wrap_socket(handler.connection, server_side=True) as inner:
                loopback.Handler(inner, handler.client_address, self)
            return
        host, body = handler.headers["Host"], handler.body()
        if "ngrok" in host and self.ngrok_error:
            handler.reply(403, b"", {"ngrok-error-code": self.ngrok_error})
        elif not (self._hosts / host).exists():
            handler.reply(404, b"")
        else:
            self._relay(handler, host, body)

    def _relay(self, handler, host, body):
        headers = _end_to_end(handler.headers) | {"X-Forwarded-For": CALLER, "X-Forwarded-Proto": "https"}
        if host.endswith(".trycloudflare.com"):
            headers |= {"Cf-Connecting-Ip": CALLER, "Cdn-Loop": "cloudflare"}
        else:
            headers["X-Forwarded-Host"] = host
        if host.endswith(".ts.net") and not self.is_inside_tailnet:
            headers["Tailscale-Funnel-Request"] = "?1"
        with closing(HTTPConnection(urlsplit((self._hosts / host).read_text()).netloc)) as connection:
            connection.request(handler.command, handler.path, body or None, headers)
            with connection.getresponse() as response:
                handler.begin(response.status, _end_to_end(response.headers) | {"Transfer-Encoding": "chunked"})
                while block := response.read1():
                    handler.chunk(block)
                handler.chunk(b"")


class _Caller(Client):
    def __init__(self, port, host):
        super().__init__(port)
        self._host = host

    def open(self, *args, **options):
        options["headers"] = {"Host": self._host, **(options.get("headers") or {})}
        return super().open(*args, **options)


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in HOP_BY_HOP}
