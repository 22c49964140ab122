"""Charts and completions as HTML, with no script and nothing to fetch.

All text goes through `escaped`.
"""

import html
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from fastgrpo.runs.history import Points
from fastgrpo.runs.records import Answer, Example, Miss
from fastgrpo.util.text import printable

COLOURS = ("#2b7de9", "#e8710a", "#1e9e6a", "#a05bd6")
STYLE = """
.fastgrpo figure { margin: 0; }
.fastgrpo figcaption { font-weight: 600; overflow-wrap: anywhere; }
.fastgrpo figcaption span { font-weight: 400; font-size: .85em; margin-left: .7em; \
white-space: nowrap; }
.fastgrpo svg { width: 100%; display: block; font: 11px system-ui, sans-serif; }
.fastgrpo svg text { fill: currentColor; opacity: .7; }
.fastgrpo pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 16em; \
overflow-y: auto; margin: .2em 0 .7em;
  padding: .5em .7em; border-radius: 6px; background: #8882; font-size: .9em; }
.fastgrpo pre.error { border-left: 4px solid #e8710a; }
.fastgrpo .pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(16em, 1fr)); \
gap: 0 1em; }
.fastgrpo img { margin: 0 .5em .5em 0; border: 1px solid #8884; border-radius: 6px; }
.fastgrpo small { opacity: .75; overflow-wrap: anywhere; }
"""

# A chart's height and margins, in the units of its viewBox.
_HEIGHT = 170
_LEFT = 52
_RIGHT = 14
_TOP = 10
_BOTTOM = 22

_MAX_POINTS = 400
_MIN_POINTS_TO_SMOOTH = 8
_INLINE_PICTURE = re.compile("data:image/jpeg;base64,[A-Za-z0-9+/=]*")


@dataclass(frozen=True)
class _Axes:
    """Places steps and values in a chart."""

    width: int
    first_step: float
    last_step: float
    levels: list[float]  # the values of the grid lines, lowest first

    @classmethod
    def around(cls, curves: Iterable[Points], width: int) -> "_Axes":
        steps = []
        values = []
        for points in curves:
            steps += [step for step, _ in points]
            values += [value for _, value in points]
        return cls(
            width=width,
            first_step=min(steps),
            last_step=max(max(steps), min(steps) + 1),
            levels=_ticks(min(values), max(values)),
        )

    def x(self, step: float) -> str:
        share = (step - self.first_step) / (self.last_step - self.first_step)
        return f"{_LEFT + share * (self.width - _LEFT - _RIGHT):.1f}"

    def y(self, value: float) -> str:
        share = (self.levels[-1] - value) / (self.levels[-1] - self.levels[0])
        return f"{_TOP + share * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    def lines_and_labels(self) -> str:
        svg = ""
        for level in self.levels:
            y = self.y(level)
            svg += f'<path d="M{_LEFT} {y}H{self.width - _RIGHT}" stroke="#8883"/>'
            svg += f'<text x="{_LEFT - 5}" y="{y}" dy="4" text-anchor="end">{level:.4g}</text>'
        for step in _ticks(self.first_step, self.last_step):
            if self.first_step <= step <= self.last_step and step == int(step):
                x = self.x(step)
                svg += f'<text x="{x}" y="{_HEIGHT - 5}" text-anchor="middle">{step:.0f}</text>'
        return svg

    def curve(self, points: Points, colour: str) -> str:
        """A faint line, with dots if it has few points and otherwise with its moving average."""
        faint = self._line(points, f'stroke="{colour}" opacity=".3"')
        if len(points) >= _MIN_POINTS_TO_SMOOTH:
            return faint + self._line(_smoothed(points), f'stroke="{colour}" stroke-width="2"')
        dots = ""
        for step, value in points:
            dots += f'<circle cx="{self.x(step)}" cy="{self.y(value)}" r="3" fill="{colour}"/>'
        return dots + faint

    def _line(self, points: Points, style: str) -> str:
        places = " ".join(f"{self.x(step)},{self.y(value)}" for step, value in points)
        return f'<polyline points="{places}" fill="none" {style}/>'


def escaped(text: object) -> str:
    return html.escape(printable(str(text).replace("\t", "    ")))


def chart(title: str, series: Mapping[str, Points], width: int = 360, unit: str = "step") -> str:
    """An SVG line chart of each series against `unit`, or '' if there are no points."""
    # A series without points uses up its colour too, so a name has one colour in all charts.
    colours = dict(zip(series, COLOURS, strict=False))
    curves = {name: _downsampled(series[name]) for name in colours if series[name]}
    if not curves:
        return ""

    axes = _Axes.around(curves.values(), width)
    drawing = axes.lines_and_labels()
    legend = ""
    for name, points in curves.items():
        drawing += axes.curve(points, colours[name])
        if len(colours) > 1:
            legend += f'<span style="color:{colours[name]}">{escaped(name)}</span>'

    caption = f"<figcaption>{escaped(title)}{legend}</figcaption>"
    label = f"{escaped(title)}, by {unit}"
    svg = f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{label}">{drawing}</svg>'
    return f"<figure>{caption}{svg}</figure>"


def grid(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def example(group: Example) -> str:
    """A group's prompt, and its best and worst completions side by side."""
    prompt = f"<b>Prompt at step {escaped(group['step'])}</b><pre>{escaped(group['prompt'])}</pre>"
    for uri in group.get("images", ()):
        if _INLINE_PICTURE.fullmatch(uri):
            prompt += f'<img src="{uri}" alt="An image in the prompt">'
    pair = _answer("Best", group["best"]) + _answer("Worst", group["worst"])
    return f'<div>{prompt}<div class="pair">{pair}</div></div>'


def miss(shown: Miss) -> str:
    """A held-out prompt, with the trained model's worst completion and the base model's best."""
    trained = shown["trained"]
    html = f"<b>Row {escaped(trained['row'])}</b><pre>{escaped(trained['prompt'])}</pre>"
    if "answer" in trained:
        html += f"<small>The answer</small><pre>{escaped(trained['answer'])}</pre>"
    pair = _answer("Trained, cut off" if trained["truncated"] else "Trained", trained)
    if shown["base"]:
        pair += _answer("Before training", shown["base"])
    return f'<div>{html}<div class="pair">{pair}</div></div>'


def _answer(label: str, answer: Answer) -> str:
    heading = f"<b>{label}: {number(answer['reward'])}</b>"
    if len(answer["rewards"]) > 1:
        parts = ", ".join(f"{name} {number(value)}" for name, value in answer["rewards"].items())
        heading += f" <small>{escaped(parts)}</small>"
    return f"<div>{heading}{_body(answer)}</div>"


def _body(answer: Answer) -> str:
    """Each message has a box of its own, so that no text can pass for another role's."""
    boxes = []
    for message in answer.get("messages", ()):
        role = escaped(message["role"])
        boxes.append(f"<div><small>{role}</small><pre>{escaped(message['text'])}</pre></div>")
    if not boxes:
        boxes.append(f"<pre>{escaped(answer['text'])}</pre>")
    for error in answer.get("errors", ()):
        boxes.append(f'<pre class="error">{escaped(error)}</pre>')
    for name, note in answer.get("notes", {}).items():
        boxes.append(f"<div><small>{escaped(name)}: {escaped(note)}</small></div>")
    return "".join(boxes)


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    size = max(abs(low), abs(high))
    if size == 0:
        high = 0.5
    elif high - low <= size * 1e-3:  # A flat curve gets room above and below it.
        low -= size / 2
        high += size / 2

    # Take the smallest round gap of which five cover the range.
    power = 10 ** math.floor(math.log10((high - low) / 4))
    for factor in (1, 2, 5, 10, 20):
        gap = power * factor
        if gap * 5 >= high - low:
            break
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _downsampled(points: Points) -> Points:
    """At most `_MAX_POINTS`, each with the last step and the mean value of those it replaces."""
    size = math.ceil(len(points) / _MAX_POINTS)
    fewer = []
    for start in range(0, len(points), size):
        part = points[start : start + size]
        last_step = part[-1][0]
        fewer.append((last_step, fmean(value for _, value in part)))
    return fewer


def _smoothed(points: Points) -> Points:
    radius = max(len(points) // 20, 1)
    values = [value for _, value in points]
    smoothed = []
    for index, (step, _) in enumerate(points):
        window = values[max(index - radius, 0) : index + radius + 1]
        smoothed.append((step, fmean(window)))
    return smoothed
