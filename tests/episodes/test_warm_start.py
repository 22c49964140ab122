"""The supervised warm-up, and how `evaluate` keeps its gain apart from GRPO's."""

import copy
import json
import sys

import pytest
import torch

from fastgrpo import FastModel, evaluate, load_prompts, warm_start
from fastgrpo.cli import main
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.demonstrations import demonstration
from fastgrpo.episodes.task import Task
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from tests import tiny
from tests.episodes import stage
from tests.episodes.stage import END, ROWS, add, call, trainer_for
from tests.training.runs import Spy, make_trainer, vowels

USER, REPLY = {"role": "user", "content": "Hi."}, {"role": "user", "content": "More."}
CALL = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}],
}
WITH_TOOL = [
    CALL,
    {"role": "tool", "name": "add", "content": "3"},
    {"role": "assistant", "content": "3!"},
]


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_the_weights_move_as_in_plain_supervised_training(folder_of, name):
    model, tokenizer = tiny.load(folder_of(name)), tiny.tokenizer()
    rows = [{"prompt": "say " * count, "completion": "hello"[:count]} for count in (1, 3, 5)]
    plain, before, expected = copy.deepcopy(model), tiny.trainable(model), []
    trained = [weight for weight in plain.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    for step in range(3):
        pairs = [
            (tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), tiny.EOS])
            for row in rows
        ]
        loss = -torch.cat([tiny.plain_logprobs(plain, *pair) for pair in pairs]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 3)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert warm_start(model, rows, max_steps=3, batch_size=3, learning_rate=1e-2) == pytest.approx(
        expected, rel=1e-4
    )
    assert tiny.distance(tiny.trainable(model) - before, tiny.trainable(plain) - before) < 1e-3


@pytest.mark.parametrize(
    ("row", "options", "trained"),
    [
        ({"prompt": [USER], "answer": 7}, {}, f"7{END}"),
        ({"messages": [USER, said("a"), REPLY, said("b")]}, {}, f"a{END}b{END}"),
        (
            load_prompts([{"messages": [USER, said("a"), REPLY, said("b")]}]).as_chat("Be kind.")[
                0
            ],
            {},
            f"a{END}b{END}",
        ),
        ({"prompt": [USER, said("a"), REPLY], "completion": "b"}, {}, f"b{END}"),
        ({"prompt": [USER], "completion": WITH_TOOL}, {}, f"{call('add', a=1, b=2)}{END}3!{END}"),
        (
            {"prompt": [USER], "completion": "<think>\nhm</think>7"},
            {"think": True},
            f"hm</think>7{END}",
        ),
        (
            load_prompts([{"messages": [USER, *WITH_TOOL]}])[0],
            {},
            f"{call('add', a=1, b=2)}{END}3!{END}",
        ),
        ({"prompt": [USER], "completion": "7"}, {"think": True}, f"\n</think>\n\n7{END}"),
    ],
)
def test_only_the_assistants_tokens_are_trained_on(model, row, options, trained):
    sequence = demonstration(
        row, choose_task(Policy.of(model), options, EpisodeSettings(), None, None, None)
    )
    own = [
        token
        for token, is_own in zip(sequence.completion_ids, sequence.mask, strict=True)
        if is_own
    ]
    assert stage.tokenizer().decode(own) == trained


def test_a_random_model_learns_to_call_a_tool_and_then_does_so_on_the_real_engine(model, tmp_path):
    whole = model.merge_and_unload().requires_grad_()
    rows = [row | {"completion": WITH_TOOL} for row in ROWS]
    assert (
        warm_start(whole, rows, max_steps=60, batch_size=4, learning_rate=1e-2, tools=[add])[-1]
        < 0.05
    )
    spy = Spy(stage.lengths)
    trainer_for(whole, tmp_path, spy, agent={"tools": [add]}, top_k=1).dry_run(1)
    assert [message["content"] for message in spy.calls[0]["completions"][0]] == ["", "3", "3!"]


def test_evaluate_does_not_credit_the_warm_start_to_grpo(llama, folder_of, tmp_path):
    def scores(model, **options):
        return evaluate(model, vowels, rows, max_completion_length=8, **options)

    rows = [{"prompt": f"q{number}", "completion": "aeiouaeiou"} for number in range(8)]
    assert not scores(llama).warm_start
    warm_start(llama, rows, max_steps=20, learning_rate=2e-2)
    llama.save_lora(tmp_path / "warm")
    warmed = scores(llama)
    assert (warmed.change["reward"].low > 0.1, warmed.change_by_grpo["reward"].value) == (True, 0)

    make_trainer(
        llama,
        tmp_path / "run",
        vowels,
        rows,
        learning_rate=3.0,
        save_strategy="steps",
        save_steps=1,
    ).train()
    resumed = tiny.load(folder_of())
    make_trainer(resumed, tmp_path / "more", vowels, rows, learning_rate=3.0).train(
        tmp_path / "run/checkpoint-1"
    )
    opened = FastModel.from_pretrained(tmp_path / "run", 128, torch.float32)[0]
    for result in (
        scores(llama),
        scores(opened),
        scores(resumed),
        scores(tiny.load(folder_of()), warm_start=tmp_path / "warm"),
    ):
        assert result.warm_start == warmed.adapter != result.adapter
        assert result.change_by_grpo["reward"].value == pytest.approx(
            result.adapter["reward"].value - warmed.adapter["reward"].value
        )
        assert "change by GRPO" in repr(result)

    make_trainer(
        tiny.load(folder_of()), tmp_path / "run", vowels, rows, overwrite_output_dir=True
    ).train()
    assert not scores(FastModel.from_pretrained(tmp_path / "run", 128, torch.float32)[0]).warm_start


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"prompt": "a", "answer": "b"}, {"prompt": "a", "answer": " "}],
            "In row 1 .* needs a 'prompt' and a",
        ),
        ([{"prompt": "a" * 200, "answer": "b"}], "No row fits in max_seq_length=128"),
        ([], "no rows"),
        ("file.csv", "load_prompts"),
    ],
)
def test_bad_rows_change_no_weight(llama, rows, message):
    before = tiny.trainable(llama)
    with pytest.raises((TypeError, ValueError), match=message):
        warm_start(llama, rows)
    assert torch.equal(tiny.trainable(llama), before)


def test_the_command_line_warms_up_plays_a_game_and_evaluates(
    folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "worked.csv").write_text("question,answer\nGo.,abcd\n")
    (tmp_path / "game.py").write_text("from tests.episodes.stage import Countdown")
    game = ["--environment", "game.py:Countdown", "--max-turn-length", "4", "--max-turns", "2"]
    flags = [
        "--warm-start-data",
        "worked.csv",
        "--warm-start-steps",
        "2",
        "--eval-episodes",
        "2",
        "--output-dir",
        "out",
    ]
    assert main(["train", "--model", folder, *game, *flags]) == 1
    assert "--max-steps 100" in capsys.readouterr().err
    assert main(["train", "--model", folder, *game, *flags, "--max-steps", "2"]) == 0
    assert "Held-out reward after the warm start" in capsys.readouterr().out
    assert main(["eval", "out", *game, "--limit", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["prompts"], result["warm_start"]["episodes/turns"]["value"]) == (3, 2)


@pytest.mark.parametrize("answer", [{"ok": True, "to": None}, "{'ok': True, 'to': None}"])
def test_a_dict_is_taught_as_json(model, answer):
    task = Task(Policy.of(model), {}, EpisodeSettings())
    sequence = demonstration({"prompt": "Go.", "answer": answer}, task)
    assert task.chat.tokenizer.decode(sequence.completion_ids[:-1]) == '{"ok": true, "to": null}'
