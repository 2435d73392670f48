"""docs/own-server.md, run as it is written, with a real Caddy and a real nginx."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPSConnection

from ..support.certificates import make_certificate
from ..support.client import CURSOR, KEY, Client, Unfinished, chat_body, result, user
from ..support.deepseek import Gate, Say, Silence, call
from ..support.harness import ROOT
from ..support.loopback import eventually
from . import programs
from .validator import ConformanceTest, needs_isolation

PAGE = (ROOT / "docs" / "own-server.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", PAGE))
NAME = "proxy.example.com"
LONG_SILENCE = 65  # Seconds. By default nginx gives up after 60.

# What stands around the manual's text. Caddy moves to another port, so that both can run at once. It asks no
# authority for a certificate that another site has loaded.
CADDYFILE = """
{{
    admin off
    https_port 8443
    auto_https disable_redirects
}}
{site}
{name}:8444 {{
    tls {certificate} {key}
}}
"""
NGINX_CONF = """
daemon off;
master_process off;
user root root;
pid {home}/nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_paths}
    {site}
}}
"""


class Visitor(Client):
    """Reaches the server by its public name, and checks its certificate."""

    def __init__(self, port, certificate):
        super().__init__(port)
        self._context = ssl.create_default_context(cafile=certificate)

    def open(self, method, path, body=None, key=None, headers=None):
        connection = HTTPSConnection(NAME, self.port)
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=2 * LONG_SILENCE)
        connection.sock = self._context.wrap_socket(plain, server_hostname=NAME)
        headers = CURSOR | ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        connection.request(method, path, json.dumps(body).encode() if body else None, headers)
        return connection

    def stream(self, key, until):
        return Unfinished(self.open("POST", "/v1/chat/completions", chat_body([user()]), key), until)


@needs_isolation  # There the manual's own ports are free, and may be bound.
class OwnServer(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.certificate, self.key = make_certificate(self.home, NAME)

    def follow_the_manual(self, nginx_site=BLOCKS["nginx"]):
        """Returns a visitor for each of the two web servers, by its name."""
        shutil.copy(self.command[-1], self.home / "deepseek-cursor-proxy.pyz")
        (self.home / "bin").mkdir(exist_ok=True)
        (self.home / "bin" / "python3").symlink_to(sys.executable)
        self.addCleanup(self.run_command, "stop")
        done = subprocess.run(
            ["/bin/sh", "-ec", BLOCKS["sh"]],
            cwd=self.home,
            env=self.environment(PYTHONPATH=""),
            input=f"{KEY}\n",
            capture_output=True,
            text=True,
            timeout=60,
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.token = re.findall(r"dcp-\w+", done.stdout)[-1]
        return {"Caddy": self.start_caddy(), "nginx": self.start_nginx(nginx_site)}

    def start_caddy(self):
        config = self.home / "Caddyfile"
        config.write_text(
            CADDYFILE.format(site=BLOCKS["caddyfile"], name=NAME, certificate=self.certificate, key=self.key)
        )
        return self.serve(8443, "caddy", "run", "--config", config)

    def start_nginx(self, site):
        folder = f"/etc/letsencrypt/live/{NAME}"
        site = site.replace(f"{folder}/fullchain.pem", str(self.certificate))
        site = site.replace(f"{folder}/privkey.pem", str(self.key))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = " ".join(f"{kind}_temp_path {self.home}/nginx-{kind};" for kind in kinds)
        config = self.home / "nginx.conf"
        config.write_text(NGINX_CONF.format(home=self.home, temporary_paths=paths, site=site))
        return self.serve(443, "nginx", "-e", "stderr", "-c", config)

    def serve(self, port, *command):
        log = self.home / f"{command[0]}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(command, env=programs.environment(self.home), stdout=output, stderr=output)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)

        def is_listening():
            self.assertIsNone(process.poll(), log.read_text())
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                return True

        eventually(is_listening)
        return Visitor(port, self.certificate)

    def test_the_first_chunk_arrives_while_the_model_is_still_thinking(self):
        for name, visitor in self.follow_the_manual().items():
            with self.subTest(name):
                go_on = Gate()
                self.deepseek.will(Say("First, then.", "Done.", after=2, then=go_on))
                stream = visitor.stream(self.token, until="First")
                self.assertNotIn(b"Done.", stream.received)
                go_on.set()
                self.assertEqual(stream.finish().finish, "stop")

    def test_a_body_of_20_mb_passes_and_its_reasoning_is_restored(self):
        output = "A line of a long log.\n" * 1_000_000
        for name, visitor in self.follow_the_manual().items():
            with self.subTest(name):
                self.deepseek.will(Say(f"Behind {name}.", calls=[item := call()]))
                turn = visitor.chat(user(name), key=self.token).turn
                self.assertEqual(visitor.chat(user(name), turn, result(item, output), key=self.token).finish, "stop")
                self.assertEqual(self.deepseek.reasonings, [f"Behind {name}."])
                self.assertTrue(self.deepseek.messages[-1]["content"] == output)

    def test_an_answer_survives_a_long_silence_whether_it_is_streamed_or_not(self):
        def slow_model(handler, request):
            time.sleep(LONG_SILENCE)
            Say("Hard.", "At last.")(handler, request)

        self.deepseek.otherwise = slow_model
        with ThreadPoolExecutor(4) as pool:
            asked = {
                (name, stream): pool.submit(visitor.chat, key=self.token, stream=stream)
                for name, visitor in self.follow_the_manual().items()
                for stream in (True, False)
            }
        for case, future in asked.items():
            with self.subTest(case):
                self.assertTrue(future.result().text.endswith("At last."), future.result().body)
        self.assertEqual(len(self.deepseek.requests), 4)

    def test_stop_reaches_the_provider(self):
        for name, visitor in self.follow_the_manual().items():
            with self.subTest(name):
                silence = Silence()
                self.deepseek.will(Say("First, then.", after=2, then=silence))
                visitor.stream(self.token, until="First").stop()
                self.assertTrue(silence.hung_up.wait(5))  # Sooner than a heartbeat would find the connection closed.

    def assertStrangersGetNothing(self, visitor):
        self.assertEqual(visitor.chat(key=self.token).finish, "stop")
        self.deepseek.requests.clear()
        for key in (None, "x", "sk-a-strangers-own-key-0123456789"):
            self.assertEqual(visitor.chat(key=key).status, 403)
            for path in ("/status.json", "/chats.json"):
                self.assertEqual(visitor.get(path, key=key).status, 403)
            self.assertEqual(visitor.post({"now": True}, "/stop", key=key).status, 403)
        self.assertEqual(self.deepseek.requests, [])

    def test_a_stranger_gets_neither_an_answer_nor_the_status_page(self):
        for name, visitor in self.follow_the_manual().items():
            with self.subTest(name):
                self.assertStrangersGetNothing(visitor)
                self.assertEqual(visitor.get("/status").status, 403)

    def test_an_nginx_that_hides_the_caller_still_gives_a_stranger_nothing(self):
        """Its requests look like local ones. So the empty page is served, but none of its data."""
        site, removed = re.subn(r".*proxy_set_header.*\n", "", BLOCKS["nginx"])
        self.assertTrue(removed)
        self.assertStrangersGetNothing(self.follow_the_manual(site)["nginx"])

    def test_a_chat_goes_on_after_its_store_has_moved_to_the_server(self):
        (pattern,) = re.findall(r"copy `~/(\S+)`", PAGE)
        laptop = self.home / "laptop"
        laptop.mkdir()
        old_proxy = self.launch(HOME=str(laptop))
        self.deepseek.will(Say("Thought on the laptop.", calls=[item := call()]))
        turn = old_proxy.chat(headers=CURSOR).turn
        old_proxy.stop()
        self.store.parent.mkdir(exist_ok=True)
        for path in laptop.glob(pattern):
            shutil.copy(path, self.store.parent)
        visitor = self.follow_the_manual()["Caddy"]
        self.assertEqual(visitor.chat(user(), turn, result(item), key=self.token).finish, "stop")
        self.assertEqual(self.deepseek.reasonings, ["Thought on the laptop."])
