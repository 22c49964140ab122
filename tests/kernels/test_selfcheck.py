import pytest
import torch

from fastgrpo.kernels import backends, fused_logprob, tiles_torch, tiles_triton
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.kernels.transform import Transform
from tests.device import DEVICE
from tests.kernels.reference import DTYPES, log_softmax, random

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.fixture(params=["wrong", "raises"])
def broken_kernel(request, monkeypatch):
    def tile(logits, *arguments):
        if request.param == "raises":
            raise RuntimeError("no kernel image")
        return tiles_torch.logprob_tile(logits * 1.001, *arguments)

    monkeypatch.setattr(tiles_triton, "logprob_tile", tile)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_auto_takes_triton_and_leaves_the_random_state(dtype, softcap):
    state = torch.get_rng_state()
    assert (
        backends.choose_backend("auto", DEVICE, dtype, Transform(softcap=softcap)) is tiles_triton
    )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("broken_kernel")
def test_the_torch_version_takes_over_with_one_warning(monkeypatch, caplog):
    monkeypatch.delenv("FASTGRPO_STRICT")
    hidden, weight, targets = random(2, 8), random(50, 8), torch.tensor([3, 3], device=DEVICE)
    for _ in range(2):
        torch.testing.assert_close(
            fused_logprob(hidden, weight, targets)[0], log_softmax(hidden, weight)[:, 3]
        )
    assert len(caplog.records) == 1
    assert "Triton head kernel" in caplog.text


@pytest.mark.usefixtures("broken_kernel")
def test_strict_mode_raises():
    with pytest.raises(SelfCheckError, match="Unset FASTGRPO_STRICT"):
        backends.choose_backend("auto", DEVICE, torch.float32, Transform())


def test_triton_on_a_cpu_names_the_way_out(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        backends.choose_backend("triton", torch.device("cpu"), torch.float32, Transform())
