"""From the rows of a data set, sized or iterable, to tokenised prompts."""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fastgrpo.data import chats, frames, images
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import NO_PROMPT, Prompt
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.policy.prepare import PromptLimit
from fastgrpo.util.text import quoted

logger = logging.getLogger(__name__)

ROWS_WITHOUT_DATA = 1000  # in an epoch, if an environment makes up the problems
# A stream cannot be read to its end to learn that no prompt fits.
_MOST_SKIPPED_IN_A_ROW = 10_000


@dataclass(frozen=True)
class PromptRules:
    task: Task
    tokenises: bool = True  # False when a rollout_func does that

    @property
    def limit(self) -> PromptLimit:
        return self.task.prompt_limit

    def read(self, row: object, index: int) -> Prompt:
        if (
            self.task.has_environment
            and isinstance(row, Mapping)
            and _is_missing(row.get("prompt"))
        ):
            row = {**row, "prompt": NO_PROMPT}
        if not isinstance(row, Mapping) or "prompt" not in row:
            found = (
                f"has the columns {list(row)}"
                if isinstance(row, Mapping)
                else f"is a {type(row).__name__}"
            )
            raise ValueError(
                f"Row {index} of the data set {found}. Each row needs a 'prompt' column. "
                "fastgrpo.load_prompts(data) finds it under other names."
            )
        with _in_row(index):
            content = chats.as_messages(row["prompt"])
        is_chat = isinstance(content, list) and all(
            isinstance(each, Mapping) and "role" in each for each in content
        )
        if not (is_chat or isinstance(content, str)) or not content:
            raise ValueError(
                f"The prompt in row {index} is {content!r:.80}. "
                "It must be a non-empty string, or a list of {'role': ..., 'content': ...} messages."
            )
        columns = {name: value for name, value in row.items() if name != "prompt"}
        if not images.has_images(content, columns):
            if index == 0 and (overlooked := images.overlooked_columns(columns)):
                warn_once(
                    f"The column {quoted(overlooked[0]):.80} seems to hold images, and the model will not see them. "
                    "If it should, rename that column to 'image'."
                )
            prompt = (
                self.task.prompt(content, columns)
                if self.tokenises
                else Prompt(content, (), columns)
            )
            return replace(prompt, seed=index)
        with _in_row(index):
            if not self.tokenises:
                raise ValueError(
                    "there is an image, which the tokens of a rollout_func cannot hold. Leave one out."
                )
            return replace(self.task.prompt(content, columns), seed=index)

    def check_images(self, dataset: Any) -> None:
        """Finds a missing image now, and not hours into the run. A stream, or rows without images, are not read."""
        rows = list(frames.records(dataset)) if frames.is_frame(dataset) else dataset
        if isinstance(rows, Sequence) and rows and _has_images(rows[0]):
            for index, row in enumerate(rows):
                if _has_images(row):
                    with _in_row(index):
                        self.task.check_images(_content(row), row)


@contextmanager
def _in_row(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In row {index}, {error}") from None


def _content(row: Mapping[str, Any]) -> Any:
    return row["prompt"] if chats.is_chat(row.get("prompt")) else ""


def _has_images(row: object) -> bool:
    return isinstance(row, Mapping) and images.has_images(_content(row), row)


def _is_missing(prompt: object) -> bool:
    return prompt is None or (isinstance(prompt, str) and not prompt)


def for_training(prompt: Prompt, seed: int, position: int) -> Prompt:
    """Each use of a row has a new seed for its environments, and never that of a held-out row, which is its index."""
    return replace(prompt, seed=random.Random(f"{seed}/{position}").randrange(2**24, 2**31))


class PromptSource:
    """Reads lazily. A prompt that is too long is skipped and counted, never cut."""

    def __init__(self, dataset: Any, rules: PromptRules) -> None:
        if isinstance(dataset, Mapping | str):
            raise TypeError(
                f"The data set is a {type(dataset).__name__}. Pass its rows: one split, such as dataset['train'], "
                "or a list of dicts."
            )
        self.dataset: Any = list(frames.records(dataset)) if frames.is_frame(dataset) else dataset
        self.rules, self.size = rules, number_of_rows(self.dataset)
        self.skipped = 0

    def once(self, seed: int | None = None) -> Iterator[Prompt]:
        """Each prompt once, shuffled if there is a seed and the data set allows it."""
        kept = in_a_row = 0
        for index, row in self._rows(seed):
            prompt = self.rules.read(row, index)
            if len(prompt.token_ids) <= self.rules.limit.tokens:
                kept, in_a_row = kept + 1, 0
                yield prompt
                continue
            self._count_skipped(index, prompt)
            in_a_row += 1
            if in_a_row == _MOST_SKIPPED_IN_A_ROW:
                break
        if in_a_row and (not kept or in_a_row == _MOST_SKIPPED_IN_A_ROW):
            raise self.rules.limit.nothing_fits()
        if not kept:
            raise ValueError(
                "The data set has no rows. If it is a generator that has run out, pass a list instead."
            )

    def forever(self, seed: int | None, epoch: int) -> Iterator[Prompt]:
        """An epoch's prompts, and then the data set again and again, each time in a new order."""
        for lap in itertools.count():
            if seed is None or lap == 0 or self.size is None:  # A stream has one endless epoch.
                yield from self.once(None if seed is None else seed + epoch + lap)
            else:  # The next seed belongs to the next epoch, which would start with the very same prompts.
                yield from self.once(random.Random(f"{seed}/{epoch}/{lap}").getrandbits(32))

    def _rows(self, seed: int | None) -> Iterable[tuple[int, object]]:
        if self.size is None:
            shuffles = seed is not None and hasattr(self.dataset, "shuffle")
            return enumerate(self.dataset.shuffle(seed=seed) if shuffles else self.dataset)
        order: Iterable[Any] = range(self.size)
        if seed is not None:
            order = torch.randperm(self.size, generator=torch.Generator().manual_seed(seed)).numpy()
        return ((index, self.dataset[index]) for index in map(int, order))

    def _count_skipped(self, index: int, prompt: Prompt) -> None:
        self.skipped += 1
        if self.skipped.bit_count() == 1:  # at 1, 2, 4, 8, ...
            logger.warning(
                "fastgrpo: skipped row %d, whose prompt of %d tokens is too long for %s (%d skipped so far).",
                index,
                len(prompt.token_ids),
                self.rules.limit.setting,
                self.skipped,
            )


def number_of_rows(dataset: Any) -> int | None:
    """None for a stream, whose rows cannot be had by their index."""
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return len(dataset) if is_indexed and not isinstance(dataset, IterableDataset) else None


def warn_of_overlap(training: Any, held_out: Any) -> None:
    """A score on prompts that were trained on says little. Streams are not compared, since reading may use them up."""

    def prompts(dataset: Any) -> Iterator[str]:
        names = getattr(dataset, "column_names", None) or ()
        if "prompt" in names and number_of_rows(dataset) and not images.column_names(names):
            dataset = (
                dataset.with_format(None).select_columns("prompt")
                if dataset.format["type"] != "custom"
                else ()
            )
        elif frames.is_frame(dataset):
            dataset = frames.records(dataset)
        elif not isinstance(dataset, Sequence):
            dataset = ()
        rows = (row for row in dataset if isinstance(row, Mapping) and "prompt" in row)
        # With another image, the same text is another prompt. The text of a PIL image has its address in memory.
        return (
            str(row["prompt"]) + "".join(f" {x}" for x in images.in_columns(row)) for row in rows
        )

    parts = held_out.values() if isinstance(held_out, Mapping) else [held_out]
    if (unseen := {text for part in parts for text in prompts(part)}) and (
        both := unseen.intersection(prompts(training))
    ):
        logger.warning(
            "fastgrpo: %d of the %d held-out prompts are also in the training data, so the held-out score is too "
            "high. Evaluate on other rows. One of them is %.200s",
            len(both),
            len(unseen),
            quoted(min(both)),
        )


def in_batches(prompts: Iterator[Prompt], size: int) -> Iterator[list[Prompt]]:
    while batch := list(itertools.islice(prompts, size)):
        yield batch
