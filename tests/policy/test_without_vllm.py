"""The choice of engine where vLLM is not installed, and the size of its cache."""

import sys

import pytest
import torch

from fastgrpo import FastModel
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.policy import memory
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.policy import Policy
from tests import tiny

QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "head_dim": 128,
}


@pytest.fixture(autouse=True)
def _no_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)


def test_asking_for_vllm_by_name_fails_before_the_model_loads():
    with pytest.raises(RuntimeError, match=r"not installed.*pip install.*engine='builtin'"):
        FastModel.from_pretrained("./no/such/folder", engine="vllm")


def test_fast_inference_says_so_once_and_takes_the_builtin_engine(folder_of, caplog):
    model = tiny.load(folder_of(), fast_inference=True)
    assert isinstance(best_engine(Policy.of(model)), BuiltinEngine)
    assert caplog.text.count("it is not installed") == 1


def test_a_cache_that_is_never_released_leaves_room_for_the_update(monkeypatch):
    usable = 6 * 2**30
    monkeypatch.setattr(memory, "usable_bytes", lambda _: usable)
    config, device = (
        tiny.config("qwen2", **QWEN_1_5B, use_sliding_window=False),
        torch.device("cpu"),
    )

    def cache_bytes(length, released):
        tokens = memory.lasting_cache_tokens(
            Footprint(config, torch.float16), device, length, None, released=released
        )
        return tokens * 2 * 28 * 2 * 128 * 2

    assert cache_bytes(1024, released=True) == pytest.approx(usable, rel=1e-3)
    assert cache_bytes(1024, released=False) == pytest.approx(usable / 2, rel=1e-3)
    assert cache_bytes(40_000, released=False) < usable / 4
    with pytest.raises(MemoryError, match="Lower max_seq_length"):
        cache_bytes(50_000, released=False)
