"""`Run`: what is known of the run that trained a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastgrpo.runs.checkpoints import step_in_name
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.history import History


@dataclass(frozen=True)
class Run:
    job: Mapping[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)

    @classmethod
    def read(cls, path: Path) -> "Run":
        """Of a run's folder, or up to a checkpoint in it. It is empty for any other folder."""
        folder = RunFolder.around(path)
        return cls(folder.job(), folder.history(last_step=step_in_name(path.resolve())))
