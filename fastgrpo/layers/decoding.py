"""The forward pass for decoding: it computes the logits of one new token per row in as few launches as possible.

It holds copies of the adapter and of some base weights. `refresh` rewrites them in place after training has changed
the model, so that the CUDA graphs that read them stay valid.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.backends import epilogue_code
from fastgrpo.kernels.epilogues_torch import Norm, Projected
from fastgrpo.kernels.layers import rms_norm
from fastgrpo.layers import experts, forward, fusing
from fastgrpo.layers.cpu_copies import CpuCopy, cpu_copies
from fastgrpo.layers.llama import LayerParts, Linear, LlamaParts, llama_parts
from fastgrpo.layers.products import Budget, JoinedAdapters, Product, products
from fastgrpo.layers.projections import is_4bit, is_untouched, plain_lora
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.fingerprint import fingerprint

Logits = Callable[[forward.ModelInput], Tensor]


class DecodeForward(ABC):
    """Computes logits from `copies` of weights. `called` are the other parameters that a matrix product may read."""

    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        copies: Sequence[Product | JoinedAdapters | CpuCopy],
        called: Iterable[Tensor],
    ) -> None:
        self._model, self._dtype, self._copies, self._fingerprint = (
            model,
            dtype,
            copies,
            fingerprint(model),
        )
        copied = {id(x) for copy in copies for x in copy.copied}
        # Autocast caches its casts of trainable fp32 weights. A graph would read them after the block has freed them.
        self._reads_cached_casts = dtype != torch.float32 and any(
            x.requires_grad and x.dtype == torch.float32 and id(x) not in copied for x in called
        )

    @abstractmethod
    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        """The logits of each row's next token, [rows, vocabulary]."""

    @property
    def nbytes(self) -> int:
        """The memory that the copies take."""
        return sum(copy.nbytes for copy in self._copies)

    def is_reusable(self) -> bool:
        """Whether it still serves the model after other code has used that. New values of trained weights aside."""
        return not self._reads_cached_casts and fingerprint(self._model) == self._fingerprint

    @torch.no_grad()
    def refresh(self) -> bool:
        """Rewrite in place the copies of what training changes. If that is not enough, return False: build anew."""
        if not self.is_reusable():
            return False
        for copy in self._copies:
            copy.refresh()
        return True


def decode_forward(
    model: PreTrainedModel, options: Sequence[AttentionOptions], budget: Budget
) -> DecodeForward:
    """Build the forward function. `options` holds the attention options that each layer used during prefill."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
    ):  # A copy made in inference mode is read-only outside it.
        parts = llama_parts(model)
        return (
            _LlamaDecoder(model, parts, options, budget)
            if parts
            else _GeneralDecoder(model, budget)
        )


class _GeneralDecoder(DecodeForward):
    """The model's own forward pass, with our kernels in the modules that we know."""

    def __init__(self, model: PreTrainedModel, budget: Budget) -> None:
        self._forwards = fusing.row_wise(model)
        quantised = [x for x in language_model(model).modules() if is_4bit(x) and is_untouched(x)]
        bases, joined = products([[layer] for layer in quantised], budget), []
        for layer, product in zip(quantised, bases, strict=True):
            self._forwards[layer] = partial(_only_output, product)
        for family in fusing.families(model):
            if adapters := {
                x: adapter
                for x in family
                if isinstance(x, LoraLayer) and (adapter := plain_lora(x))
            }:
                joined.append(JoinedAdapters(list(adapters.values()), budget.dtype))
                self._forwards |= _lora_forwards(list(adapters), joined[-1])
        uncast = {
            id(x)
            for module in self._forwards
            if experts.can_take_over(module)
            for x in module.parameters()
        }
        called = [*language_model(model).parameters(), *model.get_output_embeddings().parameters()]
        super().__init__(
            model, budget.dtype, [*bases, *joined], (x for x in called if id(x) not in uncast)
        )

    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        with fusing.swapped(self._forwards):
            return forward.logits(self._model, inputs)


def _only_output(product: Product, x: Tensor) -> Tensor:
    return product(x)[0].to(x.dtype)


def _lora_forwards(siblings: Sequence[Any], adapters: JoinedAdapters) -> fusing.Forwards:
    """Forwards for LoRA layers that share an input. Their base layers are called as usual."""
    latest: list[Tensor] = []  # an input, and its product with each A

    def adapted(index: int, b: Tensor, x: Tensor) -> Tensor:
        if not latest or latest[0] is not x:
            latest[:] = x, *adapters(x.reshape(-1, x.shape[-1]))
        out = siblings[index].base_layer(x).to(b.dtype)
        out.view(-1, out.shape[-1]).addmm_(latest[1 + index], b)
        if index == len(siblings) - 1:
            latest.clear()
        return out

    return {
        siblings[index]: partial(adapted, index, b)
        for index, b in enumerate(adapters.b)
        if b is not None
    }


class _Projections:
    """Linear layers that share an input. One product applies all their LoRA A matrices. The next kernel applies B."""

    def __init__(
        self, linears: Sequence[Linear], bases: Sequence[Product], dtype: torch.dtype
    ) -> None:
        self._bases, self._dtype = bases, dtype
        adapters = [linear.adapter for linear in linears]
        self.adapters = JoinedAdapters(adapters, dtype) if any(adapters) else None

    def __call__(self, x: Tensor) -> list[Projected]:
        x = x.to(self._dtype)
        outputs = [output for product in self._bases for output in product(x)]
        if self.adapters is None:
            return [Projected(output) for output in outputs]
        return [
            Projected(*parts)
            for parts in zip(outputs, self.adapters(x), self.adapters.b, strict=True)
        ]


_Family = Sequence[Linear]  # layers that are joined into one product
_Project = Callable[[Tensor], list[Projected]]


def _projections(
    groups: Sequence[Sequence[_Family]], budget: Budget
) -> tuple[list[_Project], list[Product | JoinedAdapters | CpuCopy]]:
    """A function for each group of families that share an input, and the copies that they all hold."""
    linears = [[linear for family in group for linear in family] for group in groups]
    on_cpu = cpu_copies(linears, budget)
    others = [
        family for group, has in zip(groups, on_cpu, strict=True) if not has for family in group
    ]
    left = replace(budget, room=budget.room - sum(x.nbytes for x in on_cpu if x))
    bases = products([[linear.base for linear in family] for family in others], left)
    unused = iter(bases)
    made = [
        has or _Projections(own, [next(unused) for _ in group], budget.dtype)
        for group, own, has in zip(groups, linears, on_cpu, strict=True)
    ]
    adapters = [x.adapters for x in made if isinstance(x, _Projections)]
    return [*made], [x for x in (*on_cpu, *bases, *adapters) if x]


class _Layer(NamedTuple):
    qkv: _Project
    out: _Project
    gate_up: _Project
    down: _Project
    parts: LayerParts
    next_norm: Norm  # the next layer's first, or the model's last
    options: AttentionOptions


class _LlamaDecoder(DecodeForward):
    """Decodes a Llama-like model in 15 launches per layer: 9 matrix products, 4 epilogues and 2 for attention.

    The query, key and value weights are concatenated, since the last two alone are too small to keep a GPU busy.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        parts: LlamaParts,
        options: Sequence[AttentionOptions],
        budget: Budget,
    ) -> None:
        groups = [
            group
            for layer in parts.layers
            for group in ([layer.qkv], [[layer.out]], [[layer.gate], [layer.up]], [[layer.down]])
        ]
        has_plain_head = type(parts.head) is nn.Linear and is_untouched(parts.head)
        made, copies = _projections(
            [*groups, [[Linear(parts.head, ())]]] if has_plain_head else groups, budget
        )
        next_norms, ordered = (
            [*(layer.attention_norm for layer in parts.layers[1:]), parts.norm],
            iter(made),
        )
        self._layers = [
            _Layer(
                next(ordered), next(ordered), next(ordered), next(ordered), layer, next_norm, asked
            )
            for layer, next_norm, asked in zip(parts.layers, next_norms, options, strict=True)
        ]
        self._parts, self._head = (
            parts,
            (lambda x: made[-1](x)[0].base) if has_plain_head else parts.head,
        )
        called = [
            parts.head,
            *(linear.base for group in groups for family in group for linear in family),
        ]
        if type(parts.embeddings) is not nn.Embedding:
            called.append(parts.embeddings)
        super().__init__(
            model, budget.dtype, copies, (x for module in called for x in module.parameters())
        )

    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        parts, attention = self._parts, inputs.attention
        assert attention is not None
        embedded = parts.embeddings(inputs.input_ids)
        cos, sin = (x[:, 0] for x in parts.rotary(embedded, inputs.position_ids))
        code: Any = epilogue_code(embedded.device, self._dtype)
        residual = embedded[:, 0]
        x = rms_norm(residual, *parts.layers[0].attention_norm)
        for layer in self._layers:
            query, key, value = (
                y[:, :, None] for y in code.rotated(*layer.qkv(x), cos, sin, layer.parts.head_norms)
            )
            attended = attention(query, key, value, layer.options).flatten(1)
            residual, x = code.add_and_norm(residual, *layer.out(attended), layer.parts.mlp_norm)
            hidden = code.gated(*layer.gate_up(x), layer.parts.gelu)
            residual, x = code.add_and_norm(residual, *layer.down(hidden), layer.next_norm)
        return self._head(x)
