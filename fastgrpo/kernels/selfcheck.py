"""A fast path proves itself beside its plain twin, on the user's machine, before its first use."""

import logging
import os
from collections.abc import Callable

logger = logging.getLogger(__name__)


class SelfCheckError(RuntimeError):
    """A fast path gave another answer than its twin, or could not run."""


def passes(path: str, check: Callable[[], bool | None], *, fallback: str) -> bool:
    """Run `check`, which raises on a mismatch. A failure gives one warning, or an error under FASTGRPO_STRICT=1.

    A check returns False if it finds that the path does not apply, which is no failure.
    The caller remembers the verdict, so that each check runs once.
    """
    try:
        return check() is not False
    except Exception as error:
        failure = f"fastgrpo: {path} failed its self-check ({type(error).__name__}: {error})."
        if os.environ.get("FASTGRPO_STRICT") == "1":
            raise SelfCheckError(f"{failure} Unset FASTGRPO_STRICT to use {fallback} instead.") from error
        logger.warning("%s Using %s instead, which is slower.", failure, fallback)
        return False
