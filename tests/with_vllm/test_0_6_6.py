"""vLLM 0.6.6 refuses LoRA on a CPU. So its engine runs here without it, and its LoRA manager without the engine."""

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora import models
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from fastgrpo import FastModel
from fastgrpo.layers.lora import lora_matrices
from fastgrpo.patches.vllm import lora, options
from fastgrpo.policy import checks
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import PROMISES
from tests.with_vllm.checks import assert_shared, logprob_error, server


@pytest.fixture
def without_lora(wide, monkeypatch):
    arguments = options.arguments

    def load(**settings):
        with monkeypatch.context() as patch:
            patch.setattr(
                options, "arguments", lambda settings: arguments(settings) | {"enable_lora": False}
            )
            patch.setattr(
                "vllm.worker.cpu_model_runner.CPUModelRunner.lora_manager", None, raising=False
            )
            patch.setattr("fastgrpo.patches.vllm.server.AdapterSlot", lambda *_: NoAdapter())
            patch.setattr(checks, "check_adapters", lambda *_: None)
            return FastModel.from_pretrained(wide(), 128, "float32", engine="vllm", **settings)[0]

    return load


class NoAdapter:
    def fill(self, _):
        return None


@pytest.fixture
def manager(without_lora, monkeypatch):
    """vLLM's own, over vLLM's own model."""
    monkeypatch.setattr(models, "get_punica_wrapper", PunicaWrapperGPU)
    monkeypatch.setattr(models, "is_pin_memory_available", lambda: False)
    owner = without_lora(load_in_4bit=False)
    model = server(owner).model
    config = LoRAConfig(
        max_lora_rank=8, max_loras=1, lora_dtype=torch.float32, lora_extra_vocab_size=256
    )
    config.lora_extra_vocab_size = (
        0  # The model was built with no rows for an adapter's own tokens.
    )
    manager = LRUCacheWorkerLoRAManager(8, 128, 46, config, torch.device("cpu"), {}, [])
    manager.create_lora_manager(model)
    manager.owner = owner  # Dropping it would stop vLLM.
    return manager


@pytest.mark.parametrize("in_4bit", [False, True])
def test_the_engine_shares_the_weights(without_lora, in_4bit):
    model = without_lora(load_in_4bit=in_4bit)
    assert_shared(model)
    assert logprob_error(model, model) < 1e-3


def test_without_the_shim_loading_an_adapter_fails(manager, wide, monkeypatch):
    monkeypatch.setattr(lora, "validate", lambda helper, config: helper.validate_legal(config))
    with pytest.raises(
        AttributeError, match="'PEFTHelper' object has no attribute 'validate_legal'"
    ):
        lora.AdapterSlot(manager, wide()).fill(lora_matrices(tiny.load(wide()).get_base_model()))


def test_with_the_shim_vllms_layers_hold_pefts_adapter(manager, wide):
    # This release refuses rsLoRA in an adapter's config.
    model = tiny.load(wide(), {"use_rslora": True, "rank_pattern": {"k_proj": 2}})
    slot, theirs = lora.AdapterSlot(manager, wide()), manager._adapter_manager.model
    for seed in range(2):
        before = tiny.trainable(tiny.warm_up(model, seed))
        manager.add_adapter(slot.fill(lora_matrices(model.get_base_model())))
        assert torch.equal(tiny.trainable(model), before)
        for ours, served in zip(
            model.get_base_model().model.layers, theirs.model.layers, strict=True
        ):
            for parts, fused in [
                (
                    [ours.self_attn.q_proj, ours.self_attn.k_proj, ours.self_attn.v_proj],
                    served.self_attn.qkv_proj,
                ),
                ([ours.mlp.gate_proj, ours.mlp.up_proj], served.mlp.gate_up_proj),
                ([ours.self_attn.o_proj], served.self_attn.o_proj),
                ([ours.mlp.down_proj], served.mlp.down_proj),
            ]:
                for part, a, b in zip(
                    parts, fused.lora_a_stacked, fused.lora_b_stacked, strict=True
                ):
                    torch.testing.assert_close(b[0, 0] @ a[0, 0], part.get_delta_weight("default"))


def test_the_shim_checks_the_rank(manager, wide):
    adapter = lora_matrices(tiny.load(wide(), {"rank_pattern": {"k_proj": 9}}).get_base_model())
    with pytest.raises(ValueError, match="rank 9 is greater than max_lora_rank 8"):
        lora.AdapterSlot(manager, wide()).fill(adapter)


def test_the_engine_keeps_the_promises_of_the_others(without_lora):
    model = without_lora(load_in_4bit=False)
    for promise in PROMISES:
        promise(model, best_engine(Policy.of(model)))
