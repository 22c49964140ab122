"""What Python code sees: `.device`, moves between devices, and the errors that a real card would raise."""

import contextlib
import functools

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from tests.simulated_gpu.memory import on_gpu, place_on_gpu, tensors_in, unwatched
from tests.simulated_gpu.state import counts, state, wait

_ON_THE_GPU = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_READ_VALUES = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "equal",
    "allclose",
}
_MAY_MIX_DEVICES = {
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
    "reshape_as",
    "set_",
}
_FROM_PYTHON_DATA = {"tensor", "new_tensor", "as_tensor", "asarray"}
# These compute nothing, or run operators that follow their own inputs.
_PASSED_ON = {torch._C._nn._parse_to, torch.device, torch._C._set_grad_enabled, torch.autograd.grad}
_PASSED_ON |= {
    torch.autograd.backward,
    Tensor.backward,
    Tensor.size,
    Tensor.dim,
    Tensor.stride,
    Tensor.numel,
}


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            return (
                _ON_THE_GPU[field]
                if field in _ON_THE_GPU and _is_on_gpu(args[0])
                else function(*args)
            )
        if (
            function in _PASSED_ON or getattr(function, "namespace", None) == "aten"
        ):  # from another dispatch mode
            return function(*args, **kwargs)
        if function in (Tensor.to, Tensor.type_as, Tensor.cpu, Tensor.cuda):
            return _convert(name, *args, **kwargs)
        if name == "scaled_dot_product_attention":
            args = _with_the_mask_that_cuda_reads(*args)
        if function is Tensor.pin_memory:
            counts.pinned_buffers += 1
            pinned = args[0].clone()
            with unwatched():
                pinned.untyped_storage().is_simulated_pinned = True
            return pinned
        return _call(function, name, args, dict(kwargs))


def watched(function, *, keeps_destination=False):
    """For a callback from inside a torch function, such as a backward pass. torch turns a mode off in there."""

    @functools.wraps(function)
    def with_the_mode(*args, **kwargs):
        is_on = any(isinstance(mode, Functions) for mode in _get_current_function_mode_stack())
        with contextlib.nullcontext() if is_on else Functions():
            return _with_destination(
                state.destination if keeps_destination else None, function, args, kwargs
            )

    return with_the_mode


def _with_the_mask_that_cuda_reads(*args):
    """Without gradients, with keys at head stride 0, a query that is alone in its tile gets the first query's mask.

    That is pytorch#191937, in the memory-efficient kernel.
    """
    if len(args) < 4 or type(args[3]) is not Tensor or not _is_on_gpu(args[0]):
        return args
    query, key, value, mask, *rest = args
    has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if has_gradient or key.stride(1) or value.stride(1) or query.shape[2] % 32 != 1:
        return args
    with Functions():
        return query, key, value, torch.cat([mask[..., :-1, :], mask[..., :1, :]], -2), *rest


def _is_on_gpu(tensor):
    with unwatched():
        return on_gpu(tensor)


def _kind(device):
    return "cuda" if isinstance(device, int) else torch.device(device).type


def _with_destination(destination, function, args, kwargs):
    outer, state.destination = state.destination, destination
    try:
        return function(*args, **kwargs)
    finally:
        state.destination = outer


def _convert(name, tensor, /, *args, copy=False, **kwargs):
    """`to`, `type_as`, `cpu` and `cuda`."""
    if name in ("cpu", "cuda"):
        return _move(tensor, name, non_blocking=kwargs.get("non_blocking", False))
    if args and isinstance(args[0], Tensor):
        return _move(
            tensor, "cuda" if _is_on_gpu(args[0]) else args[0].device.type, args[0].dtype, copy=copy
        )
    args = ["cuda" if type(arg) is int else arg for arg in args]
    if type(kwargs.get("device")) is int:
        kwargs["device"] = "cuda"
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {"copy": copy, "memory_format": memory_format or torch.preserve_format}
    if device is None:
        return _with_destination(None, Tensor.to, (tensor, dtype or tensor.dtype), options)
    return _move(tensor, device.type, dtype, non_blocking, **options)


def _move(tensor, target, dtype=None, non_blocking=False, copy=False, **options):
    if target == "meta" or tensor.is_meta:
        return Tensor.to(tensor, "cpu" if target == "cuda" else target, dtype)
    crosses = (target == "cuda") != _is_on_gpu(tensor)
    if crosses and not non_blocking:
        wait("a copy between host and device")
    if crosses and tensor.requires_grad and torch.is_grad_enabled():
        return _Crossing.apply(tensor, target, dtype)
    return _with_destination(
        target, Tensor.to, (tensor, dtype or tensor.dtype), options | {"copy": copy or crosses}
    )


class _Crossing(torch.autograd.Function):
    """A copy between host and device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, target, dtype):
        ctx.source = "cpu" if target == "cuda" else "cuda"
        return _move(tensor, target, dtype, non_blocking=True)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.to(ctx.source), None, None


def _call(function, name, args, kwargs):
    with unwatched():
        inputs = tensors_in(*args, *kwargs.values())
        gpu_inputs = sum(map(on_gpu, inputs))
        if gpu_inputs:
            _check_inputs(name, args, kwargs, inputs if gpu_inputs < len(inputs) else ())
        is_write_to_host = name in ("copy_", "__setitem__") and not on_gpu(args[0])

    asked = kwargs.get("device")
    target = (
        _kind(asked)
        if asked is not None
        else "cuda"
        if gpu_inputs and not is_write_to_host
        else "cpu"
    )
    if (generator := kwargs.get("generator")) is not None and target not in (
        "meta",
        generator.device.type,
    ):
        raise RuntimeError(
            f"Expected a '{target}' device type for generator but found '{generator.device.type}'"
        )
    if kwargs.get("pin_memory"):
        counts.pinned_buffers += 1
        kwargs["pin_memory"] = False
    if (
        name in ("as_tensor", "asarray")
        and args
        and isinstance(args[0], Tensor)
        and asked is not None
    ):
        return _move(args[0], target, kwargs.get("dtype"))
    if target != "cuda":
        return _with_destination(target, function, args, kwargs)

    if asked is not None:
        kwargs["device"] = "cpu"
    if name not in _FROM_PYTHON_DATA or (args and isinstance(args[-1], Tensor)):
        return _with_destination(target, function, args, kwargs)
    wait("a copy from the host")
    result = function(*args, **kwargs)
    if name in ("as_tensor", "asarray"):  # It may share a numpy array's memory.
        result = result.clone()
    with unwatched():
        place_on_gpu([result])
    return result


def _check_inputs(name, args, kwargs, mixed):
    """For a call with an input on the GPU. `mixed` is all of its tensors if some are elsewhere."""
    # A card takes a number from the host in the form of a tensor with no dimensions.
    has_host_data = any(not on_gpu(x) and x.ndim and x.numel() and not x.is_meta for x in mixed)
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if name in _READ_VALUES:
        wait(name)
    if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(isinstance(part, list) for part in index) or any(
            part.dtype == torch.bool or (part.ndim and not on_gpu(part))
            for part in tensors_in(*index)
        ):
            wait("an index that is a mask, or is on the host")
    elif has_host_data and (
        name == "copy_" or (name == "__setitem__" and not any(map(on_gpu, tensors_in(args[1]))))
    ):
        if not (kwargs.get("non_blocking") or args[2:] == (True,)):
            wait("a copy between host and device")
    elif has_host_data and name not in _MAY_MIX_DEVICES:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})"
        )
