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
    if type(params).__name__ != "SamplingParams":
        return None
    names = getattr(params, "__struct_fields__", None)
    if not names:
        return None
    defaults = type(params)()
    changed = {}
    for name in names:
        if name.startswith("_") or name in _DERIVED:
            continue
        value = getattr(params, name)
        if value != getattr(defaults, name):
            changed[name] = value
    return changed
