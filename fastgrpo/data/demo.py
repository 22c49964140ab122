"""The demo's task: name the largest of three numbers.

Guessing scores a third, and the untrained model less.
"""

import random
from typing import Any

from fastgrpo.data.columns import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DESCRIPTION = "the demo task (which of three numbers is the largest?)"
SETTINGS: dict[str, Any] = {
    "system_prompt": "Answer briefly.",
    "load_in_4bit": False,  # A model this small loses much of its accuracy in 4 bits.
    "max_steps": 50,
    "max_completion_length": 16,
    "num_generations_eval": 1,
    "save_strategy": "no",
    "output_dir": "outputs/demo",
}

_TRAINING = 1000
_HELD_OUT = 200


def rows() -> tuple[list[Row], list[Row]]:
    """Training rows and held-out rows. No three numbers are in both, in any order."""
    generator = random.Random(0)
    triples: dict[frozenset[int], list[int]] = {}
    while len(triples) < _TRAINING + _HELD_OUT:
        numbers = generator.sample(range(10, 100), 3)
        triples[frozenset(numbers)] = numbers
    everything = [
        {"prompt": f"Which is the largest number: {a}, {b} or {c}?", "answer": str(max(a, b, c))}
        for a, b, c in triples.values()
    ]
    return everything[:_TRAINING], everything[_TRAINING:]
