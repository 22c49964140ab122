"""What is exported is what was trained: its change, its endings, its base and its tokens."""

import json
import os
import re
import shutil
import stat

import huggingface_hub
import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import fastgrpo
from fastgrpo import FastModel
from fastgrpo.cli import main
from fastgrpo.export.weights import ExportError
from fastgrpo.patches.loading import dtype_keyword
from tests import bpe, tiny
from tests.export.test_merged import error_over_change, plain
from tests.training.runs import RESUMABLE, make_trainer, vowels

Q = "model.layers.0.self_attn.q_proj"
CHATS = [{"prompt": [{"role": "user", "content": f"q{number}"}]} for number in range(4)]
STOPS = {"generation_kwargs": {"stop": ["zz", 'a"\n'], "stop_token_ids": [20]}}


def in_bf16(source, target):
    """A copy of the model whose weights are on bf16's values, as most published ones are."""
    shutil.copytree(source, target)
    weights = load_file(target / "model.safetensors")
    rounded = {name: weight.bfloat16().float() for name, weight in weights.items()}
    save_file(rounded, target / "model.safetensors", {"format": "pt"})
    return str(target)


def barely_trained(folder, alpha, **options):
    return tiny.load(folder, {"lora_alpha": alpha}, **options)


def share_kept(written, base, model):
    """By least squares, from PEFT's own product of the adapter's matrices."""
    change = model.get_base_model().get_submodule(Q).get_delta_weight("default").double().cpu()
    return (((written.double() - base.double()) * change).sum() / change.square().sum()).item()


@pytest.mark.parametrize(
    ("alpha", "dtype"), [(16, torch.bfloat16), (0.1, torch.float16), (0.001, torch.float32)]
)
def test_the_type_is_one_that_keeps_the_change(folder_of, tmp_path, alpha, dtype):
    base = in_bf16(folder_of(), tmp_path / "base")
    model = barely_trained(base, alpha, dtype="bfloat16")
    model.save_pretrained_merged(tmp_path / "merged")
    written = load_file(tmp_path / "merged/model.safetensors")[f"{Q}.weight"]
    before = load_file(tmp_path / "base/model.safetensors")[f"{Q}.weight"]
    assert written.dtype == dtype
    assert share_kept(written, before, model) == pytest.approx(1, abs=0.05)
    assert str(dtype).removeprefix("torch.") in (tmp_path / "merged/config.json").read_text()


@pytest.mark.parametrize(
    ("options", "saving"),
    [
        ({"load_in_4bit": True}, {"save_method": "merged_4bit"}),
        ({"dtype": "bfloat16"}, {"dtype": "bfloat16"}),
    ],
)
def test_a_form_that_loses_it_is_refused_unless_the_user_insists(
    folder_of, tmp_path, caplog, options, saving
):
    model = barely_trained(folder_of(), 0.01, **options)
    with pytest.raises(ExportError, match=r"keeps only \d+% .* force=True"):
        model.save_pretrained_merged(tmp_path, **saving)
    assert not any(tmp_path.iterdir())
    model.save_pretrained_merged(tmp_path, force=True, **saving)
    assert "nearer to the base model" in caplog.text


def test_unsloths_forced_form_and_the_flag_insist(folder_of, tmp_path, capsys):
    model = barely_trained(folder_of(), 0.01, load_in_4bit=True)
    model.save_pretrained_merged(tmp_path / "forced", save_method="merged_4bit_forced")
    model.save_lora(tmp_path / "out")
    command = ["export", str(tmp_path / "out"), "--to", "merged_4bit"]
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert main([*command, "--force"]) == 0


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"load_in_4bit": True}, {"load_in_8bit": True}], ids=str
)
def test_merging_in_memory_does_not_lose_it_either(folder_of, options):
    model = barely_trained(folder_of(), 0.01, **options)
    with pytest.raises(ExportError, match="save_pretrained_merged in place of merge_and_unload"):
        model.merge_and_unload()
    assert any("lora_B" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize(("size", "dtype"), [(1e-6, torch.float32), (1e-2, torch.float16)])
def test_a_model_that_was_trained_whole_keeps_its_change(folder_of, tmp_path, size, dtype):
    base = in_bf16(folder_of(), tmp_path / "base")
    model, _ = FastModel.from_pretrained(base, dtype="float32", full_finetuning=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter)
    model.save_pretrained_merged(tmp_path / "merged")
    assert load_file(tmp_path / "merged/model.safetensors")[f"{Q}.weight"].dtype == dtype


def test_gguf_takes_a_method_that_keeps_it_or_refuses(tmp_path):
    gguf = pytest.importorskip("gguf")
    base = in_bf16(bpe.save(tmp_path / "random", "llama", "llama3"), tmp_path / "base")
    with pytest.raises(ExportError, match=r"rounding to f16 keeps only .* Choose (q8_0|f32)"):
        barely_trained(base, 1e-4).save_pretrained_gguf(tmp_path / "a", None, "f16")

    # Dequantised 4-bit weights have few values, and q8_0 rounds each of those in one way.
    model = barely_trained(base, 1e-3, load_in_4bit=True)
    with pytest.raises(ExportError, match="rounding to q8_0 keeps only"):
        model.save_pretrained_gguf(tmp_path / "b", None, "q8_0")
    (path,) = model.save_pretrained_gguf(tmp_path / "b")
    assert path.name in ("model.F16.gguf", "model.F32.gguf")
    assert gguf.GGUFReader(path).tensors
    assert (
        barely_trained(base, 16).save_pretrained_gguf(tmp_path / "c")[0].name == "model.Q8_0.gguf"
    )


@pytest.mark.parametrize("name", ["llama", "qwen2"])  # The second has a tied head.
def test_trained_tokens_are_merged(folder_of, tmp_path, ids, name):
    if not hasattr(peft.LoraConfig, "trainable_token_indices"):
        pytest.skip(f"PEFT {peft.__version__} has no trainable_token_indices")
    tokens = sorted(set(ids.flatten().tolist()))[:3]
    model = tiny.load(folder_of(name), {"trainable_token_indices": tokens})
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "trainable_tokens_delta" in key:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained_merged(tmp_path)
    assert error_over_change(plain(tmp_path), model, ids) < 0.02
    with fastgrpo.methods.using_adapter(model, None):
        base = tiny.plain(folder_of(name)).to(model.device)
        assert tiny.distance(model(ids).logits, base(ids).logits) < 1e-5


def test_an_adapter_that_cannot_be_merged_is_named_before_training(folder_of, tmp_path, caplog):
    model, _ = FastModel.from_pretrained(folder_of(), 128, "float32")
    make_trainer(model, tmp_path, trainer={"peft_config": peft.IA3Config(task_type="CAUSAL_LM")})
    assert "only LoRA can be merged" in caplog.text


def sampled(folder, **options):
    """What plain transformers writes for 64 prompts."""
    model = tiny.plain(folder, **dtype_keyword(torch.float32))
    ids = torch.tensor([[tiny.BOS, 5]] * 64)
    rows = model.generate(ids, do_sample=True, top_k=0, max_new_tokens=60, **options)
    return [[token for token in row[2:] if token != tiny.PAD] for row in rows.tolist()]


@pytest.mark.parametrize("way", ["live", "from the folder", "from save_lora", "trained whole"])
def test_whatever_ended_a_completion_ends_one_in_a_whole_model(folder_of, tmp_path, way):
    model = tiny.load(folder_of())
    if way == "trained whole":
        model, _ = FastModel.from_pretrained(folder_of(), 128, "float32", full_finetuning=True)
    stops = {"generation_kwargs": {"stop": ["z"], "stop_token_ids": [20]}}
    make_trainer(model, tmp_path / "run", vowels, CHATS, **stops).train()
    merged = tmp_path / "merged"
    if way == "live":
        model.save_pretrained_merged(merged)
    elif way == "trained whole":
        merged = tmp_path / "run"
    else:
        model.save_lora(tmp_path / "lora")
        source = tmp_path / ("run" if way == "from the folder" else "lora")
        assert main(["export", str(source), "--output-dir", str(merged)]) == 0

    endings = {tiny.EOS, tiny.END, 20, tiny.VOCABULARY["z"]}
    rows = sampled(merged, tokenizer=tiny.tokenizer())
    assert not any(endings & set(row[:-1]) for row in rows)
    assert endings <= {row[-1] for row in rows}


def test_the_end_of_a_turn_ends_a_merged_base_model(llama, tmp_path):
    llama.save_pretrained_merged(tmp_path)
    rows = sampled(tmp_path)
    assert not any(tiny.END in row[:-1] for row in rows)
    assert any(row[-1] == tiny.END for row in rows)


@pytest.mark.parametrize("method", ["lora", "merged_16bit"])
def test_the_example_on_the_card_runs_and_stops(llama, tmp_path, capsys, method):
    stops = {"generation_kwargs": {"stop": list("aeioustn")}, "max_completion_length": 60}
    make_trainer(llama, tmp_path / "run", vowels, CHATS, **stops).train()
    llama.save_pretrained_merged(tmp_path / "export", save_method=method)
    text = (tmp_path / "export/README.md").read_text()
    code = re.search(r"    from transformers.*?\n\n## ", text, re.DOTALL)[0][:-4]
    code = re.sub("^    ", "", code, flags=re.MULTILINE)
    printed = []
    exec(
        code.replace("THIS_FOLDER_OR_REPOSITORY", str(tmp_path / "export")),
        {"print": printed.append},
    )
    answer = printed[0][-1]["content"]
    assert not set("aeioustn") & set(answer[:-1])

    opened, _ = FastModel.from_pretrained(tmp_path / "export", dtype="float32")
    ids = torch.tensor([[tiny.BOS, 5]] * 16, device=opened.device)
    for row in opened.generate(input_ids=ids, do_sample=True, max_new_tokens=60):
        assert not set("aeioustn") & set(tiny.tokenizer().decode(row[2:], True)[:-1])


def test_gguf_and_its_modelfile_have_the_endings(tmp_path):
    gguf = pytest.importorskip("gguf")
    model = tiny.load(bpe.save(tmp_path / "base", "llama", "llama3"))
    tokenizer = fastgrpo.policy.policy.Policy.of(model).tokenizer
    make_trainer(model, tmp_path / "run", vowels, CHATS, **STOPS).train()
    (path,) = model.save_pretrained_gguf(tmp_path / "gguf")
    fields = gguf.GGUFReader(path).fields
    keys = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
    written = {int(fields[key].parts[-1][0]) for key in keys if key in fields}
    assert {20, tokenizer.eos_token_id} <= written
    modelfile = (tmp_path / "gguf/Modelfile").read_text()
    for stop in ('"zz"', '"""a"\n"""', f'"{tokenizer.decode([20])}"'):
        assert f"PARAMETER stop {stop}\n" in modelfile


def test_others_may_read_what_they_may_read_of_any_new_file(llama, tmp_path):
    before = os.umask(0o027)
    try:
        make_trainer(llama, tmp_path / "run", vowels, **RESUMABLE).train()
        llama.save_lora(tmp_path / "lora")
        llama.save_pretrained(tmp_path / "peft")
        llama.save_pretrained_merged(tmp_path / "merged", max_shard_size="100KB")
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert {path for path, mode in modes.items() if mode not in (0o640, 0o750)} == set()


@pytest.fixture
def two_revisions(folder_of, tmp_path, monkeypatch):
    """The Hub's cache, with a model whose tag v1 and whose main branch have different weights."""
    repository = tmp_path / "cache/models--me--base"
    (repository / "refs").mkdir(parents=True)
    for name, commit, size in (("v1", "1" * 40, 0.15), ("main", "2" * 40, 0.1)):
        shutil.copytree(folder_of(initializer_range=size), repository / "snapshots" / commit)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name, value in {
        "TRANSFORMERS_CACHE": str(tmp_path / "cache"),
        "_is_offline_mode": True,
    }.items():
        monkeypatch.setattr(transformers.utils.hub, name, value, raising=False)  # transformers 4
    yield repository
    if hasattr(huggingface_hub.utils, "reset_sessions"):  # Before 1.0, a session stays offline.
        huggingface_hub.utils.reset_sessions()


def test_a_run_opens_on_the_commit_that_it_was_trained_on(two_revisions, tmp_path, ids):
    model = tiny.load("me/base", revision="v1")
    make_trainer(model, tmp_path / "run", vowels, **RESUMABLE).train()
    model.save_lora(tmp_path / "lora")
    (two_revisions / "refs/v1").write_text("2" * 40)  # Even a tag can move.
    for name in ("run", "run/checkpoint-4", "lora"):
        opened, _ = FastModel.from_pretrained(tmp_path / name, dtype="float32")
        assert torch.equal(opened(ids).logits, model(ids).logits)
        config = json.loads((tmp_path / name / "adapter_config.json").read_text())
        assert config["revision"] == "1" * 40


def test_a_command_resumes_on_its_commit_when_main_has_moved(two_revisions, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\na,1\nb,2\n")
    flags = ["--data", str(tmp_path / "rows.csv"), "--max-completion-length", "2"]
    out = str(tmp_path / "out")
    assert main(["train", "--model", "me/base", *flags, "--max-steps=1", "--output-dir", out]) == 0
    (two_revisions / "refs/main").write_text("1" * 40)
    assert main(["train", out, "--max-steps=2"]) == 0
    assert main(["train", out, "--max-steps=3", "--revision", "main"]) == 1
