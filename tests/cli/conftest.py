import sys

import pytest

from fastgrpo.cli import main

# Its rewards read the file script.json, in which a test says what they are to do.
TASK = """
import json, pathlib

HERE = pathlib.Path(__file__).parent

def vowels(prompts, completions, trainer_state, **_):
    script = json.loads((HERE / "script.json").read_text())
    step = trainer_state.global_step
    is_evaluation = len(prompts) != 8
    with (HERE / "seen.jsonl").open("a") as file:
        for prompt, completion in zip(prompts, completions):
            print(json.dumps([is_evaluation, prompt, completion[0]["content"]]), file=file)
    if script.get("stop") == [step, is_evaluation]:
        raise KeyboardInterrupt
    if is_evaluation and str(step) in script.get("scores", ()):
        return [script["scores"][str(step)]] * len(prompts)
    return [sum(map(c[0]["content"].count, "aeiou")) / 6 for c in completions]
"""
FLAGS = (
    "--data rows.csv --reward task.py:vowels --eval-share 0.25 --max-completion-length 6 "
    "--learning-rate 0.02 --lr-scheduler-type constant --num-generations 4 --per-device-train-batch-size 8 "
    "--num-generations-eval 3 --per-device-eval-batch-size 300 --disable-tqdm"
)


@pytest.fixture
def start(folder_of, tmp_path, monkeypatch):
    """Starts a run in the folder `out`. A step has 8 completions, and an evaluation never has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, letter in (("rows.csv", "q"), ("hard.csv", "h")):
        rows = [f"{letter}{number},{number},{'ab'[number % 2]}\n" for number in range(24)]
        (tmp_path / name).write_text("prompt,answer,kind\n" + "".join(rows))
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "script.json").write_text("{}")

    def run(flags=""):
        return main(f"train --model {folder_of()} {FLAGS} --output-dir out {flags}".split())

    run.model = folder_of()
    return run
