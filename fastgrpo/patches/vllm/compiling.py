"""Lets vLLM reuse the code that it compiled in an earlier run."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fastgrpo.patches import launch
from fastgrpo.patches.attributes import wrapped
from fastgrpo.patches.vllm.lookup import find
from fastgrpo.patches.vllm.options import Settings

# The method that computes a config's part of the key, under its earlier and its later name.
_KEY_METHODS = {"compute_hash", "compile_factors"}


@contextmanager
def with_a_lasting_key(folder: str, settings: Settings) -> Iterator[None]:
    """Keep the key of vLLM's compile cache the same from run to run.

    Start vLLM on `folder` inside the block. The key includes the folder's name, which is random,
    and in some releases the KV cache's size, which depends on the free memory. Neither changes the
    compiled code, so both are hidden while the key is computed.
    """
    config = hashlib.sha256(Path(folder, "config.json").read_bytes()).hexdigest()
    # Every rank's vLLM thinks that it is rank 0. Without the rank here, all would write code for
    # their GPU to one file.
    name = f"fastgrpo/{config}/{settings.device}/{settings.capability}/{launch.rank()}"

    def of_the_model(key: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        changes = {
            field: name
            for field, value in vars(model).items()
            if isinstance(value, str) and value == folder
        }
        return key(_changed(model, changes), *args, **kwargs)

    def of_the_cache(key: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
        return key(_changed(cache, {"kv_cache_memory_bytes": None}), *args, **kwargs)

    with ExitStack() as stack:
        for class_name, around in (("ModelConfig", of_the_model), ("CacheConfig", of_the_cache)):
            owner = find(class_name, "vllm.config")
            for method in vars(owner).keys() & _KEY_METHODS:
                stack.enter_context(wrapped(owner, method, around))
        yield


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    config = copy.copy(config)
    vars(config).update(changes)
    return config
