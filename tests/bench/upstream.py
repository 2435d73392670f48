"""The upstream that all contenders share, and a crowd of clients.

They are one thread with an event loop: 400 threads here would take the processor from the contender.
"""

import asyncio
import re
import threading
import time
from contextlib import closing, suppress

from ..support.client import CURSOR, HEAD


class Upstream:
    """It parses no JSON, so that its own time hides as little as possible of the contenders' differences."""

    def __init__(self):
        self.last_body = b""
        self._chunks, self._between = [], None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._server = self._run(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024, limit=2**26))
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def will(self, reply, between=None):
        """Give this reply from now on, and await `between()` after each event."""
        self._chunks = [b"%x\r\n%b\r\n" % (len(event), event) for event in reply.events()]
        self._between = between

    def crowd(self, port, body, size):
        """Ask a contender that many times at once. Returns each stream's seconds, or None where it failed."""

        async def ask():
            began = time.perf_counter()
            with suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                with closing(writer):
                    headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
                    headers += f"\r\nUser-Agent: {CURSOR['User-Agent']}"
                    writer.write(HEAD + headers.encode() + b"\r\n\r\n" + body)
                    if b"data: [DONE]" in await reader.read():
                        return time.perf_counter() - began
            return None

        async def ask_all():
            return await asyncio.gather(*(ask() for _ in range(size)))

        return self._run(ask_all())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _serve(self, reader, writer):
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                self.last_body = await reader.readexactly(int(length[1]) if length else 0)
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
                )
                for chunk in self._chunks:
                    writer.write(chunk)
                    await writer.drain()
                    if self._between:
                        await self._between()
                writer.write(b"0\r\n\r\n")
