"""What a start of vLLM leaves to the next: its compiled code, and nothing else."""

import gc
import logging
import sys

import pytest
import torch
import vllm
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.platforms import current_platform

from fastgrpo.patches import launch
from fastgrpo.patches.vllm.server import Server
from fastgrpo.policy import memory
from fastgrpo.policy.serving import VllmError
from tests import tiny
from tests.with_vllm import RELEASE
from tests.with_vllm.checks import kv_tensors, server


@pytest.fixture(autouse=True)
def _no_warnings_kept(caplog):
    """pytest keeps log records. vLLM's warning of a failed import holds the frames of its start, and so the engine."""
    caplog.set_level(logging.ERROR, logger="vllm")


def test_the_compile_caches_key_follows_the_model_and_the_rank_alone(wide, monkeypatch):
    keys, create = [], vllm.EngineArgs.create_engine_config

    def note_the_key_and_stop(*args, **kwargs):
        config = create(*args, **kwargs)
        keys.append(config.compile_factors() if RELEASE >= (0, 35) else config.compute_hash())
        raise ValueError("the key is known")

    def key(folder, cache_tokens=1024, rank=0):
        monkeypatch.setattr(memory, "lasting_cache_tokens", lambda *_, **__: cache_tokens)
        monkeypatch.setattr(launch, "rank", lambda: rank)
        with pytest.raises(VllmError, match="the key is known"):
            tiny.load(folder, engine="vllm")
        return keys[-1]

    monkeypatch.setattr(vllm.EngineArgs, "create_engine_config", note_the_key_and_stop)
    first = key(wide())
    assert key(wide(), cache_tokens=2048) == first
    assert key(wide(), rank=1) != first
    assert key(wide(intermediate_size=256)) != first


def test_a_start_that_fails_late_frees_the_cache_while_its_error_is_held(wide, monkeypatch):
    held, construct = [], vllm.LLM.__init__

    def fail_at_the_end(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        held.extend(
            StorageWeakRef(tensor.untyped_storage()) for tensor in kv_tensors(Server._running)
        )
        raise torch.OutOfMemoryError("while capturing graphs")

    monkeypatch.setattr(vllm.LLM, "__init__", fail_at_the_end)
    with pytest.raises(VllmError) as caught:
        tiny.load(wide(), engine="vllm")
    gc.collect()
    assert "while capturing graphs" in str(caught.value)
    assert {storage.expired() for storage in held} == {True}


@pytest.mark.skipif(RELEASE < (0, 10, 2), reason="this release has no global graph pool")
def test_an_interrupted_engine_leaves_no_cache_graph_pool_or_lora_pointers(served, monkeypatch):
    """A CPU uses neither of the last two, so vLLM's own functions are called to make them."""
    from vllm.lora.ops.triton_ops.utils import _get_lora_a_ptr

    def interrupt(*_):
        raise KeyboardInterrupt

    handles = iter([(0, 1), (0, 2)])
    monkeypatch.setattr(
        type(current_platform), "graph_pool_handle", lambda _: next(handles), raising=False
    )
    monkeypatch.setattr(type(current_platform), "_global_graph_pool", None)
    first_pool, buffer = current_platform.get_global_graph_pool(), torch.zeros(1, 16, 64)
    _get_lora_a_ptr([buffer], buffer.device)
    held = [StorageWeakRef(tensor.untyped_storage()) for tensor in kv_tensors(server(served))]

    next(
        m for name, m in server(served).model.named_modules() if name.endswith("mlp")
    ).register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        served.fast_generate("a")
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)  # as a notebook keeps it

    assert {storage.expired() for storage in held} == {True}
    assert current_platform.get_global_graph_pool() != first_pool
    lower_rank = buffer[:, :8].view(-1).view(1, 8, 64)  # at the same address
    assert _get_lora_a_ptr([lower_rank], buffer.device)[1] == 8 * 64
