"""Reads vLLM's `SamplingParams` without importing vLLM."""

from typing import Any

# vLLM derives these from the others, or they change nothing in what is sampled.
_DERIVED = {
    "output_text_buffer_length",
    "skip_reading_prefix_cache",
    "skip_clone",
    "detokenize",
    "best_of",
}


def changed_fields(params: object) -> dict[str, Any] | None:
    """The fields that are not at their defaults, or None if `params` is not vLLM's."""
    if type(params).__name__ != "SamplingParams" or not (
        names := getattr(params, "__struct_fields__", None)
    ):
        return None
    defaults = type(params)()
    public = (name for name in names if not name.startswith("_") and name not in _DERIVED)
    return {
        name: getattr(params, name)
        for name in public
        if getattr(params, name) != getattr(defaults, name)
    }
