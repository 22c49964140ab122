"""A run that is given no learning rate chooses one."""

import json
import random
from statistics import fmean, stdev

import pytest
import torch
from transformers import TrainerCallback

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.types import SampledSequence, Trajectory
from fastgrpo.runs.folder import RunFolder
from fastgrpo.training import step_size
from fastgrpo.training.evidence import Agreement, Pattern, Trend
from tests import tiny
from tests.training.runs import (
    CHOSEN,
    ROWS,
    Stop,
    fixed_rollouts,
    logs,
    make_trainer,
    moved,
    vowels,
)


def coin(completions, **_):
    return [float(random.random() < 0.5) for _ in completions]


def rates(trainer):
    return [entry["learning_rate"] for entry in logs(trainer)]


def test_on_noise_both_kinds_of_evidence_are_standard_scores():
    generator = torch.Generator().manual_seed(0)
    scores = {Agreement: [], Trend: []}
    for _ in range(200):
        agreement, trend = Agreement(), Trend()
        for _ in range(20):
            agreement.add(torch.randn(50, generator=generator), torch.ones(50))
            trend.add(torch.rand(4, generator=generator).tolist())
        scores[Agreement].append(agreement.z_score)
        scores[Trend].append(trend.z_score)
    for values in scores.values():
        assert fmean(values) == pytest.approx(0, abs=0.2)
        assert stdev(values) == pytest.approx(1, abs=0.15)


def test_a_weak_signal_is_found_in_time_and_huge_rewards_do_not_overflow():
    generator = torch.Generator().manual_seed(0)
    agreement, trend = Agreement(), Trend()
    for step in range(100):
        agreement.add(0.15 + torch.randn(500, generator=generator), torch.ones(500))
        trend.add((1e200 * (step / 100 + torch.rand(4, generator=generator).double())).tolist())
    assert min(agreement.z_score, trend.z_score) > 4


@pytest.mark.parametrize(
    ("chance", "has_pattern"),
    [
        (lambda length, logprob, prompt: 0.1, False),
        (lambda length, logprob, prompt: prompt, False),  # Harder prompts get longer answers.
        (lambda length, logprob, prompt: 0.3 * (length < 20 * (2 - prompt)), True),
        (lambda length, logprob, prompt: 0.3 * (logprob > -0.5), True),
    ],
)
def test_a_pattern_is_found_only_if_it_tells_a_groups_completions_apart(chance, has_pattern):
    generator = random.Random(0)

    def group():
        prompt = generator.random()
        trajectories, rewards = [], []
        for _ in range(8):
            length = int(generator.uniform(1, 40) * (2 - prompt))
            logprob = -generator.random()
            ids = (5,) * length
            sequence = SampledSequence((5,), ids, (True,) * length, (logprob,) * length, ids)
            trajectories.append(Trajectory(None, [], [], [sequence], False))
            rewards.append(float(generator.random() < chance(length, logprob, prompt)))
        return ScoredGroup(trajectories, torch.tensor(rewards), {}, [])

    found = 0
    for _ in range(30):
        pattern = Pattern()
        for _ in range(step_size.TRIAL_BATCHES):
            pattern.add([group() for _ in range(4)])
        found += pattern.z_score > step_size._PATTERN_TO_PASS
    assert found >= 29 if has_pattern else found <= 1


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit"])
def test_the_rate_is_high_on_a_task_and_falls_to_its_floor_on_noise(folder_of, tmp_path, optim):
    if optim == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    settings = CHOSEN | {"optim": optim, "max_steps": 32, "per_device_train_batch_size": 32}
    learner = make_trainer(tiny.load(folder_of()), tmp_path / "task", vowels, **settings)
    learned = moved(learner)
    rewards = [entry["reward"] for entry in logs(learner)]
    assert fmean(rewards[-4:]) > 2 * fmean(rewards[:4])
    assert min(rates(learner)[-4:]) > step_size.ADAPTER_CEILING / 2
    assert "taken_back" not in (tmp_path / "task" / "metrics.jsonl").read_text()

    guesser = make_trainer(tiny.load(folder_of()), tmp_path / "noise", coin, **settings)
    assert moved(guesser).norm() < learned.norm() / 20
    assert fmean(rates(guesser)[16:]) < step_size.ADAPTER_CEILING / 10
    report = (tmp_path / "noise" / "report.html").read_text()
    assert "Up to step 16, neither the rewards nor the gradients" in report
    assert "Learning rate" in report


def test_a_run_that_is_about_to_end_keeps_its_first_steps(llama, tmp_path):
    change = moved(make_trainer(llama, tmp_path, coin, **CHOSEN, max_steps=17))
    assert change.abs().max() > step_size.ADAPTER_CEILING


def test_the_logged_rate_is_the_one_that_moved_the_weights(llama, tmp_path):
    """Adam's first step moves each weight by the rate itself."""
    trainer = make_trainer(llama, tmp_path, vowels, **CHOSEN, max_steps=1)
    assert moved(trainer).abs().max().item() == pytest.approx(rates(trainer)[0], rel=1e-3)
    assert rates(trainer)[0] > 10 * trainer.args.learning_rate


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_step_moves_the_policy_as_far_as_the_bound_allows(
    folder_of, tmp_path, monkeypatch, is_whole
):
    """The move is measured by the plain model, on the completions that the step learned from."""
    monkeypatch.setattr(step_size, "MAX_MOVE", 0.02)
    monkeypatch.setattr(step_size, "_WEIGHTS_WATCHED", 4096)
    model = tiny.load(folder_of())
    if is_whole:
        model, _ = FastModel.from_pretrained(folder_of(), 128, "float32", full_finetuning=True)
    trainer = make_trainer(model, tmp_path, vowels, **CHOSEN, max_steps=1, scale_rewards="none")

    class Before(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.logprobs = logprobs()

    @torch.no_grad()
    def logprobs():
        samples = trainer._monitor.batch.samples
        own = [tiny.plain_logprobs(model, s.prompt_ids, s.completion_ids) for s in samples]
        return torch.stack([each.sum().cpu() for each in own])

    before = Before()
    trainer.add_callback(before)
    trainer.train()
    advantages = torch.tensor(trainer._monitor.batch.episode_advantages)
    move = (advantages * (logprobs() - before.logprobs)).sum() / advantages.abs().sum()
    assert logs(trainer)[0]["step_size/move"] == pytest.approx(0.02)
    assert move.item() == pytest.approx(0.02, rel=0.15)


def test_loss_scaling_does_not_change_the_rate(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(step_size, "MAX_MOVE", 0.02)
    found = []
    for dtype in (torch.float32, torch.float16):
        model = tiny.load(folder_of(), dtype=dtype)
        arguments = {"rollout_func": fixed_rollouts}
        trainer = make_trainer(model, tmp_path / str(dtype), trainer=arguments, **CHOSEN)
        if dtype == torch.float16:
            trainer.accelerator.scaler._init_scale = 256.0
        trainer.train()
        found.append(rates(trainer))
    assert found[1] == pytest.approx(found[0], rel=0.05)
    assert max(found[0]) < step_size.ADAPTER_CEILING / 10


def test_a_reused_batch_is_no_evidence(llama, tmp_path):
    trainer = make_trainer(llama, tmp_path, coin, **CHOSEN, num_iterations=8, max_steps=16)
    trainer.train()
    found = [entry["step_size/confidence"] for entry in logs(trainer)]
    assert found == [1] * 8 + [step_size._FADING] * 8


@pytest.mark.parametrize(
    ("reward", "stop", "settings"),
    [
        (vowels, 3, {"max_steps": 6, "num_iterations": 2, "beta": 0.1}),
        (coin, 14, {"max_steps": 32}),  # The first steps are taken back after resuming.
    ],
)
def test_it_resumes_exactly(folder_of, tmp_path, reward, stop, settings):
    settings = CHOSEN | settings | {"save_strategy": "steps", "save_steps": stop}

    def run(folder, last, resume=None):
        arguments = {"callbacks": [Stop(last)]}
        trainer = make_trainer(tiny.load(folder_of()), folder, reward, ROWS, arguments, **settings)
        trainer.train(resume)
        return trainer

    unbroken = run(tmp_path / "unbroken", stop + 4)
    resumed = run(tmp_path / "resumed", stop + 4, tmp_path / "unbroken" / f"checkpoint-{stop}")
    assert rates(resumed) == rates(unbroken)
    assert torch.equal(tiny.trainable(resumed.model), tiny.trainable(unbroken.model))
    assert "learning_rate" not in RunFolder(tmp_path / "resumed").job()


def test_a_schedule_that_is_asked_for_multiplies_the_rate(folder_of, tmp_path):
    def second_rate(name, **settings):
        config = GRPOConfig(str(tmp_path / name), max_steps=2, max_completion_length=8, **settings)
        arguments = {"rollout_func": fixed_rollouts}
        trainer = GRPOTrainer(tiny.load(folder_of()), vowels, config, ROWS, **arguments)
        trainer.train()
        return rates(trainer)[1]

    linear = second_rate("linear", lr_scheduler_type="linear")
    assert linear == pytest.approx(second_rate("default") / 2)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [({"learning_rate": 3e-4}, 3e-4), ({"recipe": "trl"}, 1e-6), ({"optim": "sgd"}, 1e-5)],
)
def test_other_runs_follow_their_rate_and_say_it(llama, tmp_path, settings, rate, capsys):
    config = GRPOConfig(str(tmp_path), max_steps=2, max_completion_length=4, **settings)
    trainer = GRPOTrainer(llama, vowels, config, ROWS)
    used = []

    class Rates(TrainerCallback):
        def on_optimizer_step(self, *_, optimizer, **__):
            used.append(optimizer.param_groups[0]["lr"])

    trainer.add_callback(Rates())
    trainer.train()
    assert used == pytest.approx([rate, rate / 2])
    assert f"learning_rate is {rate:g}" in capsys.readouterr().out


@pytest.mark.parametrize("is_assigned", [False, True])
def test_an_optimizer_of_the_users_keeps_its_rate(llama, tmp_path, is_assigned):
    optimizer = torch.optim.AdamW([p for p in llama.parameters() if p.requires_grad], lr=1e-5)
    arguments = {} if is_assigned else {"optimizers": (optimizer, None)}
    trainer = make_trainer(llama, tmp_path, vowels, ROWS, arguments, **CHOSEN, max_steps=1)
    trainer.optimizer = optimizer
    assert moved(trainer).abs().max().item() == pytest.approx(1e-5, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 32),
        ({"num_generations": 3}, 12),
        ({"per_device_train_batch_size": 8}, 8),
        ({"gradient_accumulation_steps": 2}, 8),
        ({"generation_batch_size": 64}, 8),
        ({"recipe": "trl"}, 8),
    ],
)
def test_a_default_step_has_four_prompts_unless_the_size_is_set_in_some_way(settings, size):
    assert GRPOConfig(**settings).per_device_train_batch_size == size


def test_a_run_from_before_these_defaults_resumes_as_it_was(folder_of, tmp_path):
    """Its program gave no rate, batch size, schedule or recipe. The defaults were then TRL's."""

    def run(folder, resume=None, **settings):
        settings |= {"num_train_epochs": 1, "max_completion_length": 4, "save_steps": 2}
        config = GRPOConfig(str(folder), **settings)
        trainer = GRPOTrainer(tiny.load(folder_of()), vowels, config, ROWS[:5])
        trainer.train(resume)
        return trainer

    unbroken = run(tmp_path / "old", recipe="trl")
    resumed = run(tmp_path / "new", tmp_path / "old" / "checkpoint-2")
    assert resumed.state.global_step == 5
    assert torch.equal(tiny.trainable(resumed.model), tiny.trainable(unbroken.model))
    again = run(tmp_path / "again", tmp_path / "new" / "checkpoint-4")
    assert rates(again) == rates(unbroken)
    stored = json.loads((tmp_path / "new/checkpoint-4/fastgrpo_settings.json").read_text())
    assert stored["config"]["learning_rate"] == 1e-6
