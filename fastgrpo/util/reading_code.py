"""Looks at a user's function without running it."""

import dis
import inspect
import itertools
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_EVALUATING = {"eval", "exec"}  # as built-in functions, and not as methods
_CALCULATING = {"pow", "factorial", "comb", "sympify", "parse_expr", "BinOp"}
_LARGEST_EXPONENT = 100  # that is harmless as a constant
_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")


def may_calculate(function: object) -> bool:
    """Whether its code evaluates text, or raises to a power that may be huge.

    In another thread than the main one, one such operation would hold Python's lock for hours, and
    nothing could stop it.
    """
    for code in codes_of(function):
        if _CALCULATING.intersection(code.co_names):
            return True
        for previous, instruction in itertools.pairwise(dis.get_instructions(code)):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in _EVALUATING:
                return True
            if _is_a_power(instruction) and not _is_a_small_constant(previous):
                return True
    return False


def codes_of(function: object) -> Iterator[types.CodeType]:
    """The code of a function or of a class's methods, and of the user's helpers that they name."""
    return _codes(function, seen=set())


def _codes(function: object, seen: set[object]) -> Iterator[types.CodeType]:
    function = getattr(function, "func", function)  # of a partial
    function = getattr(function, "__func__", function)
    if not (inspect.isfunction(function) or inspect.isclass(function)) or function in seen:
        return
    seen.add(function)
    if inspect.isclass(function):
        helpers = [method for _, method in inspect.getmembers(function, inspect.isfunction)]
    else:
        yield from _with_inner(function.__code__)
        helpers = list(_named_by(function))
    for helper in helpers:
        if inspect.isclass(helper) or (inspect.isfunction(helper) and _is_the_users(helper)):
            yield from _codes(helper, seen)


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    if not _is_the_users(function):  # `in_subprocess` holds a tool that it does not run itself.
        return
    for code in _with_inner(function.__code__):
        yield from map(function.__globals__.get, code.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            yield cell.cell_contents


def _is_the_users(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    return not (file.startswith((*_LIBRARIES, "<frozen")) or "-packages" in file)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _is_a_power(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.startswith("**")
    return instruction.opname.endswith("_POWER")  # before Python 3.11


def _is_a_small_constant(instruction: dis.Instruction) -> bool:
    if instruction.opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return False
    return not isinstance(instruction.argval, int) or instruction.argval <= _LARGEST_EXPONENT
