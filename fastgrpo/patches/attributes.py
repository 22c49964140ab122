"""Replaces attributes and wraps methods temporarily. The other patches are built from these."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any


@contextmanager
def replaced(target: object, **values: object) -> Iterator[None]:
    """Set attributes on `target` inside the block.

    An attribute that was inherited before the block is inherited again after it.
    """
    with ExitStack() as stack:
        for name, value in values.items():
            if name in vars(target):
                stack.callback(setattr, target, name, vars(target)[name])
            elif isinstance(inspect.getattr_static(target, name, None), property):
                stack.callback(setattr, target, name, getattr(target, name))
            else:
                stack.callback(delattr, target, name)
            setattr(target, name, value)
        yield


def wrapped(owner: type, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, the method calls `around(method, self, ...)`. It keeps its signature."""
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    vars(wrapper)["around"] = around
    return replaced(owner, **{name: wrapper})


def is_wrapped(method: object, around: Callable[..., Any]) -> bool:
    return getattr(method, "around", None) is around
