"""peft 0.19 and 0.20 refuse every unquantised layer beside Colab's torchao. `make matrix-colab` has that mix."""

import runpy
import sys

import peft
import pytest
import torch
import transformers

import fastgrpo
from fastgrpo import FastModel
from fastgrpo.bench import contenders, work
from fastgrpo.patches.architecture import hollow_model
from fastgrpo.policy.memory import estimate
from tests import tiny
from tests.training.runs import make_trainer


def lora():
    return peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_a_saved_adapter_beside(folder, adapter, _):
    model, _ = FastModel.from_pretrained(folder, 128, load_in_4bit=False)
    request = model.load_lora(adapter)
    assert (
        model.fast_generate("a", fastgrpo.SamplingParams(max_tokens=2), lora_request=request)[0]
        .outputs[0]
        .token_ids
    )
    return FastModel.get_peft_model(model)


def after_patching(folder, *_):
    fastgrpo.patch()
    return peft.get_peft_model(plain(folder), lora())


def in_the_benchmark(folder, _, output):
    return contenders.plain_model(folder, work.save_adapter(output, folder))


# Each is given a model's folder, an adapter's and one for output, and returns a model with an adapter.
ROUTES = {
    "get_peft_model": lambda folder, *_: tiny.load(folder),
    "an adapter's folder": lambda _, adapter, __: FastModel.from_pretrained(
        adapter, 128, load_in_4bit=False
    )[0],
    "load_lora": with_a_saved_adapter_beside,
    "PEFT's own call": lambda folder, *_: peft.get_peft_model(
        FastModel.from_pretrained(folder, 128, load_in_4bit=False)[0], lora()
    ),
    "peft_config": lambda folder, _, output: (
        make_trainer(
            plain(folder),
            output,
            trainer={"peft_config": lora(), "processing_class": tiny.tokenizer()},
        ).model
    ),
    "patch": after_patching,
    "bench": in_the_benchmark,
    "plan": lambda *_: estimate.with_adapter(hollow_model(tiny.config(), torch.float32), 4),
}


@pytest.fixture(scope="module")
def pefts_own_check():
    """A new copy, since the shim lasts for the whole process."""
    check = runpy.run_path(peft.import_utils.__file__)["is_torchao_available"]
    try:
        check()
    except ImportError:
        return check
    pytest.skip("this peft does not refuse this torchao")


@pytest.mark.parametrize("route", ROUTES)
def test_an_adapter_is_attached(pefts_own_check, llama, folder_of, tmp_path, monkeypatch, route):
    llama.save_pretrained(tmp_path / "adapter")
    for name, module in list(sys.modules.items()):
        if name.startswith("peft.") and hasattr(module, "is_torchao_available"):
            monkeypatch.setattr(module, "is_torchao_available", pefts_own_check)
    with pytest.raises(ImportError, match="incompatible version of torchao"):
        peft.get_peft_model(plain(folder_of()), lora())

    model = ROUTES[route](folder_of(), str(tmp_path / "adapter"), tmp_path / "output")
    assert sum("lora_B" in name for name, _ in model.named_parameters()) == 2 * 7
