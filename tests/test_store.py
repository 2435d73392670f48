"""The store: its bounds, its faults, and what the original left in it."""

import json
import sqlite3
import time
import unittest
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from deepseek_cursor_proxy import store as database
from deepseek_cursor_proxy.cli import control
from deepseek_cursor_proxy.errors import SetupError
from deepseek_cursor_proxy.reasoning.stored import ReplyStore
from deepseek_cursor_proxy.settings.schema import ProviderSettings, Settings
from deepseek_cursor_proxy.store import MIGRATIONS, Database, StoreUnavailable
from deepseek_cursor_proxy.usage.ledger import Ledger

from .support import makers
from .support.client import KEY, assistant, result, system, user
from .support.deepseek import Say, call
from .support.harness import SAMPLES, ProxyTest, posix_only
from .support.loopback import eventually

DAY = 24 * 3600
LONG = " ".join(map(str, range(10_000)))  # It needs new pages in the file, and does not repeat itself.


class StoreTest(ProxyTest):
    def one_step(self, reasoning):
        item = call(arguments=json.dumps({"path": reasoning}))
        return (user(), self.say(Say(reasoning, calls=[item], piece=1000), user()).turn, result(item))

    def load(self, sample):
        self.store.parent.mkdir()
        with closing(sqlite3.connect(self.store)) as connection:
            connection.executescript((SAMPLES / sample).read_text(encoding="utf-8"))


class Contents(StoreTest):
    def test_it_holds_no_api_key_and_nothing_that_a_user_or_tool_wrote(self):
        self.start(provider="deepseek")
        item = call()
        history = (system("SYSTEM-SECRET"), user("USER-SECRET"))
        turn = self.say(Say("Thought.", calls=[item]), *history).turn
        self.sent(*history, turn, result(item, "TOOL-SECRET"), headers={"X-Forwarded-For": "x"})
        self.assertEqual(
            [self.sql(f"PRAGMA {name}")[0][0] for name in ("journal_mode", "user_version")], ["wal", len(MIGRATIONS)]
        )
        self.stop()
        stored = b"".join(path.read_bytes() for path in self.store.parent.iterdir())
        self.assertEqual([stored.count(text) for text in (b"SECRET", KEY.encode())], [0, 0])
        self.assertIn(b"Thought.", stored)

    def test_rows_are_bounded(self):
        self.start(reasoning_cache_max_rows=2)
        for number in range(5):
            self.one_step(f"R{number}")
        eventually(lambda: self.sql("SELECT id FROM replies") == [(4,), (5,)])
        self.assertEqual(self.sql("SELECT DISTINCT reply FROM reply_keys ORDER BY 1"), [(4,), (5,)])

    def test_the_row_cap_prunes_the_least_recently_used(self):
        oldest, unused = self.one_step("Oldest"), self.one_step("Unused")
        self.sql("UPDATE replies SET used_at = used_at - ?", 2 * DAY)
        self.say(Say("Newest", "Done."), *oldest)
        self.start(reasoning_cache_max_rows=2)
        eventually(lambda: self.sql("SELECT count(*) FROM replies") == [(2,)])
        self.assertMiss(*unused)
        self.assertEqual(self.restored(*oldest), ["Oldest"])

    def test_a_fingerprint_with_very_many_replies_finds_none_of_them(self):
        self.say(Say("Rare.", "A rare answer."), user())
        chat = (system(), user(), assistant("A rare answer."), user())
        self.assertEqual(self.restored(*chat), ["Rare."])
        with patch("deepseek_cursor_proxy.reasoning.stored.MAX_CANDIDATES", 2):
            for text in ("One.", "Two."):
                self.say(Say("Other.", text), user())
            self.assertEqual(self.restored(*chat), [""])

    def test_by_default_a_chat_goes_on_after_any_rest(self):
        chat = self.one_step("R1")
        self.sql("UPDATE replies SET used_at = used_at - ?", 400 * DAY)
        self.stop()
        self.assertEqual(self.restored(*chat), ["R1"])

    def lower_a_limit(self, **lower):
        """A chat of a minute ago and a newer one, and then the lower limit. It returns the clock's time, in a list."""
        now = [time.time()]
        self.start({"clock": lambda: now[0]}, reasoning_cache_max_age_seconds=DAY)
        self.one_step("Older")
        self.sql("UPDATE replies SET used_at = used_at - 600")
        self.one_step("Newer")
        self.change(**lower)
        return now

    def change(self, **changes):
        self.proxy.apply(self.proxy.service.settings._replace(**changes))

    def test_a_limit_lowered_in_a_running_proxy_erases_nothing_at_once(self):
        for lower in ({"reasoning_cache_max_age_seconds": 7}, {"reasoning_cache_max_rows": 1}):
            self.lower_a_limit(**lower)
            self.change(verbose=True)
            before = self.sql("SELECT id FROM replies")
            self.stop()  # It tidies once more.
            self.assertEqual(self.sql("SELECT id FROM replies"), before)
        self.assertEqual((len(before), self.log.count("erases nothing for 60 minutes")), (4, 2))

    def test_a_lowered_limit_applies_once_it_has_stood_for_an_hour(self):
        now = self.lower_a_limit(reasoning_cache_max_age_seconds=300)
        now[0] += 3601
        eventually(lambda: self.sql("SELECT id FROM replies") == [(2,)])

    def test_a_limit_that_was_lower_only_for_a_moment_never_applies(self):
        now = self.lower_a_limit(reasoning_cache_max_age_seconds=7)
        self.change(reasoning_cache_max_age_seconds=7 * DAY)
        now[0] += 3601
        self.stop()
        self.assertEqual(self.sql("SELECT count(*) FROM replies"), [(2,)])

    def test_age_counts_from_last_use(self):
        self.start(reasoning_cache_max_age_seconds=30 * DAY)
        live, dead = self.one_step("Live"), self.one_step("Dead")
        self.sql("UPDATE replies SET used_at = ?", int(time.time()) - 29 * DAY)
        self.sent(*live)
        self.sql("UPDATE replies SET used_at = used_at - ?", 2 * DAY)
        eventually(lambda: not self.sql("SELECT 1 FROM replies WHERE id = 2"))
        self.assertEqual(self.restored(*live), ["Live"])
        self.assertMiss(*dead)

    def test_use_renews_a_reply_under_an_age_limit_of_less_than_a_day(self):
        self.start(reasoning_cache_max_age_seconds=3600)
        live, _ = self.one_step("Live"), self.one_step("Dead")
        self.sql("UPDATE replies SET used_at = used_at - 2000")
        self.sent(*live)
        self.sql("UPDATE replies SET used_at = used_at - 2000")
        eventually(lambda: not self.sql("SELECT 1 FROM replies WHERE id = 2"))
        self.assertEqual(self.restored(*live), ["Live"])

    def test_a_recovered_turn_stays_recovered_while_its_chat_is_in_use(self):
        self.start(reasoning_cache_max_age_seconds=30 * DAY)
        item = call()
        chat = (user(), assistant("", item), result(item))
        self.sent(*chat, user("[recover]"))
        self.sql("UPDATE replies SET used_at = used_at - ?", 29 * DAY)
        self.sent(*chat)
        self.sql("UPDATE replies SET used_at = used_at - ?", 2 * DAY)
        eventually(lambda: not self.sql("SELECT 1 FROM replies WHERE id = 2"))  # The answer to the command is unused.
        self.assertEqual(self.restored(*chat), [""])

    def test_a_chat_with_more_turns_than_one_query_takes_is_restored(self):
        self.start(missing_reasoning_strategy="recover")
        old = [message for item in (call() for _ in range(1100)) for message in (assistant("", item), result(item))]
        self.assertEqual(self.restored(user(), *old, *self.one_step("Last")[1:])[-2:], ["", "Last"])


class Format1(StoreTest):
    """The sample was written by release 1.0.0."""

    def setUp(self):
        super().setUp()
        self.load("store-format-1.sql")
        self.start(reasoning_cache_max_age_seconds=0)
        self.cases = json.loads((SAMPLES / "store-format-1.json").read_text(encoding="utf-8"))

    def test_its_replies_match_on_every_rung_that_they_had(self):
        for case in self.cases:
            self.assertEqual(self.restored(*case["messages"]), case["reasoning"], case["rung"])

    def test_another_api_key_finds_none_of_them(self):
        self.assertMiss(*self.cases[1]["messages"], key="sk-someone-else")

    def test_a_reply_that_was_found_once_survives_edited_arguments(self):
        asked, turn, answered, *_ = self.cases[1]["messages"]
        self.sent(asked, turn, answered)
        turn["tool_calls"][0]["function"]["arguments"] = "{}"
        self.assertEqual(self.restored(user("Summary"), turn, answered), ["R1 思考\n"])

    def test_a_newer_look_alike_does_not_replace_an_exact_match(self):
        self.say(Say("Newer.", "Same."), system(), user("Twice"))
        self.assertEqual(self.restored(*self.cases[0]["messages"]), ["R4b"])

    def after_a_summary(self):
        self.sql("DELETE FROM reply_keys WHERE reply = 4")  # That discarded twin would dispute R4b by itself.
        return self.restored(system("A summary."), *self.cases[0]["messages"])

    def test_an_old_answer_is_found_after_a_summary(self):
        self.assertEqual(self.after_a_summary(), ["R4b"])

    def test_an_old_look_alike_never_takes_the_place_of_a_newer_reply(self):
        self.say(Say("Newer.", "Same."), system(), user("Earlier."), assistant("So."), user("Twice"))
        self.assertEqual(self.after_a_summary(), [""])

    def test_once_its_rows_are_gone_its_fingerprints_are_not_computed(self):
        self.sql("DELETE FROM replies")
        step = self.one_step("R1")
        with patch("deepseek_cursor_proxy.reasoning.format_1.all_rungs", side_effect=AssertionError):
            self.assertEqual(self.restored(system(), *step), ["R1"])


class Format1WithABrokenCall(StoreTest):
    def test_the_call_and_the_answer_after_it_survive_a_summary(self):
        self.load("store-format-1-broken-call.sql")
        self.start(reasoning_cache_max_age_seconds=0)
        item = call("read", '{"path": a.py', "call_00_0UAqFzWsDK4FrUMp48Y3tT3Q")
        chat = (user("Summary"), assistant("", item), result(item), assistant("Done."), user())
        self.assertEqual(self.restored(*chat), ["R1", "R2"])


class Format2(StoreTest):
    def test_its_replies_match_on_every_rung(self):
        """This fails after any change to the fingerprints or the rows, which would need a new format."""
        self.load("replies-format-2.sql")
        self.start(reasoning_cache_max_age_seconds=0)
        for case in json.loads((SAMPLES / "replies-format-2.json").read_text(encoding="utf-8")):
            self.assertEqual(self.restored(*case["messages"]), case["reasoning"], case["rung"])


class Format3(StoreTest):
    def test_its_memos_and_replies_are_found_under_a_later_held_key(self):
        self.load("store-format-3.sql")
        self.sql("UPDATE replies SET memo = CAST(replace(memo, 'http://sample', ?) AS BLOB)", self.deepseek.url)
        self.deepseek.rules = makers.rules
        added = {"openrouter": ProviderSettings(self.deepseek.url, None, "sk-or")}
        self.start(reasoning_cache_max_age_seconds=0, api_key="sk-later-key", provider="deepseek", added=added)
        cases = json.loads((SAMPLES / "store-format-3.json").read_text(encoding="utf-8"))
        for case in cases:
            self.assertEqual(self.sent(*case["messages"], model=case["model"])["messages"], case["sent"], case["what"])
        self.assertEqual(len(self.deepseek.requests), len(cases))


class Format4(StoreTest):
    def rows(self, columns):
        return {table: self.sql(f"SELECT {', '.join(names)} FROM {table}") for table, names in columns.items()}

    def migrate(self):
        Database(self.store, 1).close()

    def test_its_replies_and_its_totals_are_read(self):
        """This fails after any change to the fingerprints, the memos or the tables, which would need a new format."""
        self.load("store-format-4.sql")
        with closing(Database(self.store, 1, read_only=True)) as opened:
            ledger = Ledger(opened, lambda: time.mktime((2026, 12, 15, 12, 0, 0, 0, 0, -1)))
            chats = [(chat["kind"], chat["title"], chat["providers"]) for chat in ledger.by_chat()]
            self.assertEqual(ledger.traffic("ngrok")["requests"], 3)
        self.assertEqual(
            chats, [("chat", "Fix the cart.", ["DeepSeek", "Kimi"]), ("subagent", "Find its tests.", ["DeepSeek"])]
        )
        self.start(api_key="sk-later-key", provider="deepseek")
        for case in json.loads((SAMPLES / "store-format-4.json").read_text(encoding="utf-8")):
            self.assertEqual(self.restored(*case["messages"]), case["reasoning"], case["what"])

    def test_the_migration_keeps_every_row_of_each_earlier_format(self):
        for sample in ("store-format-1.sql", "store-format-2.sql", "store-format-3.sql"):
            self.store = self.home / sample / "store"
            self.load(sample)
            tables = [name for (name,) in self.sql("SELECT name FROM sqlite_master WHERE type = 'table'")]
            columns = {table: [column[1] for column in self.sql(f"PRAGMA table_info({table})")] for table in tables}
            before = self.rows(columns)
            self.migrate()
            self.assertEqual((self.rows(columns), self.sql("PRAGMA user_version")), (before, [(4,)]), sample)

    def test_a_day_gets_the_provider_that_its_chats_name_unless_they_disagree(self):
        self.load("store-format-3.sql")
        self.sql("UPDATE chats SET provider = chat WHERE model = 'deepseek-v4-pro'")
        self.migrate()
        providers = dict(self.sql("SELECT model, provider FROM usage"))
        self.assertEqual([providers["deepseek-v4-pro"], providers["deepseek-flash"]], ["", "DeepSeek"])

    def test_a_title_that_is_cursors_summary_goes(self):
        self.load("store-format-3.sql")
        self.sql("DELETE FROM titles")
        self.sql(
            "INSERT INTO titles VALUES ('a', 0, '[Previous conversation summary]: …', 'shop'), ('b', 0, 'Fix', '')"
        )
        self.migrate()
        self.assertEqual(self.sql("SELECT title, folder FROM titles"), [("", "shop"), ("Fix", "")])

    def test_a_proxy_of_the_earlier_release_that_still_runs_can_go_on_writing(self):
        self.load("store-format-3.sql")
        columns = {table: [one[1] for one in self.sql(f"PRAGMA table_info({table})")] for table in ("usage", "chats")}
        self.migrate()
        for table, key in (("usage", "day, model"), ("chats", "day, chat, model")):
            names = ", ".join(columns[table])
            again = f"INSERT INTO {table} ({names}) SELECT {names} FROM {table} WHERE 1"
            self.sql(f"{again} ON CONFLICT ({key}) DO UPDATE SET cost_usd = 7")
            self.assertEqual(self.sql(f"SELECT DISTINCT cost_usd FROM {table}"), [(7,)])


class Faults(StoreTest):
    def set_aside(self):
        return [path for path in self.store.parent.glob("*.damaged-*") if path.name[-1].isdigit()]

    def test_a_damaged_file_is_set_aside(self):
        self.store.parent.mkdir()
        self.store.write_bytes(b"not a database " * 100)
        self.assertEqual(self.restored(*self.one_step("R1")), ["R1"])
        self.assertEqual([path.read_bytes() for path in self.set_aside()], [b"not a database " * 100])
        self.assertLogged("damaged")

    def test_a_file_with_damage_deep_inside_is_set_aside(self):
        self.one_step("R0")
        self.stop()
        whole = self.store.read_bytes()
        self.store.write_bytes(whole[:8192] + b"\xff" * (len(whole) - 8192))
        self.assertEqual(self.restored(*self.one_step("R1")), ["R1"])
        self.assertEqual(len(self.set_aside()), 1)

    def test_a_damaged_file_that_cannot_be_moved_stays_and_is_named(self):
        self.store.parent.mkdir()
        self.store.write_bytes(b"not a database " * 100)
        refusal = PermissionError(13, "Permission denied")
        with patch.object(Path, "rename", side_effect=refusal), self.assertRaisesRegex(SetupError, "be moved aside"):
            self.start()

    def test_a_newer_store_is_refused_and_untouched(self):
        self.store.parent.mkdir()
        self.sql("PRAGMA user_version = 99")
        before = self.store.read_bytes()
        with self.assertRaisesRegex(SetupError, "newer release"):
            self.start()
        self.assertEqual(self.store.read_bytes(), before)

    def test_another_programs_database_is_refused_and_untouched(self):
        self.store.parent.mkdir()
        self.sql("CREATE TABLE bookmarks (url)")
        for version in (0, 2, 99):
            self.sql(f"PRAGMA user_version = {version}")
            before = self.store.read_bytes()
            with self.assertRaisesRegex(SetupError, "another program. Choose another file"):
                self.start()
            self.assertEqual((self.store.read_bytes(), list(self.store.parent.iterdir())), (before, [self.store]))

    def test_a_lock_costs_a_warning_and_the_reply_is_written_later(self):
        before = self.one_step("R0")
        with closing(sqlite3.connect(self.store, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            self.start()
            during = self.one_step("R1")
            self.assertEqual([self.restored(*before), self.restored(*during)], [["R0"], ["R1"]])
            self.assertLogged("Cannot write to the store: database is locked")
        self.start()
        self.assertEqual(self.restored(*during), ["R1"])

    def test_a_regenerated_reply_wins_while_it_still_waits_to_be_written(self):
        self.say(Say("Discarded.", "Done."), user())
        with closing(sqlite3.connect(self.store, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            self.say(Say("Regenerated.", "Done."), user())
            self.assertEqual(self.restored(user(), assistant("Done."), user()), ["Regenerated."])

    def test_on_a_full_disk_the_reply_is_kept_in_memory(self):
        self.start()
        self.proxy.database.run(lambda connection: connection.execute("PRAGMA max_page_count = 1").fetchall())
        self.deepseek.will(Say(LONG, "Done.", piece=len(LONG)))
        turn = self.chat(user()).turn
        self.assertEqual(self.restored(user(), turn, user()), [LONG])
        self.assertLogged("disk is full")
        self.assertEqual(self.set_aside(), [])

    def test_on_a_full_disk_expired_replies_make_room_for_waiting_ones(self):
        self.start(limits={"tidy_interval": 60}, reasoning_cache_max_age_seconds=DAY)
        self.say(Say(LONG, "Old.", piece=len(LONG)), user("Old"))
        self.proxy.database.run(lambda connection: connection.execute("PRAGMA max_page_count = 1").fetchall())
        self.say(Say(LONG, "Done.", piece=len(LONG)), user())
        self.assertLogged("disk is full")
        self.sql("UPDATE replies SET used_at = 0")
        self.stop()
        self.assertEqual(self.sql("SELECT id, reasoning_chars FROM replies"), [(2, len(LONG))])

    def test_a_failed_read_is_a_503_and_overwrites_nothing(self):
        chat = (system(), *self.one_step("R1"), user("[recover]"))
        self.sql("ALTER TABLE reply_keys RENAME TO hidden")
        self.assertRefused(self.chat(*chat), 503, "cannot read its store")
        self.sql("ALTER TABLE hidden RENAME TO reply_keys")
        self.assertEqual(len(self.deepseek.requests), 1)
        self.assertEqual(self.restored(*chat), ["R1"])

    def test_a_damaged_reply_is_a_miss_and_the_chat_can_be_recovered(self):
        damaged, whole = self.one_step(LONG[:600]), self.one_step("Whole")
        self.stop()
        self.store.write_bytes(self.store.read_bytes().replace(LONG[:512].encode(), bytes(512), 1))
        for opening in ((), (system("Plan."),)):
            self.assertMiss(*opening, *damaged)
        self.assertEqual(self.restored(*damaged, *whole[1:], user("[recover]")), ["", "Whole"])
        self.assertEqual(self.log.count("Reply 1 in the store is damaged"), 1)

    @posix_only
    def test_after_the_file_is_deleted_a_new_one_at_its_path_is_used(self):
        self.one_step("R0")
        self.store.unlink()
        step = self.one_step("R1")
        self.assertLogged("was deleted or replaced")
        self.start()
        self.assertEqual(self.restored(*step), ["R1"])

    @posix_only
    def test_after_another_proxy_has_set_the_file_aside_its_new_one_is_used(self):
        self.start(limits={"tidy_interval": 60})
        self.one_step("R0")
        for path in list(self.store.parent.glob(self.store.name + "*")):
            path.rename(path.with_name("aside" + path.suffix))
        with closing(Database(self.store, 1)):
            step = self.one_step("R1")
        self.assertLogged("was deleted or replaced")
        self.start()
        self.assertEqual(self.restored(*step), ["R1"])


class Locked(StoreTest):
    """Another process holds the write lock."""

    def setUp(self):
        super().setUp()
        self.database = Database(self.store, lock_wait=0.01)
        self.addCleanup(self.database.close)
        self.other = sqlite3.connect(self.store, isolation_level=None)
        self.addCleanup(self.other.close)
        self.other.execute("BEGIN IMMEDIATE")

    def add(self, source):
        self.database.write_or_keep(
            lambda connection: connection.execute("INSERT INTO imports (source) VALUES (?)", (source,))
        )

    def written(self):
        self.other.execute("ROLLBACK")
        self.database.write_kept()
        return [source for (source,) in self.sql("SELECT source FROM imports")]

    def test_only_the_first_write_waits_and_all_are_made_later(self):
        self.add("a")
        with patch.object(database.time, "sleep", side_effect=AssertionError("it waited")):
            self.add("b")
        self.assertEqual(self.written(), ["a", "b"])
        self.assertEqual(self.log.count("Cannot write to the store"), 1)
        self.assertLogged("can be written again")

    def test_a_write_that_can_never_succeed_does_not_block_the_others(self):
        for source in "aab":
            self.add(source)
        self.assertEqual(self.written(), ["a", "b"])
        self.assertLogged("refused a record")

    def test_beyond_the_bound_the_oldest_write_is_lost_with_a_warning(self):
        for number in range(database.MAX_KEPT_WRITES + 1):
            self.database.write_or_keep(lambda connection, number=number: number)
        self.assertEqual(self.database.kept()[0](None), 1)
        self.assertLogged("oldest waiting reply or usage record is lost")

    def test_stopping_says_how_much_could_not_be_written(self):
        self.add("a")
        self.add("b")
        self.database.close()
        self.assertLogged(r"Replies and usage records \(2\) could not be written")
        with self.assertRaisesRegex(StoreUnavailable, "closed"):
            self.database.run(lambda connection: None)

    def test_clearing_says_to_stop_the_proxy(self):
        with patch.object(control, "LOCK_WAIT", 0), self.assertRaisesRegex(SetupError, "locked. Run .* stop`"):
            control.clear_reasoning(Settings(reasoning_content_path=self.store))


class ReadOnly(StoreTest):
    def files(self):
        return {path: path.read_bytes() for path in self.home.rglob("*") if path.is_file()}

    def replies(self):
        """The count of replies and the format, read without any change to the user's files."""
        before = self.files()
        try:
            with closing(Database(self.store, 1, read_only=True)) as opened:
                with self.assertRaisesRegex(StoreUnavailable, "readonly"):
                    opened.write(lambda connection: connection.execute("DELETE FROM replies"))
                query = "SELECT count(*), (SELECT user_version FROM pragma_user_version) FROM replies"
                return opened.run(lambda connection: connection.execute(query).fetchone())
        finally:
            self.assertEqual(self.files(), before)

    def test_a_store_that_does_not_exist_is_empty_and_is_not_created(self):
        self.assertEqual(self.replies(), (0, len(MIGRATIONS)))

    def test_an_older_format_is_migrated_in_a_copy(self):
        self.load("store-format-1.sql")
        self.assertEqual(self.replies(), (5, len(MIGRATIONS)))

    def test_the_present_format_is_read_in_place(self):
        self.one_step("R1")
        self.stop()
        self.assertEqual(self.replies(), (1, len(MIGRATIONS)))

    def test_the_originals_cache_is_not_imported(self):
        self.load("reasoning_content.sql")
        self.assertEqual(self.replies(), (0, len(MIGRATIONS)))

    def test_a_text_file_is_refused_and_not_renamed(self):
        self.store.parent.mkdir()
        self.store.write_text("My notes. " * 100)
        with self.assertRaisesRegex(SetupError, "not a database. Choose another file"):
            self.replies()

    def test_another_programs_database_is_refused(self):
        self.store.parent.mkdir()
        self.sql("CREATE TABLE bookmarks (url)")
        with self.assertRaisesRegex(SetupError, "another program"):
            self.replies()


class OldSQLite(unittest.TestCase):
    def test_it_gets_one_clear_message(self):
        with patch.object(sqlite3, "sqlite_version_info", (3, 22, 0)), self.assertRaisesRegex(SetupError, "3.24 or"):
            Database(SAMPLES / "never-opened", 1)


class FromTheOriginal(StoreTest):
    def setUp(self):
        super().setUp()
        self.load("reasoning_content.sql")
        self.request = json.loads((SAMPLES / "next-request.json").read_text(encoding="utf-8"))

    def test_its_chat_goes_on_and_its_table_is_untouched(self):
        self.sql("INSERT INTO reasoning_cache VALUES ('junk', 'x', '{', 0)")
        before = self.sql("SELECT * FROM reasoning_cache")
        self.start()
        self.start()
        self.assertEqual(self.sql("SELECT count(*) FROM replies"), [(2,)])
        self.assertIsNone(self.client.post(self.request).error)
        expected = ["I should read the file before changing it.\n", "The sign is wrong; 改成加号。"]
        self.assertEqual(self.deepseek.reasonings, expected)
        self.assertEqual(self.sql("SELECT * FROM reasoning_cache"), before)

    def test_a_row_with_malformed_calls_is_skipped(self):
        self.sql("INSERT INTO reasoning_cache VALUES ('k', 'x', ?, 0)", '{"tool_calls": 7}')
        self.start()
        self.assertLogged("Imported 2 tool-call turns")

    def test_partial_copies_and_short_ids_do_not_match(self):
        short, partial = call(id="call_0"), call("read_file", "", "call_00_Qm7vK2xT9pLd4Rw8Zs1N5310")
        self.sql("INSERT INTO reasoning_cache VALUES ('k', 'x', ?, 0)", json.dumps(assistant("", short)))
        for item in (short, partial):
            self.assertMiss(user(), assistant("", item), result(item))

    def test_clearing_empties_both_tables_under_a_running_proxy(self):
        step = self.one_step("FORGET-ME")
        status, output = self.run_command("--clear-reasoning-cache")
        self.assertEqual(status, 0)
        self.assertIn("3 turns", output)
        self.assertMiss(*step)
        self.assertEqual(self.client.post(self.request).status, 409)
        self.assertEqual(self.sql("SELECT * FROM reasoning_cache"), [])
        self.stop()
        self.assertNotIn(b"FORGET-ME", self.store.read_bytes())


class Imported(StoreTest):
    """The old fingerprints are computed only while an imported reply is left."""

    def has_old_rows(self):
        return ReplyStore(self.proxy.database, 0, 0).has_format_1_rows()

    def test_they_stop_when_the_store_is_cleared(self):
        self.load("reasoning_content.sql")
        self.one_step("Newer")
        self.assertTrue(self.has_old_rows())
        self.assertEqual(self.run_command("--clear-reasoning-cache")[0], 0)
        self.one_step("Newest")
        self.assertFalse(self.has_old_rows())

    def test_an_empty_cache_never_starts_them(self):
        self.load("reasoning_content.sql")
        self.sql("DELETE FROM reasoning_cache")
        self.one_step("Newer")
        self.assertFalse(self.has_old_rows())

    def test_after_an_import_by_an_earlier_release_they_run_unless_that_cache_is_empty(self):
        self.load("replies-format-2.sql")
        self.sql("INSERT INTO imports VALUES ('reasoning_cache')")
        self.start(reasoning_cache_max_age_seconds=0)
        self.assertTrue(self.has_old_rows())
        self.sql("CREATE TABLE reasoning_cache (reasoning, message_json)")
        self.start(reasoning_cache_max_age_seconds=0)
        self.assertFalse(self.has_old_rows())


class FullDisk(StoreTest):
    def test_a_start_that_fails_on_a_full_disk_says_so(self):
        self.store.parent.mkdir()
        for free, words in ((0, "the disk is full .* Free some space"), (10**9, "I/O error. Choose another file")):
            with (
                patch.object(database, "_migrate", side_effect=sqlite3.OperationalError("disk I/O error")),
                patch("shutil.disk_usage", return_value=SimpleNamespace(free=free)),
                self.assertRaisesRegex(SetupError, words),
            ):
                Database(self.store, 1)
