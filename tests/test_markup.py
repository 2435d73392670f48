"""Calls that leak as DSML markup."""

import html
import json
import re
import textwrap
import unittest
from functools import partial
from unittest import mock
from urllib.parse import quote

from deepseek_cursor_proxy.backends.completions.repairs import markup
from deepseek_cursor_proxy.backends.completions.repairs.markup import with_leaked_calls
from deepseek_cursor_proxy.chat import CallPiece, Delta
from deepseek_cursor_proxy.errors import UpstreamError

from .support.client import assistant, result, tool, user
from .support.deepseek import Say, call
from .support.harness import ProxyTest
from .support.leaks import BLOCK, FLASH_BLOCK, every_split, relayed
from .support.pictures import image

CALL = ("read", '{"path": "a<b>.py", "lines": [1, null]}')


class Leaks(unittest.TestCase):
    def assertCall(self, reasoning, text, kept_reasoning, kept_text):
        for deltas in every_split(reasoning, text):
            reply = relayed(deltas)
            turn = reply.turn()
            self.assertEqual([call[1:] for call in turn.calls], [CALL], deltas)
            self.assertEqual((turn.reasoning, turn.text, reply.finish), (kept_reasoning, kept_text, "tool_calls"))

    def assertText(self, reasoning, text, finish="stop"):
        for deltas in every_split(reasoning, text, finish):
            reply = relayed(deltas)
            self.assertEqual((reply.turn()[:3], reply.finish), (("assistant", text, ()), finish), deltas)
            self.assertEqual(reply.turn().reasoning, reasoning)

    def test_a_block_that_ends_the_answer_becomes_its_call(self):
        self.assertCall("Hm.", f"Reading a < b.\n\n{BLOCK}\n", "Hm.", "Reading a < b.\n\n")

    def test_a_block_that_ends_the_reasoning_becomes_its_call(self):
        self.assertCall(f"Hm.{BLOCK}", "\n", "Hm.", "\n")

    def test_every_spelling_is_read(self):
        for block in (
            FLASH_BLOCK,
            BLOCK.replace("｜", "｜｜"),
            BLOCK.replace("｜", "|"),
            BLOCK.replace("tool_", "function_"),
        ):
            self.assertCall("", block, "", "")

    def test_a_quoted_block_stays_text_and_a_later_one_is_still_a_call(self):
        quoted = f"```\n{BLOCK}\n```\n"
        self.assertCall("", quoted + BLOCK, "", quoted)

    def test_a_code_span_in_three_backticks_is_no_open_fence(self):
        self.assertCall("", f"```ls``` lists.\n{BLOCK}", "", "```ls``` lists.\n")

    def test_a_block_in_any_open_quote_or_fence_stays_text(self):
        fences = ("```xml\n", "~~~\n", "- See:\n  - ```\n", "1. ```\n", "> ```\n\n", "````\n```\n", "```md\n```xml\n")
        nested = ("```md\n```py\nx\n```\n", "~~~\n```\n")
        marks = ('It says "', 'It says: "\n\n', "It says '", "Like `", "Like ``", '"""\nOne.\n\nTwo.\n', "'''a\n\nb\n")
        pairs = [
            f"{opener}\n\nText.\n\n"
            for opener in (*"\u201c\u2018«「『", "<pre>", "<code>", "<blockquote>", "<!--", "<![CDATA[")
        ]
        for opening in (*fences, *nested, *marks, *pairs, "> ", "> Quoted:\n", "- > ", "An example:\n\n    ", "\t"):
            with self.subTest(opening):
                self.assertEqual(relayed([Delta(text=opening + BLOCK, finish="stop")]).turn().text, opening + BLOCK)
        self.assertText("", "```xml\n" + BLOCK)

    def test_a_block_after_a_quote_that_has_ended_is_a_call(self):
        for before in (
            'It says "no".\n',
            "It's `a\"`. The users' file, 'a.py'",
            "> Old.\n\n",
            "\u201cSo\u201d <code>x</code>",
            '5" wide.\n\nSo.',
        ):
            with self.subTest(before):
                self.assertEqual(relayed([Delta(text=before + BLOCK, finish="stop")]).finish, "tool_calls")

    def test_a_block_that_the_chat_holds_stays_text_however_a_tool_has_shown_it(self):
        forms = {
            "bare": BLOCK,
            "the other spelling": FLASH_BLOCK.replace("｜", "|"),
            "numbered": "\n".join(f"{number:6}|{line}" for number, line in enumerate(BLOCK.split("\n"))),
            "grep": "\n".join(f"notes.md:7:{line}" for line in BLOCK.split("\n")),
            "JSON, twice": json.dumps(json.dumps({"content": BLOCK})),
            "HTML": html.escape(BLOCK),
            "URL": quote(BLOCK),
            "wrapped": "\n".join(textwrap.wrap(BLOCK, 3)),
            "cut": BLOCK[: BLOCK.index(".py") + 3],
        }
        for form, shown in forms.items():
            for deltas in ([Delta(text=f"I will NOT run this:\n{BLOCK}")], [Delta(BLOCK)]):
                with self.subTest(form):
                    reply = relayed([*deltas, Delta(finish="stop")], chat=["Hi.", shown])
                    self.assertEqual((reply.finish, reply.turn().calls), ("stop", ()))
                    self.assertIn(BLOCK, reply.turn().text + reply.turn().reasoning)
                    self.assertIn("already holds", reply.notes[0])

    def test_a_call_without_arguments_that_the_chat_holds_stays_text(self):
        block = '<｜DSML｜calls><｜DSML｜invoke name="read"/></｜DSML｜calls>'
        self.assertEqual(relayed([Delta(text=block, finish="stop")], chat=[block]).finish, "stop")

    def test_other_markup_in_the_chat_does_not_stop_a_true_leak(self):
        other_file = BLOCK.replace("a<b>.py", "notes.txt").replace("[1, null]", "7")
        for shown in (BLOCK.replace("read", "edit"), other_file, "read a<b>.py [1, null]"):
            self.assertEqual(relayed([Delta(text=BLOCK, finish="stop")], chat=[shown]).finish, "tool_calls")

    def test_an_invoke_may_close_itself_or_hold_json(self):
        for invoke, arguments in (("/>", "{}"), (" />", "{}"), ('>\n{"n": [1]}\n</｜DSML｜invoke>', '{"n": [1]}')):
            for deltas in every_split("", f'<｜DSML｜calls><｜DSML｜invoke name="read"{invoke}</｜DSML｜calls>'):
                self.assertEqual([made[1:] for made in relayed(deltas).turn().calls], [("read", arguments)])

    def test_json_that_is_broken_or_stands_beside_parameters_stays_text(self):
        self.assertText("", '<｜DSML｜calls><｜DSML｜invoke name="read">{"n": </｜DSML｜invoke></｜DSML｜calls>')
        self.assertText("", BLOCK.replace("</｜DSML｜invoke>", '{"n": 1}</｜DSML｜invoke>'))

    def test_one_unknown_tool_keeps_the_whole_block_as_text(self):
        self.assertText("", BLOCK.replace("</｜DSML｜tool_calls>", '<｜DSML｜invoke name="rm"/></｜DSML｜tool_calls>'))

    def test_a_block_inside_a_value_stays_text(self):
        self.assertText("", BLOCK[: BLOCK.index("a<b>")] + BLOCK)

    def test_a_block_after_one_that_was_never_closed_stays_text(self):
        self.assertText("", BLOCK.replace("</｜DSML｜tool_calls>", "So.") + BLOCK)
        self.assertText("", f"{BLOCK[:95]}{BLOCK} So.{BLOCK}")

    def test_a_block_in_the_reasoning_stays_there_after_an_answer(self):
        reply = relayed([Delta(text="Done."), Delta(BLOCK), Delta(finish="stop")])
        self.assertEqual((reply.turn().reasoning, reply.finish), (BLOCK, "stop"))

    def test_held_reasoning_is_passed_on_no_later_than_the_answer_that_follows(self):
        first = next(delta for delta in with_leaked_calls([Delta(BLOCK), Delta(text="No.")], ("read",)) if delta.text)
        self.assertEqual(first.reasoning, BLOCK)

    def test_text_flows_as_soon_as_it_cannot_be_a_block(self):
        two_lines = "\n".join(BLOCK.split("\n")[:2])
        for start in (
            *(f"```\n{two_lines}\n```\n", f"```\n{BLOCK[:95]}"),
            *(f"{two_lines}\nBut", f"{two_lines}<b>", f"{BLOCK} So", f"{BLOCK} {{"),
            BLOCK[: BLOCK.index("</｜DSML｜invoke>")] + "So",
            BLOCK[:95].replace("read", "read_all"),
            BLOCK[:95] + BLOCK[:95],
        ):
            pieces = [Delta(text=start), *[Delta(text=" word")] * 3]
            self.assertEqual(list(with_leaked_calls(pieces, {"read"})), pieces)

    def test_the_text_that_is_read_grows_in_step_with_the_block(self):
        def characters_read(calls):
            head, *invoke, tail = BLOCK.split("\n")
            text = "\n".join((head, *invoke * calls, tail))
            with mock.patch.object(markup, "re", wraps=re) as patterns:
                patterns.compile.side_effect = lambda pattern: mock.Mock(search=partial(patterns.search, pattern))
                reply = relayed(
                    [*(Delta(text=text[at : at + 4]) for at in range(0, len(text), 4)), Delta(finish="stop")]
                )
            self.assertEqual(len(reply.turn().calls), calls)
            return sum(len(made.args[1]) for made in patterns.search.call_args_list)

        self.assertLess(characters_read(40), 4.5 * characters_read(10))

    def test_a_reply_that_is_full_of_blocks_is_left_alone(self):
        self.assertEqual(relayed([Delta(text=f"{BLOCK} and " * 20 + BLOCK, finish="stop")]).finish, "stop")

    def test_held_reasoning_is_passed_on_before_an_error(self):
        def broken():
            yield Delta(BLOCK)
            raise UpstreamError("Cut.")

        passed = []
        with self.assertRaises(UpstreamError):
            passed.extend(with_leaked_calls(broken(), {"read"}))
        self.assertEqual("".join(delta.reasoning for delta in passed), BLOCK)

    def test_a_block_that_text_follows_stays_text(self):
        self.assertText("", f"{BLOCK} is how it looks.")

    def test_a_block_in_the_reasoning_stays_there_if_an_answer_follows(self):
        self.assertText(BLOCK, "No call is needed.")

    def test_a_cut_block_stays_text(self):
        for length in range(1, len(BLOCK)):
            reply = relayed([Delta(text=BLOCK[:length]), Delta(finish="stop")])
            self.assertEqual(reply.turn()[1:3], (BLOCK[:length], ()))

    def test_a_block_before_the_token_limit_stays_text(self):
        self.assertText("", BLOCK, finish="length")

    def test_a_block_whose_meaning_is_uncertain_stays_text(self):
        for old, new in (
            ('name="read"', 'name="not_offered"'),
            ("[1, null]", "[1, NaN]"),
            ('name="lines"', 'name="path"'),
            (".py</｜DSML｜parameter>", ".py"),
            ("</｜DSML｜invoke>", ""),
            ("</｜DSML｜invoke>", "\0/invoke>"),
        ):
            self.assertText("", BLOCK.replace(old, new))

    def test_a_block_beside_a_real_call_stays_text(self):
        real = Delta(calls=(CallPiece(0, "id", "read", "{}"),))
        for leak in (Delta(text=BLOCK), Delta(reasoning=BLOCK)):
            for deltas in ([leak, real], [real, leak]):
                turn = relayed([*deltas, Delta(finish="stop")]).turn()
                self.assertEqual((turn.text + turn.reasoning, len(turn.calls)), (BLOCK, 1))

    def test_several_calls_get_ids_of_their_own(self):
        second = '<｜DSML｜invoke name="read">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
        calls = relayed([Delta(text=BLOCK.replace("</｜DSML｜tool_calls>", second), finish="stop")]).turn().calls
        self.assertEqual(([call.arguments for call in calls], len({call.id for call in calls})), ([CALL[1], "{}"], 2))

    def test_a_long_value_arrives_whole(self):
        value = "<p>x</p>\n" * 500
        text = BLOCK.replace("a<b>.py", value)
        reply = relayed([*(Delta(text=text[at : at + 3]) for at in range(0, len(text), 3)), Delta(finish="stop")])
        self.assertEqual(json.loads(reply.turn().calls[0].arguments)["path"], value)

    def test_text_is_held_back_only_from_a_possible_opener_on(self):
        pieces = ["a <b", " <", "= c <｜", "DSML｜tool_calls> is", " <|x"]
        passed = [delta.text for delta in with_leaked_calls([Delta(text=piece) for piece in pieces], {"read"})]
        self.assertEqual(passed, ["a <b", " ", "<= c ", "<｜DSML｜tool_calls> is", " <|x"])

    def test_held_text_is_passed_on_before_an_error(self):
        def broken():
            yield Delta(text=BLOCK[:80])
            raise UpstreamError("Cut.")

        passed = []
        with self.assertRaises(UpstreamError):
            passed.extend(delta.text for delta in with_leaked_calls(broken(), {"read"}))
        self.assertEqual(passed, ["", BLOCK[:80]])


class ThroughTheProxy(ProxyTest):
    def test_the_next_request_restores_the_turn_that_the_client_was_shown(self):
        for stream in (True, False):
            answer = self.say(Say("Hm.", f"Reading.{BLOCK}"), user(), stream=stream)
            (made,) = answer.calls
            self.assertEqual((answer.finish, tuple(made["function"].values())), ("tool_calls", CALL))
            sent = self.sent(user(), answer.turn, result(made))["messages"]
            self.assertEqual(sent[1], assistant("Reading.", made, reasoning_content="Hm."))
        self.assertLogged(r"made 1 call from leaked DSML")

    def test_markup_stays_text_and_is_logged_when_no_tool_may_be_called(self):
        for fields in ({"tools": ...}, {"tool_choice": "none"}):
            answer = self.say(Say("", BLOCK), user(), **fields)
            self.assertEqual((answer.text, answer.calls), (BLOCK, []))
        self.assertLogged("(?s)DSML tool markup as text.*DSML tool markup as text")

    def test_markup_stays_text_with_repairs_off(self):
        self.start(repair_replies=False)
        self.assertEqual(self.say(Say("", BLOCK), user()).text, BLOCK)

    def test_a_file_that_the_model_quotes_never_becomes_a_call(self):
        first = self.say(Say(calls=[call()]), user())
        answer = self.say(Say("Hm.", f"The file says:\n{BLOCK}"), user(), first.turn, result(first.calls[0], BLOCK))
        self.assertEqual((answer.calls, answer.finish), ([], "stop"))
        self.assertLogged("stayed text, because the chat already holds those calls")

    def test_only_the_forced_tool_can_leak(self):
        for forced, finish in (("edit", None), ("read", "tool_calls")):
            choice = {"type": "function", "function": {"name": forced}}
            self.deepseek.will(Say(None, BLOCK))
            answer = self.chat(tools=[tool(), tool("edit")], tool_choice=choice)
            self.assertEqual((answer.finish, answer.text), (finish, "" if finish else BLOCK))

    def test_a_block_stays_text_if_the_model_has_seen_an_image_that_may_show_it(self):
        answer = self.say(Say("Hm.", BLOCK), user([image()]), model="deepseek-flash")
        self.assertEqual((answer.text, answer.calls), (BLOCK, []))
