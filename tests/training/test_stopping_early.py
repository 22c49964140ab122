"""Early stopping, what the report says of a run's end, and checkpoints on Drive."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.training.runs import RESUMABLE, ROWS, make_trainer, moved, vowels

HELD_OUT = [{"prompt": "held out", "answer": 0}]
SCORES = [None, 0.1, 0.5, 0.4, 0.5, 0.9, 0.9, 0.9]  # by step


def scripted(prompts, completions, trainer_state, **_):
    return (
        [SCORES[trainer_state.global_step]] * len(prompts)
        if prompts[0] == "held out"
        else vowels(completions)
    )


def patient(model, folder, steps=7):
    settings = {"early_stopping_patience": 2, "eval_steps": 1, "max_steps": steps}
    return make_trainer(model, folder, scripted, trainer={"eval_dataset": HELD_OUT}, **settings)


@pytest.mark.parametrize("resumed", [False, True])
def test_it_stops_keeps_the_best_and_says_so(folder_of, tmp_path, resumed):
    if resumed:
        patient(tiny.load(folder_of()), tmp_path, steps=3).train()
    (trainer := patient(tiny.load(folder_of()), tmp_path)).train(resumed)
    assert trainer.state.global_step == 4
    saved, best, last = (
        load_file(tmp_path / x / "adapter_model.safetensors")
        for x in ("", "checkpoint-2", "checkpoint-4")
    )
    assert all(
        torch.equal(saved[name], best[name]) and not torch.equal(saved[name], last[name])
        for name in saved
    )
    said = "stopped early, before step 7. The held-out reward had not improved for 2 evaluations. It kept checkpoint-2"
    assert said in (tmp_path / "report.html").read_text()
    assert "the weights of step 2" in (tmp_path / "README.md").read_text()


def test_it_needs_held_out_prompts(llama, tmp_path):
    with pytest.raises(ValueError, match="needs held-out prompts"):
        make_trainer(llama, tmp_path, early_stopping_patience=2)


def test_the_report_says_why_a_run_failed_and_nothing_of_a_whole_one(llama, tmp_path):
    def failing(completions, trainer_state, **_):
        return vowels(completions) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(RuntimeError):
        make_trainer(llama, tmp_path, failing, max_steps=3).train()
    report = (tmp_path / "report.html").read_text()
    assert all(
        part in report
        for part in ("stopped early", "ZeroDivisionError", "resume from checkpoint-2")
    )
    make_trainer(llama, tmp_path, vowels, max_steps=3).train(True)
    assert "stopped early" not in (tmp_path / "report.html").read_text()


def test_on_drive_no_checkpoint_goes_to_the_trash(folder_of, tmp_path, monkeypatch, capsys):
    """Drive keeps whatever is unlinked, or replaced by a rename."""
    folder, trash, unlink = tmp_path / "MyDrive/run", [], os.unlink

    def noting(path, *, dir_fd=None):
        where = Path(f"/proc/self/fd/{dir_fd}").resolve() / path if dir_fd else Path(path)
        if folder in where.parents and where.suffix in (".pt", ".safetensors") and where.exists():
            trash.append(where.stat().st_size)
        unlink(path, dir_fd=dir_fd)

    def train(where, steps, **arguments):
        settings = RESUMABLE | {"max_steps": steps, "save_total_limit": 2}
        return moved(
            make_trainer(tiny.load(folder_of()), where, vowels, ROWS, **settings), **arguments
        )

    monkeypatch.setattr(os, "unlink", noting)
    train(folder, 5)
    assert sum(trash) == 0
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == [
        "checkpoint-4",
        "checkpoint-5",
    ]
    assert not any(path.stat().st_size for path in folder.glob("_*/*"))
    assert "flush_and_unmount" in capsys.readouterr().out
    assert torch.equal(train(folder, 6, resume_from_checkpoint=True), train(tmp_path / "disk", 6))

    monkeypatch.setattr("fastgrpo.runs.drive.holds", lambda _: False)
    train(folder, 7, resume_from_checkpoint=True)
    assert sum(trash) > 0
