import pytest

from fastgrpo.rewards import length_penalty, tag_format


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("<think>a\nb</think>\n<answer>7</answer>\n", 1),
        ("<answer>7</answer><think>a</think>", 0),
        ("<think>a</think><answer> </answer>", 0),
        ("Sure! <think>a</think><answer>7</answer>", 0),
        ("<think>a</think>so<answer>7</answer>", 0),
        ("<think>a</think><answer>7</answer><answer>8</answer>", 0),
        ("<think>a</think><answer>7", 0),
        ("", 0),
    ],
)
def test_tag_format(completion, reward):
    assert tag_format([completion]) == [reward]


def test_tag_format_takes_other_tags():
    assert tag_format(["<a.b>1</a.b>", "<axb>1</axb>"], tag_names=["a.b"]) == [1, 0]


def test_length_penalty():
    assert length_penalty(
        [[1] * n for n in (0, 10, 15, 30, 99)], free_tokens=10, max_tokens=30
    ) == [
        0,
        0,
        -0.25,
        -1,
        -1,
    ]
    with pytest.raises(ValueError, match="below max_tokens"):
        length_penalty([[1]], free_tokens=600)


def test_tag_format_counts_the_tag_that_the_prompt_wrote():
    rest = "a</think>\n<answer>7</answer>"
    assert tag_format([rest] * 2, prompts=["Q: 3 + 4\n<think>\n", "Q: 3 + 4"]) == [1, 0]
    assert tag_format([rest, "a<answer>7</answer>"], open_thoughts=["<think>"] * 2) == [1, 0]
    assert tag_format([rest], open_thoughts=["<think>"], tag_names=["answer"]) == [1]
    parsed = [{"role": "assistant", "reasoning_content": "a", "content": "<answer>7</answer>"}]
    assert tag_format([parsed]) == [1]
