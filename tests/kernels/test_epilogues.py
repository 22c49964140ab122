"""What follows a decode step's products, against the same sums in fp64."""

import pytest
import torch
import torch.nn.functional as F

from fastgrpo.kernels import epilogues_torch, epilogues_triton
from fastgrpo.kernels.epilogues_torch import Norm, Projected
from tests.device import DEVICE
from tests.kernels.reference import DTYPES

pytestmark = [pytest.mark.parametrize("dtype", DTYPES, ids=str)]
ROWS = 9


@pytest.fixture
def code(backend):
    return epilogues_triton if backend == "triton" else epilogues_torch


def draw(dtype, *shape):
    return torch.randn(shape).to(DEVICE, dtype)


def projected(dtype, width, rank):
    """Columns of wider tensors, as joined products give them. Also returns their sum."""
    base, low, b = (
        draw(dtype, ROWS, width + 5)[:, 5:],
        draw(dtype, ROWS, rank + 3)[:, 3:],
        draw(dtype, rank, width) / 4,
    )
    return Projected(base, low, b) if rank else Projected(
        base
    ), base.double() + low.double() @ b.double()


def normed(x, norm):
    return (
        x
        * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        * (norm.weight.double() + norm.offset)
    )


def assert_near(actual, expected, dtype):
    assert (actual.dtype, actual.shape, actual.is_contiguous()) == (dtype, expected.shape, True)
    assert (actual - expected).norm() < max(2 * torch.finfo(dtype).eps, 1e-6) * expected.norm()


@pytest.mark.parametrize("rank", [0, 11])
def test_add_and_norm(code, dtype, rank):
    residual, (update, total), norm = (
        draw(dtype, ROWS, 72),
        projected(dtype, 72, rank),
        Norm(draw(dtype, 72), 0.1, 1.0),
    )
    expected = residual.double() + total
    for actual, wanted in zip(
        code.add_and_norm(residual, update, norm), (expected, normed(expected, norm)), strict=True
    ):
        assert_near(actual, wanted, dtype)


@pytest.mark.parametrize(("gelu", "ranks"), [(False, (16, 0)), (True, (3, 5))])
def test_gated(code, dtype, gelu, ranks):
    (gate, gates), (up, ups) = (projected(dtype, 600, rank) for rank in ranks)
    assert_near(
        code.gated(gate, up, gelu),
        (F.gelu(gates, approximate="tanh") if gelu else F.silu(gates)) * ups,
        dtype,
    )


@pytest.mark.parametrize("has_norms", [False, True])
def test_rotated(code, dtype, has_norms):
    inputs, totals = zip(
        *(projected(dtype, 24 * heads, rank) for heads, rank in ((2, 4), (1, 0), (1, 2))),
        strict=True,
    )
    cos, sin = draw(dtype, 2, ROWS, 24)
    norms = (
        (Norm(draw(dtype, 24), 0.1, 0.0), Norm(draw(dtype, 24), 0.3, 1.0)) if has_norms else None
    )
    *turning, values = (total.unflatten(1, (-1, 24)) for total in totals)
    turning = list(map(normed, turning, norms)) if norms else turning
    turned = [
        x * cos[:, None] + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin[:, None]
        for x in turning
    ]
    for actual, expected in zip(
        code.rotated(*inputs, cos, sin, norms), (*turned, values), strict=True
    ):
        assert_near(actual, expected, dtype)
