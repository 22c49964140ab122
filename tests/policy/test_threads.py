"""A CPU's threads follow the cores that other programs leave free."""

import subprocess
import sys

import pytest
import torch
from transformers import TrainerCallback

from fastgrpo.policy import threads
from tests.device import DEVICE
from tests.training.runs import make_trainer

pytestmark = pytest.mark.skipif(
    DEVICE.type != "cpu", reason="a GPU's work does not wait for the CPU's threads"
)


class Machine(TrainerCallback):
    """Four cores and torch's setting. Another program takes `loads[step]` cores during each step."""

    def __init__(self, loads):
        self.loads, self.load, self.seconds, self.others = loads, loads[0], 0, 0.0
        self.threads, self.seen = 4, []

    def read(self):
        self.seconds, self.others = (
            self.seconds - 1,
            self.others - self.load,
        )  # Backwards, so a window is always over.
        return threads._Reading(self.seconds, 4, self.others)

    def on_step_begin(self, args, state, control, **_):
        self.load = self.loads[state.global_step]

    def on_pre_optimizer_step(self, *_, **__):
        self.seen.append(self.threads)


@pytest.mark.parametrize(
    ("variable", "expected"), [(None, [4, 3, 1, 4, 2]), ("OMP_NUM_THREADS", [4] * 5)]
)
def test_a_run_follows_the_load_unless_the_user_has_chosen(
    llama, tmp_path, monkeypatch, variable, expected
):
    machine = Machine([0.1, 0.9, 4.0, 0.0, 2.0])
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "4")
    for name, value in vars(threads.Threads()).items():
        monkeypatch.setattr(threads.THREADS, name, value)
    monkeypatch.setattr(threads, "_read", machine.read)
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(machine, "threads", count))
    make_trainer(llama, tmp_path, max_steps=5, trainer={"callbacks": [machine]}).train()
    assert machine.seen == expected
    assert machine.threads == 4


def test_another_programs_work_is_seen():
    spin = "import time\nwhile time.process_time() < 1: pass\nprint(flush=True)\ninput()"
    before = threads._read()
    with subprocess.Popen(
        [sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert threads._read().others_seconds - before.others_seconds > 0.7
        other.communicate(b"\n")
