"""A progress bar for any wait that may be long."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from fastgrpo.util.text import printable

SECONDS_BEFORE_A_BAR = 2.0


def progress_bar(title: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """It appears only once the wait has lasted a moment. In a log it is redrawn seldom, and its last state stays."""
    is_in_a_notebook = any(
        kind.__module__.startswith("ipykernel.") for kind in type(sys.stderr).__mro__
    )
    is_redrawn = is_in_a_notebook or sys.stderr.isatty()
    return tqdm(
        items,
        desc=printable(title),
        unit=f" {unit}",
        delay=SECONDS_BEFORE_A_BAR,
        leave=not is_redrawn,
        miniters=0,
        mininterval=0.1 if is_redrawn else SECONDS_BEFORE_A_BAR,
        **options,
    )
