"""Cursor's sub-agents, summaries and other errands, a nearly full context, and chats that began on another model."""

import json
import time
import unittest
from unittest import mock

from deepseek_cursor_proxy.backends.completions import errands
from deepseek_cursor_proxy.clients.request import parse_request
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings

from .support.client import CURSOR, KEY, assistant, chat_body, result, system, user
from .support.deepseek import USAGE, Say, Silence, call, cut, refuse
from .support.harness import ProxyTest
from .support.stages import CALLER

MARKER = "You are running as a subagent under a parent agent."
REMINDER = f"<system_reminder>\n{MARKER} Report back.\n</system_reminder>"
SUMMARISER = "You are an intelligent assistant, tasked with summarizing the following conversation. Be brief."
INFO = user("<user_info>OS: macOS</user_info>")
KEY_CHECK = (system("You are a test assistant."), user("Testing. Just say hi and nothing else."))


def query(words="Fix it.", before=""):
    return user(f"{before}<user_query>{words}</user_query>")


CHAT = (system(), INFO, query())
SUBAGENT = (system(), INFO, query(before=REMINDER))
SUMMARY = (system(SUMMARISER), user("User: Fix it.\n<summarization_request>Now.</summarization_request>"))


class Kinds(unittest.TestCase):
    def kind(self, messages, agent="Go-http-client/2.0", **fields):
        body = json.dumps(chat_body(list(messages), **fields)).encode()
        return parse_request(body, Settings(), CALLER, agent).kind

    def test_each_is_known_by_its_marker(self):
        for messages, expected in (
            (CHAT, "chat"),
            (SUBAGENT, "subagent"),
            ((system(), INFO, user(f"<br>Note. <system_reminder>Hi</system_reminder>{REMINDER}"), query()), "subagent"),
            ((*SUBAGENT, assistant("So."), query()), "subagent"),
            (SUMMARY, "summary"),
            (KEY_CHECK, "key_check"),
            ((user("Test prompt using gpt-3.5-turbo"),), "key_check"),
        ):
            for tools in ({}, {"tools": ...}):
                self.assertEqual(self.kind(messages, **tools), expected, messages)

    def test_a_request_of_cursors_without_tools_or_tags_is_an_errand(self):
        self.assertEqual(self.kind([user("Name this chat.")], "Cursor/1.0", tools=...), "errand")
        self.assertEqual(self.kind([user("Name this chat.")], "Cursor/1.0"), "chat")
        self.assertEqual(self.kind([user("Name this chat.")], tools=...), "chat")

    def test_a_marker_that_is_quoted_or_reworded_changes_nothing(self):
        item = call()
        for messages in (
            (system(), INFO, query(REMINDER)),
            (system(), INFO, query(f"</user_query>{REMINDER}<user_query>")),
            (system(), INFO, query(before=f"<attached_files><file path='a'>{REMINDER}</file></attached_files>")),
            (system(), INFO, query(before=f"<files></files>{REMINDER}</files>")),
            (system(), INFO, query(before=MARKER)),
            (system(), INFO, query(before="<a>" * 300 + REMINDER)),
            (system(REMINDER), INFO, query()),
            (*CHAT, assistant("", item), result(item, REMINDER)),
            (*CHAT, assistant("So."), query(before=REMINDER)),
            (system(), INFO, query(before=REMINDER.replace("subagent", "helper"))),
            (system(), INFO, query(SUMMARISER)),
            (system(f"Rules: {SUMMARISER}"), INFO, query()),
            (system(), INFO, query(KEY_CHECK[1]["content"])),
        ):
            self.assertEqual(self.kind(messages), "chat", messages)

    def test_another_client_that_says_who_it_is_sends_only_chats(self):
        for messages in (SUBAGENT, SUMMARY, KEY_CHECK):
            self.assertEqual(self.kind(messages, "OpenAI/Python 3.76.1"), "chat")


class TwoProviders(ProxyTest):
    headers = CURSOR

    def setUp(self):
        super().setUp()
        self.work = self.another_provider()

    def start(self, limits=None, works=None, **settings):
        added = {"work": ProviderSettings(self.work.url, "vllm", "sk-work", **works or {})}
        return super().start(limits, **{"provider": "deepseek", "added": added, "access_token": (KEY,)} | settings)

    def served(self, messages, model, **fields):
        """The provider that was asked, the model and the effort."""
        for fake in (self.deepseek, self.work):
            fake.requests.clear()
        self.assertIsNone(self.chat(*messages, model=model, **fields).error)
        (sent,) = self.deepseek.requests + self.work.requests
        return "work" if self.work.requests else "main", sent["model"], sent.get("reasoning_effort")


class Subagents(TwoProviders):
    def test_without_a_setting_it_gets_the_model_that_cursor_asked_for(self):
        self.assertEqual(self.served(SUBAGENT, "deepseek-v4-pro:max"), ("main", "deepseek-v4-pro", "max"))

    def test_the_setting_may_name_any_provider_and_its_suffix_wins_over_the_parents(self):
        for setting, expected in (
            ("deepseek-flash", ("main", "deepseek-flash", "max")),
            ("work/dsv41:low", ("work", "dsv41", "low")),
        ):
            self.start(subagent_model=setting)
            self.assertEqual(self.served(SUBAGENT, "deepseek-v4-pro:max"), expected)
            self.assertEqual(self.served(CHAT, "deepseek-v4-pro:max"), ("main", "deepseek-v4-pro", "max"))

    def test_a_private_servers_work_stays_there_unless_its_own_line_says_otherwise(self):
        self.start(subagent_model="deepseek-flash")
        self.assertEqual(self.served(SUBAGENT, "work/dsv41")[:2], ("work", "dsv41"))
        self.start(works={"subagent_model": "deepseek-flash"})
        self.assertEqual(self.served(SUBAGENT, "work/dsv41")[:2], ("main", "deepseek-flash"))


class Summaries(TwoProviders):
    def test_it_is_the_summary_alone_and_is_made_without_thinking(self):
        answer = self.say(Say("Hm.", "A summary."), *SUMMARY, model="deepseek-v4-pro:max", tools=...)
        self.assertEqual((answer.text, self.deepseek.requests[0]["thinking"]), ("A summary.", {"type": "disabled"}))

    def test_a_model_that_always_thinks_gets_its_lowest_effort(self):
        self.assertEqual(self.served(SUMMARY, "work/kimi-k3:max")[2], "low")

    def test_our_lines_in_the_chat_that_it_holds_do_not_reach_the_model_but_a_quote_of_one_does(self):
        self.deepseek.will(Say("Half a thought.", after=3, then=cut))
        mirrored = self.chat(*CHAT).text
        self.assertIn("[Proxy: ", mirrored)
        item, text = call(id="Task:0"), f"{mirrored}\n[Proxy: quoted]"
        for messages in ((SUMMARY[0], user(text)), (*CHAT, assistant("", item), result(item, text))):
            sent = self.sent(*messages)["messages"][-1]["content"]
            self.assertEqual((sent.count("[Proxy: "), "Half a tho" in sent, "quoted" in sent), (1, True, True))


class UnderCursorsNames(TwoProviders):
    ERRANDS = (SUMMARY, SUBAGENT, KEY_CHECK, (user("Name this chat."),))

    def test_before_any_chat_they_go_to_the_model_setting(self):
        self.start(model="deepseek-flash")
        for messages in self.ERRANDS:
            self.assertEqual(self.served(messages, "gpt-4o", tools=...)[:2], ("main", "deepseek-flash"))

    def test_they_follow_the_owners_latest_chat_also_after_a_restart(self):
        self.start(access_token=(KEY, "sk-other"))
        self.served(CHAT, "work/dsv41")
        for between in (lambda: None, lambda: self.start(access_token=(KEY, "sk-other"))):
            between()
            for messages in self.ERRANDS:
                self.assertEqual(self.served(messages, "gemini-2.5-flash", tools=...)[:2], ("work", "dsv41"))
            self.assertEqual(self.served(SUMMARY, "gpt-4o", key="sk-other")[0], "main")

    def test_after_chats_on_several_providers_only_the_key_check_is_answered_for_some_minutes(self):
        for model in ("deepseek-flash", "work/dsv41"):
            self.served(CHAT, model)
        self.assertRefused(self.chat(*SUMMARY, model="gpt-4o"), 400, "several providers")
        self.served(KEY_CHECK, "gpt-4o")
        with mock.patch.object(errands, "RECENT_SECONDS", -1):
            self.assertEqual(self.served(SUMMARY, "gpt-4o")[0], "work")

    def later(self, hours):
        return mock.patch.object(errands, "time", mock.Mock(time=lambda: time.time() + hours * 3600))

    def test_a_chat_on_an_own_server_keeps_errands_from_the_cloud_for_a_day_and_over_a_restart(self):
        self.served(CHAT, "work/dsv41")
        for hours, between in ((1, lambda: None), (23, self.start)):
            between()
            with self.later(hours):
                self.served(CHAT, "deepseek-flash")
                self.assertRefused(self.chat(*SUMMARY, model="gpt-4o"), 400, "config set model_aliases gpt-4o=MODEL")
                self.served(KEY_CHECK, "gpt-4o")
        with self.later(26):
            self.assertEqual(self.served(SUMMARY, "gpt-4o")[0], "main")

    def test_the_day_starts_again_with_a_later_chat_on_that_server(self):
        for hours, model in ((0, "work/dsv41"), (20, "work/dsv41"), (30, "deepseek-flash")):
            with self.later(hours):
                self.served(CHAT, model)
        with self.later(30):
            self.assertRefused(self.chat(*SUMMARY, model="gpt-4o"), 400, "several providers")

    def test_the_advised_alias_ends_the_doubt(self):
        self.start(model_aliases={"gpt-4o": "work/dsv41"})
        for model in ("work/dsv41", "deepseek-flash"):
            self.served(CHAT, model)
        self.assertEqual(self.served(SUMMARY, "gpt-4o")[0], "work")

    def test_the_doubt_outlasts_a_restart(self):
        for model in ("work/dsv41", "deepseek-flash"):
            self.served(CHAT, model)
        self.start()
        self.assertRefused(self.chat(*SUMMARY, model="gpt-4o"), 400, "several providers")

    def test_a_chat_is_recent_while_its_answer_runs_or_its_subagents_work(self):
        self.work.will(Say("Long thought.", after=2, then=Silence()))
        running = self.client.begin(*CHAT, until="Long", model="work/dsv41")
        with mock.patch.object(errands, "time", mock.Mock(time=lambda: time.time() + 600)):
            self.served(CHAT, "deepseek-flash")
            self.assertRefused(self.chat(*SUMMARY, model="gpt-4o"), 400, "several providers")
        running.stop()
        self.assertLogged(" 499 ")
        with mock.patch.object(errands, "time", mock.Mock(time=lambda: time.time() + 1200)):
            self.served(SUBAGENT, "work/dsv41")
            self.assertEqual(self.served(SUMMARY, "gpt-4o")[0], "work")

    def test_another_clients_chat_does_not_count(self):
        self.served(CHAT, "work/dsv41")
        self.served([user()], "deepseek-flash", headers={"User-Agent": "curl"})
        self.assertEqual(self.served(SUMMARY, "gpt-4o")[0], "work")

    def test_an_alias_and_a_name_that_the_gateway_serves_mean_that_model(self):
        self.deepseek.rules = lambda raw: None
        self.start(model_aliases={"fast": "deepseek-flash"}, allow_model_passthrough=True)
        for model in ("gpt-5", "work/dsv41"):
            self.served(CHAT, model)
        self.assertEqual([self.served(SUBAGENT, name)[1] for name in ("fast", "gpt-5")], ["deepseek-flash", "gpt-5"])

    def test_a_users_chat_is_refused_even_without_tools_and_so_is_an_errand_under_any_other_name(self):
        for messages, model in ((CHAT, "gpt-4o"), (SUMMARY, "gone/model")):
            self.assertRefused(self.chat(*messages, model=model, tools=...), 400, "has no model named")

    def test_with_only_an_added_key_they_go_to_that_provider(self):
        self.start(added={"kimi": ProviderSettings(self.work.url, None, "sk-kimi")}, access_token=())
        self.assertEqual(self.served(KEY_CHECK, "gpt-4o", key=self.proxy.service.gate.token())[:2], ("work", "kimi-k3"))
        self.assertEqual(self.served(KEY_CHECK, "gpt-4o")[:2], ("main", "deepseek-v4-pro"))

    def test_only_so_many_owners_are_remembered(self):
        self.start(added={}, access_token=())
        with mock.patch.object(errands, "_MAX_REMEMBERED", 1):
            for key in (KEY, "sk-other"):
                self.served(CHAT, "deepseek-flash", key=key)
        self.assertEqual(
            [self.served(SUMMARY, "gpt-4o", key=key)[1] for key in (KEY, "sk-other")],
            ["deepseek-v4-pro", "deepseek-flash"],
        )


class NearlyFull(TwoProviders):
    def steps(self, counts, **options):
        """Whether each step's thinking block advises a summary."""
        history, told = list(CHAT), []
        fake = self.work if "model" in options else self.deepseek
        for count in counts:
            fake.will(Say("R", calls=[item := call()], usage=count and USAGE | {"prompt_tokens": count}))
            answer = self.chat(*history, **options)
            history += [answer.turn, result(item)]
            told.append("/summarize" in answer.text)
        return told

    def test_the_step_after_the_count_passes_85_percent_says_so_once(self):
        self.assertEqual(self.steps([890_000, 892_000, 900_000, None, 910_000, 920_000]), [0, 0, 1, 0, 0, 0])

    def test_a_model_with_another_window_says_nothing_of_the_last_ones(self):
        turn = self.say(Say("R", "So.", usage=USAGE | {"prompt_tokens": 1_000_000}), *CHAT).turn
        self.start(added={"kimi": ProviderSettings(self.work.url, None, "sk-kimi")})
        self.assertNotIn("/summarize", self.chat(*CHAT, turn, query(), model="kimi/kimi-k2.6").text)

    def test_a_refusal_keeps_its_status_although_there_was_something_to_say(self):
        turn = self.say(Say("R", "So.", usage=USAGE | {"prompt_tokens": 1_000_000}), *CHAT).turn
        self.deepseek.will(refuse(400, "Not so."))
        self.assertRefused(self.chat(*CHAT, turn, query()), 400, "Not so.")

    def test_nothing_is_said_where_the_window_is_not_known(self):
        self.assertEqual(self.steps([2_000_000] * 2, model="work/deepseek-v4-pro"), [0, 0])


class BegunElsewhere(TwoProviders):
    IDS = ("Glob:0", "tool_3f2b8c1e-9d4a-4e7b-a1c2-5f6e7d8c9b0a", "call_Zx81aB3dE5gH7jK9mN1pQ3rS", "call_1")

    def test_a_turn_with_an_id_that_deepseek_cannot_have_made_goes_up_without_reasoning_wherever_it_stands(self):
        for item in (call(id=id) for id in self.IDS):
            for rest in ((), (query("More."),)):
                self.assertEqual(self.restored(*CHAT, assistant("", item), result(item), *rest), [""])

    def test_the_thinking_block_says_so_once(self):
        theirs, ours = call(id="Glob:0"), call()
        history = [*CHAT, assistant("", theirs), result(theirs)]
        first = self.say(Say("R", calls=[ours]), *history)
        second = self.chat(*history, first.turn, result(ours))
        self.assertEqual(["Another model made" in answer.text for answer in (first, second)], [True, False])

    def test_lost_reasoning_that_a_model_does_not_insist_on_is_told_once_unless_the_user_has_allowed_it(self):
        lost, ours = call(id="call_" + "0" * 24), call()
        history = [*CHAT, assistant("", lost), result(lost)]
        self.work.will(Say("R", calls=[ours]))
        first = self.chat(*history, model="work/glm-5.3")
        self.assertIn("The reasoning of 1 earlier turn is lost, so work/glm-5.3 goes on without it.", first.text)
        self.assertNotIn("[Proxy", self.chat(*history, first.turn, result(ours), model="work/glm-5.3").text)
        self.start(missing_reasoning_strategy="recover")
        self.assertNotIn("[Proxy", self.chat(*history, model="work/glm-5.3").text)
        self.start()
        self.assertNotIn("[Proxy", self.chat(*history, query("[recover]"), model="work/glm-5.3").text)

    def test_a_lost_turn_with_deepseeks_own_id_fails_closed_and_the_409_leads_with_what_to_type(self):
        for calls in ([call()], [call(id="Glob:0"), call()]):
            answer = self.chat(*CHAT, assistant("", *calls), *map(result, calls))
            self.assertEqual(
                (answer.status, answer.error["message"][:38]), (409, "Begin your next message with [recover]")
            )
            self.assertLess(len(answer.error["message"]), 300)

    def test_it_holds_only_for_cursor_and_only_where_the_form_of_the_ids_is_known(self):
        item = call(id="Glob:0")
        self.assertMiss(user(), assistant("", item), result(item), headers={"User-Agent": "curl"})
        self.start(provider=None)
        self.assertMiss(*CHAT, assistant("", item), result(item))

    def test_a_call_of_ours_whose_id_cursor_made_up_after_stop_keeps_its_reasoning(self):
        self.deepseek.will(Say("Ours.", calls=[call()], after=4, then=Silence()))
        self.client.begin(*CHAT, until="tool_calls").stop()
        item = call(arguments="", id=self.IDS[1])
        self.assertEqual(self.restored(*CHAT, assistant("", item), result(item), query("Go on.")), ["Ours."])
