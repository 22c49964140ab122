"""A held-out score is of prompts that were never trained on, and says what went wrong."""

import json
import os
import statistics
from pathlib import Path

import pytest
import torch
import transformers

import fastgrpo
from fastgrpo import FastModel
from fastgrpo.cli import main
from fastgrpo.training.everyday import PROMPTS
from tests import tiny
from tests.cli.runs import report
from tests.training.runs import RESUMABLE, ROWS, Spy, make_trainer, numbered, vowels

FRESH = [{"prompt": f"fresh {n}", "answer": n, "meta": {"kind": "ab"[n % 2]}} for n in range(6)]


def asked(spy):
    prompts = {prompt for call in spy.calls for prompt in call["prompts"]}
    spy.calls.clear()
    return prompts


def as_data_set(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("form", [list, as_data_set, iter])
def test_an_evaluation_leaves_out_prompts_of_the_training_data(llama, tmp_path, caplog, form):
    spy = Spy()
    held_out = [{"prompt": "QUESTION  0:"}, {"prompt": "fresh"}]
    make_trainer(llama, tmp_path, spy).evaluate(form(held_out))
    assert asked(spy) == {"fresh"}
    assert "1 of the 2 held-out prompts are also trained on" in caplog.text


def test_held_out_prompts_that_are_all_trained_on_are_refused(llama, tmp_path):
    with pytest.raises(ValueError, match="Every held-out prompt is also one to train on"):
        make_trainer(llama, tmp_path, trainer={"eval_dataset": ROWS[:3]})


def test_rows_that_differ_only_by_their_system_prompts_are_different(llama, tmp_path):
    def rows(*texts):
        go = {"role": "user", "content": "go"}
        return [{"prompt": [{"role": "system", "content": text}, go]} for text in texts]

    spy = Spy()
    make_trainer(llama, tmp_path, spy, rows("a", "b")).evaluate(rows("b", "c"))
    assert {prompt[0]["content"] for prompt in spy.calls[0]["prompts"]} == {"c"}


@pytest.mark.parametrize("way", ["live", "run", "checkpoint", "lora", "stream", "warm start"])
def test_a_model_remembers_what_it_was_trained_on(llama, tmp_path, way):
    spy = Spy()
    if way == "warm start":
        fastgrpo.warm_start(llama, ROWS[:4], max_steps=1)
        trained = {row["prompt"] for row in ROWS[:4]}
    else:
        rows = iter(ROWS) if way == "stream" else ROWS
        make_trainer(llama, tmp_path / "run", spy, rows, save_strategy="steps").train()
        trained = asked(spy)
    llama.save_lora(tmp_path / "lora")
    folders = {"run": "run", "checkpoint": "run/checkpoint-2", "lora": "lora"}
    model = FastModel.from_pretrained(tmp_path / folders[way])[0] if way in folders else llama

    result = fastgrpo.evaluate(model, spy, ROWS, max_completion_length=2, everyday=False)
    assert asked(spy) == {row["prompt"] for row in ROWS} - trained
    assert (result.left_out, result.held_out) == (4, True)
    make_trainer(model, tmp_path / "next", spy, FRESH).evaluate(ROWS)
    assert not asked(spy) & trained

    only_trained = [{"prompt": prompt} for prompt in trained]
    result = fastgrpo.evaluate(model, spy, only_trained, max_completion_length=2, everyday=False)
    assert not result.held_out
    assert "are not held out" in str(result)


def test_more_data_moves_no_prompt_across():
    def held_out(count):
        return {row["answer"] for row in fastgrpo.load_prompts(numbered(count)).hold_out(0.1)[1]}

    most = held_out(2000)
    assert 160 < len(most) < 240
    for count in (100, 150, 700):
        assert {int(x) for x in held_out(count)} == {int(x) for x in most if int(x) < count}


def test_rows_can_be_split_again():
    rest, test = fastgrpo.load_prompts(numbered(2000)).hold_out(0.1)
    assert 320 < len(rest.as_chat().hold_out(0.2)[1]) < 400
    assert 80 < len(test.hold_out(0.5)[1]) < 120
    assert len(fastgrpo.load_prompts(list(rest)).hold_out(0.1)[1]) == round(len(rest) / 10)


def test_a_saved_training_set_has_no_test_split(tmp_path, folder_of):
    for name in ("mine", "other"):
        rows = [{"prompt": name, "answer": "1"}]
        as_data_set(rows).save_to_disk(str(tmp_path / name))
    with pytest.raises(ValueError, match="no split named 'test'"):
        fastgrpo.load_prompts(tmp_path / "mine", split="test")
    command = ["eval", folder_of(), "--data", str(tmp_path / "other"), "--max-completion-length=2"]
    assert main(command) == 0
    assert main([*command, "--split", "test"]) == 1


@pytest.mark.parametrize(("win", "expected"), [(1.0, 0.25), (-2.0, -2.0)])
def test_an_episode_that_crashed_is_a_failure(llama, tmp_path, win, expected):
    class Flaky:
        made = 0

        def reset(self):
            Flaky.made += 1
            self.works = Flaky.made % 4 == 0
            return "go"

        def step(self, text):
            return "", win / self.works, True

    settings = {"max_completion_length": 4, "tools_in_threads": False}
    result = fastgrpo.evaluate(llama, None, [{}], environment=Flaky, everyday=False, **settings)
    assert result.adapter["reward"].value == expected
    assert result.adapter["episodes/errors"].value == 0.75
    assert "75% of the episodes met an error" in str(result)
    trainer = make_trainer(llama, tmp_path, None, None, {"environment": Flaky}, **settings)
    assert trainer.evaluate([{}])["eval_reward"] == expected


def test_evaluate_has_the_runs_limits_and_says_what_they_cut_off(llama, tmp_path):
    forever = {"max_completion_length": 3, "generation_kwargs": {"ignore_eos": True}}
    make_trainer(llama, tmp_path, vowels, **forever).train()
    for model in (llama, FastModel.from_pretrained(tmp_path)[0]):
        spy = Spy()
        result = fastgrpo.evaluate(model, spy, FRESH, everyday=False)
        assert {len(ids) for ids in spy.calls[-1]["completion_ids"]} == {3}
        assert result.adapter["cut_off"].value == 1
        assert "100% of the completions were cut off" in str(result)


def test_every_completion_is_saved_and_the_misses_are_in_the_report(llama, tmp_path):
    def by_turns(prompts, completions, log_metric, **_):
        """The base model, which is scored first, alone gets the second prompt right."""
        calls.append(completions)
        log_metric("calls", len(calls))
        right = {"fresh 0", "fresh 1"} if len(calls) == 1 else {"fresh 0", "<i>fresh</i>"}
        return [float(prompt in right) for prompt in prompts]

    calls = []
    make_trainer(llama, tmp_path, vowels).train()
    rows = [*FRESH, {"prompt": "<script>", "meta": {"kind": "c"}}]
    result = fastgrpo.evaluate(llama, by_turns, rows, by="meta.kind", everyday=False)
    saved = [json.loads(line) for line in result.saved_in.read_text().splitlines()]
    assert result.saved_in.parent == tmp_path / "evaluations"
    assert [line["text"] for line in saved] == calls[1]
    assert [line["reward"] for line in saved] == [1.0] * 4 + [0.0] * 24

    regressions, _, worst = report(tmp_path).partition("now wrong:")[2].partition("The lowest")
    assert regressions.split()[:5] == ["1", "Row", "1", "fresh", "1"]
    assert "<script>" in worst
    assert "<script>" not in (tmp_path / "report.html").read_text()

    parts = result.by["meta.kind"]
    assert {kind: part.prompts for kind, part in parts.items()} == {"a": 3, "b": 3, "c": 1}
    assert [part.change["reward"].value for part in parts.values()] == [0, -1 / 3, 0]
    assert (result.base["logged/calls"].value, result.change["logged/calls"].value) == (1, 1)
    with pytest.raises(ValueError, match=r"column 'topic'.*answer"):
        fastgrpo.evaluate(llama, by_turns, rows, by="topic")
    assert len(calls) == 2


def test_training_keeps_the_completions_of_its_checkpoints(llama, tmp_path):
    settings = RESUMABLE | {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2}
    trainer = make_trainer(llama, tmp_path, vowels, trainer={"eval_dataset": FRESH}, **settings)
    trainer.evaluate()
    trainer.train()
    files = {path.name.rpartition("-")[0]: path for path in tmp_path.glob("evaluations/*.jsonl")}
    assert sorted(files) == ["base", "step-2", "step-4"]
    rewards = [json.loads(line)["reward"] for line in files["step-4"].read_text().splitlines()]
    assert statistics.fmean(rewards) == pytest.approx(trainer.held_out_rewards.mean().item())
    assert "The held-out prompts at step 4" in report(tmp_path)


@pytest.mark.parametrize("other", ["checkpoint", "another base", "whole model"])
def test_any_two_models_are_compared_prompt_by_prompt(llama, folder_of, tmp_path, other):
    make_trainer(llama, tmp_path / "run", vowels, **RESUMABLE | {"learning_rate": 0.02}).train()
    folder = tmp_path / "run/checkpoint-2"
    if other == "another base":
        folder = tmp_path / "other"
        tiny.load(folder_of("qwen3")).save_lora(folder)
    elif other == "whole model":
        folder = folder_of("qwen3")
    settings = {"max_completion_length": 12, "everyday": False}
    before = tiny.trainable(llama)
    result = fastgrpo.evaluate(llama, vowels, FRESH, against=folder, **settings)
    alone = fastgrpo.evaluate(FastModel.from_pretrained(folder)[0], vowels, FRESH, **settings)
    assert result.against["reward"] == (alone.adapter or alone.base)["reward"]
    change = result.change_from_against["reward"]
    assert change.value == pytest.approx(
        result.adapter["reward"].value - result.against["reward"].value
    )
    assert change.low < change.value < change.high
    assert torch.equal(tiny.trainable(llama), before)


@pytest.mark.parametrize("is_whole", [False, True])
def test_the_everyday_loss_is_on_the_base_models_own_answers(folder_of, tmp_path, is_whole):
    model = tiny.load(folder_of())
    if is_whole:
        model, _ = FastModel.from_pretrained(folder_of(), 128, "float32", full_finetuning=True)
    make_trainer(model, tmp_path, vowels, optim="adamw_torch", learning_rate=0.02).train()
    result = fastgrpo.evaluate(model, vowels, FRESH)

    base = tiny.plain(folder_of()).to(model.device)
    tokenizer = tiny.tokenizer()
    expected = {"base": [], "adapter": []}
    for text in PROMPTS:
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.encode(
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        )
        options = {"do_sample": False, "max_new_tokens": 48, "eos_token_id": [tiny.EOS, tiny.END]}
        answer = base.generate(torch.tensor([ids], device=base.device), **options)[0, len(ids) :]
        for name, scorer in (("base", base), ("adapter", model)):
            expected[name].append(-tiny.plain_logprobs(scorer, ids, answer.tolist()).mean().item())
    for name, losses in expected.items():
        found = getattr(result, name)["everyday_loss"].value
        assert found == pytest.approx(statistics.fmean(losses), rel=1e-4)
    assert "may be worse at them" in str(result)


def test_a_game_that_changes_the_folder_scatters_nothing(llama, tmp_path, monkeypatch):
    class Wandering:
        def reset(self):
            return "go"

        def step(self, text):
            os.chdir(tmp_path / "elsewhere")
            return "", len(text), True

    class Wanders(transformers.TrainerCallback):
        """As a game would that is still running when the step ends."""

        def on_step_end(self, *_, **__):
            os.chdir(tmp_path / "elsewhere")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    arguments = {"environment": Wandering, "callbacks": [Wanders()]}
    make_trainer(llama, "out", None, None, arguments, max_staleness=1, **RESUMABLE).train()
    assert not any((tmp_path / "elsewhere").iterdir())
    assert len(list(Path(tmp_path, "out").glob("checkpoint-*"))) == 4
    assert (tmp_path / "out/adapter_model.safetensors").exists()
