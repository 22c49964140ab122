"""Small summaries of a run's base model, functions and data, which show whether one has changed."""

import functools
import inspect
import json
import tokenize
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.patches.wrappers import base_model
from fastgrpo.rewards.wrappers import Wrapper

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


def of_data(dataset: Any) -> dict[str, int | None]:
    """No row of a stream is looked at, since reading it may use it up."""
    size = number_of_rows(dataset)
    rows = []
    if size:
        stride = max(size // _SAMPLED_ROWS, 1)
        rows = [dataset[index] for index in range(0, size, stride)]
    return {"rows": size, "checksum": checksum(rows)}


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


def checksum(value: object) -> int:
    return zlib.crc32(as_json(value).encode())
