"""A step's completions, as the progress bar, the report and a dry run show them."""

import math
from collections.abc import Iterator
from statistics import fmean

from fastgrpo.report.records import Answer, Example, StepSummary, or_none
from fastgrpo.text import printable, without_tokens
from fastgrpo.training.types import Experience, Prompt

_LONGEST = 4000  # characters of a text that is kept


def glance(experience: Experience, group_size: int, step: int, tokens_per_second: float) -> StepSummary:
    """Its example is the group with the widest spread, which has the most to teach."""
    rewards = experience.rewards.tolist()

    def ends(start: int) -> tuple[int, int]:
        rewarded = [index for index in range(start, start + group_size) if not math.isnan(rewards[index])] or [start]
        ranked = sorted(rewarded, key=rewards.__getitem__)
        return ranked[-1], ranked[0]

    def answer(index: int) -> Answer:
        by_name = {name: or_none(values[index]) for name, values in experience.rewards_by_name.items()}
        return Answer(text=_shortened(experience.attempts[index].text), reward=or_none(rewards[index]), rewards=by_name)

    pairs = map(ends, range(0, len(rewards), group_size))
    best, worst = max(pairs, key=lambda pair: or_none(rewards[pair[0]] - rewards[pair[1]]) or 0)
    prompt = _shortened(_prompt_text(experience.attempts[best].prompt))
    example = Example(step=step, prompt=prompt, best=answer(best), worst=answer(worst))
    length = fmean(attempt.scored for attempt in experience.attempts)
    return StepSummary(experience.rewards.nanmean().item(), length, tokens_per_second, example)


def print_completions(experience: Experience, group_size: int, limit: int | None = None) -> None:
    print(printable("\n".join(_lines(experience, group_size, limit))), flush=True)


def _lines(experience: Experience, group_size: int, limit: int | None) -> Iterator[str]:
    """With `repr`, so that a model's text cannot pass for one of our lines."""
    for index, attempt in enumerate(experience.attempts[:limit]):
        if index % group_size == 0:
            yield f"\nPrompt: {_prompt_text(attempt.prompt)!r}"
            if "answer" in attempt.prompt.columns:
                yield f"Answer: {attempt.prompt.columns['answer']!r}"
        parts = [f"{name} {values[index]:.3g}" for name, values in experience.rewards_by_name.items()]
        parts += [f"{name} {value!r}" for name, value in experience.notes[index].items()]
        parts += ["truncated"] * attempt.truncated
        advantage = experience.samples[index].advantage
        yield f"  reward {experience.rewards[index]:.3g}, advantage {advantage:+.2f} ({', '.join(parts)})"
        yield f"    {attempt.text!r}"


def _prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    return "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in prompt.content)


def _shortened(text: str) -> str:
    text = without_tokens(text)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"
