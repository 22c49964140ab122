"""Writes a model card: the README.md that says what a model is, its training and how to use it."""

import re
import textwrap
import zlib
from collections.abc import Mapping, Sequence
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
print(ask({question}, {options})[0]["generated_text"])"""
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


def is_unedited(text: str) -> bool:
    """Whether `text` is a card of ours, to the letter."""
    body, _, _ = text.rpartition("<!--")
    return text == _with_checksum(body)


def card(
    run: Run,
    base_model: str,
    form: Form,
    *,
    has_chat: bool = True,
    reads_images: bool = False,
    revision: str | None = None,
    tags: Sequence[str] = (),
    stopping: Mapping[str, Any] | None = None,
) -> str:
    """`stopping` has the keywords with which `generate` ends a completion as training did.

    Text from the user or the data goes in indented blocks, which Markdown shows as they are.
    """
    on_the_hub = hub_name(base_model)
    task = "image-text-to-text" if reads_images else "text-generation"
    header = ModelCardData(
        base_model=on_the_hub,
        library_name=_LIBRARIES[form],
        pipeline_tag=task,
        tags=[*_tags(run, form), *tags],
    )
    base_name = on_the_hub or PurePath(base_model).name
    if revision:
        base_name += f", at the revision {revision}"
    usage = _IN_OLLAMA
    if form != "gguf":
        usage = _example(run, task, stopping or {}, has_chat=has_chat)

    parts = [f"---\n{header.to_yaml()}\n---", f"<!-- {MARK} -->"]
    parts += ["# Model card", _FORMS[form], _block(base_name)]
    parts += ["## How to use it", _block(usage)]
    if form == "gguf" and stopping and "stop_strings" in stopping:
        parts.append(
            "A GGUF file has no place for stop strings, so give llama.cpp these as `stop`:"
        )
        parts.append(_block(repr(stopping["stop_strings"])))
    if run.step:
        parts += ["## Training", _results(run)]
        settings = _shown_settings(run)
        if settings:
            parts += ["These settings were given:", _block(as_yaml(settings))]
    parts += ["## Limits", _LIMITS]
    return _with_checksum("\n\n".join(parts) + "\n\n")


def _with_checksum(body: str) -> str:
    return f"{body}<!-- {zlib.crc32(body.encode()):08x} -->\n"


def hub_name(name: str) -> str | None:
    """`name`, unless it is a local path."""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists():
        return name
    return None


def _tags(run: Run, form: Form) -> list[str]:
    tags = ["fastgrpo"]
    if run.step:
        tags.append("grpo")
    if form == "adapter":
        tags.append("lora")
    return tags


def _example(run: Run, task: str, stopping: Mapping[str, Any], *, has_chat: bool) -> str:
    question = repr("Your prompt")
    if has_chat and run.job.get("chat", True):
        chat = [{"role": "user", "content": "Your question"}]
        if run.job.get("system_prompt"):
            chat.insert(0, {"role": "system", "content": run.job["system_prompt"]})
        question = repr(chat)
    if task != "text-generation":
        question = f"text={question}"
    options = [f"max_new_tokens={run.job.get('max_completion_length', 512)}"]
    stops = [f"{name}={value!r}" for name, value in stopping.items()]
    if "stop_strings" in stopping and task == "text-generation":
        stops.append("tokenizer=ask.tokenizer")
    elif "stop_strings" in stopping:
        stops.append("tokenizer=ask.processor.tokenizer")
    if stops and task != "text-generation":
        stops = [f"generate_kwargs=dict({', '.join(stops)})"]
    return _IN_PYTHON.format(task=task, question=question, options=", ".join(options + stops))


def _results(run: Run) -> str:
    is_the_best = run.step == run.history.kept_step
    steps = run.history.last_step if is_the_best else run.step
    sentences = [
        f"It was trained for {steps:,} steps by GRPO (Shao et al. 2024), a kind of reinforcement "
        "learning that makes a model's better answers more likely."
    ]
    if run.history.values("teacher_kl"):
        if not run.history.values("reward"):
            sentences = [f"It was trained for {steps:,} steps, with no reward."]
        sentences.append("Its own answers were pulled towards a teacher's, by distillation.")
    if is_the_best:
        sentences.append(
            f"These are the weights of step {run.step:,}, which did best on held-out prompts."
        )
    gains = run.gains
    headline = gains.headline()
    if headline:
        sentences += [headline, *gains.details()]
    elif gains.after is not None:
        sentences.append(f"Its held-out reward is {gains.after:.3f}.")
    elif run.history:
        sentences += [verdict(run.history), "These weights were not scored on held-out prompts."]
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
    is_a_hub_name = len(path.parts) == 2 and not path.is_absolute() and not path.suffix
    return str(value) if is_a_hub_name else path.name


def _block(text: str) -> str:
    return textwrap.indent(printable(text.rstrip("\n")), "    ")
