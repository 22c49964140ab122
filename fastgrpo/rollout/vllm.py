"""The vLLM engine: an in-process vLLM on the training model's own weights, given the adapter anew at each call."""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.modeling.lora import lora_matrices
from fastgrpo.patches.vllm.lora import Adapter
from fastgrpo.patches.vllm.server import Server
from fastgrpo.patches.wrappers import adaptable_layers
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Rollout, Row
from fastgrpo.rollout.types import Group, TokenIds


@dataclass
class VllmEngine:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int
    server: Server
    adapter: Adapter | None = None  # None is the model's own

    def generate(
        self, prompts: Sequence[TokenIds], params: SamplingParams, most_rows: int = sys.maxsize
    ) -> list[Group]:
        # Unseeded calls differ, and follow `torch.manual_seed`, without drawing from torch's generator.
        seed = torch.initial_seed()
        self.server.calls[seed] += 1
        entropy = random.Random(f"{seed}/{self.server.calls[seed]}").getrandbits(62)
        rollout = Rollout(prompts, params, self.model, self.tokenizer, self.max_seq_length, entropy)
        if not prompts:
            return []
        requests = [(row.prompt_ids, _keywords(rollout, row)) for row in rollout.rows]
        adapter = self.adapter or lora_matrices(self.model) or _zero_adapter(self.model)
        results = []
        for start in range(0, len(requests), most_rows):
            part = requests[start : start + most_rows]
            results += self.server.generate(part, adapter, params.temperature or 1.0, entropy + start)
        for row, tokens in zip(rollout.rows, results, strict=True):
            rollout.replay(row, tokens)
        return rollout.groups()


def _zero_adapter(model: PreTrainedModel) -> Adapter:
    """The base model. Given no adapter at all, some releases go on with the last one's state."""
    name, layer = next(iter(adaptable_layers(model).items()))
    return {name: (torch.zeros(1, layer.in_features), torch.zeros(layer.out_features, 1))}


def _keywords(rollout: Rollout, row: Row) -> dict[str, Any]:
    """For vLLM's SamplingParams. Each row is a request, and vLLM's prefix cache shares a group's prompt."""
    params = rollout.params
    return {
        "temperature": 1.0 if params.temperature else 0.0,  # The server has divided the logits already.
        "top_p": params.top_p,
        "top_k": params.top_k or -1,
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "max_tokens": row.limit,
        "ignore_eos": True,  # vLLM's copy of the tokenizer is as it was at the start. Ours may have changed since.
        "stop_token_ids": [*rollout.eos_ids, *(params.stop_token_ids or ())],
        "stop": list(params.stop_strings),
        "detokenize": bool(params.stop_strings),
        "skip_special_tokens": params.skip_special_tokens,
        "seed": None if params.seed is None else row.generator.getrandbits(31),
    }
