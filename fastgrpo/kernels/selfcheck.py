"""A fast path proves itself beside its plain twin, on the user's machine, before its first use."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

logger = logging.getLogger(__name__)


class SelfCheckError(RuntimeError):
    """A fast path gave another answer than its twin, or could not run."""


class NotNeeded(Exception):
    """The path does not apply here, which is no failure."""


class Verdict(NamedTuple):
    name: str
    status: Literal["passed", "not needed", "failed"]
    detail: str = ""


_record: ContextVar[list[Verdict]] = ContextVar("fastgrpo_verdicts")


def passes(path: str, check: Callable[[], object], *, fallback: str) -> bool:
    """Run `check`, which raises on a mismatch. The caller remembers the verdict, so that each check runs once."""
    verdict = judge(path, check, failure=f"{path} failed its self-check", fallback=fallback)
    _record.get([]).append(verdict)
    return verdict.status == "passed"


def judge(name: str, attempt: Callable[[], object], *, failure: str, fallback: str) -> Verdict:
    """A failure gives one warning, or an error under FASTGRPO_STRICT=1."""
    try:
        attempt()
    except NotNeeded as reason:
        return Verdict(name, "not needed", str(reason))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if os.environ.get("FASTGRPO_STRICT") == "1":
            raise SelfCheckError(
                f"fastgrpo: {failure} ({cause}). Unset FASTGRPO_STRICT to use {fallback} instead."
            ) from error
        logger.warning("fastgrpo: %s (%s). Using %s instead, which is slower.", failure, cause, fallback)
        return Verdict(name, "failed", cause)
    return Verdict(name, "passed")


@contextmanager
def recorded() -> Iterator[list[Verdict]]:
    """The verdicts of the self-checks that run inside the block."""
    verdicts: list[Verdict] = []
    token = _record.set(verdicts)
    try:
        yield verdicts
    finally:
        _record.reset(token)
