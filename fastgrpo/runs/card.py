"""Writes a model card: the README.md that says what a model is, its training and how to use it."""

import re
import textwrap
from pathlib import Path, PurePath
from typing import Any, Literal

from huggingface_hub import ModelCardData

from fastgrpo.runs.findings import verdict
from fastgrpo.runs.run import Run
from fastgrpo.settings.catalog import names_with
from fastgrpo.settings.declaring import Trait
from fastgrpo.settings.job_file import FROM_PYTHON, as_yaml
from fastgrpo.util.text import printable

Form = Literal["adapter", "model", "gguf"]

CARD = "README.md"
MARK = "Written by fastgrpo, which replaces this file at the next save unless you delete this line."
# The cards that PEFT and transformers write have one of these.
_EMPTY_CARDS = ("[More Information Needed]", "generated automatically")
_LIBRARIES = {"adapter": "peft", "model": "transformers", "gguf": "gguf"}
_FORMS = {
    "adapter": "This is a LoRA adapter. It is loaded on top of its base model:",
    "model": "This is a whole model, which needs no adapter. It was made from:",
    "gguf": "These are GGUF files, for llama.cpp and Ollama. They were made from:",
}
_IN_PYTHON = """\
from transformers import pipeline

ask = pipeline("{task}", "THIS_FOLDER_OR_REPOSITORY")
print(ask({question}, max_new_tokens={tokens})[0]["generated_text"])"""
_IN_OLLAMA = "ollama create my-model -f Modelfile\nollama run my-model"
_LIMITS = (
    "A model that is trained for a reward may get worse at other tasks, and may have found a way "
    "to please the reward without solving the task. Read its answers before you rely on it. The "
    "base model's licence applies."
)


def is_replaceable(path: Path) -> bool:
    """A file that the user has written or adopted is never overwritten."""
    if not path.exists():
        return True
    text = path.read_bytes()
    return any(sign.encode() in text for sign in (MARK, *_EMPTY_CARDS))


def card(
    run: Run, base_model: str, form: Form, *, has_chat: bool = True, reads_images: bool = False
) -> str:
    """Text from the user or the data goes in indented blocks, which Markdown shows as they are."""
    hub_name = _hub_name(base_model)
    task = "image-text-to-text" if reads_images else "text-generation"
    header = ModelCardData(
        base_model=hub_name,
        library_name=_LIBRARIES[form],
        pipeline_tag=task,
        tags=_tags(run, form),
    )
    base_name = hub_name or PurePath(base_model).name
    usage = _IN_OLLAMA if form == "gguf" else _example(run, task, has_chat=has_chat)

    parts = [f"---\n{header.to_yaml()}\n---", f"<!-- {MARK} -->"]
    parts += ["# Model card", _FORMS[form], _block(base_name)]
    parts += ["## How to use it", _block(usage)]
    if run.history:
        parts += ["## Training", _results(run)]
        settings = _shown_settings(run)
        if settings:
            parts += ["These settings were given:", _block(as_yaml(settings))]
    parts += ["## Limits", _LIMITS]
    return "\n\n".join(parts) + "\n"


def _hub_name(name: str) -> str | None:
    if re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).exists():
        return name
    return None


def _tags(run: Run, form: Form) -> list[str]:
    tags = ["fastgrpo"]
    if run.history:
        tags.append("grpo")
    if form == "adapter":
        tags.append("lora")
    return tags


def _example(run: Run, task: str, *, has_chat: bool) -> str:
    question = repr("Your prompt")
    if has_chat and run.job.get("chat", True):
        chat = [{"role": "user", "content": "Your question"}]
        if run.job.get("system_prompt"):
            chat.insert(0, {"role": "system", "content": run.job["system_prompt"]})
        question = repr(chat)
    if task != "text-generation":
        question = f"text={question}"
    tokens = run.job.get("max_completion_length", 512)
    return _IN_PYTHON.format(task=task, question=question, tokens=tokens)


def _results(run: Run) -> str:
    steps = run.history.last_step
    sentences = [
        f"It was trained for {steps:,} steps by GRPO (Shao et al. 2024), a kind of reinforcement "
        "learning that makes a model's better answers more likely.",
        verdict(run.history),
    ]
    if run.history.kept_step:
        sentences.append(
            f"These are the weights of step {run.history.kept_step:,}, "
            "which did best on held-out prompts."
        )
    before, after = run.history.held_out
    if after is None:
        sentences.append("It was not scored on held-out prompts.")
    else:
        earlier = "" if before is None else f", against {before:.3g} before training"
        sentences.append(f"Its mean reward on held-out prompts is {after:.3g}{earlier}.")
    return " ".join(sentences)


def _shown_settings(run: Run) -> dict[str, Any]:
    shown = [*names_with(Trait.CARD), FROM_PYTHON]
    settings = {name: run.job[name] for name in shown if name in run.job}
    for name in settings.keys() & names_with(Trait.PATH | Trait.CODE):
        settings[name] = _without_paths(settings[name])
    return settings


def _without_paths(value: Any) -> Any:
    """A card is for sharing, so it names files without folders, and rewards without options."""
    if isinstance(value, list):
        return [_without_paths(entry) for entry in value]
    if isinstance(value, dict):
        value = value.get("name")
    path = PurePath(str(value))
    return path.name if path.is_absolute() else str(value)


def _block(text: str) -> str:
    return textwrap.indent(printable(text.rstrip("\n")), "    ")
