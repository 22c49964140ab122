"""Runs episodes on an engine until each has become a trajectory. None waits for another."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fastgrpo.engine.base import Engine
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.types import Dialogue, Request, TokenIds
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Branch, Prompt, Steps, Trajectory

# A group's trajectories, with None in place of each episode that is still under way.
Unfinished = list[Trajectory | None]

# Seconds that the engine waits for calls that have just begun, so that the episodes with quick ones
# join the same forward pass.
_GRACE = 0.02
_SKIPPED_WAITS = 8  # after one that was in vain, since the tools are then slow
_LONGEST_WAIT = 0.05  # seconds, after which the caller may have something else to do


@dataclass(eq=False)
class _Running:
    """An episode, or a branch of one."""

    steps: Steps[Any]
    request_id: int
    on_end: Callable[[Any], None]
    on_tokens: Callable[[TokenIds], None] | None = None
    branches: set[futures.Future[Any]] = field(default_factory=set)  # that have not ended


class Episodes:
    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine = engine
        self._task = task
        self._request_ids = itertools.count()
        self._folder = Path.cwd()
        self._task_running: ExitStack | None = None
        self._queued: deque[_Running] = deque()  # until `max_concurrent_episodes` lets them begin
        self._under_way = 0
        self._sampling: dict[int, _Running] = {}  # by the id of the request
        # These wait for a tool, an environment or an agent, and have no row in the engine.
        self._calling: dict[futures.Future[Any], _Running] = {}
        self._new_calls: list[futures.Future[Any]] = []
        self._waits_to_skip = 0

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Unfinished]:
        """`params.n` episodes for each prompt. `step` fills in the returned lists."""
        if self._task_running is None:
            self._task_running = ExitStack()
            self._task_running.enter_context(self._task.running())
        groups: list[Unfinished] = [[None] * params.n for _ in prompts]
        for request in self._engine.requests([prompt.token_ids for prompt in prompts], params):
            index, member = divmod(request.id, params.n)
            dialogue = Dialogue()
            first = replace(request, id=next(self._request_ids), dialogue=dialogue)
            episode = self._task.play(prompts[index], first)
            on_end = partial(self._end, dialogue, groups[index], member)
            self._queued.append(_Running(episode, first.id, on_end))
        self._begin_queued()
        return groups

    def run_beside(self, branch: Branch) -> futures.Future[Any]:
        """Only this thread may cancel the future, which takes the branch out of the engine."""
        future: futures.Future[Any] = futures.Future()
        request_id = next(self._request_ids)
        self._resume(_Running(branch.steps, request_id, future.set_result, branch.on_tokens))
        future.add_done_callback(lambda _: self._drop(request_id))
        return future

    def step(self) -> None:
        """Takes in what the user's code has returned, and runs one step of the engine."""
        self._begin_queued()
        if self._calling:
            self._collect_results()
        for completion in self._engine.step():
            self._resume(self._sampling.pop(completion.request_id), completion)
        for request_id, running in self._sampling.items():
            if running.on_tokens:
                running.on_tokens(self._engine.rows[request_id].all_ids)

    def close(self) -> None:
        """Gives up the episodes that are still under way, which closes their environments."""
        for running in (*self._sampling.values(), *self._calling.values()):
            running.steps.close()
        if self._calling:
            os.chdir(self._folder)
        if self._task_running:
            self._task_running.close()

    def _begin_queued(self) -> None:
        most = self._task.settings.max_concurrent_episodes or math.inf
        while self._queued and self._under_way < most:
            self._under_way += 1
            self._resume(self._queued.popleft())

    def _end(self, dialogue: Dialogue, group: Unfinished, member: int, ended: Trajectory) -> None:
        group[member] = ended
        dialogue.is_open = False
        self._under_way -= 1

    def _drop(self, request_id: int) -> None:
        self._sampling.pop(request_id, None)
        self._engine.cancel(request_id)

    def _collect_results(self) -> None:
        if not self._sampling:
            self._wait_while_idle()
        while True:
            self._wait_for_quick_calls()
            finished = [future for future in self._calling if future.done()]
            for future in finished:
                running = self._calling.pop(future)
                error = future.exception()
                if error:
                    self._resume(running, error=error)
                else:
                    self._resume(running, future.result())
            if not self._new_calls:
                break
        if not self._calling:
            # A tool may have left the folder to which `output_dir` is relative.
            os.chdir(self._folder)

    def _wait_while_idle(self) -> None:
        """A forward pass for the first to arrive would only hold up those just behind it."""
        done, others = futures.wait(self._calling, _LONGEST_WAIT, futures.FIRST_COMPLETED)
        while done and others:
            done, others = futures.wait(others, self._task.patience, futures.FIRST_COMPLETED)

    def _wait_for_quick_calls(self) -> None:
        calls = self._new_calls
        self._new_calls = []
        if not calls:
            return
        if self._waits_to_skip:
            self._waits_to_skip -= 1
        elif not futures.wait(calls, _GRACE).done:
            self._waits_to_skip = _SKIPPED_WAITS

    def _resume(
        self, running: _Running, value: object = None, error: BaseException | None = None
    ) -> None:
        """Runs the episode until it next has to wait."""
        try:
            wanted = running.steps.throw(error) if error else running.steps.send(value)
            while isinstance(wanted, Branch):
                future = self.run_beside(wanted)
                running.branches.add(future)
                future.add_done_callback(running.branches.discard)
                wanted = running.steps.send(future)
        except StopIteration as end:
            running.on_end(end.value)
            return
        if isinstance(wanted, Request):
            self._engine.submit(replace(wanted, id=running.request_id))
            self._sampling[running.request_id] = running
            return
        self._calling[wanted] = running
        if not running.branches:  # Otherwise it is waiting for the engine.
            self._new_calls.append(wanted)
