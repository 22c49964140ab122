"""The rows of a pandas DataFrame, as plain Python values."""

import sys
from collections.abc import Iterator
from typing import Any


def is_frame(value: object) -> bool:
    """pandas is slow to import, and whoever has a DataFrame has imported it already."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def records(frame: Any) -> Iterator[dict[str, Any]]:
    """In the frame's order, whatever its index is. A missing value becomes None."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()]
        raise ValueError(f"Two columns are named {repeated[0]!r}. Rename one.")
    with_nones = frame.astype(object).where(frame.notna(), None)
    for cells in with_nones.itertuples(index=False, name=None):
        yield {str(name): _plain(cell) for name, cell in zip(frame.columns, cells, strict=True)}


def _plain(value: Any) -> Any:
    """pandas reads the lists of a Parquet file as NumPy arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    return value
