"""Recipes: named sets of defaults for `GRPOConfig`. docs/faster.md compares them."""

from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    "auto": {},
    "fast": {},  # `GRPOConfig` derives `num_generations_trained` for it.
    "trl": {"learning_rate": 1e-6, "per_device_train_batch_size": 8},
}
