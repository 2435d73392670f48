"""The mirror: a copy of the reasoning at the start of the answer, for clients that show only `content`."""

import re
from typing import NamedTuple


class _Tags(NamedTuple):
    opener: str
    closing_tag: str


_STYLES = {
    "think": _Tags("<think>\n", "</think>"),
    "details": _Tags("<details>\n<summary>Thinking</summary>\n\n", "</details>"),
}

_BLOCK = "|".join(rf"{opener}.*?(?:{closing_tag}|\Z)" for opener, closing_tag in _STYLES.values())
# A program that ignores `content` while there is reasoning keeps only the end of the block.
_END_ALONE = "|".join(f"\n{tags.closing_tag}\n\n" for tags in _STYLES.values())
# gptme puts the reasoning in front of that end, in a block of its own.
_OWN_BLOCK = r"<think>(?:(?!</think>).)*</think>\s*"
_LEADING_BLOCK = re.compile(rf"\A(?:(?:{_OWN_BLOCK})?(?:{_END_ALONE})|{_BLOCK})", re.DOTALL)
_LEADING_BLOCKS = re.compile(rf"\A(?:(?:{_BLOCK})\s*)+", re.DOTALL)

# Matches up to the `>`: the last moment at which a tag that is split over chunks can still be broken.
# A quoted <details> would take the block's own closing tag, so it counts too.
_TAG = re.compile(r"(?:</think|</?details|<\|im_end\|)\s?(?=>)", re.IGNORECASE)
_LONGEST_TAG = len("<|im_end| ")


class TagBreaker:
    """Breaks the tags in a stream of text with a zero-width space. It holds nothing back."""

    def __init__(self) -> None:
        self._tail = ""

    def broken(self, text: str) -> str:
        already_sent = len(self._tail)
        recent = self._tail + text
        self._tail = recent[-_LONGEST_TAG:]
        if ">" not in text:
            return text
        return _TAG.sub(lambda tag: tag[0] + ("\u200b" if tag.end() >= already_sent else ""), recent)[already_sent:]


class Mirror:
    """Builds one leading block as the reasoning arrives."""

    def __init__(self, style: str, notice: str = "") -> None:
        self._tags = _STYLES[style]
        self._notice = notice
        self._is_open = False
        self._is_over = False
        self._tag_breaker = TagBreaker()

    def show(self, reasoning: str) -> str:
        if self._is_over:
            return ""
        reasoning = self._tag_breaker.broken(reasoning)
        if self._is_open:
            return reasoning
        self._is_open = True
        return self._tags.opener + self._notice + reasoning

    def close(self) -> str:
        was_open, self._is_open, self._is_over = self._is_open, False, True
        return f"\n{self._tags.closing_tag}\n\n" if was_open else ""


def without_mirror(text: str) -> str:
    """Remove one leading block, closed or not, or the newlines that remain where Cursor has removed it."""
    return _LEADING_BLOCK.sub("", text, count=1).lstrip("\n")


def comparable_text(text: str) -> str:
    """A turn's text in a form that is the same whichever leading blocks a client kept.

    A reply may itself begin with a tag like ours. It still matches, and then its stored text is sent.
    """
    text = text.strip()
    return _LEADING_BLOCKS.sub("", text, count=1) if text.startswith("<") else text
