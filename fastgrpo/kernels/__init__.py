"""Functions on tensors alone. The log-prob and KL kernels never hold all the logits at once."""

from fastgrpo.kernels.kl import chunked_kl
from fastgrpo.kernels.logprob import fused_logprob

__all__ = ["chunked_kl", "fused_logprob"]
