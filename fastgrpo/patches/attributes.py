"""The undoable change that the other patches are made of."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def replaced(target: object, **values: object) -> Iterator[None]:
    """Set attributes on `target` for the length of the block."""
    before = {name: getattr(target, name, _ABSENT) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, value)
