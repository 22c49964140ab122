"""Full fine-tuning under ZeRO-3, with evaluation: python -m tests.with_deepspeed.first_release MODEL FOLDER [SHIM]."""

import sys
from pathlib import Path

import fastgrpo
from fastgrpo.trl_bridge.patching import PATCHES
from tests.with_trl.two_ranks import build, weights

source, folder, *left_out = sys.argv[1:]
for name in left_out:
    del PATCHES._patches[name]
fastgrpo.patch()
trainer = build(
    source, Path(folder), "zero3", per_device_train_batch_size=1, per_device_eval_batch_size=1, eval_strategy="steps"
)
before = weights(trainer.model)
trainer.train()
assert (type(trainer.model_wrapped).__name__, trainer.args.world_size) == ("DeepSpeedEngine", 2)
assert trainer.args.per_device_train_batch_size == 1
assert (weights(trainer.model) - before).norm() > 0
assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2
