"""`autostart`, in a throwaway home, with stand-ins for systemctl and launchctl, and a throwaway registry key."""

import io
import os
import plistlib
import re
import shlex
import shutil
import stat
import subprocess
import sys
import unittest
import uuid
from contextlib import redirect_stdout
from unittest import mock

from deepseek_cursor_proxy.cli.autostart import Autostart
from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.system import processes, services

from .support.client import KEY, Client
from .support.harness import ROOT, ProxyTest, install_script, posix_only
from .support.loopback import eventually

SYSTEMD_ANALYZE = shutil.which("systemd-analyze")

# Both stand-ins note their calls in ~/calls, and keep the service's state in ~/enabled and ~/running.
SYSTEMCTL = """
case $2 in
    enable) echo yes > ~/enabled;;
    restart) echo yes > ~/running;;
    disable) : > ~/enabled; : > ~/running;;
    is-enabled) test -s ~/enabled;;
    is-active) test -s ~/running;;
esac
"""
LAUNCHCTL = """
case $1 in
    bootstrap) test ! -s ~/running && echo yes > ~/running;;
    bootout) test -s ~/running && : > ~/running;;
    print) test -s ~/running && echo "pid = 123";;
esac
"""


class AutostartTest(ProxyTest):
    def setUp(self):
        super().setUp()
        self.home = self.home / "Zoë's 100% $HOME 主目录"
        self.home.mkdir()
        self.folder = self.home / ".deepseek-cursor-proxy"
        environment = mock.patch.dict(os.environ, self.environment(PROXY_PORT="0"), clear=True)
        environment.start()
        self.addCleanup(environment.stop)

    def stand_in(self, name, script):
        path = self.home / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'#!/bin/sh\necho "$*" >> ~/calls\n{script}')
        path.chmod(0o755)

    def autostart(self, action=None, start_wait=0, **flags):
        with redirect_stdout(io.StringIO()) as output:
            self.assertEqual(Autostart(self.service, start_wait).run(action, {"tunnel": "none", **flags}), 0)
        return output.getvalue()

    def calls(self):
        return (self.home / "calls").read_text(encoding="utf-8").splitlines()

    def script(self):
        return (self.folder / "autostart.py").read_text(encoding="utf-8")

    def logged(self, pattern):
        log = self.folder / "proxy.log"
        return eventually(lambda: log.exists() and re.search(pattern, log.read_text(encoding="utf-8")), 40)

    def log_in(self, command):
        """Run the command as a login does: in another folder, and without the terminal's variables."""
        process = subprocess.Popen(command, cwd="/", env={"HOME": str(self.home)}, stdin=subprocess.DEVNULL)
        self.addCleanup(process.wait)
        self.addCleanup(process.terminate)
        return Client(int(self.logged(r"listening on http://\S+:(\d+)")[1]))

    def check_on_and_off(self):
        self.assertIn("Autostart is off", self.autostart())
        self.autostart("on")
        output = self.autostart("on")
        for place in (self.service.location, self.folder / "autostart.py", self.folder / "proxy.log"):
            self.assertIn(str(place), output)
        self.assertIn("Autostart is on, and its proxy is running", self.autostart())
        (self.home / "running").write_text("")
        self.assertIn("is not running", self.autostart())
        self.autostart("on")
        self.assertIn(f"Removed {self.service.location}", self.autostart("off"))
        self.assertFalse(self.service.is_running() or self.service.file.exists())
        self.assertFalse((self.folder / "autostart.py").exists())
        self.assertIn("already off", self.autostart("off"))


@posix_only
class WithSystemd(AutostartTest):
    def setUp(self):
        super().setUp()
        self.stand_in("systemctl", SYSTEMCTL)
        self.service = services.Systemd()

    def command(self):
        line = re.search(r"(?m)^ExecStart=(.*)", self.service.file.read_text(encoding="utf-8"))[1]
        return [word.replace("%%", "%").replace("$$", "$") for word in shlex.split(line)]

    def test_on_and_off(self):
        self.check_on_and_off()
        self.assertEqual({call.split()[0] for call in self.calls()}, {"--user"})

    @unittest.skipUnless(SYSTEMD_ANALYZE, "needs systemd-analyze")
    def test_systemd_accepts_the_unit(self):
        self.autostart("on")
        command = [SYSTEMD_ANALYZE, "verify", "--user", "--man=no", self.service.file]
        environment = {"HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        self.assertEqual((done.returncode, done.stdout + done.stderr), (0, ""))

    def test_a_python_with_a_quote_or_a_backslash_in_its_path_runs(self):
        for number, mark in enumerate("'\"\\"):
            python = self.home.parent / f"py{mark}{number}"
            python.symlink_to(sys.executable)
            self.service.turn_on([str(python), "-c", "print(6 * 7)"])
            self.assertEqual((self.command()[0], subprocess.check_output(self.command())), ("/bin/sh", b"42\n"))
            if SYSTEMD_ANALYZE:
                command = [SYSTEMD_ANALYZE, "verify", "--user", "--man=no", self.service.file]
                subprocess.run(command, env={"HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}, check=True)

    def test_a_proxy_that_was_uninstalled_says_so_in_the_log_and_is_not_started_for_ever(self):
        with mock.patch.object(processes, "IMPORT_ROOT", self.home / "gone"):
            self.autostart("on")
        done = subprocess.run([sys.executable, "-I", "-S", *self.command()[1:]], cwd="/", env={"HOME": str(self.home)})
        self.assertEqual(done.returncode, 0 if sys.platform == "darwin" else 2)
        self.logged("error: Cannot load the proxy from .*gone")

    def test_an_added_providers_key_in_a_variable_is_not_silently_lost(self):
        os.environ["PROXY_KIMI_API_KEY"] = KEY
        with self.assertRaisesRegex(SetupError, "without your kimi.api_key"):
            self.autostart("on")

    def test_the_mirror_for_cursor_alone_survives_as_a_flag(self):
        self.autostart("on", display_reasoning="cursor")
        self.assertNotIn("<think>", self.log_in(self.command()).chat().text)

    def test_what_systemd_would_expand_is_escaped(self):
        unit = services.unit_text(["/a $b/python", '/c%h/$d/"e"\\\n'])
        self.assertIn(r'ExecStart="/a $b/python" "/c%%h/$$d/\"e\"\\\n"' + "\n", unit)

    def test_the_command_starts_the_proxy_with_its_settings_and_its_tunnel_program(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "ok")
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.home)
        (self.home / "my.yaml").write_text("model: deepseek-flash\n")
        self.autostart("on", tunnel="ngrok", config="my.yaml", trace_dir="traces", display_reasoning="False")
        answer = self.log_in(self.command()).chat(model="gpt-4")
        self.assertNotIn("<think>", answer.text)
        self.assertEqual(self.deepseek.requests[-1]["model"], "deepseek-flash")
        self.logged(r"Base URL: +https://run0\.ngrok-free\.dev/v1")
        eventually(lambda: list(self.home.glob("traces/*")))

    @unittest.skipUnless(sys.platform == "linux", "the real command chooses systemd only on Linux")
    def test_the_zipapp_starts_itself_from_a_path_with_spaces(self):
        archive = self.home / "my proxy.pyz"
        subprocess.run([sys.executable, "-S", ROOT / ".ci" / "build_zipapp.py", archive], check=True)
        command = [sys.executable, "-I", "-S", archive, "autostart", "on", "--no-ngrok"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as turning_on:
            eventually(lambda: (self.home / "running").exists())
            client = self.log_in(self.command())
            output = turning_on.stdout.read()
        self.assertIn(f"http://127.0.0.1:{client.port}/status", output)
        self.assertIn(repr(str(archive)), self.script())

    def test_a_proxy_that_cannot_start_is_reported(self):
        self.stand_in("systemctl", 'test $2 != restart || echo "error: Port 1 is in use." >> "$LOG"')
        os.environ["LOG"] = str(self.folder / "proxy.log")
        self.assertIn("could not start now. Port 1 is in use.", self.autostart("on", start_wait=5))

    def test_a_start_from_an_earlier_day_is_not_taken_for_this_one(self):
        self.folder.mkdir()
        (self.folder / "proxy.log").write_text("listening on http://127.0.0.1:1\n")
        self.assertIn("has not started yet", self.autostart("on"))

    def test_a_missing_tunnel_program_is_pointed_out(self):
        self.assertIn("cloudflared is not installed", self.autostart("on", tunnel="cloudflared"))

    def test_a_secret_setting_outside_the_config_file_is_refused(self):
        with self.assertRaisesRegex(SetupError, "without your access_token. Put that into the config file"):
            self.autostart("on", access_token="secret")
        os.environ["PROXY_API_KEY"] = KEY
        with self.assertRaisesRegex(SetupError, "without your api_key"):
            self.autostart("on")
        self.assertFalse(self.service.file.exists() or (self.folder / "autostart.py").exists())

    def test_a_setting_from_a_dotenv_file_is_refused(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.home)
        (self.home / ".env").write_text("CURSOR_API_KEY=key_1\n")
        with self.assertRaisesRegex(SetupError, "without your cursor_api_key"):
            self.autostart("on", backend="cursor")

    def test_network_variables_are_saved_privately_but_not_their_secrets(self):
        os.environ.update(NO_PROXY="example", SSL_CERT_FILE="~/ca.pem", DEEPSEEK_API_KEY=KEY, UNRELATED="secret")
        os.environ.update(https_proxy="http://user:secret@127.0.0.1:1", NGROK_AUTHTOKEN="secret")
        self.assertRegex(self.autostart("on"), r"(?s)https_proxy holds a secret.*NGROK_AUTHTOKEN holds a secret")
        self.assertIn("'NO_PROXY'] = 'example'", self.script())
        self.assertIn(repr(str(self.home / "ca.pem")), self.script())
        self.assertNotRegex(self.script(), f"secret|{KEY}")
        self.assertEqual(stat.S_IMODE((self.folder / "autostart.py").stat().st_mode), 0o600)

    def test_a_unit_that_the_user_wrote_is_kept(self):
        self.service.file.parent.mkdir(parents=True)
        for action in ("off", "on"):
            self.service.file.write_text(f"ExecStart=mine {action}")
            copy = re.search("is kept as (.*)", self.autostart(action))[1]
            self.assertEqual((self.folder / copy).read_text(), f"ExecStart=mine {action}")

    def test_a_machine_without_systemd_is_explained(self):
        (self.home / "bin" / "systemctl").unlink()
        with self.assertRaisesRegex(SetupError, "needs systemd"):
            self.autostart("on")
        self.assertIn("Autostart is off", self.autostart())

    def test_a_refusal_by_systemctl_is_passed_on(self):
        self.stand_in("systemctl", 'test $2 != enable || { echo "Unit is masked." >&2; exit 1; }')
        with self.assertRaisesRegex(SetupError, "enable deepseek-cursor-proxy.service` failed: Unit is masked."):
            self.autostart("on")

    def test_a_home_that_cannot_be_written_is_explained(self):
        (self.home / ".config").write_text("a file")
        with self.assertRaisesRegex(SetupError, r"autostart cannot go on: .*\.config"):
            self.autostart("on")


@posix_only
class WithLaunchd(AutostartTest):
    def setUp(self):
        super().setUp()
        self.stand_in("launchctl", LAUNCHCTL)
        self.service = services.Launchd(501, self.folder / "proxy.log")

    def test_on_and_off(self):
        self.check_on_and_off()
        self.assertIn(f"bootstrap gui/501 {self.home}/Library/LaunchAgents/deepseek-cursor-proxy.plist", self.calls())

    def test_a_folder_that_macos_guards_gets_a_warning_and_errors_reach_the_log(self):
        for folder in ("Desktop", "Documents", "Downloads", "code"):
            with (
                mock.patch.object(processes, "IMPORT_ROOT", self.home / folder / "proxy"),
                mock.patch.object(sys, "platform", "darwin"),
            ):
                self.assertEqual(
                    f"may not let a program that starts at login read {self.home}" in self.autostart("on"),
                    folder != "code",
                )
        self.assertEqual(
            plistlib.loads(self.service.file.read_bytes())["StandardErrorPath"], str(self.folder / "proxy.log")
        )

    def test_the_file_loads_and_its_command_starts_the_proxy(self):
        self.autostart("on")
        job = plistlib.loads(self.service.file.read_bytes())
        self.assertEqual((job["Label"], job["RunAtLoad"]), (self.service.file.stem, True))
        self.assertEqual(self.log_in(job["ProgramArguments"]).chat().finish, "stop")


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

    def test_on_starts_the_proxy_again_replaces_it_and_off_stops_it(self):
        first, second = (re.search(r":(\d+)/status", self.autostart("on", start_wait=40))[1] for _ in range(2))
        self.assertEqual(Client(int(second)).chat().finish, "stop")
        self.assertIn("its proxy is running", self.autostart())
        self.assertIn("Removed the registry value", self.autostart("off"))
        self.assertIn("Autostart is off", self.autostart())
        for port in {first, second}:
            self.assertRaises(OSError, Client(int(port)).get, "/healthz")

    def test_the_registry_value_starts_the_proxy_without_a_window(self):
        import winreg

        with mock.patch("os.startfile"):  # As if the user had logged out since.
            self.autostart("on")
        self.assertIn("is not running", self.autostart())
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

        with mock.patch("os.startfile"):
            self.autostart("on")
            with self.key(rf"{self.parent}\Explorer\StartupApproved\Run") as key:
                winreg.SetValueEx(key, services.NAME, 0, winreg.REG_BINARY, b"\3" + bytes(11))
            self.assertFalse(self.service.is_on())
            self.autostart("on")
        self.assertTrue(self.service.is_on())

    def test_a_command_that_is_too_long_for_windows_is_refused(self):
        with self.assertRaisesRegex(SetupError, "at most 260 characters"):
            self.service.turn_on(["x" * 261])
