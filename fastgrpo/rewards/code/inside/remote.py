"""Lets a test use the code under test, which runs in another process.

Plain values are copied. Anything else stays where it is, and the other side gets a `Proxy`. The
test's side is guarded: it makes every comparison with a plain value by itself, and shows the code
nothing but what the test passes to it.
"""

from __future__ import annotations

import builtins
import importlib
import io
import json
import operator
import pickle
import sys
import threading
import types
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from multiprocessing.connection import Connection
from typing import Any

from fastgrpo.rewards.code.inside.plain import BY_NAME, as_plain, form_name

_OWN_MODULES = ("__main__", "solution")  # the test's and the code's
_INNER_WORKINGS = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC: tuple[str, ...] = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_ARITHMETIC += ("and", "or", "xor", "lshift", "rshift")
_BY_OPERATOR = ("getitem", "setitem", "delitem", "neg", "pos", "invert", "index")
_BY_BUILTIN: tuple[str, ...] = (
    "len",
    "iter",
    "next",
    "reversed",
    "bool",
    "int",
    "float",
    "str",
    "repr",
    "format",
)
_BY_BUILTIN += ("abs", "round", "hash", "dir", "setattr", "delattr")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in _COMPARISONS + _ARITHMETIC},
    **{name: getattr(operator, name) for name in (*_BY_OPERATOR, "contains")},
    **{name: getattr(builtins, name) for name in (*_BY_BUILTIN, "getattr", "isinstance")},
    "call": lambda function, args, keywords: (function(*args, **keywords), args),
    "plain": as_plain,
    "equals_everything": lambda value: (value == object()) is True,
    "await": lambda coroutine: importlib.import_module("asyncio").run(coroutine),
}


class Channel:
    """Either side may ask, and answers the other's requests while it waits."""

    def __init__(self, connection: Connection, *, is_guarded: bool) -> None:
        self._connection = connection
        self.is_guarded = is_guarded
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self._lock = threading.RLock()
        self.root: Any = Proxy(self, 0)  # what the other side serves

    def serve(self, root: object) -> None:
        self._lent[0] = root
        self._next_reply()

    def ask(self, operation: str, *operands: Any) -> Any:
        with self._lock:
            wants_output = sys.stdout is not sys.__stdout__
            self._send("request", operation, operands, wants_output)
            has_raised, value, printed = self._next_reply()
        print(printed, end="")
        if has_raised:
            raise value
        return value

    def _next_reply(self) -> Any:
        while True:
            try:
                message = json.loads(self._connection.recv_bytes())
            except (EOFError, OSError, ValueError):
                raise SystemExit from None
            kind, *parts = self._decode(message)
            if kind == "reply":
                return parts
            self._answer(*parts)

    def _answer(self, operation: str, operands: tuple[Any, ...], wants_output: bool) -> None:
        printed = io.StringIO()
        try:
            with redirect_stdout(printed) if wants_output else nullcontext():
                if self.is_guarded:
                    _check_request(operation, operands)
                value = _OPERATIONS[operation](*operands)
            sys.stdout.flush()
            self._send("reply", False, value, printed.getvalue())
        except BaseException as error:  # noqa: BLE001  (The other side raises it.)
            self._send("reply", True, error, printed.getvalue())

    def _send(self, *parts: Any) -> None:
        message = json.dumps(self._encode(parts)).encode()
        try:
            self._connection.send_bytes(message)
        except OSError:
            raise SystemExit from None

    def _encode(self, value: Any) -> Any:
        """A JSON value stands for itself. Anything else is a list that starts with its kind."""
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 2**64):
            return value
        if kind is Proxy:
            return ["yours", value.__proxy__[1]]
        name = form_name(value)
        if name:
            return [name, *map(self._encode, BY_NAME[name].parts(value))]
        if isinstance(value, BaseException):
            return ["error", *map(self._encode, (kind, value.args, vars(value), str(value)))]
        if isinstance(value, type) and issubclass(value, BaseException):
            base = self._encode(value.__base__) if value is not BaseException else None
            return ["error class", self._lend(value), value.__module__, value.__name__, base]
        if isinstance(value, type) and value.__module__ == "builtins" and value.__name__ in _TYPES:
            return ["type", value.__name__]
        if self.is_guarded:
            return self._encode_for_the_code(value)
        if isinstance(value, types.ModuleType):
            return ["module", value.__name__]
        return ["coroutine" if kind is types.CoroutineType else "mine", self._lend(value)]

    def _encode_for_the_code(self, value: Any) -> Any:
        """The code can trust the test, so it gets a copy of a library's object too."""
        if isinstance(value, _INNER_WORKINGS):
            raise TypeError("The code may not look into the test.")
        if type(value).__module__ not in (*_OWN_MODULES, "builtins", "_io"):
            with suppress(Exception):
                return ["pickle", pickle.dumps(value).hex()]
        return ["mine", self._lend(value)]

    def _lend(self, value: object) -> int:
        self._lent[id(value)] = value
        return id(value)

    def _decode(self, message: Any) -> Any:
        if not isinstance(message, list):
            return message
        kind, *encoded = message
        parts = [self._decode(part) for part in encoded]
        if kind in BY_NAME:
            return BY_NAME[kind].build(parts)
        if kind == "yours":
            return self._lent[parts[0]]
        if kind == "mine":
            return self._borrowed.setdefault(parts[0], Proxy(self, parts[0]))
        if kind == "coroutine":
            return self._awaited(Proxy(self, parts[0]))
        if kind == "type":
            return _TYPES[parts[0]]
        if kind == "error class":
            return self._borrowed.setdefault(parts[0], _error_class(*parts[1:]))
        if kind == "error":
            return _error(*parts)
        if kind == "module" and "__" not in parts[0]:
            return importlib.import_module(parts[0])
        if kind == "pickle" and not self.is_guarded:
            return pickle.loads(bytes.fromhex(parts[0]))
        raise SystemExit

    async def _awaited(self, coroutine: Proxy) -> Any:
        return self.ask("await", coroutine)


_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, bytes, list, tuple, set, dict)}


def _check_request(operation: str, operands: tuple[Any, ...]) -> None:
    """The code may use the test's own objects, but not reach from them to anything else."""
    target = operands[0]
    if operation in ("getattr", "setattr", "delattr"):
        is_open = type(target).__module__ != "builtins" or operation == "getattr"
        is_open = is_open and not isinstance(target, (type, *_INNER_WORKINGS))
        if not (is_open and type(operands[1]) is str) or operands[1].startswith("__"):
            raise AttributeError("The code may not look into the test.")
    if operation == "call" and isinstance(getattr(target, "__self__", None), str):
        raise TypeError("The code may not look into the test.")  # `format` reads attributes.


def _error_class(module: str, name: str, base: Any) -> Any:
    """The class itself if this process has it, and otherwise one with its name and base."""
    known = None if module in _OWN_MODULES else getattr(sys.modules.get(module), name, None)
    if isinstance(known, type) and issubclass(known, BaseException):
        return known
    return type(name, (base,), {"__str__": lambda error: vars(error).get("__text__", "")})


def _error(kind: Any, args: tuple[Any, ...], fields: dict[str, Any], text: str) -> BaseException:
    error = kind.__new__(kind)
    if kind.__module__ == "builtins":
        with suppress(TypeError):
            error = kind(*args)
    error.args = args
    vars(error).update(fields, __text__=text)
    return error


class Proxy:
    """Stands for an object of the other process's."""

    __slots__ = ("__proxy__", "__weakref__")
    __proxy__: tuple[Channel, int]

    def __init__(self, channel: Channel, number: int) -> None:
        object.__setattr__(self, "__proxy__", (channel, number))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would read memory at the address that it gives.
            raise AttributeError(name)
        return _ask(self, "getattr", name)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        result, args_after = _ask(self, "call", args, keywords)
        for own, changed in zip(args, args_after):  # noqa: B905
            _update(own, changed)
        return result

    def __instancecheck__(self, value: object) -> bool:
        return type(value) is Proxy and self.__proxy__[0].ask("isinstance", value, self)

    def __enter__(self) -> Any:
        return _ask(self, "getattr", "__enter__")()

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        is_handled = _ask(self, "getattr", "__exit__")(kind, error, None)
        return bool(is_handled) and not isinstance(error, (AssertionError, SystemExit))

    def __contains__(self, item: object) -> bool:
        try:
            return item in list(_ask(self, "iter"))
        except TypeError:
            return _ask(self, "contains", item)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance` takes a named tuple for a tuple."""
        for plain in _ask(self, "plain"):
            return type(plain)
        return Proxy


def _ask(proxy: Proxy, operation: str, *operands: Any) -> Any:
    return proxy.__proxy__[0].ask(operation, proxy, *operands)


def _update(own: Any, changed: Any) -> None:
    """Does to an argument what the function did to its copy."""
    if type(own) is not type(changed):
        return
    if type(own) in (list, bytearray) or form_name(own) == "ndarray":
        with suppress(TypeError, ValueError):  # A number of NumPy's, or a read-only array.
            own[:] = changed
    elif form_name(own) and hasattr(own, "clear"):
        own.clear()
        add = own.update if hasattr(own, "update") else own.extend
        add(changed)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda proxy, *operands: _ask(proxy, operation, *operands)


def _binary(operation: str, *, is_reflected: bool = False) -> Callable[[Proxy, Any], Any]:
    """An object could say that it equals, or differs by 0 from, whatever a test expects."""
    is_verdict = operation in (*_COMPARISONS, "sub")

    def apply(proxy: Proxy, other: Any) -> Any:
        channel = proxy.__proxy__[0]
        order = -1 if is_reflected else 1
        if channel.is_guarded and is_verdict:
            if _ask(proxy, "equals_everything"):
                raise AssertionError("The code returned an object that equals everything.")
            if type(other) is not Proxy:
                for plain in _ask(proxy, "plain"):
                    if type(plain) is not Proxy:
                        return _OPERATIONS[operation](*(plain, other)[::order])
                return NotImplemented
        return channel.ask(operation, *(proxy, other)[::order])

    return apply


for _name in _BY_OPERATOR + _BY_BUILTIN:
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in _COMPARISONS + _ARITHMETIC:
    setattr(Proxy, f"__{_name}__", _binary(_name))
for _name in _ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _binary(_name, is_reflected=True))
