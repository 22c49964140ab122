"""Keeps the patches that stay in place between calls. Each is applied once, records its outcome, and can be undone."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack

from fastgrpo.kernels.selfcheck import Verdict, judge

# Entering it applies the patch, or raises NotNeeded. Leaving it undoes the patch.
Patch = Callable[[], AbstractContextManager[object]]


class PatchSet:
    def __init__(self, patches: Mapping[str, Patch], *, fallback: str) -> None:
        self._patches, self._fallback = patches, fallback
        self._undo = ExitStack()
        self.verdicts: dict[str, Verdict] = {}

    def apply(self) -> None:
        """Apply the patches not yet tried. One that fails is skipped with a warning, as after a failed self-check."""
        for name, patch in self._patches.items():
            if name not in self.verdicts:

                def enter(patch: Patch = patch) -> None:
                    self._undo.enter_context(patch())

                self.verdicts[name] = judge(
                    name, enter, failure=f"the patch '{name}' failed", fallback=self._fallback
                )

    def undo(self) -> None:
        self._undo.close()
        self.verdicts.clear()
