"""Writes a small run that stops inside a reused generation batch, and the outcome of the same run left unbroken.

Run it as a file, so that `fastgrpo` and `tests` both come from the release's checkout:

    PYTHONPATH=CHECKOUT python tests/release/stopped_run.py tests/release/COMMIT

The tests resume the run with `make_trainer`, so the settings, rollouts and reward here must stay as they are.
"""

import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import torch
from transformers import TrainerCallback

import fastgrpo
from tests import tiny

ROWS = [{"prompt": f"question {index}:" + " x" * (index % 4)} for index in range(12)]
# A generation batch is four prompts. It fills two steps and is used twice, so steps 1, 5, 9 and 13 sample, and step 13
# begins the second epoch. The run saves after step 5 and stops after step 6.
SAVED, STOPPED, LAST = 5, 6, 14
SETTINGS = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "steps_per_generation": 2,
    "num_iterations": 2,
    "max_completion_length": 8,
    "max_steps": LAST,
    "beta": 0.1,
    "use_vllm": True,  # With a rollout function, this only makes the stored batch hold the rollouts' log-probs too.
    "optim": "adamw_torch",
    "learning_rate": 3e-3,
    "lr_scheduler_type": "linear",
    "seed": 7,
    "logging_steps": 1,
    "save_steps": SAVED,
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": not torch.cuda.is_available(),
}


class Rollouts:
    """Gives completions that depend on no random generator, and notes the prompts of each step that asks for them."""

    def __init__(self):
        self.prompts = {}

    def __call__(self, prompts, trainer):
        self.prompts[str(trainer.state.global_step + 1)] = list(prompts[::4])
        numbers = [
            zlib.crc32(f"{prompt}/{index % 4}".encode()) for index, prompt in enumerate(prompts)
        ]
        completions = [
            [4 + number // 26**k % 26 for k in range(1 + number % 5)] + [tiny.EOS]
            for number in numbers
        ]
        return {
            "prompt_ids": [trainer.processing_class.encode(prompt) for prompt in prompts],
            "completion_ids": completions,
            "logprobs": [[-3 - token / 20 for token in ids] for ids in completions],
        }


def checksum(completion_ids, **_):
    return [sum(ids) % 11 / 4 for ids in completion_ids]


def make_trainer(model, output_dir, callbacks=None, reward=checksum):
    args = fastgrpo.GRPOConfig(output_dir=output_dir, **SETTINGS)
    return fastgrpo.GRPOTrainer(
        model, reward, args, ROWS, callbacks=callbacks, rollout_func=Rollouts()
    )


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == STOPPED


def write():
    """Writes into the working folder. All paths are relative, so that no file names the machine's folders."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    tiny.save("base", **sizes)
    make_trainer(tiny.load("base"), "run", [Stop()]).train()

    unbroken = make_trainer(tiny.load("base"), "scratch")
    unbroken.train()
    Path("unbroken").mkdir()
    for name in ("adapter_model.safetensors", "metrics.jsonl", "samples.jsonl"):
        shutil.copy(Path("scratch", name), "unbroken")
    Path("unbroken/prompts.json").write_text(
        json.dumps(unbroken.rollout_func.prompts, indent=2) + "\n"
    )
    shutil.rmtree("scratch")


if __name__ == "__main__":
    print(f"Training with {fastgrpo.__file__}")
    os.chdir(sys.argv[1])
    write()
