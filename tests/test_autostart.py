"""`autostart`, in a throwaway home, with stand-ins for systemctl and launchctl, and a throwaway registry key."""

import os
import plistlib
import re
import shutil
import stat
import subprocess
import sys
import unittest
import uuid
from unittest import mock

from deepseek_cursor_proxy.cli import autostart
from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.system import services

from .support.client import CURSOR, KEY, Client
from .support.commands import CommandTest
from .support.harness import IS_WINDOWS, ROOT, install_script, posix_only
from .support.loopback import eventually

if not IS_WINDOWS:
    from .support.login_service import command_in

SYSTEMD_ANALYZE = shutil.which("systemd-analyze")


class AutostartTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.home = self.home / "Zoë's 100% $HOME 主目录"
        self.home.mkdir()
        self.folder = self.home / ".deepseek-cursor-proxy"
        self.config = self.folder / "config.yaml"
        for patch in (self.at_home(), mock.patch.object(services, "for_this_system", lambda *_: self.service)):
            patch.start()
            self.addCleanup(patch.stop)
        self.addCleanup(self.do, "stop")

    def write_only(self, *flags, **variables):
        """`autostart on`, as if the user had logged out since."""
        with mock.patch.object(autostart.Autostart, "start"):
            return self.succeed("autostart", "on", *flags, **variables)

    def calls(self):
        return (self.home / "calls").read_text(encoding="utf-8").splitlines()

    def script(self):
        return (self.folder / "autostart.py").read_text(encoding="utf-8")

    def logged(self, pattern):
        log = self.folder / "proxy.log"
        return eventually(lambda: log.exists() and re.search(pattern, log.read_text(encoding="utf-8")))

    def check_the_whole_life(self):
        self.assertIn("Autostart is off", self.succeed("autostart"))
        self.succeed("autostart", "on")
        output = self.succeed("autostart", "on", "--model", "deepseek-flash")
        for place in (self.service.location, self.folder / "autostart.py", self.folder / "proxy.log"):
            self.assertIn(str(place), output)
        self.succeed("stop")
        eventually(lambda: "is on, but its proxy is not running" in self.succeed("autostart"))
        run_ids = set()
        for command in ("start", "restart"):
            self.succeed(command, PROXY_BASE_URL="")
            self.assertIn("is on, and its proxy is running", self.succeed("autostart"))
            self.assertEqual((self.found().chat().finish, self.report()["models"][0]), ("stop", "deepseek-flash"))
            run_ids.add(self.found().get("/healthz").json["run_id"])
        self.assertEqual(len(run_ids), 2)
        self.assertIn(f"Removed {self.service.location}", self.succeed("autostart", "off"))
        eventually(lambda: not self.report()["running"])
        self.assertFalse(self.service.is_on() or (self.folder / "autostart.py").exists())
        self.assertIn("already off", self.succeed("autostart", "off"))


@posix_only
class WithSystemd(AutostartTest):
    def setUp(self):
        super().setUp()
        install_script(self.home / "bin", "systemctl", "tests.support.login_service")
        self.service = services.Systemd()

    def command_line(self):
        return command_in(self.service.file)

    def test_on_stop_start_restart_and_off(self):
        self.check_the_whole_life()
        self.assertEqual({call.split()[0] for call in self.calls()}, {"--user"})

    @unittest.skipUnless(SYSTEMD_ANALYZE, "needs systemd-analyze")
    def test_systemd_accepts_the_unit(self):
        self.write_only()
        command = [SYSTEMD_ANALYZE, "verify", "--user", "--man=no", self.service.file]
        environment = {"HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        self.assertEqual((done.returncode, done.stdout + done.stderr), (0, ""))

    def test_a_python_with_a_quote_or_a_backslash_in_its_path_runs(self):
        for number, mark in enumerate("'\"\\"):
            python = self.home.parent / f"py{mark}{number}"
            python.symlink_to(sys.executable)
            self.service.turn_on([str(python), "-c", "print(6 * 7)"])
            command_line = self.command_line()
            self.assertEqual((command_line[0], subprocess.check_output(command_line)), ("/bin/sh", b"42\n"))
            if SYSTEMD_ANALYZE:
                command = [SYSTEMD_ANALYZE, "verify", "--user", "--man=no", self.service.file]
                subprocess.run(command, env={"HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}, check=True)

    def test_a_proxy_that_was_moved_says_so_in_the_log_and_start_mends_the_script(self):
        with mock.patch.object(autostart, "IMPORT_ROOT", self.home / "gone"):
            self.write_only()
        command = [sys.executable, "-I", "-S", *self.command_line()[1:]]
        done = subprocess.run(command, cwd="/", env={"HOME": str(self.home)})
        self.assertEqual(done.returncode, 0 if sys.platform == "darwin" else 2)  # So it is not started for ever.
        self.logged("error: Cannot load the proxy from .*gone")
        self.succeed("start")
        self.assertTrue(self.service.is_running())

    def test_a_script_of_release_1_2_still_starts_and_restart_keeps_its_flags(self):
        self.write_only("--model", "deepseek-flash")
        script = re.sub(r"(?m)^os.environ\['DEEPSEEK_CURSOR.*\n", "", self.script())
        script = script.replace("[1:] = [", "[1:] = ['--display-reasoning=cursor', '--no-reload-config', ")
        (self.folder / "autostart.py").write_text(script, encoding="utf-8")
        self.service.start([])
        self.logged("Base URL")
        self.assertIn("<think>", self.found().chat(headers=CURSOR).text)
        self.succeed("restart")
        self.assertIn("= ['--model=deepseek-flash', '--display-reasoning', ", self.script())

    def test_other_settings_than_autostarts_apply_once_and_are_not_saved(self):
        self.succeed("autostart", "on", "--model", "deepseek-flash")
        script = self.script()
        self.assertIn("last only until", self.succeed("restart", "--daily-budget-usd", "5"))
        self.assertEqual((self.report()["budget_left_usd"], self.report()["models"][0]), (5, "deepseek-flash"))
        self.succeed("stop")
        self.assertIn("last only until", self.succeed("start", PROXY_ACCESS_TOKEN="mine"))
        self.assertEqual((self.found().chat().status, self.service.is_running(), self.script()), (403, False, script))

    def test_a_slip_in_the_settings_leaves_its_proxy_running(self):
        self.succeed("autostart", "on")
        self.write_config("cors: perhaps")
        self.assertIn("`cors`", self.do("restart")[1])
        self.assertTrue(self.service.is_running())

    def test_start_passes_over_no_slip_in_its_config_file_or_in_a_variable(self):
        (self.home / "my.yaml").write_text("access_token: mine")
        self.write_only("--config", "my.yaml")
        self.assertIn("PROXY_DAILY_BUDGET_USD", self.do("start", PROXY_DAILY_BUDGET_USD="five")[1])
        (self.home / "my.yaml").unlink()
        self.assertIn("my.yaml does not exist", self.do("start")[1])
        self.assertIn("last only until", self.succeed("start", "--cors"))

    def test_on_takes_over_from_a_proxy_with_the_same_settings_and_leaves_another_alone(self):
        other = self.running("--cors")
        self.assertIn("goes on with its own settings", self.succeed("autostart", "on"))
        self.assertEqual((other.chat().status, self.service.is_running()), (200, False))
        self.succeed("autostart", "on", "--cors")
        self.assertEqual((other.wait(), self.service.is_running()), (0, True))

    def test_what_systemd_would_expand_is_escaped(self):
        unit = services.unit_text(["/a $b/python", '/c%h/$d/"e"\\\n'])
        self.assertIn(r'ExecStart="/a $b/python" "/c%%h/$$d/\"e\"\\\n"' + "\n", unit)

    def test_the_command_starts_the_proxy_with_its_settings_and_its_tunnel_program(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "ok")
        (self.home / "my.yaml").write_text("reasoning_effort: low\n")
        flags = ("--tunnel", "ngrok", "--config", "my.yaml", "--trace-dir", "traces", "--no-display-reasoning")
        self.succeed("autostart", "on", *flags)
        self.assertNotIn("<think>", self.found().chat(headers=CURSOR).text)
        self.assertEqual(self.deepseek.requests[-1]["reasoning_effort"], "low")
        self.logged(r"Base URL: +https://run0\.ngrok-free\.dev/v1")
        eventually(lambda: list(self.home.glob("traces/*")))

    @unittest.skipUnless(sys.platform == "linux", "the real command chooses systemd only on Linux")
    def test_the_zipapp_starts_itself_from_a_path_with_spaces_and_its_proxy_names_it(self):
        archive = self.home / "my proxy.pyz"
        subprocess.run([sys.executable, "-S", ROOT / ".ci" / "build_zipapp.py", archive], check=True)
        (self.home / "bin" / "python3").symlink_to(sys.executable)
        self.command = (sys.executable, "-I", "-S", archive.name)
        status, output = self.run_command("autostart", "on", "--no-ngrok", "--port", "0")
        self.assertEqual(status, 0, output)
        self.assertRegex(output, r"python\S* 'my proxy.pyz' status`")
        self.assertIn(repr(str(archive)), self.script())
        self.logged(r"python\S* 'my proxy.pyz' status`")

    def test_a_proxy_that_cannot_start_is_reported(self):
        status, output = self.do("autostart", "on", "--port", self.deepseek.port)
        self.assertEqual(status, 1)
        self.assertIn(f"could not start. Port {self.deepseek.port} is already in use", output)

    def test_a_missing_tunnel_program_is_pointed_out(self):
        self.assertIn("cloudflared is not installed", self.write_only("--tunnel", "cloudflared"))

    def test_a_setting_that_a_login_would_lack_is_refused(self):
        (self.home / ".env").write_text("CURSOR_API_KEY=key_1\n")
        for flags, variables, lost in (
            (["--access-token", "secret"], {}, "access_token"),
            ([], {"PROXY_API_KEY": KEY}, "api_key"),
            ([], {"PROXY_KIMI_API_KEY": KEY}, "kimi.api_key"),
            (["--backend", "cursor"], {}, "cursor_api_key"),
        ):
            output = self.do("autostart", "on", *flags, **variables)[1]
            self.assertIn(f"without your {lost}. Put that into the config file", output)
        self.assertFalse(self.service.file.exists() or (self.folder / "autostart.py").exists())

    def test_network_variables_are_saved_privately_but_not_their_secrets(self):
        variables = {"NO_PROXY": "example", "SSL_CERT_FILE": "~/ca.pem", "DEEPSEEK_API_KEY": KEY, "UNRELATED": "secret"}
        output = self.write_only(https_proxy="http://user:secret@127.0.0.1:1", NGROK_AUTHTOKEN="secret", **variables)
        self.assertRegex(output, r"(?s)https_proxy holds a secret.*NGROK_AUTHTOKEN holds a secret")
        self.assertIn("'NO_PROXY'] = 'example'", self.script())
        self.assertIn(repr(str(self.home / "ca.pem")), self.script())
        self.assertNotRegex(self.script(), f"secret|{KEY}")
        self.assertEqual(stat.S_IMODE((self.folder / "autostart.py").stat().st_mode), 0o600)

    def test_a_unit_that_the_user_wrote_is_kept(self):
        self.service.file.parent.mkdir(parents=True)
        for action in (lambda: self.succeed("autostart", "off"), self.write_only):
            self.service.file.write_text(text := f"ExecStart=mine {action}")
            copy = re.search("is kept as (.*)", action())[1]
            self.assertEqual((self.folder / copy).read_text(), text)

    def test_a_machine_without_systemd_is_explained_and_its_proxy_goes_on(self):
        (self.home / "bin" / "systemctl").unlink()
        client = self.findable()
        self.assertIn("needs systemd", self.do("autostart", "on")[1])
        self.assertIn("Autostart is off", self.succeed("autostart"))
        self.assertFalse(self.proxy.server.is_asked_to_stop or client.chat().error)
        self.stop()

    def test_a_refusal_by_systemctl_is_passed_on(self):
        script = '#!/bin/sh\ntest $2 != enable || { echo "Unit is masked." >&2; exit 1; }'
        (self.home / "bin" / "systemctl").write_text(script)
        self.assertIn("enable deepseek-cursor-proxy.service` failed: Unit is masked.", self.do("autostart", "on")[1])

    def test_a_home_that_cannot_be_written_is_explained(self):
        (self.home / ".config").write_text("a file")
        self.assertRegex(self.do("autostart", "on")[1], r"autostart cannot go on: .*\.config")


@posix_only
class WithLaunchd(AutostartTest):
    def setUp(self):
        super().setUp()
        install_script(self.home / "bin", "launchctl", "tests.support.login_service")
        self.service = services.Launchd(501, self.folder / "proxy.log")

    def test_on_stop_start_restart_and_off(self):
        self.check_the_whole_life()
        self.assertIn(f"bootstrap gui/501 {self.home}/Library/LaunchAgents/deepseek-cursor-proxy.plist", self.calls())

    def test_a_folder_that_macos_guards_gets_a_warning_and_errors_reach_the_log(self):
        for folder in ("Desktop", "Documents", "Downloads", "code"):
            with (
                mock.patch.object(autostart, "IMPORT_ROOT", self.home / folder / "proxy"),
                mock.patch.object(sys, "platform", "darwin"),
            ):
                output = self.write_only()
            self.assertEqual(f"may not let a program that starts at login read {self.home}" in output, folder != "code")
        job = plistlib.loads(self.service.file.read_bytes())
        self.assertEqual((job["Label"], job["RunAtLoad"]), (self.service.file.stem, True))
        self.assertEqual(job["StandardErrorPath"], str(self.folder / "proxy.log"))


@unittest.skipUnless(os.name == "nt", "needs the Windows registry")
class OnWindows(AutostartTest):
    def setUp(self):
        super().setUp()
        self.parent = rf"Software\deepseek-cursor-proxy-test-{uuid.uuid4()}"
        self.service = services.RunKey(self.folder / "autostart.pid", self.parent)
        self.addCleanup(self.delete_key, self.parent)
        self.addCleanup(self.service.turn_off)

    def key(self, name):
        import winreg

        return winreg.CreateKey(winreg.HKEY_CURRENT_USER, name)

    def delete_key(self, name):
        import winreg

        with self.key(name) as key:
            while winreg.QueryInfoKey(key)[0]:
                self.delete_key(rf"{name}\{winreg.EnumKey(key, 0)}")
        winreg.DeleteKey(winreg.HKEY_CURRENT_USER, name)

    def test_on_stop_start_restart_and_off(self):
        self.check_the_whole_life()

    def test_the_registry_value_starts_the_proxy_without_a_window(self):
        import winreg

        self.write_only()
        self.assertIn("is not running", self.succeed("autostart"))
        with self.key(rf"{self.parent}\Run") as key:
            command_line = winreg.QueryValueEx(key, services.NAME)[0]
        self.assertIn("pythonw.exe", command_line)
        login = {name: os.environ[name] for name in ("SYSTEMROOT", "USERPROFILE", "PATH")}
        process = subprocess.Popen(command_line, env=login)
        self.addCleanup(process.wait)
        self.addCleanup(self.service.turn_off)
        self.assertEqual(Client(int(self.logged(r"listening on http://\S+:(\d+)")[1])).chat().finish, "stop")

    def test_an_entry_that_task_manager_has_disabled_is_off_until_it_is_turned_on(self):
        import winreg

        self.write_only()
        with self.key(rf"{self.parent}\Explorer\StartupApproved\Run") as key:
            winreg.SetValueEx(key, services.NAME, 0, winreg.REG_BINARY, b"\3" + bytes(11))
        self.assertFalse(self.service.is_on())
        self.write_only()
        self.assertTrue(self.service.is_on())

    def test_a_command_that_is_too_long_for_windows_is_refused(self):
        with self.assertRaisesRegex(SetupError, "at most 260 characters"):
            self.service.turn_on(["x" * 261])
