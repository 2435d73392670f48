"""Images for a model that cannot see them, or that takes only a few."""

import itertools
import json
import sys
import unittest
from unittest import mock

from deepseek_cursor_proxy.backends.completions import vision
from deepseek_cursor_proxy.backends.completions.repairs.images import BROKEN_IMAGE_NOTE, IMAGE_NOTE
from deepseek_cursor_proxy.outcome import Outcome
from deepseek_cursor_proxy.settings.schema import ProviderSettings

from .support.accounts import AccountsTest, usage
from .support.client import KEY, OUTSIDE, assistant, chat_body, result, system, user
from .support.deepseek import FakeDeepSeek, Gate, Say, Silence, call, refuse
from .support.loopback import eventually
from .support.pictures import PNG, image
from .support.stages import CALLER, NOTEBOOK, planned


def picture(number):
    return image(PNG + bytes([number]))


def asks(*images, words="Why does this fail?"):
    return user([{"type": "text", "text": f"<user_query>{words}</user_query>"}, *images])


def images_in(request):
    return json.dumps(request).count("data:image")


class VisionTest(AccountsTest):
    def setUp(self):
        super().setUp()
        self.described, numbers = [], itertools.count(1)
        self.describe = lambda: Say(None, f"Picture {next(numbers)}.", usage=usage(0, 1000))
        self.deepseek.otherwise = self.answer

    def answer(self, handler, request):
        """No two descriptions are the same, as with a real model."""
        if images_in(request) and "tools" not in request:
            self.described.append(request)
            return self.describe()(handler, request)
        return Say(f"Thought {len(self.deepseek.requests)}.", calls=[call()], usage=usage(0, 100))(handler, request)

    def start(self, limits=None, **settings):
        return super().start(limits, **{"provider": "deepseek"} | settings)

    def go_on(self, history, **options):
        answer = self.chat(*history, **options)
        self.assertIsNone(answer.error)
        return [*history, answer.turn, result(answer.calls[0])]

    @property
    def first_text(self):
        return self.deepseek.messages[0]["content"]


class Descriptions(VisionTest):
    def test_flash_describes_for_pro_without_thinking_on_the_same_key(self):
        self.go_on([asks(picture(1))])
        (request,) = self.described
        self.assertEqual((request["model"], request["thinking"]), ("deepseek-flash", {"type": "disabled"}))
        self.assertRegex(
            request["messages"][0]["content"][0]["text"], r"(?s)word for word.*shows.*Why does this fail\?$"
        )
        self.assertEqual({headers["Authorization"] for headers in self.deepseek.headers}, {f"Bearer {KEY}"})
        self.assertRegex(self.first_text, r"cannot see it, so deepseek-flash has described it:\]\nPicture 1.\n\[End")
        self.assertLogged(r"deepseek-flash described 1 image")

    def test_it_is_paid_for_once_through_restarts(self):
        history = self.go_on([asks(picture(1))])
        for _ in range(2):
            before = self.deepseek.messages
            self.start()
            history = self.go_on(history)
            self.assertEqual(self.deepseek.messages[: len(before)], before)
        self.assertEqual(len(self.described), 1)

    def test_the_same_words_with_another_image_get_another_description(self):
        for number, expected in ((1, "Picture 1."), (2, "Picture 2."), (1, "Picture 1.")):
            self.go_on([asks(picture(number))])
            self.assertIn(expected, self.first_text)

    def test_a_description_belongs_to_its_api_key_and_the_image_is_not_stored(self):
        self.go_on([asks(picture(1))])
        self.go_on([asks(picture(1))], key="sk-another")
        self.assertEqual(len(self.described), 2)
        self.stop()
        self.assertNotIn(picture(1)["image_url"]["url"][30:60].encode(), self.store.read_bytes())

    def test_it_outlasts_a_new_held_key(self):
        for key in ("sk-old", "sk-new"):
            self.start(api_key=key)
            self.go_on([asks(picture(1))])
        self.assertEqual(len(self.described), 1)

    def test_an_image_that_flash_has_answered_is_described_once_when_pro_takes_over(self):
        history = self.go_on([asks(picture(1))], model="deepseek-flash")
        self.assertEqual((self.described, images_in(self.deepseek.messages)), ([], 1))
        history = self.go_on([*history, user("More.")])
        self.go_on(history)
        self.assertEqual((len(self.described), "Picture 1." in self.first_text), (1, True))

    def test_a_tools_screenshot_is_described_in_the_light_of_the_users_question(self):
        history = self.go_on([asks(words="Check the page.")])
        history[-1]["content"] = [picture(1)]
        self.go_on(history)
        self.assertIn("Picture 1.", self.deepseek.messages[-1]["content"])
        self.assertIn("Check the page.", json.dumps(self.described))

    def test_a_link_is_handed_on_and_a_damaged_image_is_not(self):
        link = {"type": "image_url", "image_url": {"url": f"{self.deepseek.url}/a.png"}}
        self.deepseek.will(self.describe())
        self.go_on([asks(link, image(PNG[:30]))])
        self.assertEqual(self.deepseek.requests[0]["messages"][0]["content"][1], link)
        self.assertTrue(self.first_text.endswith(BROKEN_IMAGE_NOTE))
        self.assertEqual(len(self.deepseek.requests), 2)

    def test_its_cost_counts_in_the_chat_and_the_budget(self):
        self.start(daily_budget_usd=0.012)
        self.go_on([asks(picture(1))])
        (chat,) = self.report()["chats"]
        self.assertFigures(chat, steps=1, cost_usd=0.013, model="deepseek-flash, deepseek-v4-pro")
        self.assertRefused(self.chat(), 402, "daily budget")

    def test_after_a_failure_the_note_stays_for_the_rest_of_the_chat(self):
        for number, failure in enumerate((refuse(400), Say(None, "Half", finish="length"))):
            self.deepseek.will(failure)
            history = self.go_on([asks(picture(number))])
            self.start()
            self.go_on(history)
            self.assertTrue(self.first_text.endswith(IMAGE_NOTE))
        self.assertEqual(self.described, [])
        self.assertLogged("could not describe an image: No.")

    def test_a_failure_stays_also_for_an_image_that_was_answered_long_ago(self):
        history = [asks(picture(1)), assistant("I see."), user("More.")]
        self.deepseek.will(refuse(400))
        self.go_on(self.go_on(history))
        self.assertEqual((self.described, self.first_text.endswith(IMAGE_NOTE)), ([], True))

    def test_a_failure_is_forgotten_if_the_model_never_read_its_note(self):
        history = self.go_on([asks(picture(1))], model="deepseek-flash")
        self.deepseek.has_money = False
        self.assertEqual(self.chat(*history).status, 402)
        self.deepseek.has_money = True
        self.go_on(history)
        self.assertIn("Picture 1.", self.first_text)

    def test_attaching_it_again_retries_after_a_failure(self):
        self.deepseek.will(refuse(400, "No."))
        history = self.go_on([asks(picture(1))])
        self.go_on([*history, asks(picture(1), words="Again.")])
        self.assertIn(IMAGE_NOTE, self.first_text)
        self.assertIn("Picture 1.", self.deepseek.messages[-1]["content"])

    def test_look_alike_chats_never_get_each_others_description(self):
        for number in (1, 2):
            self.deepseek.will(self.answer, Say(None, "Which file?"))
            turn = self.chat(asks(picture(number)), model="deepseek-v4-pro:nothink").turn
        self.sent(system("Plan."), asks(picture(1)), turn, user(), model="deepseek-v4-pro:nothink")
        self.assertIn("Picture 1.", self.deepseek.messages[1]["content"])

    def test_an_image_that_was_replaced_under_the_same_words_and_turn_is_described_anew(self):
        history = self.go_on([asks(picture(1))])
        self.go_on([asks(picture(2)), *history[1:]])
        self.assertIn("Picture 2.", self.first_text)

    def test_an_empty_turn_gets_neither_the_description_nor_the_reasoning_of_another_image(self):
        self.deepseek.will(self.answer, Say("About the first", after=2, then=Silence()))
        self.recorded(self.client.begin(asks(picture(1)), until="About").stop)
        self.go_on([asks(picture(2)), assistant(""), user("Go on.")])
        self.assertEqual(("Picture 2." in self.first_text, self.deepseek.reasonings), (True, [""]))
        self.go_on([asks(picture(1)), assistant(""), user("Go on.")], model="deepseek-v4-pro:max")
        self.assertEqual(self.deepseek.reasonings, ["About"])

    def test_a_failures_note_stays_although_the_client_has_kept_nothing_of_the_reply(self):
        self.deepseek.will(refuse(400))
        self.go_on([asks(picture(1))])
        self.go_on([asks(picture(1)), assistant(""), user("Go on.")])
        self.assertEqual((self.described, self.first_text.endswith(IMAGE_NOTE)), ([], True))

    def test_a_new_chat_with_the_same_words_and_image_tries_again_and_keeps_what_it_gets(self):
        self.deepseek.will(refuse(400))
        self.go_on([asks(picture(1))])
        self.go_on(self.go_on([asks(picture(1))]))
        self.assertIn("Picture 1.", self.first_text)

    def test_the_question_holds_only_the_start_of_a_long_task(self):
        self.go_on([asks(picture(1), words="x" * 9000)])
        self.assertEqual(self.described[0]["messages"][0]["content"][0]["text"].count("xx"), 2000)

    def test_a_describer_that_refuses_images_gets_each_one_once(self):
        self.describe = lambda: refuse(400, "This model does not support image")
        self.go_on([asks(*map(picture, range(4)))])
        self.assertEqual(len(self.described), 4)

    def test_a_describer_that_is_busy_is_asked_again(self):
        self.deepseek.will(refuse(503))
        self.go_on([asks(picture(1))])
        self.assertIn("Picture 1.", self.first_text)

    def test_each_image_is_encoded_once_and_only_the_last_attempt_keeps_its_body(self):
        self.deepseek.will(*[refuse(429)] * 3, waiting := Silence())
        with mock.patch.object(vision, "image_or_note", wraps=vision.image_or_note) as encoding:
            body = chat_body([asks(picture(1))], model="deepseek-flash")
            self.addCleanup(self.client.open("POST", "/v1/chat/completions", body).close)
            waiting.began.wait(20)
        (outcome,) = self.proxy.service.accountant.activity.running
        self.assertEqual(([bool(one.body) for one in outcome.attempts], encoding.call_count), ([0, 0, 0, 1], 1))
        self.assertEqual({one.error.__traceback__ for one in outcome.attempts[:-1]}, {None})

    def test_an_image_that_was_replaced_with_its_words_is_described_anew(self):
        history = self.go_on([asks(picture(1))])
        self.go_on([asks(picture(2), words="No, this one."), *history[1:]])
        self.assertIn("Picture 2.", self.first_text)

    def test_a_describer_that_never_answers_is_given_up(self):
        self.deepseek.will(Silence())
        with mock.patch.object(vision, "PATIENCE", 0.05):
            self.go_on([asks(picture(1))])
        self.assertLogged("could not describe an image: it took more than")


class Waiting(VisionTest):
    def test_four_are_described_at_once_and_sixteen_in_one_request(self):
        gate = Gate()
        self.describe = lambda: Say(None, "A picture.", after=0, then=gate)
        self.start({"heartbeat": 0.01})
        waiting = self.client.begin(asks(*map(picture, range(18))), until="keep-alive")
        eventually(lambda: len(self.described) == 4)
        self.assertIn(b"keep-alive", waiting.response.read1())
        self.assertEqual(len(self.described), 4)
        gate.set()
        self.assertTrue(waiting.finish().is_done)
        self.assertEqual(
            (self.first_text.count("A picture."), self.first_text.split("\n\n")[1:3]), (16, [IMAGE_NOTE] * 2)
        )

    def test_stop_ends_the_description_and_counts_it(self):
        self.deepseek.will(silence := Silence())
        connection = self.client.open("POST", "/v1/chat/completions", chat_body([asks(picture(1))]))
        silence.began.wait(20)
        self.recorded(connection.close)
        self.assertTrue(silence.hung_up.wait(20))
        self.assertEqual((len(self.deepseek.requests), self.last()["is_estimate"]), (1, True))


class Choice(VisionTest):
    def test_it_is_off_elsewhere_and_with_none_and_only_the_first_gets_advice(self):
        for settings, is_advised in (({"vision_model": "None"}, False), ({"provider": None}, True)):
            self.start(**settings)
            self.go_on([asks(picture(1))])
            self.assertEqual((self.described, self.first_text.endswith(IMAGE_NOTE)), ([], True))
            self.assertEqual("config set vision_model" in self.log, is_advised)

    def test_a_blind_describer_is_not_asked(self):
        self.start(vision_model="deepseek-v4-pro")
        self.go_on([asks(picture(1))])
        self.assertLogged("vision_model cannot be used: deepseek-v4-pro cannot see")

    def test_a_named_describer_is_trusted_although_its_family_is_not_known_to_see(self):
        self.deepseek.rules = lambda raw: None
        for number, name in enumerate(("deepseek-ocr", "qwen3.5:9b", "glm-ocr")):
            self.start(provider="vllm", vision_model=name)
            self.go_on([asks(picture(number))])
            self.assertEqual(self.described[number]["model"], name)

    def test_another_provider_describes_with_its_own_key_but_not_for_a_stranger(self):
        other = FakeDeepSeek(rules=lambda raw: None)
        self.addCleanup(other.close)
        self.start(vision_model="eyes/llava", added={"eyes": ProviderSettings(other.url, "ollama", "sk-eyes")})
        self.go_on([asks(picture(1))], headers=OUTSIDE)
        self.assertEqual(other.requests, [])
        self.start(vision_model="eyes/llava", added=self.proxy.service.settings.added, access_token=(KEY,))
        self.go_on([asks(picture(1))])
        self.assertEqual((images_in(other.requests), other.headers[0]["Authorization"]), (1, "Bearer sk-eyes"))
        self.assertIn("eyes/llava has described it", self.first_text)

    def test_v4_flash_sees_only_where_deepseek_makes_it_todays_flash(self):
        self.deepseek.rules = lambda raw: None
        for provider, model, count in (
            ("deepseek", "deepseek-v4-flash", 1),
            (None, "deepseek-ai/DeepSeek-V4-Flash", 1),
            ("openrouter", "deepseek/deepseek-v4-flash", 0),
            ("ollama", "deepseek-v4-flash:0731:cloud", 0),
            ("openrouter", "deepseek/deepseek-v4.1-flash", 1),
        ):
            self.start(provider=provider)
            self.assertEqual(images_in(self.sent(asks(picture(1)), model=model)), count, (provider, model))


class NamedLimits(VisionTest):
    def test_only_the_newest_images_go_as_images_from_then_on(self):
        self.start(vision_model="none")
        self.deepseek.will(refuse(400, "At most 4 image(s) may be provided in one prompt."))
        for _ in range(2):
            parts = self.sent(asks(*map(picture, range(6))), model="deepseek-flash")["messages"][0]["content"]
            self.assertEqual(parts[1:], [*[{"type": "text", "text": IMAGE_NOTE}] * 2, *map(picture, range(2, 6))])
        self.assertEqual(len(self.deepseek.requests), 3)

    def test_a_model_that_takes_none_is_treated_as_one_that_cannot_see(self):
        self.deepseek.rules = lambda raw: None
        self.start(provider="openrouter", vision_model="deepseek/deepseek-v4.1-flash")
        self.deepseek.will(refuse(404, "No endpoints found that support image input"))
        self.go_on([asks(picture(1))], model="moonshotai/kimi-k2")
        self.assertIn("Picture 1.", self.first_text)
        self.assertLogged("takes no images")

    def test_a_refusal_of_all_images_holds_for_that_chat_alone(self):
        self.start(vision_model="none")
        self.deepseek.will(refuse(404, "No endpoints found that support image input"))
        self.go_on(self.go_on([asks(picture(1))], model="deepseek-flash"), model="deepseek-flash")
        self.go_on([asks(picture(2), words="Another chat.")], model="deepseek-flash")
        self.assertEqual([images_in(request) for request in self.deepseek.requests], [1, 0, 0, 1])

    def test_a_limit_that_the_chat_is_within_is_passed_on(self):
        self.deepseek.will(refuse(400, "At most 4 image(s) may be provided in one prompt."))
        self.assertRefused(self.chat(asks(picture(1)), model="deepseek-flash"), 400, "At most 4")


class ManyImages(unittest.TestCase):
    def calls_made(self, model, count):
        """How many functions run to read a message with this many images, and to fit them to the model."""
        body = {"model": model, "messages": [asks(*(image(PNG + b"%d" % number) for number in range(count)))]}
        calls = itertools.count()
        self.addCleanup(sys.setprofile, sys.getprofile())
        sys.setprofile(lambda *event: next(calls))
        plan = planned(body)
        describer = vision.Describer(lambda plan: "", NOTEBOOK, None)
        describer.fit_images(plan, Outcome("", CALLER, plan.request.profile, 0))
        return next(calls)

    def test_the_work_grows_in_step_with_their_number(self):
        for model in ("deepseek-flash", "deepseek-v4-pro"):
            self.calls_made(model, 1)  # This compiles the patterns.
            self.assertLess(self.calls_made(model, 4000), 8.5 * self.calls_made(model, 500))
