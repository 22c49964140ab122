"""The wheels of `make gpu-wheels` give `make gpu-check` the packages that its Python lacks. `make matrix` runs this."""

import json
import subprocess
import sys
import zipfile
from functools import partial

import pytest

from tests.gpu_check.machines import BARE, make, python_with

pytestmark = pytest.mark.slow


def test_the_wheels_are_small_and_install_on_the_target(tmp_path):
    run = make("gpu-wheels", GPU_WHEELS=tmp_path / "wheels")
    assert not run.returncode, run.stdout
    wheels = list(tmp_path.glob("wheels/*.whl"))
    assert sum(wheel.stat().st_size for wheel in wheels) < 16 * 2**20

    with zipfile.ZipFile(*tmp_path.glob("wheels/bitsandbytes-*")) as wheel:
        files = {name for name in wheel.namelist() if not name.endswith("/")}
        record = wheel.read(next(name for name in files if name.endswith("/RECORD"))).decode()
    assert {name.rpartition("_")[2] for name in files if name.endswith(".so")} == {
        "cpu.so",
        "cuda130.so",
    }
    assert {line.partition(",")[0] for line in record.splitlines()} == files
    install = [sys.executable, "-m", "uv", "pip", "install", "--offline", "--no-deps", "--no-cache"]
    install += [
        "--python-version=3.12",
        "--python-platform=x86_64-manylinux_2_28",
        f"--target={tmp_path}/site",
    ]
    subprocess.run([*install, *wheels], check=True)


def test_with_the_wheels_nothing_is_skipped(folder_of, tmp_path):
    wheels, results = tmp_path / "wheels", tmp_path / "results"
    run = make("gpu-wheels", GPU_WHEELS=wheels, GPU_PYTHON=f"3.{sys.version_info.minor}")
    assert not run.returncode, run.stdout
    python = python_with([*BARE, "pandas", "pyarrow", "pytest-xdist"], tmp_path / "python")
    check = partial(
        make,
        SIMULATED_GPU=90,
        PYTHON=python,
        GPU_WHEELS=wheels,
        GPU_RESULTS=results,
        GPU_MINUTES=20,
    )
    tests = "tests/gpu/test_trainers.py tests/gpu/test_commands.py::test_doctor_trains_on_the_card"
    run = check("gpu-check-faults", GPU_TESTS=tests)
    assert not run.returncode, run.stdout
    taken = "bitsandbytes, datasets, dill, multiprocess, pebble, trl, webencodings, xxhash."
    assert taken in run.stdout
    assert " passed, 0 failed, 0 skipped, 0 not run." in run.stdout
    assert "Everything passed." in run.stdout

    flags = (
        f"--model {folder_of()} --parts decode --steps 1 --prompt-tokens 8 --completion-tokens 20"
    )
    run = check("gpu-check-bench", BENCH_ARGS=flags)
    assert not run.returncode, run.stdout
    timed = json.loads((results / "bench/results.json").read_text())["decode"]
    assert [(step["bits"], step["rows"]) for step in timed] == [
        (b, r) for b in (4, 16) for r in (8, 32, 128)
    ]
