"""What a run writes, where, and how often."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option

Loggers = None | str | list[str]  # `HfArgumentParser` needs this order.
_OF_THE_FOLDER = Trait.NOT_KEPT | Trait.NOT_COMPARED


@dataclass
class LogSettings:
    output_dir: Annotated[str, _OF_THE_FOLDER] = option(
        "outputs", "The folder for the weights, the checkpoints and the report."
    )
    overwrite_output_dir: Annotated[bool, _OF_THE_FOLDER] = option(
        False, "Delete an earlier run's weights and checkpoints, once a step has worked."
    )
    save_steps: Annotated[float, Trait.READ_AT_START | Trait.INCIDENTAL] = option(
        50, "Save a checkpoint every this many optimizer steps."
    )
    save_minutes: Annotated[float | None, Field(gt=0), Trait.INCIDENTAL] = option(
        15.0, "Also save a checkpoint when the last one is this many minutes old."
    )
    logging_steps: Annotated[float, Trait.READ_AT_START] = option(
        1, "Log every this many optimizer steps."
    )
    report_to: Annotated[Loggers, Trait.FIXED | Trait.NETWORK | Trait.INCIDENTAL] = option(
        "none", "The loggers that also get the metrics, such as tensorboard or wandb."
    )
    log_completions: bool = option(False, "Print the latest completions with each log.")
    num_completions_to_print: int | None = option(
        None, "How many completions to print (default: all)."
    )
