"""Real signals, to real processes. They are forked from one that has imported everything."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import peft
import pytest
import torch
import transformers

from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.util.signals import Signals
from tests import tiny
from tests.training.runs import RESUMABLE, make_trainer, vowels

pytestmark = pytest.mark.slow
KILLS = 20


def train(model, folder, reward=vowels, callbacks=None, **settings):
    trainer = make_trainer(
        tiny.load(model), folder, reward, trainer={"callbacks": callbacks}, **RESUMABLE | settings
    )
    trainer.train(True)
    return tiny.trainable(trainer.model)


def exit_code(target, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "bitsandbytes", "transformers.models.llama.modeling_llama"]
    )
    process = context.Process(target=target, args=args)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def train_until_killed(model, folder, seed, settings):
    """Dies at a seeded one of its operations on the folder, or up to a step's time after it."""
    generator = random.Random(seed)
    left, delay = (
        generator.randint(1, 700),  # A start and two checkpoints take about so many.
        generator.choice([0, 0, 0.001, 0.05]) * generator.random(),
    )

    def count(event, arguments):
        nonlocal left
        if (
            event.startswith(("open", "os.", "shutil."))
            and folder in str(arguments)
            and not (left := left - 1)
        ):
            killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            killer.start() if delay else killer.run()

    sys.addaudithook(count)
    train(model, folder, **settings)


@pytest.mark.newest
def test_sigkill_at_any_moment_loses_no_whole_checkpoint(folder_of, tmp_path):
    settings = {"max_steps": 60, "save_total_limit": 1, "num_iterations": 2}
    out, newest, caught_writing = tmp_path / "out", [0], 0
    for seed in range(KILLS):
        assert (
            exit_code(train_until_killed, folder_of(), str(out), seed, settings) == -signal.SIGKILL
        )
        caught_writing += any(out.glob("_writing-*"))
        for path in Checkpoints(out).all():
            assert (
                Checkpoints(out).starting_point(path, overwrite=True) == path
            )  # It raises for a damaged one.
        newest.append(
            max((int(path.name.rpartition("-")[2]) for path in Checkpoints(out).all()), default=0)
        )
    assert newest == sorted(newest)
    assert newest[-1] > 5
    assert caught_writing > 5
    assert torch.equal(
        train(folder_of(), out, **settings), train(folder_of(), tmp_path / "unbroken", **settings)
    )
    assert not any(out.glob("_writing-*"))
    peft.PeftConfig.from_pretrained(out)


def train_until_signalled(model, folder, number, moment):
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A shell has its background jobs ignore it.

    def waits(completions, trainer_state, **_):
        if moment == "rewards" and trainer_state.global_step == 2:
            os.kill(os.getpid(), number)
            time.sleep(600)
        return vowels(completions)

    class InTheOptimizer(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if moment == "optimizer" and state.global_step == 1:
                os.kill(os.getpid(), number)

    try:
        train(model, folder, waits, [InTheOptimizer()], save_strategy="no")
    except KeyboardInterrupt:
        sys.exit(130)


@pytest.mark.parametrize("moment", ["rewards", "optimizer"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_saves_before_leaving(folder_of, tmp_path, number, moment):
    assert (
        exit_code(train_until_signalled, folder_of(), str(tmp_path / "out"), number, moment)
        == 128 + number
    )
    assert [path.name for path in Checkpoints(tmp_path / "out").all()] == ["checkpoint-2"]
    assert torch.equal(
        train(folder_of(), tmp_path / "out"), train(folder_of(), tmp_path / "unbroken")
    )


def press_twice():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    presses = 0
    try:
        with Signals().held():
            for pause in (0, 0, 1.1, 0):
                time.sleep(pause)
                presses += 1
                signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        sys.exit(presses if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else 99)


def test_a_later_ctrl_c_does_not_wait_and_an_echo_does():
    assert exit_code(press_twice) == 3
