"""Keeps the patches that stay in place between calls.

Each is applied once, records its outcome, and can be undone.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from fastgrpo.kernels.selfcheck import Verdict, judge

# Entering it applies the patch, or raises NotNeeded. Leaving it undoes the patch.
Patch = Callable[[], AbstractContextManager[object]]


class PatchSet:
    def __init__(self, patches: Mapping[str, Patch], *, fallback: str) -> None:
        self._patches = patches
        self._fallback = fallback
        self._undo = ExitStack()
        self.verdicts: dict[str, Verdict] = {}

    def apply(self) -> None:
        """Apply the patches not yet tried. One that fails is skipped with a warning."""
        for name, patch in self._patches.items():
            if name in self.verdicts:
                continue
            self.verdicts[name] = judge(
                name,
                partial(self._enter, patch),
                failure=f"the patch '{name}' failed",
                fallback=self._fallback,
            )

    def _enter(self, patch: Patch) -> None:
        self._undo.enter_context(patch())

    def undo(self) -> None:
        self._undo.close()
        self.verdicts.clear()
