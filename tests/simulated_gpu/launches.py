"""Checks, counts and records the launches of Triton kernels, which run in Triton's interpreter."""

from tests.simulated_gpu.graphs import on_the_card
from tests.simulated_gpu.memory import on_gpu, tensors_in
from tests.simulated_gpu.state import counts, state


def watch(interpreter):
    execute, patch_language, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def patch_once(function):
        """The interpreter patches `triton.language` anew at each call inside a kernel, which is most of its time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def run(executor, *args, **kwargs):
        counts.launches[executor.fn.__name__] += 1
        patched.clear()
        execute(executor, *args, **kwargs)

    def launch(executor, *args, **kwargs):
        with on_the_card():
            pointers = tensors_in(*args, *kwargs.values())
            # A launch on host tensors alone is allowed, as it is in the interpreter without the simulator.
            if len({on_gpu(tensor) for tensor in pointers if tensor.numel()}) > 1:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if state.tape is None:
                run(executor, *args, **kwargs)
            else:
                state.tape.record(run, (executor, *args), kwargs, written=pointers)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once
