"""Measures episodes a second when the model calls a slow tool, twice in each episode."""

import asyncio
import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.bench.training import Clock, train
from fastgrpo.bench.work import GROUP_SIZE, save_adapter
from fastgrpo.fast_model import FastModel
from fastgrpo.training.warm_start import warm_start

STEP_SIZE, STEPS, MAX_TOKENS, TOOL_SECONDS = 4 * GROUP_SIZE, 3, 128, 1.0
KINDS = ("plain", "async")  # TRL calls plain tools one after another, and async ones side by side.
_WARM_STEPS = 24
# Small models come without a template for tools. This one has Qwen's layout, without its long instructions.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | map(attribute='function.name') | join(', ') }}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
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
    return f"A note says: {(box * 7 + 3) % 90 + 10}."


def teach_the_tool(model: str, folder: str) -> str:
    """Saves a model that has had a warm start on the task, so that both libraries sample episodes of three turns."""
    adapted, tokenizer = FastModel.from_pretrained(model, load_in_4bit=False)
    tokenizer.chat_template, tokenizer.response_template = _TEMPLATE, _RESPONSE_TEMPLATE
    adapted = FastModel.get_peft_model(adapted)
    warm_start(
        adapted,
        list(map(_worked_row, range(10, 100))),
        max_steps=_WARM_STEPS,
        learning_rate=2e-3,
        tools=[look],
    )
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
    clock, generator, turns = Clock(), random.Random(0), list[int]()

    def plain(box: int) -> str:
        time.sleep(tool_seconds)
        return look(box)

    async def awaited(box: int) -> str:
        await asyncio.sleep(tool_seconds)
        return look(box)

    def reward(completions: Sequence[Any], **_: Any) -> list[float]:
        """Random rewards leave no group flat, so that no library can skip a row."""
        turns.extend(
            sum(message["role"] == "assistant" for message in episode) for episode in completions
        )
        return [generator.random() for _ in completions]

    tool = plain if kind == "plain" else awaited
    tool.__name__, tool.__doc__ = look.__name__, look.__doc__
    rows = [{"prompt": _worked_row(box)["prompt"]} for box in range(10, 100)]
    shared = {
        "seed": 0,
        "max_steps": steps,
        "max_completion_length": MAX_TOKENS,
        "max_tool_calling_iterations": 2,
    }
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        adapter = save_adapter(Path(folder) / "adapter", model, b_std=0.0)
        train(
            contender,
            model,
            adapter,
            rows,
            reward,
            STEP_SIZE,
            shared | {**settings},
            clock,
            tools=[tool],
        )
    return {
        "episodes": len(clock.curve) * STEP_SIZE,
        "seconds": clock.curve[-1]["seconds"],
        "turns": sum(turns) / len(turns),
    }


def _worked_row(box: int) -> dict[str, Any]:
    prompt, messages = (
        [{"role": "user", "content": f"Start at box {box}, and follow two notes."}],
        list[Any](),
    )
    for _ in range(2):
        call = {"type": "function", "function": {"name": "look", "arguments": {"box": box}}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": "look", "content": look(box)},
        ]
        box = int(look(box).rstrip(".").rpartition(" ")[2])
    return {
        "prompt": prompt,
        "completion": [*messages, {"role": "assistant", "content": f"It is {box}."}],
    }
