"""Experts in 4 bits and with adapters, against plain transformers on the same weights written out."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastgrpo import FastModel
from fastgrpo.layers import packed_experts
from fastgrpo.layers.experts import experts_in, is_packed
from tests import tiny
from tests.families import models, steps
from tests.training.runs import logs

IDS = tuple(range(40, 60))
WITH_EXPERTS = {"finetune_experts": True}


def logprobs(model):
    return tiny.plain_logprobs(model.eval(), IDS, IDS).detach().cpu()


def rounded_by_bitsandbytes(twin):
    """Rounds each linear layer and each expert to NF4, with nothing of fastgrpo's."""
    functional = pytest.importorskip("bitsandbytes.functional")

    def rounded(matrix, nested):
        codes, state = functional.quantize_4bit(
            matrix.contiguous(), quant_type="nf4", compress_statistics=nested
        )
        return functional.dequantize_4bit(codes, state)

    for name, weight in twin.named_parameters():
        if weight.ndim == 3 and "experts" in name:
            flipped = twin.get_submodule(name.rpartition(".")[0]).is_transposed
            weight.data = torch.stack(
                [rounded(x.T, False).T if flipped else rounded(x, False) for x in weight.data]
            )
        elif (
            isinstance(twin.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
            and weight.ndim == 2
        ):
            weight.data = (
                weight.data if "lm_head" in name or "lora_" in name else rounded(weight.data, True)
            )
    return twin


def assert_step_is_the_twins(model, twin_of, scratch):
    model.save_lora(scratch / "before")
    gradient, call, trainer = steps.step(model, scratch / "run", router_aux_loss_coef=0.0)
    prompts = steps.prompt_ids(trainer.processing_class, call)
    expected = steps.plain_gradient(twin_of(scratch / "before"), prompts, call["completion_ids"])
    assert tiny.distance(gradient, expected) < 1e-4
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("name", models.MIXTURES)
def test_a_step_with_adapters_on_the_experts_has_the_plain_gradient(family, tmp_path, name, bits):
    model = tiny.load(family(name), WITH_EXPERTS, load_in_4bit=bits == 4)
    assert {is_packed(experts) for experts in experts_in(model).values()} == {bits == 4}
    assert any(
        ".experts." in key for key, weight in model.named_parameters() if weight.requires_grad
    )

    def twin_of(adapter):
        twin = models.plain(name, family(name), adapter)
        return rounded_by_bitsandbytes(twin) if bits == 4 else twin

    assert_step_is_the_twins(model, twin_of, tmp_path)


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_adapters_on_experts_open_again_and_export(family, tmp_path, name, bits):
    model = tiny.load(family(name), WITH_EXPERTS, load_in_4bit=bits == 4)
    model.save_lora(tmp_path / "adapter")
    opened, _ = FastModel.from_pretrained(tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(logprobs(opened), logprobs(model), rtol=0, atol=1e-4)
    assert FastModel.get_peft_model(opened, r=4, **WITH_EXPERTS) is opened

    model.save_pretrained_merged(tmp_path / "merged", dtype="float32")
    merged = logprobs(models.plain(name, tmp_path / "merged"))
    torch.testing.assert_close(merged, logprobs(model), rtol=0, atol=1e-4)
    with model.disable_adapter():
        assert (merged - logprobs(model)).abs().max() > 1e-2


def test_only_one_layers_experts_are_ever_unquantised(family, monkeypatch):
    held, quantise = [], packed_experts.in_nf4

    def counting(experts, weight):
        gc.collect()
        tensors = (
            x
            for x in gc.get_objects()
            if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta
        )
        held.append(
            len(
                {x.data_ptr() for x in tensors if x.is_floating_point() and x.shape == weight.shape}
            )
        )
        return quantise(experts, weight)

    folder = family(
        "qwen3_moe", num_hidden_layers=4, num_experts=5
    )  # No other test has tensors of this shape.
    monkeypatch.setattr(packed_experts, "in_nf4", counting)
    tiny.load(folder, load_in_4bit=True)
    assert held == [1] * 8


@pytest.fixture
def mxfp4(family, tmp_path):
    """gpt-oss as it is published: random codes and exponents in place of each expert's matrices."""
    pytest.importorskip("bitsandbytes")
    folder = Path(shutil.copytree(family("gpt_oss"), tmp_path / "mxfp4"))
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    for name in [
        name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        tensors[f"{name}_scales"] = torch.randint(
            120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def dequantised_by_transformers(folder, adapter=None):
    return models.plain(
        "gpt_oss", folder, adapter, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).float()


def test_mxfp4_experts_stay_as_they_are_stored_and_train(mxfp4, tmp_path):
    model, plain = (
        tiny.load(mxfp4, WITH_EXPERTS, load_in_4bit=True),
        dequantised_by_transformers(mxfp4),
    )
    for ours, theirs in zip(experts_in(model).values(), experts_in(plain).values(), strict=True):
        assert ours.down_proj.dtype == torch.uint8
        for name in ("gate_up_proj", "down_proj"):
            assert torch.equal(packed_experts.dequantised(ours, name).cpu(), getattr(theirs, name))

    def twin_of(adapter):
        twin = dequantised_by_transformers(mxfp4, adapter)
        exact = {name: weight.data for name, weight in twin.named_parameters() if weight.ndim == 3}
        for name, weight in rounded_by_bitsandbytes(twin).named_parameters():
            weight.data = exact.get(name, weight.data)
        return twin

    assert_step_is_the_twins(model, twin_of, tmp_path)
    model.save_pretrained_merged(tmp_path / "merged", dtype="float32")
    torch.testing.assert_close(
        logprobs(models.plain("gpt_oss", tmp_path / "merged")), logprobs(model), rtol=0, atol=1e-4
    )


def test_mxfp4_loads_unquantised_too(mxfp4):
    model, _ = FastModel.from_pretrained(mxfp4, load_in_4bit=False, dtype="float32")
    torch.testing.assert_close(
        logprobs(model), logprobs(dequantised_by_transformers(mxfp4)), rtol=0, atol=1e-4
    )


def test_experts_that_stay_unquantised_are_named(family, caplog):
    tiny.load(family("qwen3_moe", moe_intermediate_size=48), load_in_4bit=True)
    assert "the experts are not quantised" in caplog.text


def test_a_dense_model_of_a_mixtures_class_trains_without_a_balancing_loss(family, tmp_path):
    model = tiny.load(
        family(
            "granite_hybrid", num_local_experts=0, num_experts_per_tok=0, router_aux_loss_coef=0.01
        )
    )
    gradient, _, trainer = steps.step(model, tmp_path)
    assert gradient.norm() > 0
    assert "aux_loss" not in logs(trainer)[0]


def test_a_dense_model_refuses_the_settings_for_experts(folder_of, llama, tmp_path):
    with pytest.raises(ValueError, match="finetune_experts=True needs a mixture of experts"):
        tiny.load(folder_of(), WITH_EXPERTS)
    with pytest.raises(ValueError, match=r"router_aux_loss_coef=0\.1 needs a mixture of experts"):
        steps.step(llama, tmp_path, router_aux_loss_coef=0.1)
