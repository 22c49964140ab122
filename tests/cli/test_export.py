import pytest
import torch

from fastgrpo.cli import main
from tests import bpe, tiny
from tests.training.runs import make_trainer, vowels


@pytest.mark.parametrize("quantised", [False, True])
def test_a_checkpoint_is_merged_on_the_base_that_it_learned_on(folder_of, tmp_path, quantised):
    model = tiny.load(folder_of(), load_in_4bit=quantised)
    make_trainer(model, tmp_path / "run", vowels, save_strategy="steps").train()
    ids = torch.tensor([[5, 9, 20, 7]], device=model.device)

    def error(*flags):
        source, folder = str(tmp_path / "run/checkpoint-2"), str(tmp_path / "merged")
        assert main(["export", source, "--output-dir", folder, "--dtype", "float32", *flags]) == 0
        merged = tiny.plain(folder).float().to(model.device)
        return tiny.distance(merged(ids).logits, model(ids).logits)

    assert error() < 5e-3
    assert error("--no-load-in-4bit" if quantised else "--load-in-4bit") > 5e-2


def test_gguf_files(tmp_path, monkeypatch, capsys):
    gguf = pytest.importorskip("gguf")
    monkeypatch.chdir(tmp_path)
    tiny.load(bpe.save(tmp_path / "base", "llama", "llama3")).save_lora("out")
    assert main(["export", "out", "--output-dir", "files", "--to", "f16", "q8_0"]) == 0
    assert "Wrote files/model.F16.gguf, files/model.Q8_0.gguf" in capsys.readouterr().out
    assert "tokenizer.chat_template" in gguf.GGUFReader("files/model.Q8_0.gguf").fields


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["out", "--to", "merged_16bit", "q8_0"], "--to takes one of"),
        (["./absent"], "no model folder"),
        (["out", "--output-dir", "out"], "already holds an adapter"),
    ],
)
def test_a_mistake_gets_a_message(llama, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    llama.save_lora("out")
    assert main(["export", "--output-dir", "merged", *flags]) == 1
    assert message in capsys.readouterr().err
