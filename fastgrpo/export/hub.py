"""Every upload goes through `Repository.upload`, which sends a model's files and nothing else."""

import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from transformers import PreTrainedModel

from fastgrpo.export.destinations import check_repository
from fastgrpo.export.ollama import MODELFILE
from fastgrpo.runs import card, model_files
from fastgrpo.runs.checkpoints import TRAINER_STATE
from fastgrpo.settings.job_file import JOB

logger = logging.getLogger(__name__)

MODEL_FILES = (
    *model_files.ADAPTER,
    *model_files.WHOLE_MODEL,
    *model_files.TOKENIZER,
    model_files.NOTE,
    "*.gguf",
    "*.py",  # the code that comes with some models
    MODELFILE,
    card.CARD,
    JOB,  # Beside saved weights, it holds only how to ask the model.
)
# What resuming needs. A checkpoint's other files hold prompts or local paths.
CHECKPOINT_FILES = (
    *MODEL_FILES,
    model_files.WARM_WEIGHTS,
    "fastgrpo_reference.safetensors",
    TRAINER_STATE,
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
    "latest",  # The last three are DeepSpeed's and FSDP's.
    "global_step*/*.pt",
    "*/*.distcp",
)
_MAY_HOLD_PATHS = ("config.json", TRAINER_STATE)  # as the ends of files' names
_PATH_KEYS = ("path", "_file", "_dir", "_checkpoint")


@dataclass(frozen=True)
class Repository:
    api: HfApi
    name: str
    base: PreTrainedModel
    form: card.Form
    private: bool | None
    revision: str | None

    @classmethod
    def open(
        cls,
        name: str,
        base: PreTrainedModel,
        form: card.Form,
        *,
        token: str | bool | None,
        private: bool | None,
        revision: str | None = None,
    ) -> "Repository":
        """Creates it if need be. Call it before the work, so that a refusal comes at once."""
        api = HfApi(token=None if token == "" else token)
        name = api.create_repo(name, private=private, exist_ok=True).repo_id
        if revision and not revision.startswith("refs/pr"):
            api.create_branch(name, branch=revision, exist_ok=True)
        repository = cls(api, name, base, form, private, revision)
        repository._checked_files()
        return repository

    def upload(self, folder: Path, message: str, *, inside: str = "", **commit: Any) -> Any:
        """`folder` must be one that was written just now, with no file of the user's in it.

        A checkpoint goes `inside` a folder of the repository. `commit` is for `create_commit`.
        """
        existing = self._checked_files()
        contents: dict[str, Path | bytes] = {}
        for path in model_files.matching(folder, CHECKPOINT_FILES if inside else MODEL_FILES):
            name = PurePath(inside, path.relative_to(folder)).as_posix()
            contents[name] = _without_local_paths(path)
        if card.CARD in existing and card.CARD in contents and not self._has_our_card():
            del contents[card.CARD]

        operations: list[Any] = [CommitOperationAdd(*each) for each in contents.items()]
        if self.form == "model" and not inside:
            for name in sorted(set(existing) - contents.keys()):
                if model_files.any_matches([name], model_files.SHARDS):
                    operations.append(CommitOperationDelete(name))
        return self.api.create_commit(
            self.name, operations, commit_message=message, revision=self.revision, **commit
        )

    def _checked_files(self) -> list[str]:
        if self.private and not self.api.repo_info(self.name).private:
            raise ValueError(
                f"The repository {self.name} is public, and a private one was asked for, so "
                "nothing was uploaded. Make it private in its settings, or choose another name."
            )
        files = self.api.list_repo_files(self.name, revision=self.revision)
        if self.form != "gguf":  # GGUF files conflict with nothing.
            check_repository(self.name, files, self.base, is_adapter=self.form == "adapter")
        return files

    def _has_our_card(self) -> bool:
        """One that nobody has edited is replaced, or it would describe older weights."""
        with tempfile.TemporaryDirectory(prefix="fastgrpo-card-") as folder:
            try:
                path = self.api.hf_hub_download(
                    self.name, card.CARD, revision=self.revision, local_dir=folder
                )
            except Exception as error:  # noqa: BLE001  (Each release has its own for the network.)
                kind = type(error).__name__
                logger.warning("fastgrpo: the Hub's card stays, as reading it raised %s.", kind)
                return False
            return card.is_unedited(Path(path).read_text(encoding="utf-8", errors="replace"))


def _without_local_paths(path: Path) -> Path | bytes:
    """A config names the folder that its model came from. Only that folder's own name is sent."""
    if not path.name.endswith(_MAY_HOLD_PATHS):
        return path
    return json.dumps(_shortened(json.loads(path.read_bytes())), indent=2).encode()


def _shortened(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _shortened(part, name) for name, part in value.items()}
    if not (isinstance(value, str) and key.endswith(_PATH_KEYS)):
        return value
    if card.hub_name(value):
        return value
    return PurePath(value).name
