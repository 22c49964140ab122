"""Word problems with small numbers, which a small model answers with a few lines of working."""

import itertools
import random

from fastgrpo.data.columns import Row

_NAMES = ("Tom", "Mia", "Sam", "Ana", "Ben", "Zoe", "Raj", "Eva")
_THINGS = ("apples", "marbles", "books", "pencils", "stickers", "coins", "shells", "cards")
# Each story, with the sign of its second number in the answer.
_STORIES = (
    ("{name} has {a} {things} and buys {b} more.", 1),
    ("{name} has {a} {things}. A friend gives {name} {b} more.", 1),
    ("{name} has {a} {things} and gives away {b}.", -1),
    ("{name} has {a} {things} and loses {b} of them.", -1),
)
_QUESTION = "How many {things} does {name} have now?"
_HELD_OUT = 200


def rows() -> tuple[list[Row], list[Row]]:
    """Training rows and held-out rows. No story is in both with the same numbers."""
    generator = random.Random(0)
    problems = list(itertools.product(_STORIES, range(10, 50), range(2, 10)))
    generator.shuffle(problems)
    everything: list[Row] = []
    for (story, sign), a, b in problems:
        words = {"name": generator.choice(_NAMES), "things": generator.choice(_THINGS)}
        prompt = f"{story} {_QUESTION}".format(a=a, b=b, **words)
        everything.append({"prompt": prompt, "answer": str(a + sign * b)})
    return everything[_HELD_OUT:], everything[:_HELD_OUT]
