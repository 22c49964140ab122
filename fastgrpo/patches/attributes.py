"""The undoable change that the other patches are made of."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any


@contextmanager
def replaced(target: object, **values: object) -> Iterator[None]:
    """Set attributes on `target` for the length of the block. One that it only inherited is inherited again after."""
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
    """For the length of the block, a call of the method becomes `around(method, self, ...)`. Its signature stays."""
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    vars(wrapper)["around"] = around
    return replaced(owner, **{name: wrapper})


def is_wrapped(method: object, around: Callable[..., Any]) -> bool:
    return getattr(method, "around", None) is around
