"""`--agent` and `--agent-command`, the page's example, and the example that learns."""

import json
import re
import runpy
import shlex
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import many_calls
from fastgrpo import GRPOConfig, GRPOTrainer
from fastgrpo.cli import main
from fastgrpo.environments import agent_command
from fastgrpo.runs.folder import RunFolder
from tests.agents.playing import episode_of, groups_of
from tests.episodes.stage import END
from tests.training.runs import SETTINGS, logs

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/own-agent.md"
FLAGS = (
    "--max-steps 1 --num-generations 2 --per-device-train-batch-size 4 --max-completion-length 9"
)
PROGRAM = """
import json, os, sys, urllib.request

row = json.load(sys.stdin)
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps({"model": "gpt-4o", "messages": row["prompt"]}).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
reply = json.load(urllib.request.urlopen(request))
text = reply["choices"][0]["message"]["content"]
print(text)
"""
FUNCTION = """
from tests.agents.playing import say

def play(row, endpoint, bonus=0):
    return len(say(endpoint, row["prompt"])) + bonus
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = [f"What is {number} + 0?,{number}\n" for number in range(4)]
    (tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(rows))
    return tmp_path


def program(last_lines):
    return agent_command([sys.executable, "-I", "-c", PROGRAM + last_lines])


def test_a_program_gives_its_reward_and_credits_on_its_last_line(model, says, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.delenv("no_proxy", raising=False)
    says(lambda *_: f"42{END}")
    scored = 'print(json.dumps({"reward": int(text), "credits": {reply["id"]: 0.5}}))'
    interaction = episode_of(model, program(scored)).interaction
    assert (interaction.reward, interaction.turn_rewards) == (42.5, [0.5])
    assert episode_of(model, program("")).interaction.reward is None, "42 is the model's text."


def test_a_program_that_fails_shows_its_error(model):
    (group,) = groups_of(model, program("raise KeyError('lost')"))
    (error,) = group.trajectories[0].interaction.errors
    assert "status 1" in error
    assert "KeyError: 'lost'" in error
    with pytest.raises(ValueError, match="does not begin with a program"):
        agent_command("no-such-program agent.js")


def test_a_program_that_hangs_is_ended_with_what_it_started(model, here):
    hanging = agent_command(["sh", "-c", "sleep 999 & echo $! > child; wait"])
    (group,) = groups_of(model, hanging, tool_timeout=3)
    assert "no result within 3 seconds" in group.trajectories[0].interaction.errors[0]

    def is_running():
        try:
            return psutil.Process(int((here / "child").read_text())).status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while is_running():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_command_trains_and_is_found_again_from_another_folder(folder, here, monkeypatch, capsys):
    (here / "my agent.py").write_text(PROGRAM + 'print(json.dumps({"reward": len(text)}))')
    command = shlex.join([sys.executable, "-I", "my agent.py"])
    flags = f"train --model {folder} --data rows.csv --output-dir out {FLAGS}".split()
    assert main([*flags, "--agent-command", command]) == 0
    assert "fastgrpo serve out" in capsys.readouterr().out
    assert RunFolder(here / "out").history().points("episodes/errors") == [(1, 0)]

    monkeypatch.chdir(here / "out")
    assert main(["eval", ".", "--limit", "1", "--num-generations", "1", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["adapter"]["episodes/errors"]["value"] == 0

    (here / "out").rename(here / "theirs")
    assert main(["eval", "."]) == 1
    assert "--trust-job" in capsys.readouterr().err


def test_a_job_keeps_no_secret_of_a_command(folder, here, capsys):
    command = "env SEARCH_API_KEY=one true --password two https://me:three@localhost/ --size 5"
    flags = f"train --model {folder} --output-dir out --eval-episodes 0 {FLAGS}".split()
    assert main([*flags, "--agent-command", command]) == 0
    kept = RunFolder(here / "out").job()["agent_command"]
    assert not re.search("one|two|three", kept)
    assert kept.endswith("--size 5")
    assert main(["eval", "out"]) == 1
    assert "Give --agent-command again" in capsys.readouterr().err


def test_a_function_trains_resumes_and_is_evaluated(folder, here, capsys):
    (here / "mine.py").write_text(FUNCTION)
    flags = f"train --model {folder} --data rows.csv --output-dir out {FLAGS}".split()
    named = json.dumps({"name": "mine.py:play", "bonus": 100})
    assert main([*flags, "--agent", named, "--dry-run"]) == 0
    assert "call 1: 'A new sequence" in capsys.readouterr().out
    assert main([*flags, "--agent", named]) == 0
    assert main(["train", "out", "--max-steps", "2"]) == 0
    rewards = RunFolder(here / "out").history().points("rewards/agent/mean")
    assert [(step, reward > 100) for step, reward in rewards] == [(1, True), (2, True)]
    assert main([*flags, "--agent", named, "--agent-command", "true"]) == 1
    assert "and not both" in capsys.readouterr().err


def test_the_pages_example(model, says, tmp_path):
    says(lambda context, _: re.search(r"What is (\d+)", context)[1] + END)
    rows = [{"prompt": [{"role": "user", "content": f"What is {n}?"}], "answer": "7"} for n in "71"]
    config = GRPOConfig(output_dir=str(tmp_path), **SETTINGS | {"max_steps": 1})
    names = {"model": model, "config": config, "rows": rows, "GRPOTrainer": GRPOTrainer}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    assert logs(names["trainer"])[0]["reward"] == 0.5


def test_the_example_wins_with_the_right_moves(folder, says, tmp_path, monkeypatch, capsys):
    says(lambda context, _: ["", *re.findall(r"(?:to|try) the (\w+)", context)][-1] + END)
    flags = ["--model", folder, "--steps", "1", "--games", "2", "--output-dir", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["own_agent.py", *flags])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples/own_agent.py"), run_name="__main__")
    assert re.search(r"reward +1\.000", capsys.readouterr().out)


def test_the_benchmark_of_many_calls(folder, capsys):
    many_calls.main(["--model", folder, "--episodes", "6", "--rounds", "2"])
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [["24", "0"], ["48", "0"]]
