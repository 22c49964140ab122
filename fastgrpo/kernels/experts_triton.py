"""The experts' product for decoding. `experts_torch` documents the arguments and the result.

Each program reads its row's expert from a tensor, so the host never learns the routing, and a CUDA graph can replay
the launch. 4-bit weights are read as they are stored. Neighbouring programs work on the same outputs of different rows,
so rows that chose the same expert find its weights in the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.kernels.launching import Cost, launch

_OUTPUTS, _INPUTS = 64, 64  # of a program's tile


@triton.jit
def experts_kernel(
    x_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    expert_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PACKED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    expert, inside, column = tl.load(experts_ptr + row), output[:, None] < OUTPUTS, tl.arange(0, COLUMNS)[None, :]
    weight_ptr += expert * expert_stride + output[:, None] * output_stride
    x_ptr += row * INPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        if PACKED:  # A column is one byte, and the tile is one block of each output.
            byte = tl.load(weight_ptr + start // 2 + column, mask=inside, other=0).to(tl.int32)
            block = (expert * OUTPUTS + output[:, None]) * (INPUTS // BLOCK) + start // BLOCK
            first = tl.load(values_ptr + (byte >> 4)) * tl.load(x_ptr + start + 2 * column).to(tl.float32)
            second = tl.load(values_ptr + (byte & 15)) * tl.load(x_ptr + start + 2 * column + 1).to(tl.float32)
            total += (first + second) * tl.load(scales_ptr + block, mask=inside, other=0.0).to(tl.float32)
        else:
            is_input = start + column < INPUTS
            weight = tl.load(weight_ptr + (start + column) * input_stride, mask=inside & is_input, other=0.0)
            total += weight.to(tl.float32) * tl.load(x_ptr + start + column, mask=is_input, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * OUTPUTS + output, tl.sum(total, 1), mask=output < OUTPUTS)


def indexed_product(x: Tensor, matrices: Stacked, experts: Tensor) -> Tensor:
    (_, outputs, inputs), (weight, scales, values), is_packed = matrices.shape, matrices, matrices.scales is not None
    out, rows = x.new_empty(len(x), outputs), min(_OUTPUTS, triton.next_power_of_2(outputs))
    block = matrices.block if is_packed else min(_INPUTS, triton.next_power_of_2(inputs))
    launch(
        experts_kernel, (len(x), triton.cdiv(outputs, rows)), out,
        x.contiguous(), experts, weight, scales if is_packed else out, values if is_packed else out, out,
        *weight.stride(),
        OUTPUTS=outputs, INPUTS=inputs, PACKED=is_packed, ROWS=rows, BLOCK=block, COLUMNS=block // (1 + is_packed),
        num_warps=4 if is_packed else 8, cost=Cost((x, out, weight[: len(x)]), 2 * out.numel() * inputs),
    )  # fmt: skip
    return out
