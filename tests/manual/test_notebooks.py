"""Every cell of every notebook, in a real kernel, with settings for a small model and local data."""

import json
import shutil
from pathlib import Path

import pytest

from tests import bpe
from tests.episodes import stage
from tests.families import models

pytestmark = [pytest.mark.slow, pytest.mark.newest]
FOLDER = Path(__file__).parents[2] / "notebooks"


def execute(name, scratch, **settings):
    """The executed cells. pip really installs the library, from the clone around the notebook, into a folder apart."""
    import nbclient
    import nbformat

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    (place,) = (
        index
        for index, cell in enumerate(notebook.cells)
        if "parameters" in cell.metadata.get("tags", ())
    )
    lines = [
        f"{key} = {value!r}"
        for key, value in settings.items()
        if f"{key} = " in notebook.cells[place].source
    ]
    notebook.cells.insert(place + 1, nbformat.v4.new_code_cell("\n".join(lines)))

    shutil.copytree(FOLDER.parent / "fastgrpo", scratch / "fastgrpo")
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(FOLDER.parent / file, scratch)
    (scratch / "notebooks").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        variables = {
            "PIP_TARGET": scratch / "site",
            "PIP_NO_DEPS": 1,
            "PIP_NO_BUILD_ISOLATION": 0,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        for variable, value in variables.items():
            patch.setenv(variable, str(value))
        nbclient.NotebookClient(
            notebook, timeout=3600, resources={"metadata": {"path": scratch / "notebooks"}}
        ).execute()
    assert (scratch / "site/fastgrpo/py.typed").exists()
    return notebook.cells


def shown(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    return "".join(
        output.get("text", "") + "".join(output.get("data", {}).values()) for output in outputs
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.ipynb")))
def test_a_notebook_trains_compares_and_saves(tmp_path, name):
    rows = [
        {"question": f"What is {n} + 1?", "answer": f"It is <<{n}+1>>.\n#### {n + 1}"}
        for n in range(12)
    ]
    (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows[:6])))
    (unseen := tmp_path / "others.jsonl").write_text("\n".join(map(json.dumps, rows[6:])))
    savers = {"agent": stage.save, "images": lambda folder: models.save(folder, "gemma3")}
    save = savers.get(
        name, lambda folder: bpe.save(folder, "qwen2", "qwen", use_sliding_window=False)
    )
    model, out = save(tmp_path / "model"), tmp_path / "out"
    cells = execute(
        name,
        tmp_path,
        MODEL=model,
        TRAIN_DATA=str(data),
        TEST_DATA=str(unseen),
        OUTPUT_DIR=str(out),
        STEPS=3,
        MAX_COMPLETION_LENGTH=8,
        TEST_PROMPTS=3,
        TEST_SHARE=1 / 30,
        ENGINE="builtin",
    )

    text = shown(cells)
    assert "Training works here." in text
    count = 2 if name == "own_data" else 3  # Its share of 1/30 holds out that many.
    assert f" {count} prompts, 4 completions each" in text
    assert all(
        part in text for part in ("pass@4", "that the run chooses", "of the groups would teach")
    )
    assert "Trained model:" in shown(cells[-1:])
    if name == "kaggle_two_t4":
        assert "on each of 2 ranks" in text
    else:
        assert all(part in text for part in ("Step 3 of 3", "<svg", "Prompt at step 3"))
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in metrics if "loss" in entry] == [1, 2, 3]
    assert ("kl" in metrics[0]) == (name == "own_data")
    models.auto_class("gemma3" if name == "images" else name).from_pretrained(out / "merged")
