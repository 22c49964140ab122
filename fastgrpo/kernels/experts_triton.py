"""The experts' product for decoding. `experts_torch` documents the arguments and the result.

A program takes some outputs of one expert, and multiplies a tile of that expert's rows by each
piece of weight that it reads. It finds those rows in a tensor, so the host never learns the
routing, and a CUDA graph can replay the launch. 4-bit weights are read as they are stored.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.cards import card_of
from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.kernels.launching import launch

_COLUMNS = 32  # of each load. Two loads make one block of NF4.
_MOST_SUMMED_ROWS = 8  # Without tensor cores, more would not fit in registers.
_FEWEST_DOT_ROWS = 16
_MOST_DOT_ROWS = 64


@triton.jit
def _add_product(total: tl.tensor, x: tl.tensor, weight: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`x` is [rows, columns] and `weight` [outputs, columns].

    Without `DOT`, the caller sums the columns at the end.
    """
    if DOT:
        # With the weight on the left, the warps divide it among them, so each unpacks only a part.
        total = tl.dot(weight.to(x.dtype), tl.trans(x), total)
    else:
        total += x.to(tl.float32)[:, None, :] * weight.to(tl.float32)[None, :, :]
    return total


@triton.jit
def experts_kernel(
    x_ptr: tl.tensor,
    starts_ptr: tl.tensor,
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
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    output = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    is_output = output < OUTPUTS
    column = tl.arange(0, COLUMNS)[None, :]
    weight_ptr += expert * expert_stride + output[:, None] * output_stride
    scales_ptr += (expert * OUTPUTS + output[:, None]) * (INPUTS // BLOCK)

    first_row = tl.load(starts_ptr + expert)
    end = tl.load(starts_ptr + expert + 1)
    while first_row < end:
        row = first_row + tl.arange(0, ROWS)[:, None]
        is_row = row < end
        inputs_ptr = x_ptr + row * INPUTS
        total = tl.zeros((WIDTH, ROWS) if DOT else (ROWS, WIDTH, COLUMNS), tl.float32)
        # A pipeline would take every look-up of a 4-bit value through shared memory.
        for start in tl.range(0, INPUTS, BLOCK, num_stages=1 if PACKED else None):
            if PACKED:  # A column is one byte, and a round takes one block of each output.
                byte = tl.load(weight_ptr + start // 2 + column, mask=is_output[:, None], other=0)
                byte = byte.to(tl.int32)
                scale = tl.load(scales_ptr + start // BLOCK, mask=is_output[:, None], other=0.0)
                scale = scale.to(tl.float32)
                even = tl.load(inputs_ptr + start + 2 * column, mask=is_row, other=0.0)
                odd = tl.load(inputs_ptr + start + 2 * column + 1, mask=is_row, other=0.0)
                total = _add_product(total, even, tl.load(values_ptr + (byte >> 4)) * scale, DOT)
                total = _add_product(total, odd, tl.load(values_ptr + (byte & 15)) * scale, DOT)
            else:
                is_input = start + column < INPUTS
                place = weight_ptr + (start + column) * input_stride
                weight = tl.load(place, mask=is_output[:, None] & is_input, other=0.0)
                x = tl.load(inputs_ptr + start + column, mask=is_row & is_input, other=0.0)
                total = _add_product(total, x, weight, DOT)
        result = tl.trans(total) if DOT else tl.sum(total, 2)
        is_result = is_row & is_output[None, :]
        tl.store(out_ptr + row * OUTPUTS + output[None, :], result, mask=is_result)
        first_row += ROWS


def sorted_product(x: Tensor, matrices: Stacked, starts: Tensor) -> Tensor:
    experts, outputs, inputs = matrices.shape
    weight, scales, values = matrices
    is_packed = scales is not None
    out = x.new_empty(len(x), outputs)
    if is_packed:
        block = matrices.block
        columns = block // 2
    else:
        block = columns = _COLUMNS
        scales = values = out  # They are not read.

    # Most experts get at most twice their share of the rows. One that gets more is read again for
    # each further tile.
    rows = triton.next_power_of_2(triton.cdiv(2 * len(x), experts))
    on_tensor_cores = card_of(x.device).multiplies_on_tensor_cores(x.dtype)
    if on_tensor_cores:
        rows = min(max(rows, _FEWEST_DOT_ROWS), _MOST_DOT_ROWS)
        width = 64
    else:
        rows = min(rows, _MOST_SUMMED_ROWS)
        width = 32
    launch(
        experts_kernel,
        (triton.cdiv(outputs, width), experts),
        out,
        x.contiguous(),
        starts,
        weight,
        scales,
        values,
        out,
        *weight.stride(),
        OUTPUTS=outputs,
        INPUTS=inputs,
        PACKED=is_packed,
        DOT=on_tensor_cores,
        ROWS=rows,
        WIDTH=width,
        BLOCK=block,
        COLUMNS=columns,
        num_warps=8 if is_packed and rows == _MOST_DOT_ROWS else 4,  # Or Triton 3.6 would spill.
    )
    return out
