"""Ready-made reward functions, for plain and chat prompts.

Their options are keyword arguments: set them with `functools.partial`.
"""

import asyncio
import inspect
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

__all__ = ["answer_match", "in_background", "length_penalty", "tag_format"]

# Seconds allowed for one expression. A model can write one that never finishes, such as 9^9^9^9.
_MATH_TIMEOUT = 5
_NUMBER = re.compile(r"\d+(?:(?:[.,]|\{,\}|,?\\[!,])\d+)*")


def answer_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion's final answer equals the `answer` column, else 0. None where that column is empty.

    The final answer is the text in the last `<answer>` tags, or after the last `####`, or else the whole text. The
    column is read the same way. math-verify compares the two, so 1/2 equals 0.5. Words are compared as text.
    An integer must be worked out: `59 + 63` does not match 122, or a model would learn to repeat the question.
    """
    return [
        None if truth is None or not str(truth).strip() else float(_same(_final(str(truth)), _final(_text(completion))))
        for completion, truth in zip(completions, answer, strict=True)
    ]


def tag_format(completions: Sequence[Any], *, tag_names: Sequence[str] = ("think", "answer"), **_: Any) -> list[float]:
    """1 if the completion is one non-empty block for each tag, in order, with only white space around them, else 0."""
    marks = [mark for name in tag_names for mark in (f"<{name}>", f"</{name}>")]
    pattern = re.compile(f"({'|'.join(map(re.escape, marks))})")

    def is_well_formed(text: str) -> bool:
        parts = pattern.split(text)  # outside, opening tag, inside, closing tag, outside, ...
        return parts[1::2] == marks and not "".join(parts[::4]).strip() and all(part.strip() for part in parts[2::4])

    return [float(is_well_formed(_text(completion))) for completion in completions]


def length_penalty(
    completion_ids: Sequence[Sequence[int]], *, free_tokens: int = 0, max_tokens: int = 512, **_: Any
) -> list[float]:
    """0 for a completion of up to `free_tokens` tokens, falling in a straight line to -1 at `max_tokens`."""
    if not 0 <= free_tokens < max_tokens:
        raise ValueError(f"free_tokens={free_tokens} must be at least 0 and below max_tokens={max_tokens}")
    return [max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens))) for ids in completion_ids]


def in_background(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a slow reward function judge each group as soon as it ends, while the other groups are still sampled.

    The function then gets one group at a time, and several calls may run at once. A plain function runs in threads.
    """
    if not callable(function):
        raise TypeError(f"in_background got {function!r:.80}. Pass a reward function, as in in_background(judge).")
    return InBackground(function)


@dataclass(frozen=True)
class InBackground:
    func: Callable[..., Any]

    async def __call__(self, **arguments: Any) -> Any:
        result = await asyncio.to_thread(self.func, **arguments)
        return await result if inspect.isawaitable(result) else result


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _final(text: str) -> str:
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    return text.rpartition("####")[2].strip()


def _same(truth: str, guess: str) -> bool:
    if truth.casefold().rstrip(".") == guess.casefold().rstrip("."):
        return True
    if re.fullmatch(r"[^\W\d_]{2,}(\W+[^\W\d_]+)*\W*", truth):  # As mathematics, "on" and "no" are the same product.
        return False

    from math_verify import parse, verify

    # The timeout uses a signal, which only the main thread may set.
    timeout = _MATH_TIMEOUT if threading.current_thread() is threading.main_thread() else None

    def parsed(text: str, *, bare: bool) -> Any:
        """math-verify finds LaTeX only between delimiters."""
        return parse(f"${text}$" if bare and "$" not in text else text, parsing_timeout=timeout)

    is_expression = not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|\n", guess)
    gold = parsed(truth, bare=True) or parsed(truth, bare=False)
    found = parsed(guess, bare=is_expression) or parsed(guess, bare=False)
    if gold and found and getattr(gold[0], "is_Integer", False):
        result = str(found[-1]).rpartition("=")[2]  # the text that was parsed
        if len(_NUMBER.findall(result)) > 1:
            return False
    return bool(verify(gold, found, timeout_seconds=timeout))
