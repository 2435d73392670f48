"""An agent's run outlives a break in thought and a provider's outage, with a fallback only if the user names one."""

import json
from unittest import mock

from deepseek_cursor_proxy.backends.completions import fallback
from deepseek_cursor_proxy.settings.schema import ProviderSettings

from .support.accounts import AccountsTest
from .support.client import CURSOR, KEY, OUTSIDE, assistant, result, system, tool, user
from .support.deepseek import Gate, Say, Silence, call, cut, end_early, event, raw_stream, refuse
from .support.loopback import free_port
from .support.makers import Thinks
from .support.pictures import image

BUSY = refuse(503, "Service is too busy.")
EMPTY_ACCOUNT = refuse(402, "Insufficient Balance")
SPARES_KEY = "sk-spare-0123456789abcdef"


def breaking(then=cut):
    return Say("Half a thought.", "Never.", after=3, then=then)


def lines_in(answer):
    return [line[8:-2] for line in answer.text.split("\n") if line.startswith("[Proxy: ")]


class Breaks(AccountsTest):
    def test_each_kind_of_break_in_thought_is_followed_by_an_attempt_that_continues_the_reply(self):
        for then in (cut, end_early, lambda handler: handler.chunk(event({}, "insufficient_system_resource"))):
            self.deepseek.will(breaking(then), Say("Whole.", "Done."))
            answer = self.chat(headers=CURSOR)
            self.assertRegex(answer.text, r"\A<think>\nHalf a tho\n\n\[Proxy: .*\n\nWhole.\n</think>\n\nDone.\Z")
            self.assertEqual(lines_in(answer), ["DeepSeek broke off, so the thinking starts afresh."])
            self.assertEqual((answer.reasoning, answer.is_done), ("Half a thoWhole.", True))
            self.assertEqual(len({chunk["id"] for chunk in answer.events}), 1)
            self.assertEqual(self.restored(user(), answer.turn, user(), headers=CURSOR), ["Whole."])
            self.assertNotIn("Proxy", json.dumps(self.deepseek.messages))

    def test_the_stored_reasoning_replaces_a_clients_copy_of_both_attempts(self):
        self.deepseek.will(breaking(), Say("Whole.", "Done."))
        answer = self.chat()
        self.assertEqual(answer.text, "Done.")
        for own, expected in ((answer.reasoning, "Whole."), ("My own notes.", "My own notes.")):
            self.assertEqual(self.restored(user(), assistant("Done.", reasoning_content=own), user()), [expected])

    def test_a_clients_reasoning_that_only_happens_to_end_in_ours_is_left_alone(self):
        self.say(Say("Whole.", "Done."), user())
        self.assertEqual(
            self.restored(user(), assistant("Done.", reasoning_content="Mine. Whole."), user()), ["Mine. Whole."]
        )

    def test_three_attempts_are_billed_and_counted_and_then_the_error_stands(self):
        self.deepseek.otherwise = breaking()
        answer = self.chat(headers=CURSOR)
        self.assertEqual((len(self.deepseek.requests), answer.is_done, len(lines_in(answer))), (3, False, 3))
        self.assertEqual((self.last()["is_estimate"], self.last()["tokens"][2]), (True, 3 * 3))

    def test_a_break_after_long_thinking_gets_a_new_deadline(self):
        self.start({"retry_budget": 0.2})
        self.deepseek.will(breaking(lambda handler: Gate().wait(0.3) or cut(handler)))
        self.assertTrue(self.chat().is_done)

    def test_after_any_text_or_piece_of_a_call_a_break_stays_an_error(self):
        for number, reply in enumerate((Say("Hm.", "\n\n\n\n\nSo."), Say("Hm.", calls=[call()])), 1):
            reply.after, reply.then = 3, cut
            self.deepseek.will(reply)
            self.assertEqual((self.chat().is_done, len(self.deepseek.requests)), (False, number))

    def test_if_no_later_attempt_begins_the_broken_thought_is_what_is_stored(self):
        self.deepseek.will(breaking(), refuse(400))
        answer = self.chat(headers=CURSOR)
        self.assertEqual(self.restored(user(), answer.turn, user(), headers=CURSOR), ["Half a tho"])


class Waiting(AccountsTest):
    def setUp(self):
        super().setUp()
        self.start({"retry_budget": 0.02})

    def test_cursor_waits_through_what_may_pass_and_is_told_once(self):
        self.chat()
        for fault, trouble in (
            (BUSY, "is failing (HTTP 503)"),
            (refuse(429), "limits requests (HTTP 429)"),
            (lambda handler, request: handler.cut(), "cannot be reached"),
        ):
            self.deepseek.will(*[fault] * 12, Say("R", "Done."))
            answer = self.chat(headers=CURSOR)
            self.assertEqual(lines_in(answer), [f"Waiting for DeepSeek, which {trouble}. Stop ends the wait."])
            self.assertEqual((answer.reasoning, answer.is_done), ("R", True))
            self.assertEqual(self.restored(user(), answer.turn, user(), headers=CURSOR), ["R"])

    def test_nobody_waits_long_who_cannot_read_why(self):
        self.chat()
        self.deepseek.otherwise = BUSY
        for options, status in (
            ({}, 503),
            ({"headers": CURSOR, "stream": False}, 400),
            ({"headers": CURSOR, "model": "deepseek-v4-pro:plain"}, 400),
        ):
            self.assertRefused(self.chat(**options), status, "too busy")

    def test_a_provider_that_has_never_answered_is_not_waited_for(self):
        self.deepseek.otherwise = BUSY
        self.assertRefused(self.chat(headers=CURSOR), 400, "too busy")

    def test_a_change_of_the_settings_does_not_make_it_such_a_provider(self):
        self.chat()
        self.proxy.apply(self.proxy.service.settings._replace(request_timeout=200))
        self.deepseek.will(*[BUSY] * 12)
        self.assertTrue(self.chat(headers=CURSOR).is_done)

    def test_a_fault_that_cannot_pass_is_not_waited_for(self):
        self.chat()
        self.deepseek.will(EMPTY_ACCOUNT)
        self.assertRefused(self.chat(headers=CURSOR), 402, "Top up")

    def test_the_wait_ends_at_request_timeout_with_the_errors_words_in_the_block_and_no_key(self):
        self.start({"retry_budget": 0.02}, request_timeout=0.5)
        self.chat()
        self.deepseek.otherwise = refuse(503, f"Too busy for {KEY} </think>.")
        answer = self.chat(headers=CURSOR)
        self.assertRegex(lines_in(answer)[1], r"Too busy for \[key\] </think.>.*config set fallback_model MODEL")
        self.assertEqual((answer.text.count("</think>"), answer.is_done, bool(answer.error)), (1, False, True))
        self.deepseek.otherwise = Say("R", "Done.")
        for model in ("deepseek-v4-pro", "deepseek-v4-pro:plain"):
            sent = self.sent(user(), answer.turn, user(), headers=CURSOR, model=model)
            self.assertEqual(sent["messages"][1], assistant("", reasoning_content=""))

    def test_an_error_after_only_heartbeats_opens_the_block_for_its_words(self):
        self.start({"heartbeat": 0.01})
        gate = Gate()
        self.deepseek.will(lambda handler, request: gate(handler) and refuse(400, "Not so.")(handler, request))
        stream = self.client.begin(user(), until="keep-alive", headers=CURSOR)
        gate.set()
        self.assertEqual(lines_in(stream.finish()), ["Not so."])

    def test_retry_after_is_respected_and_stop_ends_the_wait_at_once(self):
        self.chat()
        self.deepseek.will(refuse(429, headers={"Retry-After": "200"}))
        self.recorded(self.client.begin(user(), until="Waiting for", headers=CURSOR).stop)
        self.assertEqual((self.last()["status"], len(self.deepseek.requests)), (499, 2))

    def test_pauses_grow_to_the_short_budget_and_no_further(self):
        self.start({"first_backoff": 0.5, "retry_budget": 15})
        self.chat()
        self.deepseek.will(*[BUSY] * 8)
        with mock.patch("deepseek_cursor_proxy.system.cancellation.Cancellation.sleep") as sleep:
            self.chat(headers=CURSOR)
        for made, longest in zip(sleep.call_args_list, (0.5, 1, 2, 4, 8, 15, 15, 15), strict=True):
            self.assertTrue(0.75 * longest <= made.args[0] <= longest, made)

    def test_an_image_is_described_once_the_outage_is_over(self):
        self.start({"retry_budget": 0}, provider="deepseek")
        self.chat()
        self.deepseek.will(BUSY, BUSY, Say(None, "A picture."))
        self.assertTrue(self.chat(user([image()]), headers=CURSOR).is_done)
        self.assertIn("A picture.", self.deepseek.messages[0]["content"])

    def test_a_line_of_ours_does_not_claim_the_public_url_for_a_stranger(self):
        self.start({"retry_budget": 0.02}, provider="deepseek")
        self.chat()
        self.deepseek.will(BUSY, refuse(401))
        self.assertTrue(lines_in(self.chat(key="sk-stranger", headers=CURSOR | OUTSIDE)))
        self.assertTrue(self.chat(headers=CURSOR | OUTSIDE).is_done)


class Fallback(AccountsTest):
    def setUp(self):
        super().setUp()
        self.spare = self.another_provider()

    def start(self, limits=None, spares=None, **settings):
        added = {"openrouter": ProviderSettings(self.spare.url, None, SPARES_KEY, **spares or {})}
        defaults = {"provider": "deepseek", "access_token": (KEY,), "added": added}
        defaults["fallback_model"] = "openrouter/deepseek/deepseek-v4-pro"
        return super().start({"retry_budget": 0.05} | (limits or {}), **defaults | settings)

    def asked(self):
        return len(self.deepseek.requests), len(self.spare.requests)

    def test_it_gets_the_chat_anew_with_its_exact_reasoning_and_effort_and_says_so(self):
        first, second = call(), call()
        history = [system(), user()]
        history += [self.say(Say("R1", calls=[first]), *history, headers=CURSOR).turn, result(first)]
        self.deepseek.otherwise = BUSY
        self.spare.will(Say("R2", calls=[second]))
        answer = self.chat(*history, model="deepseek-v4-pro:low", headers=CURSOR)
        (sent,) = self.spare.requests
        self.assertEqual((sent["model"], sent["reasoning"]), ("deepseek/deepseek-v4-pro", {"effort": "low"}))
        self.assertEqual(sent["messages"][2], assistant("", first, reasoning="R1"))
        self.assertEqual(self.spare.headers[0]["Authorization"], f"Bearer {SPARES_KEY}")
        self.assertRegex(
            lines_in(answer)[-1], "^openrouter/deepseek/deepseek-v4-pro answers in place of deepseek-v4-pro"
        )
        self.assertEqual(answer.json["model"], "openrouter/deepseek/deepseek-v4-pro")
        self.assertGreater(len(self.deepseek.requests), 2)
        self.assertLogged("openrouter/deepseek/deepseek-v4-pro answered as the fallback")

    def test_a_whole_reply_names_it_too(self):
        self.deepseek.will(EMPTY_ACCOUNT)
        self.assertEqual(self.chat(stream=False).json["model"], "openrouter/deepseek/deepseek-v4-pro")

    def test_it_takes_over_at_once_if_waiting_cannot_help(self):
        for number, fault in enumerate(
            (
                EMPTY_ACCOUNT,
                refuse(429, "You have reached your weekly usage limit"),
                refuse(429, headers={"Retry-After": "99"}),
            ),
            1,
        ):
            self.start({"retry_budget": 15})
            self.deepseek.will(fault)
            self.assertEqual((self.chat().status, self.asked()), (200, (number, number)))

    def test_it_takes_over_from_a_host_that_cannot_be_reached(self):
        self.start(base_url=f"http://127.0.0.1:{free_port()}")
        self.assertEqual((self.chat().status, len(self.spare.requests)), (200, 1))

    def test_it_takes_over_from_a_provider_that_stays_silent(self):
        for silent in (Silence(), breaking(Silence())):
            self.start(request_timeout=0.5)
            self.deepseek.will(silent)
            self.assertEqual(self.chat().json["model"], "openrouter/deepseek/deepseek-v4-pro")

    def test_a_long_retry_after_of_the_first_does_not_hold_the_fallback_up(self):
        self.chat()
        self.deepseek.will(refuse(429, headers={"Retry-After": "200"}))
        self.spare.will(*[BUSY] * 8)  # It has never answered, and is waited for all the same.
        self.assertEqual((self.chat(headers=CURSOR).is_done, self.asked()), (True, (2, 9)))

    def test_a_round_that_goes_on_with_another_model_goes_to_that_model(self):
        self.start(spares={"fallback_model": "deepseek-flash"})
        self.deepseek.will(EMPTY_ACCOUNT)
        self.spare.will(Say("R1", calls=[item := call()]))
        answer = self.chat(user(), self.chat(user()).turn, result(item), model="openrouter/x")
        self.assertEqual((answer.json["model"], self.asked()), ("openrouter/x", (1, 2)))

    def test_a_tool_that_only_the_fallback_needs_renamed_keeps_its_reasoning(self):
        self.start(fallback_model="openrouter/moonshotai/kimi-k3")
        self.deepseek.will(EMPTY_ACCOUNT)

        def calls_the_tool(handler, request):
            Say("R1", calls=[call(request["tools"][0]["function"]["name"])])(handler, request)

        self.spare.will(calls_the_tool)
        answer = self.chat(user(), tools=[tool("21st_magic")])
        self.assertEqual(answer.calls[0]["function"]["name"], "21st_magic")
        self.chat(user(), answer.turn, result(answer.calls[0]), tools=[tool("21st_magic")])
        turn, sent_name = self.spare.messages[1], self.spare.requests[-1]["tools"][0]["function"]["name"]
        self.assertEqual((turn["reasoning"], turn["tool_calls"][0]["function"]["name"]), ("R1", sent_name))
        self.assertNotEqual(sent_name, "21st_magic")

    def test_a_short_fault_is_waited_out_without_it(self):
        self.start({"retry_budget": 15})
        self.deepseek.will(BUSY)
        self.assertEqual((self.chat().json["model"], self.asked()), ("deepseek-v4-pro", (2, 0)))

    def test_it_never_takes_a_faulty_request_or_a_begun_answer(self):
        self.deepseek.will(
            refuse(400, "Content Exists Risk"),
            refuse(400, "Prompt too long"),
            raw_stream(b'data: {"error":{"message":"Wrong key.","code":"401"}}\n\n'),
            raw_stream(b'data: {"error":{"message":"Bad field.","type":"invalid_request_error"}}\n\n'),
            refuse(401),
            Say("Hm.", "Half an answer.", after=3, then=cut),
        )
        for _ in range(6):
            self.assertIsNotNone(self.chat().error)
        self.assertEqual(self.asked(), (6, 0))

    def test_the_last_attempt_that_may_be_billed_is_the_fallbacks(self):
        self.start({"retry_budget": 15})
        self.deepseek.otherwise = breaking()
        self.assertEqual((self.chat().is_done, self.asked()), (True, (2, 1)))

    def test_each_provider_has_its_own_and_none_chains(self):
        self.spare.otherwise = BUSY
        self.assertRefused(self.chat(model="openrouter/x"), 503, "config set openrouter.fallback_model MODEL")
        third = self.another_provider()
        self.start(spares={"fallback_model": "deepseek-flash"})
        added = {
            **self.proxy.service.settings.added,
            "work": ProviderSettings(third.url, None, "sk-w", fallback_model="openrouter/x"),
        }
        self.start(added=added)
        third.otherwise = BUSY
        self.assertEqual((self.chat(model="work/private").status, self.deepseek.requests), (503, []))
        self.assertEqual(self.chat(model="openrouter/x").json["model"], "deepseek-flash")

    def test_a_caller_who_may_not_use_it_gets_the_first_error(self):
        self.start(access_token=())
        self.deepseek.will(EMPTY_ACCOUNT)
        answer = self.chat()
        self.assertRefused(answer, 402, "Insufficient Balance")
        self.assertEqual((self.spare.requests, "fallback" in answer.error["message"]), ([], False))
        self.assertLogged("fallback_model cannot be used: .* needs the token")

    def test_it_is_left_out_if_it_is_the_same_model_or_cannot_take_the_request(self):
        self.start(fallback_model="deepseek-flash")
        self.deepseek.will(EMPTY_ACCOUNT)
        self.assertEqual((self.chat(model="deepseek-flash").status, self.asked()), (402, (1, 0)))
        self.start(spares={"fallback_model": "deepseek-flash"})
        self.spare.will(EMPTY_ACCOUNT)
        self.assertEqual(self.chat(model="openrouter/glm-5.3", stop=list("abcdefghijklmnopq")).status, 402)
        self.assertLogged("fallback_model cannot be used: `stop`")

    def test_a_description_of_an_image_never_uses_it(self):
        self.deepseek.otherwise = EMPTY_ACCOUNT
        self.assertEqual(self.chat(user([image()])).status, 200)
        self.assertNotIn("data:image", json.dumps(self.spare.requests))

    def test_two_empty_accounts_are_each_asked_once_and_both_are_named(self):
        self.deepseek.otherwise = self.spare.otherwise = EMPTY_ACCOUNT
        answer = self.chat()
        self.assertRefused(answer, 402, "Its fallback, openrouter/deepseek/deepseek-v4-pro, has failed too")
        self.assertEqual(self.asked(), (1, 1))

    def test_while_both_are_down_cursor_waits_for_whichever_returns(self):
        self.chat()
        self.deepseek.will(*[BUSY] * 12, Say("R", "Back."))
        self.spare.otherwise = BUSY
        answer = self.chat(headers=CURSOR)
        self.assertEqual((answer.json["model"], answer.is_done, len(lines_in(answer))), ("deepseek-v4-pro", True, 1))
        self.assertTrue(self.spare.requests)

    def test_the_round_stays_there_and_the_users_next_message_tries_the_first_again_after_a_while(self):
        item, history = call(), [user()]
        self.deepseek.will(EMPTY_ACCOUNT)
        self.spare.will(Say("R1", calls=[item]))
        history += [self.chat(*history).turn, result(item)]
        self.chat(user("Another chat."))
        self.assertEqual(self.asked(), (1, 2))
        with mock.patch.object(fallback, "STAY_SECONDS", -1):
            self.spare.will(Say("R2", "Done."))
            history += [user("<system_reminder>x</system_reminder>")]
            history += [self.chat(*history).turn, user("More.")]
            self.assertEqual(self.asked(), (1, 3))
            self.assertEqual(self.restored(*history), ["R1", "R2"])
        self.chat(user("A third chat."))
        self.assertEqual(self.asked(), (3, 3))

    def test_a_round_stays_there_after_a_restart(self):
        self.deepseek.will(EMPTY_ACCOUNT)
        self.spare.will(Say("R1", calls=[item := call()]))
        turn = self.chat(user()).turn
        self.start()
        self.assertEqual((self.chat(user(), turn, result(item)).status, self.asked()), (200, (1, 2)))

    def test_the_first_is_tried_again_at_once_if_the_fallback_fails_in_any_way(self):
        self.deepseek.will(EMPTY_ACCOUNT)
        self.chat()
        self.spare.will(refuse(401))
        self.assertEqual((self.chat().json["model"], self.asked()), ("deepseek-v4-pro", (2, 2)))

    def test_one_users_empty_account_diverts_nobody_else(self):
        self.start(access_token=(KEY, "sk-other"))
        self.deepseek.will(EMPTY_ACCOUNT)
        self.chat()
        self.assertEqual(self.chat(key="sk-other").json["model"], "deepseek-v4-pro")

    def test_a_fallback_that_always_thinks_gets_empty_reasoning_on_every_turn(self):
        self.start(fallback_model="openrouter/moonshotai/kimi-k3")
        self.deepseek.will(EMPTY_ACCOUNT)
        self.chat(user(), assistant("Unknown."), user(), model="deepseek-v4-pro:nothink")
        self.assertEqual(self.spare.messages[1]["reasoning"], "")

    def test_signed_reasoning_stays_behind(self):
        self.start(spares={"fallback_model": "deepseek-v4-pro"})
        self.spare.will(Thinks("Signed.", calls=[item := call()], family="Claude"), EMPTY_ACCOUNT)
        claude = "openrouter/anthropic/claude-opus-5.5"
        self.chat(user(), self.chat(user(), model=claude).turn, result(item), model=claude)
        self.assertEqual(self.deepseek.messages[1], assistant("", item, reasoning_content="Signed."))
