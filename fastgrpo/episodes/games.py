"""Text games: each message of the model's is a move, which earns an observation and a reward."""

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
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.background import TimeLimitError, Worker
from fastgrpo.util.copies import copied
from fastgrpo.util.text import quoted

_LONGEST_LAST_OBSERVATION = 10_000  # characters. It is only shown.
_CONTRACT = (
    "An environment needs reset(**row), which may return text for the prompt, and step(text), "
    "which returns (observation, reward, done)."
)


class Game(InteractiveTask):
    has_environment = True
    makes_problems = True

    def __init__(
        self,
        environment: Callable[[], Any],
        policy: Policy,
        template_kwargs: Mapping[str, Any],
        settings: EpisodeSettings,
        max_prompt_length: int | None = None,
    ) -> None:
        super().__init__(policy, template_kwargs, settings, max_prompt_length)
        _check_factory(environment)
        observation = {"role": "user", "content": "A template that cannot reply fails now."}
        self.chat.ids_between_turns([observation], is_closed=True)
        self.own_rewards = [own_reward("environment")]
        self.definitions = {"environment": environment}
        self._factory = environment
        self._playing = WeakValueDictionary[int, Interaction]()  # by the id of the instance

    def play(self, prompt: Prompt, request: Request) -> Episode:
        worker = self._worker_for(self._factory)
        interaction = Interaction(has_started=False)
        transcript = self._transcript(prompt, request)
        is_stuck = False
        try:
            game = yield self._call(worker, self._factory)
            interaction.environment = game
            self._check_instance(game, interaction)
            reset = partial(game.reset, **_reset_arguments(game, prompt))
            opening = _opening((yield self._call(worker, reset)))
            transcript = self._transcript(self._with_opening(prompt, opening), request)
            interaction.has_started = True
            interaction.reward = yield from self._moves(worker, transcript, interaction)
        except ContractError:
            raise
        except Exception as error:  # noqa: BLE001
            interaction.has_failed = True  # So a crash is neither a gain nor a loss.
            where = "step" if interaction.has_started else "reset"
            self.note_error(interaction, where, error)
            is_stuck = isinstance(error, TimeLimitError)
        except GeneratorExit:  # The run has ended.
            self._call(worker, partial(_close, interaction.environment))
            raise
        try:
            closing = self._call(worker, partial(_close, interaction.environment))
            if not is_stuck:
                yield closing
        except Exception as error:  # noqa: BLE001
            self.note_error(interaction, "close", error)
        return transcript.trajectory(interaction)

    def _check_instance(self, game: object, interaction: Interaction) -> None:
        _check_methods(game)
        other = self._playing.get(id(game))
        if other and other.environment is game:
            raise ContractError(
                "environment gave the same instance to two episodes, whose moves would be mixed "
                "up. Make a new one in each call, as in environment=lambda: Maze(size=5)."
            )
        self._playing[id(game)] = interaction

    def _moves(
        self, worker: Worker | None, transcript: Transcript, interaction: Interaction
    ) -> Steps[float]:
        """Plays to the end, and returns the sum of the rewards."""
        for number in itertools.count(1):
            reply = yield from transcript.take_turn()
            result = yield self._call(worker, partial(interaction.environment.step, reply.answer))
            observation, reward, is_done = _step_result(result)
            interaction.turn_rewards.append(reward)
            if is_done or number == self.settings.max_turns:
                interaction.last_observation = observation[:_LONGEST_LAST_OBSERVATION]
                if transcript.room:  # A cut at max_turn_length is part of the game.
                    transcript.truncated = False
                break
            if not transcript.add_messages([{"role": "user", "content": observation}]):
                self._note_overflow(interaction, "The observation", len(observation))
                transcript.truncated = True
                break
            if not transcript.room:
                break
        return sum(interaction.turn_rewards)


def _check_factory(environment: object) -> None:
    if not callable(environment):
        raise TypeError(
            f"environment is a {type(environment).__name__}. Each episode needs an instance of its "
            "own, so pass the class, or a function that makes one, as in "
            "environment=lambda: Maze(size=5)."
        )
    if not isinstance(environment, type):
        return
    _check_methods(environment)
    needed = _required(inspect.signature(environment).parameters)
    if needed:
        raise TypeError(
            f"{environment.__name__} needs the argument {needed[0]!r}. Pass a function that makes "
            f"one, as in environment=lambda: {environment.__name__}({needed[0]}=...)."
        )


def _check_methods(environment: object) -> None:
    for name in ("reset", "step"):
        if not callable(getattr(environment, name, None)):
            kind = getattr(environment, "__name__", type(environment).__name__)
            raise ContractError(
                f"The environment {kind} has no method {name!r}. {_CONTRACT} If its methods are "
                "tools, pass it as environment_factory."
            )


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    required = []
    for name, parameter in parameters.items():
        is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_starred and parameter.default is parameter.empty:
            required.append(name)
    return required


def _reset_arguments(game: Any, prompt: Prompt) -> dict[str, Any]:
    """As much of the row as `reset` takes. A row without a seed of its own gets the group's."""
    row = copied({"prompt": prompt.content, **prompt.columns})
    seed = row.get("seed")
    if seed in (None, ""):
        row["seed"] = prompt.seed
    elif str(seed).isdecimal():  # A CSV file holds it as text.
        row["seed"] = int(seed)

    parameters = inspect.signature(game.reset).parameters
    for name in _required(parameters):
        if name not in row:
            raise ContractError(
                f"reset needs {name!r}, and the row has only {list(row)}. Add that column."
            )
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return row
    return {name: value for name, value in row.items() if name in parameters}


def _opening(result: object) -> str:
    """The text that `reset` returned. Gymnasium's returns the text and its info."""
    if isinstance(result, tuple) and len(result) == 2:
        return _text(result[0])
    return _text(result)


def _step_result(result: Any) -> tuple[str, float, bool]:
    """The observation, the reward and whether the game has ended.

    `step` returns those, or Gymnasium's five: observation, reward, terminated, truncated and info.
    """
    if not (isinstance(result, tuple | list) and len(result) in (3, 5)):
        raise ContractError(
            f"step returned {quoted(result):.100}. {_CONTRACT} Gymnasium's five values work too."
        )
    observation, reward, *flags = result[:4]
    if not (reward is None or hasattr(reward, "__float__")):
        raise ContractError(
            f"step returned the reward {quoted(reward):.100}, which is not a number. {_CONTRACT}"
        )
    number = float(reward or 0)
    if math.isinf(number):
        raise ValueError("The reward is infinite. Return a finite number.")
    return _text(observation), number, any(flags)


def _text(observation: object) -> str:
    if observation is None:
        return ""
    return as_text(observation)


def _close(game: Any) -> Any:
    """Returns what `close` does, so that an async one is awaited."""
    if hasattr(game, "close"):
        return game.close()
    return None
