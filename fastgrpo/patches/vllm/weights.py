"""Makes vLLM share the trainer's weights instead of loading a checkpoint.

vLLM builds its model with matrices that have no memory, and each is then pointed at the trainer's tensor. Where vLLM
fuses layers or pads a vocabulary, the parts are copied into a new tensor, one layer at a time, and the trainer's
parameters become views of it.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.vllm.lookup import find

_FUSED = {"gate_up_proj": ["gate_proj", "up_proj"]}  # Mixtures leave it out of their own table.
# transformers renames these as it loads them, so they are in none of vLLM's tables.
_UNLISTED = {
    "Lfm3ForCausalLM": {".g_proj.": ".gate_proj."},
    "GraniteMoeHybridForCausalLM": {".router.": ".gate."},
}
_EXPERTS = {
    ".experts.gate_up_proj": ".experts.w13_weight",
    ".experts.down_proj": ".experts.w2_weight",
}


@contextmanager
def loading_by(load: Callable[[nn.Module], None], load_format: str) -> Iterator[None]:
    """Inside the block, vLLM's loader calls `load` with its model, whose matrices have shapes and no memory."""
    find("load_general_plugins", "vllm.plugins")()
    config = find("LoadConfig", "vllm.config")(load_format=load_format)
    loader = type(find("get_model_loader", "vllm.model_executor.model_loader")(config))
    method = next(
        (name for name in ("load_weights", "_load_weights") if hasattr(loader, name)), None
    )
    owner, name = (
        (loader, method) if method else (sys.modules[loader.__module__], "initialize_dummy_weights")
    )

    def load_weights(*args: object, **kwargs: object) -> None:
        no_storage.close()
        load(next(value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)))

    with ExitStack() as no_storage, replaced(owner, **{name: load_weights}):
        no_storage.enter_context(
            nn.modules.module.register_module_parameter_registration_hook(_drop_storage)
        )
        yield


def _drop_storage(_: nn.Module, __: str, parameter: nn.Parameter | None) -> None:
    if parameter is not None and parameter.dim() > 1:
        parameter.data = parameter.data.new_empty(()).expand(parameter.shape)


@torch.inference_mode(False)
@torch.no_grad()
def share(ours: Mapping[str, Tensor], model: Any) -> set[str]:
    """Point vLLM's `model` at `ours`, the trainer's base tensors. They are matched by name, not by layer class.

    A vector that vLLM keeps in another form, such as the decay of a recurrence, goes through its own loader. Returns
    the names of those copies.
    """
    fused: dict[str, list[str]] = getattr(model, "packed_modules_mapping", {})
    named = {in_their_words(name, model): tensor for name, tensor in ours.items()}
    unused, unfilled = {id(tensor) for tensor in ours.values()}, list[str]()
    for name, theirs in model.named_parameters():
        path, _, kind = name.replace(".routed_experts.", ".").rpartition(".")
        parent, _, layer = path.rpartition(".")
        names = [f"{path}.{kind}"]
        if names[0] not in named:
            names = [
                f"{parent}.{part}.{kind}" for part in fused.get(layer) or _FUSED.get(layer, [layer])
            ]
        elif len(getattr(model.get_submodule(path), "output_sizes", ())) > 1 and theirs.dim() < 3:
            # A layer that transformers has fused already. Without this entry, vLLM silently gives it no adapter.
            fused.setdefault(layer, [layer])
        if not all(part in named for part in names) or (
            theirs.dim() == 1 and named[names[0]].dtype != theirs.dtype
        ):
            unfilled.append(name)
            continue
        parts = [named[part] for part in names]
        if any(hasattr(part, "quant_state") != hasattr(theirs, "pack_factor") for part in parts):
            raise ValueError(
                f"its model and the transformers model disagree on whether {name} is quantised"
            )
        if hasattr(theirs, "pack_factor"):
            _share_4bit(parts, theirs, model.get_submodule(path).quant_method)
        else:
            _share(parts, theirs, theirs.shape)
        unused -= set(map(id, parts))
    for mixer in (module for module in model.modules() if hasattr(module, "conv_weights")):
        mixer.conv_weights = mixer.conv1d.weight.flatten(
            1
        )  # Mamba's layer took this view of the empty weight.
    return _copy_vectors({name: x for name, x in ours.items() if id(x) in unused}, model, unfilled)


def in_their_words(name: str, model: nn.Module) -> str:
    """vLLM's table of names also fuses layers, which is done elsewhere here. So only its plain renamings apply."""
    table = getattr(getattr(model, "hf_to_vllm_mapper", None), "orig_to_new_substr", {}) | _EXPERTS
    table |= _UNLISTED.get(type(model).__name__, {})
    for old, new in table.items():
        name = name.replace(old, new, 1) if isinstance(new, str) else name
    return name


def _copy_vectors(left: Mapping[str, Tensor], model: Any, unfilled: list[str]) -> set[str]:
    if matrices := [name for name in unfilled if model.get_parameter(name).dim() > 1]:
        raise ValueError(
            f"its model has a weight {matrices[0]}, which the transformers model lacks"
        )
    if matrices := [name for name, tensor in left.items() if tensor.dim() > 1]:
        raise ValueError(f"its model has no place for the weight {matrices[0]}")
    loaded = (
        model.load_weights((name, tensor.detach().clone()) for name, tensor in left.items())
        if left
        else ()
    )
    if missing := [name for name in unfilled if name not in loaded]:
        raise ValueError(f"its model has a weight {missing[0]}, which the transformers model lacks")
    return set(left)


def _share(parts: list[Tensor], theirs: Tensor, shape: torch.Size) -> None:
    dtype = (
        theirs.data.dtype
    )  # In some releases a 4-bit parameter's own `dtype` claims to be the model's.
    if len(parts) == 1 and parts[0].shape == shape and parts[0].dtype == dtype:
        theirs.data = parts[0].data
        return
    if sum(map(len, parts)) > shape[0] or any(
        (p.shape[1:], p.dtype) != (shape[1:], dtype) for p in parts
    ):
        found = [(tuple(part.shape), part.dtype) for part in parts]
        raise ValueError(
            f"it wants a weight of {tuple(shape)} in {dtype} where transformers has {found}"
        )
    theirs.data = whole = parts[0].data.new_zeros(shape)
    for part, start in zip(parts, itertools.accumulate(map(len, parts), initial=0), strict=False):
        part.data = whole[start : start + len(part)].copy_(part.data)


def _share_4bit(parts: list[Any], theirs: Any, method: Any) -> None:
    """Share a 4-bit weight, which is one column of bytes. vLLM gets the trainer's doubly quantised scales as is."""
    offsets = list(itertools.accumulate(map(len, parts), initial=0))
    _share(parts, theirs, torch.Size((offsets[-1], 1)))
    theirs.bnb_quant_state = {index: part.quant_state for index, part in enumerate(parts)}
    theirs.bnb_shard_offsets = torch.tensor(offsets, device="cpu")
    multiply_in_own_dtype(method, sum(part.quant_state.shape[0] for part in parts))


def multiply_in_own_dtype(method: Any, width: int) -> None:
    """Stop vLLM from casting a 4-bit layer's input to bf16, which a T4 or V100 lacks. The trainer does not cast."""
    # Where vLLM has registered an operator, its compiler needs the product to go through that.
    multiply = getattr(inspect.getmodule(method), "apply_bnb_4bit", _multiply)
    method._apply_4bit_weight = partial(_apply_4bit, multiply, width)


def _apply_4bit(
    multiply: Callable[..., None], width: int, layer: Any, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    out = rows.new_empty(rows.shape[0], width)
    multiply(rows, layer.weight, layer.weight.bnb_shard_offsets, out)
    out = out.view(*x.shape[:-1], width)
    return out if bias is None else out + bias


def _multiply(rows: Tensor, weight: Any, offsets: Tensor, out: Tensor) -> None:
    from bitsandbytes import matmul_4bit

    spans, states = itertools.pairwise(offsets.tolist()), weight.bnb_quant_state.values()
    products = [
        matmul_4bit(rows, weight[a:b].t(), state)
        for (a, b), state in zip(spans, states, strict=True)
    ]
    torch.cat(products, 1, out=out)
