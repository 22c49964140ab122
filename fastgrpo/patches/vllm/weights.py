"""Makes vLLM share the trainer's weights instead of loading a checkpoint.

vLLM builds its model with matrices that have no memory, and each is then pointed at the trainer's
tensor. Where vLLM fuses layers or pads a vocabulary, the parts are copied into a new tensor, one
layer at a time, and the trainer's parameters become views of it.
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
    """Inside the block, vLLM's loader calls `load` with its model, whose matrices are hollow.

    They have their shapes, but no memory.
    """
    owner, name = _loading_function(load_format)

    def load_weights(*args: object, **kwargs: object) -> None:
        no_storage.close()
        # The model's place among the arguments depends on the release.
        models = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        load(models[0])

    with ExitStack() as no_storage, replaced(owner, **{name: load_weights}):
        no_storage.enter_context(
            nn.modules.module.register_module_parameter_registration_hook(_drop_storage)
        )
        yield


def _loading_function(load_format: str) -> tuple[object, str]:
    """The owner and the name of the function with which vLLM fills in a model's weights."""
    find("load_general_plugins", "vllm.plugins")()
    config = find("LoadConfig", "vllm.config")(load_format=load_format)
    get_model_loader = find("get_model_loader", "vllm.model_executor.model_loader")
    loader_class = type(get_model_loader(config))
    for name in ("load_weights", "_load_weights"):
        if hasattr(loader_class, name):
            return loader_class, name
    return sys.modules[loader_class.__module__], "initialize_dummy_weights"


def _drop_storage(_: nn.Module, __: str, parameter: nn.Parameter | None) -> None:
    if parameter is not None and parameter.dim() > 1:
        parameter.data = parameter.data.new_empty(()).expand(parameter.shape)


@torch.inference_mode(False)
@torch.no_grad()
def share(ours: Mapping[str, Tensor], model: Any) -> set[str]:
    """Point vLLM's `model` at `ours`, the trainer's base tensors.

    They are matched by name, not by layer class. A vector that vLLM keeps in another form, such as
    the decay of a recurrence, goes through vLLM's own loader. Returns the names of those copies.
    """
    named = {in_their_words(name, model): tensor for name, tensor in ours.items()}
    fused: dict[str, list[str]] = getattr(model, "packed_modules_mapping", {})
    unused = {id(tensor) for tensor in ours.values()}
    unfilled = []
    for name, theirs in model.named_parameters():
        own_name = name.replace(".routed_experts.", ".")
        path, _, kind = own_name.rpartition(".")
        parent, _, layer = path.rpartition(".")
        names = [f"{path}.{kind}"]
        if names[0] not in named:
            part_layers = fused.get(layer) or _FUSED.get(layer, [layer])
            names = [f"{parent}.{part}.{kind}" for part in part_layers]
        elif _has_several_outputs(model.get_submodule(path)) and theirs.dim() < 3:
            # transformers has fused this layer already. Without an entry in its table of fused
            # layers, vLLM silently gives it no adapter.
            fused.setdefault(layer, [layer])

        if not all(part in named for part in names):
            unfilled.append(name)
            continue
        parts = [named[part] for part in names]
        if theirs.dim() == 1 and parts[0].dtype != theirs.dtype:
            unfilled.append(name)
            continue

        is_4bit = hasattr(theirs, "pack_factor")
        if any(hasattr(part, "quant_state") != is_4bit for part in parts):
            raise ValueError(
                f"its model and the transformers model disagree on whether {name} is quantised"
            )
        if is_4bit:
            _share_4bit(parts, theirs, model.get_submodule(path).quant_method)
        else:
            _share(parts, theirs, theirs.shape)
        unused -= {id(part) for part in parts}

    _renew_convolution_views(model)
    left = {name: tensor for name, tensor in ours.items() if id(tensor) in unused}
    return _copy_vectors(left, model, unfilled)


def _has_several_outputs(layer: nn.Module) -> bool:
    return len(getattr(layer, "output_sizes", ())) > 1


def _renew_convolution_views(model: Any) -> None:
    """A Mamba layer keeps a view of its convolution's weight, which it took of the hollow one."""
    for module in model.modules():
        if hasattr(module, "conv_weights"):
            module.conv_weights = module.conv1d.weight.flatten(1)


def in_their_words(name: str, model: nn.Module) -> str:
    """vLLM's name for one of transformers' tensors.

    vLLM's table of names also fuses layers, which `share` does. So only its plain renamings apply.
    """
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    table = getattr(mapper, "orig_to_new_substr", {}) | _EXPERTS
    table |= _UNLISTED.get(type(model).__name__, {})
    for old, new in table.items():
        if isinstance(new, str):
            name = name.replace(old, new, 1)
    return name


def _copy_vectors(left: Mapping[str, Tensor], model: Any, unfilled: list[str]) -> set[str]:
    """Fill vLLM's `unfilled` parameters from our tensors that are `left`, by its own loader."""
    for name in unfilled:
        if model.get_parameter(name).dim() > 1:
            raise _missing_weight(name)
    for name, tensor in left.items():
        if tensor.dim() > 1:
            raise ValueError(f"its model has no place for the weight {name}")
    loaded = ()
    if left:
        copies = ((name, tensor.detach().clone()) for name, tensor in left.items())
        loaded = model.load_weights(copies)
    for name in unfilled:
        if name not in loaded:
            raise _missing_weight(name)
    return set(left)


def _missing_weight(name: str) -> ValueError:
    return ValueError(f"its model has a weight {name}, which the transformers model lacks")


def _share(parts: list[Tensor], theirs: Tensor, shape: torch.Size) -> None:
    """Make `theirs` use the same memory as `parts`, stacked and padded to `shape`."""
    # In some releases, a 4-bit parameter's own `dtype` claims to be the model's.
    dtype = theirs.data.dtype
    if len(parts) == 1 and parts[0].shape == shape and parts[0].dtype == dtype:
        theirs.data = parts[0].data
        return

    has_room = sum(len(part) for part in parts) <= shape[0]
    rows_match = all(part.shape[1:] == shape[1:] and part.dtype == dtype for part in parts)
    if not has_room or not rows_match:
        found = [(tuple(part.shape), part.dtype) for part in parts]
        raise ValueError(
            f"it wants a weight of {tuple(shape)} in {dtype} where transformers has {found}"
        )
    whole = parts[0].data.new_zeros(shape)
    theirs.data = whole
    start = 0
    for part in parts:
        end = start + len(part)
        part.data = whole[start:end].copy_(part.data)
        start = end


def _share_4bit(parts: list[Any], theirs: Any, method: Any) -> None:
    """Share a 4-bit weight, which is one column of bytes.

    vLLM gets the trainer's doubly quantised scales as they are.
    """
    offsets = list(itertools.accumulate(map(len, parts), initial=0))
    _share(parts, theirs, torch.Size((offsets[-1], 1)))
    theirs.bnb_quant_state = {index: part.quant_state for index, part in enumerate(parts)}
    theirs.bnb_shard_offsets = torch.tensor(offsets, device="cpu")
    width = sum(part.quant_state.shape[0] for part in parts)
    multiply_in_own_dtype(method, width)


def multiply_in_own_dtype(method: Any, width: int) -> None:
    """Stop vLLM from casting a 4-bit layer's input to bf16, which a T4 or a V100 lacks.

    The trainer does not cast it either.
    """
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
    if bias is None:
        return out
    return out + bias


def _multiply(rows: Tensor, weight: Any, offsets: Tensor, out: Tensor) -> None:
    from bitsandbytes import matmul_4bit

    spans = itertools.pairwise(offsets.tolist())
    states = weight.bnb_quant_state.values()
    products = [
        matmul_4bit(rows, weight[start:end].t(), state)
        for (start, end), state in zip(spans, states, strict=True)
    ]
    torch.cat(products, 1, out=out)
