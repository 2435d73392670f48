"""What each kind of client gets, on default settings."""

from .support.client import CURSOR, assistant, system, user
from .support.deepseek import USAGE, Say, call, refuse
from .support.harness import ProxyTest

MIRRORED = "<think>\nNothing to do.\n</think>\n\nDone."
CURSORS_PROMPT = (system(), user("<user_info>OS: macOS</user_info>"), user("<user_query>Hi</user_query>"))


def agent(name):
    return {"User-Agent": name}


class Mirror(ProxyTest):
    def test_cursor_gets_it_by_its_agent_or_its_prompt(self):
        self.assertEqual([self.chat(headers=CURSOR).text, self.chat(*CURSORS_PROMPT).text], [MIRRORED] * 2)

    def test_no_other_client_gets_it(self):
        for name in ("curl/8.5.0", "OpenAI/Python 2.20.0", "opencode/1.19.5", "langchain/1.0", ""):
            answer = self.chat(headers=agent(name))
            self.assertEqual((answer.text, answer.reasoning), ("Done.", "Nothing to do."), name)

    def test_the_suffix_plain_in_the_model_setting_holds_for_a_request_without_a_name(self):
        self.start(model="deepseek-flash:plain")
        self.assertEqual(
            [self.chat(model=name, headers=CURSOR).text for name in ("", "deepseek-flash")], ["Done.", MIRRORED]
        )

    def test_the_suffix_plain_turns_it_off_alone_or_beside_an_effort(self):
        for suffix, effort in ((":plain", "high"), (":max:plain", "max"), (":PLAIN:low", "low")):
            answer = self.chat(model=f"deepseek-v4-pro{suffix}", headers=CURSOR)
            sent = self.deepseek.requests[-1]
            self.assertEqual(
                (answer.text, sent["model"], sent["reasoning_effort"]), ("Done.", "deepseek-v4-pro", effort)
            )

    def test_another_clients_turn_that_starts_with_the_tag_is_kept(self):
        example = "<think>\nAn example.\n</think>\n\nYes."
        sent = self.sent(user(), assistant(example), user())
        self.assertEqual(sent["messages"][1]["content"], example)

    def test_a_prefix_that_starts_with_the_tag_is_always_kept(self):
        self.assertEqual(
            self.sent(user(), assistant("<think>\nSo", prefix=True), headers=CURSOR)["messages"][1]["content"],
            "<think>\nSo",
        )

    def test_a_chat_that_had_it_goes_on_without_it(self):
        turn = self.chat(headers=CURSOR).turn
        for options in ({"model": "deepseek-v4-pro:plain", "headers": CURSOR}, {}):
            sent = self.sent(user(), turn, user(), **options)
            self.assertEqual(sent["messages"][1], assistant("Done.", reasoning_content="Nothing to do."))


class Usage(ProxyTest):
    def carriers(self, **options):
        return [(len(event["choices"]), event["usage"]) for event in self.chat(**options).events if "usage" in event]

    def test_it_rides_on_the_finish_chunk(self):
        self.assertEqual(self.carriers(), [(1, USAGE)])

    def test_it_has_a_chunk_without_choices_for_cursor_and_for_a_client_that_asks(self):
        for options in ({"headers": CURSOR}, {"stream_options": {"include_usage": True}}):
            self.assertEqual(self.carriers(**options), [(0, USAGE)])


class OpenAiSdk(ProxyTest):
    HEADERS = agent("OpenAI/Python 3.76.1")

    def test_a_prompt_that_quotes_cursors_tags_does_not_make_it_cursor(self):
        self.assertTrue(all(event["choices"] for event in self.chat(*CURSORS_PROMPT, headers=self.HEADERS).events))

    def test_every_delta_has_both_texts(self):
        answer = self.say(Say("Hm.", "So.", [call()]), user(), headers=self.HEADERS)
        self.assertEqual({(type(d["reasoning_content"]), type(d["content"])) for d in answer.deltas}, {(str, str)})

    def test_a_whole_reply_has_its_reasoning_even_if_that_is_empty(self):
        answer = self.say(Say("", "So."), user(), headers=self.HEADERS, stream=False)
        self.assertEqual(answer.deltas[0]["reasoning_content"], "")


class Cursor(ProxyTest):
    def start(self, limits=None, **settings):
        return super().start(limits, model_aliases={"claude-x": "deepseek-v4-pro"}, **settings)

    def test_it_is_known_by_its_prompt_under_any_agent_string(self):
        self.start({"retry_budget": 0})
        self.deepseek.otherwise = refuse(503, "Busy.")
        headers = agent("Go-http-client/2.0")
        self.assertRefused(self.chat(*CURSORS_PROMPT, headers=headers), 400, "(HTTP 503)")
        self.assertRefused(self.chat(*CURSORS_PROMPT[:2], headers=headers), 503, "Busy.")
        self.assertRefused(self.chat(system("<user_info><user_query>"), user(), headers=headers), 503, "Busy.")

    def test_its_validated_tool_choice_means_auto(self):
        self.assertEqual(self.sent(tool_choice="validated", headers=CURSOR)["tool_choice"], "auto")

    def test_its_login_id_and_its_limit_for_claude_names_are_left_out(self):
        sent = self.sent(model="claude-x", user="auth0|me", max_tokens=4096, headers=CURSOR)
        self.assertFalse({"user", "max_tokens"} & sent.keys())

    def test_any_other_limit_and_any_other_clients_fields_are_kept(self):
        self.assertEqual(self.sent(model="claude-x", max_tokens=4097, headers=CURSOR)["max_tokens"], 4097)
        self.assertEqual(self.sent(max_tokens=4096, headers=CURSOR)["max_tokens"], 4096)
        self.assertEqual(self.sent(model="claude-x", user="me", max_tokens=4096)["user"], "me")


class Names(ProxyTest):
    def served(self, model, **fields):
        sent = self.sent(model=model, **fields)
        return sent["model"], sent.get("reasoning_effort", "off")

    def test_an_alias_stands_for_a_model_with_its_suffixes(self):
        self.start(model_aliases={"gpt-4o-mini": "deepseek-flash:nothink", "fast": "deepseek-flash:plain"})
        self.assertEqual(self.served("GPT-4o-mini"), ("deepseek-flash", "off"))
        self.assertEqual(self.served("gpt-4o-mini:max"), ("deepseek-flash", "max"))
        answer = self.chat(model="fast")
        self.assertEqual((answer.text, answer.json["model"]), ("Done.", "fast"))
        self.assertEqual(self.client.get("/v1/models/fast").json["id"], "fast")

    def test_an_alias_may_lead_to_a_name_without_deepseek_in_it(self):
        self.start(model_aliases={"big:7b": "ep-2026"})
        self.deepseek.rules = lambda raw: None
        self.assertEqual(self.served("big:7b:low"), ("ep-2026", "low"))

    def test_retired_names_mean_flash_on_deepseeks_own_api(self):
        self.start(provider="deepseek")
        for name, effort in (("deepseek-chat", "off"), ("deepseek-reasoner", "high"), ("deepseek-v4.1-flash", "high")):
            self.assertEqual(self.served(name), ("deepseek-flash", effort))
        self.assertEqual(self.served("deepseek-chat", reasoning_effort="low"), ("deepseek-flash", "low"))
        self.assertEqual(len(self.deepseek.requests), 4)

    def test_an_unknown_address_gets_a_retired_name_until_it_refuses_it(self):
        self.assertEqual([self.served("deepseek-chat") for _ in range(2)], [("deepseek-flash", "off")] * 2)
        self.assertEqual([sent["model"] for sent in self.deepseek.requests], ["deepseek-chat", *["deepseek-flash"] * 2])

    def test_other_ways_to_switch_thinking_are_understood(self):
        self.start(thinking="disabled")
        for on in (True, False):
            for fields in ({"enable_thinking": on}, {"reasoning": on}, {"reasoning": {"enabled": on}}):
                self.assertEqual(self.served("deepseek-flash", **fields)[1], "high" if on else "off")
                self.assertNotIn("reasoning", self.deepseek.requests[-1])
            self.start()

    def test_a_model_that_is_not_listed_is_a_404(self):
        self.assertRefused(self.client.get("/v1/models/nope"), 404, "deepseek-v4-pro, deepseek-flash")


class DeepSeeksOwnFeatures(ProxyTest):
    def test_its_server_tools_and_what_they_did_pass_in_both_directions(self):
        tools = [{"type": "deepseek_web_search"}, {"type": "deepseek_read_url"}]
        extras = {"server_tool_calls": [{"signature": "s"}], "annotations": [{"type": "url_citation"}]}
        whole = Say("Hm.", "Found.").whole()
        whole["choices"][0]["message"] |= extras
        for stream in (True, False):
            answer = self.say(lambda handler, request: handler.reply(200, whole), user(), tools=tools, stream=stream)
            self.assertTrue(any(extras.items() <= delta.items() for delta in answer.deltas))
        sent = self.sent(user(), assistant("Found.", **extras), user(), tools=tools)
        self.assertEqual((sent["tools"], sent["messages"][1]["server_tool_calls"]), (tools, [{"signature": "s"}]))

    def test_an_image_by_file_id_is_passed_on_unless_it_is_another_makers(self):
        own = {"type": "file", "file_id": "abc"}
        parts = [own, {"type": "input_image", "file_id": "file-api-1"}, {"type": "file", "file": {"file_id": "file-1"}}]
        first, second, third = self.sent(user(parts), model="deepseek-flash")["messages"][0]["content"]
        self.assertEqual((first, second, third["type"]), (own, own | {"file_id": "file-api-1"}, "text"))


class OtherProtocols(ProxyTest):
    def test_their_404_says_how_to_use_deepseek_directly(self):
        for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            answer = self.client.post({}, path)
            self.assertEqual(answer.status, 404)
            self.assertRegex(answer.error["message"], "Chat Completions.*wire_api.*ANTHROPIC_BASE_URL")
