"""A fast path proves itself beside its plain twin, on the user's machine, before its first use."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from fastgrpo.kernels.out_of_memory import is_out_of_memory, unless_out_of_memory
from fastgrpo.kernels.torch_settings import without_tf32

logger = logging.getLogger(__name__)


class SelfCheckError(RuntimeError):
    """A fast path gave another answer than its twin, or could not run."""


class NotNeeded(Exception):
    """The path does not apply here, which is no failure."""


class Verdict(NamedTuple):
    name: str
    status: Literal["passed", "not needed", "failed"]
    detail: str = ""


_FAILURE = "{} failed its self-check"
_record: ContextVar[list[Verdict]] = ContextVar("fastgrpo_verdicts")


def passes(path: str, check: Callable[[], object], *, fallback: str) -> bool:
    """Run `check`, which raises on a mismatch. The caller remembers the verdict, so that each check runs once.

    Running out of memory says nothing about a path, so it gives no verdict. The check is tried once more with idle
    memory freed, and then raises MemoryError.
    """
    attempt = functools.partial(
        judge, path, check, failure=_FAILURE.format(path), fallback=fallback, raises_out_of_memory=True
    )
    with without_tf32():
        verdict = unless_out_of_memory(attempt) or unless_out_of_memory(attempt)
    if verdict is None:
        raise MemoryError(
            f"There is not enough free memory to check {path}, which takes only a few tokens. Free some, for example "
            "by deleting an earlier model or stopping another program on the GPU, and try again."
        )
    return _noted(verdict)


def starts(path: str, start: Callable[[], object], *, fallback: str) -> bool:
    """As `passes`, for a path that needs much memory of its own, and so has failed if that is not there."""
    return _noted(judge(path, start, failure=_FAILURE.format(path), fallback=fallback))


def _noted(verdict: Verdict) -> bool:
    _record.get([]).append(verdict)
    return verdict.status == "passed"


def judge(
    name: str, attempt: Callable[[], object], *, failure: str, fallback: str, raises_out_of_memory: bool = False
) -> Verdict:
    """A failure gives one warning, or an error under FASTGRPO_STRICT=1."""
    try:
        attempt()
    except NotNeeded as reason:
        return Verdict(name, "not needed", str(reason))
    except Exception as error:
        if raises_out_of_memory and is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}"
        if os.environ.get("FASTGRPO_STRICT") == "1":
            raise SelfCheckError(
                f"fastgrpo: {failure} ({cause}). Unset FASTGRPO_STRICT to use {fallback} instead."
            ) from error
        logger.warning("fastgrpo: %s (%s). Using %s instead, which is slower.", failure, cause, fallback)
        return Verdict(name, "failed", cause)
    return Verdict(name, "passed")


@functools.cache
def warn_once(message: str) -> None:
    """For a fast path that is left out though nothing has failed."""
    logger.warning("fastgrpo: %s", message)


@contextmanager
def recorded() -> Iterator[list[Verdict]]:
    """The verdicts of the self-checks that run inside the block."""
    verdicts: list[Verdict] = []
    token = _record.set(verdicts)
    try:
        yield verdicts
    finally:
        _record.reset(token)
