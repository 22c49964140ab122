"""Each recipe in examples/ runs, on a small model. The game, the pictures and TL;DR have tests of their own."""

import runpy
from pathlib import Path

import pytest

from fastgrpo.cli import main
from tests.episodes import stage
from tests.rewards.test_judge import server  # noqa: F401

pytestmark = pytest.mark.newest
EXAMPLES = Path(__file__).parents[2] / "examples"
SHOWS = {
    "tools": "episodes/turns",
    "unit_tests": "pass@4",
    "judge": "Trained model:",
    "thinking": "Trained model:",
    "warm_up": "change by GRPO",
    "backwards": "pass@1",
    "best_checkpoint": "It kept checkpoint-1",
}


def test_no_example_is_left_untested():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {
        *SHOWS,
        "count_circles",
        "own_agent",
        "tldr",
        "treasure_hunt",
    }


@pytest.mark.parametrize("name", SHOWS)
def test_a_recipe_trains_and_is_evaluated(tmp_path, capsys, request, name):
    judge = [request.getfixturevalue("server").url, "judge"] if name == "judge" else []
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](
        *judge, stage.save(tmp_path / "model"), str(tmp_path / "out"), 1, 8
    )
    assert SHOWS[name] in capsys.readouterr().out
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_published_task_reruns_with_one_command(tmp_path, capsys, path):
    flags = [
        "--model",
        stage.save(tmp_path / "model"),
        "--output-dir",
        str(tmp_path / "out"),
        "--max-steps",
        "1",
    ]
    assert main(["train", "--config", str(path), *flags, "--max-completion-length", "2"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("reward before", "Change: ", "always answering"))
