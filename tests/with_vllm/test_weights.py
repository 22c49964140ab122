"""One copy of the base weights, and PEFT's numbers from it."""

import copy

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fastgrpo import FastModel
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.patches.loading import bitsandbytes_allowed_on_a_cpu
from fastgrpo.patches.vllm import weights
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy, VllmSettings
from fastgrpo.policy.serving import VllmError
from tests import tiny
from tests.with_vllm.checks import assert_shared, in_plain_peft, logprob_error, server

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def assert_follows_three_updates(model, folder, scratch, **options):
    stale = None
    for seed in range(3):
        tiny.warm_up(model, seed)
        reference = in_plain_peft(model, folder, scratch, **options)
        assert logprob_error(model, reference) < 1e-3
        assert stale is None or logprob_error(model, stale) > 0.05
        stale = reference
    assert_shared(model)


@pytest.mark.parametrize(
    ("name", "tied"),
    [
        ("llama", False),
        ("llama", True),
        ("qwen2", True),
        ("qwen2", False),
        ("qwen3", True),
        ("mistral", False),
        ("phi3", False),
        ("gemma", True),
        ("gemma2", True),
        ("gemma3", True),
    ],
)
@pytest.mark.matrix_only
def test_every_architecture(wide, tmp_path, name, tied):
    # Old releases cannot tie a Llama's head unless 256 divides the vocabulary, as it does every real one.
    folder = wide(
        name, tie_word_embeddings=tied, vocab_size=256 if tied and name == "llama" else 46
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for parameter in base.parameters():
        if parameter.dim() == 1:  # Biases start at 0 and norms at 1, which would hide a mix-up.
            parameter.data += torch.randn_like(parameter) * 0.1
    base.save_pretrained(tmp_path / "base")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), base.config.vocab_size)])
    tokenizer.save_pretrained(tmp_path / "base")
    assert_follows_three_updates(
        tiny.load(tmp_path / "base", engine="vllm"), tmp_path / "base", tmp_path / "adapter"
    )


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "gemma"])
def test_quantised_on_load(wide, tmp_path, name):
    model = tiny.load(wide(name), engine="vllm", load_in_4bit=True)
    assert any(parameter.dtype == torch.uint8 for parameter in server(model).model.parameters())
    assert_follows_three_updates(
        model, wide(name), tmp_path, quantization_config=transformers.BitsAndBytesConfig(**NF4)
    )


@pytest.mark.parametrize(
    ("skipped", "left_out"),
    [
        (["down_proj"], 2),
        (["gate_proj", "up_proj", *(f"model.layers.1.self_attn.{x}_proj" for x in "qkv")], 7),
    ],
    ids=["plain layers", "the parts of fused layers"],
)
def test_already_quantised_with_layers_left_out(wide, tmp_path, skipped, left_out):
    folder = tmp_path / "4"
    config = transformers.BitsAndBytesConfig(**NF4, llm_int8_skip_modules=["lm_head", *skipped])
    with bitsandbytes_allowed_on_a_cpu():
        transformers.AutoModelForCausalLM.from_pretrained(
            wide(), quantization_config=config
        ).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    model = tiny.load(folder, engine="vllm", load_in_4bit=None)
    assert (
        sum(parameter.dtype == torch.uint8 for parameter in model.parameters()) == 2 * 7 - left_out
    )
    assert_follows_three_updates(model, folder, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("skipped", "cause"),
    [
        (
            ["lm_head", "up_proj"],
            r"fuses gate_proj, up_proj .* model.layers.0.mlp.up_proj is not quantised",
        ),
        (["down_proj"], "no 4-bit output layer.* 'lm_head'"),
    ],
    ids=["a part of a fused layer", "not the head"],
)
def test_a_skip_list_that_it_cannot_serve_is_named_as_the_cause(wide, tmp_path, skipped, cause):
    config = transformers.BitsAndBytesConfig(**NF4, llm_int8_skip_modules=skipped)
    with pytest.raises(VllmError, match=f"{cause}.* llm_int8_skip_modules"):
        tiny.load(wide(), engine="vllm", quantization_config=config)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.bfloat16, 16), (torch.float16, 16), (torch.float16, 4)], ids=str
)
def test_half_precision(wide, dtype, bits):
    model = tiny.load(wide(), engine="vllm", dtype=dtype, load_in_4bit=bits == 4).eval()
    assert_shared(model)
    assert logprob_error(model, model) < 40 * torch.finfo(dtype).eps


def test_4bit_activations_stay_in_fp16(wide, monkeypatch):
    import bitsandbytes

    def dtypes_multiplied():
        model, _ = FastModel.from_pretrained(wide(), 128, torch.float16, True, engine="vllm")
        seen, multiply = set(), bitsandbytes.matmul_4bit
        with monkeypatch.context() as patch:
            patch.setattr(
                bitsandbytes,
                "matmul_4bit",
                lambda x, *rest: seen.add(x.dtype) or multiply(x, *rest),
            )
            model.fast_generate("a")
        return seen

    assert dtypes_multiplied() == {torch.float16}
    monkeypatch.setattr(weights, "multiply_in_own_dtype", lambda *_: None)
    for check in ("check_adapters", "check_long_prompt"):  # Each would notice the coarser rounding.
        monkeypatch.setattr(f"fastgrpo.policy.checks.{check}", lambda *_, **__: None)
    assert dtypes_multiplied() == {torch.bfloat16}


class PeakBytes(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.live, self.peak = {}, 0
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor):
        self.live = {key: entry for key, entry in self.live.items() if not entry[0].expired()}
        storage = tensor.untyped_storage()
        self.live[storage.data_ptr()] = StorageWeakRef(storage), storage.nbytes()
        self.peak = max(self.peak, sum(size for _, size in self.live.values()))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and type(result) is torch.Tensor and not result.is_meta:
            self.add(result)
        return result


@pytest.mark.parametrize("in_4bit", [False, True])
def test_starting_never_holds_a_second_copy(wide, monkeypatch, in_4bit):
    model, _ = FastModel.from_pretrained(
        wide(num_hidden_layers=16, intermediate_size=1024), 128, "float32", in_4bit
    )
    for parameter in model.parameters():
        parameter.data = (
            parameter.data.clone()
        )  # Each in its own storage, and not in the mapped file.
    meter, peaks, share = PeakBytes(model.parameters()), [], weights.share
    one_copy = meter.peak
    starts, hollow = [], weights._drop_storage

    def hollow_and_start(*args):
        if not starts:
            meter.peak = 0
            meter.add(model.lm_head.weight)
            starts.append(meter.peak)
        hollow(*args)

    monkeypatch.setattr(weights, "_drop_storage", hollow_and_start)
    monkeypatch.setattr(weights, "share", lambda *args: (share(*args), peaks.append(meter.peak)))
    monkeypatch.setattr("fastgrpo.policy.checks.check_adapters", lambda *_: None)
    Policy.of(model).vllm = VllmSettings(required=True, max_lora_rank=8)
    with meter:
        assert_shared(model)
    # From the first of its parameters, since its runner has buffers of a fixed size before that.
    assert 0 < peaks[0] - starts[0] < 0.25 * one_copy


def test_the_shared_model_can_be_saved_and_copied(wide, tmp_path):
    model, _ = FastModel.from_pretrained(wide("qwen2"), 128, "float32", False, engine="vllm")
    model.save_pretrained(tmp_path)
    saved, original = (
        transformers.AutoModelForCausalLM.from_pretrained(f).state_dict()
        for f in (tmp_path, wide("qwen2"))
    )
    torch.testing.assert_close(saved, original, rtol=0, atol=0)
    twin = copy.deepcopy(model)
    assert isinstance(best_engine(Policy.of(twin)), BuiltinEngine)
    assert logprob_error(model, twin) < 1e-3


def test_an_adapters_folder_is_served(served, wide, tmp_path):
    reference = in_plain_peft(served, wide(), tmp_path)
    model, _ = FastModel.from_pretrained(tmp_path, 128, "float32", False, engine="vllm")
    assert_shared(model)
    assert logprob_error(model, reference) < 1e-3


@pytest.mark.slow
def test_a_pretrained_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = tiny.load(name, engine="vllm", max_lora_rank=8)
    assert_shared(model)
    assert logprob_error(model, in_plain_peft(model, name, tmp_path)) < 1e-3
