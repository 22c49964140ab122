"""`fastgrpo doctor`: checks that training works on this machine."""

import argparse
import json
import sys
from collections.abc import Sequence

from fastgrpo.diagnosis.report import as_text, examine


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fastgrpo doctor",
        description="Check the GPU, the libraries and each fast path, and train a tiny model. "
        "Needs no download.",
        epilog="The exit status is 1 if training would fail.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    args = parser.parse_args(argv)
    print("Training a tiny model to check this machine...", file=sys.stderr, flush=True)
    report = examine()
    if args.json:
        print(json.dumps(dict(report), indent=2))
    else:
        print(as_text(report))
    return 0 if report else 1
