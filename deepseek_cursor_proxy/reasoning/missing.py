"""What happens to a turn that no stored reply matches: whether its reasoning is lost, and how the chat goes on."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from ..chat import Call, Message, Note, last_user_message
from ..clients.history import STRAY_RESULT
from ..errors import ProxyError, config_command, counted
from ..models.families import FAMILIES
from ..models.plan import Plan
from ..models.providers import own_call_ids
from ..system.jsontext import utf8
from .fingerprints import typed_words, without_random_part
from .ladder import Turn

RECOVER_COMMAND = "[recover]"
PLACEHOLDER_START = "[REASONING MISSING "

_MADE_WITHOUT_THINKING = r"call_[0-9]+_ET_"
_CURSORS_ID = r".{20,}\n.{20,}"  # Cursor joins two ids of its own models with a line break.
_ANY_MAKERS_ID = "|".join({_CURSORS_ID, *(family.call_ids for family in FAMILIES if family.call_ids)})

# Chinese keyboards give wide brackets. `opencode run` puts quotes around the message, and @ attaches a file.
_COMMAND = r"[\[【\uff3b] ?recover ?[\]】\uff3d]"
_QUOTES = "\"'`\u201c\u201d\u2018\u2019"
_COMMAND_FIRST = rf"(?i)[{_QUOTES}]*(@\S+\s+)*[{_QUOTES}]*{_COMMAND}"
_COMMAND_LAST = rf"(?i)(?<![A-Za-z0-9_\])]){_COMMAND}[{_QUOTES}.。!]*\Z"


class Verdict(NamedTuple):
    """What is decided about the turns that have no reasoning, neither stored nor from the client."""

    turns: Sequence[Turn] = ()  # As they are sent.
    lost: int = 0
    is_recovered: bool = False  # The user has just let the lost ones go.
    refusal: ProxyError | None = None
    last_waived: int = -1  # The index of the last lost one, if they go up only because the model does not insist.


def with_foreign_marked(turns: Sequence[Turn], messages: Sequence[Message], plan: Plan) -> list[Turn]:
    """Mark the turns whose ids only another family gives. A user can change the model only together with a message."""
    own_id, round_start = _own_id(plan), last_user_message(messages)

    def is_foreign(call: Call) -> bool:
        id = without_random_part(call.id)
        # Clients number calls too, as in `tool_1`. A maker's counted id has the tool's name in it.
        return bool(
            re.fullmatch(_ANY_MAKERS_ID, id) and not own_id.fullmatch(id) and (call.name in id or len(id) >= 20)
        )

    def is_by_another(turn: Turn) -> bool:
        return turn.at < round_start and bool(turn.message.calls) and all(map(is_foreign, turn.message.calls))

    return [turn._replace(is_foreign=True) if not turn.reply and is_by_another(turn) else turn for turn in turns]


def with_unknown_ids_marked(unmatched: Sequence[Turn], plan: Plan) -> Sequence[Turn]:
    """Cursor returns ids unchanged. So one that this model cannot have made is another's, wherever it stands.

    This comes after the ladder, because Cursor makes an id up when Stop cuts a call short, and that turn is ours.
    """
    if not (plan.request.profile.runs_errands and plan.route.provider.has_known_ids):
        return unmatched
    own_id = _own_id(plan)

    def is_by_another(turn: Turn) -> bool:
        ids = [without_random_part(call.id) for call in turn.message.calls]
        return bool(ids) and not turn.dispute and not any(map(own_id.fullmatch, ids))

    return [turn._replace(is_foreign=True) if is_by_another(turn) else turn for turn in unmatched]


def tell_of_gaps(turns: Sequence[Turn], verdict: Verdict, plan: Plan, tell: Note) -> None:
    """Each kind of gap is told once: until a turn of ours follows the last of them."""
    last_ours = max((turn.at for turn in turns if turn.reply), default=-1)
    if plan.thinking.enabled and any(turn.is_foreign and turn.at > last_ours for turn in verdict.turns):
        tell(f"Another model made earlier steps of this chat, so {plan.label} goes on without their reasoning.")
    if verdict.last_waived > last_ours:
        tell(f"The reasoning of {counted(verdict.lost, 'earlier turn')} is lost, so {plan.label} goes on without it.")


def needing_reasoning(turns: Sequence[Turn], messages: Sequence[Message], plan: Plan) -> list[Turn]:
    """Those of these unmatched turns that may have had reasoning, and whose reasoning the model would read."""
    # Without tools the model reads only the reasoning that follows the last user message.
    reads_all = plan.tools.definitions and plan.tools.choice != "none" and plan.family.insists_on != "round"
    own_id, read_after = _own_id(plan), -1 if reads_all else last_user_message(messages)

    def may_have_had_reasoning(turn: Message) -> bool:
        ids = [without_random_part(call.id) for call in turn.calls]
        # Agents make up calls of their own, and say with an explicit "" that no model thought about them.
        is_agents_own = turn.reasoning is not None and not any(map(own_id.fullmatch, ids))
        return bool(ids) and not is_agents_own and not any(re.match(_MADE_WITHOUT_THINKING, id) for id in ids)

    return [
        turn for turn in turns if turn.at > read_after and not turn.is_foreign and may_have_had_reasoning(turn.message)
    ]


def _own_id(plan: Plan) -> re.Pattern[str]:
    return re.compile(own_call_ids(plan.route.provider, plan.family))


def decide(
    bare: Sequence[Turn], lost: Sequence[Turn], messages: Sequence[Message], plan: Plan, strategy: str, note: Note
) -> Verdict:
    """`bare` holds the turns without reasoning, and `lost` those among them that should have some."""
    reasonings: dict[int, str | None] = dict.fromkeys((turn.at for turn in bare), "" if plan.thinking.enabled else None)
    is_recovered, how_many = bool(lost) and _asks_to_recover(messages), counted(len(lost), "turn")
    if is_recovered:
        note(f"{RECOVER_COMMAND}: the chat goes on without the reasoning of {how_many}")
    elif lost and strategy == "placeholder":
        reasonings |= zip((turn.at for turn in lost), _placeholders(lost), strict=True)
        note(f"{how_many} went up with a placeholder for reasoning")
    elif lost and (strategy == "recover" or not plan.family.insists_on):
        note(f"recovered: {how_many} went up without reasoning")
    elif lost:
        return Verdict(lost=len(lost), refusal=_refusal(lost))
    if plan.thinking.enabled and (foreign := sum(turn.is_foreign for turn in bare)):
        note(f"{counted(foreign, 'turn')} of another model went up without reasoning")
    turns = [turn._replace(message=turn.message._replace(reasoning=reasonings[turn.at])) for turn in bare]
    is_waived = lost and strategy == "reject" and not is_recovered
    return Verdict(turns, len(lost), is_recovered, last_waived=lost[-1].at if is_waived else -1)


def _asks_to_recover(messages: Sequence[Message]) -> bool:
    """Whether the user typed the command as the first or the last word of a message."""
    typed = (
        typed_words(message)
        for message in messages
        if message.role == "user" and not message.text.startswith(STRAY_RESULT)  # That is a tool's text.
    )
    return any(re.match(_COMMAND_FIRST, words) or re.search(_COMMAND_LAST, words[-40:]) for words in typed)


def _placeholders(turns: Sequence[Turn]) -> list[str]:
    """One for each turn, because the model copies a repeated sentence and stops. They are equal on every request."""
    digest, digests = "", []
    for turn in turns:
        digest = sha256(utf8(digest + turn.message.calls[0].id)).hexdigest()[:16]
        digests.append(f"{PLACEHOLDER_START}{digest}]")
    return digests


def without_placeholders(reasoning: str) -> str:
    """The model's echo of a placeholder must not be stored as something that it thought."""
    return re.sub(rf"{re.escape(PLACEHOLDER_START)}[0-9a-f]{{16}}\]\s*", "", reasoning)


def _refusal(lost: Sequence[Turn]) -> ProxyError:
    return ProxyError(
        409,
        "missing_reasoning_content",
        f"Begin your next message with {RECOVER_COMMAND} to go on, or start a new chat. The proxy lacks the"
        f" reasoning_content of {counted(len(lost), 'earlier turn')}, so it sent nothing. If you changed the API key"
        f" in your client, enter the old one again, or, to use the token, save it with {config_command('api_key')}.",
        fields={
            "type": "missing_reasoning_content",
            "missing_reasoning_messages": len(lost),
            "diagnostic_placeholder": _placeholders(lost[:1])[0],
        },
        headers={"x-should-retry": "false"},  # OpenAI's SDKs retry a 409 unless told not to.
    )
