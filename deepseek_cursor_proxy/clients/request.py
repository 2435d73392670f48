"""From the bytes that a client sent to one checked ChatRequest, or to a 400 that names the field."""

from ..chat import EFFORTS, Caller, ChatRequest, Message, Note, Profile, Thinking, Tool, ignore
from ..errors import BadRequest
from ..models.names import read_model_name
from ..settings.schema import Settings
from ..system.jsontext import JsonObject, as_text, is_deeper_than, member, parse, to_text
from ..system.limits import MAX_JSON_DEPTH
from . import dialects, history, profiles
from .dialects import objects, optional
from .mirror import OUR_LINE_END, without_mirror, without_our_lines

_RANGES = {"temperature": (0, 2), "top_p": (0, 1), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}
_READ_ELSEWHERE = {
    *("model", "messages", "input", "instructions", "system", "tools", "tool_choice", "cursor_params"),
    *("thinking", "reasoning_effort", "stream", "stream_options", "response_format"),
}


def parse_request(
    body: bytes,
    settings: Settings,
    caller: Caller,
    user_agent: str = "",
    deployment: str = "",
    session_id: str = "",
    note: Note = ignore,
) -> ChatRequest:
    """`deployment` is the model's name in an Azure-style address."""
    try:
        request = _read(read_json_body(body), settings, caller, user_agent, deployment, note)
    except RecursionError:
        raise BadRequest("body", "is nested too deeply.") from None
    return request._replace(session_id=session_id)


def read_json_body(body: bytes) -> JsonObject:
    try:
        parsed = parse(body.decode("utf-8-sig"))
    except ValueError as error:
        raise BadRequest("body", f"is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(parsed, dict):
        raise BadRequest("body", "must be a JSON object.")
    return parsed


def _read(
    original: JsonObject, settings: Settings, caller: Caller, user_agent: str, deployment: str, note: Note
) -> ChatRequest:
    body = dialects.with_chat_names(original)
    sent = dialects.read_messages(body)
    profile = profiles.identify(user_agent, sent)
    asked_model = _asked_model(body, deployment)
    model = read_model_name(asked_model, settings.model_aliases)
    response_format, cursor_params = _read_response_format(body), read_cursor_params(body)
    tools, server_tools = _read_tools(body)
    kind = profiles.kind_of(profile, sent, has_tools=bool(tools or server_tools))
    # A summary is the chat's only memory afterwards, and a program reads JSON.
    is_read_by_user = profile.gets_mirror and kind != "summary" and not response_format
    has_mirror = is_read_by_user and settings.display_reasoning and not model.is_plain
    style = "details" if settings.collapsible_reasoning else "think"
    # For any other client, a leading <think> block is its own text.
    messages = history.repair([_without_mirror(message) for message in sent] if profile.gets_mirror else sent, note)
    tool_choice, forced_tool, allowed_tools = _read_tool_choice(body, frozenset(tool.name for tool in tools))
    return ChatRequest(
        caller=caller,
        profile=profile,
        asked_model=asked_model,
        model=model,
        messages=messages,
        tools=tools,
        allowed_tools=allowed_tools,
        server_tools=server_tools,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        thinking=_read_thinking(body),
        stream=bool(optional(body, "stream", bool)),
        mirror=style if has_mirror else "",
        wants_usage=bool((optional(body, "stream_options", dict) or {}).get("include_usage")),
        response_format=response_format,
        wants_metadata=bool(settings.thinking_level or cursor_params),
        is_legacy=bool(original.get("functions")) and not original.get("tools"),
        cursor_params=cursor_params,
        parameters=_read_parameters(body, profile, asked_model),
        kind=kind,
    )


def _without_mirror(message: Message) -> Message:
    """A prefix is the client's own text, so a block at its start is not our mirror."""
    if OUR_LINE_END in message.text:  # A summary or a sub-agent's report may hold a whole mirror as text.
        message = message._replace(text=without_our_lines(message.text))
    if message.role != "assistant" or message.is_prefix or not message.text.startswith(("<", "\n")):
        return message
    return message._replace(text=without_mirror(message.text))


def _asked_model(body: JsonObject, deployment: str) -> str:
    named = (optional(body, "model", str) or "").strip()
    # On Azure the address picks the model, unless it is just a label beside a real DeepSeek name.
    if deployment and ("deepseek" in deployment.lower() or "deepseek" not in named.lower()):
        named = deployment
    if len(named) > 256:
        raise BadRequest("model", "must be a name of at most 256 characters.")
    return named


def read_cursor_params(body: JsonObject) -> dict[str, str]:
    return {name: as_text(value) for name, value in (optional(body, "cursor_params", dict) or {}).items()}


def _read_thinking(body: JsonObject) -> Thinking:
    """The switch wins over `reasoning_effort`."""
    word = (optional(body, "reasoning_effort", str) or "").strip().lower()
    effort = Thinking() if word in ("", "auto", "default") else Thinking.from_word(word)
    if effort is None:
        raise BadRequest("reasoning_effort", f"must be one of none, {', '.join(EFFORTS)}.")
    switch = body.get("thinking")
    if isinstance(switch, dict):
        switch = switch.get("type")
    if switch is None:
        template = member(body, "chat_template_kwargs")
        others = (body.get("enable_thinking"), template.get("thinking"), template.get("enable_thinking"))
        switch = next((other for other in others if isinstance(other, bool)), None)
    if switch is None:
        return effort
    if switch is True or switch in ("enabled", "adaptive"):
        return Thinking(True, effort.effort)
    if switch is False or switch == "disabled":
        return Thinking(enabled=False)
    raise BadRequest("thinking", 'must be {"type": "enabled"} or {"type": "disabled"}.')


def _read_tools(body: JsonObject) -> tuple[tuple[Tool, ...], tuple[JsonObject, ...]]:
    """The tools that the client runs, and the definitions of those that only their maker's servers can run."""
    items = objects(body, "tools")
    if is_deeper_than(items, MAX_JSON_DEPTH):
        raise BadRequest("tools", f"is nested more than {MAX_JSON_DEPTH} levels deep.")
    tools: dict[str, Tool] = {}
    server_tools = []
    for index, item in enumerate(items):
        try:
            found = dialects.read_tools(item)
        except BadRequest as error:
            raise error.inside(f"tools[{index}]") from None
        if not found:
            server_tools.append(item)
        for tool in found:
            tools.setdefault(tool.name, tool)  # A client could not tell two tools of one name apart either.
    return tuple(tools.values()), tuple(server_tools)


def _read_tool_choice(body: JsonObject, names: frozenset[str]) -> tuple[str | None, str, frozenset[str]]:
    """The kind of choice, the one tool that it forces if any, and the names of the tools that it allows."""
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = optional(choice, "allowed_tools", dict) or choice
        names = frozenset(_chosen_name(tool, names) for tool in objects(allowed, "tools"))
        choice = allowed.get("mode", "auto")
    elif isinstance(choice, dict) and choice.get("type") in ("auto", "none", "any", "required", "validated"):
        choice = choice["type"]
    elif isinstance(choice, dict):
        return "named", _chosen_name(choice, names), names
    if choice in (None, "auto", "none", "validated"):  # Cursor sends "validated" for Gemini names.
        return "auto" if choice == "validated" else choice, "", names
    if choice not in ("any", "required"):
        raise BadRequest("tool_choice", 'must be "auto", "none", "required" or an object that names a tool.')
    if not names:
        raise BadRequest("tool_choice", "requires a tool call, but the request has no `tools`.")
    return "required", "", names


def _chosen_name(choice: JsonObject, names: frozenset[str]) -> str:
    inner = choice.get("function") or choice.get("custom")
    name = as_text((inner if isinstance(inner, dict) else choice).get("name"))
    if name not in names:
        raise BadRequest("tool_choice", f"names {to_text(name[:128])}, which is not among the request's `tools`.")
    return name


def _read_parameters(body: JsonObject, profile: Profile, model: str) -> JsonObject:
    """The remaining fields, checked. Those that we do not know pass through."""
    parameters = {name: value for name, value in body.items() if name not in _READ_ELSEWHERE}
    for name, unwanted, word in profile.dropped_parameters:
        if word in model.lower() and unwanted in (None, parameters.get(name)):
            parameters.pop(name, None)
    for name, value in parameters.items():
        if is_deeper_than(value, MAX_JSON_DEPTH):
            raise BadRequest(name[:64], f"is nested more than {MAX_JSON_DEPTH} levels deep.")
    if _whole_number(parameters, "n") not in (None, 1):
        raise BadRequest("n", "must be 1: one request gives one answer. Send a request for each.")
    if "audio" in (optional(parameters, "modalities", list) or ()):
        raise BadRequest("modalities", "asks for audio, and these models write only text.")
    for name, kind in (("parallel_tool_calls", bool), ("user_id", str)):
        optional(parameters, name, kind)  # This only checks the type.
    _mend_sampling(parameters)
    _mend_token_limit(parameters)
    _mend_stop(parameters)
    return parameters


def _whole_number(parameters: JsonObject, name: str) -> int | None:
    value = parameters.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or value != int(value):
        raise BadRequest(name, "must be a whole number.")
    parameters[name] = int(value)
    return int(value)


def _mend_sampling(parameters: JsonObject) -> None:
    for name, (lowest, highest) in _RANGES.items():
        value = parameters.get(name, lowest)
        if type(value) not in (int, float) or not lowest <= value <= highest:
            raise BadRequest(name, f"must be a number from {lowest} to {highest}.")
    if (seed := _whole_number(parameters, "seed")) is not None:
        parameters["seed"] = seed % 2**63
    alternatives = _whole_number(parameters, "top_logprobs") or 0
    if not 0 <= alternatives <= 20:
        raise BadRequest("top_logprobs", "must be from 0 to 20.")
    if not optional(parameters, "logprobs", bool) and parameters.pop("top_logprobs", 0):
        parameters.update(logprobs=True, top_logprobs=alternatives)


def _mend_token_limit(parameters: JsonObject) -> None:
    # Every provider reads the older name, and some silently ignore the newer one.
    name = "max_completion_tokens" if "max_completion_tokens" in parameters else "max_tokens"
    limit = _whole_number(parameters, name)
    parameters.pop("max_completion_tokens", None)
    parameters.pop("max_tokens", None)
    if limit is None or limit == -1:  # Clients of local models write -1 for no limit.
        return
    if limit < 1:
        raise BadRequest(name, "must be at least 1.")
    parameters["max_tokens"] = limit


def _mend_stop(parameters: JsonObject) -> None:
    stop = parameters.pop("stop", [])
    strings = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(string, str) for string in strings):
        raise BadRequest("stop", "must be a string or an array of strings.")
    strings = list(dict.fromkeys(filter(None, strings)))
    if strings:
        parameters["stop"] = strings if isinstance(stop, list) else stop


def _read_response_format(body: JsonObject) -> JsonObject | None:
    wanted = optional(body, "response_format", dict) or {"type": "text"}
    if wanted.get("type") not in ("text", "json_object", "json_schema"):
        raise BadRequest("response_format.type", "must be text, json_object or json_schema.")
    if wanted["type"] != "json_schema":
        return {"type": "json_object"} if wanted["type"] == "json_object" else None
    details = wanted.get("json_schema", wanted)
    if not isinstance(details, dict):
        raise BadRequest("response_format.json_schema", "must be an object.")
    return {"type": "json_schema", "json_schema": {name: value for name, value in details.items() if name != "type"}}
