"""The order in which training meets its prompts, and the number of steps that they make."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from fastgrpo.episodes.prompts import PromptSource, for_training
from fastgrpo.episodes.types import Prompt
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.prompt_queue import PromptQueue
from fastgrpo.training.schedule import Schedule


@dataclass(frozen=True)
class Epochs:
    prompts: PromptSource
    schedule: Schedule
    args: GRPOConfig

    @property
    def batches(self) -> int | None:
        """The generation batches in an epoch. None for a stream, which has one endless epoch."""
        return self.schedule.batches_per_epoch(self.prompts.size)

    @property
    def steps(self) -> int | None:
        """The optimizer steps in an epoch."""
        if self.batches is None:
            return None
        return self.batches * self.schedule.steps_per_batch

    @property
    def total_steps(self) -> int:
        """As `Trainer` counts them. It is 0 for a stream without `max_steps`, which is refused."""
        if self.args.max_steps > 0:
            return self.args.max_steps
        return math.ceil(self.args.num_train_epochs * (self.steps or 0))

    def queue(self, first_step: int) -> PromptQueue:
        """The queue at `first_step`, if no prompt was replaced. A checkpoint may then load it."""
        # A checkpoint has the samples of a batch that is half used.
        started = math.ceil(first_step / self.schedule.steps_per_batch)
        if self.args.ignore_data_skip:
            started = self._start_of_epoch(started)
        position = started * self.schedule.prompts_per_batch
        skip_seed = self.args.seed if self.args.skip_flat_prompts else None
        return PromptQueue(self._prompts_from, position, skip_seed)

    def loader(self, trainer: Trainer) -> DataLoader[dict[str, Any]]:
        """`Trainer` expects a data loader. The queue gives the prompts, so this one only counts."""
        return DataLoader(_Placeholders(trainer, self.steps), batch_size=None)

    def _prompts_from(self, position: int) -> Iterator[Prompt]:
        """An epoch has its full length, since later prompts stand in for any that are too long."""
        seed = self._shuffling_seed()
        length = None
        first_epoch = 0
        skip = position
        if self.batches is not None:
            length = self.batches * self.schedule.prompts_per_batch
            first_epoch, skip = divmod(position, length)
        for epoch in count(first_epoch):
            for prompt in islice(self.prompts.forever(seed, epoch), skip, length):
                yield for_training(prompt, self.args.seed, position)
                position += 1
            skip = 0

    def _start_of_epoch(self, batch: int) -> int:
        if self.batches is None:
            return 0
        return batch - batch % self.batches

    def _shuffling_seed(self) -> int | None:
        if not self.args.shuffle_dataset:
            return None
        return self.args.seed if self.args.data_seed is None else self.args.data_seed


@dataclass
class _Placeholders(IterableDataset[dict[str, Any]]):
    """One empty item for each optimizer step of an epoch."""

    trainer: Trainer
    length: int | None

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("An iterable data set has no length.")
        return self.length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        state = self.trainer.state
        if 0 < state.max_steps <= state.global_step:
            return iter(())  # Resumed after its last step, `Trainer` would take one more.
        return islice(({} for _ in count()), self.length)
