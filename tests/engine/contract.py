"""What every engine promises through submit, step, cancel and release. vLLM's tests run these too."""

from dataclasses import replace

import torch

from fastgrpo import SamplingParams
from fastgrpo.engine.base import generate
from fastgrpo.engine.types import Request
from tests import tiny

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
HOT = replace(GREEDY, temperature=3.0, seed=0)
FILTERED = replace(HOT, top_k=5, repetition_penalty=1.3)
SUPPRESSING = replace(HOT, suppress_tokens=list(range(20)))
PROMPTS = [(5, 6, 7), (9,), tuple(range(8, 30))]


def finish(engine):
    ended = []
    while engine.rows:
        ended += engine.step()
    return {completion.request_id: completion for completion in ended}


def assert_greedy(model, prompt, completion, length):
    """By the model's plain forward pass, each token is the likeliest and has the log-prob that was reported."""
    expected = tiny.plain_log_softmax(model, prompt, completion.token_ids).detach().cpu()
    assert len(completion.token_ids) == length
    assert expected.argmax(1).tolist() == list(completion.token_ids)
    torch.testing.assert_close(
        torch.tensor(completion.logprobs), expected.amax(1), rtol=0, atol=1e-3
    )


def late_requests_join_and_short_ones_return_first(model, engine):
    engine.max_rows = 2
    with engine:
        engine.submit(Request(0, PROMPTS[0], replace(GREEDY, max_tokens=2), "a"))
        engine.submit(Request(1, PROMPTS[0], GREEDY, "b"))
        engine.submit(Request(2, PROMPTS[1], GREEDY, "c"))
        while not (first := engine.step()):
            pass
        assert first[0].request_id == 0
        assert 2 in engine.rows
        # A longer prompt and a longer completion than any that the cache was planned for.
        engine.submit(Request(3, PROMPTS[2], replace(GREEDY, max_tokens=30), "d"))
        ended = {completion.request_id: completion for completion in first} | finish(engine)
    for number, (prompt, length) in enumerate([(0, 2), (0, 20), (1, 20), (2, 30)]):
        assert_greedy(model, PROMPTS[prompt], ended[number], length)


def a_cancelled_request_never_returns(model, engine):
    engine.max_rows = 1
    with engine:
        for number, prompt in enumerate([PROMPTS[2], *PROMPTS]):
            engine.submit(Request(number, prompt, GREEDY, "a"))
        already_ended = {completion.request_id for completion in engine.step()}
        for number in (
            0,
            1,
            99,
        ):  # one that runs or has ended, one that waits, and one that never was
            engine.cancel(number)
        ended = finish(engine)
    assert (already_ended | {0}, set(ended)) == ({0}, {2, 3})
    for number in ended:
        assert_greedy(model, PROMPTS[number - 1], ended[number], 20)


def a_release_loses_no_token(model, engine):
    engine.max_rows, ended = 2, []
    with engine:
        for number, prompt in enumerate(PROMPTS):
            engine.submit(Request(number, prompt, GREEDY, "a"))
        for _ in range(4):
            ended += engine.step()
            before = {number: list(row.token_ids) for number, row in engine.rows.items()}
            engine.release()
            assert {number: row.token_ids for number, row in engine.rows.items()} == before
        ended += finish(engine).values()
    assert len(ended) == 3
    for completion in ended:
        assert_greedy(model, PROMPTS[completion.request_id], completion, 20)


def rows_outlast_an_update_and_new_ones_see_only_the_new_weights(model, engine):
    prompt = tuple(range(5, 40))  # over a block of vLLM's prefix cache
    with engine:
        engine.submit(Request(0, prompt, GREEDY, "a"))
        ended = {completion.request_id: completion for completion in engine.step()}
        before = [token for row in engine.rows.values() for token in row.token_ids]
        engine.pause()
        tiny.warm_up(model, seed=7)
        engine.weights_changed()
        engine.submit(Request(1, prompt, GREEDY, "a"))
        ended |= finish(engine)
    assert (list(ended[0].token_ids[: len(before)]), len(ended[0].token_ids)) == (before, 20)
    assert_greedy(model, prompt, ended[1], 20)


def each_token_has_the_version_of_its_weights(model, engine):
    engine.max_rows = 1
    with engine:
        engine.submit(Request(0, PROMPTS[2], GREEDY, "a"))
        engine.submit(Request(1, PROMPTS[0], GREEDY, "a"))
        ended = {completion.request_id: completion for completion in engine.step()}
        first = engine.weights_version
        old_tokens = dict.fromkeys(ended, 20)
        old_tokens |= {number: len(row.token_ids) for number, row in engine.rows.items()}
        engine.pause()
        tiny.warm_up(model, seed=7)
        engine.weights_version += 1
        engine.weights_changed()
        ended |= finish(engine)
    assert old_tokens[0] > 0
    assert old_tokens[1] < 20
    for number, count in old_tokens.items():
        assert ended[number].versions == (first,) * count + (engine.weights_version,) * (20 - count)


def alone(engine, request):
    with engine:
        engine.submit(request)
        return finish(engine)[request.id]


def requests_with_other_settings_wait_and_end_as_they_would_alone(model, engine):
    requests = [
        Request(number, PROMPTS[number % 3], params, f"seed {number}")
        for number, params in enumerate([GREEDY, HOT, FILTERED, HOT, GREEDY, SUPPRESSING])
    ]
    expected = [alone(engine, request).token_ids for request in requests]
    with engine:
        for request in requests:
            engine.submit(request)
        ended = {completion.request_id: completion for completion in engine.step()}
        assert {number for number, row in engine.rows.items() if row.token_ids} <= {0, 4}
        ended |= finish(engine)
    assert [ended[request.id].token_ids for request in requests] == expected
    # Requests with the same settings have run together, and the oldest settings first.
    order = list(ended)
    assert (set(order[:2]), set(order[2:4]), order[4:]) == ({0, 4}, {1, 3}, [2, 5])
    hot = tiny.plain_logprobs(model, PROMPTS[1], ended[1].token_ids, 3.0).detach().cpu()
    torch.testing.assert_close(torch.tensor(ended[1].logprobs), hot, rtol=0, atol=1e-3)
    assert_greedy(model, PROMPTS[0], generate(engine, PROMPTS[:1], GREEDY)[0][0], 20)


def a_stream_of_one_kind_keeps_no_other_request_waiting(model, engine):
    short, ended = replace(GREEDY, max_tokens=5), []
    with engine:
        engine.submit(Request(0, PROMPTS[0], short, "a"))
        engine.submit(Request(1, PROMPTS[0], replace(HOT, max_tokens=5), "a"))
        for number in range(2, 30):
            engine.submit(Request(number, PROMPTS[1], short, "a"))
            ended += [completion.request_id for completion in engine.step()]
            if 1 in ended:
                break
        assert ended == [0, 2, 1]  # Only request 2 was there when its kind had their turn.
        submitted = set(engine.rows)
        assert set(finish(engine)) == submitted


def waiting_requests_can_be_cancelled_and_outlast_a_release_and_an_update(model, engine):
    hot = Request(2, PROMPTS[1], HOT, "c")
    with engine:
        engine.submit(Request(0, PROMPTS[0], GREEDY, "a"))
        engine.submit(Request(1, PROMPTS[0], FILTERED, "b"))
        engine.submit(hot)
        ended = {completion.request_id: completion for completion in engine.step()}
        engine.cancel(1)
        engine.release()
        tiny.warm_up(model, seed=9)
        engine.weights_changed()
        assert engine.rows[2].token_ids == []
        ended |= finish(engine)
    assert set(ended) == {0, 2}
    assert ended[2].token_ids == alone(engine, hot).token_ids


def suppressed_tokens_are_never_drawn_and_change_no_log_prob(model, engine):
    hot = replace(GREEDY, temperature=0.7, n=2, seed=0)
    for suppressed in (range(30), range(20, 45)):
        for completion in generate(
            engine, PROMPTS[:1], replace(hot, suppress_tokens=list(suppressed))
        )[0]:
            assert not set(completion.token_ids) & set(suppressed)
            expected = (
                tiny.plain_logprobs(model, PROMPTS[0], completion.token_ids, 0.7).detach().cpu()
            )
            torch.testing.assert_close(
                torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-3
            )


PROMISES = [
    late_requests_join_and_short_ones_return_first,
    a_cancelled_request_never_returns,
    a_release_loses_no_token,
    rows_outlast_an_update_and_new_ones_see_only_the_new_weights,
    each_token_has_the_version_of_its_weights,
    requests_with_other_settings_wait_and_end_as_they_would_alone,
    a_stream_of_one_kind_keeps_no_other_request_waiting,
    waiting_requests_can_be_cancelled_and_outlast_a_release_and_an_update,
    suppressed_tokens_are_never_drawn_and_change_no_log_prob,
]
