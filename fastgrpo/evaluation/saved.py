"""Puts an evaluation's completions into the run's folder, and its misses into the report."""

import logging
from pathlib import Path

from fastgrpo.evaluation.results import Evaluation
from fastgrpo.runs import evaluations
from fastgrpo.runs.folder import SAMPLES, RunFolder
from fastgrpo.runs.page import page
from fastgrpo.runs.run import Run
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


def save(found: Evaluation, run: Run, setup: int, pass_reward: float) -> Path | None:
    """Returns the file of the trained model's completions, or None if the model is of no run."""
    if run.folder is None or not RunFolder(run.folder).has_history:
        return None
    folder = RunFolder(run.folder)
    trained = "adapter" if "adapter" in found.completions else "base"
    names = {
        "base": evaluations.file_name(0, setup),
        "warm_start": evaluations.file_name(0, setup, warm_start=True),
        "against": f"against-{setup:08x}.jsonl",
    }
    names[trained] = evaluations.file_name(run.step, setup)
    misses = evaluations.find_misses(
        run.step,
        names[trained],
        found.completions[trained],
        found.completions["base"] if trained == "adapter" else None,
        pass_reward,
        found.figures(),
        found.held_out,
    )
    files = {names[model]: completions for model, completions in found.completions.items()}
    try:
        folder.evaluations.save(files, misses)
        history = folder.history()
        steps = folder.planned_steps() or history.last_step
        folder.write_report(page(run.folder.name, steps, history, folder.read_log(SAMPLES), misses))
    except OSError as error:  # The folder may be read-only, and the figures are still good.
        logger.warning("fastgrpo: the completions could not be saved (%s).", printable(str(error)))
        return None
    return folder.evaluations.path / names[trained]
