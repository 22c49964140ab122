"""`max_staleness`, and rewards that run beside sampling."""

import asyncio
import copy
import functools
import threading
from itertools import chain

import pytest
import torch
from transformers import TrainerCallback

from fastgrpo import GRPOConfig, evaluate
from fastgrpo.episodes.reward_calls import RewardError
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.rewards import in_background
from fastgrpo.training import lookahead
from fastgrpo.training.lookahead import Lookahead
from fastgrpo.training.rollouts import Rollouts
from tests import tiny
from tests.training.runs import (
    ROWS,
    Spy,
    Trained,
    fixed_rollouts,
    logs,
    make_trainer,
    moved,
    numbered,
    row,
    vowels,
)
from tests.training.test_faults import run_out

# Completions end at any length up to 40, so some are unfinished when an update begins.
UNEVEN = {
    "max_completion_length": 40,
    "generation_kwargs": {"stop_token_ids": [7, 8, 9]},
    "learning_rate": 0.002,
}


class AtEachStep(TrainerCallback):
    def __init__(self, read):
        self.read, self.values = read, []

    def on_step_begin(self, *_, **__):
        self.values.append(self.read())


def test_each_token_is_weighted_by_its_probability_now_over_that_when_it_was_sampled(
    llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(lookahead, "MAX_DRIFT", 1e9)
    sampled = {}

    def reward(completion_ids, completions, answer, trainer_state, **_):
        for ids, value, number in zip(completion_ids, vowels(completions), answer, strict=True):
            sampled.setdefault(number, []).append((ids, value, trainer_state.global_step))
        return vowels(completions)

    models = AtEachStep(lambda: copy.deepcopy(llama))
    settings = {
        "max_staleness": 2,
        "max_steps": 5,
        "shuffle_dataset": False,
        "scale_rewards": "none",
    }
    settings |= {
        "max_completion_length": 6,
        "generation_kwargs": {"ignore_eos": True},
        "learning_rate": 0.5,
    }
    trainer = make_trainer(llama, tmp_path, reward, trainer={"callbacks": [models]}, **settings)
    trainer.train()
    assert [entry["staleness"] for entry in logs(trainer)] == [0, 1, 0, 1, 2]

    model, ratios, loss = models.values[4], [], 0
    for number in (8, 9):
        prompt = trainer.processing_class.encode(ROWS[number]["prompt"])
        mean = sum(value for _, value, _ in sampled[number]) / 4
        for ids, value, step in sampled[number]:
            now = tiny.plain_logprobs(model, prompt, ids)
            ratios.append(
                (now - tiny.plain_logprobs(models.values[step], prompt, ids)).detach().exp()
            )
            loss -= (value - mean) * (ratios[-1].clamp(max=3) * now).sum() / 48
    loss.backward()
    assert torch.cat(ratios).log().abs().mean() > 0.05
    assert (
        tiny.distance(tiny.trainable(llama) - tiny.trainable(model), -0.5 * tiny.gradient(model))
        < 1e-3
    )


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_long_completions_go_on_across_updates_and_none_is_dropped_or_late(
    folder_of, tmp_path, name
):
    trained, unfinished = (
        Trained(),
        AtEachStep(lambda: [len(r.token_ids) for r in engine().rows.values()]),
    )
    extra = {"advantage_func": trained, "callbacks": [unfinished]}
    settings = UNEVEN | {"max_staleness": 2, "max_steps": 10, "shuffle_dataset": False}
    trainer = make_trainer(
        tiny.load(folder_of(name)), tmp_path, [vowels, row], numbered(30), extra, **settings
    )

    def engine():
        return trainer._rollouts._source.engine

    trainer.train()
    assert sorted(chain(*trained.rows)) == list(range(20))
    assert max(entry["staleness/max"] for entry in logs(trainer)) == 2
    # Row n cannot have been started before step n // 2 - 2, and must have been by step n // 2.
    assert all(
        abs(step - number // 2) <= 2 for step, rows in enumerate(trained.rows) for number in rows
    )
    assert not engine().rows
    assert not engine().held_bytes
    if name == "llama":  # The padded engine finishes each batch that it starts.
        assert sum(any(lengths) for lengths in unfinished.values) >= 3
        assert list(chain(*trained.rows)) != list(range(20))


def test_the_lookahead_follows_the_drift(folder_of, tmp_path):
    def allowed(learning_rate):
        settings = {
            "max_staleness": 7,
            "max_steps": 16,
            "max_completion_length": 4,
            "learning_rate": learning_rate,
        }
        trainer = make_trainer(
            tiny.load(folder_of()), tmp_path, vowels, optim="adamw_torch", **settings
        )
        trainer.train()
        assert all(
            "sampling/drift" in entry
            for entry in logs(trainer)
            if entry["frac_reward_zero_std"] < 1
        )
        return [entry["staleness/allowed"] for entry in logs(trainer)]

    assert max(allowed(1e-5)) == 7
    assert max(allowed(0.1)) == 1


def test_the_lookahead_comes_back_when_the_drift_falls():
    ahead = Lookahead(ceiling=8, allowed=8)
    ahead.measured(8, 4 * lookahead.MAX_DRIFT)
    assert ahead.allowed == 4
    ahead.measured(1, 9 * lookahead.MAX_DRIFT)
    assert ahead.allowed == 0
    for expected in (1, 3, 7, 8):
        ahead.measured(ahead.allowed, 0.0)
        assert ahead.allowed == expected


def test_an_update_does_not_wait_for_a_slow_judge_of_a_later_group(llama, tmp_path):
    async def judge(completions, answer, trainer_state, **_):
        assert len(set(answer)) == 1
        async with asyncio.timeout(60):
            while answer[0] == 0 and trainer_state.global_step == 0:
                await asyncio.sleep(0.01)
        return vowels(completions)

    trained, settings = Trained(), {"max_staleness": 1, "shuffle_dataset": False}
    make_trainer(
        llama, tmp_path, [judge, row], trainer={"advantage_func": trained}, **settings
    ).train()
    assert 0 in trained.rows[1]


def test_a_background_reward_judges_while_sampling_goes_on_and_changes_no_result(
    folder_of, tmp_path, monkeypatch
):
    called, overlapped, step, plain = threading.Event(), [], AutoEngine.step, Spy(row)
    expected = moved(make_trainer(tiny.load(folder_of()), tmp_path, [vowels, row], **UNEVEN))

    def judge(completions, log_metric, **_):
        log_metric("judged", len(completions))
        called.set()
        return vowels(completions)

    def watching(engine):
        if (
            engine.rows and len({number // 4 for number in engine.rows}) == 1
        ):  # One of the two groups has ended.
            overlapped.append(called.wait(60))
        return step(engine)

    monkeypatch.setattr(AutoEngine, "step", watching)
    trainer = make_trainer(
        tiny.load(folder_of()), tmp_path, [in_background(functools.partial(judge)), plain], **UNEVEN
    )
    assert torch.equal(moved(trainer), expected)
    assert overlapped
    assert all(overlapped)
    assert [len(call["answer"]) for call in plain.calls] == [8, 8]
    assert logs(trainer)[0]["judged"] == 4
    assert "rewards/judge/mean" in logs(trainer)[0]


def test_without_staleness_an_async_reward_still_gets_the_whole_batch(llama, tmp_path):
    sizes = []

    async def judge(completions, **_):
        sizes.append(len(completions))
        return vowels(completions)

    make_trainer(llama, tmp_path, judge, **UNEVEN).train()
    assert sizes == [8, 8]


def test_an_evaluation_samples_the_next_batch_while_the_last_is_judged(llama, monkeypatch):
    requests, submit = [], AutoEngine.submit
    monkeypatch.setattr(
        AutoEngine, "submit", lambda engine, request: (requests.append(1), submit(engine, request))
    )

    async def judge(completions, **_):
        async with asyncio.timeout(60):
            while len(requests) % 260:
                await asyncio.sleep(0.01)
        return vowels(completions)

    result = evaluate(llama, judge, numbered(65), max_completion_length=1, everyday=False)
    assert result.prompts == 65


@pytest.mark.parametrize(
    "settings", [{}, {"num_iterations": 2, "max_steps": 16}], ids=["fresh", "reused"]
)
def test_a_stopped_run_loses_no_prompt_and_trains_on_none_twice(folder_of, tmp_path, settings):
    trained, stops_at = Trained(), [3]

    def fragile(completions, trainer_state, **_):
        assert trainer_state.global_step < stops_at[0]
        return vowels(completions)

    def train():
        changes = UNEVEN | {"max_staleness": 3, "max_steps": 8, "shuffle_dataset": False} | settings
        model, extra = tiny.load(folder_of()), {"advantage_func": trained}
        make_trainer(model, tmp_path, [fragile, row], numbered(30), extra, **changes).train(True)

    with pytest.raises(RewardError):
        train()
    assert 0 < len(trained.rows) < 8
    stops_at[0] = 99
    train()
    assert sorted(chain(*trained.rows)) == list(range(16))


@pytest.mark.parametrize("where", ["sampling", "backward"])
def test_running_out_of_memory_loses_no_group(llama, tmp_path, where):
    trained, settings = (
        Trained(),
        UNEVEN | {"max_staleness": 2, "max_steps": 5, "shuffle_dataset": False},
    )
    trainer = make_trainer(
        llama, tmp_path, [vowels, row], trainer={"advantage_func": trained}, **settings
    )
    failures = run_out(llama, where, lambda _: trainer.state.global_step >= 2 and not failures)
    trainer.train()
    assert failures
    assert sorted(chain(*trained.rows)) == list(range(10))


def test_a_reward_that_runs_out_of_memory_gets_that_of_the_cache(llama, tmp_path):
    held = []

    def hungry(completions, **_):
        held.append(trainer._rollouts._source.engine.held_bytes > 0)
        if held[-1]:
            raise torch.OutOfMemoryError
        return vowels(completions)

    trainer = make_trainer(llama, tmp_path, hungry, max_steps=1)
    trainer.train()
    assert held == [True, False]


def test_stale_completions_are_never_trained_on_without_their_log_probs(llama, tmp_path):
    with pytest.raises(ValueError, match="needs vllm_importance_sampling_correction"):
        GRPOConfig(
            output_dir=str(tmp_path), max_staleness=2, vllm_importance_sampling_correction=False
        )
    extra = {"rollout_func": lambda *arguments: fixed_rollouts(*arguments) | {"logprobs": None}}
    with pytest.raises(ValueError, match="max_staleness=0"):
        make_trainer(llama, tmp_path, trainer=extra, max_staleness=2).train()


def test_the_slots_are_looked_at_once_for_each_group_that_ends(llama, tmp_path, monkeypatch):
    """A look at all of them for each token would make a wide batch quadratic."""
    looks = []
    ready = Rollouts._ready
    monkeypatch.setattr(Rollouts, "_ready", lambda *args: looks.append(1) or ready(*args))
    settings = {"max_staleness": 1, "max_completion_length": 100, "max_steps": 2}
    settings["generation_kwargs"] = {"ignore_eos": True}
    make_trainer(llama, tmp_path, vowels, **settings).train()
    assert len(looks) < 20
