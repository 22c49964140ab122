"""Adds the files that describe saved weights: a card, the prompting and Ollama's Modelfile."""

from pathlib import Path

from fastgrpo.export import ollama
from fastgrpo.patches.architecture import has_towers
from fastgrpo.policy.policy import Policy
from fastgrpo.runs import card
from fastgrpo.runs.folder import RunFolder
from fastgrpo.settings.catalog import names_with
from fastgrpo.settings.declaring import Trait
from fastgrpo.settings.job_file import write_job


def write_card(policy: Policy, stage: Path, folder: Path, form: card.Form) -> None:
    """The files in `stage` will move to `folder`, where a README of the user's own must stay."""
    (stage / card.CARD).unlink(missing_ok=True)  # PEFT's empty one
    if not card.is_replaceable(folder / card.CARD):
        return
    text = card.card(
        policy.run,
        policy.model.name_or_path,
        form,
        has_chat=bool(policy.tokenizer.chat_template),
        reads_images=has_towers(policy.model.config),
    )
    (stage / card.CARD).write_text(text, encoding="utf-8")


def write_prompting(policy: Policy, stage: Path, folder: Path) -> None:
    """Lets `fastgrpo chat` and `eval` ask an export as they would ask the run.

    The export's job holds nothing else, and so none of the user's paths. A run's own job stays.
    """
    names = names_with(Trait.PROMPTING)
    prompting = {name: value for name, value in policy.run.job.items() if name in names}
    if prompting and not RunFolder(folder).has_history:
        write_job(stage, prompting)


def write_modelfile(policy: Policy, stage: Path, folder: Path, gguf: str) -> None:
    if card.is_replaceable(folder / ollama.MODELFILE):
        text = ollama.modelfile(gguf, policy.tokenizer, policy.run)
        (stage / ollama.MODELFILE).write_text(text, encoding="utf-8")
