"""The adapter's way to vLLM, and what is done when there is none."""

import gc
import os
import random
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from fastgrpo import FastModel, SamplingParams
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.patches.vllm import lora
from fastgrpo.patches.vllm.server import Server
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.training.runs import make_trainer
from tests.with_vllm import RELEASE
from tests.with_vllm.checks import in_plain_peft, logprob_error, server


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_alpha": 5},
        {"rank_pattern": {"k_proj": 2, "up_proj": 24}, "alpha_pattern": {"v_proj": 50}},
        {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1]},
    ],
    ids=["rslora", "patterns", "some-layers"],
)
def test_scales_and_ranks_give_pefts_numbers(wide, tmp_path, options):
    model = tiny.load(wide(), options, engine="vllm", max_lora_rank=24)
    assert logprob_error(model, in_plain_peft(model, wide(), tmp_path)) < 1e-3
    assert server(model).is_running


def test_lora_requests(served, wide, tmp_path):
    saved = in_plain_peft(served, wide(), tmp_path)
    tiny.warm_up(served, seed=5)
    assert logprob_error(served, saved, lora_request=served.load_lora(tmp_path)) < 1e-3
    with saved.disable_adapter():
        assert logprob_error(served, saved, lora_request=None) < 1e-3
    assert logprob_error(served, served) < 1e-3
    assert server(served).is_running


def test_the_trainers_tensors_and_random_state_are_untouched(wide, monkeypatch):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    folder = wide()
    plain, before, variables = tiny.load(folder), state(), dict(os.environ)
    model = tiny.load(folder, engine="vllm")
    for _ in range(2):
        model.fast_generate("a b", SamplingParams(n=2))
    assert state() == before
    assert all(name.startswith("VLLM_") for name, _ in os.environ.items() - variables.items())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_200_updates_write_no_file_and_take_no_more_memory(served, monkeypatch):
    def live_tensors():
        gc.collect()
        tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
        return len(tensors), sum(x.numel() for x in tensors)

    def files():
        return {
            entry.name: entry.stat().st_mtime_ns
            for entry in os.scandir(server(served)._folder.name)
        }

    written, counts = files(), []
    assert not [name for name in written if "adapter" in name or name.endswith(".safetensors")]
    for update in range(200):
        tiny.warm_up(served, update)
        served.fast_generate("a b", SamplingParams(max_tokens=1))
        if update in (19, 199):
            counts.append(live_tensors())
    assert counts[1] <= counts[0]
    assert counts[1][1] <= counts[0][1]
    assert files() == written
    assert logprob_error(served, served) < 1e-3


UNSERVABLE = [
    ({"use_dora": True}, "the adapter is DoRA"),
    ({"modules_to_save": ["lm_head"]}, "trains lm_head itself"),
    ({"target_modules": ["q_proj", "lm_head"]}, "the adapter is on lm_head"),
    ({"target_modules": ["embed_tokens"]}, "the adapter is on model.embed_tokens"),
    ({"rank_pattern": {"o_proj": 9}}, "rank is 9, over max_lora_rank=8"),
    ({"bias": "all"}, "q_proj.bias is trained"),
]


@pytest.mark.parametrize(
    ("options", "reason"), UNSERVABLE, ids=[next(iter(options)) for options, _ in UNSERVABLE]
)
@pytest.mark.matrix_only
def test_what_vllm_cannot_serve_is_found_when_the_adapter_is_attached(
    wide, caplog, options, reason
):
    folder = wide("qwen2", tie_word_embeddings=False)
    with pytest.raises(RuntimeError, match=f"{reason}.*engine='builtin'"):
        tiny.load(folder, options, engine="vllm", max_lora_rank=8)

    model = tiny.load(folder, options, fast_inference=True, max_lora_rank=8).eval()
    assert reason in caplog.text
    assert Server._running is None
    assert isinstance(best_engine(Policy.of(model)), BuiltinEngine)
    assert logprob_error(model, model) < 1e-3


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [("gpt2", {}, "cannot be shared"), ("llama", {"load_in_8bit": True}, "only 4-bit")],
)
def test_models_that_vllm_cannot_share_take_the_builtin_engine(
    folder_of, caplog, name, options, reason
):
    model, _ = FastModel.from_pretrained(
        folder_of(name), 128, load_in_4bit=False, fast_inference=True, **options
    )
    assert reason in caplog.text
    assert not Policy.of(model).uses_vllm


def test_4_bits_need_the_plugin_only_where_vllm_has_none_of_its_own(wide, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_bnb_plugin", None)
    missing = pytest.raises(RuntimeError, match="pip install vllm-bnb-plugin")
    with missing if RELEASE >= (0, 28) else nullcontext():
        assert server(
            FastModel.from_pretrained(wide(), 128, load_in_4bit=True, engine="vllm")[0]
        ).settings.quantised


def test_a_whole_model_is_not_trained_under_vllm(wide, tmp_path):
    with pytest.raises(RuntimeError, match="is trained"):
        FastModel.from_pretrained(wide(), 128, "float32", full_finetuning=True, engine="vllm")
    model, _ = FastModel.from_pretrained(wide(), 128, "float32", False, engine="vllm")
    with pytest.raises(RuntimeError, match="is trained"):
        make_trainer(model, tmp_path)


def test_weights_that_are_no_longer_shared_are_noticed(served):
    served.resize_token_embeddings(80)
    served.requires_grad_(False)
    with pytest.raises(RuntimeError, match="moved, cast or resized"):
        served.fast_generate("a")


def ignoring_updates(monkeypatch):
    first, build = [], lora.lora_model
    monkeypatch.setattr(
        lora,
        "lora_model",
        lambda n, adapter, *rest: first.append(adapter) or build(n, first[0], *rest),
    )
    return "log-probs with the second adapter are off"


def ignoring_adapters(monkeypatch):
    monkeypatch.setattr(lora.AdapterSlot, "fill", lambda *_: None)
    return "log-probs with the first adapter are off"


def without_a_class(monkeypatch):
    monkeypatch.delattr("vllm.lora.peft_helper.PEFTHelper")
    return "vLLM has no PEFTHelper in vllm.lora.peft_helper"


@pytest.mark.parametrize("drift", [ignoring_updates, ignoring_adapters, without_a_class])
def test_an_unknown_vllm_fails_at_the_start(wide, monkeypatch, drift):
    message = drift(monkeypatch)
    with pytest.raises(RuntimeError, match=f"{message}.*known to work: .*0.36.0"):
        FastModel.from_pretrained(wide(), 128, "bfloat16", False, engine="vllm")
    assert Server._running is None


def test_auto_takes_vllm_where_it_can_serve(wide, tmp_path):
    model = tiny.load(wide(), fast_inference=True)
    assert logprob_error(model, in_plain_peft(model, wide(), tmp_path)) < 1e-3
    assert server(model).is_running


def test_auto_survives_an_unknown_vllm(wide, monkeypatch, caplog):
    message = without_a_class(monkeypatch)
    monkeypatch.delenv("FASTGRPO_STRICT")
    model = tiny.load(wide(), fast_inference=True).eval()
    assert caplog.text.count(message) == 1
    assert isinstance(best_engine(Policy.of(model)), BuiltinEngine)
    assert logprob_error(model, model) < 1e-3


@pytest.mark.slow
def test_the_check_sees_a_stale_adapter_on_real_weights_in_bf16(monkeypatch):
    def load():
        FastModel.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", 64, "bfloat16", False, engine="vllm"
        )

    load()
    message = ignoring_updates(monkeypatch)
    with pytest.raises(RuntimeError, match=message):
        load()
