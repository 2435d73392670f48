"""Histories that DeepSeek would refuse on every later turn."""

from deepseek_cursor_proxy.backends.completions.repairs.images import IMAGE_NOTE
from deepseek_cursor_proxy.clients.history import NO_RESULT, STRAY_RESULT

from .support.client import assistant, result, system, user
from .support.deepseek import Say, call
from .support.harness import ProxyTest
from .support.pictures import data_url, image

IMAGE = image()


def text(value):
    return {"type": "text", "text": value}


class Repairs(ProxyTest):
    def repaired(self, *messages, **fields):
        return self.sent(*messages, thinking={"type": "disabled"}, **fields)["messages"]

    def test_a_call_without_a_result_gets_one(self):
        first, second = call(), call()
        turn = assistant("", first, second)
        sent = self.repaired(user(), turn, result(first), user("Stop"))
        self.assertEqual(sent, [user(), turn, result(first), result(second, NO_RESULT), user("Stop")])

    def test_a_result_without_a_call_or_a_second_result_becomes_text(self):
        first, second = call(), call()
        turn = assistant("", first, second)
        sent = self.repaired(turn, result(call(), "lost"), result(first), result(first, "again"), result(second))
        strays = [user(f"{STRAY_RESULT}\n\n{content}") for content in ("lost", "again")]
        self.assertEqual(sent, [turn, result(first), result(second), *strays])

    def test_a_result_without_a_call_keeps_its_image(self):
        sent = self.repaired(user(), result(call(), [IMAGE]), model="deepseek-flash")
        self.assertEqual(sent[1], user([text(STRAY_RESULT), IMAGE]))

    def test_only_the_last_turn_can_be_a_prefix(self):
        sent = self.repaired(user(), assistant("One", prefix=True), user(), assistant("Two", prefix=True))
        self.assertEqual([message.get("prefix") for message in sent], [None, None, None, True])

    def test_a_late_result_moves_up_to_its_call(self):
        item = call()
        sent = self.repaired(assistant("", item), user("Wait"), system(), result(item))
        self.assertEqual(sent, [assistant("", item), result(item), user("Wait"), system()])

    def test_repeated_and_absent_ids_become_distinct(self):
        for id in ("same", None):
            calls = [{**call("read", f'{{"n":{n}}}'), "id": id} for n in (1, 2)]
            turn, *results = self.repaired(assistant("", *calls), result(calls[0], "1"), result(calls[1], "2"))
            self.assertEqual(results, [result(item, n) for item, n in zip(turn["tool_calls"], "12", strict=True)])
            self.assertNotEqual(*[item["id"] for item in turn["tool_calls"]])

    def test_results_without_ids_find_their_calls_by_the_tools_name(self):
        calls = call("read"), call("write")
        swapped = [{"role": "tool", "name": name, "content": name} for name in ("write", "read")]
        results = self.repaired(assistant("", *calls), *swapped)[1:]
        self.assertEqual(results, [result(calls[0], "read"), result(calls[1], "write")])

    def test_odd_messages_become_plain_ones(self):
        loose = {"id": "c", "function": {"name": "read", "arguments": {"path": "é"}}}
        sent = self.repaired(
            {"role": "developer", "content": [text("a"), "b"]},
            user(None),
            user({"rows": 2}),
            assistant(None, tool_calls=[], audio=None),
            {"role": None, "tool_calls": [loose]},
            result(loose, 7),
        )
        made = call("read", '{"path":"é"}', "c")
        expected = [system("a\n\nb"), user(""), user('{"rows":2}'), assistant(), assistant("", made), result(made, "7")]
        self.assertEqual(sent, expected)

    def test_half_an_emoji_is_replaced_and_loses_no_reasoning(self):
        self.start(verbose=True, trace_dir=self.home / "traces")
        item = call()
        history = [
            user("Whole: 🙂"),
            self.say(Say("R1", calls=[item]), user("Whole: 🙂")).turn,
            result(item, "cut \ud83d"),
        ]
        done = self.say(Say("R2", "Done."), *history).turn
        self.assertEqual([self.deepseek.messages[index]["content"] for index in (0, 2)], ["Whole: 🙂", "cut \ufffd"])
        self.assertEqual(self.restored(*history, done, user()), ["R1", "R2"])

    def test_images_become_notes_only_for_a_model_that_cannot_see(self):
        item = call()
        history = (user([text("See"), IMAGE]), assistant("", item), result(item, [IMAGE]), user("And?"))
        sent = self.repaired(*history)
        self.assertEqual([sent[0], sent[2]], [user(f"See\n\n{IMAGE_NOTE}"), result(item, IMAGE_NOTE)])
        self.assertLogged(r"2 images became a note")
        for model in ("deepseek-flash", "deepseek-v4-flash"):
            self.assertEqual(self.repaired(*history, model=model), list(history))

    def test_images_are_read_in_every_dialect(self):
        forms = [
            {"type": "input_image", "image_url": IMAGE["image_url"]["url"]},
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": data_url().partition(",")[2]},
            },
            {"type": "image_url", "image_url": {"url": "file:///a.png"}},
        ]
        sent = self.repaired(user(forms), assistant([text("Mine"), IMAGE]), model="deepseek-flash")
        self.assertEqual(sent, [user([IMAGE, IMAGE, text(IMAGE_NOTE)]), assistant(f"Mine\n\n{IMAGE_NOTE}")])


class MangledTurns(ProxyTest):
    def test_a_split_turn_is_one_again(self):
        a, b = call("read", '{"path": "a"}'), call("read", '{"path": "b"}')
        self.say(Say("R1", "Reading both.", [a, b]), user())
        said, results = assistant("Reading both."), [result(a), result(b)]
        splits = {
            "text, calls": [said, assistant(None, a, b), *results],
            "calls, text": [assistant(None, a, b), said, *results],
            "one each": [said, assistant(None, a), assistant(None, b), *results],
            "interleaved": [assistant("Reading both.", a), results[0], assistant(None, b), results[1]],
            "text repeated": [assistant("Reading both.", a), results[0], assistant("Reading both.", b), results[1]],
            "mirror apart": [assistant("<think>\nR1\n</think>\n\n"), assistant("Reading both.", a, b), *results],
            "call repeated": [assistant("Reading both.", a, b, a), *results],
        }
        for name, pieces in splits.items():
            for opening in ([user()], [system("Plan."), user()]):
                with self.subTest(name, opening=len(opening)):
                    expected = [*opening, assistant("Reading both.", a, b, reasoning_content="R1"), *results]
                    self.assertEqual(self.sent(*opening, *pieces)["messages"], expected)

    def test_a_split_plain_answer_is_one_again(self):
        self.say(Say("R1", "One. Two."), user())
        sent = self.sent(user(), assistant("One."), assistant("Two."), user())["messages"]
        self.assertEqual(sent, [user(), assistant("One. Two.", reasoning_content="R1"), user()])

    def test_pieces_keep_the_name_of_their_turn(self):
        item = call()
        self.say(Say("R1", "Reading.", [item]), user())
        sent = self.sent(user(), assistant("Reading.", name="coder"), assistant(None, item), result(item))["messages"]
        self.assertEqual(sent[1], assistant("Reading.", item, name="coder", reasoning_content="R1"))

    def test_two_real_turns_in_a_row_stay_two(self):
        item = call()
        first = self.say(Say("R1", "One."), user()).turn
        second = self.say(Say("R2", calls=[item]), user(), first).turn
        self.assertEqual(self.restored(user(), first, second, result(item)), ["R1", "R2"])
