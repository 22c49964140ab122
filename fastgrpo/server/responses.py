"""OpenAI's protocol at /v1/responses, for text and functions. No response is stored."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from fastgrpo.server import bodies
from fastgrpo.server.calls import BASE, TRAINED, ApiError, Call, FunctionCall, Message, Outcome

_HARMLESS: dict[str, list[Any]] = {
    "background": [False],
    "include": [[]],
    "text": [{}, {"format": {"type": "text"}}],
    "top_logprobs": [0],
    "truncation": ["disabled"],
}


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: bodies.Text


class _FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: bodies.Text


class _Tool(bodies.Function):
    type: Literal["function"]


def _as_items(given: object) -> object:
    """Text stands for a user's message, and a message need not give its type."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in given]


_Item = Annotated[_Message | _FunctionCall | _Result, Field(discriminator="type")]


class _Body(bodies.Body):
    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    tools: Sequence[_Tool] = ()
    max_output_tokens: bodies.Count | None = None


def _messages(instructions: str | None, items: Sequence[_Item]) -> list[Message]:
    """A turn's text and each of its calls are separate items, and become one message."""
    messages = [Message("system", instructions)] if instructions else []
    for item in items:
        if isinstance(item, _Message):
            role = "system" if item.role == "developer" else item.role
            messages.append(Message(role, item.content))
        elif isinstance(item, _Result):
            messages.append(Message("tool", item.output, answers=item.call_id))
        else:
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", ""))
            call = FunctionCall(item.call_id, item.name, item.arguments)
            messages[-1] = replace(messages[-1], tool_calls=[*messages[-1].tool_calls, call])
    return messages


class Response:
    """Reads one request, and writes its response. A thought is left out, as OpenAI's own are."""

    def __init__(self, data: bytes) -> None:
        body = bodies.read(data, _Body, _HARMLESS)
        self.call = Call(
            id=f"resp_{secrets.token_hex(12)}",
            model=BASE if body.model == BASE else TRAINED,
            messages=_messages(body.instructions, body.input),
            tools=body.offered(body.tools),
            allows_several_tool_calls=body.parallel_tool_calls,
            max_tokens=body.max_output_tokens,
            sampling=body.sampling(),
            is_streamed=body.stream,
        )
        self._begun = {
            "id": self.call.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.call.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.tool_choice,
            "tools": [tool.model_dump() for tool in body.tools],
        }
        self._message_id = f"msg_{secrets.token_hex(12)}"
        self._place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        self._numbers = itertools.count()
        self._has_text = False  # The stream has begun its message.

    def whole(self, outcome: Outcome) -> dict[str, Any]:
        said = outcome.message
        status = "incomplete" if outcome.is_cut else "completed"
        output = [_call_item(call) for call in said.tool_calls]
        if said.content or not output:
            output.insert(0, self._message_item(status, [_part(said.content)]))
        response = self._begun | {"status": status, "output": output, "usage": _usage(outcome)}
        if outcome.is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def opening(self) -> Iterator[str]:
        yield self._event("response.created", response=self._begun)
        yield self._event("response.in_progress", response=self._begun)

    def text(self, piece: str) -> Iterator[str]:
        yield from self._begin_the_message()
        yield self._event("response.output_text.delta", **self._place, delta=piece, logprobs=[])

    def ending(self, outcome: Outcome) -> Iterator[str]:
        response = self.whole(outcome)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from self._end_the_message(outcome.message.content)
            else:
                yield from self._function_call(index, item)
            yield self._event("response.output_item.done", output_index=index, item=item)
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> Iterator[str]:
        details = {"code": "server_error", "message": str(error)}
        response = self._begun | {"status": "failed", "error": details}
        yield self._event("response.failed", response=response)

    def _begin_the_message(self) -> Iterator[str]:
        if self._has_text:
            return
        self._has_text = True
        item = self._message_item("in_progress", [])
        yield self._event("response.output_item.added", output_index=0, item=item)
        yield self._event("response.content_part.added", **self._place, part=_part(""))

    def _end_the_message(self, text: str) -> Iterator[str]:
        yield from self._begin_the_message()
        yield self._event("response.output_text.done", **self._place, text=text, logprobs=[])
        yield self._event("response.content_part.done", **self._place, part=_part(text))

    def _function_call(self, index: int, item: dict[str, Any]) -> Iterator[str]:
        begun = item | {"arguments": "", "status": "in_progress"}
        place = {"item_id": item["id"], "output_index": index}
        arguments = item["arguments"]
        yield self._event("response.output_item.added", output_index=index, item=begun)
        yield self._event("response.function_call_arguments.delta", **place, delta=arguments)
        yield self._event(
            "response.function_call_arguments.done", **place, name=item["name"], arguments=arguments
        )

    def _message_item(self, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._message_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": parts,
        }

    def _event(self, kind: str, /, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\ndata: {json.dumps(data)}\n\n"


def _part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _call_item(call: FunctionCall) -> dict[str, Any]:
    return {
        "id": f"fc_{call.id}",
        "type": "function_call",
        "status": "completed",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _usage(outcome: Outcome) -> dict[str, Any]:
    """The protocol requires the details, which are not counted."""
    return {
        "input_tokens": outcome.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": outcome.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
    }
