"""Stands in for an object of another library, whose next release may ask it for more than today's does."""

from typing import Any, NoReturn

from fastgrpo.kernels.selfcheck import warn_once


class NoAnswerError(RuntimeError):
    """Other code needs a value that the stand-in does not have."""


class StandIn:
    """Has `answers` as its attributes. Any other method may be called and does nothing, but has no result to use.

    That suits an engine: a call whose result is dropped manages its memory or its copy of the weights, and ours
    need neither. Where a value is needed, none is made up.
    """

    def __init__(self, name: str, /, **answers: object) -> None:
        vars(self).update(answers, _name=name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Python's own protocols, such as copying
            raise AttributeError(attribute)
        return _Unknown(f"{self._name}.{attribute}")


class _Unknown(StandIn):
    def __call__(self, *_: object, **__: object) -> "_Unknown":
        warn_once(
            f"{self._name}() is ignored, since fastgrpo's engine takes the place of that object."
        )
        return _Unknown(f"{self._name}()")

    def _refuse(self, *_: object) -> NoReturn:
        raise NoAnswerError(
            f"{self._name} has no value, since fastgrpo's engine takes the place of that object"
        )

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __index__ = __float__ = __str__ = (
        _refuse
    )
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
