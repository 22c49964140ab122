"""How each family of models writes a call of a tool. To support another, add it to `SYNTAXES`.

A call is read from its start to its end by its own grammar, so no mark inside an argument counts.
"""

import ast
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Schemas = Sequence[Mapping[str, Any]]  # the tools, as the chat template gets them

_NAME = r"(?P<name>[^\s<>\[\]{}\"\uff5c]+)"
_JSON = json.JSONDecoder(strict=False)  # A model often breaks a line inside a string.
_UNESCAPED = re.compile(r"""=(['"])(.*?)\1(?=, \w+=|\)\]\s*\Z|\), \w+\()""", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Syntax(ABC):
    """Its fields are regular expressions."""

    start: str  # the mark with which a call begins
    head: str  # what stands between that and the arguments. It may have a group `name`.
    end: str  # what follows the arguments. The end of the turn will do in its place.

    def read(self, text: str, place: int, schemas: Schemas) -> tuple[list[Any], int]:
        """The calls whose `start` ends at `place`, and where they end. It raises ValueError."""
        head = re.compile(rf"\s*{self.head}").match(text, place)
        if not head:
            raise ValueError("It does not begin with a tool's name.")
        calls, place = self._calls(text, head, schemas)
        end = re.compile(self._ending).match(text, place)
        if not end:
            raise ValueError("It does not end after its arguments.")
        return calls, end.end()

    @property
    def _ending(self) -> str:
        return rf"\s*(?:{self.end}|\Z)"

    @abstractmethod
    def _calls(self, text: str, head: re.Match[str], schemas: Schemas) -> tuple[list[Any], int]:
        """The calls, and where their arguments end."""


@dataclass(frozen=True)
class Json(Syntax):
    """The arguments in JSON after a name, or else an object or a list of objects that have both."""

    arguments_key: str = "arguments"

    def _calls(self, text: str, head: re.Match[str], schemas: Schemas) -> tuple[list[Any], int]:
        value, end = _JSON.raw_decode(text, head.end())
        if "name" in head.groupdict():
            return [{"name": head["name"], "arguments": value}], end
        objects = value if isinstance(value, list) else [value]
        return [each | {"arguments": each.get(self.arguments_key)} for each in objects], end


@dataclass(frozen=True)
class Elements(Syntax):
    """An element for each argument. Values have no quotes, so the schema says which are text."""

    opening: str  # with a group `key`, and perhaps `is_text`
    closing: str

    def _calls(self, text: str, head: re.Match[str], schemas: Schemas) -> tuple[list[Any], int]:
        # A value ends only at a closing tag after which the call can go on.
        another = re.sub(r"\(\?P<\w+>", "(?:", self.opening)
        goes_on = rf"(?=\s*{another}|{self._ending})"
        element = re.compile(rf"\s*{self.opening}(?P<value>.*?){self.closing}{goes_on}", re.DOTALL)
        declared = _parameters(head["name"], schemas)
        arguments: dict[str, Any] = {}
        place = head.end()
        while True:
            found = element.match(text, place)
            if not found:
                return [{"name": head["name"], "arguments": arguments}], place
            parameter = declared.get(found["key"], {})
            if found.groupdict().get("is_text"):
                parameter = {"type": "string"} if found["is_text"] == "true" else {}
            value = re.sub(r"\A<!\[CDATA\[(.*)\]\]>\Z", r"\1", found["value"], flags=re.DOTALL)
            arguments[found["key"]] = _typed(value, parameter)
            place = found.end()


@dataclass(frozen=True)
class Python(Syntax):
    """`add(a=1)`, each on a line or all in a list."""

    def _calls(self, text: str, head: re.Match[str], schemas: Schemas) -> tuple[list[Any], int]:
        for end in re.compile(rf"{self.end}|\Z").finditer(text, head.end()):
            written = text[head.end() : end.start()]
            # Some of LFM's templates put a text between quotes without escaping anything in it.
            escaped = _UNESCAPED.sub(lambda found: f"={json.dumps(found[2])}", written)
            for source in (written, escaped):
                with suppress(SyntaxError):  # Or that mark was inside a string.
                    return _python_calls(source), end.start()
        raise ValueError("It is not a call in Python's syntax.")


@dataclass(frozen=True)
class Gemma(Syntax):
    """Like JSON, with bare keys, and text as it is between two `<|"|>`."""

    def _calls(self, text: str, head: re.Match[str], schemas: Schemas) -> tuple[list[Any], int]:
        piece = re.compile(r'<\|"\|>(.*?)<\|"\|>|([^{}\[\],:<]+)(?=:)|[^{}\[\],:<]+|.', re.DOTALL)
        pieces = []
        depth = 0
        for found in piece.finditer(text, head.end()):
            if found[1] is not None:
                pieces.append(json.dumps(found[1]))
            elif found[2]:
                pieces.append(json.dumps(found[2].strip()))
            else:
                pieces.append(found[0].replace("None", "null"))
                depth += found[0].count("{") - found[0].count("}")
            if depth == 0:
                return [
                    {"name": head["name"], "arguments": json.loads("".join(pieces))}
                ], found.end()
        raise ValueError("Its arguments do not end.")


def _deepseek(name: str) -> str:
    """One of DeepSeek's tokens, which have wide bars and a low block for a space."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


def _invoke(prefix: str, group: str, attributes: str = "") -> Elements:
    """`<invoke name="add"><parameter name="a">1</parameter></invoke>`, with prefixed tags."""
    return Elements(
        start=rf"(?:<{prefix}{group}>\s*)?<{prefix}invoke ",
        head=f'name="{_NAME}">',
        end=rf"</{prefix}invoke>(?:\s*</{prefix}{group}>)?",
        opening=f'<{prefix}parameter name="(?P<key>[^"]+)"{attributes}>',
        closing=f"</{prefix}parameter>",
    )


_DEEPSEEK_START = rf"(?:{_deepseek('tool calls begin')})?{_deepseek('tool call begin')}"
_DEEPSEEK_END = rf"{_deepseek('tool call end')}(?:{_deepseek('tool calls end')})?"
_DEEPSEEK_SEPARATOR = _deepseek("tool sep")

SYNTAXES: dict[str, Syntax] = {
    "Qwen2.5 and Qwen3": Json("<tool_call>", "", "</tool_call>"),
    "Qwen3.5 and Nemotron": Elements(
        start="<tool_call>",
        head=f"<function={_NAME}>",
        end=r"</function>\s*(?:</tool_call>|\Z)",
        opening=r"<parameter=(?P<key>[^>\n]+)>\n?",
        closing=r"\n?</parameter>",
    ),
    "GLM and Laguna": Elements(
        start="<tool_call>",
        head=_NAME,
        end="</tool_call>",
        opening=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        closing="</arg_value>",
    ),
    "MiniCPM": Elements(
        start="<function ",
        head=f'name="{_NAME}">',
        end="</function>",
        opening='<param name="(?P<key>[^"]+)">',
        closing="</param>",
    ),
    "Llama 3": Json(
        start=r"(?:<\|python_tag\|>\s*)?"
        r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]+",\s*"parameters")',
        head="",
        end=";",
        arguments_key="parameters",
    ),
    "Mistral 7B and Nemo": Json(r"\[TOOL_CALLS\]", "", r"(?=\[TOOL_CALLS\])"),
    "Mistral": Json(
        r"\[TOOL_CALLS\]", rf"{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", r"(?=\[TOOL_CALLS\])"
    ),
    "DeepSeek-V3": Json(
        _DEEPSEEK_START,
        rf"function{_DEEPSEEK_SEPARATOR}{_NAME}\s*```json\s*",
        f"```{_DEEPSEEK_END}",
    ),
    "DeepSeek-V3.1": Json(_DEEPSEEK_START, rf"{_NAME}{_DEEPSEEK_SEPARATOR}\s*", _DEEPSEEK_END),
    "DeepSeek-V4": _invoke("\uff5cDSML\uff5c ?", r"\w*calls", ' string="(?P<is_text>true|false)"'),
    "Muse": _invoke("atem:", "function_calls"),
    "LFM": Python(r"<\|tool_call_start\|>", "", r"<\|tool_call_end\|>"),
    "OLMo 3": Python("<function_calls>", "", "</function_calls>"),
    "Gemma 4": Gemma(r"<\|tool_call>", f"call:{_NAME}", r"<tool_call\|>(?:<\|tool_response>)?"),
}


def _parameters(name: str, schemas: Schemas) -> Mapping[str, Any]:
    for schema in schemas:
        function = schema.get("function", schema)
        if function.get("name") == name:
            parameters = function.get("parameters") or {}
            return parameters.get("properties", parameters)
    return {}


def _typed(text: str, parameter: Mapping[str, Any]) -> Any:
    """The value that the text spells, unless the parameter takes text and no such value."""
    types: set[str] = set()
    for option in [parameter, *parameter.get("anyOf", ())]:
        named = option.get("type") or []
        types.update([named] if isinstance(named, str) else named)
    if parameter.get("nullable"):
        types.add("null")
    if "number" in types:
        types.add("integer")
    try:
        (statement,) = _python(text).body
        assert isinstance(statement, ast.Expr)
        value = _literal(statement.value)
    except (AssertionError, SyntaxError, ValueError):
        return text
    with suppress(ValueError):  # JSON's escapes are not all Python's.
        value = json.loads(text)
    kind = "null" if value is None else _JSON_TYPES.get(type(value))
    takes_text = bool(types & {"string", "str"})
    return text if takes_text and kind not in types else value


def _python(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():  # It would print the model's text raw.
            warnings.simplefilter("ignore")
            return ast.parse(text.strip())
    except MemoryError:
        raise ValueError("It is nested too deeply.") from None


def _python_calls(source: str) -> list[dict[str, Any]]:
    nodes: list[ast.expr] = []
    for statement in _python(source).body:
        assert isinstance(statement, ast.Expr)
        nodes += getattr(statement.value, "elts", [statement.value])
    return [_python_call(node) for node in nodes]


def _python_call(node: ast.expr) -> dict[str, Any]:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("It is not a call whose arguments all have names.")
    arguments = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    return {"name": ast.unparse(node.func), "arguments": arguments}


def _literal(node: ast.expr) -> Any:
    """A literal of Python's, in which JSON's constants may stand too."""
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_literal(key): _literal(value) for key, value in pairs if key}
    return ast.literal_eval(node)
