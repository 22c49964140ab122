"""Releases vLLM's KV cache between rollouts, and nothing else.

vLLM's sleep unmaps all that its own memory pool holds, weights included. So the weights are kept out of that pool.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.vllm.lookup import engine_arguments, find
from fastgrpo.patches.vllm.peak import peak_on

_CACHE = "kv_cache"


def can_release(device: torch.device) -> bool:
    allocator_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    return (
        device.type == "cuda"
        and "enable_sleep_mode" in engine_arguments()
        and "expandable_segments:True" not in allocator_settings
        and _from_cumem("cumem_available")
        and not _allocations()  # The pool serves one engine, and an earlier one may not have left it.
    )


@contextmanager
def only_the_cache_pooled() -> Iterator[None]:
    """Start vLLM inside the block."""
    allocator = _from_cumem("CuMemAllocator")
    use_memory_pool = allocator.use_memory_pool

    def for_the_cache(self: Any, tag: str | None = None) -> AbstractContextManager[None]:
        return use_memory_pool(self, tag) if tag == _CACHE else nullcontext()

    with replaced(allocator, use_memory_pool=for_the_cache):
        yield
    if tags := {allocation.tag for allocation in _allocations().values()} - {_CACHE}:
        raise ValueError(f"its memory pool holds {tags} beside the KV cache, so sleeping would release those too")


def release(llm: Any, device: torch.device) -> None:
    """`release_kv_cache_memory` would say it better, but refuses an in-process engine that has just generated."""
    wait_for_the_last_step(device)
    llm.sleep(level=1)
    _count_as_released(device, sum(allocation.handle[1] for allocation in _allocations().values()))


def restore(llm: Any, device: torch.device) -> None:
    torch.cuda.empty_cache()  # The pool cannot use what torch keeps from the update.
    _count_as_released(device, 0)
    llm.wake_up()


def wait_for_the_last_step(device: torch.device) -> None:
    """vLLM launches a step ahead of the one that it reports, and some releases unmap the cache without waiting."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _count_as_released(device: torch.device, size: int) -> None:
    if device.type == "cuda":
        peak_on(device).set_released(size)


def drop_pool() -> None:
    """Call it once the engine's tensors are gone. A pool keeps their memory for as long as it lives."""
    allocator = _from_cumem("CuMemAllocator").instance
    if allocator is None:
        return
    if hasattr(allocator, "release_pools"):  # vLLM's shutdown calls it, but an engine that failed to start has none.
        allocator.release_pools()
        return
    callbacks = [callback for _, callback in allocator.allocator_and_pools.values()]
    allocator.allocator_and_pools.clear()
    gc.collect()
    torch.cuda.empty_cache()
    del callbacks  # Only now, since a pool frees its memory through its callback.
    if _allocations():  # Older torch never frees a pool, but its memory can be unmapped.
        allocator.sleep(offload_tags=())


def _allocations() -> dict[int, Any]:
    return getattr(_from_cumem("CuMemAllocator").instance, "pointer_to_data", {})


def _from_cumem(name: str) -> Any:
    return find(name, "vllm.device_allocator.cumem")
