"""The notebooks' first cell, with a stand-in for Colab's module, and with pip installing into a folder apart."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.newest]
ROOT = Path(__file__).parents[2]


def cells(path):
    return [
        "".join(cell["source"])
        for cell in json.loads(path.read_text())["cells"]
        if cell["cell_type"] == "code"
    ]


GSM8K = cells(ROOT / "notebooks/gsm8k_t4.ipynb")


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A folder with a git repository, a wheel, and a zip as a code host makes it."""
    folder = tmp_path_factory.mktemp("copies")
    clone = folder / "fastgrpo-main"
    shutil.copytree(
        ROOT / "fastgrpo", clone / "fastgrpo", ignore=shutil.ignore_patterns("__pycache__")
    )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, clone)
    shutil.make_archive(str(clone), "zip", folder, clone.name)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=clone,
        check=True,
    )
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.invalid commit -m test",
    ):
        subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
    return folder


@pytest.fixture
def content(tmp_path, monkeypatch):
    """The empty working folder of an uploaded notebook."""
    (folder := tmp_path / "machine/content").mkdir(parents=True)
    monkeypatch.chdir(folder)
    variables = {"PIP_TARGET": tmp_path / "site", "PIP_NO_DEPS": 1, "PIP_NO_BUILD_ISOLATION": 0}
    for name, value in (variables | {"KAGGLE_INPUT": tmp_path / "input"}).items():
        monkeypatch.setenv(name, str(value))
    return folder


def as_in_colab(monkeypatch, **modules):
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(**modules))


def test_every_notebook_has_the_same_first_cell():
    firsts = {
        cells(path)[0].replace("[volta]", "").replace("[vision]", "")
        for path in ROOT.glob("notebooks/*.ipynb")
    }
    assert len(firsts) == 1


@pytest.mark.parametrize(
    "way", ["a wheel, uploaded twice", "a zip, when asked", "unpacked by Kaggle", "git"]
)
def test_it_installs(copies, content, tmp_path, monkeypatch, way):
    cell, (wheel,) = GSM8K[0], copies.glob("*.whl")
    if way.startswith("a wheel"):
        shutil.copy(wheel, content / wheel.name.replace(".whl", " (1).whl"))
    elif way.startswith("a zip"):
        upload = lambda: {  # noqa: E731
            Path(shutil.copy(copies / "fastgrpo-main.zip", content / "my copy.zip")).name: b""
        }
        as_in_colab(monkeypatch, files=SimpleNamespace(upload=upload))
    elif way == "git":
        cell = cell.replace('GIT_URL = ""', f'GIT_URL = " file://localhost{copies}/fastgrpo-main"')
    else:
        shutil.copytree(copies / "fastgrpo-main", tmp_path / "input/my-upload/fastgrpo-main")
    exec(cell, {})
    assert (tmp_path / "site/fastgrpo/fast_model.py").exists()


def test_without_a_copy_it_says_what_to_do(content, monkeypatch):
    as_in_colab(monkeypatch)  # Kaggle has that module too, though its upload would wait for ever.
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    with pytest.raises(
        FileNotFoundError, match="Upload its wheel or an archive of it, or fill in GIT_URL"
    ):
        exec(GSM8K[0], {})


def test_in_colab_the_run_goes_to_drive_and_is_flushed(monkeypatch):
    as_in_colab(monkeypatch, drive=(drive := mock.Mock()))
    exec("import os, sys; from pathlib import Path", names := {})
    for cell in (cell for cell in GSM8K if "USE_DRIVE" in cell or "ON_DRIVE" in cell):
        exec(cell, names)
    assert names["OUTPUT_DIR"] == "/content/drive/MyDrive/fastgrpo/outputs/gsm8k"
    assert [call[0] for call in drive.method_calls] == ["mount", "flush_and_unmount", "mount"]
