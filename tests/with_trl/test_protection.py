"""Patched TRL loses no work, and ignores no setting, where our own trainer does not."""

import json
import os
import shutil
import signal

import pytest
import torch
import transformers

import fastgrpo
from fastgrpo import FastModel, SamplingParams
from fastgrpo.patches.trl import generation
from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.runs.run import Run
from tests import tiny
from tests.training.runs import ROWS, logs, moved
from tests.with_trl.runs import make, need, text_checksum

SAVED = {"save_strategy": "steps", "save_steps": 1}


def folders(run):
    return sorted(
        path.name for path in run.iterdir() if path.is_dir() and path.name != "completions"
    )


def test_a_checkpoint_is_whole_or_absent(llama, tmp_path, monkeypatch):
    save = torch.save

    def fills_up(value, path, *args, **kwargs):
        if "checkpoint-3" in str(path) and "optimizer" in str(path):
            raise OSError("No space left on device")
        save(value, path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fills_up)
        with pytest.raises(OSError, match="No space"):
            make(llama, tmp_path, max_steps=4, save_total_limit=1, **SAVED).train()
    assert folders(tmp_path) == ["checkpoint-2"]
    assert (
        make(llama, tmp_path, max_steps=4, save_total_limit=2, **SAVED).train(True).global_step == 4
    )
    assert folders(tmp_path) == ["checkpoint-3", "checkpoint-4"]


@pytest.fixture
def in_a_terminal():
    """A job that was started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_saves_the_last_step(llama, tmp_path, in_a_terminal):
    calls = []

    def reward(completions, **_):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return text_checksum(completions)

    with pytest.raises(KeyboardInterrupt):
        make(llama, tmp_path, max_steps=4, trainer={"reward_funcs": reward}).train()
    saved, _ = FastModel.from_pretrained(tmp_path / "checkpoint-2", 128, "float32")
    assert torch.equal(tiny.trainable(saved), tiny.trainable(llama))
    assert not getattr(saved, "is_loaded_in_4bit", False)
    assert (
        make(saved, tmp_path, max_steps=4, trainer={"reward_funcs": reward}).train(True).global_step
        == 4
    )


def test_a_resumed_run_follows_or_refuses_new_settings(llama, folder_of, tmp_path, caplog):
    make(llama, tmp_path, **SAVED).train()
    with pytest.raises(ValueError, match="lora_alpha was 16, and is 8"):
        make(tiny.load(folder_of(), {"lora_alpha": 8}), tmp_path, max_steps=3).train(True)
    with pytest.raises(ValueError, match="has taken all its steps"):
        make(
            llama, tmp_path, trainer={"reward_funcs": lambda prompts, **_: [0.0] * len(prompts)}
        ).train(True)
    assert not moved(
        make(llama, tmp_path, max_steps=3, learning_rate=0.0), resume_from_checkpoint=True
    ).any()
    assert "learning_rate was 0.05, and is 0.0" in caplog.text


def test_the_base_models_folder_is_refused(folder_of, tmp_path):
    base = shutil.copytree(folder_of(), tmp_path / "base")
    with pytest.raises(ValueError, match="holds the base model"):
        make(tiny.load(base), base).train()


def test_the_best_checkpoint_has_the_highest_reward(llama, tmp_path):
    class Peak(transformers.TrainerCallback):
        step = 0

        def on_step_end(self, args, state, control, **_):
            self.step = state.global_step

    def reward(completions, **_):
        return [value - 9 * abs(peak.step - 2) for value in text_checksum(completions)]

    peak, held_out = Peak(), fastgrpo.load_prompts([{"prompt": "held"}, {"prompt": "out"}])
    arguments = {"reward_funcs": reward, "callbacks": [peak], "eval_dataset": held_out}
    settings = {
        "eval_strategy": "steps",
        "load_best_model_at_end": True,
        "save_total_limit": 2,
        "max_steps": 4,
    }
    trainer = make(llama, tmp_path, trainer=arguments, **SAVED | settings)
    trainer.train()
    assert folders(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    for name in folders(tmp_path):
        state = json.loads((tmp_path / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")


def test_loaded_rows_reach_each_reward_as_its_own(llama, tmp_path):
    seen = []

    def spends(completions, tests, answer, **_):
        seen.extend((own.pop(), value) for own, value in zip(tests, answer, strict=True))
        return text_checksum(completions)

    records = [
        {"question": "a", "answer": 1, "tests": [4, 5]},
        {"question": "b", "answer": "x", "tests": ["t"]},
    ]
    rows = fastgrpo.load_prompts([*records, {"question": "too long" * 30}])
    trainer = make(llama, tmp_path, rows, {"reward_funcs": [spends, spends]}, max_steps=1)
    trainer.train()
    assert sorted(seen, key=str) == [("t", "x")] * 8 + [(5, 1)] * 8
    assert any("spends" in name for name in logs(trainer)[0])


def test_a_stop_string_is_no_truncation(llama, tmp_path, work):
    need("mask_truncated_completions")
    stops = SamplingParams(stop=list("abcdefghij"), max_tokens=4)
    trainer = make(
        llama,
        tmp_path,
        ROWS,
        mask_truncated_completions=True,
        vllm_sampling_params=stops,
        max_steps=1,
    )
    assert moved(trainer).any()
    # Older releases look for an EOS, and there is no room for one after a stop string that ends at the limit.
    is_exact = generation.takes_exact_completions(trainer)
    cut = [
        c.finish_reason == "length" or (len(c.token_ids) == 4 and not is_exact)
        for (c,) in work.rollouts[0]
    ]
    assert 0 < sum(cut) < len(cut)
    assert logs(trainer)[0]["completions/clipped_ratio"] == sum(cut) / len(cut)


def test_it_has_the_same_history_and_checks_as_our_trainer(llama, tmp_path):
    def failing(completions, **_):
        return text_checksum(completions) if trainer.state.global_step < 2 else 1 / 0

    trainer = make(llama, tmp_path, max_steps=4, trainer={"reward_funcs": failing})
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    history = Run.read(tmp_path).history
    assert [entry["about"]["weights"] for entry in history] == [1, 2, 2]
    assert "ZeroDivisionError" in history.ending(4)
    assert "resume from checkpoint-2" in (tmp_path / "report.html").read_text()
    assert Checkpoints(tmp_path).newest_whole() == tmp_path / "checkpoint-2"
