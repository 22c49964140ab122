"""What a run on the GPU is compared with: plain transformers and PEFT, in fp32 on the CPU, and GRPO written out."""

import peft
import pytest
import torch

from tests import tiny

in_16_and_4_bits = pytest.mark.parametrize(
    "bits", [4, pytest.param(16, marks=pytest.mark.one_card)], indirect=True
)


def tolerance(dtype):
    """For a relative error. Two layers and their backward pass round some dozens of times, in either direction."""
    return 8 * torch.finfo(dtype).eps


def plain_twin(model, folder):
    """A copy of `model` with the same adapter, whose base weights have the values that the card computes with."""
    twin = tiny.plain(model.name_or_path, attn_implementation="eager").float()
    named = model.get_base_model().named_parameters(remove_duplicate=False)
    live = {name.replace(".base_layer", ""): weight for name, weight in named}
    twin.load_state_dict({name: _values(live[name]).cpu() for name in twin.state_dict()})
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(twin, folder, is_trainable=True, torch_device="cpu")


def _values(weight):
    if not hasattr(weight, "quant_state"):
        return weight.detach()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)


def grpo_gradient(twin, prompts, completion_ids, rewards, group_size):
    """Of the first step's loss, in which each token has the same weight and the ratio of the policies is 1."""
    groups = torch.tensor(rewards).view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    encode, tokens = tiny.tokenizer().encode, sum(map(len, completion_ids))
    for prompt, ids, advantage in zip(prompts, completion_ids, advantages.flatten(), strict=True):
        (-advantage * tiny.plain_logprobs(twin, encode(prompt), ids).sum() / tokens).backward()
    return tiny.gradient(twin)
