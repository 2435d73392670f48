"""Models, thinking, tools and the other parameters."""

from unittest import mock

from deepseek_cursor_proxy.backends.completions.schemas import valid_parameters

from .support.client import assistant, chat_body, result, system, tool, user
from .support.deepseek import Say, call
from .support.harness import ProxyTest
from .support.pictures import image
from .support.stages import built


class ModelsAndThinking(ProxyTest):
    def mode(self, **fields):
        sent = self.sent(**fields)
        self.assertEqual(sent["thinking"]["type"] == "enabled", "reasoning_effort" in sent)
        return sent.get("reasoning_effort", "off")

    def test_each_word_for_an_effort_becomes_one_of_deepseeks(self):
        table = {"minimal": "low", "low": "low", "medium": "high", "xhigh": "high", "ultra": "max", "none": "off"}
        self.assertEqual({word: self.mode(reasoning_effort=word) for word in table}, table)

    def test_a_forced_tool_wins_over_the_name_the_body_and_the_settings(self):
        self.start(thinking="disabled", reasoning_effort="max")
        self.deepseek.otherwise = Say(calls=[call()])
        for fields, expected in (
            ({}, "off"),
            ({"thinking": {"type": "adaptive", "budget_tokens": 9}}, "max"),
            ({"reasoning_effort": "LOW"}, "low"),
            ({"reasoning_effort": "low", "thinking": {"type": "disabled"}}, "off"),
            ({"reasoning_effort": "none", "thinking": True}, "max"),
            ({"model": "deepseek-v4-pro:low", "thinking": {"type": "disabled"}}, "low"),
            ({"model": "deepseek-v4-pro:nothink", "reasoning_effort": "high"}, "off"),
            ({"model": "deepseek-v4-pro:max", "tool_choice": "required"}, "off"),
        ):
            self.assertEqual(self.mode(**fields), expected, fields)

    def test_a_decorated_name_is_understood_and_echoed(self):
        self.start(model="deepseek-flash")
        for asked, model, effort in (
            ("deepseek-v4-pro:max", "deepseek-v4-pro", "max"),
            ("DeepSeek-V4-Pro-thinking-low[1m]", "deepseek-v4-pro", "low"),
            ("deepseek-v4-pro:max-thinking", "deepseek-v4-pro", "max"),
        ):
            answer = self.chat(model=asked)
            self.assertEqual({event["model"] for event in answer.events}, {asked})
            sent = self.deepseek.requests[-1]
            self.assertEqual((sent["model"], sent["reasoning_effort"]), (model, effort))
        self.assertEqual(self.sent(model=...)["model"], "deepseek-flash")
        self.assertRefused(self.chat(model="deepseek-v9"), 400, "Correct the model's name")

    def test_passthrough_sends_any_name(self):
        self.start(allow_model_passthrough=True).chat(model="qwen:7b")
        self.assertEqual(self.deepseek.requests[-1]["model"], "qwen:7b")

    def test_a_forced_choice_keeps_its_meaning(self):
        named = {"type": "function", "function": {"name": "read"}}
        self.deepseek.otherwise = Say(None, calls=[call()])
        for choice, expected in (
            ("required", "required"),
            ({"type": "any"}, "required"),
            (named, named),
            ({"type": "tool", "name": "read"}, named),
        ):
            for thinking in ("enabled", "disabled"):
                sent = self.sent(tool_choice=choice, thinking={"type": thinking})
                self.assertEqual((sent["tool_choice"], sent["thinking"]), (expected, {"type": "disabled"}))
        self.assertLogged("thinking is off for this request")
        item = call()
        turn = self.say(Say(None, calls=[item]), user(), tool_choice="required").turn
        self.assertEqual(self.restored(user(), turn, result(item)), [""])

    def test_a_thinking_level_changes_the_presentation(self):
        self.assertNotIn("cursor_parameters", self.client.get("/v1/models").json["data"][0])
        self.start(thinking_level="low", reasoning_effort="low")
        answer = self.say(Say("Hm.", "Yes."), user(), stream=False)
        self.assertEqual(answer.deltas, [{"role": "assistant", "content": "Yes."}])
        self.assertEqual(answer.json["cursor_metadata"]["thinking"], "Hm.")
        self.assertEqual(self.restored(user(), answer.turn, user()), ["Hm."])
        self.assertEqual(self.client.get("/v1/models").json["data"][0]["cursor_parameters"][0]["id"], "thinking")
        self.assertEqual(self.mode(cursor_params={"thinking": "max"}), "max")
        self.assertNotIn("cursor_metadata", self.chat(stream=False, cursor_params={"thinking": "off"}).json)


class Tools(ProxyTest):
    def names(self):
        return [item["function"]["name"] for item in self.deepseek.requests[-1]["tools"]]

    def test_a_forbidden_name_is_legal_upstream_and_the_clients_own_downstream(self):
        tools = [tool(name) for name in ("docs.search", "docs_search", "docs search", "x" * 200, "docs_search")]
        self.sent(tools=tools)
        names = self.names()
        self.assertEqual((len(set(names)), names[1]), (4, "docs_search"))
        for name in names:
            self.assertRegex(name, r"^[a-zA-Z0-9_-]{1,128}$")
        for stream in (True, False):
            made = call(names[0])
            answer = self.say(Say("R1", calls=[made]), user(), tools=tools, stream=stream)
            self.assertEqual(answer.calls[0]["function"]["name"], "docs.search")
            self.assertEqual(self.restored(user(), answer.turn, result(made), tools=[tool()]), ["R1"])
            self.assertEqual(self.deepseek.messages[1]["tool_calls"], [made])
        self.sent(tools=[tool("docs.search"), tool(names[0])])
        self.assertEqual(len(set(self.names())), 2)

    def test_strict_only_when_all_are(self):
        strict = [tool("a", strict=True), tool("b", strict=True)]
        self.assertEqual(self.sent(tools=strict)["tools"], strict)
        self.assertEqual(self.sent(tools=[strict[0], tool("b")])["tools"], [tool("a"), tool("b")])
        in_json_mode = self.sent(tools=strict, response_format={"type": "json_object"})
        self.assertEqual(in_json_mode["tools"], [tool("a"), tool("b")])

    def test_strict_only_for_schemas_that_deepseek_can_enforce(self):
        for inner in (
            {"type": "string", "format": "date-time"},
            {"type": ["string", "null"], "enum": ["a", None]},
            {"type": "integer", "minimum": 0.5},
            {"type": "string", "minLength": 1},
            {"type": "number", "default": "1"},
            {"type": ["boolean", "array"]},
            {"type": "array"},
            {"type": "object"},
            {"anyOf": [{"enum": ["a"]}]},
        ):
            schema = {"type": "object", "properties": {"a": inner}}
            sent = self.sent(tools=[tool("a", schema, strict=True), tool("b", strict=True)])
            self.assertEqual(sent["tools"], [tool("a", schema), tool("b")])
        self.assertLogged("left out `strict`")

    def test_what_deepseek_refuses_beside_a_prefix(self):
        begun = assistant("{", prefix=True)
        sent = self.sent(user(), begun, user(), begun, tools=..., response_format={"type": "json_object"}, seed=-1)
        self.assertEqual([message.get("prefix") for message in sent["messages"][-3:]], [None, None, True])
        self.assertEqual((sent.get("response_format"), sent["seed"]), (None, 2**63 - 1))

    def test_no_tools_means_no_choice(self):
        self.assertFalse({"tools", "tool_choice"} & self.sent(tools=None, tool_choice="auto").keys())

    def test_allowed_tools_limits_the_list(self):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "b"}]}
        self.assertEqual(self.sent(tools=[tool("a"), tool("b")], tool_choice=choice)["tools"], [tool("b")])

    def test_a_loose_schema_is_made_valid(self):
        self.assertEqual(self.sent(tools=[tool("f", {})])["tools"], [tool("f", {"type": "object"})])
        for loose, expected in (
            ({"type": "STRING", "required": None}, {"type": "string"}),
            ({"minimum": "1", "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
            ({"items": ["int"]}, {"prefixItems": [{"type": "integer"}]}),
            ({"description": "Id.", "pattern": "("}, {"description": 'Id. (pattern: "(")'}),
            ({"pattern": "^{a}$"}, {"description": '(pattern: "^{a}$")'}),
            ({"$ref": "#/nowhere"}, {"description": '($ref: "#/nowhere")'}),
            ({"$id": "x", "$schema": "http://json-schema.org/draft-07/schema#"}, {}),
            ({"not": "true", "if": None, "else": 5}, {"not": True, "else": {"description": "5"}}),
            ({"anyOf": [], "properties": []}, {"properties": {}, "description": "(anyOf: [])"}),
            ({"properties": 1, "type": "x"}, {"description": '(properties: 1) (type: "x")'}),
            ({"dependencies": 1, "dependentRequired": 2}, {"description": "(dependencies: 1) (dependentRequired: 2)"}),
            ({"dependencies": {"a": ["b"], "c": "int"}}, {"dependencies": {"a": ["b"], "c": {"type": "integer"}}}),
            ({"dependentRequired": {"a": "b"}}, {"dependentRequired": {"a": ["b"]}}),
            ({"patternProperties": {"^a": "str"}}, {"patternProperties": {"^a": {"type": "string"}}}),
            ({"minimum": "low", "maxLength": -1}, {"description": '(minimum: "low") (maxLength: -1)'}),
            ({"$ref": "https://example.com/a"}, {"description": '($ref: "https://example.com/a")'}),
            (
                {"$ref": "#/properties/a/items", "items": [{}]},
                {"prefixItems": [{}], "description": '($ref: "#/properties/a/items")'},
            ),
            (
                {"$ref": "#/properties/a/anyOf/1", "anyOf": [{}]},
                {"anyOf": [{}], "description": '($ref: "#/properties/a/anyOf/1")'},
            ),
            ({"properties": {"type": {"required": True}}}, {"properties": {"type": {}}, "required": ["type"]}),
        ):
            self.assertEqual(valid_parameters({"properties": {"a": loose}})["properties"]["a"], expected)

    def test_a_root_that_is_not_an_object_becomes_one(self):
        self.assertEqual(valid_parameters('{"type": "string"}'), {"type": "object", "description": '(type: "string")'})

    def test_a_strict_tool_with_an_old_form_of_definitions_is_valid(self):
        schema = {"type": "object", "$def": {"A": {"type": "string", "required": True}}}
        expected = tool("f", {"type": "object", "$def": {"A": {"type": "string"}}}, strict=True)
        self.assertEqual(self.sent(tools=[tool("f", schema, strict=True)])["tools"], [expected])

    def test_a_reference_to_a_chinese_name_is_kept_as_a_uri(self):
        mended = valid_parameters({"properties": {"a": {"$ref": "#/$defs/用户"}}, "$defs": {"用户": {}}})
        self.assertEqual(mended["properties"]["a"], {"$ref": "#/$defs/%E7%94%A8%E6%88%B7"})
        self.assertEqual(valid_parameters(mended), mended)

    def test_a_reference_into_a_long_list_does_not_walk_it(self):
        class Options(list):
            walks = 0

            def __iter__(self):
                Options.walks += 1
                return super().__iter__()

        references = {str(number): {"$ref": f"#/anyOf/{number}"} for number in range(50)}
        mended = valid_parameters({"properties": references, "anyOf": Options([{}] * 50)})
        self.assertEqual((mended["properties"], Options.walks), (references, 1))

    def test_a_valid_schema_is_untouched(self):
        schema = {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"default": None, "enum": [None, {"type": "X"}]}},
            "$defs": {"A": {"type": ["string", "null"], "pattern": r"^(?!\.)[\p{L}\d-]+\\z$", "x-custom": 1}},
            "additionalProperties": False,
        }
        self.assertEqual(list(valid_parameters(schema).items()), list(schema.items()))


class Others(ProxyTest):
    def test_mended_and_unknown_parameters(self):
        sent = self.sent(
            stream=False,
            stream_options={"include_usage": True},
            max_completion_tokens=10**6,
            stop=["", "END"],
            top_logprobs=2,
            temperature=None,
            vendor_knob={"a": 1},
        )
        rest = {name: sent[name] for name in sent.keys() - {*chat_body([]), "thinking", "reasoning_effort"}}
        expected = {
            "max_tokens": 393_216,
            "stop": ["END"],
            "logprobs": True,
            "top_logprobs": 2,
            "vendor_knob": {"a": 1},
        }
        self.assertEqual(rest, expected)

    def test_a_users_name_is_passed_on(self):
        self.assertEqual(self.sent(user() | {"name": "kim"})["messages"], [user() | {"name": "kim"}])

    def test_json_mode_is_announced_in_a_chat_of_system_messages_alone(self):
        sent = self.sent(system(), response_format={"type": "json_object"})
        self.assertEqual(sent["messages"], [system("You are a coding agent.\n\nReply with one JSON object.")])

    def test_the_instruction_for_json_leaves_other_system_messages_and_images_as_they_are(self):
        words = [{"type": "text", "text": text} for text in ("B", "Reply with one JSON object.")]
        chat = [system("A"), system([words[0], image()]), user(), system("C")]
        body = built({"messages": chat, "response_format": {"type": "json_object"}})
        self.assertEqual(body["messages"], [chat[0], system([words[0], image(), words[1]]), *chat[2:]])

    def test_a_body_that_exhausts_the_stack_is_a_400(self):
        with mock.patch("deepseek_cursor_proxy.clients.dialects.read_tools", side_effect=RecursionError):
            self.assertRefused(self.chat(), 400, "nested too deeply")

    def test_minus_one_means_no_token_limit(self):
        self.assertNotIn("max_tokens", self.sent(max_tokens=-1))

    def test_json_output_is_asked_for_in_deepseeks_way(self):
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"required": ["age"]}}}
        sent = self.sent(system(), user(), response_format=wanted)
        self.assertEqual(sent["response_format"], {"type": "json_object"})
        self.assertRegex(sent["messages"][0]["content"], r'(?s)^You are a coding agent.*JSON.*{"required":\["age"\]}')
        self.assertIn("JSON", self.sent(user(), response_format={"type": "json_object"})["messages"][0]["content"])
        self.assertEqual(
            self.sent(user("As json"), response_format={"type": "json_object"})["messages"], [user("As json")]
        )

    def test_a_bad_field_is_named_and_nothing_goes_upstream(self):
        deep = []
        for _ in range(200):
            deep = [deep]
        for field, fields in (
            ("n", {"n": 2}),
            ("model", {"model": 5}),
            ("model", {"model": "deepseek-v4-pro:hgih"}),
            ("messages", {"messages": []}),
            ("messages", {"messages": "hi"}),
            ("messages[1]", {"messages": [user(), 5]}),
            ("messages[0].role", {"messages": [{"role": "wizard"}]}),
            ("messages[0].tool_calls", {"messages": [{"role": "assistant", "tool_calls": "x"}]}),
            ("tools[0].function.name", {"tools": [{"function": {"description": "x"}}]}),
            ("tools", {"tools": [tool("f", {"default": deep})]}),
            ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "nope"}}}),
            ("stream", {"stream": "yes"}),
            ("temperature", {"temperature": 3}),
            ("max_tokens", {"max_tokens": "many"}),
            ("reasoning_effort", {"reasoning_effort": "mx"}),
            ("stop", {"stop": list("abcdefghijklmnopq")}),
            ("response_format.type", {"response_format": {"type": "xml"}}),
            ("model", {"model": "x" * 257}),
            ("modalities", {"modalities": ["audio"]}),
            ("max_tokens", {"max_tokens": 0}),
            ("top_logprobs", {"top_logprobs": 21}),
            ("stop", {"stop": [1]}),
            ("thinking", {"thinking": "maybe"}),
            ("cursor_params", {"cursor_params": {"fast": "true"}}),
            ("tool_choice", {"tool_choice": "sometimes"}),
            ("tool_choice", {"tool_choice": "required", "tools": []}),
            ("response_format.json_schema", {"response_format": {"type": "json_schema", "json_schema": 1}}),
            ("metadata", {"metadata": deep}),
        ):
            answer = self.client.post(chat_body([user()]) | fields)
            self.assertRefused(answer, 400, f"`{field}`")
            self.assertEqual(answer.error["param"], field)
        for body in (b"", b"{", b"[]", b'{"n":NaN}', b'{"n":1e999}', b"\xff", b"[" * 100_000):
            self.assertRefused(self.client.post(body), 400, "`body`")
        self.assertEqual(self.deepseek.requests, [])
