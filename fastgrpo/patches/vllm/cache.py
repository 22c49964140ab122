"""Frees vLLM's KV cache between rollouts, while the weights stay on the GPU.

vLLM's sleep mode unmaps everything in its memory pool, so the weights have to be kept out of that pool.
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
    allocator_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get(
        "PYTORCH_ALLOC_CONF", ""
    )
    return (
        device.type == "cuda"
        and "enable_sleep_mode" in engine_arguments()
        and "expandable_segments:True" not in allocator_settings
        and _from_cumem("cumem_available")
        and not _allocations()  # The pool serves one engine, and an earlier engine may still hold memory in it.
    )


@contextmanager
def only_the_cache_pooled() -> Iterator[None]:
    """Start vLLM inside the block, so that it allocates only the KV cache from its memory pool."""
    allocator = _from_cumem("CuMemAllocator")
    use_memory_pool = allocator.use_memory_pool

    def for_the_cache(self: Any, tag: str | None = None) -> AbstractContextManager[None]:
        return use_memory_pool(self, tag) if tag == _CACHE else nullcontext()

    with replaced(allocator, use_memory_pool=for_the_cache):
        yield
    if tags := {allocation.tag for allocation in _allocations().values()} - {_CACHE}:
        raise ValueError(
            f"its memory pool holds {tags} beside the KV cache, so sleeping would release those too"
        )


def release(llm: Any, device: torch.device) -> None:
    """Free the cache by sleeping. vLLM's `release_kv_cache_memory` refuses an in-process engine that has just run."""
    wait_for_the_last_step(device)
    llm.sleep(level=1)
    _count_as_released(device, sum(allocation.handle[1] for allocation in _allocations().values()))


def restore(llm: Any, device: torch.device) -> None:
    torch.cuda.empty_cache()  # vLLM's pool cannot use the memory that torch has cached during training.
    _count_as_released(device, 0)
    llm.wake_up()


def wait_for_the_last_step(device: torch.device) -> None:
    """Wait for the GPU. vLLM runs one engine step ahead, and some releases unmap the cache without waiting for it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _count_as_released(device: torch.device, size: int) -> None:
    if device.type == "cuda":
        peak_on(device).set_released(size)


def drop_pool() -> None:
    """Free vLLM's memory pool, once the engine's tensors are gone. Until then, the pool keeps their memory."""
    allocator = _from_cumem("CuMemAllocator").instance
    if allocator is None:
        return
    if hasattr(
        allocator, "release_pools"
    ):  # vLLM's shutdown calls it, but an engine that failed to start has none.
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
