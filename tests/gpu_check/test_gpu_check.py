"""`make gpu-check` on the simulated GPU, in a Python that has nothing but what the command says that it needs."""

import argparse
import json
import os
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.gpu_check import __main__ as command_line
from tests.gpu_check import supplies
from tests.gpu_check.machines import BARE, make, python_with
from tests.gpu_check.parts import PARTS
from tests.gpu_check.stages import ROOT, run_stage

pytestmark = [pytest.mark.slow, pytest.mark.newest]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    return python_with(BARE, tmp_path_factory.mktemp("bare") / "python")


@pytest.fixture
def check(bare_python, tmp_path):
    """Runs a part on a simulated H100, without wheels. Gives the process and the folder of its results."""

    def run(target, **variables):
        places = {
            "PYTHON": bare_python,
            "GPU_RESULTS": tmp_path / "results",
            "GPU_WHEELS": tmp_path / "no-wheels",
        }
        process = make(target, SIMULATED_GPU=90, **places, **variables)
        (results,) = (tmp_path / "results").iterdir()
        assert (results / "summary.md").read_text() in process.stdout
        return process, results

    return run


def test_it_names_what_is_missing_and_goes_on_past_a_failure(check, tmp_path):
    (tmp_path / "test_planted.py").write_text(
        "def test_planted():\n    raise ValueError('a planted fault')\n"
    )
    run, results = check(
        "gpu-check",
        GPU_TESTS=f"tests {tmp_path}/test_planted.py",  # Every file must be collected without an error.
        PYTEST_ARGS="-k 'test_planted or a_merged_export_gives or precision_that_was_forced'",
    )
    summary = (results / "summary.md").read_text()
    assert run.returncode
    assert "\n2 passed, 1 failed, " in summary
    assert "test_planted: ValueError: a planted fault" in summary
    for package in ("bitsandbytes", "trl", "gguf"):
        assert f"could not import '{package}'" in summary
    assert (
        "## Verdict\n\nThe tests ended with status 1 (see tests.log).\n**WHEELS ARE MISSING"
        in summary
    )
    assert "Next, `make gpu-check-faults`" in run.stdout


def test_the_benchmark_is_a_part_of_its_own(check, folder_of):
    run, results = check(
        "gpu-check-bench",
        BENCH_ARGS=f"--model {folder_of()} --parts kernels rollout --minutes 0.0001",
    )
    assert not run.returncode, run.stdout
    assert "Everything that ran passed.\n**WHEELS ARE MISSING" in run.stdout
    assert "The time ran out before every trial" in run.stdout
    assert " --rows 8 32 128 --bits 16 --minutes " in (results / "bench.log").read_text()
    assert json.loads((results / "results.json").read_text())["device"] == "NVIDIA H100 80GB HBM3"
    assert len(list(results.iterdir())) == 4


@pytest.mark.parametrize(
    ("outcomes", "fails"), [(["passed"], False), (["passed", "failed"], True), ([], True)]
)
def test_tests_that_did_not_fit_the_time_are_no_failure(tmp_path, monkeypatch, outcomes, fails):
    def runs_out_of_time(command, environment, log, seconds):
        lines = [json.dumps([outcome, f"test_{outcome}", ""]) for outcome in [*outcomes, "not run"]]
        Path(environment["GPU_CHECK_OUTCOMES"]).write_text("\n".join(lines))

    monkeypatch.setattr(command_line, "run_stage", runs_out_of_time)
    args = argparse.Namespace(output=tmp_path, part=PARTS["paths"], tests=[], pytest_args=[])
    check = command_line.Check(args, tmp_path)
    check.run_tests(1)
    assert bool(check.failures) == fails
    assert fails or check.verdict()[1].startswith("The time ran out before 1 tests")


def test_every_test_for_a_card_is_in_a_part():
    named = {entry for part in PARTS.values() for entry in part.tests}
    assert {f"tests/gpu/{path.name}" for path in ROOT.glob("tests/gpu/test_*.py")} <= named
    assert all(
        (ROOT / entry.partition("::")[0]).exists() for entry in named if not entry.startswith("-")
    )


def test_without_a_gpu_it_fails(tmp_path):
    run = make(
        "gpu-check",
        PYTHON=sys.executable,
        GPU_RESULTS=tmp_path,
        SIMULATED_GPU="",
        CUDA_VISIBLE_DEVICES="",
    )
    assert run.returncode
    assert "torch finds no GPU" in run.stdout


def test_a_stage_that_hangs_is_ended_with_its_children(tmp_path):
    started, log = time.monotonic(), tmp_path / "log"
    status = run_stage(
        ["sh", "-c", "trap '' INT; sleep 600 & echo $!; wait"], os.environ, log, seconds=2
    )
    assert status is None
    assert time.monotonic() - started < 60

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while is_running(int(log.read_text().split()[-1])):
        assert time.monotonic() - started < 60
        time.sleep(0.05)


def test_only_wheels_that_are_needed_and_would_import_are_unpacked(tmp_path):
    def write(name, needs=(), tag="py3-none-any"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(
                f"{name}-1.0.dist-info/METADATA",
                "".join(f"Requires-Dist: {need}\n" for need in needs),
            )

    write("pytest")
    write("usable", ["torch", "usable_too", "absent; extra == 'test'"])
    write("usable_too")
    write("compiled", tag="cp27-cp27m-win32")
    write("middle", ["compiled"])
    write("top", ["middle"])
    names, notes = supplies.unpack(tmp_path, tmp_path / "packages")
    assert names == ["usable", "usable-too"]
    assert sorted(path.stem for path in tmp_path.glob("packages/*.py")) == ["usable", "usable_too"]
    assert "compiled-1.0-cp27-cp27m-win32.whl is for another Python" in notes[0]
    assert [note.partition(".")[0] for note in notes[1:]] == [
        "middle is left out, since it needs compiled",
        "top is left out, since it needs middle",
    ]
