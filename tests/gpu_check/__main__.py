"""`make gpu-check`: runs one part of the checks for a real GPU, within a time limit and without a network.

It needs torch, Triton, transformers, peft, accelerate and pytest. A test that needs more is skipped, and listed.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import simulated_gpu
from tests.gpu_check import wheels
from tests.gpu_check.parts import PARTS
from tests.gpu_check.stages import ROOT, run_stage

_NEEDED = ("torch", "triton", "transformers", "peft", "accelerate", "pytest")
_WANTED = {
    "bitsandbytes": "everything in 4 bits",
    "trl": "TRL's trainer",
    "datasets": "TRL's trainer and the doctor",
}
_SHARE_TO_FINISH = 0.15  # of the benchmark's time, for it to start and to write its results
_MOST_WORKERS = 8
# Each trial of a whole step starts a process, so there is time for one peer at one setting.
_BENCHMARK = (
    "--parts decode step --peers transformers --micro-batches 16 --steps 1 --completion-tokens 128"
)
_NAME_THE_GPU = (
    "import torch; print(f'{torch.cuda.get_device_name()}, with torch {torch.__version__}')"
)
_FILES = ("summary.md", "tests.log", "bench.log", "results.json", "results.md")


def main():
    args = _parse()
    deadline = time.monotonic() + 60 * args.minutes
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        return (
            f"{sys.executable} lacks {', '.join(missing)}. "
            "Name another Python: make gpu-check PYTHON=/path/to/python"
        )
    gpu = subprocess.run(
        [sys.executable, "-c", _NAME_THE_GPU], capture_output=True, text=True, check=False
    )
    if gpu.returncode:
        cause = gpu.stderr.strip().rpartition("\n")[2]
        return f"torch finds no GPU ({cause}). To try this on a simulated one, run `make gpu-check SIMULATED_GPU=75`."

    args.output.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        (args.output / name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="fastgrpo-gpu-check-") as scratch:
        check = Check(args, Path(scratch))
        check.say(
            f"# GPU check on {'a simulated ' * simulated_gpu.is_active()}{gpu.stdout.strip()}", ""
        )
        check.say(f"This part checks {args.part.purpose}.", "")
        check.supply_packages()
        if args.part.tests:
            check.run_tests(deadline - time.monotonic())
        else:
            check.run_benchmark(deadline - time.monotonic())
    check.say("", "## Verdict", "", *check.verdict())
    print(f"The logs and results are in {args.output}.")
    for before, after in itertools.pairwise(PARTS.values()):
        if before is args.part:
            print(f"Next, `{after.command}` checks {after.purpose}.")
    return 1 if check.failures else 0


class Check:
    """Its methods import their helpers late, so that `main` can first name the packages that those would need."""

    def __init__(self, args, scratch):
        self.args = args
        self.scratch = scratch
        self.failures = []
        self.gaps = []  # what was left unchecked, which is no fault of the card or the code
        self.lacking = [name for name in _WANTED if not importlib.util.find_spec(name)]
        paths = filter(None, [os.environ.get("PYTHONPATH"), ROOT, scratch / "packages"])
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
        }
        self.environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        self.environment.pop(
            "PYTEST_XDIST_WORKER", None
        )  # It is set when a test runs this command.

    def say(self, *lines):
        with (self.args.output / "summary.md").open("a", encoding="utf-8") as summary:
            for file in (summary, sys.stdout):
                print(*lines, sep="\n", file=file, flush=True)

    def verdict(self):
        if self.failures:
            return [*self.failures, *self.gaps]
        return ["Everything that ran passed.", *self.gaps] if self.gaps else ["Everything passed."]

    def supply_packages(self):
        from tests.gpu_check import supplies

        names, notes = supplies.unpack(self.args.wheels, self.scratch / "packages")
        self.lacking = [name for name in self.lacking if name not in names]
        self.say(
            f"Packages taken from {self.args.wheels.name}: {', '.join(names) or 'none'}.", *notes
        )
        if self.lacking:
            skipped = "; ".join(f"{_WANTED[name]}, for want of {name}" for name in self.lacking)
            self.gaps.append(
                f"**WHEELS ARE MISSING, SO MUCH IS SKIPPED: {skipped}.** Run `make gpu-wheels` on a machine with a "
                f"network, and bring {self.args.wheels.name}/ here."
            )
            self.say("", self.gaps[-1])

    def run_tests(self, seconds):
        from tests.gpu_check import outcomes

        self.say("", "## Tests", "")
        (path := self.scratch / "outcomes.jsonl").touch()
        command = [
            "pytest",
            "-p",
            outcomes.__name__,
            "-p",
            "no:cacheprovider",
            "--continue-on-collection-errors",
        ]
        command += ["--config-file=pyproject.toml", "--verbose", "--tb=short", "--durations=20"]
        if importlib.util.find_spec(
            "xdist"
        ):  # Tests are handed out one at a time, which keeps their order.
            command += [
                f"--numprocesses={min(len(os.sched_getaffinity(0)), _MOST_WORKERS)}",
                "--maxschedchunk=1",
            ]
        variables = {outcomes.VARIABLE: str(path), "OMP_NUM_THREADS": "1"}
        if self.args.part.as_a_t4:
            variables["GPU_AS_A_T4"] = "1"
        command += [*(self.args.tests or self.args.part.tests), *self.args.pytest_args]
        status = self._run(command, "tests.log", seconds, variables)
        self.say(*outcomes.summary(path))

        counts = outcomes.counts(path)
        if status is None and counts["passed"] and not counts["failed"]:
            self.gaps.append(
                f"The time ran out before {counts['not run']} tests had ended. Raise GPU_MINUTES."
            )
        elif status != 0:
            self.failures.append(f"The tests {_ending(status)} (see tests.log).")

    def run_benchmark(self, seconds):
        self.say("", "## Benchmark", "")
        if simulated_gpu.is_active():
            self.say(
                "The card is simulated, so these times are the CPU's, and say nothing about a GPU.",
                "",
            )
        bits = ["16"] if "bitsandbytes" in self.lacking else ["4", "16"]
        command = ["fastgrpo", "bench", "--rows", "8", "32", "128", "--bits", *bits]
        command += [
            "--minutes",
            f"{(1 - _SHARE_TO_FINISH) * seconds / 60:.3f}",
            "--output",
            str(self.args.output),
        ]
        status = self._run(
            [*command, *_BENCHMARK.split(), *self.args.bench_args], "bench.log", seconds, {}
        )
        if not (self.args.output / "results.json").exists():
            self.failures.append(
                f"The benchmark {_ending(status)}, and wrote no results (see bench.log)."
            )
            return
        self.say((self.args.output / "results.md").read_text(encoding="utf-8").strip())
        results = json.loads((self.args.output / "results.json").read_text())
        has_failed = any(failure.startswith("fastgrpo") for failure in results["failures"])
        if has_failed or status not in (0, None):
            self.failures.append(f"The benchmark {_ending(status)} (see bench.log).")
        elif results["out_of_time"] or status is None:
            self.gaps.append(
                "The time ran out before every trial had been timed. Raise GPU_MINUTES."
            )

    def _run(self, command, log, seconds, variables):
        command = [sys.executable, "-m", *command]
        return run_stage(command, self.environment | variables, self.args.output / log, seconds)


def _ending(status):
    return "ran out of time" if status is None else f"ended with status {status}"


def _parse():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    add = parser.add_argument
    add("--part", choices=PARTS, default="paths")
    add(
        "--output",
        type=lambda path: Path(path).resolve(),
        default="gpu-results",
        help="for the logs and results",
    )
    add(
        "--wheels",
        type=Path,
        default=wheels.FOLDER,
        help="the folder that `make gpu-wheels` filled",
    )
    add("--minutes", type=float, default=7.5)
    add("--tests", type=shlex.split, default=[], help="in place of the usual ones")
    add("--pytest-args", type=shlex.split, default=[])
    add("--bench-args", type=shlex.split, default=[])
    args = parser.parse_args()
    args.output /= args.part
    args.part = PARTS[args.part]
    return args


if __name__ == "__main__":
    sys.exit(main())
