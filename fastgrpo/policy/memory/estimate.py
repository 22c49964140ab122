"""Estimates and describes the memory of a whole training step. The model need not be loaded."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from fastgrpo.engine.base import MAX_ROWS
from fastgrpo.engine.runner import SAMPLER_BYTES_PER_LOGIT
from fastgrpo.layers.activations import Keep
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.patches.wrappers import adaptable_layers
from fastgrpo.policy import adapters
from fastgrpo.policy.memory import UpdatePlan
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.packing import TokenSequence, token_cost
from fastgrpo.policy.targets import Parts

_NF4_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # a weight, its block's scale, and that scale's own


def with_adapter(model: PreTrainedModel, rank: int, *, on_experts: bool = False) -> peft.PeftModel:
    """The default adapter, for a model on `meta`."""
    ignore_old_torchao()
    settings = {"r": rank, "target_modules": None}
    config = adapters.lora_config(model, settings, Parts(experts=on_experts))
    with torch.device("meta"):
        return peft.get_peft_model(model, config)


def standing_bytes(model: nn.Module, *, quantised: bool, has_reference: bool) -> tuple[int, int]:
    """The bytes of the frozen weights, and of the trained ones with all that training adds."""
    tensors = (*model.parameters(), *model.buffers())
    frozen = sum(tensor.nbytes for tensor in tensors if not tensor.requires_grad)
    if quantised:
        text = set(language_model(model).modules())
        matrices = [layer.weight for layer in adaptable_layers(model).values() if layer in text]
        frozen -= sum(matrix.nbytes - int(matrix.numel() * _NF4_BYTES) for matrix in matrices)
        # An MLP's three weights are dequantised together.
        frozen += 3 * max((matrix.nbytes for matrix in matrices), default=0)

    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    copies = 4  # the weight, its gradient and AdamW's two moments
    if has_reference:
        copies += 1
    return frozen, trained * copies * torch.float32.itemsize


class _Sizes(NamedTuple):
    """A micro-batch, in the terms of `Footprint.update`."""

    tokens: int
    keep: Keep
    repeated: int
    scored: int


@dataclass(frozen=True)
class StepEstimate:
    """One step of `groups` prompts. Every completion runs to its limit, and no two begin alike."""

    footprint: Footprint
    plan: UpdatePlan
    cache_room: int
    prompt_tokens: int
    completion_tokens: int
    group_size: int
    groups: int = 1
    packed: bool = True
    token_limit: int | None = None
    steps_sampled: int = 1  # The engine may work on the groups of this many steps at once.

    @property
    def _batches(self) -> list[list[TokenSequence]]:
        mask = (True,) * self.completion_tokens
        completions = [(index,) * self.completion_tokens for index in range(self.group_size)]
        prompts = [(index,) * self.prompt_tokens for index in range(self.groups)]
        sequences = []
        for prompt in prompts:
            sequences += [TokenSequence(prompt, completion, mask) for completion in completions]
        return self.plan.batches(sequences, packed=self.packed, limit=self.token_limit)

    def _sizes(self, batch: list[TokenSequence]) -> _Sizes:
        if self.packed:
            prompts = len({sequence.prompt_ids for sequence in batch})
            repeated = len(batch) * self.prompt_tokens
        else:
            prompts = len(batch)
            repeated = 0
        scored = len(batch) * self.completion_tokens
        tokens = prompts * self.prompt_tokens + scored
        keep = self.plan.keep(token_cost(batch, packed=self.packed))
        return _Sizes(tokens, keep, repeated, scored)

    @property
    def update_bytes(self) -> int:
        return max(self.footprint.update(*self._sizes(batch)) for batch in self._batches)

    @property
    def rows_at_once(self) -> int:
        most = min(self.steps_sampled * self.groups * self.group_size, MAX_ROWS)
        for rows in range(most, 0, -1):
            if self._rollout_bytes(rows) <= self.cache_room:
                return rows
        return 1

    @property
    def rollout_bytes(self) -> int:
        return self._rollout_bytes(self.rows_at_once)

    def _rollout_bytes(self, rows: int) -> int:
        groups = math.ceil(rows / self.group_size)
        tokens = groups * self.prompt_tokens + rows * self.completion_tokens
        vocabulary = self.footprint.config.get_text_config().vocab_size
        row_bytes = vocabulary * SAMPLER_BYTES_PER_LOGIT + self.footprint.state_row
        return tokens * self.footprint.cache_token + rows * row_bytes

    def update_line(self) -> str:
        batches = self._batches
        largest = self._sizes(max(batches, key=len))
        count = "1 micro-batch" if len(batches) == 1 else f"{len(batches)} micro-batches"
        return (
            f"Update:   {gib(self.update_bytes)}, in {count} of up to {largest.tokens:,} tokens, "
            f"with layers {largest.keep.value}"
        )

    def rollout_line(self) -> str:
        return (
            f"Rollouts: {gib(self.rollout_bytes)}, for {self.rows_at_once} rows at once, "
            "freed if the update needs it"
        )


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
