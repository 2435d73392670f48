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
from io import StringIO
from urllib.parse import unquote

from ....chat import CallPiece, Delta, Note, ignore
from ....errors import ProxyError, counted
from ....models.plan import Plan
from ....outcome import Outcome
from ....system.jsontext import JsonObject, parse, parse_object, to_text
from ..stream import new_call_id

_DSML = r"[｜|]{1,2} ?DSML ?[｜|]{1,2} ?"
_BLOCK_NAMES = ("tool_calls", "function_calls", "calls")
_BLOCK = rf"{_DSML}(?:{'|'.join(_BLOCK_NAMES)})>"
_OPENER = re.compile(f"<{_BLOCK}")
_ANY_TAG = re.compile(rf"</?{_DSML}")
_UNFINISHED_TAG = re.compile(r"(</?([｜| ]{1,3}(D(S(M(L[^\n]{0,300})?)?)?)?)?)?\Z")
_LONGEST_OPENER = 32
_SPACE = re.compile(r"\s+")
_INVOKE = rf'<{_DSML}invoke name="([^"\n]{{0,256}})"'
# In each state of a block: what may come next, and the state to which it leads.
_GRAMMAR = {
    state: [(re.compile(pattern), following) for pattern, following in options]
    for state, options in {
        "block": ((f"{_INVOKE}>", "invoke"), (f"{_INVOKE} ?/>", "block"), (f"</{_BLOCK}", "end")),
        "invoke": (
            (rf'<{_DSML}parameter name="([^\n]{{0,256}}?)" string="(true|false)">', "value"),
            (r"(?=\{)", "json"),
            (f"</{_DSML}invoke>", "block"),
        ),
        "value": ((f"</{_DSML}parameter>", "invoke"),),
        "json": ((f"</{_DSML}invoke>", "block"),),
        "end": (),
    }.items()
}
_MAX_OPENERS = 20  # Each costs one reading of the text before it. A reply with more is about markup, and is no leak.

_FENCE = re.compile(r"(?:[\s>]|[-*+] |\d+[.)] )*(`{3,}(?=[^`]*$)|~{3,})(.*)")
_QUOTE_PAIRS = (
    *zip("\u201c\u2018«「『", "\u201d\u2019»」』", strict=True),
    *((f"<{tag}", f"</{tag}>") for tag in ("pre", "code", "blockquote")),
    ("<!--", "-->"),
    ("<![CDATA[", "]]>"),
)
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")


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
                    source.forget()
                thought, text = thought + reasoning.release(), text + answer.release()
                if not calls and _ANY_TAG.search(source.passed()):
                    note("the answer holds DSML tool markup as text, and was passed on as it is")
            # A delta whose text is held back is yielded all the same, because it shows that the model is working.
            yield (
                delta
                if thought is delta.reasoning and text is delta.text
                else delta._replace(reasoning=thought, text=text)
            )
    except ProxyError:
        if reasoning.is_holding or answer.is_holding:
            yield Delta(reasoning.release(), answer.release())
        raise


def _with_calls(finish: Delta, calls: list[tuple[str, JsonObject]]) -> Delta:
    pieces = []
    for position, (name, arguments) in enumerate(calls):
        members = ", ".join(f"{to_text(parameter)}: {value}" for parameter, value in arguments.items())
        pieces.append(CallPiece(position, new_call_id(position), name, f"{{{members}}}"))
    return finish._replace(calls=tuple(pieces), finish="tool_calls")


class _Block:
    """Reads one block as it arrives. Its `state` is one of the grammar's, or "broken"."""

    def __init__(self, offered: Collection[str]) -> None:
        self.state = "block"
        self.calls: list[tuple[str, JsonObject]] = []  # Each tool's name, and its arguments as JSON texts.
        self._offered = offered
        self._parameter: tuple[str, ...] = ()  # The name of the one that is open, and whether it is a string.
        self._value: list[str] = []

    def read(self, text: str, position: int) -> int:
        """Read from the position on, and return where the text stops making sense so far."""
        while self.state != "broken":
            if self.state in ("value", "json"):
                tag = _ANY_TAG.search(text, position)
                end = tag.start() if tag else max(position, len(text) - _LONGEST_OPENER)
                self._value.append(text[position:end])
                if not tag:
                    return end
                position = end
            elif space := _SPACE.match(text, position):
                position = space.end()
            for pattern, following in _GRAMMAR[self.state]:
                if token := pattern.match(text, position):
                    self.state, position = following if self._accepts(token) else "broken", token.end()
                    break
            else:
                # Any other tag inside a value means that a closing tag is missing, so we cannot know what was meant.
                if position < len(text) and (self.state == "end" or not _UNFINISHED_TAG.match(text, position)):
                    self.state = "broken"
                break
        return position

    def _accepts(self, token: re.Match[str]) -> bool:
        value, self._value = "".join(self._value), []
        if self.state == "block" and token.groups():
            self.calls.append((token[1], {}))
            return token[1] in self._offered
        if self.state == "json":
            arguments = self.calls[-1][1]
            is_alone = not arguments
            arguments.update((name, to_text(inner)) for name, inner in parse_object(value).items())
            return is_alone and _is_json(value)
        if self.state == "value":
            (name, is_string), arguments = self._parameter, self.calls[-1][1]
            is_usable = name not in arguments and not _ANY_TAG.search(name) and (is_string == "true" or _is_json(value))
            arguments[name] = to_text(value) if is_string == "true" else value.strip()
            return is_usable
        self._parameter = token.groups()
        return True


class _Text:
    """The reasoning or the answer of one attempt. It holds text back only while that can still become calls."""

    def __init__(self, offered: Collection[str]) -> None:
        self.is_holding = False
        self._offered = offered
        self._openers_left = _MAX_OPENERS if offered else 0
        self._passed = StringIO()
        self._block: _Block | None = None
        self._held: list[str] = []  # What the block has read.
        self._unread = ""

    def add(self, piece: str) -> str:
        """Return what can be passed on now."""
        if not self.is_holding and not ("<" in piece and self._openers_left):
            return self._pass(piece)
        text, position, free = self._unread + piece, 0, ""
        while True:
            if self._block:
                start, position = position, self._block.read(text, position)
                self._held.append(text[start:position])
                if self._block.state != "broken":
                    break
                if self._block.calls and not re.search(rf"</{_BLOCK}\s*\Z", "".join(self._held)):
                    self._openers_left = 0  # What follows may lie inside the block that was never closed.
                free += self._pass("".join(self._held))
                self._block, self._held = None, []
            opener = _OPENER.search(text, position) if self._openers_left else None
            end = opener.start() if opener else self._start_of_unfinished_opener(text, position)
            free, position = free + self._pass(text[position:end]), end
            if not opener:
                break
            self._openers_left -= 1
            self._block, self._held, position = _Block(self._offered), [opener[0]], opener.end()
            if _ends_inside_a_quote(self.passed()):
                self._block.state = "broken"
        self._unread = text[position:]
        self.is_holding = bool(self._block or self._unread)
        return free

    def passed(self) -> str:
        return self._passed.getvalue()

    def calls(self) -> list[tuple[str, JsonObject]]:
        return self._block.calls if self._block and self._block.state == "end" else []

    def release(self) -> str:
        text = self._pass("".join(self._held) + self._unread)
        self.forget()
        return text

    def forget(self) -> None:
        self._block, self._held, self._unread, self.is_holding = None, [], "", False

    def _pass(self, text: str) -> str:
        self._passed.write(text)
        return text

    def _start_of_unfinished_opener(self, text: str, position: int) -> int:
        start = text.rfind("<", max(position, len(text) - _LONGEST_OPENER))
        if start < 0 or not self._openers_left or text[start + 1 : start + 2] not in "｜|":
            return len(text)
        letters = re.sub("[｜| ]", "", text[start + 1 :])
        return start if any(f"DSML{name}".startswith(letters) for name in _BLOCK_NAMES) else len(text)


def _ends_inside_a_quote(text: str) -> bool:
    """Whether what comes next is in a code fence, a code span, indented code, a block quote or quotation marks."""
    fences: list[str] = []
    lines = []  # Those outside the fences.
    for line in text.split("\n"):
        fence = _FENCE.match(line)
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


def _was_read(calls: list[tuple[str, JsonObject]], chat: Iterable[str]) -> bool:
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
    return _ESCAPE.sub(lambda escape: chr(int(escape[1] or "20", 16)), html.unescape(html.unescape(unquote(text))))


def _letters(text: str) -> str:
    return re.sub(r"[\W\d_]+", "", text.lower())


def _is_json(text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True
