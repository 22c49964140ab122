"""Compiles a Triton launch for a GPU that need not be there, and reads what it costs from the machine code."""

import collections
import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
TYPES |= {torch.int32: "i32", torch.int64: "i64", torch.uint8: "u8", torch.bool: "u1"}


@dataclasses.dataclass
class Usage:
    kernel: str
    constants: dict
    warps: int
    registers: int  # for each thread
    spilled_bytes: int
    shared_bytes: int
    dots: int  # `tl.dot` in the source
    instructions: int
    loops: list  # For each innermost loop, how often each opcode stands in it. Every warp runs those in each round.


def compiled(kernel, args, capability, num_warps, enable_fp_fusion=True, **constants):
    given = dict(zip(kernel.arg_names, args, strict=False))
    # Unless told not to, a launch makes the integer 1 a constant, and notes the pointers and integers that 16 divides.
    special = {name: value for name, value in given.items() if name not in kernel.do_not_specialize}
    fixed = {name: value for name, value in special.items() if type(value) is int and value == 1}
    kinds = {
        name: f"*{TYPES[value.dtype]}"
        if torch.is_tensor(value)
        else "fp32"
        if isinstance(value, float)
        else "i32"
        for name, value in given.items()
        if name not in fixed
    }
    offsets = {
        name: x.storage_offset() * x.itemsize if torch.is_tensor(x) else x
        for name, x in special.items()
    }
    aligned = [
        kernel.arg_names.index(name)
        for name, x in offsets.items()
        if isinstance(x, int) and x % 16 == 0
    ]
    signature = {name: kinds.get(name, "constexpr") for name in kernel.arg_names}
    source = ASTSource(
        kernel, signature, constants | fixed, {(i,): [["tt.divisibility", 16]] for i in aligned}
    )
    options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def usage(kernel, args, capability, num_warps, *, disassemble=True, **constants):
    result = compiled(kernel, args, capability, num_warps, **constants)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(result.asm["cubin"])
        sizes = dict(
            re.findall(r"(REG|STACK|LOCAL):(\d+)", _run("cuobjdump", "-res-usage", cubin.name))
        )
        # The disassembler that comes with newer Triton no longer reads sm_70.
        listing = (
            _run("nvdisasm", "--print-code", cubin.name) if disassemble and capability >= 75 else ""
        )
    opcodes, loops = read_listing(listing)
    return Usage(
        kernel=kernel.__name__,
        constants=constants,
        warps=num_warps,
        registers=int(sizes["REG"]),
        spilled_bytes=int(sizes["STACK"]) + int(sizes["LOCAL"]),
        shared_bytes=result.metadata.shared,
        dots=result.asm["ttir"].count("tt.dot"),
        instructions=len(opcodes),
        loops=[dict(collections.Counter(loop).most_common()) for loop in loops],
    )


def read_listing(listing):
    """All opcodes, and those of each innermost loop. A loop runs from a label to a later branch back to it."""
    opcodes, labels, spans = [], {}, {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(
            r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)", line
        ):
            opcodes.append(instruction[1])
            target = re.search(r"`\((\.L\w+)\)", line)
            if (
                instruction[1] == "BRA"
                and target
                and labels.get(target[1], len(opcodes)) < len(opcodes) - 1
            ):
                spans[labels[target[1]]] = len(opcodes)
    innermost = [
        (a, b) for a, b in spans.items() if not any(a < c and d <= b for c, d in spans.items())
    ]
    return opcodes, [opcodes[start:stop] for start, stop in innermost]


def _run(tool, *arguments):
    return subprocess.run(
        [TOOLS / tool, *arguments], capture_output=True, text=True, check=True
    ).stdout
