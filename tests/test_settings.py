"""Settings files as people save them, and which source wins."""

import json
import os
from unittest import mock

from deepseek_cursor_proxy.errors import SettingsError
from deepseek_cursor_proxy.models import providers
from deepseek_cursor_proxy.settings import sources
from deepseek_cursor_proxy.settings.routes import routes_of
from deepseek_cursor_proxy.settings.schema import DECLARATIONS, Settings, default_file

from .support.harness import ROOT, SAMPLES, ProxyTest
from .support.settings_page import table


class SettingsTest(ProxyTest):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.home)
        home = mock.patch.dict(os.environ, HOME=str(self.home), USERPROFILE=str(self.home))
        home.start()
        self.addCleanup(home.stop)
        self.config = self.home / "conf" / "config.yaml"
        self.config.parent.mkdir()

    def load(self, text="", environment=None, **flags):
        self.config.write_bytes(text if isinstance(text, bytes) else text.encode())
        return sources.load({"config": str(self.config), **flags}, environment or {})

    def assertSettings(self, settings, **expected):
        self.assertEqual({name: getattr(settings, name) for name in expected}, expected)


class ConfigFile(SettingsTest):
    def test_the_original_proxys_files_are_read(self):
        april, may = (self.load((SAMPLES / f"config-2026-0{month}.yaml").read_bytes()) for month in "45")
        self.assertSettings(april, missing_reasoning_strategy="reject", max_request_body_bytes=20971520, tunnel="ngrok")
        self.assertSettings(may, missing_reasoning_strategy="recover", collapsible_reasoning=True)
        self.assertEqual(may.reasoning_content_path, self.config.with_name("reasoning_content.sqlite3"))

    def test_a_file_is_read_as_people_type_it(self):
        text = (
            "\ufeff---\r\n# port: 1\r\n\r\n  PORT : '9001'  # mine\r\nNgrok: No\rthinking: off\nverbose:\tON\n"
            'access-token: "a#1, b"\nmodel: ~\ntrace_dir: "C:\\traces"\nbase_url: http://[::1]:8/v1/\n'
            "ngrok_url: a.ngrok.app/v1\nreasoning_cache_max_rows: 1_000\nport: 9001\n"
        )
        settings = self.load(text)
        self.assertSettings(settings, port=9001, tunnel="none", thinking="disabled", verbose=True)
        self.assertSettings(settings, access_token=("a#1", "b"), model="deepseek-v4-pro", reasoning_cache_max_rows=1000)
        self.assertSettings(settings, base_url="http://[::1]:8/v1", ngrok_url="https://a.ngrok.app")
        self.assertTrue(str(settings.trace_dir).endswith("C:\\traces"))

    def test_a_mistake_is_named_with_its_line_and_what_to_do(self):
        for text, words in (
            ("\nthinkng: disabled", "line 2: unknown setting `thinkng`. Did you mean `thinking`"),
            ("display_reasoning: flase", "line 1: .* true or false, not 'flase'"),
            ("reasoning_effort: mx", "low, high or max"),
            ("port: 70000", "from 0 to 65535"),
            ("port = 9000", "expected `name: value`"),
            ("access_token: [a, b]", "one plain value"),
            ("extra_body:  # mine\n\n  thinking: disabled", "line 3: lists and nesting are not read"),
            ('extra_body: {\n  "a": 1\n}', "line 1: a JSON object must end on the line"),
            ('model: "x', "quote is not closed"),
            ("model: \u201cx\u201d", "curly quotes"),
            ("port: 1\nport: 2", "line 2: `port` is already set"),
            ("base_url: api.deepseek.com", "https://"),
            ("base_url: https://a.example:port", "have a host"),
            ("host: localhost:9000", "without a scheme or a port"),
            ("access_token: ','", "at least one token"),
            ("port: 1".encode("utf-16"), "not UTF-8"),
            (b"port: 1\r\n" + "access_token: t\r\n".encode("utf-16-le"), "not UTF-8.*PowerShell"),
            ("# Caf\xe9".encode("latin-1"), "not UTF-8"),
            ("port: 1\rcors: x", "line 2: `cors`"),
            ("api_key: sk-abc def", r"invisible character in it; type or copy it again\.$"),
        ):
            with self.assertRaisesRegex(SettingsError, words):
                self.load(text)

    def test_the_limits_that_the_original_wrote_by_itself_erase_nothing(self):
        for month in "45":
            settings = self.load((SAMPLES / f"config-2026-0{month}.yaml").read_bytes())
            self.assertSettings(settings, reasoning_cache_max_age_seconds=0, reasoning_cache_max_rows=100_000)
        self.assertLogged("line 18: the original proxy wrote this limit.*config unset reasoning_cache_max_rows")
        self.assertEqual(self.log.count("wrote this limit"), 3)  # The later file's number of rows is our default.

    def test_a_limit_that_the_user_wrote_applies_and_the_other_still_does_not(self):
        april, may = ((SAMPLES / f"config-2026-0{month}.yaml").read_text() for month in "45")
        for text, seconds, rows in (
            ("", 0, 100_000),
            (may.replace("2592000", "604800"), 604800, 100_000),
            (may.replace("100000", "10000"), 2592000, 10_000),
            (may.replace("100000", "5000"), 0, 5000),
            (april.replace("604800", "3600"), 3600, 100_000),
            (april.replace("20971520", "50000000"), 0, 100_000),
            ("reasoning_cache_max_age_seconds: 604800\nreasoning_cache_max_rows: 10000", 604800, 10_000),
        ):
            self.assertSettings(self.load(text), reasoning_cache_max_age_seconds=seconds, reasoning_cache_max_rows=rows)

    def test_what_an_earlier_setup_wrote_is_read(self):
        text = (SAMPLES / "config-2026-05.yaml").read_text().replace("display_reasoning: true", "reload_config: true")
        settings = self.load(
            text + "\ndisplay_reasoning: cursor\ntunnel: cloudflared\napi_key: sk-a\nkimi.api_key: sk-b"
        )
        self.assertSettings(settings, display_reasoning=True, tunnel="cloudflared", api_key="sk-a")

    def test_an_unknown_key_with_an_address_or_a_secret_ends_the_start(self):
        for line, meant in (
            ("api_base: https://gateway.example/v1", "`base_url`"),
            ("kimi.api_base: https://gateway.example/v1", "`kimi.base_url`"),
            ("endpoint: gateway", "`base_url`"),
            ("ngrok_domain: mine.ngrok.app", "`ngrok"),
            ("use_ngrok: false", "`tunnel`"),
            ("tokens: hunter22", "`access_token`"),
            *((f"upstream: {one}", "") for one in ("http://box", "localhost", "box:8000", "10.0.0.7", "api.z.ai/v4")),
            *((f"login: {one}", "") for one in ("sk-hunter22", "hunter22hunter22hunter22")),
            *(
                (f"{key}: 1", "")
                for key in ("verbos", "token", "openai_key", "secret", "auth", "passwd", "budget", "a.b")
            ),
        ):
            with self.assertRaisesRegex(SettingsError, f"^(?!.*hunter22).*unknown setting.*mean {meant}", msg=line):
                self.load(line)

    def test_any_other_unknown_key_is_a_warning(self):
        lines = (
            "stream: true",
            "max_tokens: 5",
            "count_tokens: true",
            "log_file: proxy.log",
            "database: a",
            "at: 12:30",
        )
        lines += ("small: deepseek-ai/DeepSeek-V4.1-Flash", "local: qwen3:32b")
        self.assertEqual(self.load("\n".join(lines)), self.load())
        self.assertEqual(self.log.count("is not a setting, so it is ignored"), len(lines))

    def test_a_secret_that_would_be_taken_for_a_comment_is_refused(self):
        for line in ("access_token: #Secret", "access_token:##Secret", "kimi.api_key: #Secret"):
            with self.assertRaisesRegex(SettingsError, "^(?!.*Secret).*line 1: .* needs quotes"):
                self.load(line)
        self.assertEqual(self.load("access_token: '#Secret'").access_token, ("#Secret",))
        self.assertEqual(self.load("access_token: # Later.\nmodel: #todo"), self.load())

    def test_the_default_file_means_the_defaults_with_or_without_its_comment_marks(self):
        uncommented = "\n".join(
            line[2:] for line in default_file().split("\n") if line[2:].split(":")[0] in DECLARATIONS
        )
        self.assertEqual(uncommented.count("\n") + 1, len(DECLARATIONS))
        self.assertEqual(self.load(uncommented), self.load(default_file()))

    def test_the_reference_page_is_current(self):
        self.assertIn(table(), (ROOT / "docs" / "settings.md").read_text(encoding="utf-8"), "run `make docs`")


class Paths(SettingsTest):
    def load_default_file(self):
        return sources.load({}, {})

    def test_the_first_start_writes_the_default_file(self):
        self.load_default_file()
        self.assertEqual(self.store.with_name("config.yaml").read_bytes(), default_file().encode())

    def test_the_defaults_apply_where_the_default_file_cannot_be_written(self):
        with mock.patch.object(sources, "create_private", side_effect=PermissionError(13, "Permission denied")):
            self.assertEqual(self.load_default_file().port, 9000)
        self.assertLogged("Cannot create .*Permission denied")

    def test_another_proxy_may_write_the_default_file_first(self):
        with mock.patch.object(sources, "create_private", side_effect=FileExistsError):
            self.assertEqual((self.load_default_file().port, self.log), (9000, ""))

    def test_a_named_file_that_cannot_be_read_is_an_error(self):
        for path, words in (("missing.yaml", "does not exist"), ("conf", "Cannot read"), ("a\tb\a", "--config")):
            with self.assertRaisesRegex(SettingsError, words):
                sources.load({}, {"PROXY_CONFIG": path})

    def test_a_relative_path_starts_from_here_in_a_flag_and_from_the_file_elsewhere(self):
        self.assertEqual(self.load(trace_dir="t").trace_dir, self.home / "t")
        self.assertEqual(self.load("", {"PROXY_TRACE_DIR": "t"}).trace_dir, self.config.with_name("t"))

    def test_the_store_is_in_the_home_folder_wherever_the_config_file_is(self):
        self.assertEqual(self.load().reasoning_content_path, self.store)

    def test_a_store_that_lies_beside_the_config_file_stays_in_use(self):
        (beside := self.config.with_name(self.store.name)).touch()
        self.assertEqual(self.load().reasoning_content_path, beside)

    def test_without_a_home_folder_the_store_is_beside_the_config_file(self):
        with mock.patch("os.path.expanduser", str):
            self.assertEqual(self.load().reasoning_content_path, self.config.with_name(self.store.name))

    def test_a_start_with_a_projects_config_file_writes_nothing_into_the_project(self):
        self.config.write_text("api_key: sk-held")
        self.assertEqual(self.launch("--config", "conf/config.yaml").chat(key="sk-held").status, 200)
        self.assertEqual((list(self.config.parent.iterdir()), self.store.exists()), ([self.config], True))

    def test_a_folder_that_exists_may_have_any_name(self):
        (folder := self.home / "$work").mkdir()
        self.assertEqual(self.load(trace_dir=str(folder / "t")).trace_dir, folder / "t")
        with self.assertRaisesRegex(SettingsError, "without variables"):
            self.load(trace_dir="$work/t")


class Providers(SettingsTest):
    def test_a_slip_is_refused_with_its_line_for_the_main_provider_and_an_added_one_alike(self):
        for prefix in ("", "work."):
            for text, words in (
                ("provider: vlm", "provider` must be one of .* not 'vlm'"),
                ("provider: sk-" + "hunter22" * 3, "must be one of(?!.*hunter22)"),
                (f"provider: kimi\n{prefix}base_url: https://api.deepseek.com", "Kimi's API key would go there"),
            ):
                with self.assertRaisesRegex(SettingsError, f"line 2: .*{words}"):
                    routes_of(self.load(f"port: 1\n{prefix}{text}"))

    def test_the_main_provider_may_have_anothers_form_and_needs_no_held_key(self):
        routes = routes_of(self.load("provider: vllm\nbase_url: https://integrate.api.nvidia.com/v1"))
        self.assertEqual(routes[""].provider.name, "vllm")


class Values(SettingsTest):
    def test_settings_are_changed_only_in_a_copy(self):
        settings = Settings(port=1)
        self.assertSettings(settings._replace(cors=True), port=1, cors=True)
        self.assertNotEqual(settings._replace(cors=True), settings)
        self.assertRaises(AttributeError, setattr, settings, "cors", True)
        self.assertRaises(TypeError, settings._replace, prot=2)

    def test_no_secret_is_in_their_repr(self):
        settings = self.load("api_key: sk-a\naccess_token: sk-b\nkimi.api_key: sk-c\nkimi.extra_headers: A=sk-d")
        self.assertNotIn("sk-", repr((settings, settings.main, settings.added)))

    def test_each_value_knows_its_source(self):
        (self.home / ".env").write_text("CURSOR_API_KEY=k")
        origins = self.load("cors: true", {"PROXY_VERBOSE": "1"}, backend="cursor").origins
        found = [origins[key].source for key in ("port", "cursor_api_key", "cors", "verbose", "backend")]
        self.assertEqual(found, ["default", "dotenv", "file", "variable", "flag"])


class TypedValues(SettingsTest):
    """One text means the same in the config file, in a variable and in a flag."""

    def loaders(self, name, text):
        yield lambda: self.load(f"{name}: {text}  # A comment.")
        yield lambda: self.load("", {f"PROXY_{name.upper()}": text})
        if DECLARATIONS[name].has_flag:
            yield lambda: self.load(**{name: text})

    def assertRead(self, name, expected, *texts):
        for text in texts:
            for load in self.loaders(name, text):
                self.assertEqual(getattr(load(), name), expected, text)

    def assertRejected(self, name, words, *texts):
        for text in texts:
            for load in self.loaders(name, text):
                with self.assertRaisesRegex(SettingsError, words, msg=text):
                    load()

    def test_a_word_for_nothing_switches_a_setting_off(self):
        for name in ("trace_dir", "prices_path", "api_key", "cursor_api_key", "ngrok_url", "provider"):
            self.assertRead(name, None, "none", "None", "off", "false", "null")
        for name in ("fallback_model", "subagent_model"):
            self.assertRead(name, None, "none")
        self.assertRead("vision_model", "none", "none", "Off", "false")
        self.assertIsNone(self.load("trace_dir: traces", trace_dir="none").trace_dir)

    def test_a_word_for_on_or_off_is_never_a_password_or_a_folder(self):
        self.assertRejected("access_token", "not a word for on or off", "none", "False", "true", "hunter22, none")
        self.assertRejected("api_key", "not a word for on or off", "true")
        self.assertRejected("trace_dir", "must be a path", "true", "on")
        self.assertRejected("reasoning_content_path", "must be a path", "none", ":memory:")
        self.assertEqual(self.load("trace_dir: ./none").trace_dir, self.config.with_name("none"))

    def test_a_variable_is_never_taken_for_the_value(self):
        texts = ("${PROXY_TOKEN}", "$TOKEN", "$token", "'%TOKEN%'", "$env:Token", "$(pass)", "sk-${A:-b}", "<your-key>")
        for name in ("access_token", "api_key", "model"):
            self.assertRejected(name, "must be the value itself", *texts, "{{token}}", "os.environ/TOKEN")
        self.assertRejected("extra_headers", "must be the value itself", "Authorization=Bearer $KEY")
        self.assertRejected("base_url", "must be the value itself", "https://gateway.example/${TEAM}/v1")

    def test_a_password_may_have_the_signs_of_a_variable_in_it(self):
        for text in ("pa$$word", "a$B", "$2b$12$abC", "$ecreT", "50%a%b", "nonesuch"):
            self.assertRead("access_token", (text,), text)
        self.assertRead("extra_headers", {"Config": '{"a":1}'}, 'Config={"a":1}')

    def test_a_variable_never_becomes_the_name_of_a_folder(self):
        texts = ("$HOME/t", "${HOME}/t", "'%USERPROFILE%\\t'", "$env:USERPROFILE/t", "/var/t-$USER")
        self.assertRejected("trace_dir", "without variables, in which ~", *texts)
        self.assertRead("trace_dir", self.home / "50% of c$", "~/50% of c$")
        self.assertRead("trace_dir", self.home / "a\u3000b", "~/a\u3000b")

    def test_a_cloud_host_is_never_called_unencrypted(self):
        addresses = [row.url.replace("https:", "http:") for row in providers.PROVIDERS if row.url]
        self.assertRejected("base_url", "must start with https:// for", *addresses, "HTTP://API.DeepSeek.com:80")
        with self.assertRaisesRegex(SettingsError, "https:// for Kimi"):
            self.load("work.base_url: http://api.moonshot.cn/v1")
        for address in ("http://localhost:11434/v1", "http://deepseek.com.example/v1", "http://10.0.0.7:8000"):
            self.assertRead("base_url", address, address)

    def test_a_whole_number_that_could_be_misread_is_rejected(self):
        self.assertRead("reasoning_cache_max_rows", 100_000, "100000", "100_000", "+100000", "100000.0")
        self.assertRejected("reasoning_cache_max_rows", "whole number", "100.000", "100,000", "100k", "1.5")
        self.assertRejected("reasoning_cache_max_rows", "at least 0", "'-1'")

    def test_a_provider_is_one_word(self):
        self.assertRead("provider", "vllm", "vllm", '"vllm"', "'vllm'")
        self.assertRejected("provider", "`provider` has a space", "open router")

    def test_aliases_are_pairs_or_json(self):
        as_json = '{"fast": "deepseek-flash:nothink", "Deep": "deepseek-v4-pro"}'
        as_pairs = "fast=deepseek-flash:nothink, Deep = deepseek-v4-pro,"
        expected = {"fast": "deepseek-flash:nothink", "deep": "deepseek-v4-pro"}
        self.assertRead("model_aliases", expected, as_pairs, f'"{as_pairs}"', as_json, f"'{as_json}'")

    def test_an_alias_without_a_model_is_rejected(self):
        self.assertRejected("model_aliases", "must be name=value", "fast", "fast=", "fast deepseek-flash", '{"a": 1}')

    def test_a_full_width_comma_is_named_as_the_cause(self):
        self.assertRejected("model_aliases", "non-ASCII character", "a=deepseek-flash\uff0cb=deepseek-v4-pro")

    def test_headers_are_pairs_or_json(self):
        as_json = '{"X-Title": "My proxy", "Referer": "https://a.example/?b=c"}'
        as_pairs = "X-Title=My proxy, Referer: https://a.example/?b=c"
        expected = {"X-Title": "My proxy", "Referer": "https://a.example/?b=c"}
        self.assertRead("extra_headers", expected, as_pairs, f'"{as_pairs}"', as_json, f"'{as_json}'")

    def test_no_error_shows_a_header(self):
        texts = ("hunter22", "A B=hunter22", "A=hunter22\u200bx", '{"A": hunter22}', "Content-Length=hunter22")
        self.assertRejected("extra_headers", "^(?!.*hunter22).*`extra_headers`", *texts)

    def test_headers_are_secrets(self):
        settings = self.load("extra_headers: Authorization=Bearer hunter22")
        self.assertNotIn("hunter22", repr(settings))
        self.assertIn("hunter22", settings.secrets)

    def test_headers_are_refused_in_a_flag_without_being_shown(self):
        status, output = self.run_command("--extra-headers", "A=hunter22")
        self.assertEqual((status, "PROXY_EXTRA_HEADERS" in output, "hunter22" in output), (2, True, False))

    def test_json_is_read_with_and_without_quotes_around_it(self):
        text = '{"provider": {"order": ["a #1", "}"]}, "n": 1.5}'
        expected = {"provider": {"order": ["a #1", "}"]}, "n": 1.5}
        self.assertRead("extra_body", expected, text, f"'{text}'", f'"{text}"')
        self.assertEqual(self.load(f"extra_body: {json.dumps(text)}").extra_body, expected)

    def test_what_is_not_a_json_object_is_rejected(self):
        texts = ("{top_k: 5}", "{'top_k': 5}", '{"top_k": 5,}', "top_k=5", "'[1]'", '{"a": NaN}')
        self.assertRejected("extra_body", "must be a JSON object with double quotes", *texts)

    def test_a_budget_may_have_a_dollar_sign(self):
        self.assertRead("daily_budget_usd", 2.5, "2.5", "2.50", "$2.50", "'$2.5'")
        self.assertRead("daily_budget_usd", 0, "0")

    def test_a_budget_that_could_be_misread_is_rejected(self):
        self.assertRejected("daily_budget_usd", "an amount such as 5", "2,50", "1,000", "-1", "5 EUR", "nan", "inf")

    def test_repairs_are_turned_off_with_any_word_for_no(self):
        self.assertRead("repair_replies", False, "false", "False", "off", "no", "0", '"false"')
        self.assertRejected("repair_replies", "true or false", "never")

    def test_a_session_time_is_a_number_of_minutes(self):
        self.assertRead("session_ttl_minutes", 0.5, "0.5", ".5", '"0.5"')
        self.assertRejected("session_ttl_minutes", "minutes above 0", "0", "-5", "30m", "1h")


class Precedence(SettingsTest):
    def test_flag_over_variable_over_file(self):
        self.assertEqual(self.load("port: 1", {"PROXY_PORT": "2"}, port="3").port, 3)
        self.assertEqual(self.load("port: 1", {"PROXY_PORT": "2"}).port, 2)
        self.assertEqual(self.load("port: 1", {"PROXY_PORT": "", "CURSORPIPE_PORT": "4"}).port, 1)

    def test_the_original_proxys_variables_are_read(self):
        variables = {"DEEPSEEK_MODEL": "m", "CURSOR_DISPLAY_REASONING": "0", "REASONING_CACHE_MAX_ROWS": "5"}
        settings = self.load("", {**variables, "DEEPSEEK_API_KEY": "sk-not-held"})
        self.assertSettings(settings, model="m", display_reasoning=False, reasoning_cache_max_rows=5, api_key=None)

    def test_of_ngrok_and_tunnel_the_higher_source_wins(self):
        self.assertEqual(self.load("ngrok: false", tunnel="cloudflared").tunnel, "cloudflared")
        self.assertEqual(self.load("tunnel: cloudflared", {"PROXY_NGROK": "false"}).tunnel, "none")
        self.assertEqual(self.load("ngrok: true\ntunnel: cloudflared").tunnel, "cloudflared")

    def test_ngrok_switched_off_and_chosen_in_one_source_is_refused(self):
        with self.assertRaisesRegex(SettingsError, "line 1 turns ngrok off.*line 2.* disagree.*config set tunnel"):
            self.load("ngrok: false\ntunnel: ngrok")
        with self.assertRaisesRegex(SettingsError, "disagree, so choose one of them"):
            self.load(ngrok="false", tunnel="ngrok")
        self.assertEqual(self.load("ngrok: false\ntunnel: tailscale").tunnel, "tailscale")
        self.assertEqual(self.load("ngrok: true\ntunnel: none").tunnel, "none")

    def test_a_misspelt_variable_for_a_missing_guard_ends_the_start(self):
        for meant, names in {
            "ACCESS_TOKEN": ("PROXY_ACCESS_TOKENS", "PROXY_ACESS_TOKN", "proxy_access_token", "CURSORPIPE_TOKEN"),
            "API_KEY": ("PROXY_APIKEY", "PROXY_KIMMI_API_KEY"),
            "BASE_URL": ("PROXY_API_BASE", "PROXY_BASEURL", "PROXY_ENDPOINT"),
            "TUNNEL": ("PROXY_TUNEL", "PROXY_NO_NGROK", "PROXY_NGROK_ENABLED"),
            "DAILY_BUDGET_USD": ("PROXY_BUDGET",),
        }.items():
            for name in names:
                with self.assertRaisesRegex(SettingsError, f"^unknown variable {name}. Did you mean PROXY_{meant}"):
                    self.load("", {name: "hunter22"})

    def test_other_programs_variables_are_left_alone(self):
        names = (
            "PROXY_URL",
            "PROXY_USER",
            "PROXY_PASSWORD",
            "PROXY_PORTS",
            "PROXY_TUNNEL_URL",
            "PROXY_MAX_TOKENS",
            "GITHUB_TOKEN",
        )
        others = {**dict.fromkeys(names, "x"), "PROXY_TOKEN": "dcp-abc", "PROXY_BUDGET": "", "CURSORPIPE_API_KEY": "k"}
        self.assertEqual(self.load("", others), self.load())
        self.assertEqual(self.load("access_token: mine", {"PROXY_TOKEN": "x"}).access_token, ("mine",))

    def test_a_provider_that_the_file_names_has_variables_too(self):
        settings = self.load("my-box.base_url: http://box/v1", {"PROXY_MY_BOX_API_KEY": "sk-box"})
        self.assertEqual(settings.added["my-box"].api_key, "sk-box")

    def test_a_level_stands_for_thinking_and_effort(self):
        settings = self.load("thinking: disabled", {"CURSORPIPE_THINKING_LEVEL": "low"})
        self.assertSettings(settings, thinking="enabled", reasoning_effort="low")
        self.assertEqual(self.load("thinking: enabled\nthinking_level: off").thinking, "disabled")

    def test_exposing_thinking_means_high_unless_a_level_is_set(self):
        self.assertEqual(self.load("", {"CURSORPIPE_EXPOSE_THINKING": "true"}).thinking_level, "high")
        self.assertEqual(self.load("thinking_level: low", {"CURSORPIPE_EXPOSE_THINKING": "1"}).thinking_level, "low")
        flagged = self.load("", {"CURSORPIPE_EXPOSE_THINKING": "1"}, reasoning_effort="max")
        self.assertSettings(flagged, thinking_level="high", reasoning_effort="max")
        (self.home / ".env").write_text("CURSORPIPE_EXPOSE_THINKING=true")
        self.assertEqual(self.load(backend="cursor").thinking_level, "high")
        self.assertIsNone(self.load("", {"CURSORPIPE_EXPOSE_THINKING": "false"}, backend="cursor").thinking_level)


class CursorBackend(SettingsTest):
    def test_a_file_written_for_deepseek_does_not_defeat_its_defaults(self):
        sample = (SAMPLES / "config-2026-05.yaml").read_text()
        defaults = {"port": 8080, "model": "composer-2.5", "display_reasoning": False, "tunnel": "none"}
        self.assertSettings(self.load(sample.replace("9000", "9001"), backend="cursor"), **defaults)
        converted = self.load(sample + "backend: cursor", {"DEEPSEEK_MODEL": "x"})
        self.assertSettings(converted, port=8080, model="composer-2.5", tunnel="none")

    def test_a_file_that_names_this_backend_is_obeyed(self):
        settings = self.load("backend: cursor\nport: 8081\ndisplay_reasoning: true")
        self.assertSettings(settings, port=8081, display_reasoning=True)

    def test_a_flag_opens_a_tunnel_and_a_file_does_not(self):
        self.assertEqual(self.load("backend: cursor\nngrok: true").tunnel, "none")
        self.assertEqual(self.load("backend: cursor", ngrok="true").tunnel, "ngrok")

    def test_cursorpipes_session_time_is_read_from_dotenv_and_the_environment(self):
        (self.home / ".env").write_text("CURSORPIPE_SESSION_TTL_MINUTES=45  # minutes")
        self.assertEqual(self.load(backend="cursor").session_ttl_minutes, 45)
        self.assertEqual(
            self.load("", {"CURSORPIPE_SESSION_TTL_MINUTES": "5"}, backend="cursor").session_ttl_minutes, 5
        )

    def test_the_config_file_wins_over_a_projects_dotenv(self):
        (self.home / ".env").write_text(
            "CURSOR_API_KEY=theirs\nCURSORPIPE_BEARER_TOKEN=changeme\nCURSORPIPE_MODEL=dear\nCURSORPIPE_EXPOSE_THINKING=1"
        )
        settings = self.load("backend: cursor\ncursor_api_key: mine\naccess_token: t\nmodel: cheap\nthinking: off")
        self.assertSettings(settings, cursor_api_key="mine", access_token=("t",), model="cheap", thinking="disabled")

    def test_the_defaults_that_the_original_spelled_out_do_not_win_over_dotenv(self):
        (self.home / ".env").write_text("CURSORPIPE_THINKING_LEVEL=off\nCURSORPIPE_PORT=1")
        settings = self.load((SAMPLES / "config-2026-05.yaml").read_text() + "backend: cursor")
        self.assertSettings(settings, thinking="disabled", port=1)

    def test_a_bearer_token_in_a_form_that_is_not_read_ends_the_start(self):
        name = "CURSORPIPE_BEARER_TOKEN"
        forms = ("set {}=s3", 'set "{}=s3"', '"{}=s3"', "{}: s3", '$env:{}="s3"', "setx {} s3", "- {}=s3", "{}=#s3")
        for form in (*forms, "{}S=s3", "{}=${{s3}}", "{}=none"):
            (self.home / ".env").write_text("A=1\n" + form.format(name))
            with self.assertRaisesRegex(SettingsError, r"^\.env, line 2: (?!.*s3)", msg=form):
                self.load(backend="cursor")
        (self.home / ".env").write_bytes(b"A=1\r\n" + f"{name}=s3\r\n".encode("utf-16-le"))
        self.assertRaisesRegex(SettingsError, "PowerShell", self.load, backend="cursor")

    def test_a_name_in_a_comment_or_in_another_value_is_no_setting(self):
        (self.home / ".env").write_text(
            "  # set CURSORPIPE_BEARER_TOKEN=a\nA=${CURSOR_API_KEY}\nset MY_CURSOR_API_KEY=b\nCURSORPIPE_LOG_LEVEL=info"
        )
        self.assertSettings(self.load(backend="cursor"), access_token=(), cursor_api_key=None)

    def test_dotenv_is_read_in_the_folder_where_the_proxy_began(self):
        self.config.with_name(".env").write_bytes(b"A=1\rcursorpipe_port=1\r")
        for folder, port in ((self.config.parent, 1), (self.home, 8080), (None, 8080)):
            self.assertEqual(sources.load({"backend": "cursor"}, {}, folder=folder).port, port)

    def test_dotenv_gives_only_its_own_settings(self):
        (self.home / ".env").write_bytes(
            b'\xef\xbb\xbfexport CURSOR_API_KEY="key#1" # mine\r\nCURSORPIPE_THINKING_LEVEL = low  # off | low\n'
            b"CURSORPIPE_PORT='1'\nPEM=\"a\nCURSORPIPE_MODEL=inside\n\"\nnot a setting\nOTHER='unclosed\n"
            b"CURSORPIPE_HOST=0.0.0.0\nPROXY_TUNNEL=ngrok\nPROXY_CORS=true\nCURSORPIPE_BEARER_TOKEN=t\n"
        )
        settings = self.load("", {"CURSORPIPE_PORT": "2"}, backend="cursor")
        self.assertSettings(settings, cursor_api_key="key#1", thinking_level="low", port=2, access_token=("t",))
        self.assertSettings(settings, model="composer-2.5", host="127.0.0.1", tunnel="none", cors=False)
        self.assertLogged(r"\.env, line 9: CURSORPIPE_HOST is ignored")
        self.assertSettings(self.load(), thinking_level=None, port=9000)
