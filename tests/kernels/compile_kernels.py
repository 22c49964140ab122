"""Compiles our kernels for one architecture, and prints each variant's use of memory as JSON.

The real launchers choose the variants, at real models' sizes, with each launch turned into a compilation.
Run as a script, without the interpreter: a failure in Triton's compiler can abort the process.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastgrpo.kernels import decode_triton, layers_triton, tiles_triton
from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.layers_torch import FourBit
from fastgrpo.kernels.transform import TILE_WIDTH, Transform

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int64: "i64", torch.uint8: "u8"}
USAGE = {}


def compile_launch(kernel, _grid, _output, *args, num_warps, **constants):
    given = dict(zip(kernel.arg_names, args, strict=False))
    kinds = {
        n: f"*{TYPES[v.dtype]}" if torch.is_tensor(v) else "fp32" if isinstance(v, float) else "i32"
        for n, v in given.items()
    }
    # A launch specialises on pointers and integers that 16 divides.
    aligned = [i for i, v in enumerate(args) if torch.is_tensor(v) or (isinstance(v, int) and v % 16 == 0)]
    compiled = triton.compile(
        ASTSource(
            kernel,
            {name: kinds.get(name, "constexpr") for name in kernel.arg_names},
            constants,
            {(index,): [["tt.divisibility", 16]] for index in aligned},
        ),
        target=GPUTarget("cuda", int(sys.argv[1]), 32),
        options={"num_warps": num_warps},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run([CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    sizes = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    name = f"{kernel.__name__} {list(kinds.values())} {constants} {aligned}"
    USAGE[name] = sizes | {
        "WARPS": num_warps,
        "SHARED": compiled.metadata.shared,
        "DOTS": compiled.asm["ttir"].count("tt.dot"),
    }


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def head():
    dtypes = (torch.float16, torch.bfloat16, torch.float32, None)
    for dtype, softcap, width in itertools.product(dtypes, (None, 30.0), (TILE_WIDTH, 1001)):
        logits, transform = empty(2, width), Transform(softcap=softcap)
        tiles_triton.logprob_tile(logits, empty(2, dtype=torch.int64), transform, dtype)
        tiles_triton.kl_tile(logits, logits, transform, dtype)


def layers(dtype, width, heads, key_heads, size, flag):
    x, weight, angles = empty(33, width, dtype=dtype), empty(width, dtype=dtype), empty(8, size, dtype=dtype)
    query, key = empty(8, heads, size, dtype=dtype), empty(8, key_heads, size, dtype=dtype)
    layers_triton.rms_norm(x, weight, 1e-6, 0.0)
    layers_triton.rms_norm_backward(x, x, weight, 1e-6, 0.0)
    layers_triton.rope(query, key, angles, angles, flag)
    layers_triton.glu(x, x, flag)
    layers_triton.glu_backward_(x, x, x, flag)
    codes, numbers = empty(2048, dtype=torch.uint8), empty(256)
    nested = (codes, 256, numbers, numbers, numbers) if dtype != torch.float32 else (numbers,)
    layers_triton.dequantise(FourBit(codes, numbers, 64, *nested), x)
    options = AttentionOptions(0.1, softcap=50.0 if flag else None)
    decode_triton.decode_attention(query, key, key, key, key, empty(4, 8, dtype=torch.int64), 0, options)


if __name__ == "__main__":
    tiles_triton.launch = layers_triton.launch = decode_triton.launch = compile_launch
    head()
    layers(torch.float16, 1536, 12, 2, 128, False)  # Qwen2.5-1.5B
    layers(torch.bfloat16, 8192, 32, 8, 64, False)
    layers(torch.float32, 256, 8, 4, 256, True)  # Gemma's heads
    print(json.dumps(USAGE))
