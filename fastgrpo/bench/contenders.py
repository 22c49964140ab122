"""The same work done with fastgrpo, TRL, Liger or Unsloth behind TRL, or transformers and PEFT.

An `update` is one optimizer step on fixed rollouts. A `rollout` samples every row to a fixed
length. A `step` does both, and also runs the reference model for the KL penalty.
"""

import importlib
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from fastgrpo.bench.meter import Meter
from fastgrpo.bench.work import GROUP_SIZE, Work
from fastgrpo.engine.params import SamplingParams
from fastgrpo.fast_model import FastModel
from fastgrpo.patches.architecture import auto_class
from fastgrpo.patches.loading import (
    dtype_keyword,
    keep_4bit_layout,
    without_hub_kernels,
    without_mistral_format,
)
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.policy.precision import choose_dtype, default_device, gains_from_cpu_bf16, nf4_config
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.trainer import GRPOTrainer
from fastgrpo.trl_bridge.patching import patch

_LEARNING_RATE = 1e-6
BETA = 0.04


@dataclass(frozen=True)
class Setting:
    """What one trial runs. fastgrpo's trainer ignores `micro_batch`, because it sizes its own."""

    part: str
    contender: str
    micro_batch: int = GROUP_SIZE
    checkpointing: bool = False
    rows: int = GROUP_SIZE  # completions in a step, in groups of eight
    bits: int = 16  # 4 for NF4 weights, and otherwise the device's own precision

    def __str__(self) -> str:
        words = []
        if self.contender != "fastgrpo" and self.part != "rollout":
            words.append(f"micro-batch {self.micro_batch}")
        if self.checkpointing:
            words.append("checkpointing")
        return ", ".join(words) or "defaults"


def fast_model(work: Work, bits: int) -> tuple[Any, Any]:
    longest = max(len(ids) for ids in work.completion_ids)
    length = len(work.prompt_ids) + 8 + max(work.new_tokens, longest)
    return FastModel.from_pretrained(work.adapter, length, load_in_4bit=bits == 4)


def with_fastgrpo(work: Work, setting: Setting, meter: Meter, output_dir: str) -> None:
    model, tokenizer = fast_model(work, setting.bits)
    if setting.part == "rollout":
        params = SamplingParams(n=GROUP_SIZE, max_tokens=work.new_tokens, ignore_eos=True)
        prompts = [{"prompt_token_ids": ids} for ids in work.prompts(setting.rows)]
        meter.repeat(lambda: model.fast_generate(prompts, params))
        return
    args = GRPOConfig(
        per_device_train_batch_size=setting.rows,
        gradient_checkpointing=setting.checkpointing or None,
        **_config(work, setting, meter, output_dir, {"ignore_eos": True}),
    )
    rows = _rows(work, setting, tokenizer)
    trainer = GRPOTrainer(model, args=args, train_dataset=rows, **_arguments(work, setting, meter))
    trainer.train()


def with_trl(
    work: Work, setting: Setting, meter: Meter, output_dir: str, model: Any = None, **options: Any
) -> None:
    full_length: dict[str, Any] = {"min_new_tokens": work.new_tokens}
    if setting.contender == "patched trl":
        patch()
        full_length = {"ignore_eos": True}
    config = _config(work, setting, meter, output_dir, full_length) | {
        "per_device_train_batch_size": setting.micro_batch,
        "gradient_accumulation_steps": setting.rows // setting.micro_batch,
        "gradient_checkpointing": setting.checkpointing,
        **options,
    }
    model = model or plain_model(work.model, work.adapter, setting.bits)
    rows = _rows(work, setting, _tokenizer(work.model)) * meter.steps
    trl_trainer(work.model, model, config, rows, **_arguments(work, setting, meter)).train()


def trl_trainer(
    name: str, model: Any, config: dict[str, Any], rows: Sequence[Any], **arguments: Any
) -> Any:
    """TRL's trainer, with the tokenizer and the precision of the base model `name`."""
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import datasets
    import trl

    dtype = _dtype(name)
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    args = trl.GRPOConfig(**(precision | config))
    arguments = {"processing_class": _tokenizer(name)} | arguments
    dataset = datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(model, args=args, train_dataset=dataset, **arguments)


def with_unsloth(work: Work, setting: Setting, meter: Meter, output_dir: str) -> None:
    """Unsloth must be imported before transformers, which `trial.py` has done."""
    loader = importlib.import_module("unsloth").FastLanguageModel
    model, _ = loader.from_pretrained(
        work.adapter,
        use_gradient_checkpointing=setting.checkpointing,
        load_in_4bit=setting.bits == 4,
    )
    if setting.part == "rollout":
        loader.for_inference(model)
        meter.repeat(lambda: _generated(model, work, setting.rows))
    else:
        with_trl(work, setting, meter, output_dir, model)


def with_transformers(work: Work, setting: Setting, meter: Meter, _: str) -> None:
    model = plain_model(work.model, work.adapter, setting.bits)
    if setting.part == "rollout":
        meter.repeat(lambda: _generated(model, work, setting.rows))
    else:
        meter.repeat(_PlainTrainer(model, work, setting, meter).step)


class _PlainTrainer:
    """GRPO's step in transformers and PEFT alone.

    On policy the ratio is 1, so the dapo loss has the gradient of the advantage-weighted mean
    log-prob.
    """

    def __init__(self, model: Any, work: Work, setting: Setting, meter: Meter) -> None:
        self._model = model
        self._work = work
        self._setting = setting
        self._meter = meter
        self._dtype = _dtype(work.model)
        self._prompt_length = len(work.prompt_ids)
        if setting.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})

        device = default_device()
        trained = [p for p in model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

        prompts = work.prompts(setting.rows)
        rewards = torch.tensor(work.rewards, device=device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        self._advantages = advantages.repeat(len(prompts))
        pairs = itertools.product(prompts, work.completion_ids)
        self._fixed_rows = [torch.tensor(prompt + ids, device=device) for prompt, ids in pairs]

    def step(self) -> None:
        setting = self._setting
        rows = self._fixed_rows
        if setting.part == "step":
            rows = list(_generated(self._model, self._work, setting.rows))
        tokens = sum(len(row) - self._prompt_length for row in rows)

        self._model.train()
        for first in range(0, setting.rows, setting.micro_batch):
            part = slice(first, first + setting.micro_batch)
            ids = nn.utils.rnn.pad_sequence(rows[part], batch_first=True, padding_value=-100)
            loss = self._loss(ids, self._advantages[part])
            self._scaler.scale(loss / tokens).backward()

        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._meter.on_pre_optimizer_step(model=self._model)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def _loss(self, ids: Tensor, advantages: Tensor) -> Tensor:
        reference = None
        if self._setting.part == "step":
            with torch.no_grad(), self._model.disable_adapter():
                reference = self._logprobs(ids)
        own = self._logprobs(ids)
        loss = -own.sum(1) @ advantages
        if reference is None:
            return loss
        kl = (reference - own).expm1() - (reference - own)
        return loss + BETA * kl.sum()

    def _logprobs(self, ids: Tensor) -> Tensor:
        targets = ids[:, self._prompt_length :]
        length = targets.shape[1]
        with torch.autocast(ids.device.type, self._dtype, enabled=self._dtype != torch.float32):
            output = self._model(ids[:, :-1].clamp(min=0), use_cache=False, logits_to_keep=length)
        logits = output.logits[:, -length:].float().flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
        return -losses.view_as(targets)


CONTENDERS: dict[str, Callable[[Work, Setting, Meter, str], None]] = {
    "fastgrpo": with_fastgrpo,
    "patched trl": with_trl,
    "transformers": with_transformers,
    "trl": with_trl,
    "liger": partial(with_trl, use_liger_kernel=True),
    "unsloth": with_unsloth,
}


def _tokenizer(model: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(model, **without_mistral_format())


def _dtype(model: str) -> torch.dtype:
    """A peer's best precision. Where we multiply in bf16 on a CPU, its weights are bf16 too."""
    device = default_device()
    config = transformers.AutoConfig.from_pretrained(model)
    if gains_from_cpu_bf16(None, device, config):
        return torch.bfloat16
    return choose_dtype(None, device, config)


def plain_model(model: str, adapter: str, bits: int = 16) -> peft.PeftModel:
    """Loads with transformers and PEFT alone. Hub kernels are off, so it needs no network."""
    dtype = _dtype(model)
    device = default_device()
    options: dict[str, Any] = dict(dtype_keyword(dtype))
    if bits == 4:
        options["quantization_config"] = nf4_config(dtype)
    loader = auto_class(transformers.AutoConfig.from_pretrained(model))
    base = loader.from_pretrained(model, device_map={"": device}, **without_hub_kernels(**options))
    keep_4bit_layout(base)
    ignore_old_torchao()
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def _rows(work: Work, setting: Setting, tokenizer: Any) -> list[dict[str, str]]:
    return [{"prompt": tokenizer.decode(ids)} for ids in work.prompts(setting.rows)]


def _generated(model: Any, work: Work, rows: int) -> Tensor:
    ids = torch.tensor(work.prompts(rows), device=model.device).repeat_interleave(GROUP_SIZE, 0)
    lengths = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens}
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "use_cache": True}
    return model.eval().generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), **lengths, **sampling
    )


def _config(
    work: Work, setting: Setting, meter: Meter, output_dir: str, full_length: dict[str, Any]
) -> dict[str, Any]:
    """`full_length` has the generation settings that make this library sample to the limit."""
    config = shared_config(output_dir)
    config.update(max_steps=meter.steps, learning_rate=_LEARNING_RATE)
    if setting.part == "step":
        config.update(
            beta=BETA, max_completion_length=work.new_tokens, generation_kwargs=full_length
        )
    return config


def shared_config(output_dir: str) -> dict[str, Any]:
    return {
        "output_dir": output_dir,
        "num_generations": GROUP_SIZE,
        "shuffle_dataset": False,
        "use_cpu": default_device().type == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _arguments(work: Work, setting: Setting, meter: Meter) -> dict[str, Any]:
    groups = work.prompts(setting.rows)

    def rollouts(_: list[str], __: object) -> dict[str, Any]:
        return {
            "prompt_ids": [prompt for prompt in groups for _ in range(GROUP_SIZE)],
            "completion_ids": work.completion_ids * len(groups),
            "logprobs": [[0.0] * len(ids) for ids in work.completion_ids] * len(groups),
        }

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        lengths = {len(ids) for ids in completion_ids}
        if setting.part == "step" and lengths != {work.new_tokens}:
            raise RuntimeError(f"it did not sample {work.new_tokens} tokens in every row")
        return work.rewards * len(groups)

    arguments: dict[str, Any] = {"reward_funcs": reward, "callbacks": [meter]}
    if setting.part == "update":
        arguments["rollout_func"] = rollouts
    return arguments
