"""Turns TRL's batch settings into optimizer steps of whole groups."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torch.utils.data import IterableDataset
from transformers import TrainerState

from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.prompts import PromptSource
from fastgrpo.training.types import Sample, Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    group_size: int
    step_size: int  # completions in an optimizer step, over all ranks
    generation_size: int  # completions sampled at once, a multiple of step_size
    iterations: int

    @classmethod
    def of(cls, args: GRPOConfig) -> "Schedule":
        asked = args.per_device_train_batch_size * args.gradient_accumulation_steps
        step_size = _round_up(asked, args.num_generations)
        if step_size != asked:
            logger.warning(
                "fastgrpo: a step takes whole groups of %d, so the batch of %d completions is rounded up to %d.",
                args.num_generations, asked, step_size,
            )  # fmt: skip
        step_size *= args.world_size
        micro_batch = args.per_device_train_batch_size * args.world_size
        sampled = args.generation_batch_size or micro_batch * (args.steps_per_generation or 0)
        generation_size = _round_up(sampled or step_size, step_size)
        if sampled and generation_size != sampled:
            logger.warning(
                "fastgrpo: a generation batch takes whole steps of %d, so its %d completions are rounded up to %d.",
                step_size, sampled, generation_size,
            )  # fmt: skip
        return cls(args.num_generations, step_size, generation_size, args.num_iterations)

    @property
    def prompts_per_generation(self) -> int:
        return self.generation_size // self.group_size

    @property
    def turns(self) -> int:
        """The optimizer steps that one generation batch serves. With more than one, training is off-policy."""
        return self.generation_size // self.step_size * self.iterations

    def part(self, samples: list[Sample], turn: int) -> list[Sample]:
        start = turn * self.step_size % self.generation_size
        return samples[start : start + self.step_size]


@dataclass
class Steps(IterableDataset[Step]):
    """One epoch's steps. It always has its full length: later prompts stand in for skipped ones."""

    source: PromptSource
    schedule: Schedule
    seed: int | None  # None keeps the data set's order
    state: Callable[[], TrainerState]

    def __len__(self) -> int:
        if self.source.size is None:
            raise TypeError("An iterable data set has no length.")
        return max(1, self.source.size // self.schedule.prompts_per_generation) * self.schedule.turns

    def __iter__(self) -> Iterator[Step]:
        state = self.state()
        if 0 < state.max_steps <= state.global_step:  # Resumed after its last step, `Trainer` would take one more.
            return iter(())
        if self.source.size is None:
            return self._steps(epoch=0)
        return islice(self._steps(state.global_step // len(self)), len(self))

    def _steps(self, epoch: int) -> Iterator[Step]:
        prompts = self.source.forever(None if self.seed is None else self.seed + epoch)
        while batch := list(islice(prompts, self.schedule.prompts_per_generation)):
            yield from (Step(prompts=batch, turn=turn) for turn in range(self.schedule.turns))


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
