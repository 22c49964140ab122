"""The one evaluation. The trainer, `evaluate`, the dry run and `ask` all sample through it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.scored import Logged, ScoredGroup
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.types import Prompt
from fastgrpo.util.ranks import Ranks


class Scored(NamedTuple):
    groups: list[ScoredGroup]
    logged: list[Logged]  # what the reward functions gave to `log_metric` meanwhile


def score_prompts(
    source: Source,
    batches: Iterable[Sequence[Prompt]],
    params: SamplingParams,
    title: str | None,
    state: TrainerState | None = None,
    ranks: Ranks | None = None,
) -> Iterator[Scored]:
    """A group for every prompt, from the weights as they are. Each rank samples its share.

    With a `title`, the first rank shows a progress bar.
    """
    ranks = ranks or Ranks()
    own_batches = [ranks.share(batch) for batch in batches]
    title = title if ranks.is_first else None
    for own in source.each_batch(own_batches, params, state or TrainerState(), title):
        shares, logged = zip(*ranks.gather((own, source.pop_logged())), strict=True)
        yield Scored(ranks.joined(shares), list(chain(*logged)))
