"""Checks and times each kernel, forward and backward, against plain torch and against Liger's."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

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


class ParityError(RuntimeError):
    """A kernel's result is not that of plain torch."""


class _Case(NamedTuple):
    kernel: str
    inputs: list[Tensor]
    functions: dict[str, Callable[..., Tensor]]  # each library's version of the kernel


def measure(
    config: PretrainedConfig, device: torch.device, dtype: torch.dtype
) -> list[dict[str, Any]]:
    """Times each kernel. Raises `ParityError` if its values or gradients differ from torch's."""
    tolerance = max(1e-3, 16 * torch.finfo(dtype).eps)
    rows = []
    for kernel, inputs, functions in _Cases(config.get_text_config(), device, dtype):
        expected = _results(functions["torch"], inputs)
        for contender, function in functions.items():
            difference = _largest_difference(_results(function, inputs), expected)
            if contender == "fastgrpo" and not difference < tolerance:
                raise ParityError(
                    f"{kernel} differs from plain torch by {difference:.1e}. Run `fastgrpo doctor`."
                )
            run = partial(_forward_and_backward, function, inputs)
            with Counter(device.type) as counter:
                run()
            row = {
                "kernel": kernel,
                "contender": contender,
                "seconds": median_seconds(run, _REPEATS),
                "peak_bytes": counter.peak_bytes,
                "difference": difference,
            }
            rows.append(row)
    return rows


def _forward_and_backward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The output, and the gradient of each input that needs one."""
    output = function(*inputs)
    trained = [x for x in inputs if x.requires_grad]
    if not trained:
        return [output]
    return [output, *torch.autograd.grad(output, trained, output.detach().cos())]


def _results(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().float() for x in _forward_and_backward(function, inputs)]


def _largest_difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


class _Cases:
    """Makes each kernel's case in turn, with random inputs at a model's sizes."""

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator(device).manual_seed(0)
        self._vocabulary = config.vocab_size
        self._width = config.hidden_size
        self._inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        self._heads = config.num_attention_heads
        self._key_heads = getattr(config, "num_key_value_heads", self._heads)
        self._head_size = head_size(config)

    def __iter__(self) -> Iterator[_Case]:
        yield from self._logprob_and_kl()
        yield self._rms_norm()
        yield self._rope()
        yield self._swiglu()
        yield self._lora_mlp()
        yield self._decode_attention()
        yield self._sampler()

    def _randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        x = torch.randn(shape, generator=self._generator, device=self._device, dtype=self._dtype)
        return x * scale

    def _trained(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._randn(*shape, scale=scale).requires_grad_()

    def _logprob_and_kl(self) -> Iterator[_Case]:
        width = self._width
        head = self._randn(self._vocabulary, width, scale=width**-0.5)
        reference = self._randn(TOKENS, width)
        targets = torch.randint(
            self._vocabulary, (TOKENS,), generator=self._generator, device=self._device
        )

        def log_softmax(hidden: Tensor) -> Tensor:
            return (hidden @ head.T).float().log_softmax(1)

        def our_logprob(x: Tensor) -> Tensor:
            return fused_logprob(x, head, targets)[0]

        def plain_logprob(x: Tensor) -> Tensor:
            return log_softmax(x).gather(1, targets[:, None])[:, 0]

        def our_kl(x: Tensor) -> Tensor:
            return chunked_kl(x, reference, head)

        def plain_kl(x: Tensor) -> Tensor:
            kl = F.kl_div(log_softmax(reference), log_softmax(x), reduction="none", log_target=True)
            return kl.sum(1)

        inputs = [self._trained(TOKENS, width)]
        yield _Case("log-prob", inputs, {"fastgrpo": our_logprob, "torch": plain_logprob})
        inputs = [self._trained(TOKENS, width)]
        yield _Case("KL", inputs, {"fastgrpo": our_kl, "torch": plain_kl})

    def _rms_norm(self) -> _Case:
        gain = self._randn(self._width)

        def plain(x: Tensor) -> Tensor:
            scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            return gain * (x.float() * scale).to(self._dtype)

        functions: dict[str, Callable[..., Tensor]] = {
            "fastgrpo": lambda x: layers.rms_norm(x, gain, 1e-6),
            "torch": plain,
        }
        if self._device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None:
            liger = importlib.import_module("liger_kernel.transformers.functional")
            functions["liger"] = lambda x: liger.liger_rms_norm(x, gain, 1e-6)
        return _Case("RMSNorm", [self._trained(TOKENS, self._width)], functions)

    def _rope(self) -> _Case:
        half = self._head_size // 2
        angles = self._randn(1, TOKENS, half).repeat(1, 1, 2)
        cos = angles.cos()
        sin = angles.sin()

        def ours(query: Tensor, key: Tensor) -> Tensor:
            return torch.cat(layers.rope(query.transpose(1, 2), key.transpose(1, 2), cos, sin), 1)

        def rotated(x: Tensor) -> Tensor:
            return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

        def plain(query: Tensor, key: Tensor) -> Tensor:
            return torch.cat([rotated(query.transpose(1, 2)), rotated(key.transpose(1, 2))], 1)

        query = self._trained(1, TOKENS, self._heads, self._head_size)
        key = self._trained(1, TOKENS, self._key_heads, self._head_size)
        return _Case("RoPE", [query, key], {"fastgrpo": ours, "torch": plain})

    def _swiglu(self) -> _Case:
        def ours(gate: Tensor, up: Tensor) -> Tensor:
            return layers.glu(gate, up, gelu=False)

        def plain(gate: Tensor, up: Tensor) -> Tensor:
            return F.silu(gate) * up

        inputs = [self._trained(TOKENS, self._inner), self._trained(TOKENS, self._inner)]
        return _Case("SwiGLU", inputs, {"fastgrpo": ours, "torch": plain})

    def _lora_mlp(self) -> _Case:
        shapes = [(self._inner, self._width)] * 2 + [(self._width, self._inner)]
        weights = [self._randn(*shape, scale=shape[1] ** -0.5) for shape in shapes]
        adapters = []
        projections = []
        for weight in weights:
            outputs, inputs = weight.shape
            a = self._trained(RANK, inputs, scale=0.1 * inputs**-0.5)
            b = self._trained(outputs, RANK, scale=0.1 * RANK**-0.5)
            adapters += [a, b]
            projections.append(Projection(weight, None, (outputs, inputs), a, b, scale=1.0))
        gate, up, down = projections

        def ours(x: Tensor, *_: Tensor) -> Tensor:
            return lora_mlp(x, gate, up, down, gelu=False)

        def linear(layer: Any, x: Tensor) -> Tensor:
            return x @ layer.weight.T + x @ layer.a.T @ layer.b.T

        def plain(x: Tensor, *_: Tensor) -> Tensor:
            return linear(down, F.silu(linear(gate, x)) * linear(up, x))

        x = self._trained(TOKENS, self._width)
        return _Case("LoRA MLP", [x, *adapters], {"fastgrpo": ours, "torch": plain})

    def _decode_attention(self) -> _Case:
        """Half of each row is the group's prompt. We share it, and plain torch gets copies."""
        half = TOKENS // 2
        cache = self._randn(2, (GROUP_SIZE + 1) * half, self._key_heads, self._head_size)
        prompt = cache[:, None, :half]
        own = cache[:, half:].unflatten(1, (GROUP_SIZE, half))
        keys, values = torch.cat([prompt.expand_as(own), own], 2).transpose(2, 3).contiguous()
        key, value = own[:, :, -1].clone()

        spans = [[0, half, (row + 1) * half, TOKENS - 1] for row in range(GROUP_SIZE)]
        rows = torch.tensor(spans, device=cache.device).T.contiguous()
        table = torch.arange(cache.shape[1], dtype=torch.int32, device=cache.device)
        contexts = Contexts(table, rows, TOKENS)
        options = AttentionOptions(self._head_size**-0.5)
        code = decode_code(cache.device, cache.dtype)

        def ours(query: Tensor) -> Tensor:
            return code.decode_attention(query, key, value, *cache, contexts, options)

        def plain(query: Tensor) -> Tensor:
            out = F.scaled_dot_product_attention(query[:, :, None], keys, values, enable_gqa=True)
            return out[:, :, 0]

        query = self._randn(GROUP_SIZE, self._heads, self._head_size)
        return _Case("decode attention", [query], {"fastgrpo": ours, "torch": plain})

    def _sampler(self) -> _Case:
        code = sampling_code(self._device, self._dtype)
        filters = sampling_torch.Filters(top_p=0.9)
        uniforms = torch.linspace(0.1, 0.9, GROUP_SIZE, dtype=torch.float64, device=self._device)

        def ours(logits: Tensor) -> Tensor:
            return code.sample(logits, filters, uniforms, None)[1]

        def plain(logits: Tensor) -> Tensor:
            return sampling_torch.sample(logits, filters, uniforms, None)[1]

        logits = self._randn(GROUP_SIZE, self._vocabulary, scale=6)
        return _Case("sampler with top-p", [logits], {"fastgrpo": ours, "torch": plain})
