import random

import pytest

from fastgrpo import load_prompts


def prompts(rows):
    return {row["prompt"].lower().replace("  ", " ") for row in rows}


@pytest.mark.parametrize("exact", [False, True])
def test_no_prompt_is_on_both_sides_and_the_order_does_not_matter(exact):
    rows = [{"prompt": form.format(n)} for n in range(50) for form in ("is it {}?", "Is it  {}?")]
    train, held_out = load_prompts(rows).hold_out(0.2, exact=exact)
    count = 10 if exact else len(prompts(held_out))
    assert (len(train), len(held_out)) == (100 - 2 * count, 2 * count)
    assert 5 < len(prompts(held_out)) == count < 15
    assert not prompts(train) & prompts(held_out)
    shuffled = (
        load_prompts(random.Random(0).sample(rows, 100))
        .as_chat("a system prompt")
        .hold_out(0.2, exact=exact)[1]
    )
    assert prompts({"prompt": row["prompt"][1]["content"]} for row in shuffled) == prompts(held_out)
    assert prompts(load_prompts(rows).without(held_out)) == prompts(train)


def test_one_question_about_different_images_is_several_prompts():
    noise = pytest.importorskip("tests.families.pictures").noise
    train, held_out = load_prompts(
        [{"prompt": "what?", "image": noise(n % 4)} for n in range(8)]
    ).hold_out(0.25, exact=True)
    assert len(train) == 6
    assert held_out[0]["image"] == held_out[1]["image"]


@pytest.mark.parametrize(
    ("texts", "share", "message"), [("ab", 10, "such as 0.1"), ("aA", 0.5, "the same prompt")]
)
def test_what_cannot_be_split_is_refused(texts, share, message):
    with pytest.raises(ValueError, match=message):
        load_prompts([{"prompt": text} for text in texts]).hold_out(share)
