"""Output is bounded, and never holds anything up."""

import io
import json
import logging
import os
import stat
import sys
import tempfile
import threading
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from deepseek_cursor_proxy.system import terminal

from .support.harness import posix_only
from .support.loopback import eventually

log = logging.getLogger("deepseek_cursor_proxy.test")


class Blocked(io.StringIO):
    """A console in which text is selected."""

    def __init__(self):
        super().__init__()
        self.entered, self.released = threading.Event(), threading.Event()

    def write(self, text):
        self.entered.set()
        self.released.wait(20)
        return super().write(text)


class OutputTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "logs", "proxy.log")
        self.screen = io.StringIO()
        for patch in (
            mock.patch.multiple(sys, stdout=self.screen, stderr=self.screen),
            mock.patch.object(logging.root, "handlers", []),
        ):
            patch.start()
            self.addCleanup(patch.stop)
        self.addCleanup(logging.root.setLevel, logging.root.level)
        terminal.set_up()


class Lines(OutputTest):
    def test_a_value_cannot_forge_a_line_or_move_the_cursor(self):
        log.warning("model %s", "a\n12:00:00 b\x1b[2J")
        self.assertRegex(self.screen.getvalue(), r"\A\d\d:\d\d:\d\d WARNING model a\\n12:00:00 b\\x1b\[2J\n\Z")

    def test_a_wide_space_in_a_path_is_shown_as_it_is(self):
        terminal.say("C:\\我的\u3000文件")
        self.assertEqual(self.screen.getvalue(), "C:\\我的\u3000文件\n")

    def test_a_value_of_5_mb_is_cut_and_the_advice_after_it_stays(self):
        log.info("The type %s is unknown. Remove it.", "x" * 5_000_000)
        terminal.say("y" * 5_000_000)
        self.assertLess(len(self.screen.getvalue()), 10_000)
        self.assertRegex(self.screen.getvalue(), r"The type x+ \[4,996,032 characters left out\] x+ is unknown. Remove")

    def test_a_traceback_is_cut_too(self):
        try:
            raise KeyError("x" * 5_000_000)
        except KeyError:
            log.exception("A bug:")
        self.assertRegex(self.screen.getvalue(), r"ERROR A bug:\nTraceback")
        self.assertLess(len(self.screen.getvalue()), 20_000)

    def test_a_line_that_the_user_asked_for_stays_whole(self):
        log.info("request: %s", "x" * 50_000, extra=terminal.UNCUT)
        self.assertIn("x" * 50_000, self.screen.getvalue())

    def test_json_stays_whole_and_holds_nothing_that_a_terminal_would_obey(self):
        value = {"advice": "余额不足。请充值。" * 2000 + "\x1b[2J\x7f\u202e"}
        terminal.say_json(value)
        self.assertEqual(json.loads(self.screen.getvalue()), value)
        self.assertTrue(self.screen.getvalue().replace("\n", "").isprintable())

    def test_a_character_that_the_code_page_lacks_is_escaped(self):
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="cp1252")) as stream:
            terminal.set_up()
            terminal.say("é用")
        self.assertEqual(stream.buffer.getvalue().strip(), b"\xe9\\u7528")


class Background(OutputTest):
    def test_lines_of_both_streams_arrive_in_order(self):
        with terminal.deferred_output(20):
            terminal.say("one")
            log.info("two")
            print("three")
        self.assertRegex(self.screen.getvalue(), r"\Aone\n\S+ two\nthree\n\Z")

    def test_a_blocked_console_holds_up_neither_a_line_nor_the_end(self):
        console = Blocked()
        with redirect_stderr(console), terminal.deferred_output(0.01):
            log.info("one")
            log.info("two")
        self.assertEqual(console.getvalue(), "")
        console.released.set()
        eventually(lambda: "two" in console.getvalue())

    def test_what_does_not_fit_is_dropped_with_one_notice(self):
        console, backlog = Blocked(), terminal.Backlog(limit=4)
        backlog.add(console, "a\n")
        console.entered.wait(20)
        for letter in "bcdef":
            backlog.add(console, f"{letter}\n")
        console.released.set()
        eventually(lambda: "missing" in console.getvalue())
        backlog.add(console, "g\n")
        backlog.close(20)
        self.assertRegex(console.getvalue(), r"\Aa\nb\nc\nSome lines are missing here.*\ng\n\Z")

    def test_a_missing_stream_does_not_stop_the_other(self):
        with redirect_stdout(None), terminal.deferred_output(20):
            terminal.say("lost")
            log.info("kept")
        self.assertRegex(self.screen.getvalue(), r"\A\S+ kept\n\Z")

    def test_a_broken_pipe_does_not_stop_the_other_stream(self):
        with redirect_stdout(mock.Mock(**{"write.side_effect": BrokenPipeError})), terminal.deferred_output(20):
            terminal.say("lost")
            log.info("kept")
        self.assertRegex(self.screen.getvalue(), r"\A\S+ kept\n\Z")


class LogFile(OutputTest):
    def texts(self):
        return {path.name: path.read_text(encoding="utf-8") for path in self.path.parent.iterdir()}

    def test_it_gets_all_output_and_log_lines_have_a_date(self):
        terminal.set_up(self.path)
        terminal.say("用户")
        log.info("logged")
        print("error: printed", file=sys.stderr)
        self.assertRegex(self.texts()["proxy.log"], r"\A用户\n\d{4}-\d\d-\d\d \S+ logged\nerror: printed\n\Z")
        self.assertEqual(self.screen.getvalue(), "")

    def test_only_the_newest_two_files_are_kept(self):
        file = terminal.LogFile(self.path, limit=4)
        for letter in "abcde":
            file.write(f"{letter}\n")
        self.assertEqual(self.texts(), {"proxy.log.1": "c\nd\n", "proxy.log": "e\n"})

    def test_it_stays_bounded_while_a_viewer_has_it_open(self):
        file = terminal.LogFile(self.path, limit=4)
        file.write("old\n")
        with self.path.open("rb"):
            file.write("new\n")
        self.assertEqual(self.texts()["proxy.log"], "new\n")

    @posix_only
    def test_it_is_private(self):
        terminal.LogFile(self.path).write("a token")
        self.assertEqual(stat.S_IMODE(os.stat(self.path).st_mode), 0o600)
