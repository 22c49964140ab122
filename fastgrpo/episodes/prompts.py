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
        if not isinstance(row, Mapping):
            raise _no_prompt(index, f"is a {type(row).__name__}")
        if self.task.makes_problems and _is_missing(row.get("prompt")):
            row = {**row, "prompt": NO_PROMPT}
        if "prompt" not in row:
            raise _no_prompt(index, f"has the columns {list(row)}")
        content = _checked_content(row["prompt"], index)
        columns = {name: value for name, value in row.items() if name != "prompt"}

        if images.has_images(content, columns):
            with _in_row(index):
                if not self.tokenises:
                    raise ValueError(
                        "there is an image, which the tokens of a rollout_func cannot hold. "
                        "Leave one out."
                    )
                return replace(self.task.prompt(content, columns), seed=index)
        if index == 0:
            _warn_of_overlooked_images(columns)
        if not self.tokenises:
            return Prompt(content, (), columns, seed=index)
        return replace(self.task.prompt(content, columns), seed=index)

    def check_images(self, dataset: Any) -> None:
        """Finds a missing image now, and not hours into the run.

        It does not read a stream, or a data set whose first row has no image.
        """
        rows = _as_rows(dataset)
        if not isinstance(rows, Sequence) or not rows or not _has_images(rows[0]):
            return
        for index, row in enumerate(rows):
            if _has_images(row):
                with _in_row(index):
                    self.task.check_images(_messages(row), row)


def _no_prompt(index: int, found: str) -> ValueError:
    return ValueError(
        f"Row {index} of the data set {found}. Each row needs a 'prompt' column. "
        "fastgrpo.load_prompts(data) finds it under other names."
    )


def _checked_content(cell: object, index: int) -> Any:
    with _in_row(index):
        content = chats.as_messages(cell)
    is_chat = isinstance(content, list) and all(map(_is_message, content))
    if not (is_chat or isinstance(content, str)) or not content:
        raise ValueError(
            f"The prompt in row {index} is {content!r:.80}. "
            "It must be a non-empty string, or a list of {'role': ..., 'content': ...} messages."
        )
    return content


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _warn_of_overlooked_images(columns: Mapping[str, Any]) -> None:
    overlooked = images.overlooked_columns(columns)
    if overlooked:
        warn_once(
            f"The column {quoted(overlooked[0]):.80} seems to hold images, and the model will not "
            "see them. If it should, rename that column to 'image'."
        )


def _as_rows(dataset: Any) -> Any:
    if frames.is_frame(dataset):
        return list(frames.records(dataset))
    return dataset


@contextmanager
def _in_row(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In row {index}, {error}") from None


def _messages(row: Mapping[str, Any]) -> Any:
    """The row's prompt, if it is a chat. Plain text holds no images."""
    if chats.is_chat(row.get("prompt")):
        return row["prompt"]
    return ""


def _has_images(row: object) -> bool:
    return isinstance(row, Mapping) and images.has_images(_messages(row), row)


def _is_missing(prompt: object) -> bool:
    return prompt is None or (isinstance(prompt, str) and not prompt)


def for_training(prompt: Prompt, seed: int, position: int) -> Prompt:
    """Gives each use of a row a new seed for its environments.

    It is never that of a held-out row, whose seed is its index.
    """
    return replace(prompt, seed=random.Random(f"{seed}/{position}").randrange(2**24, 2**31))


class PromptSource:
    """Reads lazily. A prompt that is too long is skipped and counted, never cut."""

    def __init__(self, dataset: Any, rules: PromptRules) -> None:
        if isinstance(dataset, Mapping | str):
            raise TypeError(
                f"The data set is a {type(dataset).__name__}. Pass its rows: one split, such as "
                "dataset['train'], or a list of dicts."
            )
        self.dataset = _as_rows(dataset)
        self.rules = rules
        self.size = number_of_rows(self.dataset)
        self.skipped = 0

    def once(self, seed: int | None = None) -> Iterator[Prompt]:
        """Each prompt once, shuffled if there is a seed and the data set allows it."""
        kept = 0
        skipped_in_a_row = 0
        for index, row in self._rows(seed):
            prompt = self.rules.read(row, index)
            if len(prompt.token_ids) <= self.rules.limit.tokens:
                kept += 1
                skipped_in_a_row = 0
                yield prompt
                continue
            self._count_skipped(index, prompt)
            skipped_in_a_row += 1
            if skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
                raise self.rules.limit.nothing_fits()
        if kept:
            return
        if skipped_in_a_row:
            raise self.rules.limit.nothing_fits()
        raise ValueError(
            "The data set has no rows. If it is a generator that has run out, pass a list instead."
        )

    def forever(self, seed: int | None, epoch: int) -> Iterator[Prompt]:
        """An epoch's prompts, and then the data set again and again, each time in a new order."""
        for lap in itertools.count():
            if seed is None:
                yield from self.once()
            elif lap == 0 or self.size is None:  # A stream has one endless epoch.
                yield from self.once(seed + epoch + lap)
            else:
                # The next seed belongs to the next epoch, which would repeat these very prompts.
                yield from self.once(random.Random(f"{seed}/{epoch}/{lap}").getrandbits(32))

    def _rows(self, seed: int | None) -> Iterable[tuple[int, object]]:
        if self.size is None:
            stream = self.dataset
            if seed is not None and hasattr(stream, "shuffle"):
                stream = stream.shuffle(seed=seed)
            return enumerate(stream)
        order: Iterable[Any] = range(self.size)
        if seed is not None:
            order = torch.randperm(self.size, generator=torch.Generator().manual_seed(seed)).numpy()
        return ((index, self.dataset[index]) for index in map(int, order))

    def _count_skipped(self, index: int, prompt: Prompt) -> None:
        self.skipped += 1
        if self.skipped.bit_count() == 1:  # at 1, 2, 4, 8, ...
            logger.warning(
                "fastgrpo: skipped row %d, whose prompt of %d tokens is too long for %s "
                "(%d skipped so far).",
                index,
                len(prompt.token_ids),
                self.rules.limit.setting,
                self.skipped,
            )


def number_of_rows(dataset: Any) -> int | None:
    """None for a stream, whose rows cannot be had by their index."""
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, IterableDataset):
        return None
    return len(dataset)


def in_batches(prompts: Iterator[Prompt], size: int) -> Iterator[list[Prompt]]:
    while True:
        batch = list(itertools.islice(prompts, size))
        if not batch:
            return
        yield batch
