"""`Evaluation`: what `evaluate` found, and its table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fastgrpo.evaluation import intervals
from fastgrpo.evaluation.intervals import Estimate
from fastgrpo.runs.records import Completion
from fastgrpo.util.text import printable

ByPrompt = Mapping[str, Tensor]  # each measure's value for each prompt
Estimates = Mapping[str, Estimate]

EVERYDAY = "everyday_loss"
_MUCH_WORSE = 0.5  # nats a token
_SHARES = ("pass@", "cut_off", "unjudged", "episodes/errors")  # as the starts of measures' names
# Each change, with the two models that it is between.
_CHANGES = {
    "change": ("base", "adapter"),
    "change_by_grpo": ("warm_start", "adapter"),
    "change_from_against": ("against", "adapter"),
}
_HEADINGS = {
    "base": "base",
    "warm_start": "warm start",
    "against": "against",
    "adapter": "adapter",
    "change": "change",
    "change_by_grpo": "change by GRPO",
    "change_from_against": "change from against",
}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Estimates by name, such as `reward`, `rewards/NAME`, `pass@K` and `everyday_loss`.

    `adapter` is the trained model, even one that was trained whole. A model that has no base to
    compare with is `base`. `change` is from the base model to the adapter. After a warm start,
    `change_by_grpo` is the part that came later. `by[column][value]` evaluates those rows.
    """

    prompts: int
    num_generations: int
    base: Estimates = field(default_factory=dict)
    adapter: Estimates = field(default_factory=dict)
    change: Estimates = field(default_factory=dict)
    warm_start: Estimates = field(default_factory=dict)
    change_by_grpo: Estimates = field(default_factory=dict)
    against: Estimates = field(default_factory=dict)
    change_from_against: Estimates = field(default_factory=dict)
    by: Mapping[str, Mapping[str, "Evaluation"]] = field(default_factory=dict)
    step: int | None = None  # of the trained weights, if that is known
    held_out: bool = True  # False if the prompts were trained on
    left_out: int = 0  # prompts, since they were trained on
    max_completion_length: int | None = None
    completions: Mapping[str, Sequence[Completion]] = field(default_factory=dict)  # by model
    saved_in: Path | None = None  # the file that has the trained model's completions

    def __repr__(self) -> str:
        lines = [self.figures()]
        if self.saved_in:
            lines.append(f"Every completion is in {self.saved_in}, and the worst in the report.")
        return printable("\n".join(lines))

    def figures(self) -> str:
        lines = [self._title(), *_aligned(self._table()), *self._remarks()]
        for column, parts in self.by.items():
            table = [[f"reward by {column}", "prompts", *self._headings()]]
            for value, part in parts.items():
                label = value.replace("\n", " ")[:40]
                table.append([label, f"{part.prompts:,}", *part._cells("reward")])
            lines += ["", *_aligned(table)]
        return "\n".join(lines)

    def _title(self) -> str:
        title = f"{self.prompts:,} prompts, {self.num_generations} completions each"
        if self.step:
            title = f"Step {self.step:,}, on {title}"
        return f"{title}, with 95% intervals"

    def _columns(self) -> dict[str, Estimates]:
        return {name: getattr(self, name) for name in _HEADINGS if getattr(self, name)}

    def _headings(self) -> list[str]:
        return [_HEADINGS[name] for name in self._columns()]

    def _table(self) -> list[list[str]]:
        columns = self._columns().values()
        measures = dict.fromkeys(name for column in columns for name in column)
        return [["", *self._headings()], *([name, *self._cells(name)] for name in measures)]

    def _cells(self, measure: str) -> list[str]:
        cells = []
        for name, column in self._columns().items():
            cell = ""
            if measure in column:
                cell = column[measure].shown(share=_is_share(measure), signed=name in _CHANGES)
            cells.append(cell)
        return cells

    def _remarks(self) -> Iterator[str]:
        if not self.held_out:
            yield "These prompts are not held out: the model was trained on them."
        if self.left_out:
            yield f"{self.left_out:,} more prompts were left out, since they were trained on."
        own = self.adapter or self.base
        if "cut_off" in own and own["cut_off"].value > 0.5:
            yield (
                f"{own['cut_off'].value:.0%} of the completions were cut off, so the rewards "
                f"judged unfinished text. max_completion_length was {self.max_completion_length}."
            )
        if "episodes/errors" in own and own["episodes/errors"].value:
            yield (
                f"{own['episodes/errors'].value:.0%} of the episodes met an error. Those that it "
                "left without a reward count as failures."
            )
        if EVERYDAY in self.change and self.change[EVERYDAY].low > _MUCH_WORSE:
            yield (
                "The model now answers everyday prompts very differently from its base, and may be "
                "worse at them. Try it with `fastgrpo chat`."
            )


def estimates_of(models: Mapping[str, ByPrompt]) -> dict[str, Any]:
    """Each model's estimates, and each change, paired by prompt, under `Evaluation`'s names."""
    found = {}
    for model, measures in models.items():
        found[model] = {name: _estimate(name, values) for name, values in measures.items()}
    for change, (first, second) in _CHANGES.items():
        before = models.get(first, {})
        after = models.get(second, {})
        if first == "against" and not after:
            after = models["base"]
        found[change] = {
            name: intervals.mean(values - before[name])
            for name, values in after.items()
            if name in before
        }
    return found


def _estimate(name: str, values: Tensor) -> Estimate:
    return intervals.share(values) if _is_share(name) else intervals.mean(values)


def _is_share(name: str) -> bool:
    return name.startswith(_SHARES)


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
