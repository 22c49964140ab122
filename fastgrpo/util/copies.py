"""Copies a row's values, so that a reward function or an environment is free to change what it gets."""

import copy
from collections import deque
from typing import Any

import numpy as np
from torch import Tensor


def copied(value: Any) -> Any:
    """Copies containers and arrays at every depth. Other objects are shared, since a client or a lock has no copy."""
    if isinstance(value, dict | list | deque):
        own = copy.copy(value)
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            own[key] = copied(part)
        return own
    if type(value) is tuple:
        return tuple(map(copied, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, set | bytearray | np.ndarray) else value
