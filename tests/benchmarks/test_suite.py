"""`python -m benchmarks.suite`, on a tiny model."""

import json

import pytest

from benchmarks import suite, tasks, word_problems


@pytest.mark.slow
def test_it_finds_the_first_step_that_passes_and_runs_nothing_twice(
    folder_of, tmp_path, monkeypatch, capsys
):
    def is_digit(completions, **_):
        return [float(messages[-1]["content"].isdigit()) for messages in completions]

    rows = [{"prompt": f"q{number}"} for number in range(140)]
    task = tasks.Task(lambda: (rows[:100], rows[100:]), is_digit, 1, model=folder_of(), target=0.6)
    monkeypatch.setitem(tasks.TASKS, "digit", task)
    results = tmp_path / "results.jsonl"
    flags = ["--task", "digit", "--seeds", "1", "--results", str(results)]
    suite.main([*flags, "--settings", '{"learning_rate": 0.01}'])
    suite.main([*flags, "--settings", '{"learning_rate": 0.01}', "--settings", '{"max_steps": 2}'])

    passed, cut_short = map(json.loads, results.read_text().splitlines())
    scores = dict(passed["scores"])
    assert scores[passed["steps"] - 1] < 0.6 <= scores[passed["steps"]]
    assert (cut_short["steps"], list(dict(cut_short["scores"]))) == (None, [0, 2])
    assert 0 < cut_short["movement"] < passed["movement"]
    assert "| - (40.0) |" in capsys.readouterr().out


def test_the_word_problems_have_the_right_answers():
    rows, held_out = word_problems.rows()
    for row in rows + held_out:
        first, second = (
            int(word) for word in row["prompt"].replace(".", "").split() if word.isdigit()
        )
        assert int(row["answer"]) == first + (second if "more" in row["prompt"] else -second)
