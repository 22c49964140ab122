"""Yields a model's tensors one at a time, with the adapter merged in, under their saved names.

A quantised base is dequantised, so the result is the policy that was trained, with the rounding
errors of its base.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from fastgrpo.export import merging
from fastgrpo.patches.architecture import checkpoint_tensors
from fastgrpo.policy.checks import rounding_step
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.quantisation import never_quantised
from fastgrpo.util.waiting import progress_bar

_PROBES = 4
_TF32_ERROR = 1e-3


class ExportError(RuntimeError):
    """The exported weights would not match the trained model."""


@dataclass(frozen=True)
class Weight:
    name: str
    value: Tensor
    before: Tensor | None  # without the adapter, if that changes it
    quantisable: bool = False  # a matrix that bitsandbytes would take
    transposed: bool = False  # [inputs, outputs], as GPT-2 has it

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        before = None if self.before is None else function(self.before)
        return replace(self, value=function(self.value), before=before)

    def first(self, rows: int) -> "Weight":
        return self.mapped(lambda tensor: tensor[:rows].to("cpu", torch.float32, copy=True))

    def changed_from(self, before: Tensor) -> "Weight":
        return replace(self, before=before)

    def untrained(self) -> "Weight":
        return self if self.before is None else replace(self, value=self.before)


class MergedWeights:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        model = policy.model
        self.config: PretrainedConfig = copy.deepcopy(model.config)
        vars(self.config).pop("quantization_config", None)
        vars(self.config).pop("_pre_quantization_dtype", None)
        self.config.get_text_config().use_cache = True  # Trainers turn it off.

        head = model.get_output_embeddings()
        embeddings = model.get_input_embeddings()
        # An adapter on the output head or on the embeddings unties the two.
        are_plain = all(merging.base_layer(end) is end for end in (head, embeddings))
        self.is_tied = are_plain and head.weight.data_ptr() == embeddings.weight.data_ptr()
        self.config.tie_word_embeddings = self.is_tied
        self.config.get_text_config().tie_word_embeddings = self.is_tied
        with torch.device("meta"):
            self._meta_model = type(model)(copy.deepcopy(self.config))
        self.has_adapter = hasattr(model, "peft_config")
        self.never_quantised = never_quantised(self._meta_model)

    def __iter__(self) -> Iterator[Weight]:
        tensors = self._meta_model.state_dict().items()
        for name, expected in progress_bar("Exporting", "tensors", tensors):
            yield from self._saved_for(name, expected.shape)

    def _saved_for(self, name: str, shape: torch.Size) -> Iterator[Weight]:
        """What a checkpoint holds for the model's tensor `name`: none, one or several tensors."""
        path, _, leaf = name.rpartition(".")
        plain = self._meta_model.get_submodule(path)  # without an adapter or quantisation
        module = self._policy.model.get_submodule(path)
        is_head = plain is self._meta_model.get_output_embeddings()
        if is_head and leaf == "weight" and self.is_tied:
            return
        is_matrix = leaf == "weight" and isinstance(plain, nn.Linear | Conv1D)
        transposed = isinstance(plain, Conv1D)
        base, merged = self._merged(name, module, leaf, is_matrix)
        if is_matrix and transposed and merging.is_quantised(module):
            base = base.T
            merged = None if merged is None else merged.T
        if base.shape != shape:
            raise ValueError(f"{name} is quantised in a way that cannot be merged. Use save_lora.")

        quantisable = is_matrix and not is_head and self._may_be_quantised(name, module)
        values = checkpoint_tensors(self._meta_model, name, base)
        before = {}
        if merged is not None:
            before = values
            values = checkpoint_tensors(self._meta_model, name, merged)
        for key, value in values.items():
            yield Weight(key, value, before.get(key), quantisable, transposed)

    def _may_be_quantised(self, name: str, module: nn.Module) -> bool:
        if any(name.startswith(f"{kept}.") for kept in self.never_quantised):
            return False
        if getattr(self._policy.model, "is_quantized", False):
            return merging.is_quantised(module)
        return True

    @torch.no_grad()
    def _merged(
        self, name: str, module: nn.Module, leaf: str, is_matrix: bool
    ) -> tuple[Tensor, Tensor | None]:
        layer = merging.base_layer(module)
        if not hasattr(layer, leaf):
            raise ValueError(f"{name} is quantised in a way that cannot be merged. Use save_lora.")
        base = merging.plain_tensor(layer, leaf)
        merged = merging.adapted_tensor(module, leaf, base)
        if merged is not None and not merged.isfinite().all():
            raise ExportError(f"The adapter on {name} is not finite. Export an earlier checkpoint.")
        if merged is not None and is_matrix:
            self._check_output(name, module, merged.T if isinstance(layer, Conv1D) else merged)
        return base, merged

    def _check_output(self, name: str, module: nn.Module, matrix: Tensor) -> None:
        """The merged matrix must give the live layer's output. An unknown LoRA variant fails."""
        policy = self._policy
        inputs = torch.randn(_PROBES, matrix.shape[1], generator=torch.Generator().manual_seed(0))
        inputs = inputs.to(matrix.device, policy.dtype)
        with policy.evaluating(), policy.autocast():
            live = module(torch.cat([inputs, torch.zeros_like(inputs[:1])])).float()
        expected = inputs.float() @ matrix.T
        bias = live[-1]  # the output for an input of zeros
        error = (live[:-1] - bias - expected).norm()
        tolerance = max(4 * rounding_step(policy.model, policy.dtype), _TF32_ERROR)
        if not error <= tolerance * live.norm():
            raise ExportError(
                f"The adapter on {name} is a variant of LoRA that cannot be merged. Use save_lora."
            )
