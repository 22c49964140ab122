"""Runs a transformers model's forward pass with our kernels, for scoring and for decoding."""
