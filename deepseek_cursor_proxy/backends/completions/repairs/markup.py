"""Turns a tool call that has leaked as DSML markup back into that call.

DSML is what DeepSeek's models write for a call. The provider should parse it, but sometimes passes it on as text:

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="read">
    <｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

Flash writes `calls` for `tool_calls`, and a space after the last bar. In a leak the bars may be doubled, or ASCII, and
an invoke may close itself or hold one JSON object.

A file can hold such a block too, and the model may quote it. So text that the model has read never becomes a call.
"""

import html
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from io import StringIO
from urllib.parse import unquote

from ....chat import CallPiece, Delta, Note, ignore
from ....errors import ProxyError, counted
from ....models.plan import Plan
from ....outcome import Outcome
from ....system.jsontext import parse, to_text
from ..stream import new_call_id

_DSML = r"[｜|]{1,2} ?DSML ?[｜|]{1,2} ?"
_BLOCK_NAMES = ("tool_calls", "function_calls", "calls")
_BLOCK = rf"{_DSML}(?:{'|'.join(_BLOCK_NAMES)})>"
_ANY_TAG = rf"<(/?){_DSML}"
_LONGEST_OPENER = 32
_LONGEST_TAG = 300
_MAX_OPENERS = 20  # Each costs a reading of the text before it. A reply with more is about markup, and is no leak.

# The grammar, for a block in which \0 stands for the start of each tag. A value holds no tag: one there means that a
# closing tag is missing, so we cannot know what was meant.
_PARAMETER = r'\0parameter name="([^"\0\n]*)" string="(true|false)">([^\0]*)\0/parameter>\s*'
_INVOKE = rf'\0invoke name="(?P<name>[^"\0]*)"(?: ?/>|>\s*(?:(?P<json>\{{[^\0]*)|(?:{_PARAMETER})*)\0/invoke>)\s*'
_WHOLE_BLOCK = rf"\0\w*calls>\s*(?:{_INVOKE})+\0/(?:{'|'.join(_BLOCK_NAMES)})>\s*"

_FENCE = r"(?:[\s>]|[-*+] |\d+[.)] )*(`{3,}(?=[^`]*$)|~{3,})(.*)"
_QUOTE_PAIRS = (
    *zip("\u201c\u2018«「『", "\u201d\u2019»」』", strict=True),
    *((f"<{tag}", f"</{tag}>") for tag in ("pre", "code", "blockquote")),
    ("<!--", "-->"),
    ("<![CDATA[", "]]>"),
)
_ESCAPE = r"\\+(?:u([0-9a-fA-F]{4})|[nrt])"

_Calls = list[tuple[str, dict[str, str]]]  # Each tool's name, and its arguments as JSON texts.


def recover_leaked_calls(deltas: Iterator[Delta], plan: Plan, outcome: Outcome) -> Iterator[Delta]:
    # What the model has read in an image cannot be checked, so markup may then be a quote of that.
    may_leak = plan.family.is_repaired and plan.family.leaks_markup and not any(one.parts for one in plan.messages)
    return with_leaked_calls(deltas, plan.tools.offered if may_leak else (), plan.texts, outcome.note)


def with_leaked_calls(
    deltas: Iterable[Delta], offered: Collection[str], chat: Callable[[], Iterable[str]] = tuple, note: Note = ignore
) -> Iterator[Delta]:
    """A block becomes calls only if it is whole, ends the turn, names `offered` tools and is not in the `chat`."""
    reasoning, answer = _Text(offered), _Text(offered)
    has_calls = False
    try:
        for delta in deltas:
            thought = reasoning.add(delta.reasoning) if delta.reasoning else ""
            text = answer.add(delta.text) if delta.text else ""
            if reasoning.is_holding and (delta.calls or delta.text.strip()):
                thought += reasoning.release()
            if delta.calls:
                has_calls, text = True, text + answer.release()
            if delta.finish:
                source = answer if answer.is_holding or answer.passed().strip() else reasoning
                calls = source.calls() if delta.finish == "stop" and not has_calls else []
                if calls and _was_read(calls, chat()):
                    note("DSML tool markup stayed text, because the chat already holds those calls")
                elif calls:
                    note(f"made {counted(len(calls), 'call')} from leaked DSML markup")
                    delta = _with_calls(delta, calls)
                    source.take()
                thought, text = thought + reasoning.release(), text + answer.release()
                if not calls and re.search(_ANY_TAG, source.passed()):
                    note("the answer holds DSML tool markup as text, and was passed on as it is")
            # A delta whose text is held back is yielded all the same, because it shows that the model is working.
            is_unchanged = thought is delta.reasoning and text is delta.text
            yield delta if is_unchanged else delta._replace(reasoning=thought, text=text)
    except ProxyError:
        if reasoning.is_holding or answer.is_holding:
            yield Delta(reasoning.release(), answer.release())
        raise


def _with_calls(finish: Delta, calls: _Calls) -> Delta:
    pieces = []
    for position, (name, arguments) in enumerate(calls):
        members = ", ".join(f"{to_text(parameter)}: {value}" for parameter, value in arguments.items())
        pieces.append(CallPiece(position, new_call_id(position), name, f"{{{members}}}"))
    return finish._replace(calls=tuple(pieces), finish="tool_calls")


class _Text:
    """The reasoning or the answer of one attempt. It holds text back only while that can still become calls."""

    def __init__(self, offered: Collection[str]) -> None:
        self.is_holding = False
        self._offered = offered
        self._openers_left = _MAX_OPENERS if offered else 0
        self._passed = StringIO()
        self._held: list[str] = []
        self._tail = ""  # If an opener is held: the last characters, so that a piece costs no whole reading.

    def add(self, piece: str) -> str:
        """Return what can be passed on now."""
        if not self.is_holding and not ("<" in piece and self._openers_left):
            return self._pass(piece)
        self._held.append(piece)
        if self._tail:
            self._tail = self._tail[-_LONGEST_TAG:] + piece
            if "DSML" not in self._tail or not self._breaks.search(self._tail):
                return ""
        text, free = self.take(), ""
        while self._openers_left and (opener := re.search(f"<{_BLOCK}", text)):
            free += self._pass(text[: opener.start()])
            text = text[opener.start() :]
            stop = re.match(f"<{_BLOCK}", text) if _ends_inside_a_quote(self.passed()) else self._breaks.search(text)
            if not stop:
                self._held, self._tail, self.is_holding = [text], text, True
                return free
            block, text = text[: stop.end()], text[stop.end() :]
            self._openers_left -= 1
            if "invoke" in block and not _calls_in(block):
                self._openers_left = 0  # What follows may lie inside the block that was never closed.
            free += self._pass(block)
        end = _start_of_unfinished_opener(text) if self._openers_left else len(text)
        self._held, self.is_holding = [text[end:]], end < len(text)
        return free + self._pass(text[:end])

    def passed(self) -> str:
        return self._passed.getvalue()

    def calls(self) -> _Calls:
        calls = _calls_in("".join(self._held)) if self._tail else []
        return calls if all(name in self._offered for name, _ in calls) else []

    def release(self) -> str:
        return self._pass(self.take())

    def take(self) -> str:
        text = "".join(self._held)
        self._held, self._tail, self.is_holding = [], "", False
        return text

    def _pass(self, text: str) -> str:
        self._passed.write(text)
        return text

    @cached_property
    def _breaks(self) -> re.Pattern[str]:
        """Ends where a part of a block shows that the text may flow again. Only `_calls_in` says that it is calls."""
        names = "|".join(map(re.escape, self._offered))
        signs = (
            rf"(?!\A)(?=<{_BLOCK})",  # Another block begins.
            rf"</{_BLOCK}\s*(?=\S)",  # Something follows the block.
            rf"(?:<{_BLOCK}|</{_DSML}\w+>|<{_DSML}invoke [^<>]*>)\s*(?=[^\s<{{]|</?[^/｜|])",  # Words between tags.
            rf'<{_DSML}invoke name="(?!(?:{names})")[^"<]*"',  # The tool is not offered.
        )
        return re.compile("|".join(signs))


def _start_of_unfinished_opener(text: str) -> int:
    start = text.rfind("<", -_LONGEST_OPENER)
    if start < 0 or text[start + 1 : start + 2] not in "｜|":
        return len(text)
    letters = re.sub("[｜| ]", "", text[start + 1 :])
    return start if any(f"DSML{name}".startswith(letters) for name in _BLOCK_NAMES) else len(text)


def _calls_in(block: str) -> _Calls:
    """There are none unless the text is one whole block, whose meaning is certain."""
    marked = re.sub(_ANY_TAG, "\0\\1", block)
    if "\0" in block or not re.fullmatch(_WHOLE_BLOCK, marked):
        return []
    try:
        return [(invoke["name"], _arguments_of(invoke)) for invoke in re.finditer(_INVOKE, marked)]
    except ValueError:
        return []


def _arguments_of(invoke: re.Match[str]) -> dict[str, str]:
    if invoke["json"]:
        return {name: to_text(value) for name, value in parse(invoke["json"]).items()}
    arguments = {}
    for name, is_string, value in re.findall(_PARAMETER, invoke[0]):
        if name in arguments:
            raise ValueError("a parameter is given twice")
        arguments[name] = to_text(value) if is_string == "true" else value.strip()
        parse(arguments[name])  # This only checks it, so that the model's own spelling stays.
    return arguments


def _ends_inside_a_quote(text: str) -> bool:
    """Whether what comes next is in a code fence, a code span, indented code, a block quote or quotation marks."""
    fences: list[str] = []
    lines = []  # Those outside the fences.
    for line in text.split("\n"):
        fence = re.match(_FENCE, line)
        # Models nest fences of one length, so a fence that names a language opens another and closes none.
        if fence and fences and fence[1].startswith(fences[-1]) and not fence[2].strip():
            fences.pop()
        elif fence:
            fences.append(fence[1])
        lines.append("" if fence or fences else line)
    prose = re.sub(r"(?<!`)(`{1,3})[^`\n]+\1(?!`)", "code", "\n".join(lines))
    paragraph = prose.rstrip().rpartition("\n\n")[2]
    return bool(
        fences
        or "`" in paragraph
        or paragraph.count('"') % 2
        or any(prose.count(mark) % 2 for mark in ('"""', "'''"))
        or re.search(r"(?<![\w.,!?])'\Z", paragraph)
        or any(prose.rfind(opener) > prose.rfind(closer) for opener, closer in _QUOTE_PAIRS)
        or re.search(r"(?m)^[ \t]*(?:[-*+] |\d+[.)] )?>", prose.rpartition("\n\n")[2])
        or re.match(r"( {4}|\t)\s*\Z", lines[-1])
    )


def _was_read(calls: _Calls, chat: Iterable[str]) -> bool:
    """Whether one of the calls may stand as markup in the chat.

    A tool may number, indent, wrap, escape or cut what it shows. So only letters and words are compared, and it is
    enough that the tool's name and half the words of one argument are there.
    """
    markup = "\n".join(text for text in map(_unescaped, chat) if "dsml" in _letters(text)).lower()
    letters, words = _letters(markup), set(re.findall(r"\w+", markup))

    def is_there(value: str) -> bool:
        own = re.findall(r"\w+", _unescaped(value).lower())
        return 2 * sum(word in words for word in own) >= len(own) or _letters(value) in letters

    return bool(markup) and any(
        _letters(name) in letters and (not arguments or any(map(is_there, arguments.values())))
        for name, arguments in calls
    )


def _unescaped(text: str) -> str:
    text = html.unescape(html.unescape(unquote(text)))
    return re.sub(_ESCAPE, lambda escape: chr(int(escape[1] or "20", 16)), text)


def _letters(text: str) -> str:
    return re.sub(r"[\W\d_]+", "", text.lower())
