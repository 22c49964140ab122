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
from fastgrpo.cli import main
from fastgrpo.patches.trl import generation
from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.runs.run import Run
from tests import tiny
from tests.cli.runs import weights
from tests.hub import files_of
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


def test_it_uploads_the_model_and_nothing_else(llama, hub, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "README.md").write_text("my diary")
    pushing = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "hf_secret"}
    trainer = make(llama, out, log_completions=True, **SAVED | pushing)
    trainer.train()
    trainer.save_model()
    for name, content in hub.received:
        for secret in ("question", "my diary", "hf_secret", str(tmp_path.parent)):
            assert secret.encode() not in content, name
    uploaded = files_of(hub)
    assert uploaded["adapter_model.safetensors"] == weights(out)
    assert b"trained for 2 steps" in uploaded["README.md"]
    assert (out / "README.md").read_text() == "my diary"
    with pytest.raises(ValueError, match="is public"):
        trainer.push_to_hub(private=True)


def test_it_does_not_replace_the_checkpoint_that_its_model_came_from(llama, tmp_path):
    make(llama, tmp_path, **SAVED).train()
    before = weights(tmp_path / "checkpoint-1")
    model, _ = FastModel.from_pretrained(tmp_path / "checkpoint-1", 128, "float32")
    with pytest.raises(
        ValueError, match=r"loaded from .*checkpoint-1, which this run would replace"
    ):
        make(model, tmp_path, **SAVED).train()
    assert weights(tmp_path / "checkpoint-1") == before


def test_a_second_run_in_the_folder_moves_the_first_aside(llama, tmp_path):
    first = make(llama, tmp_path, max_steps=3, **SAVED)
    first.train()
    first.save_model()
    before = weights(tmp_path)
    make(llama, tmp_path, **SAVED).train()
    assert folders(tmp_path) == ["checkpoint-1", "checkpoint-2", "earlier-1"]
    assert weights(tmp_path / "earlier-1") == weights(tmp_path / "earlier-1/checkpoint-3") == before
    opened, _ = FastModel.from_pretrained(tmp_path, 128, "float32")
    assert torch.equal(tiny.trainable(opened), tiny.trainable(llama))


def test_its_folder_exports_with_the_runs_endings(llama, tmp_path):
    stops = SamplingParams(stop=["zz"], stop_token_ids=[20], max_tokens=4)
    make(llama, tmp_path, vllm_sampling_params=stops, **SAVED).train()
    assert main(["export", str(tmp_path)]) == 0
    config = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert config["stop_strings"] == ["zz"]
    assert {20, tiny.EOS} <= set(config["eos_token_id"])
    assert "trained for 2 steps" in (tmp_path / "merged/README.md").read_text()


def test_it_scores_no_trained_prompt_and_keeps_its_best_when_moved(folder_of, tmp_path):
    def reward(prompts, completions, **_):
        if "held" not in prompts:
            return text_checksum(completions)
        evaluated.update(prompts)
        return [[None, 0.1, 0.9, 0.2, 0.3][trainer.state.global_step]] * len(prompts)

    def train(folder, steps):
        nonlocal trainer
        held_out = fastgrpo.load_prompts(
            [{"prompt": x} for x in ("held", ROWS[0]["prompt"], "out")]
        )
        arguments = {"reward_funcs": reward, "eval_dataset": held_out}
        ranked = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        settings = ranked | {"save_strategy": "steps", "save_steps": 2, "max_steps": steps}
        trainer = make(tiny.load(folder_of()), folder, trainer=arguments, **settings)
        trainer.train(folder.exists() and any(folder.glob("checkpoint-*")))
        return tiny.trainable(trainer.model)

    trainer = None
    evaluated = set()
    best = train(tmp_path / "a", 3)
    assert trainer.state.log_history[-2]["eval_reward"] == pytest.approx(0.2)
    assert torch.equal(train((tmp_path / "a").rename(tmp_path / "b"), 4), best)
    assert evaluated == {"held", "out"}
