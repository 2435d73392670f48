"""What reaches the client when DeepSeek answers well, oddly, slowly or not at all."""

import json
import time
from contextlib import closing
from unittest import mock

from deepseek_cursor_proxy.clients.profiles import UNKNOWN
from deepseek_cursor_proxy.clients.request import parse_request
from deepseek_cursor_proxy.outcome import Outcome
from deepseek_cursor_proxy.system.cancellation import Cancellation
from deepseek_cursor_proxy.system.limits import MAX_LINE_BYTES

from .support.client import CURSOR, KEY, assistant, chat_body, user
from .support.deepseek import USAGE, Gate, Say, Silence, call, cut, end_early, event, raw_stream, refuse
from .support.harness import ProxyTest
from .support.loopback import eventually, free_port
from .support.stages import CALLER, NOTEBOOK

BUSY = refuse(503, "Service is too busy.", type="overloaded_error")
QUEUE_TIMEOUT = (
    "We were unable to start processing your request within the 900-second timeout limit. Please try again later."
)
QUEUED = json.dumps({"error": {"message": QUEUE_TIMEOUT}}).encode()


class Replies(ProxyTest):
    def test_the_form_that_every_client_accepts(self):
        answer = self.say(Say("Hm.", "Two.", [call(), call()]), user(), headers=CURSOR)
        self.assertEqual([delta.get("role") for delta in answer.deltas if "role" in delta], ["assistant"])
        self.assertIn("role", answer.deltas[0])
        self.assertNotIn("null", json.dumps(answer.deltas))
        self.assertEqual((answer.finish, answer.is_done), ("tool_calls", True))
        self.assertEqual([(item["choices"], item["usage"]) for item in answer.events if "usage" in item], [([], USAGE)])
        self.assertEqual(self.deepseek.headers[-1]["Authorization"], f"Bearer {KEY}")

    def test_a_reply_without_usage_has_none(self):
        for stream in (True, False):
            self.assertNotIn(b"usage", self.say(Say("", "Hi.", usage=None), user(), stream=stream, headers=CURSOR).body)

    def test_a_bug_is_a_500_and_its_details_are_in_the_log(self):
        bug = mock.patch("deepseek_cursor_proxy.pipeline.writer_for", side_effect=KeyError("oops"))
        with bug, self.assertLogs("deepseek_cursor_proxy.pipeline") as logs:
            self.assertRefused(self.chat(), 500, "has a bug")
        self.assertIn("KeyError: 'oops'", logs.output[0])

    def test_no_chunk_waits_for_a_later_one(self):
        gate = Gate()
        self.deepseek.will(Say("a</thi", "x", piece=6, after=2, then=gate))
        stream = self.client.begin(user(), until='"content":"<think>\\na</thi"', headers=CURSOR)
        gate.set()
        self.assertTrue(stream.finish().is_done)

    def test_an_overflow_keeps_deepseeks_wording_and_says_how_to_go_on(self):
        wording = "This model's maximum context length is 1048576 tokens. However, you requested 1051540 tokens"
        self.deepseek.will(refuse(400, wording))
        answer = self.chat(headers=CURSOR)
        self.assertRefused(answer, 400, "/summarize")
        self.assertTrue(answer.error["message"].startswith(wording))


class Retries(ProxyTest):
    def test_what_may_pass_is_tried_again(self):
        for fault in (
            BUSY,
            refuse(429),
            refuse(200, QUEUED),
            raw_stream(b": keep-alive\n\n", b"data: " + QUEUED + b"\n\n"),
            lambda handler, request: handler.cut(),
            Say("", ""),
        ):
            for stream in (True, False):
                self.deepseek.will(fault, Say("", "Fine."))
                self.assertEqual(self.chat(stream=stream).text, "Fine.")

    def test_a_full_queue_is_tried_again_even_if_its_error_has_the_type_of_a_faulty_request(self):
        self.deepseek.will(refuse(200, QUEUE_TIMEOUT, type="invalid_request_error"), Say("", "Fine."))
        self.assertEqual(self.chat().text, "Fine.")

    def test_a_providers_own_timeout_is_tried_again(self):
        self.deepseek.will(refuse(408), Say("", "Fine."))
        self.assertEqual(self.chat().text, "Fine.")

    def test_the_wait_before_an_attempt_does_not_count_towards_its_timeout(self):
        self.start({"retry_budget": 100})
        self.deepseek.will(BUSY)
        service, cancellation, outcome = self.proxy.service, Cancellation(), Outcome("", CALLER, UNKNOWN, 0)
        request = parse_request(json.dumps(chat_body([user()])).encode(), service.settings, CALLER)
        before_the_wait = cancellation.progress_at - 60
        cancellation.sleep = lambda seconds: setattr(cancellation, "progress_at", before_the_wait)
        with closing(
            service.backend.send(service.backend.choose(request, NOTEBOOK), NOTEBOOK, outcome, cancellation)
        ) as deltas:
            next(delta for delta in deltas if delta.has_output)
        self.assertEqual(list(outcome.notes), ["retried after 503"])
        self.assertGreater(cancellation.progress_at, before_the_wait)

    def test_cursor_gets_the_reason_in_a_400(self):
        self.deepseek.otherwise = BUSY
        answer = self.chat(headers=CURSOR)
        self.assertRefused(answer, 400, "too busy. -- The fault is at DeepSeek. Send the message again in a few")
        self.assertTrue(answer.error["message"].endswith("(HTTP 503)"))
        self.assertNotIn(b"overloaded_error", answer.body)
        self.assertRefused(self.chat(), 503, "Service is too busy.")
        self.assertLess(len(self.deepseek.requests), 16)

    def test_a_refused_connection_names_the_address(self):
        address = f"127.0.0.1:{free_port()}"
        self.start({"retry_budget": 0.02}, base_url=f"http://{address}")
        self.assertRefused(self.chat(headers=CURSOR), 400, f"Cannot reach {address}")
        self.assertRefused(self.chat(), 502, f"Cannot reach {address}")

    def test_refusals_are_final(self):
        for status, advice in ((400, "No."), (401, "Check the DeepSeek API key"), (402, "Top up")):
            self.deepseek.will(refuse(status))
            self.assertRefused(self.chat(), status, advice)
        self.assertEqual(len(self.deepseek.requests), 3)

    def test_cursor_gets_a_refused_key_in_a_status_whose_text_it_shows(self):
        self.deepseek.will(refuse(401))
        self.assertRefused(self.chat(headers=CURSOR), 400, "Check the DeepSeek API key")

    def test_retry_after_is_obeyed_or_passed_on(self):
        self.start({"retry_budget": 5})
        self.deepseek.will(refuse(429, headers={"Retry-After": "0.2"}))
        began = time.monotonic()
        self.assertIsNone(self.chat().error)
        self.assertGreaterEqual(time.monotonic() - began, 0.2)
        for value in ("60", "Fri, 31 Dec 2100 23:59:59 GMT"):  # Too long to wait, so the client is told.
            self.deepseek.will(refuse(429, headers={"Retry-After": value}))
            answer = self.chat()
            self.assertEqual(answer.status, 429)
            self.assertGreaterEqual(int(answer.headers["Retry-After"]), 60)

    def test_a_wait_that_would_count_as_a_stall_is_left_to_the_client(self):
        self.start({"retry_budget": 100}, request_timeout=20)
        self.deepseek.will(refuse(429, headers={"Retry-After": "30"}))
        self.assertEqual(self.chat().status, 429)

    def test_a_retry_after_that_makes_no_sense_is_ignored(self):
        self.deepseek.will(refuse(429, headers={"Retry-After": "soon"}))
        self.assertIsNone(self.chat().error)

    def test_a_gateways_html_becomes_a_json_error(self):
        self.start({"retry_budget": 0})
        self.deepseek.will(
            refuse(502, b"<html><style>p{}</style><h1>Bad\nGateway</h1></html>"), refuse(200, b"<p>Wi-Fi")
        )
        self.assertRefused(self.chat(), 502, "HTTP 502: Bad Gateway")
        self.assertRefused(self.chat(), 502, "not a chat completion")

    def test_an_empty_answer_is_an_error(self):
        self.deepseek.otherwise = Say("", "")
        self.assertRefused(self.chat(), 502, "empty answer")
        self.assertEqual(len(self.deepseek.requests), 2)
        self.assertLogged(" 502 .* output=82 ")

    def test_a_wait_between_two_attempts_ends_when_the_client_leaves_and_costs_nothing(self):
        self.start({"retry_budget": 100})
        self.deepseek.will(refuse(429, headers={"Retry-After": "60"}))
        connection = self.client.open("POST", "/v1/chat/completions", chat_body([user()]))
        eventually(lambda: any(outcome.notes for outcome in self.proxy.service.accountant.activity.running.copy()))
        connection.close()
        self.assertLogged(r" 499 .* missing=0 \| retried after 429")

    def test_a_broken_off_answer_counts_its_tokens(self):
        self.deepseek.will(Say("R", "Half", finish="insufficient_system_resource"))
        self.chat()
        self.assertLogged(" 503 .* output=41 ")

    def test_connections_are_reused_and_stale_ones_replaced(self):
        self.start({"retry_budget": 0})
        for stream in (True, False, True):
            self.sent(stream=stream)
        self.assertEqual(self.deepseek.accepted, 1)
        self.deepseek.drop_connections()
        self.sent()
        self.deepseek.will(lambda handler, request: handler.cut())  # Closed just as it was reused.
        self.sent()
        self.assertEqual(self.deepseek.accepted, 3)


class BrokenStreams(ProxyTest):
    headers = CURSOR

    def assertBroken(self, answer, words):
        self.assertEqual((answer.status, answer.finish, answer.is_done), (200, None, False))
        self.assertRegex(answer.text, rf"\A<think>\nHalf a tho\n\n\[Proxy: .*{words}.*\n+</think>\n\n\Z")
        self.assertIn(words, answer.error["message"])

    def test_a_break_after_some_text_is_an_error_and_is_not_retried(self):
        faults = (
            (cut, "broke"),
            (end_early, "before it was finished"),
            (lambda handler: handler.chunk(b"data: [DONE]\n\n"), "before it was finished"),
            (lambda handler: handler.chunk(b"data: " + QUEUED + b"\n\n"), "unable to start"),
            (lambda handler: handler.chunk(b'data: {"choi\n\n'), "cut short"),
            (lambda handler: handler.chunk(event({}, "insufficient_system_resource")), "broke off"),
            (lambda handler: handler.chunk(b"x" * (MAX_LINE_BYTES + 1)), "16 MiB"),
        )
        for then, words in faults:
            self.deepseek.will(Say("Hm.", "Half an answer.", after=3, then=then))
            answer = self.chat()
            self.assertEqual(
                (answer.text, answer.finish, answer.is_done), ("<think>\nHm.\n</think>\n\nHalf ", None, False)
            )
            self.assertIn(words, answer.error["message"])
        self.assertEqual(len(self.deepseek.requests), len(faults))

    def test_keep_alives_are_not_progress(self):
        def keep_alive(handler):
            for _ in range(500):
                handler.chunk(b": keep-alive\n\n" + event({"content": ""}))
                time.sleep(0.02)

        self.start({"heartbeat": 0.02}, request_timeout=0.4)
        self.deepseek.will(Say("Half a thought.", "x", after=3, then=keep_alive))
        answer = self.chat()
        self.assertBroken(answer, "stalled for 0.4 s")
        self.assertIn(b"\n: keep-alive\n\n", answer.body)

    def test_an_answer_may_take_longer_than_request_timeout_while_it_makes_progress(self):
        def slowly(handler):
            for _ in range(30):
                handler.chunk(event({"content": "."}))
                time.sleep(0.02)
            return True

        self.start(request_timeout=0.4)
        self.assertEqual(self.say(Say("", "", after=1, then=slowly), user()).text, "." * 30)

    def test_a_stall_before_any_output_has_its_own_status(self):
        self.start(request_timeout=0.05)
        for stream in (True, False):
            self.deepseek.will(Silence())
            self.assertRefused(self.chat(stream=stream, headers={"User-Agent": "curl"}), 504, "stalled")

    def test_a_long_wait_is_filled_with_comments(self):
        gate = Gate()
        self.start({"heartbeat": 0.01})
        self.deepseek.will(Say("", "Late.", after=0, then=gate))
        stream = self.client.begin(user(), until=": keep-alive\n\n: keep-alive\n\n")
        gate.set()
        self.assertEqual(stream.finish().text, "Late.")

    def test_a_cut_after_the_finish_reason_is_no_loss(self):
        answer = self.say(Say("R", "Whole.", after=-1, then=cut), user())
        self.assertEqual((answer.finish, answer.is_done), ("stop", True))
        self.assertEqual(self.restored(user(), assistant("Whole."), user()), ["R"])

    @mock.patch("deepseek_cursor_proxy.chat.MAX_REPLY_SIZE", 10)
    def test_an_endless_reply_is_stopped(self):
        self.deepseek.will(Say("Half a thought.", "x"))
        self.assertBroken(self.chat(), "The reply grew past")

    def test_stop_closes_a_silent_upstream(self):
        for stream in (True, False):
            silence = Silence()
            self.deepseek.will(silence)
            connection = self.client.open("POST", "/v1/chat/completions", chat_body([user()], stream=stream))
            self.assertTrue(silence.began.wait(5))
            connection.close()
            self.assertTrue(silence.hung_up.wait(5))
        self.assertLogged("(?s) 499 .* 499 ")
        self.assertEqual(len(self.deepseek.requests), 2)
