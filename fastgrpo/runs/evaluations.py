"""Keeps every held-out completion in the run's folder, and picks the ones that the report shows."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from fastgrpo.runs.records import Completion, Miss, Misses
from fastgrpo.util import staging

_MISSES = "misses.json"
_SHOWN = 8
_NAME = re.compile(r"(?:base|warm-start|against|step-(\d+))-[0-9a-f]{8}\.jsonl")


def file_name(step: int, setup: int, *, warm_start: bool = False) -> str:
    """`setup` is a checksum of the prompts, the rewards and the sampling."""
    weights = f"step-{step}"
    if not step:
        weights = "warm-start" if warm_start else "base"
    return f"{weights}-{setup:08x}.jsonl"


@dataclass(frozen=True)
class Evaluations:
    path: Path

    def save(self, files: Mapping[str, Sequence[Completion]], misses: Misses | None) -> None:
        with staging.staged(self.path) as stage:
            for name, completions in files.items():
                lines = [json.dumps(completion) + "\n" for completion in completions]
                (stage / name).write_text("".join(lines))
            if misses:
                (stage / _MISSES).write_text(json.dumps(misses))

    def read(self, name: str) -> list[Completion] | None:
        try:
            return [json.loads(line) for line in (self.path / name).read_bytes().splitlines()]
        except (OSError, ValueError):
            return None

    def misses(self) -> Misses | None:
        try:
            return json.loads((self.path / _MISSES).read_bytes())
        except (OSError, ValueError):
            return None

    def cut_back_to(self, last_step: int) -> None:
        """Deletes what is about later steps. For a new run, that is everything."""
        (self.path / _MISSES).unlink(missing_ok=True)
        for path, step in self._files():
            if step > last_step or not last_step:
                path.unlink()

    def thin_out(self, setup: int, steps: Collection[int]) -> None:
        """Of the evaluations during training, only those of these steps stay."""
        for path, step in self._files():
            if step and step not in steps and path.name == file_name(step, setup):
                path.unlink()

    def _files(self) -> list[tuple[Path, int]]:
        files = []
        for path in self.path.glob("*.jsonl"):
            found = _NAME.fullmatch(path.name)
            if found:
                files.append((path, int(found[1] or 0)))
        return files


def find_misses(
    step: int,
    file: str,
    trained: Sequence[Completion],
    base: Sequence[Completion] | None,
    pass_reward: float = 1.0,
    figures: str = "",
    held_out: bool = True,
) -> Misses:
    """A model gets a prompt right if at least half of its completions pass."""
    now = by_row(trained)
    before = by_row(base or ())

    def pass_rate(group: Sequence[Completion]) -> float:
        return fmean(passes(completion, pass_reward) for completion in group)

    def miss(row: int) -> Miss:
        return Miss(
            trained=min(now[row], key=_reward),
            base=max(before.get(row, ()), key=_reward, default=None),
        )

    worst = sorted(now, key=lambda row: fmean(map(_reward, now[row])))
    lost = [row for row in before if row in now]
    lost = [row for row in lost if pass_rate(before[row]) >= 0.5 > pass_rate(now[row])]
    lost.sort(key=lambda row: pass_rate(now[row]) - pass_rate(before[row]))
    return Misses(
        step=step,
        held_out=held_out,
        file=file,
        figures=figures,
        worst=[miss(row) for row in worst[:_SHOWN]],
        regressions=[miss(row) for row in lost[:_SHOWN]],
        regression_count=len(lost) if before else None,
    )


def by_row(completions: Sequence[Completion]) -> dict[int, list[Completion]]:
    groups: dict[int, list[Completion]] = {}
    for completion in completions:
        groups.setdefault(completion["row"], []).append(completion)
    return groups


def passes(completion: Completion, pass_reward: float) -> bool:
    """The first reward function decides."""
    first, *_ = completion["rewards"].values()
    return first is not None and first >= pass_reward


def _reward(completion: Completion) -> float:
    """For sorting. A completion without a reward comes first."""
    reward = completion["reward"]
    return -math.inf if reward is None else reward
