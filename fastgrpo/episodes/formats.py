"""How each family of models writes a turn: where its thought is, and how it calls a tool.

A format turns the tokens of a turn into a `Reply`. To support another family, subclass one here.
"""

import copy
import importlib
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from jinja2 import TemplateError

from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.chat import DUMMY_USER, MARK, Chat, dummy_call
from fastgrpo.episodes.types import Message
from fastgrpo.util import thinking
from fastgrpo.util.replies import Reply, assistant_message, read_message

Schemas = Sequence[Mapping[str, Any]]  # the tools, as the chat template gets them

_TAIL = 12  # tokens at the end of a prompt, which hold the tag if it opens a thought
_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE_CALL = re.compile(r'\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]+",\s*"parameters"')


class Turn(NamedTuple):
    """A turn of the model's, before it is parsed."""

    context: TokenIds  # all that came before it
    ids: TokenIds
    text: str  # decoded, and cut at a stop string
    opened: str | None  # the tag, if the prompt or the template opened a thought for it


class ReplyFormat:
    """Text with thoughts between tags, and no tool calls."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def parse(self, turn: Turn, schemas: Schemas = ()) -> Reply:
        return read_message(assistant_message(turn.text), turn.opened, turn.ids)

    def opened_by(self, context: Sequence[int]) -> str | None:
        """The tag with which these tokens end, if it opens a thought."""
        return thinking.opened_by(self._chat.tokenizer.decode(context[-_TAIL:]))

    def closing(self, text: str, opened: str | None) -> str:
        """The text that ends the thought in which an unfinished turn stands, if it is in one."""
        tag = thinking.split(text, opened).unclosed
        if tag is None:
            return ""
        return f"\n{thinking.TAGS[tag]}\n\n"

    def has_hidden_tags(self, ids: Sequence[int]) -> bool:
        """Whether plain decoding would drop a thought's tags, because they are special tokens."""
        return not self._special_tags.keys().isdisjoint(ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens, but for the tags around a thought."""
        tags = self._special_tags
        pieces: list[str] = []
        for is_tag, run in groupby(ids, key=lambda token: token in tags):
            if is_tag:
                pieces += [tags[token] for token in run]
            else:
                pieces.append(self._chat.tokenizer.decode(list(run), skip_special_tokens=True))
        return "".join(pieces)

    @cached_property
    def _special_tags(self) -> dict[int, str]:
        return {
            index: token.content
            for index, token in self._chat.tokenizer.added_tokens_decoder.items()
            if token.special and token.content in thinking.ALL_TAGS
        }


class ToolFormat(ReplyFormat, ABC):
    """A format with tool calls. As in TRL, a message has its thought and calls under own keys."""

    def parse(self, turn: Turn, schemas: Schemas = ()) -> Reply:
        """If a call is malformed, the reply is the plain text, with a `call_error`."""
        plain = super().parse(turn)
        try:
            message = self._message(turn, schemas)
        except ValueError as error:
            return plain._replace(call_error=str(error))
        reply = read_message(message, token_ids=turn.ids)
        return reply._replace(text=turn.text, is_thought_open=plain.is_thought_open)

    @abstractmethod
    def _fields(self, turn: Turn, schemas: Schemas) -> Message:
        """The turn's `content`, and its `reasoning_content` and `tool_calls` if it has them."""

    def _message(self, turn: Turn, schemas: Schemas) -> Message:
        try:
            fields = self._fields(turn, schemas)
            calls = [_standard_call(call) for call in fields.pop("tool_calls", None) or ()]
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError("It is not an object with a name and arguments.") from error
        if not all(isinstance(call["function"]["name"], str) for call in calls):
            raise ValueError("The tool's name is not text.")

        message = {"role": "assistant", **fields}
        message["content"] = fields.get("content") or ""
        if calls:
            message["tool_calls"] = calls
        return message


class CallsInText(ToolFormat):
    """A format whose calls stand in the text that follows the thought."""

    @abstractmethod
    def split_calls(self, answer: str, schemas: Schemas) -> tuple[str, list[Any]]:
        """The answer's prose and its calls. Raises ValueError if a call is malformed."""

    def _fields(self, turn: Turn, schemas: Schemas) -> Message:
        ids = turn.ids
        if ids[-1] in self._chat.endings:
            ids = ids[:-1]
        parts = thinking.split(self._chat.tokenizer.decode(ids), turn.opened)
        content, calls = self.split_calls(parts.answer, schemas)
        fields = {"content": content.strip(), "tool_calls": calls}
        if parts.thought:
            fields["reasoning_content"] = parts.thought
        return fields


class TaggedJson(CallsInText):
    """Qwen2.5, Qwen3 and others: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"""

    def split_calls(self, answer: str, schemas: Schemas) -> tuple[str, list[Any]]:
        calls = [json.loads(block) for block in _BLOCK.findall(answer)]
        return _BLOCK.sub("", answer), calls


class TaggedXml(CallsInText):
    """Qwen3.5 and Qwen3-Coder.

    <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    """

    def split_calls(self, answer: str, schemas: Schemas) -> tuple[str, list[Any]]:
        functions = [schema["function"] for schema in schemas]
        declared = {each["name"]: each["parameters"]["properties"] for each in functions}
        calls = []
        for block in _BLOCK.findall(answer):
            found = _FUNCTION.fullmatch(block)
            if not found:
                raise ValueError("It has no whole <function=...> element.")
            name, body = found.groups()
            arguments = self._arguments(body, declared.get(name, {}))
            calls.append({"name": name, "arguments": arguments})
        return _BLOCK.sub("", answer), calls

    def _arguments(self, body: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Values are written without quotes, so only the tool's schema says which are text."""
        arguments: dict[str, Any] = dict(_PARAMETER.findall(body))
        for name, text in arguments.items():
            if parameters.get(name, {}).get("type") == "string":
                continue
            if text in ("True", "False"):
                text = text.lower()
            with suppress(ValueError):
                arguments[name] = json.loads(text)
        return arguments


class BareJson(CallsInText):
    """Llama 3: {"name": "add", "parameters": {"a": 1}}"""

    def split_calls(self, answer: str, schemas: Schemas) -> tuple[str, list[Any]]:
        found = _BARE_CALL.search(answer)
        if not found:
            return answer, []
        prose = answer[: found.start()].replace("<|python_tag|>", "")
        call = json.loads(answer[found.start() :])
        return prose, [{"name": call["name"], "arguments": call["parameters"]}]


class ResponseTemplate(ToolFormat):
    """Any format that the tokenizer's `response_template` describes. transformers parses it."""

    def __init__(self, chat: Chat, tokenizer: Any) -> None:
        super().__init__(chat)
        self._tokenizer = tokenizer

    def _fields(self, turn: Turn, schemas: Schemas) -> Message:
        parse = self._tokenizer.parse_response
        # Older releases of transformers take neither the prefix nor the tools.
        accepted = inspect.signature(parse).parameters
        offered = {"prefix": list(turn.context), "tools": list(schemas)}
        options = {name: value for name, value in offered.items() if name in accepted}
        fields = parse(list(turn.ids), **options)
        content = fields.get("content") or ""
        return fields | {"content": content.removesuffix(self._tokenizer.eos_token or "")}


def tool_format(chat: Chat) -> ToolFormat:
    """The tokenizer's own `response_template`, or else one of our formats, or else TRL's.

    One of ours is chosen if it can read back a call that the chat template has written.
    """
    example = _example_call(chat)
    if _has_response_template(chat.tokenizer):
        return ResponseTemplate(chat, chat.tokenizer)
    expected = [call["function"] for call in dummy_call("look")["tool_calls"]]
    for candidate in (TaggedJson(chat), TaggedXml(chat), BareJson(chat)):
        with suppress(ValueError):
            _, calls = candidate.split_calls(example, schemas=())
            if calls == expected:
                return candidate
    return ResponseTemplate(chat, _with_template_from_trl(chat))


def _standard_call(call: Message) -> Message:
    function = call.get("function", call)
    name = function["name"]
    arguments = function.get("arguments") or {}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _example_call(chat: Chat) -> str:
    """A call as the template writes it."""
    result = {"role": "tool", "name": "look", "content": MARK}
    try:
        result_ids = chat.ids_between_turns([result], is_closed=True)
        conversation = chat.render([DUMMY_USER, dummy_call("look")])
    except (TemplateError, TypeError, ValueError):
        result_ids = ()
        conversation = ""
    _, _, text = conversation.rpartition(DUMMY_USER["content"])
    if MARK not in text or MARK not in chat.tokenizer.decode(result_ids):
        raise ValueError(
            "This model's chat template cannot write a tool call and its result. Use a model that "
            "was trained with tools, such as Qwen3, or pass the task as environment=, which works "
            "with any chat template."
        )
    endings = "|".join(re.escape(chat.tokenizer.decode([token])) for token in chat.endings)
    return re.sub(rf"({endings})\s*$", "", text)


def _has_response_template(tokenizer: Any) -> bool:
    if not hasattr(tokenizer, "parse_response"):
        return False
    return any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))


def _with_template_from_trl(chat: Chat) -> Any:
    """A copy of the tokenizer. TRL knows the formats of more families, such as gpt-oss and GLM."""
    tokenizer = copy.copy(chat.tokenizer)
    tokenizer.chat_template = chat.template_kwargs.get("chat_template", tokenizer.chat_template)
    try:
        return importlib.import_module("trl.chat_template_utils").add_response_schema(tokenizer)
    except (ImportError, ValueError):
        raise ValueError(
            "fastgrpo cannot read tool calls in this chat template's format. Install a recent TRL, "
            "which knows more formats, or set tokenizer.response_template as transformers' guide "
            "to response parsing describes."
        ) from None
