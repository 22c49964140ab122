"""Rows that agree are decoded once, with no change to what is sampled."""

from collections import Counter

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine import builtin
from fastgrpo.engine.base import generate
from fastgrpo.engine.costs import Costs
from fastgrpo.engine.decoder import Decoder
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.test_lasting import assert_logprobs_are_the_models

DEAR_SYNCS = Costs(step=lambda *_: 1.0, sync=lambda _: 1.0)  # Merging never pays.
DEAR_INPUTS = Costs(step=lambda inputs, _: inputs, sync=lambda _: 0.0)
PROMPT = (5, 6, 7, 5, 6, 7, 5, 6)


def sampled(model, costs, prompts, params, monkeypatch):
    """The completions, and the batches that made them."""
    engine, batches, run = best_engine(Policy.of(model.eval())), [], Decoder.run
    with monkeypatch.context() as patch:
        patch.setattr(builtin, "costs_of", lambda *_: costs)
        patch.setattr(
            Decoder, "run", lambda decoder, batch: batches.append(batch) or run(decoder, batch)
        )
        return [
            completion for group in generate(engine, prompts, params) for completion in group
        ], batches


def merged(batches):
    return sum(len(batch.rows) - len(batch.inputs) for batch in batches)


def test_rows_with_the_same_tokens_are_decoded_once(llama, monkeypatch):
    params = SamplingParams(n=8, max_tokens=10, temperature=0.15, ignore_eos=True, seed=0)
    completions, batches = sampled(llama, DEAR_INPUTS, [PROMPT, (9, 8)], params, monkeypatch)
    contexts = {
        (c.request_id // 8, c.token_ids[:length]) for c in completions for length in range(1, 10)
    }
    assert 2 * 9 < sum(len(batch.inputs) for batch in batches) == len(contexts) < 16 * 9
    assert_logprobs_are_the_models(llama, [PROMPT, (9, 8)], params, completions)


@pytest.mark.parametrize(("name", "penalty"), [("llama", 1.0), ("llama", 1.1), ("gemma2", 1.0)])
def test_merging_changes_no_token(folder_of, monkeypatch, name, penalty):
    model = tiny.load(folder_of(name))
    params = SamplingParams(
        n=3, max_tokens=60, temperature=0.2, repetition_penalty=penalty, ignore_eos=True, seed=0
    )
    plain, separate = sampled(model, DEAR_SYNCS, [PROMPT], params, monkeypatch)
    completions, batches = sampled(model, DEAR_INPUTS, [PROMPT], params, monkeypatch)
    assert merged(separate) == 0 < merged(batches)
    assert max(batch.count for batch in separate) == 8
    assert [c.token_ids for c in completions] == [c.token_ids for c in plain]
    assert_logprobs_are_the_models(model, [PROMPT], params, completions)


def test_merged_rows_have_the_models_distribution(llama, monkeypatch):
    params = SamplingParams(
        n=1200, max_tokens=4, top_k=2, repetition_penalty=1.5, ignore_eos=True, seed=0
    )
    chances = {(): 1.0}
    for _ in range(params.max_tokens):
        for text in list(chances):
            with torch.no_grad():
                logits = (
                    llama.eval()(input_ids=torch.tensor([PROMPT + text], device=llama.device))
                    .logits[0, -1]
                    .cpu()
                )
            seen = list({*PROMPT, *text})
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * 1.5, logits[seen] / 1.5)
            chance, (top, tokens) = chances.pop(text), logits.topk(2)
            chances |= {
                (*text, t): chance * p
                for t, p in zip(tokens.tolist(), top.softmax(0).tolist(), strict=True)
            }

    completions, batches = sampled(llama, DEAR_INPUTS, [PROMPT], params, monkeypatch)
    counts = Counter(c.token_ids for c in completions)
    assert merged(batches) >= 2 * params.n
    assert set(counts) <= set(chances)
    chi_square = sum(
        (counts[text] - params.n * p) ** 2 / (params.n * p) for text, p in chances.items()
    )
    assert chi_square < 37.7  # the 99.9th percentile, with 15 degrees of freedom
