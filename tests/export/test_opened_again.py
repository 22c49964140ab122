"""What is saved behaves as the trained model did, however it is opened again, or saving it is refused."""

import shutil

import pytest
import torch
import transformers

from fastgrpo import FastModel, SamplingParams
from fastgrpo.cli import main
from fastgrpo.policy.precision import bits_of
from tests import tiny
from tests.device import DEVICE
from tests.export.test_merged import error_over_change, plain
from tests.training.runs import make_trainer, vowels

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def opened(name, **options):
    return FastModel.from_pretrained(name, 128, "float32", **options)[0]


def sampled(model, **options):
    return model.fast_generate("abc", GREEDY, **options)[0].outputs[0].cumulative_logprob


@pytest.mark.parametrize("options", [{}, {"load_in_4bit": True}, {"load_in_8bit": True}], ids=str)
def test_an_adapter_opens_in_the_bits_that_it_was_trained_in(folder_of, tmp_path, ids, options):
    model = tiny.load(folder_of(), **options)
    make_trainer(model, tmp_path / "run", vowels).train()
    model.save_pretrained(tmp_path / "by_hand")
    for name in ("run", "by_hand"):
        assert (
            tiny.distance(opened(tmp_path / name).eval()(ids).logits, model.eval()(ids).logits)
            < 1e-5
        )
    assert bits_of(make_trainer(str(tmp_path / "run"), tmp_path / "more").model) == bits_of(model)
    assert bits_of(opened(tmp_path / "run", load_in_4bit=False)) is None


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU the default is 4 bits")
def test_a_4bit_run_resumes_on_a_cpu_only_in_4_bits(folder_of, tmp_path):
    def resume(model):
        trainer = make_trainer(model, tmp_path, vowels, max_steps=2, **saving)
        return trainer.train(resume_from_checkpoint=True).global_step

    saving = {"save_strategy": "steps", "save_steps": 1}
    model = tiny.load(folder_of(), load_in_4bit=True)
    make_trainer(model, tmp_path, vowels, max_steps=1, **saving).train()
    with pytest.raises(ValueError, match="its base model was loaded with load_in_4bit=True"):
        resume(tiny.load(folder_of(), load_in_4bit=None))
    assert resume(opened(tmp_path / "checkpoint-1")) == 2


def test_a_whole_model_opens_unquantised(llama, folder_of, tmp_path, ids):
    model = opened(folder_of(), full_finetuning=True)
    make_trainer(model, tmp_path / "run", vowels).train()
    assert tiny.distance(opened(tmp_path / "run")(ids).logits, model(ids).logits) < 1e-5
    llama.save_pretrained_merged(tmp_path / "merged")
    assert error_over_change(opened(tmp_path / "merged"), llama, ids) < 0.02


def test_other_bits_than_a_checkpoint_has_are_refused(llama, tmp_path):
    llama.save_pretrained_merged(tmp_path, save_method="merged_4bit")
    for options in ({"load_in_4bit": False}, {"load_in_8bit": True}, {"full_finetuning": True}):
        with pytest.raises(ValueError, match=f"is stored in 4 bits.*{next(iter(options))}"):
            opened(tmp_path, **options)


def test_an_adapter_from_the_hub_has_its_own_template_and_bits(llama, tmp_path):
    """The repository is in the Hub's cache, where an earlier download would have left it."""
    repository, tokenizer = tmp_path / "models--me--adapter", tiny.tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    llama.save_pretrained_merged(
        repository / "snapshots" / ("0" * 40), tokenizer, save_method="lora"
    )
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    model, found = FastModel.from_pretrained(
        "me/adapter", cache_dir=tmp_path, local_files_only=True
    )
    assert (found.chat_template, bits_of(model)) == (tokenizer.chat_template, None)


def test_added_tokens_and_stopping_are_kept(folder_of, tmp_path, ids):
    base, tokenizer = FastModel.from_pretrained(folder_of(), 128, "float32", False)
    tokenizer.add_tokens(["<done>"])
    base.resize_token_embeddings(len(tokenizer))
    base.generation_config.eos_token_id = [tiny.EOS, len(tokenizer) - 1]
    model = tiny.warm_up(FastModel.get_peft_model(base, r=4))
    make_trainer(model, tmp_path, vowels).train()
    again, found = FastModel.from_pretrained(tmp_path, 128, "float32")
    assert torch.equal(again.eval()(ids).logits, model.eval()(ids).logits)
    assert again.generation_config.eos_token_id == [tiny.EOS, *found.encode("<done>")]


def test_a_second_adapter_needs_the_first_stage_saved(llama, tmp_path, ids):
    merged = llama.merge_and_unload()
    merged.save_pretrained_merged(tmp_path / "stage1")
    second = FastModel.get_peft_model(merged, r=4)
    for call in (
        lambda: make_trainer(second, tmp_path / "run"),
        lambda: second.save_lora(tmp_path / "run"),
    ):
        with pytest.raises(
            ValueError, match=r"merged into this model in memory.*save_pretrained_merged"
        ):
            call()
    second = tiny.warm_up(FastModel.get_peft_model(opened(tmp_path / "stage1"), r=4))
    second.save_lora(tmp_path / "run")
    assert torch.equal(opened(tmp_path / "run").eval()(ids).logits, second.eval()(ids).logits)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changes_the_base_is_not_applied_twice(
    llama, folder_of, tmp_path, caplog, start
):
    model = tiny.load(folder_of(), {"init_lora_weights": start})
    model.save_lora(tmp_path / "own")
    llama.save_lora(tmp_path / "plain")
    saved = sampled(model)
    live = sampled(tiny.warm_up(model, seed=9))
    assert sampled(model, lora_request=model.load_lora(tmp_path / "own")) == pytest.approx(
        saved, abs=1e-4
    )
    assert sampled(model) == live != saved
    assert sampled(opened(tmp_path / "own")) == pytest.approx(saved, abs=1e-3)
    for host, name in ((llama, "own"), (model, "plain")):
        with pytest.raises(ValueError, match="needs other base weights"):
            sampled(host, lora_request=host.load_lora(tmp_path / name))
    sampled(model, lora_request=None)
    assert "is not the base model" in caplog.text


def test_an_export_in_float32_keeps_a_change_that_16_bits_lose(folder_of, tmp_path, ids, caplog):
    base = shutil.copytree(folder_of(), tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(base).half().float().save_pretrained(base)
    model = tiny.load(base, {"lora_alpha": 0.003})
    model.save_pretrained_merged(tmp_path / "16", dtype="float16", force=True)
    assert "rounding to float16 keeps only" in caplog.text
    caplog.clear()
    model.save_lora(tmp_path / "run")
    flags = [
        str(tmp_path / "run"),
        "--output-dir",
        str(tmp_path / "32"),
        "--dtype",
        "float32",
    ]
    assert main(["export", *flags]) == 0
    assert "rounding" not in caplog.text
    assert error_over_change(plain(tmp_path / "32"), model, ids) < 0.02
