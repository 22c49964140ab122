"""Patched TRL, and then TRL itself on the same rollouts: python -m tests.with_trl.two_ranks MODEL FOLDER CASE..."""

import contextlib
import logging.handlers
import os
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers

import fastgrpo
from fastgrpo.patches.trl import generation
from fastgrpo.policy import heads, memory
from tests import tiny
from tests.training.runs import ROWS, SETTINGS, UNSEEN, fixed_rollouts, logs
from tests.with_trl.runs import fields, text_checksum, trl
from tests.with_trl.spy import watch

RANK = int(os.environ["RANK"])


def deepspeed_config(stage):
    # With no threshold every weight is partitioned, and with no distance it is let go at once.
    strict = (
        {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        if stage == 3
        else {}
    )
    buckets = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    sizes = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"],
        "auto",
    )
    return sizes | {
        "zero_optimization": {"stage": stage} | strict | buckets,
        "zero_allow_untested_optimizer": True,
    }


def build(source, folder, case, trainer=None, **settings):
    """`case` is words such as zero3-lora-checkpointed."""
    settings |= {
        "bf16": False,
        "beta": 0.3,
        "learning_rate": 0.02,
        "gradient_checkpointing": "checkpointed" in case,
    }
    if case.startswith("zero"):
        import deepspeed

        deepspeed.init_distributed("gloo")
        settings["deepspeed"] = deepspeed_config(int(case[4]))
    args = trl().GRPOConfig(output_dir=str(folder / case), **SETTINGS | settings)
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if "lora" in case:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        )
    rows = datasets.Dataset.from_list(ROWS)
    held_out = datasets.Dataset.from_list(UNSEEN[:4])
    arguments = {"eval_dataset": held_out, "processing_class": tiny.tokenizer()} | (trainer or {})
    return trl().GRPOTrainer(
        model=model, reward_funcs=text_checksum, args=args, train_dataset=rows, **arguments
    )


def weights(model):
    gathered = contextlib.nullcontext()
    if hasattr(next(model.parameters()), "ds_id"):
        gathered = sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters()))
    with gathered:
        return tiny.trainable(model)


def rollouts(prompts, trainer):
    """In its first step, all that the second rank has is cut off, and so masked."""
    output = fixed_rollouts(prompts, trainer)
    if RANK == 1 and trainer.state.global_step == 0:
        output["completion_ids"] = [[*ids[:-1], 9] for ids in output["completion_ids"]]
    return output


def train(source, folder, case):
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "per_device_eval_batch_size": 4,
    }
    settings |= {"mask_truncated_completions": True, "eval_strategy": "steps"}
    fixed = {} if "sampled" in case else {"rollout_func": rollouts}
    if "resumed" in case:  # Patched and unpatched TRL each get a folder.
        settings |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
        folder = folder / str(generation.is_applied())
    settings = {name: value for name, value in settings.items() if name in fields()}
    trainer = build(
        source, folder, case, fixed, **settings | ({"max_steps": 1} if "resumed" in case else {})
    )
    before = weights(trainer.model)
    trainer.train()
    if "resumed" in case:
        trainer = build(source, folder, case, fixed, **settings)
        trainer.train(resume_from_checkpoint=True)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    kind = type(trainer.model_wrapped).__name__, trainer.args.world_size
    return {
        "move": weights(trainer.model) - before,
        "loss": [e["loss"] for e in logs(trainer)],
        "eval": losses,
        "kind": kind,
    }


def compare(source, folder, case):
    notices, heads_seen = logging.handlers.BufferingHandler(99), []
    logging.getLogger("fastgrpo").addHandler(notices)
    fused = heads.fused_logprob
    with pytest.MonkeyPatch.context() as monkeypatch:
        if RANK == 1:  # Ranks must agree on their passes, whatever memory each has.
            monkeypatch.setattr(memory, "usable_bytes", lambda device: 2**16)
        monkeypatch.setattr(
            heads,
            "fused_logprob",
            lambda h, w, *a, **k: heads_seen.append(hasattr(w, "ds_id")) or fused(h, w, *a, **k),
        )
        work = watch(monkeypatch)
        fastgrpo.patch()
        ours = train(source, folder, case)
    fastgrpo.unpatch()
    ours |= {
        "packed": work.packed_passes,
        "engines": work.engines,
        "partitioned_heads": set(heads_seen),
    }
    ours["notices"] = " ".join(record.getMessage() for record in notices.buffer)
    return ours, None if "sampled" in case else train(source, folder, case)


if __name__ == "__main__":
    source, folder, *cases = sys.argv[1:]
    torch.save(
        {case: compare(source, Path(folder), case) for case in cases}, Path(folder, f"{RANK}.pt")
    )
