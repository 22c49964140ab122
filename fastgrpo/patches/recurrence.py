"""Makes a hybrid model's convolutions and recurrences call our function inside a `with` block.

transformers has no interface for these, as it has for attention. But from 5.15 on, its model files all call the same
few module-level functions, so those are replaced. Each is turned into a `Scan`, and nothing else needs to know which
kind of layer it belongs to.
"""

import functools
import importlib.util
import inspect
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

# The module that has a quicker version of a function on a GPU, and its name on PyPI. transformers calls it if it can.
_CONVOLUTION = "causal_conv1d", "causal-conv1d"
_DELTA_RULE = "fla", "flash-linear-attention"
_MAMBA = "mamba_ssm", "mamba-ssm"


@contextmanager
def routed_recurrence(model: PreTrainedModel, recurrence: Recurrence | None) -> Iterator[None]:
    """Inside the block, each layer with a state calls `recurrence`. With None, each row starts from an empty state."""
    source = sys.modules[type(language_model(model)).__module__]
    theirs = _replaceable(source)
    before = {name: vars(source)[name] for name in theirs}
    vars(source).update(
        {
            name: partial(_ROUTES[name], recurrence or from_the_start, source, theirs)
            for name in theirs
        }
    )
    try:
        yield
    finally:
        vars(source).update(before)


@functools.cache
def _replaceable(source: ModuleType) -> dict[str, Function]:
    """Older releases have some of these names too, but their layers keep references of their own."""
    if (
        not callable(vars(source).get("causal_conv1d_fn"))
        or source.causal_conv1d_fn.__module__ != source.__name__
    ):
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
        whole = (
            F.pad(new, (0, 0, reach, 0))
            if state is None
            else torch.cat([state.to(new.dtype), new], 1)
        )
        return function(whole.mT, weight, *args, **options).mT[:, reach:], whole[:, new.shape[1] :]

    return recurrence(_fastest(scan, theirs["causal_conv1d_fn"], _CONVOLUTION, [x.mT]), [x.mT]).mT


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
        return function(
            *inputs[:3],
            g=inputs[3],
            beta=inputs[4],
            initial_state=state,
            output_final_state=needs_end,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            **_even_chunks(function, inputs[0]),
        )

    inputs, is_step = [query, key, value, g, beta], _is_step(query)
    function = (
        source.torch_recurrent_gated_delta_rule
        if is_step
        else theirs["torch_chunk_gated_delta_rule"]
    )
    return recurrence(_fastest(scan, function, _DELTA_RULE, inputs), inputs), None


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
        (x, dt, b, c), states = inputs, {"initial_states": state, "return_final_states": True}
        return function(x, dt, a, b, c, **options | states | _even_chunks(function, x))

    def step(
        function: Function, inputs: Sequence[Tensor], state: Tensor | None, _: bool
    ) -> tuple[Tensor, Tensor]:
        x, dt, b, c = (each[:, 0] for each in inputs)
        state = (
            x.new_zeros(*x.shape, b.shape[-1], dtype=torch.float32)
            if state is None
            else state.clone()
        )
        # The function for one token has no limits for dt, so they are applied here, as the scan does.
        dt = (
            F.softplus(dt + options["dt_bias"].to(dt.dtype))
            .clamp(*options["dt_limit"])[..., None]
            .expand_as(x)
        )
        decay, skip = (
            a[:, None, None].expand(state.shape[1:]),
            options["D"][:, None].expand(x.shape[1:]),
        )
        return function(state, x, dt, decay, b, c, skip)[:, None], state

    inputs = [x, dt, b, c]
    if _is_step(x):
        return recurrence(
            _fastest(step, source.mamba2_selective_state_update, _MAMBA, inputs), inputs
        )
    return recurrence(_fastest(scan, theirs["mamba2_chunk_scan"], _MAMBA, inputs), inputs)


_ROUTES: dict[str, Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba,
    # This one would fuse a whole layer, and skip the adapter on its output. None makes the layer take it step by step.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}


def _even_chunks(function: Function, x: Tensor) -> dict[str, int]:
    """The versions in torch pad the tokens up to whole chunks, and work quadratically inside each."""
    chunks = -(-x.shape[1] // SHORT)
    return {"chunk_size": -(-x.shape[1] // chunks)} if function is _in_torch(function) else {}


def _is_step(x: Tensor) -> bool:
    return x.shape[1] == 1 and not torch.is_grad_enabled()


def _fastest(
    scan: Function, function: Function, package: tuple[str, str], inputs: Sequence[Tensor]
) -> Scan:
    """The scan by the package's kernel, if that is installed and agrees with transformers' version in plain torch."""
    plain, fast, (module, name) = (
        partial(scan, _in_torch(function)),
        partial(scan, function),
        package,
    )
    device, sizes = inputs[0].device, [(x.shape[2:], x.dtype) for x in inputs]
    if device.type != "cuda":
        return plain
    if not _is_installed(module):
        if package != _CONVOLUTION:
            warn_once(
                f"this model's recurrent layers run in plain torch. `pip install {name}` makes them faster."
            )
        return plain
    check, kind = (
        partial(check_scan, fast, plain, inputs),
        (function, _is_step(inputs[0]), torch.is_grad_enabled()),
    )
    return (
        fast
        if verified(f"the kernel from {name}", check, device, *kind, *sizes, fallback="plain torch")
        else plain
    )


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def _in_torch(function: Function) -> Function:
    """transformers wraps its own version in a dispatcher and, if `kernels` is installed, that in a module."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)
