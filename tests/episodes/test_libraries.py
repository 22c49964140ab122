"""reasoning-gym, TextArena and OpenEnv, on the real packages."""

import importlib
import json
import random
import re
import socket
import threading
from pathlib import Path

import pytest

from fastgrpo import evaluate, load_prompts
from fastgrpo.cli import main
from fastgrpo.environments import textarena
from fastgrpo.rewards import reasoning_gym_score
from tests.episodes.stage import END, by_turn, lengths, trainer_for
from tests.training.runs import Spy, logs

pytestmark = pytest.mark.newest
ROOT = Path(__file__).parents[2]


def scores(rows, texts):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return reasoning_gym_score(completions=texts, prompts=columns.pop("prompt"), **columns)


@pytest.mark.parametrize(
    "name", ["basic_arithmetic", "countdown", "word_sorting", "spiral_matrix", "n_queens"]
)
def test_a_reasoning_gym_task_has_the_librarys_problems_and_scores(name):
    task = importlib.import_module("reasoning_gym").create_dataset(name, size=3, seed=0)
    rows = list(load_prompts(f"reasoning-gym:{name}:size=3"))
    assert [row["prompt"] for row in rows] == [entry["question"] for entry in task]
    assert (
        scores(rows, [f"<think>7</think>So: <answer>{row['answer']}</answer>" for row in rows])
        == [1] * 3
    )
    assert scores(rows, ["12 3"] * 3) == [task.score_answer("12 3", entry) for entry in task]


def test_held_out_problems_are_not_trained_on_and_an_endless_answer_gets_0(monkeypatch):
    source = "reasoning-gym:gcd:size=20,max_value=9"
    training, held_out = (
        {row["prompt"] for row in load_prompts(source, split=split)} for split in ("train", "test")
    )
    assert held_out
    assert not training & held_out
    monkeypatch.setattr("fastgrpo.rewards.reasoning_gym._SECONDS", 1.5)
    rows = list(load_prompts("reasoning-gym:countdown:size=2"))
    assert scores(rows, ["9**9**9**9", rows[1]["answer"]]) == [0, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [("gdc", "It has gcd"), ("gcd:most=3", "takes .*max_value"), ("gcd:size", "cannot be read")],
)
def test_a_wrong_task_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        load_prompts(f"reasoning-gym:{source}")


def test_the_command_line_trains_on_reasoning_gym_and_textarena(folder, tmp_path, says, capsys):
    says(by_turn("[1]", "1"))
    for name, flags in {
        "reasoning_gym_score": ["--data", "reasoning-gym:gcd:size=4"],
        "environment": [
            "--environment",
            '{"name": "textarena:GuessTheNumber-v0", "max_number": 2}',
            "--eval-episodes",
            "2",
        ],
    }.items():
        assert (
            main(
                [
                    "train",
                    "--model",
                    folder,
                    "--max-steps",
                    "1",
                    "--output-dir",
                    str(tmp_path / name),
                    *flags,
                ]
            )
            == 0
        )
        assert "Held-out reward after" in capsys.readouterr().out
        assert f"rewards/{name}/mean" in json.loads(
            (tmp_path / name / "metrics.jsonl").read_text().splitlines()[1]
        )


def test_a_textarena_game_is_won_by_reading_its_hints(model, says):
    def halving(context, _):
        low, high = 1, 20
        for guess, hint in re.findall(
            r"assistant\n\[(\d+)\].*?number is (\w+)", context, re.DOTALL
        ):
            low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
        return f"[{(low + high) // 2}]{END}"

    says(halving)
    spy, state = Spy(lambda completions, **_: [0] * len(completions)), random.getstate()
    result = evaluate(
        model, spy, [{}] * 6, environment=textarena("GuessTheNumber-v0"), max_completion_length=900
    )
    assert result.adapter["rewards/environment"].value == 1
    numbers = [game.game.game_number for game in spy.calls[0]["environments"]]
    assert numbers == [random.Random(seed).randint(1, 20) for seed in range(6) for _ in range(4)]
    assert {m["content"] for said in spy.calls[0]["completions"] for m in said[1::2]} == {
        "The target number is higher.",
        "The target number is lower.",
    }
    assert random.getstate() == state
    with pytest.raises(ValueError, match="with one player"):
        textarena("TicTacToe-v0")


@pytest.mark.parametrize(
    ("name", "move"),
    [("Countdown-v0", "[0 1 +]"), ("Cryptarithm-v0", "[S 9]"), ("Slitherlink-v0", "[h 0 0]")],
)
def test_a_textarena_game_that_notes_its_moves_oddly(name, move):
    game = textarena(name)()
    game.reset(seed=1)
    observation, _, is_done = game.step(move)
    assert not is_done
    assert len(observation) > 20
    assert not observation.startswith(("0", move))


def test_the_recipe_for_openenv(model, tmp_path, says, monkeypatch):
    import uvicorn
    from openenv.core import env_server

    class Move(env_server.Action):
        message: str

    class Seen(env_server.Observation):
        text: str

    class Echo(env_server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = env_server.State()

        def reset(self, seed=None, **_):
            self.moves = 0
            return Seen(text=f"Seed {seed}.")

        def step(self, action, **_):
            self.moves += 1
            return Seen(
                text=action.message.upper(), reward=len(action.message), done=self.moves == 2
            )

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    app = env_server.create_fastapi_app(Echo, Move, Seen, max_concurrent_envs=8)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
        thread.start()
        code = re.search(
            r"### OpenEnv.*?```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL
        )[1]
        exec(code.replace("localhost:8000", f"127.0.0.1:{listening.getsockname()[1]}"), names := {})
        says(by_turn("ab", "cde"))
        spy, agent = Spy(lengths), {"environment": names["RemoteGame"]}
        trainer = trainer_for(
            model, tmp_path, spy, None, agent=agent, max_steps=2, max_concurrent_episodes=4
        )
        trainer.train()
        server.should_exit = True
        thread.join()
    assert [(log["rewards/environment/mean"], log["episodes/errors"]) for log in logs(trainer)] == [
        (5, 0)
    ] * 2
    assert [message["content"] for message in spy.calls[0]["completions"][0]] == ["ab", "AB", "cde"]
    assert len({prompt[0]["content"] for prompt in spy.calls[0]["prompts"]}) == 2
