"""Measures trained tokens a second when sampling runs ahead of the updates, on real prompts."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.training import Clock, new_adapter, train
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.data.rows import load_prompts

STEP_SIZE = GROUP_SIZE
STEPS = 32
MAX_TOKENS = 200
# This rate is usual for LoRA. How far fastgrpo may sample ahead depends on how fast the model
# changes.
_LEARNING_RATE = 1e-5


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
    """Trains once in this process. With `judge_seconds`, the reward is async and that slow."""
    rows = [{"prompt": row["prompt"]} for row in load_prompts(data).as_chat()]
    defaults = {
        "seed": 0,
        "max_steps": steps,
        "max_completion_length": max_tokens,
        "learning_rate": _LEARNING_RATE,
    }
    clock = Clock()
    generator = random.Random(0)
    calls: list[list[int]] = []  # the completions' lengths in each call of the reward

    def reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        """Random rewards leave no group flat, so that no library can skip a row."""
        calls.append([len(ids) for ids in completion_ids])
        return [generator.random() for _ in completion_ids]

    async def judge(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        await asyncio.sleep(judge_seconds or 0)
        return reward(completion_ids)

    with new_adapter(model) as adapter:
        train(
            contender,
            model,
            adapter,
            rows=rows,
            reward=judge if judge_seconds else reward,
            step_size=STEP_SIZE,
            settings={**defaults, **settings},
            clock=clock,
        )

    lengths = [length for call in calls for length in call]
    trained = len(clock.curve) * STEP_SIZE
    if len(lengths) != trained:
        raise ValueError(
            f"{len(lengths)} completions were sampled, and {len(clock.curve)} steps of {STEP_SIZE} "
            f"take {trained}. Make --steps a multiple of the steps in a generation batch."
        )
    if contender == "fastgrpo":
        waits = [entry["time/rewards"] for entry in clock.curve]
    else:
        # TRL does not log its waiting, but it does nothing else during a call.
        waits = [judge_seconds] * len(calls)
    return {
        "steps": len(clock.curve),
        "seconds": clock.curve[-1]["seconds"],
        "trained_tokens": sum(lengths),
        "waiting_seconds": sum(wait or 0.0 for wait in waits),
        "curve": clock.curve,
    }
