"""Thoughts that the template opens, the thinking budget, and episodes from a `rollout_func`."""

import pytest

from fastgrpo.policy.policy import Policy
from fastgrpo.rewards import answer_match, tag_format
from fastgrpo.util import thinking
from tests import tiny
from tests.episodes import stage
from tests.episodes.stage import END, ROWS, by_turn, lengths, trainer_for
from tests.training.runs import Spy, logs

THINKS = {"chat_template_kwargs": {"think": True}}
CLOSING = "\n</think>\n\n"


def test_rewards_know_that_the_template_has_opened_a_thought(model, tmp_path, says):
    texts = [
        "hm</think><answer>1</answer>",
        r"It is \boxed{1}",
        r"\boxed{1}? no</think> 2",
        "a</think> So 1.",
    ]
    says(lambda _, member: texts[member] + END)
    found = {}

    def keep(rewards_by_name, rewards, **_):
        found.update({name: values[0].tolist() for name, values in rewards_by_name.items()})
        return rewards

    trainer_for(
        model,
        tmp_path,
        [answer_match, tag_format],
        [ROWS[1]],
        agent={"advantage_func": keep},
        **THINKS,
    ).train()
    assert found == {"answer_match": [1, 0, 0, 1], "tag_format": [1, 0, 0, 0]}


def test_tags_that_are_special_tokens_still_reach_the_rewards(model, tmp_path, says):
    Policy.of(model).tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<think>", "</think>"]}
    )
    says(by_turn("<think>It is 1</think>No idea.STOP more"))
    spy = Spy(answer_match)
    trainer = trainer_for(
        model, tmp_path, spy, [ROWS[1]], agent={}, generation_kwargs={"stop": "STOP"}
    )
    trainer.train()
    assert (spy.calls[0]["completions"][0][0]["content"], logs(trainer)[0]["reward"]) == (
        "<think>It is 1</think>No idea.",
        0,
    )


def test_the_budget_closes_the_thought_with_tokens_that_are_not_trained_on(model, tmp_path):
    spy, trained, forced = Spy(lengths), [], stage.tokenizer().encode(CLOSING)

    def loss(logprobs, mask, **_):
        trained.extend(row[own].detach().cpu() for row, own in zip(logprobs, mask, strict=True))
        return -logprobs

    texts = stage.tokenizer().batch_decode([[token] for token in range(len(stage.tokenizer()))])
    unfinished = [token for token, text in enumerate(texts) if text.endswith(("\ufffd", "<", "["))]
    never = {"suppress_tokens": [stage.tokenizer().eos_token_id, forced[1], *unfinished]}
    settings = {
        "thinking_budget": 6,
        "max_completion_length": 15,
        "generation_kwargs": never,
        "learning_rate": 0.0,
    }
    trainer = trainer_for(model, tmp_path, spy, agent={"loss_func": loss}, **settings, **THINKS)
    trainer.train()
    seen, tokenizer = spy.calls[0], stage.tokenizer()
    for prompt, ids, said, logprobs in zip(
        seen["prompts"], seen["completion_ids"], seen["completions"], trained, strict=True
    ):
        assert (ids[6 : 6 + len(forced)], len(ids), CLOSING in said[0]["content"]) == (
            forced,
            15,
            True,
        )
        text = tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=True, think=True
        )
        expected = tiny.plain_logprobs(model, tokenizer.encode(text), ids).tolist()
        assert logprobs.tolist() == pytest.approx(
            expected[:6] + expected[6 + len(forced) :], abs=1e-4
        )
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>123456789", f"<think>12345{CLOSING}ok"),
        ("<think>1</think>23456789", "<think>1</think>23456789"),
        ("1234é678", "1234é678"),
        ("12345é78", "12345é78"),  # The budget ends between the two bytes of this character.
        ("1234STOP9", "1234"),
    ],
)
def test_only_an_open_thought_is_cut(model, tmp_path, monkeypatch, text, expected):
    tokenizer = stage.tokenizer()

    def advance(engine, rows):
        for row in rows:
            is_closed = tokenizer.decode(row.all_ids).endswith(CLOSING)
            pieces = (
                ["ok"] if is_closed else [*text.replace("<think>", "\0").replace("</think>", "\1")]
            )
            pieces = [
                piece.replace("\0", "<think>").replace("\1", "</think>") for piece in (*pieces, END)
            ]
            ids = [token for piece in pieces for token in tokenizer.encode(piece)]
            row.extend((token, 0.0) for token in ids[row.request.begun :])

    monkeypatch.setattr("fastgrpo.policy.engines.AutoEngine.advance", advance)
    spy = Spy(lengths)
    trainer_for(
        model, tmp_path, spy, agent={}, thinking_budget=6, generation_kwargs={"stop": "STOP"}
    ).dry_run(1)
    assert spy.calls[0]["completions"][0] == [{"role": "assistant", "content": expected}]


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_rollout_func_gets_its_columns_and_its_replies_are_not_the_models(
    model, tmp_path, is_chat
):
    tokenizer = stage.tokenizer()

    def rollouts(prompts, trainer, answer, rows, option=3):
        assert ([row["answer"] for row in rows], [row["prompt"] for row in rows], option) == (
            answer,
            prompts,
            3,
        )
        parts = [
            [
                tokenizer.encode(text)
                for text in (
                    f"zz{END}",
                    f"\n<|im_start|>user\nIt is {n}.{END}\n<|im_start|>assistant\n",
                    f"qq{END}",
                )
            ]
            for n in answer
        ]
        return {
            "prompt_ids": [[5]] * len(prompts),
            "completion_ids": [a + b + c for a, b, c in parts],
            "env_mask": [[1] * len(a) + [0] * len(b) + [1] * len(c) for a, b, c in parts],
            "logprobs": None,
        }

    spy, rows = Spy(answer_match), [ROWS[2] if is_chat else {"prompt": "q", "answer": 2}]
    trainer = trainer_for(model, tmp_path, spy, rows, agent={"rollout_func": rollouts})
    trainer.train()
    messages = [("assistant", "zz"), ("user", "It is 2."), ("assistant", "qq")]
    assert spy.calls[0]["completions"][0] == (
        [{"role": r, "content": c} for r, c in messages] if is_chat else "zz\nqq"
    )
    assert logs(trainer)[0]["reward"] == 0
    with pytest.raises(ValueError, match="asks for 'level'"):
        trainer_for(
            model, tmp_path, agent={"rollout_func": lambda prompts, trainer, level: None}
        ).dry_run()


def test_an_answer_after_an_empty_thought_counts_with_tools_too(model, tmp_path, says):
    says(by_turn("</think>" + stage.call("add", a=0, b=1), "</think>It is 1."))
    trainer = trainer_for(
        model, tmp_path, answer_match, [ROWS[1]], agent={"tools": [stage.add]}, **THINKS
    )
    trainer.train()
    assert (logs(trainer)[0]["reward"], logs(trainer)[0]["tools/call_frequency"]) == (1, 1)


@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        ("def f(s): return s.split('</think>')", "", None),
        ('```python\n# Cuts at </think>\nTAG = "<think>"\n```', "", None),
        ("Put it in `<reasoning>` tags.", "", None),
        ('<think>It\'s "odd</think>He said "no".', "It's \"odd", 'He said "no".'),
        (
            "<think>Cut at '</think>'.</think>It ends at </think>.",
            "Cut at '</think>'.",
            "It ends at </think>.",
        ),
        ("Let's see.</think>It's 4, isn't it?", "Let's see.", "It's 4, isn't it?"),
        ("```\nopen</think>4", "```\nopen", "4"),
    ],
)
def test_a_tag_counts_only_outside_code_and_quotations(text, thought, answer):
    assert thinking.split(text)[:3] == (thought, answer or text, None)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["```python\nTAGS = [\n<think>", "]```"], None),
        (
            [
                '<tool_call>{"name": "add", "arguments": {"a": "\\n<think>',
                '", "b": 1}}</tool_call>',
            ],
            None,
        ),
        (["<reasoning>hm</reas", "oning>ok"], None),
        (["<think>hm", " and more"], f"<think>hm{CLOSING}ok"),
    ],
)
def test_the_budget_forces_nothing_into_another_structure(
    model, tmp_path, monkeypatch, pieces, expected
):
    tokenizer = stage.tokenizer()
    first, second = map(tokenizer.encode, pieces)

    def advance(engine, rows):
        for row in rows:
            ids = (first + second + [tokenizer.eos_token_id])[row.request.begun :]
            if tokenizer.decode(row.all_ids).endswith(CLOSING):
                ids = tokenizer.encode("ok" + END)
            row.extend((token, 0.0) for token in ids)

    monkeypatch.setattr("fastgrpo.policy.engines.AutoEngine.advance", advance)
    spy = Spy(lengths)
    settings = {"thinking_budget": len(first), "max_turns": 1}
    trainer_for(model, tmp_path, spy, agent={"tools": [stage.add]}, **settings).dry_run(1)
    assert (
        tokenizer.decode(spy.calls[0]["completion_ids"][0]) == (expected or "".join(pieces)) + END
    )
