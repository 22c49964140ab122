"""Three helpers for a reward that runs a model's code in the training process.

They have the names that Unsloth gives them, and they are no sandbox. They catch a model's mistakes,
but its code can still read files, use the network and change this process.
`fastgrpo.rewards.unit_tests` runs code apart from the training.
"""

import ast
import builtins
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fastgrpo.util.alarms import call_with_alarm, can_set_alarm
from fastgrpo.util.background import Worker

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def execute_with_time_limit(
    seconds: float,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A decorator. A call that takes longer than `seconds` raises `TimeoutError`.

    The call can change its arguments. In the main thread, a signal interrupts even `9**9**9`. In
    another thread, only code in Python is interrupted.
    """
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(
            f"The time limit is {seconds!r}. Give it in seconds, as in @execute_with_time_limit(2)."
        )

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            call = functools.partial(function, *args, **kwargs)
            if can_set_alarm() and not inspect.iscoroutinefunction(function):
                return call_with_alarm(call, seconds)
            return Worker().submit(call, seconds).result()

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
    """The function that `source` defines, which must be all that it does. Nothing runs yet.

    Each call has globals of its own, so it sees neither the caller's nor an earlier call's.
    """
    tree = ast.parse(source)
    if len(tree.body) != 1 or not isinstance(tree.body[0], ast.FunctionDef):
        raise ValueError(
            "The code must be one function and nothing else. Put any imports and helpers inside it."
        )
    name = tree.body[0].name
    definition = compile(tree, "<generated>", "exec", dont_inherit=True)

    def function(*args: Any, **kwargs: Any) -> Any:
        namespace: dict[str, Any] = {"__name__": "generated", "__builtins__": dict(vars(builtins))}
        exec(definition, namespace)
        return namespace[name](*args, **kwargs)

    function.__name__ = name
    return function
