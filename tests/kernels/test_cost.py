"""Arithmetic and memory at full size, counted on the meta device, and real tensors past 2^31 elements."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.meta_gpu import meta_gpu
from fastgrpo.kernels import chunked_kl, fused_logprob, matmul, tiles_torch, tiling
from tests.device import DEVICE
from tests.kernels.reference import random

MIB = 2**20


class PeakBytes(TorchDispatchMode):
    """The most bytes that were alive at once, among the storages made inside the block."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs = {
            id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)
        }
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in inputs:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.fixture
def on_meta():
    with meta_gpu():
        yield


def meta(*shape, dtype=torch.float32, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def test_a_frozen_head_costs_two_products(on_meta):
    rows, size, vocabulary = 2000, 1536, 151936
    hidden = meta(rows, size, grad=True)
    with FlopCounterMode(display=False) as counter:
        fused_logprob(hidden, meta(vocabulary, size), meta(rows, dtype=torch.long))[
            0
        ].sum().backward()
    assert counter.get_total_flops() == 2 * (2 * rows * size * vocabulary)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        fused_logprob(hidden, meta(vocabulary, size), meta(rows, dtype=torch.long))
    assert counter.get_total_flops() == 2 * rows * size * vocabulary


@pytest.mark.parametrize("operation", ["logprob", "kl"])
@pytest.mark.parametrize(
    ("rows", "size", "vocabulary", "dtype", "head", "products"),
    [
        (2100, 576, 17000, torch.float32, "frozen", "direct"),
        (2100, 576, 17000, torch.float16, "frozen", "rounded"),
        (1500, 4096, 17000, torch.bfloat16, "frozen", "direct"),
        (900, 4096, 7000, torch.bfloat16, "frozen", "widened"),
        (900, 4096, 2000, torch.float16, "trained", "rounded"),
        (1800, 256, 17000, torch.float16, "trained", "widened"),
        (40000, 2048, 10, torch.float16, "trained", "direct"),
        (64, 1024, 262144, torch.bfloat16, "frozen", "direct"),
    ],
)
def test_scratch_stays_under_128_mib(
    backend, operation, rows, size, vocabulary, dtype, head, products, on_meta, monkeypatch
):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    if products != "direct":
        monkeypatch.setattr(matmul, "has_fp32_output", lambda *_: False)
        for module in (matmul, tiling):
            monkeypatch.setattr(module, "widens_operands", lambda *_: products == "widened")
    hidden, weight = (
        meta(rows, size, dtype=dtype, grad=True),
        meta(vocabulary, size, dtype=dtype, grad=head == "trained"),
    )
    targets, ref_hidden, upstream = (
        meta(rows, dtype=torch.long),
        meta(rows, size, dtype=dtype),
        meta(rows),
    )
    options = {"bias": meta(vocabulary, dtype=dtype), "softcap": 30.0, "backend": backend}

    with PeakBytes() as forward:
        if operation == "logprob":
            result, _ = fused_logprob(hidden, weight, targets, **options)
        else:
            result = chunked_kl(hidden, ref_hidden, weight, **options)
    kept = forward.live
    with PeakBytes() as backward:
        result.backward(upstream)

    # The forward pass keeps its results and the hidden states' gradient, in fp32.
    assert kept <= rows * (4 * size + 24) + 4096
    assert MIB < forward.peak - kept <= 128 * MIB
    assert backward.peak - hidden.grad.nbytes - weight.requires_grad * weight.nbytes <= 128 * MIB


def test_the_tile_does_not_grow_with_the_problem():
    code = tiles_torch
    plans = [
        tiling.plan_tiles(
            [meta(vocabulary, 4096)], torch.float32, None, code, tiles=code.KL_TILES, trains=False
        )
        for vocabulary in (32000, 2**22)
    ]
    assert plans[0] == plans[1]
    assert {rows.stop - rows.start for rows in plans[0].rows(meta(2**20, 4096))} == {
        plans[0].height
    }


def test_tensors_that_span_more_than_2_to_the_31_elements(backend):
    # Most of this memory is never touched.
    storage = torch.empty(2**31 + 2**27, dtype=torch.float16, device=DEVICE)
    weight = storage.as_strided((130, 16), (2**24 + 2**16, 1)).copy_(random(130, 16))
    hidden = (
        storage.as_strided((3, 16), (2**30 + 64, 1), 32)
        .copy_(random(3, 16))
        .detach()
        .requires_grad_()
    )
    ref_hidden, targets = (
        random(3, 16, dtype=torch.float16),
        torch.tensor([0, 128, 129], device=DEVICE),
    )

    def run(hidden, weight):
        logprob, _ = fused_logprob(hidden, weight, targets, backend=backend)
        kl = chunked_kl(hidden, ref_hidden, weight, backend=backend)
        return logprob, kl, torch.autograd.grad((logprob + kl).sum(), hidden)

    torch.testing.assert_close(run(hidden, weight), run(hidden.contiguous(), weight.contiguous()))
