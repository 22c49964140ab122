"""Before its first use, each fast path is compared with a plain version on this machine."""

import functools
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch

from fastgrpo.kernels.out_of_memory import OutOfMemoryGuard, is_out_of_memory
from fastgrpo.kernels.torch_settings import without_tf32

logger = logging.getLogger(__name__)


class SelfCheckError(RuntimeError):
    """A fast path gave another answer than its plain version, or could not run."""


class NotNeeded(Exception):
    """The path does not apply here, which is no failure."""


class Verdict(NamedTuple):
    name: str
    status: Literal["passed", "not needed", "failed"]
    detail: str = ""


class ThisProcess:
    """The owner of the checks that belong to no model, such as those of the kernels."""


_FAILURE = "{} failed its self-check"
_record: ContextVar[list[Verdict]] = ContextVar("fastgrpo_verdicts")
# The one store of results. An owner's results go when it does.
_results: WeakKeyDictionary[object, dict[Hashable, bool]] = WeakKeyDictionary()


def verified(
    path: str,
    check: Callable[[], object],
    device: torch.device,
    *key: Hashable,
    fallback: str,
    owner: object = ThisProcess,
) -> bool:
    """Whether a fast path works.

    `check` raises on a mismatch, and runs once for each owner, path, device and `key`. Running out
    of memory says nothing about a path, so it is not stored. The check is tried once more with idle
    memory freed, and then raises MemoryError.
    """
    if device.type == "meta":  # `fastgrpo plan` runs there, and has no values to compare.
        return True
    results = _results.setdefault(owner, {})
    key = (path, device, *key)
    if key in results:
        return results[key]
    for _ in range(2):
        with without_tf32(), OutOfMemoryGuard() as guard:
            verdict = judge(
                path,
                check,
                failure=_FAILURE.format(path),
                fallback=fallback,
                raises_out_of_memory=True,
            )
        if not guard.ran_out():
            results[key] = _noted(verdict)
            return results[key]
    raise MemoryError(
        f"There is not enough free memory to check {path}, which takes only a few tokens. Free "
        "some, for example by deleting an earlier model or stopping another program on the GPU, "
        "and try again."
    )


def passes_quietly(check: Callable[[], object], *key: Hashable, owner: object) -> bool:
    """Runs a check of several paths at once, from inside the check of one of them.

    It reports nothing. If it fails, each path's own check says why.
    """
    results = _results.setdefault(owner, {})
    if key not in results:
        try:
            check()
            results[key] = True
        except Exception as error:
            if is_out_of_memory(error):
                raise
            results[key] = False
    return results[key]


def try_to_start(path: str, start: Callable[[], object], *, fallback: str) -> bool:
    """Start a path that needs much memory, such as vLLM. Running out of memory is a failure."""
    return _noted(judge(path, start, failure=_FAILURE.format(path), fallback=fallback))


def _noted(verdict: Verdict) -> bool:
    _record.get([]).append(verdict)
    return verdict.status == "passed"


def judge(
    name: str,
    attempt: Callable[[], object],
    *,
    failure: str,
    fallback: str,
    raises_out_of_memory: bool = False,
) -> Verdict:
    """Run `attempt`. If it raises, warn that `fallback` is used, or under FASTGRPO_STRICT raise."""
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
        logger.warning(
            "fastgrpo: %s (%s). Using %s instead, which is slower.", failure, cause, fallback
        )
        return Verdict(name, "failed", cause)
    return Verdict(name, "passed")


@contextmanager
def with_own_graph() -> Iterator[None]:
    """Hides a check's tensors from the hooks of a recomputed layer, inside which it may run."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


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
