"""Each token that the model samples is pulled towards a teacher."""

import json

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastgrpo import FastModel
from fastgrpo.cli import main
from fastgrpo.kernels import tiling
from fastgrpo.policy import teacher as teachers
from fastgrpo.policy.scoring import Scorer
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.history import TAKEN_BACK
from fastgrpo.training import steering, step_size
from tests import bpe, tiny
from tests.episodes import stage
from tests.training.runs import (
    CHOSEN,
    RESUMABLE,
    ROWS,
    SETTINGS,
    UNSEEN,
    Spy,
    checksum,
    distilled_gradient,
    fixed_rollouts,
    logs,
    make_trainer,
    moved,
)

WIDER = {"hidden_size": 96, "num_hidden_layers": 3, "initializer_range": 0.2}
ONE_STEP = {"max_steps": 1, "vllm_importance_sampling_correction": False}


def taught(model, folder, teacher, rewards=None, rows=ROWS, more=None, **settings):
    return make_trainer(
        model, folder, rewards, rows, {"teacher": teacher, **(more or {})}, **settings
    )


@pytest.mark.parametrize(
    ("family", "changes", "rewards", "settings"),
    [
        ("llama", {}, None, {}),
        ("llama", {}, checksum, {"teacher_weight": 0.3, "temperature": 1.4}),
        ("llama", {}, checksum, {"teacher_tokens": 3, "max_tokens_per_batch": 40}),
        ("llama", {"tie_word_embeddings": True, "vocab_size": len(tiny.VOCABULARY) + 24}, None, {}),
        ("granite", {"logits_scaling": 3.0}, None, {}),
    ],
)
def test_the_gradient_is_that_of_the_whole_logits(
    folder_of, tmp_path, family, changes, rewards, settings
):
    name = folder_of(family, **WIDER | changes)
    teacher, _ = FastModel.from_pretrained(name, dtype=torch.float32, load_in_4bit=False)
    trainer = taught(tiny.load(folder_of()), tmp_path, teacher, rewards, **ONE_STEP, **settings)
    found = moved(trainer)
    expected = distilled_gradient(
        tiny.load(folder_of()),
        tiny.plain(name),
        trainer._monitor.batch.samples,
        weight=settings.get("teacher_weight", 1.0),
        first=settings.get("teacher_tokens"),
        temperature=settings.get("temperature", 1.0),
    )
    assert tiny.distance(found, -0.05 * expected) < 1e-4
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("biased", [[0], [1], [0, 1]])
def test_either_head_may_have_a_bias(folder_of, tmp_path, biased):
    def models():
        both = [tiny.load(folder_of()), tiny.load(folder_of("granite", **WIDER))]
        for place in biased:
            bias = torch.arange(len(tiny.VOCABULARY)).add(place).sin()
            both[place].get_output_embeddings().bias = torch.nn.Parameter(bias, requires_grad=False)
        return both

    student, teacher = models()
    trainer = taught(student, tmp_path, teacher, **ONE_STEP)
    found = moved(trainer)
    expected = distilled_gradient(models()[0], teacher, trainer._monitor.batch.samples)
    assert tiny.distance(found, -0.05 * expected) < 1e-4


def test_an_agents_turns_are_taught_and_what_it_reads_is_not(tmp_path):
    from tests.agents.playing import countdown  # A GPU machine may lack its client.

    name = stage.save(tmp_path / "base")
    teacher = tiny.warm_up(tiny.load(name, max_seq_length=2048), seed=5)
    teacher.save_pretrained(tmp_path / "teacher")
    players = {"agent": countdown, "teacher": str(tmp_path / "teacher")}
    student = tiny.load(name, max_seq_length=2048)
    trainer = stage.trainer_for(student, tmp_path / "run", None, agent=players, max_turn_length=4)
    found = moved(trainer)
    expected = distilled_gradient(tiny.load(name), teacher, trainer._monitor.batch.samples)
    assert tiny.distance(found, -0.05 * expected) < 1e-4


@pytest.mark.newest
def test_the_gradient_equals_that_of_trls_distillation_trainer(folder_of, tmp_path):
    import datasets
    import trl

    name = folder_of(**WIDER)
    model = tiny.load(folder_of())
    model.save_pretrained(tmp_path / "start")
    settings = {"max_steps": 1, "temperature": 1.3, "shuffle_dataset": False}
    more = {"rollout_func": fixed_rollouts}
    ours = taught(model, tmp_path / "ours", name, more=more, **settings)
    found = moved(ours)
    samples = ours._monitor.batch.samples

    class OnOurSamples(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, images):
            assert prompt_ids == [list(each.prompt_ids) for each in samples]
            return [list(each.completion_ids) for each in samples]

    config = SETTINGS | settings | {"bf16": False, "gradient_checkpointing": False}
    del config["num_generations"]
    theirs = OnOurSamples(
        peft.PeftModel.from_pretrained(
            tiny.plain(folder_of()), tmp_path / "start", is_trainable=True
        ),
        teacher_model=tiny.plain(name),
        args=trl.DistillationConfig(output_dir=str(tmp_path / "theirs"), **config),
        train_dataset=datasets.Dataset.from_list([row for row in ROWS[:2] for _ in range(4)]),
        processing_class=tiny.tokenizer(),
    )
    assert tiny.distance(found, moved(theirs)) < 1e-4
    assert logs(ours)[0]["teacher_kl"] == pytest.approx(logs(theirs)[0]["loss"], rel=1e-4)


class Widest(TorchDispatchMode):
    """The most values in a tensor that has a column for each of `size` tokens."""

    def __init__(self, size):
        super().__init__()
        self.size, self.most = size, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not function.is_view
        if is_new and result.ndim > 1 and result.shape[-1] == self.size:
            self.most = max(self.most, result.numel())
        return result


def test_it_reads_a_prompt_once_and_no_logits_are_held(folder_of, tmp_path, monkeypatch):
    size = tiling.TILE_WIDTH + 1000
    student = tiny.load(folder_of(vocab_size=size))
    more = {"rollout_func": fixed_rollouts}
    trainer = taught(student, tmp_path, folder_of(**WIDER, vocab_size=size), more=more, **ONE_STEP)
    trainer.dry_run(0, sampled=2)  # The self-checks compare with whole logits.
    read = []
    embedding = trainer._teacher._policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    trainer.args.detect_collapse = False
    with Widest(size) as widest:
        trainer.train()
    assert widest.most == 0

    samples = trainer._monitor.batch.samples
    prompts = sum(map(len, {each.prompt_ids for each in samples}))
    assert 0 < sum(read) <= prompts + sum(each.scored for each in samples)


def test_alone_it_samples_no_more_than_it_teaches(folder_of, tmp_path):
    trainer = taught(tiny.load(folder_of()), tmp_path, folder_of(**WIDER), teacher_tokens=3)
    trainer.train()
    assert logs(trainer)[0]["completions/max_length"] == 3


def test_alone_it_learns_at_a_chosen_rate_and_the_run_says_so(folder_of, tmp_path, caplog):
    student = tiny.load(folder_of(initializer_range=0.2))
    teacher = tiny.warm_up(tiny.load(folder_of(initializer_range=0.2)), seed=7)
    more = {"eval_dataset": UNSEEN}
    trainer = taught(student, tmp_path, teacher, more=more, **CHOSEN, max_steps=34)
    before = trainer.evaluate()["eval_teacher_kl"]
    trainer.train()
    assert trainer.evaluate()["eval_teacher_kl"] < before / 2
    assert "nothing is being learned" not in caplog.text
    assert "taken back" not in caplog.text
    report = (tmp_path / "report.html").read_text()
    assert "<h1>The KL to the teacher went from" in report
    assert "None of the usual problems" in report
    assert "distillation" in (tmp_path / "README.md").read_text()


def test_alone_its_weight_does_not_change_the_chosen_rate(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(step_size, "MAX_MOVE", 0.01)  # So that this bound decides the rate.
    rates = []
    for weight in (1, 10):
        settings = CHOSEN | ONE_STEP | {"teacher_weight": weight, "max_grad_norm": 1e-2}
        trainer = taught(
            tiny.load(folder_of()), tmp_path / str(weight), folder_of(**WIDER), **settings
        )
        trainer.train()
        rates.append(logs(trainer)[0]["learning_rate"])
    assert rates[1] == pytest.approx(rates[0], rel=1e-3)
    assert rates[0] < step_size.ADAPTER_CEILING / 2


def test_a_run_resumes_within_a_batch_and_notices_another_teacher(folder_of, tmp_path, caplog):
    def run(name, teacher, start=None):
        settings = RESUMABLE | {"num_iterations": 2}
        trainer = taught(tiny.load(folder_of()), tmp_path / name, teacher, checksum, **settings)
        trainer.train(start)
        return tiny.trainable(trainer.model)

    start = tmp_path / "a" / "checkpoint-1"
    assert torch.equal(run("a", folder_of(**WIDER)), run("b", folder_of(**WIDER), start))
    assert "the teacher was" not in caplog.text
    run("c", folder_of(), start)
    assert "the teacher was" in caplog.text


def test_the_teacher_goes_on_after_running_out_of_memory(folder_of, tmp_path, monkeypatch):
    def step(name):
        return moved(
            taught(tiny.load(folder_of()), tmp_path / name, folder_of(**WIDER), **ONE_STEP)
        )

    expected = step("roomy")
    hidden_states = Scorer.hidden_states

    def cramped(scorer, batch):
        states = hidden_states(scorer, batch)
        if len(batch.sequences) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return states

    monkeypatch.setattr(Scorer, "hidden_states", cramped)
    assert tiny.distance(step("cramped"), expected) < 1e-4


def test_a_teacher_that_does_not_fit_is_refused_by_name(llama, folder_of, tmp_path, monkeypatch):
    other = bpe.save(tmp_path / "other", "llama", "llama3")
    with monkeypatch.context() as patch:
        patch.setattr(teachers, "load", None)  # It must not get as far as the weights.
        with pytest.raises(ValueError, match=r"teacher '.*other' has another vocabulary.*For one"):
            taught(llama, tmp_path, other)
    refused = {
        "is the model that is being trained": llama,
        "reads at most 64 tokens": folder_of(max_position_embeddings=64),
        "caps its logits differently": folder_of("gemma2"),
    }
    for message, teacher in refused.items():
        with pytest.raises(ValueError, match=message):
            taught(llama, tmp_path, teacher)
    with pytest.raises(ValueError, match="teacher_tokens needs a teacher"):
        make_trainer(llama, tmp_path, Spy(), teacher_tokens=4)
    with pytest.raises(ValueError, match="flat_group_retries needs rewards"):
        taught(llama, tmp_path, folder_of(), flat_group_retries=1)


@pytest.mark.parametrize(
    ("columns", "said"),
    [({}, "Held-out KL to the teacher after: "), ({"answer": 7}, "Held-out accuracy after: ")],
)
def test_the_command_takes_a_reward_only_if_one_suits(folder_of, tmp_path, capsys, columns, said):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"q{n}", **columns}) + "\n" for n in range(20)))
    out = tmp_path / "out"
    flags = f"--model {folder_of()} --data {data} --teacher {folder_of(**WIDER)} --output-dir {out}"
    flags += " --eval-share 0.3 --max-completion-length 4 --max-steps 1"
    assert main(["train", *flags.split(), "--dry-run"]) == 0
    assert "nats a token from it" in " ".join(capsys.readouterr().out.split())
    assert main(["train", *flags.split()]) == 0
    shown = capsys.readouterr().out
    assert said in shown
    assert "  Teacher:  " in shown
    assert "nan" not in shown
    assert main(["train", str(out), "--max-steps", "2"]) == 0
    assert len(RunFolder(out).history().values("teacher_kl")) == 2


def test_the_plan_counts_the_teacher(tmp_path, capsys):
    from fastgrpo.bench.shapes import config_of

    for name in ("Qwen2.5-1.5B", "Qwen2.5-7B"):
        config_of(name).save_pretrained(tmp_path / name)
    flags = ["plan", "--model", str(tmp_path / "Qwen2.5-1.5B"), "--gpu-memory", "6"]
    assert main(flags) == 0
    assert main([*flags, "--teacher", str(tmp_path / "Qwen2.5-7B")]) == 1
    # 6.53 billion weights in 4 bits, and an embedding, a head and one MLP in 16.
    assert "Teacher:  5.55 GiB" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["teacher", "hints", None])
def test_steps_from_a_teacher_or_hints_are_not_taken_back(folder_of, tmp_path, monkeypatch, way):
    monkeypatch.setattr(step_size, "TRIAL_BATCHES", 2)
    monkeypatch.setattr(steering, "TRIAL_BATCHES", 2)
    monkeypatch.setattr(step_size, "_FADING", 0.1)
    for name in ("_PROGRESS_TO_PASS", "_PATTERN_TO_PASS"):  # Nothing that is measured will do.
        monkeypatch.setattr(step_size, name, 1e9)
    rows = [row | {"solution": "abc"} for row in ROWS]
    settings = CHOSEN | {"max_steps": 4, "hint_pass_reward": 99}
    settings["hint_column"] = "solution" if way == "hints" else None
    teacher = folder_of(**WIDER) if way == "teacher" else None
    trainer = taught(tiny.load(folder_of()), tmp_path, teacher, checksum, rows, **settings)
    trainer.train()
    assert bool(RunFolder(tmp_path).history().sentences(TAKEN_BACK)) == (way is None)
    if teacher:
        assert logs(trainer)[-1]["step_size/confidence"] >= 0.4
