"""The demo of the README."""

import re
import subprocess
import sys

from .support.client import Client
from .support.deepseek import PASS_BACK
from .support.harness import ROOT, ProxyTest


class Demo(ProxyTest):
    def test_the_chat_fails_and_then_passes_and_the_page_stays_open_until_enter(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, "-m", "tests.demo"]
        with subprocess.Popen(command, cwd=ROOT, env=self.environment(), text=True, **pipes) as demo:
            output = ""
            while not (page := re.search(r"page is http://127.0.0.1:(\d+)/", output)):
                output += (line := demo.stdout.readline())
                self.assertTrue(line, output)
            self.assertEqual(Client(int(page[1])).get("/status").status, 200)
            demo.communicate("\n", timeout=60)
        self.assertEqual(demo.returncode, 0)
        without, through = output.split("2. Through the proxy")
        self.assertIn("is a fake", without)
        self.assertIn(PASS_BACK, without)
        self.assertRegex(through, r"(?s)<think>.*needs `a \+ b`.*got it back: 'I should read the file")
        self.assertEqual(list(self.home.iterdir()), [])
