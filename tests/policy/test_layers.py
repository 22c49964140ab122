"""Which of a model's layers get our kernels, and that the result is still the model's."""

import weakref

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.kernels import backends
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.layers import fusing, projections
from fastgrpo.policy import fast_paths
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.policy.test_scoring import assert_matches_plain, our_logprobs


def fused(model):
    return {
        forward.func.__name__ for forward in fusing.for_sequences(Policy.of(model).model).values()
    }


@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3", "granite"]
)
def test_these_models_get_every_kernel(folder_of, name):
    assert fused(tiny.load(folder_of(name))) == {"_norm", "_attention", "lora_mlp", "lora_linear"}


@pytest.mark.parametrize(
    "lora", [{"use_dora": True}, {"lora_dropout": 0.1}, {"bias": "all"}], ids=str
)
def test_an_adapter_that_does_more_keeps_its_own_forward(folder_of, lora):
    model = tiny.load(folder_of(attention_bias=True, mlp_bias=True), lora).train()
    assert fused(model) == {"_norm", "_attention", "_gated"}


def test_a_hook_on_a_projection_still_runs(llama):
    llama.get_base_model().model.layers[0].mlp.up_proj.base_layer.register_forward_hook(
        lambda *call: 2 * call[2]
    )
    assert_matches_plain(llama)


@pytest.mark.parametrize(("name", "quantised"), [("qwen3", True), ("gemma2", False)])
@pytest.mark.newest
def test_a_model_on_the_triton_kernels(folder_of, as_on_a_gpu, monkeypatch, name, quantised):
    """Without the model's self-checks, which would take the interpreter minutes."""
    if quantised:
        pytest.importorskip("bitsandbytes")
    model = tiny.load(folder_of(name), load_in_4bit=quantised)
    monkeypatch.setattr(fast_paths, "works", lambda *_, **__: True)
    assert_matches_plain(model)
    (output,) = model.eval().fast_generate(
        "one two", SamplingParams(n=2, max_tokens=3, ignore_eos=True)
    )
    for completion in output.outputs:
        expected = (
            tiny.plain_logprobs(model, output.prompt_token_ids, completion.token_ids).sum().item()
        )
        assert completion.cumulative_logprob == pytest.approx(expected, abs=1e-4)
    assert backends.decode_code(model.device, torch.float32).__name__.endswith("_triton")


def test_no_dequantised_weight_waits_for_the_backward_pass(folder_of, monkeypatch):
    pytest.importorskip("bitsandbytes")
    model = tiny.load(folder_of(), load_in_4bit=True).train()
    code, written = backends.layer_code(model.device, torch.float32), []
    dequantise = code.dequantise

    def watched(weight, out):
        written.append(weakref.ref(out.untyped_storage()))
        dequantise(weight, out)

    monkeypatch.setattr(code, "dequantise", watched)
    logprobs = our_logprobs(model)
    assert logprobs.requires_grad
    assert written
    assert not any(storage() is not None for storage in written)


@pytest.mark.parametrize(
    "use", [our_logprobs, lambda model: model.fast_generate("a")], ids=["scoring", "decoding"]
)
def test_a_scale_that_peft_reads_otherwise_is_caught_on_a_fresh_adapter(llama, monkeypatch, use):
    for name, parameter in llama.named_parameters():
        parameter.data *= "lora_B" not in name
    read = projections.plain_lora
    monkeypatch.setattr(
        projections, "plain_lora", lambda layer: read(layer)._replace(scale=2 * read(layer).scale)
    )
    with pytest.raises(SelfCheckError, match="the fused layers"):
        use(llama)
