"""Text games: each of the model's messages is a move, and the environment answers with an observation and a reward."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from fastgrpo.engine.types import Request
from fastgrpo.episodes.task import ContractError, InteractiveTask, as_text, own_reward
from fastgrpo.episodes.transcript import Transcript
from fastgrpo.episodes.types import Episode, Interaction, Prompt, Steps
from fastgrpo.util.background import TimeLimitError, Worker
from fastgrpo.util.copies import copied
from fastgrpo.util.text import quoted

_LONGEST_LAST_OBSERVATION = 10_000  # characters. It is only shown.
_CONTRACT = (
    "An environment needs reset(**row), which may return text for the prompt, and step(text), which returns "
    "(observation, reward, done)."
)


class Game(InteractiveTask):
    has_environment = True

    def __init__(self, environment: Callable[[], Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        if not callable(environment):
            raise TypeError(
                f"environment is a {type(environment).__name__}. Each episode needs an instance of its own, so pass "
                "the class, or a function that makes one, as in environment=lambda: Maze(size=5)."
            )
        if isinstance(environment, type):
            _check_methods(environment)
            if needed := _required(inspect.signature(environment).parameters):
                raise TypeError(
                    f"{environment.__name__} needs the argument {needed[0]!r}. Pass a function that makes one, as in "
                    f"environment=lambda: {environment.__name__}({needed[0]}=...)."
                )
        self.chat.ids_between_turns(
            [{"role": "user", "content": "A template that cannot reply fails now."}], is_closed=True
        )
        self._factory, self._playing = (
            environment,
            WeakValueDictionary[int, Interaction](),
        )  # by the instance's id
        self.own_rewards, self.definitions = (
            [own_reward("environment")],
            {"environment": environment},
        )

    def play(self, prompt: Prompt, request: Request) -> Episode:
        worker, interaction = Worker(), Interaction(has_started=False)
        transcript, is_stuck = self._transcript(prompt, request), False
        try:
            interaction.environment = game = yield self._call(worker, self._factory)
            self._check_instance(game, interaction)
            opening = yield self._call(
                worker, partial(game.reset, **_reset_arguments(game, prompt))
            )
            if (
                isinstance(opening, tuple) and len(opening) == 2
            ):  # Gymnasium returns the text and its info.
                opening = opening[0]
            transcript = self._transcript(self._with_opening(prompt, _text(opening)), request)
            interaction.has_started = True
            interaction.reward = yield from self._moves(worker, transcript, interaction)
        except ContractError:
            raise
        except Exception as error:  # noqa: BLE001  (The reward stays None, so a crash is neither a gain nor a loss.)
            self._note_error(interaction, "step" if interaction.has_started else "reset", error)
            is_stuck = isinstance(error, TimeLimitError)
        except GeneratorExit:  # The run has ended.
            self._call(worker, partial(_close, interaction.environment))
            raise
        try:
            closing = self._call(worker, partial(_close, interaction.environment))
            if not is_stuck:
                yield closing
        except Exception as error:  # noqa: BLE001
            self._note_error(interaction, "close", error)
        return transcript.trajectory(interaction)

    def _check_instance(self, game: object, interaction: Interaction) -> None:
        _check_methods(game)
        if (other := self._playing.get(id(game))) and other.environment is game:
            raise ContractError(
                "environment gave the same instance to two episodes, whose moves would be mixed up. Make a new one in "
                "each call, as in environment=lambda: Maze(size=5)."
            )
        self._playing[id(game)] = interaction

    def _moves(
        self, worker: Worker, transcript: Transcript, interaction: Interaction
    ) -> Steps[float]:
        """Plays to the end, and returns the sum of the rewards."""
        total = 0.0
        for number in itertools.count(1):
            reply = yield from transcript.take_turn()
            result = yield self._call(worker, partial(interaction.environment.step, reply.answer))
            observation, reward, is_done = _step_result(result)
            total += reward
            if is_done or number == self.settings.max_turns:
                interaction.last_observation = observation[:_LONGEST_LAST_OBSERVATION]
                transcript.truncated &= (
                    not transcript.room
                )  # A cut at max_turn_length is part of the game.
                break
            if not transcript.add_messages([{"role": "user", "content": observation}]):
                self._note_overflow(interaction, "The observation", len(observation))
                transcript.truncated = True
                break
            if not transcript.room:
                break
        return total


def _check_methods(environment: object) -> None:
    for name in ("reset", "step"):
        if not callable(getattr(environment, name, None)):
            kind = getattr(environment, "__name__", type(environment).__name__)
            raise ContractError(
                f"The environment {kind} has no method {name!r}. {_CONTRACT} If its methods are tools, pass it as "
                "environment_factory."
            )


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    named = (
        each
        for each in parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return [each.name for each in named if each.default is each.empty]


def _reset_arguments(game: Any, prompt: Prompt) -> dict[str, Any]:
    """The row, with the group's seed unless it has its own. `reset` gets as much of that as it takes."""
    row = copied({"prompt": prompt.content, **prompt.columns})
    seed = row.get("seed")
    row["seed"] = (
        prompt.seed if seed in (None, "") else int(seed) if str(seed).isdecimal() else seed
    )  # CSV has text.
    parameters = inspect.signature(game.reset).parameters
    if missing := [name for name in _required(parameters) if name not in row]:
        raise ContractError(
            f"reset needs {missing[0]!r}, and the row has only {list(row)}. Add that column."
        )
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


def _step_result(result: Any) -> tuple[str, float, bool]:
    """From three values, or from Gymnasium's five: observation, reward, terminated, truncated and info."""
    if not (isinstance(result, tuple | list) and len(result) in (3, 5)):
        raise ContractError(
            f"step returned {quoted(result):.100}. {_CONTRACT} Gymnasium's five values work too."
        )
    observation, reward, *flags = result[:4]
    if not (reward is None or hasattr(reward, "__float__")):
        raise ContractError(
            f"step returned the reward {quoted(reward):.100}, which is not a number. {_CONTRACT}"
        )
    if math.isinf(number := float(reward or 0)):
        raise ValueError("The reward is infinite. Return a finite number.")
    return _text(observation), number, any(flags)


def _text(observation: object) -> str:
    return "" if observation is None else as_text(observation)


def _close(game: object) -> Any:
    return getattr(game, "close", lambda: None)()
