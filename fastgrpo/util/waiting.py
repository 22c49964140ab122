"""A progress bar for any wait that may be long."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from fastgrpo.util.text import printable

SECONDS_BEFORE_A_BAR = 2.0


def progress_bar(title: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that appears only once the wait has lasted a moment.

    In a log file it is seldom redrawn, and its last state stays.
    """
    is_in_a_notebook = any(
        kind.__module__.startswith("ipykernel.") for kind in type(sys.stderr).__mro__
    )
    is_redrawn = is_in_a_notebook or sys.stderr.isatty()
    seconds_between_draws = 0.1 if is_redrawn else SECONDS_BEFORE_A_BAR
    return tqdm(
        items,
        desc=printable(title),
        unit=f" {unit}",
        delay=SECONDS_BEFORE_A_BAR,
        leave=not is_redrawn,
        miniters=0,
        mininterval=seconds_between_draws,
        **options,
    )
