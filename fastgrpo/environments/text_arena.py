"""TextArena's games for one player, as environments."""

import difflib
import functools
import importlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()


def textarena(name: str, **options: Any) -> Callable[[], Any]:
    """A game for `environment=`, as in `textarena("GuessTheNumber-v0", max_number=10)`.

    The game's result is the reward.
    """
    try:
        library = importlib.import_module("textarena")
    except ImportError:
        raise ImportError(
            f"The game {name} needs TextArena. Run `pip install textarena`."
        ) from None
    known = library.envs.registration.ENV_REGISTRY
    if name not in known:
        similar = difflib.get_close_matches(name, known) or ["GuessTheNumber-v0"]
        raise ValueError(f"TextArena has no game {name!r}. Did you mean {similar[0]!r}?")
    factory = functools.partial(_Game, library, name, options)
    try:
        factory().reset(seed=0)
    except Exception as error:
        raise ValueError(
            f"{name} cannot be started with one player and the options {options}: {error}"
        ) from error
    return factory


class _Game:
    def __init__(self, library: Any, name: str, options: dict[str, Any]) -> None:
        self._library = library
        self._make = functools.partial(library.make, name, **options)

    def reset(self, seed: int) -> str:
        self._random = random.Random(seed).getstate()
        with self._own_randomness():
            self.game = self._make()
            self.game.reset(num_players=1, seed=seed)
            return self._news()

    def step(self, text: str) -> tuple[str, float, bool]:
        with self._own_randomness():
            is_done, _ = self.game.step(text)
            news = self._news()
        if not is_done:
            return news, 0.0, False
        rewards, info = self.game.close()
        return info[0].get("reason") or news, rewards[0], True

    def _news(self) -> str:
        """The game's messages since the last move.

        They are read from the bare game, since its wrappers repeat the whole history in each turn.
        """
        game = self.game
        while isinstance(game, self._library.core.Wrapper):
            game = game.env
        own_move = self._library.ObservationType.PLAYER_ACTION
        _, messages = game.get_observation()
        # Some games note a move with its parts in the wrong order.
        return "\n".join(str(message[1]) for message in messages if own_move not in message)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """The games draw from Python's global generator, and several run at once."""
        with _lock:
            outer = random.getstate()
            random.setstate(self._random)
            try:
                yield
            finally:
                self._random = random.getstate()
                random.setstate(outer)
