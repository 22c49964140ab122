"""Flags, settings files, the job and validation all follow from one declaration of each setting."""

import dataclasses
import hashlib
import inspect
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import HfArgumentParser, TrainingArguments

import fastgrpo
from fastgrpo import FastModel, GRPOConfig, evaluate
from fastgrpo.cli import jobs, main, settings
from fastgrpo.settings import job_file, transformers_fields
from fastgrpo.settings.catalog import OWN_SETTINGS, Job, TrainingSettings
from fastgrpo.settings.declaring import Trait, declared, having
from fastgrpo.training.jobs import changed_settings
from fastgrpo.util.user_cache import cache_folder

NEW_FIELD = """\
    patience: Annotated[int, Field(ge=1), Trait.CARD] = option(3, "How long to wait.")
"""
USES_THE_NEW_FIELD = """
import contextlib, pathlib, pytest
from fastgrpo import GRPOConfig
from fastgrpo.cli import main, settings
from fastgrpo.runs.card import card
from fastgrpo.runs.history import History
from fastgrpo.runs.run import Run
from fastgrpo.training.jobs import changed_settings

assert settings.parse(["--patience", "5"])[1].patience == 5
pathlib.Path("run.yaml").write_text("patience: 7")
job = changed_settings(settings.parse(["--config", "run.yaml"])[1])
assert job["patience"] == 7
assert "patience: 7" in card(Run(job, History([{"step": 1, "reward": 0.0}]), 1), "base", "adapter")
with pytest.raises(ValueError, match="patience=0 is not valid. It must be at least 1"):
    GRPOConfig(patience=0)
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_file(text):
    Path("run.yaml").write_text(text)
    return settings.parse(["--config", "run.yaml"])


@pytest.mark.slow
def test_adding_a_setting_touches_one_file(tmp_path):
    package = shutil.copytree(Path(fastgrpo.__file__).parent, tmp_path / "fastgrpo")
    with (package / "settings/loss.py").open("a") as file:
        file.write(NEW_FIELD)
    done = subprocess.run(
        [sys.executable, "-c", USES_THE_NEW_FIELD], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "--patience X How long to wait. Default: 3." in " ".join(done.stdout.split())


def test_no_name_is_declared_twice():
    assert not declared(Job).keys() & {field.name for field in dataclasses.fields(GRPOConfig)}
    assert not OWN_SETTINGS.keys() & transformers_fields.TRAITS.keys()


def test_evaluate_takes_every_setting_that_eval_follows():
    followed = having(Trait.EVAL, declared(TrainingSettings))
    assert followed.keys() <= inspect.signature(evaluate).parameters.keys()


def test_finding_settings_by_their_traits_loads_no_torch():
    code = "import sys, fastgrpo.settings.catalog; sys.exit('torch' in sys.modules)"
    root = Path(fastgrpo.__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", code], cwd=root).returncode == 0


def test_python_and_the_command_line_have_the_same_defaults():
    job, config = settings.parse(["--data", "rows.csv"])
    assert config.to_dict() | {"logging_dir": None} == GRPOConfig().to_dict() | {
        "logging_dir": None
    }
    assert (config.output_dir, config.report_to) == ("outputs", [])
    assert (config.logging_steps, config.save_steps, config.per_device_eval_batch_size) == (
        1,
        50,
        64,
    )
    for function in (FastModel.from_pretrained, FastModel.get_peft_model):
        for name, parameter in inspect.signature(function).parameters.items():
            if name in declared(Job) and name != "model":
                assert getattr(job, name) == parameter.default, name


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ({}, (1e-5, 1e-6)),
        ({"learning_rate": None}, (1e-5, 1e-6)),
        ({"recipe": "trl"}, (1e-6, 1e-6)),
        ({"recipe": "fast", "learning_rate": 1e-5}, (1e-5, 1e-5)),
    ],
)
def test_the_default_learning_rate_follows_what_is_trained(given, rates):
    config = pickle.loads(pickle.dumps(GRPOConfig(**given)))
    config.check()
    assert (config.learning_rate_for(True), config.learning_rate_for(False)) == rates
    assert config.has_own_learning_rate == bool(given.get("learning_rate"))
    copy = dataclasses.replace(GRPOConfig(**given), max_steps=5)
    assert (copy.learning_rate_for(True), copy.learning_rate_for(False)) == rates
    config.learning_rate = float(config.learning_rate)
    assert config.has_own_learning_rate
    assert config.learning_rate_for(False) == rates[0]


@pytest.mark.parametrize(
    ("given", "intervals"),
    [
        ({}, (10, 50)),
        ({"logging_steps": 4}, (4, 50)),
        ({"load_best_model_at_end": True}, (10, 50)),
        ({"load_best_model_at_end": True, "eval_steps": 100}, (100, 100)),
        ({"load_best_model_at_end": True, "eval_steps": 20}, (20, 60)),
        ({"early_stopping_patience": 2}, (20, 20)),
    ],
)
def test_default_intervals_suit_the_evaluations(given, intervals):
    config = GRPOConfig(eval_strategy="steps", **given)
    assert (config.eval_steps, config.save_steps) == intervals


def test_none_means_the_default_where_transformers_allows_it():
    config = GRPOConfig(output_dir=None, save_steps=None, save_strategy="no")
    assert (config.output_dir, config.save_steps) == ("outputs", 50)


def test_values_as_programs_give_them(tmp_path):
    config = GRPOConfig(
        output_dir=tmp_path,
        num_generations=np.int64(4),
        max_turns=np.int32(2),
        beta=np.float32(0.5),
        temperature=2,
        mask_truncated_completions=np.True_,
        log_completions=None,
        scale_rewards=False,
        reward_weights=(1, 2),
        top_k=None,
    )
    assert (
        json.loads(json.dumps(changed_settings(config))).items()
        >= {
            "num_generations": 4,
            "max_turns": 2,
            "beta": 0.5,
            "temperature": 2,
            "mask_truncated_completions": True,
            "scale_rewards": "none",
            "reward_weights": [1, 2],
        }.items()
    )
    assert config.output_dir == str(tmp_path)
    assert config.sampling_params(2).top_k == 0


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"beta": float("nan")}, "beta=nan is not valid. It must be at least 0"),
        ({"max_turns": 1.5}, "max_turns=1.5 is not valid. It must be a whole number"),
        ({"kl_estimator": "k1"}, "Choose from 'k3' or 'exact'"),
        ({"reward_weights": 1}, "It must be a list"),
        ({"generation_kwargs": ["stop"]}, "It must be names with values"),
        ({"tool_timeout": 0}, "It must be above 0"),
    ],
)
def test_a_wrong_value_is_told_what_it_must_be(wrong, message):
    with pytest.raises(ValueError, match=message):
        GRPOConfig(**wrong)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-chat --no_shuffle_dataset", {"chat": False, "shuffle_dataset": False}),
        ("--chat no --offload --bf16=false", {"chat": False, "offload": True, "bf16": False}),
        ("--reward a --reward b c", {"reward": ["a", "b", "c"]}),
        ("--report-to a b", {"report_to": ["a", "b"]}),
        ("--max_steps 7 --optim sgd", {"max_steps": 7, "optim": "sgd"}),
        ("--resume-from-checkpoint", {"resume_from_checkpoint": True}),
        ("--resume-from-checkpoint False", {"resume_from_checkpoint": False}),
        ("--resume-from-checkpoint 1", {"resume_from_checkpoint": "1"}),
        ('--generation-kwargs {"stop":"a"}', {"generation_kwargs": {"stop": "a"}}),
        (
            "--scale-rewards false --fast-inference",
            {"scale_rewards": "none", "fast_inference": True},
        ),
    ],
)
def test_flags_as_people_write_them(flags, expected):
    assert settings.merged(["--data", "a.csv", *flags.split()]) == {"data": "a.csv"} | expected


def test_each_field_of_transformers_is_a_flag():
    for field in dataclasses.fields(TrainingArguments):
        if field.init and type(field.default) in (bool, int, float, str):
            merged = settings.merged(["--data=a.csv", f"--{field.name}={field.default}"])
            assert merged[field.name] == field.default


def test_transformers_own_parser_takes_the_config():
    (config,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(["--beta", "0.5"])
    assert (config.beta, config.has_own_learning_rate) == (0.5, False)


def test_a_file_gives_each_value_its_declared_type():
    job, config = parse_file(
        "data: a.csv\nanswer_column: 2\nmax_steps: 1e3\nreward: {name: length_penalty}\n"
        "lr_scheduler_kwargs: {power: 2}\nchat_template_kwargs: {date: 2024-01-31}"
    )
    assert (job.answer_column, job.reward) == ("2", ['{"name": "length_penalty"}'])
    assert (config.max_steps, config.lr_scheduler_kwargs) == (1000, {"power": 2})
    assert config.chat_template_kwargs == {"date": "2024-01-31"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("answer_column: no", "put it in quotes"),
        ("prompt_template: {question}", "put it in quotes"),
        ("data: [a.csv]", "It must be text"),
        ("max_steps: yes", "It must be a whole number"),
        ("chat: maybe", "It must be true or false"),
        ("generation_kwargs: stop", "is not valid JSON"),
        ("config: other.yaml", "cannot name another"),
    ],
)
def test_a_wrong_value_in_a_file_is_named_with_the_file(text, message):
    with pytest.raises(ValueError, match=f"^run.yaml: .*{message}"):
        parse_file(text)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("eval", {"--max-turns", "--pass-reward", "--no-chat", "--trust-job", "--no-load-in-4bit"}),
        ("chat", {"--system-prompt", "--tools", "--image", "--trust-job"}),
        ("export", {"--to", "--dtype", "--allow-pickle"}),
    ],
)
def test_the_help_of_the_other_commands(capsys, command, flags):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    words = set(capsys.readouterr().out.split())
    assert flags <= words
    assert "--model" not in words


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"engine": "auto"}, {"engine": "auto", "fast_inference": True}),
        ({"engine": "vllm"}, {"engine": "vllm"}),
        ({"lora_rank": 4}, {"lora_rank": 4, "lora_alpha": 4}),
        ({"lora_rank": 4, "lora_alpha": 8}, {"lora_rank": 4, "lora_alpha": 8}),
        ({"probe_generations": 2}, {}),
        ({"from_python": {}}, {"from_python": {}, "learning_rate": 1e-6, "logging_steps": 10}),
    ],
)
def test_only_a_job_of_format_1_is_converted(tmp_path, stored, expected):
    (tmp_path / job_file.JOB).write_text(json.dumps(stored))
    assert job_file.read_job(tmp_path) == expected
    job_file.write_job(tmp_path, stored)
    assert job_file.read_job(tmp_path) == stored


def test_a_job_of_either_format_is_a_settings_file(tmp_path):
    (tmp_path / job_file.JOB).write_text("lora_rank: 4")
    assert settings.parse(["--config", job_file.JOB])[0].lora_alpha == 4
    job_file.write_job(tmp_path, {"lora_rank": 4})
    assert parse_file((tmp_path / job_file.JOB).read_text())[0].lora_alpha == 16


def test_a_job_of_a_later_format_is_refused(tmp_path):
    (tmp_path / job_file.JOB).write_text("job_format: 3")
    with pytest.raises(ValueError, match="Upgrade fastgrpo"):
        job_file.read_job(tmp_path)


def test_a_folder_that_was_trusted_with_format_1_stays_trusted(tmp_path):
    risky = {"report_to": ["tensorboard"], "reward": [{"name": "mine.py:f", "timeout": 2}]}
    (tmp_path / job_file.JOB).write_text(json.dumps(risky | {"engine": "auto", "lora_rank": 4}))
    with pytest.raises(ValueError, match="--trust-job"):
        jobs.read(".", needed=None, given=(), trust=False)
    key = json.dumps([str(tmp_path.resolve()), risky], sort_keys=True)
    note = cache_folder() / "trusted" / hashlib.sha256(key.encode()).hexdigest()
    note.parent.mkdir(parents=True, exist_ok=True)
    note.touch()
    assert jobs.read(".", needed=None, given=(), trust=False)["reward"] == risky["reward"]


def test_a_job_keeps_no_secret_and_no_permission():
    given = {"hub_token": "secret", "trust_remote_code": True, "output_dir": "out", "beta": 0.1}
    assert jobs.to_keep(given) == {"beta": 0.1}
    assert "hub_token" not in changed_settings(GRPOConfig(hub_token="secret"))
