"""Frees vLLM's KV cache between rollouts, while the weights stay on the GPU.

vLLM's sleep mode unmaps everything in its memory pool, so the weights must stay out of it.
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
    variables = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    allocator_settings = "".join(os.environ.get(name, "") for name in variables)
    return (
        device.type == "cuda"
        and "enable_sleep_mode" in engine_arguments()
        and "expandable_segments:True" not in allocator_settings
        and _from_cumem("cumem_available")
        # The pool serves one engine, and an earlier engine may still hold memory in it.
        and not _allocations()
    )


@contextmanager
def only_the_cache_pooled() -> Iterator[None]:
    """Start vLLM inside the block, so that it allocates only the KV cache from its memory pool."""
    allocator = _from_cumem("CuMemAllocator")
    use_memory_pool = allocator.use_memory_pool

    def for_the_cache(self: Any, tag: str | None = None) -> AbstractContextManager[None]:
        if tag == _CACHE:
            return use_memory_pool(self, tag)
        return nullcontext()

    with replaced(allocator, use_memory_pool=for_the_cache):
        yield
    other_tags = {allocation.tag for allocation in _allocations().values()} - {_CACHE}
    if other_tags:
        raise ValueError(
            f"its memory pool holds {other_tags} beside the KV cache, "
            "so sleeping would release those too"
        )


def release(llm: Any, device: torch.device) -> None:
    """Free the cache by putting vLLM to sleep.

    vLLM's `release_kv_cache_memory` refuses an in-process engine that has just run.
    """
    wait_for_the_last_step(device)
    llm.sleep(level=1)
    size = sum(allocation.handle[1] for allocation in _allocations().values())
    _count_as_released(device, size)


def restore(llm: Any, device: torch.device) -> None:
    # vLLM's pool cannot use the memory that torch has cached during training.
    torch.cuda.empty_cache()
    _count_as_released(device, 0)
    llm.wake_up()


def wait_for_the_last_step(device: torch.device) -> None:
    """vLLM runs one step ahead, and some releases unmap the cache without waiting for that step."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _count_as_released(device: torch.device, size: int) -> None:
    if device.type == "cuda":
        peak_on(device).set_released(size)


def drop_pool() -> None:
    """Free vLLM's memory pool once the engine's tensors are gone, or it would keep their memory."""
    allocator = _from_cumem("CuMemAllocator").instance
    if allocator is None:
        return
    # vLLM's shutdown calls this, but an engine that failed to start is never shut down.
    if hasattr(allocator, "release_pools"):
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
