"""Makes the checkpoints of a trainer that is not ours appear whole or not at all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trainer import note_best_checkpoint, upload
from fastgrpo.runs.checkpoints import TRAINER_STATE
from fastgrpo.runs.folder import RunFolder
from fastgrpo.util import staging


def save_atomically(
    trainer: Any, complete: Callable[[Path], None], saved: Callable[[], None]
) -> Callable[[], Path]:
    """From now on, the trainer writes each checkpoint in a temporary folder, and renames it.

    On the first rank, `complete` may add files before the rename, and `saved` deletes older
    checkpoints after it. Returns a function that writes a checkpoint and deletes none.
    """
    original = trainer._save_checkpoint

    def write(model: Any, trial: Any, *args: Any, **kwargs: Any) -> Path:
        folder = RunFolder(Path(trainer._get_output_dir(trial=trial)))
        step = trainer.state.global_step
        final = folder.checkpoints.path(step)
        stage = staging.shared_scratch(folder.path)
        try:
            with (
                replaced(trainer, _get_output_dir=lambda trial: str(stage)),
                replaced(trainer.args, save_total_limit=None, push_to_hub=False),
            ):
                original(model, trial, *args, **kwargs)
            trainer.accelerator.wait_for_everyone()
            # `Trainer` has looked for its best checkpoint in the temporary folder.
            note_best_checkpoint(trainer.state, final)
            if trainer.args.should_save:
                written = stage / final.name
                trainer.state.save_to_json(str(written / TRAINER_STATE))
                complete(written)
                folder.checkpoints.publish(written, step)
        finally:
            if trainer.args.should_save:
                folder.clear_leftovers()
        trainer.accelerator.wait_for_everyone()
        return final

    def save_checkpoint(model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        upload(trainer, write(model, trial, *args, **kwargs))
        if trainer.args.should_save:
            saved()

    trainer._save_checkpoint = save_checkpoint
    return lambda: write(trainer.model_wrapped, None)
