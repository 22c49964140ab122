"""Adds the files that describe saved weights: a model card, how to prompt the model, and Ollama's Modelfile."""

from pathlib import Path

from fastgrpo.export import ollama
from fastgrpo.patches.architecture import has_towers
from fastgrpo.policy.policy import Policy
from fastgrpo.runs import card, run
from fastgrpo.settings.job_file import PROMPTING, write_job


def write_card(policy: Policy, stage: Path, folder: Path, form: card.Form) -> None:
    """The files in `stage` are about to move to `folder`, where a README of the user's own must stay."""
    (stage / card.CARD).unlink(missing_ok=True)  # PEFT's empty one
    if card.is_replaceable(folder / card.CARD):
        has_chat, reads_images = (
            bool(policy.tokenizer.chat_template),
            has_towers(policy.model.config),
        )
        text = card.card(
            policy.run,
            policy.model.name_or_path,
            form,
            has_chat=has_chat,
            reads_images=reads_images,
        )
        (stage / card.CARD).write_text(text, encoding="utf-8")


def write_prompting(policy: Policy, stage: Path, folder: Path) -> None:
    """So that `fastgrpo chat` and `eval` ask an export as they would ask the run. A run's own job is left alone."""
    prompting = {name: value for name, value in policy.run.job.items() if name in PROMPTING}
    if prompting and not (folder / run.METRICS).exists():
        write_job(stage, prompting)


def write_modelfile(policy: Policy, stage: Path, folder: Path, gguf: str) -> None:
    if card.is_replaceable(folder / ollama.MODELFILE):
        (stage / ollama.MODELFILE).write_text(
            ollama.modelfile(gguf, policy.tokenizer, policy.run), encoding="utf-8"
        )
