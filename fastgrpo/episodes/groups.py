"""Takes groups from their prompts, through the engine and the reward functions, to `ScoredGroup`s."""

import gc
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.reward_calls import RewardCall, Rewards
from fastgrpo.episodes.running import Episodes, Unfinished
from fastgrpo.episodes.scored import Logged, ScoredGroup, total_rewards
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Prompt, Trajectory
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.policy import Policy
from fastgrpo.util.waiting import progress_bar


@dataclass(eq=False)
class PendingGroup:
    episodes: Unfinished
    # For each reward function that has been called, the call and this group's part of its batch.
    calls: dict[str, tuple[RewardCall, slice]] = field(default_factory=dict)

    @property
    def is_sampled(self) -> bool:
        return all(self.episodes)

    @property
    def trajectories(self) -> list[Trajectory]:
        return list(filter(None, self.episodes))


@dataclass(eq=False)
class GroupRunner(AbstractContextManager["GroupRunner"]):
    """The groups under way on one rank. The caller decides when to sample, to score and to wait."""

    policy: Policy
    rewards: Rewards
    task: Task
    rollout_func: Callable[..., list[Trajectory]] | None = None  # in place of the engine
    samples_ahead: bool = (
        False  # If so, async reward functions also get each group as soon as it ends.
    )

    def __post_init__(self) -> None:
        self.engine = AutoEngine(self.policy)
        self.sampling: list[PendingGroup] = []
        self.unscored: list[
            PendingGroup
        ] = []  # the groups, sampled or not, that a reward function has yet to get
        self.reward_seconds = (
            0.0  # so far, in which this thread ran reward functions or waited for them
        )
        self._episodes = Episodes(self.engine, self.task)
        self._logged: deque[Logged] = deque()  # Reward functions add to it from other threads.
        self._call = partial(RewardCall, self.rewards, log=self._logged.append)
        self._running: set[futures.Future[Any]] = set()

    def __exit__(self, *_: object) -> None:
        for future in self._running:
            future.cancel()
        self._episodes.close()
        self.engine.release()

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[PendingGroup]:
        """A group of `params.n` episodes for each prompt."""
        if not prompts:
            return []
        params = self._ending_with_the_turn(params, prompts)
        if self.rollout_func:
            repeated = [prompt for prompt in prompts for _ in range(params.n)]
            ended: Unfinished = [*self.rollout_func(self.policy, repeated, params)]
            started = [ended[first : first + params.n] for first in range(0, len(ended), params.n)]
        else:
            started = self._episodes.start(prompts, params)
        groups = list(map(PendingGroup, started))
        self.sampling += groups
        self.unscored += groups
        return groups

    def sample(self, state: TrainerState) -> None:
        """One step of the engine. Each group that it ends goes to the reward functions that run in the background."""
        self._episodes.step()
        for group in [group for group in self.sampling if group.is_sampled]:
            self.sampling.remove(group)
            for name in self.rewards.in_background(all_async=self.samples_ahead):
                self._attach(
                    self._call(
                        name, group.trajectories, {"trainer_state": state}, is_one_group=True
                    ),
                    [group],
                )
            if len(group.calls) == len(self.rewards.names):
                self.unscored.remove(group)

    @property
    def scorable(self) -> list[PendingGroup]:
        return [group for group in self.unscored if group not in self.sampling]

    def score(self, state: TrainerState) -> None:
        """Give all the sampled groups, as one batch, to each reward function that has not had them yet."""
        if not (groups := self.scorable):
            return
        self.engine.pause()
        self.unscored = [group for group in self.unscored if group in self.sampling]
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        with self._timing_rewards():
            for name in [name for name in self.rewards.names if name not in groups[0].calls]:
                call = self._call(name, trajectories, {"trainer_state": state})
                if (
                    call.ran_out_of_memory and self.engine.held_bytes
                ):  # A reward model needs the KV cache's memory.
                    del call
                    gc.collect()
                    self.engine.release()
                    call = self._call(name, trajectories, {"trainer_state": state})
                self._attach(call, groups)

    def wait(self) -> None:
        """Until one of the reward functions that are running returns."""
        with self._timing_rewards():
            self._running = futures.wait(
                self._running, return_when=futures.FIRST_COMPLETED
            ).not_done

    def is_scored(self, group: PendingGroup) -> bool:
        return len(group.calls) == len(self.rewards.names) and all(
            c.future.done() for c, _ in group.calls.values()
        )

    def result(self, group: PendingGroup) -> ScoredGroup:
        """Waits for the reward functions that have the group, and raises `RewardError` if one of them failed."""
        calls = {name: group.calls[name] for name in self.rewards.names}
        with self._timing_rewards():
            by_name = {name: call.rewards[part] for name, (call, part) in calls.items()}
        self._running -= {call.future for call, _ in calls.values()}
        for interaction in filter(None, (each.interaction for each in group.trajectories)):
            interaction.release()
        noted = zip(*(call.notes[part] for call, part in calls.values()), strict=True)
        notes = [_side_by_side(dict(zip(calls, each, strict=True))) for each in noted]
        totals = total_rewards(torch.stack([*by_name.values()], 1), self.rewards.weights)
        return ScoredGroup(group.trajectories, totals, by_name, notes)

    def pop_logged(self) -> list[Logged]:
        """What the reward functions have given to `log_metric` since the last call."""
        return [self._logged.popleft() for _ in range(len(self._logged))]

    def each_batch(
        self,
        batches: Iterable[Sequence[Prompt]],
        params: SamplingParams,
        state: TrainerState,
        title: str | None = None,
    ) -> Iterator[list[ScoredGroup]]:
        """For weights that do not change. While async reward functions judge one batch, the next is sampled.

        With a `title`, a progress bar counts the completions.
        """
        batches, judged = list(batches), None
        total, ended = sum(map(len, batches)) * params.n, 0
        with progress_bar(title or "", "completions", total=total, disable=title is None) as bar:
            for prompts in batches:
                groups = self.start(prompts, params)
                while self.sampling:
                    self.sample(state)
                    bar.update(ended + sum(len(group.trajectories) for group in groups) - bar.n)
                self.engine.pause()
                ended += len(prompts) * params.n
                bar.update(ended - bar.n)
                if judged is not None:
                    yield list(map(self.result, judged))
                self.score(state)
                judged = groups
            if judged is not None:
                yield list(map(self.result, judged))

    def _attach(self, call: RewardCall, groups: Sequence[PendingGroup]) -> None:
        self._running.add(call.future)
        stop = 0
        for group in groups:
            group.calls[call.name] = call, slice(stop, stop := stop + len(group.episodes))

    @contextmanager
    def _timing_rewards(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.reward_seconds += time.perf_counter() - started

    def _ending_with_the_turn(
        self, params: SamplingParams, prompts: Sequence[Prompt]
    ) -> SamplingParams:
        """An answer in a chat also ends at the token with which the chat template ends a turn."""
        if params.ignore_eos or all(isinstance(p.content, str) for p in prompts):
            return params
        token = self.task.chat.end_of_turn
        return (
            params
            if token is None
            else replace(params, stop_token_ids=[*(params.stop_token_ids or ()), token])
        )


def _side_by_side(notes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The notes of all reward functions. A column that several of them use gets each function's name in front."""
    uses = Counter(column for own in notes.values() for column in own)
    return {
        f"{name}/{key}" if uses[key] > 1 else key: x
        for name, own in notes.items()
        for key, x in own.items()
    }
