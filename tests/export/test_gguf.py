"""llama.cpp itself reads the files. `make test` puts it on the PATH."""

import json
import shutil
import subprocess

import pytest
import torch

from fastgrpo import FastModel
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.run import Run
from tests import bpe, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.newest,
    pytest.mark.skipif(
        not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH, and needs micromamba"
    ),
]

gguf = pytest.importorskip("gguf")

PROMPT = (
    "How many pencils are in 1234 boxes? We'll check THE SUM,  with care!\n\nAnd é / 56789 are the"
)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 128, "rope_theta": 500.0}


def llama_cpp(path, prompt, tmp_path):
    """The prompt's token ids, and the logits after it."""
    folder = tmp_path / "logits"
    shutil.rmtree(folder, ignore_errors=True)
    command = [
        "llama-debug",
        "-m",
        path,
        "-p",
        prompt,
        "--no-escape",
        "--save-logits",
        "--logits-output-dir",
        folder,
    ]
    subprocess.run([*command, "-t", "1"], check=True, capture_output=True)
    files = {
        path.name.endswith("tokens.bin"): bytearray(path.read_bytes())
        for path in folder.glob("*.bin")
    }
    return torch.frombuffer(files[True], dtype=torch.int32).tolist(), torch.frombuffer(
        files[False], dtype=torch.float32
    )


@torch.no_grad()
def error_over_change(path, model, tmp_path):
    ids, logits = llama_cpp(path, PROMPT, tmp_path)
    assert ids == Policy.of(model).tokenizer.encode(PROMPT)
    ids = torch.tensor([ids], device=model.device)
    live = model.eval()(ids).logits[0, -1].cpu()
    with adapters_disabled(model):
        return ((logits - live).norm() / (model(ids).logits[0, -1].cpu() - live).norm()).item()


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("llama", "llama3", {"rope_parameters": LLAMA3 | SHORT}),
        (
            "llama",
            "sentencepiece",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
        ),
        ("mistral", "tekken", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", "qwen", {"use_sliding_window": False, "layer_types": None}),
        ("qwen3", "qwen", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    ],
)
def test_f16(tmp_path, name, kind, changes):
    model = tiny.load(bpe.save(tmp_path / "base", name, kind, **changes))
    (path,) = model.save_pretrained_gguf(tmp_path / "out", quantization_method="f16")
    assert error_over_change(path, model, tmp_path) < 0.03
    assert (
        gguf.GGUFReader(path).get_field("tokenizer.chat_template").contents() == tiny.CHAT_TEMPLATE
    )


def test_a_real_model_in_each_precision(tmp_path, caplog):
    model, _ = FastModel.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", load_in_4bit=False
    )
    model = tiny.warm_up(FastModel.get_peft_model(model, r=4, lora_alpha=64))
    paths = model.save_pretrained_gguf(tmp_path / "out", quantization_method=["q8_0", "q4_k_m"])
    assert set((tmp_path / "out").iterdir()) == {
        *paths,
        tmp_path / "out/Modelfile",
        tmp_path / "out/README.md",
    }
    errors = [error_over_change(path, model, tmp_path) for path in paths]
    assert errors[0] < 0.15
    assert (
        errors[1] < 1
    )  # Four bits move so small a model a long way, but it is nearer than the base model is.
    assert "fastgrpo" not in caplog.text

    # That much rounding would hide a fault in the logits, so transformers reads the 4-bit file's weights back.
    assert (
        gguf.GGUFReader(paths[1]).get_field("general.file_type").contents()
        == gguf.LlamaFileType.MOSTLY_Q4_K_M
    )
    stored = tiny.plain(
        paths[1].parent, gguf_file=paths[1].name, dtype=torch.float32
    ).requires_grad_(False)
    layers = {
        name: layer
        for name, layer in model.get_base_model().named_modules()
        if hasattr(layer, "lora_A")
    }
    assert len(layers) == 30 * 7
    for name, layer in layers.items():
        base, change = (
            layer.base_layer.weight.detach().cpu(),
            layer.get_delta_weight("default").detach().cpu(),
        )
        weight = stored.get_submodule(name).weight
        assert tiny.distance(weight, base + change) < 0.1, name
        # Rounding errors cancel along the adapter's change, so the weight must hold all of that change.
        assert ((weight - base) * change).sum() / change.square().sum() == pytest.approx(
            1, abs=0.02
        ), name

    # llama.cpp differs from transformers on those weights only in that it rounds activations, as it does for q8_0.
    ids, logits = llama_cpp(paths[1], PROMPT, tmp_path)
    expected = stored(torch.tensor([ids])).logits[0, -1]
    with torch.no_grad(), model.disable_adapter():
        untrained = model(torch.tensor([ids], device=model.device)).logits[0, -1].cpu()
    assert (logits - expected).norm() / (untrained - expected).norm() < 0.15


def test_other_architectures_get_the_merged_folder_and_the_command(folder_of, tmp_path, caplog):
    model = tiny.load(folder_of("gemma2"))
    assert model.save_pretrained_gguf(tmp_path / "my model", None, "q8_0") == []
    assert json.loads((tmp_path / "my model" / "config.json").read_text())["model_type"] == "gemma2"
    assert f"convert_hf_to_gguf.py '{tmp_path}/my model' --outtype q8_0" in caplog.text


def test_a_missing_llama_quantize_is_named_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="llama-quantize, which is not on the PATH"):
        llama.save_pretrained_gguf(tmp_path, quantization_method="q4_k_m")
    assert not list(tmp_path.iterdir())


def test_a_modelfile_and_a_card_stand_beside_the_file(tmp_path):
    """`make ollama` gives such a file to Ollama."""
    model = tiny.load(bpe.save(tmp_path / "base", "llama", "llama3"))
    Policy.of(model).run = Run({"system_prompt": "be brief"})
    (path,) = model.save_pretrained_gguf(tmp_path / "gguf")
    lines = path.with_name("Modelfile").read_text().splitlines()
    assert {f"FROM ./{path.name}", 'SYSTEM """be brief"""', 'PARAMETER stop "<end>"'} < set(lines)
    assert "ollama create" in path.with_name("README.md").read_text()
