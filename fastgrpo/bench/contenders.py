"""The same GRPO update, written three ways: with fastgrpo, with TRL, and with transformers and PEFT alone."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from torch import nn

from fastgrpo.bench.meter import Meter
from fastgrpo.bench.work import GROUP_SIZE, Work
from fastgrpo.fast_model import FastModel
from fastgrpo.model.precision import choose_dtype, default_device
from fastgrpo.patches.loading import dtype_keyword
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.trainer import GRPOTrainer
from fastgrpo.trl_bridge.patching import patch

_LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Setting:
    """fastgrpo chooses its own micro-batches and checkpointing, and takes neither field."""

    contender: str
    micro_batch: int = GROUP_SIZE
    checkpointing: bool = False

    def __str__(self) -> str:
        if self.contender == "fastgrpo":
            return "defaults"
        return f"micro-batch {self.micro_batch}" + ", checkpointing" * self.checkpointing


def with_fastgrpo(work: Work, _: Setting, meter: Meter, output_dir: str) -> None:
    model, tokenizer = FastModel.from_pretrained(work.adapter, load_in_4bit=False)
    args = GRPOConfig(output_dir=output_dir, per_device_train_batch_size=GROUP_SIZE, **_shared_settings(meter))
    GRPOTrainer(model, args=args, train_dataset=[{"prompt": "?"}], **_shared_arguments(work, tokenizer, meter)).train()


def with_trl(work: Work, setting: Setting, meter: Meter, output_dir: str) -> None:
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import datasets
    import trl

    model, dtype = _plain_model(work)
    args = trl.GRPOConfig(
        output_dir=output_dir,
        per_device_train_batch_size=setting.micro_batch,
        gradient_accumulation_steps=GROUP_SIZE // setting.micro_batch,
        gradient_checkpointing=setting.checkpointing,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        **_shared_settings(meter),
    )
    rows = datasets.Dataset.from_list([{"prompt": "?"}] * meter.steps)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    trl.GRPOTrainer(model, args=args, train_dataset=rows, **_shared_arguments(work, tokenizer, meter)).train()


def with_patched_trl(work: Work, setting: Setting, meter: Meter, output_dir: str) -> None:
    patch()
    with_trl(work, setting, meter, output_dir)


def with_transformers(work: Work, setting: Setting, meter: Meter, _: str) -> None:
    """On policy the ratio is 1, so the dapo loss has the gradient of the advantage-weighted mean log-prob."""
    model, dtype = _plain_model(work)
    model.train()
    if setting.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    device, start = model.device, len(work.prompt_ids)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], _LEARNING_RATE, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    rewards = torch.tensor(work.rewards, device=device)
    weights = (rewards - rewards.mean()) / (rewards.std() + 1e-4) / sum(map(len, work.completion_ids))
    rows = [torch.tensor(work.prompt_ids + ids, device=device) for ids in work.completion_ids]

    for _step in range(meter.steps):
        meter.on_step_begin()
        for first in range(0, GROUP_SIZE, setting.micro_batch):
            part = slice(first, first + setting.micro_batch)
            ids = nn.utils.rnn.pad_sequence(rows[part], batch_first=True, padding_value=-100)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                output = model(ids[:, :-1].clamp(min=0), use_cache=False, logits_to_keep=ids.shape[1] - start)
            targets = ids[:, start:]
            logits = output.logits[:, -targets.shape[1] :].float()
            losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            scaler.scale(losses.view_as(targets).sum(1) @ weights[part]).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        meter.on_pre_optimizer_step(model=model)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        meter.on_step_end()


CONTENDERS: dict[str, Callable[[Work, Setting, Meter, str], None]] = {
    "fastgrpo": with_fastgrpo,
    "patched trl": with_patched_trl,
    "trl": with_trl,
    "transformers": with_transformers,
}


def _plain_model(work: Work) -> tuple[peft.PeftModel, torch.dtype]:
    device = default_device()
    dtype = choose_dtype(None, device, transformers.AutoConfig.from_pretrained(work.model))
    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, **dtype_keyword(dtype)).to(device)
    return peft.PeftModel.from_pretrained(base, work.adapter, is_trainable=True), dtype


def _shared_settings(meter: Meter) -> dict[str, Any]:
    return {
        "num_generations": GROUP_SIZE,
        "max_steps": meter.steps,
        "learning_rate": _LEARNING_RATE,
        "use_cpu": default_device().type == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _shared_arguments(work: Work, tokenizer: transformers.PreTrainedTokenizerBase, meter: Meter) -> dict[str, Any]:
    def rollouts(prompts: list[str], _: object) -> dict[str, Any]:
        return {
            "prompt_ids": [work.prompt_ids] * len(prompts),
            "completion_ids": work.completion_ids,
            "logprobs": [[0.0] * len(ids) for ids in work.completion_ids],
        }

    def reward(**_: object) -> list[float]:
        return work.rewards

    return {"reward_funcs": reward, "rollout_func": rollouts, "processing_class": tokenizer, "callbacks": [meter]}
