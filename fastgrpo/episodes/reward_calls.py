"""Calls reward functions, plain and async, with the arguments that TRL gives them."""

import asyncio
import functools
import inspect
import itertools
import logging
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgrpo.episodes.reward_arguments import arguments_for, rewards_and_parts
from fastgrpo.episodes.scored import Logged
from fastgrpo.episodes.types import Trajectory
from fastgrpo.kernels.out_of_memory import is_out_of_memory
from fastgrpo.rewards.results import WithFailures, mean_of
from fastgrpo.rewards.wrappers import (
    GaveUpError,
    RewardFunction,
    is_async,
    is_ready_made,
    name_of,
    options_of,
    ranks_groups,
    runs_in_background,
)
from fastgrpo.util.alarms import alarm_after
from fastgrpo.util.background import TimeLimitError, limit_time, run_into
from fastgrpo.util.copies import copied
from fastgrpo.util.signals import Terminated
from fastgrpo.util.text import as_cause, printable, quoted

logger = logging.getLogger(__name__)

_SLOW = 120.0  # seconds
_WRONG_ARGUMENTS = re.compile(r"unexpected keyword argument|missing \d+ required")


class RewardError(RuntimeError):
    """A reward function raised, or returned something other than rewards."""


class Rewards:
    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None,
        own: Sequence[RewardFunction] = (),
    ) -> None:
        """`own` pass on the environments' rewards. They come last, and each has the weight 1."""
        if not (functions or own) or not all(map(callable, functions)):
            raise TypeError(
                f"reward_funcs is {functions!r:.80}. Pass one or more functions, reward models or "
                "model names, or an environment that gives rewards."
            )
        if weights is None:
            weights = [1.0] * len(functions)
        if len(weights) != len(functions):
            raise ValueError(
                f"reward_weights has {len(weights)} values for {len(functions)} reward functions. "
                "Give one each."
            )
        own_weights = [1.0] * len(own)
        self.weights = torch.tensor([*weights, *own_weights], dtype=torch.float64)
        functions = [*functions, *own]
        self.names = _distinct([name_of(function) for function in functions])
        self.functions = dict(zip(self.names, functions, strict=True))

    def in_background(self, *, all_async: bool) -> list[str]:
        """The names of the functions that get each group as soon as it has been sampled."""
        return [
            name
            for name, function in self.functions.items()
            if runs_in_background(function) or (all_async and is_async(function))
        ]


class RewardCall:
    """One reward function on one batch.

    Making the call runs a plain function to its end. An async one goes on in the background.
    """

    def __init__(
        self,
        rewards: Rewards,
        name: str,
        trajectories: Sequence[Trajectory],
        helpers: Mapping[str, Any],
        log: Callable[[Logged], object] = lambda _: None,
        is_one_group: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.name = name
        self.future: Future[Any] = Future()
        self._function = rewards.functions[name]
        # An episode whose environment failed to start has nothing to judge. It gets None.
        self._is_judged = [_has_started(trajectory) for trajectory in trajectories]
        self._trajectories = list(itertools.compress(trajectories, self._is_judged))
        self._log = log
        self._extra: dict[str, list[Any]] = defaultdict(list)
        self._again = functools.partial(RewardCall, rewards, name, helpers=helpers, timeout=timeout)

        arguments = self._arguments(helpers, is_one_group)
        self._timeout = timeout
        notice = notice_if_slow(name)
        try:
            with _failing_like_a_function(), process_restored(), alarm_after(timeout):
                result = self._function(**arguments) if self._trajectories else []
        except Exception as error:  # noqa: BLE001  (The future hands it on.)
            self.future.set_exception(error)
            return
        except BaseException:
            notice.cancel()
            raise
        else:
            if inspect.isawaitable(result):
                self.future = limit_time(run_into(Future(), lambda: _awaited(result)), timeout)
            else:
                self.future.set_result(copied(result))
        finally:
            self.future.add_done_callback(lambda _: notice.cancel())

    def _arguments(self, helpers: Mapping[str, Any], is_one_group: bool) -> dict[str, Any]:
        arguments = arguments_for(self._function, self._trajectories)
        arguments.update(helpers, log_extra=self._log_extra, log_metric=self._log_metric)
        if ranks_groups(self._function):
            arguments["is_one_group"] = is_one_group
        for option in options_of(self._function):
            arguments.pop(option, None)
        return arguments

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._extra[column].extend(map(copied, values))

    def _log_metric(self, name: str, value: float) -> None:
        self._log(Logged(self.name, str(name), float(value)))

    @property
    def ran_out_of_memory(self) -> bool:
        if not self.future.done():
            return False
        error = self.future.exception()
        return error is not None and is_out_of_memory(error)

    @functools.cached_property
    def rewards(self) -> Tensor:
        """Waits for the function. One fp64 reward for each trajectory, with NaN for None."""
        subject = f"Reward function {self.name!r}"
        error = self.future.exception()
        if isinstance(error, GaveUpError):
            raise RewardError(printable(f"{subject} {error}")) from None
        if isinstance(error, TimeLimitError) and error.seconds == self._timeout:
            raise RewardError(
                f"{subject} gave no result within {error.seconds:g} seconds. Raise reward_timeout, "
                "or wrap it in fastgrpo.rewards.with_limits to go on without it."
            ) from None
        if error:
            message = f"{subject} raised {type(error).__name__}: {error}. {self._advice(error)}"
            raise RewardError(printable(message.rstrip())) from as_cause(error)
        try:
            numbers, parts = rewards_and_parts(self.future.result(), len(self._trajectories))
        except ValueError as what:
            advice = "Return one number, or None, for each completion."
            raise RewardError(f"{subject} returned {what}. {advice}") from None
        for part, values in parts.items():
            self._log_extra(part, [None if math.isnan(value) else value for value in values])
            self._log_metric(f"rewards/{self.name}/{part}/mean", mean_of(values))
        rewards = [math.nan] * len(self._is_judged)
        for place, number in zip(self._judged_places(), numbers, strict=True):
            rewards[place] = number
        return torch.tensor(rewards, dtype=torch.float64)

    @functools.cached_property
    def failures(self) -> Tensor:
        """For each trajectory, whether the function tried to judge it and could not."""
        return self.rewards.isnan() & isinstance(self.future.result(), WithFailures)

    @functools.cached_property
    def notes(self) -> list[dict[str, Any]]:
        """For each trajectory, what the function gave to `log_extra`. Read it after `rewards`."""
        notes: list[dict[str, Any]] = [{} for _ in self._is_judged]
        for column, values in self._extra.items():
            for place, value in zip(self._judged_places(), values, strict=False):
                notes[place][column] = value
        return notes

    def _judged_places(self) -> list[int]:
        return [place for place, is_judged in enumerate(self._is_judged) if is_judged]

    def _advice(self, error: BaseException) -> str:
        if isinstance(error, TypeError) and _WRONG_ARGUMENTS.search(str(error)):
            columns = list(self._trajectories[0].prompt.columns)
            return (
                "It is called with keywords, and must accept **kwargs. "
                f"The data's columns are {columns}."
            )
        if is_ready_made(self._function):  # Its own message has the way out.
            return ""
        if re.search("Timeout|Connection", str(type(error).__mro__)):
            return (
                "To try again after such a failure, wrap the function in "
                "fastgrpo.rewards.with_limits."
            )

        suspects = self._smallest_failing_part(error)
        completion = quoted(suspects[0].text)
        prompt = quoted(suspects[0].prompt.content)
        example = f"{completion:.2000}, for the prompt {prompt:.300}"
        if len(suspects) > 1:
            return f"No one completion makes it fail again. One of them was {example}."
        return f"Make it return a number or None for the completion {example}."

    def _smallest_failing_part(self, error: BaseException) -> list[Trajectory]:
        """Finds the completion at fault, by calling the function again on halves of the batch."""

        def fails_alike(part: list[Trajectory]) -> bool:
            again = self._again(part).future.exception()
            return type(again) is type(error) and str(again) == str(error)

        suspects = self._trajectories
        while len(suspects) > 1:
            middle = len(suspects) // 2
            if fails_alike(suspects[:middle]):
                suspects = suspects[:middle]
            elif fails_alike(suspects[middle:]):
                suspects = suspects[middle:]
            else:
                break
        return suspects


def notice_if_slow(name: str) -> threading.Timer:
    """Cancel the timer when the reward function returns."""
    message = "fastgrpo: the reward function %r has run for %g seconds, and training waits for it."
    timer = threading.Timer(_SLOW, logger.warning, [message, name, _SLOW])
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def process_restored() -> Iterator[None]:
    """Undoes what a reward that runs code may do: turn gradients off, or change the folder."""
    folder = Path.cwd()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        os.chdir(folder)


@contextmanager
def _failing_like_a_function() -> Iterator[None]:
    """Turns an `exit()` in a model's code into an error.

    It would otherwise end the run, or the event loop that all async rewards share.
    """
    try:
        yield
    except Terminated:
        raise
    except (SystemExit, asyncio.CancelledError) as error:
        raise RuntimeError(f"it was ended by {error!r}") from error


async def _awaited(result: Awaitable[Any]) -> Any:
    with _failing_like_a_function():
        return copied(await result)


def _has_started(trajectory: Trajectory) -> bool:
    return trajectory.interaction is None or trajectory.interaction.has_started


def _distinct(names: list[str]) -> list[str]:
    """A name that is repeated gets the first number that is free, as in `judge_2`."""
    distinct: list[str] = []
    for name in names:
        if name in distinct:
            number = 2
            while f"{name}_{number}" in names + distinct:
                number += 1
            name = f"{name}_{number}"
        distinct.append(name)
    return distinct
