"""The status page in real Chromium, served from the zipapp. Screenshots go to build/screenshots/."""

import json
import os
import re
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from datetime import datetime

from playwright.sync_api import expect, sync_playwright

from ..support.accounts import add_day, days_ago, usage
from ..support.bridge import CURSOR_KEY
from ..support.client import CURSOR, KEY, OUTSIDE, assistant, chat_body, result, system, user
from ..support.deepseek import Gate, Say, Silence, call, refuse
from ..support.harness import ROOT, install_script
from ..support.loopback import Server, eventually, free_port
from ..support.tunnel_agent import FUNNEL_LINK
from .validator import ConformanceTest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCREENSHOTS = ROOT / "build" / "screenshots"
EARLIER_COSTS = (0.84, 1.92, 0, 0.31, 1.27, 2.45, 0.66, 1.08, 0, 0, 0.47, 1.51)

expect.set_options(timeout=20_000)


class PageTest(ConformanceTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
        chromium = next(filter(None, map(shutil.which, names)), None)
        assert chromium, "Install Chromium, or set CHROMIUM to its path."
        playwright = sync_playwright().start()
        cls.addClassCleanup(playwright.stop)
        cls.browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        cls.addClassCleanup(cls.browser.close)

    def launch(self, *flags, **variables):
        """The fake stands for DeepSeek's cloud, and not for a server of the user's own."""
        return super().launch(*flags, **{"PROXY_PROVIDER": "deepseek"} | variables)

    def browse(self, proxy, width=1040, height=600):
        """A fresh browser. It may have no script errors."""
        viewport = {"width": width, "height": height}
        context = self.browser.new_context(permissions=["clipboard-read", "clipboard-write"], viewport=viewport)
        self.page = page = context.new_page()
        self.origin, self.loaded, self.messages, errors = f"http://127.0.0.1:{proxy.port}/", [], [], []
        self.addCleanup(lambda: self.assertEqual(errors, []))
        self.addCleanup(context.close)
        page.on("request", lambda request: self.loaded.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: self.messages.append(message.text))
        return page

    def open(self, proxy, width=1040, height=600, unfolded=("activity", "today", "by-day", "causes")):
        """The page in a fresh browser, by its link."""
        page = self.browse(proxy, width, height)
        page.goto(proxy.state()["page_link"])
        expect(page.locator("#setup")).to_be_visible()
        for id in unfolded:
            page.locator(f"#{id}").evaluate("part => part.open = true")
        return page

    def assertPlainWords(self):
        self.page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        odd = r"`|\(s\)|lost: |no price for|\u2013 cache|See below|Previous conversation|undefined|null|NaN|\[object"
        self.assertNotRegex(self.page.inner_text("body"), odd)

    def write_config(self, text):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_text(text)

    def sees(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text, use_inner_text=True)

    def shoot(self, name, full_page=True):
        self.page.screenshot(path=SCREENSHOTS / f"status-{name}.png", full_page=full_page)

    def launch_with_tunnel(self, plan, *flags):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, plan)
        return self.launch("--ngrok", *flags)

    def launch_with_bridge(self):
        bridge = install_script(self.home / "sdk", "bridge", "tests.support.bridge", self.home, "new")
        return self.launch("--backend", "cursor", CURSOR_API_KEY=CURSOR_KEY, CURSOR_SDK_BRIDGE_BIN=str(bridge))

    def end_tunnel_program(self):
        os.kill(json.loads((self.home / "starts.jsonl").read_text().splitlines()[-1])["pid"], signal.SIGTERM)

    def work_for_a_day(self, proxy):
        """Two chats, of which the long one loses its cache twice, and twelve earlier days."""

        def step(history, hit, miss, **options):
            self.deepseek.will(Say(calls=[call()], usage=usage(hit, miss, 1400)))
            answer = proxy.chat(*history, headers=CURSOR | OUTSIDE, **options)
            return [*history, answer.turn, result(answer.calls[0])]

        for age, cost in enumerate(EARLIER_COSTS, 1):
            if cost:
                add_day(self, days_ago(age), cost)
        step([user("A short question.")], 17_920, 3100, model="deepseek-flash")
        chat = step([system(), user("A private prompt.")], 17_920, 262_000)
        chat = step(chat, 279_808, 9000)
        chat = step([system("Plan mode."), *chat[1:]], 256, 297_000)
        chat = step(chat, 297_216, 9000)
        step(chat, 0, 315_000, model="deepseek-v4-pro:max")


class GettingIn(PageTest):
    def link(self):
        return re.search(r"http://\S+/status#\w+", self.run_command("status")[1])[0]

    def assertLockedOut(self):
        self.sees("#state", "This page needs its link")
        self.sees("#notices code", "proxy.pyz status")
        self.assertEqual(self.page.inner_text("main"), self.page.inner_text("#notices"))

    def test_the_link_that_status_prints_makes_a_bookmark_work_until_access_is_reset(self):
        port = str(free_port())
        proxy = self.launch(PROXY_API_KEY=KEY, PROXY_PORT=port)
        page = self.browse(proxy)
        page.goto(self.origin)
        self.assertLockedOut()
        self.shoot("locked", full_page=False)

        page.goto(old_link := self.link())
        self.sees("#left", "7.50 USD")
        self.assertEqual((bookmark := page.url, page.context.cookies()), (f"{self.origin}status", []))
        proxy.stop()
        self.launch(PROXY_API_KEY=KEY, PROXY_PORT=port).state()
        self.page = page = page.context.new_page()
        page.goto(bookmark)
        self.sees("#left", "7.50 USD")

        self.run_command("--reset-access")
        self.assertLockedOut()
        page.goto(self.link())
        self.sees("#left", "7.50 USD")
        self.page = page.context.new_page()
        self.page.goto(old_link)
        self.sees("#left", "7.50 USD")

    def test_a_page_on_another_port_gets_neither_the_secret_nor_the_data_nor_an_answer(self):
        proxy, headers = self.launch("--cors", PROXY_API_KEY=KEY), []
        page = self.open(proxy)
        secret = proxy.state()["page_link"].partition("#")[2]
        other = Server(lambda handler: (headers.append(handler.headers), handler.reply(200, b"{}")))
        self.addCleanup(other.close)
        page.goto(other.url)
        self.assertNotIn(secret, "".join(map(str, headers)) + page.evaluate("JSON.stringify(localStorage)"))
        ask = "([url, options]) => fetch(url, options).then(answer => answer.status, () => 'blocked')"
        chat = {"method": "POST", "body": json.dumps(chat_body([user()])), "headers": {"Authorization": "Bearer x"}}
        self.assertEqual(page.evaluate(ask, [f"{self.origin}status.json", {}]), "blocked")
        self.assertEqual(page.evaluate(ask, [f"{self.origin}v1/chat/completions", chat]), 403)


class FirstRun(PageTest):
    def test_it_shows_the_three_things_that_cursor_needs_and_when_cursor_has_arrived(self):
        proxy = self.launch_with_tunnel("plain", "--daily-budget-usd", "5")
        page = self.open(proxy)
        self.sees("#left", "Budget left today\n\n$5.00")
        for words in ("Settings > Models", "deepseek-v4-pro", "Your DeepSeek API key", "Override OpenAI Base URL"):
            self.sees("#setup", words)
        self.sees("#base-url", "https://run0.ngrok-free.dev/v1")
        self.sees("#contact", "Cursor has not reached the proxy")
        self.sees("#state", "Waiting for the first request")
        self.sees("#recent", "None since the proxy started. If you have sent one, check the Base URL")
        self.shoot("first-run")
        proxy.chat(headers=CURSOR | OUTSIDE)
        self.sees("#contact", "Cursor last reached the proxy")
        self.sees("#state", "Ready")
        page.reload()
        self.sees("#contact", "Cursor last reached the proxy")
        expect(page.locator("#base-url")).to_be_hidden()  # The guide has done its work, and is folded.

    def test_after_a_restart_nothing_advises_checking_the_base_url(self):
        proxy = self.launch()
        proxy.chat(headers=CURSOR | OUTSIDE)
        proxy.stop()
        self.open(self.launch())
        self.sees("#chat-count", "1 chat.")
        expect(self.page.locator("#recent")).to_have_text("None since the proxy started.")

    def test_the_first_answer_is_a_running_row(self):
        proxy, gate = self.launch(), Gate()
        self.open(proxy)
        self.deepseek.will(Say(text="Done.", after=2, then=gate))
        stream = proxy.begin(user(), until="I sho")
        self.sees("#state", "1 answer in progress")
        self.sees("#running", "5 characters")
        self.sees("#recent", "None has ended yet.")
        self.shoot("running")
        gate.set()
        stream.finish()
        self.sees("#recent", "answered")
        expect(self.page.locator("#running")).to_be_hidden()

    def test_three_refusals_and_a_stop_are_counted_as_what_they_are(self):
        proxy = self.launch(PROXY_ACCESS_TOKEN=KEY)
        self.open(proxy)
        for _ in range(3):
            proxy.chat(key="another", headers=OUTSIDE)
        self.deepseek.will(Say(after=2, then=Silence()))
        proxy.begin(user(), until="I sho").stop()
        self.sees("#endings", "3 failed (3 refused by the proxy), 1 stopped")
        self.sees("#contact", "A request from outside was refused")
        self.sees("#cost", "~$")
        self.assertPlainWords()
        self.sees("#cost-note", "1 request with estimated tokens")

    def test_the_cursor_backend_has_a_guide_of_its_own(self):
        proxy = self.launch_with_bridge()
        self.open(proxy)
        proxy.chat(model="composer-2.5", tools=...)
        self.sees("#cost", "no price")
        self.sees("#chart-title", "Requests by day")
        self.shoot("cursor-backend")
        self.sees("#setup", "Set up your client")
        self.sees("#models", "composer-2.5")
        self.sees("#state", "Ready")
        self.assertNotRegex(self.page.inner_text("main"), f"DeepSeek|{CURSOR_KEY}")


class Dashboard(PageTest):
    def test_it_shows_a_day_of_work_in_light_and_dark(self):
        proxy = self.launch_with_tunnel("plain", "--daily-budget-usd", "5")
        page = self.open(proxy)
        self.work_for_a_day(proxy)
        self.sees("#requests", "6")  # Without a reload.
        self.sees("#hit-rate", "40.7%")
        self.sees("#tunnel", "The ngrok tunnel is open.")
        self.sees("#left", "of $5.00 is used")
        self.sees("#losses", "The system text changed")
        self.sees("#recent", "Lost the cache for 306,176 tokens")
        expect(page.locator(".chat")).to_contain_text(["deepseek-v4-pro", "deepseek-flash"])
        self.assertPlainWords()

        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            self.shoot(f"unfolded-{scheme}")
        self.assertEqual(len(backgrounds), 2)
        self.assertNotRegex(page.content(), f"private prompt|{KEY}")
        self.assertEqual([url for url in self.loaded if not url.startswith(self.origin)], [])
        self.assertEqual(self.messages, [])

    def test_a_narrow_window_loses_no_day_and_no_figure(self):
        proxy = self.launch()
        page = self.open(proxy)
        self.work_for_a_day(proxy)
        self.sees("#requests", "6")
        parts = page.locator("td, #chart time, #chart .used .bar, #chart .used span")
        is_in_view = (
            "part => (box => box.width > 0 && box.left >= 0 && box.right <= innerWidth)(part.getBoundingClientRect())"
        )
        for width in (1040, 940, 800, 640, 320):
            with self.subTest(width=width):
                page.set_viewport_size({"width": width, "height": 700})
                self.assertEqual(set(parts.evaluate_all(f"parts => parts.map({is_in_view})")), {True})
                expect(page.locator("#chart time")).to_have_count(14)
                self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), width)
                self.shoot(width)

    def test_html_in_a_model_name_stays_text(self):
        proxy = self.launch()
        name = f'deepseek-<img src=x onerror="alert(1)"><script>alert(2)</script>{"w" * 90}'
        proxy.chat(model=name)
        page = self.open(proxy, width=380)
        self.sees("#recent", name)
        expect(page.locator("#recent img, #recent script")).to_have_count(0)
        self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), 380)

    def test_errors_and_retries_come_with_their_words(self):
        proxy, foreign = self.launch(), call()
        self.open(proxy)
        proxy.chat(user(), assistant("", foreign), result(foreign), headers=CURSOR)
        self.sees("#notices", "[recover]")
        self.deepseek.will(refuse(429), refuse(429), refuse(429, headers={"Retry-After": "60"}))
        proxy.chat()
        for words in ("refused 409", "[recover]", "failed 429", "retried after 429 (2 times)", "Wait a minute"):
            self.sees("#recent", words)
        self.sees("#state", "DeepSeek has had too many requests")
        self.assertPlainWords()
        self.shoot("errors")

    def test_the_budget_warns_then_refuses_and_leaves_nothing_behind_once_it_is_raised(self):
        self.write_config("daily_budget_usd: 1")
        proxy = self.launch()
        self.open(proxy)
        for cost, words in ((0.85, "85% of the daily budget is used"), (0.25, "The daily budget is used up")):
            self.deepseek.will(Say(text="Done.", usage=usage(0, 100) | {"cost": cost}))
            proxy.chat()
            self.sees("#state", words)
        self.sees("#notices", "Today has cost $1.10 of $1.00")
        self.shoot("budget")
        proxy.chat(headers=CURSOR)
        self.sees("#recent", "refused 402")
        self.write_config("daily_budget_usd: 5")
        self.sees("#state", "Ready")
        self.open(proxy, unfolded=())
        self.sees("#state", "Ready")
        self.assertNotRegex(self.page.inner_text("main"), "402|error|used up")

    def test_a_day_on_a_model_without_a_price_is_not_drawn_as_unused(self):
        proxy = self.launch("--daily-budget-usd", "5")
        add_day(self, days_ago(1), 2)
        add_day(self, days_ago(0), 0, "deepseek-next", unpriced=1)
        page = self.open(proxy)
        self.sees("#chart li:last-child", "no price")
        expect(page.locator("#chart li:last-child .bar")).to_be_visible()
        self.sees("#cost", "no price")
        self.assertPlainWords()
        self.shoot("unpriced")

    def test_a_lost_cache_without_a_price_is_given_in_tokens(self):
        self.deepseek.rules = lambda raw: None
        proxy = self.launch(PROXY_PROVIDER="openrouter")
        self.work_for_a_day(proxy)
        self.open(proxy)
        self.sees("#chats", "tokens extra, mostly for")
        self.assertPlainWords()
        self.sees("#chats", "306,176 tokens for 1 lost cache")

    def test_after_midnight_a_row_has_its_date(self):
        proxy = self.launch()
        proxy.chat()
        page = self.open(proxy)
        date = "{0:%b} {0.day}".format(datetime.now())
        self.sees("#recent", "answered")
        expect(page.locator("#recent")).not_to_contain_text(date)
        page.clock.set_fixed_time(time.time() + 24 * 3600)
        self.sees("#recent", date)


class TwoWeeks(PageTest):
    """Fourteen days of chats on three providers. docs/status.png is a copy of its status-light.png."""

    TASKS = (
        ("shop", "Move the checkout to the new payment API", "deepseek-v4-pro"),
        ("shop", "Why does the cart test fail only on CI?", "kimi/kimi-k3"),
        ("blog", "Add a feed of the newest posts", "deepseek-flash"),
        ("admin", "Load the list of orders page by page", "openrouter/deepseek/deepseek-v4-pro"),
        ("blog", "Fix the broken links in old posts", "deepseek-flash"),
    )

    def setUp(self):
        super().setUp()
        self.deepseek.rules, self.deepseek.balance = lambda raw: None, "48.20"
        added = "".join(
            f"{name}.base_url: {self.deepseek.url}\n{name}.api_key: sk-x\n" for name in ("kimi", "openrouter")
        )
        self.write_config(f"{added}api_key: {KEY}\nchat_titles: true\ndaily_budget_usd: 5\n")
        self.running = self.launch_with_tunnel("plain")
        token = self.running.token
        for age in range(13, -1, -1):
            for number, (folder, words, model) in enumerate(self.TASKS if not age else self.TASKS[age % 4 :][:2]):
                history, size = (
                    [system(), user(f"<user_info>\nWorkspace Path: /code/{folder}\n</user_info>"), user(words)],
                    0,
                )
                for step in range(3):
                    hit, size = 0 if step == 2 and number < 2 else size, size + 128 * (400 - 70 * number + 9 * age)
                    cost = {"cost": (size - hit) / 1e6} if "openrouter" in model else {}
                    self.deepseek.will(Say(calls=[call()], usage=usage(hit, size - hit, 1400) | cost))
                    history[0] = system("Plan." if (step, number) == (2, 0) else f"Agent {age}.")
                    headers = CURSOR | OUTSIDE | {"Host": "run0.ngrok-free.dev"}
                    answer = self.running.chat(
                        *history, key=token, headers=headers, model=model + ":max" * ((step, number) == (2, 1))
                    )
                    history += [answer.turn, result(answer.calls[0])]
            eventually(lambda: not self.running.state()["running"])
            for table in ("usage", "chats", "cache_losses", "chat_losses"):
                self.sql(f"UPDATE {table} SET day = ? WHERE day = ?", days_ago(age), days_ago(0))
            self.sql(
                "UPDATE chats SET started_at = started_at - ?1, last_at = last_at - ?1 WHERE day = ?2",
                age * 86400,
                days_ago(age),
            )

    def test_what_matters_fits_one_screen_and_the_rest_opens_by_keyboard(self):
        page = self.open(self.running, height=720, unfolded=())
        self.sees("#state", "Ready")
        self.sees("#left", "48.20 USD")
        self.sees("#chats", "Fix the broken links")
        self.assertEqual(page.evaluate("document.documentElement.scrollHeight"), 720)

        for _ in range(3):  # The guide, the period, and the first chat.
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        for words in (
            "Why does the cart test",
            "kimi/kimi-k3",
            "high, max",
            "Kimi",
            "for 1 lost cache: the effort changed",
        ):
            self.sees(".chat[open]", words)
        for scheme in ("dark", "light"):  # The second is the README's picture.
            page.emulate_media(color_scheme=scheme)
            page.locator(".chat[open] summary").blur()
            self.shoot(scheme)
        page.locator(".chat[open] summary").focus()
        self.sql("UPDATE titles SET title = title || ' <b>now</b>'")
        self.sees("#chats", "old posts <b>now</b>")
        self.sql("UPDATE chats SET cost_usd = cost_usd + 1 WHERE model = 'deepseek-v4-pro' AND day = ?", days_ago(0))
        self.sees(".chat >> nth=0", "Move the checkout")
        expect(page.locator(".chat[open] summary")).to_be_focused()  # It has moved, and is still open.

        page.get_by_label("Last 14 days").press("Space")
        self.sees("#chat-count", "The 8 most expensive of 31 chats.")
        page.locator("#more").press("Enter")
        expect(page.locator(".chat")).to_have_count(31)
        self.sees("#chart-total", page.inner_text("#all-days").rpartition(" ")[2])
        self.assertPlainWords()

    def test_at_360_px_nothing_overflows_and_no_cost_is_broken(self):
        page = self.open(self.running, width=360, unfolded=())
        page.locator(".chat summary").first.click()
        page.evaluate("scrollTo(0, 0)")
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            self.shoot(f"360-{scheme}")
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        lines = "node => { const all = new Range(); all.selectNodeContents(node); return all.getClientRects().length }"
        costs = page.locator(".figure, .cost, td[data-label$=cost i]")
        self.assertGreater(costs.count(), 50)
        broken = costs.evaluate_all(f"all => all.filter(one => ({lines})(one) != 1).map(one => one.outerHTML)")
        self.assertEqual(broken, [])
        self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), 360)


class SeveralModels(PageTest):
    CONFIG = "api_key: {key}\nchat_titles: true\nkimi.base_url: {url}\nkimi.api_key: sk-kimis-key\n"
    OPENING = (system(), user("<user_info></user_info>"))

    def setUp(self):
        super().setUp()
        self.kimi = self.another_provider()
        self.write_config(self.CONFIG.format(key=KEY, url=self.kimi.url) + "fallback_model: kimi/kimi-k3\n")
        self.running = self.launch()

    def step(self, history, cost, model="deepseek-v4-pro", tokens=1000, **fields):
        fake = self.kimi if "kimi" in model else self.deepseek
        fake.will(Say(calls=[call()], usage=usage(tokens, 0) | {"cost": cost}))
        answer = self.running.chat(*history, headers=CURSOR, model=model, **fields)
        return [*history, answer.turn, result(answer.calls[0])]

    def asked(self, words, before=""):
        return [*self.OPENING, user(f"{before}<user_query>{words}</user_query>")]

    def test_each_provider_and_model_has_its_cost_for_both_periods_and_in_a_chats_row(self):
        self.step(self.asked("Earlier"), 2, "kimi/kimi-k3")
        eventually(lambda: self.running.state()["usage"])
        self.sql("UPDATE usage SET day = ?", days_ago(3))
        self.sql("UPDATE chats SET day = ?", days_ago(3))
        history = self.step(self.asked("On both"), 0.5)
        page = self.open(self.running, unfolded=())
        self.sees("#chats", "On both")
        expect(page.locator("#providers")).to_be_hidden()  # With one model, the total says it all.
        self.step(history, 1.21, "kimi/kimi-k3")
        self.step(self.asked("Quick"), 0.25, "deepseek-flash")
        today = ["Kimi $1.21 kimi-k3", "DeepSeek $0.75 deepseek-v4-pro $0.50, deepseek-flash $0.25"]
        expect(page.locator("#providers li")).to_have_text(today)
        page.get_by_text("On both").click()
        for words in ("Kimi\n$1.21 kimi/kimi-k3", "DeepSeek\n$0.50 deepseek-v4-pro"):
            self.sees(".chat[open]", words)
        self.shoot("providers")
        page.get_by_label("Last 14 days").check()
        self.sees("#providers", "Kimi $3.21")

        self.write_config(f"api_key: {KEY}\n")
        eventually(lambda: not self.running.state()["has_titles"])
        page = self.open(self.running)
        expect(page.locator("#providers li")).to_have_text(today)
        self.sees("#state", "Ready")
        self.assertNotIn("On both", page.content())

    def test_a_sub_agent_a_summary_and_a_nearly_full_chat_are_shown_as_such(self):
        self.step(self.asked("Move the checkout"), 0.9, "kimi/kimi-k2.6", tokens=230_000)
        reminder = "<system_reminder>You are running as a subagent under a parent agent.</system_reminder>"
        self.step(self.asked("Find the cart's tests", reminder), 0.3, "deepseek-flash")
        summarise = system("You are an intelligent assistant, tasked with summarizing the following conversation.")
        self.deepseek.will(Say(None, "So far.", usage=usage(0, 100) | {"cost": 0.2}))
        self.running.chat(summarise, user("<summarization_request>Go.</summarization_request>"), tools=...)
        self.step([user("[Previous conversation summary]: So far."), *self.asked("Now the tax")], 0.1, tokens=50_000)
        page = self.open(self.running, unfolded=())
        rows = [r"Move the checkout.*87% full.*0\.90", r"Sub-agent Find the cart's tests.*0\.30", r"Summary.*0\.20"]
        expect(page.locator(".chat summary")).to_have_text(
            [*map(re.compile, rows), re.compile(r"Now the tax.*\d% full")]
        )
        expect(page.locator(".full.warn")).to_have_count(1)
        self.shoot("kinds")
        self.assertPlainWords()
        self.sees("#recent", "deepseek-flash (sub-agent)")
        page.clock.set_fixed_time(time.time() + 25 * 3600)
        expect(page.locator(".full")).to_have_text([""] * 4)

    def test_a_fallback_is_named_while_it_answers(self):
        self.deepseek.will(refuse(429, "Weekly limit reached"))
        self.running.chat(*self.asked("Go on"), headers=CURSOR)
        self.open(self.running)
        self.sees("#state", "kimi/kimi-k3 answers in place of DeepSeek")
        self.sees("#notices", "Weekly limit reached")
        self.sees("#recent", "kimi/kimi-k3 (fallback)")
        self.shoot("fallback")
        self.kimi.will(refuse(402))
        self.running.chat(*self.asked("And now"), headers=CURSOR)
        self.sees("#state", "The Kimi account is empty")
        expect(self.page.locator("#notices")).not_to_contain_text("in place of")


class Accessibility(PageTest):
    def test_the_keyboard_copies_the_base_url_and_changes_the_period(self):
        proxy = self.launch()
        page = self.open(proxy)
        proxy.chat()
        self.sees("#chat-count", "1 chat.")
        self.sql("UPDATE chats SET day = ?", days_ago(3))
        self.sees("#chat-count", "No chat has used any tokens")
        for _ in range(4):  # The guide's heading, the two models, and the Base URL.
            page.keyboard.press("Tab")
        proxy.chat(model="deepseek-flash")
        self.sees("#requests", "2")  # A redraw must not take the focus away.
        page.keyboard.press("Enter")
        self.sees("#base-url", "Copied")
        self.assertEqual(page.evaluate("navigator.clipboard.readText()"), f"{self.origin}v1")
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        self.sees("#chat-count", "2 chats.")

    def test_a_screen_reader_hears_each_date_before_its_amount(self):
        proxy = self.launch()
        add_day(self, days_ago(0), 1.25)
        self.assertRegex(self.open(proxy).locator("#chart li").last.aria_snapshot(), r"(?s)Today.*\$1\.25")

    def test_bars_are_drawn_in_forced_colours(self):
        proxy = self.launch("--daily-budget-usd", "5")
        page = self.open(proxy)
        self.work_for_a_day(proxy)
        self.sees("#requests", "6")
        page.emulate_media(forced_colors="active")
        colour = "node => getComputedStyle(node).backgroundColor"
        for bar in ("#chart li:last-child .bar", "#left .bar"):
            self.assertEqual(page.locator(bar).evaluate(colour), "rgb(0, 0, 0)")
        self.assertEqual(page.locator("body").evaluate(colour), "rgb(255, 255, 255)")
        self.shoot("forced-colours")


class TrueState(PageTest):
    def test_a_tunnels_start_drop_and_change_of_url_are_each_shown(self):
        proxy = self.launch_with_tunnel("silent,plain")
        page = self.open(proxy)
        self.sees("#state", "The tunnel is starting")
        expect(page.locator("#base-url button")).to_have_count(0)
        self.shoot("tunnel-starting", full_page=False)

        eventually((self.home / "starts.jsonl").exists)
        eventually((self.home / "starts.jsonl").read_text)
        self.end_tunnel_program()
        self.sees("#base-url", "https://run1.ngrok-free.dev/v1")
        expect(page.locator("#notices")).to_be_hidden()
        proxy.chat(headers=CURSOR | OUTSIDE | {"Host": "run1.ngrok-free.dev"})

        (self.home / "cut-1").touch()
        self.sees("#state", "No public URL")
        self.sees("#notices", "lost its connection")
        expect(page.locator("#base-url button")).to_have_count(0)
        self.shoot("tunnel-down", full_page=False)

        self.end_tunnel_program()
        self.sees("#state", "The Base URL has changed")
        self.open(proxy)
        self.sees("#notices", "The Base URL has changed")
        self.sees("#base-url", "https://run2.ngrok-free.dev/v1")
        self.shoot("tunnel-changed", full_page=False)
        proxy.chat(key="sk-another-key", headers=CURSOR | OUTSIDE | {"Host": "run2.ngrok-free.dev"})
        expect(self.page.locator("#notices b")).to_have_text(["A client's API key was refused."])
        proxy.chat(headers=CURSOR | OUTSIDE | {"Host": "run2.ngrok-free.dev"})
        self.sees("#state", "Ready")
        self.open(proxy)
        self.sees("#state", "Ready")

    def test_ngroks_month_has_a_card_from_half_and_a_notice_from_80_percent(self):
        proxy = self.launch_with_tunnel("plain")
        proxy.chat(headers=OUTSIDE)
        page = self.open(proxy, unfolded=("setup",))
        self.sees("#month", "in 1 request.")
        self.assertNotIn("ngrok", page.inner_text("#left"))
        self.sql("UPDATE traffic SET bytes = 550e6")
        self.sees("#left", "55% of the free plan")
        self.sees("#state", "Ready")
        self.sql("UPDATE traffic SET bytes = 830e6")
        self.open(proxy, unfolded=())
        self.sees("#notices", "83% of ngrok's free month is used")
        self.shoot("month")
        self.assertPlainWords()
        self.sql("UPDATE traffic SET month = '2000-01'")
        self.sees("#state", "Ready")

    def test_funnels_link_is_offered_until_the_user_has_switched_it_on(self):
        install_script(
            self.home / "bin", "tailscale", "tests.support.tunnel_agent", "tailscale", self.home, "link-waits"
        )
        page = self.open(self.launch("--tunnel", "tailscale"))
        expect(page.locator("#notices a")).to_have_attribute("href", FUNNEL_LINK)
        (self.home / "funnel-on").touch()
        self.sees("#base-url", "ts.net/v1")
        expect(page.locator("#notices")).to_be_hidden()

    def test_each_failure_is_a_notice_in_view_with_its_links(self):
        proxy = self.launch()
        self.work_for_a_day(proxy)
        for status, words, title, link in (
            (401, "No.", "refuses the API key", "https://platform.deepseek.com/api_keys"),
            (402, "<b>See</b> https://evil.example", "account is empty", "https://platform.deepseek.com/top_up"),
            (404, "No.", "Nothing is served at", None),
            (429, "Weekly limit reached", "plan is used up", None),
            (400, "Unknown model", "does not serve that model", None),
            (503, "Busy.", "is failing", None),
            (429, "Too many requests", "too many requests", None),
            (400, "Content Exists Risk", "content filter", None),
        ):
            with self.subTest(status):
                self.deepseek.will(refuse(status, words, {"Retry-After": "60"}))
                proxy.chat()
                page = self.open(proxy, width=360, unfolded=())
                self.sees("#state", title)
                self.sees("#notices", words)
                expect(page.locator("#notices")).to_be_in_viewport(ratio=1)
                self.assertEqual(
                    page.locator("#notices a").evaluate_all("all => all.map(a => a.href)"), [link] * bool(link)
                )
                self.shoot(f"failure-{status}", full_page=False)
                proxy.chat()
                self.sees("#state", "Ready")
                page.close()

    def test_a_wrong_base_url_a_refused_key_and_a_wrong_config_file_are_notices(self):
        proxy = self.launch(PROXY_API_KEY=KEY)
        for act, title in (
            (lambda: proxy.post({}, "/v1/v1/chat/completions", headers=OUTSIDE), "wrong Base URL"),
            (lambda: proxy.chat(key="x", headers=OUTSIDE), "API key was refused"),
            (lambda: self.config.write_text("prot: 1"), "settings does not apply"),
        ):
            act()
            self.open(proxy)
            self.sees("#state", title)

    def test_a_wrong_held_key_is_a_notice_before_any_chat(self):
        self.open(self.launch(PROXY_API_KEY="sk-wrong-key"))
        self.sees("#state", "DeepSeek refuses the API key")
        self.assertPlainWords()

    def test_the_balance_follows_a_402_and_a_top_up_at_once(self):
        proxy = self.launch(PROXY_API_KEY=KEY)
        self.open(proxy)
        self.sees("#left", "7.50 USD")
        for has_money, amount, words in ((False, "0.00 USD", "account is empty"), (True, "7.50 USD", "Ready")):
            self.deepseek.has_money = has_money
            proxy.chat()
            self.sees("#left", amount)
            self.sees("#state", words)

    def test_a_store_that_cannot_be_written_is_a_notice(self):
        proxy = self.launch()
        with closing(sqlite3.connect(self.store, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            proxy.chat()
            self.open(proxy)
            self.sees("#notices", "The store cannot be written")

    def test_a_suspended_or_stopped_proxy_is_named_in_view(self):
        proxy = self.launch_with_tunnel("plain")
        add_day(self, days_ago(0), 1)
        page = self.open(proxy, height=400)
        self.sees("#tunnel", "The ngrok tunnel is open.")
        page.keyboard.press("End")
        self.addCleanup(proxy.process.send_signal, signal.SIGCONT)
        proxy.process.send_signal(signal.SIGSTOP)
        self.sees("#state", "The proxy does not answer")
        expect(page.locator("#state")).to_be_in_viewport()
        expect(page.locator("#notices")).not_to_be_in_viewport()
        self.sees("#tunnel", "Unknown")
        proxy.process.send_signal(signal.SIGCONT)
        self.sees("#tunnel", "The ngrok tunnel is open.")
        proxy.stop()
        self.sees("#state", "The proxy does not answer")
        page.evaluate("scrollTo(0, 0)")
        self.shoot("stopped")

    def test_a_bridge_that_is_down_is_named(self):
        self.open(self.launch_with_bridge())
        (self.home / "sdk" / "bridge").unlink()  # The proxy would otherwise start another at once.
        os.kill(json.loads((self.home / "bridge.jsonl").read_text().splitlines()[0])["pid"], signal.SIGKILL)
        self.sees("#state", "Cursor's bridge is down")

    def test_an_unreadable_store_is_named_as_that(self):
        proxy = self.launch()
        add_day(self, days_ago(0), 1)
        page = self.open(proxy)
        self.sql("ALTER TABLE usage RENAME TO away")
        self.sees("#state", "The store cannot be read")
        expect(page.locator("#by-day")).to_be_hidden()
        self.shoot("no-store")
        self.sql("ALTER TABLE away RENAME TO usage")
        expect(page.locator("#by-day")).to_be_visible()
