"""Which models decode on our own layers, and which copies of their weights a rollout keeps."""

import pytest
import torch

from fastgrpo import FastModel, SamplingParams
from fastgrpo.bench.counter import Counter
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling.llama import llama_parts
from fastgrpo.modeling.products import Budget, products
from fastgrpo.patches.wrappers import adaptable_layers
from tests import tiny
from tests.device import DEVICE


def has_own_layers(model):
    return llama_parts(Runtime.of(model.eval()).model) is not None


def assert_decodes_rightly(model):
    (output,) = model.eval().fast_generate("one two", SamplingParams(n=2, max_tokens=9, ignore_eos=True))
    for completion in output.outputs:
        expected = tiny.plain_logprobs(model, output.prompt_token_ids, completion.token_ids).sum().item()
        assert completion.cumulative_logprob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", tiny.PACKED)
def test_models_of_llamas_layout_decode_on_our_own_layers(folder_of, name):
    assert has_own_layers(tiny.load(folder_of(name))) == (name in ("llama", "qwen2", "qwen3", "mistral"))


@pytest.mark.parametrize(
    ("lora", "own"),
    [
        ({"target_modules": ["k_proj", "up_proj", "lm_head"], "rank_pattern": {"k_proj": 9}, "use_rslora": True}, True),
        ({"lora_dropout": 0.5, "bias": "all"}, True),
        ({"use_dora": True}, False),
    ],
    ids=["some layers", "dropout and biases", "DoRA"],
)
def test_any_adapter_decodes_rightly(folder_of, lora, own):
    model = tiny.load(folder_of(attention_bias=True, mlp_bias=True), lora)
    with torch.no_grad():
        for bias in (parameter for name, parameter in model.named_parameters() if name.endswith("bias")):
            bias.normal_(std=0.1)
    assert has_own_layers(model) == own
    assert_decodes_rightly(model)


def test_a_model_without_an_adapter(folder_of):
    model, _ = FastModel.from_pretrained(folder_of("qwen3"), 128, torch.float32, load_in_4bit=False)
    assert has_own_layers(model)
    assert_decodes_rightly(model)


def test_a_hook_added_later_still_runs_while_decoding(llama):
    assert_decodes_rightly(llama)
    llama.get_base_model().model.layers[0].mlp.register_forward_hook(lambda *call: 2 * call[2])
    assert not has_own_layers(llama)
    assert_decodes_rightly(llama)


def test_asking_for_hidden_states_costs_no_fast_path(llama):
    llama(torch.tensor([[5, 6]], device=DEVICE), output_hidden_states=True)
    assert has_own_layers(llama)


@pytest.mark.parametrize(("room", "dequantised"), [(10**6, 0), (60_000, 9), (0, 14)])
def test_copies_are_made_while_there_is_room(folder_of, caplog, room, dequantised):
    """60,000 bytes hold the first layer's four attention weights, 49,152, and the second layer's keys', 8,192."""
    pytest.importorskip("bitsandbytes")
    layers = list(adaptable_layers(Runtime.of(tiny.load(folder_of(), load_in_4bit=True)).model).values())
    warn_once.cache_clear()
    with torch.no_grad():
        with Counter(DEVICE.type) as counter:
            made = products([[layer] for layer in layers], Budget(torch.float32, [600], room))
        assert counter.live_bytes <= room + 20_000 * bool(room)  # It also sees the 4-bit weights that it read.
        assert sum(product.dequantises(600) for product in made) == dequantised
        assert ("dequantised at every token" in caplog.text) == bool(dequantised)
        for product, layer in zip(made, layers, strict=True):
            x = torch.randn(600, layer.in_features, device=DEVICE)
            torch.testing.assert_close(product(x)[0], layer(x), rtol=1e-4, atol=1e-4)
