"""The core fix: a turn gets its own reasoning back, exactly, whatever the client did to the history."""

from .support.client import CURSOR, KEY, assistant, chat_body, result, system, tool, user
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

    def test_a_turn_with_a_call_is_restored_also_after_a_restart(self):
        expected = assistant("Reading.\n", self.call, reasoning_content=R1)
        self.assertEqual(self.sent(*OPENING, *self.tail)["messages"][3], expected)
        self.start()
        self.assertEqual(self.sent(*OPENING, *self.tail)["messages"][3], expected)

    def test_a_plain_answer_is_restored_whether_it_was_streamed_or_not(self):
        for stream in (True, False):
            done = self.say(Say(f"R2 {stream}", f"Done, {stream}."), *OPENING, *self.tail, stream=stream).turn
            self.assertEqual(self.restored(*OPENING, *self.tail, done, user("Now b.py")), [R1, f"R2 {stream}"])

    def test_edits_to_earlier_messages_lose_no_reasoning(self):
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

    def test_another_api_key_finds_nothing(self):
        self.assertMiss(*OPENING, *self.tail, key="sk-someone-else")

    def test_reasoning_belongs_to_the_held_key_although_the_client_sends_the_token(self):
        self.start(api_key=KEY)
        self.assertEqual(self.restored(*OPENING, *self.tail), [R1])

    def test_reserialised_arguments_are_sent_as_deepseek_wrote_them(self):
        compact = with_arguments(self.call, '{"limit":5,"path":"\\u00fc.py"}')
        for opening in (OPENING, OPENING[1:]):
            sent = self.sent(*opening, assistant("\n\nReading.", compact), result(compact))["messages"]
            self.assertEqual(sent[-2], assistant("Reading.\n", self.call, reasoning_content=R1))

    def test_a_turn_with_rewritten_ids_survives_later_edits_once_it_was_found(self):
        theirs = renamed(self.call, "toolu_01AbCdEfGhIjKlMnOpQrStUv")
        tail = (assistant("Reading.", theirs), result(theirs))
        self.assertMiss(*OPENING[1:], *tail)
        self.assertEqual(self.restored(*OPENING, *tail, model="deepseek-flash"), [R1])
        self.assertEqual(self.deepseek.messages[3]["tool_calls"], [theirs])
        self.assertEqual(self.restored(*OPENING[1:], *tail), [R1])

    def test_edited_arguments_are_kept_and_lose_no_reasoning(self):
        for arguments in ('{"path":"ü.py","limit":5,"lines":200}', '{"path":"ü.py"}', '{"path":"ü…"}', "{}"):
            edited = with_arguments(self.call, arguments)
            for opening in (OPENING, OPENING[1:]):
                sent = self.sent(*opening, assistant("Reading.", edited), result(edited))["messages"]
                self.assertEqual(sent[-2], assistant("Reading.\n", edited, reasoning_content=R1))

    def test_the_same_id_on_another_tool_is_another_turn(self):
        other = call("write", id=self.call["id"])
        self.assertMiss(*OPENING, assistant("Reading.", other), result(other))

    def test_a_name_is_kept_on_every_rung(self):
        theirs = renamed(self.call, "other")
        for opening, item in ((OPENING, self.call), (OPENING[1:], self.call), (OPENING, theirs)):
            sent = self.sent(*opening, assistant("Reading.", item, name="coder"), result(item))["messages"]
            self.assertEqual(sent[-2], assistant("Reading.\n", item, name="coder", reasoning_content=R1))

    def test_a_prefix_stays_exactly_as_the_client_wrote_it(self):
        self.say(Say("R2", "Dear reader,"), user("Write."))
        sent = self.sent(user("Write."), assistant("Dear reader, ", prefix=True))["messages"]
        self.assertEqual(sent[1], assistant("Dear reader, ", prefix=True, reasoning_content="R2"))

    def test_edited_text_is_kept(self):
        sent = self.sent(*OPENING, assistant("Something else.", self.call), result(self.call))
        self.assertEqual(sent["messages"][3], assistant("Something else.", self.call, reasoning_content=R1))

    def test_the_clients_own_reasoning_is_kept(self):
        self.assertEqual(self.restored(*OPENING, {**self.turn, "reasoning_content": "Mine."}, self.tail[1]), ["Mine."])

    def test_a_blank_or_respaced_copy_is_replaced(self):
        for theirs in (" ", "", None, R1.strip(), R1.replace("read", "re\n\nad")):
            self.assertEqual(self.restored(*OPENING, {**self.turn, "reasoning_content": theirs}, self.tail[1]), [R1])

    def test_one_filler_on_every_turn_is_replaced(self):
        done = self.say(Say("R2", "Done."), *OPENING, *self.tail).turn
        first, second = ({**turn, "reasoning_content": "tool call"} for turn in (self.turn, done))
        self.assertEqual(self.restored(*OPENING, first, self.tail[1], second, user()), [R1, "R2"])


class EmptyReasoning(ProxyTest):
    def test_a_reply_that_had_no_reasoning_is_not_missing(self):
        for reasoning in ("", None):
            item = call()
            answer = self.say(Say(reasoning, calls=[item]), user())
            self.assertEqual(answer.text, "")
            for content in (None, "", []):
                self.assertEqual(self.restored(user(), assistant(content, item), result(item)), [""])

    def test_deepseeks_mark_needs_no_record(self):
        item = call(id="call_00_ET_h52SH2zTlL7hGSssJxIz2435")
        self.assertEqual(self.restored(user(), assistant("", item), result(item)), [""])

    def test_an_unknown_plain_answer_is_sent_with_empty_reasoning(self):
        self.assertEqual(self.restored(user(), assistant("By another model."), user()), [""])

    def test_another_makers_turn_is_sent_with_empty_reasoning_and_logged(self):
        for id in ("toolu_01A09q90qw90lq917835lq9", "call_Zx81aB3dE5gH7jK9mN1pQ3rS"):
            item = call(id=id)
            self.assertEqual(self.restored(user(), assistant("", item), result(item), user("go on")), [""])
        self.assertLogged(r"missing=0 .*1 turn of another model")

    def test_another_makers_id_in_the_current_round_proves_nothing(self):
        item = call(id="toolu_01A09q90qw90lq917835lq9")
        self.assertMiss(user(), assistant("", item), result(item))

    def test_an_id_that_any_model_might_give_proves_nothing(self):
        for id in ("call_1", "toolu_1", "call_0123456789abcdef01234567"):
            item = call(id=id)
            self.assertMiss(user(), assistant("", item), result(item), user("go on"))

    def test_an_agents_own_call_is_sent_with_its_empty_reasoning(self):
        item = call(id="skill_autoload_1")
        self.assertEqual(self.restored(user(), assistant("", item, reasoning_content=""), result(item)), [""])
        self.assertMiss(user(), assistant("", item), result(item))

    def test_an_explicit_empty_reasoning_does_not_excuse_an_id_of_the_provider(self):
        for id in (None, "call_0123456789abcdef01234567"):
            item = call(id=id)
            self.assertMiss(user(), assistant("", item, reasoning_content=""), result(item))

    def test_each_provider_has_its_own_form_of_id(self):
        item = call(id="call_ab12cd34")
        chat = (user(), assistant("", item, reasoning_content=""), result(item))
        self.assertEqual(self.restored(*chat), [""])
        self.start(provider="ollama")
        self.assertMiss(*chat)

    def test_reasoning_that_the_client_kept_needs_no_store(self):
        item = call()
        self.assertEqual(self.restored(user(), assistant("", item, reasoning="Mine."), result(item)), ["Mine."])


class NeverWrong(ProxyTest):
    def test_a_summary_does_not_make_a_short_answer_that_of_another_chat(self):
        step = (user("run the tests"), assistant("All tests pass."))
        self.say(Say("Other chat.", "All tests pass."), step[0])
        self.say(Say("Own.", "All tests pass."), user("Hello"), assistant("Hi."), step[0])
        self.assertEqual(self.restored(user("[Previous conversation summary] Hello"), *step, user()), [""])

    def test_chats_that_differ_only_in_an_earlier_id_are_told_apart(self):
        chats = {name: (user(), assistant("", item), result(item)) for name, item in (("A", call()), ("B", call()))}
        self.start(missing_reasoning_strategy="recover")
        for name, chat in chats.items():
            self.say(Say(name, "Done."), *chat)
        for name, chat in chats.items():
            for opening in ((), (system("Plan."),)):
                self.assertEqual(self.restored(*opening, *chat, assistant("Done."), user())[1], name)

    def test_the_same_counted_call_twice_in_a_chat_survives_a_mode_switch(self):
        chat = [user()]
        for number, name in enumerate(("read", "edit", "read")):
            item = call(name, id="call_0")
            chat += (self.say(Say(f"R{number}", calls=[item]), *chat).turn, result(item))
        self.assertEqual(self.restored(system("Plan."), *chat), ["R0", "R1", "R2"])

    def test_an_answer_that_repeats_the_turn_before_it_is_never_dropped(self):
        item = call()
        chat = (user(), self.say(Say("R1", "Still running.", [item]), user()).turn, result(item))
        for reasoning in ("R2", "R3"):
            self.say(Say(reasoning, "Still running."), *chat)
        sent = self.sent(system("Plan."), *chat, assistant("Still running."), user())["messages"]
        self.assertEqual([message["content"] for message in sent[2:5]], ["Still running.", "ok", "Still running."])

    def test_a_finished_custom_call_with_another_space_is_another_turn(self):
        tools = [{"type": "custom", "name": "shell"}]
        self.say(Say("R", calls=[call("shell", '{"input": "rm my dir"}')]), user(), tools=tools)
        other = call("shell", "rm mydir")
        self.assertMiss(user(), assistant("", other), result(other), tools=tools)

    def test_another_model_that_repeats_a_discarded_reply_does_not_get_its_reasoning(self):
        self.say(Say("Discarded.", calls=[call()]), user())
        theirs = call(id="toolu_01A09q90qw90lq917835lq9")
        self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), user("go on")), [""])

    def test_parallel_chats_with_the_same_answer_keep_their_own_reasoning(self):
        for name in "AB":
            self.say(Say(name, "Done."), system(), user(f"Task {name}"))
        for name in "AB":
            for prompt in (system(), system("Plan.")):
                self.assertEqual(self.restored(prompt, user(f"Task {name}"), assistant("Done."), user()), [name])
        self.assertEqual(self.restored(system(), user("Task C"), assistant("Done."), user()), [""])

    def test_an_id_that_is_only_a_counter_matches_only_in_its_own_chat(self):
        for id in ("call_0", "functions.getLibraryDocumentation:1"):
            item = call(id=id)
            for name in "AB":
                self.say(Say(name, calls=[item]), system(), user(f"{id} {name}"))
            for name in "AB":
                messages = (system("Plan."), user(f"{id} {name}"), assistant("", item), result(item))
                self.assertEqual(self.restored(*messages), [name])
            self.assertMiss(system(), user(f"{id} C"), assistant("", item), result(item))

    def test_two_short_answers_in_common_do_not_make_two_chats_one(self):
        self.say(Say("Dangerous.", "OK."), user("Clean up."), assistant("Done."), user("Drop the table."))
        poem = (user("Write a poem."), assistant("Done."), user("Make it rhyme."), assistant("OK."), user())
        self.assertEqual(self.restored(*poem), ["", ""])

    def test_a_re_encoded_or_dropped_image_loses_no_reasoning(self):
        def asked(*data):
            return user(
                ["What is this?", *({"type": "image_url", "image_url": f"data:image/png;base64,{d}"} for d in data)]
            )

        self.say(Say("Whiskers.", "A cat."), asked("AAAA"))
        for question in (asked("BBBB"), asked()):
            self.assertEqual(self.restored(question, assistant("A cat."), user()), ["Whiskers."])

    def test_a_turn_with_nothing_in_it_matches_only_after_the_same_words(self):
        self.say(Say("Elsewhere.", ""), user("A"), stop="END")
        self.assertEqual(self.restored(system(), user("A"), assistant(""), user()), ["Elsewhere."])
        self.assertEqual(self.restored(user("B"), assistant(""), user()), [""])

    def test_an_empty_turn_is_no_piece_of_the_one_before(self):
        item = call()
        self.say(Say("R1", calls=[item]), user())
        chat = (system(), user(), assistant("", item), result(item), assistant("", reasoning_content="R2"), user())
        self.assertEqual(self.restored(*chat), ["R1", "R2"])

    def test_a_space_inside_an_argument_makes_another_turn(self):
        self.say(Say("R", "Cleaning.", [call("run", '{"cmd": "rm my dir"}')]), user())
        other = call("run", '{"cmd": "rm mydir"}')
        self.assertMiss(user(), assistant("Cleaning.", other), result(other))

    def test_a_text_block_that_the_client_repeats_is_sent_once(self):
        text = self.say(Say("Easy.", "Done."), user()).text
        self.sent(user(), assistant([{"type": "text", "text": text}] * 2), user())
        self.assertEqual(self.deepseek.messages[1], assistant("Done.", reasoning_content="Easy."))

    def test_turns_that_a_client_has_merged_are_sent_as_they_were(self):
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

    def test_a_negative_zero_that_javascript_has_made_zero_still_matches(self):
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

    def test_chats_that_differ_only_in_an_image_are_told_apart(self):
        def question(data):
            return user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}])

        for data in ("AAAA", "BBBB"):
            self.say(Say(data, "A cat."), question(data))
        self.assertEqual(self.restored(question("AAAA"), assistant("A cat."), user()), ["AAAA"])


class Stop(ProxyTest):
    def stopped(self, reasoning):
        """The turn and its result as the client keeps them, while the proxy has a few more chunks."""
        item = call("read", '{"path": "src/a.py"}')
        self.deepseek.will(Say(reasoning, calls=[item], after=6, then=Silence()))
        self.client.begin(user(), until="src").stop()
        return assistant("", with_arguments(item, '{"pat')), result(item)

    def test_a_stopped_call_survives_a_mode_switch(self):
        self.assertEqual(self.restored(system("Plan."), user(), *self.stopped("R1"), user("No.")), ["R1"])

    def test_two_stopped_attempts_at_one_turn_are_told_apart(self):
        attempts = {reasoning: self.stopped(reasoning) for reasoning in ("R1", "R2")}
        for reasoning, attempt in attempts.items():
            self.assertEqual(self.restored(user(), *attempt, user("No.")), [reasoning])

    def test_a_stopped_call_is_found_although_the_proxy_had_the_finish(self):
        for id in (None, "call_0"):
            item = call(id=id)
            self.say(Say("R1", calls=[item]), user(str(id)))
            kept = assistant("", with_arguments(item, '{"pat'))
            self.assertEqual(self.restored(user(str(id)), kept, result(item), user("No.")), ["R1"])

    def test_a_stopped_call_is_found_under_an_id_that_cursor_made_up(self):
        silence = Silence()
        self.deepseek.will(Say("Plan.", calls=[call("read", '{"path": "a.py"}')], piece=12, after=4, then=silence))
        self.client.begin(user(), until="path").stop()
        for arguments in ("", "{}", '{"path":"a.', '{"path":"a."}'):  # The first may beat the proxy's watcher.
            theirs = call("read", arguments)
            self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), user("No.")), ["Plan."])
            self.assertTrue(silence.hung_up.wait(5))
        for other in (call("write", ""), call("read", '{"path":"b')):
            self.assertMiss(user(), assistant("", other), result(other), user("No."))

    def test_a_stopped_patch_is_found_by_its_beginning(self):
        tools = [{"type": "custom", "name": "ApplyPatch"}]
        patch = call("ApplyPatch", '{"input": "*** Begin Patch\\n+ one {}\\n*** End Patch"}')
        self.deepseek.will(Say("Plan.", calls=[patch], piece=36, after=4, then=Silence()))
        self.client.begin(user(), until="Begin", tools=tools).stop()
        for arguments in ("", "{}", "*** Begin"):
            theirs = call("ApplyPatch", arguments)
            self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), tools=tools), ["Plan."])
        other = call("ApplyPatch", "*** Other")
        self.assertMiss(user(), assistant("", other), result(other), tools=tools)

    def test_a_call_that_the_token_limit_has_cut_is_found(self):
        item = call("write", '{"path": "a.py", "text": "x = {}')
        self.say(Say("Plan.", calls=[item], finish="length"), user())
        for arguments in ("{}", '{"path":"a."}'):
            self.assertEqual(
                self.restored(user(), assistant("", with_arguments(item, arguments)), result(item)), ["Plan."]
            )

    def test_a_call_that_the_token_limit_has_cut_matches_by_name_alone(self):
        self.say(Say("Plan.", calls=[call("write", '{"path": "a.')], finish="length"), user())
        bare = call("write", "{}")
        self.assertEqual(self.restored(user(), assistant("", bare), result(bare)), ["Plan."])

    def test_a_reply_is_found_before_the_proxy_has_noticed_the_stop(self):
        self.deepseek.will(Say("Plan.", calls=[call()], after=3, then=Silence()))
        first = self.client.begin(user(), until="read")
        theirs = call("read", "")
        self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), user("No.")), ["Plan."])
        first.stop()

    def test_a_reply_is_stored_before_its_finish_is_passed_on(self):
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

    def test_lost_reasoning_is_a_409_and_nothing_is_sent(self):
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

    def test_the_recover_strategy_keeps_the_whole_history(self):
        self.start(missing_reasoning_strategy="recover")
        self.assertEqual(self.restored(*self.history, user("Go on")), [""])
        self.assertEqual(len(self.deepseek.messages), 6)
        self.assertLogged(r"missing=1 .*recovered: 1 turn")

    def test_the_409_says_how_to_go_on_after_a_change_of_api_key(self):
        self.assertRefused(self.chat(*self.history), 409, "changed the API key in your client")

    def test_the_recover_command_works_as_each_client_sends_it(self):
        for text in (
            "<t/>\n<user_query>\n[recover] go\n</user_query>",
            '"[recover] go on"',
            "<system-reminder>\nToday is Monday.\n</system-reminder>\n\n[recover] go on",
            "@a.py @b.py [Recover] go on",
            "Go on [recover]",
            "Go on. [recover].\n<system-reminder>x</system-reminder>",
            "【recover】继续",
            "继续【recover】",
        ):
            with self.subTest(text):
                item = call()
                self.assertEqual(self.restored(user(), assistant("", item), result(item), user(text)), [""])

    def test_the_recover_command_does_nothing_in_mid_sentence_or_in_what_the_user_did_not_type(self):
        for text in (
            "What does [recover] do?",
            "What is [recover]?",
            "Print options[recover]",
            "[recover] in a file\n<user_query>Go on</user_query>",
            "<system-reminder>[recover]</system-reminder>",
            self.chat(*self.history).error["message"],
        ):
            self.assertMiss(*self.history, user(text))
        self.assertMiss(*self.history[:-1], result(self.foreign, "[recover]"))
        self.assertMiss(*self.history, result(call(), "a result without a call: [recover]"))

    def test_the_recover_command_lasts_for_that_chat_only(self):
        self.sent(*self.history, user("[recover]"))
        self.start()
        self.assertEqual(self.restored(user("Summary"), *self.history[3:], user("More")), [""])
        other = call()
        self.assertMiss(*self.history[:3], assistant("", other), result(other))

    def test_the_recover_command_does_not_hide_reasoning_that_turns_up_later(self):
        self.sent(*self.history, user("[recover]"))
        self.say(Say("Late.", calls=[self.foreign]), *self.history[:3])
        self.assertEqual(self.restored(system("Plan."), *self.history[1:], user("[recover]")), ["Late."])

    def test_placeholders_differ_are_stable_and_are_never_stored(self):
        self.start(missing_reasoning_strategy="placeholder")
        item = call(id="call_0")
        history = [user(), *(assistant("", item), result(item)) * 20]
        first = self.restored(*history)
        self.assertEqual(len(set(first)), 20)
        echo = self.say(Say(first[0], "Hm."), *history).turn
        self.assertEqual(self.restored(*history, echo, user()), [*first, ""])
        self.assertNotIn(b"MISSING", b"".join(row for (row,) in self.sql("SELECT turn FROM replies")))


class Mirror(ProxyTest):
    headers = CURSOR

    def test_each_style_is_shown_and_then_removed(self):
        for settings, expected in (
            ({}, "<think>\nHm, so.\n</think>\n\nYes."),
            ({"collapsible_reasoning": True}, "<details>\n<summary>Thinking</summary>\n\nHm, so.\n</details>\n\nYes."),
            ({"display_reasoning": False}, "Yes."),
        ):
            self.start(**settings)
            answer = self.say(Say("Hm, so.", "Yes."), user())
            self.assertEqual((answer.text, answer.reasoning), (expected, "Hm, so."))
            self.assertEqual(self.sent(user(), answer.turn, user())["messages"][1]["content"], "Yes.")

    def test_a_reply_that_ends_while_it_thinks_closes_the_block(self):
        self.assertEqual(self.say(Say("Hm.", finish="length"), user()).text, "<think>\nHm.\n</think>\n\n")

    def test_whole_replies_and_json_are_not_mirrored(self):
        for fields in ({"stream": False}, {"response_format": {"type": "json_object"}}):
            answer = self.say(Say("Hm.", "{}"), user(), **fields)
            self.assertEqual((answer.text, answer.reasoning), ("{}", "Hm."))

    def test_quoted_tags_never_end_the_block_wherever_the_chunks_are_cut(self):
        reasoning, text = "a </details> b </think> c </THINK>", "Write `<think>\nx\n</think>` there."
        for collapsible, closer in ((False, "</think>"), (True, "</details>")):
            self.start(collapsible_reasoning=collapsible)
            for piece in range(1, 12):
                answer = self.say(Say(reasoning, text, piece=piece), user())
                block, _, rest = answer.text.partition(closer)
                self.assertIn(reasoning, block.replace("\u200b", ""))
                self.assertEqual((rest, answer.reasoning.replace("\u200b", "")), (f"\n\n{text}", reasoning))
            sent = self.sent(user(), answer.turn, user())["messages"][1]
            self.assertEqual(sent, assistant(text, reasoning_content=reasoning))

    def test_only_for_cursor_are_tags_broken_in_the_reasoning_field_too(self):
        answer = self.say(Say("a </think> b <|im_end|>", "Done.", piece=3), user(), headers=CURSOR)
        self.assertEqual(answer.reasoning, "a </think\u200b> b <|im_end|\u200b>")
        self.assertEqual(self.restored(user(), answer.turn, user()), ["a </think> b <|im_end|>"])

    def test_a_reply_that_itself_begins_with_the_tag_keeps_it(self):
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

    def test_an_emoji_cut_between_two_deltas_is_stored_whole(self):
        halves = [event({"reasoning_content": half}) for half in ("\ud83d", "\ude42")]
        self.say(raw_stream(*halves, event({"content": "Hi"}, "stop")), user())
        self.assertEqual(self.restored(user(), assistant("Hi"), user()), ["🙂"])


class OtherIds(ProxyTest):
    def test_a_gateway_that_gives_our_call_another_makers_form_loses_no_reasoning(self):
        item = call()
        self.say(Say("Ours.", calls=[item]), user())
        rewritten = renamed(item, item["id"].replace("call_00_", "toolu_"))
        self.assertEqual(self.restored(user(), assistant("", rewritten), result(rewritten), user("More.")), ["Ours."])

    def test_another_model_that_repeats_a_discarded_call_does_not_get_its_reasoning(self):
        self.say(Say("Ours.", calls=[call()]), user())
        theirs = call(id="toolu_01" + "aB3" * 8)
        self.assertEqual(self.restored(user(), assistant("", theirs), result(theirs), user("More.")), [""])

    def test_one_foreign_id_among_several_does_not_make_a_turn_another_models(self):
        calls = (call(id="toolu_01" + "aB3" * 8), call())
        self.assertMiss(user(), assistant("", *calls), *map(result, calls), user("More."))

    def test_an_agents_own_call_is_told_from_the_providers_by_its_id(self):
        for provider, id in (("vllm", "chatcmpl-tool-1f"), ("ollama", "call_ab12cd34"), ("llamacpp", "aB3" * 8)):
            item = call(id=id)
            chat = (user(), assistant("", item, reasoning_content=""), result(item))
            self.start(provider="sglang")
            self.sent(*chat)
            self.start(provider=provider)
            self.assertMiss(*chat)

    def test_a_closing_tag_later_in_an_answer_stays(self):
        self.headers = CURSOR
        text = "It ends in\n</think>\n\nas here."
        self.assertEqual(
            self.sent(user(), assistant(f"<think>\nR\n</think>\n\n{text}"), user())["messages"][1]["content"], text
        )


class Unanswered(ProxyTest):
    def test_a_request_that_has_no_output_yet_is_no_candidate_for_an_empty_turn(self):
        self.deepseek.will(Say("Half a thought", after=3, then=Silence()), waiting := Silence())
        self.client.begin(user(), until="a tho").stop()
        self.assertLogged(" 499 ")
        connection = self.client.open("POST", "/v1/chat/completions", chat_body([user()]))
        self.addCleanup(connection.close)
        waiting.began.wait(20)
        self.assertEqual(self.restored(system(), user(), assistant(""), user("More.")), ["Half a tho"])
