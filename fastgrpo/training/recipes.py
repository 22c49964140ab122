"""Recipes: named sets of defaults for `GRPOConfig`. docs/faster.md has the experiments behind the fast one."""

from collections.abc import Mapping
from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    "trl": {},
    "fast": {"learning_rate": 5e-4, "max_staleness": 7},
}


def describe(settings: Mapping[str, Any]) -> str:
    """One line for the start of a run: what the fast recipe has set, or what it would change."""
    fast = RECIPES["fast"]
    if settings["recipe"] == "fast":
        kept = {
            name: f" (in place of its {value!r})" * (settings[name] != value)
            for name, value in fast.items()
        }
        return "Recipe 'fast': " + ", ".join(
            f"{name}={settings[name]!r}{note}" for name, note in kept.items()
        )
    changes = ", ".join(
        f"{name}={value!r}" for name, value in fast.items() if settings[name] != value
    )
    return f"Recipe 'trl'. To learn sooner, try recipe='fast', whose defaults differ in {changes or 'nothing'}."
