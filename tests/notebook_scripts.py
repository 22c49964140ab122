"""Runs the scripts in with_trl/notebooks, and checks what they leave."""

import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests import tiny
from tests.training.runs import logs


def run(name, model, monkeypatch, folder, *, trainer, sampling_params="fastgrpo"):
    path = Path(__file__).parent / "with_trl" / "notebooks" / f"{name}.py"
    source = path.read_text().replace("from trl import GRPO", f"from {trainer} import GRPO")
    source = source.replace(
        "\nmodel, tokenizer =",
        f"\nfrom {sampling_params} import SamplingParams; model, tokenizer =",
    )
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [str(path), model])
    names = {"__name__": "__main__"}
    exec(compile(source, path, "exec"), names)

    assert type(names["trainer"]).__module__.startswith(trainer)
    history = logs(names["trainer"])
    assert len(history) == 4
    assert all(0 < entry["grad_norm"] < torch.inf for entry in history)
    assert max(entry["learning_rate"] for entry in history) == pytest.approx(5e-3)
    assert history[0]["learning_rate"] < 3e-3  # the warm-up
    # So short a run may change no sampled token, and does change their log-probs.
    base, trained = (
        names["model"]
        .fast_generate(names["text"], names["sampling_params"], lora_request=request)[0]
        .outputs[0]
        for request in (None, names["model"].load_lora("saved_lora"))
    )
    assert (base.text, trained.text) == (names["before"], names["after"])
    assert abs(base.cumulative_logprob - trained.cumulative_logprob) > 1e-3
    saved = safetensors.torch.load_file("saved_lora/adapter_model.safetensors")
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in saved.values())
    assert len(list(Path("gguf").glob("*.gguf"))) == 1

    merged = tiny.plain("merged").float().to(names["model"].device)
    assert (
        transformers.AutoTokenizer.from_pretrained("merged").chat_template
        == names["tokenizer"].chat_template
    )
    ids = torch.tensor([names["tokenizer"].encode(names["text"])], device=merged.device)
    assert tiny.distance(merged(ids).logits, names["model"].eval()(ids).logits) < 0.01
    return names
