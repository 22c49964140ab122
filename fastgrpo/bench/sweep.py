"""Decides which trials run: fastgrpo, and each peer at its best setting, within a time limit."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fastgrpo.bench.contenders import Setting
from fastgrpo.bench.trial import OutOfTime, Trial, TrialError, run_trial
from fastgrpo.bench.work import GROUP_SIZE, Work

# What each peer must have installed. Liger and Unsloth train through TRL, and only on a GPU.
PEERS = {
    "transformers": (),
    "trl": ("trl",),
    "liger": ("trl", "liger_kernel"),
    "unsloth": ("trl", "unsloth"),
}
# The other peers' rollouts are just transformers' `generate`.
_SAMPLERS = ("transformers", "unsloth")
_CLEARLY_SLOWER = 1.1


def missing_package(peer: str) -> str | None:
    for name in PEERS[peer]:
        if importlib.util.find_spec(name) is None:
            return name
    return None


def micro_batches_up_to(rows: int, sizes: Sequence[int]) -> list[int]:
    """`sizes` in their order, each cut to `rows`, without repeats."""
    return list(dict.fromkeys(min(size, rows) for size in sizes))


@dataclass
class Sweep:
    work: Work
    steps: int
    deadline: float | None  # on `time.monotonic`
    trials: list[Trial] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    out_of_time: list[str] = field(default_factory=list)

    def run(
        self,
        parts: Sequence[str],
        peers: Sequence[str],
        micro_batches: Sequence[int],
        sizes: Sequence[tuple[int, int]] = ((GROUP_SIZE, 16),),
    ) -> None:
        """Runs the trials at each of `sizes`, which are (rows, bits).

        List the most promising of `micro_batches` first.
        """
        for rows, bits in sizes:
            self._compare(parts, peers, micro_batches_up_to(rows, micro_batches), rows, bits)

        # The least important trials run last, in case time runs out, and only at the first size.
        rows, bits = sizes[0]
        setting = partial(Setting, rows=rows, bits=bits)
        if "step" in parts:
            self._try(setting("step", "fastgrpo", checkpointing=True), is_ours=True)
        if "trl" in peers and "update" in parts:
            extremes = (max(micro_batches), min(micro_batches))
            for size in micro_batches_up_to(rows, extremes):
                self._try(setting("update", "patched trl", micro_batch=size), is_ours=True)

    def _compare(
        self,
        parts: Sequence[str],
        peers: Sequence[str],
        micro_batches: Sequence[int],
        rows: int,
        bits: int,
    ) -> None:
        setting = partial(Setting, rows=rows, bits=bits)
        for part in parts:
            self._try(setting(part, "fastgrpo"), is_ours=True)
        for peer in peers:
            if "update" in parts:
                best = self.search(setting("update", peer), micro_batches)
                # Rollouts don't depend on the micro-batch, so this is best for a whole step too.
                if best and "step" in parts:
                    self._try(replace(best, part="step"))
            elif "step" in parts:
                self.search(setting("step", peer), micro_batches)
            if "rollout" in parts and peer in _SAMPLERS:
                self._try(setting("rollout", peer))

    def search(self, setting: Setting, micro_batches: Sequence[int]) -> Setting | None:
        """Finds the fastest setting. It stops at a size that fails or is clearly slower."""
        best: Trial | None = None
        for size in micro_batches:
            trial = self._try(replace(setting, micro_batch=size))
            if best is None:
                best = trial
            elif trial is None or trial.seconds > _CLEARLY_SLOWER * best.seconds:
                break
            elif trial.seconds < best.seconds:
                best = trial
        if best is None:
            # Checkpointing only adds work, so it is tried only if nothing fits without it.
            best = self._try(replace(setting, micro_batch=min(micro_batches), checkpointing=True))
        return best.setting if best else None

    def _try(self, setting: Setting, *, is_ours: bool = False) -> Trial | None:
        size = f"{setting.rows} rows"
        if setting.bits == 4:
            size += " in 4 bits"
        name = f"{setting.contender}'s {setting.part} of {size} ({setting})"
        print(f"Timing {name}", file=sys.stderr, flush=True)
        try:
            trial = run_trial(self.work, setting, self.steps, self.deadline, strict=is_ours)
        except OutOfTime as error:
            self.out_of_time.append(f"{name} {error}")
            return None
        except TrialError as error:
            self.failures.append(f"{name} {error}")
            return None
        self.trials.append(trial)
        return trial
