"""`in_subprocess`, for a tool that runs the model's code or arithmetic."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fastgrpo.util.forks import call_forked


def in_subprocess(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Runs each call of a tool in a copy of this process, which `tool_timeout` can always stop.

    A thread cannot be stopped inside compiled code, as in `eval("9**9**9")`. The copy may also
    crash, or redirect `sys.stdout`, without harm. What it changes in memory is lost, it must not
    use the GPU, and it is no sandbox. The processes that it starts end with the call.
    """
    if not callable(tool) or inspect.iscoroutinefunction(tool):
        raise TypeError(f"in_subprocess got {tool!r:.80}. Pass a function that is not async.")

    @functools.wraps(tool)
    def forked(*args: Any, **kwargs: Any) -> Any:
        return call_forked(functools.partial(tool, *args, **kwargs))

    return forked
