"""Sends a request over HTTP, and sends it again while that is safe: until the client has seen some of the answer."""

import hashlib
import random
import time
from contextlib import closing, suppress

from ...errors import ClientLeft, ProxyError, UpstreamError
from ...limits import Limits
from ...messages import Delta, Plan, UpstreamRequest
from ...reasoning.fingerprints import typed_words
from ...settings.schema import Settings
from ...system.cancellation import Cancellation
from ...system.connections import Pool, fetch
from ...system.jsontext import as_text, encode, member, members, parse_object, utf8
from .. import Deltas
from .providers import Provider
from .refusals import refusal
from .stream import StreamReader

_AFTER_FINISH_SECONDS = 5  # Only the usage and [DONE] are still to come.


class Transport:
    """The connections to one provider, and the rules for retrying a failure that may pass."""

    def __init__(self, settings: Settings, provider: Provider, limits: Limits) -> None:
        # The server's watcher ends a stalled request, with a better message. The socket's timeout only backs it up.
        self._pool = Pool(settings.base_url, settings.request_timeout + 5)
        self._settings = settings
        self._provider = provider
        self._limits = limits

    def send(self, upstream: UpstreamRequest, api_key: str, cancellation: Cancellation) -> Deltas:
        deadline = time.monotonic() + self._limits.retry_budget
        backoff = self._limits.first_backoff
        billed_attempts = 0  # An empty answer costs a whole prompt, so it is retried only once.
        while True:
            cancellation.note_attempt()
            with closing(self._attempt(upstream, api_key, cancellation)) as deltas:
                try:
                    first = self._first_output(deltas, upstream.plan)
                except UpstreamError as error:
                    cancellation.check()
                    # The random part keeps parallel agents from all returning at the same moment.
                    wait = max(error.retry_after, backoff * random.uniform(0.75, 1))
                    is_too_long = time.monotonic() + wait > deadline or wait >= self._settings.request_timeout
                    billed_attempts += bool(error.usage)
                    if not error.transient or billed_attempts > 1 or is_too_long:
                        raise
                    reason = "a network failure" if error.__cause__ else error.status
                    retry = Delta(note=f"retried after {reason}", discarded_usage=error.usage)
                else:
                    yield first
                    yield from deltas
                    return
            yield retry
            try:
                cancellation.sleep(wait)
            except ClientLeft:
                raise ClientLeft(was_between_attempts=True) from None
            backoff *= 2

    def served_models(self) -> list[str]:
        """The names in the provider's own list, or none if it does not give one."""
        headers = request_headers(self._settings, self._provider, self._settings.api_key or "")
        with suppress(UpstreamError):
            return listed_models(fetch(f"{self._settings.base_url}/models", headers, timeout=5).body)
        return []

    def close(self) -> None:
        self._pool.close()

    def _first_output(self, deltas: Deltas, plan: Plan) -> Delta:
        # There is one, because an attempt ends with a finish reason or with an error.
        first = next(delta for delta in deltas if delta.has_output)
        if first.finish == "stop" and not first._replace(finish="").has_output and not plan.may_be_empty:
            message = f"{self._provider.title} sent an empty answer. Send the message again."
            raise UpstreamError(message, usage=first.usage)
        return first

    def _attempt(self, upstream: UpstreamRequest, api_key: str, cancellation: Cancellation) -> Deltas:
        opening = _chat_opening(upstream) if self._provider.session_header else ""
        headers = request_headers(self._settings, self._provider, api_key, opening)
        reader = None
        try:
            with self._pool.request(
                "POST", "/chat/completions", headers, encode(upstream.body), cancellation
            ) as exchange:
                response = exchange.response
                if response.status != 200:
                    raise refusal(response.status, exchange.body(), self._provider, response.getheader("Retry-After"))
                is_whole = not upstream.plan.request.stream or "json" in (response.getheader("Content-Type") or "")
                reader = StreamReader(self._provider, is_whole)
                for delta in reader.read(exchange.blocks()):
                    yield delta
                    if reader.finish:
                        exchange.expect_end_within(_AFTER_FINISH_SECONDS)
        except ProxyError as error:
            if not (reader and reader.finish) or isinstance(error, ClientLeft):  # After its finish, an answer is whole.
                raise
        assert reader
        yield from reader.ending()


def listed_models(body: bytes) -> list[str]:
    """The names in an answer to /models. Together sends a bare array."""
    listing = parse_object(f'{{"data":{body.decode(errors="replace")}}}')
    return [as_text(item.get("id")) for item in members(listing, "data") or members(member(listing, "data"), "data")]


def request_headers(settings: Settings, provider: Provider, api_key: str, chat_opening: str = "") -> dict[str, str]:
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {api_key}"} if api_key else {})}
    if provider.session_header:
        headers[provider.session_header] = hashlib.sha256(utf8(f"session\0{api_key}\0{chat_opening}")).hexdigest()[:32]
    replaced = {name.lower() for name in settings.extra_headers}
    return {name: value for name, value in headers.items() if name.lower() not in replaced} | dict(
        settings.extra_headers
    )


def _chat_opening(upstream: UpstreamRequest) -> str:
    """The user's first typed words, which stay the same while a client edits the context around them."""
    return next(filter(None, (typed_words(message) for message in upstream.messages if message.role == "user")), "")
