"""Which tools must run in the main thread, where a signal can stop them."""

import json
import math
import time
from functools import partial

import pytest
from torch import nn

from fastgrpo.environments import in_subprocess
from fastgrpo.util.reading_code import may_calculate
from tests.episodes.stage import Countdown, add
from tests.episodes.test_tools import Desk, calculator


def decorated(function):
    return lambda *args: function(*args)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: 9**9**9, True),
        (lambda a, b: a**b, True),
        (lambda n: [math.factorial(x) for x in n], True),
        (lambda text: calculator(text).strip(), True),
        (decorated(calculator), True),
        (partial(calculator, "1"), True),
        (lambda: Desk(), True),
        (add, False),
        (Countdown, False),
        (lambda x: time.sleep(x**2 + x**0.5), False),
        (lambda text: nn.Linear(1, 1).eval() and json.loads(text), False),
        (in_subprocess(calculator), False),
    ],
)
def test_it_is_read_from_the_code(function, expected):
    assert may_calculate(function) == expected
