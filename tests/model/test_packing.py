"""Seeded random groups, cut and packed, against each sequence alone in the plain model."""

import random

import pytest
import torch

from fastgrpo.model import fast_paths, packing, scoring
from fastgrpo.model.runtime import Runtime
from tests import tiny


@pytest.mark.parametrize("seed", range(24))
def test_any_cut_of_any_groups_has_the_plain_logprobs_and_gradient(folder_of, seed):
    generator = random.Random(seed)
    model = tiny.load(folder_of(generator.choice(["llama", "mistral", "gpt2"])))
    runtime = Runtime.of(model)

    def tokens():
        return tuple(generator.choices(range(len(tiny.VOCABULARY)), k=generator.choice([1, 1, 2, 7, 30])))

    prompts = [tokens() for _ in range(3)]
    sequences = [
        packing.TokenSequence(prompt, ids, (*(generator.random() < 0.8 for _ in ids[1:]), True))
        for prompt in generator.choices(prompts, k=generator.randint(1, 5))
        for ids in (tokens() for _ in range(generator.randint(1, 4)))
    ]
    budget = generator.choice([1, 20, 60, 1000])
    batches = packing.split(sequences, budget, packed=fast_paths.packs(runtime))
    assert fast_paths.packs(runtime)
    assert [sequence for batch in batches for sequence in batch] == sequences
    assert all(len(batch) == 1 or packing.token_cost(batch, packed=True) <= budget for batch in batches)

    ours = torch.cat(
        [
            scoring.predict(runtime, b.inputs, 1.0).logprobs(b.targets)[0]
            for b in (tiny.batch(runtime, part) for part in batches)
        ]
    )
    plain = torch.cat([tiny.plain_logprobs(model, e.prompt_ids, e.completion_ids)[list(e.mask)] for e in sequences])
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    weights = torch.randn_like(plain)
    (ours @ weights).backward()
    gradient = tiny.gradient(model)
    (plain @ weights).backward()
    assert tiny.distance(gradient, tiny.gradient(model)) < 1e-4
