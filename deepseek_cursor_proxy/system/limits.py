"""Sizes and waits that no setting changes."""

import time
from collections.abc import Callable
from typing import NamedTuple

MIB = 1024 * 1024

MAX_JSON_DEPTH = 128  # Of tools and parameters. DeepSeek's own parser stops there.
MAX_HEADER_BYTES = 64 * 1024  # Of one request. http.server alone would hold 6 MB for each connection.
MAX_LINE_BYTES = 16 * MIB  # Of one upstream event; a host may send a whole tool call in one.
MAX_REPLY_SIZE = 32 * MIB  # DeepSeek's longest reply is 393,216 tokens, or about 2 MB.


class Limits(NamedTuple):
    """The limits that tests shrink, and the clock that they set. Waits are in seconds."""

    connections: int = 512
    unproven_requests: int = 4  # From outside, until an API key has claimed the public URL. Each may hold a whole body.
    idle: float = 120  # Longer than the 90 s for which cloudflared keeps a connection.
    request_head: float = 20
    request_body: float = 600  # 48 MiB at 80 kB/s.
    stalled_client: float = 60  # One read or write that makes no progress.
    heartbeat: float = 10  # Cloudflare cuts a stream that is silent for 100 s.
    watch_interval: float = 0.25  # Between two checks of whether a request must end.
    first_backoff: float = 0.5
    retry_budget: float = 15
    store_lock: float = 2
    tidy_interval: float = 5
    lowered_limit: float = 3600  # Until a lower bound on the store applies. An editor may save half a number.
    shutdown_grace: float = 20
    clock: Callable[[], float] = time.time  # Of the accounts and the budget.
