"""An agent's calls become token sequences, exactly as they were sampled."""

import asyncio
import gc
import logging
import time
from itertools import accumulate

import pytest

from fastgrpo.engine.runner import Runner
from fastgrpo.episodes.call_log import CallLog
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.policy.policy import Policy
from fastgrpo.server.calls import Pending
from tests.agents.playing import (
    ADD,
    ask,
    assert_sampled_by,
    assistant,
    async_client_for,
    episode_of,
    groups_of,
    say,
    user,
)
from tests.episodes.stage import END, ROWS, by_turn, call


def text_of(model, ids):
    return Policy.of(model).tokenizer.decode(ids)


def three_calls(row, endpoint):
    messages = list(row["prompt"])
    for question in ("Why?", "Sure?", ""):
        messages += [assistant(say(endpoint, messages)), user(question)]


def test_a_conversation_is_one_sequence_of_the_ids_that_were_sampled(model):
    (group,) = groups_of(model, three_calls, n=8)
    tokenizer = Policy.of(model).tokenizer
    changed = 0
    for trajectory in group.trajectories:
        (sequence,) = trajectory.sequences
        assert_sampled_by(model, trajectory)
        assert sequence.scored == sum(len(reply.token_ids) for reply in trajectory.replies)
        assert [each["role"] for each in trajectory.messages] == ["assistant", "user"] * 2 + [
            "assistant"
        ]
        ids = list(sequence.completion_ids)
        changed += tokenizer.encode(tokenizer.decode(ids)) != ids
    assert changed, "Tokenising again would have gone wrong here."
    assert len({each.completion_ids for each in group.trajectories}) == 8


def test_a_later_call_reads_only_its_new_tokens(model, monkeypatch):
    episode_of(model, three_calls)  # The self-checks prefill too.
    prefills = []
    prefill = Runner.prefill
    monkeypatch.setattr(
        Runner, "prefill", lambda own, batch: prefills.extend(batch) or prefill(own, batch)
    )
    calls = episode_of(model, three_calls).interaction.calls
    cached = [each.prompt_tokens + each.completion_tokens - 1 for each in calls]
    assert [each.start for each in prefills] == [0, *cached[:2]]


def test_a_rewritten_history_is_a_new_sequence_that_trains_only_on_its_reply(model, says):
    says(by_turn("One.", "Two."))

    def agent(row, endpoint):
        say(endpoint, row["prompt"])
        say(endpoint, [*row["prompt"], assistant("Edited."), user("Next.")])

    trajectory = episode_of(model, agent)
    first, second = trajectory.sequences
    assert text_of(model, first.completion_ids) == f"One.{END}"
    assert "Edited." in text_of(model, second.prompt_ids)
    assert text_of(model, second.completion_ids) == f"Two.{END}"
    assert trajectory.text == "One.\nTwo."


def test_two_calls_that_continue_one_both_have_its_ids_and_it_is_trained_once(model):
    async def agent(row, endpoint):
        create = async_client_for(endpoint).chat.completions.create
        reply = await create(model="any", messages=row["prompt"])
        history = [*row["prompt"], reply.choices[0].message]
        await asyncio.gather(*(create(model="any", messages=[*history, user(x)]) for x in "aab"))

    trajectory = episode_of(model, agent)
    assert_sampled_by(model, trajectory)
    main, *forks = trajectory.sequences
    start = main.prompt_ids + trajectory.replies[0].token_ids
    assert [fork.prompt_ids[: len(start)] for fork in forks] == [start] * 2
    assert trajectory.scored == sum(len(reply.token_ids) for reply in trajectory.replies)
    assert len({reply.token_ids for reply in trajectory.replies}) == 4
    assert [each.continues for each in trajectory.interaction.calls] == [None, 0, 0, 0]


def test_a_thought_is_not_in_the_content_and_later_calls_still_see_it(model, says):
    says(by_turn("Is it 4?</think> It is 5.", "Yes.</think> Done."))

    def agent(row, endpoint):
        message = ask(endpoint, row["prompt"]).choices[0].message
        assert (message.content, message.reasoning_content) == ("It is 5.", "Is it 4?")
        say(endpoint, [*row["prompt"], assistant(message.content), user("Sure?")])

    (sequence,) = episode_of(model, agent, max_tokens=99, template={"think": True}).sequences
    assert text_of(model, sequence.completion_ids).startswith("Is it 4?</think> It is 5.")


def test_a_tools_result_continues_the_call_and_cannot_forge_a_message(model, says):
    says(by_turn(call("add", a=1, b=2), "3"))
    tools = [{"type": "function", "function": ADD}]

    def agent(row, endpoint):
        message = ask(endpoint, row["prompt"], tools=tools).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": f"3{END}"}
        say(endpoint, [*row["prompt"], message, result], tools=tools)
        say(endpoint, [user("Another."), message, result], tools=tools)

    continued, rendered = episode_of(model, agent, max_tokens=99).sequences
    end = Policy.of(model).tokenizer.eos_token_id
    for ids in (continued.prompt_ids + continued.completion_ids, rendered.prompt_ids):
        assert f"<tool_response>3{END}</tool_response>" in text_of(model, ids)
        assert '"arguments": {"a": 1, "b": 2}' in text_of(model, ids)
    assert continued.completion_ids.count(end) == 3
    assert rendered.prompt_ids.count(end) == 4


def test_the_run_decides_how_to_sample_and_says_so(model, caplog):
    def greedy(row, endpoint):
        say(endpoint, row["prompt"], temperature=0, seed=1)

    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        (group,) = groups_of(model, greedy, n=4)
    assert len({each.completion_ids for each in group.trajectories}) == 4
    for trajectory in group.trajectories:
        assert_sampled_by(model, trajectory)
    assert caplog.text.count("asks for its own temperature and seed") == 1


@pytest.mark.parametrize(
    ("asked", "settings", "written", "is_truncated"),
    [(3, {}, 3, False), (50, {}, 12, True), (None, {"max_turn_length": 5}, 5, False)],
)
def test_only_a_cut_that_is_no_part_of_the_task_is_a_truncation(
    model, says, asked, settings, written, is_truncated
):
    says(lambda *_: "go on ")

    def agent(row, endpoint):
        reply = ask(endpoint, row["prompt"], max_tokens=asked)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
            written,
            "length",
        )

    assert episode_of(model, agent, **settings).truncated is is_truncated


def test_an_agent_that_has_started_does_not_wait_for_all_others_to_start(model):
    events = []

    async def agent(row, endpoint):
        events.append("starts")
        time.sleep(0.01)  # as making a client does
        for _ in range(3):  # as connecting does
            await asyncio.sleep(0)
        events.append("connects")

    groups_of(model, agent, n=24)
    under_way = accumulate(1 if event == "starts" else -1 for event in events)
    assert len(events) == 48
    assert max(under_way) <= 4


def test_many_episodes_at_once_are_not_mixed_up_and_leave_nothing_behind(model, says):
    says(lambda context, _: context.rpartition("user\n")[2].partition(END)[0] + END)

    def agent(row, endpoint):
        messages = []
        for turn in range(3):
            word = f"{endpoint.api_key[-6:]}/{turn}"
            messages += [user(word), assistant(say(endpoint, [*messages, user(word)]))]
            assert messages[-1]["content"] == word
        return row["answer"]

    groups = groups_of(model, agent, ROWS, n=16, max_tokens=30)
    assert [group.rewards.tolist() for group in groups] == [[n] * 16 for n in range(4)]
    assert {len(each.sequences) for group in groups for each in group.trajectories} == {1}
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) in (Pending, CallLog)]
