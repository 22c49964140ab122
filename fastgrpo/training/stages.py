"""The held-out scores that a resumed run's gain is measured from."""

from pathlib import Path

from torch import Tensor

from fastgrpo.episodes.measures import PromptScores
from fastgrpo.patches.attributes import replaced
from fastgrpo.policy import warm_weights
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.evaluations import file_name
from fastgrpo.runs.folder import RunFolder, saved_history
from fastgrpo.runs.history import setup_checksum
from fastgrpo.runs.run import trained_prompts
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.training.saving import Saver


def evaluate_stages(
    saver: Saver, policy: Policy, settings: RunSettings, checkpoint: Path
) -> dict[str, Tensor]:
    saver.run.prompts.update(trained_prompts(checkpoint))
    settings.keep_precision_of(checkpoint)
    stages = {"before": _before_grpo(saver, checkpoint, warm_start=False)}
    with saver.with_weights_of(checkpoint, settings):
        # Only formats 1 and 2 leave it open whether the warm start was this run's.
        if (
            warm_weights.are_usable(policy)
            and saved_history(checkpoint).had_warm_start is not False
        ):
            with warm_weights.swapped_in(policy), replaced(saver.trainer.state, global_step=0):
                stages["warm"] = _before_grpo(saver, checkpoint, warm_start=True)
        with saver.as_warmed_up("warm" in stages):
            saver.trainer.evaluate()
        stages["resumed"] = saver.trainer.held_out_rewards
    return stages


def _before_grpo(saver: Saver, checkpoint: Path, *, warm_start: bool) -> Tensor:
    """If the run has scored these weights in the same way before, nothing is sampled."""
    trainer = saver.trainer
    recorder = saver.recorder
    with saver.as_warmed_up(warm_start), saver.evaluating(None):
        assert recorder.subject is not None
        name = file_name(0, setup_checksum(recorder.subject), warm_start=warm_start)
        completions = RunFolder.around(checkpoint).evaluations.read(name)
        if not completions:
            trainer.evaluate()
            return trainer.held_out_rewards
        rewards = PromptScores(completions).rewards
        recorder.note_evaluation(0, completions)
        trainer.log({"eval_reward": rewards.nanmean().item()})
        return rewards
