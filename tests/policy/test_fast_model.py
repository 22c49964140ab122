import copy
import pickle
import subprocess
import sys

import peft
import pytest
import torch

from fastgrpo import FastModel, SamplingParams
from fastgrpo.policy import precision
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import bits_of
from tests import tiny
from tests.device import DEVICE

IDS = torch.tensor([[5, 9, 12, 7, 30, 8, 21]], device=DEVICE)
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def greedy(model, **options):
    return model.fast_generate("one two", GREEDY, **options)[0].outputs[0].token_ids


def test_importing_loads_nothing_heavy():
    code = "import sys, fastgrpo, fastgrpo.rewards; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_is_an_ordinary_peft_model(llama, folder_of, tmp_path):
    greedy(llama)
    assert isinstance(llama, peft.PeftModel)
    llama.save_pretrained(tmp_path)
    base = tiny.plain(folder_of()).to(DEVICE)
    plain = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(llama(IDS, labels=IDS).loss, plain(IDS, labels=IDS).loss)
    assert torch.equal(
        *(
            model.generate(input_ids=IDS, max_new_tokens=8, do_sample=False)
            for model in (llama, plain)
        )
    )


def test_other_models_are_untouched_even_during_a_call(llama, folder_of):
    other = tiny.plain(folder_of()).to(DEVICE)
    before, during = other(IDS).logits, []
    llama.get_input_embeddings().register_forward_hook(lambda *_: during.append(other(IDS).logits))
    greedy(llama)
    assert all(torch.equal(logits, before) for logits in [*during, other(IDS).logits])
    assert not hasattr(other, "fast_generate")


def test_an_error_inside_a_call_undoes_the_patches(llama):
    norm = llama.get_base_model().model.norm
    with norm.register_forward_hook(
        lambda *_: None
    ):  # A hooked model's self-checks must not meet the error.
        greedy(llama.train())
    before = llama(IDS).logits
    with norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        greedy(llama)
    assert all(module.training for module in llama.modules())
    assert torch.equal(llama(IDS).logits, before)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "pickle"],
)
def test_a_copy_generates_with_its_own_weights(llama, clone):
    before = greedy(llama)
    twin = clone(llama)
    tiny.warm_up(llama, seed=9)
    assert greedy(twin) == before != greedy(llama)


def test_lora_request_chooses_the_adapter(llama, folder_of, tmp_path):
    base, _ = FastModel.from_pretrained(folder_of(), 128, torch.float32, load_in_4bit=False)
    saved = greedy(llama)
    llama.save_lora(tmp_path)
    current, weights, plain = (
        greedy(tiny.warm_up(llama, seed=9)),
        tiny.trainable(llama),
        greedy(base),
    )
    assert len({tuple(saved), tuple(current), tuple(plain)}) == 3
    for model in (llama, base) * 2:
        assert greedy(model, lora_request=model.load_lora(tmp_path)) == saved
        assert greedy(model, lora_request=None) == plain
    assert (greedy(llama), greedy(base)) == (current, plain)
    assert torch.equal(tiny.trainable(llama), weights)
    assert list(llama.peft_config) == ["default"]
    assert greedy(FastModel.get_peft_model(base)) == plain


def test_an_adapter_folder_loads_ready_to_train(llama, tmp_path):
    llama.save_lora(tmp_path)
    loaded, _ = FastModel.from_pretrained(tmp_path, 128, torch.float32, load_in_4bit=False)
    assert torch.equal(tiny.trainable(loaded), tiny.trainable(llama))
    assert greedy(loaded) == greedy(llama)


def test_4bit_is_the_default_only_on_a_gpu(folder_of):
    model, _ = FastModel.from_pretrained(folder_of())
    assert bits_of(model) == (4 if model.device.type == "cuda" else None)
    assert bits_of(FastModel.from_pretrained(folder_of(), device_map="cpu")[0]) is None


def test_a_4bit_checkpoint_loads_as_saved(folder_of, tmp_path):
    import bitsandbytes

    model, tokenizer = FastModel.from_pretrained(folder_of(), dtype="bfloat16", load_in_4bit=True)
    layer = model.model.layers[0].mlp.up_proj
    assert isinstance(layer, bitsandbytes.nn.Linear4bit)
    assert layer.weight.quant_state.quant_type == "nf4"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    assert greedy(FastModel.from_pretrained(tmp_path, dtype="bfloat16")[0]) == greedy(model)
    # As on a T4, for a checkpoint that was made to compute in bf16.
    on_a_t4, _ = FastModel.from_pretrained(tmp_path, dtype="float16")
    assert {parameter.dtype for parameter in on_a_t4.parameters()} == {torch.float16, torch.uint8}
    again = on_a_t4.model.layers[0].mlp.up_proj
    assert torch.equal(again.weight, layer.weight)
    assert again.compute_dtype == torch.float16
    assert not getattr(again, "support_avx512bf16_for_cpu", False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_adapter_is_fp32_on_any_base(folder_of, dtype):
    model = tiny.load(folder_of(), dtype=dtype)
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {dtype}
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}


def test_random_state_seeds_the_adapter_and_nothing_else(folder_of):
    first, second, third = (
        tiny.trainable(tiny.load(folder_of(), {"random_state": seed})) for seed in (1, 1, 2)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, third)
    model, _ = FastModel.from_pretrained(folder_of(), load_in_4bit=False)
    state = torch.get_rng_state()
    FastModel.get_peft_model(model)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("capability", "name", "requested", "expected", "notice"),
    [
        ((7, 0), "llama", None, torch.float16, ""),
        ((7, 5), "llama", "bfloat16", torch.float16, "no bfloat16"),
        ((7, 5), "llama", torch.float32, torch.float32, ""),
        ((7, 5), "gemma2", None, torch.float32, "Gemma overflows"),
        ((8, 0), "gemma2", None, torch.bfloat16, ""),
        ((8, 9), "llama", torch.float16, torch.float16, ""),
    ],
)
def test_precision_follows_the_gpu(
    monkeypatch, caplog, capability, name, requested, expected, notice
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert precision.choose_dtype(requested, torch.device("cuda", 0), tiny.config(name)) == expected
    assert notice in caplog.text if notice else not caplog.text


def test_max_seq_length_stops_at_the_models_positions(folder_of, caplog):
    model, _ = FastModel.from_pretrained(folder_of("gpt2"), 4096, load_in_4bit=False)
    assert Policy.of(model).max_seq_length == 128
    assert "supports only 128 tokens" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_name": "./no/such/folder"}, "no model folder"),
        ({"load_in_4bit": True, "full_finetuning": True}, "exclude each other"),
        ({"dtype": torch.int8}, "dtype=torch.int8"),
        ({"engine": "sglang"}, "engine='sglang'"),
        ({"max_seq_length": 0}, "max_seq_length=0"),
        ({"gpu_memory_utilization": 60}, "gpu_memory_utilization=60"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "not one CPU or CUDA device"),
        ({"use_gradient_checkpointing": "yes"}, "use_gradient_checkpointing='yes'"),
        ({"load_in_4_bit": True}, "load_in_4_bit"),
    ],
    ids=str,
)
def test_bad_options_are_named(folder_of, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        FastModel.from_pretrained(**{"model_name": folder_of()} | options)


def test_a_second_adapter_and_a_missing_one_are_refused(llama, tmp_path):
    with pytest.raises(ValueError, match="already has an adapter"):
        FastModel.get_peft_model(llama)
    with pytest.raises(FileNotFoundError, match="has no adapter_config"):
        llama.load_lora(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "lora", [{}, {"layers_to_transform": [1]}, {"target_modules": ["q_proj", "c_attn"]}], ids=str
)
def test_asking_for_the_same_adapter_again_keeps_its_weights(folder_of, tmp_path, name, lora):
    model = tiny.load(folder_of(name), lora)
    layers = {key.split(".")[4] for key, weight in model.named_parameters() if weight.requires_grad}
    assert layers == ({"1"} if "layers_to_transform" in lora else {"0", "1"})
    model.save_lora(tmp_path)
    for adapted in (model, FastModel.from_pretrained(tmp_path, dtype="float32")[0]):
        assert torch.equal(
            tiny.trainable(FastModel.get_peft_model(adapted, r=4, **lora)), tiny.trainable(model)
        )
    with pytest.raises(ValueError, match="already has an adapter, with other target_modules"):
        FastModel.get_peft_model(model, r=4, target_modules=["o_proj", "c_proj"])
    with pytest.raises(ValueError, match="already has an adapter, with lora_alpha=16"):
        FastModel.get_peft_model(model, r=4, lora_alpha=8, **lora)
