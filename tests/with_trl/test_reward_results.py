"""TRL's trainer gets plain rewards for failures and named parts."""

import time

import pytest

from fastgrpo.rewards import WithFailures
from fastgrpo.trl_bridge.rewards import with_own_arguments


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (WithFailures([1.0, None, 0.0, None, None]), [1.0, 0.5, 0.0, None, None]),
        ([1.0, None, 0.0, None, None], [1.0, None, 0.0, None, None]),
        ({"a": [1, 2, 3, 4, None], "b": [1, 1, 1, None, None]}, [2, 3, 4, 4, None]),
    ],
)
def test_what_trl_gets(result, expected):
    assert with_own_arguments(lambda **_: result)(prompts=[*"pppqq"]) == expected


def test_a_slow_function_is_named(monkeypatch, caplog):
    def patient(**_):
        deadline = time.monotonic() + 30
        while not caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        return [1.0]

    monkeypatch.setattr("fastgrpo.episodes.reward_calls._SLOW", 0.01)
    with_own_arguments(patient)(prompts=["p"])
    assert "'patient' has run for" in caplog.text
