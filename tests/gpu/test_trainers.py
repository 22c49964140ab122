"""Our trainer and patched TRL's, as a user runs them on a card: half precision, CUDA graphs and offloading."""

import pytest
import torch

from fastgrpo import warm_start
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.episodes.stage import Countdown
from tests.gpu.reference import grpo_gradient, in_16_and_4_bits, plain_twin, tolerance
from tests.training.runs import (
    RESUMABLE,
    SETTINGS,
    Spy,
    distilled_gradient,
    logs,
    make_trainer,
    moved,
)

SHORT = {"max_completion_length": 6, "loss_type": "dapo"}


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


def with_a_low_loss_scale(trainer):
    """From its default, the scaler may skip the first steps while it looks for a scale that does not overflow."""
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler = torch.amp.GradScaler("cuda", init_scale=256)
    return trainer


@pytest.fixture
def check_one_step(load, half, seen, tmp_path):
    def check(make):
        model, reward = load(), Spy(varied)
        assert (model.device.type, Policy.of(model).dtype) == ("cuda", half)
        twin = plain_twin(model, tmp_path / "start")
        trainer = with_a_low_loss_scale(make(model, reward))
        assert (trainer.accelerator.scaler is not None) == (half == torch.float16)

        gradient = -moved(trainer).cpu() / SETTINGS["learning_rate"]
        (call,) = reward.calls
        expected = grpo_gradient(
            twin, call["prompts"], call["completion_ids"], varied(**call), group_size=4
        )
        assert tiny.distance(gradient, expected) < tolerance(half)
        assert seen.replays
        assert seen.offloaded_layers

    return check


@in_16_and_4_bits
def test_our_trainer_follows_the_gradient_of_grpo(check_one_step, tmp_path):
    check_one_step(
        lambda model, reward: make_trainer(model, tmp_path, reward, max_steps=1, **SHORT)
    )


@pytest.mark.one_card
@pytest.mark.parametrize("offload", [False, True])
def test_a_teacher_is_in_4_bits_and_may_wait_on_the_host(load, folder_of, half, tmp_path, offload):
    name = folder_of(hidden_size=128, initializer_range=0.1)
    model = load()
    twin = plain_twin(model, tmp_path / "start")
    teachers_twin = plain_twin(tiny.load(name, dtype=None, load_in_4bit=True), tmp_path / "other")
    settings = SHORT | {"max_steps": 1, "offload_teacher": offload}
    trainer = make_trainer(model, tmp_path / "run", None, trainer={"teacher": name}, **settings)
    gradient = -moved(with_a_low_loss_scale(trainer)).cpu() / SETTINGS["learning_rate"]

    teacher = trainer._teacher._policy.model
    layer = teacher.model.layers[0].mlp.up_proj.weight
    assert (layer.dtype, layer.device.type) == (torch.uint8, "cpu" if offload else "cuda")
    assert teacher.lm_head.weight.is_cuda
    expected = distilled_gradient(twin, teachers_twin.unload(), trainer._monitor.batch.samples)
    assert tiny.distance(gradient, expected) < tolerance(half)


@pytest.mark.one_card
def test_the_8_bit_optimizer_steps_as_adamw_does(load, tmp_path):
    """bitsandbytes launches it on the default stream, whatever the current one is."""
    moves = []
    for optim in ("adamw_8bit", "adamw_torch"):
        settings = SHORT | {"optim": optim, "learning_rate": 1e-3, "max_steps": 1}
        moves.append(
            moved(with_a_low_loss_scale(make_trainer(load(), tmp_path / optim, varied, **settings)))
        )
    assert tiny.distance(*moves) < 0.1


@pytest.mark.one_card
def test_suppressed_tokens_in_graphs_and_an_entropy_bonus(load, seen, tmp_path):
    reward = Spy(
        lambda completions, **_: [0.0] * len(completions)
    )  # So only the bonus moves the weights.
    settings = {
        "generation_kwargs": {"suppress_tokens": list(range(20))},
        "entropy_coef": 1.0,
        "max_steps": 1,
    }
    trainer = with_a_low_loss_scale(make_trainer(load(), tmp_path, reward, **SHORT | settings))
    assert moved(trainer).any()
    assert logs(trainer)[0]["loss"] == pytest.approx(-logs(trainer)[0]["entropy"], rel=1e-3)
    assert min(token for ids in reward.calls[0]["completion_ids"] for token in ids) >= 20
    assert seen.replays


def test_patched_trl_follows_the_gradient_of_grpo(check_one_step, half, tmp_path):
    pytest.importorskip("trl")
    from tests.with_trl.runs import make

    settings = SHORT | {
        "max_steps": 1,
        "beta": 0.0,
        "fp16": half == torch.float16,
        "bf16": half == torch.bfloat16,
    }
    check_one_step(
        lambda model, reward: make(model, tmp_path, trainer={"reward_funcs": reward}, **settings)
    )


def test_a_resumed_run_samples_and_steps_as_an_unbroken_one(load, half, tmp_path):
    """Dropout draws from the card's random numbers, so the checkpoint must hold those too."""

    def run(folder, checkpoint=None):
        reward, settings = (
            Spy(varied),
            RESUMABLE | SHORT | {"max_steps": 2, "kl_estimator": "exact"},
        )
        trainer = with_a_low_loss_scale(
            make_trainer(load({"lora_dropout": 0.3}), folder, reward, **settings)
        )
        return moved(trainer, resume_from_checkpoint=checkpoint), reward.calls, trainer

    expected, unbroken_calls, unbroken = run(tmp_path / "unbroken")
    move, (call,), resumed = run(tmp_path / "resumed", tmp_path / "unbroken/checkpoint-1")
    assert call["completion_ids"] == unbroken_calls[1]["completion_ids"]
    assert logs(resumed)[-1]["kl"] == pytest.approx(logs(unbroken)[-1]["kl"], rel=tolerance(half))
    # A card adds gradients up in no fixed order, so the weights need not be equal bit for bit.
    assert tiny.distance(move, expected) < tolerance(half)
    if half == torch.float16:
        assert resumed.accelerator.scaler.state_dict() == unbroken.accelerator.scaler.state_dict()


@pytest.mark.one_card
def test_sampling_ahead_keeps_its_graphs_and_samples_from_each_steps_weights(
    load, half, tmp_path, monkeypatch
):
    captures, begin = [], torch.cuda.CUDAGraph.capture_begin

    def counted(*args, **options):
        captures.append(trainer.state.global_step)
        begin(*args, **options)

    settings = SHORT | {
        "max_staleness": 1,
        "max_steps": 6,
        "generation_kwargs": {"ignore_eos": True},
    }
    trainer = with_a_low_loss_scale(
        make_trainer(load(), tmp_path, varied, learning_rate=0.02, **settings)
    )
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", counted)
    trainer.train()
    assert captures.count(0) > len(captures) - captures.count(0)
    drift = {
        age: [entry["sampling/drift"] for entry in logs(trainer) if entry["staleness"] == age]
        for age in (0, 1)
    }
    assert len(drift[0]) == len(drift[1]) == 3
    assert max(drift[0]) < min(drift[1])


@pytest.mark.one_card
def test_a_warm_start_and_then_a_game_of_several_turns(load, seen, tmp_path):
    model = load()
    losses = warm_start(
        model,
        [{"prompt": "say", "completion": "hello"}],
        max_steps=4,
        batch_size=1,
        learning_rate=1e-2,
    )
    assert losses[-1] < losses[0] - 0.1
    settings = {"max_turns": 2, "max_turn_length": 3, "max_completion_length": 30, "max_steps": 1}
    trainer = make_trainer(model, tmp_path, varied, trainer={"environment": Countdown}, **settings)
    assert moved(with_a_low_loss_scale(trainer)).any()
    assert (logs(trainer)[0]["episodes/turns"], seen.replays > 0) == (2, True)
    assert logs(trainer)[0]["sampling/sampling_logp_difference/mean"] < 0.05
