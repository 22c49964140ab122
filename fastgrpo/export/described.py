"""Adds the files that describe saved weights: the run, the endings, a card and a Modelfile."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.export import ollama
from fastgrpo.patches.architecture import has_towers
from fastgrpo.policy.endings import Endings
from fastgrpo.policy.policy import Policy
from fastgrpo.runs import card, model_files
from fastgrpo.runs.run import Run
from fastgrpo.util import staging


def form_of(model: nn.Module) -> card.Form:
    return "adapter" if isinstance(model, PeftModel) else "model"


@dataclass(frozen=True)
class Description:
    """Each method writes into `stage`, whose files will move to `folder`."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    run: Run
    base_commit: str | None = None

    @classmethod
    def of(cls, policy: Policy, tokenizer: PreTrainedTokenizerBase | None = None) -> "Description":
        """`tokenizer` may be a processor."""
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer) or policy.tokenizer
        return cls(policy.model, tokenizer, policy.run, policy.origin.base_commit)

    @property
    def endings(self) -> Endings:
        return Endings.of(self.model, self.tokenizer, self.run.job)

    def write_run(self, stage: Path, folder: Path) -> None:
        """Call it after the weights have been saved in `stage`."""
        self.run.save(stage, folder)
        staging.give_usual_mode(stage, model_files.weights_in(stage))
        if self.run.job and (stage / "generation_config.json").exists():
            self.write_generation_config(stage)

    def write_generation_config(self, stage: Path) -> None:
        config = copy.deepcopy(self.model.generation_config)
        for name, value in self.endings.beyond(self.model).items():
            setattr(config, name, value)
        # `save_pretrained` refuses sampling settings without `do_sample`, which many models have.
        config.to_json_file(stage / "generation_config.json")

    def write_card(
        self, stage: Path, folder: Path, form: card.Form, tags: Sequence[str] = ()
    ) -> None:
        """A README of the user's own in `folder` stays."""
        if stage != folder:
            (stage / card.CARD).unlink(missing_ok=True)  # PEFT's empty one
        if not card.is_replaceable(folder / card.CARD):
            return
        text = card.card(
            self.run,
            self.model.name_or_path,
            form,
            has_chat=bool(self.tokenizer.chat_template),
            reads_images=has_towers(self.model.config),
            revision=self.base_commit,
            tags=tags,
            stopping=self.endings.beyond(self.model),
        )
        (stage / card.CARD).write_text(text, encoding="utf-8")

    def write_modelfile(self, stage: Path, folder: Path, gguf: str) -> None:
        if card.is_replaceable(folder / ollama.MODELFILE):
            text = ollama.modelfile(gguf, self.tokenizer, self.run, self.endings)
            (stage / ollama.MODELFILE).write_text(text, encoding="utf-8")
