"""Turns without an answer, thinking in circles, and refusals that would return with every message."""

import json
import random
import unittest

from deepseek_cursor_proxy.backends.completions.repairs.context import keep_cut
from deepseek_cursor_proxy.backends.completions.repairs.images import BROKEN_IMAGE_NOTE, IMAGE_NOTE, image_or_note
from deepseek_cursor_proxy.backends.completions.repairs.loops import drop_repeats, until_a_loop, without_loop
from deepseek_cursor_proxy.chat import Delta, Image, Memo, Message
from deepseek_cursor_proxy.clients.profiles import UNKNOWN
from deepseek_cursor_proxy.errors import UpstreamError
from deepseek_cursor_proxy.outcome import Outcome

from .support.client import CURSOR, assistant, result, user
from .support.deepseek import PASS_BACK, Say, Silence, call, error, event, overflow, raw_stream, refuse, simple_rules
from .support.harness import ProxyTest
from .support.pictures import PICTURES, PNG, data_url, image
from .support.stages import CALLER, planned

PASSAGE = "Wait, let me check that again. "


class NoAnswer(ProxyTest):
    def test_a_stream_goes_on_with_a_second_attempt_and_both_are_paid_for(self):
        self.headers = CURSOR
        self.deepseek.will(Say("First. ", ""), Say("Second.", "Done."))
        answer = self.chat()
        self.assertEqual(answer.text, "<think>\nFirst. Second.\n</think>\n\nDone.")
        self.assertEqual([choice["finish_reason"] for e in answer.events for choice in e["choices"]].count("stop"), 1)
        self.assertEqual(*self.deepseek.requests)
        self.assertLogged("output=82 .*asked again, because the model thought but gave no answer")
        self.assertEqual(self.restored(user(), answer.turn, user()), ["Second."])

    def test_the_reasoning_of_an_attempt_that_used_up_max_tokens_is_not_stored(self):
        self.deepseek.will(Say("Hm.", "", finish="length"), Say(None, "fix: typo"))
        answer = self.chat(max_tokens=500)
        for turn in (answer.turn, answer.turn | {"reasoning_content": answer.reasoning}):
            self.assertEqual(self.restored(user(), turn, user()), [""])

    def test_a_whole_reply_is_the_second_attempt_alone(self):
        self.deepseek.will(Say("First.", " \n"), Say("Second.", "Done."))
        answer = self.chat(stream=False)
        self.assertEqual((answer.reasoning, answer.text), ("Second.", "Done."))
        self.assertLogged("output=82 ")

    def test_it_is_asked_again_only_once(self):
        self.deepseek.otherwise = Say("Hm.", "")
        self.assertEqual((self.chat().finish, len(self.deepseek.requests)), ("stop", 2))
        self.assertLogged("asked again.*; the model gave no answer")

    def test_it_is_not_asked_again_where_silence_may_be_right(self):
        self.deepseek.otherwise = Say("Hm.", "")
        self.chat(stop=["END"])
        self.chat(user(), assistant("Done.", prefix=True))
        self.assertEqual(len(self.deepseek.requests), 2)

    def test_a_stop_sequence_may_leave_an_answer_wholly_empty(self):
        self.assertEqual(self.say(Say(None, ""), user(), stop=["\n"]).finish, "stop")
        self.assertEqual(len(self.deepseek.requests), 1)

    def test_a_second_attempt_that_is_refused_costs_nothing(self):
        self.deepseek.will(Say("Hm.", ""), refuse(402))
        self.chat()
        self.assertLogged(r" 402 .* cache=256/44 output=41 cost=\S+ chat=")

    def test_it_is_not_asked_again_with_repairs_off(self):
        self.start(repair_replies=False)
        self.say(Say("Hm.", ""), user())
        self.assertEqual(len(self.deepseek.requests), 1)

    def test_a_small_limit_that_thinking_used_up_is_asked_again_without_thinking(self):
        self.deepseek.will(Say("Hm.", "", finish="length"), Say(None, "fix: typo"))
        answer = self.chat(max_tokens=500, stream=False)
        self.assertEqual((answer.text, answer.finish), ("fix: typo", "stop"))
        second = self.deepseek.requests[1]
        self.assertEqual((second["thinking"], second["max_tokens"]), ({"type": "disabled"}, 500))
        self.assertNotIn("reasoning_effort", second)

    def test_thinking_that_the_client_asked_for_or_did_not_limit_is_not_taken_away(self):
        self.deepseek.otherwise = Say("Hm.", "", finish="length")
        for fields in (
            {"max_tokens": 500, "reasoning_effort": "low"},
            {"max_tokens": 500, "model": "deepseek-flash:max"},
            {},
        ):
            self.assertEqual(self.chat(**fields).finish, "length")
        self.assertEqual(len(self.deepseek.requests), 3)

    def test_an_answer_that_was_cut_off_gets_a_remark(self):
        for finish, remark in (
            ("length", "at the token limit"),
            ("content_filter", "content filter"),
            ("odd", "unknown reason odd"),
        ):
            self.assertEqual(self.say(Say("Hm.", "Half", finish=finish), user(), max_tokens=9).finish, finish)
            self.assertLogged(remark)


class Loops(unittest.TestCase):
    def passed_before_the_end(self, text):
        passed = 0
        try:
            for delta in until_a_loop(Delta(text[at : at + 50]) for at in range(0, len(text), 50)):
                passed += len(delta.reasoning)
        except UpstreamError:
            self.assertLess(len(without_loop(text[:passed])), passed / 2)
        return passed

    def test_a_short_or_a_long_passage_that_repeats_is_ended(self):
        long_passage = "".join(random.Random(1).choices("abc ", k=5000))
        for passage, most in (("?", 18_000), (PASSAGE, 18_000), (long_passage, 66_000)):
            self.assertLessEqual(self.passed_before_the_end("Start. " + passage * (100_000 // len(passage))), most)

    def test_a_table_a_log_or_a_hard_problem_is_never_ended(self):
        for text in (
            "".join(f"| {number} | 0 | 0 | 0 | pending |\n" for number in range(4000)),
            "".join(f"run {number}\n" + "test_case ... ok\n" * 800 for number in range(8)),
            "".join(f"{PASSAGE * 20}Case {number} fails. " for number in range(200)),
        ):
            self.assertEqual((self.passed_before_the_end(text), without_loop(text)), (len(text), text))

    def test_the_passage_is_kept_once(self):
        for opening in ("", "Start:"):
            for cut in (1, 7):
                self.assertEqual(without_loop((opening + PASSAGE * 3000)[:-cut]), opening + PASSAGE)


class LoopsThroughTheProxy(ProxyTest):
    LOOP = Say("Start:" + PASSAGE * 3000, "Never.", piece=1000)

    def test_a_loop_ends_in_an_error_and_its_repeats_are_not_sent_back(self):
        self.headers = CURSOR
        silence = Silence()
        # The loop is the last chunk before the silence, so the proxy cannot hang up while the fake is still writing.
        self.deepseek.will(Say(self.LOOP.reasoning, piece=30_000, after=2, then=silence))
        answer = self.chat()
        self.assertIn("kept repeating one passage", answer.error["message"])
        self.assertEqual((answer.is_done, answer.text[-11:], silence.hung_up.wait(5)), (False, "\n</think>\n\n", True))
        for turn in (answer.turn, answer.turn | {"reasoning_content": answer.reasoning}):
            self.assertEqual(self.restored(user(), turn, user()), ["Start:" + PASSAGE])

    def test_the_details_of_a_looping_turn_go_with_its_repeats(self):
        turn = Message("assistant", reasoning=self.LOOP.reasoning, memo=Memo(details="[{}]"))
        plan = planned({})._replace(messages=(turn,))
        self.assertEqual(drop_repeats(plan, Outcome("", CALLER, UNKNOWN, 0)).messages[0].memo.details, "")

    def test_with_repairs_off_a_loop_is_passed_on_and_sent_back_whole(self):
        self.start(repair_replies=False)
        turn = self.say(self.LOOP, user()).turn
        self.assertEqual(self.restored(user(), turn, user()), [self.LOOP.reasoning])


class Refusals(ProxyTest):
    def test_a_limit_that_overflows_the_context_is_lowered_to_the_room_that_is_left(self):
        self.deepseek.will(overflow(815_000, 384_000))
        self.assertEqual(self.sent(max_tokens=384_000)["max_tokens"], 233_576)
        self.assertLogged("sent again with max_tokens 233576")

    def test_a_chat_that_leaves_no_room_is_explained(self):
        self.deepseek.will(overflow(1_048_000, 64_000))
        self.assertRefused(self.chat(), 400, "/summarize")
        self.assertEqual(len(self.deepseek.requests), 1)

    def test_the_details_of_a_turn_go_with_its_reasoning_up_to_the_cut_and_no_further(self):
        turn = Message("assistant", reasoning="Hm.", is_restored=True, memo=Memo(details="[{}]"))
        plan = keep_cut(planned({})._replace(messages=(turn, turn), cut=0), Outcome("", CALLER, UNKNOWN, 0))
        self.assertEqual([(one.reasoning, one.memo.details) for one in plan.messages], [("", ""), ("Hm.", "[{}]")])

    def test_refusals_are_mended_five_times_at_most(self):
        self.deepseek.will(*(overflow(815_000 + step, 384_000) for step in range(6)))
        self.assertRefused(self.chat(max_tokens=384_000), 400, "815005 in the messages")

    def test_a_repair_never_raises_the_clients_limit(self):
        self.deepseek.will(overflow(815_000, 384_000))
        self.assertRefused(self.chat(max_tokens=233_576), 400, "maximum context length")

    def test_the_room_is_also_sent_if_the_client_sent_no_limit(self):
        self.deepseek.will(overflow(815_000, 384_000))
        self.assertEqual(self.sent()["max_tokens"], 233_576)

    def test_each_wording_for_missing_reasoning_is_tried_with_a_space_once(self):
        for words in (
            PASS_BACK,
            "thinking is enabled but reasoning_content is missing",
            "2 is missing reasoning_content",
        ):
            self.start()
            self.deepseek.requests.clear()
            self.deepseek.rules = lambda raw, words=words: words
            self.assertRefused(self.chat(user(), assistant("Unknown."), user()), 400, words)
            self.assertEqual(
                [request["messages"][1]["reasoning_content"] for request in self.deepseek.requests], ["", " "]
            )

    def test_a_refusal_is_not_mended_with_repairs_off(self):
        self.start(repair_replies=False)
        self.deepseek.will(overflow(815_000, 384_000))
        self.assertRefused(self.chat(max_tokens=384_000), 400, "maximum context length")

    def test_a_refusal_after_some_output_is_not_mended(self):
        late = b"data: %b\n\n" % json.dumps(error(PASS_BACK, code=400)).encode()
        self.deepseek.will(raw_stream(event({"content": "Half"}), late))
        self.assertIn(PASS_BACK, self.chat().error["message"])
        self.assertEqual(len(self.deepseek.requests), 1)

    def test_where_empty_reasoning_is_refused_a_space_is_sent_from_then_on(self):
        self.deepseek.rules = lambda raw: PASS_BACK if b'"reasoning_content":""' in raw else None
        for requests in (2, 3):
            self.assertEqual(self.restored(user(), assistant("Unknown."), user()), [" "])
            self.assertEqual(len(self.deepseek.requests), requests)

    def test_a_space_that_did_not_help_is_not_kept(self):
        self.deepseek.rules = lambda raw: PASS_BACK
        self.assertRefused(self.chat(user(), assistant("Unknown."), user()), 400, PASS_BACK)
        self.deepseek.rules = simple_rules
        self.assertEqual(self.restored(user(), assistant("Unknown."), user()), [""])

    def test_a_refusal_that_cannot_be_mended_says_how_to_go_on(self):
        for status, message, cause in (
            (400, "Content Exists Risk", "content filter"),
            (400, "Failed to download image from the link", "cannot use an image"),
            (404, "No endpoints found that support image input", "cannot use an image"),
            (413, "Request Entity Too Large", "earlier images"),
        ):
            self.deepseek.will(refuse(status, message))
            self.assertRegex(self.chat().error["message"], f"^{message} -- .*{cause}.*edit a message from before")

    def test_a_chat_that_old_screenshots_made_too_large_says_how_to_go_on(self):
        self.start(max_request_body_bytes=300)
        self.assertRefused(self.chat(user([image()] * 9)), 413, "earlier images, which are sent again")

    def test_a_damaged_image_becomes_the_same_note_on_every_request(self):
        item = call()
        turn = self.say(Say(calls=[item]), user(), model="deepseek-flash").turn
        for damaged in (PNG[:-9], b'<svg xmlns="http://www.w3.org/2000/svg"/>'):
            sent = self.sent(user(), turn, result(item, [image(damaged)]), user([image()]), model="deepseek-flash")
            self.assertEqual(sent["messages"][2:], [result(item, BROKEN_IMAGE_NOTE), user([image()])])
        self.assertLogged(r"1 damaged image became a note")


class Images(unittest.TestCase):
    def seen(self, url):
        return image_or_note(Image(url), "user")

    def test_a_whole_picture_is_sent_under_its_true_type(self):
        for kind, data in PICTURES.items():
            self.assertEqual(self.seen(data_url(data, "bmp")), Image(data_url(data, kind)))

    def test_a_picture_that_is_cut_anywhere_becomes_a_note(self):
        for kind, data in PICTURES.items():
            for length in range(len(data)):
                self.assertEqual(self.seen(data_url(data[:length], kind)), BROKEN_IMAGE_NOTE, (kind, length))

    def test_base64_without_its_padding_is_read(self):
        self.assertEqual(self.seen(data_url().rstrip("=")), Image(data_url()))

    def test_base64_that_is_cut_becomes_a_note(self):
        self.assertEqual(self.seen(data_url()[:43]), BROKEN_IMAGE_NOTE)

    def test_a_link_is_sent_unless_it_is_too_long(self):
        link = "https://example.com/a.png"
        self.assertEqual([self.seen(link), self.seen(link + "?" * 9000)], [Image(link), IMAGE_NOTE])
