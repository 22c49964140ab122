"""Copies a row's values, so that a reward function or an environment may change what it gets."""

import copy
from collections import deque
from typing import Any

import numpy as np
from torch import Tensor


def copied(value: Any) -> Any:
    """Copies containers and arrays at every depth.

    Other objects are shared, since a client or a lock cannot be copied.
    """
    if isinstance(value, dict | list | deque):
        own = copy.copy(value)
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in parts:
            own[key] = copied(part)
        return own
    if type(value) is tuple:
        return tuple(map(copied, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, set | bytearray | np.ndarray):
        return value.copy()
    return value
