"""The examples of docs/agents.md run, and the treasure hunt needs its observations."""

import re
import runpy
from pathlib import Path

from fastgrpo import GRPOConfig, GRPOTrainer
from tests.episodes.stage import END, by_turn, call
from tests.training.runs import SETTINGS, logs

ROOT = Path(__file__).parents[2]
HUNT = str(ROOT / "examples/treasure_hunt.py")


def run_example(title, model, tmp_path):
    code = re.search(
        rf"## {title}\n.*?```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL
    )[1]
    config = GRPOConfig(
        output_dir=str(tmp_path), **SETTINGS | {"max_steps": 1, "max_completion_length": 300}
    )
    exec(code, names := {"model": model, "config": config, "GRPOTrainer": GRPOTrainer})
    return logs(names["trainer"])[0]


def test_the_example_with_a_tool(model, tmp_path, says):
    def script(context, _):
        a, b = map(int, re.search(r"(\d+) times (\d+)", context).groups())
        result = re.search(r"<tool_response>(\d+)", context)
        return (f"It is {result[1]}." if result else call("multiply", a=a, b=b)) + END

    says(script)
    assert run_example("Tools", model, tmp_path)["reward"] == 1


def test_the_example_of_a_game(model, tmp_path, says):
    says(by_turn(*"12345678"))
    log = run_example("Text games", model, tmp_path)
    assert (log["reward"], log["episodes/errors"]) == (1, 0)


def test_the_treasure_hunt_runs(folder, tmp_path, monkeypatch, capsys):
    flags = ["--model", folder, "--steps", "1", "--games", "2", "--output-dir", str(tmp_path)]
    monkeypatch.setattr("sys.argv", [HUNT, *flags])
    runpy.run_path(HUNT, run_name="__main__")
    assert "rewards/won" in capsys.readouterr().out


def test_the_treasure_hunt_is_won_only_by_reading_each_scene():
    names = runpy.run_path(HUNT)

    def share_won(choose):
        def wins(seed):
            hunt = names["TreasureHunt"](names["HELD_OUT"])
            scene, is_done = hunt.reset(seed), False
            while not is_done:
                scene, _, is_done = hunt.step(choose(scene))
            return names["won"]([hunt])[0]

        return sum(map(wins, range(400))) / 400

    assert share_won(lambda scene: re.search(r"(?:to|try) the (\w+)", scene)[1]) == 1
    assert share_won(lambda scene: "forest") == share_won(lambda scene: scene) == 0
    assert share_won(lambda scene: re.search("|".join(names["HELD_OUT"]), scene)[0]) < 0.2
