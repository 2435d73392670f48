"""`python -m tests.demo`: one chat as Cursor sends it, first without the proxy and then through it.

It needs no key, account or network, and keeps its files in a temporary folder.
"""

import sys
import tempfile
import textwrap
import webbrowser
from contextlib import ExitStack, suppress

from .support.client import CURSOR, Client, result, system, tool, user
from .support.deepseek import FakeDeepSeek, Say, call
from .support.harness import COMMAND, Running, clean_environment

QUESTION = "Why does add(2, 2) give 0?"
FILE = "def add(a, b): return a - b"


def show(who, text):
    print(textwrap.indent(f"{who + ':':<10}{text}".replace("\n\n", "\n").replace("\n", "\n" + " " * 10), "   "))


def chat(client, deepseek, stream):
    """Like Cursor, it sends each turn back without its reasoning."""
    deepseek.script.clear()
    deepseek.will(
        Say("I should read the file before I guess.", calls=[call("read_file", '{"path": "add.py"}')]),
        Say("It subtracts. That is the bug.", "add.py has `a - b` where it needs `a + b`."),
    )
    messages = [system(), user(f"<user_query>{QUESTION}</user_query>")]
    show("You", QUESTION)
    while not (answer := client.chat(*messages, tools=[tool("read_file")], headers=CURSOR, stream=stream)).error:
        if answer.text.strip():
            show("Model", answer.text.strip())
        if not answer.calls:
            return
        [item] = answer.calls
        show("Tool", f"{item['function']['name']} {item['function']['arguments']} -> {FILE}")
        messages += [answer.turn, result(item, FILE)]
    show(f"HTTP {answer.status}", answer.error["message"])


def main():
    with ExitStack() as stack, suppress(KeyboardInterrupt, EOFError):
        home, deepseek = stack.enter_context(tempfile.TemporaryDirectory()), FakeDeepSeek()
        stack.callback(deepseek.close)
        print("The provider here is a fake: its replies are scripted, and it refuses what DeepSeek refuses.")
        print("The proxy is the real one. Nothing leaves this machine, and nothing is paid.")

        print("\n1. Without the proxy")
        chat(Client(deepseek.port), deepseek, stream=False)

        print("\n2. Through the proxy")
        command = [*COMMAND, "--port", "0", "--no-ngrok", "--chat-titles", "--base-url", deepseek.url]
        proxy = Running(command, home, clean_environment(home))
        stack.callback(proxy.stop)
        chat(proxy, deepseek, stream=True)
        print(f"\nThe client dropped the reasoning, and the provider got it back: {deepseek.reasonings[0]!r}")

        page = proxy.state()["page_link"]
        print(f"The status page is {page}", flush=True)
        if sys.stdin.isatty():
            webbrowser.open(page)
        input("Press Enter to end the demo.\n")


if __name__ == "__main__":
    main()
