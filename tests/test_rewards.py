from concurrent.futures import ThreadPoolExecutor

import pytest

from fastgrpo.rewards import answer_match, length_penalty, tag_format

GSM8K_STYLE = "She has 2 * 600 = <<2*600=1200>>1,200 beads.\n#### 1,200"


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("72", 72, 1),
        ("0", 0, 1),
        ("73", "72", 0),
        ("-72", "72", 0),
        ("172", "72", 0),
        ("48 + 24 = 72", "72", 1),
        ("She sold 48 and then 24, so 72 clips in all.", "72", 1),
        ("It is not 72 but 70.", "72", 0),
        ("The answer is $1,200.", GSM8K_STYLE, 1),
        ("#### 1200", GSM8K_STYLE, 1),
        ("600", GSM8K_STYLE, 0),
        ("<think>maybe 5</think><answer>\n7\n</answer> or 9", "7", 1),
        ("<think>7</think><answer>5</answer>", "7", 0),
        (r"So \boxed{\frac{1}{2}} of it, out of 4.", "0.5", 1),
        ("0.5", r"\frac{1}{2}", 1),
        (r"<answer>\sqrt{8}</answer>", r"2\sqrt{2}", 1),
        ("<answer>1 + x</answer>", "x + 1", 1),
        ("2", r"2\sqrt{2}", 0),
        ("<answer>paris.</answer>", "Paris", 1),
        ("on", "no", 0),
        ("", "72", 0),
        ("72", None, None),
        ("72", " ", None),
        ("To add 59 + 63, we need to", "122", 0),
        ("\\boxed{\\frac{120}{2}}", "60", 0),
        ("59 + 63 = 122", "122", 1),
        ("So $59+63=122$.", "122", 1),
        ("\\boxed{1{,}000.00}", "1000", 1),
    ],
)
def test_answer_match(completion, answer, reward):
    chat = [{"role": "assistant", "content": completion}]
    assert answer_match(completions=[completion, chat], answer=[answer] * 2, prompts=None) == [reward] * 2


def test_answer_match_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(answer_match, ["1/2"], ["0.5"]).result() == [1]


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
    assert length_penalty([[1] * n for n in (0, 10, 15, 30, 99)], free_tokens=10, max_tokens=30) == [
        0,
        0,
        -0.25,
        -1,
        -1,
    ]
    with pytest.raises(ValueError, match="below max_tokens"):
        length_penalty([[1]], free_tokens=600)
