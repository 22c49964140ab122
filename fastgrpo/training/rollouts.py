"""`Rollouts` gives training its groups. It samples ahead as far as allowed, and replaces flat ones.

A group is flat if all its rewards are equal, so that it teaches nothing.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.scored import Logged, ScoredGroup
from fastgrpo.episodes.source import PendingGroup, Source
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.hints import Hints, hint_length, hint_metrics
from fastgrpo.training.lookahead import Lookahead
from fastgrpo.training.metrics import group_metrics, mean_rewards, nanmeans
from fastgrpo.training.prompt_queue import Draw, PromptQueue
from fastgrpo.training.schedule import Schedule
from fastgrpo.util.ranks import Ranks


@dataclass(eq=False)
class Slot:
    """The place of one group in a coming batch. If the group is flat, another may replace it."""

    draws: list[Draw] = field(default_factory=list)  # the prompts that were tried for it
    groups: list[ScoredGroup] = field(default_factory=list)  # one for each scored draw
    hinted: list[ScoredGroup] = field(default_factory=list)  # the last draw's, if that failed
    pending: PendingGroup | None = None
    is_full: bool = False
    started: int = 0  # the number of the batch during which the last draw was started
    due: int = 0  # the number of the last batch that may take it

    @property
    def trained(self) -> ScoredGroup:
        return (self.hinted or self.groups)[-1]


class SampledGroups(NamedTuple):
    """What sampling gave for one generation batch."""

    groups: list[ScoredGroup]  # to learn from
    first: list[ScoredGroup]  # each place's first, sampled with no hint and whatever its rewards
    tried: list[ScoredGroup]  # all that were sampled for them, flat ones included
    metrics: dict[str, float]
    logged: list[Logged]
    reward_seconds: float


class Rollouts(AbstractContextManager["Rollouts"]):
    """For one call of `train`. Each rank fills its share of a batch, and then gets all groups."""

    def __init__(
        self,
        new_source: Callable[..., Source],
        queue: PromptQueue,
        args: GRPOConfig,
        schedule: Schedule,
        ranks: Ranks,
        hints: Hints | None = None,
    ) -> None:
        self._hints = hints
        self._new_source = new_source
        self._queue = queue
        self._args = args
        self._schedule = schedule
        self._ranks = ranks
        self._size = schedule.prompts_per_batch // ranks.count  # this rank's groups in a batch
        self._begin()

    def _begin(self) -> None:
        self._source = self._new_source(samples_ahead=self._schedule.batches_ahead > 0)
        self._lookahead = Lookahead(self._schedule.batches_ahead)
        self._slots: list[Slot] = []
        self._in_use: set[int] = set()  # the positions in the queue of all ranks' draws
        self._latest: list[Slot] = []  # all ranks' slots of the batch that is being trained on
        self._number = 0  # of the next batch
        self._age = 0.0  # of the latest batch's groups, in batches

    def __exit__(self, *_: object) -> None:
        self._source.__exit__()

    def restart(self) -> None:
        """Drops the groups that were sampled ahead. Their prompts are still in the queue."""
        self._source.__exit__()
        self._begin()

    def try_out(self, places: range, state: TrainerState) -> list[float]:
        """The mean rewards of some of the coming prompts, always with the same random numbers."""
        draws = self._queue.upcoming(places.stop, in_use=())[places.start :]
        prompts = [draw.prompt for draw in draws]
        seed = self._args.seed + places.start
        params = self._args.sampling_params(self._schedule.group_size, seed=seed)
        with torch.no_grad(), self._source.policy.evaluating(), self._new_source() as source:
            (scored,) = score_prompts(source, [prompts], params, None, state, self._ranks)
        return [group.rewards.nanmean().item() for group in scored.groups]

    def next_batch(self, params: SamplingParams, state: TrainerState) -> SampledGroups:
        """Samples and scores until a batch is ready."""
        source = self._source
        steps_left = state.max_steps - state.global_step
        later_batches = max(math.ceil(steps_left / self._schedule.steps_per_batch) - 1, 0)
        ahead = min(self._lookahead.allowed, later_batches)
        draws = self._draws(later_batches)
        waited_before = source.reward_seconds

        source.engine.weights_changed()
        while not self._ready(ahead):
            self._start(draws, ahead, params)
            if self._should_score():
                source.score(state)
            elif source.sampling:
                # Until a group or a reward function ends, the slots have nothing new.
                under_way = len(source.sampling)
                while len(source.sampling) == under_way and not source.has_returned.is_set():
                    source.sample(state)
            else:
                self._lookahead.waited(source.wait())
            if source.has_returned.is_set():
                source.has_returned.clear()
                self._collect(params)
        source.engine.pause()
        return self._take(self._ready(ahead), ahead, source.reward_seconds - waited_before)

    def _take(self, batch: list[Slot], ahead: int, waited: float) -> SampledGroups:
        """Joins this rank's full slots with those of the others."""
        self._slots = _without(self._slots, batch)
        in_use = [draw.position for slot in self._slots for draw in slot.draws]
        shares = self._ranks.gather((batch, in_use, self._source.pop_logged(), waited))
        batches, positions, logged, waits = zip(*shares, strict=True)
        self._latest = self._ranks.joined(batches)
        self._in_use = set(chain(*positions))
        self._age = fmean(self._number - slot.started for slot in self._latest)
        metrics = self._metrics(ahead)
        self._number += 1
        return SampledGroups(
            groups=[slot.trained for slot in self._latest],
            first=[slot.groups[0] for slot in self._latest],
            tried=[group for slot in self._latest for group in slot.groups + slot.hinted],
            metrics=metrics,
            logged=list(chain(*logged)),
            reward_seconds=max(waits),
        )

    def finish_step(self, drift: float | None) -> None:
        """Call it once a step can no longer fail. Only then do its prompts leave the queue."""
        for slot in self._latest:
            for draw, group in zip(slot.draws, slot.groups, strict=True):
                had_hints = bool(slot.hinted) and group is slot.groups[-1]
                is_useless = self._is_flat(group) and not had_hints
                self._queue.finish(draw, mean_rewards(group) if is_useless else None)
        if self._hints:
            self._hints.learn([slot.hinted for slot in self._latest])
        self._latest = []
        if drift is not None:
            self._lookahead.measured(self._age, drift)

    def _draws(self, later_batches: int) -> Iterator[Draw]:
        """As many prompts as this rank could start before the next batch is full."""
        batches = min(self._lookahead.ceiling, later_batches) + 1
        most = batches * (self._args.flat_group_retries + 1) * self._size
        everyones = self._queue.upcoming(most * self._ranks.count, self._in_use)
        return iter(self._ranks.share(everyones))

    def _ready(self, ahead: int) -> list[Slot]:
        """The oldest full slots, if they make a batch and the others can still be used in time.

        So training waits for a long completion when its time is up, and never drops it. If rewards
        are slow, a reserve of later batches must have been sampled too.
        """
        by_due = sorted(self._started, key=lambda slot: slot.due)
        batch = [slot for slot in by_due if slot.is_full][: self._size]
        if len(batch) < self._size:
            return []
        others = _without(by_due, batch)
        for place, slot in enumerate(others):
            if slot.due <= self._number + place // self._size:
                return []
        reserve = min(self._lookahead.reserve, ahead)
        sampled = len(others) - len(self._source.sampling)
        if reserve and sampled < reserve * self._size:
            return []
        return batch

    @property
    def _started(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.pending or slot.is_full]

    def _start(self, draws: Iterator[Draw], ahead: int, params: SamplingParams) -> None:
        """Starts as many groups as the next batch, and the `ahead` after it, can take."""
        started = self._started
        wanted = (ahead + 1) * self._size
        missing = wanted - len(started)
        if missing <= 0:
            return
        self._slots += [Slot() for _ in range(wanted - len(self._slots))]
        empty = _without(self._slots, started)[:missing]
        for slot in empty:
            slot.draws.append(next(draws))
            slot.started = self._number
            slot.due = self._number + ahead
        groups = self._source.start([slot.draws[-1].prompt for slot in empty], params)
        for slot, group in zip(empty, groups, strict=True):
            slot.pending = group

    def _should_score(self) -> bool:
        """A plain reward function gets all groups at once or, sampling ahead, a batch's worth."""
        count = len(self._source.scorable)
        if not count:
            return False
        if not self._source.sampling:
            return True
        full = sum(slot.is_full for slot in self._slots)
        return self._source.samples_ahead and count + full >= self._size

    def _collect(self, params: SamplingParams) -> None:
        """Takes in the groups whose rewards have arrived.

        One that failed may be sampled again with a hint, and a flat one may leave its slot empty.
        """
        pending = {slot: slot.pending for slot in self._slots if slot.pending}
        scored = {slot: group for slot, group in pending.items() if self._source.is_scored(group)}
        if len(scored) < len(pending) and not self._source.samples_ahead:
            return  # The order in which rewards arrive must not change the run.
        again = {}
        for slot, ended in scored.items():
            group = self._source.result(ended)
            slot.pending = None
            (slot.hinted if hint_length(group) else slot.groups).append(group)
            prompt = self._hints and self._hints.next_prompt([slot.groups[-1], *slot.hinted])
            if prompt:
                again[slot] = prompt
                continue
            may_retry = len(slot.draws) <= self._args.flat_group_retries and not slot.hinted
            slot.is_full = not (may_retry and self._is_flat(group))
        started = self._source.start(list(again.values()), params)
        for slot, hinted in zip(again, started, strict=True):
            slot.pending = hinted

    def _is_flat(self, group: ScoredGroup) -> bool:
        if self._args.multi_objective_aggregation == "sum_then_normalize":
            columns = [group.rewards]
        else:
            columns = list(group.teaching_rewards.T)
        return all(len(rewards[~rewards.isnan()].unique()) < 2 for rewards in columns)

    def _metrics(self, ahead: int) -> dict[str, float]:
        """Only each slot's first prompt counts, since that was sampled whatever its rewards."""
        args = self._args
        slots = self._latest
        metrics = group_metrics([slot.groups[0] for slot in slots])
        if args.skip_flat_prompts:
            estimates = [slot.draws[0].estimate(mean_rewards(slot.groups[0])) for slot in slots]
            metrics |= nanmeans(estimates)
        if self._hints:
            metrics |= hint_metrics([slot.trained for slot in slots])
        if args.flat_group_retries:
            is_flat = [self._is_flat(slot.trained) for slot in slots]
            metrics["groups/replaced"] = sum(len(slot.draws) - 1 for slot in slots)
            metrics["groups/flat_in_batch"] = fmean(is_flat)
        if args.max_staleness:
            steps = self._schedule.steps_per_batch
            oldest = max(self._number - slot.started for slot in slots)
            metrics["staleness"] = self._age * steps
            metrics["staleness/max"] = oldest * steps
            metrics["staleness/allowed"] = ahead * steps
        return metrics


def _without(slots: list[Slot], others: list[Slot]) -> list[Slot]:
    left_out = set(others)
    return [slot for slot in slots if slot not in left_out]
