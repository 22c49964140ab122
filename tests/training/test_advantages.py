"""Seeded random rewards, against plain Python."""

import math
import random
import statistics

import pytest
import torch

from fastgrpo.training.advantages import group_advantages


def spread(values):
    known = [value for value in values if value is not None]
    return (statistics.stdev(known) if len(known) > 1 else math.inf) + 1e-4


def centred(values, divisor):
    known = [value for value in values if value is not None]
    return [
        None if value is None else (value - statistics.mean(known)) / divisor for value in values
    ]


def total(row, weights):
    known = [
        value * weight for value, weight in zip(row, weights, strict=True) if value is not None
    ]
    return sum(known) if known else None


def plain(groups, weights, scale, aggregation):
    if aggregation == "normalize_then_sum":
        totals = []
        for group in groups:
            columns = [
                centred(c, spread(c)) if spread(c) < math.inf else [None] * len(c)
                for c in zip(*group, strict=True)
            ]
            totals += [total(row, weights) for row in zip(*columns, strict=True)]
        return [(value or 0) / spread(totals) for value in totals]
    totals = [[total(row, weights) for row in group] for group in groups]
    whole = spread([value for group in totals for value in group])
    return [
        a or 0
        for group in totals
        for a in centred(group, {"group": spread(group), "batch": whole, "none": 1}[scale])
    ]


@pytest.mark.parametrize("seed", range(60))
def test_advantages(seed):
    generator = random.Random(seed)
    size, weights = (
        generator.randint(2, 6),
        [generator.uniform(-1, 2) for _ in range(generator.randint(1, 3))],
    )
    scale = generator.choice(["group", "batch", "none"])
    aggregation = generator.choice(
        ["sum_then_normalize", "sum_then_normalize", "normalize_then_sum"]
    )

    def group():
        pool = generator.choice(
            [[0.1], [None], [0, 1], [None, 0.3, 1e4], [generator.gauss(0, 9) for _ in range(9)]]
        )
        return [generator.choices(pool, k=len(weights)) for _ in range(size)]

    def ours(groups):
        rows = [
            [math.nan if value is None else value for value in row]
            for group in groups
            for row in group
        ]
        rewards, factors = (torch.tensor(values, dtype=torch.float64) for values in (rows, weights))
        return group_advantages(rewards, factors, size, scale=scale, aggregation=aggregation).view(
            -1, size
        )

    groups = [group() for _ in range(generator.randint(1, 5))]
    advantages = ours(groups)
    assert advantages.flatten().tolist() == pytest.approx(
        plain(groups, weights, scale, aggregation), abs=1e-7
    )
    assert advantages.sum(1).abs().max() < 1e-7
    torch.testing.assert_close(ours([group[::-1] for group in groups[::-1]]), advantages.flip(0, 1))
    # Exactly zero, since that is what lets a row skip the model.
    assert not any(
        row.any()
        for row, group in zip(advantages, groups, strict=True)
        if group == group[:1] * size
    )
