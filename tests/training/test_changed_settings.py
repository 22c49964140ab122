"""A setting takes effect or is refused by name, when a run resumes and after the trainer is built."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastgrpo import GRPOConfig, GRPOTrainer
from tests import tiny
from tests.training.runs import (
    ROWS,
    SETTINGS,
    UNSEEN,
    checksum,
    fixed_rollouts,
    logs,
    make_trainer,
    moved,
    vowels,
)

SAVED = {"save_strategy": "steps", "save_steps": 2}


def scaled(completions, factor=1, **_):
    return [factor * reward for reward in vowels(completions)]


@pytest.fixture
def stopped(llama, tmp_path):
    make_trainer(llama, tmp_path, scaled, **SAVED).train()
    return llama


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_a_resumed_run_has_its_own_learning_rate_and_intervals(llama, tmp_path, caplog, schedule):
    make_trainer(llama, tmp_path, vowels, lr_scheduler_type=schedule, **SAVED).train()

    def step(folder, rate):
        settings = {
            "learning_rate": rate,
            "max_steps": 3,
            "lr_scheduler_type": schedule,
            "save_steps": 3,
        }
        trainer = make_trainer(llama, tmp_path / folder, vowels, **SAVED | settings)
        trainer.train(tmp_path / "checkpoint-2")
        return tiny.trainable(llama), trainer

    start = tiny.trainable(llama)
    (fast, _), (slow, trainer) = step("a", 0.05), step("b", 0.005)
    assert tiny.distance(10 * (slow - start), fast - start) < 1e-3
    assert trainer.state.save_steps == 3
    assert "learning_rate was 0.05, and is 0.005" in caplog.text
    stored = json.loads((tmp_path / "b/checkpoint-3/fastgrpo_settings.json").read_text())
    assert stored["config"]["learning_rate"] == 0.005


@pytest.mark.parametrize(
    ("lora", "options", "settings", "message"),
    [
        ({"lora_alpha": 32}, {}, {}, "lora_alpha was 16, and is 32"),
        ({"use_rslora": True}, {}, {}, "use_rslora was False"),
        ({"target_modules": ["q_proj"]}, {}, {}, "compare their target_modules"),
        ({}, {"load_in_4bit": True}, {}, "loaded with load_in_4bit=False"),
        ({}, {}, {"optim": "adamw_torch"}, "optim was 'sgd'"),
    ],
)
def test_what_may_not_change_is_refused(
    stopped, folder_of, tmp_path, lora, options, settings, message
):
    model = tiny.load(folder_of(), lora, **options)
    before = tiny.trainable(model)
    with pytest.raises(ValueError, match=message):
        make_trainer(model, tmp_path, scaled, max_steps=3, **settings).train(True)
    assert torch.equal(tiny.trainable(model), before)


def test_a_base_model_may_move_but_not_change(stopped, folder_of, tmp_path, caplog):
    base = shutil.copytree(folder_of(), tmp_path / "moved")
    make_trainer(tiny.load(base, dtype="bfloat16"), tmp_path, scaled, max_steps=3).train(True)
    assert "the base model's name was" in caplog.text
    weights = {
        name: 1.05 * tensor for name, tensor in load_file(base / "model.safetensors").items()
    }
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="had other weights"):
        make_trainer(tiny.load(base), tmp_path, scaled, max_steps=3).train(True)


@pytest.mark.parametrize(
    ("reward", "rows", "message"),
    [
        (checksum, ROWS, r"the reward functions were \['scaled'\], and are \['checksum'\]"),
        (functools.partial(scaled, factor=2), ROWS, "the reward function 'scaled' was edited"),
        (scaled, ROWS[::-1], "the training data is different"),
    ],
)
def test_a_new_task_is_listed_and_a_finished_run_is_not_taken_for_it(
    stopped, tmp_path, caplog, reward, rows, message
):
    with pytest.raises(ValueError, match=f"has taken all its steps.*{message}"):
        make_trainer(stopped, tmp_path, reward, rows, **SAVED).train(True)
    assert (
        make_trainer(stopped, tmp_path, reward, rows, **SAVED, max_steps=3).train(True).global_step
        == 3
    )
    assert re.search(message, caplog.text)


def test_an_unchanged_run_lists_nothing(stopped, tmp_path, caplog):
    make_trainer(stopped, tmp_path, scaled, **SAVED).train(True)
    assert "has changed" not in caplog.text
    assert "its weights are loaded and not trained" in caplog.text


def test_the_best_model_is_the_one_with_the_highest_reward(llama, tmp_path):
    def peaks(completions, trainer_state, **_):
        return [reward - 9 * abs(trainer_state.global_step - 2) for reward in vowels(completions)]

    settings = SAVED | {
        "save_steps": 1,
        "max_steps": 3,
        "eval_strategy": "steps",
        "load_best_model_at_end": True,
    }
    trainer = make_trainer(llama, tmp_path, peaks, trainer={"eval_dataset": UNSEEN[:2]}, **settings)
    trainer.train()
    assert trainer.state.best_metric == max(
        entry.get("eval_reward", -99) for entry in trainer.state.log_history
    )
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")


def test_a_new_learning_rate_takes_effect_in_a_second_run(llama, folder_of, tmp_path):
    fixed = {"trainer": {"rollout_func": fixed_rollouts}, "max_steps": 1}
    trainer = make_trainer(llama, tmp_path, learning_rate=0.0, **fixed)
    trainer.train()
    trainer.args.learning_rate = 0.02
    expected = moved(make_trainer(tiny.load(folder_of()), tmp_path, learning_rate=0.02, **fixed))
    assert tiny.distance(moved(trainer), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_generations", 2),
        ("reward_weights", [2.0]),
        ("loss_type", "cispo"),
        ("beta", -1),
        ("scale_rewards", "no"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused(llama, tmp_path, name, value):
    trainer = make_trainer(llama, tmp_path)
    setattr(trainer.args, name, value)
    for call in (trainer.train, trainer.dry_run, functools.partial(trainer.evaluate, UNSEEN)):
        with pytest.raises(ValueError, match=name):
            call()


def test_a_change_during_a_run_is_refused_and_the_run_is_saved(llama, tmp_path):
    class Changes(transformers.TrainerCallback):
        def on_step_end(self, args, *_, **__):
            args.learning_rate /= 2

    with pytest.raises(ValueError, match=r"args\.learning_rate was changed too late"):
        make_trainer(llama, tmp_path, trainer={"callbacks": [Changes()]}).train()
    assert (tmp_path / "checkpoint-1").exists()


def test_a_callback_can_turn_the_kl_on_but_not_lengthen_the_run(llama, tmp_path, caplog):
    class Changes(transformers.TrainerCallback):
        def on_step_end(self, args, *_, **__):
            args.beta, args.max_steps = 0.1, 9

    trainer = make_trainer(llama, tmp_path, vowels, trainer={"callbacks": [Changes()]}, max_steps=3)
    trainer.train()
    _, second, third = logs(trainer)
    assert second["kl"] < 1e-9 < third["kl"]
    assert caplog.text.count("max_steps takes effect only at the next call of train") == 1


def test_a_change_in_the_wrong_place_is_named(llama, tmp_path, caplog):
    config = GRPOConfig(output_dir=str(tmp_path), **SETTINGS)
    trainer = GRPOTrainer(llama, vowels, config, ROWS)
    config.max_steps, trainer.beta = 1, 0.1
    trainer.train()
    assert len(logs(trainer)) == 2
    assert "Set trainer.args.max_steps" in caplog.text
    assert "trainer.beta has no effect" in caplog.text
