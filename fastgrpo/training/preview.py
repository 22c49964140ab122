"""Shows a run's first prompt as the model sees it, so that a mistake in the data shows."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastgrpo.data import images
from fastgrpo.episodes.conversation import shortened
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.scored import ScoredGroup, trajectories_of
from fastgrpo.episodes.task import Task
from fastgrpo.rewards.wrappers import innermost
from fastgrpo.util.reading_code import codes_of
from fastgrpo.util.text import printable, quoted

_LONGEST = 1500  # characters


def first_prompt(groups: Sequence[ScoredGroup], task: Task, rewards: Rewards) -> str:
    trajectories = trajectories_of(groups)
    # An agent that failed may have made no call.
    begun = [each for each in trajectories if each.sequences[0].prompt_ids]
    trajectory = (begun or trajectories)[0]
    prompt = trajectory.prompt
    readers = [*rewards.functions.values(), *task.definitions.values()]
    text = task.chat.tokenizer.decode(list(map(int, trajectory.sequences[0].prompt_ids)))
    lines = ["The first prompt, as the model sees it:"]
    lines += [f"  | {line}" for line in shortened(text, _LONGEST).split("\n")]
    if "answer" in prompt.columns:
        lines.append(f"Its answer: {shortened(quoted(prompt.columns['answer']), _LONGEST // 5)}")
    unused = _unused(prompt.columns, text, readers)
    if unused:
        names = ", ".join(map(quoted, unused))
        lines.append(f"Columns that the model does not see, and no reward names: {names:.300}")
    return printable("\n".join(lines))


def _unused(columns: Mapping[str, Any], shown: str, readers: Iterable[Any]) -> list[str]:
    named = {"answer", "tools", *images.column_names(columns)}
    for reader in readers:
        named.update(_words_in(reader))
    unused = []
    for name, value in columns.items():
        is_the_answer = str(value) == str(columns.get("answer"))
        if not (name in named or is_the_answer or _is_shown(value, shown)):
            unused.append(name)
    return unused


def _is_shown(value: Any, shown: str) -> bool:
    if isinstance(value, Mapping):
        texts = [value[key] for key in ("content", "value", "text") if key in value]
        return any(_is_shown(text, shown) for text in texts)
    if isinstance(value, list):
        return any(_is_shown(part, shown) for part in value)
    return bool(re.search(rf"(?<!\w){re.escape(str(value).strip()[:200])}", shown))


def _words_in(reader: Any) -> set[str]:
    """The names in its code and its options, and any that it declares as `columns`."""
    function = innermost(reader)
    texts = [repr(getattr(reader, "keywords", "")), repr(getattr(function, "columns", ""))]
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = type(function)
    for code in codes_of(function):
        texts += map(str, (*code.co_varnames, *code.co_consts))
    return set(re.findall(r"\w+", " ".join(texts)))
