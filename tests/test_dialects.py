"""Each dialect becomes plain chat, gets its reasoning back, and is answered in chat chunks."""

import json

from .support.client import assistant, result, system, tool, user
from .support.deepseek import Say, call
from .support.harness import ProxyTest
from .support.pictures import data_url, image

PATCH = '*** Begin Patch\n+print("é\\n 🙂")\t\n*** End Patch'
APPLY_PATCH = {"type": "custom", "name": "ApplyPatch", "format": {"syntax": "lark", "definition": "start: patch"}}


class Responses(ProxyTest):
    def test_items_become_one_turn_with_its_reasoning(self):
        self.start(model_aliases={"gpt-5.4": "deepseek-v4-pro"})
        first, second = call("read", '{"path": "a"}'), call("read", '{"path": "b"}')
        items = [{"role": "user", "content": [{"type": "input_text", "text": "Fix it"}]}]
        body = {
            "model": "gpt-5.4",
            "stream": True,
            "instructions": "Be brief.",
            "input": items,
            "tools": [{"type": "function", **tool()["function"]}, {"type": "web_search"}],
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "reasoning": {"effort": "low", "summary": "auto"},
            "max_output_tokens": 99,
        }
        self.deepseek.will(Say("R1", "Looking.", [first, second]))
        answer = self.client.post(body)
        self.assertEqual((answer.calls, answer.json["model"]), ([first, second], "gpt-5.4"))
        items.append({"type": "reasoning", "summary": [], "encrypted_content": "x"})
        items.append(
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer.text}]}
        )
        items += [{"type": "function_call", "call_id": item["id"], **item["function"]} for item in (first, second)]
        items += [{"type": "function_call_output", "call_id": item["id"], "output": "ok"} for item in (first, second)]
        self.assertIsNone(self.client.post(body).error)
        turn = assistant("Looking.", first, second, reasoning_content="R1")
        self.assertEqual(
            self.deepseek.requests[-1],
            {
                "model": "deepseek-v4-pro",
                "messages": [system("Be brief."), user("Fix it"), turn, result(first), result(second)],
                "tools": [tool()],
                "max_tokens": 99,
                "stream": True,
                "stream_options": {"include_usage": True},
                "thinking": {"type": "enabled"},
                "reasoning_effort": "low",
            },
        )
        self.assertLogged("left out .* web_search")

    def test_a_bare_prompt_is_a_user_message(self):
        self.assertEqual(self.client.post({"input": "Hello"}).text, "Done.")
        self.assertEqual(self.deepseek.messages, [user("Hello")])

    def test_a_reasoning_item_joins_its_turn_and_a_reference_is_skipped(self):
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Mine."}]}
        items = [user(), thought, {"type": "item_reference", "id": "x"}, assistant("Hi."), user()]
        self.client.post({"input": items})
        self.assertEqual(self.deepseek.messages, [user(), assistant("Hi.", reasoning_content="Mine."), user()])

    def test_its_text_format_is_json_mode(self):
        self.client.post({"input": "Hi", "text": {"format": {"type": "json_schema", "schema": {"title": "Age"}}}})
        self.assertIn('{"title":"Age"}', self.deepseek.messages[0]["content"])

    def test_tools_in_a_namespace_are_offered_one_by_one(self):
        group = {"type": "namespace", "tools": [{"type": "function", **tool()["function"]}]}
        self.assertEqual(self.sent(tools=[group])["tools"], [tool()])


class CustomTools(ProxyTest):
    def test_the_client_gets_the_bare_patch_at_every_split(self):
        wrapped = json.dumps({"input": PATCH})
        for options in ({"stream": False, "piece": 1}, *({"stream": True, "piece": size} for size in range(1, 9))):
            reply = Say(calls=[call("ApplyPatch", wrapped)], piece=options["piece"])
            answer = self.say(reply, user(), tools=[tool(), APPLY_PATCH], stream=options["stream"])
            self.assertEqual(answer.calls[0]["function"], {"name": "ApplyPatch", "arguments": PATCH})
        schema = self.deepseek.requests[-1]["tools"][1]["function"]["parameters"]
        self.assertEqual((schema["required"], schema["properties"]["input"]["type"]), (["input"], "string"))
        self.assertIn("start: patch", schema["properties"]["input"]["description"])

    def test_each_form_of_the_history_is_restored_even_once_the_tool_is_gone(self):
        made = call("ApplyPatch", json.dumps({"input": PATCH}))
        raw = self.say(Say("R1", calls=[made]), user(), tools=[APPLY_PATCH]).calls[0]
        typed = {"id": made["id"], "type": "custom", "custom": {"name": "ApplyPatch", "input": PATCH}}
        item = {"type": "custom_tool_call", "call_id": made["id"], "name": "ApplyPatch", "input": PATCH}
        for turn in (assistant("", raw), assistant("", typed), item):
            for tools in ([APPLY_PATCH], [tool()]):
                sent = self.sent(user(), turn, result(made), tools=tools)
                self.assertEqual(sent["messages"][1], assistant("", made, reasoning_content="R1"))

    def test_the_patch_arrives_even_if_the_model_ignores_the_schema(self):
        for arguments in (json.dumps({"patch": PATCH}), PATCH, json.dumps({"why": "x", "input": PATCH})):
            answer = self.say(Say("R1", calls=[call("ApplyPatch", arguments)]), user(), tools=[APPLY_PATCH])
            self.assertEqual(answer.calls[0]["function"]["arguments"], PATCH)
            self.assertEqual(self.restored(user(), answer.turn, result(answer.calls[0]), tools=[APPLY_PATCH]), ["R1"])

    def test_a_patch_that_is_not_valid_json_arrives_whole(self):
        for arguments, expected in (
            ('{"input": "a\\nprint("hi")\\nb"}', 'a\nprint("hi")\nb'),
            ('{"input": "a \\d\\n\\"b\\""}', 'a \\d\n"b"'),
            ('{"input": "a", "why": "x"}', "a"),
        ):
            answer = self.say(Say(calls=[call("ApplyPatch", arguments)]), user(), tools=[APPLY_PATCH])
            self.assertEqual(answer.calls[0]["function"]["arguments"], expected)

    def test_it_can_be_forced(self):
        self.deepseek.will(Say(None, calls=[call("ApplyPatch", '{"input": "a"}')]))
        sent = self.sent(user(), tools=[APPLY_PATCH], tool_choice={"type": "custom", "name": "ApplyPatch"})
        self.assertEqual(sent["tool_choice"], {"type": "function", "function": {"name": "ApplyPatch"}})


class Anthropic(ProxyTest):
    def test_blocks_become_a_turn_its_result_and_the_users_words(self):
        self.start(model_aliases={"claude-x": "deepseek-v4-pro"})
        fields = {
            "model": "claude-x",
            "system": [{"type": "text", "text": "Be brief."}],
            "tool_choice": {"type": "auto"},
            "tools": [{"name": "read", "input_schema": tool()["function"]["parameters"]}],
        }
        question = user([{"type": "text", "text": "Open a.py", "cache_control": {"type": "ephemeral"}}])
        item = call()
        self.say(Say("R1", calls=[item]), question, **fields)
        use = {"type": "tool_use", "id": item["id"], "name": "read", "input": {"path": "a.py"}}
        outcome = {"type": "tool_result", "tool_use_id": item["id"], "content": [{"type": "text", "text": "x = 1"}]}
        sent = self.sent(question, assistant([use]), user([{"type": "text", "text": "And?"}, outcome]), **fields)
        turn = assistant("", item, reasoning_content="R1")
        expected = [system("Be brief."), user("Open a.py"), turn, result(item, "x = 1"), user("And?")]
        self.assertEqual((sent["messages"], sent["tools"], sent["tool_choice"]), (expected, [tool()], "auto"))
        self.assertNotIn("system", sent)

    def test_a_result_that_is_an_error_says_so(self):
        use = {"type": "tool_use", "id": "call_00_ET_x", "name": "read", "input": {}}
        failed = {"type": "tool_result", "tool_use_id": use["id"], "content": "No such file.", "is_error": True}
        sent = self.sent(user(), assistant([use]), user([failed]))["messages"]
        self.assertEqual(sent[2], result(use, "[The tool reported an error.]\n\nNo such file."))

    def test_its_parameters_get_their_chat_names(self):
        config = {"effort": "max", "format": {"schema": {}}}
        sent = self.sent(stop_sequences=["END"], output_config=config, anthropic_version="1")
        self.assertEqual((sent["stop"], sent["reasoning_effort"]), (["END"], "max"))
        self.assertEqual((sent["response_format"], "anthropic_version" in sent), ({"type": "json_object"}, False))
        self.assertEqual(self.sent(output_config={"effort": "low"})["reasoning_effort"], "low")

    def test_a_text_document_is_read_and_any_other_attachment_is_named(self):
        document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
        parts = [document, {"type": "file", "file": {"filename": "a.pdf"}}, {"type": "odd", "text": "Odd."}]
        self.assertRegex(
            self.sent(user(parts))["messages"][0]["content"], r"^Notes\n\nBuy milk.\n\n\[.*a.pdf]\n\nOdd.$"
        )

    def test_an_image_that_is_attached_as_a_file_is_an_image(self):
        sent = self.sent(user([{"type": "file", "file": {"file_data": data_url()}}]), model="deepseek-flash")
        self.assertEqual(sent["messages"], [user([image()])])


class Legacy(ProxyTest):
    def test_functions_become_tools_and_the_reply_has_both_forms(self):
        fields = {"tools": ..., "functions": [tool()["function"]], "function_call": "auto", "stream": False}
        answer = self.say(Say("R1", calls=[call(), call("read", "{}")]), user(), **fields)
        function_call = answer.deltas[0]["function_call"]
        self.assertEqual(function_call, answer.calls[0]["function"])
        history = (assistant(None, function_call=function_call), {"role": "function", "name": "read", "content": "ok"})
        sent = self.sent(user(), *history, **fields)
        made = sent["messages"][1]["tool_calls"][0]
        self.assertEqual(sent["messages"][1:], [assistant("", made, reasoning_content="R1"), result(made)])
        self.assertEqual((sent["tools"], sent["tool_choice"]), ([tool()], "auto"))
        self.assertFalse({"functions", "function_call"} & sent.keys())

    def test_the_reply_has_the_legacy_call_and_finish_streamed_or_not(self):
        for stream in (True, False):
            answer = self.say(
                Say(calls=[call(), call("read", "{}")]),
                user(),
                tools=...,
                functions=[tool()["function"]],
                stream=stream,
            )
            pieces = [delta["function_call"] for delta in answer.deltas if "function_call" in delta]
            joined = {name: "".join(piece.get(name, "") for piece in pieces) for name in ("name", "arguments")}
            self.assertEqual((joined, answer.finish), (call()["function"], "function_call"))
