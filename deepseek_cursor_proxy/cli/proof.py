"""Proves on the live service that the model reads the reasoning which the proxy restores.

An accepted request proves little, because some providers accept reasoning and then ignore it. Their count of the
prompt's tokens tells the truth, so each follow-up is sent twice: with the reasoning, and without.
"""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from ..backends.completions.fallback import FALLBACK_ADVICE
from ..errors import CheckSkipped, ProxyError, UpstreamError
from ..server.app import Proxy
from ..settings.schema import Settings
from ..system.connections import fetch
from ..system.files import beside
from ..system.jsontext import JsonObject, member, members, parse_object
from ..system.limits import Limits
from ..usage.costs import Charge, read_usage

# Few providers cache a prompt of less than 1,024 tokens, and many models think only about a question that needs it.
_STOCK = "\n".join(f"Shelf {shelf} holds {shelf * 37 % 89} boxes." for shelf in range(100, 260))
_QUESTION = "Add up the boxes on shelves 117, 183 and 241. Call get_code with the sum, then reply with the code alone."
_SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
_TOOL = {"type": "function", "function": {"name": "get_code", "description": "Gives a code.", "parameters": _SCHEMA}}
_LONGEST_TOKEN = 10  # In characters, on average. Reasoning that is read adds at least its length divided by this.
_SHORTEST_REASONING = 30  # In characters. Less could be mistaken for the marks that a template puts around it.
_ADVICE = "On a server of your own, check `provider` and the chat template. Elsewhere, use another provider or model."


class Finding(NamedTuple):
    """One line of `doctor`."""

    name: str
    result: Literal["ok", "warn", "skip", "FAIL"]
    text: str


class _Answer(NamedTuple):
    messages: list[JsonObject]  # The turn as Cursor returns it, without reasoning, and a result for each of its calls.
    reasoning: str
    usage: Charge


def prove(settings: Settings, api_key: str, model: str) -> Iterator[Finding]:
    """At most five small requests. `api_key` is what a client would send, and may be empty."""
    settings = settings._replace(access_token=(api_key or secrets.token_hex(20),))  # Nobody else may call our proxies.
    chat: list[JsonObject] = [{"role": "system", "content": _STOCK}, {"role": "user", "content": _QUESTION}]
    try:
        with _temporary_proxy(settings) as proxy:
            first = _ask(proxy, model, chat)
            if len(first.messages) == 1:
                raise UpstreamError(f"{model} did not call the tool, so nothing was tested. Run doctor again.")
            this_round = chat + first.messages
            second = _ask(proxy, model, this_round)
            next_round = [*this_round, *second.messages, {"role": "user", "content": "Thank you. Reply with OK."}]
            third = _ask(proxy, model, next_round)
    except (ProxyError, OSError) as error:  # The proxy has already added what to do.
        yield Finding("Tool loop", "FAIL", str(error))
        return
    yield Finding("Tool loop", "ok", f"{model} called a tool, took its result, and answered a new message")

    try:
        if len(first.reasoning) < _SHORTEST_REASONING:
            raise CheckSkipped("the model showed little or no thinking. If it can think, add :high to its name")
        least_gain = len(first.reasoning) // _LONGEST_TOKEN
        is_read, evidence = _compare(settings, model, this_round, second.usage.tokens.prompt, least_gain)
        if not is_read:
            yield Finding("Reasoning", "FAIL", f"The model ignores it after a tool's result ({evidence}). {_ADVICE}")
        else:
            yield Finding("Reasoning", "ok", f"the model reads it after a tool's result ({evidence})")
            is_read, evidence = _compare(settings, model, next_round, third.usage.tokens.prompt, least_gain)
            verdict = "still reads it" if is_read else "loses it"
            text = f"the model {verdict} after your next message ({evidence})"
            yield Finding("Next round", "ok" if is_read else "warn", text)
    except (CheckSkipped, ProxyError) as reason:
        yield Finding("Reasoning", "skip", f"nothing was proved: {reason}")
    yield _about_cache(max(second.usage, third.usage, key=lambda usage: usage.tokens.cache_hit))


def _compare(settings: Settings, model: str, chat: list[JsonObject], count: int, least_gain: int) -> tuple[bool, str]:
    """Whether the model has read this chat's reasoning, and the evidence. `count` is that of the chat with it."""
    try:
        with _temporary_proxy(settings) as proxy:  # Its store is empty, so it sends each turn with empty reasoning.
            without = _ask(proxy, model, chat).usage.tokens.prompt
    except ProxyError as error:
        if error.status != 400:
            raise
        return True, "the provider accepts the chat with it, and refuses the chat without"
    if not (count and without):
        raise CheckSkipped("the provider does not count the prompt's tokens")
    return count - without >= least_gain, f"{count:,} prompt tokens with it, {without:,} without"


def _about_cache(usage: Charge) -> Finding:
    hits, prompt = usage.tokens.cache_hit, usage.tokens.prompt
    if not usage.reports_hits:
        return Finding("Cache", "skip", "nothing was proved: the provider does not say what it has cached")
    if not hits:
        reason = "It may cache only longer prompts, or need more time, so watch the cache hits of a real chat"
        return Finding("Cache", "warn", f"the provider had cached none of {prompt:,} prompt tokens. {reason}")
    return Finding("Cache", "ok", f"the provider had cached {hits:,} of {prompt:,} prompt tokens")


@contextmanager
def _temporary_proxy(settings: Settings) -> Iterator[Proxy]:
    """It writes nothing of the user's, and lets no other model answer."""
    with tempfile.TemporaryDirectory(prefix="deepseek-cursor-proxy-") as folder:
        store = Path(folder, "store.sqlite3")
        for name in ("hosts", "token"):  # Without these it would not know which secrets must stay away from a host.
            if (original := beside(settings.reasoning_content_path, name)).is_file():
                shutil.copyfile(original, beside(store, name))
        added = {name: setup._replace(fallback_model=None) for name, setup in settings.added.items()}
        settings = settings._replace(added=added, fallback_model=None, missing_reasoning_strategy="recover")
        settings = settings._replace(host="127.0.0.1", port=0, reasoning_content_path=store, trace_dir=None)
        with closing(Proxy(settings, Limits())) as proxy:
            yield proxy


def _ask(proxy: Proxy, model: str, chat: list[JsonObject]) -> _Answer:
    settings = proxy.service.settings
    request = {"model": model, "messages": chat, "tools": [_TOOL], "reasoning_effort": "low", "max_tokens": 4000}
    response, body = fetch(
        f"http://{proxy.server.address}/v1/chat/completions",
        {"Authorization": f"Bearer {settings.access_token[0]}", "Content-Type": "application/json"},
        request | {"stream": True, "stream_options": {"include_usage": True}},
        timeout=settings.request_timeout + 30,  # The proxy gives up first, with a better message.
    )
    lines = (line.removeprefix("data: ") for line in body.decode().splitlines())
    events = [parse_object(line) for line in lines if line.startswith("{")]
    if error := member(events[-1], "error"):
        # The user may well have a fallback, which only this proxy lacks.
        raise UpstreamError(error["message"].partition(FALLBACK_ADVICE)[0], status=response.status)
    deltas = [member(choice, "delta") for event in events for choice in members(event, "choices")]
    calls: dict[int, JsonObject] = {}
    for piece in (piece for delta in deltas for piece in members(delta, "tool_calls")):
        function = {"name": "", "arguments": ""}
        call = calls.setdefault(piece["index"], {"id": piece.get("id"), "type": "function", "function": function})
        for field, text in piece["function"].items():
            call["function"][field] += text
    text, reasoning = ("".join(delta.get(name, "") for delta in deltas) for name in ("content", "reasoning_content"))
    turn = {"role": "assistant", "content": text, "tool_calls": list(calls.values())}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "4172"} for call in calls.values()]
    return _Answer([turn, *results], reasoning.strip(), read_usage(member(events[-1], "usage")))
