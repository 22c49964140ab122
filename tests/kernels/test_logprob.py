import math

import pytest
import torch

from fastgrpo.kernels import fused_logprob, matmul, torch_settings
from tests.device import DEVICE
from tests.kernels.reference import (
    DTYPES,
    GRADIENT_ERROR,
    OPTIONS,
    assert_rows_close,
    exact,
    gradients,
    log_softmax,
    random,
)


def compare(hidden, weight, targets, backend, bias=None, upstream=None, **options):
    hidden.requires_grad_()
    upstream = random(len(hidden)) if upstream is None else upstream
    logprob, entropy = fused_logprob(hidden, weight, targets, bias=bias, backend=backend, **options)

    twins = [exact(tensor) for tensor in (hidden, weight, bias)]
    everything = log_softmax(*twins, **options)
    expected = everything.gather(1, targets[:, None].long())[:, 0]
    assert logprob.dtype == entropy.dtype == torch.float32
    assert not entropy.requires_grad
    torch.testing.assert_close(logprob.double(), expected, rtol=5e-5, atol=0)
    torch.testing.assert_close(
        entropy.double(), torch.special.entr(everything.exp()).sum(1), rtol=1e-4, atol=1e-7
    )
    for actual, wanted in zip(
        gradients(logprob, upstream, [hidden, weight, bias]),
        gradients(expected, upstream, twins),
        strict=True,
    ):
        assert_rows_close(actual, wanted, GRADIENT_ERROR[actual.dtype])


def some_targets(rows, vocabulary):
    targets = torch.randint(vocabulary, (rows,), device=DEVICE)
    targets[0], targets[-1] = 0, vocabulary - 1
    return targets


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("with_bias", [False, True])
def test_matches_fp64(backend, dtype, options, with_bias):
    bias = random(300, dtype=dtype) if with_bias else None
    hidden, weight = random(6, 32, dtype=dtype), random(300, 32, dtype=dtype, scale=0.5)
    compare(hidden, weight, some_targets(6, 300), backend, bias, **options)


@pytest.mark.parametrize("vocabulary", [2, 63, 8191, 8192, 8193, 50257])
def test_any_vocabulary(backend, vocabulary):
    compare(random(3, 16), random(vocabulary, 16, scale=0.5), some_targets(3, vocabulary), backend)


def test_a_vocabulary_of_one_is_certain(backend):
    hidden = random(2, 8).requires_grad_()
    logprob, entropy = fused_logprob(hidden, random(1, 8), some_targets(2, 1), backend=backend)
    logprob.sum().backward()
    assert logprob.tolist() == entropy.tolist() == [0, 0]
    assert not hidden.grad.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_confident_tokens_keep_their_gradient(backend, dtype):
    weight = torch.nn.functional.normalize(random(9000, 128), dim=1).to(dtype)
    targets = some_targets(4, 9000)
    hidden = (weight[targets] * torch.tensor([[14.0], [18.0], [22.0], [26.0]], device=DEVICE)).to(
        dtype
    )
    assert -1e-6 < fused_logprob(hidden, weight, targets, backend=backend)[0][-1] < 0
    # The upstream gradient stands for fp16's loss scale, without which the result itself would underflow.
    compare(hidden, weight, targets, backend, upstream=torch.full((4,), 65536.0, device=DEVICE))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_flat_distribution(backend, dtype):
    weight = random(151936, 16, dtype=dtype) + 3
    compare(random(2, 16, dtype=dtype, scale=1e-3), weight, some_targets(2, 151936), backend)


def test_small_upstream_gradient_does_not_underflow_in_fp16(backend):
    hidden, weight = (
        random(3, 32, dtype=torch.float16, scale=0.1),
        random(20000, 32, dtype=torch.float16) + 4,
    )
    compare(
        hidden,
        weight,
        some_targets(3, 20000),
        backend,
        upstream=torch.full((3,), 1e-4, device=DEVICE),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_products_rounded_to_half_as_on_old_torch(backend, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "has_fp32_output", lambda *_: False)
    monkeypatch.setattr(matmul, "widens_operands", lambda *_: False)
    # Flat, with a mean far from zero: the case where a badly scaled tile overflows.
    hidden, weight = (
        random(2, 16, dtype=dtype, scale=1e-3).requires_grad_(),
        random(20000, 16, dtype=dtype) + 10,
    )
    targets, twin = some_targets(2, 20000), exact(hidden)
    fused_logprob(hidden, weight, targets, backend=backend)[0].sum().backward()
    log_softmax(twin, weight.double()).gather(1, targets[:, None]).sum().backward()
    assert_rows_close(hidden.grad, twin.grad, 10 * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[-1]], ids=str)
def test_trainable_head(backend, dtype, options):
    weight, bias = (
        random(300, 32, dtype=dtype, scale=0.15).requires_grad_(),
        random(300, dtype=dtype).requires_grad_(),
    )
    targets = some_targets(6, 300)
    targets[1] = targets[2]
    compare(
        random(6, 32, dtype=dtype),
        weight,
        targets,
        backend,
        bias,
        upstream=random(6, scale=100),
        **options,
    )


def test_bias_alone_trains(backend):
    hidden, weight, bias, targets = (
        random(3, 8),
        random(50, 8),
        random(50).requires_grad_(),
        some_targets(3, 50),
    )
    fused_logprob(hidden, weight, targets, bias=bias, backend=backend)[0].sum().backward()
    expected = targets.bincount(minlength=50) - log_softmax(hidden, weight, bias).exp().sum(0)
    torch.testing.assert_close(bias.grad, expected)


@pytest.mark.usefixtures("small_tiles")
def test_non_contiguous_input(backend):
    hidden, weight, bias = (
        random(64, 6).T[:, ::2],
        random(32, 600, scale=0.5).T[::2],
        random(600)[::2],
    )
    compare(hidden, weight, some_targets(12, 300).int()[::2], backend, bias)


@pytest.mark.usefixtures("small_tiles")
def test_tokens_banned_by_an_infinite_bias(backend):
    hidden, weight, bias = random(3, 8).requires_grad_(), random(300, 8), random(300)
    bias[:200] = -math.inf
    targets = some_targets(3, 100)
    logprob, entropy = fused_logprob(hidden, weight, targets + 200, bias=bias, backend=backend)
    allowed = log_softmax(hidden, weight[200:], bias[200:])
    expected = allowed.gather(1, targets[:, None])[:, 0]
    torch.testing.assert_close((logprob, entropy), (expected, -(allowed.exp() * allowed).sum(1)))
    torch.testing.assert_close(
        torch.autograd.grad(logprob.sum(), hidden), torch.autograd.grad(expected.sum(), hidden)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_stays_in_its_row(backend, softcap):
    hidden = random(3, 8)
    hidden[1, 0] = math.nan
    logprob, _ = fused_logprob(
        hidden, random(50, 8), some_targets(3, 50), softcap=softcap, backend=backend
    )
    assert logprob.isnan().tolist() == [False, True, False]


def test_no_rows(backend):
    hidden, weight = random(0, 8).requires_grad_(), random(50, 8).requires_grad_()
    logprob, entropy = fused_logprob(hidden, weight, some_targets(1, 50)[:0], backend=backend)
    logprob.sum().backward()
    assert logprob.shape == entropy.shape == (0,)
    assert hidden.grad.shape == (0, 8)
    assert not weight.grad.any()


def test_autocast_sets_the_precision_of_the_products(backend):
    hidden, weight, targets = random(3, 32), random(300, 32), some_targets(3, 300)
    with torch.autocast(DEVICE.type, torch.float16):
        logprob, _ = fused_logprob(hidden, weight, targets, backend=backend)
    expected = log_softmax(hidden.half().double(), weight.half().double()).gather(
        1, targets[:, None]
    )[:, 0]
    torch.testing.assert_close(logprob.double(), expected, rtol=1e-5, atol=0)
    assert torch_settings.product_dtype(hidden, weight.half()) == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(1, 2, 8)}, "Flatten a batch"),
        ({"weight": torch.zeros(8, 50)}, r"weight \[vocabulary, H\]"),
        ({"weight": torch.zeros(50, 8, dtype=torch.uint8)}, "weight is torch.uint8"),
        ({"weight": torch.zeros(50, 8, device="meta")}, "weight is on meta"),
        ({"bias": torch.zeros(49)}, r"bias \[50\]"),
        ({"targets": torch.tensor([1])}, "one for each row"),
        ({"targets": torch.tensor([1.0, 2.0])}, "int64 or int32"),
        ({"targets": torch.tensor([1, -100])}, "holds -100"),
        ({"targets": torch.tensor([1, 50])}, "holds 50"),
        ({"temperature": 0}, "temperature must be"),
        ({"softcap": -1}, "softcap must be"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {
        "hidden": torch.zeros(2, 8),
        "weight": torch.zeros(50, 8),
        "targets": torch.tensor([1, 2]),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        fused_logprob(**good | change)
