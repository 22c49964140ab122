import json

import pytest

from fastgrpo.bench import work
from fastgrpo.cli import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("peer", [pytest.param("trl", marks=pytest.mark.newest), "transformers"])
def test_a_peer_does_the_same_work(folder_of, tmp_path, capsys, peer):
    model, path = folder_of(max_position_embeddings=512), tmp_path / "results.json"
    assert main(["bench", "--model", model, "--peers", peer, "--micro-batches", "4", "--json", str(path)]) == 0
    results = json.loads(path.read_text())
    assert results["failures"] == []
    assert [trial["contender"] for trial in results["trials"]] == [
        "fastgrpo",
        *["patched trl"] * (peer == "trl"),
        peer,
        peer,
    ]
    assert all(len(trial["step_seconds"]) == 3 for trial in results["trials"])
    assert all(trial["gradient_difference"] < 1e-3 for trial in results["trials"])
    assert results["trials"][-1]["gradient_difference"] > 0
    assert f"Against {peer} at its fastest" in capsys.readouterr().out


def test_the_default_work_needs_no_download(tmp_path):
    task = work.prepare(tmp_path, None, None)
    assert task.model.startswith(str(tmp_path))
    assert (len(task.prompt_ids), *map(len, task.completion_ids)) == (150, *range(60, 201, 20))


def test_real_rollouts_come_from_the_file(folder_of, tmp_path):
    rows = [{"question": "q" * 20 * size, "answer": "a" * (40 + 10 * size)} for size in range(1, 11)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    task = work.prepare(tmp_path, folder_of(), str(tmp_path / "data.json"))
    assert (len(task.prompt_ids), *map(len, task.completion_ids)) == (146, *range(61, 132, 10))
    (tmp_path / "data.json").write_text(json.dumps(rows[:4]))
    with pytest.raises(ValueError, match="has 3 answers of 60 to 200 tokens"):
        work.prepare(tmp_path, folder_of(), str(tmp_path / "data.json"))
