"""`Batch`: the tokens that a step learns from, with an advantage and a weight for each."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from torch import Tensor

from fastgrpo.episodes.scored import ScoredGroup, trajectories_of
from fastgrpo.episodes.types import SampledSequence
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.training.advantages import AdvantageFunction, episode_advantages
from fastgrpo.training.downsampling import most_varied, only
from fastgrpo.training.turn_credit import views_from_each_turn

TokenValues = tuple[float, ...]  # one for each scored token of a sequence
_HINT_ADVANTAGE = 1.0  # about that of a right answer in a group of which half are right


@dataclass(frozen=True)
class Sample(TokenSequence):
    """One sequence of an episode, as a loss sees it. Checkpoints store these fields."""

    episode: int  # its episode's place in the batch
    advantages: TokenValues
    weights: TokenValues = ()  # each token's share of the step's loss, once the step is known
    engine_logprobs: TokenValues | None = None
    old_logprobs: TokenValues | None = None  # None while the policy is the one that sampled it
    ref_logprobs: TokenValues | None = None
    entropy_mask: tuple[bool, ...] | None = None  # the tokens that `top_entropy_quantile` keeps
    # [tokens, the teacher's width], for the first scored tokens. Only a step has them.
    teacher_states: Tensor | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Batch:
    """Whole groups, one after another. An episode may have any number of samples."""

    samples: Sequence[Sample]
    episode_advantages: Sequence[float]  # what each episode's first turn was given
    group_size: int

    @property
    def episodes(self) -> int:
        return len(self.episode_advantages)

    @property
    def groups(self) -> int:
        return self.episodes // self.group_size

    @property
    def scored(self) -> int:
        return sum(sample.scored for sample in self.samples)

    def group_of(self, sample: Sample) -> int:
        return sample.episode // self.group_size

    def teaching_groups(self) -> set[int]:
        """The groups in which some token has an advantage to learn from."""
        return {self.group_of(sample) for sample in self.samples if any(sample.advantages)}

    def select(self, episodes: Sequence[int]) -> "Batch":
        """A batch of only these episodes, which must be in order."""
        places = {episode: place for place, episode in enumerate(episodes)}
        samples = [
            replace(sample, episode=places[sample.episode])
            for sample in self.samples
            if sample.episode in places
        ]
        advantages = [self.episode_advantages[episode] for episode in episodes]
        return Batch(samples, advantages, self.group_size)


def make_batch(
    groups: Sequence[ScoredGroup],
    settings: TrainingSettings,
    reward_weights: Tensor,
    advantage_func: AdvantageFunction | None = None,
) -> Batch:
    """Gives every token that the model wrote the advantage of its episode, or of its turn.

    An episode that down-sampling leaves out keeps its place, and none of its tokens is scored.
    """
    size = len(groups[0].trajectories)
    kept = [most_varied(group, settings.num_generations_trained or size) for group in groups]
    smaller = list(map(only, groups, kept))
    episodes = [size * place + member for place, own in enumerate(kept) for member in own]
    by_turn = [
        episode_advantages(view, settings, reward_weights, advantage_func)
        for view in views_from_each_turn(smaller, settings.turn_discount)
    ]
    trained = dict(zip(episodes, zip(*by_turn, strict=True), strict=True))

    advantages = [trained.get(episode, (0.0,)) for episode in range(size * len(groups))]
    samples = []
    for episode, trajectory in enumerate(trajectories_of(groups)):
        is_masked = trajectory.truncated and settings.mask_truncated_completions
        is_masked |= episode not in trained
        for sequence in trajectory.sequences:
            sample = _sample(sequence, episode, advantages[episode], is_masked=is_masked)
            hint = trajectory.prompt.hint
            if hint and episode in trained:
                sample = _with_hint_trained(sample, len(hint.token_ids))
            samples.append(sample)
    return Batch(samples, [own[0] for own in advantages], group_size=size)


def _sample(
    sequence: SampledSequence, episode: int, by_turn: Sequence[float], *, is_masked: bool
) -> Sample:
    """`by_turn` has the advantage of each turn, or one for them all."""
    mask = (False,) * len(sequence.mask) if is_masked else sequence.mask
    advantages = (by_turn[0],) * sum(mask)
    if len(by_turn) > 1:
        advantages = tuple(by_turn[turn] for turn in compress(sequence.turns, mask))
    engine_logprobs = None
    if sequence.logprobs is not None:
        engine_logprobs = tuple(compress(sequence.logprobs, mask))
    return Sample(
        prompt_ids=sequence.prompt_ids,
        completion_ids=sequence.completion_ids,
        mask=mask,
        episode=episode,
        advantages=advantages,
        engine_logprobs=engine_logprobs,
    )


def _with_hint_trained(sample: Sample, length: int) -> Sample:
    """The hint is taught as it is, like an example. No engine has sampled its tokens.

    As mere context it would leave the model waiting for hints, and never learning how to begin.
    """
    return replace(
        sample,
        mask=(True,) * length + sample.mask[length:],
        advantages=(_HINT_ADVANTAGE,) * length + sample.advantages,
        engine_logprobs=(math.nan,) * length + (sample.engine_logprobs or ()),
    )


def with_weights(step: Batch, loss_type: str, max_completion_length: int | None = None) -> Batch:
    """Gives each token its share of the step's loss, as `loss_type` averages.

    An episode weighs the same however many sequences it has.
    """
    lengths = Counter[int]()
    for sample in step.samples:
        lengths[sample.episode] += sample.scored
    all_tokens = lengths.total()

    def divisor(episode: int) -> int:
        if loss_type in ("grpo", "sapo"):
            return step.episodes * lengths[episode]
        if loss_type == "dr_grpo":
            assert max_completion_length is not None
            return step.episodes * max_completion_length
        return all_tokens

    samples = []
    for sample in step.samples:
        weights: TokenValues = ()
        if sample.scored:
            weights = (1 / divisor(sample.episode),) * sample.scored
        samples.append(replace(sample, weights=weights))
    return replace(step, samples=samples)
