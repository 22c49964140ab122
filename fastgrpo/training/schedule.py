"""Turns TRL's batch settings into optimizer steps of whole groups."""

import logging
import math
from dataclasses import dataclass

from fastgrpo.training.batch import Batch
from fastgrpo.training.config import GRPOConfig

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
        step_size = _step_size(args)
        return cls(
            group_size=args.num_generations,
            step_size=step_size,
            generation_size=_generation_size(args, step_size),
            iterations=args.num_iterations,
            max_staleness=args.max_staleness,
        )

    @property
    def prompts_per_batch(self) -> int:
        return self.generation_size // self.group_size

    @property
    def steps_per_batch(self) -> int:
        """The optimizer steps that one generation batch serves. More than one is off-policy."""
        return self.generation_size // self.step_size * self.iterations

    @property
    def batches_ahead(self) -> int:
        """The most batches that may be sampled early, with all their steps in `max_staleness`."""
        return max((self.max_staleness + 1) // self.steps_per_batch - 1, 0)

    def batches_per_epoch(self, rows: int | None) -> int | None:
        """None for a stream, whose number of rows is not known."""
        if rows is None:
            return None
        return max(1, rows // self.prompts_per_batch)

    def can_reuse(self, batch: Batch, step: int) -> bool:
        """Whether the batch serves this step too. A resumed run may have other sizes."""
        return step % self.steps_per_batch != 0 and batch.episodes == self.generation_size

    def is_first_use(self, step: int) -> bool:
        """Whether no earlier step has learned from this one's completions."""
        return step % self.steps_per_batch < self.generation_size // self.step_size

    def part_for(self, step: int, batch: Batch) -> Batch:
        """The part of a generation batch that an optimizer step learns from."""
        start = step * self.step_size % self.generation_size
        return batch.select(range(start, start + self.step_size))


def _step_size(args: GRPOConfig) -> int:
    asked = args.per_device_train_batch_size * args.gradient_accumulation_steps
    rounded = _round_up(asked, args.num_generations)
    if rounded != asked:
        logger.warning(
            "fastgrpo: a step takes whole groups of %d, so the batch of %d completions is rounded "
            "up to %d.",
            args.num_generations,
            asked,
            rounded,
        )
    return rounded * args.world_size


def _generation_size(args: GRPOConfig, step_size: int) -> int:
    if args.generation_batch_size:
        asked = args.generation_batch_size
    elif args.steps_per_generation:
        asked = args.per_device_train_batch_size * args.world_size * args.steps_per_generation
    else:
        return step_size
    rounded = _round_up(asked, step_size)
    if rounded != asked:
        logger.warning(
            "fastgrpo: a generation batch takes whole steps of %d, so its %d completions are "
            "rounded up to %d.",
            step_size,
            asked,
            rounded,
        )
    return rounded


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
