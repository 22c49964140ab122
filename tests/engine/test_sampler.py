import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine.sampler import sample, seen_mask
from tests.device import DEVICE
from tests.kernels.test_sampling import WARPERS


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_k": 500},
        {"top_p": 0.7},
        {"top_p": 1e-6},
        {"min_p": 0.1},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 1.3, "temperature": 1.4, "top_k": 12, "top_p": 0.9, "min_p": 0.15},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    draws, seen = 4000, list(range(0, 40, 3))
    logits = (torch.randn(1, 40) * 1.5).to(DEVICE)
    scores = logits.clone()
    for name, value in settings.items():
        scores = WARPERS[name](value)(torch.tensor([seen], device=DEVICE), scores)
    expected = scores[0].softmax(0)

    # Evenly spaced uniforms give the distribution itself, with no sampling noise.
    uniforms = torch.arange(draws, dtype=torch.float64, device=DEVICE) / draws
    mask = seen_mask([seen] * draws, 40, DEVICE) if "repetition_penalty" in settings else None
    tokens, logprobs = sample(logits.expand(draws, -1), SamplingParams(**settings), uniforms, mask)
    torch.testing.assert_close(
        tokens.bincount(minlength=40) / draws, expected, rtol=0, atol=1.5 / draws
    )
    assert (expected[tokens] > 0).all()
    torch.testing.assert_close(
        logprobs, (logits[0] / settings.get("temperature", 1)).log_softmax(0)[tokens]
    )


def test_the_ends_of_the_unit_interval_pick_allowed_tokens():
    logits = torch.tensor([[-9.0, 1.0, 2.0, -9.0]] * 2, device=DEVICE)
    ends = logits.new_tensor([0.0, 1 - 2**-53], dtype=torch.float64)
    assert sample(logits, SamplingParams(top_k=2), ends, None)[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"n": 0},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": 0.9},
        {"min_p": 2},
        {"max_tokens": 0},
        {"stop": [""]},
        {"logprobs": 5},
    ],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}=.* It must be"):
        SamplingParams(**settings)
