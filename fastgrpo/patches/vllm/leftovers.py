"""Clears what a vLLM that has stopped, or has failed to start, leaves in the process."""

import re
import traceback

from torch import nn

from fastgrpo.patches.vllm.lookup import find, imported_modules


def clear_frames(error: BaseException | None) -> None:
    """Clear the local variables in an error's tracebacks, which would keep the KV cache alive."""
    waiting = [error]
    seen = set()
    while waiting:
        error = waiting.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        waiting += [error.__cause__, error.__context__]


def empty(model: nn.Module) -> None:
    """Remove the tensors from vLLM's modules, which its global caches and compiler keep alive."""
    for module in list(model.modules()):
        module._parameters.clear()
        for name in list(vars(module)):
            if re.search("lora|punica|kv_cache$|cpu_linear", name):
                del vars(module)[name]


def clear_globals() -> None:
    """Reset vLLM's global caches, which the next engine in this process would inherit."""
    for module in imported_modules():
        for name, value in list(vars(module).items()):
            # The LoRA kernels remember strides by a buffer's address, where the next engine may
            # have another shape.
            if name.endswith("_PTR_DICT") and isinstance(value, dict):
                value.clear()
            elif name.endswith("GraphWrapper") and hasattr(value, "clear_all_graphs"):
                value.clear_all_graphs()
    # Capturing into a memory pool fails once all of its graphs have gone.
    platform = type(find("current_platform", "vllm.platforms"))
    if getattr(platform, "_global_graph_pool", None) is not None:
        platform._global_graph_pool = None
