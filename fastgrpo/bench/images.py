"""Measures whole steps of a vision model: one group of completions on a picture that no earlier step has seen."""

import random
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fastgrpo.bench.training import Clock, train
from fastgrpo.bench.work import GROUP_SIZE, save_adapter
from fastgrpo.data.images import open_image
from fastgrpo.patches.processors import load_processor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEP_SIZE, STEPS, MAX_TOKENS = GROUP_SIZE, 3, 32
_QUESTION = [{"role": "user", "content": "Describe this picture in detail."}]


def run_once(
    contender: str, settings: Mapping[str, Any], *, model: str, steps: int, max_tokens: int
) -> dict[str, Any]:
    """Trains once in this process. A first step warms up, and is not timed."""
    clock, generator, lengths = Clock(), random.Random(0), list[int]()

    def reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        """Random rewards leave no group flat, so that no library can skip a row."""
        lengths.extend(map(len, completion_ids))
        return [generator.random() for _ in completion_ids]

    processor = load_processor(model, trust_remote_code=False)
    if hasattr(
        processor.image_processor, "do_image_splitting"
    ):  # Each tile would cost a pass of the tower.
        processor.image_processor.do_image_splitting = False
    noise = np.random.default_rng(0).integers(0, 256, (steps + 1, 256, 256, 3), dtype=np.uint8)
    rows = [{"prompt": _QUESTION, "image": open_image(pixels)} for pixels in noise]
    full_length = (
        {"ignore_eos": True} if contender == "fastgrpo" else {"min_new_tokens": max_tokens}
    )
    shared = {
        "seed": 0,
        "max_steps": steps + 1,
        "max_completion_length": max_tokens,
        "generation_kwargs": full_length,
    }
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        adapter = save_adapter(Path(folder) / "adapter", model, b_std=0.0)
        train(
            contender,
            model,
            adapter,
            rows,
            reward,
            STEP_SIZE,
            shared | {**settings},
            clock,
            processing_class=processor,
        )
    if set(lengths) != {max_tokens}:
        raise RuntimeError(f"it did not sample {max_tokens} tokens in every row")
    return {
        "seconds": statistics.median(b["seconds"] - a["seconds"] for a, b in pairwise(clock.curve))
    }
