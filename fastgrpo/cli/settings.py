"""The settings of `fastgrpo train`, from flags and from a YAML or TOML file."""

import argparse
import dataclasses
import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from fastgrpo.cli import jobs
from fastgrpo.cli.names import READY_MADE
from fastgrpo.cli.numbers import without_exponents
from fastgrpo.data import demo
from fastgrpo.data.files import MAX_CHARACTERS
from fastgrpo.runs.run import run_folder
from fastgrpo.settings import files
from fastgrpo.settings.job_file import FROM_PYTHON, JOB, read_job
from fastgrpo.training.config import GRPOConfig, option
from fastgrpo.training.recipes import RECIPES


@dataclass
class Job:
    """The model, data and rewards of a run. The training hyperparameters are in `GRPOConfig`."""

    config: str | None = option(None, "A YAML or TOML file of these settings. Flags override it.")
    dry_run: bool = option(False, "Only sample a few groups, and show their rewards.")
    model: str = option(demo.MODEL, "A Hub name or a folder, with a model or an adapter.")
    data: str | None = option(
        None,
        "A JSONL, CSV, Parquet or other file, a Hub NAME[:SUBSET] or reasoning-gym:TASK. Omit for a demo.",
    )
    eval_data: str | None = option(None, "Held-out prompts, scored before and after training.")
    eval_share: float | None = option(
        None, "Hold out this share of the prompts in --data instead, such as 0.1."
    )
    reward: list[str] | None = option(
        None, f"Any of {', '.join(READY_MADE)} and FILE.py:FUNC. The first is the default."
    )
    tools: list[str] | None = option(
        None, "Functions that the model may call, each as FILE.py:FUNC."
    )
    environment: str | None = option(
        None, "A text game, as FILE.py:CLASS or textarena:GAME. It needs no --data."
    )
    environment_factory: str | None = option(
        None, "An environment whose methods are tools, as FILE.py:CLASS."
    )
    eval_episodes: int = option(
        100, "How many held-out problems an environment makes up, if there is no --data."
    )
    warm_start_data: str | None = option(
        None, "Prompts with worked answers, for a supervised warm-up before GRPO."
    )
    warm_start_steps: int = option(30, "The steps of that warm-up, with 8 rows in each.")
    warm_start_learning_rate: float | None = option(
        None, "Its learning rate (default: 3e-4, or 2e-5 for all weights)."
    )
    split: str = option("train", "The split of a Hub data set to train on.")
    eval_split: str = option("test", "The split of a Hub data set in --eval-data.")
    prompt_column: str | None = option(None, "The column of prompts, if it has an unusual name.")
    answer_column: str | None = option(None, "The column of answers, if it has an unusual name.")
    prompt_template: str | None = option(
        None, "Makes each prompt from several columns, as in '{context} {question}'."
    )
    encoding: str = option(
        "utf-8", "The encoding of the data files, such as cp1252 for a CSV from Excel on Windows."
    )
    max_row_characters: int = option(MAX_CHARACTERS, "A longer row of the data is refused.")
    system_prompt: str | None = option(None, "A system message for each prompt that has none.")
    chat: bool = option(
        True, "Send plain prompts as chat messages, if the model has a chat template."
    )
    max_seq_length: int = option(2048, "The most tokens in a prompt and its completion together.")
    load_in_4bit: bool | None = option(
        None, "Load the base model in 4 bits (default: as trained, or else on a GPU)."
    )
    engine: Literal["builtin", "vllm", "auto"] = option(
        "builtin", "builtin, vllm, or auto: vLLM if it works, as with fast_inference=True."
    )
    gpu_memory_utilization: float | None = option(
        None, "The share of the GPU that the KV cache may fill up to."
    )
    offload: bool = option(
        False, "Always offload activations to the CPU, not only when GPU memory is short."
    )
    offload_embedding: bool = option(
        False, "Keep the input embeddings in the CPU's memory, unless they are tied."
    )
    dtype: str | None = option(
        None, "float32, float16 or bfloat16. By default it is chosen for the device."
    )
    full_finetuning: bool = option(False, "Train all weights instead of an adapter.")
    lora_rank: int = option(16, "The rank of a new adapter.")
    lora_alpha: float | None = option(
        None, "The adapter is scaled by alpha / rank. By default it is the rank."
    )
    finetune_vision_layers: bool = option(False, "Put a new adapter on the vision tower too.")
    finetune_experts: bool = option(False, "Put a new adapter on a mixture's experts too.")
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")
    allow_pickle: bool = option(False, "Load weights from a .bin file, which can run code.")
    trust_job: bool = option(
        False, "Follow a folder's job even if it runs code, though the folder was not trained here."
    )


_JOB_FIELDS = {field.name for field in dataclasses.fields(Job)}
_FIELDS = _JOB_FIELDS | {field.name for field in dataclasses.fields(GRPOConfig) if field.init}
# The help lists our own fields, and these few of TrainingArguments' hundred.
_SHOWN = {*_JOB_FIELDS, *GRPOConfig.__annotations__} - {
    "remove_unused_columns",
    "use_vllm",
    "vllm_sampling_params",
} | {
    "output_dir",
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "save_steps",
    "seed",
    "report_to",
    "save_total_limit",
    "resume_from_checkpoint",
    "eval_steps",
}
_DEFAULTS = {
    "output_dir": "outputs",
    "logging_steps": 1,
    "save_steps": 50,
    "per_device_eval_batch_size": 64,
    "report_to": "none",
}
_ADAPTER_DEFAULTS = {"learning_rate": 1e-5}
_TASKS = (
    "data",
    "environment",
    "environment_factory",
)  # With none of these, the task is the demo's.


def parse(argv: Sequence[str]) -> tuple[Job, GRPOConfig]:
    return split(merged(argv))


def split(settings: Mapping[str, Any]) -> tuple[Job, GRPOConfig]:
    job = Job(**{name: value for name, value in settings.items() if name in _JOB_FIELDS})
    if job.eval_share is not None and (job.eval_data or not job.data):
        raise ValueError(
            "--eval-share holds out a part of --data. Give it with --data, and without --eval-data."
        )
    return job, GRPOConfig(
        **{name: value for name, value in settings.items() if name not in _JOB_FIELDS}
    )


def merged(argv: Sequence[str]) -> dict[str, Any]:
    """Flags override a settings file, that the job of a run that is resumed, and that the defaults."""
    names_a_run = bool(argv) and not argv[0].startswith("-")
    given = _parse_flags(argv[names_a_run:], "fastgrpo train")
    if path := given.get("config"):
        given = checked(files.read(Path(path)), path) | given
    if names_a_run:
        if not read_job(run_folder(Path(argv[0]).expanduser())):
            raise ValueError(
                f"{argv[0]} has no {JOB}, so it is no run that can be resumed by its name. Repeat the run's own "
                "command with --resume-from-checkpoint. For a new run, give --data FILE or --config FILE."
            )
        given = _resuming(Path(argv[0]).expanduser()) | given
    if given.get("resume_from_checkpoint") and (
        names_a_run or not given.keys() & {"model", *_TASKS}
    ):
        given = _job_to_resume(given) | given
    defaults: dict[str, Any] = (
        _DEFAULTS
        | ({} if given.get("full_finetuning") else _ADAPTER_DEFAULTS)
        | ({} if given.keys() & set(_TASKS) else demo.SETTINGS)
    )
    recipe = RECIPES.get((defaults | given).get("recipe", "trl"), {})
    return {name: value for name, value in defaults.items() if name not in recipe} | given


def _resuming(folder: Path) -> dict[str, Any]:
    root = run_folder(folder)
    return {
        "output_dir": str(root),
        "resume_from_checkpoint": True if root == folder else str(folder),
    }


def _job_to_resume(given: Mapping[str, Any]) -> dict[str, Any]:
    start = given["resume_from_checkpoint"]
    if str(start).lower() == "false":
        return {}
    folder = (
        given.get("output_dir", _DEFAULTS["output_dir"]) if str(start).lower() == "true" else start
    )
    job = jobs.read(folder, needed=None, given=given, trust=given.get("trust_job", False))
    if FROM_PYTHON in job:
        raise ValueError(
            f"{folder} was trained from Python. To go on with it, run that program with resume_from_checkpoint=True."
        )
    return checked(job, Path(folder, JOB)) | (
        {"output_dir": str(run_folder(Path(folder)))} if job else {}
    )


def checked(settings: Mapping[str, Any], path: str | Path) -> dict[str, Any]:
    """The settings of the file at `path`, each converted to its type."""
    return _parse_flags(
        list(_file_flags(settings, path)), f"fastgrpo train: {path}".replace("%", "%%")
    )


class _Parser(HfArgumentParser):
    """Returns only the flags that were given, so that defaults do not override the settings file."""

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        name = options.get("dest", flags[0].lstrip("-"))
        if name not in _FIELDS:
            return super().add_argument(*flags, **options)
        default = (_DEFAULTS | _ADAPTER_DEFAULTS).get(name, options.get("default"))
        description = options.pop("help", "")
        if "dest" in options:
            description = f"The same as --{name.replace('_', '-')} false."
        elif default is not None and default is not False:
            description += f" Default: {default}."
        options |= {"dest": name, "default": argparse.SUPPRESS, "required": False}
        if "action" not in options:
            options["metavar"] = "X"
        if name == "resume_from_checkpoint":
            description = (
                "Resume from the newest complete checkpoint in --output-dir, or from the one named."
            )
        if options.get("type") is string_to_bool or name == "resume_from_checkpoint":
            options |= {"nargs": "?", "const": True}
        if name in ("generation_kwargs", "chat_template_kwargs", "vllm_sampling_params"):
            options |= {"type": json_object, "metavar": "JSON"}
        if name in ("reward", "tools", "report_to"):
            options |= {"nargs": "+", "action": "extend"}
        hyphenated = flags[0].replace("_", "-")
        if others := set(flags) - {hyphenated}:
            super().add_argument(*others, **options, help=argparse.SUPPRESS)
        return super().add_argument(
            hyphenated, **options, help=description if name in _SHOWN else argparse.SUPPRESS
        )


def json_object(text: str) -> dict[str, Any]:
    """argparse's error message shows this function's name."""
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _parse_flags(argv: Sequence[str], source: str) -> dict[str, Any]:
    parser = _Parser(
        [Job, GRPOConfig],
        prog=source,
        usage="fastgrpo train [--model M] [--data FILE_OR_HUB_NAME] [--reward NAME_OR_FILE.py:FUNC] [options]\n"
        "       fastgrpo train FOLDER [options]    (resumes the run in that folder)",
        epilog="The other fields of transformers' TrainingArguments are flags too.",
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    namespace, unknown = parser.parse_known_args(without_exponents(argv))
    if unknown:
        raise ValueError(_unknown(unknown[0].partition("=")[0]))
    return vars(namespace)


def _file_flags(settings: Mapping[str, Any], path: str | Path) -> Iterator[str]:
    """Converts the file to flags, so that one parser checks and converts both."""
    for name, value in settings.items():
        if name not in _FIELDS - {"config"}:
            raise ValueError(f"{path}: {_unknown(name)}")
        if isinstance(value, list):
            if flag := next((x for x in value if isinstance(x, str) and x.startswith("--")), None):
                raise ValueError(
                    f"{path}: the list of {name} holds the flag {flag!r}. Give each setting its own line."
                )
            yield from (f"--{name}", *map(_as_flag, value)) if value else ()
        elif value is False and name.endswith("_strategy"):
            yield f"--{name}=no"  # YAML reads a bare `no` as False.
        elif value is not None:
            yield f"--{name}={_as_flag(value)}"


def _as_flag(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _unknown(word: str) -> str:
    similar = difflib.get_close_matches(word.lstrip("-").replace("-", "_"), _FIELDS, n=1)
    spelled = [f"--{name.replace('_', '-')}" if word.startswith("-") else name for name in similar]
    advice = f"Did you mean {spelled[0]}? " if similar else ""
    return (
        f"{word!r} is not a setting that fastgrpo implements. {advice}See `fastgrpo train --help`."
    )
