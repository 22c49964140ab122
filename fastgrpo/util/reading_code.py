"""Looks at a user's function without running it."""

import dis
import inspect
import types
from collections.abc import Iterator

_EVALUATING = {"eval", "exec", "pow"}  # built-in functions
_CALCULATING = {"pow", "factorial", "comb", "sympify", "parse_expr", "BinOp"}  # of any module


def may_calculate(function: object) -> bool:
    """Whether its code evaluates text, or raises to a power that it is given.

    In another thread, one such operation would hold Python's lock for hours, and nothing could
    stop it.
    """
    for code in codes_of(function):
        previous = ""
        for instruction in dis.get_instructions(code):
            name = instruction.argval if isinstance(instruction.argval, str) else ""
            is_global = instruction.opname == "LOAD_GLOBAL"
            is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            is_power = instruction.opname.endswith("_POWER") or (
                instruction.opname == "BINARY_OP" and instruction.argrepr.startswith("**")
            )
            if (is_global and name in _EVALUATING) or (is_power and "CONST" not in previous):
                return True
            if (is_global or is_attribute) and name in _CALCULATING:
                return True
            previous = instruction.opname.replace("SMALL_INT", "CONST")
    return False


def codes_of(function: object) -> Iterator[types.CodeType]:
    """The code of a function or a class's methods, and of the helpers in their own module."""
    return _codes(function, seen=set())


def _codes(function: object, seen: set[object]) -> Iterator[types.CodeType]:
    function = getattr(function, "func", function)  # of a partial
    if isinstance(function, type) and function not in seen:
        seen.add(function)
        for _, method in inspect.getmembers(function, inspect.isfunction):
            yield from _codes(method, seen)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    for code in _with_inner(function.__code__):
        yield code
        for name in code.co_names:
            helper = function.__globals__.get(name)
            if getattr(helper, "__module__", None) == function.__globals__.get("__name__"):
                yield from _codes(helper, seen)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)
