"""The two kinds of settings file, as people type them. No message quotes a value: it may be a key."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import SettingsError

_NULLS = ("", "~", "null")
_QUOTED = r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^']|'')*)')\s*(?:#.*)?"""
# It needs no quotes. People also put it in double quotes without escaping those inside it.
_JSON_OBJECT = r"""("(?=\{\s*"\w))?(\{(?:"(?:[^"\\]|\\.)*"|[^"#])*\})(?(1)")\s*(?:#.*)?"""
_LINE = r"""(\ufeff?[ \t]*)(#[ \t]*)?["']?([\w.-]+)["']?[ \t]*:(.*)"""
_VALUE = r"""^\s*(?:"?\{.*\}"?|"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')"""  # One that may have a # in it.
# In a .env a quoted value may span lines, and its inner lines are not assignments.
_ASSIGNMENT = r"""^[\ufeff \t]*(?:export[ \t]+)?(\w+)[ \t]*=((?:[ \t]*(?:"(?:[^"\\]|\\.)*"|'[^']*')(?=\s|#|\Z))?.*)"""


class Entry(NamedTuple):
    name: str
    text: str  # "" leaves the setting unset.
    where: str  # For messages.
    source: str = "flag"  # Or "variable", "file", "dotenv" or "default".
    value: Any = None  # What the text means, once it is checked.


def read_config(text: str, file_name: str) -> Iterator[Entry]:
    """The flat `key: value` subset of YAML. A value may be a JSON object on one line."""
    empty_key_indent = None  # YAML would take a deeper line after a key without a value for a part of that value.
    for number, line in enumerate(_lines(text.removeprefix("\ufeff")), 1):
        indent, line, where = len(line) - len(line.lstrip()), line.strip(), f"{file_name}, line {number}"
        if not line or re.fullmatch(r"(---|\.\.\.|\{\})?\s*(#.*)?", line):
            continue
        if empty_key_indent is not None and indent > empty_key_indent:
            raise SettingsError(f"{where}: lists and nesting are not read. Write the value on the line of its name.")
        pair = re.fullmatch(r"""(["']?)([\w.-]+)\1\s*:(.*)""", line)
        if not pair:
            raise SettingsError(f"{where}: expected `name: value`. Lists, nesting and `=` are not read.")
        raw = pair[3].strip()
        empty_key_indent = None if raw.partition("#")[0] else indent
        if raw.startswith(tuple("[|>&*!")):
            raise SettingsError(f"{where}: write one plain value after the colon, in quotes if it starts with {raw[0]}")
        value = _value(pair[2], raw, where)
        is_null = value.lower() in _NULLS and not raw.startswith(("'", '"'))
        yield Entry(key_of(pair[2]), "" if is_null else value, where, "file")


def key_of(typed: str) -> str:
    """A provider's name keeps its hyphens, because they are also in its models' names."""
    provider, dot, name = typed.lower().rpartition(".")
    return provider + dot + name.replace("-", "_")


def with_line(text: str, key: str, value: str | None) -> str:
    """A config file with this key set, or unset if the value is None. Other lines, and all comments, stay."""
    lines = _lines(text)
    newline = next((end for end in ("\r\n", "\n", "\r") if end in text), "\n")
    found = {at: pair for at, line in enumerate(lines) if (pair := re.match(_LINE, line)) and key_of(pair[3]) == key}
    active = [at for at, pair in found.items() if not pair[2]]
    unset = f"# {key}:"
    wanted = unset if value is None else f"{key}: {_written(value)}"
    for at in active:
        indent, rest = found[at][1], found[at][4].rstrip()
        comment = re.search(r"\s+#.*", re.sub(_VALUE, "", rest))
        lines[at] = indent + (wanted if at == active[0] else unset) + (comment[0] if comment else "") + newline
    if not active and value is not None:  # It goes below the comment that explains it, if there is one.
        at = min(found, default=len(lines) - 1) + 1
        if at and not lines[at - 1].endswith(("\n", "\r")):
            lines[at - 1] += newline
        lines.insert(at, wanted + newline)
    return "".join(lines)


def _lines(text: str) -> list[str]:
    """Each keeps its end, which is CR, LF or both. `splitlines` would also split at characters within a value."""
    return io.StringIO(text, newline="").readlines()


def _written(value: str) -> str:
    is_plain = re.fullmatch(r"[\w./$][^#]*", value) and value.lower() not in _NULLS
    return value if is_plain else "'" + value.replace("'", "''") + "'"


def read_dotenv(text: str, wanted: Iterable[str]) -> Iterator[Entry]:
    """Only names that begin like a wanted one are read: the rest of the file belongs to other programs."""
    text, ours = io.StringIO(text, newline=None).read(), rf"\b({'|'.join(wanted)})\w*"
    for line in re.finditer(f"{_ASSIGNMENT}|^[^#\n]+", text, re.MULTILINE):
        is_assignment = line[1] is not None
        if name := re.search(ours, (line[1] or line[0]).upper()):
            number = text.count("\n", 0, line.start()) + 1
            where = f".env, line {number}"
            if not is_assignment:
                raise SettingsError(f"{where}: write {name[0]}=value, with nothing before the name.")
            yield Entry(name[0], _value(name[0], line[2].strip(), where), where, "dotenv")


def _value(name: str, raw: str, where: str) -> str:
    if re.match(r"#+[^#\s]", raw) and name.lower().endswith(("token", "key")):
        raise SettingsError(f"{where}: a secret that begins with # needs quotes, and a comment needs a space after #.")
    if raw.startswith(tuple("\u201c\u201d\u201e\u2018\u2019")):
        raise SettingsError(f"{where}: the value is in curly quotes. Use straight quotes, or none.")
    if json_object := re.fullmatch(_JSON_OBJECT, raw):
        return json_object[2]
    if raw.startswith("{"):
        raise SettingsError(f"{where}: a JSON object must end on the line on which it starts.")
    if not raw.startswith(("'", '"')):
        return re.split(r"(?:^|\s)#", raw, maxsplit=1)[0].strip()
    quoted = re.fullmatch(_QUOTED, raw)
    if not quoted:
        raise SettingsError(f"{where}: a quote is not closed, or text follows it.")
    if quoted[1] is None:
        return quoted[2].replace("''", "'").strip()
    return re.sub(r'\\(["\\])', r"\1", quoted[1]).strip()  # Other backslashes are a Windows path's.
