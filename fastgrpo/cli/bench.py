"""`fastgrpo bench`."""

import argparse
import importlib.util
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fastgrpo.bench import results, work
from fastgrpo.bench.contenders import CONTENDERS, Setting
from fastgrpo.bench.trial import TrialError, run_trial


def run(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as name:
        folder = Path(name)
        task = work.prepare(folder, args.model, args.data)
        trials, failures = [], []
        for setting in _settings(args.peers, args.micro_batches):
            print(f"Timing {setting.contender} ({setting})", file=sys.stderr, flush=True)
            try:
                trials.append(run_trial(task, setting, args.steps, folder))
            except TrialError as error:
                if setting.contender == "fastgrpo":
                    raise
                failures.append(str(error))
    record = results.record(args.model or "random weights in SmolLM2-135M's shape", task, trials, failures)
    print(results.markdown(record))
    if args.json:
        args.json.write_text(json.dumps(record, indent=2) + "\n")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    has_trl = importlib.util.find_spec("trl") is not None
    parser = argparse.ArgumentParser(
        prog="fastgrpo bench", description="Time one GRPO update on fixed rollouts, beside each setting of each peer."
    )
    parser.add_argument("--model", help="a Hub name or a folder (default: random weights, with no download)")
    parser.add_argument("--data", help="prompts with worked answers, such as GSM8K (default: random tokens)")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[name for name in CONTENDERS if name not in results.OURS],
        default=["trl" if has_trl else "transformers"],
        help="default: trl where it is installed, or else transformers",
    )
    sizes = [8, 4, 2, 1]
    parser.add_argument("--micro-batches", nargs="+", type=int, choices=sizes, default=sizes, help="the peers' sizes")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up (default: 3)")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps {args.steps} is too few. It must be at least 1.")
    if "trl" in args.peers and not has_trl:
        parser.error("TRL is not installed. Run `pip install trl`, or pass --peers transformers.")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent} for --json. Create it first.")
    return args


def _settings(peers: Sequence[str], micro_batches: Sequence[int]) -> list[Setting]:
    """Checkpointing only adds work, so it is tried at one size: the largest, which is TRL's default."""
    options = [(max(micro_batches), True), *((size, False) for size in micro_batches)]
    patched = [Setting("patched trl", size) for size in sorted({min(micro_batches), max(micro_batches)})]
    return [
        Setting("fastgrpo"),
        *(patched if "trl" in peers else ()),
        *(Setting(peer, *option) for peer in peers for option in options),
    ]
