"""What the Cursor backend promises. It runs on the fake bridge, and in conformance on the real one."""

from .bridge import ANSWER, CURSOR_KEY, THINKING
from .client import assistant, system, tool, user

PLAIN = {"model": "composer-2.5", "tools": ..., "key": "not-needed"}


class CursorContract:
    """Needs `bridge_variables()`, and `last_run()` to give the prompt's bytes and the model's parameters."""

    def cursor(self, *flags, **variables):
        variables = {"CURSOR_API_KEY": CURSOR_KEY, **self.bridge_variables(), **variables}
        return self.launch("--backend", "cursor", *flags, **variables)

    def test_with_thinking_off_it_is_a_plain_completion(self):
        proxy = self.cursor()
        self.assertEqual(proxy.get("/health").json, {"status": "ok", "bridge": "connected"})
        for stream in (True, False):
            answer = proxy.chat(**PLAIN, stream=stream)
            self.assertEqual((answer.text, answer.finish), ("".join(ANSWER), "stop"))
            self.assertEqual(answer.json["usage"]["total_tokens"], 120)
            self.assertNotRegex(answer.body, b"reasoning_content|cursor_metadata")
        self.assertEqual(self.last_run()[1], {})

        models = {item["id"]: item["cursor_parameters"] for item in proxy.get("/v1/models").json["data"]}
        values = [{"value": "low", "display_name": "Low"}, {"value": "high", "display_name": "High"}]
        self.assertEqual(models["composer-2.5"], [{"id": "thinking", "display_name": "Thinking", "values": values}])
        self.assertEqual(models["plain"], [])

        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5HLU1BUks="}}
        proxy.chat(system("SYSTEM-MARK"), user([image]), assistant("EARLIER-MARK"), user("LAST-MARK"), **PLAIN)
        self.assertRegex(self.last_run()[0], b"(?s)SYSTEM-MARK.*EARLIER-MARK.*LAST-MARK")
        self.assertRegex(self.last_run()[0], b"PNG-MARK|UE5HLU1BUks=")

        self.assertRefused(proxy.chat(**PLAIN | {"tools": [tool()]}), 400, "`tools`")
        self.assertRefused(proxy.chat(**PLAIN | {"model": "gpt-x"}), 400, "Cannot use this model")
        for stream in (True, False):
            self.assertRefused(proxy.chat(user("FAIL"), **PLAIN, stream=stream), 401, "the service says no")

    def test_with_a_level_thinking_is_requested_and_shown(self):
        proxy = self.cursor(CURSORPIPE_THINKING_LEVEL="low")
        answer = proxy.chat(**PLAIN, stream_options={"include_usage": True})
        expected = [*({"reasoning_content": text} for text in THINKING), *({"content": text} for text in ANSWER), {}]
        self.assertEqual((answer.deltas[1:], answer.json["choices"], answer.is_done), (expected, [], True))
        self.assertEqual(self.last_run()[1], {"thinking": "low"})

        answer = proxy.chat(**PLAIN, stream=False, cursor_params={"thinking": "high"})
        self.assertEqual(answer.deltas, [{"role": "assistant", "content": "".join(ANSWER)}])
        metadata = answer.json["cursor_metadata"]
        self.assertEqual((metadata["thinking"], metadata["thinking_duration_ms"]), ("".join(THINKING), 1240))
        self.assertIsInstance(metadata["duration_ms"], int)
        self.assertEqual(self.last_run()[1], {"thinking": "high"})

        for model, parameters in (("plain", {}), ("switched", {"thinking": "true"})):
            self.assertIsNone(proxy.chat(**PLAIN | {"model": model}).error)
            self.assertEqual(self.last_run()[1], parameters)
        self.assertEqual(proxy.chat(**PLAIN, cursor_params={"thinking": "off"}).reasoning, "")
        self.assertRefused(proxy.chat(**PLAIN, cursor_params={"effort": "medium"}), 400, "lists thinking: low, high")
