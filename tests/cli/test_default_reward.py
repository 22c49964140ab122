"""Data that names no reward gets one that suits its answers, or is refused before a model loads."""

import json

import pytest
import yaml

from fastgrpo.cli import default_reward, main
from fastgrpo.data import demo
from fastgrpo.settings.catalog import Job


def table(path, prompt, answer):
    rows = [{"prompt": prompt(n), "answer": answer(n)} for n in range(20, 30)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return ["--data", str(path)]


@pytest.mark.parametrize(
    ("prompt", "answer", "cause"),
    [
        ("Who is over {}?".format, "SELECT name FROM staff WHERE age > {}".format, "like SQL"),
        ("Add {}.".format, "def add(x):\n    return x + {}".format, "--reward unit_tests"),
        ("Tell story {}.".format, lambda n: "Once upon a time it rained. " * n, "llm_judge"),
        ("Use 3, 5 and 7 to make {}.".format, int, "its own prompt, after 'make'"),
        ("Goal: {}. Numbers: [3, 5, 7]".format, int, "its own prompt, after 'Goal'"),
    ],
)
def test_answers_that_cannot_be_compared_are_refused(tmp_path, capsys, prompt, answer, cause):
    data = table(tmp_path / "rows.jsonl", prompt, answer)
    out = str(tmp_path / "out")
    assert main(["train", "--model", "no/model", *data, "--output-dir", out]) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert "--reward answer_match" in message


@pytest.mark.parametrize(
    ("answer", "flags", "reward"),
    [
        (lambda n: {"qty": n}, [], "json_match"),
        ("SELECT a FROM t{}".format, ["--reward", "answer_match"], "answer_match"),
    ],
)
def test_the_run_keeps_its_reward(folder_of, tmp_path, answer, flags, reward):
    flags = [*flags, *table(tmp_path / "rows.jsonl", "Order {}".format, answer)]
    flags += ["--max-steps=1", "--max-completion-length=2", "--output-dir", str(tmp_path / "out")]
    assert main(["train", "--model", str(folder_of()), *flags]) == 0
    assert yaml.safe_load((tmp_path / "out/fastgrpo_job.yaml").read_text())["reward"] == [reward]
    assert f"rewards/{reward}/mean" in (tmp_path / "out/metrics.jsonl").read_text()


@pytest.mark.parametrize(
    "rows",
    [
        demo.rows()[0],
        [{"prompt": f"Is it {n} or B?", "answer": "B"} for n in range(9)],
        [{"prompt": f"Add {n}.", "answer": f"{'We go on. ' * 9}\n#### {n + 1}"} for n in range(9)],
        [{"prompt": f"Ana is {n}, Bo is 99. Ana?", "answer": n} for n in range(9)],
    ],
)
def test_plain_answers_keep_the_default(rows):
    job = Job(model="any", data="any")
    assert default_reward.with_reward(job, rows).reward == ["answer_match"]
