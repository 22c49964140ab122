"""Full fine-tuning under ZeRO-3, with evaluation: python -m tests.with_deepspeed.first_release MODEL FOLDER [SHIM]."""

import sys
from pathlib import Path

import torch.distributed

import fastgrpo
from fastgrpo.trl_bridge.patching import PATCHES
from tests.with_trl.two_ranks import build, weights


def gather_and_wait(*args, gather=torch.distributed.all_gather_into_tensor, **kwargs):
    """These DeepSpeeds wait only for the last of several gathers. NCCL keeps them in order, and gloo does not."""
    if handle := gather(*args, **kwargs):
        handle.wait()
    return handle


torch.distributed.all_gather_into_tensor = gather_and_wait
source, folder, *left_out = sys.argv[1:]
for name in left_out:
    del PATCHES._patches[name]
fastgrpo.patch()
sizes = dict.fromkeys(
    ["per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"], 1
)
trainer = build(source, Path(folder), "zero3", eval_strategy="steps", **sizes)
before = weights(trainer.model)
trainer.train()
assert (type(trainer.model_wrapped).__name__, trainer.args.world_size) == ("DeepSpeedEngine", 2)
assert trainer.args.per_device_train_batch_size == 1
assert 0 < (weights(trainer.model) - before).norm() < before.norm() < 1000
assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2
