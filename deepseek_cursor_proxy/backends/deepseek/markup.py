"""Turns a tool call that has leaked as DSML markup back into that call.

DSML is what the model itself writes for a call. The provider should parse it, but sometimes passes it on as text:

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="read">
    <｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

Flash writes `calls` for `tool_calls`, and a space after the last bar. In a leak the bars may be doubled, or ASCII.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from io import StringIO

from ...errors import ProxyError
from ...messages import CallPiece, Delta
from ...system.jsontext import parse, to_text
from .stream import new_call_id

_DSML = r"[｜|]{1,2} ?DSML ?[｜|]{1,2} ?"
_BLOCK_NAMES = ("tool_calls", "function_calls", "calls")
_ANY_TAG = re.compile(rf"</?{_DSML}")
_OPENER = re.compile(rf"<{_DSML}(?:{'|'.join(_BLOCK_NAMES)})>\s*(?=<|\Z)")
_CLOSER = re.compile(rf"</{_DSML}(?:{'|'.join(_BLOCK_NAMES)})>\s*")
_INVOKE = re.compile(rf'<{_DSML}invoke name="([^"\n]*)">\s*')
_INVOKE_END = re.compile(rf"</{_DSML}invoke>\s*")
_PARAMETER = re.compile(
    rf'<{_DSML}parameter name="([^\n]*?)" string="(true|false)">(.*?)</{_DSML}parameter>\s*', re.DOTALL
)
_LONGEST_TAG = 64  # With some white space around it.


def with_leaked_calls(deltas: Iterable[Delta], offered: Collection[str]) -> Iterator[Delta]:
    """A block becomes calls only if it is whole, ends the turn and names `offered` tools. All else stays text."""
    reasoning, answer = _Text(holds=bool(offered)), _Text(holds=bool(offered))
    has_calls = False
    try:
        for delta in deltas:
            thought = reasoning.add(delta.reasoning) if delta.reasoning else ""
            text = answer.add(delta.text) if delta.text else ""
            if reasoning.held and (delta.calls or delta.text.strip()):
                thought += reasoning.release()
            if delta.calls:
                has_calls, text = True, text + answer.release()
            if delta.finish:
                is_clean_end = delta.finish == "stop" and not has_calls
                source = answer if answer.held or answer.passed().strip() else reasoning
                delta = _with_calls(delta, source.take_calls(offered) if is_clean_end else ())
                thought, text = thought + reasoning.release(), text + answer.release()
                if _ANY_TAG.search(answer.passed()):
                    delta = delta.with_note("the answer holds DSML tool markup as text, and was passed on as it is")
            # A delta whose text is held back is yielded all the same, because it shows that the model is working.
            yield (
                delta
                if thought is delta.reasoning and text is delta.text
                else delta._replace(reasoning=thought, text=text)
            )
    except ProxyError:
        yield Delta(reasoning.release(), answer.release())
        raise


def _with_calls(finish: Delta, calls: tuple[CallPiece, ...]) -> Delta:
    if not calls:
        return finish
    return finish._replace(calls=calls, finish="tool_calls").with_note(
        f"made {len(calls)} call(s) from leaked DSML markup"
    )


class _Text:
    """The reasoning or the answer of one attempt. It holds text back only from a possible opener on."""

    def __init__(self, holds: bool) -> None:
        self.held: list[str] = []
        self._holds = holds
        self._passed = StringIO()
        self._recent = ""  # The end of what is held.

    def add(self, piece: str) -> str:
        """Return what can be passed on now."""
        if self.held or ("<" in piece and self._holds):
            is_long, recent = len(self._recent) == _LONGEST_TAG, self._recent + piece
            self._recent = recent[-_LONGEST_TAG:]
            self.held.append(piece)
            if is_long and "DSML" not in recent:
                return ""  # We are deep inside a value, which may be a whole file, so there is no need to look again.
            text = "".join(self.held)
            start = _start_of_possible_block(text)
            piece, rest = text[:start], text[start:]
            self.held, self._recent = [rest] if rest else [], rest[-_LONGEST_TAG:]
        self._passed.write(piece)
        return piece

    def passed(self) -> str:
        return self._passed.getvalue()

    def release(self) -> str:
        text, self.held, self._recent = "".join(self.held), [], ""
        self._passed.write(text)
        return text

    def take_calls(self, offered: Collection[str]) -> tuple[CallPiece, ...]:
        calls = read_block("".join(self.held))
        if not calls or any(name not in offered for name, _ in calls) or _ends_inside_a_quote(self.passed()):
            return ()
        self.held = []
        return tuple(CallPiece(position, new_call_id(position), *call) for position, call in enumerate(calls))


def _start_of_possible_block(text: str) -> int:
    """Where a block begins that could still end the turn, or the length of the text if there is none."""
    position = 0
    while opener := _OPENER.search(text, position):
        closer = _CLOSER.search(text, opener.end())
        if not closer or closer.end() == len(text):
            return opener.start()
        position = closer.end()
    start = text.rfind("<", max(position, len(text) - _LONGEST_TAG // 2))
    if start < 0 or text[start + 1 : start + 2] not in "｜|":
        return len(text)
    letters = re.sub("[｜| ]", "", text[start + 1 :])
    return start if any(f"DSML{name}".startswith(letters) for name in _BLOCK_NAMES) else len(text)


def _ends_inside_a_quote(text: str) -> bool:
    """Whether what comes next is in a Markdown code fence, indented code, code span or block quote."""
    *lines, last = text.split("\n")
    fences = sum(bool(re.fullmatch(r"\s*(```+[^`]*|~~~.*)", line)) for line in lines)
    return fences % 2 == 1 or last.count("`") % 2 == 1 or bool(re.match(r"\s*>|( {4}|\t)\s*$", last))


def read_block(text: str) -> list[tuple[str, str]]:
    """The name and the JSON arguments of each call, or nothing unless `text` is exactly one well-formed block."""
    calls = []
    token = _OPENER.match(text)
    while token and (invoke := _INVOKE.match(text, token.end())):
        arguments, token = {}, invoke
        while parameter := _PARAMETER.match(text, token.end()):
            name, is_string, value = parameter.groups()
            # A tag inside a value means that a closing tag is missing, so we cannot know what was meant.
            if name in arguments or _ANY_TAG.search(name + value) or not (is_string == "true" or _is_json(value)):
                return []
            arguments[name], token = to_text(value) if is_string == "true" else value.strip(), parameter
        calls.append(
            (invoke[1], "{" + ", ".join(f"{to_text(name)}: {value}" for name, value in arguments.items()) + "}")
        )
        token = _INVOKE_END.match(text, token.end())
    return calls if token and _CLOSER.fullmatch(text, token.end()) else []


def _is_json(text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True
