"""Writes the compatibility page from the test results in each environment: `compatibility.py PAGE ENVIRONMENT...`."""

import sys
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

LIBRARIES = {
    "TRL": "trl",
    "vLLM": "vllm",
    "transformers": "transformers",
    "peft": "peft",
    "accelerate": "accelerate",
}
LIBRARIES |= {"DeepSpeed": "deepspeed"}
SUITES = {
    ".venv": "All",
    "trl": "TRL's trainers",
    "vllm": "The vLLM engine",
    "deepspeed": "TRL under ZeRO",
}
PAGE = """\
# Compatibility

`make matrix` writes this page from its own results. Each row is a set of real releases, tested on a CPU with
Python {python} and torch {torch}. No row has run on a GPU. For your own set, run `fastgrpo doctor`.

| Tests of | {names} | Passed | Skipped | Failed |
|---|{rules}|--:|--:|--:|
{rows}

A test is skipped where a release lacks what it tests, such as a loss type or an architecture. The skipped ones include
tests that are known to fail: on transformers 5.15, [the memory plan](memory.md) is too low for Granite.
[vLLM](engines.md#releases) says what a CPU leaves untested there, and [Migrating](migrating.md#drift) lists
the shims.
"""


def versions(environment):
    found = metadata.distributions(
        path=[str(path) for path in environment.glob("lib/*/site-packages")]
    )
    return {
        distribution.name.lower(): distribution.version.partition("+")[0] for distribution in found
    }


def row(environment):
    counts = ElementTree.parse(environment / "results.xml").find("testsuite").attrib
    skipped, failed = int(counts["skipped"]), int(counts["failures"]) + int(counts["errors"])
    suite, installed = (
        SUITES.get(environment.name.partition("-")[0], "Our trainer and engine"),
        versions(environment),
    )
    cells = [suite, *(installed.get(name, "") for name in LIBRARIES.values())]
    return (
        "| "
        + " | ".join(map(str, [*cells, int(counts["tests"]) - skipped - failed, skipped, failed]))
        + " |"
    )


if __name__ == "__main__":
    page, *environments = map(Path, sys.argv[1:])
    page.write_text(
        PAGE.format(
            python="{}.{}".format(*sys.version_info),
            torch=versions(environments[0])["torch"],
            names=" | ".join(LIBRARIES),
            rules="|".join(["---"] * len(LIBRARIES)),
            rows="\n".join(row(path) for path in environments if (path / "results.xml").exists()),
        )
    )
