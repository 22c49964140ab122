"""Takes samples through the model in micro-batches, which get smaller for good when memory runs out."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from fastgrpo.kernels.out_of_memory import unless_out_of_memory
from fastgrpo.model import memory, packing
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling.activations import Keep
from fastgrpo.training.types import Sample

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass
class Passes:
    runtime: Runtime
    asked_tokens: int | None  # the user's own budget
    _most_tokens: int = sys.maxsize  # half of the smallest pass that did not fit

    def run(
        self,
        samples: Sequence[Sample],
        checkpointing: memory.Checkpointing,
        work: Callable[[list[Sample], Keep], Result],
        undo: Callable[[], None] = lambda: None,
    ) -> list[Result]:
        """`work`'s result for each micro-batch. A backward pass that fails has added part of its gradient, so after a
        failure `undo` is called and all of them start again.
        """
        packed = self.runtime.packs
        while True:
            plan = self.runtime.plan(checkpointing).at_most(self._most_tokens)
            limit = self.asked_tokens and min(self.asked_tokens, self._most_tokens)
            results = []
            for batch in plan.batches(samples, packed=packed, limit=limit):
                tokens = packing.token_cost(batch, packed=packed)
                result = unless_out_of_memory(partial(work, batch, plan.keep(tokens)))
                if result is None:
                    break
                results.append(result)
            else:
                return results
            undo()
            if len(batch) == 1 and plan.keep(tokens) is plan.leanest:
                raise MemoryError(self._advice(batch[0], plan.leanest))
            self._most_tokens = tokens // 2
            logger.warning(
                "fastgrpo: a pass of %d tokens ran out of memory. Trying again with at most %d, for the same gradient.",
                tokens, self._most_tokens,
            )  # fmt: skip

    def _advice(self, sample: Sample, keep: Keep) -> str:
        can_offload = self.runtime.device.type == "cuda" and keep is not Keep.INPUT_ON_HOST
        checkpointing = "use_gradient_checkpointing='auto', " if can_offload or not keep.recomputes else ""
        return (
            f"One sequence alone, a prompt of {len(sample.prompt_ids):,} tokens and a completion of "
            f"{len(sample.completion_ids):,}, does not fit in memory for the update. Lower max_completion_length or "
            f"max_prompt_length, or load with {checkpointing}load_in_4bit=True or a smaller model. "
            "`fastgrpo plan` says what fits."
        )
