"""Checks and times each kernel, forward and backward, against plain torch and against Liger's."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PretrainedConfig

from fastgrpo.bench.counter import Counter
from fastgrpo.bench.meter import median_seconds
from fastgrpo.bench.work import GROUP_SIZE, RANK
from fastgrpo.kernels import chunked_kl, fused_logprob, layers, sampling_torch
from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.backends import decode_code, sampling_code
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.kernels.lora import Projection, lora_mlp
from fastgrpo.patches.architecture import head_size

TOKENS = 1024
_REPEATS = 3
Functions = dict[str, Callable[..., Tensor]]  # each library's implementation of one kernel


class ParityError(RuntimeError):
    """A kernel's result is not that of plain torch."""


def measure(
    config: PretrainedConfig, device: torch.device, dtype: torch.dtype
) -> list[dict[str, Any]]:
    """Times each kernel. Raises `ParityError` first if its values or gradients differ from plain torch's."""
    rows = []
    for kernel, inputs, functions in _kernels(config.get_text_config(), device, dtype):
        expected = _results(functions["torch"], inputs)
        for contender, function in functions.items():
            pairs = zip(_results(function, inputs), expected, strict=True)
            difference = max(
                ((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs
            )
            if contender == "fastgrpo" and not difference < max(1e-3, 16 * torch.finfo(dtype).eps):
                raise ParityError(
                    f"{kernel} differs from plain torch by {difference:.1e}. Run `fastgrpo doctor`."
                )
            with Counter(device.type) as counter:
                _results(function, inputs, keep=False)
            seconds = median_seconds(partial(_results, function, inputs, keep=False), _REPEATS)
            rows.append(
                {"kernel": kernel, "contender": contender, "seconds": seconds}
                | {"peak_bytes": counter.peak_bytes, "difference": difference}
            )
    return rows


def _results(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], *, keep: bool = True
) -> list[Tensor]:
    output = function(*inputs)
    trained = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(output, trained, output.detach().cos()) if trained else ()
    return [x.detach().float() for x in (output, *gradients)] if keep else []


def _kernels(
    config: Any, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, list[Tensor], Functions]]:
    generator = torch.Generator(device).manual_seed(0)
    width, inner = (
        config.hidden_size,
        getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
    )
    heads = config.num_attention_heads
    key_heads, size = getattr(config, "num_key_value_heads", heads), head_size(config)
    has_liger = device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    liger: Any = (
        importlib.import_module("liger_kernel.transformers.functional") if has_liger else None
    )

    def randn(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype) * scale

    def trained(*shape: int) -> Tensor:
        return randn(*shape).requires_grad_()

    head, reference = randn(config.vocab_size, width, scale=width**-0.5), randn(TOKENS, width)
    targets = torch.randint(config.vocab_size, (TOKENS,), generator=generator, device=device)

    def log_softmax(hidden: Tensor) -> Tensor:
        return (hidden @ head.T).float().log_softmax(1)

    yield (
        "log-prob",
        [trained(TOKENS, width)],
        {
            "fastgrpo": lambda x: fused_logprob(x, head, targets)[0],
            "torch": lambda x: log_softmax(x).gather(1, targets[:, None])[:, 0],
        },
    )
    yield (
        "KL",
        [trained(TOKENS, width)],
        {
            "fastgrpo": lambda x: chunked_kl(x, reference, head),
            "torch": lambda x: F.kl_div(
                log_softmax(reference), log_softmax(x), reduction="none", log_target=True
            ).sum(1),
        },
    )

    gain = randn(width)
    yield (
        "RMSNorm",
        [trained(TOKENS, width)],
        {
            "fastgrpo": lambda x: layers.rms_norm(x, gain, 1e-6),
            "torch": lambda x: (
                gain
                * (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(dtype)
            ),
            **({"liger": lambda x: liger.liger_rms_norm(x, gain, 1e-6)} if liger else {}),
        },
    )

    angles = randn(1, TOKENS, size // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: Tensor) -> Tensor:
        return x * cos + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin

    yield (
        "RoPE",
        [trained(1, TOKENS, count, size) for count in (heads, key_heads)],
        {
            "fastgrpo": lambda q, k: torch.cat(
                layers.rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin), 1
            ),
            "torch": lambda q, k: torch.cat(
                [rotated(q.transpose(1, 2)), rotated(k.transpose(1, 2))], 1
            ),
        },
    )
    yield (
        "SwiGLU",
        [trained(TOKENS, inner), trained(TOKENS, inner)],
        {
            "fastgrpo": lambda g, u: layers.glu(g, u, gelu=False),
            "torch": lambda g, u: F.silu(g) * u,
        },
    )

    shapes = [(inner, width), (inner, width), (width, inner)]
    weights = [randn(*shape, scale=shape[1] ** -0.5) for shape in shapes]
    adapters = [
        randn(*s, scale=0.1 * s[1] ** -0.5).requires_grad_()
        for n, k in shapes
        for s in ((RANK, k), (n, RANK))
    ]
    gate, up, down = (
        Projection(weight, None, (len(weight), weight.shape[1]), a, b, 1.0)
        for weight, a, b in zip(weights, adapters[::2], adapters[1::2], strict=True)
    )

    def plain(index: int, x: Tensor) -> Tensor:
        return x @ weights[index].T + x @ adapters[2 * index].T @ adapters[2 * index + 1].T

    yield (
        "LoRA MLP",
        [trained(TOKENS, width), *adapters],
        {
            "fastgrpo": lambda x, *_: lora_mlp(x, gate, up, down, gelu=False),
            "torch": lambda x, *_: plain(2, F.silu(plain(0, x)) * plain(1, x)),
        },
    )
    yield _decode_attention(randn, heads, key_heads, size)

    sampler, filters = sampling_code(device, dtype), sampling_torch.Filters(top_p=0.9)
    uniforms = torch.linspace(0.1, 0.9, GROUP_SIZE, dtype=torch.float64, device=device)
    yield (
        "sampler with top-p",
        [randn(GROUP_SIZE, config.vocab_size, scale=6)],
        {
            "fastgrpo": lambda logits: sampler.sample(logits, filters, uniforms, None)[1],
            "torch": lambda logits: sampling_torch.sample(logits, filters, uniforms, None)[1],
        },
    )


def _decode_attention(
    randn: Callable[..., Tensor], heads: int, key_heads: int, size: int
) -> tuple[str, list[Tensor], Functions]:
    """Half of each sequence is the group's prompt. Our kernel shares it, and plain torch gets a copy per sequence."""
    half, options = TOKENS // 2, AttentionOptions(size**-0.5)
    cache = randn(2, (GROUP_SIZE + 1) * half, key_heads, size)
    prompt, own = cache[:, None, :half], cache[:, half:].unflatten(1, (GROUP_SIZE, half))
    keys, values = torch.cat([prompt.expand_as(own), own], 2).transpose(2, 3).contiguous()
    rows = torch.tensor(
        [[0, half, (row + 1) * half, TOKENS - 1] for row in range(GROUP_SIZE)], device=cache.device
    )
    table = torch.arange(cache.shape[1], dtype=torch.int32, device=cache.device)
    contexts = Contexts(table, rows.T.contiguous(), TOKENS)
    code, (key, value) = decode_code(cache.device, cache.dtype), own[:, :, -1].clone()
    return (
        "decode attention",
        [randn(GROUP_SIZE, heads, size)],
        {
            "fastgrpo": lambda q: code.decode_attention(q, key, value, *cache, contexts, options),
            "torch": lambda q: F.scaled_dot_product_attention(
                q[:, :, None], keys, values, enable_gqa=True
            )[:, :, 0],
        },
    )
