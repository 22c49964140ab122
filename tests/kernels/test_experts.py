"""The experts' products and the lookup in a table on the host, against plain indexing in fp64."""

import pytest
import torch

from fastgrpo.kernels import cards, embedding_torch, embedding_triton, experts_torch, experts_triton
from fastgrpo.kernels.experts import grouped_product
from fastgrpo.kernels.experts_torch import Stacked
from tests.device import DEVICE
from tests.interpreter import loads_of
from tests.kernels.reference import DTYPES


def stacked(kind, dtype):
    """Four experts of 72 x 192, which no tile divides, and the same matrices written out."""
    if kind == "transposed":
        weight = torch.randn(4, 192, 72).to(DEVICE, dtype).mT
        return Stacked(weight), weight.double()
    block = {"nf4": 64, "mxfp4": 32}[kind]
    codes, values = torch.randint(16, (4, 72, 192), device=DEVICE), torch.randn(16, device=DEVICE)
    scales = torch.rand(4, 72, 192 // block).to(DEVICE, dtype)
    packed = (codes[..., ::2] * 16 + codes[..., 1::2]).to(torch.uint8)
    return Stacked(packed, scales, values), values[
        codes
    ].double() * scales.double().repeat_interleave(block, 2)


def assert_near(actual, expected):
    assert (actual - expected).norm() < max(
        2 * torch.finfo(actual.dtype).eps, 1e-5
    ) * expected.norm()


@pytest.fixture(params=[(7, 5), (8, 0)], ids=["sums", "dots"])
def card(request, monkeypatch):
    """A real card takes its own way both times."""
    monkeypatch.setattr(cards, "ASSUMED_CARD", cards.Card(request.param, 40))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["transposed", "nf4", "mxfp4"])
@pytest.mark.parametrize("code", [experts_torch, experts_triton], ids=["torch", "triton"])
def test_each_row_meets_its_own_expert(card, code, kind, dtype):
    (matrices, plain), x = stacked(kind, dtype), torch.randn(21, 192).to(DEVICE, dtype)
    experts = [0, 0, 1] + [3] * 18  # more than a tile of rows
    actual = code.sorted_product(x, matrices, torch.tensor([0, 2, 3, 3, 21], device=DEVICE))
    assert_near(actual, torch.einsum("roi,ri->ro", plain[experts], x.double()))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only Triton's interpreter shows the loads")
@pytest.mark.parametrize(
    ("counts", "reads"), [([4, 4, 4, 4], 4), ([8, 0, 7, 1], 3), ([0, 9, 0, 7], 3)]
)
def test_an_expert_is_read_once_for_a_tile_of_its_rows(counts, reads):
    matrices, _ = stacked("mxfp4", torch.float16)
    starts = torch.tensor([0, *counts]).cumsum(0)
    with loads_of(matrices.weight) as loads:
        experts_triton.sorted_product(torch.randn(16, 192).half(), matrices, starts)
    assert sum(loads) == reads * matrices.weight[0].numel()


@pytest.mark.parametrize("kind", ["transposed", "nf4", "mxfp4"])
def test_sorted_rows_get_the_plain_product_and_gradient(kind):
    (matrices, plain), x = (
        stacked(kind, torch.float32),
        torch.randn(6, 192, device=DEVICE, requires_grad=True),
    )
    actual = grouped_product(x, matrices, [2, 0, 1, 3])
    expected, upstream = (
        torch.einsum("roi,ri->ro", plain[[0, 0, 2, 3, 3, 3]], x.double()),
        torch.randn_like(actual),
    )
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(out, x, upstream.to(out))[0] for out in (actual, expected)))


@pytest.mark.parametrize("code", [embedding_torch, embedding_triton], ids=["torch", "triton"])
def test_rows_are_read_from_a_table_on_the_host(code):
    table, ids = torch.randn(9, 1100).half(), torch.tensor([[8, 0], [3, 8]])
    table = table.pin_memory() if DEVICE.type == "cuda" else table
    assert torch.equal(code.rows_of(table, ids.to(DEVICE)).cpu(), table[ids])
