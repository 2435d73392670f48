"""`start`, `restart` and `logs`, without autostart."""

import json
import os
import subprocess
from unittest import mock

from deepseek_cursor_proxy.cli import logs, running
from deepseek_cursor_proxy.system.terminal import LogFile

from .support import loopback
from .support.bridge import CURSOR_KEY
from .support.client import KEY, OUTSIDE, result, user
from .support.commands import CommandTest, Screen
from .support.deepseek import Say, call
from .support.harness import install_script, posix_only
from .support.loopback import eventually, free_port

ELSEWHERE = {"PROXY_BASE_URL": "", "PROXY_PORT": "", "PROXY_NGROK": ""}  # Another terminal, without any variable.


class BackgroundTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.log_file = self.config.with_name("proxy.log")

    def run_id(self):
        return self.found().get("/healthz").json["run_id"]


class Start(BackgroundTest):
    def test_it_returns_once_the_proxy_answers_and_then_changes_nothing(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "ok")
        self.succeed("start", "--tunnel", "ngrok")
        first = self.run_id()
        self.assertEqual(self.found().chat().finish, "stop")
        eventually(lambda: self.report()["base_url"])
        self.assertRegex(self.succeed("start", "--cors"), "(?s)nothing was changed.*https://run0.ngrok-free.dev/v1")
        self.assertEqual(self.run_id(), first)

    def test_the_token_and_the_pages_link_reach_a_terminal_and_no_file(self):
        piped = self.succeed("start", PROXY_API_KEY=KEY)
        on_a_screen, report = self.succeed("start", stdout=Screen()), self.report()
        self.assertEqual(self.found().chat(key=report["token"], headers=OUTSIDE).status, 200)
        self.succeed("stop")
        logged = self.log_file.read_text(encoding="utf-8")
        self.assertIn("API key:", logged)
        for secret in (report["token"], report["status_url"]):
            self.assertEqual([secret in text for text in (on_a_screen, piped, logged)], [True, False, False])

    def test_a_secret_flag_applies_and_is_saved_nowhere(self):
        self.succeed("start", "--access-token", "my-secret", PROXY_API_KEY=KEY)
        self.assertEqual([self.found().chat(key=key).status for key in ("my-secret", "another")], [200, 403])
        (file,) = self.config.parent.glob("running/*")
        self.assertNotRegex(file.read_text(), f"my-secret|{KEY}")

    def test_a_failure_is_reported_with_its_cause_and_is_not_taken_for_the_next_starts(self):
        status, output = self.do("start", "--port", self.deepseek.port)
        self.assertEqual(status, 1)
        self.assertIn(f"could not start. Port {self.deepseek.port} is already in use", output)
        self.succeed("start")

    def test_the_file_of_a_killed_proxy_is_not_taken_for_the_new_one(self):
        port = free_port()
        self.running("--port", str(port)).kill()
        self.assertIn(f":{port}/v1", self.succeed("start", "--port", port))

    def test_a_proxy_that_never_answers_is_given_up_and_ended(self):
        with (
            mock.patch.object(running, "_START_SECONDS", 0),
            mock.patch("deepseek_cursor_proxy.system.processes.start_detached") as start_detached,
        ):
            self.assertIn("has not started yet. `deepseek-cursor-proxy logs` may", self.do("start")[1])
        start_detached.return_value.terminate.assert_called_once()

    def test_a_home_that_cannot_be_written_is_explained(self):
        self.config.parent.write_text("")
        self.assertIn("Cannot start the proxy in the background", self.do("start")[1])


class Restart(BackgroundTest):
    def test_it_starts_a_proxy_that_is_not_running(self):
        self.succeed("restart")
        self.assertEqual(self.found().chat().finish, "stop")

    def test_flags_variables_paths_and_open_chats_survive_it_again_and_again(self):
        (self.home / "my.yaml").write_text("reasoning_effort: low")
        flags = ("--config", "my.yaml", "--reasoning-content-path", "store", "--daily-budget-usd", "5")
        first = self.running(*flags, PROXY_MODEL="deepseek-flash", PROXY_PORT=str(free_port()))
        self.deepseek.will(Say("R1", calls=[item := call()]))
        turn = first.chat(user()).turn
        self.assertRegex(
            self.succeed("restart", **ELSEWHERE), r"flags and variables: .*--daily-budget-usd=5.* PROXY_MODEL"
        )
        self.assertEqual(first.wait(), 0)
        self.succeed("restart", "--daily-budget-usd", "7", **ELSEWHERE)
        self.assertEqual(first.chat(user(), turn, result(item)).status, 200)
        self.assertEqual((self.deepseek.reasonings, self.deepseek.requests[-1]["reasoning_effort"]), (["R1"], "low"))
        report = self.report()
        self.assertEqual((report["models"][0], round(report["budget_left_usd"])), ("deepseek-flash", 7))

    def test_a_variable_of_this_terminal_and_a_flag_for_the_tunnel_replace_the_old_ones(self):
        self.running("--tunnel", "none", PROXY_MODEL="deepseek-flash")
        self.succeed("restart", "--no-ngrok", PROXY_MODEL="deepseek-v4-pro:max")
        self.assertEqual(self.report()["models"][0], "deepseek-v4-pro:max")

    def test_it_stops_nothing_if_a_secret_would_be_lost(self):
        for flags, variables, words in (
            (["--access-token", "mine"], {}, "from --access-token, so a new one would lack its access_token"),
            ([], {"PROXY_VLLM_API_KEY": KEY, "PROXY_VLLM_BASE_URL": self.deepseek.url}, "config set vllm.api_key"),
            ([], {"NGROK_AUTHTOKEN": "mine"}, "Set it in this terminal"),
            ([], {"HTTPS_PROXY": "http://me:mine@127.0.0.1:1"}, "lack its HTTPS_PROXY"),
        ):
            with self.subTest(words):
                proxy = self.running(*flags, **variables)
                status, output = self.do("restart")
                self.assertEqual((status, words in output, "mine" in output), (2, True, False), output)
                self.assertEqual(proxy.get("/healthz").status, 200)
                proxy.stop()

    def test_a_secret_may_come_from_this_terminal_or_from_the_config_file_and_that_is_said(self):
        self.running(PROXY_ACCESS_TOKEN="mine", PROXY_API_KEY=KEY)
        self.write_config("access_token: saved")
        output = self.succeed("restart", PROXY_API_KEY=KEY)
        self.assertIn("access_token now comes from the config file, and no longer from PROXY_ACCESS_TOKEN", output)
        self.assertNotIn("api_key now", output)
        self.assertEqual([self.found().chat(key=key).status for key in ("saved", "mine")], [200, 403])

    def test_it_stops_nothing_if_the_settings_are_wrong(self):
        proxy = self.running()
        for text in ("cors: perhaps", "prices_path: absent.json", "fallback_model: nobody/nothing"):
            self.write_config(text)
            self.assertEqual(self.do("restart")[0], 2, text)
        self.assertEqual(proxy.chat().status, 200)

    def test_it_stops_nothing_if_the_log_file_cannot_be_written(self):
        proxy = self.running()
        (self.home / "a-folder").mkdir()
        status, output = self.do("restart", "--log-file", "a-folder")
        self.assertRegex(output, "Cannot start the proxy in the background: .*a-folder")
        self.assertEqual((status, proxy.chat().status), (1, 200))

    def test_a_port_that_names_no_proxy_does_not_start_a_second_one(self):
        self.running()
        port = free_port()
        self.assertIn("config set port PORT", self.do("restart", "--port", port)[1])
        self.assertEqual(self.report("--port", port), {"running": False})

    def test_a_proxy_of_release_1_2_is_named_as_such_and_replaced_with_its_settings(self):
        file = self.config.parent / "running" / "9000.json"

        def serve(handler):
            if handler.path == "/stop":
                file.unlink()
            handler.reply(200, {"service": "deepseek-cursor-proxy", "run_id": "1", "version": "1.0.0-old"})

        old = loopback.Server(serve)
        self.addCleanup(old.close)
        overrides = [
            ["model", "deepseek-flash", "--model"],
            ["display_reasoning", "cursor", "--display-reasoning"],
            ["reload_config", "False", "--reload-config"],
            ["kimi.base_url", self.deepseek.url, "PROXY_KIMI_BASE_URL"],
            ["api_key", "", "PROXY_API_KEY"],
        ]
        config = self.home / "my.yaml"
        config.write_text("daily_budget_usd: 3")
        file.parent.mkdir(parents=True)
        facts = {"address": f"127.0.0.1:{old.port}", "run_id": "1", "stop_secret": "s", "backend": "deepseek"}
        file.write_text(json.dumps(facts | {"config": str(config), "store": str(self.store), "overrides": overrides}))
        self.assertRegex(self.succeed("status"), "Another release is running. It is 1.0.0-old.* restart`")
        self.assertIn("would lack its api_key", self.do("restart")[1])
        self.succeed("restart", PROXY_API_KEY=KEY)
        report = self.report()
        self.assertEqual((report["models"][0], report["budget_left_usd"]), ("deepseek-flash", 3))
        self.assertTrue(any(model.startswith("kimi/") for model in report["models"]), report)


class DotEnv(BackgroundTest):
    def test_a_restart_reads_the_same_file_from_any_folder_and_no_other(self):
        for folder, token in (("first", "mine"), ("cloned", "changeme")):
            (self.home / folder).mkdir()
            (self.home / folder / ".env").write_text(f"CURSORPIPE_BEARER_TOKEN={token}")
        self.addCleanup(os.chdir, os.getcwd())
        for folder, expected in (("first", ("mine",)), (".", ())):
            with self.at_home():
                os.chdir(self.home / folder)
                launch = running.Launch().renewed({"backend": "cursor"})
                os.chdir(self.home / "cloned")
                self.assertEqual(launch.renewed({}).settings(os.environ).access_token, expected)

    def test_a_command_warns_of_an_ignored_host_once(self):
        (self.home / ".env").write_text("CURSORPIPE_HOST=localhost")
        self.assertEqual(self.succeed("config", "--backend", "cursor").count("CURSORPIPE_HOST is ignored"), 1)

    def test_the_cursor_backend_starts_and_restarts_with_its_key_from_there(self):
        launcher = install_script(self.home / "bin", "bridge", "tests.support.bridge", self.home, "new")
        (self.home / ".env").write_text(f"CURSOR_API_KEY={CURSOR_KEY}")
        self.succeed("start", "--backend", "cursor", CURSOR_SDK_BRIDGE_BIN=str(launcher))
        self.succeed("restart")
        self.assertEqual(self.found().get("/v1/models").status, 200)
        (self.home / ".env").unlink()
        self.assertIn("secret from .env, line 1, so a new one would lack its cursor_api_key", self.do("restart")[1])
        self.succeed("stop")


class Logs(BackgroundTest):
    def test_it_shows_the_log_of_the_running_proxy_wherever_that_is_also_after_a_restart(self):
        self.succeed("start", "--log-file", "my.log")
        self.succeed("restart")
        self.found().chat()
        eventually(lambda: "cost=" in self.succeed("logs"))
        self.assertRegex(self.succeed("logs"), r"(?s)\AThe log is [^\n]+my.log\n.*listening.*listening.*cost=")

    def test_after_a_stop_it_shows_the_last_lines_without_a_token_that_an_earlier_release_wrote(self):
        LogFile(self.log_file).write("".join(f"{number}\n" for number in range(500)) + f"dcp-{'a1' * 20}\x1b[2J\n")
        self.assertEqual(self.succeed("logs").splitlines()[1:], [*map(str, range(401, 500)), "[key]\\x1b[2J"])

    def test_it_says_why_there_is_no_log(self):
        self.assertIn("There is no log yet", self.do("logs")[1])
        self.log_file.mkdir(parents=True)
        self.assertIn("Cannot read", self.do("logs")[1])
        self.findable()
        self.assertIn("writes its log where it was started", self.do("logs")[1])
        self.stop()

    def test_following_loses_and_repeats_no_line_when_a_new_file_begins(self):
        file, batches = LogFile(self.log_file, limit=12), logs.new_lines(self.log_file)
        for texts, expected in (
            ([], []),
            (["one\n", "tw"], [b"one"]),
            ([], []),
            (["o\n", "3\n", "four\n"], [b"two", b"3", b"four"]),
            (["five\n"], [b"five"]),
        ):
            for text in texts:
                file.write(text)
            self.assertEqual(next(batches), expected)

    @posix_only
    def test_following_shows_new_lines_and_ends_quietly_with_its_reader(self):
        file = LogFile(self.log_file)
        file.write("old\n")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*self.command, "logs", "-f"], env=self.environment(), **pipes) as process:
            self.addCleanup(process.kill)
            self.assertEqual(process.stdout.readline(), b"old\n")
            file.write("new\n")
            self.assertEqual(process.stdout.readline(), b"new\n")
            process.stdout.close()
            file.write("unread\n")
            self.assertEqual((process.wait(60), process.stderr.read().count(b"\n")), (0, 1))
