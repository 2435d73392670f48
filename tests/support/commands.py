"""Runs our commands in the test's own process, which is much quicker than a new Python for each."""

import io
import json
import logging
import os
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from unittest import mock

from deepseek_cursor_proxy import cli
from deepseek_cursor_proxy.cli import running
from deepseek_cursor_proxy.cli.launch import Launch
from deepseek_cursor_proxy.system import processes

from .client import Client
from .harness import ProxyTest


class Screen(io.StringIO):
    def isatty(self):
        return True


class CommandTest(ProxyTest):
    def setUp(self):
        """No proxy that a command starts outlives the test. On Windows it would keep the home from being removed."""
        super().setUp()
        start_detached, started = processes.start_detached, []

        def start_and_note(*arguments):
            started.append(start_detached(*arguments))
            return started[-1]

        def end_all():
            for process in started:
                process.terminate()
                process.wait()

        patch = mock.patch.object(processes, "start_detached", start_and_note)
        patch.start()
        self.addCleanup(patch.stop)
        self.addCleanup(end_all)

    def do(self, *arguments, stdin=None, stdout=None, stderr=None, **variables):
        """The exit status of a command, and what it printed. Its proxy has a free port and no tunnel."""
        output = stdout or io.StringIO()
        with ExitStack() as stack:
            stack.enter_context(self.at_home(**variables))
            stack.enter_context(mock.patch("sys.stdin", stdin))
            stack.enter_context(mock.patch.multiple(logging.root, handlers=[], level=logging.root.level))
            ours = logging.getLogger("deepseek_cursor_proxy")
            stack.callback(ours.setLevel, ours.level)
            stack.enter_context(redirect_stdout(output))
            stack.enter_context(redirect_stderr(stderr or output))
            stack.callback(os.chdir, os.getcwd())
            os.chdir(self.home)
            status = cli.main([str(argument) for argument in arguments])
        return status, output.getvalue()

    def succeed(self, *arguments, **options):
        status, output = self.do(*arguments, **options)
        self.assertEqual(status, 0, output)
        return output

    def at_home(self, **variables):
        environment = self.environment(**{"PROXY_PORT": "0", "PROXY_NGROK": "false", **variables})
        return mock.patch.dict(os.environ, environment, clear=True)

    def running(self, *flags, **variables):
        """The real command, once commands can find it."""
        proxy = self.launch(*flags, **variables)
        proxy.wait_for("Base URL")
        return proxy

    def findable(self, **settings):
        """A proxy in this process that commands find. It cannot be stopped by one."""
        client = self.start(**settings)
        with self.at_home():
            block = running.findable(self.proxy.server, Launch())
            block.__enter__()
        self.addCleanup(block.__exit__, None, None, None)
        return client

    def report(self, *flags):
        return json.loads(self.do("status", "--json", *flags, stderr=io.StringIO())[1])

    def found(self):
        """A client of the one proxy that is running."""
        with self.at_home():
            return Client(int(running.find({}).address.rpartition(":")[2]))

    def write_config(self, text):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_text(text, encoding="utf-8")
