"""The clients that we know, and what each of them needs. Adding one is one row."""

import re
from collections.abc import Sequence

from ..chat import DroppedParameter, Message, Profile

CURSOR = Profile(
    "Cursor",
    user_agent="cursor",
    prompt_tags=("<user_info>", "<user_query>"),  # Some of its servers send only Go's default User-Agent.
    reads_usage_chunk=True,
    breaks_on_tags=True,
    hides_errors=True,
    # `user` is the person's login id. The limit is Cursor's own default for Claude, and would cut thinking short.
    dropped_parameters=(DroppedParameter("user"), DroppedParameter("max_tokens", 4096, model="claude")),
)
UNKNOWN = Profile("other")

# A client without the mirror shows `reasoning_content` by itself.
PROFILES = (
    Profile("Qwen Code", user_agent="qwencode/", gets_mirror=False),
    Profile("opencode", user_agent="opencode/", gets_mirror=False),
    Profile("Cline", user_agent="cline/|ai-sdk-openai-compatible/", gets_mirror=False),
    Profile("Kilo", user_agent="kilo-code/", gets_mirror=False),
    Profile("Kimi Code", user_agent="kimi-code-cli/", gets_mirror=False),
    Profile("AI SDK", user_agent="ai-sdk/openai-compatible/", gets_mirror=False),
    Profile("Pydantic AI", user_agent="pydantic-ai/", gets_mirror=False),
    CURSOR,
    # DeepSeek's own guide reads both fields of every delta, and this SDK raises an error for one that is absent.
    Profile("OpenAI SDK", user_agent="(async)?openai/python", needs_both_texts=True),
)


def identify(user_agent: str, messages: Sequence[Message] = ()) -> Profile:
    by_agent = (profile for profile in PROFILES if re.match(profile.user_agent, user_agent, re.IGNORECASE))
    by_prompt = (profile for profile in PROFILES if _has_tags(messages, profile.prompt_tags))
    return next(by_agent, None) or next(by_prompt, UNKNOWN)


def _has_tags(messages: Sequence[Message], tags: tuple[str, ...]) -> bool:
    return bool(tags) and all(any(one.role == "user" and tag in one.text for one in messages) for tag in tags)
