"""Makes vLLM report log-probs as the trainer scores them.

The trainer's are at the temperature, before any penalty or filter. vLLM's first engine reports them
after top-p and min-p, and its second before the temperature. So we divide the logits by the
temperature, and vLLM samples at 1, which is the same distribution.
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
    """Inside the block, the model's logits are divided by `temperature`.

    The first engine would apply `logit_bias` before it takes the log-probs. So for that engine,
    the `suppressed` tokens are masked here.
    """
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

            def report_unfiltered(_: Tensor, *rest: Any) -> Any:
                return report(unfiltered[0], *rest)

            stack.enter_context(replaced(sampler, get_logprobs=report_unfiltered))
        yield
