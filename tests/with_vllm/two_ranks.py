"""Each rank trains with a vLLM of its own: python -m tests.with_vllm.two_ranks MODEL FOLDER."""

import os
import sys

import tests.with_vllm.cpu_platform  # noqa: F401

# isort: split
import torch

from tests import tiny
from tests.training.runs import ROWS, Spy, logs, make_trainer, moved, vowels
from tests.with_vllm.checks import assert_shared, server

source, folder = sys.argv[1:]
model = tiny.load(source, engine="vllm")


def reward(completions, trainer_state, **_):
    if os.environ["RANK"] == "1" and trainer_state.global_step == 0:
        server(
            model
        ).stop()  # as when it runs out of memory. It starts again without the other rank.
    return vowels(completions)


spy = Spy(reward)
trainer = make_trainer(model, folder, spy, ROWS[:1])
result = {"move": moved(trainer), "logs": logs(trainer), "completions": spy.calls[0]["completions"]}
assert trainer.args.world_size == 2
assert_shared(model)
torch.save(result, f"{folder}/{os.environ['RANK']}.pt")
