"""How a setting is declared, and how a value is checked against its declaration.

A setting is a field of one of this package's dataclasses:

    num_generations: Annotated[int, Field(ge=2), Trait.FIXED] = option(8, "Completions ...")

Its flag, its name in a settings file, its place in the job and its validation follow from that.
"""

import dataclasses
import enum
import functools
import inspect
import os
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

Group = TypeVar("Group")
Function = TypeVar("Function", bound=Callable[..., Any])


class Trait(enum.Flag):
    """What a setting is.

    A setting without traits can be changed at any step, is compared on resuming, is kept in the
    job and is listed in the help.
    """

    NONE = 0

    # When the trainer reads it
    FIXED = enum.auto()  # It shapes the trainer, so a change needs a new one.
    READ_AT_START = enum.auto()  # A change takes effect at the next call of `train`.
    OPTIMIZER = enum.auto()  # A change between two calls of `train` makes a new optimizer.

    # What a run's folder keeps of it
    NOT_COMPARED = enum.auto()  # A resumed run does not report a change to it.
    NOT_KEPT = enum.auto()  # It belongs to one command. A job neither keeps it nor supplies it.
    INCIDENTAL = enum.auto()  # The job keeps it only if it came from a flag or a settings file.
    SECRET = enum.auto()  # It is never written into a job.
    PATH = enum.auto()  # It may name a file, which the job keeps by its absolute path.
    CARD = enum.auto()  # The model card shows it.

    # Why only a trusted job may supply it
    CODE = enum.auto()  # It names Python code, perhaps with options.
    NETWORK = enum.auto()  # It can reach the network.

    # Which commands use it
    TASK = enum.auto()  # It gives a run its problems. Without any such setting, the demo runs.
    EVAL = enum.auto()  # `fastgrpo eval` has it as a flag, and takes its default from the job.
    DATA_SOURCE = enum.auto()  # It describes the run's own data, so `eval --data` ignores it.
    CHAT = enum.auto()  # `fastgrpo chat` has it as a flag, and takes its default from the job.
    PROMPTING = enum.auto()  # It is needed to ask the model as in training, so an export keeps it.
    UNLISTED = enum.auto()  # The help leaves it out.


_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
# What a value must be, by the first word of pydantic's name for the error.
_TYPES = {
    "int": "a whole number, such as 4",
    "float": "a number, such as 0.5",
    "bool": "true or false",
    "string": "text. In a YAML file, put it in quotes",
    "list": "a list",
    "dict": 'names with values, such as {"name": 1}',
}


class Derived(float):
    """A default that was worked out from other settings. In a copy, it is still a default."""


def option(default: Any, description: str) -> Any:
    # `HfArgumentParser` hands all metadata to argparse, so the rest goes in the annotation.
    return dataclasses.field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class Setting:
    name: str
    annotation: Any
    default: Any
    help: str
    traits: Trait

    @classmethod
    def of(cls, field: dataclasses.Field[Any]) -> "Setting":
        traits = Trait.NONE
        for mark in getattr(field.type, "__metadata__", ()):
            if isinstance(mark, Trait):
                traits |= mark
        return cls(field.name, field.type, field.default, field.metadata.get("help", ""), traits)

    def has(self, traits: Trait) -> bool:
        """Whether it has any of these traits."""
        return bool(self.traits & traits)

    @functools.cached_property
    def kinds(self) -> set[type]:
        """Which of bool, int, float, str, list and dict its value may be."""
        return _kinds(self.annotation)

    def checked(self, value: Any) -> Any:
        """`value` in the declared type. Raises a ValueError that says what a value must be."""
        if value is None and (self.default is None or bool in self.kinds):
            return None
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            converted = self._adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(f"{self.name}={_complaint(value, error.errors()[0])}") from None
        if type(value) is int and isinstance(converted, float):
            return value  # A count of steps is declared as a float, since it may be a share.
        return converted

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)


@functools.cache
def declared(group: type[Any]) -> Mapping[str, Setting]:
    """The settings of a dataclass, by name."""
    return {field.name: Setting.of(field) for field in dataclasses.fields(group)}


def having(traits: Trait, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Those of `settings` that have any of these traits."""
    return {name: setting for name, setting in settings.items() if setting.has(traits)}


def validate(holder: object, settings: Mapping[str, Setting]) -> None:
    """Checks these attributes of `holder`, and converts them: a tuple to a list, for example."""
    for name, setting in settings.items():
        value = getattr(holder, name)
        if isinstance(value, Derived):
            continue
        converted = setting.checked(value)
        if type(converted) is not type(value) or converted != value:
            setattr(holder, name, converted)


def filled(group: Callable[..., Group], values: Mapping[str, Any]) -> Group:
    """The dataclass `group`, with those of `values` that are its fields."""
    names = declared(group)
    return group(**{name: value for name, value in values.items() if name in names})


def with_keywords_of(settings: Mapping[str, Setting]) -> Callable[[Function], Function]:
    """For a function whose `**keywords` are these settings. `help` then lists them."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default)
            for name, setting in settings.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
        return function

    return decorate


def _complaint(value: object, error: Mapping[str, Any]) -> str:
    """Says what is wrong with `value`, from one of pydantic's errors."""
    context = error.get("ctx", {})
    if error["type"] == "literal_error":
        return f"{value!r} is not implemented. Choose from {context['expected']}."
    if context.get("le") == 1:
        return f"{value} is not a share. Give 0 to 1."
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"{value} is not valid. It must be {words} {context[bound]:g}."
    kind, _, _ = error["type"].partition("_")
    if kind in _TYPES:
        return f"{value!r} is not valid. It must be {_TYPES[kind]}."
    return f"{value!r} is not valid. {error['msg']}."


def _kinds(annotation: Any) -> set[type]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation is Any:
        return {dict}  # This is how a flag or a file describes an object.
    if origin is Annotated:
        return _kinds(arguments[0])
    if origin is Literal:
        return {type(choice) for choice in arguments}
    if origin in (Union, types.UnionType):
        return set().union(*map(_kinds, arguments))
    if isinstance(annotation, enum.EnumMeta):
        return {str}
    return {origin or annotation} & {bool, int, float, str, list, dict}
