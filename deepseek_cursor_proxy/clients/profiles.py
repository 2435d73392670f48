"""The clients that need something of their own, and the kinds of request that Cursor sends."""

import re
from collections.abc import Iterator, Sequence

from ..chat import DroppedParameter, Kind, Message, Profile

CURSOR = Profile(
    "Cursor",
    user_agent="cursor",
    prompt_tags=("<user_info>", "<user_query>"),  # Some of its servers send only Go's default User-Agent.
    gets_mirror=True,
    runs_errands=True,
    reads_usage_chunk=True,
    breaks_on_tags=True,
    hides_errors=True,
    # `user` is the person's login id. The limit is Cursor's own default for Claude, and would cut thinking short.
    dropped_parameters=(DroppedParameter("user"), DroppedParameter("max_tokens", 4096, model="claude")),
)
UNKNOWN = Profile("other")
PROFILES = (
    CURSOR,
    # DeepSeek's own guide reads both fields of every delta, and this SDK raises an error for one that is absent.
    Profile("OpenAI SDK", user_agent="(async)?openai/python", needs_both_texts=True),
)

# Cursor's markers come from public reports. If it rewords one, such a request is served as an ordinary chat.
_SUBAGENT = "You are running as a subagent under a parent agent."
_SUMMARY = "You are an intelligent assistant, tasked with summarizing the following conversation"
_KEY_CHECKS = ("Test prompt using gpt-3.5-turbo", "Testing. Just say hi and nothing else.")
_MAX_BLOCKS = 200  # In one message. Each may cost one search through it.


def identify(user_agent: str, messages: Sequence[Message] = ()) -> Profile:
    for profile in PROFILES:
        if re.match(profile.user_agent, user_agent, re.IGNORECASE):
            return profile
    is_cursors = all(_has_tag(messages, tag) for tag in CURSOR.prompt_tags) or _marked_kind(messages)
    return CURSOR if is_cursors else UNKNOWN


def kind_of(profile: Profile, messages: Sequence[Message], has_tools: bool) -> Kind:
    """A marker counts only where Cursor puts it. A user, a file or a tool that quotes one changes nothing."""
    if not profile.runs_errands:
        return "chat"
    if marked := _marked_kind(messages):
        return marked
    for message in messages:
        if message.role == "assistant":
            break
        if message.role == "user" and _SUBAGENT in message.text and _reminds_of(_SUBAGENT, message.text):
            return "subagent"
    return "chat" if has_tools or any(_has_tag(messages, tag) for tag in profile.prompt_tags) else "errand"


def _marked_kind(messages: Sequence[Message]) -> Kind | None:
    """These two have none of the tags of a chat, so their markers also show that the client is Cursor."""
    if messages and messages[0].role == "system" and messages[0].text.lstrip().startswith(_SUMMARY):
        return "summary"
    spoken = [message.text.strip() for message in messages[:3] if message.role != "system"]
    return "key_check" if len(messages) < 3 and len(spoken) == 1 and spoken[0] in _KEY_CHECKS else None


def _has_tag(messages: Sequence[Message], tag: str) -> bool:
    return any(message.role == "user" and tag in message.text for message in messages)


def _reminds_of(marker: str, text: str) -> bool:
    return any(name == "system_reminder" and marker in content for name, content in _outer_blocks(text))


def _outer_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each tagged block that lies in no other. A block that holds others' text ends only at its last closing tag."""
    opener, position = re.compile(r"<([\w-]+)[^<>]{0,500}>"), 0
    for _ in range(_MAX_BLOCKS):
        if not (found := opener.search(text, position)):
            return
        closer = f"</{found[1]}>"
        end = (text.find if found[1] == "system_reminder" else text.rfind)(closer, found.end())
        if end >= 0:
            yield found[1], text[found.end() : end]
        position = found.end() if end < 0 else end + len(closer)
