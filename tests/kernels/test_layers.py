"""RMSNorm, RoPE, the gated activations, dequantisation and the LoRA layers, against fp64 torch."""

import pytest
import torch
import torch.nn.functional as F

from fastgrpo.kernels import backends, layers, layers_torch, layers_triton, lora
from fastgrpo.kernels.lora import Projection, lora_linear, lora_mlp
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.layers.projections import four_bit
from tests.device import DEVICE
from tests.kernels.reference import DTYPES

EACH_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture
def code(backend, monkeypatch):
    module = layers_triton if backend == "triton" else layers_torch
    for user in (layers, lora):
        monkeypatch.setattr(user, "layer_code", lambda *_: module)
    return module


def draw(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype).requires_grad_()


def assert_agree(ours, exact, inputs, dtype, roundings=2):
    """In values and in every gradient, to a few roundings."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = ours(*inputs), exact(*wide)
    upstream = torch.randn_like(actual)
    pairs = zip(
        (actual, *torch.autograd.grad(actual, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, wide, upstream.double())),
        strict=True,
    )
    for got, wanted in pairs:
        assert (got - wanted).norm() < max(roundings * torch.finfo(dtype).eps, 1e-5) * wanted.norm()
    assert actual.dtype == dtype


@EACH_DTYPE
@pytest.mark.parametrize(
    ("shape", "offset", "scale"),
    [((2, 19, 100), 0.0, 1), ((3, 4100), 1.0, 900), ((5, 1, 7), 0.0, 1e-3)],
)
def test_rms_norm(code, dtype, shape, offset, scale):
    def exact(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (offset + weight)

    inputs = [draw(dtype, *shape, scale=scale), draw(dtype, shape[-1])]
    assert_agree(lambda x, weight: layers.rms_norm(x, weight, 1e-6, offset), exact, inputs, dtype)


@EACH_DTYPE
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "angle_rows"), [(9, 3, 64, 2), (4, 4, 80, 1), (2, 1, 6, 2)]
)
def test_rope(code, dtype, heads, key_heads, size, angle_rows):
    cos, sin = torch.randn(2, angle_rows, 5, size).to(DEVICE, dtype)

    def exact(*both):
        x = torch.cat(both, 1)
        return (
            x * cos[:, None]
            + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin[:, None]
        )

    inputs = [draw(dtype, 2, count, 5, size) for count in (heads, key_heads)]
    assert_agree(lambda q, k: torch.cat(layers.rope(q, k, cos, sin), 1), exact, inputs, dtype)


def activated(x, gelu):
    return F.gelu(x, approximate="tanh") if gelu else F.silu(x)


@EACH_DTYPE
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("scale", [1, 60])
def test_glu(code, dtype, gelu, scale):
    inputs = [draw(dtype, 3, 1111, scale=scale), draw(dtype, 3, 1111)]
    assert_agree(
        lambda g, u: layers.glu(g, u, gelu=gelu), lambda g, u: activated(g, gelu) * u, inputs, dtype
    )


@EACH_DTYPE
@pytest.mark.parametrize(
    ("kind", "nested", "block"), [("nf4", True, 64), ("nf4", False, 128), ("fp4", True, 64)]
)
def test_dequantise_is_bitsandbytes(code, dtype, kind, nested, block):
    functional = pytest.importorskip("bitsandbytes.functional")

    weight = draw(dtype, 130, 256).detach()
    packed, state = functional.quantize_4bit(
        weight, blocksize=block, compress_statistics=nested, quant_type=kind
    )
    packed.quant_state, out = state, torch.empty_like(weight)
    code.dequantise(four_bit(packed), out.flatten())
    torch.testing.assert_close(out, functional.dequantize_4bit(packed, state))


def projections(dtype, shapes, *, rank=4, quantised=False):
    weights = [draw(dtype, *shape, scale=shape[1] ** -0.5).detach() for shape in shapes]
    bias = draw(dtype, shapes[0][0]).detach()
    adapters = [
        draw(torch.float32, *s, scale=0.2) for n, k in shapes for s in ((rank, k), (n, rank))
    ]
    stored = weights
    if quantised:
        functional = pytest.importorskip("bitsandbytes.functional")
        stored = []
        for index, weight in enumerate(weights):
            packed, state = functional.quantize_4bit(
                weight, compress_statistics=True, quant_type="nf4"
            )
            packed.quant_state = state
            stored.append(four_bit(packed))
            weights[index] = functional.dequantize_4bit(packed, state)

    def ours(index, *adapters):
        own = adapters[2 * index : 2 * index + 2]
        return Projection(stored[index], None if index else bias, shapes[index], *own, 0.5)

    def exact(index, x, *adapters):
        merged = weights[index].double() + 0.5 * adapters[2 * index + 1] @ adapters[2 * index]
        return x @ merged.T + (0 if index else bias)

    return adapters, ours, exact


@EACH_DTYPE
@pytest.mark.parametrize(
    ("shape", "quantised"), [((40, 24), False), ((128, 64), True), ((64, 128), True)]
)
def test_lora_linear(dtype, shape, quantised):
    adapters, ours, exact = projections(dtype, [shape], rank=8, quantised=quantised)
    inputs = [draw(dtype, 2, 7, shape[1]), *adapters]
    assert_agree(
        lambda x, *ab: lora_linear(x, ours(0, *ab)), lambda *args: exact(0, *args), inputs, dtype
    )


@EACH_DTYPE
@pytest.mark.parametrize(("gelu", "stores"), [(False, False), (True, False), (False, True)])
def test_lora_mlp_in_slices_keeps_only_its_input_and_the_thin_products(
    code, monkeypatch, dtype, gelu, stores
):
    monkeypatch.setattr(lora, "SLICE_ELEMENTS", 200)
    adapters, ours, exact = projections(dtype, [(40, 24), (40, 24), (24, 40)])
    saved = []

    def fused(x, *ab):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            return lora_mlp(x, *(ours(index, *ab) for index in range(3)), gelu=gelu, stores=stores)

    def plain(x, *ab):
        return exact(2, activated(exact(0, x, *ab), gelu) * exact(1, x, *ab), *ab)

    inputs = [draw(dtype, 2, 7, 24), *adapters]
    assert_agree(fused, plain, inputs, dtype, roundings=4)
    assert (
        sum(map(torch.numel, saved))
        == sum(map(torch.numel, inputs)) + 3 * 14 * 4 + stores * 2 * 14 * 40
    )


@EACH_DTYPE
@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("rank", [4, 8])  # Only the second is put beside the weight.
def test_a_4bit_mlp_dequantises_each_weight_once_each_way(code, monkeypatch, dtype, stores, rank):
    monkeypatch.setattr(lora, "SLICE_ELEMENTS", 600)
    adapters, ours, exact = projections(
        dtype, [(128, 64), (128, 64), (64, 128)], rank=rank, quantised=True
    )
    backends.layer_code(DEVICE, dtype)  # Its self-check dequantises too.
    written, dequantise = [], code.dequantise
    monkeypatch.setattr(
        code, "dequantise", lambda weight, out: written.append(out) or dequantise(weight, out)
    )

    def fused(x, *ab):
        return lora_mlp(x, *(ours(index, *ab) for index in range(3)), gelu=False, stores=stores)

    def plain(x, *ab):
        return exact(2, activated(exact(0, x, *ab), False) * exact(1, x, *ab), *ab)

    inputs = [draw(dtype, 2, 7, 64), *adapters]
    assert_agree(fused, plain, inputs, dtype, roundings=4)
    assert [out.is_contiguous() for out in written] == [rank == 4, rank == 4, True] * 2

    output = fused(*inputs).sum()
    first, second = (torch.autograd.grad(output, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@EACH_DTYPE
@pytest.mark.parametrize("chooser", [backends.layer_code, backends.decode_code])
def test_the_self_checks_choose_triton(as_on_a_gpu, dtype, chooser):
    assert chooser(DEVICE, dtype).__name__.endswith("_triton")


@pytest.mark.parametrize(
    "name", ["rms_norm", "rms_norm_backward", "rope", "glu", "glu_backward_", "dequantise"]
)
def test_a_kernel_that_does_nothing_is_caught(as_on_a_gpu, monkeypatch, name):
    monkeypatch.setattr(layers_triton, name, lambda *args: args[:2] if name == "rope" else args[0])
    with pytest.raises(SelfCheckError, match="Triton layer kernels"):
        backends.layer_code(DEVICE, torch.float32)
    monkeypatch.delenv("FASTGRPO_STRICT")
    assert backends.layer_code(DEVICE, torch.float32) is layers_torch
