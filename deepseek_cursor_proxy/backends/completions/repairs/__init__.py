"""The repairs that keep an agent going when a model or its provider slips. Adding one is a function and a row.

A repair must do no harm. It changes a reply only where the model's intent is certain, and a request only where it would
otherwise be refused. Each one is named in the log. attempts.py runs the rows of each table from the top.
"""

from collections.abc import Callable, Iterator

from ....chat import Delta
from ....models.plan import Plan
from ....outcome import Attempt, Outcome
from ..body import think_as_learned
from ..tools import only_first_call, require_call, under_usual_names
from . import context, loops, markup, outages, refused
from .retry import Retry

Before = Callable[[Plan, Outcome], Plan]
During = Callable[[Iterator[Delta], Plan, Outcome], Iterator[Delta]]
After = Callable[[Attempt, Outcome], Retry | None]

# Before each attempt, a row may change the plan. A chat with images also gets vision.py's row, ahead of these.
BEFORE: tuple[Before, ...] = (think_as_learned, context.keep_cut, loops.drop_repeats)

# While the model answers, a row may change its deltas, or end the attempt by raising an UpstreamError.
DURING: tuple[During, ...] = (
    loops.stop_at_loop,
    markup.recover_leaked_calls,
    under_usual_names,
    only_first_call,
    require_call,
)

# After an error, or a finish without an answer, a row may propose a Retry. The first that is granted is made.
# It starts from `attempt.base_plan`. New `parameters` last for this request, `marked()` for this chat, and a `lesson`
# for this model for an hour.
AFTER: tuple[After, ...] = (
    refused.lower_max_tokens,
    refused.fewer_images,
    refused.space_for_empty,
    refused.current_name,
    refused.without_signed_reasoning,
    refused.nearest_thinking,
    refused.whole_calls,
    refused.without_max_tokens,
    context.use_ample_room,
    context.cut_oldest,
    context.use_last_room,
    refused.ask_for_answer,
    outages.switch_at_once,
    outages.wait_out_fault,
    outages.fall_back,  # This is reached when the policy grants no more waiting, or when waiting cannot help.
)

# `repair_replies: false` leaves these on, because they only do what the client or the settings ask for.
ALWAYS = {
    under_usual_names,
    only_first_call,
    require_call,
    outages.switch_at_once,
    outages.wait_out_fault,
    outages.fall_back,
}
