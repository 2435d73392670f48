"""What a repair proposes once an attempt has failed. RetryPolicy in attempts.py grants it, or does not."""

from typing import Literal, NamedTuple

from ....models.plan import Plan

MAX_BILLED = 3

# "mend": the request is mended. "no answer": the model is asked again. "fault": the provider may recover.
# "break": so may one that broke off while it thought. "switch": the other of the two models takes over.
Reason = Literal["mend", "no answer", "fault", "break", "switch"]


class Retry(NamedTuple):
    note: str  # For the log.
    plan: Plan
    reason: Reason = "mend"
    notice: str = ""  # For the thinking block. It goes out at once, so a later error can no longer have its own status.
    trouble: str = ""  # Ends the sentence "Waiting for PROVIDER, which ...", in case the wait is a long one.
    wait: float = 0  # The policy sets it.
