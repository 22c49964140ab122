"""vLLM serves the language model of hybrids, mixtures and vision models on the trainer's own weights."""

import pytest
import torch

from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import PROMISES
from tests.families import models, pictures, steps
from tests.training.runs import logs
from tests.with_vllm.checks import logprob_error, server, storages

IN_CI = ("qwen3_5", "qwen3_moe")
SERVED = [name for name in models.FAMILIES if name not in ("gpt_oss", "qwen4_text")]


def save(folder, name):
    """With heads as wide as vLLM's attention needs, and the settings that LFM's published configs repeat."""
    changes = {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    if name.startswith("qwen3_5"):
        changes |= models.three_axes([4, 2, 2], partial_rotary_factor=0.5)
    elif name == "qwen3_vl":
        changes |= models.three_axes([8, 4, 4])
    elif name.startswith("lfm"):
        changes |= {"conv_dim": 64, "block_dim": 64, "block_ff_dim": 128}
    return models.save(folder, name, **changes)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in IN_CI else pytest.mark.matrix_only) for x in SERVED]
)
def test_it_follows_the_adapter_and_holds_no_matrix_of_its_own(tmp_path, name):
    folder = save(tmp_path / "base", name)
    model = tiny.load(folder, engine="vllm", max_seq_length=256).eval()
    for seed in range(2):
        tiny.warm_up(model, seed).save_lora(tmp_path / "adapter")
        assert (
            logprob_error(model, models.plain(name, folder, tmp_path / "adapter").to(model.device))
            < 1e-3
        )
    assert storages(x for x in server(model).model.parameters() if x.ndim > 1) <= storages(
        model.parameters()
    )


@pytest.mark.matrix_only
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_step_in_4_bits(tmp_path, name):
    model = tiny.load(save(tmp_path / "base", name), engine="vllm", load_in_4bit=True)
    assert (
        logs(steps.step(model, tmp_path / "run")[2])[0]["sampling/sampling_logp_difference/max"]
        < 1e-3
    )


@pytest.mark.matrix_only
def test_a_hybrid_keeps_the_engines_promises(tmp_path):
    model = tiny.load(save(tmp_path, "qwen3_5_text"), engine="vllm").eval()
    for promise in PROMISES:
        promise(model, best_engine(Policy.of(model)))


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("gpt_oss", {}, "cannot be shared"),
        ("qwen3_moe", {"load_in_4bit": True}, "no kernel for experts in 4 bits"),
    ],
)
def test_otherwise_the_built_in_engine_takes_over_with_a_notice(
    tmp_path, caplog, name, options, reason
):
    model = tiny.load(save(tmp_path, name), fast_inference=True, **options)
    assert isinstance(best_engine(Policy.of(model)), BuiltinEngine)
    assert reason in caplog.text


@pytest.mark.matrix_only
def test_it_gives_way_to_images(tmp_path, caplog):
    model, _ = pictures.load(save(tmp_path / "base", "qwen3_vl"), fast_inference=True)
    assert server(model)
    rows = [{"prompt": pictures.QUESTION, "image": pictures.noise(0)}] * 2
    assert torch.any(steps.step(model, tmp_path / "run", rows)[0] != 0)
    assert "the prompts have images, so the built-in engine takes over" in caplog.text
