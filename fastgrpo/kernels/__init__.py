"""Tensors in, tensors out. The head's kernels never hold logits for the whole vocabulary."""

from fastgrpo.kernels.kl import chunked_kl
from fastgrpo.kernels.logprob import fused_logprob

__all__ = ["chunked_kl", "fused_logprob"]
