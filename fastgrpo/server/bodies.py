"""What the two protocols share in reading a request. Nothing that would change a reply is ignored."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from fastgrpo.server.calls import TRAINED, ApiError

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")
# These are about OpenAI's billing and storage.
_WITHOUT_EFFECT = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_AS_GOOD_AS_GREEDY = 1e-5  # A lower temperature could overflow, which would fail every call.
_TEXT_PARTS = ("text", "input_text", "output_text")


def _joined(content: object) -> object:
    """A message's content is text, or a list of parts."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError(f"a part has the type {kind!r:.40}, and this server takes only text")
        texts.append(part["text"])
    return "".join(texts)


Text = Annotated[str, BeforeValidator(_joined)]
Count = Annotated[int, Field(ge=1)]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def schema_for_template(self) -> dict[str, Any]:
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = TRAINED
    stream: bool = False
    stream_options: dict[str, Any] = {}
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: int | None = None

    def sampling(self) -> dict[str, Any]:
        sampling = self.model_dump(include=set(_SAMPLING), exclude_none=True)
        if min(sampling.get("temperature", 1), sampling.get("top_p", 1)) < _AS_GOOD_AS_GREEDY:
            sampling["temperature"] = 0.0
        return sampling

    def offered(self, functions: Sequence[Function]) -> list[dict[str, Any]]:
        if self.tool_choice == "none":
            return []
        return [function.schema_for_template() for function in functions]


AnyBody = TypeVar("AnyBody", bound=Body)


def read(data: bytes, kind: type[AnyBody], harmless: Mapping[str, Sequence[Any]]) -> AnyBody:
    """`harmless` has parameters that are not implemented, with the values that ask for nothing."""
    try:
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    fields = {}
    for name, value in given.items():
        if not (value is None or name in _WITHOUT_EFFECT or value in harmless.get(name, ())):
            fields[name] = value
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    param = ".".join(map(str, first["loc"]))[:200]
    if first["type"] == "extra_forbidden":
        message = f"This server cannot honour {param}={first['input']!r:.80}. Leave it out."
        return ApiError(message, param=param, code="unsupported_parameter")
    reason = first["msg"].removeprefix("Value error, ")
    return ApiError(f"{param} is not valid: {reason:.300}.", param=param, code="invalid_value")
