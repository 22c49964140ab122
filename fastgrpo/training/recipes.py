"""Recipes: named sets of defaults for `GRPOConfig`. docs/performance.md compares them."""

from collections.abc import Mapping
from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    "trl": {},
    "fast": {"learning_rate": 5e-4, "max_staleness": 7},
}


def describe(settings: Mapping[str, Any]) -> str:
    """One line for the start of a run: what the fast recipe has set, or what it would change."""
    if settings["recipe"] == "fast":
        return _what_fast_has_set(settings)
    return _what_fast_would_change(settings)


def _what_fast_has_set(settings: Mapping[str, Any]) -> str:
    parts = []
    for name, value in RECIPES["fast"].items():
        part = f"{name}={settings[name]!r}"
        if settings[name] != value:
            part += f" (in place of its {value!r})"
        parts.append(part)
    return "Recipe 'fast': " + ", ".join(parts)


def _what_fast_would_change(settings: Mapping[str, Any]) -> str:
    parts = []
    for name, value in RECIPES["fast"].items():
        if settings[name] != value:
            parts.append(f"{name}={value!r}")
    changes = ", ".join(parts) or "nothing"
    return f"Recipe 'trl'. To learn sooner, try recipe='fast', whose defaults differ in {changes}."
