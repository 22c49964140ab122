"""`fastgrpo compare`: writes a page with the curves of several runs, and prints how they differ."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastgrpo.runs import comparison
from fastgrpo.runs.folder import METRICS, RunFolder
from fastgrpo.runs.markup import COLOURS
from fastgrpo.runs.run import Run
from fastgrpo.util.staging import staged
from fastgrpo.util.text import printable

_CELL_WIDTH = 50


def run(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    runs = {}
    for folder in args.folders:
        runs[os.path.normpath(folder)] = _with_all_its_steps(Path(folder).expanduser())
    if not 2 <= len(runs) <= len(COLOURS):
        parser.error(
            f"give two to {len(COLOURS)} different folders, as in `fastgrpo compare first second`."
        )
    for name, each in runs.items():
        if not each.history:
            raise ValueError(
                f"{name} has no steps in a {METRICS}. Give the output folder of a run that has "
                "trained."
            )

    with staged(args.output.parent) as stage:
        (stage / args.output.name).write_text(comparison.page(runs), encoding="utf-8")
    for table in (comparison.summary(runs), comparison.differences(runs)):
        if len(table) > 1:  # Its first row has the headings.
            print(_aligned(table), end="\n\n")
    print(printable(f"The curves are in {args.output}"))


def _with_all_its_steps(path: Path) -> Run:
    """A run's curves may go on past its result, if it was killed."""
    run = Run.read(path)
    folder = RunFolder(path)
    if folder.has_history:
        return replace(run, job=folder.job(), history=folder.history())
    return run


def _parser() -> argparse.ArgumentParser:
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
    return parser


def _aligned(table: comparison.Table) -> str:
    columns = []
    for column in zip(*table, strict=True):
        cells = [printable(cell).replace("\n", "\\n")[:_CELL_WIDTH] for cell in column]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) for cell in cells])
    rows = zip(*columns, strict=True)
    return "\n".join("   ".join(row).rstrip() for row in rows)
