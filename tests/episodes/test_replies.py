"""Each turn is parsed once, and reward functions get the result as `replies`."""

import json
from functools import partial, wraps

import pytest

from fastgrpo import evaluate
from fastgrpo.rewards import answer_match, in_background, with_limits
from fastgrpo.rewards.texts import answers_of
from fastgrpo.util.replies import assistant_message, read_message
from tests.episodes import stage
from tests.episodes.stage import END, ROWS, add, by_turn, call, trainer_for

THINKS = {"chat_template_kwargs": {"think": True}}


def replies_in(model, folder, agent, **settings):
    seen = []

    def keep(replies, **_):
        seen.extend(replies)
        return [0.0] * len(replies)

    trainer_for(model, folder, keep, agent=agent, **settings).dry_run(1)
    return seen[0]


def test_a_reply_has_the_parts_of_its_turn(model, tmp_path, says):
    texts = ["hm</think>Adding." + call("add", a=1, b=2), "So it is 3, unless"]
    says(by_turn(*texts))
    first, last = replies_in(model, tmp_path, {"tools": [add]}, **THINKS)
    assert first.token_ids == tuple(stage.tokenizer().encode(texts[0] + END))
    assert (first.text, first.thought, first.answer) == (texts[0], "hm", "Adding.")
    assert (first.tool_calls, first.is_thought_open) == ([("add", {"a": 1, "b": 2})], False)
    assert (last.thought, last.answer, last.is_thought_open) == (texts[1], "", True)
    assert json.dumps(first)


def test_a_malformed_call_stays_in_the_text(model, tmp_path, says):
    text = "<tool_call>[1]</tool_call>"
    says(by_turn(text))
    [reply] = replies_in(model, tmp_path, {"tools": [add]})
    assert (reply.answer, reply.tool_calls) == (text, [])
    assert reply.call_error == "It is not an object with a name and arguments."


def test_each_turn_of_a_game_or_a_rollout_func_is_a_reply(model, tmp_path, says):
    says(by_turn("<think>a</think>up", "down", "<think>left"))
    replies = replies_in(model, tmp_path, {"environment": stage.Countdown})
    assert [reply.answer for reply in replies] == ["up", "down", ""]

    encode = stage.tokenizer().encode
    first, between, last = encode("<think>a</think>up"), encode("Go.<think>"), encode("b</think>c")

    def rollouts(prompts, trainer):
        mask = [1] * len(first) + [0] * len(between) + [1] * len(last)
        entry = {"prompt_ids": [5], "completion_ids": first + between + last, "env_mask": mask}
        return {name: [value] * len(prompts) for name, value in entry.items()} | {"logprobs": None}

    replies = replies_in(model, tmp_path, {"rollout_func": rollouts})
    assert [(list(reply.token_ids), reply.thought, reply.answer) for reply in replies] == [
        (first, "a", "up"),
        (last, "b", "c"),
    ]


def strict(prompts, completions, completion_ids, answer, trainer_state, log_extra, log_metric):
    return [1.0] * len(completions)


@wraps(strict)
def decorated(**keywords):
    return strict(**keywords)


def polite(completions, replies=("Yes.",), **_):
    return [float(replies == ("Yes.",))] * len(completions)


def bound(completions, replies, **_):
    return [float(replies is None)] * len(completions)


def test_a_function_that_cannot_take_replies_or_has_its_own_gets_none(model, says):
    says(by_turn("1"))
    functions = [
        strict,
        decorated,
        in_background(with_limits(strict)),
        polite,
        with_limits(partial(bound, replies=None)),
    ]
    assert evaluate(model, functions, ROWS[:1]).adapter["reward"].value == len(functions)


def test_a_column_named_replies_is_kept(model, says):
    def reads_the_column(replies, **_):
        return [float(each == ["Yes.", "No."]) for each in replies]

    says(by_turn("<think>2</think>1"))
    rows = [ROWS[1] | {"replies": ["Yes.", "No."]}]
    assert evaluate(model, [reads_the_column, answer_match], rows).adapter["reward"].value == 2


@pytest.mark.parametrize("in_place", [True, False])
def test_completions_that_a_wrapper_changes_are_what_is_judged(model, says, in_place):
    def corrected(completions, **keywords):
        if not in_place:
            completions = [[dict(completion[0])] for completion in completions]
        for completion in completions:
            completion[0]["content"] = "1"
        return answer_match(completions, **keywords)

    says(by_turn("2"))
    scores = evaluate(model, [corrected, answer_match], [ROWS[1]]).adapter
    assert (scores["rewards/corrected"].value, scores["rewards/answer_match"].value) == (1, 0)


def test_ready_made_rewards_trust_the_reply_to_an_unchanged_completion():
    reply = read_message(assistant_message("analysisEasy.finalParis"))._replace(answer="Paris")
    keywords = {"replies": [[reply]]}
    assert answers_of([reply.text], keywords) == ["Paris"]
    assert answers_of([[reply.message]], keywords) == ["Paris"]
    assert answers_of(["Rome"], keywords) == ["Rome"]
    assert answers_of([reply.text], keywords | {"open_thoughts": ["<think>"]}) == [""]
