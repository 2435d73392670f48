"""The mirror: a copy of the reasoning at the start of the answer, for Cursor, which shows only `content`."""

import re
from typing import NamedTuple


class _Tags(NamedTuple):
    opener: str
    closing_tag: str


_STYLES = {
    "think": _Tags("<think>\n", "</think>"),
    "details": _Tags("<details>\n<summary>Thinking</summary>\n\n", "</details>"),
}

OUR_LINE_END = "]\u2060"  # The invisible character tells a line of ours from a quote of one.

# Matches up to the `>`: the last moment at which a tag that is split over chunks can still be broken.
# A quoted <details> would take the block's own closing tag, so it counts too.
_TAG = r"(?i)(?:</think|</?details|<\|im_end\|)\s?(?=>)"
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
        recent = re.sub(_TAG, lambda tag: tag[0] + ("\u200b" if tag.end() >= already_sent else ""), recent)
        return recent[already_sent:]


class Mirror:
    """Builds one leading block as the reasoning arrives."""

    def __init__(self, style: str) -> None:
        self._tags = _STYLES[style]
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
        return self._tags.opener + reasoning

    def tell(self, sentence: str) -> str:
        """A line of ours. It exists only in the block, so it is never stored, and comes off with the block."""
        gap = "\n\n" if self._is_open else ""
        return self.show(f"{gap}[Proxy: {' '.join(sentence.split())}{OUR_LINE_END}\n\n")

    def close(self) -> str:
        was_open, self._is_open, self._is_over = self._is_open, False, True
        return f"\n{self._tags.closing_tag}\n\n" if was_open else ""


def without_our_lines(text: str) -> str:
    return re.sub(f"(?m)^\\[Proxy: .*\\{OUR_LINE_END}\n*", "", text)


def without_mirror(text: str) -> str:
    """Remove one leading block, closed or not, or the newlines that remain where Cursor has removed it."""
    return text[_end_of_block(text, 0) :].lstrip("\n")


def comparable_text(text: str) -> str:
    """A turn's text in a form that is the same whichever leading blocks a client kept.

    A reply may itself begin with a tag like ours. It still matches, and then its stored text is sent.
    """
    text = text.strip()
    if not text.startswith("<"):
        return text
    start = 0
    while (end := _end_of_block(text, start)) > start:
        start = end
        while text[start : start + 1].isspace():
            start += 1
    return text[start:]


def _end_of_block(text: str, start: int) -> int:
    """Where the block that begins at `start` ends, or `start` if none does. A lazy pattern would be far slower."""
    for opener, closing_tag in _STYLES.values():
        if text.startswith(opener, start):
            end = text.find(closing_tag, start + len(opener))
            return len(text) if end < 0 else end + len(closing_tag)
    return start
