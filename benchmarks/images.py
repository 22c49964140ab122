"""Measures whole steps of a vision model. Each is one group of completions on a new picture."""

import random
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.training import Clock, new_adapter, train
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.data.images import open_image
from fastgrpo.patches.processors import load_processor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEP_SIZE = GROUP_SIZE
STEPS = 3
MAX_TOKENS = 32
_QUESTION = [{"role": "user", "content": "Describe this picture in detail."}]


def run_once(
    contender: str, settings: Mapping[str, Any], *, model: str, steps: int, max_tokens: int
) -> dict[str, Any]:
    """Trains once in this process. A first step warms up, and is not timed."""
    clock = Clock()
    generator = random.Random(0)
    lengths: set[int] = set()

    def reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        """Random rewards leave no group flat, so that no library can skip a row."""
        lengths.update(len(ids) for ids in completion_ids)
        return [generator.random() for _ in completion_ids]

    processor = load_processor(model, trust_remote_code=False)
    if hasattr(processor.image_processor, "do_image_splitting"):
        # Each tile of a split image would cost a pass through the vision tower.
        processor.image_processor.do_image_splitting = False
    noise = np.random.default_rng(0).integers(0, 256, (steps + 1, 256, 256, 3), dtype=np.uint8)
    rows = [{"prompt": _QUESTION, "image": open_image(pixels)} for pixels in noise]

    full_length: dict[str, Any] = {"min_new_tokens": max_tokens}
    if contender == "fastgrpo":
        full_length = {"ignore_eos": True}
    defaults = {
        "seed": 0,
        "max_steps": steps + 1,
        "max_completion_length": max_tokens,
        "generation_kwargs": full_length,
    }
    with new_adapter(model) as adapter:
        train(
            contender,
            model,
            adapter,
            rows=rows,
            reward=reward,
            step_size=STEP_SIZE,
            settings={**defaults, **settings},
            clock=clock,
            processing_class=processor,
        )

    if lengths != {max_tokens}:
        raise RuntimeError(f"it did not sample {max_tokens} tokens in every row")
    ends = [entry["seconds"] for entry in clock.curve]
    return {"seconds": statistics.median(end - start for start, end in pairwise(ends))}
