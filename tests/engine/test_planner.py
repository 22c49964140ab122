"""Twins are decoded once, and drafts are checked, with no change to what is sampled."""

import dataclasses
from collections import Counter

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine import builtin
from fastgrpo.engine.base import generate
from fastgrpo.engine.costs import Costs
from fastgrpo.engine.decoder import Decoder
from fastgrpo.engine.drafts import DOUBT, Drafter
from fastgrpo.engine.rows import Row
from fastgrpo.engine.types import Request
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.test_lasting import assert_logprobs_are_the_models

CHEAP_INPUTS = Costs(lambda inputs, _: 1000 + inputs, lambda _: 0.0, 32)
DEAR_INPUTS = Costs(lambda inputs, _: inputs, lambda _: 0.0, 32)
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


def drafted(batches):
    return sum(len(lane.draft) for batch in batches for lane in batch.lanes)


def test_rows_with_the_same_tokens_are_decoded_once(llama, monkeypatch):
    params = SamplingParams(n=8, max_tokens=10, temperature=0.15, ignore_eos=True, seed=0)
    completions, batches = sampled(llama, DEAR_INPUTS, [PROMPT, (9, 8)], params, monkeypatch)
    contexts = {
        (c.request_id // 8, c.token_ids[:length]) for c in completions for length in range(1, 10)
    }
    assert 2 * 9 < sum(len(batch.inputs) for batch in batches) == len(contexts) < 16 * 9
    assert_logprobs_are_the_models(llama, [PROMPT, (9, 8)], params, completions)


@pytest.mark.parametrize(("name", "penalty"), [("llama", 1.0), ("llama", 1.1), ("gemma2", 1.0)])
def test_drafts_save_passes_and_change_no_token(folder_of, monkeypatch, name, penalty):
    model = tiny.load(folder_of(name))
    params = SamplingParams(
        n=3, max_tokens=60, temperature=0.2, repetition_penalty=penalty, ignore_eos=True, seed=0
    )
    plain, unaided = sampled(model, DEAR_INPUTS, [PROMPT], params, monkeypatch)
    completions, batches = sampled(model, CHEAP_INPUTS, [PROMPT], params, monkeypatch)
    assert drafted(unaided) == 0 < drafted(batches)
    assert len(batches) < len(unaided)
    assert [c.token_ids for c in completions] == [c.token_ids for c in plain]
    assert_logprobs_are_the_models(model, [PROMPT], params, completions)


def test_with_drafts_the_text_has_the_models_distribution(llama, monkeypatch):
    """Every row is given the likeliest text as its draft, so a check that favoured drafts would show."""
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

    def draft(_, row):
        done = tuple(row.token_ids)
        likeliest = max((text for text in chances if text[: len(done)] == done), key=chances.get)
        return [(token, 0.9) for token in likeliest[len(done) :]]

    best_engine(Policy.of(llama))
    monkeypatch.setattr(Drafter, "draft", draft)
    completions, batches, costs = [], [], CHEAP_INPUTS._replace(most_draws=256)
    monkeypatch.setattr(
        "fastgrpo.engine.scheduler.RunningRow.state", property(id)
    )  # Twins get no drafts.
    for seed in range(15):
        more = sampled(
            llama, costs, [PROMPT], dataclasses.replace(params, n=80, seed=seed), monkeypatch
        )
        completions, batches = completions + more[0], batches + more[1]
    counts = Counter(c.token_ids for c in completions)
    assert drafted(batches) >= 2 * params.n
    assert set(counts) <= set(chances)
    chi_square = sum(
        (counts[text] - params.n * p) ** 2 / (params.n * p) for text, p in chances.items()
    )
    assert chi_square < 37.7  # the 99.9th percentile, with 15 degrees of freedom


def test_a_draft_comes_from_the_prompt_or_a_sibling_and_its_odds_from_this_rollout():
    first, second = (
        Row(Request(0, (1, 2, 3, 9), SamplingParams(), ""), 99, None, set()) for _ in range(2)
    )
    drafter = Drafter()
    first.token_ids += [4, 5, 6, 1, 2]
    drafter.follow([first, second])
    drafter.read()
    assert next(drafter.draft(first)) == (3, 0.0)  # No pair has been followed up yet.
    second.token_ids += [7, 4]
    drafter.follow([second])  # The first has ended.
    drafter.read()
    draft = drafter.draft(second)
    assert [next(draft), next(draft)[0], next(draft)[0]] == [(5, 1 / (1 + DOUBT)), 6, 1]


def test_a_wide_batch_reads_no_n_grams(llama, monkeypatch):
    best_engine(Policy.of(llama))
    monkeypatch.setattr(Drafter, "read", lambda _: pytest.fail("The batch is too wide for drafts."))
    params = SamplingParams(n=CHEAP_INPUTS.most_draws, max_tokens=6, ignore_eos=True, seed=0)
    assert drafted(sampled(llama, CHEAP_INPUTS, [PROMPT], params, monkeypatch)[1]) == 0
