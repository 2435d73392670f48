"""Tool results are encoded once, in bounded memory."""

import json
import tracemalloc
import unittest

from deepseek_cursor_proxy.chat.request import Message
from deepseek_cursor_proxy.chat.results import ResultEncoder
from deepseek_cursor_proxy.chat.wire import encode_message


class Results(unittest.TestCase):
    def test_each_result_keeps_its_own_text_and_id(self):
        encoder = ResultEncoder(budget=6000)
        results = [("a" * 300, "call_0"), ('思"\n' * 100, "call_0"), ("a" * 300, "call_1"), ("", "call_0")]
        for text, call_id in [*results, *results, ("b" * 9000, "call_0"), *results]:
            expected = {"role": "tool", "content": text, "tool_call_id": call_id}
            self.assertEqual(json.loads(encoder.encode(text, call_id)), expected)

    def test_a_long_chat_is_not_encoded_again(self):
        chat = [Message("tool", f"{number:4000}", call_id=f"call_{number}") for number in range(2000)]
        # Earlier tests may have used up the budget, which can cost the first step its results.
        _, second, third = ([encode_message(message) for message in chat] for _ in range(3))
        self.assertEqual(sum(before is after for before, after in zip(second, third, strict=True)), len(chat))

    def test_memory_stays_within_the_budget(self):
        for filler in ("x" * 300, "x" * 4000, "😀" * 4000):
            encoder = ResultEncoder(budget=300_000)
            tracemalloc.start()
            try:
                for number in range(1000):
                    encoder.encode(f"{filler}{number}", f"call_{number}")
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            self.assertLess(peak, 450_000, filler[:1])  # One result's working copies come on top.
