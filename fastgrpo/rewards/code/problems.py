"""Reads a row's tests, in the forms that data sets have, and finds the solution in an answer."""

import ast
import builtins
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastgrpo.data.chats import unpacked
from fastgrpo.rewards.texts import text_of

COLUMNS = ("tests", "test_list", "test", "input_output")  # ours, MBPP's, HumanEval's and APPS's

_FENCED = re.compile(
    r"^[ \t]*```[ \t]*([\w+]*)[^\n]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_PYTHON_FENCES = ("", "python", "python3", "py")
_DEFINED = re.compile(r"^\s*(?:def|class|async def) (\w+)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
# The starter code of these problems uses typing's names without importing them.
_CALLS_STUB = "from typing import *"
_CALL = """\
import json as _json
_function = Solution().{name} if "Solution" in globals() else {name}
_result = _function(*_json.loads({arguments!r}))
assert _json.loads(_json.dumps(_result, default=list)) in _json.loads({accepted!r})
"""


class Exchange(NamedTuple):
    """A test of a whole program."""

    input: str
    output: str


class Problem(NamedTuple):
    tests: tuple[str | Exchange, ...]
    setup: str  # runs before each test
    entry_point: str  # the name of what HumanEval's `check` is given, or ""
    stub: str  # runs before the solution, or is continued by it

    @property
    def sources(self) -> str:
        return "\n".join(test for test in self.tests if isinstance(test, str))


def read(row: Mapping[str, Any], cell: Any, prompt: Any) -> Problem:
    """`cell` has the tests, and `row` the columns that go with them."""
    cell = unpacked(cell)
    entry_point = _text(row.get("entry_point"))
    setup = "\n".join([*_tests_in(row.get("test_imports")), _text(row.get("test_setup_code"))])
    if isinstance(cell, Mapping) and cell.get("fn_name"):
        return Problem(tuple(_calls(cell)), setup, cell["fn_name"], _CALLS_STUB)
    return Problem(tuple(_tests_in(cell)), setup, entry_point, _stub_in(prompt, entry_point))


def code_in(answer: str, problem: Problem) -> str:
    """The block that defines most of what the tests use. An example often follows the solution."""
    blocks = _blocks(answer)
    if not blocks:
        tagged = re.match(r".*(?<!['\"])<answer>(.*)</answer>(?!['\"])", answer, re.DOTALL)
        return textwrap.dedent(tagged[1] if tagged else answer)
    used = set(re.findall(r"\w+", f"{problem.sources} {problem.entry_point}"))
    used -= set(_DEFINED.findall(problem.sources))

    def fitness(block: str) -> tuple[int, bool]:
        defined = set(_DEFINED.findall(block))
        if problem.sources:
            return len(defined & used), bool(defined)
        return bool(_READS_INPUT.search(block)), bool(defined)

    return textwrap.dedent(max(reversed(blocks), key=fitness))


def reach_into_the_code(problem: Problem) -> bool:
    """Whether the tests patch what the code uses, or subclass it. Those need its process."""
    sources = problem.sources
    if re.search(r"\bmock\b", sources) and re.search(
        r"\bpatch(?:\.\w+)?\((?!.sys\.stdout)", sources
    ):
        return True
    imports = " ".join(re.findall(r"^\s*from (?!solution\b).*", sources, re.MULTILINE))
    known = {*_DEFINED.findall(sources), *re.findall(r"\w+", imports), *vars(builtins)}
    return any(base not in known for base in re.findall(r"\bclass \w+\((\w+)\)", sources))


def _blocks(text: str) -> list[str]:
    return [code for kind, code in _FENCED.findall(text) if kind.lower() in _PYTHON_FENCES]


def _stub_in(prompt: Any, entry_point: str) -> str:
    """The prompt's code, if it ends with the function to write, as HumanEval's does."""
    text = prompt if isinstance(prompt, str) else text_of(prompt[-1])
    for code in [text, *_blocks(text)]:
        if entry_point and f"def {entry_point}(" in code:
            try:
                last = ast.parse(code).body[-1]
            except (SyntaxError, ValueError, IndexError):
                continue
            if isinstance(last, ast.FunctionDef) and last.name == entry_point:
                return code.rstrip()
    return ""


def _text(cell: object) -> str:
    return cell if isinstance(cell, str) else ""


def _tests_in(cell: Any) -> list[Any]:
    tests: list[Any] = []
    for test in _as_list(unpacked(cell)):
        if test is None or test != test:  # pandas fills an empty cell with NaN.
            continue
        if isinstance(test, str):
            if test.strip():
                tests.append(test)
        else:
            tests.append(_exchange(test))
    return tests


def _as_list(cell: Any) -> Sequence[Any]:
    if isinstance(cell, Mapping) and {"inputs", "outputs"} <= cell.keys():
        pairs = zip(cell["inputs"], cell["outputs"], strict=True)
        return [{"input": given, "output": wanted} for given, wanted in pairs]
    if isinstance(cell, list | tuple):
        return cell
    return [cell]


def _exchange(test: object) -> Exchange:
    sides = [test.get(side) if isinstance(test, Mapping) else None for side in Exchange._fields]
    # APPS has some as lists of lines.
    texts = ["\n".join(map(str, side)) if isinstance(side, list) else side for side in sides]
    if not (isinstance(texts[0], str) and isinstance(texts[1], str)):
        raise ValueError(
            f"A test is {test!r:.80}. "
            'It must be Python code, or {"input": "...", "output": "..."}'
        )
    return Exchange(texts[0], texts[1])


def _calls(cell: Mapping[str, Any]) -> list[str]:
    """A test for each of APPS's and TACO's calls. Some rows wrap every result in a list."""
    name = cell["fn_name"]
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"fn_name is {name!r:.80}. It must be the name of a function")
    outputs = list(cell["outputs"])
    are_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    tests = []
    for arguments, output in zip(cell["inputs"], outputs, strict=True):
        accepted = [output, output[0]] if are_wrapped else [output]
        tests.append(
            _CALL.format(name=name, arguments=json.dumps(arguments), accepted=json.dumps(accepted))
        )
    return tests
