"""Checks, counts and records the launches of Triton kernels, which run in Triton's interpreter."""

import functools
import importlib

import numpy as np

from tests.interpreter import improve
from tests.simulated_gpu.graphs import on_the_card
from tests.simulated_gpu.memory import on_gpu, tensors_in
from tests.simulated_gpu.state import counts, state


def watch(interpreter):
    improve(interpreter)
    _supply_libdevice()
    _mend_ranges(interpreter)
    execute = interpreter.GridExecutor.__call__

    def run(executor, *args, **kwargs):
        counts.launches[executor.fn.__name__] += 1
        execute(executor, *args, **kwargs)

    def launch(executor, *args, **kwargs):
        with on_the_card():
            pointers = tensors_in(*args, *kwargs.values())
            # A launch on host tensors alone is allowed, as it is in the interpreter without the simulator.
            unpinned = [
                x for x in pointers if not hasattr(x.untyped_storage(), "is_simulated_pinned")
            ]
            if len({on_gpu(tensor) for tensor in unpinned if tensor.numel()}) > 1:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if state.tape is None:
                run(executor, *args, **kwargs)
            else:
                state.tape.record(run, (executor, *args), kwargs, written=pointers)

    interpreter.GridExecutor.__call__ = launch


def _supply_libdevice():
    """The interpreter has none of CUDA's maths library, and TRL's own kernels call these two of its functions."""

    def apply(function, x):
        handle = type(x.handle)(function(x.handle.data), x.handle.dtype)
        return type(x)(handle, x.type)

    libdevice = importlib.import_module("triton.language.extra.libdevice")
    for name in ("expm1", "log1p"):
        setattr(libdevice, name, functools.partial(apply, getattr(np, name)))


def _mend_ranges(interpreter):
    """Before Triton 3.9, and with NumPy 2.4, `range` in a kernel refuses a run-time value. TRL's kernels pass one."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch
