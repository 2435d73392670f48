"""Leaked DSML markup, and the means to send it through the step that repairs it."""

from deepseek_cursor_proxy.backends.completions.repairs.markup import with_leaked_calls
from deepseek_cursor_proxy.chat import Delta, Reply

BLOCK = """<｜DSML｜tool_calls>
<｜DSML｜invoke name="read">
<｜DSML｜parameter name="path" string="true">a<b>.py</｜DSML｜parameter>
<｜DSML｜parameter name="lines" string="false">[1, null]</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜tool_calls>"""
FLASH_BLOCK = BLOCK.replace("DSML｜", "DSML｜ ").replace("tool_calls", "calls")


def every_split(reasoning, text, finish="stop"):
    """The reply as lists of deltas: in one delta, a character at a time, and cut in two at each point."""
    end = Delta(finish=finish)
    yield [Delta(reasoning, text, finish=finish)]
    yield [*map(Delta, reasoning), *(Delta(text=character) for character in text), end]
    for at in range(1, len(reasoning)):
        yield [Delta(reasoning[:at]), Delta(reasoning[at:]), Delta(text=text), end]
    for at in range(1, len(text)):
        yield [Delta(reasoning), Delta(text=text[:at]), Delta(text=text[at:]), end]


def relayed(deltas, offered=("read",), chat=()):
    reply = Reply()
    reply.notes = []
    for delta in with_leaked_calls(deltas, offered, lambda: chat, reply.notes.append):
        reply.add(delta)
    return reply
