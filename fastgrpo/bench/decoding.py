"""One decode step of the built-in engine by itself: set up for counting, or timed beside this device's roofline."""

from array import array
from collections.abc import Callable
from contextlib import nullcontext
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
        is_product = operation.overloadpacket.__name__ in (
            "mm",
            "bmm",
            "addmm",
            "addmm_",
            "gemm_4bit",
        )
        if is_product and any(x.untyped_storage() not in self._made for x in tensors_in(args)):
            self.calls.append(partial(operation, *args, **kwargs))
        if not operation.is_view:
            self._made.update(
                x.untyped_storage() for x in tensors_in(result) if x.layout == torch.strided
            )

    def repeat(self) -> None:
        for call in self.calls:
            call()


def decoding(
    engine: BuiltinEngine, params: SamplingParams, rows: int, prompt_length: int, own_length: int
) -> tuple[Runner, DecodeBatch]:
    """Groups of rows that are a few tokens short of `own_length`, and a runner whose cache is just that long."""
    runner, lanes, first_own = engine.new_runner(), [], 1 + groups_in(rows) * prompt_length
    runner.cache.grow(first_own + rows * own_length)
    runner.reserve_slots(1 + rows)
    for tensor in (*runner.cache.tensors, *runner.states.tensors):
        tensor.normal_()
    for index in range(rows):
        group = index // GROUP_SIZE
        prompt, own = 1 + group * prompt_length, first_own + index * own_length
        row = Row(
            Request(index, (group,) * prompt_length, params, str(index)),
            own_length,
            engine.tokenizer,
            set(),
        )
        row.token_ids = [0] * max(1, own_length - TOKENS_PER_STEP)
        pages = array("i", [*range(prompt, prompt + prompt_length), *range(own, own + own_length)])
        lanes.append(Lane([RunningRow(row, pages, prompt_length, 1 + index)]))
    return runner, DecodeBatch(lanes, min(TOKENS_PER_STEP, own_length - 1))


def groups_in(rows: int) -> int:
    return -(-rows // GROUP_SIZE)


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
            decoder.run(batch)  # It compiles the kernels and captures the graph.
            seconds = median_seconds(lambda: decoder.run(batch), repeats) / batch.count
            decoder.run(
                DecodeBatch(batch.lanes, 1)
            )  # It leaves room for one more token, outside any graph.
            with Products() as products:
                decoder.decode_token(Shape(rows, prompt_length + own_length + 1))
        finally:
            runner.end_graphs()
        with engine.graphs() if engine.graphs else nullcontext() as capture:
            repeat = capture(products.repeat) if capture else products.repeat
            products_seconds = median_seconds(repeat, repeats * batch.count)
    least = roofline.least(
        policy.model, policy.dtype, rows, groups_in(rows), prompt_length, own_length
    )
    return {
        "context": prompt_length + own_length,
        "graphs": engine.graphs is not None,
        "seconds": seconds,
        "products_seconds": products_seconds,
        "roofline_seconds": least.seconds(rates),
    }


def measured_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """What this device reaches on a large copy, and on a large matrix product."""
    size = MATRIX_SIZE[device.type]
    source = torch.ones(16, size, size, dtype=dtype, device=device)
    target, matrix = source.clone(), torch.randn(size, size, dtype=dtype, device=device)
    matrix @ matrix  # The first call loads cuBLAS.
    flops = 2 * size**3 / median_seconds(lambda: matrix @ matrix, 5)
    return Rates(2 * source.nbytes / median_seconds(lambda: target.copy_(source), 5), flops, flops)
