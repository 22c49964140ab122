import json
import re
import subprocess
import sys

import peft
import pytest
import transformers

from fastgrpo.cli import main, settings

REWARDS = """
from helper import LETTERS

def vowels(completions, **_):
    return [sum(map(c[0]["content"].count, LETTERS)) / 8 for c in completions]

def broken(completions, **_):
    raise KeyError("\\x1b[2J")
"""
SHORT = [
    "--max-completion-length",
    "8",
    "--max-steps",
    "2",
    "--no-shuffle-dataset",
    "--load-in-4bit",
    "false",
]


@pytest.fixture
def train(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, letter in (("data.jsonl", "q"), ("test.jsonl", "t")):
        rows = [{"question": f"{letter}{i}", "answer": f"#### {i}"} for i in range(16)]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.py").write_text(REWARDS)
    (tmp_path / "helper.py").write_text("LETTERS = 'aeiou'")
    return lambda *flags: main(
        ["train", "--model", folder_of(), "--data", "data.jsonl", *SHORT, *flags]
    )


def held_out(output):
    return [
        float(value) for value in re.findall(r"Held-out \w+ (?:before|after): ([\d.]+)", output)
    ]


def test_a_reward_from_a_file_is_learned_and_the_adapter_opens_in_peft(
    train, folder_of, tmp_path, capsys
):
    flags = [
        "--reward",
        "mine.py:vowels",
        "--eval-data",
        "test.jsonl",
        "--output-dir",
        "out",
        "--lora-rank",
        "4",
    ]
    assert (
        train(*flags, "--max-steps", "30", "--learning-rate", "1e-2", "--disable-tqdm", "false")
        == 0
    )
    output = capsys.readouterr()
    before, after = held_out(output.out)
    assert after > before + 0.3
    assert re.search(r"30/30 .*left, reward [\d.]+, length \d+, [\d,]+ tokens/s", output.err)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder_of())
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert all(
        p.shape[1] == 4 and p.any() for name, p in adapted.named_parameters() if "lora_B" in name
    )

    command = [
        "eval",
        "out",
        "--data",
        "test.jsonl",
        "--reward",
        "mine.py:vowels",
        "--limit",
        "9",
    ]
    assert main([*command, "--max-completion-length", "8", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["prompts"] == 9
    assert result["change"]["reward"]["low"] > 0.3
    assert result["adapter"]["reward"]["low"] > result["base"]["reward"]["high"]

    # Training goes on from that folder.
    assert train(*flags, "--model", "out", "--output-dir", "more") == 0
    assert held_out(capsys.readouterr().out)[0] == after


def test_a_second_run_is_refused_before_the_model_loads_and_can_resume(train, tmp_path, capsys):
    assert train() == 0
    assert train("--model", "./absent") == 1
    assert "outputs holds checkpoint-2 of an earlier run" in capsys.readouterr().err
    assert train("--resume-from-checkpoint", "--max-steps", "3") == 0
    (tmp_path / "run.yaml").write_text("resume_from_checkpoint: true")
    assert train("--config", "run.yaml", "--max-steps", "4") == 0
    assert re.findall("Resuming from (.*)", capsys.readouterr().out) == [
        str(tmp_path / "outputs/checkpoint-2"),
        str(tmp_path / "outputs/checkpoint-3"),
    ]


def test_a_dry_run_shows_rewards_and_writes_nothing(train, tmp_path, capsys):
    assert train("--dry-run", "--reward", "mine.py:vowels", "answer_match") == 0
    output = capsys.readouterr().out
    assert output.count("Prompt: 'user: q") == output.count("Answer: '#### ") == 3
    assert (
        len(re.findall(r"reward [\d.]+, advantage .* \(vowels [\d.]+, answer_match", output)) == 24
    )
    assert "teach nothing" not in output
    assert not any(tmp_path.glob("outputs/*"))
    assert train("--dry-run", "--reward", "tag_format") == 0
    assert "would teach nothing. Every completion gets 0" in capsys.readouterr().out


def test_full_finetuning_leaves_a_model(train, tmp_path):
    assert (
        train(
            "--full-finetuning",
            "--no-chat",
            "--reward",
            "answer_match",
            "--reward",
            "length_penalty",
        )
        == 0
    )
    assert not (tmp_path / "outputs/adapter_config.json").exists()
    state = json.loads((tmp_path / "outputs/checkpoint-2/trainer_state.json").read_text())
    assert {"rewards/answer_match/mean", "rewards/length_penalty/mean"} <= state["log_history"][
        0
    ].keys()
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "outputs")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward", "correct"], "'correct' is not known. Give answer_match"),
        (["--reward", "mine.py:vowel"], "no function named 'vowel'. It defines: vowels, broken"),
        (["--reward", "absent.py:f"], "no file at"),
        (["--reward", "mine.py:broken"], "Reward function 'broken' raised KeyError"),
        (["--data", "absent\x1b[2J.csv"], "no file at"),
        (["--answer-column", "gold"], "--answer-column"),
        (["--learning-rat", "1"], "Did you mean --learning-rate?"),
        (["--num-generations", "1"], "must be at least 2"),
        (["--model", "./absent"], "no model folder"),
        (["--no-chat", "--system-prompt", "x"], "--system-prompt needs chat"),
        (["--config", "absent\x1b[2J.yaml"], "cannot be read"),
        (["--lora-rank", "0"], "lora_rank=0 is not valid. It must be at least 1"),
    ],
    ids=lambda value: value[-1][:8] if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_message(train, capsys, flags, message):
    assert train(*flags) == 1
    error = capsys.readouterr().err.partition("fastgrpo train: error: ")[2]
    assert message in error
    assert "\x1b" not in error


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "run.yaml",
            "data: a.csv\nlearning_rate: 3e-5\nmax-steps: 7\nsave_strategy: no\nchat: false\nbeta: 0.5\nmin_p: null\n"
            "reward: [tag_format, answer_match]\nreward_weights: [-1, 2]\ngeneration_kwargs: {stop: ['</a>']}",
        ),
        (
            "run.toml",
            'data = "a.csv"\nlearning_rate = 3e-5\nmax-steps = 7\nsave_strategy = "no"\nchat = false\nbeta = 0.5\n'
            'reward = ["tag_format", "answer_match"]\nreward_weights = [-1, 2]\n[generation_kwargs]\nstop = ["</a>"]',
        ),
    ],
    ids=["yaml", "toml"],
)
def test_flags_override_a_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    job, config = settings.parse(
        ["--config", str(tmp_path / name), "--beta=0", "--reward", "a", "b", "--load_in_4bit"]
    )
    assert (job.data, job.chat, job.reward, job.load_in_4bit) == ("a.csv", False, ["a", "b"], True)
    assert (config.learning_rate, config.max_steps, config.save_strategy, config.beta) == (
        3e-5,
        7,
        "no",
        0,
    )
    assert (config.reward_weights, config.generation_kwargs) == ([-1, 2], {"stop": ["</a>"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_step: 3", "Did you mean max_steps"),
        ("- 1", "holds a list"),
        ("a: [", "cannot be read"),
        ("beta: 0\nbeta: 1", "'beta' is set again on line 2"),
        ("max_steps: 1\nmax-steps: 2", "set twice"),
        ("generation_kwargs: {stop: a, stop: b}", "'stop' is set again"),
    ],
)
def test_a_bad_settings_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        settings.parse(["--config", str(tmp_path / "run.yml")])


def test_numbers_and_booleans_as_people_write_them(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "generation_kwargs: {min_p: 1e-2, ignore_eos: no}\nreward_weights: [1, -1e-3, -1e-7]\nscale_rewards: false"
    )
    _, config = settings.parse(["--config", str(tmp_path / "run.yaml"), "--entropy-coef", "-1e-3"])
    assert config.generation_kwargs == {"min_p": 0.01, "ignore_eos": False}
    assert (config.reward_weights, config.scale_rewards, config.entropy_coef) == (
        [1, -1e-3, -1e-7],
        "none",
        -1e-3,
    )


def test_the_flags_for_reading_data(train, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("a,b,answer\ncafé,x,1\n", encoding="cp1252")
    flags = ["--data", "a.csv", "--encoding", "cp1252", "--prompt-template", "{b}: {a}"]
    assert train("--dry-run", *flags) == 0
    assert "Prompt: 'user: x: café'" in capsys.readouterr().out
    assert train("--dry-run", *flags, "--max-row-characters", "8") == 1


def test_any_failure_is_one_message_without_a_token(monkeypatch, capsys):
    token = "hf_" + "s3cret" * 6

    def fails(argv):
        raise KeyError(token) from OSError(token)

    monkeypatch.setattr(settings, "merged", fails)
    assert main(["train"]) == 1
    assert re.fullmatch(
        r"fastgrpo train: error: KeyError: 'hf_...'. .*--traceback.*\n", capsys.readouterr().err
    )
    assert main(["--traceback", "train"]) == 1
    assert "in fails" in (shown := capsys.readouterr().err)
    assert token not in shown


def test_help_lists_our_fields(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert {"--reward", "--kl-estimator", "--output-dir"} <= set(capsys.readouterr().out.split())


def test_the_first_help_loads_no_library():
    code = "import sys, fastgrpo.cli; fastgrpo.cli.main([]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.newest
def test_the_demo_learns(tmp_path, capsys):
    """A fifth of the real run, on the real model."""
    assert (
        main(
            [
                "train",
                "--max-steps",
                "12",
                "--lr-scheduler-type",
                "constant",
                "--output-dir",
                str(tmp_path),
            ]
        )
        == 0
    )
    before, after = held_out(capsys.readouterr().out)
    assert after > before + 10
