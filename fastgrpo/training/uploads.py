"""`push_to_hub` for any trainer. It sends the model, where transformers would send the folder."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from transformers import Trainer

from fastgrpo.export.described import Description, form_of
from fastgrpo.export.hub import CHECKPOINT_FILES, MODEL_FILES, Repository
from fastgrpo.patches import trainer as shims
from fastgrpo.runs import model_files
from fastgrpo.runs.card import CARD
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


class Uploads:
    def __init__(self, trainer: Trainer, describe: Callable[[], Description]) -> None:
        self._trainer = trainer
        self._describe = describe
        self._under_way: list[Future[Any]] = []
        shims.replace_uploads(trainer, self._after_a_checkpoint, self._wait)

    def check(self) -> None:
        """Raises now if the run's uploads would be refused."""
        if self._trainer.args.push_to_hub and self._trainer.is_world_process_zero():
            self._repository()

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **_: Any,
    ) -> Any:
        """`Trainer.push_to_hub`. Its other keywords are for a card that is not ours."""
        trainer = self._trainer
        stage = tempfile.TemporaryDirectory(prefix="fastgrpo-upload-")
        trainer.save_model(_internal_call=True)
        trainer.save_model(stage.name, _internal_call=True)  # Every rank may have a part in it.
        if not trainer.is_world_process_zero():
            stage.cleanup()
            return None
        self._wait()
        repository = self._repository(token, revision, private)
        upload = self._start(repository, stage, commit_message or "End of training", [""])
        return upload.result() if blocking else upload

    def _after_a_checkpoint(self, checkpoint: Path) -> None:
        args = self._trainer.args
        if not self._trainer.is_world_process_zero() or args.hub_strategy == "end":
            return
        if not args.hub_always_push and not all(upload.done() for upload in self._under_way):
            return
        self._wait()
        places = [""]
        if args.hub_strategy == "checkpoint":
            places.append("last-checkpoint")
        elif args.hub_strategy == "all_checkpoints":
            places.append(checkpoint.name)

        # The checkpoint may be deleted before it has been uploaded.
        stage = tempfile.TemporaryDirectory(prefix="fastgrpo-upload-")
        patterns = CHECKPOINT_FILES if places[1:] else MODEL_FILES
        for path in model_files.matching(checkpoint, patterns):
            copy = Path(stage.name, path.relative_to(checkpoint))
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        message = f"Training in progress, step {self._trainer.state.global_step}"
        self._start(None, stage, message, places).add_done_callback(_warn_of_failure)

    def _start(
        self,
        repository: Repository | None,
        stage: "tempfile.TemporaryDirectory[str]",
        message: str,
        places: list[str],
    ) -> Future[Any]:
        """Uploads `stage` in the background, and then deletes it."""
        folder = Path(stage.name)
        (folder / CARD).unlink(missing_ok=True)
        self._describe().write_card(folder, folder, form_of(self._trainer.model))

        def upload() -> Any:
            with stage:
                target = repository or self._repository()
                commits = [target.upload(folder, message, inside=place) for place in places]
                return commits[0]

        thread = ThreadPoolExecutor(1)
        self._under_way.append(thread.submit(upload))
        thread.shutdown(wait=False)
        return self._under_way[-1]

    def _wait(self) -> None:
        wait(self._under_way)
        self._under_way.clear()

    def _repository(
        self, token: str | None = None, revision: str | None = None, private: bool | None = None
    ) -> Repository:
        trainer = self._trainer
        args = trainer.args
        return Repository.open(
            trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name,
            self._describe().model,
            form_of(trainer.model),
            token=args.hub_token if token is None else token,
            private=args.hub_private_repo if private is None else private,
            revision=revision or getattr(args, "hub_revision", None),
        )


def _warn_of_failure(upload: Future[Any]) -> None:
    error = upload.exception()
    if error:
        logger.warning("fastgrpo: a checkpoint could not be uploaded (%s).", printable(str(error)))
