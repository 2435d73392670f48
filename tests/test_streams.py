"""However a provider writes its stream, the client gets a regular one."""

import json
import unittest

from deepseek_cursor_proxy.backends.completions.stream import StreamReader, read_events
from deepseek_cursor_proxy.chat import Reply
from deepseek_cursor_proxy.errors import UpstreamError
from deepseek_cursor_proxy.models.families import DEEPSEEK
from deepseek_cursor_proxy.system.limits import MAX_REPLY_SIZE

from .support.client import user
from .support.deepseek import USAGE, Say, call, event, raw_stream
from .support.harness import ProxyTest
from .support.stages import ROUTE

DONE = b"data: [DONE]\n\n"
USAGE_ALONE = b"data: %b\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode()


def piece(arguments, **fields):
    function = {"name": fields.pop("name", None), "arguments": arguments}
    return event({"tool_calls": [{**fields, "function": function}]})


def read(*blocks, is_whole=False):
    reply = Reply()
    reply.notes = []
    reader = StreamReader(ROUTE, DEEPSEEK, is_whole, reply.notes.append)
    for deltas in (reader.read(blocks), reader.ending()):
        for delta in deltas:
            reply.add(delta)
    return reply


class Events(unittest.TestCase):
    def assertEvents(self, wire, expected):
        self.assertEqual(list(read_events(bytes([byte]) for byte in wire)), expected)
        for at in range(len(wire)):
            self.assertEqual(list(read_events([wire[:at], wire[at:]])), expected)

    def test_comments_and_other_fields_are_skipped(self):
        wire = ': hi\n\nevent: x\nid: 1\ndata:\n\ndata:{"a":"思\u2028考"}\n\ndata: [DONE]\n\ndata: {"b":1}\n\n'
        self.assertEvents(wire.encode(), [{"a": "思\u2028考"}, None])

    def test_a_byte_order_mark_is_skipped(self):
        self.assertEvents(b'\xef\xbb\xbfdata: {"a":1}\n\n', [{"a": 1}])

    def test_data_over_several_lines_is_one_event_with_any_line_ending(self):
        for ending in (b"\n", b"\r\n", b"\r"):
            self.assertEvents(b'data: {"a":\ndata: {"b":1}\ndata: }\n\n'.replace(b"\n", ending), [{"a": {"b": 1}}])

    def test_events_without_empty_lines_between_them_are_read(self):
        self.assertEvents(b'data: {"a":1}\ndata: {"b":2}', [{"a": 1}, {"b": 2}])


class Calls(unittest.TestCase):
    def calls(self, *pieces):
        return list(read(*pieces, event({}, "tool_calls")).turn().calls)

    def test_two_calls_with_one_index_are_two_calls(self):
        pieces = [piece("{", index=0, id="a", name="f"), piece("}", index=0)]
        pieces += [piece("[", index=0, id="b", name="g"), piece("]", index=0)]
        self.assertEqual(self.calls(*pieces), [("a", "f", "{}"), ("b", "g", "[]")])
        self.assertEqual(read(*pieces, event({}, "tool_calls")).notes, ["separated calls that had the same index"])

    def test_calls_with_one_index_and_no_ids_go_by_their_names(self):
        made = self.calls(piece("{}", index=0, name="f"), piece("[", index=0, name="g"), piece("]", index=0, name="g"))
        self.assertEqual([one[1:] for one in made], [("f", "{}"), ("g", "[]")])

    def test_calls_without_an_index_go_by_their_ids(self):
        pieces = [piece("{", id="a", name="f"), piece("[", id="b", name="g"), piece("]"), piece("}", id="a", name="f")]
        self.assertEqual(self.calls(*pieces), [("a", "f", "{}"), ("b", "g", "[]")])

    def test_interleaved_calls_are_numbered_from_zero(self):
        pieces = [piece("{", index=5, id="a", name="f"), piece("[", index=2, id="b", name="g")]
        self.assertEqual(
            self.calls(*pieces, piece("}", index=5), piece("]", index=2)), [("a", "f", "{}"), ("b", "g", "[]")]
        )

    def test_a_new_id_on_every_piece_is_still_one_call(self):
        self.assertEqual(
            self.calls(piece("{", index=0, id="a", name="f"), piece("}", index=0, id="b")), [("a", "f", "{}")]
        )

    def test_a_call_without_an_id_gets_one_and_a_late_name_is_kept(self):
        (made,) = self.calls(piece("{", index=0), piece("}", index=0, name="f"))
        self.assertRegex(" ".join(made), r"^call_00_[0-9a-f]{24} f \{\}$")

    def test_each_call_of_a_whole_reply_is_its_own(self):
        message = {"tool_calls": [{"index": 0, "function": {"name": name, "arguments": {"a": 1}}} for name in "fg"]}
        reply = read(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode(), is_whole=True)
        self.assertEqual([made[1:] for made in reply.turn().calls], [("f", '{"a":1}'), ("g", '{"a":1}')])


class Finishes(unittest.TestCase):
    def test_usage_and_done_after_a_cut_inside_a_call_are_no_finish(self):
        for arguments in ('{"patch": "*** Begin', ""):
            with self.assertRaisesRegex(UpstreamError, "before it was finished"):
                read(piece(arguments, index=0, id="call_1", name="edit"), USAGE_ALONE, DONE)
        for arguments in ('{"patch": "x"}', "{ }"):
            self.assertEqual(
                read(piece(arguments, index=0, id="call_1", name="edit"), USAGE_ALONE, DONE).finish, "tool_calls"
            )

    TEXT = event({"content": "Hi."})

    def test_text_usage_and_done_without_a_finish_reason_are_a_whole_answer(self):
        reply = read(self.TEXT, USAGE_ALONE, DONE)
        self.assertEqual((reply.finish, reply.usage, reply.notes), ("stop", USAGE, ["added the missing finish reason"]))

    def test_without_any_one_of_those_three_the_answer_is_broken(self):
        for blocks in ((self.TEXT, DONE), (self.TEXT, USAGE_ALONE), (event({"reasoning": "Hm."}), USAGE_ALONE, DONE)):
            with self.assertRaisesRegex(UpstreamError, "before it was finished"):
                read(*blocks)

    def test_a_running_count_of_usage_does_not_make_a_cut_answer_whole(self):
        counted = event({"content": "Hi"}, usage=USAGE)
        for blocks in ((counted, counted), (counted, self.TEXT)):
            with self.assertRaisesRegex(UpstreamError, "before it was finished"):
                read(*blocks, DONE)

    def test_the_finish_reason_is_a_standard_one_that_agrees_with_the_calls(self):
        called = piece("{}", index=0, id="a", name="f")
        for output, sent, expected in (
            (self.TEXT, "eos", "stop"),
            (self.TEXT, "tool_calls", "stop"),
            (called, "stop", "tool_calls"),
            (called, "max_tokens", "length"),
        ):
            reply = read(output, event({}, sent))
            self.assertEqual((reply.finish, reply.notes), (expected, [f"the finish reason {sent} became {expected}"]))

    def test_a_finish_after_each_call_is_passed_on_once_at_the_end(self):
        blocks = [block for id in "ab" for block in (piece("{}", id=id, name="f"), event({}, "tool_calls"))]
        deltas = StreamReader(ROUTE, DEEPSEEK, False).read([*blocks, USAGE_ALONE, USAGE_ALONE])
        self.assertEqual(
            [delta.finish or "call" for delta in deltas if delta.has_output], ["call", "call", "tool_calls"]
        )

    def test_a_failure_that_poses_as_a_finish_is_an_error(self):
        for finish, is_transient in (("abort", True), ("network_error", True), ("sensitive", False)):
            with self.assertRaisesRegex(UpstreamError, finish) as raised:
                read(self.TEXT, event({}, finish, usage=USAGE), DONE)
            self.assertEqual((raised.exception.transient, raised.exception.usage), (is_transient, USAGE))

    def test_a_value_of_the_wrong_type_is_an_error(self):
        for block in (event({"content": 5}), event({}, usage=[1]), piece("{}", index="0")):
            with self.assertRaisesRegex(UpstreamError, "not a chat completion"):
                read(block)

    def test_an_endless_whole_reply_is_an_error(self):
        with self.assertRaisesRegex(UpstreamError, "32 MiB"):
            read(bytes(MAX_REPLY_SIZE + 1), is_whole=True)


class ThroughTheProxy(ProxyTest):
    def test_text_beside_a_failed_finish_is_not_lost_and_the_answer_is_not_marked_whole(self):
        self.deepseek.will(raw_stream(event({"content": "Half"}, "abort"), DONE))
        answer = self.chat()
        self.assertEqual((answer.text, answer.finish, answer.is_done), ("Half", None, False))

    def ends_of(self, *replies, **request):
        self.deepseek.will(*replies)
        return [self.chat(**request).finish for _ in replies]

    UNFINISHED_TEXT = staticmethod(raw_stream(event({"content": "Half"}), USAGE_ALONE, DONE))

    def test_text_without_a_finish_reason_was_cut_if_its_model_is_known_to_send_one(self):
        self.assertEqual(self.ends_of(Say("", "Whole."), self.UNFINISHED_TEXT), ["stop", None])
        self.assertEqual(self.ends_of(self.UNFINISHED_TEXT, model="deepseek-flash"), ["stop"])

    def test_a_model_that_never_streams_a_finish_reason_after_text_is_served(self):
        self.assertEqual(self.ends_of(Say("", "Whole."), stream=False), ["stop"])
        replies = (Say("Hm.", calls=[call()]), self.UNFINISHED_TEXT, self.UNFINISHED_TEXT)
        self.assertEqual(self.ends_of(*replies), ["tool_calls", "stop", "stop"])

    def test_a_model_that_sends_a_finish_reason_only_after_streamed_text_is_served(self):
        calling = raw_stream(piece("{}", index=0, id="call_1", name="read_file"), USAGE_ALONE, DONE)
        whole = {"choices": [{"message": {"content": "Whole."}}], "usage": USAGE}
        replies = (Say("", "Whole."), calling, lambda handler, request: handler.reply(200, whole))
        self.assertEqual(self.ends_of(*replies), ["stop", "tool_calls", "stop"])

    def test_usage_that_comes_after_the_finish_is_put_on_it(self):
        answer = self.say(raw_stream(event({"content": "Hi."}, "stop"), USAGE_ALONE, DONE), user())
        self.assertEqual(
            (answer.text, answer.json["choices"][0]["finish_reason"], answer.json["usage"]), ("Hi.", "stop", USAGE)
        )

    def test_a_refusal_is_passed_on(self):
        pieces = [event({"refusal": "I can"}), event({"refusal": "not.", "annotations": None}, "stop")]
        answer = self.say(raw_stream(*pieces), user())
        self.assertEqual("".join(delta.get("refusal", "") for delta in answer.deltas), "I cannot.")
        self.assertEqual(len(self.deepseek.requests), 1)

    def test_logprobs_are_passed_on(self):
        chunk = {"choices": [{"delta": {"content": "Hi."}, "logprobs": {"content": [1]}, "finish_reason": "stop"}]}
        answer = self.say(raw_stream(b"data: %b\n\n" % json.dumps(chunk).encode()), user())
        self.assertEqual(answer.events[1]["choices"][0]["logprobs"], {"content": [1]})

    def test_a_whole_reply_to_a_streamed_request_is_streamed(self):
        reply = Say("Hm.", "Two.", [call(), call()])
        answer = self.say(lambda handler, request: handler.reply(200, reply.whole()), user())
        self.assertEqual((answer.is_done, answer.reasoning, answer.calls), (True, "Hm.", reply.calls))
