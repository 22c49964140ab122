"""Checks, without a GPU, whether the installed vLLM's kernels can run on a GPU architecture.

vLLM's LoRA and attention kernels use `tl.dot`, on which Triton's compiler can abort the process
below sm_80. So a subprocess calls vLLM's own launchers, with Triton made to compile for that
architecture and launch nothing.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from fastgrpo.patches.vllm.lookup import call_with, find, has_module, installed
from fastgrpo.patches.vllm.options import old_gpu_attention

_SHARED_MEMORY = {70: 96 * 1024, 75: 64 * 1024}
_MARK = "fastgrpo compiles "


@cache
def obstacle(capability: int) -> str | None:
    """Why the kernels cannot run on sm_`capability`, or None if they can."""
    built = built_architectures()
    # Machine code runs on the later GPUs of its own generation.
    has_code = any(other // 10 == capability // 10 and other <= capability for other in built)
    if built and not has_code:
        return f"it has no code for sm_{capability}"
    command = [sys.executable, "-m", __name__, str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    if process.returncode == 0:
        return None
    started = re.findall(f"{_MARK}(.+)", process.stdout)
    kernel = started[-1] if started else "Triton"
    cause = _cause_of_failure(process)
    return f"its {kernel} kernel does not compile for sm_{capability} ({cause[-160:]})"


def _cause_of_failure(process: subprocess.CompletedProcess[str]) -> str:
    lines = process.stderr.strip().splitlines() or [f"status {process.returncode}"]
    for line in lines:
        if re.search("Assertion|LLVM ERROR|error:", line):
            return line
    return lines[-1]


def built_architectures() -> set[int]:
    """The architectures that vLLM's CUDA operators were built for, by Triton's cuobjdump."""
    tool = installed("triton", "backends/nvidia/bin/cuobjdump")
    libraries = installed("vllm").glob("_C*.so")
    if not tool.exists():
        return set()
    architectures: set[int] = set()
    for path in libraries:
        listing = subprocess.run([tool, "-lelf", path], capture_output=True, text=True, check=False)
        architectures.update(int(number) for number in re.findall(r"\.sm_(\d+)", listing.stdout))
    return architectures


def _compile_only(capability: int) -> list[Any]:
    """Make Triton compile kernels without launching them. Returns the list that collects them."""
    import triton
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget

    kind = backends["nvidia"].driver
    kind.is_active = staticmethod(lambda: True)  # vLLM imports no Triton without a driver.
    driver = object.__new__(kind)  # Triton's own, without the constructor that loads CUDA
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: 0
    triton.runtime.driver.set_active(driver)

    run = triton.JITFunction.run
    compiled: list[Any] = []

    def compile_kernel(*args: Any, **kwargs: Any) -> None:
        kwargs["warmup"] = True
        compiled.append(run(*args, **kwargs))

    triton.JITFunction.run = compile_kernel
    return compiled


def _lora(operation: str, tokens: int) -> None:
    """Launch a LoRA kernel. Each release takes a subset of the keywords below."""
    width = 1536
    rank = 16
    a: Any = torch.zeros(1, 1, rank, width).half()
    b: Any = torch.zeros(1, 1, width, rank).half()
    wide = torch.zeros(tokens, width).half()
    narrow = torch.zeros(tokens, rank)
    ops = "vllm.lora.ops.triton_ops"
    if has_module(ops):  # In these releases, one launch handles all the slices of a fused layer.
        a = [a]
        b = [b]
        narrow = narrow[None]
    if has_module(f"{ops}.lora_{operation}_op"):
        launcher = find(f"_lora_{operation}", f"{ops}.lora_{operation}_op")
    else:
        launcher = find(
            f"_sgmv_{operation}", f"{ops}.sgmv_{operation}", f"vllm.lora.ops.sgmv_{operation}"
        )
    if operation == "shrink":
        inputs = wide
        output = narrow
    else:
        inputs = narrow
        output = wide
    indices = partial(torch.zeros, dtype=torch.int32)
    one = torch.ones(1, dtype=torch.long)
    call_with(
        launcher,
        inputs=inputs,
        output_tensor=output,
        lora_a_weights=a,
        lora_b_weights=b,
        scaling=1.0,
        add_inputs=True,
        b_seq_start_loc=one,
        seq_len_tensor=one,
        lora_indices_tensor=one,
        batches=1,
        max_seq_length=tokens,
        token_nums=tokens,
        token_lora_mapping=indices(tokens),
        token_indices_sorted_by_lora_ids=indices(tokens),
        num_tokens_per_lora=indices(2),
        lora_token_start_loc=indices(3),
        lora_ids=indices(2),
        no_lora_flag_cpu=torch.tensor([False]),
        num_active_loras=one,
    )


def _attention(tokens: int) -> None:
    query = torch.zeros(tokens, 12, 128).half()
    pages = torch.zeros(16, 16, 2, 128).half()
    indices = partial(torch.zeros, dtype=torch.int32)
    scale = torch.ones(1, 2)
    launcher = find(
        "unified_attention",
        "vllm.v1.attention.ops.triton_unified_attention",
        "vllm.attention.ops.triton_unified_attention",
    )
    call_with(
        launcher,
        q=query,
        k=pages,
        v=pages,
        out=query,
        cu_seqlens_q=indices(2),
        max_seqlen_q=tokens,
        seqused_k=indices(1),
        max_seqlen_k=256,
        softmax_scale=0.1,
        causal=True,
        window_size=(-1, -1),
        block_table=indices(1, 16),
        softcap=0.0,
        q_descale=None,
        k_descale=scale,
        v_descale=scale,
    )


def _main(capability: int) -> None:
    compiled = _compile_only(capability)
    launches: dict[str, Callable[[int], None]] = {
        f"LoRA {name}": partial(_lora, name) for name in ("shrink", "expand")
    }
    if old_gpu_attention() == "TRITON_ATTN":
        launches["attention"] = _attention
    for name, launch in launches.items():
        print(_MARK + name, flush=True)
        for tokens in (8, 256):  # vLLM uses other tile sizes for small batches.
            compiled.clear()
            launch(tokens)
            needed = max(kernel.metadata.shared for kernel in compiled)
            if needed > _SHARED_MEMORY.get(capability, needed):
                sys.exit(f"it needs {needed // 1024} KiB of shared memory")


if __name__ == "__main__":
    _main(int(sys.argv[1]))
