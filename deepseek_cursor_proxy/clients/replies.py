"""What clients read: a stream of chunks, one whole completion, an error, or the list of models.

Chunks are built afresh in the strictest form that clients need: the role once, no nulls in a delta, an index on every
call, a finish reason, and the model's name as it was asked for.
"""

import secrets
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted

from ..chat import Call, CallPiece, Delta, Profile, Reply
from ..errors import ProxyError
from ..models.names import ModelInfo
from ..models.plan import Plan
from ..system.jsontext import JsonObject, to_ascii
from . import custom_tools
from .mirror import Mirror, TagBreaker

_HIDDEN = (401, 429)  # For these, and for any 5xx, Cursor shows words of its own.


class StreamWriter:
    """Writes each delta as server-sent events, with the mirror, and with tools under the client's own names."""

    def __init__(self, plan: Plan) -> None:
        request, profile = plan.request, plan.request.profile
        self._plan = plan
        self._mirror = Mirror(request.mirror) if request.mirror else None
        self._tag_breaker = TagBreaker() if profile.breaks_on_tags else None
        self._has_usage_chunk = request.wants_usage or profile.reads_usage_chunk
        self._empty_texts = {"reasoning_content": "", "content": ""} if profile.needs_both_texts else {}
        self._unwrappers: dict[int, custom_tools.Unwrapper] = {}
        self._envelope: JsonObject = {}  # The first delta supplies it.
        self._chunk_start = ""

    def write(self, delta: Delta, plan: Plan, notices: Sequence[str] = ()) -> str:
        """What to send for this delta of this plan's model, after these lines of ours. It may be nothing."""
        told = "".join(map(self._mirror.tell, notices)) if notices and self._mirror else ""
        events = ""
        if plan is not self._plan or not self._envelope:
            if not (told or delta.has_output):
                return ""
            events = self._begin(delta, plan)
        if told:
            events += self._text_event("", told, None)
        reasoning, text = delta.reasoning, delta.text
        if self._mirror:
            mirrored = self._mirror.show(reasoning) if reasoning else ""
            text = (mirrored + self._mirror.close() + text) if text or delta.calls or delta.finish else mirrored
        if reasoning and self._tag_breaker:
            reasoning = self._tag_breaker.broken(reasoning)
        if reasoning or text:
            events += self._text_event(reasoning, text, delta.logprobs)
        if delta.extras:
            events += self._event(delta.extras)
        for piece in delta.calls:
            events += self._call_event(piece)
        if delta.finish:
            events += self._finish_events(delta)
        return events

    def break_off(self, words: str) -> str:
        """What to send ahead of an error with these words. A mirror that is left open would swallow it."""
        events = self.write(Delta(), self._plan, [words])
        closer = self._mirror.close() if self._mirror else ""
        return events + self._event({"content": closer}) if closer else events

    def end(self, reply: Reply) -> str:
        if reply.usage and self._has_usage_chunk:
            return f'{self._chunk_start}[],"usage":{to_ascii(reply.usage)}}}\n\ndata: [DONE]\n\n'
        return "data: [DONE]\n\n"

    def _begin(self, delta: Delta, plan: Plan) -> str:
        """An attempt's first delta has come. Only the model's name can differ from the attempt before."""
        is_first = not self._envelope
        self._plan = plan
        self._envelope = _envelope(self._envelope or delta.envelope or {}, plan, "chat.completion.chunk")
        # The envelope is left open, without its closing brace, so that each chunk can add its choices.
        self._chunk_start = f'data: {to_ascii(self._envelope)[:-1]},"choices":'
        return self._event({"role": "assistant", "content": ""}) if is_first else ""

    def _text_event(self, reasoning: str, text: str, logprobs: object) -> str:
        """This runs for every token. With the JSON encoder, the proxy would be at its limit for CPU a chunk."""
        fields = [f'"reasoning_content":{quoted(reasoning)}'] if reasoning or self._empty_texts else []
        if text or self._empty_texts:
            fields.append(f'"content":{quoted(text)}')
        rest = f',"logprobs":{to_ascii(logprobs)}' if logprobs else ""
        return f'{self._chunk_start}[{{"index":0,"delta":{{{",".join(fields)}}},"finish_reason":null{rest}}}]}}\n\n'

    def _event(self, fields: JsonObject, finish: str | None = None, usage: object = None) -> str:
        choice = {"index": 0, "delta": self._empty_texts | fields, "finish_reason": finish}
        rest = f',"usage":{to_ascii(usage)}' if usage else ""
        return f"{self._chunk_start}[{to_ascii(choice)}]{rest}}}\n\n"

    def _call_event(self, piece: CallPiece) -> str:
        function = {}
        if piece.name or piece.id:  # Clients expect a name on the first piece, even if it is still to come.
            function["name"] = self._plan.tools.client_names.get(piece.name, piece.name)
            if piece.name in self._plan.tools.custom:
                self._unwrappers[piece.position] = custom_tools.Unwrapper()
        unwrapper = self._unwrappers.get(piece.position)
        function["arguments"] = unwrapper.feed(piece.arguments) if unwrapper else piece.arguments
        identity = {"id": piece.id, "type": "function"} if piece.id else {}
        fields: JsonObject = {"tool_calls": [{"index": piece.position, **identity, "function": function}]}
        if self._plan.request.is_legacy and piece.position == 0:
            fields["function_call"] = function
        return self._event(fields)

    def _finish_events(self, delta: Delta) -> str:
        rests = {position: unwrapper.finish() for position, unwrapper in self._unwrappers.items()}
        self._unwrappers.clear()
        events = "".join(
            self._call_event(CallPiece(position, "", "", rest)) for position, rest in rests.items() if rest
        )
        usage = None if self._has_usage_chunk else delta.usage
        return events + self._event({}, finish=_finish_reason(delta.finish, self._plan), usage=usage)


class WholeWriter:
    """Writes one `chat.completion` at the end. It has no mirror, because programs read it and not people."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def write(self, delta: Delta, plan: Plan, notices: Sequence[str] = ()) -> str:
        self._plan = plan
        return ""

    def end(self, reply: Reply) -> str:
        plan, turn = self._plan, reply.turn()
        message: JsonObject = {"role": "assistant", "content": turn.text, **reply.extras}
        if turn.calls:
            message["tool_calls"] = [self._client_call(call).as_json() for call in turn.calls]
            if plan.request.is_legacy:
                message["function_call"] = message["tool_calls"][0]["function"]
        whole = _envelope(reply.envelope, plan, "chat.completion")
        finish = _finish_reason(reply.finish, plan)
        whole["choices"] = [{"index": 0, "message": message, "logprobs": reply.logprobs, "finish_reason": finish}]
        if reply.usage:
            whole["usage"] = reply.usage
        if plan.thinking.enabled and plan.request.wants_metadata:
            whole["cursor_metadata"] = _thinking_metadata(reply, turn.reasoning or "", turn.text)
        elif turn.reasoning or (plan.thinking.enabled and plan.request.profile.needs_both_texts):
            message["reasoning_content"] = turn.reasoning
        if plan.request.session_id:
            whole.setdefault("cursor_metadata", {})["session_id"] = plan.request.session_id
        return to_ascii(whole)

    def _client_call(self, call: Call) -> Call:
        arguments = custom_tools.unwrap(call.arguments) if call.name in self._plan.tools.custom else call.arguments
        return Call(call.id, self._plan.tools.client_names.get(call.name, call.name), arguments)


Writer = StreamWriter | WholeWriter


def writer_for(plan: Plan) -> Writer:
    return StreamWriter(plan) if plan.request.stream else WholeWriter(plan)


def _envelope(source: JsonObject, plan: Plan, kind: str) -> JsonObject:
    envelope = {
        "id": source.get("id") or f"chatcmpl-{secrets.token_hex(16)}",
        "object": kind,
        "created": source.get("created") or int(time.time()),
        "model": plan.label if plan.is_fallback else plan.request.asked_model or plan.label,
    }
    if source.get("system_fingerprint"):
        envelope["system_fingerprint"] = source["system_fingerprint"]
    return envelope


def _finish_reason(finish: str, plan: Plan) -> str:
    return "function_call" if finish == "tool_calls" and plan.request.is_legacy else finish


def _thinking_metadata(reply: Reply, thinking: str, text: str) -> JsonObject:
    duration_ms = round((time.monotonic() - reply.started_at) * 1000)
    # DeepSeek does not time its thinking, so there the time is the thinking's share of what was written.
    estimate = round(duration_ms * len(thinking) / (len(thinking) + len(text) or 1))
    return {"thinking": thinking, "thinking_duration_ms": reply.thinking_ms or estimate, "duration_ms": duration_ms}


def error_json(error: ProxyError, profile: Profile) -> tuple[int, JsonObject]:
    """The status and the body with which this client will show the error's own words."""
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": error.message, "type": kind, "param": None, "code": error.code, **error.fields}
    is_hidden = error.status >= 500 or error.status in _HIDDEN or error.code == "daily_budget"
    if not (profile.hides_errors and is_hidden):
        return error.status, {"error": details}
    # Only a 400 is known to be shown as it is, and Cursor takes even that for a rate limit if it has these words.
    message = error.message.replace("overloaded_error", "overloaded").replace("rate_limit_error", "rate limit")
    kind = "invalid_request_error"
    return 400, {"error": {"message": f"{message} (HTTP {error.status})", "type": kind, "param": None, "code": kind}}


def model_json(model: ModelInfo) -> JsonObject:
    item: JsonObject = {"id": model.id, "object": "model", "created": 0, "owned_by": model.maker}
    # Cursor's local build fills its picker from these.
    known = {
        "context_length": model.window or None,
        "max_output_tokens": model.max_output or None,
        "output_modalities": ["text"],
        "supports_tool_use": model.uses_tools,
        "supports_streaming": True,
        "supports_reasoning": model.thinks,
        "supports_vision": model.takes_images,
    }
    item["api_types"] = ["chat_completions"]
    item["capabilities"] = {name: value for name, value in known.items() if value is not None}
    if model.window:
        item["context_length"] = model.window
    if model.parameters is not None:
        item["cursor_parameters"] = [
            {
                "id": parameter.id,
                "display_name": parameter.display_name,
                "values": [{"value": value, "display_name": name} for value, name in parameter.values.items()],
            }
            for parameter in model.parameters
        ]
    return item
