"""Starting, pausing and stopping vLLM."""

import dataclasses
import gc
import json
from pathlib import Path

import pytest
import torch
from jupyter_client.manager import run_kernel
from torch.multiprocessing.reductions import StorageWeakRef

from fastgrpo.engine.types import Request
from fastgrpo.patches.vllm import cache, peak
from fastgrpo.policy import memory
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import GREEDY, assert_greedy, finish
from tests.with_vllm import RELEASE
from tests.with_vllm.checks import assert_shared, in_plain_peft, kv_tensors, logprob_error, server


def test_dropping_the_model_frees_the_weights_and_the_cache(wide):
    model = tiny.load(wide(), engine="vllm")
    model.fast_generate("a")
    assert kv_tensors(server(model))
    held = [
        StorageWeakRef(tensor.untyped_storage())
        for tensor in (*model.parameters(), *kv_tensors(server(model)))
    ]
    del model
    gc.collect()
    gc.collect()  # The first runs the shutdown, which lets go of vLLM's own cycles.
    assert [storage.expired() for storage in held] == [True] * len(held)
    assert not torch.distributed.is_initialized()


def test_two_models_take_turns(served, wide, caplog):
    other = tiny.load(wide("qwen2"), engine="vllm").eval()
    for model in (other, served):
        assert logprob_error(model, model) < 1e-3
        assert_shared(model)
    assert caplog.text.count("starting vLLM again") == 1


def test_an_interrupted_call_leaves_nothing_behind(served):
    def interrupt(*_):
        raise KeyboardInterrupt

    next(
        m for name, m in server(served).model.named_modules() if name.endswith("mlp")
    ).register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        served.fast_generate(["a", "b", "c"])
    assert logprob_error(served, served) < 1e-3


def test_the_cache_has_the_planned_size_and_rows_wait_for_room(wide, monkeypatch):
    token_bytes = 2 * 2 * 2 * 32 * 4
    monkeypatch.setattr(memory, "cache_bytes", lambda *_: 256 * token_bytes)
    model = tiny.load(wide(), engine="vllm", gpu_memory_utilization=0.5).eval()
    storages = [tensor.untyped_storage() for tensor in kv_tensors(server(model))]
    allocated = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert 256 * token_bytes <= allocated <= 320 * token_bytes
    assert logprob_error(model, model) < 1e-3

    monkeypatch.setattr(memory, "cache_bytes", lambda *_: 100 * token_bytes)
    with pytest.raises(RuntimeError, match=r"KV cache of 100 tokens.*Lower max_seq_length"):
        tiny.load(wide(), engine="vllm", gpu_memory_utilization=0.5)


@pytest.mark.skipif(
    RELEASE < (0, 10) and not torch.cuda.is_available(), reason="its CPU worker cannot be paused"
)
def test_the_engine_goes_on_after_its_cache_is_released(served):
    """On a CPU the scheduler and the executor go through their steps, and the worker frees nothing."""
    running = server(served)
    running.settings = dataclasses.replace(running.settings, releases_cache=True)
    for _ in range(3):
        assert logprob_error(served, served) < 1e-3
        assert running.llm.llm_engine.is_sleeping()
    assert_shared(served)


@pytest.mark.skipif(
    RELEASE < (0, 10) and not torch.cuda.is_available(), reason="its CPU worker cannot be paused"
)
def test_the_cache_stays_awake_through_an_update_and_rows_go_on_under_the_new_adapter(served):
    running, prompt = server(served), tuple(range(5, 40))
    running.settings = dataclasses.replace(running.settings, releases_cache=True)
    with AutoEngine(Policy.of(served)) as engine:
        engine.submit(Request(0, prompt, GREEDY, "a"))
        while len(early := tuple(engine.rows[0].token_ids)) < 3:
            engine.step()
        engine.pause()
        tiny.warm_up(served, seed=7)
        engine.weights_changed()
        assert (engine.held_bytes, running.llm.llm_engine.is_sleeping()) == (
            running.settings.cache_bytes,
            False,
        )
        whole = finish(engine)[0]
    rest = dataclasses.replace(
        whole, token_ids=whole.token_ids[len(early) :], logprobs=whole.logprobs[len(early) :]
    )
    assert_greedy(served, prompt + early, rest, 20 - len(early))
    assert (engine.held_bytes, running.llm.llm_engine.is_sleeping()) == (0, True)


@pytest.mark.skipif(RELEASE < (0, 10), reason="its CPU worker cannot be paused")
def test_on_a_gpu_the_release_waits_for_the_last_step_and_lowers_the_memory_reported(
    served, monkeypatch
):
    """torch's counts and the pool's one allocation are made up, since a CPU has neither."""
    from vllm.device_allocator.cumem import AllocationData

    llm, gpu, was_sleeping, counted = server(served).llm, torch.device("cuda", 0), [], [700]
    with monkeypatch.context() as patch:
        patch.setattr(
            torch.cuda, "synchronize", lambda _: was_sleeping.append(llm.llm_engine.is_sleeping())
        )
        patch.setattr(torch.cuda, "memory_allocated", lambda _: counted[0])
        patch.setattr(torch.cuda, "max_memory_allocated", lambda _: counted[-1])
        patch.setattr(
            cache, "_allocations", lambda: {1: AllocationData((0, 600, 1, 2), "kv_cache")}
        )
        patch.setattr(peak, "_peak_on", {0: peak.Peak(0)}.get)
        cache.release(llm, gpu)
        assert was_sleeping == [False]
        counted.append(700 + 900)
        assert memory.used_bytes(gpu) == 100 + 900
        cache.restore(llm, gpu)
        counted.append(700 + 950)
        assert memory.used_bytes(gpu) == 700 + 950


def test_only_the_cache_goes_into_the_pool_that_sleep_releases():
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = object.__new__(CuMemAllocator)
    with cache.only_the_cache_pooled():
        for_weights, for_cache = (
            allocator.use_memory_pool(tag=tag) for tag in ("weights", "kv_cache")
        )
    assert (
        type(for_cache) is type(allocator.use_memory_pool(tag="weights")) is not type(for_weights)
    )


@pytest.mark.slow
def test_a_notebook_runs_its_loading_cell_again(wide):
    cell = f"""
model, tokenizer = FastModel.from_pretrained({wide()!r}, 128, "float32", load_in_4bit=True, engine="vllm")
model = FastModel.get_peft_model(model, r=4)
model.fast_generate("a b")
"""
    count = """
gc.collect()
storages = [x.untyped_storage() for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and not x.is_meta]
print(sum({s.data_ptr(): s.nbytes() for s in storages}.values()))
del storages
"""
    with run_kernel(cwd=str(Path(__file__).parents[2])) as kernel:

        def run(code):
            messages = []
            reply = kernel.execute_interactive(code, timeout=300, output_hook=messages.append)[
                "content"
            ]
            assert reply["status"] == "ok", reply["evalue"]
            return "".join(
                m["content"]["text"] for m in messages if m["content"].get("name") == "stdout"
            )

        run(
            "import gc, torch, tests.conftest, tests.with_vllm.conftest\nfrom fastgrpo import FastModel"
        )
        sizes = [(run(cell), json.loads(run(count)))[1] for _ in range(3)]
        run("del model")
        run("gc.collect()")
        assert max(sizes) < 1.01 * sizes[0]
        assert json.loads(run(count)) < 0.05 * sizes[0]


def test_after_running_out_of_memory_it_starts_again_with_fewer_rows(
    served, wide, tmp_path, caplog
):
    def fail(*_):
        raise torch.OutOfMemoryError

    first = server(served)
    next(
        module for name, module in first.model.named_modules() if name.endswith("mlp")
    ).register_forward_hook(fail)
    assert logprob_error(served, in_plain_peft(served, wide(), tmp_path)) < 1e-3
    assert "3 rows at a time" in caplog.text
    assert server(served) is not first
