import pytest
import torch

from fastgrpo.kernels import chunked_kl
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

# In half precision the difference of two distant hidden states is rounded once.
VALUE_ERROR = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 1e-2}


def compare(
    hidden, ref_hidden, weight, backend, bias=None, ref_weight=None, ref_bias=None, **options
):
    hidden.requires_grad_()
    upstream = (1 + random(len(hidden)).abs()) * 1024  # as under fp16's loss scale
    kl = chunked_kl(
        hidden,
        ref_hidden,
        weight,
        bias=bias,
        ref_weight=ref_weight,
        ref_bias=ref_bias,
        backend=backend,
        **options,
    )

    twins = [exact(tensor) for tensor in (hidden, weight, bias)]
    policy = log_softmax(*twins, **options)
    head = (weight if ref_weight is None else ref_weight, bias if ref_bias is None else ref_bias)
    reference = log_softmax(exact(ref_hidden), *map(exact, head), **options).detach()
    expected = (policy.exp() * (policy - reference)).sum(1)
    assert kl.dtype == torch.float32
    torch.testing.assert_close(kl.double(), expected, rtol=VALUE_ERROR[hidden.dtype], atol=0)
    for actual, wanted in zip(
        gradients(kl, upstream, [hidden, weight, bias]),
        gradients(expected, upstream, twins),
        strict=True,
    ):
        assert_rows_close(actual, wanted, GRADIENT_ERROR[actual.dtype])
    return kl


def nearby(tensor, distance):
    return tensor.detach() + random(*tensor.shape, dtype=tensor.dtype, scale=distance)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("distance", [0.2, 1.0])
def test_matches_fp64(backend, dtype, options, distance):
    hidden, weight, bias = (
        random(6, 32, dtype=dtype),
        random(300, 32, dtype=dtype, scale=0.4),
        random(300, dtype=dtype),
    )
    compare(hidden, nearby(hidden, distance), weight, backend, bias, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_near_zero(backend, dtype, softcap):
    hidden, weight = random(4, 64, dtype=dtype), random(9000, 64, dtype=dtype, scale=0.4)
    assert compare(hidden, nearby(hidden, 1e-3), weight, backend, softcap=softcap).max() < 2e-5


def test_zero_at_the_reference(backend):
    hidden = random(3, 16).requires_grad_()
    kl = chunked_kl(hidden, hidden, random(9000, 16), softcap=30.0, backend=backend)
    kl.sum().backward()
    assert kl.max() < 1e-15
    assert not hidden.grad.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_confident_tokens(backend, dtype):
    weight = torch.nn.functional.normalize(random(9000, 128), dim=1).to(dtype)
    hidden = (weight[[0, 4000, 8999]] * torch.tensor([[14.0], [18.0], [22.0]], device=DEVICE)).to(
        dtype
    )
    compare(hidden, nearby(hidden, 0.5), weight, backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_flat_distribution(backend, dtype):
    hidden = random(2, 16, dtype=dtype, scale=1e-2)
    compare(hidden, nearby(hidden, 1e-2), random(151936, 16, dtype=dtype) + 1, backend)


@pytest.mark.usefixtures("small_tiles")
def test_policies_that_share_no_mass(backend):
    hidden = random(3, 32)
    assert compare(hidden, -20 * hidden, random(300, 32, scale=0.5), backend).min() > 200


@pytest.mark.parametrize("vocabulary", [2, 63, 8193])
def test_any_vocabulary(backend, vocabulary):
    compare(random(3, 16), random(3, 16), random(vocabulary, 16, scale=0.3), backend)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[-1]], ids=str)
def test_trainable_head_beside_its_own_reference(backend, dtype, options):
    hidden, weight, bias = (
        random(6, 32, dtype=dtype),
        random(300, 32, dtype=dtype, scale=0.15),
        random(300, dtype=dtype),
    )
    reference = {"ref_weight": nearby(weight, 0.05), "ref_bias": nearby(bias, 0.1)}
    compare(
        hidden,
        nearby(hidden, 0.2),
        weight.requires_grad_(),
        backend,
        bias.requires_grad_(),
        **reference,
        **options,
    )


def test_the_reference_takes_no_gradient_through_a_shared_head(backend):
    ref_hidden = random(3, 8).requires_grad_()
    assert not chunked_kl(random(3, 8), ref_hidden, random(50, 8), backend=backend).requires_grad
    compare(random(3, 8), ref_hidden, random(50, 8, scale=0.3).requires_grad_(), backend)


def test_reference_of_another_width(backend):
    compare(
        random(3, 8),
        random(3, 24),
        random(50, 8),
        backend,
        ref_weight=random(50, 24),
        ref_bias=random(50),
    )


@pytest.mark.usefixtures("small_tiles")
def test_non_contiguous_input(backend):
    compare(
        random(64, 6).T[:, ::2], random(12, 32)[::2], random(32, 600, scale=0.3).T[::2], backend
    )


def test_no_rows(backend):
    hidden = random(0, 8).requires_grad_()
    kl = chunked_kl(hidden, random(0, 8), random(50, 8), backend=backend)
    kl.sum().backward()
    assert (kl.shape, hidden.grad.shape) == ((0,), (0, 8))


def test_mismatched_reference_is_named():
    with pytest.raises(ValueError, match="same tokens and vocabulary"):
        chunked_kl(random(3, 8), random(2, 8), random(50, 8))
    with pytest.raises(ValueError, match="ref_hidden"):
        chunked_kl(random(3, 8), random(3, 9), random(50, 8))
