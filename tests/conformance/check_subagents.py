"""A long task as Cursor plays it: a parent, four parallel sub-agents at another provider, and two summaries."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from ..support.client import CURSOR, KEY, assistant, result, system, tool, user
from ..support.deepseek import FakeDeepSeek
from .validator import ConformanceTest, generate, prompt_of, real_rules

PRO, FLASH = "deepseek-v4-pro", "deepseek-flash"
SECOND_KEY = "sk-second-0123456789abcdefghijklmn"
TOOLS = [tool("Read"), tool("Task")]
CONTEXT = user("<user_info>OS: linux</user_info>")
SUBAGENT = "<system_reminder>\nYou are running as a subagent under a parent agent.\n</system_reminder>"
SUMMARISER = "You are an intelligent assistant, tasked with summarizing the following conversation."
SUMMARY_REQUEST = "<summarization_request>\nPlease summarize the conversation above.\n</summarization_request>"
AREAS = ("the parser", "the store", "the server", "the tests")

# In USD a million, at every hour. Each answer of the fake has 256 cached and 44 new tokens in its prompt.
RATES = {
    PRO: {"cache_hit": 10, "cache_miss": 100, "output": 0},
    f"second/{FLASH}": {"cache_hit": 1, "cache_miss": 10, "output": 0},
}
PRO_STEP, FLASH_STEP = 0.00696, 0.000696


def query(text, reminder=""):
    return user([{"type": "text", "text": f"{reminder}<user_query>\n{text}\n</user_query>"}])


def markup(name, *paths):
    invokes = "".join(
        f'<｜DSML｜invoke name="{name}">\n<｜DSML｜parameter name="path" string="true">{path}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n"
        for path in paths
    )
    return f"\n\n<｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls>"


def thoughts_in(request):
    return re.findall(r"(?s)<｜Assistant｜><think>(.*?)</think>", prompt_of(request))


def as_cursor_keeps(answer):
    """Without the reasoning and the <think> block, and with compact arguments."""
    for item in answer.calls:
        item["function"]["arguments"] = json.dumps(json.loads(item["function"]["arguments"]), separators=(",", ":"))
    return assistant(answer.text.rpartition("</think>")[2], *answer.calls)


class LongTask(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.second = FakeDeepSeek(real_rules)
        self.addCleanup(self.second.close)
        self.second.otherwise = self.explorer
        self.all_are_running = threading.Barrier(len(AREAS), timeout=30)
        prices = self.home / "prices.json"
        prices.write_text(json.dumps({"models": {model: {"peak": rates} for model, rates in RATES.items()}}))
        self.config.parent.mkdir()
        self.config.write_text(
            f"api_key: {KEY}\nsubagent_model: second/{FLASH}\nprices_path: {prices}\n"
            f"second.provider: deepseek\nsecond.base_url: {self.second.url}\nsecond.api_key: {SECOND_KEY}\n"
        )
        self.cursor = self.launch()

    def explorer(self, handler, request):
        """The four say and do the same, at the same moment. Only their thoughts differ."""
        area = next(area for area in AREAS if f"Explore {area}" in prompt_of(request))
        step = len(thoughts_in(request))
        self.all_are_running.wait()
        action = markup("Read", "README.md").replace("DSML｜", "DSML｜ ").replace("tool_calls", "calls")
        generate(handler, request, f"Step {step} in {area}.</think>{action if step < 2 else 'Nothing is wrong.'}")

    def ask(self, *messages, model=PRO, tools=TOOLS):
        answer = self.cursor.chat(*messages, model=model, tools=tools, headers=CURSOR)
        self.assertIsNone(answer.error)
        return answer

    def parent_step(self, chat, thought, action):
        self.deepseek.will(lambda handler, request: generate(handler, request, f"{thought}</think>{action}"))
        answer = self.ask(*chat)
        self.assertIn(thought, answer.text)  # The mirror.
        chat.append(as_cursor_keeps(answer))
        return answer.calls

    def subagent(self, task):
        chat = [system(), CONTEXT, query(f"Explore {json.loads(task['function']['arguments'])['path']}.", SUBAGENT)]
        while (answer := self.ask(*chat)).calls:
            chat += [as_cursor_keeps(answer), result(answer.calls[0])]
        return result(task, as_cursor_keeps(answer)["content"].strip())

    def summarise(self, chat, summary, model):
        """Of the turns, only the last stays."""
        self.deepseek.will(lambda handler, request: generate(handler, request, summary))
        answer = self.ask(system(SUMMARISER), user(f"{json.dumps(chat)}\n{SUMMARY_REQUEST}"), model=model, tools=...)
        self.assertEqual((answer.text, answer.reasoning), (summary, ""))
        self.assertTrue(prompt_of(self.deepseek.requests[-1]).endswith("<｜Assistant｜></think>"))
        last_turn = max(index for index, message in enumerate(chat) if message["role"] == "assistant")
        chat[2:last_turn] = [user(f"[Previous conversation summary]: {summary}")]

    def play(self):
        chat = [system(), CONTEXT, query("Find the bug.")]
        chat += map(result, self.parent_step(chat, "First a look. 東京 ", markup("Read", "README.md")))
        tasks = self.parent_step(chat, "Four areas, so four helpers.", markup("Task", *AREAS))
        with ThreadPoolExecutor(len(AREAS)) as pool:
            chat += pool.map(self.subagent, tasks)
        self.summarise(chat, "Four areas were explored.", model=PRO)
        chat += map(result, self.parent_step(chat, "Then it is in the docs.", markup("Read", "docs.md")))
        self.summarise(chat, "The docs were read.", model="gpt-4o-mini")  # Cursor may use a name of its own.
        self.parent_step(chat, "Found it.", "The docs are wrong.")

    def test_every_turn_keeps_its_exact_reasoning(self):
        self.play()
        parent = [thoughts_in(request) for request in self.deepseek.requests if request.get("tools")]
        self.assertEqual(
            parent, [[], ["First a look. 東京 "], ["Four areas, so four helpers."], ["Then it is in the docs."]]
        )
        for area in AREAS:
            requests = [request for request in self.second.requests if f"Explore {area}" in prompt_of(request)]
            thoughts = [f"Step {step} in {area}." for step in range(2)]
            self.assertEqual(list(map(thoughts_in, requests)), [[], thoughts[:1], thoughts])
            for earlier, later in pairwise(map(prompt_of, requests)):
                self.assertTrue(later.startswith(earlier))
        for provider, model, key in ((self.deepseek, PRO, KEY), (self.second, FLASH, SECOND_KEY)):
            self.assertEqual({request["model"] for request in provider.requests}, {model})
            self.assertEqual({headers["Authorization"] for headers in provider.headers}, {f"Bearer {key}"})

    def test_the_accounts_show_each_part_with_its_cost(self):
        self.play()
        self.assertEqual(self.cursor.stop(), 0)
        report = json.loads(self.run_command("stats", "--chats", "--json")[1])
        parts = [(chat["kind"], chat["model"], chat["steps"], round(chat["cost_usd"], 9)) for chat in report["chats"]]
        parent = ("chat", PRO, 4, round(4 * PRO_STEP, 9))
        subagent = ("subagent", f"second/{FLASH}", 3, round(3 * FLASH_STEP, 9))
        self.assertCountEqual(parts, [parent, *[subagent] * 4, *[("summary", PRO, 1, PRO_STEP)] * 2])
        self.assertAlmostEqual(report["total"]["cost_usd"], 6 * PRO_STEP + 12 * FLASH_STEP)
        self.assertEqual(report["total"]["missing"], 0)
        table = self.run_command("stats", "--chats")[1]
        self.assertEqual((table.count("sub-agent"), self.cursor.output.count("sub-agent")), (4, 12))
