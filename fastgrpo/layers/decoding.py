"""The forward pass for decoding: the logits of one new token for each row, in few launches.

It holds copies of the adapter and of some base weights. `refresh` rewrites them in place after
training has changed the model, so that the CUDA graphs that read them stay valid.
"""

import itertools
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
from fastgrpo.layers.projections import is_4bit, is_plain_lora, is_untouched, plain_lora
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.fingerprint import fingerprint

Logits = Callable[[forward.ModelInput], Tensor]

_Copy = Product | JoinedAdapters | CpuCopy
_Family = Sequence[Linear]  # layers that are joined into one product
_Group = Sequence[_Family]  # families that share an input
_Project = Callable[[Tensor], list[Projected]]  # gives the output of each layer of a group


class DecodeForward(ABC):
    """Computes logits from `copies` of weights.

    `called` are the model's own parameters that a matrix product reads if they have no copy.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        copies: Sequence[_Copy],
        called: Iterable[Tensor],
    ) -> None:
        self._model = model
        self._dtype = dtype
        self._copies = copies
        self._fingerprint = fingerprint(model)
        copied: set[int] = set()
        for copy in copies:
            copied.update(id(parameter) for parameter in copy.copied)
        uncopied = [parameter for parameter in called if id(parameter) not in copied]
        # Autocast caches its casts of trainable fp32 weights, and frees them when its block ends.
        # A graph would go on reading them.
        trains_fp32 = any(x.requires_grad and x.dtype == torch.float32 for x in uncopied)
        self._reads_cached_casts = trains_fp32 and dtype != torch.float32

    @abstractmethod
    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        """The logits of each row's next token, [rows, vocabulary]."""

    @property
    def nbytes(self) -> int:
        """The memory that the copies take."""
        return sum(copy.nbytes for copy in self._copies)

    def is_reusable(self) -> bool:
        """Whether it still fits the model, but for new values of the trained weights."""
        return not self._reads_cached_casts and fingerprint(self._model) == self._fingerprint

    @torch.no_grad()
    def refresh(self) -> bool:
        """Rewrite in place the copies of what training changes.

        Returns False if that is not enough, and the caller must build a new forward pass.
        """
        if not self.is_reusable():
            return False
        for copy in self._copies:
            copy.refresh()
        return True


def decode_forward(
    model: PreTrainedModel, options: Sequence[AttentionOptions], budget: Budget
) -> DecodeForward:
    """`options` holds the attention options that each layer used during prefill."""
    # A copy that was made in inference mode would be read-only outside it.
    with torch.inference_mode(False), torch.no_grad():
        parts = llama_parts(model)
        if parts:
            return _LlamaDecoder(model, parts, options, budget)
        return _GeneralDecoder(model, budget)


class _GeneralDecoder(DecodeForward):
    """The model's own forward pass, with our kernels in the modules that we know."""

    def __init__(self, model: PreTrainedModel, budget: Budget) -> None:
        self._forwards = fusing.row_wise(model)
        bases = self._replace_4bit_layers(model, budget)
        adapters = self._replace_lora_layers(model, budget.dtype)
        super().__init__(model, budget.dtype, [*bases, *adapters], self._called(model))

    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        with fusing.swapped(self._forwards):
            return forward.logits(self._model, inputs)

    def _replace_4bit_layers(self, model: PreTrainedModel, budget: Budget) -> list[Product]:
        layers = [x for x in language_model(model).modules() if is_4bit(x) and is_untouched(x)]
        copies = products([[layer] for layer in layers], budget)
        for layer, product in zip(layers, copies, strict=True):
            self._forwards[layer] = partial(_only_output, product)
        return copies

    def _replace_lora_layers(
        self, model: PreTrainedModel, dtype: torch.dtype
    ) -> list[JoinedAdapters]:
        copies = []
        for family in fusing.families(model):
            adapters = {}
            for layer in family:
                if not isinstance(layer, LoraLayer) or not is_plain_lora(layer):
                    continue
                adapter = plain_lora(layer)
                if adapter:
                    adapters[layer] = adapter
            if adapters:
                joined = JoinedAdapters(list(adapters.values()), dtype)
                self._forwards |= _lora_forwards(list(adapters), joined)
                copies.append(joined)
        return copies

    def _called(self, model: PreTrainedModel) -> list[Tensor]:
        """The parameters that autocast may cast. It never does so for experts that we run."""
        of_experts: set[int] = set()
        for module in self._forwards:
            if experts.can_take_over(module):
                of_experts.update(id(parameter) for parameter in module.parameters())
        head = model.get_output_embeddings()
        parameters = [*language_model(model).parameters(), *head.parameters()]
        return [parameter for parameter in parameters if id(parameter) not in of_experts]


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

    forwards: fusing.Forwards = {}
    for index, b in enumerate(adapters.b):
        if b is not None:
            forwards[siblings[index]] = partial(adapted, index, b)
    return forwards


class _Projections:
    """Linear layers that share an input.

    One product applies all their LoRA A matrices, and the kernel that comes next applies B.
    """

    def __init__(
        self, linears: Sequence[Linear], bases: Sequence[Product], dtype: torch.dtype
    ) -> None:
        self._bases = bases
        self._dtype = dtype
        adapters = [linear.adapter for linear in linears]
        self.adapters = JoinedAdapters(adapters, dtype) if any(adapters) else None

    def __call__(self, x: Tensor) -> list[Projected]:
        x = x.to(self._dtype)
        outputs: list[Tensor] = []
        for product in self._bases:
            outputs += product(x)
        if self.adapters is None:
            return [Projected(output) for output in outputs]
        by_layer = zip(outputs, self.adapters(x), self.adapters.b, strict=True)
        return [Projected(output, low_rank, b) for output, low_rank, b in by_layer]


def _linears_of(group: _Group) -> list[Linear]:
    return list(itertools.chain.from_iterable(group))


def _projections(groups: Sequence[_Group], budget: Budget) -> tuple[list[_Project], list[_Copy]]:
    """A function for each group, and the copies of weights that they all hold."""
    on_cpu = cpu_copies([_linears_of(group) for group in groups], budget)
    copies: list[_Copy] = [copy for copy in on_cpu if copy]
    room = budget.room - sum(copy.nbytes for copy in copies)

    # The groups that have no copy for the CPU share the room that is left.
    base_layers = []
    for group, cpu_copy in zip(groups, on_cpu, strict=True):
        if not cpu_copy:
            for family in group:
                base_layers.append([linear.base for linear in family])
    bases = products(base_layers, replace(budget, room=room))
    copies += bases

    functions: list[_Project] = []
    unused_bases = iter(bases)
    for group, cpu_copy in zip(groups, on_cpu, strict=True):
        if cpu_copy:
            functions.append(cpu_copy)
            continue
        own_bases = list(itertools.islice(unused_bases, len(group)))
        projections = _Projections(_linears_of(group), own_bases, budget.dtype)
        functions.append(projections)
        if projections.adapters:
            copies.append(projections.adapters)
    return functions, copies


class _Layer(NamedTuple):
    qkv: _Project
    out: _Project
    gate_up: _Project
    down: _Project
    parts: LayerParts
    next_norm: Norm  # the next layer's first, or the model's last
    options: AttentionOptions


class _LlamaDecoder(DecodeForward):
    """Decodes a Llama-like model in 15 launches a layer: 9 products, 4 epilogues, 2 for attention.

    The query, key and value weights are concatenated, since the last two alone are too small to
    keep a GPU busy.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        parts: LlamaParts,
        options: Sequence[AttentionOptions],
        budget: Budget,
    ) -> None:
        groups: list[_Group] = []
        for layer in parts.layers:
            groups.append([layer.qkv])
            groups.append([[layer.out]])
            groups.append([[layer.gate], [layer.up]])
            groups.append([[layer.down]])
        has_plain_head = type(parts.head) is nn.Linear and is_untouched(parts.head)
        if has_plain_head:
            groups.append([[Linear(parts.head, None)]])
        functions, copies = _projections(groups, budget)

        next_norms = [layer.attention_norm for layer in parts.layers[1:]] + [parts.norm]
        self._layers = []
        for index, (layer, layer_options) in enumerate(zip(parts.layers, options, strict=True)):
            qkv, out, gate_up, down = functions[4 * index : 4 * index + 4]
            self._layers.append(
                _Layer(qkv, out, gate_up, down, layer, next_norms[index], layer_options)
            )
        self._parts = parts
        self._head = functions[-1] if has_plain_head else None
        super().__init__(model, budget.dtype, copies, _called_by_llama(parts, groups))

    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        assert inputs.attention is not None
        parts = self._parts
        embedded = parts.embeddings(inputs.input_ids)
        cos, sin = (x[:, 0] for x in parts.rotary(embedded, inputs.position_ids))
        code: Any = epilogue_code(embedded.device, self._dtype)
        residual = embedded[:, 0]
        x = rms_norm(residual, *parts.layers[0].attention_norm)
        for layer in self._layers:
            heads = code.rotated(*layer.qkv(x), cos, sin, layer.parts.head_norms)
            query, key, value = (part[:, :, None] for part in heads)
            attended = inputs.attention(query, key, value, layer.options).flatten(1)
            residual, x = code.add_and_norm(residual, *layer.out(attended), layer.parts.mlp_norm)
            hidden = code.gated(*layer.gate_up(x), layer.parts.gelu)
            residual, x = code.add_and_norm(residual, *layer.down(hidden), layer.next_norm)
        if self._head is None:
            return parts.head(x)
        (logits,) = self._head(x)
        return logits.base


def _called_by_llama(parts: LlamaParts, groups: Sequence[_Group]) -> list[Tensor]:
    """The parameters that a matrix product reads, unless they have a copy."""
    parameters: list[Tensor] = list(parts.head.parameters())
    for group in groups:
        for linear in _linears_of(group):
            parameters += linear.base.parameters()
    if type(parts.embeddings) is not nn.Embedding:
        parameters += parts.embeddings.parameters()
    return parameters
