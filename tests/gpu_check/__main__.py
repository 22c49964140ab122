"""`make gpu-check`: runs the tests that need a GPU and then the benchmark, within a time limit and without a network.

It needs torch, Triton, transformers, peft, accelerate and pytest. A test that needs more is skipped, and listed.
"""

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import simulated_gpu
from tests.gpu_check import wheels
from tests.gpu_check.stages import ROOT, run_stage

# The most telling come first, in case time runs out. None downloads anything, or compiles for other cards.
TESTS = ["tests/gpu", "tests/rollout", "tests/kernels", "--ignore=tests/kernels/test_compile.py"]
TESTS += ["tests/model/test_layers.py", "tests/model/test_memory.py", "tests/model/test_scoring.py"]
TESTS += ["tests/model/test_self_checks.py"]
_NEEDED = ("torch", "triton", "transformers", "peft", "accelerate", "pytest")
_SHARE_OF_TESTS = 0.5  # of the time. The benchmark gets all that they leave.
_SHARE_TO_FINISH = 0.15  # of the benchmark's time, for it to start and to write its results
_MOST_WORKERS = 8
# Each trial of a whole step starts a process, so there is time for one peer at one setting.
_BENCHMARK = "--parts decode step --peers transformers --micro-batches 16 --steps 1 --completion-tokens 128"
_NAME_THE_GPU = "import torch; print(f'{torch.cuda.get_device_name()}, with torch {torch.__version__}')"
_FILES = ("summary.md", "tests.log", "bench.log", "results.json", "results.md")


def main():
    args = _parse()
    deadline = time.monotonic() + 60 * args.minutes
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        return (
            f"{sys.executable} lacks {', '.join(missing)}. Name another Python: make gpu-check PYTHON=/path/to/python"
        )
    gpu = subprocess.run([sys.executable, "-c", _NAME_THE_GPU], capture_output=True, text=True, check=False)
    if gpu.returncode:
        cause = gpu.stderr.strip().rpartition("\n")[2]
        return f"torch finds no GPU ({cause}). To try this on a simulated one, run `make gpu-check SIMULATED_GPU=75`."

    args.output.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        (args.output / name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="fastgrpo-gpu-check-") as scratch:
        check = Check(args, Path(scratch))
        check.say(f"# GPU check on {'a simulated ' * simulated_gpu.is_active()}{gpu.stdout.strip()}", "")
        check.supply_packages()
        check.run_tests(_SHARE_OF_TESTS * (deadline - time.monotonic()))
        check.run_benchmark(deadline - time.monotonic())
    check.say("", "## Verdict", "", *check.failures or ["Everything passed."])
    print(f"The logs and results are in {args.output}.")
    return 1 if check.failures else 0


class Check:
    """Its methods import their helpers late, so that `main` can first name the packages that those would need."""

    def __init__(self, args, scratch):
        self.args, self.scratch, self.failures = args, scratch, []
        self.has_4_bits = importlib.util.find_spec("bitsandbytes") is not None
        paths = filter(None, [os.environ.get("PYTHONPATH"), ROOT, scratch / "packages"])
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        self.environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        self.environment.pop("PYTEST_XDIST_WORKER", None)  # It is set when a test runs this command.

    def say(self, *lines):
        with (self.args.output / "summary.md").open("a", encoding="utf-8") as summary:
            for file in (summary, sys.stdout):
                print(*lines, sep="\n", file=file, flush=True)

    def supply_packages(self):
        from tests.gpu_check import supplies

        names, notes = supplies.unpack(self.args.wheels, self.scratch / "packages")
        self.has_4_bits |= "bitsandbytes" in names
        self.say(f"Packages taken from {self.args.wheels.name}: {', '.join(names) or 'none'}.", *notes)

    def run_tests(self, seconds):
        from tests.gpu_check import outcomes

        self.say("", "## Tests", "")
        (path := self.scratch / "outcomes.jsonl").touch()
        command = ["pytest", "-p", outcomes.__name__, "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command += ["--config-file=pyproject.toml", "--verbose", "--tb=short", "--durations=20"]
        if importlib.util.find_spec("xdist"):  # Tests are handed out one at a time, which keeps their order.
            command += [f"--numprocesses={min(len(os.sched_getaffinity(0)), _MOST_WORKERS)}", "--maxschedchunk=1"]
        variables = {outcomes.VARIABLE: str(path), "OMP_NUM_THREADS": "1"}
        self._run("The tests", [*command, *self.args.tests, *self.args.pytest_args], "tests.log", seconds, variables)
        self.say(*outcomes.summary(path))

    def run_benchmark(self, seconds):
        self.say("", "## Benchmark", "")
        if simulated_gpu.is_active():
            self.say("The card is simulated, so these times are the CPU's, and say nothing about a GPU.", "")
        if not self.has_4_bits:
            self.say("4 bits are skipped, since bitsandbytes is missing. `make gpu-wheels` prepares it.", "")
        command = ["fastgrpo", "bench", "--rows", "8", "32", "128", "--bits", "16", *["4"] * self.has_4_bits]
        command += ["--minutes", f"{(1 - _SHARE_TO_FINISH) * seconds / 60:.3f}", "--output", str(self.args.output)]
        self._run("The benchmark", [*command, *_BENCHMARK.split(), *self.args.bench_args], "bench.log", seconds, {})
        if (results := self.args.output / "results.md").exists():
            self.say(results.read_text(encoding="utf-8").strip())
        else:
            self.failures.append("The benchmark wrote no results (see bench.log).")

    def _run(self, title, command, log, seconds, variables):
        command = [sys.executable, "-m", *command]
        if failure := run_stage(command, self.environment | variables, self.args.output / log, seconds):
            self.failures.append(f"{title} {failure}.")


def _parse():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    add = parser.add_argument
    add("--output", type=lambda path: Path(path).resolve(), default="gpu-results", help="for the logs and results")
    add("--wheels", type=Path, default=wheels.FOLDER, help="the folder that `make gpu-wheels` filled")
    add("--minutes", type=float, default=8, help="for everything")
    add("--tests", type=lambda paths: shlex.split(paths) or TESTS, default=TESTS, help="in place of the usual ones")
    add("--pytest-args", type=shlex.split, default=[])
    add("--bench-args", type=shlex.split, default=[])
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
