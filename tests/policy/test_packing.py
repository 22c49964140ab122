"""Seeded random groups, cut and packed, against each sequence alone in the plain model."""

import random

import pytest
import torch

from fastgrpo.kernels import attention
from fastgrpo.policy import fast_paths, packing, scoring
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE


@pytest.mark.parametrize("seed", range(24))
def test_any_cut_of_any_groups_has_the_plain_logprobs_and_gradient(folder_of, seed):
    generator = random.Random(seed)
    model = tiny.load(
        folder_of(generator.choice(["llama", "mistral", "gpt2"]), max_position_embeddings=256)
    )
    policy = Policy.of(model)

    texts = [()]

    def tokens():
        """Often a part of an earlier text, or all of one, and then perhaps some more."""
        start = generator.choice(texts)[: generator.choice([0, 1, 3, 66, 200])]
        more = generator.choices(
            range(len(tiny.VOCABULARY)), k=generator.choice([not start, 1, 2, 7, 70])
        )
        texts.append((*start, *more)[:80])
        return texts[-1]

    prompts = [tokens() for _ in range(3)]
    prompts.append(
        (prompts[0] + tokens())[:100]
    )  # A later turn's prompt holds an earlier completion.
    sequences = [
        packing.TokenSequence(prompt, ids, (*(generator.random() < 0.8 for _ in ids[1:]), True))
        for prompt in generator.choices(prompts, k=generator.randint(1, 5))
        for ids in (tokens() for _ in range(generator.randint(1, 4)))
    ]
    budget = generator.choice([1, 20, 60, 1000])
    batches = packing.split(sequences, budget, packed=fast_paths.packs(policy))
    assert fast_paths.packs(policy)
    assert [sequence for batch in batches for sequence in batch] == sequences
    assert all(
        len(batch) == 1 or packing.token_cost(batch, packed=True) <= budget for batch in batches
    )

    for part in batches:
        rows = [e.prompt_ids + e.completion_ids[:-1] for e in part]
        prefixes = {row[: length + 1] for row in rows for length in range(len(row))}
        assert len(prefixes) == tiny.batch(policy, part).inputs.input_ids.numel()
        assert len(prefixes) <= packing.token_cost(part, packed=True)

    ours = torch.cat(
        [
            b.per_token(scoring.predict(policy, b.inputs, 1.0).logprobs(b.targets)[0])
            for b in (tiny.batch(policy, part) for part in batches)
        ]
    )
    plain = torch.cat(
        [
            tiny.plain_logprobs(model, e.prompt_ids, e.completion_ids)[list(e.mask)]
            for e in sequences
        ]
    )
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    weights = torch.randn_like(plain)
    (ours @ weights).backward()
    gradient = tiny.gradient(model)
    (plain @ weights).backward()
    assert tiny.distance(gradient, tiny.gradient(model)) < 1e-4


def group(prompt, completions):
    return [packing.TokenSequence(prompt, ids, (True,) * len(ids)) for ids in completions]


def attention_blocks(sequences, monkeypatch):
    """The shapes of the queries and the keys in each call of SDPA."""
    shapes = []
    monkeypatch.setattr(
        attention, "_attend_causally", lambda q, k, *_: shapes.append((q.shape, k.shape)) or q
    )
    inputs = packing.pack(sequences, DEVICE).inputs
    states = torch.zeros(1, 1, inputs.input_ids.numel(), 1, device=DEVICE)
    inputs.attention.by_sdpa(states, states, states, attention.AttentionOptions(1.0))
    return shapes


def test_completions_that_share_their_first_few_tokens_cost_attention_nothing_more(monkeypatch):
    apart = group((1,) * 50, [(2 + row,) * 200 for row in range(8)])
    alike = group((1,) * 50, [(0,) * row + (2 + row,) * (200 - row) for row in range(8)])
    blocks = attention_blocks(alike, monkeypatch)
    assert len(blocks) == 2
    assert blocks == attention_blocks(apart, monkeypatch)
    assert packing.token_cost(alike, packed=True) < packing.token_cost(apart, packed=True)


def test_a_long_system_prompt_joins_groups_and_is_attended_from_once(monkeypatch):
    sequences = [
        each
        for own in range(1, 5)
        for each in group((0,) * 650 + (own,) * 10, [(1,) * 5, (2,) * 5])
    ]
    assert packing.split(sequences, 10_000, packed=True, enough=500) == [sequences]
    assert len(packing.split(sequences, 10_000, packed=False, enough=500)) == 4
    assert sum(queries.numel() for queries, _ in attention_blocks(sequences, monkeypatch)) < 800


def test_split_looks_at_each_sequence_a_few_times(monkeypatch):
    added, add = [], packing.PrefixTree.add
    monkeypatch.setattr(
        packing.PrefixTree, "add", lambda tree, ids: added.append(ids) or add(tree, ids)
    )
    sequences = [
        each for prompt in range(50) for each in group((prompt,), [(row, row) for row in range(4)])
    ]
    sequences += group((50,), [(row, row) for row in range(400)])
    assert len(packing.split(sequences, 500, packed=True)) == 3
    assert len(added) <= 3 * len(sequences)
