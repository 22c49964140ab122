"""A run destroys nothing that it was not asked to, and nothing before it has proved that it can run."""

import contextlib
import errno
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import transformers

from fastgrpo import FastModel
from fastgrpo.episodes.reward_calls import RewardError
from fastgrpo.runs import lock
from tests import tiny
from tests.training.runs import RESUMABLE, make_trainer, vowels

HOLDER = """
import pathlib, sys
from fastgrpo.runs import lock
lock.LEASE_SECONDS = 2.0
with lock.locked(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    input()
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_earlier_run_stays_whole_until_a_step_has_worked(llama, tmp_path):
    make_trainer(llama, tmp_path, vowels, **RESUMABLE).train()
    before = contents(tmp_path)
    with pytest.raises(RewardError, match="columns are"):
        make_trainer(llama, tmp_path, lambda absent, **_: absent, overwrite_output_dir=True).train()
    assert contents(tmp_path) == before


def test_a_run_does_not_delete_the_checkpoint_that_its_model_came_from(llama, tmp_path):
    make_trainer(llama, tmp_path, vowels, **RESUMABLE).train()
    before = contents(tmp_path)
    model, _ = FastModel.from_pretrained(tmp_path / "checkpoint-2", 128, "float32", False)
    trainer = make_trainer(model, tmp_path, vowels, overwrite_output_dir=True, **RESUMABLE)
    with pytest.raises(
        ValueError,
        match=r"loaded from .*checkpoint-2, which this run would replace",
    ):
        trainer.train()
    assert contents(tmp_path) == before
    assert trainer.train(tmp_path / "checkpoint-2").global_step == 4  # as the message advises


@pytest.mark.parametrize("whole", [True, False])
def test_a_run_does_not_write_into_its_base_model(folder_of, tmp_path, whole):
    base = shutil.copytree(folder_of(), tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    before = contents(base)
    model = (
        FastModel.from_pretrained(base, 128, "float32", full_finetuning=True)[0]
        if whole
        else tiny.load(base)
    )
    trainer = make_trainer(model, tmp_path / "link", vowels)
    for call in (trainer.train, trainer.save_model):
        with pytest.raises(
            ValueError, match="holds the base model" if whole else "already holds a model"
        ):
            call()
    assert contents(base) == before


@pytest.mark.slow
def test_a_second_run_is_kept_out_until_the_first_is_killed(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2.0)
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as first:
        assert first.stdout.readline() == "locked\n"
        with pytest.raises(FileExistsError, match=rf"Another run \(process {first.pid} on"):
            make_trainer(llama, tmp_path).train()
        first.kill()
    assert len(list(tmp_path.iterdir())) == 1
    assert make_trainer(llama, tmp_path).train().global_step == 2
    assert not list(tmp_path.glob("*lock*"))


def test_the_lock_of_a_lost_machine_expires_on_a_drive_without_locks_or_links(
    tmp_path, monkeypatch, caplog
):
    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("fcntl.flock", "fcntl.lockf", "os.link", "os.symlink"):
        monkeypatch.setattr(name, unsupported)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    with lock.locked(tmp_path):
        (path,) = tmp_path.iterdir()
        left = path.read_text().replace(socket.gethostname(), "another-machine")
    path.write_text(left)
    with lock.locked(tmp_path):
        assert "another-machine" not in path.read_text()
    assert "is locked. Waiting" in caplog.text


def test_a_run_that_has_lost_its_folder_writes_no_more(llama, tmp_path):
    class TakenOver(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            (tmp_path / "_fastgrpo.lock").unlink()
            other.enter_context(lock.locked(tmp_path))

    with (
        contextlib.ExitStack() as other,
        pytest.raises(FileExistsError, match="Another run took over"),
    ):
        make_trainer(llama, tmp_path, trainer={"callbacks": [TakenOver()]}, **RESUMABLE).train()
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_run_that_has_lost_its_folder_leaves_the_logs_alone(llama, tmp_path):
    class TakenOver(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                (tmp_path / "_fastgrpo.lock").unlink()
                other.enter_context(lock.locked(tmp_path))
                before.update(contents(tmp_path))

    before = {}
    with contextlib.ExitStack() as other:
        with pytest.raises(FileExistsError, match="Another run took over"):
            make_trainer(llama, tmp_path, trainer={"callbacks": [TakenOver()]}).train()
        assert contents(tmp_path) == before


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit"])
def test_running_out_of_memory_in_the_optimizer_saves_the_weights(folder_of, tmp_path, optim):
    class Fails(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                raise torch.OutOfMemoryError

    model, settings = tiny.load(folder_of()), RESUMABLE | {"save_strategy": "no", "optim": optim}
    with pytest.raises(torch.OutOfMemoryError):
        make_trainer(model, tmp_path, vowels, trainer={"callbacks": [Fails()]}, **settings).train()
    saved, _ = FastModel.from_pretrained(tmp_path / "checkpoint-3", 128, "float32", False)
    assert torch.equal(tiny.trainable(saved), tiny.trainable(model))
    assert make_trainer(saved, tmp_path, vowels, **settings).train(True).global_step == 4
    assert 0 < tiny.distance(tiny.trainable(saved), tiny.trainable(model)) < 0.1
