"""The textbook formulas in fp64, over whole logits, and the comparisons that the kernels' tests share."""

import torch

from tests.device import DEVICE

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OPTIONS = [
    {},
    {"temperature": 0.6},
    {"softcap": 5.0},
    {"logit_scale": 0.4, "softcap": 3.0, "temperature": 1.3},
]
# The relative error allowed in each row of a gradient. In half precision it is rounded twice, as a tile and as a
# result, and Triton's interpreter truncates bf16 where a GPU rounds.
GRADIENT_ERROR = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape) * scale).to(DEVICE, dtype)


def exact(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_(tensor.requires_grad)


def log_softmax(hidden, weight, bias=None, logit_scale=1.0, softcap=None, temperature=1.0):
    logits = torch.nn.functional.linear(hidden, weight, bias) * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return (logits / temperature).log_softmax(-1)


def gradients(output, upstream, tensors):
    return torch.autograd.grad(
        output, [t for t in tensors if t is not None and t.requires_grad], upstream.to(output)
    )


def assert_rows_close(actual, expected, tolerance):
    """Each row by its own size, so that a large row cannot hide a wrong small one."""
    errors = (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance, errors
