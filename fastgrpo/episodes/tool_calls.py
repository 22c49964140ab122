"""Finds the tool calls in a turn. Each family of models writes them in its own way, which its template shows."""

import copy
import importlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from fastgrpo.episodes.chat import DUMMY_USER, MARK, Chat, dummy_call
from fastgrpo.episodes.transcript import Turn
from fastgrpo.episodes.types import Message
from fastgrpo.util import thinking

Schemas = Sequence[Mapping[str, Any]]  # the tools, as the chat template gets them
# Splits an answer into its prose and its calls. It raises ValueError if a call is malformed.
Format = Callable[[str, Schemas], tuple[str, list[Any]]]

_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def _tagged_json(answer: str, _: Schemas) -> tuple[str, list[Any]]:
    """Qwen2.5, Qwen3 and others: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"""
    return _BLOCK.sub("", answer), [json.loads(block) for block in _BLOCK.findall(answer)]


def _tagged_xml(answer: str, schemas: Schemas) -> tuple[str, list[Any]]:
    """Qwen3.5 and Qwen3-Coder: <tool_call><function=add><parameter=a>1</parameter></function></tool_call>"""
    declared = {
        schema["function"]["name"]: schema["function"]["parameters"]["properties"]
        for schema in schemas
    }
    calls = []
    for block in _BLOCK.findall(answer):
        if not (found := _FUNCTION.fullmatch(block)):
            raise ValueError("It has no whole <function=...> element.")
        arguments: dict[str, Any] = dict(_PARAMETER.findall(found[2]))
        for name, text in arguments.items():
            if declared.get(found[1], {}).get(name, {}).get("type") != "string":
                with suppress(ValueError):
                    arguments[name] = json.loads(
                        text.lower() if text in ("True", "False") else text
                    )
        calls.append({"name": found[1], "arguments": arguments})
    return _BLOCK.sub("", answer), calls


def _bare_json(answer: str, _: Schemas) -> tuple[str, list[Any]]:
    """Llama 3: {"name": "add", "parameters": {"a": 1}}"""
    if not (
        found := re.search(
            r'\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]+",\s*"parameters"', answer
        )
    ):
        return answer, []
    call = json.loads(answer[found.start() :])
    return answer[: found.start()].replace("<|python_tag|>", ""), [
        {"name": call["name"], "arguments": call["parameters"]}
    ]


class CallParser:
    """It uses the tokenizer's own `response_template` if there is one, else a format above, and else TRL's."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._tokenizer, self._format = chat, chat.tokenizer, None
        example = _example_call(chat)
        if not _parses_responses(self._tokenizer):
            self._format = next(_formats_of(example), None)
            self._tokenizer = self._tokenizer if self._format else _with_template_from_trl(chat)

    def message(self, turn: Turn, schemas: Schemas) -> Message:
        """The turn with `content`, and with `reasoning_content` and `tool_calls` if it has them.

        It raises ValueError if a call is malformed.
        """
        try:
            message = self._parsed(turn, schemas)
            functions = [
                call.get("function", call) for call in message.pop("tool_calls", None) or ()
            ]
            calls = [
                {"name": each["name"], "arguments": each.get("arguments") or {}}
                for each in functions
            ]
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError("It is not an object with a name and arguments.") from error
        if not all(isinstance(call["name"], str) for call in calls):
            raise ValueError("The tool's name is not text.")
        listed = (
            {"tool_calls": [{"type": "function", "function": call} for call in calls]}
            if calls
            else {}
        )
        return {"role": "assistant"} | message | {"content": message.get("content") or ""} | listed

    def _parsed(self, turn: Turn, schemas: Schemas) -> Message:
        if self._format is None:
            return self._by_tokenizer(turn, schemas)
        ids = turn.ids[:-1] if turn.ids[-1] in self._chat.endings else turn.ids
        thought, answer, _ = thinking.split(self._tokenizer.decode(ids), turn.open_thought)
        content, calls = self._format(answer, schemas)
        return {"content": content.strip(), "tool_calls": calls} | (
            {"reasoning_content": thought} if thought else {}
        )

    def _by_tokenizer(self, turn: Turn, schemas: Schemas) -> Message:
        """Older releases of transformers take neither the prefix nor the tools."""
        parse = self._tokenizer.parse_response
        taken = inspect.signature(parse).parameters
        options = {"prefix": list(turn.context), "tools": list(schemas)}
        message = parse(
            list(turn.ids), **{name: value for name, value in options.items() if name in taken}
        )
        return message | {
            "content": (message.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
        }


def _example_call(chat: Chat) -> str:
    """A call as the template writes it."""
    try:
        result = chat.reply_ids([{"role": "tool", "name": "look", "content": MARK}], is_closed=True)
        text = chat.render([DUMMY_USER, dummy_call("look")]).rpartition(DUMMY_USER["content"])[2]
    except (TemplateError, TypeError, ValueError):
        result, text = (), ""
    if MARK not in text or MARK not in chat.tokenizer.decode(result):
        raise ValueError(
            "This model's chat template cannot write a tool call and its result. Use a model that was trained with "
            "tools, such as Qwen3, or pass the task as environment=, which works with any chat template."
        )
    endings = "|".join(re.escape(chat.tokenizer.decode([token])) for token in chat.endings)
    return re.sub(rf"({endings})\s*$", "", text)


def _formats_of(example: str) -> Iterator[Format]:
    for candidate in (_tagged_json, _tagged_xml, _bare_json):
        with suppress(ValueError):
            if candidate(example, ())[1] == [dummy_call("look")["tool_calls"][0]["function"]]:
                yield candidate


def _parses_responses(tokenizer: Any) -> bool:
    has_template = getattr(tokenizer, "response_template", None) or getattr(
        tokenizer, "response_schema", None
    )
    return bool(has_template) and hasattr(tokenizer, "parse_response")


def _with_template_from_trl(chat: Chat) -> Any:
    """TRL knows the formats of more families, such as gpt-oss and GLM. The user's tokenizer stays as it is."""
    tokenizer = copy.copy(chat.tokenizer)
    tokenizer.chat_template = chat.template_kwargs.get("chat_template", tokenizer.chat_template)
    try:
        return importlib.import_module("trl.chat_template_utils").add_response_schema(tokenizer)
    except (ImportError, ValueError):
        raise ValueError(
            "fastgrpo cannot read tool calls in this chat template's format. Install a recent TRL, which knows more "
            "formats, or set tokenizer.response_template as transformers' guide to response parsing describes."
        ) from None
