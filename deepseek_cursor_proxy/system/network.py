"""Opens a connection on the network as the user has it: through their proxy, and trusting their certificates."""

import base64
import socket
import ssl
import sys
import threading
from contextlib import suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from ..errors import UpstreamError

CONNECT_SECONDS = 10
MACOS_CERTIFICATES = "/etc/ssl/cert.pem"
_tls_lock = threading.Lock()


class NetworkProxy(NamedTuple):
    """An HTTP proxy between us and the internet, such as a company's or Clash."""

    host: str
    port: int
    source: str  # Where the user set it, and so where they can change it.
    login: str = ""

    def __repr__(self) -> str:
        return f"the proxy {self.host}:{self.port} from {self.source}"


def connect(url: SplitResult) -> socket.socket:
    """A socket that is ready for a request to this address."""
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    proxy = None
    if url.scheme == "https":
        proxy = find_proxy(host, port)
        connection: HTTPConnection = _https_connection(host, port, proxy)
    else:
        connection = HTTPConnection(host, port, timeout=CONNECT_SECONDS)
    try:
        connection.connect()
    except (OSError, HTTPException) as error:
        connection.close()
        raise _unreachable(url.netloc, proxy, error) from error
    sock: socket.socket = connection.sock
    return sock


def find_proxy(host: str, port: int) -> NetworkProxy | None:
    """The proxy for an https address: from the environment, or else from the settings of Windows or macOS."""
    from urllib.request import getproxies, getproxies_environment, proxy_bypass  # Slow, and not needed to start.

    address = getproxies().get("https")
    # macOS matches its bypass list only against a bare name, while an entry in NO_PROXY may have a port.
    if not address or proxy_bypass(host) or proxy_bypass(f"{host}:{port}"):
        return None
    return _parse_proxy(address, "HTTPS_PROXY" if getproxies_environment() else "the system's settings")


def _parse_proxy(address: str, source: str) -> NetworkProxy:
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        login = f"{unquote(url.username or '')}:{unquote(url.password or '')}" if "@" in url.netloc else ""
        proxy = NetworkProxy(url.hostname or "", url.port or 80, source, login)
        # An unescaped / or # in a password ends the address early, and the rest must not be shown as a host.
        if not proxy.host.encode("idna") or " " in proxy.host or "@" in url.path + url.query + url.fragment:
            raise ValueError
    except ValueError:
        message = f"The proxy in {source} must look like http://host:port. In a password, write / as %2F and # as %23."
        raise UpstreamError(message, transient=False) from None
    if url.scheme not in ("http", "https"):
        problem = f"{url.scheme} is not supported. Set HTTPS_PROXY=http://host:port to that program's HTTP port"
    elif url.scheme == "https" and login:
        # Without a login, https:// is taken for http://. Many people write it so, and so does Python 3.10 on Windows.
        problem = "TLS to a proxy is not supported, so the password would travel in clear text. To allow that, write"
        problem += " http:// instead of https://"
    else:
        return proxy
    raise UpstreamError(f"Cannot use {proxy}: {problem}.", transient=False)


def _https_connection(host: str, port: int, proxy: NetworkProxy | None) -> HTTPSConnection:
    with _tls_lock:
        context = tls_context()
    if proxy is None:
        return HTTPSConnection(host, port, timeout=CONNECT_SECONDS, context=context)
    connection = HTTPSConnection(proxy.host, proxy.port, timeout=CONNECT_SECONDS, context=context)
    headers = {"Host": f"{host}:{port}"}  # Before 3.12, Python sends none with CONNECT.
    if proxy.login:
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(proxy.login.encode()).decode()}"
    connection.set_tunnel(host, port, headers)
    return connection


@cache
def tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()  # It reads SSL_CERT_FILE, and takes 30 ms or more.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 sets it, and many company CAs fail it.
    if sys.platform == "darwin" and not context.get_ca_certs():
        with suppress(OSError):  # Python from python.org comes with no certificates, but the system has some.
            context.load_verify_locations(MACOS_CERTIFICATES)
    return context


def _unreachable(address: str, proxy: NetworkProxy | None, error: Exception) -> UpstreamError:
    target = f"{address} through {proxy}" if proxy else address
    if isinstance(error, ssl.SSLCertVerificationError):
        return UpstreamError(
            f"The certificate of {target} is not trusted ({error.verify_message}). Behind a company proxy, set"
            " SSL_CERT_FILE to a PEM file with its CA. On Windows, open the address once in Edge, which makes Windows"
            " fetch a missing root certificate. Then start the proxy again.",
            transient=False,
        )
    if "Tunnel connection failed: 407" in str(error):
        message = (
            f"Cannot reach {target}, which wants a login (407). Set HTTPS_PROXY=http://user:password@host:port,"
            " or check the password there."
        )
        return UpstreamError(message, transient=False)
    advice = "that this proxy runs, or set NO_PROXY=* to go without it" if proxy else "the network and the address"
    return UpstreamError(f"Cannot reach {target} ({reason_of(error)}). Check {advice}.")


def reason_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)[:200] or type(error).__name__


def local_address(host: str, port: int) -> str:
    """The `host:port` at which this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "localhost": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
