"""The sampler's kernels and their torch version, against transformers' filters and an inversion in fp64."""

import math

import pytest
import torch
import transformers

from fastgrpo.kernels import sampling_torch, sampling_triton
from fastgrpo.kernels.sampling_torch import Filters
from tests.device import DEVICE

WARPERS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.fixture
def draw(backend, monkeypatch):
    """One row of logits, at each of some uniform numbers. A few tokens make a chunk."""
    monkeypatch.setattr(sampling_triton, "_CHUNK", 8)
    monkeypatch.setattr(sampling_torch, "_BLOCK", 8)
    code = sampling_triton if backend == "triton" else sampling_torch

    def at(logits, uniforms, seen=None, **settings):
        uniforms = torch.as_tensor(uniforms, dtype=torch.float64).to(DEVICE)
        seen = None if seen is None else seen.to(DEVICE).expand(len(uniforms), -1)
        tokens, logprobs = code.sample(
            logits.to(DEVICE).expand(len(uniforms), -1), Filters(**settings), uniforms, seen
        )
        return tokens.tolist(), logprobs.cpu()

    return at


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "repetition_penalty": 1.8},
        {"top_k": 5},
        {"top_k": 500, "min_p": 0.1},
        {"top_p": 0.6},
        {"top_p": 1e-6},
        {"top_k": 8, "top_p": 0.8},
        {"repetition_penalty": 1.3, "temperature": 1.4, "top_k": 12, "top_p": 0.9, "min_p": 0.35},
    ],
    ids=str,
)
def test_each_token_owns_the_interval_that_transformers_gives_it(draw, settings):
    """Just inside both ends of each interval, so the whole distribution is pinned down."""
    logits, seen = torch.randn(20), torch.arange(20) % 3 == 0
    scores = logits.double()[None]
    for name in (name for name in WARPERS if name in settings):
        scores = WARPERS[name](settings[name])(seen.nonzero().T, scores)
    probs = scores[0].softmax(0)
    allowed, ends = probs.nonzero()[:, 0], probs.cumsum(0)
    uniforms = torch.cat([(ends - probs)[allowed] + 1e-6, ends[allowed] - 1e-6])

    tokens, logprobs = draw(
        logits, uniforms, seen if "repetition_penalty" in settings else None, **settings
    )
    assert tokens == allowed.tolist() * 2
    torch.testing.assert_close(
        logprobs, (logits / settings.get("temperature", 1)).log_softmax(0)[tokens]
    )


def test_tokens_that_tie_are_kept_together_but_count_towards_top_p_only_up_to_k(draw):
    logits = (
        torch.full((40,), 0.01)
        .index_put((torch.tensor([3, 17, 20, 39]),), torch.tensor([2.0, 5, 2, 2]))
        .log()
    )
    uniforms = [0.1, 0.5, 0.7, 0.9]
    assert draw(logits.half(), uniforms, top_k=2)[0] == [3, 17, 20, 39]
    assert draw(logits.half(), uniforms, top_p=0.5)[0] == [3, 17, 20, 39]
    assert draw(logits.half(), uniforms, top_k=2, top_p=0.7)[0] == [17] * 4  # 5 of 5 + 2 is enough


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 2}, {"top_k": 30, "top_p": 0.99}, {"min_p": 0.1}], ids=str
)
def test_the_ends_of_the_unit_interval_pick_no_forbidden_token(draw, settings):
    logits = torch.full((70,), -math.inf).index_put(
        (torch.tensor([20, 50]),), torch.tensor([1.0, 2.0])
    )
    assert draw(logits, [0.0, 1 - 2**-53], **settings)[0] == [20, 50]


def test_greedy_takes_the_first_of_the_best_after_the_penalty(draw):
    logits = torch.zeros(40).index_put(
        (torch.tensor([5, 20, 22, 38]),), torch.tensor([4.0, 3, 3, 3])
    )
    tokens, logprobs = draw(
        logits, [0.9], torch.arange(40) == 5, temperature=0, repetition_penalty=2.0, top_p=0.1
    )
    assert tokens == [20]
    torch.testing.assert_close(logprobs[0], logits.log_softmax(0)[20])


@pytest.mark.filterwarnings(
    "ignore::RuntimeWarning"
)  # The interpreter's NumPy remarks on each NaN.
@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize(
    ("places", "value"), [([21], math.nan), ([21], math.inf), (range(40), math.nan)]
)
def test_logits_that_are_not_finite_give_nan_and_a_token_that_exists(draw, settings, places, value):
    (token,), logprobs = draw(
        torch.randn(40).index_fill(0, torch.tensor(places), value), [0.5], **settings
    )
    assert 0 <= token < 40
    assert logprobs.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("code", [sampling_torch, sampling_triton], ids=["torch", "triton"])
def test_a_real_vocabulary_reaches_its_rare_tokens(code, dtype):
    logits = (torch.randn(2, 151_936) * 3).index_fill(1, torch.tensor([7]), 22.0).to(dtype)
    probs = logits.double().softmax(1)
    wanted = torch.tensor([[150_000 + probs[row, 150_000:].argmax()] for row in range(2)])
    uniforms = (probs.cumsum(1) - probs / 2).gather(1, wanted)[:, 0]
    tokens, logprobs = code.sample(logits.to(DEVICE), Filters(), uniforms.to(DEVICE), None)
    assert tokens.tolist() == wanted[:, 0].tolist()
    torch.testing.assert_close(logprobs.cpu(), probs.log().gather(1, wanted)[:, 0].float())
