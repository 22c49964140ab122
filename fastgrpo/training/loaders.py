"""The data loaders that `transformers.Trainer` expects. `Rollouts` reads the prompts, so training's only counts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from fastgrpo.episodes.prompts import PromptRules, PromptSource, for_training, in_batches
from fastgrpo.episodes.types import Prompt
from fastgrpo.training.prompt_queue import PromptQueue
from fastgrpo.training.schedule import Schedule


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
        # Resumed after its last step, `Trainer` would take one more.
        has_ended = 0 < state.max_steps <= state.global_step
        return islice(({} for _ in count()), 0 if has_ended else self.length)


class PromptLoaders(Trainer):
    _schedule: Schedule
    _rules: PromptRules

    def get_train_dataloader(self) -> DataLoader[dict[str, Any]]:
        batches = self._schedule.batches_per_epoch(self._training_prompts().size)
        return DataLoader(
            _Placeholders(self, batches and batches * self._schedule.steps_per_batch),
            batch_size=None,
        )

    def get_eval_dataloader(
        self, eval_dataset: str | Iterable[Any] | None = None
    ) -> list[list[Prompt]]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = (
                self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
            )
        if eval_dataset is None:
            raise ValueError(
                "There is nothing to evaluate on. Pass eval_dataset, whose rows have a 'prompt' column."
            )
        group_size = self.args.num_generations_eval or self.args.num_generations
        size = -(-self.args.per_device_eval_batch_size // group_size) * self.args.world_size
        return list(in_batches(PromptSource(eval_dataset, self._rules).once(), size))

    def floating_point_ops(self, inputs: object) -> int:
        """`Trainer` would look for `input_ids` in a placeholder, and warn that there are none."""
        return 0

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        return len(dataloader) * self._schedule.step_size

    def _total_steps(self) -> int:
        """As `Trainer` will count them. It is 0 for a stream without `max_steps`, which `Trainer` refuses."""
        batches, args = (
            self._schedule.batches_per_epoch(self._training_prompts().size) or 0,
            self.args,
        )
        by_epochs = math.ceil(args.num_train_epochs * (batches * self._schedule.steps_per_batch))
        return args.max_steps if args.max_steps > 0 else by_epochs

    def _training_prompts(self) -> PromptSource:
        if self.train_dataset is None:
            message = "There is nothing to train on. Pass train_dataset, whose rows have a 'prompt' column."
            if self._rules.task.has_environment:
                message += " Or set max_steps, and let the environment make up the problems."
            raise ValueError(message)
        return PromptSource(self.train_dataset, self._rules)

    def _prompt_queue(self, first_step: int) -> PromptQueue:
        """The queue as it is at `first_step` if no prompt was replaced. A checkpoint's own state may then be loaded."""
        args, schedule, source = self.args, self._schedule, self._training_prompts()
        seed = (
            None
            if not args.shuffle_dataset
            else args.seed
            if args.data_seed is None
            else args.data_seed
        )
        batches = schedule.batches_per_epoch(source.size)
        length = batches and batches * schedule.prompts_per_batch

        def prompts_from(position: int) -> Iterator[Prompt]:
            """An epoch always has its full length, since later prompts stand in for those that are too long."""
            first_epoch, skip = divmod(position, length) if length else (0, position)
            for epoch in count(first_epoch):
                for prompt in islice(
                    source.forever(seed, epoch), skip if epoch == first_epoch else 0, length
                ):
                    yield for_training(prompt, args.seed, position)
                    position += 1

        started = math.ceil(
            first_step / schedule.steps_per_batch
        )  # The checkpoint has a half-used batch's samples.
        if args.ignore_data_skip:
            started = started // batches * batches if batches else 0
        position = started * schedule.prompts_per_batch
        return PromptQueue(prompts_from, position, args.seed if args.skip_flat_prompts else None)
