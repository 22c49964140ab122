import copy
import itertools
import math
import statistics

import pytest
import torch

import fastgrpo
from fastgrpo.evaluation import intervals
from tests import tiny
from tests.training.runs import ROWS, Spy, make_trainer, vowels


def test_the_figures_are_those_of_the_completions(llama, folder_of):
    def length(completion_ids, **_):
        return list(map(len, completion_ids))

    spy, settings = Spy(), {"num_generations": 6, "max_completion_length": 12, "pass_reward": 0.15}
    result = fastgrpo.evaluate(llama, [spy, length], ROWS, reward_weights=[1, 0.5], **settings)
    assert list(result.change) == [
        "reward",
        "rewards/Spy",
        "rewards/length",
        "pass@1",
        "pass@2",
        "pass@4",
        "pass@6",
        "cut_off",
        "everyday_loss",
    ]
    for found, call in zip((result.base, result.adapter), spy.calls, strict=True):
        scores = vowels(**call)
        assert found["reward"].value == pytest.approx(
            statistics.fmean(scores) + statistics.fmean(length(**call)) / 2
        )
        groups = [scores[start : start + 6] for start in range(0, len(scores), 6)]
        for k in (1, 2, 4, 6):
            draws = [
                max(draw) >= 0.15 for group in groups for draw in itertools.combinations(group, k)
            ]
            assert found[f"pass@{k}"].value == pytest.approx(statistics.fmean(draws))
        assert all(estimate.low < estimate.value <= estimate.high for estimate in found.values())
    assert result.change["reward"].value == pytest.approx(
        result.adapter["reward"].value - result.base["reward"].value
    )
    assert result.change["reward"].value

    plain, _ = fastgrpo.FastModel.from_pretrained(folder_of(), 128, "float32", False)
    alone = fastgrpo.evaluate(plain, [Spy(), length], ROWS, reward_weights=[1, 0.5], **settings)
    assert alone.adapter == {}
    assert alone.base | {"everyday_loss": result.base["everyday_loss"]} == result.base
    assert "adapter" in str(result)
    assert "adapter" not in str(alone)


def test_training_shows_as_a_change_whose_interval_is_above_zero(llama, tmp_path):
    make_trainer(
        llama, tmp_path, vowels, optim="adamw_torch", learning_rate=0.02, max_steps=12
    ).train()
    before = tiny.trainable(llama)
    assert fastgrpo.evaluate(llama, vowels, ROWS, max_completion_length=12).change["reward"].low > 0
    assert torch.equal(tiny.trainable(llama), before)


def test_prompts_that_cannot_be_judged_are_left_out(llama):
    def judge(answer, **_):
        return [None if number else 1.0 for number in answer]

    result = fastgrpo.evaluate(llama, judge, ROWS[:3], max_completion_length=2)
    assert result.adapter["reward"].value == result.adapter["pass@1"].value == 1
    assert math.isnan(result.adapter["reward"].low)


def test_the_intervals():
    for hits, count in ((81, 263), (0, 20), (20, 20)):
        found = intervals.share((torch.arange(count) < hits).double())
        assert found.low < found.high
        for end in (
            found.low,
            found.high,
        ):  # From each end, the share that was seen is 1.96 of its errors away.
            assert (hits / count - end) ** 2 == pytest.approx(
                1.96**2 * end * (1 - end) / count, abs=1e-9
            )
    values = torch.randn(400, dtype=torch.float64) * 3 + 1
    found = intervals.mean(values)
    assert found.high - found.low == pytest.approx(2 * 1.96 * values.std().item() / 20, rel=0.1)


def test_the_given_tokenizer_is_used_and_the_model_keeps_its_own(llama):
    other, spy = copy.deepcopy(tiny.tokenizer()), Spy()
    other.chat_template = "{{ 'zzz' }}"
    rows = [{"prompt": [{"role": "user", "content": "a"}]}]
    expected = llama.fast_generate("zzz", fastgrpo.SamplingParams(n=4, max_tokens=9, seed=0))[
        0
    ].outputs
    fastgrpo.evaluate(llama, spy, rows, max_completion_length=9, processing_class=other)
    assert spy.calls[-1]["completion_ids"] == [completion.token_ids for completion in expected]
    fastgrpo.evaluate(llama, spy, rows, max_completion_length=9)
    assert spy.calls[-1]["completion_ids"] != [completion.token_ids for completion in expected]
