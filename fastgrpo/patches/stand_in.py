"""Stands in for another library's object, of which a later release may ask for more."""

from typing import Any, NoReturn

from fastgrpo.kernels.selfcheck import warn_once


class NoAnswerError(RuntimeError):
    """Other code needs a value that the stand-in does not have."""


class StandIn:
    """Has `answers` as its attributes. Any other method does nothing, and its result is unusable.

    That suits an engine. A call whose result is dropped manages the engine's memory or its copy of
    the weights, and ours need neither. Code that does use the result gets a `NoAnswerError`.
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

    __bool__ = __index__ = __float__ = __str__ = _refuse
    __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
