"""OpenAI's protocol at /v1/chat/completions."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from fastgrpo.server import bodies
from fastgrpo.server.calls import BASE, TRAINED, ApiError, Call, FunctionCall, Message, Outcome

_HARMLESS: dict[str, list[Any]] = {
    "n": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}


class _Invocation(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    function: _Invocation


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: bodies.Text = ""
    reasoning_content: bodies.Text = ""
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def neutral(self) -> Message:
        calls = [
            FunctionCall(call.id, call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        role = "system" if self.role == "developer" else self.role
        answers = self.tool_call_id or ""
        return Message(role, self.content, self.reasoning_content, calls, answers, self.name)


class _Tool(BaseModel):
    type: Literal["function"]
    function: bodies.Function


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Body(bodies.Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: Sequence[_Tool] = ()
    max_tokens: bodies.Count | None = None
    max_completion_tokens: bodies.Count | None = None
    stop: Annotated[Sequence[_Stop], BeforeValidator(_as_list), Field(max_length=16)] = ()


class ChatCompletion:
    """Reads one request, and writes its response."""

    def __init__(self, data: bytes) -> None:
        body = bodies.read(data, _Body, _HARMLESS)
        self.call = Call(
            id=f"chatcmpl-{secrets.token_hex(12)}",
            model=BASE if body.model == BASE else TRAINED,
            messages=[message.neutral() for message in body.messages],
            tools=body.offered([tool.function for tool in body.tools]),
            allows_several_tool_calls=body.parallel_tool_calls,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stop,
            sampling=body.sampling(),
            is_streamed=body.stream,
        )
        self._streams_usage = bool(body.stream_options.get("include_usage"))
        self._header = {"id": self.call.id, "created": int(time.time()), "model": self.call.model}

    def whole(self, outcome: Outcome) -> dict[str, Any]:
        said = outcome.message
        message = {"role": "assistant", "content": said.content, **_thought_and_calls(said)}
        if said.tool_calls and not said.content:
            message["content"] = None
        choice = _choice(_finish_reason(outcome), message=message)
        fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(outcome)}
        return self._header | fields

    def opening(self) -> Iterator[str]:
        yield self._chunk([_choice(None, delta={"role": "assistant", "content": ""})])

    def text(self, piece: str) -> Iterator[str]:
        yield self._chunk([_choice(None, delta={"content": piece})])

    def ending(self, outcome: Outcome) -> Iterator[str]:
        rest = _thought_and_calls(outcome.message)
        for index, call in enumerate(rest.get("tool_calls", ())):
            call["index"] = index
        if rest:
            yield self._chunk([_choice(None, delta=rest)])
        yield self._chunk([_choice(_finish_reason(outcome), delta={})])
        if self._streams_usage:
            yield self._chunk([], usage=_usage(outcome))
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[str]:
        yield f"data: {json.dumps(error.body())}\n\n"

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        fields = {"object": "chat.completion.chunk", "choices": choices, **more}
        return f"data: {json.dumps(self._header | fields)}\n\n"


def _choice(finish_reason: str | None, **said: Any) -> dict[str, Any]:
    return {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}


def _thought_and_calls(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if message.thought:
        fields["reasoning_content"] = message.thought
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        fields.setdefault("tool_calls", []).append(entry)
    return fields


def _finish_reason(outcome: Outcome) -> str:
    if outcome.is_cut:
        return "length"
    return "tool_calls" if outcome.message.tool_calls else "stop"


def _usage(outcome: Outcome) -> dict[str, int]:
    return {
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.completion_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
    }
