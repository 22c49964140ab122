"""A call to the model and its outcome, whichever protocol carried them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

TRAINED = "trained"
BASE = "base"  # Any other name means the trained model, so a program need not change its own.


class ApiError(Exception):
    """A call is refused. `param` names the part of the request that is at fault."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


class FunctionCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    thought: str = ""
    tool_calls: Sequence[FunctionCall] = ()
    answers: str = ""  # the id of the call whose result this is
    name: str | None = None


@dataclass(frozen=True)
class Call:
    id: str  # which its response will have
    model: str
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # as chat templates take them
    allows_several_tool_calls: bool = True
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`
    is_streamed: bool = False


@dataclass(frozen=True)
class Outcome:
    message: Message
    is_cut: bool  # at a limit on tokens
    prompt_tokens: int
    completion_tokens: int


# For a streamed call, each piece of its text comes first, and an empty one when it is accepted.
Event = str | Outcome | ApiError


@dataclass(eq=False)
class Pending:
    """A call whose client is waiting. `send` may be called from any thread."""

    call: Call
    send: Callable[[Event], None]
    is_dropped: bool = False  # The client has gone.


class Responder(Protocol):
    """What a key leads to. The server's thread calls it, so it must never block."""

    @property
    def models(self) -> Sequence[str]: ...

    def submit(self, pending: Pending) -> None: ...

    def wake(self) -> None:
        """One of its calls has been dropped."""
