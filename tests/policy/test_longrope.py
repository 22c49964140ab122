"""Under LongRoPE, each row gets what transformers gives it alone, whatever runs beside it."""

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.patches import rotary
from fastgrpo.policy import engines, fast_paths
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from tests import tiny

LIMIT = 24
FACTORS = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


class Hashable(dict):
    def __hash__(self):
        return 0


LONGROPE = {
    "original_max_position_embeddings": LIMIT,
    "rope_scaling": Hashable(FACTORS),
    "sliding_window": None,
}
# Short, turning long in its completion, at the limit, and long. They begin alike, so a cache might share their keys.
PROMPTS = [tuple(range(5, 5 + length)) for length in (4, LIMIT - 5, LIMIT, LIMIT + 6)]


@torch.no_grad()
def assert_each_row_is_as_alone(model):
    params = SamplingParams(n=2, max_tokens=12, ignore_eos=True, seed=0)
    for prompt, group in zip(
        PROMPTS, engines.generate(Policy.of(model.eval()), PROMPTS, params), strict=True
    ):
        for completion in group:
            ids = torch.tensor([prompt + completion.token_ids], device=model.device)
            ends = range(len(prompt), ids.shape[1])
            alone = [
                model(ids[:, :end]).logits[0, -1].log_softmax(0)[ids[0, end]].item() for end in ends
            ]
            assert completion.logprobs == pytest.approx(alone, abs=1e-3)


@pytest.fixture
def phi(folder_of):
    model = tiny.load(folder_of("phi3", **LONGROPE))
    assert rotary.longest_short_row(model.config) == LIMIT
    return model


@pytest.mark.parametrize("engine", ["BuiltinEngine", "PaddedEngine"])
def test_sampling(phi, monkeypatch, engine):
    if engine == "PaddedEngine":
        monkeypatch.setattr(fast_paths, "builtin_engine", lambda _: None)
    assert type(engines.best_engine(Policy.of(phi))).__name__ == engine
    assert_each_row_is_as_alone(phi)


@pytest.mark.parametrize("packed", [True, False])
def test_scoring(phi, monkeypatch, packed):
    monkeypatch.setattr(fast_paths, "has_known_layers", lambda _: packed)
    sequences = [
        TokenSequence(prompt, (7,) * count, (True,) * count)
        for prompt in PROMPTS
        for count in (3, 9)
    ]
    for sequence, ours in zip(
        sequences, tiny.scored(Scorer(Policy.of(phi)), sequences), strict=True
    ):
        alone = tiny.plain_logprobs(phi, sequence.prompt_ids, sequence.completion_ids)
        assert ours == pytest.approx(alone.tolist(), abs=1e-3)


def test_fixed_frequencies_outlast_a_pass_of_the_other_kind(phi):
    x, positions = torch.zeros(1, device=phi.device), torch.tensor([[5]], device=phi.device)
    ((module, fixed),) = rotary.with_fixed_frequencies(phi, 2).items()
    expected = module(x, positions)
    module(x, positions + LIMIT)
    torch.testing.assert_close(fixed(x, positions), expected)
