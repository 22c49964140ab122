"""Times one decode step of the built-in engine by itself, beside this device's roofline."""

import math
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from fastgrpo.bench import roofline
from fastgrpo.bench.meter import median_seconds
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.engine.decoder import DecodeBatch, Lane, Shape
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.rows import Row
from fastgrpo.engine.runner import Runner
from fastgrpo.engine.scheduler import TOKENS_PER_STEP, RunningRow
from fastgrpo.engine.types import Request
from fastgrpo.kernels.cards import Rates
from fastgrpo.patches.dispatch import Watcher, tensors_in
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy

MATRIX_SIZE = {"cuda": 4096, "cpu": 1024}  # enough to reach the device's peak rates
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "gemm_4bit")


class Products(Watcher):
    """Records the matrix products with weights and adapters, to run them again without the rest.

    Attention's products are left out. They differ in that every operand was made inside the block.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()

    def observe(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        is_product = operation.overloadpacket.__name__ in _PRODUCTS
        if is_product and any(x.untyped_storage() not in self._made for x in tensors_in(args)):
            self.calls.append(partial(operation, *args, **kwargs))
        if operation.is_view:
            return
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided:
                self._made.add(tensor.untyped_storage())

    def repeat(self) -> None:
        for call in self.calls:
            call()


def decoding(
    engine: BuiltinEngine, params: SamplingParams, rows: int, prompt_length: int, own_length: int
) -> tuple[Runner, DecodeBatch]:
    """Groups of rows that are a few tokens short of `own_length`, in a cache just large enough."""
    runner = engine.new_runner()
    first_own_page = 1 + groups_in(rows) * prompt_length
    runner.cache.grow(first_own_page + rows * own_length)
    runner.reserve_slots(1 + rows)
    for tensor in (*runner.cache.tensors, *runner.states.tensors):
        tensor.normal_()

    lanes: list[Lane] = []
    for index in range(rows):
        group = index // GROUP_SIZE
        request = Request(index, (group,) * prompt_length, params, str(index))
        row = Row(request, own_length, engine.tokenizer, set())
        row.token_ids = [0] * max(1, own_length - TOKENS_PER_STEP)
        prompt_start = 1 + group * prompt_length
        own_start = first_own_page + index * own_length
        pages = array("i", range(prompt_start, prompt_start + prompt_length))
        pages.extend(range(own_start, own_start + own_length))
        lanes.append([RunningRow(row, pages, prompt_length, 1 + index)])
    return runner, DecodeBatch(lanes, min(TOKENS_PER_STEP, own_length - 1))


def groups_in(rows: int) -> int:
    return math.ceil(rows / GROUP_SIZE)


def measure(
    policy: Policy, rates: Rates, rows: int, prompt_length: int, own_length: int, repeats: int
) -> dict[str, Any]:
    """The time includes copying the tokens to the host, which happens once in every few."""
    engine = best_engine(policy)
    if not isinstance(engine, BuiltinEngine):
        raise ValueError("the built-in engine cannot decode this model")
    with torch.no_grad(), policy.evaluating(), policy.autocast(keep_casts=True):
        runner, batch = decoding(engine, SamplingParams(), rows, prompt_length, own_length)
        try:
            decoder = runner.decoder(batch)
            decoder.run(batch)  # The first run compiles the kernels and captures the graph.
            seconds = median_seconds(lambda: decoder.run(batch), repeats) / batch.count
            # A run of one token leaves room for another, which is watched outside any graph.
            decoder.run(DecodeBatch(batch.lanes, 1))
            with Products() as products:
                decoder.decode_token(Shape(rows, prompt_length + own_length + 1))
        finally:
            runner.end_graphs()
        products_seconds = _replay_seconds(engine, products, repeats * batch.count)
    least = roofline.least(
        policy.model,
        policy.dtype,
        rows=rows,
        prompts=groups_in(rows),
        prompt_length=prompt_length,
        own_length=own_length,
    )
    return {
        "context": prompt_length + own_length,
        "graphs": engine.graphs is not None,
        "seconds": seconds,
        "products_seconds": products_seconds,
        "roofline_seconds": least.seconds(rates),
    }


def _replay_seconds(engine: BuiltinEngine, products: Products, repeats: int) -> float:
    """The products run in a CUDA graph if the engine's step does."""
    if engine.graphs is None:
        return median_seconds(products.repeat, repeats)
    with engine.graphs() as capture:
        return median_seconds(capture(products.repeat), repeats)


def measured_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """What this device reaches on a large copy, and on a large matrix product."""
    size = MATRIX_SIZE[device.type]
    source = torch.ones(16, size, size, dtype=dtype, device=device)
    target = source.clone()
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    matrix @ matrix  # The first call loads cuBLAS.
    flops = 2 * size**3 / median_seconds(lambda: matrix @ matrix, 5)
    bandwidth = 2 * source.nbytes / median_seconds(lambda: target.copy_(source), 5)
    return Rates(bandwidth, flops, plain_flops=flops)
