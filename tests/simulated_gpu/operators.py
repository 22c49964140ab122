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
    "item",
    "is_nonzero",
    "nonzero",
    "argwhere",
    "where",
    "masked_select",
    "bincount",
}
_WAITING |= {
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "repeat_interleave.Tensor",
    "repeat_interleave.self_Tensor",
}
_WITH_OUT_DTYPE = {
    "aten::mm.dtype": torch.mm,
    "aten::bmm.dtype": torch.bmm,
    "aten::addmm.dtype": torch.addmm,
}
_PRODUCTS = {
    "aten::mm",
    "aten::mm.out",
    "aten::bmm",
    "aten::addmm",
    "aten::addmm.out",
    "aten::matmul",
    "aten::linear",
}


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
            if traits.waits and "output_size" not in kwargs and any(map(on_gpu, tensors_in(*args))):
                wait(operator.__name__)
            if state.tape is None:
                result = traits.run(*args, **kwargs)
            else:
                written = [
                    args[place] if place < len(args) else kwargs.get(name)
                    for place, name in traits.written
                ]
                result = state.tape.record(traits.run, args, kwargs, tensors_in(*written))
            place_on_gpu(tensors_in(result))
            return result


@functools.cache
def _traits(operator):
    run = operator
    if operator.name() in _WITH_OUT_DTYPE:
        run = functools.partial(_product_with_out_dtype, _WITH_OUT_DTYPE[operator.name()])
    elif operator.name() in _PRODUCTS:
        run = functools.partial(_product, operator)
    elif operator.name() == "aten::histc":
        run = _histogram
    elif torch.Tag.nondeterministic_seeded in operator.tags:
        run = functools.partial(randomness.draw, operator)
    arguments = enumerate(operator._schema.arguments)
    return _Traits(
        run,
        waits=operator.name().removeprefix("aten::") in _WAITING,
        is_view=_is_view(operator),
        written=tuple(
            (place, a.name) for place, a in arguments if a.alias_info and a.alias_info.is_write
        ),
    )


def _is_view(operator):
    """In inference mode, operators such as `reshape` and `to` arrive whole. They may copy, so they do not count."""
    may_copy = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return (operator.is_view and not may_copy) or torch.Tag.inplace_view in operator.tags


def _histogram(values, *args, **kwargs):
    """Only on CUDA does `histc` take integers. transformers counts each expert's tokens with it."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _product(operator, *args, **kwargs):
    """Like cuBLAS, this sums half-precision products in fp32. Many CPUs are also far faster that way."""
    dtype = args[0].dtype
    if dtype not in (torch.float16, torch.bfloat16) or any(
        x.dtype != dtype for x in tensors_in(*args)
    ):
        return operator(*args, **kwargs)
    out = kwargs.pop("out", None)
    result = operator.overloadpacket.default(
        *(x if x is None else x.float() for x in args), **kwargs
    )
    return result.to(dtype) if out is None else out.copy_(result)


def _product_with_out_dtype(product, *args, **kwargs):
    """A product with `out_dtype`, which torch has only on CUDA."""
    *operands, dtype = args
    return product(*(operand.float() for operand in operands), **kwargs).to(dtype)
