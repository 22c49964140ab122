"""Makes the checkpoints of a trainer that is not ours appear whole or not at all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastgrpo.patches.attributes import replaced
from fastgrpo.util import staging

Save = Callable[[], Path]


def save_atomically(
    trainer: Any, complete: Callable[[Path], None], saved: Callable[[], None]
) -> Save:
    """From now on, the trainer writes each checkpoint in a temporary folder, and renames it.

    On the first rank, `complete` may add files before the rename, and `saved` deletes older checkpoints after it.
    Returns a function that writes a checkpoint and deletes none.
    """
    original = trainer._save_checkpoint

    def write(model: Any, trial: Any, *args: Any, **kwargs: Any) -> Path:
        root, state = Path(trainer._get_output_dir(trial=trial)), trainer.state
        stage, name = staging.shared_scratch(root), f"checkpoint-{state.global_step}"
        try:
            with (
                replaced(trainer, _get_output_dir=lambda trial: str(stage)),
                replaced(trainer.args, save_total_limit=None, push_to_hub=False),
            ):
                original(model, trial, *args, **kwargs)
            trainer.accelerator.wait_for_everyone()
            # `Trainer` has looked for its best checkpoint in the temporary folder.
            best = getattr(state, "best_global_step", None)
            if best and (best == state.global_step or (root / f"checkpoint-{best}").exists()):
                state.best_model_checkpoint = str(root / f"checkpoint-{best}")
            if trainer.args.should_save:
                state.save_to_json(str(stage / name / "trainer_state.json"))
                complete(stage / name)
                staging.flushed(stage / name)
                staging.remove(root / name)
                (stage / name).rename(root / name)
        finally:
            if trainer.args.should_save:
                staging.clear_leftovers(root)
        trainer.accelerator.wait_for_everyone()
        return root / name

    def save_checkpoint(model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        path = write(model, trial, *args, **kwargs)
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(path))
        if trainer.args.should_save:
            saved()

    trainer._save_checkpoint = save_checkpoint
    return lambda: write(trainer.model_wrapped, None)
