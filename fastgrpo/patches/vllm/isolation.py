"""Shields the trainer from vLLM's changes to global state, such as seeds and process groups."""

import gc
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any

import numpy as np
import torch

from fastgrpo.patches.attributes import replaced, wrapped
from fastgrpo.patches.vllm.lookup import find, imported_modules


@contextmanager
def own_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global random generators inside the block, and restore them after it.

    vLLM reseeds them as it starts, and samples from them.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=gpus):
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class OwnStream:
    """vLLM moves its thread to a CUDA stream of its own, and leaves it there.

    bitsandbytes' 8-bit optimizers launch on the default stream whatever the current one is, and so
    would race with the trainer's backward pass. So vLLM has its stream only during our calls, and
    each side waits for the other's work.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        torch.cuda.set_stream(self._stream)  # vLLM wraps this function, to know the current stream.
        try:
            yield
        finally:
            self._stream = torch.cuda.current_stream(self._device)  # vLLM may have chosen another.
            torch.cuda.set_stream(callers)
            callers.wait_stream(self._stream)


def with_real_stdout() -> AbstractContextManager[object]:
    """vLLM silences stdout by its file descriptor as it starts, which a notebook's lacks."""
    try:
        sys.stdout.fileno()
    except (OSError, AttributeError):
        return redirect_stdout(sys.__stdout__)
    return nullcontext()


def on_device(device: torch.device) -> AbstractContextManager[None]:
    """Make vLLM use `device`. It reads the GPU's index from a field that no argument sets."""
    if not device.index:
        return nullcontext()

    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        config.device_config.device = device
        return config

    return wrapped(find("EngineArgs", "vllm"), "create_engine_config", create)


def apart_from_other_ranks() -> AbstractContextManager[None]:
    """Show vLLM a world size of 1, so that it waits for no other rank and keeps our group alive."""
    dist = torch.distributed
    rank = dist.get_rank()
    new_group = dist.new_group
    reduce = dist.all_reduce

    def or_alone(function: Callable[..., Any], result: object) -> Callable[..., Any]:
        """`function`, except that it returns `result` for the default process group."""

        def call(group: Any = None, **options: Any) -> Any:
            if group is None:
                return result
            return function(group, **options)

        return call

    def all_reduce(
        tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, **options: Any
    ) -> Any:
        if group is None:
            return None
        return reduce(tensor, op, group, **options)

    def own_group(ranks: object = None, **options: Any) -> Any:
        return new_group([rank], use_local_synchronization=True, **options)

    return replaced(
        dist,
        get_rank=or_alone(dist.get_rank, 0),
        get_world_size=or_alone(dist.get_world_size, 1),
        barrier=or_alone(dist.barrier, None),
        destroy_process_group=or_alone(dist.destroy_process_group, None),
        all_reduce=all_reduce,
        new_group=own_group,
    )


def excuse_process_group() -> None:
    """Hide the warning in which transformers takes vLLM's one-process group for a failed launch."""
    logging.getLogger("transformers.training_args").addFilter(_is_not_about_our_group)


def _is_not_about_our_group(record: logging.LogRecord) -> bool:
    return (
        "process group is initialized" not in str(record.msg)
        or torch.distributed.get_world_size() > 1
    )


@contextmanager
def process_settings_kept() -> Iterator[None]:
    """Start vLLM inside the block. After it, the environment and torch's settings are restored."""
    variables = dict(os.environ)
    threads = torch.get_num_threads()
    set_threads = torch.set_num_threads
    precision = torch.get_float32_matmul_precision()
    try:
        yield
    finally:
        # If a rank stayed in the environment, accelerate would take this for a distributed run.
        for name in list(os.environ):
            if name not in variables and not name.startswith("VLLM_"):
                del os.environ[name]
        os.environ.update(variables)
        torch.set_num_threads = set_threads  # vLLM's CPU worker replaces the function.
        set_threads(threads)
        if torch.get_float32_matmul_precision() != precision:
            torch.set_float32_matmul_precision(precision)
        gc.unfreeze()  # vLLM freezes every live object, and a frozen model is never collected.
        _forget_tracebacks()


def _forget_tracebacks() -> None:
    """vLLM keeps the errors of its optional imports, whose tracebacks keep the model alive."""
    for module in imported_modules():
        for value in list(vars(module).values()):
            # `isinstance` would read `__class__`, which may make a lazy object load itself.
            if issubclass(type(value), BaseException):
                value.__traceback__ = None
                value.__context__ = None
                value.__cause__ = None
