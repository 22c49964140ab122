"""Makes a hybrid model's convolutions and recurrences call our function inside a `with` block.

transformers has no interface for these, as it has for attention. But from 5.15 on, its model files
all call the same few module-level functions, so those are replaced. Each is turned into a `Scan`,
and nothing else needs to know which kind of layer it belongs to.
"""

import functools
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.kernels.attention import SHORT
from fastgrpo.kernels.scans import Recurrence, Scan, check_scan, from_the_start
from fastgrpo.kernels.selfcheck import verified, warn_once
from fastgrpo.patches.architecture import language_model

Function = Callable[..., Any]

# Packages with faster versions of these functions for a GPU, which transformers calls if it can.
# Each is a module's name and its name on PyPI.
_CONVOLUTION = ("causal_conv1d", "causal-conv1d")
_DELTA_RULE = ("fla", "flash-linear-attention")
_MAMBA = ("mamba_ssm", "mamba-ssm")


@contextmanager
def routed_recurrence(model: PreTrainedModel, recurrence: Recurrence | None) -> Iterator[None]:
    """Inside the block, each layer that has a state calls `recurrence`.

    With None, each row starts from an empty state.
    """
    source = sys.modules[type(language_model(model)).__module__]
    theirs = _replaceable(source)
    before = {name: vars(source)[name] for name in theirs}
    for name in theirs:
        vars(source)[name] = partial(_ROUTES[name], recurrence or from_the_start, source, theirs)
    try:
        yield
    finally:
        vars(source).update(before)


@functools.cache
def _replaceable(source: ModuleType) -> dict[str, Function]:
    """The functions of a model's file that can be replaced, by name.

    Older releases have some of these names too, but their layers keep references of their own.
    """
    convolution = vars(source).get("causal_conv1d_fn")
    if not callable(convolution) or convolution.__module__ != source.__name__:
        return {}
    return {name: vars(source)[name] for name in _ROUTES if name in vars(source)}


def _convolution(
    recurrence: Recurrence,
    _: ModuleType,
    theirs: dict[str, Function],
    x: Tensor,
    weight: Tensor,
    *args: Any,
    **options: Any,
) -> Tensor:
    """`x` is [rows, channels, tokens]. The state is the last few inputs."""
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)

    def scan(
        function: Function, inputs: Sequence[Tensor], state: Tensor | None, _: bool
    ) -> tuple[Tensor, Tensor]:
        (new,) = inputs
        if state is None:
            whole = F.pad(new, (0, 0, reach, 0))
        else:
            whole = torch.cat([state.to(new.dtype), new], 1)
        output = function(whole.mT, weight, *args, **options).mT
        return output[:, reach:], whole[:, new.shape[1] :]

    inputs = [x.mT]
    fastest = _fastest(scan, theirs["causal_conv1d_fn"], _CONVOLUTION, inputs)
    return recurrence(fastest, inputs).mT


def _delta_rule(
    recurrence: Recurrence,
    source: ModuleType,
    theirs: dict[str, Function],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Qwen3.5's gated delta rule."""

    def scan(
        function: Function, inputs: Sequence[Tensor], state: Tensor | None, needs_end: bool
    ) -> Any:
        query, key, value, g, beta = inputs
        return function(
            query,
            key,
            value,
            g=g,
            beta=beta,
            initial_state=state,
            output_final_state=needs_end,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            **_even_chunks(function, query),
        )

    inputs = [query, key, value, g, beta]
    if _is_step(query):
        function = source.torch_recurrent_gated_delta_rule
    else:
        function = theirs["torch_chunk_gated_delta_rule"]
    fastest = _fastest(scan, function, _DELTA_RULE, inputs)
    return recurrence(fastest, inputs), None


def _mamba(
    recurrence: Recurrence,
    source: ModuleType,
    theirs: dict[str, Function],
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    **options: Any,
) -> Tensor:
    """Mamba 2's scan, as in Granite. `x` is [rows, tokens, heads, size]."""

    def scan(function: Function, inputs: Sequence[Tensor], state: Tensor | None, _: bool) -> Any:
        x, dt, b, c = inputs
        states = {"initial_states": state, "return_final_states": True}
        keywords = options | states | _even_chunks(function, x)
        return function(x, dt, a, b, c, **keywords)

    def step(
        function: Function, inputs: Sequence[Tensor], state: Tensor | None, _: bool
    ) -> tuple[Tensor, Tensor]:
        x, dt, b, c = (each[:, 0] for each in inputs)
        if state is None:
            state = x.new_zeros(*x.shape, b.shape[-1], dtype=torch.float32)
        else:
            state = state.clone()  # The function updates it in place.
        # The scan limits dt, and the function for one token does not. So that is done here.
        dt = F.softplus(dt + options["dt_bias"].to(dt.dtype))
        dt = dt.clamp(*options["dt_limit"])
        dt = dt[..., None].expand_as(x)
        decay = a[:, None, None].expand(state.shape[1:])
        skip = options["D"][:, None].expand(x.shape[1:])
        output = function(state, x, dt, decay, b, c, skip)
        return output[:, None], state

    inputs = [x, dt, b, c]
    if _is_step(x):
        fastest = _fastest(step, source.mamba2_selective_state_update, _MAMBA, inputs)
    else:
        fastest = _fastest(scan, theirs["mamba2_chunk_scan"], _MAMBA, inputs)
    return recurrence(fastest, inputs)


_ROUTES: dict[str, Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba,
    # This one would fuse a whole layer, and skip the adapter on its output. If it returns None, the
    # layer runs its parts one by one.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}


def _even_chunks(function: Function, x: Tensor) -> dict[str, int]:
    """Keywords that split the tokens into short chunks of equal size, for the versions in torch.

    Those pad the tokens up to whole chunks, and their work is quadratic inside each.
    """
    if function is not _in_torch(function):
        return {}
    tokens = x.shape[1]
    chunks = math.ceil(tokens / SHORT)
    return {"chunk_size": math.ceil(tokens / chunks)}


def _is_step(x: Tensor) -> bool:
    return x.shape[1] == 1 and not torch.is_grad_enabled()


def _fastest(
    scan: Function, function: Function, package: tuple[str, str], inputs: Sequence[Tensor]
) -> Scan:
    """The scan by the package's kernel, if that is installed and agrees with plain torch."""
    plain = partial(scan, _in_torch(function))
    device = inputs[0].device
    if device.type != "cuda":
        return plain
    module, name = package
    if not _is_installed(module):
        if package != _CONVOLUTION:
            warn_once(
                "this model's recurrent layers run in plain torch. "
                f"`pip install {name}` makes them faster."
            )
        return plain

    fast = partial(scan, function)
    check = partial(check_scan, fast, plain, inputs)
    kind = (function, _is_step(inputs[0]), torch.is_grad_enabled())
    sizes = [(x.shape[2:], x.dtype) for x in inputs]
    if verified(f"the kernel from {name}", check, device, *kind, *sizes, fallback="plain torch"):
        return fast
    return plain


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def _in_torch(function: Function) -> Function:
    """transformers' own version of a function, in plain torch.

    It is wrapped in a dispatcher and, if `kernels` is installed, the dispatcher in a module.
    """
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)
