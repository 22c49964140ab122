"""Compiles every variant of the head's kernels for one architecture, and prints each one's use of memory as JSON.

Run as a script, without the interpreter: a failure in Triton's compiler can abort the process.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastgrpo.kernels import tiles_triton
from fastgrpo.kernels.transform import TILE_WIDTH

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def resources(kernel, capability, dtype, capped, aligned):
    constants = {"CAPPED": capped, "BACKWARD": dtype is not None, "BLOCK": TILE_WIDTH}
    tile = f"*{dtype or 'fp32'}"
    types = {
        "targets_ptr": "*i64",
        "probs_ptr": tile,
        "centred_ptr": tile,
        "width": "i32",
        "inner": "fp32",
        "outer": "fp32",
    }
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    # A launch specialises on pointers and integers that 16 divides. The last tile's width may not be one.
    attributes = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if name.endswith("_ptr") or (name == "width" and aligned)
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, attributes),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": tiles_triton.NUM_WARPS},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run([CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    return {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


if __name__ == "__main__":
    kernels = (tiles_triton.logprob_kernel, tiles_triton.kl_kernel)
    variants = itertools.product(kernels, ("fp16", "bf16", "fp32", None), (False, True), (False, True))
    print(json.dumps({f"{k.__name__} {rest}": resources(k, int(sys.argv[1]), *rest) for k, *rest in variants}))
