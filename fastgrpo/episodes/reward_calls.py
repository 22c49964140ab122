"""Calls reward functions, plain and async, with the arguments that TRL gives them."""

import asyncio
import functools
import inspect
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgrpo.episodes.reward_arguments import arguments_for, as_numbers
from fastgrpo.episodes.scored import Logged
from fastgrpo.episodes.types import Trajectory
from fastgrpo.kernels.out_of_memory import is_out_of_memory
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
from fastgrpo.util.background import event_loop
from fastgrpo.util.copies import copied
from fastgrpo.util.signals import Terminated
from fastgrpo.util.text import as_cause, printable, quoted


class RewardError(RuntimeError):
    """A reward function raised, or returned something other than rewards."""


class Rewards:
    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None,
        own: Sequence[RewardFunction] = (),
    ) -> None:
        """`own` are the functions that give the environments' rewards. They come last, and each has the weight 1."""
        if not (functions or own) or not all(map(callable, functions)):
            raise TypeError(
                f"reward_funcs is {functions!r:.80}. Pass one or more functions, reward models or model names, or an "
                "environment that gives rewards."
            )
        if weights is not None and len(weights) != len(functions):
            raise ValueError(
                f"reward_weights has {len(weights)} values for {len(functions)} reward functions. Give one each."
            )
        weights = [*([1.0] * len(functions) if weights is None else weights), *[1.0] * len(own)]
        self.weights, functions = torch.tensor(weights, dtype=torch.float64), [*functions, *own]
        self.names = _distinct([name_of(function) for function in functions])
        self.functions = dict(zip(self.names, functions, strict=True))

    def in_background(self, *, all_async: bool) -> list[str]:
        """The names of the functions that get each group as soon as it has been sampled."""
        return [
            name
            for name, f in self.functions.items()
            if runs_in_background(f) or (all_async and is_async(f))
        ]


class RewardCall:
    """One reward function on one batch. An async function goes on running, and a plain one has finished at once."""

    def __init__(
        self,
        rewards: Rewards,
        name: str,
        trajectories: Sequence[Trajectory],
        helpers: Mapping[str, Any],
        log: Callable[[Logged], object] = lambda _: None,
        is_one_group: bool = False,
    ) -> None:
        # An episode whose environment failed to start has nothing to judge. It gets None.
        self._is_judged = [
            not each.interaction or each.interaction.has_started for each in trajectories
        ]
        self.name, self._trajectories, self._log = (
            name,
            list(itertools.compress(trajectories, self._is_judged)),
            log,
        )
        self._extra: dict[str, list[Any]] = defaultdict(list)
        self._again = functools.partial(RewardCall, rewards, name, helpers=helpers)
        self.future: Future[Any] = Future()
        own = {"log_extra": self._log_extra, "log_metric": self._log_metric}
        self._function = function = rewards.functions[name]
        arguments = arguments_for(function, self._trajectories) | dict(helpers) | own
        if ranks_groups(function):
            arguments["is_one_group"] = is_one_group
        for option in options_of(function):
            arguments.pop(option, None)
        try:
            with _failing_like_a_function(), process_restored():
                result = function(**arguments) if self._trajectories else []
        except Exception as error:  # noqa: BLE001  (The future hands it on.)
            self.future.set_exception(error)
            return
        if inspect.isawaitable(result):
            self.future = asyncio.run_coroutine_threadsafe(_awaited(result), event_loop())
        else:
            self.future.set_result(copied(result))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._extra[column].extend(map(copied, values))

    def _log_metric(self, name: str, value: float) -> None:
        self._log(Logged(self.name, str(name), float(value)))

    @property
    def ran_out_of_memory(self) -> bool:
        return (
            self.future.done()
            and (error := self.future.exception()) is not None
            and is_out_of_memory(error)
        )

    @functools.cached_property
    def rewards(self) -> Tensor:
        """One for each trajectory, in fp64, with NaN where the function gave None. It waits for the function."""
        if isinstance(error := self.future.exception(), GaveUpError):
            raise RewardError(printable(f"Reward function {self.name!r} {error}")) from None
        if error:
            message = f"Reward function {self.name!r} raised {type(error).__name__}: {error}. {self._advice(error)}"
            raise RewardError(printable(message.rstrip())) from as_cause(error)
        try:
            numbers = iter(as_numbers(self.future.result(), len(self._trajectories)))
        except ValueError as what:
            advice = "Return one number, or None, for each completion."
            raise RewardError(f"Reward function {self.name!r} returned {what}. {advice}") from None
        return torch.tensor(
            [next(numbers) if each else math.nan for each in self._is_judged], dtype=torch.float64
        )

    @functools.cached_property
    def notes(self) -> list[dict[str, Any]]:
        """For each trajectory, what the function gave to `log_extra`. Read it after `rewards`."""
        columns = self._extra.items()
        notes = ({name: x[i] for name, x in columns if i < len(x)} for i in itertools.count())
        return [next(notes) if is_judged else {} for is_judged in self._is_judged]

    def _advice(self, error: BaseException) -> str:
        """Finds the completion at fault, by calling the function again on halves of the batch."""
        trajectories = self._trajectories
        if isinstance(error, TypeError) and re.search(
            r"unexpected keyword argument|missing \d+ required", str(error)
        ):
            columns = list(trajectories[0].prompt.columns)
            return f"It is called with keywords, and must accept **kwargs. The data's columns are {columns}."
        if is_ready_made(self._function):  # Its own message has the way out.
            return ""
        if re.search("Timeout|Connection", str(type(error).__mro__)):
            return "To try again after such a failure, wrap the function in fastgrpo.rewards.with_limits."

        def fails(part: Sequence[Trajectory]) -> bool:
            again = self._again(part).future.exception()
            return type(again) is type(error) and str(again) == str(error)

        while (middle := len(trajectories) // 2) and (
            half := next(filter(fails, (trajectories[:middle], trajectories[middle:])), None)
        ):
            trajectories = half
        example = f"{quoted(trajectories[0].text):.2000}, for the prompt {quoted(trajectories[0].prompt.content):.300}"
        if len(trajectories) > 1:
            return f"No one completion makes it fail again. One of them was {example}."
        return f"Make it return a number or None for the completion {example}."


@contextmanager
def process_restored() -> Iterator[None]:
    """A reward that runs code may turn gradients off, or leave the folder in which `output_dir` is looked for."""
    folder = Path.cwd()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        os.chdir(folder)


@contextmanager
def _failing_like_a_function() -> Iterator[None]:
    """A reward that runs a model's code may meet `exit()`, which would end the run, or the loop of async rewards."""
    try:
        yield
    except Terminated:
        raise
    except (SystemExit, asyncio.CancelledError) as error:
        raise RuntimeError(f"it was ended by {error!r}") from error


async def _awaited(result: Awaitable[Any]) -> Any:
    with _failing_like_a_function():
        return copied(await result)


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        distinct.append(
            next(n for n in numbered if n not in names + distinct) if name in distinct else name
        )
    return distinct
