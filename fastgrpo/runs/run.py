"""`Run`: what is known of the run that trained a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastgrpo.runs import model_files, result
from fastgrpo.runs.folder import RunFolder, saved_history
from fastgrpo.runs.gains import Gains
from fastgrpo.runs.history import History
from fastgrpo.settings.catalog import names_with
from fastgrpo.settings.declaring import Trait
from fastgrpo.settings.job_file import read_job, write_job


@dataclass(frozen=True)
class Run:
    job: Mapping[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    step: int = 0  # of the model's weights
    folder: Path | None = None  # that holds the run's logs
    # A digest of each prompt that the weights were trained on, in this run or an earlier one.
    prompts: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path) -> "Run":
        """For the weights that `path` stands for: a run's result, a checkpoint, or any others."""
        weights = result.of(path)
        prompts = trained_prompts(weights.path)
        folder = RunFolder.around(path)
        if weights.step is None or not folder.is_a_run:
            # Without a stamp, a checkpoint and its log may be any trainer's.
            step = result.stamped_step(weights.path)
            history = saved_history(weights.path) if step else History()
            return cls(read_job(weights.path), history, step, None, prompts)
        history = folder.history()
        if weights.step != history.final_step:
            history = history.up_to(weights.step)
        return cls(folder.job(), history, weights.step, folder.path.resolve(), prompts)

    @property
    def gains(self) -> Gains:
        return Gains.of(self.history, self.step)

    @property
    def prompting(self) -> dict[str, Any]:
        """The part of the job that says how to ask the model. It holds none of the user's paths."""
        names = names_with(Trait.PROMPTING)
        return {name: value for name, value in self.job.items() if name in names}

    def before_other_training(self) -> "Run":
        """For weights that something else goes on to change, so that no figure is about them."""
        return Run(self.job, prompts=self.prompts)

    def save(self, stage: Path, folder: Path) -> None:
        """Writes what belongs beside the weights. The files in `stage` will move to `folder`."""
        result.stamp(stage, self.history, self.step)
        lines = "".join(f"{key}\n" for key in sorted(self.prompts))
        (stage / model_files.TRAINED_PROMPTS).write_text(lines)
        # A run's own job stays.
        if self.prompting and not RunFolder(folder).has_history:
            write_job(stage, self.prompting)


def trained_prompts(folder: Path) -> set[str]:
    """It is empty in formats 1 and 2."""
    path = folder / model_files.TRAINED_PROMPTS
    return set(path.read_text(errors="replace").split()) if path.is_file() else set()
