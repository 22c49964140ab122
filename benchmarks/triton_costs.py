"""The bytes and the arithmetic of each Triton kernel's launch, which torch cannot see.

By default a launch reads or writes each of its tensors once. A kernel that reads only a part of an
argument, reads one several times or multiplies matrices needs a function in `_COSTS`.
"""

import importlib
import importlib.util
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from fastgrpo.kernels.sampling_torch import PROBABILITY_BITS
from fastgrpo.patches.attributes import replaced

_FAMILIES = ("decode", "embedding", "epilogues", "experts", "layers", "sampling", "tiles")


class Cost(NamedTuple):
    moved: Sequence[Tensor]  # lists a tensor once for each time that it is read or written
    flops: int = 0  # of matrix products alone
    on_tensor_cores: bool = False


class _Arguments(SimpleNamespace):
    """A launch's arguments, under the names of the kernel's parameters."""

    def tensors(self) -> list[Tensor]:
        """Each tensor once, even if it is passed for several parameters."""
        by_id = {id(value): value for value in vars(self).values() if isinstance(value, Tensor)}
        return list(by_id.values())


@contextmanager
def launches_told_to(listener: Callable[[Cost], None]) -> Iterator[None]:
    """Inside the block, each launch on `meta` calls `listener` with its cost."""
    with ExitStack() as stack:
        if importlib.util.find_spec("triton") is not None:
            for family in _FAMILIES:
                module = _triton_module(family)
                launch = partial(_launch, module.launch, listener)
                stack.enter_context(replaced(module, launch=launch))
            stack.enter_context(_noting_the_context_length())
        yield


def _triton_module(family: str) -> Any:
    return importlib.import_module(f"fastgrpo.kernels.{family}_triton")


def _launch(
    launch: Callable[..., None],
    listener: Callable[[Cost], None],
    kernel: Any,
    grid: tuple[int, ...],
    output: Tensor,
    *args: object,
    longest: int | None = None,
    **options: object,
) -> None:
    if not output.is_meta:
        launch(kernel, grid, output, *args, **options)
        return
    names = inspect.signature(kernel.fn).parameters
    arguments = _Arguments(**dict(zip(names, args, strict=False)), **options, longest=longest)
    cost_of = _COSTS.get(kernel.fn.__name__, _each_tensor_once)
    listener(cost_of(arguments))


@contextmanager
def _noting_the_context_length() -> Iterator[None]:
    """Attention's kernels read the lengths from a tensor, so `_launch` is told the longest."""
    module = _triton_module("decode")
    attention = module.decode_attention

    def decode_attention(*args: Any) -> Tensor:
        *_, contexts, _ = args
        with replaced(module, launch=partial(module.launch, longest=contexts.longest)):
            return attention(*args)

    with replaced(module, decode_attention=decode_attention):
        yield


def _each_tensor_once(args: _Arguments) -> Cost:
    return Cost(args.tensors())


def _attention_splits(args: _Arguments, *, on_tensor_cores: bool) -> Cost:
    flops = 4 * args.query_ptr.numel() * min(args.longest, args.window)
    return Cost(args.tensors(), flops, on_tensor_cores)


def _attention_join(args: _Arguments) -> Cost:
    """Of the KV cache it touches only the pages that get the new keys and values."""
    read = [args.query_ptr, args.key_ptr, args.value_ptr, args.means_ptr, args.masses_ptr]
    written = [args.key_ptr, args.value_ptr, args.out_ptr]
    return Cost(read + written)


def _embedding(args: _Arguments) -> Cost:
    """It reads as much of the table as it writes."""
    return Cost([args.out_ptr, args.out_ptr])


def _add_and_norm(args: _Arguments) -> Cost:
    return Cost(args.tensors(), _lora_flops(args.base_ptr, args.RANK))


def _gated(args: _Arguments) -> Cost:
    flops = _lora_flops(args.gate_ptr, args.GATE_RANK)
    flops += _lora_flops(args.up_ptr, args.UP_RANK)
    return Cost(args.tensors(), flops)


def _rotated(args: _Arguments) -> Cost:
    flops = _lora_flops(args.query_ptr, args.QUERY_RANK)
    flops += _lora_flops(args.key_ptr, args.KEY_RANK)
    flops += _lora_flops(args.value_ptr, args.VALUE_RANK)
    return Cost(args.tensors(), flops)


def _lora_flops(output: Tensor, rank: int) -> int:
    return 2 * output.numel() * rank


def _experts(args: _Arguments) -> Cost:
    """Assumes that the rows are spread evenly. An expert is read once for each tile of its rows."""
    rows = len(args.x_ptr)
    experts = len(args.weight_ptr)
    active = min(rows, experts)
    tiles = math.ceil(rows / (experts * args.ROWS))
    weights = [args.weight_ptr[:active]]
    if args.PACKED:
        weights.append(args.scales_ptr[:active])
    moved = [args.x_ptr, args.out_ptr, *weights * tiles]
    return Cost(moved, 2 * args.out_ptr.numel() * args.INPUTS, args.DOT)


def _glu(args: _Arguments) -> Cost:
    moved = [args.gate_ptr, args.up_ptr, args.out_ptr]
    if args.BACKWARD:  # `out` first holds the upstream gradient, so it is read too.
        moved += [args.grad_gate_ptr, args.grad_up_ptr, args.out_ptr]
    return Cost(moved)


def _draw(args: _Arguments) -> Cost:
    """Assumes that no chunk is skipped, which is true only for a nearly uniform distribution."""
    search_passes = PROBABILITY_BITS // _triton_module("sampling").BITS_AT_ONCE.value
    passes = 0  # over the whole vocabulary
    if args.TOP_K:
        passes += search_passes
    if args.TOP_P:
        passes += search_passes
    if args.TOP_K and args.TOP_P:
        passes += 1
    if args.HAS_FLOOR:
        passes += 1
    moved = [args.logits_ptr] * passes
    moved.append(args.logits_ptr[:, : args.CHUNK])
    moved += [args.summary_ptr, args.uniforms_ptr, args.tokens_ptr, args.logprobs_ptr]
    return Cost(moved)


_COSTS: dict[str, Callable[[_Arguments], Cost]] = {
    "sums_kernel": partial(_attention_splits, on_tensor_cores=False),
    "dots_kernel": partial(_attention_splits, on_tensor_cores=True),
    "join_kernel": _attention_join,
    "rows_kernel": _embedding,
    "add_and_norm_kernel": _add_and_norm,
    "gated_kernel": _gated,
    "rotated_kernel": _rotated,
    "experts_kernel": _experts,
    "glu_kernel": _glu,
    "draw_kernel": _draw,
}
