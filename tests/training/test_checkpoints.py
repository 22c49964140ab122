import copy
import json
import resource
import shutil

import pytest
import torch
import transformers

from fastgrpo import FastModel
from fastgrpo.episodes.reward_calls import RewardError
from fastgrpo.runs.checkpoints import MANIFEST
from tests import tiny
from tests.training.runs import RESUMABLE, UNSEEN, logs, make_trainer, vowels


@pytest.fixture
def run(folder_of, tmp_path):
    def train(folder="out", reward=vowels, resume=None, model=None, **settings):
        model = model or tiny.load(folder_of(), {"lora_dropout": 0.1})
        trainer = make_trainer(model, tmp_path / folder, reward, **RESUMABLE | settings)
        trainer.train(resume)
        return trainer

    return train


def steps(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


def same_weights(a, b):
    return torch.equal(tiny.trainable(a.model), tiny.trainable(b.model))


def failing_at(step):
    def fragile(completions, trainer_state, **_):
        return [1 / 0] if trainer_state.global_step == step else vowels(completions)

    return fragile


@pytest.mark.parametrize(
    ("stop", "settings"),
    [
        (4, {}),
        (6, {}),
        (7, {}),
        (8, {}),
        (5, {"num_iterations": 2, "steps_per_generation": 2}),
        (3, {"optim": "adamw_8bit", "kl_estimator": "exact"}),
    ],
    ids=[
        "in-an-epoch",
        "at-its-end",
        "in-the-next",
        "after-the-last-step",
        "in-a-generation-batch",
        "8bit",
    ],
)
def test_resuming_gives_the_weights_of_an_unbroken_run(run, tmp_path, stop, settings):
    unbroken = run("a", max_steps=8, **settings)
    resumed = run("b", resume=tmp_path / f"a/checkpoint-{stop}", max_steps=8, **settings)
    assert same_weights(resumed, unbroken)
    assert [entry["reward"] for entry in logs(resumed) if "reward" in entry] == [
        entry["reward"] for entry in logs(unbroken) if "reward" in entry
    ]


def test_the_reference_and_the_loss_scale_come_from_the_checkpoint(run, folder_of, tmp_path):
    unbroken = run(
        "a",
        model=tiny.load(folder_of(), dtype="float16"),
        scale_rewards="none",
        reward_weights=[1e3],
    )
    assert logs(unbroken)[1]["skipped_steps"] == 2
    other_start = tiny.warm_up(tiny.load(folder_of(), dtype="float16"), seed=9)
    resumed = run(
        "b",
        resume=tmp_path / "a/checkpoint-2",
        model=other_start,
        scale_rewards="none",
        reward_weights=[1e3],
    )
    assert logs(resumed)[-1]["skipped_steps"] == logs(unbroken)[-1]["skipped_steps"]
    assert resumed.accelerator.scaler.get_scale() == unbroken.accelerator.scaler.get_scale()

    unbroken = run("c")
    other_start = tiny.warm_up(tiny.load(folder_of(), {"lora_dropout": 0.1}), seed=9)
    assert same_weights(run("d", resume=tmp_path / "c/checkpoint-2", model=other_start), unbroken)


def test_a_model_trained_whole_resumes(run, folder_of, tmp_path):
    def whole():
        return FastModel.from_pretrained(folder_of("qwen2"), 128, "float32", full_finetuning=True)[
            0
        ]

    unbroken = run("a", model=whole())
    assert same_weights(run("b", resume=tmp_path / "a/checkpoint-2", model=whole()), unbroken)


@pytest.mark.parametrize("damage", ["missing", "cut", "zeroed", "no-manifest"])
def test_the_newest_whole_checkpoint_is_taken(run, tmp_path, caplog, capsys, damage):
    unbroken = run()
    file = tmp_path / "out/checkpoint-4" / (MANIFEST if damage == "no-manifest" else "optimizer.pt")
    data = file.read_bytes()
    file.unlink() if damage in ("missing", "no-manifest") else file.write_bytes(
        data[:100] if damage == "cut" else bytes(len(data))
    )
    if damage != "no-manifest":
        with pytest.raises(ValueError, match=r"checkpoint-4 is damaged: optimizer\.pt"):
            run(resume=file.parent)
    assert same_weights(run(resume_from_checkpoint="true"), unbroken)
    assert "checkpoint-4 is skipped" in caplog.text
    assert f"Resuming from {tmp_path}/out/checkpoint-3" in capsys.readouterr().out


def test_what_cannot_be_resumed_is_named(run, folder_of, tmp_path, caplog):
    run(resume=True, max_steps=1)
    assert "has no checkpoint yet" in caplog.text
    with pytest.raises(FileNotFoundError, match="There is no checkpoint at"):
        run(resume="absent")
    with pytest.raises(ValueError, match="another adapter or model"):
        run(resume=True, model=tiny.load(folder_of(), {"target_modules": ["v_proj"]}))
    manifest = tmp_path / "out/checkpoint-1" / MANIFEST
    assert json.loads(manifest.read_text())["format"] == 3
    manifest.write_text('{"format": 4}')
    with pytest.raises(ValueError, match=r"has format 4.*Upgrade"):
        run(resume=True)
    manifest.unlink()
    with pytest.raises(ValueError, match="known to be whole"):
        run(resume=True)
    assert run(resume=manifest.parent).state.global_step == 4


def test_an_old_runs_checkpoints_are_kept_unless_asked(run, tmp_path):
    run()
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    for resume in (None, tmp_path / "out/checkpoint-2", tmp_path / "copy"):
        with pytest.raises(FileExistsError, match="checkpoint-4 of an earlier run"):
            run(resume=resume)
    assert steps(tmp_path / "out") == [1, 2, 3, 4]
    run(overwrite_output_dir=True, max_steps=2)
    assert steps(tmp_path / "out") == [1, 2]


def test_the_limit_keeps_the_best_checkpoint_and_callbacks_are_saved(run, tmp_path):
    def worse(completions, trainer_state, **_):
        return [reward - 9 * trainer_state.global_step for reward in vowels(completions)]

    trainer = run(
        reward=worse,
        save_total_limit=2,
        eval_strategy="steps",
        load_best_model_at_end=True,
        metric_for_best_model="reward",
        trainer={"eval_dataset": UNSEEN[:2], "callbacks": [transformers.EarlyStoppingCallback(9)]},
    )
    assert steps(tmp_path / "out") == [1, 4]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "out/checkpoint-1")
    assert same_weights(trainer, run("one", reward=worse, max_steps=1))
    state = json.loads((tmp_path / "out/checkpoint-4/trainer_state.json").read_text())
    assert (
        state["stateful_callbacks"]["EarlyStoppingCallback"]["attributes"][
            "early_stopping_patience_counter"
        ]
        == 3
    )


def test_a_reward_that_raises_leaves_a_checkpoint(run, tmp_path):
    with pytest.raises(RewardError):
        run(
            reward=failing_at(0)
        )  # That loses nothing, and must not stand in the way of the next try.
    with pytest.raises(RewardError, match="'fragile' raised ZeroDivisionError"):
        run(reward=failing_at(3), save_steps=2, save_total_limit=1)
    assert steps(tmp_path / "out") == [2, 3]
    assert same_weights(run(resume=True), run("unbroken"))


@pytest.mark.parametrize("room", [100, 60_000], ids=["in-the-weights", "in-the-optimizer"])
def test_a_full_disk_leaves_the_last_checkpoint_good(run, tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fills(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        with pytest.raises(OSError, match=r"checkpoint-3 could not be written.*free some"):
            run(save_total_limit=1, logging_strategy="no", trainer={"callbacks": [Fills()]})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert same_weights(run(resume=True), run("unbroken"))


def test_a_token_reaches_no_file_and_no_log(run, folder_of, tmp_path, capsys, caplog):
    token = "hf_" + "s3cret" * 6

    def leaks(completions, log_extra, trainer_state, **_):
        log_extra("key", [token] * len(completions))
        if trainer_state.global_step == 2:
            raise PermissionError(token)
        return vowels(completions)

    settings = {"hub_token": token, "log_completions": True, "rows": [{"prompt": f"use {token}"}]}
    trainer = run(model=tiny.load(folder_of(), token=token), reward=leaks, max_steps=2, **settings)
    assert copy.deepcopy(trainer.args).hub_token == trainer.args.hub_token == token
    with pytest.raises(RewardError) as raised:
        run(resume=True, reward=leaks, **settings)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "training_args.bin" in {path.name for path in files}
    assert [path for path in files if token.encode() in path.read_bytes()] == []
    assert token not in "".join([*capsys.readouterr(), caplog.text, str(raised.value)])
