"""The floor: `floor.py PORT UPSTREAM_PORT` parses and re-serialises a request and each chunk, and does no more."""

import json
import sys
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = HTTPConnection("127.0.0.1", int(sys.argv[2]))

    def do_POST(self):
        body = compact(json.loads(self.rfile.read(int(self.headers["Content-Length"])))).encode()
        self.upstream.request("POST", "/chat/completions", body, {"Authorization": self.headers["Authorization"]})
        response = self.upstream.getresponse()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for line in response:
            if line.startswith(b"data: {"):
                event = f"data: {compact(json.loads(line[6:]))}\n\n".encode()
                self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 1024
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Relay).serve_forever()
