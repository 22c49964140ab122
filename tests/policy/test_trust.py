"""A model's folder runs no code unless that is asked for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastgrpo import FastModel
from tests import tiny
from tests.training.runs import make_trainer


def pickled(folder, name, new_name):
    torch.save(
        {key: tensor.clone() for key, tensor in load_file(Path(folder, name)).items()},
        Path(folder, new_name),
    )
    Path(folder, name).unlink()
    return str(folder)


def test_a_pickled_model(llama, tmp_path):
    folder = pickled(tiny.save(tmp_path / "model"), "model.safetensors", "pytorch_model.bin")
    with pytest.raises(OSError, match=r"pickle.*allow_pickle=True"):
        FastModel.from_pretrained(folder)
    with pytest.raises(OSError, match="pickle"):
        make_trainer(folder, tmp_path)
    with pytest.raises(OSError, match=r"pickle.*Load it yourself"):
        make_trainer(llama, tmp_path, folder)
    head = tiny.load(folder, allow_pickle=True).get_output_embeddings()
    assert torch.equal(head.weight, llama.get_output_embeddings().weight)


def test_a_pickled_adapter(llama, tmp_path):
    llama.save_lora(tmp_path)
    pickled(tmp_path, "adapter_model.safetensors", "adapter_model.bin")
    with pytest.raises(OSError, match=r"pickle.*allow_pickle=True"):
        FastModel.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no adapter_model\.safetensors"):
        llama.load_lora(tmp_path)
    assert torch.equal(
        tiny.trainable(FastModel.from_pretrained(tmp_path, allow_pickle=True)[0]),
        tiny.trainable(llama),
    )


def test_remote_code_is_neither_run_nor_asked_about(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder = tiny.save(tmp_path / "model")
    Path(folder, "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    Path(folder, "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    for load in (
        FastModel.from_pretrained,
        lambda f: make_trainer(f, tmp_path),
        lambda f: make_trainer(llama, tmp_path, f),
    ):
        with pytest.raises(ValueError, match="trust_remote_code"):
            load(folder)
    assert not (tmp_path / "ran").exists()
