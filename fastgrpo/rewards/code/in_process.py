"""Three helpers for a reward that runs a model's code in the training process.

They have the names that Unsloth gives them, and they are no sandbox. They catch a model's mistakes,
but its code can still read files, use the network and change this process.
`fastgrpo.rewards.unit_tests` runs code apart from the training.
"""

import ast
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fastgrpo.util.background import Worker

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def execute_with_time_limit(
    seconds: float,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A decorator. A call that takes longer than `seconds` raises `TimeoutError`.

    The call runs in a thread, so it can change its arguments, and works outside the main thread
    too. A loop in Python is interrupted. One long operation in compiled code, such as `9**9**9`, is
    not.
    """
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(
            f"The time limit is {seconds!r}. Give it in seconds, as in @execute_with_time_limit(2)."
        )

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return Worker().submit(functools.partial(function, *args, **kwargs), seconds).result()

        return limited

    return decorate


def check_python_modules(source: str) -> tuple[bool, dict[str, Any]]:
    """Whether the imports in `source` name only the standard library, and what they name.

    For example, "import math, numpy" gives `False, {"stdlib": ["math"], "non_stdlib": ["numpy"],
    ...}`. If `source` is not Python, the dict also has "error". Nothing is run.
    """
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        return False, _imports_in([]) | {"error": f"{type(error).__name__}: {error}"}
    imports = _imports_in(nodes)
    return not (imports["non_stdlib"] or imports["relative_imports"]), imports


def _imports_in(nodes: list[ast.AST]) -> dict[str, Any]:
    names = []
    relative = 0
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level:
            relative += 1
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    packages = {name.partition(".")[0] for name in names}
    return {
        "stdlib": sorted(packages & sys.stdlib_module_names),
        "non_stdlib": sorted(packages - sys.stdlib_module_names),
        "relative_imports": relative,
    }


def create_locked_down_function(source: str) -> Callable[..., Any]:
    """Runs `source`, and returns the one function that it defines.

    The function does not see the caller's globals.
    """
    tree = ast.parse(source)
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if len(names) != 1:
        raise ValueError(
            f"The code must define one function, and it defines {len(names)}. "
            "Put any helpers inside it."
        )
    namespace: dict[str, Any] = {"__name__": "generated"}
    try:
        exec(compile(tree, "<generated>", "exec", dont_inherit=True), namespace)
    except SystemExit:
        raise ValueError("The code calls exit() outside its function.") from None
    return namespace[names.pop()]
