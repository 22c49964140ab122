"""Small summaries of a run's base model, functions and data, which show whether one has changed."""

import dis
import functools
import inspect
import json
import tokenize
import zlib
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import date
from numbers import Number
from pathlib import PurePath
from types import CodeType
from typing import Any

import torch
from torch import nn

from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.patches.wrappers import base_model
from fastgrpo.rewards.wrappers import Wrapper

_ROWS_AT_ONCE = 256
_SAMPLED_ROWS = 64
_SAMPLED_TENSORS = 8
_SAMPLED_WEIGHTS = 16  # of each tensor


def of_weights(model: nn.Module) -> dict[str, list[float]]:
    """A few frozen weights, which tell base models apart wherever their files are.

    Quantised and adapted layers are left out.
    """
    frozen = []
    for name, weight in base_model(model).named_parameters():
        is_adapted = "lora_" in name or "base_layer" in name
        if not weight.requires_grad and weight.is_floating_point() and not is_adapted:
            frozen.append((name, weight))

    samples = {}
    for name, weight in frozen[:: max(len(frozen) // _SAMPLED_TENSORS, 1)]:
        # Only the first half counts: the last rows are random if tokens were added to the model.
        stride = max(weight.numel() // (2 * _SAMPLED_WEIGHTS), 1)
        samples[name] = weight.flatten()[::stride][:_SAMPLED_WEIGHTS].tolist()
    return samples


def are_same_weights(before: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> bool:
    """Up to bf16's rounding, since a run may resume on another GPU."""
    for name in before.keys() & now.keys():
        old = torch.tensor(before[name])
        new = torch.tensor(now[name])
        if old.shape != new.shape or not torch.allclose(old, new, rtol=2**-7, atol=1e-6):
            return False
    return True


def of_functions(functions: Mapping[str, object]) -> dict[str, int]:
    return {name: checksum(_definition(function)) for name, function in functions.items()}


def of_surroundings(functions: Mapping[str, object]) -> dict[str, int]:
    """For each function, the numbers and the helpers of its own file that it uses."""
    return {name: checksum(_surroundings(each)) for name, each in functions.items()}


def of_data(dataset: Any) -> dict[str, int | None]:
    """No row of a stream is looked at, since reading it may use it up."""
    total = 0
    for row in _all_rows(dataset):
        text = json.dumps(row, default=_content, skipkeys=True)
        total = zlib.crc32(text.encode(), total)
    return {"rows": number_of_rows(dataset), "all_rows": total}


def of_sampled_data(dataset: Any) -> dict[str, int | None]:
    """What format 2 has in place of `of_data`."""
    size = number_of_rows(dataset)
    rows = []
    if size:
        stride = max(size // _SAMPLED_ROWS, 1)
        rows = [dataset[index] for index in range(0, size, stride)]
    return {"rows": size, "checksum": checksum(rows)}


def _all_rows(dataset: Any) -> Iterator[object]:
    size = number_of_rows(dataset)
    if not size:
        return
    if hasattr(dataset, "with_format"):  # As stored, no image is decoded and no transform runs.
        for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            yield from table.to_pylist()
    else:
        yield from (dataset[index] for index in range(size))


def _content(value: Any) -> object:
    """What stands for a cell that JSON lacks."""
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):  # an image
        return zlib.crc32(value.tobytes())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(map(str, value))
    if isinstance(value, Number | date | PurePath):
        return str(value)
    return type(value).__name__


def as_json(value: object) -> str:
    """Other objects count only by their type, since a `repr` may hold a changing address."""
    return json.dumps(value, default=lambda other: type(other).__name__, skipkeys=True)


def _definition(function: Any) -> object:
    """A function's source, with the arguments that `partial` has given it."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return [_definition(function.func), function.args, function.keywords]
    if isinstance(function, Wrapper):
        return _definition(function.func)
    task = getattr(function, "task_definition", None)  # such as a judge's rubric
    if isinstance(task, str):
        return task
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = type(function)
    if function.__module__ is not None and function.__module__.startswith("fastgrpo."):
        return None  # Upgrading fastgrpo is no change of the task.
    try:
        return inspect.getsource(function)
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):  # Its file may be half edited.
        return None


def _surroundings(function: Any) -> dict[str, object]:
    """A number that the code assigns to is a counter, and is left out."""
    found: dict[str, object] = {}
    assigned = set()
    waiting = [_innermost(function)]
    while waiting:
        current = waiting.pop()
        if not inspect.isfunction(current) or str(current.__module__).startswith("fastgrpo."):
            continue
        values = {}
        for name, cell in zip(current.__code__.co_freevars, current.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell may be empty.
                values[name] = cell.cell_contents
        for instruction in _instructions(current.__code__):
            name = instruction.argval
            if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                assigned.add(name)
            elif instruction.opname == "LOAD_GLOBAL":
                values[name] = current.__globals__.get(name)
        for name, value in values.items():
            is_a_helper = inspect.isfunction(value) and value.__module__ == current.__module__
            if isinstance(value, int | float):
                found[name] = value
            elif is_a_helper and name not in found:
                found[name] = _definition(value)
                waiting.append(value)
    return {name: found[name] for name in sorted(found.keys() - assigned)}


def _innermost(function: Any) -> object:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial | Wrapper):
        return _innermost(function.func)
    if inspect.ismethod(function):
        return function.__func__
    return function if inspect.isfunction(function) else type(function).__call__


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def checksum(value: object) -> int:
    return zlib.crc32(as_json(value).encode())
