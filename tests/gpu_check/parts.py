"""The commands that `make gpu-check` is split into, the most informative first. Each ends within eight minutes."""

from typing import NamedTuple


class Part(NamedTuple):
    command: str
    purpose: str
    tests: tuple[str, ...] = ()  # None downloads anything, or compiles for other cards.
    as_a_t4: bool = False


PARTS = {
    "paths": Part(
        "make gpu-check",
        "training and sampling in fp16 and 4 bits, without tensor cores in our kernels, as on a T4",
        (
            "tests/gpu/test_trainers.py",
            "tests/gpu/test_commands.py::test_train_runs_on_the_triton_kernels",
            "tests/gpu/test_decoding.py",
            "tests/policy/test_gemma_in_fp16.py",
            "tests/gpu/test_trained_model.py",
            "tests/gpu/test_families.py",
        ),
        as_a_t4=True,
    ),
    "faults": Part(
        "make gpu-check-faults",
        "the faults that only a card shows, and then training in the card's own precision",
        (
            "tests/gpu/test_card_faults.py",
            "tests/gpu/test_staying_warm.py",
            "tests/gpu/test_trainers.py",
            "tests/gpu/test_commands.py",
            "tests/gpu/test_families.py",
        ),
    ),
    "bench": Part("make gpu-check-bench", "the benchmark"),
    "kernels": Part(
        "make gpu-check-kernels",
        "each kernel against fp64",
        ("tests/kernels", "--ignore=tests/kernels/test_compile.py"),
    ),
    "engine": Part(
        "make gpu-check-engine",
        "the engine, scoring and the self-checks, on each architecture",
        (
            "tests/engine",
            "tests/policy/test_layers.py",
            "tests/policy/test_memory.py",
            "tests/policy/test_scoring.py",
            "tests/policy/test_self_checks.py",
        ),
    ),
}
