"""Additions to Triton's interpreter, which runs the kernels' source on NumPy arrays."""

import contextlib
import functools
from unittest import mock

import numpy as np


@functools.cache
def improve(interpreter):
    """`interpreter` is the module `triton.runtime.interpreter`."""
    _patch_the_language_once_a_launch(interpreter)
    _mend_bfloat16_products(interpreter)
    # Outside its debug mode, the interpreter tests each sum of integers for overflow and then ignores the answer.
    vars(interpreter.interpreter_builder.options)["sanitize_overflow"] = False


def _patch_the_language_once_a_launch(interpreter):
    """The interpreter patches `triton.language` anew at each call inside a kernel, which is most of its time."""
    execute, patch_language, patched = (
        interpreter.GridExecutor.__call__,
        interpreter._patch_lang,
        {},
    )

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch(executor, *args, **kwargs):
        patched.clear()
        execute(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once


def _mend_bfloat16_products(interpreter):
    """The interpreter holds bfloat16 as integers, and `tl.dot` would multiply those."""
    multiply = interpreter.InterpreterBuilder.create_dot

    def widened(x):
        if not x.dtype.scalar.is_bf16():
            return x
        return interpreter.TensorHandle(
            (x.data.astype(np.uint32) << 16).view(np.float32), interpreter.tl.float32
        )

    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: multiply(
        self, widened(a), widened(b), *rest
    )


@contextlib.contextmanager
def loads_of(tensor):
    """How many different elements of `tensor` each `tl.load` in the block asked for."""
    from triton.runtime.interpreter import InterpreterBuilder

    load, counts = InterpreterBuilder.create_masked_load, []

    def counting(self, pointers, mask, *rest, **named):
        addresses = np.unique(
            pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        )
        counts.append(
            int(
                (
                    (addresses >= tensor.data_ptr())
                    & (addresses < tensor.data_ptr() + tensor.nbytes)
                ).sum()
            )
        )
        return load(self, pointers, mask, *rest, **named)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", counting):
        yield counts
