"""Writes two-step runs on the families whose layout or default adapter has changed since the first release.

Run it as a file, so that `fastgrpo` comes from the release's checkout. That needs a copy of `tests/families` too:

    PYTHONPATH=CHECKOUT python tests/release/families.py tests/release/COMMIT

The base models are not kept. The tests make them again, and `weights` fills them without a random generator.
"""

import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import fastgrpo
from tests import tiny
from tests.families import models
from tests.training.runs import make_trainer

CASES = {"qwen3_5": False, "gemma3": False, "qwen3_moe": True}  # whether it is loaded in 4 bits
IDS = tuple(range(40, 60))


def save_base(name):
    path = Path(models.save(name, name), "model.safetensors")
    save_file({key: weights(key, x) for key, x in load_file(path).items()}, path, {"format": "pt"})


def weights(key, like):
    waves = (
        torch.arange(like.numel(), dtype=torch.float64).square().add(zlib.crc32(key.encode())).sin()
    )
    return (0.1 * waves + (like.mean() > 0.9)).view_as(like).float()


def rollouts(prompts, trainer):
    completions = [[50 + 7 * index, 90 - index, 2] for index in range(len(prompts))]
    return {
        "prompt_ids": [[10, 11, 12]] * len(prompts),
        "completion_ids": completions,
        "logprobs": None,
    }


def trainer_for(name, model=None, **settings):
    model = model or tiny.load(name, load_in_4bit=CASES[name])
    settings |= {
        "optim": "adamw_torch",
        "learning_rate": 3e-3,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    return make_trainer(
        model,
        f"{name}-run",
        lambda prompts, **_: [*map(float, range(len(prompts)))],
        trainer={"rollout_func": rollouts},
        **settings,
    )


def logprobs(model):
    return tiny.plain_logprobs(model.eval(), IDS, IDS).tolist()


def write():
    """Keeps the first step's checkpoint, and the log-probs after each step."""
    for name in CASES:
        save_base(name)
        trainer = trainer_for(name)
        trainer.train()
        opened, _ = fastgrpo.FastModel.from_pretrained(
            f"{name}-run/checkpoint-1", 128, "float32", CASES[name]
        )
        Path(f"{name}.json").write_text(json.dumps([logprobs(opened), logprobs(trainer.model)]))
        shutil.move(f"{name}-run/checkpoint-1", f"{name}-checkpoint")
        for folder in (name, f"{name}-run"):
            shutil.rmtree(folder)


if __name__ == "__main__":
    Path(sys.argv[1], "families").mkdir()
    os.chdir(Path(sys.argv[1], "families"))
    write()
