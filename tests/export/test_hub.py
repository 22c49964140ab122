"""The real Hub client, against a small server on this machine."""

import json

import pytest
import torch

from fastgrpo import FastModel
from fastgrpo.cli import main
from tests import bpe, tiny
from tests.hub import files_of
from tests.training.runs import RESUMABLE, make_trainer, vowels

PRIVATE_ROWS = [{"prompt": f"patient {name} owes"} for name in ("zoe", "zed", "zak", "zia")]
PUSHING = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "hf_secret"}


def test_merged(llama, hub, ids):
    llama.push_to_hub_merged(
        "me/model", tiny.tokenizer(), save_method="merged_16bit", token="hf_secret"
    )
    uploaded = tiny.plain(hub.folder).float().to(llama.device)
    assert tiny.distance(uploaded(ids).logits, llama(ids).logits) < 5e-3
    assert hub.tokens == {"Bearer hf_secret"}
    assert not any(b"hf_secret" in path.read_bytes() for path in hub.folder.iterdir())


def test_an_upload_replaces_old_shards_and_never_another_form(llama, hub):
    (hub.folder / "model-00001-of-00002.safetensors").touch()
    llama.push_to_hub_merged("me/model", token="hf_secret")
    assert [path.name for path in hub.folder.glob("*.safetensors")] == ["model.safetensors"]
    with pytest.raises(ValueError, match="me/model already holds a model"):
        llama.push_to_hub_merged("me/model", save_method="lora", token="hf_secret")
    assert (hub.folder / "model.safetensors").exists()


def test_an_upload_keeps_other_files_and_the_base_model(llama, hub):
    (hub.folder / "model_best.safetensors").touch()
    llama.push_to_hub_merged("me/model", token="hf_secret")
    before = {path.name: path.read_bytes() for path in hub.folder.iterdir()}
    assert "model_best.safetensors" in before
    llama.get_base_model().name_or_path = "Me/Model"
    with pytest.raises(ValueError, match="me/model holds the base model"):
        tiny.warm_up(llama, seed=9).push_to_hub_merged("me/model", token="hf_secret")
    assert {path.name: path.read_bytes() for path in hub.folder.iterdir()} == before


def test_the_command(llama, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    llama.save_lora(tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), "--push-to-hub", "me/model"]) == 0
    assert hub.tokens == {"Bearer hf_secret"}
    assert (hub.folder / "model.safetensors").exists()


def test_gguf(hub, tmp_path):
    model = tiny.load(bpe.save(tmp_path / "base", "llama", "llama3"))
    model.push_to_hub_gguf("me/model", quantization_method=["f16", "q8_0"], token="hf_secret")
    assert {path.name: path.read_bytes()[:4] for path in hub.folder.glob("*.gguf")} == {
        "model.F16.gguf": b"GGUF",
        "model.Q8_0.gguf": b"GGUF",
    }


@pytest.mark.parametrize("strategy", ["every_save", "end", "checkpoint", "all_checkpoints"])
def test_a_run_uploads_its_model_and_nothing_else(llama, hub, tmp_path, strategy):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("diary.txt", "config.json", "README.md", "reward.py"):
        (out / name).write_text('"my diary"')
    settings = RESUMABLE | PUSHING | {"hub_strategy": strategy, "hub_always_push": True}
    held_out = {"eval_dataset": [{"prompt": "patient zeb owes"}]}
    ranked = {"early_stopping_patience": 9, "eval_steps": 1, "num_iterations": 2}
    make_trainer(llama, out, vowels, PRIVATE_ROWS, held_out, **settings | ranked).train()

    for name, content in hub.received:
        for secret in ("patient", "my diary", "hf_secret", str(tmp_path.parent)):
            assert secret.encode() not in content, name
    names = {name.rpartition("/")[2] for name, _ in hub.received}
    assert not names & {"fastgrpo_state.json", "training_args.bin", "fastgrpo_trained_prompts.txt"}
    files = files_of(hub)
    assert files["adapter_model.safetensors"] == (out / "adapter_model.safetensors").read_bytes()
    assert b"trained for 4 steps" in files["README.md"]
    assert ("last-checkpoint/optimizer.pt" in files) == (strategy == "checkpoint")
    assert ("checkpoint-3/optimizer.pt" in files) == (strategy == "all_checkpoints")
    assert (out / "README.md").read_text() == '"my diary"'


def test_an_uploaded_checkpoint_resumes(folder_of, hub, tmp_path):
    settings = RESUMABLE | {"lr_scheduler_type": "constant"}
    pushing = PUSHING | {"hub_strategy": "checkpoint", "hub_always_push": True, "max_steps": 2}
    make_trainer(tiny.load(folder_of()), tmp_path / "a", vowels, **settings | pushing).train()
    resumed = tiny.load(folder_of())
    make_trainer(resumed, tmp_path / "b", vowels, **settings).train(hub.folder / "last-checkpoint")
    unbroken = tiny.load(folder_of())
    make_trainer(unbroken, tmp_path / "c", vowels, **settings).train()
    assert torch.equal(tiny.trainable(resumed), tiny.trainable(unbroken))


def uploads(model, folder):
    """Every way to upload, each of which asks for a private repository."""
    model.save_lora(folder / "adapter")
    private = {"token": "hf_secret", "private": True}

    def command():
        if main(["export", str(folder / "adapter"), "--push-to-hub", "me/model", "--private"]):
            raise ValueError("is public")

    return {
        "merged": lambda: model.push_to_hub_merged("me/model", **private),
        "gguf": lambda: model.push_to_hub_gguf("me/model", **private),
        "PEFT's": lambda: model.push_to_hub("me/model", **private),
        "command": command,
        "train": lambda: make_trainer(
            model, folder / "out", vowels, hub_private_repo=True, **PUSHING
        ).train(),
        "trainer": lambda: make_trainer(
            model, folder / "out", vowels, hub_model_id="me/model"
        ).push_to_hub(**private),
    }


@pytest.mark.parametrize("way", ["merged", "gguf", "PEFT's", "command", "train", "trainer"])
def test_a_private_upload_never_goes_to_a_public_repository(hub, tmp_path, monkeypatch, way):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    model = tiny.load(bpe.save(tmp_path / "base", "llama", "llama3"))
    upload = uploads(model, tmp_path)[way]
    with pytest.raises(ValueError, match="is public"):
        upload()
    assert not hub.received
    assert not (tmp_path / "out/metrics.jsonl").exists()

    hub.is_private = True
    upload()
    assert hub.received
    assert not any(str(tmp_path).encode() in content for _, content in hub.received)


def test_a_card_on_the_hub_is_replaced_only_if_nobody_has_edited_it(llama, hub, tmp_path):
    for steps in (1, 2):
        make_trainer(llama, tmp_path / str(steps), vowels, max_steps=steps, **PUSHING).train()
        assert f"trained for {steps} steps" in (hub.folder / "README.md").read_text()
    edited = (hub.folder / "README.md").read_text().replace("# Model card", "# My model")
    (hub.folder / "README.md").write_text(edited)
    make_trainer(llama, tmp_path / "3", vowels, max_steps=3, **PUSHING).train()
    assert (hub.folder / "README.md").read_text() == edited


def test_a_trainer_refuses_a_repository_with_a_merged_model_before_it_trains(llama, hub, tmp_path):
    (hub.folder / "model.safetensors").touch()
    with pytest.raises(ValueError, match="already holds a model"):
        make_trainer(llama, tmp_path / "out", vowels, **PUSHING).train()
    assert not hub.received


def test_a_whole_model_is_uploaded_with_its_tokenizer(folder_of, hub, ids):
    model, _ = FastModel.from_pretrained(folder_of(), dtype="float32", full_finetuning=True)
    model.push_to_hub("me/model", token="hf_secret", tags=["mine"])
    assert torch.equal(tiny.plain(hub.folder).to(model.device)(ids).logits, model(ids).logits)
    assert json.loads(files_of(hub)["tokenizer_config.json"])["eos_token"] == "</s>"
    assert b"- mine" in files_of(hub)["README.md"]
