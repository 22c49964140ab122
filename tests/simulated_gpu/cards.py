"""The cards that can be simulated, by compute capability."""

from typing import NamedTuple


class Card(NamedTuple):
    """What `torch.cuda.get_device_properties` returns."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    L2_cache_size: int
    memory_clock_rate: int  # in kHz
    memory_bus_width: int
    warp_size: int = 32


_MIB = 2**20
CARDS = {
    "70": Card("Tesla V100-SXM2-16GB", 7, 0, 16_144 * _MIB, 80, 2048, 6 * _MIB, 877_000, 4096),
    "75": Card("Tesla T4", 7, 5, 15_095 * _MIB, 40, 1024, 4 * _MIB, 5_001_000, 256),
    "80": Card("NVIDIA A100-SXM4-40GB", 8, 0, 40_442 * _MIB, 108, 2048, 40 * _MIB, 1_215_000, 5120),
    "86": Card("NVIDIA GeForce RTX 3090", 8, 6, 24_135 * _MIB, 82, 1536, 6 * _MIB, 9_751_000, 384),
    "89": Card(
        "NVIDIA GeForce RTX 4090", 8, 9, 24_111 * _MIB, 128, 1536, 72 * _MIB, 10_501_000, 384
    ),
    "90": Card("NVIDIA H100 80GB HBM3", 9, 0, 81_079 * _MIB, 132, 2048, 50 * _MIB, 2_619_000, 5120),
}


def card_named(capability):
    if str(capability) not in CARDS:
        raise ValueError(
            f"There is no simulated GPU {capability!r}. Set SIMULATED_GPU to one of {', '.join(CARDS)}."
        )
    return CARDS[str(capability)]
