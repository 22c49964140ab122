"""Turns TRL's batch settings into optimizer steps of whole groups."""

import logging
import math
from dataclasses import dataclass

from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.types import Sample

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    group_size: int
    step_size: int  # completions in an optimizer step, over all ranks
    generation_size: int  # completions sampled at once, a multiple of step_size
    iterations: int
    max_staleness: int

    @classmethod
    def of(cls, args: GRPOConfig) -> "Schedule":
        asked = args.per_device_train_batch_size * args.gradient_accumulation_steps
        step_size = _round_up(asked, args.num_generations)
        if step_size != asked:
            logger.warning(
                "fastgrpo: a step takes whole groups of %d, so the batch of %d completions is rounded up to %d.",
                args.num_generations,
                asked,
                step_size,
            )
        step_size *= args.world_size
        micro_batch = args.per_device_train_batch_size * args.world_size
        sampled = args.generation_batch_size or micro_batch * (args.steps_per_generation or 0)
        generation_size = _round_up(sampled or step_size, step_size)
        if sampled and generation_size != sampled:
            logger.warning(
                "fastgrpo: a generation batch takes whole steps of %d, so its %d completions are rounded up to %d.",
                step_size,
                sampled,
                generation_size,
            )
        return cls(
            args.num_generations,
            step_size,
            generation_size,
            args.num_iterations,
            args.max_staleness,
        )

    @property
    def prompts_per_batch(self) -> int:
        return self.generation_size // self.group_size

    @property
    def steps_per_batch(self) -> int:
        """The optimizer steps that one generation batch serves. With more than one, training is off-policy."""
        return self.generation_size // self.step_size * self.iterations

    @property
    def batches_ahead(self) -> int:
        """The most generation batches that may be sampled early. Even their last steps stay within `max_staleness`."""
        return max((self.max_staleness + 1) // self.steps_per_batch - 1, 0)

    def batches_per_epoch(self, rows: int | None) -> int | None:
        """None for a stream, whose number of rows is not known."""
        return None if rows is None else max(1, rows // self.prompts_per_batch)

    def samples_for(self, step: int, batch: list[Sample]) -> list[Sample]:
        """The part of a generation batch that an optimizer step learns from."""
        start = step * self.step_size % self.generation_size
        return batch[start : start + self.step_size]


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
