"""The options that spend less on groups whose rewards are all equal, and the recipe that sets them."""

import random
from collections import Counter
from itertools import chain
from statistics import fmean, stdev

import pytest
import torch
from transformers import TrainerState

from fastgrpo import GRPOConfig
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.types import SampledSequence, Trajectory
from fastgrpo.training.rollouts import Rollouts
from tests import tiny
from tests.training.runs import (
    RESUMABLE,
    Spy,
    Trained,
    logs,
    make_trainer,
    moved,
    numbered,
    row,
)

SHORT = {"max_completion_length": 4, "shuffle_dataset": False}


def teaches_on_every_third_row(completion_ids, answer, **_):
    return [
        1.0 if number % 3 else hash(tuple(ids)) % 997 / 997
        for ids, number in zip(completion_ids, answer, strict=True)
    ]


def train(model, folder, rows=60, resume=None, **settings):
    spy, trained = Spy(teaches_on_every_third_row), Trained()
    trainer = make_trainer(
        model, folder, [spy, row], numbered(rows), {"advantage_func": trained}, **SHORT | settings
    )
    trainer.train(resume)
    return trainer, trained, Counter(chain(*(call["answer"] for call in spy.calls)))


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_flat_groups_are_replaced_until_the_batch_is_full(llama, tmp_path, max_staleness):
    trainer, trained, sampled = train(
        llama, tmp_path, flat_group_retries=30, max_steps=4, max_staleness=max_staleness
    )
    assert sorted(chain(*trained.rows)) == list(range(0, 24, 3))
    assert sampled == dict.fromkeys(range(22), 4)
    assert sum(entry["groups/replaced"] for entry in logs(trainer)) == 14


def test_the_bound_keeps_a_flat_group(llama, tmp_path):
    trainer, trained, _ = train(llama, tmp_path, flat_group_retries=1, max_steps=2)
    assert trained.rows == [[0, 2], [3, 5]]
    assert [entry["groups/flat_in_batch"] for entry in logs(trainer)] == [0.5, 0.5]


def test_flat_prompts_come_back_less_often_but_do_come_back(llama, tmp_path):
    _, trained, _ = train(
        llama,
        tmp_path,
        rows=6,
        skip_flat_prompts=True,
        max_steps=12,
        per_device_train_batch_size=24,
    )
    times = Counter(chain(*trained.rows))
    assert all(2 < times[flat] < 0.6 * times[0] for flat in (1, 2, 4, 5))


def test_with_every_option_and_no_staleness_a_run_resumes_exactly(folder_of, tmp_path):
    settings = RESUMABLE | {
        "flat_group_retries": 1,
        "skip_flat_prompts": True,
    }
    settings |= {"rows": 6, "max_steps": 7, "save_steps": 4, "shuffle_dataset": True}
    unbroken, expected, _ = train(tiny.load(folder_of()), tmp_path / "a", **settings)
    resumed, trained, _ = train(
        tiny.load(folder_of()), tmp_path / "b", resume=tmp_path / "a/checkpoint-4", **settings
    )
    assert trained.rows == expected.rows[4:]
    assert torch.equal(tiny.trainable(resumed.model), tiny.trainable(unbroken.model))
    assert [entry["reward"] for entry in logs(resumed)] == [
        entry["reward"] for entry in logs(unbroken)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"flat_group_retries": 3},
        {"skip_flat_prompts": True},
        {
            "max_staleness": 3,
            "flat_group_retries": 2,
            "skip_flat_prompts": True,
        },
    ],
    ids=["replace", "skip", "all"],
)
def test_the_reported_reward_is_that_of_all_prompts(llama, tmp_path, options):
    """Three prompts in four are nearly always solved and the fourth half of the time, so the true mean is 0.86."""
    generator = random.Random(0)

    def chance(answer, **_):
        return [float(generator.random() < (0.98 if number % 4 else 0.5)) for number in answer]

    def instantly(_, prompts, __):
        sequence = SampledSequence((5,), (6,), (True,), None, (0,))
        return [Trajectory(prompt, [], [], [sequence], False) for prompt in prompts]

    trainer = make_trainer(llama, tmp_path, chance, numbered(64), num_generations=8, **options)
    source = Source(
        trainer._scorer.policy,
        Rewards([chance], None),
        trainer._rules.task,
        instantly,
        "max_staleness" in options,
    )
    rollouts = Rollouts(
        lambda **_: source,
        trainer._epochs().queue(0),
        trainer.args,
        trainer._schedule,
        trainer._ranks,
    )
    reported, trained_on = [], []
    for step in range(700):
        batch = rollouts.next_batch(
            trainer.args.sampling_params(8), TrainerState(global_step=step, max_steps=700)
        )
        rollouts.finish_step(0.0)
        reported.append(batch.metrics["reward"])
        trained_on.append(batch.groups[0].rewards.mean().item())
        assert batch.metrics["rewards/chance/mean"] == reported[-1]
    error = 3 * stdev(reported) / 700**0.5
    assert abs(fmean(reported) - 0.86) < error
    assert abs(fmean(trained_on) - 0.86) > error


def test_a_task_where_everything_is_flat_ends_with_a_message(llama, tmp_path, caplog):
    settings = {"flat_group_retries": 7, "max_steps": 10_000, "max_completion_length": 1}
    trainer = make_trainer(llama, tmp_path, lambda answer, **_: [0.0] * len(answer), **settings)
    assert not moved(trainer).any()
    assert trainer.state.global_step == 8
    assert (
        "none of the last 128 prompts had anything to teach. Every completion gets 0."
        in caplog.text
    )
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_staleness": -1},
        {"max_staleness": 1.5},
        {"flat_group_retries": None},
        {"recipe": "quick"},
    ],
)
def test_a_wrong_setting_is_named(tmp_path, wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}="):
        GRPOConfig(output_dir=str(tmp_path), **wrong)
