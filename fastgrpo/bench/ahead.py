"""Measures trained tokens a second when sampling runs ahead of the updates, on real prompts at natural lengths."""

import asyncio
import random
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.bench.training import Clock, train
from fastgrpo.bench.work import GROUP_SIZE, save_adapter
from fastgrpo.data.rows import load_prompts

STEP_SIZE, STEPS, MAX_TOKENS = GROUP_SIZE, 32, 200
_LEARNING_RATE = (
    1e-5  # usual for LoRA. How far fastgrpo may sample ahead depends on how fast the model changes.
)


def run_once(
    contender: str,
    settings: Mapping[str, Any],
    *,
    model: str,
    data: str,
    steps: int = STEPS,
    max_tokens: int = MAX_TOKENS,
    judge_seconds: float | None = None,
) -> dict[str, Any]:
    """Trains once in this process. With `judge_seconds`, each call of the reward is async and takes that long."""
    rows = [{"prompt": row["prompt"]} for row in load_prompts(data).as_chat()]
    shared = {
        "seed": 0,
        "max_steps": steps,
        "max_completion_length": max_tokens,
        "learning_rate": _LEARNING_RATE,
    }
    clock, generator, calls = Clock(), random.Random(0), list[list[int]]()

    def reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        """Random rewards leave no group flat, so that no library can skip a row."""
        calls.append([len(ids) for ids in completion_ids])
        return [generator.random() for _ in completion_ids]

    async def judge(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        await asyncio.sleep(judge_seconds or 0)
        return reward(completion_ids)

    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        adapter = save_adapter(Path(folder) / "adapter", model, b_std=0.0)
        train(
            contender,
            model,
            adapter,
            rows,
            judge if judge_seconds else reward,
            STEP_SIZE,
            shared | {**settings},
            clock,
        )
    lengths, trained = [length for call in calls for length in call], len(clock.curve) * STEP_SIZE
    if len(lengths) != trained:
        raise ValueError(
            f"{len(lengths)} completions were sampled, and {len(clock.curve)} steps of {STEP_SIZE} take {trained}. "
            "Make --steps a multiple of the steps in a generation batch."
        )
    # TRL does not log its waiting, but it does nothing else during a call.
    waits = (
        [entry["time/rewards"] for entry in clock.curve]
        if contender == "fastgrpo"
        else [judge_seconds] * len(calls)
    )
    return {
        "steps": len(clock.curve),
        "seconds": clock.curve[-1]["seconds"],
        "trained_tokens": sum(lengths),
        "waiting_seconds": sum(wait or 0.0 for wait in waits),
        "curve": clock.curve,
    }
