"""The status page in real Chromium, served from the zipapp. Screenshots go to build/screenshots/."""

import os
import shutil
import time

from playwright.sync_api import expect, sync_playwright

from deepseek_cursor_proxy.usage.ledger import day_of

from ..support.client import CURSOR, KEY, assistant, result, user
from ..support.deepseek import Say, call
from ..support.harness import ROOT, install_script
from .validator import ConformanceTest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCREENSHOTS = ROOT / "build" / "screenshots"


def usage(hit, miss, output):
    return {"prompt_cache_hit_tokens": hit, "prompt_cache_miss_tokens": miss, "completion_tokens": output}


class StatusPage(ConformanceTest):
    def open(self, proxy, **options):
        names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
        chromium = next(filter(None, map(shutil.which, names)), None)
        self.assertTrue(chromium, "Install Chromium, or set CHROMIUM to its path.")
        playwright = sync_playwright().start()
        self.addCleanup(playwright.stop)
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        self.addCleanup(browser.close)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        self.origin, self.loaded, self.problems = f"http://127.0.0.1:{proxy.port}/", [], []
        page.on("request", lambda request: self.loaded.append(request.url))
        page.on("pageerror", self.problems.append)
        page.on("console", lambda message: self.problems.append(message.text))
        page.goto(self.origin + "status")
        return page

    def test_it_shows_a_day_of_work_in_light_and_dark(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "plain")
        proxy = self.launch("--ngrok")
        base_url = proxy.wait_for(r"Base URL: +(https://\S+)")[1]
        for age, cost in enumerate((0.84, 1.92, 0, 0.31, 1.27, 2.45, 0.66, 1.08, 0, 0, 0.47, 1.51), 1):
            day = day_of(time.time() - age * 24 * 3600)
            self.sql("INSERT INTO usage VALUES (?, 'deepseek-v4-pro', 1, 0, 0, 0, 0, 0, 0, 0, ?)", day, cost)
        page = self.open(proxy, viewport={"width": 960, "height": 600})
        expect(page.locator("#no-requests")).to_be_visible()

        chat = [user("A private prompt.")]
        for step in range(5):
            self.deepseek.will(Say(calls=[call()], usage=usage(120_000 + step * 9000, 9000, 1400)))
            answer = proxy.chat(*chat)
            chat += [answer.turn, result(answer.calls[0])]
        foreign = call()
        proxy.chat(user(), assistant("", foreign), result(foreign), headers=CURSOR)
        expect(page.locator("#requests")).to_have_text("6")  # Without a reload.
        expect(page.locator("#hit-rate")).to_have_text("93.9%")
        expect(page.locator("#recent")).to_contain_text("Start a new chat")
        expect(page.locator("#tunnel")).to_have_text("The ngrok tunnel is open.")
        expect(page.locator("#chart .bar")).to_have_count(14)

        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            page.screenshot(path=SCREENSHOTS / f"status-{scheme}.png", full_page=True)
        self.assertEqual(len(backgrounds), 2)

        page.get_by_role("button", name="Copy").click()
        expect(page.locator("#copy")).to_have_text("Copied")
        self.assertEqual(page.evaluate("navigator.clipboard.readText()"), base_url)
        self.assertNotRegex(page.content(), f"private prompt|{KEY}")
        self.assertEqual([url for url in self.loaded if not url.startswith(self.origin)], [])
        self.assertEqual(self.problems, [])

        proxy.stop()
        expect(page.locator("#offline")).to_be_visible()

    def test_html_in_a_model_name_stays_text_even_on_a_narrow_screen(self):
        proxy = self.launch()
        name = f'deepseek-<img src=x onerror="alert(1)"><script>alert(2)</script>{"w" * 90}'
        proxy.chat(model=name)
        page = self.open(proxy, viewport={"width": 380, "height": 700})
        expect(page.locator("#recent")).to_contain_text(name)
        expect(page.locator("#recent img, #recent script")).to_have_count(0)
        page.screenshot(path=SCREENSHOTS / "status-narrow.png", full_page=True)
        self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), 380)
        self.assertEqual(self.problems, [])
