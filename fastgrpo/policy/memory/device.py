"""Who holds the device's memory, and what happens when it runs out."""

import gc
import logging
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from fastgrpo.engine.base import MAX_ROWS, Engine

logger = logging.getLogger(__name__)


class _EngineSlot:
    """Points to the one engine that holds memory for a model. It does not keep that one alive."""

    def __init__(self) -> None:
        self.engine: weakref.ref[Engine] | None = None

    def __reduce__(self) -> tuple[type["_EngineSlot"], tuple[()]]:
        """A deep copy or a pickle of the model has weights of its own, and no engine yet."""
        return _EngineSlot, ()


@dataclass(eq=False)
class DeviceMemory:
    """`policy.memory`: the engine that holds memory, and the caps learned by running out of it."""

    max_rows: int | None = None  # that are sampled at once
    max_tokens: int = sys.maxsize  # in a micro-batch
    update_needs_cache: bool = False  # If so, the engine is released before every update.
    _slot: _EngineSlot = field(default_factory=_EngineSlot, repr=False)

    def for_another_policy(self) -> "DeviceMemory":
        """For a copy of the policy, such as a trainer's. Both see the same engine.

        Each learns its own caps, so they end with the trainer. The copy starts with our cap on
        rows, since sampling needs the same memory whoever asks for it.
        """
        return DeviceMemory(max_rows=self.max_rows, _slot=self._slot)

    @property
    def engine(self) -> Engine | None:
        """The engine that has started and has not been released since."""
        if self._slot.engine is None:
            return None
        return self._slot.engine()

    def give_to(self, engine: Engine) -> None:
        """Record that `engine` holds memory now. Call `release_engine` before it takes any."""
        self._slot.engine = weakref.ref(engine)

    def forget_engine(self) -> None:
        """The engine calls this when it frees its memory."""
        self._slot.engine = None

    @property
    def held_bytes(self) -> int:
        """The memory that `release_engine` would give back."""
        engine = self.engine
        return engine.held_bytes if engine else 0

    @property
    def has_unfinished_rows(self) -> bool:
        """Whether `release_engine` would make the engine prefill some rows again."""
        engine = self.engine
        return engine is not None and bool(engine.rows)

    def release_engine(self) -> None:
        """The engine keeps its requests, and starts again at its next step."""
        engine = self.engine
        if engine:
            engine.release()

    def make_room(self) -> bool:
        """Free the engine's memory for work that has run out. False if there was none to free."""
        if not self.held_bytes:
            return False
        gc.collect()  # The failed work's tensors may be in a cycle with its traceback.
        self.release_engine()
        return True

    def recover(self, shrink: Callable[[], bool], advice: Callable[[], str]) -> None:
        """Call it after running out of memory, and try the work again when it returns.

        It frees the paused engine's memory. If there is none, it calls `shrink`, which lowers a
        cap. If that returns False, the work cannot get smaller: `MemoryError` gives the `advice`.
        """
        if self.make_room():
            self.update_needs_cache = True
            logger.warning(
                "fastgrpo: the update ran out of memory. Trying again, with the KV cache freed "
                "for it."
            )
        elif not shrink():
            raise MemoryError(advice())

    def halve_rows(self, rows: int) -> bool:
        """After sampling `rows` rows has failed. False if they already ran one at a time."""
        if self.max_rows == 1:
            self.max_rows = None  # The user's next try will ask for less, and needs no cap.
            return False
        running = min(rows, self.max_rows or MAX_ROWS)
        self.max_rows = max(1, running // 2)
        logger.warning(
            "fastgrpo: sampling ran out of memory. Trying again, %d rows at a time.", self.max_rows
        )
        return True

    def halve_tokens(self, tokens: int) -> None:
        """After a micro-batch of `tokens` tokens has failed."""
        self.max_tokens = tokens // 2
        logger.warning(
            "fastgrpo: a micro-batch of %d tokens ran out of memory. Trying again with at most %d.",
            tokens,
            self.max_tokens,
        )
