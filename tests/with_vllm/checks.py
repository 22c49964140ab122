"""What the vLLM engine's tests share."""

import peft
import torch
import transformers

from fastgrpo import SamplingParams
from fastgrpo.engine.vllm import VllmEngine
from fastgrpo.patches.loading import bitsandbytes_allowed_on_a_cpu, dtype_keyword
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE

# The second is longer than two blocks of the prefix cache.
PROMPTS = ["what is 12 + 30?", "the quick brown fox jumps over the lazy dog. " * 2]
FILTERED = SamplingParams(
    n=3, temperature=0.7, top_p=0.9, min_p=0.05, repetition_penalty=1.2, max_tokens=8
)


def server(model):
    engine = best_engine(Policy.of(model))
    assert isinstance(engine, VllmEngine)
    return engine.server


def kv_tensors(running):
    found = [getattr(module, "kv_cache", []) for module in running.model.modules()]
    return [
        tensor
        for held in found
        for tensor in (held if isinstance(held, list) else [held])
        if tensor.numel()
    ]


def storages(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def assert_shared(model):
    theirs = server(model).model
    base = (parameter for name, parameter in model.named_parameters() if "lora_" not in name)
    assert storages(base) == storages(theirs.parameters())


def in_plain_peft(model, folder, scratch, **options):
    """The same adapter on a base model that vLLM has never seen."""
    model.save_pretrained(scratch)
    with bitsandbytes_allowed_on_a_cpu():
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            attn_implementation="eager",
            device_map={"": DEVICE},
            **dtype_keyword(torch.float32),
            **options,
        )
    for module in base.modules():
        module.support_avx512bf16_for_cpu = False
    return peft.PeftModel.from_pretrained(base, scratch).eval()


def logprob_error(model, reference, params=FILTERED, **request):
    """The largest gap between the log-probs that `model`'s engine reports and those of `reference`."""
    errors = []
    for output in model.fast_generate(PROMPTS, params, **request):
        for c in output.outputs:
            reported = torch.tensor(
                [step[token].logprob for token, step in zip(c.token_ids, c.logprobs, strict=True)]
            )
            expected = tiny.plain_logprobs(
                reference, output.prompt_token_ids, c.token_ids, params.temperature
            )
            errors.append((reported - expected.cpu()).abs().max().item())
    return max(errors)
