"""A run's folder is enough to evaluate, export, resume, chat and compare, and a stranger's folder runs no code."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard

from fastgrpo import FastModel, ask, load_prompts
from fastgrpo.cli import main
from fastgrpo.rewards import answer_match
from fastgrpo.settings import job_file
from tests import tiny
from tests.runs.test_report import Page
from tests.training.runs import make_trainer, vowels

REWARD = """
import json, pathlib
pathlib.Path(__file__).with_name("imported").touch()

def seen(prompts, completions, **_):
    with pathlib.Path(__file__).with_name("prompts.jsonl").open("a") as file:
        file.writelines(json.dumps(prompt) + "\\n" for prompt in prompts)
    return [sum(map(c[0]["content"].count, "aeiou")) / 8 for c in completions]
"""
FLAGS = "--data rows.csv --reward mine.py:seen --eval-share 0.25 --max-completion-length 6 --load-in-4bit false"
FLAGS += " --exact-eval-share"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    (folder / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"q{n % 12},{n % 12}\n" for n in range(24))
    )
    (folder / "mine.py").write_text(REWARD)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


@pytest.fixture
def train(home, folder_of):
    def run(*flags, steps=2):
        shared = [
            "--model",
            folder_of(),
            *FLAGS.split(),
            "--system-prompt",
            "be brief",
            "--max-steps",
            str(steps),
        ]
        assert (
            main(["train", *shared, "--learning-rate", "0.02", "--output-dir", "out", *flags]) == 0
        )
        return home / "out"

    return run


def prompts_seen(home):
    prompts = [json.loads(line) for line in (home / "prompts.jsonl").read_text().splitlines()]
    (home / "prompts.jsonl").unlink()
    assert {prompt[0]["content"] for prompt in prompts} == {"be brief"}
    return [prompt[1]["content"] for prompt in prompts]


@pytest.mark.parametrize("model", ["out", "out/checkpoint-9"])
def test_eval_asks_the_held_out_prompts_as_training_did(
    train, home, tmp_path, monkeypatch, capsys, model
):
    train(steps=9)
    in_training = prompts_seen(home)
    evaluated, trained = set(in_training[:48]), set(in_training[48:-48])
    assert len(evaluated) == 3
    assert not evaluated & trained
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert main(["eval", "--json", f"home/{model}"]) == 0
    assert json.loads(capsys.readouterr().out)["prompts"] == 6
    assert set(prompts_seen(home)) == evaluated


def test_flags_win_over_the_job(train, home):
    train()
    (home / "prompts.jsonl").unlink()
    (home / "other.txt").write_text("another")
    assert main(["eval", "out", "--data", "other.txt", "--num-generations", "1"]) == 0
    assert prompts_seen(home) == ["another"] * 2
    assert main(["eval", "out", "--reward", "answer_match"]) == 0
    assert not (home / "prompts.jsonl").exists()


def test_a_run_that_held_nothing_out_is_scored_with_a_warning(home, folder_of, capsys):
    assert (
        main(
            [
                "train",
                "--model",
                folder_of(),
                "--data",
                "rows.csv",
                "--max-steps=1",
                "--max-completion-length=2",
            ]
        )
        == 0
    )
    assert main(["eval", "outputs"]) == 0
    output = capsys.readouterr()
    assert "these are some that it was trained on" in output.err
    assert "always answering '0' gets 0.083" in output.out


@pytest.mark.parametrize(
    "how", [["home/out"], ["--output-dir", "home/out", "--resume-from-checkpoint"]], ids=" ".join
)
def test_a_run_resumes_by_its_folder_alone(train, home, tmp_path, monkeypatch, caplog, how):
    constant = ["--lr-scheduler-type", "constant", "--beta", "0.1"]
    train(*constant, "--output-dir", "whole", steps=4)
    train(*constant)
    monkeypatch.chdir(tmp_path)
    assert main(["train", *how, "--max-steps", "4"]) == 0
    whole, resumed = (
        (home / name / "adapter_model.safetensors").read_bytes() for name in ("whole", "out")
    )
    assert whole == resumed
    assert caplog.text.rpartition("this has changed:")[2].strip() == "max_steps was 2, and is 4"
    assert yaml.safe_load((home / "out/fastgrpo_job.yaml").read_text())["max_steps"] == 4


@pytest.mark.parametrize("command", ["eval", "train"])
def test_a_folder_from_elsewhere_runs_its_code_only_when_asked(train, home, capsys, command):
    shutil.copytree(train(), "theirs")
    Path("theirs/other.py").write_text(REWARD)
    job = Path("theirs/fastgrpo_job.yaml")
    job.write_text(job.read_text().replace("mine.py", "theirs/other.py") + "trust_job: true\n")
    assert main([command, "theirs"]) == 1
    assert "add --trust-job" in capsys.readouterr().err
    assert main(["export", "theirs"]) == main(["chat", "theirs", "--prompt", "a"]) == 0
    assert main(["eval", "theirs", "--reward", "answer_match"]) == 0
    assert not Path("theirs/imported").exists()
    assert main([command, "theirs", "--trust-job"]) == main(["eval", "theirs"]) == 0
    assert Path("theirs/imported").exists()


@pytest.mark.parametrize(
    "line",
    [
        "reward: [{name: llm_judge, rubric: a, model: b, base_url: 'http://127.0.0.1:1'}]",
        """reward: ['{"name": "unit_tests"}']""",
        "tools: [mine.py:seen]",
        "environment-factory: mine.py:seen",
        "data: reasoning-gym:gcd",
        "{eval_data: 'reasoning-gym:gcd', reward: []}",
        "reward: mine.py:seen",
        "fetch_images: true",
        "tools: [{name: none, file: '/../mine.py:seen'}]",
        "reward: [[{name: none, file: '/../mine.py:seen'}]]",
    ],
)
def test_whatever_reaches_out_needs_trust(home, capsys, line):
    (home / "fastgrpo_job.yaml").write_text(line)
    assert main(["eval", "."]) == 1
    assert "--trust-job" in capsys.readouterr().err
    assert not (home / "imported").exists()


@pytest.mark.parametrize(
    "flags", ["--trust-remote-code", "--reward, 'mine.py:seen'", "'--reward=mine.py:seen'"]
)
def test_a_list_in_a_job_cannot_hold_flags(train, home, capsys, flags):
    job = train() / "fastgrpo_job.yaml"
    (home / "imported").unlink()
    job.write_text(f"{{data: rows.csv, reward: [answer_match], reward_weights: [1, {flags}]}}")
    assert main(["train", "out"]) == main(["eval", "out"]) == 1
    assert capsys.readouterr().err.count("is not valid. It must be a number") == 2
    assert not (home / "imported").exists()


def test_a_job_reads_back_as_it_was_written_or_edited(tmp_path):
    job_file.write_job(
        tmp_path, job := {"system_prompt": "1e3", "answer_column": "no", "learning_rate": 1e-5}
    )
    assert job_file.read_job(tmp_path) == job
    (tmp_path / job_file.JOB).write_text("\ufefflearning-rate: 1e-5\r\n", encoding="utf-8")
    assert job_file.read_job(tmp_path) == {"learning_rate": 1e-5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a", "holds a list"),
        ("a: [", "cannot be read"),
        ("seed: 1\nseed: 2", "cannot be read: 'seed' is set again"),
    ],
)
def test_a_damaged_job_is_named(home, capsys, text, message):
    (home / "fastgrpo_job.yaml").write_text(text)
    assert main(["eval", "."]) == 1
    assert f"fastgrpo_job.yaml {message}" in capsys.readouterr().err


def test_a_wrong_value_in_an_edited_job_is_named(home, capsys):
    (home / "fastgrpo_job.yaml").write_text("temperature: 0,7")
    assert main(["eval", "."]) == 1
    message = "fastgrpo_job.yaml: temperature='0,7' is not valid. It must be a number"
    assert message in capsys.readouterr().err


def test_a_run_from_python_remembers_what_a_file_can_hold(home, llama, capsys):
    rows, held_out = load_prompts("rows.csv").as_chat("be brief").hold_out(0.25, exact=True)
    make_trainer(llama, "out", answer_match, rows, trainer={"eval_dataset": held_out}).train()
    assert main(["eval", "out"]) == 0
    assert "6 prompts" in capsys.readouterr().out
    assert main(["eval", "out", "--reward", "mine.py:seen"]) == 0
    assert set(prompts_seen(home)) == {row["prompt"][1]["content"] for row in held_out}
    assert main(["train", "out"]) == 1
    assert "run that program with resume_from_checkpoint=True" in capsys.readouterr().err

    make_trainer(llama, "own", vowels, list(rows)).train()
    assert main(["eval", "own"]) == 1
    assert "Give --data FILE and --reward FILE.py:NAME for ['vowels']" in capsys.readouterr().err


def test_the_card_has_the_result_and_no_path_and_spares_the_users_own(train, home, capsys):
    train("--system-prompt", "<script>\n# a")
    after = float(capsys.readouterr().out.partition("reward after: ")[2].split()[0])
    assert main(["export", "out"]) == 0
    for folder, library in (("out", "peft"), ("out/merged", "transformers")):
        card = ModelCard.load(Path(folder, "README.md"))
        assert (card.data.library_name, card.data.base_model) == (library, None)
        assert f" to {after:.3f}." in card.text
        assert all(
            part in card.text for part in ("trained for 2 steps", "data: rows.csv", "mine.py:seen")
        )
        assert all(
            line.startswith("    ")
            for line in card.text.splitlines()
            if "<script>" in line or "# a" in line
        )
    assert not any(
        str(home.parent).encode() in Path("out/merged", x).read_bytes()
        for x in ("README.md", "fastgrpo_job.yaml")
    )
    Path("out/merged/README.md").write_text("mine")
    assert main(["export", "out"]) == 0
    assert Path("out/merged/README.md").read_text() == "mine"


def greedy(model, *messages):
    roles = ["system", *["user", "assistant"] * 2]
    chat = [
        {"role": role, "content": text}
        for role, text in zip(roles, ["be brief", *messages], strict=False)
    ]
    ids = tiny.tokenizer()(
        tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    )["input_ids"]
    output = model.generate(
        torch.tensor([ids], device=model.device),
        do_sample=False,
        max_new_tokens=6,
        eos_token_id=[tiny.EOS, tiny.END],
    )
    return tiny.tokenizer().decode(output[0, len(ids) :], skip_special_tokens=True)


def test_chat_shows_both_models_and_each_goes_on_from_its_own_answer(
    train, folder_of, monkeypatch, capsys
):
    trained, base = (
        FastModel.from_pretrained(train(steps=8), dtype="float32")[0],
        tiny.plain(folder_of()),
    )
    first = [greedy(model, "one") for model in (base, trained)]
    second = [
        greedy(model, "one", text, "two")
        for model, text in zip((base, trained), first, strict=True)
    ]
    assert first[0] != first[1]
    assert [*vars(ask(trained, "one")).values()] == first
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n/new\none\n"))
    capsys.readouterr()
    assert main(["chat", "out", "--dtype", "float32"]) == 0
    expected = "".join(
        f"Base model:\n    {a}\nTrained model:\n    {b}\n" for a, b in (first, second, first)
    )
    assert capsys.readouterr().out.split() == expected.split()


def test_compare_draws_both_runs_against_steps_and_time(train, capsys):
    train()
    train("--output-dir", "<b>", "--temperature", "0.5", "--system-prompt", "<i>")
    for name, seconds in (("out", 1), ("<b>", 4)):
        entries = [{"step": step, "reward": step, "step_time": seconds} for step in (2, 4, 8)]
        Path(name, "metrics.jsonl").write_text(
            "\n".join([*map(json.dumps, entries), '{"step": 9, "rew'])
        )
    capsys.readouterr()
    assert main(["compare", "out", "<b>/"]) == 0
    rows = {line.split("  ")[0]: line.split()[-2:] for line in capsys.readouterr().out.splitlines()}
    assert (rows["Training time"], rows["temperature"]) == (
        ["00:08", "00:32"],
        ["(default)", "0.5"],
    )
    assert "system_prompt" in rows
    assert "learning_rate" not in rows
    html = Path("comparison.html").read_text()
    assert not any(tag in html for tag in ("<b>", "<i>"))
    ends = [float(line.split()[-1].partition(",")[0]) for line in Page(html).values("points")]
    assert ends[0] == ends[1] == ends[3] > 3 * ends[2] / 2
    assert main(["compare", "out", "absent"]) == 1
    assert "absent has no steps" in capsys.readouterr().err
