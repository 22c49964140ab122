"""How much fits: the update's micro-batches, what each keeps for backward, and the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import psutil
import torch

from fastgrpo.layers.activations import Keep
from fastgrpo.patches import launch
from fastgrpo.patches.vllm.peak import peak_on
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.packing import AnySequence, TokenSequence, split, token_cost

# None chooses by the free memory.
Checkpointing = bool | Literal["offload"] | None

# The share of free memory that a plan may count on. The rest covers fragmentation and the
# optimizer's first step.
USABLE = {"cuda": 0.6, "cpu": 0.4}
# This many tokens in a micro-batch keep the device busy. Joining more groups only takes memory.
_ENOUGH_TOKENS = {"cuda": 8192, "cpu": 2048}
_FEWEST_TOKENS = 1024
_TIME = {Keep.ALL: 1.0, Keep.BLOCK_INPUTS: 1.2, Keep.INPUT: 1.7, Keep.INPUT_ON_HOST: 1.7}


@dataclass(frozen=True)
class UpdatePlan:
    """`capacities` has the tokens that fit in a micro-batch with each `Keep`, fastest first."""

    capacities: dict[Keep, int]
    enough_tokens: int

    @property
    def most_tokens(self) -> int:
        return max(self.capacities.values())

    @property
    def leanest(self) -> Keep:
        return list(self.capacities)[-1]

    def at_most(self, tokens: int) -> "UpdatePlan":
        capacities = {keep: min(most, tokens) for keep, most in self.capacities.items()}
        return UpdatePlan(capacities, self.enough_tokens)

    def keep(self, tokens: int) -> Keep:
        """The fastest choice of stored activations that fits, or else the leanest."""
        for keep, most in self.capacities.items():
            if tokens <= most:
                return keep
        return self.leanest

    def batches(
        self, sequences: Sequence[AnySequence], *, packed: bool, limit: int | None = None
    ) -> list[list[AnySequence]]:
        """The fastest split into micro-batches. `limit` is the user's own budget of tokens.

        Small micro-batches need no recomputation, and large ones repeat fewer prompts.
        """
        if limit:
            return split(sequences, limit, packed=packed)

        def work(batch: Sequence[TokenSequence]) -> float:
            tokens = token_cost(batch, packed=packed)
            least = min(_FEWEST_TOKENS, self.most_tokens)  # A smaller pass is no faster.
            return max(tokens, least) * _TIME[self.keep(tokens)]

        cuts = (
            split(sequences, most, packed=packed, enough=self.enough_tokens)
            for most in self.capacities.values()
        )
        return min(cuts, key=lambda cut: sum(map(work, cut)))


def plan_update(
    footprint: Footprint, device_type: str, room: int, checkpointing: Checkpointing
) -> UpdatePlan:
    allowed = {
        None: list(Keep),
        False: [Keep.ALL, Keep.BLOCK_INPUTS],
        True: [Keep.INPUT],
        "offload": [Keep.INPUT_ON_HOST],
    }[checkpointing]
    if device_type == "cpu" and checkpointing is None:  # The host is the device.
        allowed.remove(Keep.INPUT_ON_HOST)
    capacities = {keep: footprint.most_tokens(room, keep) for keep in allowed}
    if Keep.INPUT_ON_HOST in capacities:
        # torch rounds pinned blocks up to a power of two, which the CPU's share leaves room for.
        on_the_host = usable_bytes(torch.device("cpu")) // footprint.host_token
        capacities[Keep.INPUT_ON_HOST] = min(capacities[Keep.INPUT_ON_HOST], on_the_host)
    return UpdatePlan(capacities, _ENOUGH_TOKENS[device_type])


def resolved_checkpointing(at_load: Checkpointing, in_config: bool | None) -> Checkpointing:
    """The trainer's setting wins over the one given at load, but its True keeps "offload"."""
    if in_config is None or (in_config and at_load):
        return at_load
    return in_config


def lasting_cache_tokens(
    footprint: Footprint,
    device: torch.device,
    max_seq_length: int,
    gpu_memory_utilization: float | None,
    *,
    released: bool,
) -> int:
    """The size of a KV cache that is fixed before training.

    One that is not `released` for the update leaves room for it.
    """
    room = cache_bytes(device, gpu_memory_utilization)
    if not released and gpu_memory_utilization is None:
        update_bytes = footprint.update(max(max_seq_length, _FEWEST_TOKENS), Keep.INPUT)
        room = min(room // 2, room - update_bytes)
    tokens = room // footprint.cache_token
    if tokens < max_seq_length:
        raise MemoryError(
            f"there is room for a KV cache of {max(tokens, 0)} tokens, and one sequence needs "
            f"{max_seq_length}. Lower max_seq_length, or raise gpu_memory_utilization"
        )
    return tokens


def cache_bytes(device: torch.device, gpu_memory_utilization: float | None) -> int:
    """The room for a KV cache. `gpu_memory_utilization` caps this process's share of the card."""
    room = usable_bytes(device)
    if device.type == "cuda" and gpu_memory_utilization is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        room = min(room, int(gpu_memory_utilization * total) - torch.cuda.memory_allocated(device))
    return room


def used_bytes(device: torch.device) -> int:
    """On a GPU, the peak of tensors so far, less a released KV cache. On a CPU, the RSS now."""
    if device.type == "cuda":
        return peak_on(device).read()
    return psutil.Process().memory_info().rss


def free_share(device: torch.device) -> float:
    """The share of the device's memory that is free, as vLLM would measure it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return free / total
    return psutil.virtual_memory().available / psutil.virtual_memory().total


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + idle
    else:
        free = psutil.virtual_memory().available // launch.local_size()
    return usable(free, device)


def usable(free: int, device: torch.device) -> int:
    return int(free * USABLE[kind_of(device)])


def kind_of(device: torch.device) -> str:
    """`meta` stands for a GPU whose work is being counted."""
    return "cpu" if device.type == "cpu" else "cuda"


def optimizer_bytes(model: torch.nn.Module) -> int:
    """What a step needs beside activations: gradients, AdamW's two moments and one temporary."""
    return 4 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
