"""Makes vLLM report log-probs as the trainer scores them: at the temperature, before any penalty or filter.

Its first engine reports them after top-p and min-p, and its second before the temperature. Neither can be compared
with the trainer's. So the temperature goes into the logits, and vLLM samples at 1, from the same distribution.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from fastgrpo.patches.attributes import replaced


@contextmanager
def at_temperature(
    model: Any, temperature: float, suppressed: Sequence[int], *, first_engine: bool
) -> Iterator[None]:
    """The first engine would apply `logit_bias` before the log-probs, so there `suppressed` is masked here."""
    compute_logits = model.compute_logits
    unfiltered: list[Tensor] = []

    def tempered(*args: Any, **kwargs: Any) -> Tensor:
        logits = compute_logits(*args, **kwargs).float() / temperature
        if first_engine:
            unfiltered[:] = [logits.log_softmax(-1)]
            logits[:, list(suppressed)] = -math.inf
        return logits

    with ExitStack() as stack:
        stack.enter_context(replaced(model, compute_logits=tempered))
        if first_engine:
            from vllm.model_executor.layers import sampler

            report = sampler.get_logprobs
            stack.enter_context(
                replaced(sampler, get_logprobs=lambda _, *rest: report(unfiltered[0], *rest))
            )
        yield
