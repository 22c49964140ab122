"""Runs the code under test, as a program or as a module."""

from __future__ import annotations

import ast
import sys
import textwrap
import types
from contextlib import suppress
from typing import Any

_FILE = "solution.py"


def run_program(code: str) -> None:
    sys.argv = [_FILE]
    _run(code, _module("__main__"))


def load(code: str, stub: str, wanted: list[str]) -> dict[str, Any]:
    """Those of the `wanted` names that the code defines. `stub` is its prompt's code."""
    module = _module("solution")
    continued = _continued(stub, code)
    if continued:
        _run(continued, module)
    else:
        _run(stub, module)
        _run(code, module)
    return {name: vars(module)[name] for name in wanted if name in vars(module)}


def _continued(stub: str, code: str) -> str | None:
    """The stub with the code as the body of its last function, unless the code defines that too."""
    statements = ast.parse(stub).body
    if not statements or not isinstance(statements[-1], ast.FunctionDef):
        return None
    if f"def {statements[-1].name}(" in code and _compiles(code):
        return None
    indent = " " * statements[-1].body[0].col_offset
    # An answer is stripped, so its first line may have lost an indent that the others have kept.
    for body in (indent + code, textwrap.indent(code, indent)):
        whole = f"{stub}\n{body}"
        if _compiles(whole):
            return whole
    return None


def _compiles(code: str) -> bool:
    with suppress(SyntaxError):
        compile(code, _FILE, "exec", dont_inherit=True)
        return True
    return False


def _module(name: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = _FILE
    return module


def _run(code: str, module: types.ModuleType) -> None:
    exec(compile(code, _FILE, "exec", dont_inherit=True), vars(module))
