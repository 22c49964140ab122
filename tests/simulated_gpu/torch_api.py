"""Makes `torch.cuda`, autocast and serialisation answer for the simulated card, and turns the two modes on."""

import contextlib
import functools
import threading
import types

import torch
import torch.nn.attention.bias  # It imports torch._dynamo, which must see the real functions.
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import graphs, memory, randomness, streams
from tests.simulated_gpu.functions import Functions, watched
from tests.simulated_gpu.operators import Operators
from tests.simulated_gpu.state import state, wait

_CONTEXT_BYTES = 300 * 2**20  # CUDA's own share of the card


class _NoEffect(contextlib.nullcontext):
    """With one card, there is nothing to switch to."""

    def __init__(self, *_, **__):
        super().__init__()


def simulate(card):
    for name, replacement in _cuda_functions(card).items():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch.cuda._initialized = (
        True  # Without this, gradient checkpointing would not save the card's random state.
    )
    torch.Generator = randomness.Generator
    torch.serialization.register_package(0, _tag_storage, _restore_storage)
    _autocast_on_the_cpu()
    _allow_fused_attention()
    _enter_the_modes()


def _cuda_functions(card):
    generator, usage = randomness.default_generator, memory.usage
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "get_device_properties": card,
        "default_stream": streams.DEFAULT,
        "graph_pool_handle": (0, 1),
    } | dict.fromkeys(["_lazy_init", "init", "set_device", "empty_cache", "ipc_collect"])
    return {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or card.major >= 8
        ),
        "mem_get_info": lambda device=None: (
            card.total_memory - _CONTEXT_BYTES - usage.allocated,
            card.total_memory,
        ),
        **dict.fromkeys(
            ["memory_allocated", "memory_reserved"], lambda device=None: usage.allocated
        ),
        **dict.fromkeys(
            ["max_memory_allocated", "max_memory_reserved"], lambda device=None: usage.peak
        ),
        "reset_peak_memory_stats": lambda device=None: setattr(usage, "peak", usage.allocated),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], randomness.manual_seed),
        "default_generators": (generator,),
        "get_rng_state": lambda device=None: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
        "set_rng_state_all": lambda new_states: generator.set_state(*new_states),
        **dict.fromkeys(["device", "device_of"], _NoEffect),
        "current_stream": streams.current_stream,
        "set_stream": streams.set_stream,
        "stream": streams.stream,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "synchronize": lambda device=None: wait("synchronize"),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "is_current_stream_capturing": lambda: state.tape is not None,
        "get_sync_debug_mode": lambda: state.sync_debug_mode,
        "set_sync_debug_mode": _set_sync_debug_mode,
    }


def _set_sync_debug_mode(mode):
    state.sync_debug_mode = (
        ["default", "warn", "error"].index(mode) if isinstance(mode, str) else mode
    )


def _tag_storage(storage):
    return "cuda:0" if memory.holds(storage) else None


def _restore_storage(storage, location):
    return memory.allocate(storage) if location.startswith("cuda") else None


def _autocast_on_the_cpu():
    def redirected(function, place):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            if args[place : place + 1] == ("cuda",):
                args = (*args[:place], "cpu", *args[place + 1 :])
            if kwargs.get("device_type") == "cuda":
                kwargs["device_type"] = "cpu"
            return function(*args, **kwargs)

        return wrapper

    torch.autocast.__init__ = redirected(torch.autocast.__init__, 1)
    torch.get_autocast_dtype = redirected(torch.get_autocast_dtype, 0)
    is_enabled = redirected(torch.is_autocast_enabled, 0)
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(device_type)


def _allow_fused_attention():
    torch.backends.cuda.can_use_efficient_attention = lambda params, debug=False: True


def _enter_the_modes():
    hooks = torch.autograd.graph.saved_tensors_hooks
    set_hooks, run_thread, enter = hooks.__init__, threading.Thread.run, TorchDispatchMode.__enter__

    def run_with_modes(thread):
        """Modes belong to one thread, and transformers loads weights in several."""
        with Functions(), Operators():
            run_thread(thread)

    def enter_watched(mode):
        """Another dispatch mode, such as one that counts bytes, must see tensors on the card too."""
        if not isinstance(mode, Operators):
            handler = watched(type(mode).__torch_dispatch__, keeps_destination=True)
            mode.__torch_dispatch__ = types.MethodType(handler, mode)
        return enter(mode)

    def decompose_unwatched(operator, *args, decompose=torch._ops.OpOverload.decompose, **kwargs):
        """torch's FLOP counter calls this. Under a function mode, it would call the whole operator again."""
        with memory.unwatched():
            return decompose(operator, *args, **kwargs)

    threading.Thread.run = run_with_modes
    TorchDispatchMode.__enter__ = enter_watched
    torch._ops.OpOverload.decompose = decompose_unwatched
    torch.autograd._engine_run_backward = watched(torch.autograd._engine_run_backward)
    hooks.__init__ = lambda self, pack_hook, unpack_hook: set_hooks(
        self, watched(pack_hook), watched(unpack_hook)
    )
    Functions().__enter__()
    Operators().__enter__()
