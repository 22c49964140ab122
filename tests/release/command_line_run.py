"""Writes runs of `fastgrpo train`, and what the release gives when it resumes, scores and exports.

Run it as a file, so that `fastgrpo` and `tests` both come from the release's checkout:

    PYTHONPATH=CHECKOUT python tests/release/command_line_run.py tests/release/COMMIT

| Folder or file | Holds |
|---|---|
| `stopped/` | A run that samples ahead after a warm start, and that Ctrl-C stopped |
| `finished/` | The same run, after the release resumed it and early stopping ended it |
| `engine-auto/`, `probe-generations/` | One step with `--engine auto`, or `--probe-generations 2` |
| `outcomes.json` | What `eval`, `export` and `chat` gave |

A job names its files by their full paths. The stored jobs have `HERE` in place of this folder's
path, and `unpack` fills that in. Nothing else in the release's files is changed.
"""

import contextlib
import io
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import fastgrpo
from tests import tiny

HERE = "/HERE"
JOBS = "*/fastgrpo_job.yaml"
# The held-out reward is best at step 2. It is no better at step 4, before the run is stopped, nor
# at steps 6 and 8, so a resumed run must remember both its best checkpoint and its patience.
BEST, STOPPED, LAST = 2, 5, 8
QUESTIONS = ("what is 3+4?", "hello", "9 or 2?", "name a city.")
IDS = tuple(range(20, 32))

REWARD = '''\
def checksum(completion_ids, answer, **_):
    """Nearly any change to a completion changes its reward, unless the answer is 0, 3 or 6."""
    pairs = zip(completion_ids, answer, strict=True)
    return [sum(ids) % 5 / 4 if int(number) % 3 else 0.5 for ids, number in pairs]
'''
SHARED_FLAGS = {
    "--model": "base",
    "--data": "sums.csv",
    "--eval-share": 0.25,
    "--system-prompt": "add.",
    "--lora-rank": 4,
    "--num-generations": 4,
    "--per-device-train-batch-size": 8,
    "--max-completion-length": 6,
    "--max-seq-length": 64,
    "--reward": "task.py:checksum",
}
LONG_RUN_FLAGS = {
    "--reward": '{"name": "length_penalty", "max_tokens": 24}',
    "--warm-start-data": "sums.csv",
    "--warm-start-steps": 4,
    "--warm-start-learning-rate": 3e-2,
    "--max-staleness": 2,
    "--flat-group-retries": 1,  # so the place in the prompts does not follow from the step
    "--learning-rate": 3e-3,
    "--max-steps": 20,
    "--eval-steps": 2,
    "--early-stopping-patience": 3,
    "--seed": 2,
}
SHORT_RUN_FLAGS = {
    "engine-auto": {"--engine": "auto"},
    "probe-generations": {"--probe-generations": 2},
}


def run_command(*arguments, expected_status=0):
    """Runs `fastgrpo` with these arguments in this process, and returns what it printed."""
    argv = ["fastgrpo", *map(str, arguments)]
    printed = io.StringIO()
    status = 0
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            runpy.run_module("fastgrpo", run_name="__main__")
        except SystemExit as ending:
            status = ending.code or 0
    assert status == expected_status, f"{' '.join(argv)}\n{errors.getvalue()}"
    return printed.getvalue()


def unpack(stored, folder):
    """Copies the stored folder, and points the jobs of the copy at its own files."""
    shutil.copytree(stored, folder)
    replace_in_jobs(folder, HERE, str(folder.resolve()))
    return folder


def replace_in_jobs(folder, old, new):
    for job in folder.glob(JOBS):
        job.write_text(job.read_text().replace(old, new))


# A GPU would sample other completions, so every command asks for the CPU.
def resume(folder, *flags):
    return run_command("train", folder, "--trust-job", "--use-cpu", *flags)


def evaluation(folder):
    return json.loads(run_command("eval", folder, "--trust-job", "--cpu", "--json"))


def chat(folder):
    """The base model's and the trained model's answer to each question, which are indented."""
    answers = []
    for question in QUESTIONS:
        printed = run_command("chat", folder, "--cpu", "--prompt", question)
        answers += [line.strip() for line in printed.splitlines() if line.startswith(" ")]
    return answers


def exported_logits(folder, merged=None):
    """Exports a merged model, and gives its logits after `IDS` in plain transformers."""
    flags = ["--output-dir", merged] if merged else []
    run_command("export", folder, "--cpu", "--dtype", "float32", *flags)
    model = tiny.plain(merged or Path(folder, "merged"))
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0, -1]


def train(output_dir, flags, expected_status=0):
    arguments = ["train", "--use-cpu", "--output-dir", output_dir]
    for flag, value in [*SHARED_FLAGS.items(), *flags.items()]:
        arguments += [flag, value]
    run_command(*arguments, expected_status=expected_status)


def train_until_ctrl_c(output_dir):
    training_step = fastgrpo.GRPOTrainer.training_step

    def interrupted_step(trainer, *args, **kwargs):
        if trainer.state.global_step == STOPPED:
            signal.raise_signal(signal.SIGINT)
        return training_step(trainer, *args, **kwargs)

    with mock.patch.object(fastgrpo.GRPOTrainer, "training_step", interrupted_step):
        train(output_dir, LONG_RUN_FLAGS, expected_status=130)


def write_inputs():
    tiny.save("base", hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
    rows = [f"what is {a}+{b}?,{a + b}" for a in range(4) for b in range(4)]
    Path("sums.csv").write_text("\n".join(["question,answer", *rows]) + "\n")
    Path("task.py").write_text(REWARD)


def write_outcomes():
    outcomes = {
        "evaluation of the checkpoint": evaluation(f"stopped/checkpoint-{STOPPED}"),
        "evaluation": evaluation("finished"),
        "chat": chat("finished"),
    }
    shutil.copytree("finished", "scratch")
    outcomes["logits"] = exported_logits("scratch").tolist()
    shutil.rmtree("scratch")
    Path("outcomes.json").write_text(json.dumps(outcomes, indent=2) + "\n")


def check_that_no_file_names_this_machine():
    folders = [str(Path.cwd()), sys.prefix, str(Path(fastgrpo.__file__).parent)]
    for path in Path().rglob("*"):
        for folder in folders:
            assert path.is_dir() or folder.encode() not in path.read_bytes(), (path, folder)


def write():
    """Writes into the working folder, with relative paths wherever the release keeps them so."""
    write_inputs()
    train_until_ctrl_c("stopped")
    # A checkpoint names its run's folder, so the run goes on there and the copy takes its place.
    shutil.copytree("stopped", "scratch")
    resume("stopped", "--model", "base")  # The job's full path would get into the checkpoints.
    Path("stopped").rename("finished")
    Path("scratch").rename("stopped")

    for name, flags in SHORT_RUN_FLAGS.items():
        train(name, flags | {"--max-steps": 1})
    write_outcomes()
    replace_in_jobs(Path(), str(Path.cwd()), HERE)
    check_that_no_file_names_this_machine()


if __name__ == "__main__":
    print(f"Training with {fastgrpo.__file__}")
    sys.dont_write_bytecode = True  # for task.py
    os.chdir(sys.argv[1])
    write()
