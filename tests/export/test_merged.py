"""What is exported loads in plain transformers or PEFT, and gives the live model's logits."""

import json

import peft
import pytest
import torch
import transformers

from fastgrpo import FastModel
from fastgrpo.export import merged, merging
from fastgrpo.export.weights import ExportError
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.patches.loading import bitsandbytes_allowed_on_a_cpu, dtype_keyword
from tests import tiny
from tests.device import DEVICE

ENDS = ["q_proj", "lm_head", "embed_tokens"]


def plain(folder):
    with bitsandbytes_allowed_on_a_cpu():
        model, report = tiny.plain(
            folder,
            device_map={"": DEVICE},
            attn_implementation="eager",
            output_loading_info=True,
            **dtype_keyword(torch.float32),
        )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def error_over_change(exported, model, ids):
    """How far the export is from the live model, as a share of what the adapter does."""
    live = model.eval()(ids).logits
    with adapters_disabled(model):
        return ((exported(ids).logits - live).norm() / (model(ids).logits - live).norm()).item()


def train_the_rest(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and ("magnitude" in name or "modules_to_save" in name):
                parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize(
    ("name", "lora", "options"),
    [
        *((name, {}, {}) for name in tiny.ARCHITECTURES),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, {}),
        ("llama", {"use_dora": True}, {}),
        ("gpt2", {"use_dora": True}, {}),
        ("llama", {"use_dora": True}, {"load_in_4bit": True}),
        ("llama", {}, {"load_in_4bit": True}),
        ("gpt2", {}, {"load_in_4bit": True}),
        ("llama", {"target_modules": ENDS}, {}),
        ("qwen2", {"target_modules": ENDS}, {}),  # tied
        ("qwen2", {"target_modules": ENDS[:2]}, {}),
        ("qwen2", {"modules_to_save": ["lm_head", "norm"]}, {}),
    ],
    ids=str,
)
def test_merged_16bit(folder_of, tmp_path, ids, caplog, name, lora, options):
    if options and lora and peft.__version__ == "0.14.0" and DEVICE.type == "cpu":
        pytest.skip("this PEFT needs a GPU for DoRA on 4-bit weights")
    model = train_the_rest(tiny.load(folder_of(name), lora, attn_implementation="eager", **options))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    caplog.clear()
    model.save_pretrained_merged(tmp_path)
    # Gemma is written in bf16, which rounds eight times as coarsely.
    assert error_over_change(plain(tmp_path), model, ids) < 0.02 * (8 if "gemma" in name else 1)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert "fastgrpo" not in caplog.text


def test_an_8bit_base(folder_of, tmp_path, ids):
    model = tiny.load(folder_of(), load_in_8bit=True)
    model.save_pretrained_merged(tmp_path)
    assert (
        error_over_change(plain(tmp_path), model, ids) < 0.2
    )  # The live model rounds its activations too.


def test_a_model_trained_whole(folder_of, tmp_path, ids):
    model, _ = FastModel.from_pretrained(folder_of("qwen2"), dtype="float32", full_finetuning=True)
    model.save_pretrained_merged(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()).get("tie_word_embeddings", True)
    assert tiny.distance(plain(tmp_path)(ids).logits, model(ids).logits) < 5e-3


def test_shards_replace_an_earlier_export(llama, tmp_path, ids):
    llama.save_pretrained_merged(tmp_path)
    own = [tmp_path / "model_best.safetensors", tmp_path / "model.safetensors.bak"]
    for path in own:
        path.touch()
    tiny.warm_up(llama, seed=9).save_pretrained_merged(tmp_path, max_shard_size="40KB")
    assert all(path.exists() for path in own)
    sizes = [path.stat().st_size for path in tmp_path.glob("*.safetensors")]
    assert len(sizes) > 3
    assert max(sizes) < 42_000
    assert error_over_change(plain(tmp_path), llama, ids) < 0.02


@pytest.mark.parametrize(
    ("name", "quantised"), [("llama", False), ("qwen2", True), ("gpt2", False)]
)
def test_merged_4bit_is_the_merged_model_quantised(folder_of, tmp_path, ids, name, quantised):
    model = tiny.load(folder_of(name), load_in_4bit=quantised)
    model.save_pretrained_merged(tmp_path / "4", save_method="merged_4bit", force=quantised)
    model.save_pretrained_merged(tmp_path / "16")
    expected, _ = FastModel.from_pretrained(tmp_path / "16", dtype="float32", load_in_4bit=True)
    exported, _ = FastModel.from_pretrained(tmp_path / "4", dtype="float32")
    assert plain(tmp_path / "4").is_loaded_in_4bit
    assert tiny.distance(exported(ids).logits, expected(ids).logits) < 0.02


def test_an_untrained_adapter_is_reported(folder_of, tmp_path, caplog):
    model, _ = FastModel.from_pretrained(folder_of(), load_in_4bit=True)
    FastModel.get_peft_model(model).save_pretrained_merged(tmp_path)
    assert "this export is the base model" in caplog.text


@pytest.mark.parametrize("fault", ["merge", "file", "nan"])
def test_a_wrong_export_raises_and_keeps_the_last_one(llama, tmp_path, monkeypatch, fault):
    llama.save_pretrained_merged(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    if fault == "merge":
        monkeypatch.setattr(merging, "_with_lora", lambda layer, key, weight: weight)
    elif fault == "file":
        save = merged.save_file
        monkeypatch.setattr(
            merged,
            "save_file",
            lambda shard, *rest: save({k: v / 2 for k, v in shard.items()}, *rest),
        )
    else:
        next(p for p in llama.parameters() if p.requires_grad).data[0, 0] = torch.nan
    with pytest.raises(ExportError):
        llama.save_pretrained_merged(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_adapter_alone(llama, folder_of, tmp_path, ids):
    llama.add_adapter("ref", llama.peft_config["default"])
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    llama.save_pretrained_merged(tmp_path, tokenizer, save_method="lora")
    assert (
        error_over_change(peft.PeftModel.from_pretrained(plain(folder_of()), tmp_path), llama, ids)
        < 1e-4
    )
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
        == tokenizer.chat_template
    )
    assert not (tmp_path / "ref").exists()


def test_bad_destinations_and_methods(llama, folder_of, tmp_path):
    llama.save_lora(tmp_path / "adapter")
    llama.save_pretrained_merged(tmp_path / "merged")
    for call, message in [
        (lambda: llama.save_pretrained_merged(tmp_path / "adapter"), "already holds an adapter"),
        (lambda: llama.save_lora(tmp_path / "merged"), "already holds a model"),
        (lambda: llama.save_pretrained_merged(folder_of("llama")), "holds the base model"),
        (
            lambda: llama.save_pretrained_merged(tmp_path, save_method="merged"),
            "save_method='merged'",
        ),
        (
            lambda: llama.save_pretrained_gguf(tmp_path, quantization_method="q9"),
            "quantization_method='q9'",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
