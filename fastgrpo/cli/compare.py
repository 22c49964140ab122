"""`fastgrpo compare`: writes one page with the curves of several runs, and prints how they differ."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from fastgrpo.runs import comparison
from fastgrpo.runs.markup import COLOURS
from fastgrpo.runs.run import METRICS, Run
from fastgrpo.util.staging import staged
from fastgrpo.util.text import printable


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="fastgrpo compare",
        description="Compare runs: their curves by steps and by time, and their settings.",
    )
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="FOLDER",
        help=f"the output folders of two to {len(COLOURS)} runs",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default="comparison.html",
        metavar="FILE",
        help="default: %(default)s",
    )
    args = parser.parse_args(argv)
    runs = {
        os.path.normpath(folder): Run.read(Path(folder).expanduser()) for folder in args.folders
    }
    if not 2 <= len(runs) <= len(COLOURS):
        parser.error(
            f"give two to {len(COLOURS)} different folders, as in `fastgrpo compare first second`."
        )
    if empty := [name for name, each in runs.items() if not each.history]:
        raise ValueError(
            f"{empty[0]} has no steps in a {METRICS}. Give the output folder of a run that has trained."
        )
    with staged(args.output.parent) as stage:
        (stage / args.output.name).write_text(comparison.page(runs), encoding="utf-8")
    tables = (
        table for table in (comparison.summary(runs), comparison.differences(runs)) if table[1:]
    )
    print(*map(_aligned, tables), printable(f"The curves are in {args.output}"), sep="\n\n")


def _aligned(table: comparison.Table) -> str:
    columns = [
        [printable(cell).replace("\n", "\\n")[:50] for cell in column]
        for column in zip(*table, strict=True)
    ]
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))
