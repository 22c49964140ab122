"""Sees every ATen operator, in backward passes too. It places the results, and records them during a capture."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import randomness
from tests.simulated_gpu.memory import on_gpu, place_on_gpu, tensors_in, unwatched
from tests.simulated_gpu.state import state, wait

# The host must see a value, or learn the size of the result.
_WAITING = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
}
_IN_FP32 = {"aten::mm.dtype": torch.mm, "aten::bmm.dtype": torch.bmm, "aten::addmm.dtype": torch.addmm}


class _Traits(NamedTuple):
    run: Callable  # as the card would
    waits: bool
    is_view: bool
    written: tuple  # the position and name of each argument that it writes


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and torch's guard against that doubles the cost of an operator."""
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, traits, destination = kwargs or {}, _traits(operator), state.destination
        with unwatched():
            if traits.is_view:
                return operator(*args, **kwargs)
            if destination is None and any(map(on_gpu, tensors_in(*args, *kwargs.values()))):
                destination = "cuda"
            if destination != "cuda":
                return operator(*args, **kwargs)
            if traits.waits and any(map(on_gpu, tensors_in(*args))):
                wait(operator.__name__)
            if state.tape is None:
                result = traits.run(*args, **kwargs)
            else:
                written = [args[place] if place < len(args) else kwargs.get(name) for place, name in traits.written]
                result = state.tape.record(traits.run, args, kwargs, tensors_in(*written))
            place_on_gpu(tensors_in(result))
            return result


@functools.cache
def _traits(operator):
    run = operator
    if operator.name() in _IN_FP32:
        run = functools.partial(_product_in_fp32, _IN_FP32[operator.name()])
    elif torch.Tag.nondeterministic_seeded in operator.tags:
        run = functools.partial(randomness.draw, operator)
    arguments = enumerate(operator._schema.arguments)
    return _Traits(
        run,
        waits=operator.overloadpacket.__name__ in _WAITING or operator.name() == "aten::repeat_interleave.Tensor",
        is_view=_is_view(operator),
        written=tuple((place, a.name) for place, a in arguments if a.alias_info and a.alias_info.is_write),
    )


def _is_view(operator):
    """In inference mode, operators such as `reshape` and `to` arrive whole. They may copy, so they do not count."""
    may_copy = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return (operator.is_view and not may_copy) or torch.Tag.inplace_view in operator.tags


def _product_in_fp32(product, *args, **kwargs):
    """A product with `out_dtype`, which torch has only on CUDA."""
    *operands, dtype = args
    return product(*(operand.float() for operand in operands), **kwargs).to(dtype)
