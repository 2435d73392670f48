"""The ladder and its fingerprints, with a dictionary in the place of the store."""

import unittest

from deepseek_cursor_proxy.chat import Call, Image, Message
from deepseek_cursor_proxy.reasoning import fingerprints, ladder, pieces
from deepseek_cursor_proxy.reasoning.ladder import StoredReply

ID, OTHER_ID, THIRD_ID = (f"call_00_{letter * 20}1234" for letter in "ABC")
AGENT, PLAN = Message("system", "Agent."), Message("system", "Plan.")
SUMMARY = Message("user", "[Previous conversation summary] Much was done.")
SCOPE = fingerprints.scope_of("key")
LONG_ANSWER = "I changed a.py, and all of its tests pass now, too."


def user(text="Fix it."):
    return Message("user", text)


def answer(text="Done."):
    return Message("assistant", text)


def reads(id=ID, arguments='{"path": "a.py"}', text="", name="read"):
    return Message("assistant", text, (Call(id, name, arguments),))


def result(id=ID, text="ok"):
    return Message("tool", text, call_id=id)


class LadderTest(unittest.TestCase):
    def setUp(self):
        self.store, self.count = {}, 0

    def save(self, reasoning, *chat, is_interrupted=False, effort="high"):
        """Store the chat's last message as the reply to the others."""
        self.count += 1
        reply = StoredReply(chat[-1]._replace(reasoning=reasoning), is_interrupted, self.count)
        for fingerprint in fingerprints.of_reply(fingerprints.locate(chat[:-1], SCOPE, effort).reply, chat[-1]):
            self.store.setdefault(fingerprint, []).append(reply)

    def lookup(self, wanted):
        return {fingerprint: self.store[fingerprint] for fingerprint in wanted if fingerprint in self.store}

    def match(self, chat, api_key="key", effort="high"):
        turns = ladder.match_exactly(
            chat, fingerprints.locate(chat, fingerprints.scope_of(api_key), effort), self.lookup
        )
        for rung in ladder.LOWER_RUNGS:
            turns = ladder.match_on(rung, turns, self.lookup)
        return turns

    def found(self, *chat, **options):
        """For each turn, the rung and the reasoning, or None."""
        return [turn.reply and (turn.rung.name, turn.reply.turn.reasoning) for turn in self.match(chat, **options)]


class Rungs(LadderTest):
    def test_an_unchanged_chat_matches_exactly(self):
        self.save("R", AGENT, user(), reads())
        self.assertEqual(self.found(AGENT, user(), reads(), result()), [("exact", "R")])

    def test_no_rung_crosses_to_another_api_key(self):
        self.save("R1", user(), reads())
        self.save("R2", user(), reads(), result(), answer(LONG_ANSWER))
        self.assertEqual(self.found(user(), reads(), result(), answer(LONG_ANSWER), api_key="other"), [None, None])

    def test_the_effort_tells_identical_histories_apart(self):
        for effort in ("low", "max"):
            self.save(effort, user(), answer(), effort=effort)
        self.assertEqual(self.found(user(), answer(), effort="low"), [("exact", "low")])

    def test_a_random_id_is_found_anywhere_with_any_arguments(self):
        self.save("R", AGENT, user(), reads())
        self.assertEqual(self.found(SUMMARY, reads(arguments="{}", text="Edited.")), [("id", "R")])

    def test_an_id_that_only_looks_random_is_settled_by_the_thread(self):
        for words in "AB":
            self.save(words, AGENT, user(words), reads())
        self.assertEqual(self.found(PLAN, user("A"), reads()), [("thread", "A")])

    def test_the_thread_starts_again_at_a_random_id(self):
        self.save("R", AGENT, user(), reads(), result(), answer())
        self.assertEqual(self.found(SUMMARY, reads(), result(text="[pruned]"), answer()), [None, ("thread", "R")])

    def test_the_thread_ignores_the_context_that_clients_add(self):
        def opening(day):
            return user(f"<user_info>{day}</user_info>"), user(f"<system-reminder>{day}</system-reminder>Fix it.")

        self.save("R", *opening("Monday"), answer())
        self.assertEqual(self.found(*opening("Tuesday"), answer()), [("thread", "R")])

    def test_a_summary_inside_the_context_is_part_of_the_thread(self):
        self.save("R", user(), answer())
        self.assertEqual(self.found(user(f"<user_info></user_info>{SUMMARY.text}"), user(), answer()), [None])

    def test_an_image_stands_for_the_words_of_a_message_without_any(self):
        def shows(url):
            return Message("user", parts=(Image(url),))

        self.save("R", AGENT, shows("a"), answer())
        self.assertEqual([self.found(PLAN, shows(url), answer()) for url in "ab"], [[("thread", "R")], [None]])

    def test_the_round_survives_a_summary(self):
        for turn in (reads("call_0"), answer(LONG_ANSWER)):
            self.save("R", user("Hello"), answer("Hi."), user(), turn)
            self.assertEqual(self.found(SUMMARY, user(), turn), [("round", "R")])

    def test_the_round_takes_no_short_answer(self):
        self.save("R", user("Hello"), answer("Hi."), user(), answer(LONG_ANSWER[:49]))
        self.assertEqual(self.found(SUMMARY, user(), answer(LONG_ANSWER[:49])), [None])

    def test_a_later_round_is_not_the_opening_of_another_chat(self):
        self.save("R", user("Hello"), answer("Hi."), user(), answer())
        self.assertEqual(self.found(user(), answer()), [None])

    def test_other_ids_match_only_at_the_same_place(self):
        self.save("R", AGENT, user(), reads("call_0"))
        self.assertEqual(self.found(AGENT, user(), reads("call_7")), [("place", "R")])
        self.assertEqual(self.found(PLAN, user(), reads("call_7")), [None])

    def test_the_place_ignores_earlier_ids(self):
        self.save("R", user(), reads(), result(), answer())
        self.assertEqual(self.found(user(), reads("x"), result("x"), answer()), [None, ("place", "R")])

    def test_ids_that_a_client_numbers_itself_survive_a_mode_switch_once_they_were_seen(self):
        position = fingerprints.locate((AGENT, user()), SCOPE, "high").reply
        stored = reads()._replace(reasoning="R")
        self.store = dict.fromkeys(fingerprints.of_matched(position, reads("x"), stored), (StoredReply(stored),))
        self.assertEqual(self.found(PLAN, user(), reads("x")), [("place", "R")])

    def test_a_reply_with_the_clients_own_ids_gains_no_fingerprint_that_look_alikes_lack(self):
        position = fingerprints.locate((AGENT, user()), SCOPE, "high").reply
        turn = reads("call_0")
        self.assertEqual(fingerprints.of_matched(position, turn, turn), fingerprints.of_reply(position, turn))


class Disputes(LadderTest):
    def test_candidates_that_disagree_are_a_miss(self):
        for mode in "AB":
            self.save(mode, Message("system", mode), user(), answer())
        self.assertEqual(self.found(PLAN, user(), answer()), [None])

    def test_candidates_that_agree_are_no_dispute(self):
        for mode in "AB":
            self.save("R", Message("system", mode), user(), answer())
        self.assertEqual(self.found(PLAN, user(), answer()), [("thread", "R")])

    def test_a_whole_and_a_begun_candidate_dispute_each_other(self):
        self.save("Whole", AGENT, user(), answer())
        self.save("Begun", AGENT, user(), answer("Done. More?"))
        self.assertEqual(self.found(PLAN, user(), answer()), [None])

    def test_the_place_settles_a_dispute(self):
        for mode in (AGENT, PLAN):
            self.save(mode.text, mode, user(), reads("call_0"))
        self.assertEqual(self.found(AGENT, user(), reads("call_0"), effort="max"), [("place", AGENT.text)])

    def test_the_place_brings_no_other_chat_into_a_dispute(self):
        for reasoning in ("Own", "Regenerated"):
            self.save(reasoning, AGENT, user(), reads(), result(), answer())
        self.save("Other chat", PLAN, user(), reads(OTHER_ID), result(OTHER_ID), answer())
        self.assertEqual(self.found(PLAN, user(), reads(), result(), answer()), [None, None])

    def test_a_reply_that_one_turn_has_is_no_candidate_for_its_twin(self):
        twin = (user(), reads("call_0"), result("call_0"))
        self.save("Later", SUMMARY, *twin, *twin[:2])
        self.assertEqual(self.found(SUMMARY, *twin, *twin), [None, ("exact", "Later")])

    def test_two_turns_that_claim_one_reply_both_miss(self):
        twin = (user(), reads("call_0"), result("call_0"))
        self.save("R", *twin[:2])
        self.assertEqual(self.found(SUMMARY, *twin, *twin), [None, None])

    def test_an_empty_turn_matches_an_interrupted_reply_but_no_finished_one(self):
        self.save("Finished", user("A"), answer())
        self.save("Interrupted", user("B"), answer("Do"), is_interrupted=True)
        self.assertEqual([self.found(user(words), answer("")) for words in "AB"], [[None], [("thread", "Interrupted")]])

    def test_a_finished_call_without_arguments_matches_under_another_id(self):
        self.save("R", user(), reads(arguments="{}"))
        self.assertEqual(self.found(user(), reads("x", "")), [("place", "R")])


class Beginnings(unittest.TestCase):
    def begins(self, sent, stored):
        return ladder.begins(reads(arguments=sent), StoredReply(reads(arguments=stored)))

    def test_arguments_begin_however_the_client_spaced_or_closed_them(self):
        for sent in ("", "{}", '{"pa', '{"path":"my d', '{"path":"my d"}', '{ "path" : "my di'):
            self.assertTrue(self.begins(sent, '{"path": "my di'), sent)

    def test_a_space_inside_a_string_counts(self):
        for sent in ('{"path":"myd', '{"path":"mydir"}'):
            self.assertFalse(self.begins(sent, '{"path": "my dir"}'), sent)

    def test_complete_arguments_are_not_the_beginning_of_other_complete_ones(self):
        self.assertFalse(self.begins('{"path":"a"}', '{"path": "a.py"}'))

    def test_a_custom_tools_text_begins_whether_it_is_wrapped_or_bare(self):
        for sent in ("rm my", '{"input":"rm my"}', "{}"):
            self.assertTrue(self.begins(sent, '{"input": "rm my dir"}'), sent)

    def test_another_tool_other_text_or_a_further_call_is_no_beginning(self):
        two_calls = Message("assistant", calls=reads().calls * 2)
        for turn in (reads(name="write"), reads(text="Other."), two_calls):
            self.assertFalse(ladder.begins(turn, StoredReply(reads(text="Looking."))))


class Meanings(unittest.TestCase):
    def test_spacing_order_escapes_and_the_form_of_numbers_do_not_count(self):
        self.assertEqual(fingerprints.meaning('{"a": 1.0, "b": "ü"}'), fingerprints.meaning(' {"b":"\\u00fc","a":1}'))

    def test_different_values_differ(self):
        texts = ('{"a":1}', '{"a":true}', '{"a":"1"}', '{"a":[1]}', '{"a":1} x', "[1]", "[" * 100_000)
        meanings = [fingerprints.meaning(text) for text in texts]
        self.assertEqual([meanings.count(meaning) for meaning in meanings], [1] * len(texts))

    def test_arguments_that_are_nested_very_deeply_count_as_text(self):
        arguments = '{"a":' * 300 + "1" + "}" * 300
        self.assertEqual(fingerprints.meaning(arguments), {"input": arguments})

    def test_random_ids_are_told_from_counters(self):
        uuid = "3b9d4f60-9a77-4d2c-8e8b-41f37c1e0a52"
        for id in (ID, "toolu_01A09q90qw90lq917835lq9", "chatcmpl-tool-9f3c2a7be01d4455", uuid, f"{ID}_1"):
            self.assertTrue(fingerprints.is_random(id), id)
        for id in ("", "call_0", "call_ab12cd34", "functions.getLibraryDocumentation:1", "getLibraryDocumentation_12"):
            self.assertFalse(fingerprints.is_random(id), id)

    def test_a_long_tool_name_before_a_counter_is_no_random_id(self):
        for id in ("functions.searchS3BucketObjects:0", "searchS3BucketObjects_12", "listKubernetesNamespaces_v2-7"):
            self.assertFalse(fingerprints.is_random(id), id)


class Wording(LadderTest):
    def restored(self, *chat):
        return [turn.message for turn in ladder.restored(self.match(chat))]

    def test_a_stopped_turn_loses_the_mirror_that_it_was_given_before_the_mirror_was_turned_off(self):
        self.save("R", user(), Message("assistant", "First this, then that."))
        stopped = Message("assistant", "<think>\nR\n</think>\n\nFirst this")
        self.assertEqual(
            self.restored(user(), stopped), [Message("assistant", "First this", reasoning="R", is_restored=True)]
        )

    def test_a_stopped_turn_keeps_a_block_that_the_model_wrote_itself(self):
        self.save("R", user(), Message("assistant", "<think>\nA tag\n</think>\n\nFirst this, then that."))
        stopped = Message("assistant", "<think>\nA tag\n</think>\n\nFirst this")
        self.assertEqual(self.restored(user(), stopped), [stopped._replace(reasoning="R", is_restored=True)])

    def test_only_the_calls_that_mean_the_same_get_the_stored_wording(self):
        stored = (Call(ID, "read", '{"n": 1}'), Call(OTHER_ID, "read", '{"n": 2}'))
        self.save("R", user(), Message("assistant", calls=stored))
        sent = (Call(OTHER_ID, "read", '{"n":2}'), Call(ID, "read", '{"n":9}'), Call("added", "read", "{}"))
        self.assertEqual(self.restored(user(), Message("assistant", calls=sent))[0].calls, (stored[1], *sent[1:]))

    def test_one_text_on_turns_whose_stored_reasoning_is_equal_is_no_filler(self):
        self.save("Same", user(), reads())
        self.save("Same", user(), reads(OTHER_ID))
        chat = [reads(id)._replace(reasoning="Mine") for id in (ID, OTHER_ID)]
        self.assertEqual([turn.reasoning for turn in self.restored(*chat)], ["Mine", "Mine"])


class Pieces(LadderTest):
    def joined(self, *chat):
        return [turn.message for turn in pieces.joined(chat, self.match(chat))]

    def test_pieces_with_counted_ids_are_joined(self):
        whole = Message("assistant", "Both.", reads("call_0").calls + reads("call_1").calls)
        self.save("R", user(), whole)
        self.assertEqual(self.joined(user(), reads("call_0", text="Both."), result("call_0"), reads("call_1")), [whole])

    def test_pieces_that_end_before_the_reply_does_keep_their_own_text(self):
        self.save("R", user(), answer("One. Two. Three."))
        self.assertEqual(self.joined(user(), answer("One."), answer("Two.")), [answer("One.\n\nTwo.")])

    def test_a_call_that_the_reply_does_not_have_is_another_turn(self):
        self.save("R", user(), reads())
        self.assertEqual(len(self.joined(PLAN, reads(), result(), reads(OTHER_ID))), 2)

    def test_a_text_that_was_said_twice_stays_twice(self):
        self.save("R", user(), reads(text="Looking."))
        self.assertEqual(len(self.joined(SUMMARY, answer("Looking."), reads(text="Looking."))), 2)

    def test_a_prefix_is_never_joined(self):
        self.save("R", user(), answer("One. Two."))
        self.assertEqual(len(self.joined(user(), answer("One."), answer("Two.")._replace(is_prefix=True))), 2)

    def test_a_merged_turn_with_an_unknown_call_stays_whole(self):
        self.save("R1", user(), reads())
        self.save("R2", user(), reads(OTHER_ID))
        merged = Message("assistant", calls=tuple(reads(id).calls[0] for id in (ID, OTHER_ID, THIRD_ID)))
        chat = [merged, *map(result, (ID, OTHER_ID, THIRD_ID))]
        self.assertEqual(pieces.separated(chat, self.match(chat), self.lookup), chat)


class Doubt(LadderTest):
    def test_a_chat_that_a_summary_has_cut_down_never_gets_the_reasoning_of_one_that_began_so(self):
        rounds = [(user(f"Step {number}."), answer("All tests pass.")) for number in range(3)]
        for tail in (
            [user(), reads("call_0")],
            *([one for pair in rounds[:count] for one in pair] for count in (1, 2, 3)),
        ):
            with self.subTest(messages=len(tail)):
                self.setUp()
                self.save("A", AGENT, *tail)
                self.assertEqual(self.found(PLAN, *tail)[-1], ("thread", "A"))
                self.save("B", AGENT, user("Earlier."), reads(), result(), *tail)
                self.assertIsNone(self.found(PLAN, *tail)[-1])

    def test_a_first_round_is_in_doubt_if_its_rivals_cannot_be_read(self):
        self.save("A", AGENT, user(), answer())
        self.store[fingerprints.by_words(fingerprints.locate([user()], SCOPE, "").reply.round)] = []
        self.assertEqual(self.found(PLAN, user(), answer()), [None])

    def test_a_short_answer_of_a_longer_chat_disputes_but_never_wins(self):
        self.save("B", AGENT, user("Earlier."), answer("So."), user(), answer())
        self.assertEqual(self.found(PLAN, user(), answer()), [None])

    def test_equal_turns_with_equal_reasoning_are_each_restored(self):
        for reasoning in ("Same", ""):
            for chat in (
                [user(), reads("call_0"), result("call_0"), reads("call_0")],
                [user(), answer(), user(), answer()],
            ):
                with self.subTest(reasoning=reasoning, calls=bool(chat[1].calls)):
                    self.setUp()
                    self.save(reasoning, AGENT, *chat[:2])
                    self.save(reasoning, AGENT, *chat)
                    self.assertEqual(self.found(PLAN, *chat), [("thread", reasoning)] * 2)
