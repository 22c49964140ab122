"""Measures episodes a second when the model calls a slow tool, twice in each episode."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.training import Clock, new_adapter, train
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.fast_model import FastModel
from fastgrpo.training.warm_start import warm_start

STEP_SIZE = 4 * GROUP_SIZE
STEPS = 3
MAX_TOKENS = 128
TOOL_SECONDS = 1.0
KINDS = ("plain", "async")  # TRL calls plain tools one after another, and async ones side by side.
_WARM_STEPS = 24
_BOXES = range(10, 100)
# Small models come without a template for tools. This one has Qwen's layout, without its long
# instructions.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "Tools: {{ tools | map(attribute='function.name') | join(', ') }}<|im_end|>\n"
    "{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CALLS = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
_RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": _CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def look(box: int) -> str:
    """Says what is in a box.

    Args:
        box: The number of the box.
    """
    return f"A note says: {_next_box(box)}."


def teach_the_tool(model: str, folder: str) -> str:
    """Saves a model after a warm start on the task, so that both libraries sample three turns."""
    adapted, tokenizer = FastModel.from_pretrained(model, load_in_4bit=False)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.response_template = _RESPONSE_TEMPLATE
    adapted = FastModel.get_peft_model(adapted)
    rows = [_worked_row(box) for box in _BOXES]
    warm_start(adapted, rows, max_steps=_WARM_STEPS, learning_rate=2e-3, tools=[look])
    adapted.save_pretrained_merged(folder)
    return folder


def run_once(
    contender: str,
    settings: Mapping[str, Any],
    *,
    model: str,
    kind: str,
    steps: int,
    tool_seconds: float,
) -> dict[str, Any]:
    """Trains once in this process. `model` is from `teach_the_tool`."""
    clock = Clock()
    generator = random.Random(0)
    turns: list[int] = []

    def reward(completions: Sequence[Any], **_: Any) -> list[float]:
        """Random rewards leave no group flat, so that no library can skip a row."""
        for episode in completions:
            roles = [message["role"] for message in episode]
            turns.append(roles.count("assistant"))
        return [generator.random() for _ in completions]

    defaults = {
        "seed": 0,
        "max_steps": steps,
        "max_completion_length": MAX_TOKENS,
        "max_tool_calling_iterations": 2,
    }
    with new_adapter(model) as adapter:
        train(
            contender,
            model,
            adapter,
            rows=[{"prompt": _prompt(box)} for box in _BOXES],
            reward=reward,
            step_size=STEP_SIZE,
            settings={**defaults, **settings},
            clock=clock,
            tools=[_slow_tool(kind, tool_seconds)],
        )
    return {
        "episodes": len(clock.curve) * STEP_SIZE,
        "seconds": clock.curve[-1]["seconds"],
        "turns": sum(turns) / len(turns),
    }


def _slow_tool(kind: str, seconds: float) -> Callable[[int], Any]:
    """A tool that the model sees as `look`, and that takes `seconds` to answer."""

    def plain(box: int) -> str:
        time.sleep(seconds)
        return look(box)

    async def awaited(box: int) -> str:
        await asyncio.sleep(seconds)
        return look(box)

    tool = plain if kind == "plain" else awaited
    tool.__name__ = look.__name__
    tool.__doc__ = look.__doc__
    return tool


def _next_box(box: int) -> int:
    return (box * 7 + 3) % 90 + 10


def _prompt(box: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Start at box {box}, and follow two notes."}]


def _worked_row(first_box: int) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    box = first_box
    for _ in range(2):
        call = {"type": "function", "function": {"name": "look", "arguments": {"box": box}}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "look", "content": look(box)})
        box = _next_box(box)
    messages.append({"role": "assistant", "content": f"It is {box}."})
    return {"prompt": _prompt(first_box), "completion": messages}
