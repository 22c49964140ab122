"""Writes a model card, the README.md that says what a model is, how it was trained, and how to use it."""

import re
import textwrap
from pathlib import Path, PurePath
from typing import Any, Literal

from huggingface_hub import ModelCardData

from fastgrpo.runs.findings import verdict
from fastgrpo.runs.run import Run
from fastgrpo.settings.job_file import FROM_PYTHON, as_yaml
from fastgrpo.util.text import printable

Form = Literal["adapter", "model", "gguf"]

CARD = "README.md"
MARK = "Written by fastgrpo, which replaces this file at the next save unless you delete this line."
_EMPTY_CARDS = (
    "[More Information Needed]",
    "generated automatically",
)  # PEFT's and transformers' own
_NAMED = (
    "data",
    "eval_data",
    "warm_start_data",
    "reward",
    "tools",
    "environment",
    "environment_factory",
)
_SHOWN = (
    *_NAMED,
    "eval_share",
    "prompt_template",
    "system_prompt",
    "recipe",
    "loss_type",
    "learning_rate",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_generations",
    "max_completion_length",
    "temperature",
    "beta",
    "reward_weights",
    "thinking_budget",
    "lora_rank",
    "load_in_4bit",
    "seed",
    FROM_PYTHON,
)
_FORMS = {
    "adapter": "This is a LoRA adapter. It is loaded on top of its base model:",
    "model": "This is a whole model, which needs no adapter. It was made from:",
    "gguf": "These are GGUF files, for llama.cpp and Ollama. They were made from:",
}
_IN_PYTHON = """\
from transformers import pipeline

ask = pipeline("{task}", "THIS_FOLDER_OR_REPOSITORY")
print(ask({question}, max_new_tokens={tokens})[0]["generated_text"])"""


def is_replaceable(path: Path) -> bool:
    """A file that the user has written or adopted is never overwritten."""
    return not path.exists() or any(
        sign.encode() in path.read_bytes() for sign in (MARK, *_EMPTY_CARDS)
    )


def card(
    run: Run, base_model: str, form: Form, *, has_chat: bool = True, reads_images: bool = False
) -> str:
    """Whatever comes from the user or the data stands in an indented block, where Markdown takes it for text."""
    is_on_the_hub = (
        bool(re.fullmatch(r"[\w.-]+/[\w.-]+", base_model)) and not Path(base_model).exists()
    )
    task = "image-text-to-text" if reads_images else "text-generation"
    header = ModelCardData(
        base_model=base_model if is_on_the_hub else None,
        library_name={"adapter": "peft", "model": "transformers", "gguf": "gguf"}[form],
        pipeline_tag=task,
        tags=["fastgrpo", *["grpo"] * bool(run.history), *["lora"] * (form == "adapter")],
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"<!-- {MARK} -->", "# Model card", _FORMS[form]]
    parts += [
        _block(base_model if is_on_the_hub else PurePath(base_model).name),
        "## How to use it",
    ]
    parts += [_block("ollama create my-model -f Modelfile\nollama run my-model")] * (form == "gguf")
    parts += [_block(_example(run, task, has_chat=has_chat))] * (form != "gguf")
    if run.history:
        settings = {
            name: _without_paths(run.job[name]) if name in _NAMED else run.job[name]
            for name in _SHOWN
            if name in run.job
        }
        parts += [
            "## Training",
            _results(run),
            *(["These settings were given:", _block(as_yaml(settings))] * bool(settings)),
        ]
    parts += [
        "## Limits",
        "A model that is trained for a reward may get worse at other tasks, and may have found a way to please the "
        "reward without solving the task. Read its answers before you rely on it. The base model's licence applies.",
    ]
    return "\n\n".join(parts) + "\n"


def _example(run: Run, task: str, *, has_chat: bool) -> str:
    system = (
        [{"role": "system", "content": run.job["system_prompt"]}]
        if run.job.get("system_prompt")
        else []
    )
    chat = [*system, {"role": "user", "content": "Your question"}]
    question = repr(chat if has_chat and run.job.get("chat", True) else "Your prompt")
    tokens = run.job.get("max_completion_length", 512)
    return _IN_PYTHON.format(
        task=task,
        question=question if task == "text-generation" else f"text={question}",
        tokens=tokens,
    )


def _results(run: Run) -> str:
    steps, (before, after) = max(entry["step"] for entry in run.history), run.held_out
    sentences = [
        f"It was trained for {steps:,} steps by GRPO (Shao et al. 2024), a kind of reinforcement learning that makes "
        "a model's better answers more likely.",
        verdict(run.history),
    ]
    if run.kept_step:
        sentences.append(
            f"These are the weights of step {run.kept_step:,}, which did best on held-out prompts."
        )
    if after is None:
        sentences.append("It was not scored on held-out prompts.")
    else:
        earlier = "" if before is None else f", against {before:.3g} before training"
        sentences.append(f"Its mean reward on held-out prompts is {after:.3g}{earlier}.")
    return " ".join(sentences)


def _without_paths(value: Any) -> Any:
    """A card is for sharing. It names files without their folders, and rewards without their options."""
    if isinstance(value, list):
        return list(map(_without_paths, value))
    name = str(value.get("name") if isinstance(value, dict) else value)
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _block(text: str) -> str:
    return textwrap.indent(printable(text.rstrip("\n")), "    ")
