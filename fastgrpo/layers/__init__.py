"""Runs a transformers model's forward pass with fastgrpo's kernels, for scoring and for decoding."""
