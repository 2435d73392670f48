"""An agent in the bridge, and one run of it: the bridge's events as Deltas."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...chat import Delta, Deltas
from ...errors import ProxyError, UpstreamError
from ...outcome import Attempt
from ...system.cancellation import Cancellation
from ...system.jsontext import JsonObject, as_text, member, members
from . import confinement, rpc
from .answer import Answer
from .process import Bridge


class Agent(NamedTuple):
    """One conversation, which its bridge stores until it is deleted."""

    bridge: Bridge
    id: str
    model: str = ""  # The catalogue's name for its model, which may have been asked for by a short one.

    @classmethod
    def create(cls, bridge: Bridge, api_key: str, model: JsonObject) -> "Agent":
        """This cannot be cancelled, because an agent whose id we never learn could not be deleted."""
        options = confinement.agent_options(bridge.workspace, api_key, model)
        reply = bridge.call("SdkAgentService/CreateAgent", {"options": options})
        return cls(bridge, as_text(reply.get("agentId")), as_text(member(reply, "model").get("id")))

    @property
    def is_lost(self) -> bool:
        return self.bridge.has_ended.is_set()

    def cancel(self, run_id: str) -> None:
        self._clean_up("CancelRun", {"runId": run_id})

    def delete(self) -> None:
        self._clean_up("CloseAgent", {"agentId": self.id})
        self._clean_up("DeleteAgent", {"agentId": self.id, "options": {"cwd": str(self.bridge.workspace)}})

    def _clean_up(self, method: str, message: JsonObject) -> None:
        if not self.is_lost:  # A bridge that has ended leaves no runs or agents behind.
            with suppress(UpstreamError):
                self.bridge.call(f"SdkAgentService/{method}", message)


class Run:
    """One message to an agent, and its answer. A run that is not read to its end is cancelled."""

    def __init__(self, agent: Agent, attempt: Attempt) -> None:
        self.answer: str | None = None  # It is set once the run has finished well.
        self._agent = agent
        self._attempt = attempt
        request, stop = attempt.plan.request, attempt.plan.request.parameters.get("stop", [])
        self._answer = Answer([stop] if isinstance(stop, str) else stop, bool(request.response_format), request.stream)
        self._has_thought = False  # Since the last text.
        self._shows_thinking = attempt.plan.thinking.enabled
        self._run_id = ""
        self._has_result = False
        self._has_text = False
        self._usage: JsonObject = {}
        self._last_status = ""

    def ask(self, message: JsonObject, options: JsonObject, cancellation: Cancellation) -> Deltas:
        request = {"agentId": self._agent.id, "message": message, "options": options}
        # Only CancelRun stops a run, and it needs the id from the first event. So an abort waits for that.
        reading = Cancellation(cancellation.interval)

        def abort_reading() -> None:
            if self._run_id:
                reading.cancel(UpstreamError("The run was cancelled."))

        self._attempt.is_accepted = True
        try:
            with (
                cancellation.woken_by(abort_reading),
                self._agent.bridge.stream("SdkAgentService/Send", request, reading) as exchange,
            ):
                yield from self._read(rpc.read_frames(exchange.blocks()), cancellation)
        except ProxyError:
            cancellation.check()
            self._attempt.is_accepted = self._has_text or self._has_thought
            raise
        finally:
            if self._run_id and not self._has_result:
                self._agent.cancel(self._run_id)

    def _read(self, frames: Iterable[JsonObject], cancellation: Cancellation) -> Deltas:
        for frame in frames:
            event = member(member(frame, "sdkMessage"), "message")
            self._run_id = self._run_id or as_text(event.get("run_id"))
            cancellation.check()
            if "result" in frame:
                self._has_result = True
                yield self._finish(member(frame, "result"))
                return
            if delta := self._delta(event):
                yield delta
            elif event:
                cancellation.note_progress()
            # A session's run goes on to its end, because only then does its agent keep the turn.
            if self._answer.has_stopped and not self._attempt.plan.request.session_id:
                yield Delta(text=self._answer.end("")[1], finish="stop")
                return
        raise UpstreamError("Cursor's bridge ended the run without a result. Send the message again.")

    def _delta(self, event: JsonObject) -> Delta | None:
        kind = event.get("type")
        self._has_thought = self._has_thought or kind == "thinking"
        if kind == "thinking" and self._shows_thinking:
            return Delta(reasoning=as_text(event.get("text")), thinking_ms=_number(event.get("thinking_duration_ms")))
        if kind == "assistant":  # This is a delta, though it has the shape of a whole message.
            text = "".join(as_text(part.get("text")) for part in members(member(event, "message"), "content"))
            text, self._has_text, self._has_thought = self._answer.add(text, self._has_thought), True, False
            return Delta(text=text) if text else None
        if kind == "tool_call":
            raise UpstreamError(
                "The model tried to use a tool, which this server does not allow. The run was ended.", transient=False
            )
        if kind == "usage":
            self._usage = member(event, "usage")
        if kind == "status":
            self._last_status = as_text(event.get("message"))
        return None

    def _finish(self, frame: JsonObject) -> Delta:
        result = member(frame, "result")
        status = as_text(frame.get("status")).removeprefix("RUN_LIFECYCLE_STATUS_")
        if status != "FINISHED":  # Only this status tells a failed run from a good one.
            message = as_text(result.get("errorMessage")) or self._last_status or f"the run ended as {status}"
            code = re.match(r"\[(\w+)\]", message)
            error = rpc.failure(code[1] if code else "", message)
            if error.cause == "quota":  # The bridge has tried four times already, and OpenAI's SDKs would triple that.
                error.headers["x-should-retry"] = "false"
            raise error
        if not (self._has_text or result.get("result")):
            raise UpstreamError("Cursor's model gave an empty answer. Send the message again.")
        self.answer, rest = self._answer.end(as_text(result.get("result")))
        return Delta(text=rest, finish="stop", usage=_openai_usage(self._usage or member(result, "usage")))


def _number(value: object) -> int:
    """The bridge writes 64-bit integers as strings."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,15}", str(value)) else 0


def _openai_usage(usage: JsonObject) -> JsonObject | None:
    if not usage:
        return None
    prompt, completion = _number(usage.get("inputTokens")), _number(usage.get("outputTokens"))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": _number(usage.get("cacheReadTokens"))},
        "completion_tokens_details": {"reasoning_tokens": _number(usage.get("reasoningTokens"))},
    }
