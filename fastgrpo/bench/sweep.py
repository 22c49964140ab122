"""Decides which trials run: fastgrpo, and each peer at its best setting, within a time limit."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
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
_SAMPLERS = (
    "transformers",
    "unsloth",
)  # The other peers' rollouts are just transformers' `generate`.
_CLEARLY_SLOWER = 1.1


def missing_package(peer: str) -> str | None:
    return next((name for name in PEERS[peer] if importlib.util.find_spec(name) is None), None)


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
        """Runs the trials. List the most promising of `micro_batches` first. Each of `sizes` is (rows, bits).

        The least important trials run last, in case time runs out, and only at the first size.
        """
        makers = [partial(Setting, rows=rows, bits=bits) for rows, bits in sizes]
        fitting = [
            list(dict.fromkeys(min(size, rows) for size in micro_batches)) for rows, _ in sizes
        ]
        for setting, allowed in zip(makers, fitting, strict=True):
            self._compare(setting, parts, peers, allowed)
        if "step" in parts:
            self._try(makers[0]("step", "fastgrpo", checkpointing=True), is_ours=True)
        if "trl" in peers and "update" in parts:
            for size in dict.fromkeys((max(fitting[0]), min(fitting[0]))):
                self._try(makers[0]("update", "patched trl", size), is_ours=True)

    def _compare(
        self,
        setting: Callable[..., Setting],
        parts: Sequence[str],
        peers: Sequence[str],
        micro_batches: Sequence[int],
    ) -> None:
        for part in parts:
            self._try(setting(part, "fastgrpo"), is_ours=True)
        for peer in peers:
            # Rollouts don't depend on the micro-batch, so the best size for the update is best for a whole step too.
            searched = next((part for part in ("update", "step") if part in parts), None)
            best = self.search(setting(searched, peer), micro_batches) if searched else None
            if best and searched == "update" and "step" in parts:
                self._try(replace(best, part="step"))
            if "rollout" in parts and peer in _SAMPLERS:
                self._try(setting("rollout", peer))

    def search(self, setting: Setting, micro_batches: Sequence[int]) -> Setting | None:
        """Checkpointing only adds work, so it is tried only if nothing fits without it."""
        finished: list[Trial] = []
        for size in micro_batches:
            if trial := self._try(replace(setting, micro_batch=size)):
                finished.append(trial)
            if finished and (
                not trial or trial.seconds > _CLEARLY_SLOWER * min(t.seconds for t in finished)
            ):
                break
        if not finished and (
            trial := self._try(replace(setting, micro_batch=min(micro_batches), checkpointing=True))
        ):
            finished.append(trial)
        return min(finished, key=lambda trial: trial.seconds).setting if finished else None

    def _try(self, setting: Setting, *, is_ours: bool = False) -> Trial | None:
        size = f"{setting.rows} rows" + " in 4 bits" * (setting.bits == 4)
        name = f"{setting.contender}'s {setting.part} of {size} ({setting})"
        print(f"Timing {name}", file=sys.stderr, flush=True)
        try:
            self.trials.append(
                run_trial(self.work, setting, self.steps, self.deadline, strict=is_ours)
            )
        except OutOfTime as error:
            self.out_of_time.append(f"{name} {error}")
            return None
        except TrialError as error:
            self.failures.append(f"{name} {error}")
            return None
        return self.trials[-1]
