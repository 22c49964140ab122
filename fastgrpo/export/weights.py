"""Yields a model's tensors one at a time, with the adapter merged in, named as in a checkpoint of the plain model.

A quantised base is dequantised, so the result is the policy that was trained, rounding errors of the base included.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from fastgrpo.export import merging
from fastgrpo.export.verify import ExportError
from fastgrpo.patches.architecture import checkpoint_tensors
from fastgrpo.policy.checks import rounding_step
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.quantisation import never_quantised
from fastgrpo.util.waiting import progress_bar

_PROBES = 4


@dataclass(frozen=True)
class Weight:
    name: str
    value: Tensor
    before: Tensor | None  # without the adapter, if that changes it
    quantisable: bool = False  # a matrix that bitsandbytes would take
    transposed: bool = False  # [inputs, outputs], as GPT-2 has it


class MergedWeights:
    def __init__(self, policy: Policy) -> None:
        self._policy, model = policy, policy.model
        self.config: PretrainedConfig = copy.deepcopy(model.config)
        vars(self.config).pop("quantization_config", None)
        vars(self.config).pop("_pre_quantization_dtype", None)
        self.config.get_text_config().use_cache = True  # Trainers turn it off.

        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        # An adapter on the output head or on the embeddings unties the two.
        self.is_tied = all(merging.base_layer(end) is end for end in (head, embeddings)) and (
            head.weight.data_ptr() == embeddings.weight.data_ptr()
        )
        self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = (
            self.is_tied
        )
        with torch.device("meta"):
            self._meta_model = type(model)(copy.deepcopy(self.config))
        self.never_quantised = never_quantised(self._meta_model)

    def __iter__(self) -> Iterator[Weight]:
        head, kept = (
            self._meta_model.get_output_embeddings(),
            tuple(f"{name}." for name in self.never_quantised),
        )
        for name, expected in progress_bar(
            "Exporting", "tensors", self._meta_model.state_dict().items()
        ):
            path, _, leaf = name.rpartition(".")
            kind, module = (
                self._meta_model.get_submodule(path),
                self._policy.model.get_submodule(path),
            )
            if kind is head and leaf == "weight" and self.is_tied:
                continue
            is_matrix = leaf == "weight" and isinstance(kind, nn.Linear | Conv1D)
            base, merged = self._merged(name, module, leaf, is_matrix)
            if is_matrix and isinstance(kind, Conv1D) and merging.is_quantised(module):
                base, merged = base.T, None if merged is None else merged.T
            if base.shape != expected.shape:
                raise ValueError(
                    f"{name} is quantised in a way that cannot be merged. Use save_lora."
                )

            quantisable = is_matrix and kind is not head and not name.startswith(kept)
            if getattr(self._policy.model, "is_quantized", False):
                quantisable = quantisable and merging.is_quantised(module)
            before = {} if merged is None else checkpoint_tensors(self._meta_model, name, base)
            for key, value in checkpoint_tensors(
                self._meta_model, name, base if merged is None else merged
            ).items():
                yield Weight(key, value, before.get(key), quantisable, isinstance(kind, Conv1D))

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
        """Checks that the merged matrix gives the live layer's output, which an unknown variant of LoRA would not."""
        policy = self._policy
        inputs = torch.randn(_PROBES, matrix.shape[1], generator=torch.Generator().manual_seed(0))
        inputs = inputs.to(matrix.device, policy.dtype)
        with policy.evaluating(), policy.autocast():
            live = module(torch.cat([inputs, torch.zeros_like(inputs[:1])])).float()
        expected = inputs.float() @ matrix.T
        rounding = rounding_step(policy.model, policy.dtype)
        if (
            not (live[:-1] - live[-1] - expected).norm() <= max(4 * rounding, 1e-3) * live.norm()
        ):  # 1e-3 is for TF32
            raise ExportError(
                f"The adapter on {name} is a variant of LoRA that cannot be merged. Use save_lora."
            )
