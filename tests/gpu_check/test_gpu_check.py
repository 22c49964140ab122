"""`make gpu-check` on the simulated GPU, in a Python that has nothing but what the command says that it needs."""

import json
import os
import sys
import time
import zipfile

import psutil
import pytest

from tests.gpu_check import supplies
from tests.gpu_check.machines import BARE, make, python_with
from tests.gpu_check.stages import run_stage

pytestmark = [pytest.mark.slow, pytest.mark.newest]


def test_it_names_what_is_missing_and_goes_on_past_a_failure(folder_of, tmp_path):
    (tmp_path / "test_planted.py").write_text("def test_planted():\n    raise ValueError('a planted fault')\n")
    results = tmp_path / "results"
    run = make(
        "gpu-check",
        SIMULATED_GPU=90,
        PYTHON=python_with(BARE, tmp_path / "python"),
        GPU_RESULTS=results,
        GPU_WHEELS=tmp_path / "no-wheels",
        GPU_TESTS=f"tests {tmp_path}/test_planted.py",  # Every file must be collected without an error.
        PYTEST_ARGS="-k 'test_planted or a_merged_export_gives'",
        BENCH_ARGS=f"--model {folder_of()} --parts kernels",
    )
    summary = (results / "summary.md").read_text()
    assert run.returncode
    assert summary in run.stdout
    assert "\n1 passed, 1 failed, " in summary
    assert "test_planted: ValueError: a planted fault" in summary
    for package in ("bitsandbytes", "trl", "gguf"):
        assert f"could not import '{package}'" in summary
    assert summary.endswith("## Verdict\n\nThe tests ended with status 1 (see tests.log).\n")
    assert " --rows 8 32 128 --bits 16 --minutes " in (results / "bench.log").read_text()
    assert json.loads((results / "results.json").read_text())["device"] == "NVIDIA H100 80GB HBM3"
    assert len(list(results.rglob("*"))) == 5


def test_without_a_gpu_it_fails(tmp_path):
    run = make("gpu-check", PYTHON=sys.executable, GPU_RESULTS=tmp_path, SIMULATED_GPU="", CUDA_VISIBLE_DEVICES="")
    assert run.returncode
    assert "torch finds no GPU" in run.stdout


def test_a_stage_that_hangs_is_ended_with_its_children(tmp_path):
    started, log = time.monotonic(), tmp_path / "log"
    failure = run_stage(["sh", "-c", "trap '' INT; sleep 600 & echo $!; wait"], os.environ, log, seconds=2)
    assert failure == "ran out of time after 2 seconds (see log)"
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
            wheel.writestr(f"{name}-1.0.dist-info/METADATA", "".join(f"Requires-Dist: {need}\n" for need in needs))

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
