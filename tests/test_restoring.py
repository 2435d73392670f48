"""The core fix: a turn gets its own reasoning back, exactly, whatever the client did to the history."""

import json

from .support.client import CURSOR, assistant, result, system, tool, user
from .support.deepseek import Gate, Say, Silence, call, event, raw_stream
from .support.harness import ProxyTest
from .support.loopback import eventually

R1 = '  First: read "a.py".\n改成加号 🙂\u2028\x00 \n'
OPENING = (system(), user("<user_info>Monday</user_info>"), user("<user_query>Fix the bug.</user_query>"))


def renamed(item, id):
    return {**item, "id": id}


def with_arguments(item, arguments):
    return call(item["function"]["name"], arguments, item["id"])


class Survives(ProxyTest):
    def setUp(self):
        super().setUp()
        self.call = call("read", '{"path": "ü.py", "limit": 5.0}')
        self.turn = self.say(Say(R1, "Reading.\n", [self.call]), *OPENING).turn
        self.tail = (self.turn, result(self.call))

    def test_report_1_a_tool_call_also_after_a_restart(self):
        expected = assistant("Reading.\n", self.call, reasoning_content=R1)
        self.assertEqual(self.sent(*OPENING, *self.tail)["messages"][3], expected)
        self.start()
        self.assertEqual(self.sent(*OPENING, *self.tail)["messages"][3], expected)

    def test_report_2_a_plain_answer_streamed_or_not(self):
        for stream in (True, False):
            done = self.say(Say(f"R2 {stream}", f"Done, {stream}."), *OPENING, *self.tail, stream=stream).turn
            self.assertEqual(self.restored(*OPENING, *self.tail, done, user("Now b.py")), [R1, f"R2 {stream}"])

    def test_report_6_edits_to_what_came_before(self):
        done = self.say(Say("R2", "Done."), *OPENING, *self.tail).turn
        tail = (*self.tail, done, user("Thanks"))
        cases = {
            "plan mode": ([system("You <plan_mode_guardrails/> plan."), *OPENING[1:], *tail], {"tools": [tool("ask")]}),
            "new date": ([system(), user("<user_info>Tuesday</user_info>"), OPENING[2], *tail], {}),
            "summary": ([system(), user("[Previous conversation summary] ..."), *tail], {}),
            "pruned result": ([*OPENING, self.turn, result(self.call, "[pruned]"), *tail[2:]], {}),
            "model": ([*OPENING, *tail], {"model": "deepseek-flash"}),
            "effort": ([*OPENING, *tail], {"reasoning_effort": "max"}),
        }
        for name, (messages, fields) in cases.items():
            with self.subTest(name):
                self.assertEqual(self.restored(*messages, **fields), [R1, "R2"])

    def test_report_6_but_never_for_another_key(self):
        self.assertMiss(*OPENING, *self.tail, key="sk-someone-else")

    def test_report_8_reserialised_arguments_go_up_as_deepseek_wrote_them(self):
        compact = with_arguments(self.call, '{"limit":5,"path":"\\u00fc.py"}')
        for opening in (OPENING, OPENING[1:]):
            sent = self.sent(*opening, assistant("\n\nReading.", compact), result(compact))["messages"]
            self.assertEqual(sent[-2], assistant("Reading.\n", self.call, reasoning_content=R1))

    def test_rewritten_ids_and_then_an_edited_prompt(self):
        theirs = renamed(self.call, "toolu_01AbCdEfGhIjKlMnOpQrStUv")
        tail = (assistant("Reading.", theirs), result(theirs))
        self.assertMiss(*OPENING[1:], *tail)
        self.assertEqual(self.restored(*OPENING, *tail, model="deepseek-flash"), [R1])
        self.assertEqual(self.deepseek.messages[3]["tool_calls"], [theirs])
        self.assertEqual(self.restored(*OPENING[1:], *tail), [R1])

    def test_other_arguments_or_another_tool_are_another_turn(self):
        for other in (with_arguments(self.call, '{"path":"b.py"}'), call("write", id=self.call["id"])):
            self.assertMiss(*OPENING, assistant("Reading.", other), result(other))

    def test_edited_text_is_kept(self):
        sent = self.sent(*OPENING, assistant("Something else.", self.call), result(self.call))
        self.assertEqual(sent["messages"][3], assistant("Something else.", self.call, reasoning_content=R1))

    def test_the_clients_own_reasoning_stands_unless_blank_or_merely_trimmed(self):
        for theirs, expected in (("Mine.", "Mine."), (" ", R1), ("", R1), (None, R1), (R1.strip(), R1)):
            turn = {**self.turn, "reasoning_content": theirs}
            self.assertEqual(self.restored(*OPENING, turn, result(self.call)), [expected])


class EmptyReasoning(ProxyTest):
    def test_report_3_is_a_hit(self):
        for reasoning in ("", None):
            item = call()
            answer = self.say(Say(reasoning, calls=[item]), user())
            self.assertEqual(answer.text, "")
            for content in (None, "", []):
                self.assertEqual(self.restored(user(), assistant(content, item), result(item)), [""])

    def test_deepseeks_mark_needs_no_record(self):
        item = call(id="call_00_ET_h52SH2zTlL7hGSssJxIz2435")
        self.assertEqual(self.restored(user(), assistant("", item), result(item)), [""])

    def test_an_unknown_plain_answer(self):
        self.assertEqual(self.restored(user(), assistant("By another model."), user()), [""])


class NeverWrong(ProxyTest):
    def test_report_9_parallel_chats_with_the_same_answer(self):
        for name in "AB":
            self.say(Say(name, "Done."), system(), user(f"Task {name}"))
        for name in "AB":
            for prompt in (system(), system("Plan.")):
                self.assertEqual(self.restored(prompt, user(f"Task {name}"), assistant("Done."), user()), [name])
        self.assertEqual(self.restored(system(), user("Task C"), assistant("Done."), user()), [""])

    def test_report_9_ids_that_are_only_counters(self):
        for id in ("call_0", "functions.getLibraryDocumentation:1"):
            item = call(id=id)
            for name in "AB":
                self.say(Say(name, calls=[item]), system(), user(f"{id} {name}"))
            for name in "AB":
                messages = (system("Plan."), user(f"{id} {name}"), assistant("", item), result(item))
                self.assertEqual(self.restored(*messages), [name])
            self.assertMiss(system(), user(f"{id} C"), assistant("", item), result(item))

    def test_report_9_two_chats_that_share_two_short_answers(self):
        self.say(Say("Dangerous.", "OK."), user("Clean up."), assistant("Done."), user("Drop the table."))
        poem = (user("Write a poem."), assistant("Done."), user("Make it rhyme."), assistant("OK."), user())
        self.assertEqual(self.restored(*poem), ["", ""])

    def test_an_image_that_cursor_has_re_encoded_or_dropped(self):
        def asked(*data):
            return user(
                ["What is this?", *({"type": "image_url", "image_url": f"data:image/png;base64,{d}"} for d in data)]
            )

        self.say(Say("Whiskers.", "A cat."), asked("AAAA"))
        for question in (asked("BBBB"), asked()):
            self.assertEqual(self.restored(question, assistant("A cat."), user()), ["Whiskers."])

    def test_a_turn_with_nothing_in_it_matches_only_at_its_place(self):
        self.say(Say("Elsewhere.", ""), system("A"), user())
        self.assertEqual(self.restored(system("A"), user(), assistant(""), user()), ["Elsewhere."])
        self.assertEqual(self.restored(system("B"), user(), assistant(""), user()), [""])

    def test_an_empty_turn_is_no_piece_of_the_one_before(self):
        item = call()
        self.say(Say("R1", calls=[item]), user())
        chat = (system(), user(), assistant("", item), result(item), assistant("", reasoning_content="R2"), user())
        self.assertEqual(self.restored(*chat), ["R1", "R2"])

    def test_a_space_inside_an_argument_makes_another_turn(self):
        self.say(Say("R", "Cleaning.", [call("run", '{"cmd": "rm my dir"}')]), user())
        other = call("run", '{"cmd": "rm mydir"}')
        self.assertMiss(user(), assistant("Cleaning.", other), result(other))

    def test_a_repeated_text_block(self):
        text = self.say(Say("Easy.", "Done."), user()).text
        self.sent(user(), assistant([{"type": "text", "text": text}] * 2), user())
        self.assertEqual(self.deepseek.messages[1], assistant("Done.", reasoning_content="Easy."))

    def test_turns_that_a_client_has_merged_go_up_as_they_were(self):
        one, two, three = call(), call(), call()
        first = (assistant("First.", one, two), result(one), result(two))
        self.say(Say("R1", "First.", [one, two]), user())
        self.say(Say("R2", "Second.", [three]), user(), *first)
        exact = self.sent(user(), *first, assistant("Second.", three), result(three))["messages"]
        results = (result(one), result(two), result(three))
        self.assertEqual(self.sent(user(), assistant("First.\nSecond.", one, two, three), *results)["messages"], exact)
        self.assertEqual(self.restored(user(), assistant("Edited.", one, two, three), *results), ["R1", "R2"])
        self.assertEqual(self.deepseek.messages[1]["content"], "Edited.")

    def test_with_tool_choice_none_the_model_reads_no_earlier_round(self):
        item = call()
        self.assertEqual(self.restored(user(), assistant("", item), result(item), user(), tool_choice="none"), [""])

    def test_a_negative_zero_that_javascript_has_made_zero(self):
        item = call("read", '{"x": -0.0}')
        self.say(Say("Zero.", calls=[item]), user())
        self.assertEqual(self.restored(user(), assistant("", with_arguments(item, '{"x":0}')), result(item)), ["Zero."])

    def test_an_old_turn_does_not_take_the_reasoning_of_a_later_twin(self):
        self.start(missing_reasoning_strategy="recover")
        item = call(id="call_0")
        step = (assistant("", item), result(item))
        self.say(Say("Later", calls=[item]), user("Summary"), *step)
        self.assertEqual(self.restored(user("Summary"), *step, *step), ["", "Later"])

    def test_regenerated_branches_are_told_apart_by_id_or_not_at_all(self):
        calls = {name: call() for name in "AB"}
        for name, item in calls.items():
            self.say(Say(name, calls=[item]), user())
        for name, item in calls.items():
            self.assertEqual(self.restored(user(), assistant("", item), result(item)), [name])
        rewritten = call()
        self.assertMiss(user(), assistant("", rewritten), result(rewritten))

    def test_of_identical_histories_the_newest_wins(self):
        for name in "AB":
            self.say(Say(name, "Done."), user())
        self.assertEqual(self.restored(user(), assistant("Done."), user()), ["B"])
        self.assertEqual(self.restored(system(), user(), assistant("Done."), user()), [""])

    def test_chats_that_differ_only_in_an_image(self):
        def question(data):
            return user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}])

        for data in ("AAAA", "BBBB"):
            self.say(Say(data, "A cat."), question(data))
        self.assertEqual(self.restored(question("AAAA"), assistant("A cat."), user()), ["AAAA"])


class Stop(ProxyTest):
    def test_report_7_in_mid_call_with_an_id_that_cursor_made_up(self):
        silence = Silence()
        self.deepseek.will(Say("Plan.", calls=[call("read", '{"path": "a.py"}')], piece=12, after=4, then=silence))
        self.client.begin(user(), until="path").stop()
        for arguments in ("", "{}", '{"path":"a.', '{"path":"a."}'):  # The first may beat the proxy's watcher.
            theirs = call("read", arguments)
            self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), user("No.")), ["Plan."])
            self.assertTrue(silence.hung_up.wait(5))
        for other in (call("write", ""), call("read", '{"path":"b')):
            self.assertMiss(user(), assistant("", other), result(other), user("No."))

    def test_report_7_in_the_middle_of_a_patch(self):
        tools = [{"type": "custom", "name": "ApplyPatch"}]
        patch = call("ApplyPatch", '{"input": "*** Begin Patch\\n+ one {}\\n*** End Patch"}')
        self.deepseek.will(Say("Plan.", calls=[patch], piece=36, after=4, then=Silence()))
        self.client.begin(user(), until="Begin", tools=tools).stop()
        for arguments in ("", "{}", "*** Begin"):
            theirs = call("ApplyPatch", arguments)
            self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), tools=tools), ["Plan."])
        other = call("ApplyPatch", "*** Other")
        self.assertMiss(user(), assistant("", other), result(other), tools=tools)

    def test_a_call_that_the_token_limit_has_cut(self):
        item = call("write", '{"path": "a.py", "text": "x = {}')
        self.say(Say("Plan.", calls=[item], finish="length"), user())
        for arguments in ("{}", '{"path":"a."}'):
            self.assertEqual(
                self.restored(user(), assistant("", with_arguments(item, arguments)), result(item)), ["Plan."]
            )

    def test_report_7_the_next_request_before_the_proxy_knows(self):
        self.deepseek.will(Say("Plan.", calls=[call()], after=3, then=Silence()))
        first = self.client.begin(user(), until="read")
        theirs = call("read", "")
        self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), user("No.")), ["Plan."])
        first.stop()

    def test_report_7_the_next_request_before_done(self):
        item, gate = call(), Gate()
        reply = Say("Plan.", calls=[item], after=-1, then=gate)
        self.deepseek.will(reply)
        first = self.client.begin(user(), until='"finish_reason":"tool_calls"')
        self.assertEqual(self.sql("SELECT interrupted FROM replies"), [(0,)])
        self.assertEqual(self.restored(system(), user(), assistant("", item), result(item)), ["Plan."])
        gate.set()
        self.assertTrue(first.finish().is_done)

    def test_in_mid_answer_the_client_keeps_its_own_shorter_text(self):
        self.deepseek.will(Say("Plan.", "One. Two. Three.", after=4, then=Silence()))
        self.client.begin(user(), until="Two").stop()
        eventually(lambda: self.sql("SELECT 1 FROM replies WHERE interrupted"))
        self.assertEqual(self.restored(user(), assistant("One."), user("No.")), ["Plan."])
        self.assertEqual(self.deepseek.messages[1]["content"], "One.")
        self.assertEqual(self.restored(user(), assistant("Uno."), user("No.")), [""])

    def test_a_finished_call_does_not_match_by_name_alone(self):
        self.say(Say(calls=[call()]), user())
        bare = call("read", "")
        self.assertMiss(user(), assistant("", bare), result(bare))


class Missing(ProxyTest):
    def setUp(self):
        super().setUp()
        self.foreign = call()
        self.history = (system(), user("Rules"), user("Rename"), assistant("", self.foreign), result(self.foreign))

    def test_fails_closed(self):
        answer = self.chat(*self.history, user("Go on"))
        self.assertRefused(answer, 409, "[recover]")
        self.assertEqual((answer.error["type"], answer.error["code"]), ("missing_reasoning_content",) * 2)
        self.assertEqual(answer.error["missing_reasoning_messages"], 1)
        self.assertIn("REASONING MISSING", answer.error["diagnostic_placeholder"])
        self.assertEqual(answer.headers["x-should-retry"], "false")
        self.assertEqual(self.deepseek.requests, [])

    def test_only_what_the_model_reads_counts(self):
        self.assertIsNone(self.chat(*self.history, thinking={"type": "disabled"}).error)
        self.assertIsNone(self.chat(*self.history, user("Go on"), tools=...).error)
        self.assertMiss(*self.history, tools=...)

    def test_report_4_recover_keeps_the_whole_history(self):
        self.start(missing_reasoning_strategy="recover")
        self.assertEqual(self.restored(*self.history, user("Go on")), [""])
        self.assertEqual(len(self.deepseek.messages), 6)
        self.assertLogged(r"missing=1 .*recovered: 1 turn")

    def test_the_recover_command_lasts_for_that_chat_only(self):
        self.assertMiss(*self.history, user("What does [recover] do?"))
        self.assertMiss(*self.history, user("[recover] in a file\n<user_query>Go on</user_query>"))
        self.assertMiss(*self.history[:-1], result(self.foreign, "[recover]"))
        self.assertEqual(self.restored(*self.history, user("<t/>\n<user_query>\n[recover] go\n</user_query>")), [""])
        self.start()
        self.assertEqual(self.restored(user("Summary"), *self.history[3:], user("More")), [""])
        other = call()
        self.assertMiss(*self.history[:3], assistant("", other), result(other))

    def test_report_5_placeholders_differ_are_stable_and_are_never_stored(self):
        self.start(missing_reasoning_strategy="placeholder")
        item = call(id="call_0")
        history = [user(), *(assistant("", item), result(item)) * 20]
        first = self.restored(*history)
        self.assertEqual(len(set(first)), 20)
        echo = self.say(Say(first[0], "Hm."), *history).turn
        self.assertEqual(self.restored(*history, echo, user()), [*first, ""])
        self.assertNotIn("MISSING", json.dumps([row[0].decode() for row in self.sql("SELECT turn FROM replies")]))


class Mirror(ProxyTest):
    def test_both_styles_and_none(self):
        for settings, expected in (
            ({}, "<think>\nHm, so.\n</think>\n\nYes."),
            ({"collapsible_reasoning": True}, "<details>\n<summary>Thinking</summary>\n\nHm, so.\n</details>\n\nYes."),
            ({"display_reasoning": False}, "Yes."),
        ):
            self.start(**settings)
            answer = self.say(Say("Hm, so.", "Yes."), user())
            self.assertEqual((answer.text, answer.reasoning), (expected, "Hm, so."))
            self.assertEqual(self.sent(user(), answer.turn, user())["messages"][1]["content"], "Yes.")

    def test_whole_replies_and_json_are_not_mirrored(self):
        for fields in ({"stream": False}, {"response_format": {"type": "json_object"}}):
            answer = self.say(Say("Hm.", "{}"), user(), **fields)
            self.assertEqual((answer.text, answer.reasoning), ("{}", "Hm."))

    def test_report_10_quoted_tags_at_every_split(self):
        reasoning, text = "a </details> b </think> c </THINK>", "Write `<think>\nx\n</think>` there."
        for collapsible, closer in ((False, "</think>"), (True, "</details>")):
            self.start(collapsible_reasoning=collapsible)
            for piece in range(1, 12):
                answer = self.say(Say(reasoning, text, piece=piece), user())
                block, _, rest = answer.text.partition(closer)
                self.assertIn(reasoning, block.replace("\u200b", ""))
                self.assertEqual((rest, answer.reasoning), (f"\n\n{text}", reasoning))
            sent = self.sent(user(), answer.turn, user())["messages"][1]
            self.assertEqual(sent, assistant(text, reasoning_content=reasoning))

    def test_only_for_cursor_are_tags_broken_in_the_reasoning_field_too(self):
        answer = self.say(Say("a </think> b <|im_end|>", "Done.", piece=3), user(), headers=CURSOR)
        self.assertEqual(answer.reasoning, "a </think\u200b> b <|im_end|\u200b>")
        self.assertEqual(self.restored(user(), answer.turn, user()), ["a </think> b <|im_end|>"])

    def test_a_reply_that_itself_begins_with_the_tag(self):
        text = "<think>\nThe format you asked for.\n</think>\n\nSee?"
        answer = self.say(Say("R", text), user())
        for kept in (answer.text, text, f"\n\n{text}"):
            sent = self.sent(user(), assistant(kept), user())["messages"][1]
            self.assertEqual(sent, assistant(text, reasoning_content="R"))

    def test_only_our_own_leading_block_is_removed(self):
        for kept, expected in (
            ("<think>\ncut off", ""),
            ("<think>inline</think> x", "<think>inline</think> x"),
            ("<details><summary>Log</summary>x</details>", "<details><summary>Log</summary>x</details>"),
        ):
            sent = self.sent(user("<think>\nmine\n</think>"), assistant(kept), user())["messages"]
            self.assertEqual([sent[0]["content"], sent[1]["content"]], ["<think>\nmine\n</think>", expected])

    def test_an_emoji_cut_between_two_deltas(self):
        halves = [event({"reasoning_content": half}) for half in ("\ud83d", "\ude42")]
        self.say(raw_stream(*halves, event({"content": "Hi"}, "stop")), user())
        self.assertEqual(self.restored(user(), assistant("Hi"), user()), ["🙂"])
